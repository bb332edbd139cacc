"""A memory's hash stays right while it grows, and small tables take little more than their keys."""

import numpy as np
import pytest

import ecore
from ecore._core import runtime


def test_keys_are_found_while_the_hash_moves_to_larger_cells():
    rng = np.random.default_rng(0)
    keys = np.arange(20_000, dtype=np.float32)[:, None]
    memory, handles = ecore.EpisodicMemory(len(keys), 1, backend="kdtree"), np.full(len(keys), -1)
    for row, key in enumerate(keys):
        handles[row] = memory.write(key, 0)
        if row % 3 == 0:
            gone = rng.integers(row + 1)
            memory.remove(handles[gone : gone + 1])
            handles[gone] = -1
        # A move lasts a few dozen writes, from the time when the size passes a power of two.
        if len(memory) % 1024 < 20:
            np.testing.assert_array_equal(memory.find(keys[: row + 1]), handles[: row + 1])


@pytest.mark.parametrize("dim", [15, 16, 37, 64])
def test_equal_keys_match_whatever_their_zeros_signs_and_the_simd_level(simd, dim):
    rng = np.random.default_rng(dim)
    keys = np.unique(rng.integers(-1, 2, size=(200, dim)), axis=0).astype(np.float32)
    memory = ecore.EpisodicMemory(len(keys), dim, backend="kdtree")
    handles = memory.write(keys, np.zeros(len(keys)))
    runtime.set_simd_level("scalar")
    np.testing.assert_array_equal(memory.find(np.where(keys == 0, -0.0, keys)), handles)


def test_novelty_for_many_environments_takes_little_more_than_its_keys():
    rng = np.random.default_rng(0)
    novelty = ecore.EpisodicNovelty(30_000, 32, 64, backend="kdtree")
    empty = novelty.nbytes
    for _ in range(100):
        novelty.observe(rng.standard_normal((64, 32)))
    assert len(novelty) * 128 < novelty.nbytes - empty < 2 * len(novelty) * 128
    novelty.end_episodes()
    assert novelty.nbytes == empty > 0
