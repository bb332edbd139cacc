"""Handles, reads, edits and searches on a sharded buffer, against the local buffer."""

import itertools

import numpy as np
import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer
from tests.support.sharding import SCALARS, assert_same, put

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.heavy, pytest.mark.usefixtures("cluster")]


def test_episodes_come_out_shard_by_shard(buffer):
    put(buffer, [1, 2], 1)
    put(buffer, [5, 6, 7], 0, pinned=True)
    put(buffer, [9], 2)
    episodes = list(buffer.iter_episodes())
    assert [one["obs"].tolist() for one in episodes] == [[5, 6, 7], [9], [1, 2]]
    assert [one["pinned"] for one in episodes] == [True, False, False]
    assert episodes[2]["extras"]["b"].tolist() == [-1, -2]
    assert episodes[0]["obs"].flags.writeable
    begun = buffer.iter_episodes()
    buffer.clear()
    assert list(begun) == []


def test_episodes_come_many_a_trip_and_those_that_have_gone_are_left_out(monkeypatch):
    options = {"obs": ecore.Field((100_000,), "uint8"), "action": ecore.Field((), "int64")}
    buffer = ShardedReplayBuffer(90, shards=1, **options)
    obs, numbers = np.zeros((90, 100_000), np.uint8), np.arange(90)
    buffer.extend(obs, numbers, numbers, obs, numbers % 3 == 2)
    trips, call = [], buffer._shards.call
    monkeypatch.setattr(buffer._shards, "call", lambda *a: trips.append(a[0]) or call(*a))

    def actions(episodes):
        return [episode["action"].tolist() for episode in episodes]

    assert actions(buffer.iter_episodes()) == numbers.reshape(-1, 3).tolist()
    assert trips.count("read_episodes") == 5  # Seven episodes are the fewest that take 4 MB.

    monkeypatch.setattr("ecore.integrations.ray._buffer._HANDLES_A_TRIP", 2)
    episodes = buffer.iter_episodes()
    assert actions([next(episodes)]) == [[0, 1, 2]]
    buffer.extend(obs[:10], 0, numbers[:10], obs[:10], False)
    assert actions(episodes) == [[10, 11], *numbers[12:].reshape(-1, 3).tolist()]


def test_handles_reach_their_own_steps_and_go_stale(buffer):
    first, second = put(buffer, [1, 2], 0), put(buffer, [3, 4], 1)
    handles = [second[1], first[0], second[0]]
    assert buffer.set_extras([*handles, -1], {"b": [7, 8, 9, 10]}) == 3
    batch = buffer.get(handles)
    assert (batch["obs"].tolist(), batch["handle"].tolist()) == ([4, 1, 3], handles)
    assert (batch["extras"]["a"].tolist(), batch["extras"]["b"].tolist()) == ([4, 1, 3], [7, 8, 9])
    assert buffer.get(first[1])["obs"].shape == ()
    assert buffer.get([])["obs"].shape == (0,)
    assert buffer.episodes()["handle"].tolist() == [first[0], second[0]]

    put(buffer, np.arange(500), 1)  # Its shard has one stream of three, so room for 100 steps.
    assert len(buffer) == len(set(buffer.handles())) == 102
    assert buffer.is_live([*handles, -1]).tolist() == [False, True, False, False]
    assert buffer.update_priorities(handles, [5, 5, 5], channel="stratified") == 1
    with pytest.raises(IndexError, match=f"{second[1]} is stale"):
        buffer.get(handles)


def test_reads_and_edits_of_any_shape_equal_a_local_buffers():
    obs = {"front": ecore.Field(), "rear": ecore.Field()}
    options = {"obs": obs, "action": ecore.Field(), "extras": ecore.Field(), "num_envs": 4}
    options |= {"reward": ecore.Field(2), "gamma": 0.5, "sampler": ecore.Prioritized()}
    ours, local = ShardedReplayBuffer(100, **options), ecore.ReplayBuffer(100, **options)
    names = np.arange(20).reshape(5, 4)  # Each is 4 × time + environment.
    obs, next_obs = ({"front": x, "rear": -x} for x in (names, names + 4))
    rewards, results = np.stack([names, -names], axis=-1), []
    windows = ["reward", "steps", "step_rewards", "next_obs.rear", "env_id", "extras"]
    sequences = {"length": 3, "burn_in": 1, "pad": "edge"}
    for buffer in (ours, local):
        handles = buffer.extend(obs, names, rewards, next_obs, names == 9, extras=names)
        named = buffer.get(handles[3, :3], length=4, fields="step_handle")["step_handle"]
        edits = {
            "rewards": buffer.set_rewards(named, np.arange(24).reshape(3, 4, 2)),
            "one reward": buffer.set_rewards(handles[0, 1], [70, 80]),
            "extras": buffer.set_extras(named, np.arange(12).reshape(3, 4)),
            "priorities": buffer.update_priorities(named, np.arange(12).reshape(3, 4)),
            "live": buffer.is_live(named),
            "read back": buffer.get_priorities(handles),
            "totals": np.sort(buffer.episodes()["total_reward"], axis=0),
        }
        with pytest.raises(ValueError, match="reward must"):
            buffer.set_rewards(handles[0, :2], [[1, 1], [1, np.nan]])
        for lengths in ([1, 2], names):
            with pytest.raises(ValueError, match="n_step must"):
                buffer.get(handles, n_step=lengths)
        results.append([
            edits,
            buffer.get(handles, n_step=names % 4 + 1, fields=windows),
            buffer.get(handles[:0], n_step=names[:0], fields=windows),
            buffer.get(handles[1, 1], n_step=2, fields=windows),
            buffer.get(handles[:, 1:2], fields=windows),
            buffer.get(handles, **sequences, fields=["all_obs.front", "valid", "env_id"]),
            buffer.get(handles, length=3, burn_in=1, fields="env_id"),
        ])  # fmt: skip
    for mine, expected in zip(*results, strict=True):
        assert_same(mine, expected)

    fields = ["all_obs.front", "reward", "env_id", "handle", "weight"]
    batch = ours.sample_sequences(200, **sequences, fields=fields)
    assert np.array_equal(batch["env_id"], batch["all_obs"]["front"][:, :-1] % 4)
    assert_same(batch, ours.get(batch["handle"], **sequences, fields=fields), but=["weight"])


def test_a_refused_call_changes_no_shard(buffer):
    with pytest.raises(ValueError, match="nothing to draw"):
        buffer.sample(1, channel="uniform")
    ones = np.ones(3)
    step = {"obs": ones, "action": 0, "reward": ones, "next_obs": ones, "terminated": False}
    step["extras"] = {"a": ones, "b": ones}
    handles = buffer.add(**step)
    for bad in ({"reward": [1, np.nan, 1]}, {"priority": [1, -1, 1]}, {"action": [0, 0.5, 0]}):
        for target in (buffer, buffer.writer()):
            with pytest.raises(ValueError, match=next(iter(bad))):
                target.add(**step | bad)
    with pytest.raises(ValueError, match="priorities"):
        buffer.update_priorities(handles, [2, np.nan, 2], channel="stratified")
    with pytest.raises(ValueError, match="channel must be one of"):
        buffer.sample(1)
    with pytest.raises(ValueError, match="fields must be among"):
        buffer.sample(1, channel="uniform", fields=["obz"])
    assert buffer.get_priorities(buffer.handles(), channel="stratified").tolist() == [1, 1, 1]


def test_nearest_searches_every_shard_and_survives_saves_and_restores(tmp_path):
    options = {
        "extras": {"a": ecore.Field(), "b": ecore.Field()},
        "index": ecore.KnnIndex("extras.a", backend="numpy"),
        "demonstrations": ecore.Demonstrations(),
        "num_envs": 2,
        **SCALARS,
    }
    sharded, local = ShardedReplayBuffer(40, **options), ecore.ReplayBuffer(40, **options)
    values, queries = np.random.default_rng(0).random((3, 6)), [0.1, 0.5, 2]
    for target in sharded, local:
        put(target, values[0, :2], 0, pinned=True)
        put(target, values[1], 0)
        target.set_extras(put(target, values[2], 1)[:2], {"a": [0.11, 3]})
    sharded.save(tmp_path)
    sharded.restore_shard(1, tmp_path)
    loaded = ShardedReplayBuffer.load(tmp_path)
    assert loaded.index == options["index"]
    for buffer, (k, pinned_only) in itertools.product([sharded, loaded], [(5, False), (3, True)]):
        distances, found = buffer.nearest(queries, k, pinned_only=pinned_only)
        expected, handles = local.nearest(queries, k, pinned_only=pinned_only)
        np.testing.assert_array_equal(distances, expected, strict=True)
        np.testing.assert_array_equal(found == -1, handles == -1)
        assert_same(buffer.get(found[found >= 0]), local.get(handles[handles >= 0]))
    with pytest.raises(ValueError, match="the index's key"):
        sharded.set_extras(sharded.handles()[:1], {"a": [np.inf]})
