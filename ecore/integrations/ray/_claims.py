"""Which writer may add to each of a shard's streams, so that no two cut each other's episodes.

A writer asks for a stream before it accepts its first step there. Another may take the stream
between episodes, or once the holder has released it or its process has ended. Steps that are on
their way cannot be recalled, so each call is checked again as it is stored.

The buffer's own `add` holds no stream, as in a local buffer. But rows that follow another sender's
get all of a local buffer's checks, since their own sender cannot know what came before them.
After a restore it is the other way round, so the sender says which rows only reset an environment.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ecore.integrations.ray._shards import import_ray, on_node
from ecore.replay import ReplayBuffer
from ecore.replay._bindings import queue
from ecore.replay._bindings.packing import MAY_HOLD_RESETS, VETTED
from ecore.replay._writers.packed import Call, Ending, PackedSteps

_PROBE_SECONDS = 30
_NOBODY = 0  # An environment's last sender, until one follows the shard's opening or restoring.

#: An environment, and whether its pinned steps are meant.
Stream = tuple[int, bool]


def new_sender() -> int:
    """A number that names one writer, or one copy of the buffer."""
    return secrets.randbits(63)


class Collector(NamedTuple):
    """A writer, and the process that it is in."""

    sender: int
    node: str
    pid: int
    shards: int  # With this, an error can name an environment as the writer does.


def _process_exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:  # If it is another user's, the number has been given out again.
        return False
    return True


def _has_ended(collector: Collector) -> bool:
    """Asks its node. One that gives no answer may be alive, until Ray says that it is gone."""
    ray = import_ray()
    probe = ray.remote(_process_exists).options(**on_node(collector.node, soft=False))
    try:
        return not ray.get(probe.remote(collector.pid), timeout=_PROBE_SECONDS)
    except ray.exceptions.RayError as error:
        return isinstance(error, ray.exceptions.TaskUnschedulableError)


def streams_of(call: Call) -> list[Stream]:
    kinds = (False, True) if isinstance(call, Ending) else (call.pinned,)
    return [(env, pinned) for env in call.env_ids.tolist() for pinned in kinds]


class Claims:
    """Environment numbers are the shard's own, and `buffer` is the one that it holds now."""

    def __init__(self, shard: int) -> None:
        self._shard = shard
        self._holders: dict[Stream, Collector] = {}
        self._unused: set[Stream] = set()  # Those whose holders' first steps are on their way.
        self._last_senders = np.zeros(0, np.int64)  # By environment.

    def ask(self, asker: Collector, streams: list[Stream], buffer: ReplayBuffer) -> None:
        """Grants all of the streams, or raises ValueError."""
        new = self._not_held_by(asker, streams)
        self._grant(asker, new, self._unused, buffer)
        self._unused.update(new)

    def _grant(
        self, asker: Collector, new: list[Stream], reserved: Container[Stream], buffer: ReplayBuffer
    ) -> None:
        for holder, (env, _) in self._in_use(new, reserved, buffer).items():
            if (holder.node, holder.pid) == (asker.node, asker.pid) or not _has_ended(holder):
                raise ValueError(
                    "another collector is in the middle of an episode in environment "
                    f"{env * asker.shards + self._shard}, and the two would cut each other's "
                    "episodes. Give each collector its own env_ids. To hand an environment on, the "
                    "first collector must call end_episodes(), or leave its `with` block. If it "
                    "hangs, call the buffer's end_episodes(env_ids)"
                )
            self.release(holder)
        self._holders.update(dict.fromkeys(new, asker))

    def _not_held_by(self, writer: Collector, streams: list[Stream]) -> list[Stream]:
        return [stream for stream in streams if self._holders.get(stream) != writer]

    def _in_use(
        self, streams: Iterable[Stream], reserved: Container[Stream], buffer: ReplayBuffer
    ) -> dict[Collector, Stream]:
        """One of these streams for each writer that is still using any."""
        held = [stream for stream in streams if stream in self._holders]
        if not held:
            return {}
        episodes = queue.Claims(buffer._engine)
        return {
            self._holders[env, pinned]: (env, pinned)
            for env, pinned in reversed(held)
            if (env, pinned) in reserved or episodes.is_mid_episode(env, pinned)
        }

    def use(self, writer: Collector, call: Call, buffer: ReplayBuffer) -> Call:
        """Returns the part of the call to make: an ending passes over others' environments."""
        if isinstance(call, Ending):
            call = self.own_part(writer, call)
        else:  # These steps are accepted already, so they go before a newcomer's that are to come.
            self._grant(writer, self._not_held_by(writer, streams_of(call)), (), buffer)
        if self._unused:
            self._unused.difference_update(streams_of(call))
        return call

    def note_ending(self, env_ids: NDArray[np.int64]) -> None:
        """The buffer's `end_episodes` also frees streams whose holders have sent nothing."""
        if self._unused:
            self._unused.difference_update(streams_of(Ending(env_ids, None, False)))

    def forget_senders(self) -> None:
        """For a buffer that takes another's place, and may lack each sender's last rows."""
        self._last_senders[:] = _NOBODY

    def catch_up(
        self, sender: int, steps: PackedSteps, buffer: ReplayBuffer, *, is_resumed: bool = False
    ) -> PackedSteps:
        """Tells a buffer that was restored without the rows before these which of them only reset.

        Returns the steps, marked for all of the buffer's checks if they follow another sender's.
        """
        if not len(self._last_senders):
            self._last_senders = np.full(buffer.num_envs or 1, _NOBODY, np.int64)
        last_senders = self._last_senders[steps.env_ids]
        is_known = last_senders == sender
        if steps.resets is not None and not is_known.all():
            missed = (last_senders == _NOBODY) & (steps.resets >= 0)
            is_known |= missed
            if not is_resumed:  # Or else the first rows, which the marks are for, may be stored.
                for env, is_reset in zip(steps.env_ids[missed], steps.resets[missed], strict=True):
                    buffer._store.expect_row(env, is_reset)
        return steps if is_known.all() else steps._replace(traits=steps.traits & ~VETTED)

    def note_sender(self, sender: int, steps: PackedSteps) -> None:
        """For steps that are stored. Only rows straight from an environment tell of its resets."""
        if steps.length and steps.traits & MAY_HOLD_RESETS:
            self._last_senders[steps.env_ids] = sender

    def own_part(self, writer: Collector, call: Call) -> Call:
        """The call without the environments that other writers hold."""
        others = [one[0] for one in streams_of(call) if self._holders.get(one, writer) != writer]
        lanes: NDArray[np.bool_] = np.isin(call.env_ids, others, invert=True)
        return call.in_lanes(lanes, call.env_ids[lanes])

    def release(self, writer: Collector, streams: Iterable[Stream] | None = None) -> None:
        """By default it frees all of the writer's streams."""
        for stream in list(self._holders if streams is None else streams):
            if self._holders.get(stream) == writer:
                del self._holders[stream]
                self._unused.discard(stream)
