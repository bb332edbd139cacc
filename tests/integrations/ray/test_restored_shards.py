"""A shard that is restored in mid-run stores no reset row, and drops or doubles no step."""

import numpy as np
import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer, ShardError
from tests.support.collectors import eventually, stored
from tests.support.sharding import SCALARS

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
    actor = buffer._shards._actors[shard]
    ray.kill(actor)
    eventually(lambda: buffer._shards.call_reachable("__ray_ready__", {shard: ()})[1])


@pytest.mark.parametrize("through_a_writer", [False, True])
@pytest.mark.parametrize("reloads_demonstrations", [False, True])
def test_it_learns_which_rows_only_reset(
    buffer, through_a_writer, reloads_demonstrations, tmp_path
):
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
    for env in (1, 3) if reloads_demonstrations else ():
        buffer.extend([99], [0], [0], [99], [True], env_ids=env, pinned=True)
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
    if repeats:
        handles = add(buffer, 1, ending=[2, 3])
        assert handles[:2].tolist() == [-1, -1]
        assert buffer.get(handles[2:])["obs"].tolist() == [21, 31]
    add(buffer, 2)
    add(buffer, 3)
    expected = [[0, 2, 3], [2, 3], [0, 1, 3], [1, 3] if repeats else [3]]
    assert [times(buffer, env) for env in range(4)] == expected


def test_a_sender_that_missed_rows_itself_does_not_overrule_the_save(buffer, tmp_path):
    add(buffer, 0)
    add(ray.get(ray.put(buffer)), 1, ending=[1])
    buffer.save(tmp_path)
    buffer.restore_shard(1, tmp_path)
    add(buffer, 2)
    assert (times(buffer, 1), times(buffer, 3)) == ([0, 1], [0, 1, 2])


def test_the_check_before_a_store_knows_of_the_missed_rows_too(buffer, tmp_path):
    add(buffer, 0, ending=[1], envs=[0, 1])
    buffer.save(tmp_path)
    add(buffer, 1, envs=[0, 1])
    buffer.restore_shard(1, tmp_path)
    add(buffer, 2)  # The new environments make every shard check it first.
    assert times(buffer, 1) == [0, 2]
