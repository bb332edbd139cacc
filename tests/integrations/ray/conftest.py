"""A local Ray cluster of several nodes, and a buffer on it, for tests that are marked `ray`."""

import os

import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer
from tests.support.sharding import CHANNELS, SCALARS

NODE = {"num_cpus": 1, "object_store_memory": 100 << 20}


@pytest.fixture(scope="session")
def cluster():
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    assert "ECORE_LOOPBACK_ONLY" in os.environ, "a test that starts Ray needs the `ray` marker"
    cluster = Cluster()
    try:
        cluster.add_node(**NODE, resources={"TPU": 0}, include_dashboard=False)
        for _ in range(2):
            cluster.add_node(**NODE, resources={"TPU": 0, "memory_node": 1})
        ray.init(address=cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def shared(cluster):
    options = {"extras": {"a": ecore.Field(), "b": ecore.Field()}, "sampler": CHANNELS}
    demonstrations = ecore.Demonstrations()
    return ShardedReplayBuffer(
        300, num_envs=3, seed=0, demonstrations=demonstrations, **SCALARS, **options
    )


@pytest.fixture
def buffer(shared):
    """Environments 0 and 2 are on shard 0, and environment 1 is on shard 1."""
    shared.clear()
    return shared
