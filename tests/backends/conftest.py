"""The fixtures of the tests that run the real faiss-gpu wheel on the CUDA stand-in."""

import gc
import threading

import pytest

from ecore.backends._gpu import trial as gpu_trial
from ecore.backends._gpu.choice import GpuChoice
from ecore.backends._gpu.shared import Gpu
from tests.support.stand_in import fresh_meters


@pytest.fixture
def gpus(monkeypatch):
    """The meters of two GPUs that this process has not used yet."""
    if fresh_meters() is None:
        pytest.skip("needs the CUDA stand-in: run it under tests/cuda_stand_in/run")
    gc.collect()  # Earlier tests' indexes would make a context as they free their memory.
    monkeypatch.delenv("ECORE_BACKEND", raising=False)
    for name, value in {"_shared": {}, "_owner": None, "restores_device": True}.items():
        monkeypatch.setattr(Gpu, name, value)
    monkeypatch.setattr(GpuChoice, "rank", None)
    monkeypatch.setattr("ecore.backends._gpu.shared._this_thread", threading.local())
    return fresh_meters()


@pytest.fixture
def fault(gpus, monkeypatch):
    """Gives the GPUs one of the faults in machine.hpp, and has ecore examine them afresh."""

    def give(text):
        monkeypatch.setenv("CUDA_STAND_IN_FAULT", text)
        monkeypatch.setattr(gpu_trial, "_outcomes", {})
        gpu_trial._survey.cache_clear()

    yield give
    gpu_trial._survey.cache_clear()
