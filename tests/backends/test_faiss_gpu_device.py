"""The faiss-gpu device layer, on a simulated CUDA runtime."""

import gc
import sys

import numpy as np
import pytest

import ecore
from ecore.backends import _cuda, _faiss_gpu
from ecore.backends._faiss_gpu import Gpu
from ecore.testing import check_backend
from tests.support.backend_model import assert_exact, assert_passes_after_fork, filled, normal

pytestmark = pytest.mark.heavy

MIB = 1 << 20


@pytest.fixture
def gpus(monkeypatch):
    pytest.importorskip("faiss")
    from tests.support.fake_gpu import SimulatedGpus

    gpus = SimulatedGpus()
    monkeypatch.delenv("ECORE_BACKEND", raising=False)
    monkeypatch.setattr(_cuda, "has_driver", lambda: True)
    monkeypatch.setattr(_faiss_gpu, "_libraries", lambda: (gpus.faiss, _cuda.Runtime(gpus.library)))
    monkeypatch.setattr(_faiss_gpu, "_trial", lambda n: (2, None if n < 2 else "no such GPU"))
    monkeypatch.setattr(Gpu, "_shared", {})
    monkeypatch.setattr(Gpu, "_owner", None)
    yield gpus
    assert gpus.faults == []


def test_it_passes_the_conformance_suite_and_leaks_nothing(gpus):
    assert check_backend("faiss-gpu") == 1.0
    gc.collect()
    assert gpus.searches > 100
    assert gpus.used() == 0


def test_auto_chooses_it_and_starts_cuda_only_for_a_search(gpus):
    index = filled("auto", normal(100, 4))
    assert index.name == "faiss-gpu"
    assert not gpus.resources
    assert_exact(index, normal(3, 4), 2)
    assert gpus.searches == 1


def test_auto_skips_a_gpu_whose_trial_fails(gpus, monkeypatch):
    monkeypatch.setattr(_faiss_gpu, "_trial", lambda n: (2, None if n == 1 else "it is full"))
    index = filled("auto", normal(100, 4))
    assert_exact(index, normal(3, 4), 2)
    assert gpus.used(1) > gpus.used(0) == 0


def test_another_gpu_works_when_the_default_one_cannot_start(gpus):
    gpus.too_full_to_start.add(0)
    assert_exact(filled("faiss-gpu", normal(100, 4), device=1), normal(3, 4), 2)
    assert gpus.searches == 1


def test_another_librarys_error_is_cleared_before_faiss_can_abort_on_it(gpus):
    index = filled("faiss-gpu", normal(100, 4))
    index.search(normal(1, 4), 2)
    gpus.last_error = 2
    assert_exact(index, normal(3, 4), 2)
    assert (gpus.searches, gpus.last_error) == (2, 0)


def test_the_trial_search_passes_on_a_sound_device(gpus, capsys):
    _faiss_gpu._try_here(1)
    assert capsys.readouterr().out == "2\n"


def test_an_overwrite_uploads_only_the_changed_rows(gpus):
    index = filled("faiss-gpu", normal(5000, 8))
    assert_exact(index, normal(1, 8), 3)
    gpus.uploaded = gpus.copies = 0
    index.set([7, 8, 9, 4000], normal(4, 8, seed=1))
    assert_exact(index, normal(4, 8, seed=1), 3)
    assert (gpus.uploaded, gpus.copies) == (4 * (8 + 1) * 4, 4)
    assert_exact(index, normal(1, 8), 3)
    assert gpus.copies == 4


def test_densely_scattered_rows_go_as_one_span(gpus):
    index = filled("faiss-gpu", normal(5000, 8))
    assert_exact(index, normal(1, 8), 3)
    gpus.copies = 0
    index.set(np.arange(1000, 2000, 2), normal(500, 8, seed=1))
    assert_exact(index, normal(20, 8, seed=1), 3)
    assert gpus.copies == 2


def test_device_memory_grows_as_it_fills(gpus):
    index = ecore.backends.create("faiss-gpu", 1_000_000, 16)
    for start in range(0, 20_000, 1000):
        index.set(np.arange(start, start + 1000), normal(1000, 16, seed=start))
        assert_exact(index, normal(1, 16), 3)
        assert gpus.used() <= 1.6 * len(index) * 17 * 4
    assert gpus.uploaded <= 4 * len(index) * 17 * 4


def test_tables_share_their_devices_resources_and_leave_the_current_device(gpus):
    indexes = [filled("faiss-gpu", normal(100, 4), device=device) for device in (1, 1, 0, 1)]
    for index in indexes:
        assert_exact(index, normal(3, 4), 2)
        assert gpus.current == 0
    assert gpus.used(1) == 3 * gpus.used(0)
    assert [(each.scratch, each.pinned) for each in gpus.resources] == [(128 * MIB, 0)] * 2


def test_a_missing_device_is_refused(gpus):
    with pytest.raises(ecore.BackendUnavailableError, match=r"no such GPU.*of the 2 here"):
        ecore.backends.create("faiss-gpu", 10, 2, device=2)
    with pytest.raises(TypeError, match="device"):
        ecore.backends.create("faiss-gpu", 10, 2, device="cuda")


@pytest.mark.parametrize("started", [False, True])
def test_too_little_device_memory_raises_and_loses_nothing(gpus, started):
    index = filled("faiss-gpu", normal(100, 64), capacity=10_000)
    if started:
        assert_exact(index, normal(2, 64), 3)
    index.set(np.arange(10_000), normal(10_000, 64, seed=1))
    gpus.memory = 129 * MIB
    with pytest.raises(MemoryError, match=r"GPU 0 has .* MiB free.*kdtree"):
        index.search(normal(2, 64), 3)
    gpus.memory = 1024 * MIB
    assert_exact(index, normal(2, 64), 3)


def test_a_nearly_full_device_takes_the_keys_without_room_to_grow(gpus):
    index = filled("faiss-gpu", normal(100, 64), capacity=100_000)
    assert_exact(index, normal(2, 64), 3)
    gpus.memory = 131 * MIB
    index.set(np.arange(10_000), normal(10_000, 64, seed=1))
    assert_exact(index, normal(2, 64), 3)
    assert gpus.used() == 10_000 * 65 * 4


def test_failures_leave_no_error_for_faiss_to_abort_on(gpus):
    index = filled("faiss-gpu", normal(100, 4))
    gpus.search_error = "StandardGpuResources: alloc fail type TemporaryMemoryOverflow"
    with pytest.raises(MemoryError, match="ran out of memory"):
        index.search(normal(2, 4), 3)
    gpus.search_error = None
    with pytest.raises(MemoryError, match="cudaMalloc failed with CUDA error 2"):
        Gpu.shared(0).cuda.allocate(1 << 40)
    assert_exact(index, normal(2, 4), 3)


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
        before = gpus.copies, gpus.searches, gpus.used()
        indexes[0].set([0, 1], normal(2, 4, seed=1))
        with pytest.warns(RuntimeWarning, match="after a fork"):
            assert_exact(indexes[0], normal(2, 4, seed=1), 3)
        indexes.clear()
        gc.collect()
        assert (gpus.copies, gpus.searches, gpus.used()) == before
        with pytest.raises(ecore.BackendUnavailableError, match="spawn"):
            ecore.backends.create("faiss-gpu", 10, 2)

    assert_passes_after_fork(in_child)


def test_an_abort_in_the_trial_becomes_a_reason(tmp_path, monkeypatch):
    (tmp_path / "faiss.py").write_text(
        "import os, resource, sys\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "print('CUDA error 209 no kernel image is available', file=sys.stderr, flush=True)\n"
        "os.abort()\n"
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    count, problem = _faiss_gpu._trial.__wrapped__(0)
    assert count == 0
    assert "no kernel image" in problem
