"""A writer's rules. It works in its owner's process too, so these tests start no other."""

import copy
import itertools
import os
import pickle
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, ReplayBuffer
from tests.support.collectors import SCALARS, count, eventually, stored

PRIORITIZED = ecore.Prioritized()
CASES = {
    "plain": {},
    "one stream": {"num_envs": None},
    "channels": {"sampler": {"a": PRIORITIZED, "b": PRIORITIZED}, "n_step": 3, "gamma": 0.5},
    "next step": {"autoreset": "next_step", "durations": True},
    "same step": {"autoreset": "same_step", "sampler": PRIORITIZED},
    "frames": {"obs": Frames((2, 8, 8), stack=2, compress=True), "autoreset": "same_step"},
    "extras": {"extras": {"flag": Field((), "bool"), "wide": Field((3,), "float64")}},
    "vector rewards": {"reward": Field((2,))},
    "pinned": {"demonstrations": ecore.Demonstrations(), "autoreset": "next_step"},
    "whole episodes": {
        "admission": ecore.WholeEpisodes(admit=lambda episode: len(episode["reward"]) > 1),
        "autoreset": "next_step",
    },
    "episode priorities": {"sampler": ecore.EpisodePrioritized(lambda one: len(one["reward"]))},
    "recycling": {
        "sampler": PRIORITIZED,
        "eviction": ecore.PrioritizedEviction(),
        "snapshots": True,
    },
}


def random_calls(buffer, random):
    """The names and arguments of valid calls, in runs that are often alike."""
    states, env_ids = np.zeros(buffer.num_envs or 1, int), None

    def observe(values):
        return np.multiply.outer(values % 200, np.ones(buffer.obs_spec.shape, int))

    for _ in range(150):
        if buffer.num_envs and random.random() < 0.2:
            env_ids = [None, 1, [2, 0]][random.integers(3)]
        lanes = 0 if buffer.num_envs is None else slice(None) if env_ids is None else env_ids
        name = random.choice(["add", "extend", "end_episodes"], p=[0.85, 0.1, 0.05])
        call = {"env_ids": env_ids}
        if name == "end_episodes":
            if buffer.admission:
                call |= {"bootstrap": random.random(), "discard": random.random() < 0.3}
            yield name, call
            continue
        now = np.add.outer(np.arange(3), states[lanes]) if name == "extend" else states[lanes] + 0
        states[lanes] += 3 if name == "extend" else 1
        shape = np.shape(now)
        call |= {"obs": observe(now), "action": now, "reward": random.random(shape)}
        call |= {"next_obs": observe(now + 1), "terminated": random.random(shape) < 0.1}
        call["truncated"] = False
        if name == "add" and buffer.autoreset == "same_step":
            call["info"] = {"final_obs": observe(now + 7)}
        elif buffer.autoreset == "same_step":
            call["next_obs"] = observe(now + 1 + 6 * call["terminated"])
        if buffer._config.reward:
            call["reward"] = random.random((*shape, 2))
        if buffer.extras_spec:
            call["extras"] = {"flag": now % 2 == 0, "wide": random.random((*shape, 3))}
        if buffer.durations:
            call["duration"] = random.random(shape)
        if buffer.sampler == PRIORITIZED and random.random() < 0.5:
            call["priority"] = random.random(shape)
        if isinstance(buffer.sampler, dict):
            call["priority"] = {random.choice(["a", "b"]).item(): random.random()}
        if buffer.demonstrations:
            call["pinned"] = random.random() < 0.05
        if buffer.snapshots and random.random() < 0.8:
            call["snapshot"] = np.frompyfunc(lambda n: b"\0x" * (n % 5), 1, 1)(now)
        if buffer.eviction and name == "add" and random.random() < 0.2:
            call["evict"] = now
        yield name, call


def saved_arrays(buffer):
    return buffer.__reduce__()[1][3]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Random steps belie any autoreset mode.
@pytest.mark.parametrize("batch_size", [1, 7, 1000])
@pytest.mark.parametrize("case", CASES)
def test_it_leaves_the_buffer_as_direct_calls_do(case, batch_size):
    options = SCALARS | {"num_envs": 3, "seed": 0} | CASES[case]
    direct, fed = ReplayBuffer(100, **options), ReplayBuffer(100, **options)
    with fed.writer(batch_size=batch_size, max_pending=2) as writer:
        for name, call in random_calls(direct, np.random.default_rng(batch_size)):
            getattr(direct, name)(**call)
            assert getattr(writer, name)(**call) is None
    assert len(fed) == 100
    np.testing.assert_equal(saved_arrays(fed), saved_arrays(direct))


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_it_follows_the_autoreset_of_real_environments(mode):
    gym = pytest.importorskip("gymnasium")
    envs = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    envs.action_space.seed(0)
    direct, fed = (ReplayBuffer.for_env(envs, 1000, seed=0) for _ in range(2))
    obs, _ = envs.reset(seed=0)
    with fed.writer(batch_size=50) as writer:
        for _ in range(80):
            action = envs.action_space.sample()
            next_obs, reward, terminated, truncated, info = envs.step(action)
            for target in direct, writer:
                target.add(obs, action, reward, next_obs, terminated, truncated, info=info)
            obs = next_obs
    assert fed.episodes()["finished"].sum() > 3
    np.testing.assert_equal(saved_arrays(fed), saved_arrays(direct))


def test_steps_are_copied_at_once_and_become_visible_without_a_flush():
    buffer, obs = ReplayBuffer(100, obs=Field((1,)), action=Field()), np.zeros(1, np.float32)
    writer = buffer.writer()
    for obs[0] in range(7):
        writer.add(obs, 0, 0, obs + 1, False)
        eventually(lambda: len(buffer) == obs[0] + 1)
    count(writer, 7, 10)
    del writer
    eventually(lambda: len(buffer) == 10)
    assert stored(buffer) == [[t] for t in range(10)]


@pytest.mark.parametrize("size", [300_000, 9_000_000])
def test_steps_and_calls_larger_than_the_queue_and_calls_without_steps_arrive(size):
    buffer = ReplayBuffer(100, obs=Field((size,), "uint8"), action=Field(), num_envs=1)
    steps = 6 + 9_000_000 // size
    obs = np.random.default_rng(0).integers(256, size=(steps + 1, size), dtype=np.uint8)
    with buffer.writer(batch_size=1) as writer:
        writer.extend(obs[:0], 0, [], obs[:0], False, env_ids=0)
        writer.add(obs[:0], 0, [], obs[:0], False, env_ids=np.zeros(0, int))
        writer.extend(obs[:5], np.zeros(5), np.zeros(5), obs[1:6], False, env_ids=0)
        for t in range(5, steps):
            writer.add(obs[t], 0, 0, obs[t + 1], False, env_ids=0)
    assert np.array_equal(buffer.get(buffer.handles())["next_obs"], obs[1:])


def test_records_of_any_length_arrive():
    buffer, random = ReplayBuffer(100, **SCALARS, snapshots=True), np.random.default_rng(0)
    snapshots = [random.bytes(int(2 ** random.uniform(0, 21))) for _ in range(100)]
    with buffer.writer() as writer:
        for snapshot in snapshots:
            writer.add(0, 0, 0, 0, False, snapshot=snapshot)
    assert buffer.get_snapshots(buffer.handles()) == snapshots


def test_bad_arguments_are_refused_by_the_call_that_has_them():
    buffer = ReplayBuffer(100, **SCALARS, num_envs=2)
    for bad in ({"batch_size": 0}, {"max_pending": 0}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            buffer.writer(**bad)
    with buffer.writer() as writer:
        count(writer, 0, 2, 1)
        with pytest.raises(ValueError, match="reward must be finite"):
            writer.add(0, 0, np.nan, 0, False, env_ids=1)
        for env_id in (-1, 2, 2**62):
            with pytest.raises(IndexError, match="env_ids"):
                count(writer, 0, 1, env_id)
        with pytest.raises(ValueError, match="discard needs"):
            writer.end_episodes(discard=True)
    assert stored(buffer) == [0, 1]


def test_a_slow_buffer_holds_up_only_that_collector_and_no_queue_grows():
    entered, go_on, added = threading.Event(), threading.Event(), []

    def admit(episode):
        if episode["action"][0] == 0:
            entered.set()
            go_on.wait(60)
        return True

    buffer = ReplayBuffer(100, **SCALARS, num_envs=2, admission=ecore.WholeEpisodes(admit=admit))

    def collect(env_id):
        with buffer.writer(batch_size=2, max_pending=3) as writer:
            for t in range(20):
                writer.add(t, env_id, 0, t + 1, True, env_ids=env_id)
                added.append(env_id)

    held = threading.Thread(target=collect, args=[0])
    held.start()
    eventually(lambda: entered.is_set() and len(added) >= 6)
    collect(1)
    assert (added.count(0), len(buffer)) == (6, 20)
    go_on.set()
    held.join()
    assert len(buffer) == 40


def test_it_cannot_be_copied_or_sent_to_a_running_process():
    buffer = ReplayBuffer(100, **SCALARS)
    for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match="only as that process starts"):
            duplicate(buffer.writer())
    twin = copy.deepcopy(buffer)
    with twin.writer() as writer:
        count(writer, 0, 2)
    assert (len(buffer), len(twin)) == (0, 2)


def test_a_dropped_buffer_leaves_no_thread_or_pipe_and_its_writers_raise():
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    buffer = ReplayBuffer(100, **SCALARS)
    writers = [buffer.writer(), buffer.writer()]
    with writers[0]:
        count(writers[0], 0, 1)
    del buffer
    eventually(lambda: set(threading.enumerate()) <= threads)
    while writers:
        with pytest.raises(BrokenPipeError, match="buffer is gone"), writers.pop() as writer:
            count(writer, 0, 1)
    del writer
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_threads_may_share_a_writer():
    buffer = ReplayBuffer(2000, **SCALARS, num_envs=4)
    with buffer.writer(batch_size=16) as writer:
        threads = [threading.Thread(target=count, args=(writer, 0, 500, e)) for e in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert buffer.episodes()["length"].tolist() == [500] * 4


def add_frame(target, frame, ended):
    """As ale-py reports a step. It gives no final_obs for a lost life."""
    info = {"episode_frame_number": frame, "env_id": 0}
    target.add(frame, 0, 0, frame + 4, ended, info=info)


def test_a_fresh_writer_leaves_a_first_lost_life_to_the_buffer():
    buffer = ReplayBuffer(100, **SCALARS, autoreset="same_step")
    add_frame(buffer, 4, False)
    with buffer.writer() as writer:
        add_frame(writer, 8, True)
        with pytest.raises(ValueError, match="final_obs"):
            add_frame(writer, 2, True)
    assert stored(buffer) == [4, 8]

    writer = buffer.writer()
    with pytest.raises(ValueError, match="final_obs"):
        add_frame(writer, 2, True)  # Only the buffer knows that the game has restarted.

    with buffer.writer() as writer:
        with pytest.raises(ValueError, match="final_obs"):
            writer.add(0, 0, 0, 0, True)
        writer.end_episodes()
        with pytest.raises(ValueError, match="final_obs"):
            add_frame(writer, 12, True)
    assert stored(buffer) == [4, 8]


def test_a_second_collector_in_an_episode_is_refused_and_the_first_goes_on():
    buffer = ReplayBuffer(5000, **SCALARS, gamma=1, admission=ecore.WholeEpisodes())
    one, other = buffer.writer(), buffer.writer()
    for t in range(600):
        one.add(t, 0, 1, t + 1, t == 599)
        if t % 256 == 0:
            for call in (lambda: count(other, 1000, 1001), other.end_episodes):
                with pytest.raises(ValueError, match=r"another collector .* own env_ids"):
                    call()
    with other:  # The episode is over, even if its last steps are still in the queue.
        other.add(599, 0, 1, 600, True)
    assert buffer.get(buffer.handles())["return"].tolist() == [*range(600, 0, -1), 1]


def test_a_busy_collector_keeps_its_environment():
    buffer, stop = ReplayBuffer(1000, **SCALARS), threading.Event()

    def collect(writer):
        while not stop.is_set():
            writer.add(0, 0, 0, 0, False)

    busy = threading.Thread(target=collect, args=[buffer.writer()])
    busy.start()
    try:
        eventually(lambda: len(buffer))
        for _ in range(5):
            with pytest.raises(ValueError, match="another collector"):
                count(buffer.writer(), 5, 6)
        assert busy.is_alive()
    finally:
        stop.set()
        busy.join()
    assert buffer.num_cuts == 0


@pytest.mark.parametrize("how", ["end_episodes", "with", "drop", "reset row"])
def test_an_environment_can_be_handed_on_and_back(how):
    buffer = ReplayBuffer(100, **SCALARS, autoreset="next_step")
    writers = [buffer.writer(), buffer.writer()]
    for t in range(4):
        writers[0].add(10 * t, 0, 1, 10 * t + 1, how == "reset row")
        with pytest.raises(ValueError, match="another collector"):
            count(writers[1], 99, 100)
        if how == "end_episodes":
            writers[0].end_episodes()
        elif how == "with":
            with writers[0]:
                pass
        elif how == "drop":
            writers[0] = buffer.writer()
        else:
            writers[0].add(10 * t + 1, 0, 0, 10 * t + 10, False)
        writers.reverse()
    eventually(lambda: stored(buffer) == [0, 10, 20, 30])


def test_a_pinning_collector_shares_an_environment_with_one_that_is_not():
    buffer = ReplayBuffer(100, **SCALARS, demonstrations=ecore.Demonstrations())
    with buffer.writer() as expert, buffer.writer() as learner:
        for t in range(5):
            expert.add(t, 0, 0, t + 1, False, pinned=True)
            count(learner, 50 + t, 51 + t)
    assert buffer.episodes()["length"].tolist() == [5, 5]


def test_a_bare_end_episodes_ends_only_the_writers_own():
    buffer = ReplayBuffer(100, **SCALARS, num_envs=3, autoreset="next_step")
    buffer.add(20, 0, 1, 21, True, False, env_ids=2)
    one, other = buffer.writer(), buffer.writer()
    one.add(0, 0, 1, 1, True, False, env_ids=0)
    with other:
        other.add(10, 0, 1, 11, True, False, env_ids=1)
    with one:
        one.end_episodes()
        one.add(1, 0, 0, 2, False, False, env_ids=0)
        one.add(21, 0, 0, 22, False, False, env_ids=2)  # It becomes the writer's own only now.
    with other:
        other.add(11, 0, 0, 100, False, False, env_ids=1)  # Its reset row.
    assert sorted(stored(buffer)) == [0, 1, 10, 20, 21]


@pytest.mark.parametrize("size", [2, 3])
def test_collectors_may_all_take_each_others_environments_at_once(size):
    buffer = ReplayBuffer(100, **SCALARS, num_envs=size)
    writers = [buffer.writer() for _ in range(size)]
    for env, writer in enumerate(writers):
        writer.add(env, 0, 0, 0, True, env_ids=env)
        writer.flush()
    with buffer._lock:  # So the owner sees no question until all are queued.
        askers = [ask(writer, 10 + env, (env + 1) % size) for env, writer in enumerate(writers)]
    assert [asker.result(30) for asker in askers] == [None] * size
    eventually(lambda: sorted(stored(buffer)) == [*range(size), *range(10, 10 + size)])


def test_of_two_collectors_that_each_wait_for_the_others_queued_steps_one_is_refused():
    buffer = ReplayBuffer(100, **SCALARS, num_envs=2)
    writers = [buffer.writer(), buffer.writer()]
    for env, writer in enumerate(writers):
        writer.add(env, 0, 0, 0, True, env_ids=env)
        writer.flush()
    with buffer._lock:
        askers = [ask(writer, 10 + env, 1 - env) for env, writer in enumerate(writers)]
        for env, writer in enumerate(writers):  # These are queued behind the questions.
            writer.add(5 + env, 0, 0, 0, True, env_ids=env)
    errors = [asker.exception(30) for asker in askers]
    assert [type(error) for error in errors if error] == [ValueError]
    eventually(lambda: sorted(stored(buffer)) == [0, 1, 5, 6, 10 + errors.index(None)])


def ask(writer, obs, env):
    """Adds an episode of one step in a thread, and returns once its first record is queued."""
    future, outbox = Future(), writer._link.outbox

    def add():
        try:
            future.set_result(writer.add(obs, 0, 0, 0, True, env_ids=env))
        except ValueError as error:
            future.set_exception(error)

    threading.Thread(target=add, daemon=True).start()
    eventually(lambda: outbox.tail > outbox.head)
    return future


@pytest.mark.parametrize("how", ["save", "checkpoint", "pickle", "deepcopy"])
def test_a_copy_that_is_made_while_steps_arrive_is_of_one_moment(how, tmp_path):
    counter = Field((), "int64")  # A few seconds of steps would count past float32's integers.
    buffer = ReplayBuffer(500, obs=counter, action=counter, sampler=PRIORITIZED)
    writer, stop = buffer.writer(), threading.Event()

    def collect():
        for start in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(0, 100)):
            t = np.arange(start, start + 100)
            writer.extend(t, t, t, t + 1, np.zeros(100, bool))

    def copied():
        if how in ("save", "checkpoint"):
            getattr(buffer, how)(tmp_path / "copy")
            return ecore.load(tmp_path / "copy")
        return copy.deepcopy(buffer) if how == "deepcopy" else pickle.loads(pickle.dumps(buffer))

    collector = threading.Thread(target=collect)
    collector.start()
    try:
        eventually(lambda: len(buffer))
        for _ in range(5):
            other = copied()
            batch = other.get(other.handles())
            t = int(batch["obs"][0]) + np.arange(len(other))
            for key, expected in {"obs": t, "action": t, "next_obs": t + 1}.items():
                np.testing.assert_array_equal(batch[key], expected)
    finally:
        stop.set()
        collector.join()
    writer.flush()
    assert stored(copied()) == stored(buffer)
    with other.writer() as own:  # The copy has writers of its own.
        count(own, -2, -1)
    assert (stored(other)[-1], min(stored(buffer)) >= 0) == (-2, True)
