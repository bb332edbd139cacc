"""Sharded buffers that earlier releases saved open whole, for ever.

`saved/v<N>/sharded` holds them as format version N wrote them. Those files never change.
`scripts/loopback-only python -m tests.persistence.test_saved_shards` adds any that are missing.
"""

from pathlib import Path

import numpy as np
import pytest

import ecore
from ecore._persistent.state import FORMAT_VERSION
from ecore.integrations.ray import ShardedReplayBuffer
from ecore.integrations.ray._folder import Manifest
from tests.integrations.ray.conftest import NODE
from tests.support.sharding import SCALARS

SAVED = Path(__file__).parent / "saved"
FOLDERS = sorted(SAVED.glob("v*/sharded/*"))
STEPS = np.arange(12.0).reshape(6, 2)


def used_buffer(reseeded):
    buffer = ShardedReplayBuffer(20, num_envs=2, sampler=ecore.Prioritized(), seed=0, **SCALARS)
    buffer.extend(STEPS, 1, -STEPS, STEPS + 2, False, priority=STEPS + 1)
    buffer.sample(4)
    if reseeded:
        buffer.reseed(1)
    buffer.sample(4)
    return buffer


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parts[-3]}-{path.name}")
def test_a_manifest_keeps_its_draws_and_names_its_shards(folder):
    manifest = Manifest.read(folder)
    assert (manifest.batches, manifest.reseeded_at) == ([2], folder.name == "reseeded")
    for shard in range(2):
        buffer = ecore.load(manifest.path(folder, shard))
        assert buffer.get(buffer.handles())["obs"].tolist() == STEPS[:, shard].tolist()


if __name__ == "__main__":
    import ray

    ray.init("local", **NODE, resources={"TPU": 0}, include_dashboard=False)
    for name in ("plain", "reseeded"):
        if not (folder := SAVED / f"v{FORMAT_VERSION}" / "sharded" / name).exists():
            used_buffer(name == "reseeded").save(folder)
