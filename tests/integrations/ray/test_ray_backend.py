"""The ray kNN backend, on a cluster of three nodes."""

import gc

import numpy as np
import pytest

import ecore
from ecore.backends._gpu.choice import GpuChoice
from ecore.integrations.ray import ShardError
from ecore.testing import check_backend
from tests.support.backend_model import assert_exact, assert_passes_after_fork, normal
from tests.support.sharding import await_death

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.heavy]


def filled(keys, **options):
    index = ecore.backends.create("ray", *keys.shape, **options)
    index.set(np.arange(len(keys)), keys)
    return index


@pytest.fixture(scope="module", autouse=True)
def first(cluster):
    """Keeps the default actors alive from one test to the next."""
    return filled(normal(10, 2))


def test_it_passes_the_conformance_suite():
    assert check_backend("ray") == 1.0


def test_shards_on_their_own_nodes_run_the_backend_asked_for():
    options = {"backend": "numpy", "actor_options": {"resources": {"memory_node": 0.6}}}
    index = filled(normal(1001, 8), **options)
    assert_exact(index, normal(20, 8, seed=1), 7)

    def look(shard):
        held = [(index.name, len(index)) for index in shard._indexes.values()]
        return held, ray.get_runtime_context().get_node_id()

    held, nodes = zip(*index._pool.call_all("__ray_call__", look), strict=True)
    assert held == ([("numpy", 501)], [("numpy", 500)])
    assert len({*nodes, ray.get_runtime_context().get_node_id()}) == 3


def test_the_shards_of_a_node_are_ranked_to_share_its_gpus():
    index = filled(normal(10, 2), shards=3, actor_options={"resources": {"memory_node": 0.1}})

    def look(shard):
        return shard.node(), GpuChoice.rank

    ranks = {}
    for node, rank in index._pool.call_all("__ray_call__", look):
        ranks.setdefault(node, []).append(rank)
    assert sorted(ranks.values()) in ([[0], [0, 1]], [[0, 1, 2]])


def test_it_is_as_exact_as_the_backend_under_it():
    class Rough(ecore.backends.KnnBackend):
        exact, min_recall = False, 0.5

    index = filled(normal(4, 2), backend=Rough)
    assert (index.exact, index.min_recall) == (False, 0.5)


def test_a_memory_acts_as_on_kdtree_and_its_tables_share_actors(first):
    estimates = []
    for backend in ("kdtree", "ray"):
        memory = ecore.EpisodicMemory(50, 4, 3, k=3, backend=backend)
        for seed in range(3):
            memory.write(normal(90, 4, seed), normal(90, 1, seed), np.arange(90) % 3)
            estimates.append(memory.estimate(normal(10, 4, seed + 10)))
    np.testing.assert_array_equal(estimates[:3], estimates[3:])

    def count():
        return first._pool.call_all("__ray_call__", lambda shard: len(shard._indexes))

    gc.collect()  # Earlier tests' indexes must not go between the two counts.
    with_memory = count()
    del memory
    assert count() == [held - 3 for held in with_memory]


def test_bad_options_raise_here():
    with pytest.raises(ecore.BackendUnavailableError, match="no backend is named 'missing'"):
        filled(normal(4, 2), backend="missing")
    with pytest.raises(ValueError, match="backend must be a local one"):
        filled(normal(4, 2), backend="ray")
    with pytest.raises(ValueError, match="backend_options must not set capacity"):
        filled(normal(4, 2), backend_options={"capacity": 9})
    with pytest.raises(ValueError, match="shards must be at least 1"):
        filled(normal(4, 2), shards=0)
    with pytest.raises(ValueError, match="actor_options must not set max_restarts"):
        filled(normal(4, 2), actor_options={"max_restarts": 1})


def test_a_forked_child_gets_an_error_and_no_hang(first):
    def in_child():
        with pytest.raises(ShardError, match="fork"):
            first.search([0, 0], 1)

    assert_passes_after_fork(in_child)


def test_a_dead_shard_is_named_and_then_refilled():
    indexes = [filled(normal(300, 4, seed)) for seed in (0, 1)]
    for index in indexes:
        assert_exact(index, normal(5, 4, seed=2), 3)
    indexes[0]._pool._kill(1)
    await_death(indexes[0]._pool, 1)
    with pytest.raises(ShardError, match="shard 1 of 2 is dead") as caught:
        indexes[0].search(normal(5, 4), 3)
    assert caught.value.shard == 1
    for index in indexes:
        assert_exact(index, normal(5, 4, seed=2), 3)
