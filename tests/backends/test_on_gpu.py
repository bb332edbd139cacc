"""The GPU backends on a real GPU. scripts/gpu-check runs these."""

import numpy as np
import pytest

import ecore
from ecore.backends._gpu.choice import GpuChoice
from ecore.backends._registry import why_unusable
from ecore.testing import check_backend
from tests.support.backend_model import assert_exact, assert_passes_after_fork, filled, normal

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]


@pytest.fixture
def gpu():
    if problem := why_unusable("faiss-gpu"):
        pytest.skip(problem)
    return GpuChoice(None).gpu()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        pytest.skip("torch sees no GPU")
    yield torch
    torch.set_float32_matmul_precision("highest")


def test_auto_chooses_faiss_gpu(gpu, monkeypatch):
    monkeypatch.delenv("ECORE_BACKEND", raising=False)
    assert ecore.backends.create("auto", 10, 2).name == "faiss-gpu"


def test_auto_moves_large_batches_to_the_gpu_and_stays_exact(gpu, monkeypatch):
    monkeypatch.delenv("ECORE_BACKEND", raising=False)
    index = filled("auto", normal(300_000, 64))
    for seed in range(200):
        index.search(normal(256, 64, seed), 11)
        if index._group.start:
            index._group.start.join()
    assert index.index_nbytes() > 0
    assert_exact(index, normal(256, 64), 11)


@pytest.mark.parametrize("k", [1, 11, 1600, 2048, 2049])
def test_a_store_of_several_tiles_stays_exact_under_overwrites(gpu, k):
    index = filled("faiss-gpu", normal(600_000, 32) + 100)
    for seed in (1, 2):
        keys = normal(300, 32, seed) + 100
        index.set(np.random.default_rng(seed).integers(600_000, size=300), keys)
        assert_exact(index, keys, k)


def test_device_memory_is_given_back(gpu):
    index = filled("faiss-gpu", normal(1_000_000, 64))
    index.search(normal(1, 64), 1)
    with gpu.lock, gpu:
        before = gpu.cuda.free_bytes()
        del index
        assert gpu.cuda.free_bytes() - before > 200e6


def test_a_full_device_raises_and_the_index_recovers(gpu):
    index = filled("faiss-gpu", normal(1_000_000, 64))
    with gpu.lock, gpu:
        ballast = gpu.cuda.allocate(gpu.cuda.free_bytes() - (200 << 20))
    try:
        with pytest.raises(MemoryError, match="MiB free"):
            index.search(normal(1, 64), 1)
    finally:
        gpu.release(ballast)
    assert_exact(index, normal(4, 64), 5)


def test_a_forked_child_warns_and_stays_exact(gpu):
    index = filled("faiss-gpu", normal(5000, 8))
    assert_exact(index, normal(4, 8), 5)

    def in_child():
        with pytest.warns(RuntimeWarning, match="after a fork"):
            assert_exact(index, normal(4, 8), 5)

    assert_passes_after_fork(in_child)


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_torch_is_exact_on_its_gpu_at_any_matmul_precision(torch, precision):
    torch.set_float32_matmul_precision(precision)
    assert check_backend("torch") == 1.0
