"""Steps reach the right shards, from writers, other processes and real environments."""

import time

import numpy as np
import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer, ShardError
from tests.support.collectors import eventually
from tests.support.sharding import SCALARS, assert_same, put
from tests.support.subprocesses import output_of

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.heavy, pytest.mark.usefixtures("cluster")]


@pytest.fixture(autouse=True)
def _only_full_batches(monkeypatch):
    """What the writers of this process send must not depend on the clock."""
    monkeypatch.setattr("ecore.integrations.ray._writing.LONGEST_DELAY", 3600)


def test_a_writer_batches_its_calls_and_bounds_its_queue(buffer, monkeypatch):
    sent, submit = [], buffer._shards.submit
    monkeypatch.setattr(buffer._shards, "submit", lambda *a: sent.append(a[1]) or submit(*a))
    with buffer.writer(batch_size=10, max_pending=2) as writer:
        put(writer, [0], 1)
        stall = submit(1, "__ray_call__", lambda shard: time.sleep(0.5) or time.monotonic())
        for value in range(1, 35):
            put(writer, [value], 1)
            assert len(writer._pending[1]) <= 2
        assert time.monotonic() >= ray.get(stall)  # The third message had to wait for the shard.
    assert sent == ["ask"] + ["write"] * 4
    assert buffer.get(buffer.handles())["obs"].tolist() == list(range(35))


def test_collectors_in_other_processes_share_the_buffer(buffer):
    @ray.remote(num_cpus=1)
    def collect(buffer, env_id):
        with buffer.writer(batch_size=8) as writer:
            for t in range(30):
                writer.add(t, env_id, 1, t + 1, False, extras={"a": 0, "b": 0}, env_ids=env_id)

    ray.get([collect.remote(buffer, env_id) for env_id in range(3)])
    episodes = buffer.episodes()
    assert episodes["length"].tolist() == [30] * 3
    assert (episodes["handle"] % 2 == buffer.get(episodes["handle"])["action"] % 2).all()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_it_stores_what_a_local_buffer_stores_from_real_environments(mode):
    gym = pytest.importorskip("gymnasium")
    envs = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    envs.action_space.seed(0)
    options = {"n_step": 3, "gamma": 0.5}
    local = ecore.ReplayBuffer.for_env(envs, 1000, **options)
    sharded = ShardedReplayBuffer.for_env(envs, 1000, **options)
    obs, _ = envs.reset(seed=0)
    steps = []
    for _ in range(80):
        action = envs.action_space.sample()
        *outcome, info = envs.step(action)
        steps.append(((obs, action, outcome[1], outcome[0], *outcome[2:]), info))
        obs = outcome[0]

    theirs = np.array([local.add(*step, info=info) for step, info in steps])
    ours = np.array([sharded.add(*step, info=info) for step, info in steps])
    np.testing.assert_array_equal(ours < 0, theirs < 0)
    expected = local.get(theirs[theirs >= 0])
    assert expected["terminated"].any()
    assert_same(sharded.get(ours[ours >= 0]), expected)
    assert_same(
        *(b.get(h[h >= 0], length=4, burn_in=2) for b, h in [(sharded, ours), (local, theirs)])
    )

    directly = sharded.get(sharded.handles())
    sharded.clear()
    with sharded.writer(batch_size=50) as writer:
        for step, info in steps:
            writer.add(*step, info=info)
    assert_same(sharded.get(sharded.handles()), directly)


def test_nested_frames_and_whole_episodes_work_on_shards(tmp_path):
    def admit(episode):
        return len(episode["reward"]) > 1

    spec = {"image": ecore.Frames((2, 4, 4), stack=2, compress=True), "pair": (ecore.Field(),) * 2}
    options = {"obs": spec, "action": ecore.Field((2,)), "num_envs": 2, "durations": True}
    options["admission"] = ecore.WholeEpisodes(admit=admit)
    local, sharded = ecore.ReplayBuffer(20, **options), ShardedReplayBuffer(20, **options)

    def observe(t):
        return {"image": np.full((2, 2, 4, 4), t), "pair": [[t, t], np.array([[t], [t]])]}

    for buffer in (local, sharded):
        for t in range(4):
            ends = [t == 0, False]
            buffer.add(
                observe(t), np.eye(2), [1, 2], observe(t + 1), ends, duration=2, env_ids=[1, 0]
            )
        assert (len(buffer), buffer.num_waiting) == (0, 7)
        buffer.end_episodes([0], bootstrap=10)
        buffer.end_episodes(bootstrap=[0, 20])
    sharded.save(tmp_path)
    sharded.clear()
    for shard in range(2):
        sharded.restore_shard(shard, tmp_path)
    assert len(sharded) == 7
    assert_same(sharded.get(sharded.handles()), local.get(local.handles()))


def test_end_episodes_discards_waiting_steps_and_refuses_to_where_none_wait(buffer):
    waiting = ShardedReplayBuffer(20, num_envs=2, admission=ecore.WholeEpisodes(), **SCALARS)
    waiting.add([1, 2], 0, [0, 0], [3, 4], False)
    waiting.end_episodes([1], discard=True)
    waiting.end_episodes()
    assert waiting.get(waiting.handles())["obs"].tolist() == [1]
    with pytest.raises(ValueError, match="discard needs"):
        buffer.end_episodes(discard=True)


def test_a_missing_final_obs_is_refused_in_the_collector_unless_a_life_was_lost():
    buffer = ShardedReplayBuffer(20, num_envs=2, autoreset="same_step", **SCALARS)

    def add(target, frames, ended, **info):
        info |= {"episode_frame_number": np.array(frames), "env_id": np.arange(2)}
        target.add([0, 0], 0, [0, 0], [0, 0], [False, ended], False, info=info)

    with buffer.writer() as writer:
        for target in buffer, writer:
            add(target, [4, 4], False)
            add(target, [8, 8], True, final_obs=np.zeros(0))
            with pytest.raises(ValueError, match=r"info\['final_obs'\]\[1\]"):
                add(target, [12, 2], True)
    assert len(buffer) == 8


def test_a_lost_life_passes_in_a_fresh_collector_and_when_it_is_tried_again(monkeypatch):
    buffer = ShardedReplayBuffer(20, shards=1, autoreset="same_step", **SCALARS)

    def add(target, frame, ended=True):
        info = {"episode_frame_number": frame, "env_id": 0}
        target.add(frame, 0, 0, frame + 4, ended, info=info)

    def out_of_reach(*arguments):
        raise ShardError("shard 0 of 1 is out of reach for now: try again", 0)

    def add_twice(target, frame, failing):
        with monkeypatch.context() as patch:
            patch.setattr(buffer._shards, failing, out_of_reach)
            with pytest.raises(ShardError, match="try again"):
                add(target, frame)
        add(target, frame)

    add(buffer, 4, ended=False)
    add(ray.get(ray.put(buffer)), 8)
    add_twice(buffer, 12, "submit")
    with buffer.writer(batch_size=1, max_pending=1) as writer:
        add(writer, 16)
        add_twice(writer, 20, "result")
    assert buffer.get(buffer.handles())["obs"].tolist() == [4, 8, 12, 16, 20]


def test_a_writer_ends_episodes_in_order_with_its_steps():
    buffer = ShardedReplayBuffer(20, num_envs=2, admission=ecore.WholeEpisodes(), **SCALARS)
    with buffer.writer() as writer:
        writer.add([1, 2], 0, [0, 0], [3, 4], False)
        writer.end_episodes([1, 0], bootstrap=[200, 100])
        writer.add([3, 4], 0, [0, 0], [5, 6], False)
    assert buffer.get(buffer.handles())["return"].tolist() == pytest.approx([99, 198])
    assert buffer.num_waiting == 2


def test_a_writers_reset_rows_take_no_room_from_pinned_steps():
    options = {"autoreset": "next_step", "demonstrations": ecore.Demonstrations()}
    buffer = ShardedReplayBuffer(20, num_envs=2, **options, **SCALARS)
    with buffer.writer() as writer:
        for t in range(12):
            writer.add([t % 3] * 2, 0, [0, 0], [(t + 1) % 3] * 2, t % 3 == 1, False, pinned=True)
    assert buffer.num_pinned == 16


def test_a_writer_flushes_when_it_is_dropped_and_when_its_program_exits(buffer, cluster):
    put(buffer.writer(), [1, 2], 1)
    assert len(buffer) == 2
    code = f"""
    import atexit, ray
    from ecore.integrations.ray import ShardedReplayBuffer

    ray.init(address={cluster.address!r}, logging_level="ERROR", log_to_driver=False)
    buffer = ShardedReplayBuffer(10, shards=1, obs=Field(), action=Field())
    atexit.register(lambda: print(len(buffer)))  # It runs after the writer's handler.
    writer = buffer.writer()
    writer.add(0, 0, 0, 1, False)
    """
    assert output_of('import warnings; warnings.simplefilter("ignore")', code) == "1"


def test_an_actor_that_ends_normally_flushes_its_writer(buffer):
    @ray.remote(num_cpus=0)
    class Collector:
        def collect(self, buffer):
            ecore.integrations.ray._writing.LONGEST_DELAY = 3600
            self.writer = buffer.writer()
            self.writer.add(0, 0, 1, 1, False, extras={"a": 0, "b": 0}, env_ids=0)

    collector = Collector.remote()
    ray.get(collector.collect.remote(buffer))
    assert len(buffer) == 0
    del collector
    eventually(lambda: len(buffer) == 1)


def test_steps_arrive_without_a_flush(buffer):
    @ray.remote(num_cpus=0)
    class Collector:
        def __init__(self, buffer):
            self.writer = buffer.writer(max_pending=1)

        def collect(self, t):
            self.writer.add(t, 0, 1, t + 1, False, extras={"a": 0, "b": 0}, env_ids=0)
            return len(self.writer._pending[0])

    collector = Collector.remote(buffer)
    for t in range(4):
        assert ray.get(collector.collect.remote(t)) <= 2
        eventually(lambda t=t: len(buffer) == t + 1)
    ray.kill(collector)
    assert buffer.get(buffer.handles())["obs"].tolist() == [0, 1, 2, 3]


def test_a_writers_messages_are_bounded_in_bytes():
    buffer = ShardedReplayBuffer(
        20, shards=1, obs=ecore.Field((500_000,), "uint8"), action=ecore.Field()
    )
    writer, frames = buffer.writer(max_pending=1), np.zeros((2, 500_000), np.uint8)
    for _ in range(15):
        writer.add(frames[0], 0, 0, frames[1], False)
        assert len(writer._queue) <= 4
    assert len(buffer) >= 10


def test_steps_whose_answer_was_lost_are_sent_again_and_stored_once(buffer, monkeypatch):
    def out_of_reach(*arguments):
        raise ShardError("shard 1 of 2 is out of reach for now: try again", 1)

    with buffer.writer(batch_size=2) as writer:
        for value in range(7):
            put(writer, [value], 1)
        with monkeypatch.context() as patch:
            patch.setattr(buffer._shards, "result", out_of_reach)
            with pytest.raises(ShardError, match="try again"):
                writer.flush()
        assert writer.discard_failed() == 0
    assert buffer.get(buffer.handles())["obs"].tolist() == list(range(7))


def test_a_step_that_is_accepted_but_cannot_be_sent_raises_only_in_a_later_call(
    buffer, monkeypatch
):
    def no_memory(*arguments):
        raise MemoryError("no room to send it")

    with buffer.writer(batch_size=1, max_pending=1) as writer:
        writer.end_episodes([1])  # A first call waits for the shard.
        writer.flush()
        with monkeypatch.context() as patch:
            patch.setattr(buffer._shards, "submit", no_memory)
            put(writer, [0], 1)
            with pytest.raises(MemoryError, match="no room"):
                put(writer, [1], 1)
        put(writer, [1], 1)
    assert buffer.get(buffer.handles())["obs"].tolist() == [0, 1]


def test_a_call_that_fails_is_tried_again_in_order_until_it_is_discarded():
    failures = [OSError("no room, for now")]

    def admit(episode):
        if failures:
            raise failures.pop()
        return 1 // int(episode["obs"][0] - 3) < 9

    buffer = ShardedReplayBuffer(
        20, shards=1, admission=ecore.WholeEpisodes(admit=admit), **SCALARS
    )
    with buffer.writer(batch_size=2) as writer:
        for t in range(7):
            writer.add(t, 0, 0, t + 1, t != 3)
        for error in (OSError, ZeroDivisionError, ZeroDivisionError):
            with pytest.raises(error):
                writer.flush()
        assert writer.discard_failed() == 2
    assert buffer.get(buffer.handles())["obs"].tolist() == [0, 1, 2, 5, 6]


def test_a_bare_end_episodes_ends_only_the_writers_own():
    buffer = ShardedReplayBuffer(20, num_envs=2, admission=ecore.WholeEpisodes(), **SCALARS)
    buffer.add(10, 0, 0, 11, False, env_ids=1)
    with buffer.writer() as writer:
        writer.add(0, 0, 0, 1, False, env_ids=0)
        writer.end_episodes()
    assert (len(buffer), buffer.num_waiting) == (1, 1)


def test_the_row_after_an_end_follows_the_local_rule_and_no_shard_stores_a_refused_call(tmp_path):
    saved = ShardedReplayBuffer(40, num_envs=2, autoreset="next_step", **SCALARS)
    saved.add([1, 11], 0, [0, 0], [2, 12], [True, False], False)
    saved.save(tmp_path)
    assert saved.add([21, 31], 0, [0, 0], [22, 32], [True, False], False).min() >= 0
    assert (saved.add([22, 32], 0, [0, 0], [40, 33], False, False) < 0).tolist() == [True, False]
    loaded, other = (ShardedReplayBuffer.load(tmp_path) for _ in range(2))
    with pytest.raises(ValueError, match="end_episodes"):
        loaded.add([21, 12], 0, [0, 0], [22, 13], False, False)
    assert len(loaded) == 2
    assert (loaded.sample(64)["handle"] != other.sample(64)["handle"]).any()
