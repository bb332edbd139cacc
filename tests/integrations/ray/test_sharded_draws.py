"""A sharded buffer draws and weights its steps as one buffer would."""

import numpy as np
import pytest

from ecore.integrations.ray import ShardedReplayBuffer
from tests.support.sharding import CHANNELS, SCALARS, put

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.heavy, pytest.mark.usefixtures("cluster")]


def test_shards_with_priorities_1_and_9_are_drawn_and_weighted_globally(buffer):
    put(buffer, [1], 0, priority=1)
    put(buffer, [9], 1, priority=9)
    batch = buffer.sample(1000, channel="stratified")
    assert np.mean(batch["obs"] == 9) == 0.9
    np.testing.assert_allclose(batch["weight"], np.where(batch["obs"] == 9, 1 / 9, 1), rtol=1e-6)
    sequences = buffer.sample_sequences(10, 2, channel="stratified")
    np.testing.assert_allclose(sequences["weight"], 1 / sequences["obs"][:, 0], rtol=1e-6)
    assert ([sequences["handle"], [-1] * 10] == sequences["step_handle"].T).all()


@pytest.mark.parametrize("channel", ["stratified", "independent", "uniform"])
def test_frequencies_pass_a_chi_squared_test_on_uneven_shards(buffer, channel):
    put(buffer, np.arange(1, 9), 0, priority=np.arange(1, 9))
    put(buffer, [9, 10], 1, priority=[9, 10])
    draws = np.concatenate([buffer.sample(101, channel=channel)["obs"] for _ in range(40)])
    shares = np.full(10, 0.1) if channel == "uniform" else np.arange(1, 11) / 55
    expected = shares * len(draws)
    seen = np.bincount(draws.astype(int), minlength=11)[1:]
    assert ((seen - expected) ** 2 / expected).sum() < 27.9  # 9 degrees of freedom, p = 0.001


def test_the_samplers_options_hold_across_shards(buffer):
    put(buffer, [1], 0, priority=1e-9)
    put(buffer, [2, 4], 1, priority=[2, 4])
    batch = buffer.sample(50, channel="independent")
    np.testing.assert_allclose(batch["weight"], 2 / batch["obs"])
    assert sorted(buffer.sample(3, channel="distinct")["obs"]) == [1, 2, 4]
    with pytest.raises(ValueError, match="at most the 3 steps"):
        buffer.sample(4, channel="distinct")
    for beta in (0, 0.5, 1, 1):
        batch = buffer.sample(4, channel="annealed", fields=["weight", "priority"])
        np.testing.assert_allclose(batch["weight"], (1e-9 / batch["priority"]) ** beta, rtol=1e-6)
    put(buffer, [7], 1, pinned=True)
    assert buffer.sample(5, channel="uniform", pinned_only=True)["obs"].tolist() == [7] * 5
    assert (buffer.num_pinned, buffer.sample(0, channel="uniform")["obs"].shape) == (1, (0,))


def test_a_new_step_gets_the_largest_priority_seen_on_any_shard(buffer):
    handles = put(buffer, [1], 0)
    assert buffer.update_priorities(handles, [50], channel="stratified") == 1
    new = put(buffer, [2], 1)[0]
    assert buffer.get_priorities(new, channel="stratified") == 50
    assert buffer.get_priorities(new, channel="independent") == 1
    with buffer.writer() as writer:
        put(writer, [3], 1, priority={"independent": 70})
    assert buffer.get_priorities(put(buffer, [4], 2), channel="independent") == [70]


@pytest.mark.parametrize("option", [{"newest": 5}, {"pinned_fraction": 0}, {"full": True}])
def test_restricted_draws_are_refused_by_name(buffer, option):
    put(buffer, [1, 2], 0)
    (name,) = option
    calls = [lambda: buffer.sample_sequences(2, 2, channel="uniform", **option)]
    calls += [lambda: buffer.sample(2, channel="uniform", **option)] * (name != "full")
    calls += [lambda: buffer.handles(**option)] * (name == "newest")
    for call in calls:
        with pytest.raises(ValueError, match=f"cannot take {name}="):
            call()
    off = {name: False if name == "full" else None}
    assert len(buffer.sample_sequences(2, 2, channel="uniform", **off)["obs"]) == 2


def test_batches_are_fresh_or_the_callers_own(buffer):
    put(buffer, [5], 1)
    batch = buffer.sample(3, channel="uniform")
    batch["obs"][:] = 0
    out = {"obs": np.zeros(3, np.float32), "extras": {"b": np.zeros(3, np.float32)}}
    assert buffer.sample(3, channel="uniform", out=out)["obs"] is out["obs"]
    assert (out["obs"].tolist(), out["extras"]["b"].tolist()) == ([5] * 3, [-5] * 3)
    with pytest.raises(ValueError, match=r"out for obs must be float32 of shape \(2,\)"):
        buffer.sample(2, channel="uniform", out=out)


def test_one_shard_draws_in_one_round_trip(monkeypatch):
    buffer = ShardedReplayBuffer(10, shards=1, sampler=CHANNELS, **SCALARS)
    buffer.extend([1, 9], 0, [0, 0], [9, 2], False, priority=[1, 9])
    sent, submit = [], buffer._shards.submit
    monkeypatch.setattr(buffer._shards, "submit", lambda *a: sent.append(a[1]) or submit(*a))
    for beta in (0, 0.5, 1):
        batch = buffer.sample(10, channel="annealed")
        assert sorted(batch["obs"]) == [1] + [9] * 9
        np.testing.assert_allclose(batch["weight"], batch["obs"] ** -beta, rtol=1e-6)
    assert len(sent) == 3


def test_any_slice_of_a_stratified_batch_is_as_fair_as_the_whole(buffer):
    for env_id in range(2):
        put(buffer, np.arange(50) + 50 * env_id, env_id)
    means = buffer.sample(4096, channel="stratified")["obs"].reshape(4, -1).mean(axis=1)
    assert np.ptp(means) < 6
