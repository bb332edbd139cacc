"""The real faiss-gpu wheel, on a machine with no GPU."""

import importlib.metadata
import logging
import re

import pytest

import ecore
from ecore.backends._faiss_gpu import FaissGpuBackend
from ecore.backends._gpu import cuda as cuda_api
from ecore.backends._gpu.shared import libraries

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def faiss(monkeypatch):
    faiss = pytest.importorskip("faiss")
    if not hasattr(faiss, "bfKnn") or cuda_api.has_driver():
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


def test_a_driver_that_finds_no_gpu_is_reported(monkeypatch):
    monkeypatch.setattr(cuda_api, "has_driver", lambda: True)
    with pytest.raises(ecore.BackendUnavailableError, match="cudaGetDeviceCount failed with CUDA"):
        ecore.backends.create("faiss-gpu", 10, 2)


def test_the_real_runtime_takes_every_call_and_its_errors_become_exceptions():
    cuda = libraries()[1]
    calls = [
        cuda.device_count,
        cuda.free_bytes,
        cuda.device,
        lambda: cuda.set_device(0),
        lambda: cuda.allocate(16),
        lambda: cuda.free(0),
        lambda: cuda.copy(0, 0, 0, cuda_api.UPLOAD, 0),
        lambda: cuda.wait(0),
    ]
    for call in calls:
        with pytest.raises(
            RuntimeError, match="CUDA error 35: CUDA driver version is insufficient"
        ):
            call()
    assert cuda._library.cudaGetErrorString(cuda_api._OUT_OF_MEMORY) == b"out of memory"


def test_the_install_hint_names_the_cublas_that_the_wheel_needs():
    (needed,) = (each for each in importlib.metadata.requires("faiss-gpu") if "cublas" in each)
    oldest = re.search(r">=([\d.]+)", needed)[1]
    assert f"cuBLAS {oldest}," in FaissGpuBackend.install_hint
