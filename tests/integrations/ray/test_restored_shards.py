"""A shard that is restored in mid-run stores no reset row, and drops or doubles no step."""

import numpy as np
import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer, ShardError
from ecore.replay._writers.intake import Intake
from tests.support.collectors import stored
from tests.support.sharding import SCALARS, await_death

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.heavy, pytest.mark.usefixtures("cluster")]


@pytest.fixture
def buffer():
    """Environments 1 and 3 are on shard 1."""
    options = {"autoreset": "next_step", "demonstrations": ecore.Demonstrations(), **SCALARS}
    buffer = ShardedReplayBuffer(80, num_envs=4, **options)
    yield buffer
    buffer.close()


def add(sender, time, ending=(), envs=(0, 1, 2, 3)):
    """A row with no reward for each environment. Its obs is 10 × the environment + the time."""
    obs = 10 * np.array(envs) + time
    return sender.add(obs, 0, 0.0 * obs, obs + 1, np.isin(envs, ending), False, env_ids=list(envs))


def times(buffer, env):
    return sorted(obs % 10 for obs in stored(buffer) if obs // 10 == env)


def kill(buffer, shard):
    ray.kill(buffer._shards._actors[shard])
    await_death(buffer._shards, shard)


def demonstrate(buffer, pinned=True):
    """One recorded step for each of shard 1's environments, which stops in mid-episode."""
    for env in (1, 3):
        buffer.extend([99], [0], [0], [99], [False], env_ids=env, pinned=pinned)


@pytest.mark.parametrize("through_a_writer", [False, True])
@pytest.mark.parametrize("refill", [None, "pinned", "unpinned"])
def test_it_learns_which_rows_only_reset(buffer, through_a_writer, refill, tmp_path):
    sender = buffer.writer() if through_a_writer else buffer

    def send(time, ending=()):
        add(sender, time, ending)
        if through_a_writer:
            sender.flush()

    send(0, ending=[1])
    buffer.save(tmp_path)  # Shard 1 awaits a reset of environment 1, and a step of environment 3.
    send(1)
    send(2, ending=[3])
    buffer.restore_shard(1, tmp_path)
    if refill:
        demonstrate(buffer, pinned=refill == "pinned")
    send(3)
    send(4)
    assert (times(buffer, 1), times(buffer, 3)) == ([0, 3, 4], [0, 4])


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
def test_after_an_add_met_a_dead_shard_the_caller_may_repeat_it_or_go_on(
    buffer, repeats, is_shared
):
    if is_shared:  # Its adds are then checked on every shard first.
        buffer.writer()
    add(buffer, 0, ending=[0, 1])
    kill(buffer, 1)
    with pytest.raises(ShardError, match="shard 1 of 2 is dead"):
        add(buffer, 1, ending=[2, 3])
    buffer.restore_shard(1)
    demonstrate(buffer)
    if repeats:
        handles = add(buffer, 1, ending=[2, 3])
        assert handles[:2].tolist() == [-1, -1]
        assert buffer.get(handles[2:])["obs"].tolist() == [21, 31]
    add(buffer, 2)
    add(buffer, 3)
    expected = [[0, 2, 3], [2, 3], [0, 1, 3], [1, 3] if repeats else [3]]
    assert [times(buffer, env) for env in range(4)] == expected


def test_a_repeated_add_also_reaches_a_living_shard_that_was_rolled_back(buffer, tmp_path):
    add(buffer, 0)
    buffer.save(tmp_path)
    kill(buffer, 1)
    with pytest.raises(ShardError):
        add(buffer, 1)
    for shard in range(2):
        buffer.restore_shard(shard, tmp_path)
    assert buffer.get(add(buffer, 1))["obs"].tolist() == [1, 11, 21, 31]
    assert len(buffer) == 8


@pytest.mark.parametrize("method", ["save", "checkpoint"])
def test_a_repeated_add_skips_a_shard_whose_save_holds_its_part(buffer, method, tmp_path):
    kill(buffer, 1)
    with pytest.raises(ShardError):
        add(buffer, 0)
    buffer.restore_shard(1)
    getattr(buffer, method)(tmp_path)
    buffer.restore_shard(0)
    for shard in range(2):
        buffer.restore_shard(shard, tmp_path)
    assert buffer.get(add(buffer, 0))["obs"].tolist() == [0, 10, 20, 30]
    assert [times(buffer, env) for env in range(4)] == [[0]] * 4


def test_a_new_episode_that_starts_like_the_failed_add_is_no_repeat(buffer):
    kill(buffer, 1)
    with pytest.raises(ShardError):
        add(buffer, 0)
    buffer.restore_shard(1)
    buffer.end_episodes()
    add(buffer, 0)
    assert [times(buffer, env) for env in range(4)] == [[0, 0], [0], [0, 0], [0]]


@pytest.mark.parametrize("is_restored_again", [False, True])
def test_a_writers_call_that_failed_after_its_reset_row_loses_no_step(buffer, is_restored_again):
    def fail_after_one_row(_):
        attempt = Intake.attempt

        def fail(self, call, write):
            Intake.attempt = attempt
            attempt(self, call.at_times(slice(1)), write)
            raise MemoryError("no room for the rest")

        Intake.attempt = fail

    with buffer.writer() as writer:
        add(writer, 0, ending=[1], envs=[1])
        writer.flush()
        buffer.restore_shard(1)
        buffer._shards.call("__ray_call__", {1: (fail_after_one_row,)})
        obs = np.array([[11], [12], [13]])
        writer.extend(obs, 0, 0.0 * obs, obs + 1, False, False, env_ids=[1])
        with pytest.raises(MemoryError):
            writer.flush()
        if is_restored_again:
            buffer.restore_shard(1)
    assert times(buffer, 1) == [2, 3]


@pytest.mark.parametrize("refill", [None, "pinned", "unpinned"])
def test_a_sender_that_missed_rows_itself_does_not_overrule_the_save(buffer, refill, tmp_path):
    add(buffer, 0)
    add(ray.get(ray.put(buffer)), 1, ending=[1])
    buffer.save(tmp_path)
    buffer.restore_shard(1, tmp_path)
    if refill:
        demonstrate(buffer, pinned=refill == "pinned")
    add(buffer, 2)
    assert (times(buffer, 1), times(buffer, 3)) == ([0, 1], [0, 1, 2])


def test_an_episode_that_went_on_through_extend_is_not_taken_for_cut(buffer, tmp_path):
    add(buffer, 0, ending=[1], envs=[1])
    buffer.save(tmp_path)
    add(buffer, 1, envs=[1])
    add(buffer, 2, envs=[1])
    buffer.extend([13], [0], [0], [14], [False], env_ids=1)
    buffer.restore_shard(1, tmp_path)
    demonstrate(buffer)
    add(buffer, 4, envs=[1])
    assert times(buffer, 1) == [0, 4]


def test_the_check_before_a_store_knows_of_the_missed_rows_too(buffer, tmp_path):
    add(buffer, 0, ending=[1], envs=[0, 1])
    buffer.save(tmp_path)
    add(buffer, 1, envs=[0, 1])
    buffer.restore_shard(1, tmp_path)
    add(buffer, 2)  # The new environments make every shard check it first.
    assert times(buffer, 1) == [0, 2]
