"""`extend_from`: checks all the steps of a source, and only then stores them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from gymnasium import spaces
from stable_baselines3.common import buffers

from ecore import replay
from ecore._fields.nesting import map_leaves
from ecore.integrations.sb3 import _sources
from ecore.integrations.sb3._forms import FORMS_OF
from ecore.integrations.sb3._layout import HasSb3Layout

if TYPE_CHECKING:
    from ecore.integrations.sb3._buffer import ReplayBuffer


def extend_from(buffer: ReplayBuffer, source: Any) -> None:
    if source is buffer or source is buffer.memory:
        raise ValueError("source must be another buffer, got this one")
    stretches = _stretches(buffer, source)
    if not (read := list(itertools.islice(stretches, 2))):
        buffer._end_episodes()
        return
    memory, steps = buffer.memory, read[0].steps
    if not len(memory):
        first = (steps["obs"], steps["next_obs"], steps["action"])
        memory = buffer._memory_fitting(*map_leaves(lambda rows: rows[:1], first))
    is_scaled = buffer._env_space is not None and isinstance(buffer.action_space, spaces.Box)
    needs_infos = buffer._info_ring() is not None
    _sources.require_storable(itertools.chain(read, stretches), memory, needs_infos, is_scaled)

    def write(**steps: Any) -> None:
        memory._store.store(memory._converter.extend(**steps))

    buffer._end_episodes()
    buffer._keep(memory)
    # A long source is read again, so that only a little of it is in memory at a time.
    for steps, infos in read if len(read) == 1 else _stretches(buffer, source):
        buffer._store(write, steps, infos)
    buffer._end_episodes()


def _stretches(buffer: ReplayBuffer, source: Any) -> Iterator[_sources.Stretch]:
    if isinstance(source, replay.ReplayBuffer):
        if source not in FORMS_OF:
            return _sources.read_dataset(source, buffer._forms())
        _sources.require_same_actions(FORMS_OF[source].action_space, buffer.action_space)
        return _sources.read_memory(source)
    if not isinstance(source, buffers.ReplayBuffer):
        raise TypeError(
            "source must be a replay buffer of SB3's or an ecore.ReplayBuffer, got "
            f"{type(source).__name__}"
        )
    _sources.require_same_actions(source.action_space, buffer.action_space)
    if isinstance(source, HasSb3Layout):
        return _sources.read_memory(source.memory, cast("ReplayBuffer", source)._info_ring())
    return _sources.read_arrays(source, buffer.n_envs)
