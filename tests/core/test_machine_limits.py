"""Containers' limits, `ulimit -v`, and costs in proportion to the job."""

import gc
import os
import sys
import warnings

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, ReplayBuffer
from ecore._core import machine
from tests.support.allocations import traced_memory
from tests.support.subprocesses import output_of

GB = 10**9
V1 = "5:cpu,cpuacct:/job/task\n4:memory:/job/task\n0::/\n"
V2 = "0::/job/task\n"

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS and /proc")


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts the process, on a machine of 64 CPUs and 64 GB, into control groups with these files."""
    gc.collect()  # Earlier tests' garbage would count against the limits.

    def enter(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".replace("\n\n", "\n"))
        machine.memory_limit.cache_clear()

    monkeypatch.setattr(machine, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(machine, "_MEMBERSHIPS", str(tmp_path / "memberships"))
    monkeypatch.setattr(machine, "memory_bytes", lambda: 64 * GB)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("ECORE_NUM_THREADS", raising=False)
    yield enter
    machine.memory_limit.cache_clear()


@pytest.mark.parametrize(
    ("memberships", "files", "cpus", "memory"),
    [
        (V2, {"job/task/cpu.max": "max 100000", "job/task/memory.max": "max"}, 64, 64 * GB),
        (V2, {"job/task/cpu.max": "250000 100000", "job/task/memory.max": 2 * GB}, 3, 2 * GB),
        (V2, {"job/cpu.max": "2 1", "job/task/cpu.max": "8 1", "job/memory.max": GB}, 2, GB),
        (V2, {"job/memory.max": 3 * GB, "job/task/memory.max": 5 * GB}, 64, 3 * GB),
        (V2, {"cpu.max": "4 1", "memory.max": GB, "other/memory.max": 1}, 4, GB),
        (V1, {"cpu/job/cpu.cfs_quota_us": 3, "cpu/job/cpu.cfs_period_us": 1}, 3, 64 * GB),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1}, 64, 64 * GB),
        (V1, {"memory/job/memory.limit_in_bytes": GB}, 64, GB),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64, 64 * GB),
    ],
)
def test_the_tightest_group_above_the_process_binds_it(container, memberships, files, cpus, memory):
    container(memberships, files)
    assert (machine.default_threads(), machine.memory_limit()[0]) == (cpus, memory)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ReplayBuffer(10_000, obs=Field((4, 84, 84), "uint8"), action=Field()),
        lambda: ecore.EpisodicMemory(100_000, 64, 18, backend="kdtree"),
        lambda: ecore.SumSegmentTree(10**8),
    ],
)
def test_what_only_the_container_cannot_hold_is_built_with_a_warning(container, build):
    container(V2, {"job/memory.max": GB // 5})
    with pytest.warns(RuntimeWarning, match=r"job/memory.max is 0.2 GB: lower the") as caught:
        assert build().nbytes < GB // 5
    assert [one.filename for one in caught if one.category is RuntimeWarning] == [__file__]


@pytest.mark.parametrize(("capacity", "expected"), [(2000, 1), (1400, 0)])
@pytest.mark.parametrize("rows", [1, 400])
def test_a_compressed_buffer_warns_once_if_it_will_not_fit(container, capacity, expected, rows):
    container(V2, {"memory.max": GB // 2})
    noise = np.random.default_rng(0).integers(256, size=(401, 480, 640), dtype=np.uint8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # Earlier tests' garbage may give one.
        buffer = ReplayBuffer(capacity, obs=Frames((480, 640), compress=True), action=Field())
        for t in range(0, 400, rows):
            buffer.extend(noise[t:][:rows], 0, np.zeros(rows), noise[t + 1 :][:rows], False)
    assert len(caught) == expected
    assert all("at the 307," in str(one.message) and one.filename == __file__ for one in caught)


def test_an_endless_episode_is_refused_before_it_fills_the_memory(container, monkeypatch):
    # The budget for writes counts other tests' objects too, which alone may pass so low a limit.
    monkeypatch.setattr(machine, "_limit_watchers", [])
    container(V2, {"memory.max": 2_000_000})
    buffer = ReplayBuffer(10, obs=Field((120,)), action=Field(), admission=ecore.WholeEpisodes())
    obs = np.zeros((900, 120))
    buffer.extend(obs, 0, np.ones(900), obs, False)
    with pytest.raises(MemoryError, match=r"1000 steps wait.*end_episodes"):
        buffer.extend(obs, 0, np.ones(900), obs, False)
    assert (buffer.num_waiting, buffer.nbytes > 900_000) == (900, True)
    buffer.end_episodes()
    assert (len(buffer), buffer.nbytes < 50_000) == (10, True)


def test_hindsight_costs_what_its_episodes_do_however_long_the_window():
    goals = dict.fromkeys(("achieved_goal", "desired_goal"), np.zeros((20_000, 3)))
    buffers = [
        ReplayBuffer(
            20_000,
            obs=dict.fromkeys(goals, Field((3,))),
            action=Field(),
            hindsight=ecore.Hindsight(lambda achieved, *_: np.ones(len(achieved))),
            seed=0,
        )
        for _ in range(2)
    ]
    for buffer in buffers:
        buffer.extend(goals, 0, np.zeros(20_000), goals, np.arange(20_000) % 50 == 49)
    with traced_memory() as traced:
        rewards = buffers[0].sample(256, n_step=100_000)["reward"]
    np.testing.assert_array_equal(rewards, buffers[1].sample(256, n_step=50)["reward"])
    assert traced.peak < 3_000_000


@pytest.mark.heavy
def test_short_episodes_after_an_enormous_one_take_no_more_memory():
    goals = dict.fromkeys(("achieved_goal", "desired_goal"), Field((), "uint8"))
    hindsight = ecore.Hindsight(np.equal)
    buffer = ReplayBuffer(2_200_000, obs=goals, action=Field(), hindsight=hindsight)

    def play(steps):
        obs = dict.fromkeys(goals, np.zeros(steps, np.uint8))
        buffer.extend(obs, 0, np.zeros(steps, np.float32), obs, False)
        buffer.end_episodes()
        return buffer.nbytes

    first = play(4_300_000)
    assert max(play(5) for _ in range(20)) < 1.01 * first


@on_linux
@pytest.mark.heavy
def test_an_empty_table_takes_little_memory():
    code = """
        before = statm(1)
        memory = ecore.EpisodicMemory(1000, 8, 4096, backend="kdtree")
        print((statm(1) - before) // 4096)
    """
    assert int(output_of(code)) <= 20_000


@on_linux
@pytest.mark.heavy
@pytest.mark.parametrize(
    "options", ["10, admission=ecore.WholeEpisodes()", "1_000_000", "100_000, num_envs=64"]
)
def test_frames_take_addresses_only_as_they_come(options):
    code = f"""
        limit_addresses(200 << 20)
        obs = Frames((4, 84, 84), stack=4, compress=True)
        buffer = ecore.ReplayBuffer({options}, obs=obs, action=Field())
        shape = (3, 64) if buffer.num_envs else (200,)
        noise = np.random.default_rng(0).integers(256, size=(*shape, *obs.shape), dtype=np.uint8)
        handles = buffer.extend(noise, 0, np.zeros(shape), noise, True).reshape(-1)[-10:]
        print((buffer.get(handles)["obs"] == noise.reshape(-1, *obs.shape)[-10:]).all())
    """
    assert output_of(code) == "True"


@on_linux
@pytest.mark.heavy
@pytest.mark.parametrize(
    "build",
    [
        "ecore.EpisodicNovelty(300_000, 32, 256, backend='kdtree')",
        "ecore.GraphMemory(10**7, 16, 4, backend='kdtree')",
        "ecore.backends.create('kdtree', 10**7, 16)",
        "ecore.SumSegmentTree(10**8)",
        "ecore.ReplayBuffer(10**7, obs=Field((9,)), action=Field())",
    ],
)
def test_a_refusal_of_addresses_gives_the_cause_and_a_way_out(build):
    code = f"""
        limit_addresses(200 << 20)
        try:
            {build}
        except MemoryError as error:
            print(error)
    """
    assert "lift `ulimit -v`" in output_of(code)


GROWING = {
    "values": """
        thing = ecore.EpisodicMemory(10**6, 1, backend="kdtree")
        write = lambda keys: thing.write(keys, keys[:, 0])
        def check(thing):
            entries = thing.get(thing.handles())
            assert (entries["key"][:, 0] == entries["value"]).all()
    """,
    "graph": """
        thing = ecore.GraphMemory(10**6, 1, 2, backup="expected", backend="kdtree")
        write = lambda keys: thing.add(keys, 0, keys[:, 0], -keys)
        def check(thing):
            assert len(thing) == 2 * thing.num_edges
    """,
    "hindsight": """
        names = "achieved_goal", "desired_goal"
        thing = ecore.ReplayBuffer(
            10**6, obs=dict.fromkeys(names, Field((1,))), action=Field(),
            hindsight=ecore.Hindsight(lambda goals, *_: goals[:, 0], k=1000),
        )
        callbacks = {"compute_reward": thing.hindsight.compute_reward}
        goals = lambda keys: dict.fromkeys(names, keys)
        write = lambda keys: thing.extend(goals(keys), 0, keys[:, 0], goals(keys), True)
        def check(thing):
            obs = thing.sample(50_000)["obs"]
            assert (obs["achieved_goal"] == obs["desired_goal"]).all()
    """,
}


@on_linux
@pytest.mark.heavy
@pytest.mark.parametrize("name", GROWING)
def test_running_out_of_addresses_raises_and_loses_nothing(name, tmp_path):
    code = """
        import copy

        def run_out(spare):
            global thing
            thing = copy.deepcopy(thing)  # A child may add only to a buffer of its own.
            batches = iter(np.arange(1, 500_001, dtype=np.float32).reshape(-1, 500, 1))
            write(next(batches))
            limit_addresses(spare)
            try:
                while True:
                    write(next(batches))
            except MemoryError:
                limit_addresses(None)
            write(next(batches))
            check(thing)
            thing.save("file")
            check(ecore.load("file", **callbacks))
            print("failed and went on")

        for spare in range(0, 1_500_000, 250_000):
            in_child(lambda: run_out(spare))
    """
    printed = output_of("callbacks = {}", GROWING[name], code, cwd=tmp_path)
    assert printed.splitlines() == ["failed and went on"] * 6


def noise(count):
    return np.random.default_rng(count).integers(256, size=(128, 128), dtype=np.uint8)


def steps_until_full(obs):
    buffer = ReplayBuffer(10_000, obs=obs, action=Field(), sampler=ecore.Prioritized())
    return buffer, lambda i: buffer.add(noise(i), i, 0, noise(i + 1), False)


def entries_until_full():
    memory = ecore.EpisodicMemory(10_000, 4, payload_shape=(128, 128), payload_dtype="uint8")
    return memory, lambda i: memory.write(np.full(4, i), i, payloads=noise(i))


@pytest.mark.filterwarnings("ignore:.*when full")
@pytest.mark.parametrize(
    "build",
    [
        lambda: steps_until_full(Field((128, 128), "uint8")),
        lambda: steps_until_full(ecore.Frames((128, 128), compress=True)),
        entries_until_full,
    ],
)
@pytest.mark.parametrize(
    ("memberships", "limit", "use"),
    [
        (V2, "job/memory.max", "file 9000000000\nanon {0}\nshmem {0}"),
        (V1, "memory/job/memory.limit_in_bytes", "shmem 1\ntotal_rss {0}\ntotal_shmem {0}"),
    ],
)
def test_the_write_that_would_pass_the_limit_is_refused(container, build, memberships, limit, use):
    def show_use(room):
        used = 60 * GB - (256 << 20) - room
        stat = limit.rpartition("/")[0] + "/memory.stat"
        container(memberships, {limit: 60 * GB, stat: use.format(used // 2)})
        machine.memory_limit()

    thing, write = build()
    for count in range(20):
        write(count)
    show_use(room=0)
    with pytest.raises(MemoryError, match=f"container's memory limit of 60000 MB, in .*{limit}"):  # noqa: PT012
        for count in range(20, 1000):
            write(count)
    assert len(thing) == len(thing.handles()) == count
    show_use(room=GB)
    write(count)
    stored = thing.get(thing.handles())
    frames = stored["obs" if "obs" in stored else "payload"]
    assert np.array_equal(frames, [noise(i) for i in range(count + 1)])


@pytest.mark.filterwarnings("ignore:.*when full")
def test_ecore_counts_its_own_memory_and_what_it_gives_back(container):
    def fill(buffer):
        with pytest.raises(MemoryError, match="container"):  # noqa: PT012
            while True:
                buffer.add(0, 0, 0, 0, False, extras=row)
        return len(buffer)

    def build():
        return ReplayBuffer(1000, obs=Field(), action=Field(), extras=Field(row.shape, "uint8"))

    row = np.zeros(10**6, np.uint8)
    container(V2, {"job/memory.max": GB // 5})
    buffer = build()
    count = fill(buffer)
    assert 0 < buffer.nbytes < GB // 5
    buffer.clear()
    assert abs(fill(buffer) - count) <= 1
    del buffer
    gc.collect()
    assert abs(fill(build()) - count) <= 1


def test_a_small_tables_codes_count_as_its_memory_and_are_done_without_at_the_limit(container):
    def show_use(room):
        used = 60 * GB - (256 << 20) - room
        container(V2, {"job/memory.max": 60 * GB, "job/memory.stat": f"anon {used}"})
        machine.memory_limit()

    keys = np.random.default_rng(0).standard_normal((1003, 256), np.float32)
    index = ecore.backends.create("kdtree", 1000, 256)
    index.set(np.arange(1000), keys[3:])
    bare = index.nbytes
    show_use(room=100_000)
    without_codes = index.search(keys[:3], 5)
    assert index.nbytes == bare
    show_use(room=GB)
    np.testing.assert_array_equal(index.search(keys[:3], 5), without_codes)
    assert 1000 * 256 < index.nbytes - bare < 1.1 * 1000 * 256


@on_linux
def test_columns_take_huge_pages_a_few_at_a_time():
    code = """
    def huge_pages():
        with open("/proc/self/smaps_rollup") as file:
            return int(file.read().split("AnonHugePages:")[1].split()[0]) // 2048

    row = {f"field{i}": np.ones(1024, np.float32) for i in range(8)}
    extras = dict.fromkeys(row, Field((1024,)))
    buffer = ecore.ReplayBuffer(3000, obs=Field(), action=Field(), extras=extras)
    counts = [huge_pages()]
    for step in range(3000):
        buffer.add(step, 0, 0, step + 1, False, extras=row)
        counts.append(huge_pages())
    print(counts[-1] - counts[0], np.diff(counts).max())
    """
    taken, most_at_once = map(int, output_of(code).split())
    if taken == 0:
        pytest.skip("this system gives no huge pages")
    assert most_at_once <= 4  # Eight columns grow side by side, and a few may meet by chance.
