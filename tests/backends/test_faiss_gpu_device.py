"""The faiss-gpu backend under its own name, with the real wheel on the CUDA stand-in."""

import gc
import os
import sys
import threading

import numpy as np
import pytest

import ecore
from ecore.backends._gpu import cuda as cuda_api
from ecore.backends._gpu import trial as gpu_trial
from ecore.backends._gpu.choice import become_shard
from ecore.backends._gpu.shared import Gpu, libraries
from ecore.testing import check_backend
from tests.support.backend_model import (
    assert_exact,
    assert_passes_after_fork,
    filled,
    full_memory,
    normal,
)

pytestmark = pytest.mark.heavy

MIB = 1 << 20


def searched(**options):
    index = filled("faiss-gpu", normal(100, 4), **options)
    assert_exact(index, normal(3, 4), 2)
    return index


def table_bytes(gpus, number=0):
    """The device memory in use, less what all tables share."""
    gpu = Gpu.shared(number)
    return gpus.used_bytes[number] - gpu._staging_bytes - 576 * MIB


def test_it_passes_the_conformance_suite_and_leaks_nothing(gpus):
    assert check_backend("faiss-gpu") == 1.0
    gc.collect()
    assert gpus.searches > 100
    assert table_bytes(gpus) == 0


def test_cuda_starts_only_for_a_search_and_then_takes_the_smallest(gpus):
    index = filled("faiss-gpu", normal(100, 4))
    assert list(gpus.contexts) == [0, 0]
    for _ in range(50):
        assert_exact(index, normal(1, 4), 2)
    assert (gpus.searches, list(gpus.contexts)) == (50, [1, 0])


def test_a_store_of_several_tiles_is_searched_exactly(gpus):
    keys = normal(600_000, 8)
    found = filled("faiss-gpu", keys).search(keys[::2400], 1)[1]
    assert found.ravel().tolist() == list(range(0, 600_000, 2400))
    assert gpus.searches == 1


def test_all_of_a_memorys_tables_share_one_trip(gpus):
    memory, twin = (full_memory(name, 500, 8, tables=9) for name in ("faiss-gpu", "kdtree"))
    for step in range(3):
        gpus.take_counts()
        for each in memory, twin:
            each.write(normal(4, 8, seed=step), np.ones(4), [0, 3, 3, 8])
        queries = normal(2, 8, seed=10 + step)
        np.testing.assert_array_equal(memory.estimate(queries), twin.estimate(queries))
    counts = gpus.take_counts()
    assert counts.pop("device_copies") in (6, 8)
    uploaded = 9 * 2 * 8 * 4 + 4 * (8 + 1) * 4
    assert counts == {
        "uploads": 1,
        "uploaded_bytes": uploaded,
        "searches": 9,
        "downloads": 1,
        "waits": 1,
    }


def test_rows_for_different_tables_share_one_trip(gpus):
    memory, twin = (full_memory(name, 500, 8) for name in ("faiss-gpu", "kdtree"))
    queries, actions = normal(600, 8), np.arange(600) % 5 % 3
    for _ in range(2):
        gpus.take_counts()
        found, expected = (each.query(queries, actions, 4) for each in (memory, twin))
        np.testing.assert_equal(tuple(found), tuple(expected))
    assert (gpus.uploads, gpus.searches, gpus.downloads, gpus.waits) == (1, 3, 1, 1)


def test_an_overwrite_uploads_only_the_changed_rows(gpus):
    index = filled("faiss-gpu", normal(5000, 8))
    assert_exact(index, normal(1, 8), 3)
    gpus.take_counts()
    index.set([7, 8, 9, 4000], normal(4, 8, seed=1))
    assert_exact(index, normal(4, 8, seed=1), 3)
    assert (gpus.uploaded_bytes, gpus.device_copies) == (4 * (8 + 1) * 4 + 4 * 8 * 4, 4)
    assert_exact(index, normal(1, 8), 3)
    assert gpus.device_copies == 4


def test_densely_scattered_rows_go_as_one_span(gpus):
    index = filled("faiss-gpu", normal(5000, 8))
    assert_exact(index, normal(1, 8), 3)
    gpus.take_counts()
    index.set(np.arange(1000, 2000, 2), normal(500, 8, seed=1))
    assert_exact(index, normal(20, 8, seed=1), 3)
    assert gpus.device_copies == 2


def test_rows_of_an_interrupted_trip_go_up_with_the_next(gpus, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    index = searched()
    index.set([5, 50], normal(2, 4, seed=1))
    with monkeypatch.context() as patch:
        patch.setattr(Gpu, "staging", interrupt)
        with pytest.raises(KeyboardInterrupt):
            index.search(normal(1, 4), 2)
    assert_exact(index, normal(2, 4, seed=1), 1)


def test_device_memory_grows_as_it_fills(gpus):
    index = ecore.backends.create("faiss-gpu", 1_000_000, 16)
    for start in range(0, 20_000, 1000):
        index.set(np.arange(start, start + 1000), normal(1000, 16, seed=start))
        assert_exact(index, normal(1, 16), 3)
        assert table_bytes(gpus) <= 1.6 * len(index) * 17 * 4
    assert gpus.uploaded_bytes <= 4 * len(index) * 17 * 4


def test_tables_share_their_devices_resources_and_leave_the_current_device(gpus):
    indexes = [searched(device=device) for device in (1, 1, 0, 1)]
    assert libraries()[1].device() == 0
    assert table_bytes(gpus, 1) == 3 * table_bytes(gpus, 0) > 0
    del indexes
    assert table_bytes(gpus, 1) == 0


@pytest.mark.parametrize("chosen", ["before it is made", "before its first search"])
def test_it_takes_the_current_gpu(gpus, chosen):
    cuda = libraries()[1]
    if chosen == "before it is made":
        cuda.set_device(1)
    memory = full_memory("faiss-gpu", 100, 4)
    cuda.set_device(1)
    memory.query(normal(1, 4), 0, 2)
    assert list(gpus.contexts) == [0, 1]
    # Its other tables follow, even from a thread whose current GPU is 0.
    thread = threading.Thread(target=memory.estimate, args=[normal(1, 4)])
    thread.start()
    thread.join()
    assert (gpus.searches, gpus.used_bytes[0]) == (4, 0)


@pytest.mark.parametrize(("rank", "contexts"), [(0, [1, 0]), (1, [0, 1]), (2, [1, 0])])
def test_the_shards_of_a_machine_take_its_gpus_in_turn(gpus, rank, contexts):
    become_shard(rank)
    searched()
    assert list(gpus.contexts) == contexts


@pytest.mark.parametrize(
    ("text", "cause"),
    [("full:0", "out of memory"), ("no-kernels:0", "no kernel image"), ("old:0", "older than")],
)
def test_a_gpu_that_cannot_search_is_passed_over_or_refused(gpus, fault, text, cause):
    fault(text)
    index, _later = searched(), searched()
    assert gpus.used_bytes[1] > gpus.used_bytes[0] == 0
    with pytest.raises(ecore.BackendUnavailableError, match=f"{cause}.*another `device`"):
        ecore.backends.create(index.name, 10, 2, device=0)


def test_a_full_gpu_is_kept_to_only_if_the_user_chose_it(gpus, fault):
    fault("")
    gpu_trial._outcomes[0] = "MemoryError: there is room for a context, and no more"
    indexes = [searched(), searched()]
    assert cuda_api.device_in_use() == 0  # Going back after a call has made it current.
    assert [index._device.choice.gpu().number for index in indexes] == [1, 1]

    gpu_trial._outcomes.update({0: None, 1: gpu_trial._outcomes[0]})
    libraries()[1].set_device(1)
    with pytest.raises(ecore.BackendUnavailableError, match="GPU 1 failed: MemoryError"):
        searched()


def test_a_current_gpu_that_is_too_old_is_passed_over(gpus, fault):
    fault("old:0")
    libraries()[1].set_device(0)
    assert searched()._device.choice.gpu().number == 1


def test_a_gpu_that_another_process_holds_is_passed_over_unless_named(gpus, fault):
    fault("taken:0")
    assert [searched()._device.choice.gpu().number for _ in range(2)] == [1, 1]
    with pytest.raises(RuntimeError, match="busy or unavailable"):
        searched(device=0)


def test_a_gpu_that_only_this_process_may_open_is_used(gpus, fault):
    fault(f"exclusive:{os.getpid()}")
    libraries()[1].set_device(0)  # As torch would have.
    searched()
    assert gpus.searches == 1


def test_a_gpu_that_another_process_holds_raises_and_does_not_abort(gpus, fault):
    fault("exclusive:1")
    with pytest.raises(RuntimeError, match="busy or unavailable"):
        searched()


def test_a_gpu_that_compiles_is_waited_for_with_a_warning(gpus, fault, tmp_path, monkeypatch):
    (compiling := tmp_path / "compiling").touch()
    fault(f"compiling:{compiling}")
    monkeypatch.setattr(gpu_trial, "SLOW_SECONDS", 0)
    warned = []
    monkeypatch.setattr(
        "warnings.warn", lambda text, *_, **__: (warned.append(text), compiling.unlink())
    )
    searched()
    (text,) = warned
    assert "compiles FAISS's kernels" in text


def test_another_librarys_error_is_cleared_before_faiss_can_abort_on_it(gpus):
    index = searched()
    assert Gpu.shared(0).cuda._library.cudaSetDevice(7) != 0
    assert_exact(index, normal(3, 4), 2)
    assert gpus.searches == 2


def test_a_missing_device_is_refused(gpus):
    with pytest.raises(ecore.BackendUnavailableError, match=r"no GPU 2.*of the 2 here"):
        ecore.backends.create("faiss-gpu", 10, 2, device=2)
    with pytest.raises(TypeError, match="device"):
        ecore.backends.create("faiss-gpu", 10, 2, device="cuda")


@pytest.mark.parametrize("started", [False, True])
def test_too_little_device_memory_raises_and_loses_nothing(gpus, started):
    index = filled("faiss-gpu", normal(100, 64), capacity=10_000)
    if started:
        assert_exact(index, normal(2, 64), 3)
    index.set(np.arange(10_000), normal(10_000, 64, seed=1))
    gpus.total_bytes = gpus.used_bytes[0] + 129 * MIB
    with pytest.raises(MemoryError, match=r"GPU 0 has .* MiB free.*kdtree"):
        index.search(normal(2, 64), 3)
    gpus.total_bytes += 1024 * MIB
    assert_exact(index, normal(2, 64), 3)


def test_a_nearly_full_device_takes_the_keys_without_room_to_grow(gpus):
    index = filled("faiss-gpu", normal(100, 64), capacity=100_000)
    assert_exact(index, normal(2, 64), 3)
    with Gpu.shared(0):
        Gpu.shared(0).staging(4 * MIB)
    gpus.total_bytes = gpus.used_bytes[0] + 131 * MIB
    index.set(np.arange(10_000), normal(10_000, 64, seed=1))
    assert_exact(index, normal(2, 64), 3)
    assert table_bytes(gpus) == 10_000 * 65 * 4


@pytest.mark.parametrize(
    ("size", "count", "k"),
    [(1000, 1, 50), (1000, 64, 11), (1400, 1, 11)],
    ids=["more neighbours", "more queries", "more keys"],
)
def test_a_gpu_that_fills_refuses_a_search_that_may_load_a_kernel(gpus, size, count, k):
    index = filled("faiss-gpu", normal(1000, 8), capacity=2000)
    assert_exact(index, normal(1, 8), 11)
    total, gpus.total_bytes = gpus.total_bytes, gpus.used_bytes[0]
    with pytest.raises(MemoryError, match="0 MiB free"):
        index.search(normal(20_000, 8), 11)  # It needs a larger staging buffer.
    assert_exact(index, normal(1, 8, seed=1), 11)  # Its kernels are loaded already.
    index.set(np.arange(size), normal(size, 8))
    for _ in range(2):
        with pytest.raises(MemoryError, match=r"GPU 0 has 0 MiB free.*kdtree"):
            index.search(normal(count, 8), k)
    gpus.total_bytes = total
    assert_exact(index, normal(count, 8), k)


@pytest.mark.parametrize(
    ("size", "dim", "count", "k"), [(270_000, 36, 48, 3), (140_000, 2, 90, 1600), (999, 8, 256, 3)]
)
def test_a_search_needs_no_memory_beyond_a_small_scratch(gpus, size, dim, count, k):
    index = filled("faiss-gpu", normal(size, dim))
    gpus.used_bytes[0] = gpus.total_bytes - 600 * MIB  # The scratch gets an eighth of the rest.
    assert_exact(index, normal(count, dim), k)
    gpus.total_bytes = gpus.used_bytes[0]
    assert_exact(index, normal(count, dim, seed=1), k)
    assert gpus.downloads == 2


def test_faiss_running_out_of_scratch_raises_and_leaves_no_error_to_abort_on(gpus, monkeypatch):
    monkeypatch.setattr(Gpu, "max_queries", lambda *_: 256)  # As if FAISS's tiles had changed.
    gpus.used_bytes[0] = gpus.total_bytes - 300 * MIB
    index = filled("faiss-gpu", normal(200_000, 2))
    assert_exact(index, normal(1, 2), 3)
    gpus.total_bytes = gpus.used_bytes[0] + 100 * MIB
    with pytest.raises(MemoryError, match="ran out of memory"):
        index.search(normal(256, 2), 3)
    assert_exact(index, normal(2, 2), 3)


@pytest.mark.parametrize("device", [0, 1])
def test_no_call_spoils_a_graph_that_is_being_captured(gpus, device):
    libraries()[1].set_device(0)  # As torch would have.
    gpus.capturing = 1
    searched(device=device)
    gc.collect()
    assert (gpus.spoilt_captures, table_bytes(gpus, device)) == (0, 0)
    with pytest.raises(RuntimeError, match="CUDA error 900"):  # The thread has its own mode back.
        libraries()[1].allocate(16)


def test_the_bound_allows_for_tf32_that_the_environment_forces(gpus, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert searched()._device.product_roundoff() == 2.0**-10


def test_a_lost_gpu_raises_and_loses_no_key(gpus):
    index = searched()
    gpus.lost = 1
    index.set([0], normal(1, 4, seed=1))
    with pytest.raises(RuntimeError, match="CUDA error 719"):
        index.search(normal(1, 4), 2)
    gpus.lost = 0
    assert_exact(index, normal(1, 4, seed=1), 2)


def test_a_large_k_and_an_empty_index_never_reach_faiss(gpus):
    index = filled("faiss-gpu", normal(5000, 4))
    assert_exact(index, normal(2, 4), 2049)
    assert_exact(index, normal(0, 4), 3)
    index.clear()
    assert_exact(index, normal(2, 4), 3)
    assert gpus.searches == 0


def test_a_forked_child_gets_right_answers_without_touching_cuda(gpus):
    indexes = [filled("faiss-gpu", normal(500, 4))]
    assert_exact(indexes[0], normal(2, 4), 3)

    def in_child():
        before = bytes(gpus)
        indexes[0].set([0, 1], normal(2, 4, seed=1))
        with pytest.warns(RuntimeWarning, match="after a fork"):
            assert_exact(indexes[0], normal(2, 4, seed=1), 3)
        indexes.clear()
        gc.collect()
        assert bytes(gpus) == before
        with pytest.raises(ecore.BackendUnavailableError, match="spawn"):
            ecore.backends.create("faiss-gpu", 10, 2)

    assert_passes_after_fork(in_child)


def test_an_abort_while_looking_for_gpus_becomes_a_reason(tmp_path, monkeypatch):
    (tmp_path / "faiss.py").write_text(
        "import os, resource, sys\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "print('CUDA error 209 no kernel image is available', file=sys.stderr, flush=True)\n"
        "os.abort()\n"
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert "no kernel image" in gpu_trial._survey.__wrapped__()
