"""Gives each trajectory in progress a stream of the memory to itself.

TorchRL's batches need not say which environment a step came from: a trainer flattens them, and
asynchronous workers take turns. So streams go by trajectory. Those that begin and end within one
batch all share stream 0, where their end flags keep them apart.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ecore.integrations.torchrl._steps import Steps


class Block(NamedTuple):
    """Stretches of one length: their (time, stretch) rows, and the stream of each."""

    rows: NDArray[np.int64]
    streams: NDArray[np.int64]


class Plan(NamedTuple):
    blocks: list[Block]
    begun: list[int]  # The streams that a new trajectory takes.
    in_progress: dict[int, int]  # What the buffer has once the blocks are stored.


def plan_streams(steps: Steps, in_progress: dict[int, int], limit: int) -> Plan:
    """Where these steps go, among streams 0 to `limit`. It changes nothing.

    `in_progress` maps trajectories to their streams, the longest unheard of first. If no stream is
    free, that one gives its own up, as when a collector was replaced in mid-episode.
    """
    names, starts, lengths = np.unique(steps.trajectories, return_index=True, return_counts=True)
    goes_on = ~steps.ended[steps.order[starts + lengths - 1]]
    others = dict(in_progress)
    streams = np.array([others.pop(name, 0) for name in names.tolist()], np.int64)

    is_new = goes_on & (streams == 0)
    if needed := int(is_new.sum()):
        if (total := needed + np.count_nonzero(streams)) > limit:
            raise ValueError(
                f"these steps have {total:,} trajectories in progress, but the buffer has room for "
                f"{limit:,}: make it with num_envs={total}"
            )
        is_free = np.ones(limit + 1, bool)
        is_free[[0, *in_progress.values()]] = False
        free = np.flatnonzero(is_free)[:needed].tolist()
        streams[is_new] = free + [others.pop(name) for name in list(others)[: needed - len(free)]]

    blocks = []
    for length in np.unique(lengths[streams > 0]):
        chosen = (streams > 0) & (lengths == length)
        blocks.append(
            Block(steps.order[starts[chosen] + np.arange(length)[:, None]], streams[chosen])
        )
    if len(whole := steps.order[np.repeat(streams == 0, lengths)]):
        blocks.append(Block(whole[:, None], np.zeros(1, np.int64)))
    blocks.sort(key=lambda block: block.rows[0, 0])  # One environment's steps stay in order.
    others.update(zip(names[goes_on].tolist(), streams[goes_on].tolist(), strict=True))
    return Plan(blocks, streams[is_new].tolist(), others)
