"""Passing errors, restored shards, seeds and handles, as copies of a sharded buffer see them."""

import gc
import time

import numpy as np
import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer, ShardError
from tests.support.collectors import eventually

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.heavy, pytest.mark.usefixtures("cluster")]

OPTIONS = {"obs": ecore.Field(), "action": ecore.Field(), "num_envs": 2}
STATES = np.arange(202.0).reshape(101, 2)


def fill(buffer):
    return buffer.extend(STATES[:-1], 0, np.ones((100, 2)), STATES[1:], False, False)


@pytest.fixture(scope="module")
def shared():
    return ShardedReplayBuffer(200, **OPTIONS, autoreset="next_step")


@pytest.fixture
def buffer(shared):
    shared.clear()
    fill(shared)
    return shared


@pytest.mark.parametrize("lasting", [False, True])
def test_a_shard_that_is_out_of_reach_is_not_called_dead(buffer, lasting, monkeypatch):
    real, failures = ray.get, iter(range(1000 if lasting else 1))

    def get(*arguments, **options):
        if next(failures, None) is not None:
            raise ray.exceptions.ActorUnavailableError("the connection broke", None)
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(ray, "get", get)
        patch.setattr("ecore.integrations.ray._shards._PAUSES_BETWEEN_PROBES", (0, 0))
        with pytest.raises(ShardError, match=r"shard 0 of 2 is out of reach.*try again") as caught:
            buffer.restore_shard(0) if lasting else len(buffer)
    assert "dead" not in str(caught.value)
    assert "restore_shard" not in str(caught.value)
    assert len(buffer) == 200


def is_alive(name):
    return {"name": name, "namespace": "ecore"} in ray.util.list_named_actors(all_namespaces=True)


def test_a_restored_shard_lives_exactly_as_long_as_any_copy():
    original = ShardedReplayBuffer(200, **OPTIONS)
    copy, name = ray.get(ray.put(original)), f"{original._shards.name}-1"
    ray.kill(original._shards._actors[1])
    eventually(lambda: not is_alive(name))  # A kill takes a moment.

    @ray.remote(max_calls=1)  # Its process ends with the call.
    def restore(buffer):
        buffer.restore_shard(1)
        fill(buffer)

    ray.get(restore.remote(original))
    del original
    gc.collect()
    time.sleep(1)  # Ray would need a moment to end an actor that nobody holds.
    assert len(copy) == 200
    del copy

    def has_ended():
        gc.collect()
        return not is_alive(name)

    eventually(has_ended)


def test_reseed_and_load_start_the_same_stream(buffer, tmp_path):
    def draws(each):
        return each.sample(20)["obs"].tolist()

    draws(buffer)
    buffer.reseed([1, 2])
    first = draws(buffer)
    buffer.save(tmp_path)
    second = draws(buffer)
    buffer.reseed([1, 2])
    assert draws(buffer) == first != second
    assert draws(ShardedReplayBuffer.load(tmp_path)) == second
    assert draws(ShardedReplayBuffer.load(tmp_path, seed=[1, 2])) == first


def test_copies_of_an_unseeded_buffer_choose_their_shards_independently(buffer):
    buffer.reseed()
    stored = ray.put(buffer)
    assert {ray.get(stored).sample(1)["obs"].item() % 2 for _ in range(40)} == {0, 1}


def test_narrow_handles_are_refused(buffer):
    handles = buffer.handles()
    assert buffer.is_live(handles.astype(np.int32)).all()
    narrow = handles[:1].astype(np.int8)
    for call in (buffer.get, buffer.is_live, lambda h: buffer.update_priorities(h, [1])):
        with pytest.raises(ValueError, match="too narrow"):
            call(narrow)


def test_a_step_after_an_unannounced_reset_is_stored_or_refused(buffer):
    buffer.add([0, 0], 0, [1, 1], [1, 1], True, False)
    with pytest.raises(ValueError, match="end_episodes"):
        buffer.add([5, 5], 0, [0, 0], [6, 6], False, False)
    assert buffer.is_live(buffer.add([5, 5], 0, [1, 1], [6, 6], False, False)).all()
