"""Gives each trajectory in progress a stream of the memory to itself.

TorchRL's batches need not say which environment a step came from: a trainer flattens them, and
asynchronous workers take turns. So streams go by trajectory. One that ends hands its stream to the
next in the batch, if that is new, and its end flag keeps the two apart. Such a chain is usually one
environment's steps, so a collector's batch is stored as one block. Chains that begin and end within
the batch all share stream 0.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ecore.integrations.torchrl._steps import Steps, bounds_where
from ecore.replay import ReplayBuffer


class Block(NamedTuple):
    """Chains of one length: their (time, chain) rows, and the stream of each."""

    rows: NDArray[np.int64]
    streams: NDArray[np.int64]


class Plan(NamedTuple):
    blocks: list[Block]
    begun: list[int]  # The streams that a new chain takes.
    in_progress: dict[int, int]  # What the buffer has once the blocks are stored.
    displaced: dict[int, int]  # The unfinished trajectories that give up their streams, and those.


@dataclasses.dataclass
class Trajectories:
    """What a buffer knows of the trajectories that have not ended."""

    #: The handle of each stream's last step.
    newest: NDArray[np.int64]
    #: As `plan_streams` takes it.
    in_progress: dict[int, int] = dataclasses.field(default_factory=dict)
    #: The handle of the last step of each that gave up its stream, about as long as that is stored.
    displaced: dict[int, int] = dataclasses.field(default_factory=dict)

    def returning(self, steps: Steps, memory: ReplayBuffer) -> tuple[list[int], list[int]]:
        """For those that these steps name again: their last stored handles, and their next rows."""
        starts = steps.bounds[:-1]
        firsts = zip(steps.trajectories[starts].tolist(), steps.order[starts].tolist(), strict=True)
        found = {
            self.displaced[name]: row
            for name, row in firsts
            if name in self.displaced and name not in self.in_progress
        }
        handles = [handle for handle in found if memory.is_live(handle)]
        return handles, [found[handle] for handle in handles]

    def carry_out(self, plan: Plan, blocks: list[NDArray[np.int64]], memory: ReplayBuffer) -> None:
        """Call it once the plan's blocks are stored, with their handles."""
        if plan.displaced:
            gone = itertools.takewhile(
                lambda one: not memory.is_live(one[1]), self.displaced.items()
            )
            for name in {*dict(gone), *plan.displaced}:
                self.displaced.pop(name, None)
            for name, stream in plan.displaced.items():
                self.displaced[name] = int(self.newest[stream])
        for block, handles in zip(plan.blocks, blocks, strict=True):
            self.newest[block.streams] = handles[-1]
        self.in_progress = plan.in_progress


def plan_streams(steps: Steps, in_progress: dict[int, int], limit: int) -> Plan:
    """Where these steps go, among streams 0 to `limit`. It changes nothing.

    `in_progress` maps trajectories to their streams, the longest unheard of first. If no stream is
    free, that one gives its own up, as when a collector was replaced in mid-episode.
    """
    order, bounds, others = steps.order, steps.bounds, dict(in_progress)
    if len(bounds) == 2 and (name := int(steps.trajectories[0])) in others:
        # Fast path: one trajectory that has its stream, as from a single environment.
        stream = others.pop(name)
        if not steps.ended[order[-1]]:
            others[name] = stream
        return Plan([Block(order[:, None], np.array([stream]))], [], others, {})

    names = steps.trajectories[bounds[:-1]]
    streams = np.array([others.pop(name, 0) for name in names.tolist()], np.int64)
    goes_on = ~steps.ended[order[bounds[1:] - 1]]

    # From here on, each array has one entry for each chain, or for each of their bounds.
    chains = bounds_where(goes_on[:-1] | (streams[1:] > 0))
    first, last = chains[:-1], chains[1:] - 1
    bounds, streams, names, goes_on = bounds[chains], streams[first], names[last], goes_on[last]
    lengths = bounds[1:] - bounds[:-1]

    is_new, begun, displaced = goes_on & (streams == 0), [], {}
    if needed := int(np.count_nonzero(is_new)):
        if (total := needed + np.count_nonzero(streams)) > limit:
            raise ValueError(
                f"these steps have {total:,} trajectories in progress, but the buffer has room for "
                f"{limit:,}: make it with num_envs={total}"
            )
        is_free = np.ones(limit + 1, bool)
        is_free[[0, *in_progress.values()]] = False
        begun = np.flatnonzero(is_free)[:needed].tolist()
        displaced = {name: others.pop(name) for name in list(others)[: needed - len(begun)]}
        begun += displaced.values()
        streams[is_new] = begun

    blocks, has_own = [], streams > 0
    for length in set(lengths[has_own].tolist()):
        chosen = has_own & (lengths == length)
        rows = order[bounds[:-1][chosen] + np.arange(length)[:, None]]
        blocks.append(Block(rows, streams[chosen]))
    if not has_own.all():
        blocks.append(Block(order[np.repeat(~has_own, lengths), None], np.zeros(1, np.int64)))
    blocks.sort(key=lambda block: block.rows[0, 0])  # One environment's steps stay in order.
    others.update(zip(names[goes_on].tolist(), streams[goes_on].tolist(), strict=True))
    return Plan(blocks, begun, others, displaced)
