"""The GPU backends on a real GPU. scripts/gpu-check runs these."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ecore
from ecore.backends._faiss_gpu import FaissGpuDevice
from ecore.backends._gpu.choice import GpuChoice
from ecore.backends._registry import why_unusable
from ecore.testing import check_backend
from tests.support.backend_model import assert_exact, assert_passes_after_fork, filled, normal
from tests.support.stand_in import is_on_stand_in
from tests.support.subprocesses import output_of

# ecore warns when the CPU answers in the GPU's place, with the same results.
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.heavy,
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


@pytest.fixture
def gpu():
    if problem := why_unusable("faiss-gpu"):
        pytest.skip(problem)
    return GpuChoice(None).gpu()


@pytest.fixture
def trips(monkeypatch):
    """Lists the number of queries in each trip that the GPU has answered."""
    answered, search_all = [], FaissGpuDevice.search_all

    def counted(self, pieces, queries, k):
        found = search_all(self, pieces, queries, k)
        answered.append(len(queries))
        return found

    monkeypatch.setattr(FaissGpuDevice, "search_all", counted)
    return answered


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        pytest.skip("torch sees no GPU")
    yield torch
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def torch_cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA GPU")
    return torch


def test_auto_chooses_faiss_gpu(gpu, monkeypatch):
    monkeypatch.delenv("ECORE_BACKEND", raising=False)
    assert ecore.backends.create("auto", 10, 2).name == "faiss-gpu"


def test_auto_moves_large_batches_to_the_gpu_and_stays_exact(gpu, trips, monkeypatch):
    monkeypatch.delenv("ECORE_BACKEND", raising=False)
    index = filled("auto", normal(10_000, 64))
    index._router.assume_tree_costs(pair_seconds=1.0, write_seconds=1e-6)
    for seed in range(3):
        index.search(normal(256, 64, seed), 11)
        if index._group.start:
            index._group.start.join()
    trips.clear()
    assert_exact(index, normal(256, 64), 11)
    assert sum(trips) >= 256


@pytest.mark.parametrize("k", [1, 11, 1600, 2048, 2049])
def test_a_store_of_several_tiles_stays_exact_under_overwrites(gpu, trips, k):
    size, count = (140_000, 4) if is_on_stand_in() else (600_000, 300)
    index = filled("faiss-gpu", normal(size, 32) + 100)
    for seed in (1, 2):
        keys = normal(count, 32, seed) + 100
        index.set(np.random.default_rng(seed).integers(size, size=count), keys)
        assert_exact(index, keys, k)
    assert sum(trips) >= 2 * count if k < 2048 else not trips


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


def test_a_device_that_fills_later_refuses_a_new_kernel_and_does_not_abort(gpu):
    # In a process of its own, where no earlier test has loaded the kernels.
    program = """
    from ecore.backends._gpu.choice import GpuChoice
    keys = np.random.default_rng(0).random((5000, 8))
    index = ecore.backends.create("faiss-gpu", *keys.shape)
    index.set(np.arange(5000), keys)
    index.search(keys[:4], 11)
    gpu = GpuChoice(None).gpu()
    with gpu.lock, gpu:
        ballast = gpu.cuda.allocate(gpu.cuda.free_bytes() - (16 << 20))
    print(*index.search(keys[:4], 11)[1][:, 0])
    try:
        index.search(keys[:4], 50)
    except MemoryError:
        gpu.release(ballast)
        print(*index.search(keys[:4], 50)[1][:, 0])
    """
    assert output_of(program).splitlines() == ["0 1 2 3"] * 2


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


@pytest.mark.parametrize(("name", "needs"), [("faiss-gpu", "gpu"), ("torch", "torch_cuda")])
def test_it_is_exact_where_the_environment_forces_tf32(request, monkeypatch, name, needs):
    request.getfixturevalue(needs)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")  # cuBLAS reads it as it starts.
    program = f"""
    from tests.support.backend_model import assert_exact, filled, normal
    keys = normal(4000, 64) * 0.01 + np.where(np.arange(4000) % 2, 1, -1)[:, None]
    assert_exact(filled({name!r}, keys), keys[:64], 5)
    """
    output_of(program, cwd=request.config.rootpath)


def assert_capture_survives(torch, work):
    """Calls `work` in the midst of capturing a CUDA graph, which must then replay."""
    total, graph = torch.ones(4, device="cuda").add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(1)
        work()
    graph.replay()
    assert total.tolist() == [3] * 4


@pytest.mark.parametrize("name", ["faiss-gpu", "torch"])
def test_a_search_in_another_thread_spoils_no_captured_graph(torch_cuda, name):
    if problem := why_unusable(name):
        pytest.skip(problem)

    def search():
        assert_exact(filled(name, normal(5000, 8)), normal(4, 8), 5)

    with ThreadPoolExecutor(1) as pool:
        assert_capture_survives(torch_cuda, lambda: pool.submit(search).result())


def test_a_prefetcher_spoils_no_captured_graph(torch_cuda):
    from ecore.integrations.torch import Prefetcher

    is_capturing, numbers = threading.Event(), itertools.count()

    def sample():
        if number := next(numbers):
            is_capturing.wait(60)
        return np.full(1 << (16 + 2 * number), number)  # Each size needs new pinned memory.

    def finish_a_draw():
        is_capturing.set()
        batches._pending[0].result()

    with Prefetcher(sample, device="cuda", depth=1) as batches:
        next(batches)
        assert_capture_survives(torch_cuda, finish_a_draw)
        assert next(batches)[0].item() == 1
