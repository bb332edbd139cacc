"""A local Ray cluster of several nodes. Only tests marked `ray` may use it."""

import os

import pytest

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
