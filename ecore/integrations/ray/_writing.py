"""Sends converted steps, each to its stream's shard.

Environment e is stream e div n of shard e mod n.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ecore.integrations.ray._replay_shard import Maxima
from ecore.integrations.ray._shards import ShardError, Shards, is_death
from ecore.replay._config import Config
from ecore.replay._writers.batching import BatchingWriter, repeat_warnings
from ecore.replay._writers.packed import Call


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


class ShardWriter(BatchingWriter):
    """Adds steps without waiting for the shards. `ShardedReplayBuffer.writer` makes one.

    Each call is checked and copied at once, and returns None instead of handles. Leaving the `with`
    block, or `flush`, stores the rest.
    A `ShardError` may be for an earlier call: the steps on their way to that shard are lost if it
    is dead, and may be if it was only out of reach. The call that raises it adds nothing.
    """

    def __init__(self, shards: Shards, config: Config, batch_size: int, max_pending: int) -> None:
        super().__init__(config, batch_size, max_pending)
        self._shards = shards
        self._pending: list[collections.deque[Any]] = [
            collections.deque() for _ in range(len(shards))
        ]

    def _send(self, calls: list[Call]) -> None:
        messages = collections.defaultdict(list)
        for call in calls:
            for shard, part in split(call, len(self._shards)).items():
                messages[shard].append(part)
        for shard, parts in messages.items():
            self._pending[shard].append(self._shards.submit(shard, "write", parts))

    def _wait_until(self, most_pending: int) -> None:
        for shard, pending in enumerate(self._pending):
            while len(pending) > most_pending:
                try:
                    maxima, warnings = self._shards.result(shard, pending.popleft())
                except ShardError as error:
                    if is_death(error):  # A living shard may yet store the later messages.
                        pending.clear()
                    raise
                share_maxima(self._shards, [maxima])
                repeat_warnings(warnings, self._warned)
