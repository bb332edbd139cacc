"""A query that recurs is answered from its last search and the keys written since."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ecore
from ecore.backends import KnnBackend

DIM, SIZE, K = 16, 600, 5


class Counted(KnnBackend):
    searched = 0

    def candidates(self, queries, k):
        Counted.searched += len(queries)
        return np.tile(self.slots(), (len(queries), 1))


def searches_for(read, queries):
    Counted.searched = 0
    read(queries)
    return Counted.searched


def searched_estimates(memory, queries, actions):
    """`query` always searches."""
    found = [memory.query(queries, action, touch=False) for action in range(actions)]
    return np.column_stack([neighbors.values.mean(axis=1) for neighbors in found])


def filled(rng, size=SIZE, dim=DIM, **options):
    memory = ecore.EpisodicMemory(size, dim, k=K, **options)
    memory.write(rng.normal(size=(size, dim)), rng.random(size))
    return memory


@pytest.mark.parametrize("with_ids", [False, True], ids=["keys", "ids"])
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_estimates_equal_fresh_searches_as_keys_come_move_and_go(backend, tied, with_ids):
    rng = np.random.default_rng(0)
    memory = ecore.EpisodicMemory(SIZE, DIM, 2, k=K, update="replace", backend=backend)

    def draw(count):
        return rng.integers(2, size=(count, DIM)) if tied else rng.normal(size=(count, DIM))

    def write(count):
        ids = rng.integers(2 * SIZE, size=count) if with_ids else None
        memory.write(draw(count), rng.random(count), rng.integers(2, size=count), ids)

    states = draw(30) + np.eye(DIM)[0] / 2  # None matches a key.
    write(4 * SIZE)
    for step in range(150):
        if step % 60 == 59:
            memory.clear()
            write(4 * SIZE)
        write(rng.choice([0, 1, 10, 60, 400], p=[0.1, 0.2, 0.4, 0.25, 0.05]))
        queries = states[rng.integers(len(states), size=12)]
        if step % 3 == 0:
            memory.remove(memory.query(queries[:2], step % 2, 2 * K, touch=False).handles[:, ::4])
        # Untouched neighbours age, so they are evicted too.
        estimates = memory.estimate(queries, touch=step % 10 == 0)
        assert_allclose(estimates, searched_estimates(memory, queries, 2), rtol=1e-12)


def test_a_recurring_query_is_not_searched_until_many_keys_have_changed():
    rng = np.random.default_rng(0)
    memory, queries = filled(rng, backend=Counted), rng.normal(size=(8, DIM))
    assert searches_for(memory.estimate, queries) == 8
    assert searches_for(memory.estimate, queries) == 0

    memory.write(np.repeat(queries, K, axis=0) + 1e-3 * rng.normal(size=(8 * K, DIM)), [7] * 8 * K)
    assert searches_for(memory.estimate, queries) == 0
    assert memory.estimate(queries).tolist() == [[7]] * 8

    memory.write(rng.normal(size=(SIZE // 2, DIM)), rng.random(SIZE // 2))
    assert searches_for(memory.estimate, queries) == 8


def test_a_query_is_searched_again_once_a_neighbour_is_evicted():
    rng = np.random.default_rng(0)
    memory = filled(rng, backend=Counted)
    query = memory.get(memory.handles()[:1])["key"] + 1e-3
    before = memory.estimate(query, touch=False)
    memory.write(np.full((1, DIM), 100), [0])
    assert searches_for(lambda keys: memory.estimate(keys, touch=False), query) == 1
    assert memory.estimate(query) != before


def test_writes_beyond_the_log_are_not_missed():
    rng = np.random.default_rng(0)
    memory, query = filled(rng, size=20_000), rng.normal(size=(1, DIM))
    for later_writes in 1000, 1019, 1020, 1100:
        memory.estimate(query)
        nearer = query + rng.normal(size=(K, DIM)) * 10.0 ** (-later_writes / 100 + 9)
        memory.write(nearer, rng.random(K))
        memory.write(rng.normal(size=(later_writes, DIM)), rng.random(later_writes))
        assert_allclose(memory.estimate(query), searched_estimates(memory, query, 1), rtol=1e-12)


def test_only_the_most_recent_queries_are_kept():
    rng = np.random.default_rng(0)
    memory, queries = filled(rng, dim=1024, backend=Counted), rng.normal(size=(2500, 1024))
    before = memory.nbytes
    first = memory.estimate(queries)
    assert 0 < memory.nbytes - before < 9 * 2**20
    assert searches_for(memory.estimate, queries[-100:]) == 0
    assert searches_for(memory.estimate, queries[:100]) == 100
    assert_array_equal(memory.estimate(queries[:100]), first[:100])


def test_a_graph_reads_recurring_states_as_its_copy_does():
    rng = np.random.default_rng(0)
    graph, states = ecore.GraphMemory(SIZE, DIM, 2, k=K), rng.normal(size=(10, DIM))
    for count in [SIZE] + [20] * 20:
        keys, actions = rng.normal(size=(count, DIM)), rng.integers(2, size=count)
        graph.add(keys, actions, rng.random(count), keys, terminated=True)
        fresh = copy.deepcopy(graph)  # Past searches are not part of the state.
        assert_array_equal(np.column_stack(graph.read(states)), np.column_stack(fresh.read(states)))
