"""An environment has one Ray writer at a time, and a writer that ends loses nothing unseen."""

import os

import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer
from tests.support.collectors import eventually, stored
from tests.support.sharding import SCALARS, put
from tests.support.subprocesses import output_of

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.ray, pytest.mark.heavy, pytest.mark.usefixtures("cluster")]

EXTRAS = {"a": 0, "b": 0}
TAKEN = "another collector is in the middle of an episode in environment"


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr("ecore.integrations.ray._writing.LONGEST_DELAY", 3600)
    monkeypatch.setattr("ecore.integrations.ray._writing._PAUSES_BETWEEN_QUESTIONS", ())


def lengths(buffer):
    return sorted(buffer.episodes()["length"].tolist())


def test_a_second_collector_is_refused_until_the_first_lets_go(buffer):
    with buffer.writer() as second:
        with buffer.writer() as first:
            put(first, [1, 2], 1)
            for _ in range(2):  # Before the first's steps are sent, and after.
                with pytest.raises(ValueError, match=f"{TAKEN} 1.*own env_ids"):
                    put(second, [[0, 0]], [0, 1])
                with pytest.raises(ValueError, match=f"{TAKEN} 1"):
                    second.end_episodes([1])
                first.flush()
            put(first, [9], 0)  # The refused call took nothing.
            put(second, [7], 1, pinned=True)  # Pinned steps have a stream of their own.
            put(first, [3], 1)
        put(second, [4], 1)
    assert lengths(buffer) == [1, 1, 4]


def test_a_collector_whose_environment_was_taken_between_episodes_cuts_nothing(buffer):
    with buffer.writer() as first, buffer.writer() as second:
        put(first, [1, 2], 1)
        first.end_episodes()
        first.flush()
        put(second, [10, 11], 1)
        second.flush()
        first.end_episodes()
        put(first, [20, 21, 22, 23], 1)
        with pytest.raises(ValueError, match=f"{TAKEN} 1"):
            first.flush()
        assert first.discard_failed() == 4
        put(second, [12], 1)
    assert lengths(buffer) == [2, 3]


def test_whole_episodes_may_take_turns_while_a_newcomers_first_steps_are_on_their_way(buffer):
    with buffer.writer() as first, buffer.writer() as second:
        put(first, [1, 2], 1)
        first.end_episodes()
        first.flush()
        put(second, [10, 11, 12], 1)
        put(first, [20], 1)
        first.end_episodes()
        first.flush()
    assert lengths(buffer) == [1, 2, 3]


def test_the_buffers_end_episodes_frees_an_environment_whose_holder_has_sent_nothing(buffer):
    with buffer.writer() as first, buffer.writer() as second:
        put(first, [1], 1)
        buffer.end_episodes([1])
        put(second, [10, 11], 1)
    assert lengths(buffer) == [1, 2]


def test_a_restarted_worker_takes_over_and_a_living_one_is_not_displaced(buffer):
    @ray.remote(num_cpus=0, max_restarts=1, resources={"memory_node": 0.01})
    class Collector:
        def __init__(self, buffer):
            self.writer = buffer.writer()

        def collect(self, t):
            self.writer.add(t, 0, 1, t + 1, False, extras=EXTRAS, env_ids=1)
            self.writer.flush()

        def pid(self):
            return os.getpid()

    collector = Collector.remote(buffer)
    ray.get(collector.collect.remote(0))
    with pytest.raises(ValueError, match=TAKEN):
        put(buffer.writer(), [5], 1)
    pid = collector.pid.options(max_task_retries=-1)
    old = ray.get(pid.remote())
    ray.kill(collector, no_restart=False)
    eventually(lambda: ray.get(pid.remote()) != old and not os.path.exists(f"/proc/{old}"))
    ray.get(collector.collect.remote(10))
    assert stored(buffer) == [0, 10]
    ray.kill(collector)


def test_a_step_is_not_taken_for_the_reset_row_that_another_copy_owes():
    first = ShardedReplayBuffer(20, shards=1, autoreset="next_step", **SCALARS)
    second = ray.get(ray.put(first))
    second.add(10, 0, 0, 11, False, False)
    first.add(0, 0, 0, 1, True, False)
    with pytest.raises(ValueError, match="end_episodes"):
        second.add(11, 0, 0, 12, False, False)


@pytest.mark.parametrize("rival", ["copy", "original", "writer"])
def test_no_shard_stores_a_call_that_another_senders_steps_get_refused(rival):
    buffer = ShardedReplayBuffer(20, num_envs=2, autoreset="next_step", **SCALARS)
    other = ray.get(ray.put(buffer)) if rival in ("copy", "original") else buffer
    if rival == "original":
        buffer, other = other, buffer

    def add(to, t, ends=False):
        to.add([t, t], 0, [0, 0], [t + 1, t + 1], [False, ends], False)

    add(buffer, 0)
    if rival == "writer":
        with buffer.writer() as writer:
            add(writer, 1, ends=True)
    else:
        add(other, 1, ends=True)
    before = len(buffer)
    with pytest.raises(ValueError, match="end_episodes"):
        add(buffer, 4)
    assert len(buffer) == before
    buffer.close()


def test_only_a_row_with_no_reward_costs_a_shared_buffer_a_second_trip(monkeypatch):
    buffer = ShardedReplayBuffer(20, num_envs=2, **SCALARS)
    trips, call = [], buffer._shards.call_reachable
    monkeypatch.setattr(buffer._shards, "call_reachable", lambda *a: trips.append(a[0]) or call(*a))

    def trips_to_add(t, rewards):
        trips.clear()
        buffer.add([t, t], 0, rewards, [t + 1, t + 1], False)
        return trips

    assert trips_to_add(0, [0, 0]) == ["check", "store"]
    assert trips_to_add(1, [0, 0]) == ["store"]
    buffer.writer()
    assert trips_to_add(2, [1, -1]) == ["store"]
    assert trips_to_add(3, [1, 0]) == ["check", "store"]
    buffer.close()


def test_under_same_step_a_shared_buffer_always_checks_first():
    buffer = ShardedReplayBuffer(20, num_envs=2, autoreset="same_step", **SCALARS)
    other = ray.get(ray.put(buffer))
    buffer.add([0, 0], 0, [1, 1], [1, 1], False, False, info={})
    other.extend([[1, 1]], [[0, 0]], [[1, 1]], [[2, 2]], [[False, True]], False)
    with pytest.raises(ValueError, match="not its final observation"):
        buffer.add([2, 2], 0, [1, 1], [3, 3], False, False, info={})
    assert len(buffer) == 4
    buffer.close()


def test_a_dropped_writer_stores_what_it_can_and_the_next_call_raises_for_the_rest():
    admission = ecore.WholeEpisodes(admit=lambda episode: 1 // int(episode["obs"][0] % 2) < 9)
    buffer = ShardedReplayBuffer(20, shards=1, admission=admission, **SCALARS)

    def collect(buffer):
        ecore.integrations.ray._writing.LONGEST_DELAY = 3600
        writer = buffer.writer(batch_size=2)
        for t in range(5):
            writer.add(t, 0, 0, t + 1, True)

    for run in (collect, lambda buffer: ray.get(ray.remote(max_calls=1)(collect).remote(buffer))):
        buffer.clear()
        run(buffer)
        with pytest.raises(RuntimeError, match=r"(?s)with 3 steps that could not.*ZeroDivision"):
            buffer.sample(1)
        assert stored(buffer) == [1, 3]


@pytest.mark.parametrize("read", [ShardedReplayBuffer.handles, ShardedReplayBuffer.iter_episodes])
def test_a_workers_loss_is_raised_by_reads_that_draw_nothing(buffer, read):
    buffer._shards.call("report", {0: ([(3, "a cause")],)})
    with pytest.raises(RuntimeError, match="with 3 steps that could not"):
        read(buffer)
    assert not len(list(read(buffer)))


def test_steps_that_a_writer_could_never_send_are_raised_at_exit(cluster):
    code = f"""
    import ray
    from ecore.integrations.ray import ShardedReplayBuffer

    ray.init(address={cluster.address!r}, logging_level="ERROR", log_to_driver=False)
    ecore.integrations.ray._writing.LONGEST_DELAY = 3600
    writer = ShardedReplayBuffer(10, shards=1, obs=Field(), action=Field()).writer(batch_size=2)
    for t in range(3):
        writer.add(t, 0, 0, t + 1, False)
    ray.shutdown()
    sys.stderr = sys.stdout
    """
    output = output_of('import warnings; warnings.simplefilter("ignore")', code)
    assert "RuntimeError: a writer has ended with 3 steps that could not be stored" in output
    assert "after ray.shutdown()" in output
