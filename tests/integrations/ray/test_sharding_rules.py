"""What the sharded buffer decides before Ray starts, so these run anywhere."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer
from ecore.integrations.ray._drawing import owners_of_draws
from ecore.integrations.ray._folder import Manifest, saving_into
from ecore.integrations.ray._shards import connect


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_envs": None}, "num_envs must be at least shards=2"),
        ({"shards": 0}, "shards must be at least 1"),
        ({"num_envs": 200}, "capacity must be at least 200"),
        ({"n_step": 3}, "gamma must be given"),
        ({"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction()}, "eviction"),
        ({"snapshots": True}, "snapshots"),
        ({"insert_limit": ecore.InsertLimit(1)}, "insert_limit"),
        ({"directory": "scratch"}, "directory"),
        ({"sampler": ecore.EpisodePrioritized(len)}, "EpisodePrioritized"),
        ({"sampler": {"a": ecore.Prioritized(draw="distinct")}}, "distinct"),
        ({"sampler": ecore.Prioritized(initial="max_stored")}, "max_stored"),
        ({"demonstrations": ecore.Demonstrations(relative=True)}, "relative"),
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        ShardedReplayBuffer(
            100, obs=ecore.Field(), action=ecore.Field(), **{"num_envs": 2} | options
        )


def test_an_unknown_option_is_refused_with_those_that_work():
    message = "ShardedReplayBuffer does not take 'nstep'. It takes shards, .*n_step"
    with pytest.raises(TypeError, match=message) as refusal:
        ShardedReplayBuffer(100, obs=ecore.Field(), action=ecore.Field(), nstep=3)
    assert "eviction" not in str(refusal.value)


def test_it_has_the_local_buffers_methods_but_those_for_refused_options():
    local = ecore.ReplayBuffer(5, obs=ecore.Field(), action=ecore.Field())
    # The class also lists the constructor's options that exist only to refuse assignments.
    names = {name for name in dir(ecore.ReplayBuffer) if hasattr(local, name)}
    missing = {name for name in names if not hasattr(ShardedReplayBuffer, name)}
    refused = {"eviction", "eviction_candidates", "replace", "snapshots", "get_snapshots"}
    assert {name for name in missing if name[0] != "_"} == refused | {"insert_limit", "directory"}


@pytest.mark.parametrize("draw", ["stratified", "independent", "distinct"])
def test_single_draws_follow_the_masses_and_skip_empty_shards(draw):
    random, masses = np.random.default_rng(0), np.array([0.0, 1, 0, 9, 0])
    owners = np.concatenate([owners_of_draws(random, draw, masses, 1) for _ in range(2000)])
    assert set(owners) == {1, 3}
    assert np.mean(owners == 1) == pytest.approx(0.1, abs=0.02)


@pytest.fixture
def manifest(tmp_path):
    manifest = Manifest("0" * 16, shards=2, num_envs=2, entropy=123, batches=[45], masks=[0, 67])
    for shard in range(2):
        Path(manifest.path(tmp_path, shard)).touch()
    manifest.write(tmp_path)
    assert Manifest.read(tmp_path) == manifest
    return manifest


def test_another_capacity_is_refused(manifest, tmp_path):
    with pytest.raises(TypeError, match="capacity cannot change"):
        ShardedReplayBuffer.load(tmp_path, capacity=9)


def test_a_manifest_never_names_a_part_that_a_shard_did_not_write(manifest, tmp_path):
    """A shard that was restarted in the middle of a checkpoint reports no failure."""
    later = dataclasses.replace(manifest, tag="1" * 16, is_checkpoint=True)
    with saving_into(tmp_path):
        (tmp_path / "shard-0").mkdir()
        Path(later.path(tmp_path, 0)).touch()
        with pytest.raises(FileNotFoundError, match=r"restarted.*shard-1"):
            later.write(tmp_path)
    assert Manifest.read(tmp_path) == manifest


def test_the_folder_of_a_local_buffers_checkpoint_is_refused(tmp_path):
    local = ecore.ReplayBuffer(5, obs=ecore.Field(), action=ecore.Field())
    local.checkpoint(tmp_path)
    with pytest.raises(ValueError, match="a folder of its own"), saving_into(tmp_path):
        pass


def test_a_flipped_bit_in_a_manifest_is_refused(manifest, tmp_path):
    path = tmp_path / "manifest.json"
    text = path.read_bytes()
    for at in range(len(text)):
        path.write_bytes(text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :])
        with pytest.raises(ecore.CheckpointError, match="not a usable manifest"):
            ShardedReplayBuffer.load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"shards": 3},
        {"tag": "x"},
        {"tag": "1" * 16},
        {"batches": None},
        {"masks": [0]},
        {"masks": [0, 2**62]},
    ],
)
def test_an_impossible_manifest_is_refused(manifest, tmp_path, change):
    changed = dataclasses.replace(manifest, **change)
    named = {Path(changed.path(tmp_path, shard)) for shard in range(changed.shards)}
    missing = named - set(tmp_path.iterdir())
    for path in missing:
        path.touch()
    changed.write(tmp_path)
    for path in missing:
        path.unlink()
    with pytest.raises(ecore.CheckpointError, match="not a usable manifest"):
        ShardedReplayBuffer.load(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{"max_task_retries": 3}, {"allow_out_of_order_execution": True}, {"max_pending_calls": 9}],
)
def test_actor_options_that_void_the_order_of_writes_are_refused(options):
    fields = {"obs": ecore.Field(), "action": ecore.Field()}
    with pytest.raises(ValueError, match=f"must not set {next(iter(options))}.*order"):
        ShardedReplayBuffer(9, **fields, num_envs=2, actor_options=options)


def test_ray_is_not_started_unasked(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("it started Ray"))
    with pytest.raises(RuntimeError, match=r"call ray\.init\(\) first"):
        connect()
