"""Moves a memory's steps into one with other options, as a loaded buffer needs."""

from __future__ import annotations

import numpy as np

from ecore import replay
from ecore._persistent.edited import EditedSource
from ecore._persistent.state import Chunks, MemorySource
from ecore.replay._files import saving


def move_steps(old: replay.ReplayBuffer, new: replay.ReplayBuffer) -> None:
    """Fills `new`, which is empty and has the same capacity, fields and environments.

    The saved state streams from one to the other, so the handles, the open episodes and the random
    stream all go on. Priorities are kept if both have them, and otherwise start out equal.
    """
    with old._lock, old._scanning():
        state = old._state()
        source = EditedSource(MemorySource(state.config, {}))
        for name, array in state.arrays.items():
            parts = array.parts if isinstance(array, Chunks) else [array]
            source.put_parts(name, array.dtype, array.shape, parts.__iter__)
        if new.sampler != old.sampler:
            source.config["counters"]["max_seen"] = [1.0]
            for name in new.sampler._saved_arrays:
                source.put(f"channel.0.{name}", np.ones(len(old)))
        saving.restore(source, new._config, new._layout, new._engine)
    if new._search is not None:
        new._search.index_loaded_steps()
    new._stream.take_over(old._stream)
    if new.sampler != old.sampler and isinstance(old.sampler, replay.Prioritized):
        handles = old.handles()
        errors = np.maximum(old.get_priorities(handles) - old.sampler.epsilon, 0)
        new.update_priorities(handles, errors)
