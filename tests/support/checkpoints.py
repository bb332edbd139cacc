"""Buffers that keep changing, and ways to look at their checkpoints."""

import json
import os

import numpy as np

import ecore
from ecore._persistent.opening import open_saved
from ecore._persistent.state import whole_copy
from tests.support.specimens import assert_identical


def walk(buffer, rng, steps):
    """Adds some steps in episodes, and updates the priorities of eight times as many."""
    spec = buffer.obs_spec
    obs = rng.integers(256, size=(steps + 1, *spec.shape)).astype(spec.dtype)
    more = (
        {"snapshot": [rng.bytes(n) for n in rng.integers(999, size=steps)]}
        if buffer.snapshots
        else {}
    )
    buffer.extend(obs[:-1], np.zeros(steps), rng.random(steps), obs[1:], False, **more)
    buffer.end_episodes()
    handles = buffer.sample(8 * steps, fields=["handle"])["handle"]
    buffer.update_priorities(handles, 0.5 + rng.random(len(handles)))


def ring(capacity, width=400, **options):
    """A full prioritized buffer."""
    options = {"obs": ecore.Field((width,)), "action": ecore.Field(), **options}
    buffer = ecore.ReplayBuffer(capacity, sampler=ecore.Prioritized(), seed=0, **options)
    walk(buffer, np.random.default_rng(9), capacity)
    return buffer


def state_of(thing):
    """What `save` would write."""
    with thing._lock:
        state = thing._file_state()
        arrays = {name: whole_copy(array) for name, array in state.arrays.items()}
    return json.dumps(state.config), arrays


def assert_holds(folder, thing):
    with open_saved(folder) as saved, saved.verifying():
        arrays = {name: saved.read(name, *layout) for name, layout in saved.layouts.items()}
    assert_identical((json.dumps(saved.config), arrays), state_of(thing))


def files_of(folder):
    return set(os.listdir(folder))


def size_of(folder, but=frozenset()):
    return sum((folder / name).stat().st_size for name in files_of(folder) - but)
