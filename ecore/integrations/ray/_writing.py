"""Sends converted steps, each to its stream's shard.

Environment e is stream e div n of shard e mod n.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import dataclasses
import itertools
import os
import threading
import uuid
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ecore.integrations.ray._delivery import Message
from ecore.integrations.ray._replay_shard import Maxima
from ecore.integrations.ray._shards import ShardError, Shards, is_death
from ecore.replay._bindings.packing import StepQueue
from ecore.replay._bindings.rows import StepRows
from ecore.replay._config import Config
from ecore.replay._writers.base import Writer, repeat_warnings
from ecore.replay._writers.packed import Call

#: The seconds for which steps wait for a full batch. A worker that Ray ends runs no handlers.
LONGEST_DELAY = 0.1


def split(call: Call, count: int) -> dict[int, Call]:
    """Each shard's part of the call."""
    own, owners = np.divmod(call.env_ids, count)
    return {
        shard: call.in_lanes(owners == shard, own[owners == shard])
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


@dataclasses.dataclass
class Pending:
    """A message that a shard has not yet confirmed."""

    number: int
    calls: list[Call]
    reply: Any = None  # None if it must be sent, or sent again.


class ShardWriter(Writer):
    """Adds steps without waiting for the shards. `ShardedReplayBuffer.writer` makes one.

    Each call is checked and copied at once, and returns None instead of handles. Steps are sent
    within a tenth of a second, so a collector that is killed loses only its very latest. The writer
    flushes at the end of a `with` block, and when it is dropped or the driver exits.

    An error may be for an earlier call, whose steps are then kept and sent again, unless their
    shard is dead. The call that raises it adds nothing, and nothing more is sent until you add or
    flush again. `discard_failed` also gives up the neighbouring calls that had the same `env_ids`
    and travelled with the failed one.

    An actor that ends normally drops its attributes, and so flushes. A worker that ends while a
    global or a reference cycle holds its writer loses its very latest steps too: use `with` there,
    or flush in the actor's `__ray_shutdown__`.
    """

    def __init__(self, shards: Shards, config: Config, batch_size: int, max_pending: int) -> None:
        super().__init__(config, batch_size, max_pending)
        self._shards, self._queue = shards, StepQueue(config)
        self._name, self._numbers = uuid.uuid4().hex, [0] * len(shards)
        self._warned: set[str] = set()
        self._pending = [collections.deque[Pending]() for _ in range(len(shards))]
        self._process: int | None = os.getpid()
        self._has_timer = False
        _writers.add(self)
        # The handler that was registered last runs first, and this one must run before Ray's own.
        atexit.unregister(_flush_all)
        atexit.register(_flush_all)

    def _store_converted_rows(self, rows: StepRows) -> None:
        with self._lock:
            self._end_new_envs(rows)
            if not self._has_timer:
                self._start_timer()
            if not self._queue.put(rows, self._batch_size):
                # Waiting may raise. It comes first, so that the call can simply be made again.
                self._wait_until(self._max_pending - 1)
                self._queue.put(rows)
                self._send()

    def _start_timer(self) -> None:
        self._wait_until(self._max_pending)  # The last timer sent without waiting for room.
        timer = threading.Timer(LONGEST_DELAY, _send_if_alive, [weakref.ref(self)])
        timer.daemon = True
        timer.start()
        self._has_timer = True

    def _send_overdue(self) -> None:
        with self._lock:
            if self._has_timer:
                self._has_timer = False
                self._send()

    def _end_some(self, envs: set[int], bootstrap: Any, discard: bool, *, is_named: bool) -> None:
        if not is_named and self._queue:  # The unsent steps' environments are its own too.
            self.flush()
        super()._end_some(envs, bootstrap, discard, is_named=is_named)

    def _send_ending(self, rows: StepRows, bootstrap: Any, discard: bool, is_named: bool) -> None:
        self._wait_until(self._max_pending - 1)
        self._queue.put_ending(rows, bootstrap, discard)
        self._send()

    def flush(self) -> None:
        with self._lock:
            self._wait_until(self._max_pending - 1)
            self._send()
            self._wait_until(0)

    def discard_failed(self) -> int:
        with self._lock:
            failed = {
                shard: (self._message(shard, pending[0]),)
                for shard, pending in enumerate(self._pending)
                if pending and pending[0].reply is None
            }
            return sum(self._shards.call("discard_failed", failed).values())

    def _send(self) -> None:
        messages = collections.defaultdict(list)
        for call in self._queue.take():
            self._own_envs.update(call.env_ids.tolist())
            for shard, part in split(call, len(self._shards)).items():
                messages[shard].append(part)
        for shard, parts in messages.items():
            self._pending[shard].append(Pending(self._numbers[shard], parts))
            self._numbers[shard] += 1
        for shard in messages:
            # The steps are accepted, so raising now would have the caller add them twice.
            with contextlib.suppress(Exception):  # The next wait tries again, and raises.
                self._submit(shard)

    def _message(self, shard: int, one: Pending) -> Message:
        return Message(self._name, one.number, self._pending[shard][0].number, one.calls)

    def _submit(self, shard: int) -> None:
        for one in self._pending[shard]:
            if one.reply is None:
                one.reply = self._shards.submit(shard, "write", self._message(shard, one))

    def _wait_until(self, most_pending: int) -> None:
        for shard, pending in enumerate(self._pending):
            while len(pending) > most_pending:
                try:
                    self._submit(shard)
                    maxima, messages = self._shards.result(shard, pending[0].reply)
                except Exception as error:
                    if isinstance(error, ShardError) and is_death(error):
                        pending.clear()
                    for one in pending:  # The shard passes over those behind a failed one.
                        one.reply = None
                    # A timer would send the failed call again, and `discard_failed` would miss it.
                    self._has_timer = False
                    raise
                pending.popleft()
                share_maxima(self._shards, [maxima])
                repeat_warnings(messages, self._warned)

    def __del__(self) -> None:
        self._flush_at_the_end()

    def _flush_at_the_end(self) -> None:
        # The constructor may have refused its arguments, and a forked child has only a copy.
        if (process := getattr(self, "_process", None)) is None or process != os.getpid():
            return
        self._process = None
        try:
            with self._lock:
                self._send()  # One shard's failure must not keep back the steps for the others.
            self.flush()
        except Exception as error:  # No call is left to raise it from.
            message = f"a writer has ended with steps that could not be stored: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


_writers: weakref.WeakSet[ShardWriter] = weakref.WeakSet()


def _send_if_alive(reference: weakref.ref[ShardWriter]) -> None:
    if (writer := reference()) is not None:
        writer._send_overdue()


def _flush_all() -> None:
    for writer in list(_writers):
        writer._flush_at_the_end()
