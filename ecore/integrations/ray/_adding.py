"""A sharded buffer's own `add` and `extend`, which wait for the shards."""

from __future__ import annotations

from typing import Any

import numpy as np

from ecore.integrations.ray._base import ShardedBase, SpreadSteps
from ecore.integrations.ray._claims import streams_of
from ecore.integrations.ray._drawing import global_handles
from ecore.integrations.ray._writing import raise_unread_losses, share_maxima, split
from ecore.replay._adding import AddsSteps
from ecore.replay._bindings.packing import VETTED, all_have_rewards, pack
from ecore.replay._bindings.rows import StepRows
from ecore.replay._writers.base import repeat_warnings
from ecore.replay._writers.packed import Call, PackedSteps


class AddsToShards(AddsSteps, ShardedBase):
    """A call that finds a shard dead or out of reach is still stored by the others.

    It is kept, so that if the caller makes it again, it reaches only the shards that missed it.
    """

    def _store_converted_rows(self, rows: StepRows) -> Any:
        raise_unread_losses(self._shards)
        repeated = self._repeated_call(rows)
        call = repeated or SpreadSteps(self._checked_steps(rows), {}, {})
        absences = self._send(call)
        if not repeated:
            self._environments.note_rows(rows)
        self._give_up_unfinished(call.steps)
        if absences:
            self._unfinished.append(call)
        share_maxima(self._shards, (maxima for _, maxima, _ in call.replies.values()))
        if absences:
            raise absences[0]
        handles = np.empty((call.steps.length, len(call.steps.env_ids)), np.int64)
        for shard, (own, _, warnings) in call.replies.items():
            repeat_warnings(warnings, self._warned)
            lanes = call.steps.env_ids % self._count == shard
            handles[:, lanes] = global_handles(own, shard, self._count)
        return handles.reshape(rows.shape) if rows.shape else handles.item()

    def _repeated_call(self, rows: StepRows) -> SpreadSteps | None:
        if not self._unfinished:
            return None
        steps = pack(rows)
        return next((call for call in self._unfinished if _are_same(call.steps, steps)), None)

    def _give_up_unfinished(self, later: Call) -> None:
        """No earlier call can be repeated once another has followed it in a stream."""
        if self._unfinished:
            streams = set(streams_of(later))
            self._unfinished = [
                call for call in self._unfinished if streams.isdisjoint(streams_of(call.steps))
            ]

    def _checked_steps(self, rows: StepRows) -> PackedSteps:
        """Raises if any shard would refuse its part, so that no other stores its own."""
        self._environments.check(rows)
        steps = pack(rows)._replace(resets=self._environments.resets(rows))
        if self._may_be_refused(rows, steps) and len(parts := self._parts(steps)) > 1:
            self._shards.call_reachable("check", parts)
        return steps

    def _may_be_refused(self, rows: StepRows, steps: PackedSteps) -> bool:
        """Whether a shard may know of an episode's end that this copy's own checks did not."""
        if rows.needs_history:
            return True
        if self._is_only_sender or not steps.traits & VETTED:
            return False
        # In the other modes, a row that has a reward is never refused.
        return self._config.autoreset == "same_step" or not all_have_rewards(rows)

    def _parts(self, steps: PackedSteps) -> dict[int, tuple[Any, ...]]:
        return {shard: (part, self._sender) for shard, part in split(steps, self._count).items()}

    def _send(self, call: SpreadSteps) -> list[Exception]:
        """Has each shard store its part, unless it has. Returns the errors of those it missed."""
        parts = {s: part for s, part in self._parts(call.steps).items() if s not in call.replies}
        replies, absences = self._shards.call_reachable("store", parts)
        call.replies.update(replies)
        return absences


def _are_same(one: PackedSteps, other: PackedSteps) -> bool:
    """Whether the caller gave the same steps. Those of different sizes are not read."""
    return (
        (one.pinned, one.sizes) == (other.pinned, other.sizes)
        and one.entries.keys() == other.entries.keys()
        and np.array_equal(one.env_ids, other.env_ids)
        and np.array_equal(one.records, other.records)
        and all(np.array_equal(one.entries[key], other.entries[key]) for key in one.entries)
    )
