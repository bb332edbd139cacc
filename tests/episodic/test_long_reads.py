"""A long batch is read in chunks, so its neighbours are never all in memory at once."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ecore
from ecore.backends import KnnBackend

SIZE = 3000


class Metered(KnnBackend):
    """Offers each query the same few slots, and notes how many neighbours a search wanted."""

    most_wanted = 0

    def candidates(self, queries, k):
        Metered.most_wanted = max(Metered.most_wanted, len(queries) * k)
        return np.tile([0, 1, 2], (len(queries), 1))


def episodic(keys, **options):
    memory = ecore.EpisodicMemory(SIZE, 1, **options)
    memory.write(keys, keys[:, 0])
    return memory.estimate


def graph(keys, **options):
    memory = ecore.GraphMemory(SIZE, 1, 2, **options)
    memory.add(keys, np.arange(len(keys)) % 2, keys[:, 0], keys, terminated=True)
    return lambda queries: np.column_stack(memory.read(queries))


def novelty(keys, **options):
    memory = ecore.EpisodicNovelty(SIZE, 1, **options)
    memory.observe(keys)
    return memory.peek


@pytest.mark.parametrize("make", [episodic, graph, novelty])
def test_a_search_never_asks_for_many_more_than_a_million_neighbours(make):
    read = make(np.arange(SIZE)[:, None], k=SIZE - 1, backend=Metered)
    Metered.most_wanted = 0
    read(np.full((1000, 1), 0.5))
    assert 0 < Metered.most_wanted <= 2**20


@pytest.mark.parametrize("make", [episodic, graph, novelty])
def test_a_long_batch_reads_as_its_parts_do(make):
    read = make(np.arange(50)[:, None], k=3)
    queries = np.random.default_rng(0).integers(100, size=(2500, 1)) / 2
    assert_array_equal(read(queries), np.concatenate([read(p) for p in np.split(queries, 5)]))
