"""The real faiss-gpu wheel, on a machine with no GPU."""

import logging

import pytest

import ecore
from ecore.backends import _cuda, _faiss_gpu

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def faiss(monkeypatch):
    faiss = pytest.importorskip("faiss")
    if not hasattr(faiss, "bfKnn") or _cuda.has_driver():
        pytest.skip("needs the faiss-gpu wheel and no NVIDIA driver: see .ci/faiss-gpu-wheel")
    monkeypatch.delenv("ECORE_BACKEND", raising=False)
    return faiss


def test_auto_gives_kdtree_and_logs_why(caplog):
    with caplog.at_level(logging.INFO, "ecore.backends"):
        assert ecore.backends.create("auto", 10, 2).name == "kdtree"
    assert "no NVIDIA driver" in caplog.text


def test_naming_it_raises():
    assert "faiss-gpu" not in ecore.backends.available()
    with pytest.raises(ecore.BackendUnavailableError, match=r"no NVIDIA driver.*To fix it"):
        ecore.backends.create("faiss-gpu", 10, 2)


def test_a_driver_that_finds_no_gpu_is_reported_by_the_trial(monkeypatch):
    monkeypatch.setattr(_cuda, "has_driver", lambda: True)
    with pytest.raises(ecore.BackendUnavailableError, match="cudaGetDeviceCount failed with CUDA"):
        ecore.backends.create("faiss-gpu", 10, 2)


def test_the_real_runtime_takes_every_call_and_its_errors_become_exceptions():
    cuda = _faiss_gpu._libraries()[1]
    calls = [
        cuda.device_count,
        cuda.free_bytes,
        cuda.on_device(0).__enter__,
        lambda: cuda.allocate(16),
        lambda: cuda.free(0),
        lambda: cuda.upload(0, 0, 0, 0),
        lambda: cuda.wait(0),
    ]
    for call in calls:
        with pytest.raises(
            RuntimeError, match="CUDA error 35: CUDA driver version is insufficient"
        ):
            call()
    assert cuda._library.cudaGetErrorString(_cuda._OUT_OF_MEMORY) == b"out of memory"


def test_the_search_parameters_are_built_with_the_real_swig_types(faiss, monkeypatch):
    from tests.support.fake_gpu import STREAM, SimulatedGpus

    gpus, seen = SimulatedGpus(), []
    search = gpus.faiss.bfKnn
    gpus.faiss.bfKnn = lambda resources, params: (seen.append(params), search(resources, params))
    gpus.faiss.StandardGpuResources = faiss.StandardGpuResources
    stream = faiss.cast_integer_to_cudastream_t(STREAM)  # Asking for the real one would abort.
    monkeypatch.setattr(faiss.StandardGpuResources, "getDefaultStream", lambda self, _: stream)
    monkeypatch.setattr(_faiss_gpu, "_libraries", lambda: (gpus.faiss, _cuda.Runtime(gpus.library)))
    monkeypatch.setattr(_faiss_gpu.Gpu, "_shared", {})
    monkeypatch.setattr(_faiss_gpu.Gpu, "_owner", None)
    _faiss_gpu._try_here(1)

    (params,) = seen
    assert type(params) is faiss.GpuDistanceParams
    assert set(vars(params)) == {"this"}  # A misspelt field would have landed here.
    assert (params.numVectors, params.dims, params.numQueries, params.k) == (64, 64, 64, 2)
    assert (params.device, params.metric, params.use_cuvs) == (1, faiss.METRIC_L2, False)
    assert params.vectorType == params.queryType == faiss.DistanceDataType_F32
    assert params.outIndicesType == faiss.IndicesDataType_I64
    assert params.vectorsRowMajor
    assert params.queriesRowMajor
    assert not params.ignoreOutDistances
    assert gpus.faults == []
