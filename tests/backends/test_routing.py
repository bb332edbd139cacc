"""How "auto" routes calls between the GPU and the tree, with the real wheel on the CUDA stand-in.

Each test sets what a trip to the GPU seems to cost: next to nothing, or a minute. The tree's costs
are set too, far from both, so no real clock decides a route.
"""

import copy
import os
import pickle
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import ecore
from ecore.__main__ import main
from ecore.backends import _routed
from ecore.backends._gpu import trial as gpu_trial
from ecore.backends._gpu.shared import Gpu, libraries
from ecore.backends._router import Router
from ecore.testing import check_backend
from tests.support.backend_model import (
    assert_exact,
    assert_passes_after_fork,
    filled,
    full_memory,
    normal,
)

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error::RuntimeWarning")]

FREE, DEAR = 1e-9, 60.0
SIZE, DIM = 3000, 64
BATCH = normal(128, DIM, seed=1)  # The tree takes several times as long as a fast GPU would.


class Clock:
    """Stands still, but for `cost` seconds at each trip to the GPU."""

    def __init__(self, gpus):
        self.gpus, self.cost = gpus, FREE
        self.now = self.trips = 0

    def __call__(self):
        self.now += self.cost * (self.gpus.downloads - self.trips)
        self.trips = self.gpus.downloads
        return self.now


@pytest.fixture(autouse=True)
def _set_tree_costs(monkeypatch):
    def make_router(*arguments):
        router = Router(*arguments)
        router.assume_tree_costs(pair_seconds=20e-9, write_seconds=1e-6)
        return router

    monkeypatch.setattr(_routed, "Router", make_router)


@pytest.fixture
def clock(gpus, monkeypatch):
    clock = Clock(gpus)
    monkeypatch.setattr(_routed, "perf_counter", clock)
    monkeypatch.setattr(_routed, "START_SECONDS", 1e-3)
    return clock


def trips(gpus, call, repeats):
    """How many trips to the GPU so many calls make."""
    before = gpus.downloads
    for _ in range(repeats):
        call()
    return gpus.downloads - before


def repeat_until(condition, call):
    for _ in range(3000):
        call()
        if condition():
            return
    pytest.fail("it never happened")


def start_gpu(index, call):
    """The start waits until `call` is over, which would otherwise be charged for its trips."""
    is_over, run = threading.Event(), _routed._Start.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_routed._Start, "run", lambda start: is_over.wait(60) and run(start))
        repeat_until(lambda: index._group.start, call)
        is_over.set()
        index._group.start.join()


def finish_starts():
    for thread in threading.enumerate():
        if isinstance(thread, _routed._Start):
            thread.join()


def on_gpu(gpus, **options):
    """An index whose batches have moved to the GPU."""
    index = filled("auto", normal(SIZE, DIM), **options)
    start_gpu(index, lambda: index.search(BATCH, 5))
    repeat_until(lambda: trips(gpus, lambda: index.search(BATCH, 5), 3) == 3, lambda: None)
    return index


def warnings_from(call, repeats):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(repeats):
            call()
    return [str(each.message) for each in caught]


def test_small_calls_take_no_context_and_try_no_gpu(gpus, fault):
    fault("")
    memory, twin = (full_memory(name, 200, 8, tables=9) for name in ("auto", "kdtree"))
    assert memory.backend_name == "faiss-gpu"
    for step, key in enumerate(normal(2000, 8)):
        assert np.array_equal(memory.estimate(key), twin.estimate(key))
        for each in memory, twin:
            each.write(key, 1.0, step % 9)
    assert (list(gpus.contexts), list(gpus.used_bytes), gpu_trial._outcomes) == (
        [0, 0],
        [0, 0],
        {},
    )
    assert Gpu._owner is None
    assert memory._tables.backends[0]._router.backlogs(0) == (0, 0)


def test_a_fast_gpu_takes_the_calls(gpus, clock):
    index = on_gpu(gpus)
    assert trips(gpus, lambda: assert_exact(index, BATCH, 5), 10) == 10
    assert index.name == "faiss-gpu"


def test_filters_and_removals_are_exact_on_the_gpu_and_few_keys_need_no_trip(gpus, clock):
    memory, twin = (full_memory(name, SIZE, DIM) for name in ("auto", "kdtree"))

    def check(**filters):
        found = (each.query(BATCH, 0, 5, touch=False, **filters) for each in (memory, twin))
        np.testing.assert_equal(*map(tuple, found))

    handles = memory.handles()
    start_gpu(memory._tables.backends[0], lambda: check(among=handles[::2]))
    for each in memory, twin:
        each.remove(handles[::5])
    for filters in {"among": handles[::2]}, {"radius": 8.5}, {"among": handles[::2], "radius": 9}:
        repeat_until(lambda f=filters: trips(gpus, lambda: check(**f), 1) >= 1, lambda: None)
    assert trips(gpus, lambda: check(among=handles[::99]), 3) == 0


def test_a_gpu_that_proves_slow_is_left_after_a_few_calls(gpus, clock):
    clock.cost = DEAR
    index = filled("auto", normal(SIZE, DIM))
    start_gpu(index, lambda: index.search(BATCH, 5))
    assert 1 <= trips(gpus, lambda: index.search(BATCH, 5), 20) <= 2
    assert trips(gpus, lambda: index.search(BATCH, 5), 20) == 0


def test_each_size_of_call_has_its_own_route(gpus, clock):
    index = on_gpu(gpus)

    def mixed():
        clock.cost = DEAR
        alone = trips(gpus, lambda: assert_exact(index, BATCH[0], 5), 1)
        clock.cost = FREE
        return alone, trips(gpus, lambda: assert_exact(index, BATCH, 5), 1)

    assert [mixed() for _ in range(15)][5:] == [(0, 1)] * 10


def test_the_route_follows_a_gpu_whose_cost_changes(gpus, clock):
    index = on_gpu(gpus)
    clock.cost = DEAR
    assert trips(gpus, lambda: index.search(BATCH, 5), 10) == 3


def test_a_gpu_that_lost_narrowly_is_tried_again_and_wins_back(gpus, clock):
    index = on_gpu(gpus)
    clock.cost = 0.001
    while trips(gpus, lambda: index.search(BATCH, 5), 4):
        clock.cost *= 2
    clock.cost = FREE
    repeat_until(lambda: trips(gpus, lambda: index.search(BATCH, 5), 3) == 3, lambda: None)


def test_writes_reach_only_the_route_in_use_and_the_other_catches_up(gpus, clock):
    index = on_gpu(gpus)
    for step in range(5):
        index.set(np.arange(10) + 10 * step, BATCH[:10] + step)
        index.remove([1000 + step])
        assert_exact(index, BATCH, 5)
    assert index._router.backlogs(0) == (55, 0)

    clock.cost = DEAR
    repeat_until(lambda: index._router.backlogs(0)[0] == 0, lambda: assert_exact(index, BATCH, 5))
    gpus.take_counts()
    clock.trips = 0
    index.set(np.arange(20), BATCH[20:40])
    assert (index._router.backlogs(0), gpus.uploads) == ((0, 20), 0)


def test_random_changes_stay_exact_as_the_route_swings(gpus, clock):
    index, random = on_gpu(gpus), np.random.default_rng(0)
    routes = set()
    for step in range(120):
        clock.cost = FREE if (size := random.choice([1, 64])) == 64 else DEAR
        slots = random.integers(SIZE, size=random.choice([0, 3, 500]))
        index.set(slots, normal(len(slots), DIM, seed=step) + step / 30)
        index.remove(random.integers(SIZE, size=random.choice([0, 40])))
        if step == 60:
            index.clear()
            index.set(np.arange(2000), normal(2000, DIM))
        queries = index.get(random.choice(index.slots(), size))
        routes.add((step > 60, trips(gpus, lambda: assert_exact(index, queries, 5), 1) > 0))  # noqa: B023
    assert len(routes) == 4


def test_it_passes_the_conformance_suite(gpus):
    assert check_backend("auto") == 1.0


def test_a_memory_gives_the_trees_results_on_both_routes(gpus, clock):
    memory, twin = (full_memory(name, SIZE, DIM) for name in ("auto", "kdtree"))
    seeds = iter(range(1000))

    def step():
        keys = normal(64, DIM, next(seeds))
        np.testing.assert_array_equal(memory.estimate(keys), twin.estimate(keys))
        for each in memory, twin:
            each.write(keys[:6], np.arange(6.0), np.arange(6) % 3)

    start_gpu(memory._tables.backends[0], step)
    repeat_until(lambda: trips(gpus, step, 3) == 3, lambda: None)
    clock.cost = DEAR
    assert trips(gpus, step, 8) == 3
    np.testing.assert_array_equal(memory.handles(), twin.handles())


def test_more_neighbours_than_faiss_allows_come_from_the_tree(gpus, clock):
    index = on_gpu(gpus)
    assert trips(gpus, lambda: assert_exact(index, BATCH[:8], 2500), 3) == 0


def test_it_starts_the_current_gpu_and_no_other(gpus, clock):
    libraries()[1].set_device(1)
    index = on_gpu(gpus)
    assert trips(gpus, lambda: assert_exact(index, BATCH, 5), 1) == 1
    assert list(gpus.contexts) == [0, 1]


def test_a_gpu_that_fills_costs_one_warning_and_is_used_again_once_it_has_room(gpus, clock):
    index = on_gpu(gpus, capacity=3 * SIZE)
    held = gpus.total_bytes = gpus.used_bytes[0]
    index.set(np.arange(2 * SIZE), normal(2 * SIZE, DIM, seed=2))
    (text,) = warnings_from(lambda: assert_exact(index, BATCH, 5), 20)
    assert "while its GPU is full" in text
    assert gpus.used_bytes[0] < held
    index.set([0], BATCH[0])
    assert index._router.backlogs(0) == (0, 0)

    gpus.total_bytes *= 2
    repeat_until(lambda: trips(gpus, lambda: index.search(BATCH, 5), 1), lambda: None)
    assert trips(gpus, lambda: assert_exact(index, BATCH, 5), 1) == 1


def test_a_gpu_too_full_for_a_new_kernel_costs_one_warning(gpus, clock):
    index = on_gpu(gpus)
    gpus.total_bytes = gpus.used_bytes[0]
    (text,) = warnings_from(lambda: assert_exact(index, BATCH, 50), 5)
    assert "while its GPU is full" in text


@pytest.mark.parametrize("device", [0, 1])
def test_starting_the_gpu_spoils_no_graph_that_is_being_captured(gpus, clock, device):
    libraries()[1].set_device(0)  # As torch would have.
    gpus.capturing = 1
    on_gpu(gpus, device=device)
    assert gpus.spoilt_captures == 0


def test_a_lost_gpu_costs_a_memory_one_warning(gpus, clock):
    memory, twin = (full_memory(name, SIZE, DIM) for name in ("auto", "kdtree"))

    def query():
        actions = np.arange(len(BATCH)) % 3
        np.testing.assert_equal(*(tuple(each.query(BATCH, actions, 5)) for each in (memory, twin)))

    start_gpu(memory._tables.backends[0], query)
    repeat_until(lambda: trips(gpus, query, 3) == 3, lambda: None)
    gpus.lost = 1
    (text,) = warnings_from(query, 10)
    assert "from now on" in text
    gpus.lost = 0
    assert trips(gpus, query, 10) == 0


@pytest.mark.parametrize("text", ["full:0", "no-kernels:0", "exclusive:1"])
def test_a_gpu_that_cannot_start_costs_one_warning(gpus, clock, fault, text):
    fault(text)
    index = filled("auto", normal(SIZE, DIM), device=0)

    def search():
        assert_exact(index, BATCH, 5)
        finish_starts()

    assert len(warnings_from(search, 20)) == 1
    assert list(gpus.used_bytes) == [0, 0]


@pytest.mark.parametrize("text", ["old:0", "taken:0"])
def test_every_index_passes_over_a_gpu_that_cannot_start(gpus, clock, fault, text):
    fault(text)
    assert [on_gpu(gpus)._device.choice.gpu().number for _ in range(2)] == [1, 1]


def test_a_gpu_that_only_this_process_may_open_is_used(gpus, clock, fault):
    fault(f"exclusive:{os.getpid()}")
    libraries()[1].set_device(0)
    index = on_gpu(gpus)
    assert trips(gpus, lambda: assert_exact(index, BATCH, 5), 1) == 1


def test_the_tree_answers_while_the_gpu_compiles(gpus, clock, fault, tmp_path):
    (compiling := tmp_path / "compiling").touch()
    fault(f"compiling:{compiling}")
    index = filled("auto", normal(SIZE, DIM))
    try:
        repeat_until(lambda: index._group.start, lambda: index.search(BATCH, 5))
        clock.now += 2 * gpu_trial.SLOW_SECONDS
        (text,) = warnings_from(lambda: assert_exact(index, BATCH, 5), 5)
    finally:
        compiling.unlink()
    assert "compiles FAISS's kernels" in text
    index._group.start.join()
    assert trips(gpus, lambda: assert_exact(index, BATCH, 5), 3) == 3


def test_a_program_exits_while_its_gpu_still_compiles(gpus, fault, tmp_path):
    (compiling := tmp_path / "compiling").touch()
    fault(f"compiling:{compiling}")
    program = """
import ecore, numpy as np
keys = np.random.default_rng(0).random((3000, 64))
index = ecore.backends.create("auto", *keys.shape)
index._router.assume_tree_costs(20e-9, 1e-6)
index.set(np.arange(3000), keys)
while not index._group.start:
    index.search(keys, 5)
"""
    try:
        subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    finally:
        compiling.unlink()


def test_a_forked_child_warns_once_and_uses_the_tree(gpus, clock):
    index = on_gpu(gpus)

    def in_child():
        before = bytes(gpus)
        index.set([0, 1], BATCH[:2])
        (text,) = warnings_from(lambda: assert_exact(index, BATCH, 5), 5)
        assert "fork" in text
        assert bytes(gpus) == before

    assert_passes_after_fork(in_child)


@pytest.mark.parametrize("options", [None, {"device": 1}])
@pytest.mark.parametrize("name", ["auto", "faiss-gpu"])
def test_a_copy_is_routed_if_its_original_was(gpus, tmp_path, name, options):
    memory = full_memory(name, 50, 4, backend_options=options)
    memory.save(tmp_path / "memory")
    copies = (
        ecore.load(tmp_path / "memory"),
        pickle.loads(pickle.dumps(memory)),
        copy.deepcopy(memory),
    )
    indexes = [each._tables.backends[0] for each in copies]
    indexes.append(pickle.loads(pickle.dumps(filled(name, normal(50, 4), **options or {}))))
    for index in indexes:
        assert (index.name, index._router is not None) == ("faiss-gpu", name == "auto")
        assert index._device.choice.number == (options and 1)


def test_a_routed_memory_with_a_device_opens_where_there_is_no_gpu(gpus, tmp_path, monkeypatch):
    full_memory("auto", 50, 4, backend_options={"device": 1}).save(tmp_path / "memory")
    monkeypatch.setattr("ecore.backends._gpu.cuda.has_driver", lambda: False)
    assert ecore.load(tmp_path / "memory").backend_name == "kdtree"


def test_auto_refuses_a_missing_device(gpus):
    with pytest.raises(ecore.BackendUnavailableError, match="no GPU 2"):
        ecore.backends.create("auto", 10, 2, device=2)


def test_the_environment_names_the_device_for_every_search(gpus, monkeypatch, capsys):
    monkeypatch.setattr("ecore.backends._registry.registered", lambda: ["faiss-gpu"])
    assert main([]) == 0
    assert "routing: each call goes to the GPU or to the native tree" in capsys.readouterr().out
    monkeypatch.setenv("ECORE_BACKEND", "faiss-gpu")
    assert main([]) == 0
    assert "routing: every call goes to faiss-gpu" in capsys.readouterr().out
    assert trips(gpus, lambda: assert_exact(filled("auto", normal(50, 4)), normal(1, 4), 1), 1) == 1


def test_a_buffers_index_follows_its_evictions_on_the_gpu_and_in_the_tree(gpus, clock):
    fields = {"obs": ecore.Field((DIM,)), "action": ecore.Field()}
    routed, plain = buffers = [
        ecore.ReplayBuffer(
            SIZE,
            **fields,
            demonstrations=ecore.Demonstrations(),
            index=ecore.KnnIndex("obs", backend=name),
        )
        for name in ("auto", "kdtree")
    ]
    seeds = iter(range(2, 10_000))

    def add_and_search(count=100, pinned=False):
        obs = normal(count, DIM, seed=next(seeds))
        for buffer in buffers:
            buffer.extend(obs, 0, np.zeros(count), obs, True, pinned=pinned)
        for only in False, True:
            found, expected = (one.nearest(BATCH, 5, pinned_only=only) for one in buffers)
            np.testing.assert_array_equal(found, expected)
            finish_starts()

    add_and_search(SIZE // 2, pinned=True)
    add_and_search(SIZE)
    repeat_until(lambda: trips(gpus, add_and_search, 1) > 0, add_and_search)
    assert trips(gpus, add_and_search, 5) > 0
    clock.cost = DEAR
    repeat_until(lambda: trips(gpus, add_and_search, 3) == 0, add_and_search)
    assert routed.handles().tolist() == plain.handles().tolist()
