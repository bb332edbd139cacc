"""Sends converted steps, each to its stream's shard.

Environment e is stream e div n of shard e mod n.
"""

from __future__ import annotations

import collections
import itertools
import threading
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from ecore._core.checks import as_int
from ecore._core.warning import warn
from ecore.integrations.ray._replay_shard import Maxima
from ecore.integrations.ray._shards import ShardError, Shards, is_death
from ecore.replay._adding import AddsSteps
from ecore.replay._bindings.converter import StepConverter
from ecore.replay._bindings.rows import StepRows
from ecore.replay._config import Config
from ecore.replay._packed import PackedSteps, joined


def split(steps: PackedSteps, count: int) -> dict[int, PackedSteps]:
    """Each shard's part of the steps."""
    own, owners = np.divmod(steps.env_ids, count)
    return {
        shard: steps.select(np.s_[:, owners == shard], own[owners == shard])
        for shard in np.unique(owners).tolist()
    }


def share_maxima(shards: Shards, reported: Iterable[Maxima]) -> None:
    """Tells every shard of a new largest priority, which new steps get wherever they land."""
    largest: Maxima = {}
    for channel, priority in itertools.chain.from_iterable(each.items() for each in reported):
        largest[channel] = max(priority, largest.get(channel, 0))
    if largest and len(shards) > 1:
        # A dead shard must not fail a call that did not need it. It catches up when restored.
        shards.call_living("adopt", largest)


def repeat_warnings(messages: Iterable[str], warned: set[str]) -> None:
    """Issues the shards' warnings in the process that caused them, each only once."""
    for message in messages:
        if message not in warned:
            warned.add(message)
            warn(message)


class ShardWriter(AddsSteps):
    """Adds steps without waiting for the shards. `ShardedReplayBuffer.writer` makes one.

    Each call is checked and copied at once, and returns None instead of handles. Leaving the `with`
    block, or `flush`, stores the rest.
    A `ShardError` may be for an earlier call: the steps on their way to that shard are lost if it
    is dead, and may be if it was only out of reach.
    """

    _queued = 0

    def __init__(self, shards: Shards, config: Config, batch_size: int, max_pending: int) -> None:
        self._batch_size = as_int(batch_size, "batch_size", 1)
        self._max_pending = as_int(max_pending, "max_pending", 1)
        self._shards, self._converter = shards, StepConverter(config)
        self._queue: list[PackedSteps] = []
        self._pending: list[collections.deque[Any]] = [
            collections.deque() for _ in range(len(shards))
        ]
        self._lock = threading.RLock()
        self._warned: set[str] = set()

    def flush(self) -> None:
        """Returns once every step added so far is stored."""
        with self._lock:
            self._send()
            self._wait_until(0)

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()

    def __del__(self) -> None:
        # It cannot send them now: calling Ray from a finaliser may deadlock.
        if self._queued:
            message = f"a ShardWriter was dropped with {self._queued} steps unsent: flush() it"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _store_converted_rows(self, rows: StepRows) -> None:
        steps = self._converter.pack(rows)
        with self._lock:
            self._queue.append(steps)
            self._queued += max(1, steps.length * len(steps.env_ids))
            if self._queued >= self._batch_size:
                self._send()

    def _send(self) -> None:
        self._wait_until(self._max_pending - 1)
        queue, self._queue, self._queued = self._queue, [], 0
        messages = collections.defaultdict(list)
        for steps in joined(queue):
            for shard, part in split(steps, len(self._shards)).items():
                messages[shard].append(part)
        for shard, batches in messages.items():
            self._pending[shard].append(self._shards.submit(shard, "write", batches))

    def _wait_until(self, most_pending: int) -> None:
        for shard, pending in enumerate(self._pending):
            while len(pending) > most_pending:
                try:
                    _, maxima, doubts = self._shards.result(shard, pending.popleft())
                except ShardError as error:
                    if is_death(error):  # A living shard may yet store the later messages.
                        pending.clear()
                    raise
                share_maxima(self._shards, [maxima])
                repeat_warnings(doubts, self._warned)
