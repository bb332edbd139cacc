"""Threads, fork and signals: no torn row, no deadlock, and every saved file is consistent."""

import copy
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ecore
from tests.support.specimens import SPECIMENS, assert_identical, contents

SECONDS = 60 if os.environ.get("ECORE_LONG_TESTS") else 1


def run_together(*jobs, seconds=SECONDS):
    """Calls each job again and again, on a thread of its own. Each must finish three calls."""
    deadline = time.monotonic() + seconds

    def repeat(job, seed):
        rng, calls = np.random.default_rng(seed), 0
        while time.monotonic() < deadline or calls < 3:
            job(rng)
            calls += 1

    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(repeat, jobs, range(len(jobs))))
    finally:
        sys.setswitchinterval(before)


def stacks(times, envs):
    """Observations whose every pixel says which environment and time they belong to."""
    frames = np.add.outer(times, [0, 1]) * 4 + np.reshape(envs, (-1, 1))
    return np.broadcast_to(frames[..., None, None], (*frames.shape, 16, 16)).astype(np.int32)


def check_steps(batch):
    envs, times = batch["action"].T
    steps = batch["steps"]
    np.testing.assert_array_equal(batch["obs"], stacks(times, envs))
    np.testing.assert_array_equal(batch["next_obs"], stacks(times + steps, envs))
    np.testing.assert_array_equal(batch["reward"], steps * (envs + 1))


def test_threads_collect_learn_and_save_one_buffer(tmp_path):
    buffer = ecore.ReplayBuffer(
        2000,
        obs=ecore.Frames((2, 16, 16), "int32", stack=2, compress=True),
        action=ecore.Field((2,), "int64"),
        sampler=ecore.Prioritized(),
        n_step=3,
        gamma=1,
        num_envs=3,
    )
    clocks = [0, 0, 0]

    def collector(env):
        def collect(rng):
            times = clocks[env] + np.arange(rng.choice([1, 300]))
            clocks[env] += len(times)
            actions = np.stack([np.full_like(times, env), times], axis=1)
            obs, next_obs = stacks(times, env), stacks(times + 1, env)
            rewards = np.full(len(times), env + 1)
            buffer.extend(obs, actions, rewards, next_obs, times % 50 == 49, env_ids=env)

        return collect

    def learn(rng):
        batch = buffer.sample(rng.choice([4, 512]))
        check_steps(batch)
        buffer.update_priorities(batch["handle"], rng.random(len(batch["handle"])))

    def save(rng):
        buffer.save(tmp_path / "buffer")
        loaded = ecore.load(tmp_path / "buffer")
        check_steps(loaded.get(loaded.handles()))

    collector(0)(np.random.default_rng(0))
    run_together(collector(0), collector(1), collector(2), learn, save)
    assert (len(buffer), buffer.num_cuts) == (min(2000, sum(clocks)), 0)


def test_threads_write_search_and_save_one_memory(tmp_path):
    memory = ecore.EpisodicMemory(3000, 16, 2, k=4)

    def write(rng):
        keys = rng.integers(100, size=(rng.choice([1, 500]), 16))
        memory.write(keys, keys.sum(axis=1), rng.integers(2, size=len(keys)))

    def search(rng, memory=memory):
        queries = rng.integers(100, size=(rng.choice([1, 200]), 16))
        found = memory.query(queries, 0)
        live = found.handles >= 0
        distances = ((found.keys - queries[:, None]) ** 2).sum(axis=2)
        np.testing.assert_array_equal(found.values, found.keys.sum(axis=2))
        np.testing.assert_array_equal(found.distances[live], distances[live])

    def save(rng):
        memory.save(tmp_path / "memory")
        loaded = ecore.load(tmp_path / "memory")
        entries = loaded.get(loaded.handles())
        values = loaded.lookup(entries["key"], entries["action"])
        np.testing.assert_array_equal(values, entries["key"].sum(axis=1))
        search(rng, loaded)

    run_together(write, write, search, save)


@pytest.mark.parametrize("name", SPECIMENS)
def test_threads_use_and_save_every_kind(name, tmp_path):
    specimen = SPECIMENS[name]
    thing = specimen.used()

    def use(rng):
        try:
            specimen.step(thing, rng)
        except IndexError as error:  # Another thread may evict a step between two of our calls.
            if not re.search("stale|evicted", str(error)):
                raise

    def save(rng):
        thing.save(tmp_path / name)
        specimen.step(ecore.load(tmp_path / name, **specimen.callbacks), rng)

    run_together(use, use, save, seconds=SECONDS / 10)


def passes_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)  # A hang becomes a failure.
        try:
            check()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_other_threads_are_inside():
    ecore.set_num_threads(3)
    rng = np.random.default_rng(0)
    index = ecore.backends.create("kdtree", 20_000, 32)
    index.set(np.arange(20_000), rng.random((20_000, 32)))
    queries = rng.random((64, 32))
    expected = index.search(queries, 5)
    specimen = SPECIMENS["replay_frames"]
    buffer = specimen.used()

    def check():
        assert_identical(index.search(queries, 5), expected)
        specimen.step(copy.deepcopy(buffer), rng)
        contents(buffer)

    def fork(rng):
        assert passes_in_a_child(check)

    run_together(
        lambda rng: index.search(queries, 5),
        lambda rng: specimen.step(buffer, rng),
        fork,
        seconds=0.5,
    )


def long_write():
    memory = ecore.EpisodicMemory(1_000_000, 8, threshold=1e-3)
    keys = np.random.default_rng(0).random((1_000_000, 8), np.float32)

    def check(memory):
        done = keys[: len(memory)]
        np.testing.assert_array_equal(memory.lookup(done), done[:, 0])

    return memory, lambda: memory.write(keys, keys[:, 0]), check


def long_extend():
    buffer = ecore.ReplayBuffer(
        1_000_000,
        obs=ecore.Frames((8,), "int32", compress=True),
        action=ecore.Field((), "int32"),
        sampler=ecore.Prioritized(),
    )
    obs = np.arange(8_000_008, dtype=np.int32).reshape(-1, 8)

    def check(buffer):
        np.testing.assert_array_equal(buffer.get(buffer.handles())["obs"], obs[: len(buffer)])

    return buffer, lambda: buffer.extend(obs[:-1], obs[1:, 0], obs[1:, 0], obs[1:], False), check


def long_graph_add():
    memory = ecore.GraphMemory(1_000_001, 4, 1)
    keys = np.random.default_rng(0).random((1_000_001, 4), np.float32)

    def check(memory):
        assert memory.num_edges == len(memory) - 1

    return memory, lambda: memory.add(keys[:-1], 0, np.zeros(1_000_000), keys[1:]), check


@pytest.mark.parametrize("case", [long_write, long_extend, long_graph_add])
def test_a_signal_handler_saves_and_ctrl_c_keeps_the_rows_completed(case, tmp_path):
    thing, long_call, check = case()

    def handler(*_):
        if len(thing):
            signal.signal(signal.SIGVTALRM, lambda *_: None)
            thing.save(tmp_path / "preempted")
            raise KeyboardInterrupt

    # This timer counts CPU time, so it fires during the call however busy the machine is.
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3, 1e-3)
    try:
        with pytest.raises(KeyboardInterrupt):
            long_call()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)

    assert 0 < len(thing) < 1_000_000
    check(thing)
    assert_identical(contents(ecore.load(tmp_path / "preempted")), contents(thing))


def test_threads_never_share_the_recycled_memory_of_their_batches():
    """With PYTHON_GIL=0 on a free-threaded Python, this also tests the critical sections."""

    def sampler(value):
        buffer = ecore.ReplayBuffer(1, obs=ecore.Field((1 << 16,), "uint8"), action=ecore.Field())
        obs = np.full(1 << 16, value, np.uint8)
        buffer.add(obs, 0, 0, obs, False)

        def sample(rng):
            batches = [buffer.sample(1)["obs"] for _ in range(8)]
            assert all((batch[0, ::1000] == value).all() for batch in batches)

        return sample

    run_together(*map(sampler, range(4)), seconds=SECONDS / 4)
