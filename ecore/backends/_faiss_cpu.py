"""The ``faiss-cpu`` backend: the kernel of FAISS's ``IndexFlatL2``, over rows that we own."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore.backends._base import Keys, Slots, is_forked
from ecore.backends._flat import Device, FlatBackend

_PRODUCT_FROM = 8  # Queries, from which a matrix product beats comparing them one by one.
_ALWAYS = 1


@contextlib.contextmanager
def _by_product(settings: Any) -> Iterator[None]:
    """FAISS's own threshold leaves batches of hundreds on a route that is several times slower.

    It is a global, so of several threads only the first to lower it puts it back.
    """
    before = settings.distance_compute_blas_threshold
    if before == _ALWAYS:
        yield
        return
    settings.distance_compute_blas_threshold = _ALWAYS
    try:
        yield
    finally:
        settings.distance_compute_blas_threshold = before


class FaissCpuDevice(Device):
    def __init__(self, dim: int) -> None:
        self._faiss = importlib.import_module("faiss")
        self._dim = dim
        self.allocate(0)

    def allocate(self, rows: int) -> None:
        self._keys = np.empty((rows, self._dim), np.float32)
        self._norms = np.empty(rows, np.float32)

    def write(self, rows: Slots, keys: Keys, norms: NDArray[np.float32]) -> None:
        self._keys[rows] = keys
        self._norms[rows] = norms

    def search(self, queries: Keys, size: int, k: int) -> tuple[NDArray[np.float32], Slots]:
        if is_forked():
            self._faiss.omp_set_num_threads(1)
        count = len(queries)
        distances, rows = np.empty((count, k), np.float32), np.empty((count, k), np.int64)
        pointer = self._faiss.swig_ptr
        inputs = pointer(queries), pointer(self._keys), self._dim, count, size, k
        with _by_product(self._faiss.cvar) if count >= _PRODUCT_FROM else contextlib.nullcontext():
            self._faiss.knn_L2sqr(*inputs, pointer(distances), pointer(rows), pointer(self._norms))
        return distances, rows


class FaissCpuBackend(FlatBackend):
    """FAISS's flat search on the CPU, made exact and mutable. It uses FAISS's own threads."""

    name = "faiss-cpu"
    install_hint = "install ecore's `faiss` extra, or `pip install faiss-cpu`"

    def __init__(self, capacity: int, dim: int) -> None:
        super().__init__(capacity, dim)
        self._device = FaissCpuDevice(self.dim)

    @classmethod
    def check_usable(cls) -> None:
        if not hasattr(importlib.import_module("faiss"), "knn_L2sqr"):
            raise ImportError(
                "the module `faiss` is incomplete, as after uninstalling a FAISS wheel"
            )
