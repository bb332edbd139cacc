"""The ``faiss-gpu`` backend: FAISS's flat search (``bfKnn``) over device memory that we own.

``GpuIndexFlatL2`` cannot overwrite a row, so the keys and their norms live in a buffer of ours.
FAISS reports many GPU faults by aborting the process. Each GPU is therefore tried once in a child
process before this one touches it, and limits are checked before FAISS can trip over them.

A trip serves any number of tables. One upload takes the queries and the changed rows to the GPU's
staging buffer. Copies within the device put the rows in place, the searches queue behind them and
write into that buffer, and one download brings all the results back.
"""

from __future__ import annotations

import importlib.util
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._core.checks import as_int
from ecore._core.options import fixed_options
from ecore.backends._base import BackendUnavailableError, Keys, Slots
from ecore.backends._candidates import address_of
from ecore.backends._flat import Device, FlatBackend, Piece
from ecore.backends._gpu import cuda as cuda_api
from ecore.backends._gpu import trial as gpu_trial
from ecore.backends._gpu.choice import GpuChoice
from ecore.backends._gpu.shared import Gpu, libraries

_ROWS_PER_COPY = 32  # A rough count of the rows that could be sent in the time to start one copy.
_MOST_WAITING_BYTES = 256 << 10  # More changed rows in one table take a trip of their own.
_ALIGNMENT = 256  # Of cudaMalloc's addresses. A kernel may be picked by how its input is aligned.


def _aligned(nbytes: int) -> int:
    """Round up as cudaMalloc would."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class FaissGpuDevice(Device):
    """One allocation: the rows of keys, then their norms. CUDA starts at the first `allocate`."""

    max_k = 2048  # Above this, bfKnn aborts.
    max_queries = 256

    def __init__(self, dim: int, choice: GpuChoice) -> None:
        self._dim, self.choice = dim, choice
        self._keys = self._norms = 0
        self._free: Any = None
        self._last_search: tuple[tuple[int, ...], Any] = (), None
        # Writes wait here for the next trip, and stay until one has finished.
        self._waiting: list[tuple[Slots, Keys, NDArray[np.float32]]] = []

    def is_reachable(self) -> bool:
        return Gpu.is_reachable()

    def product_roundoff(self) -> float:
        return self.choice.gpu().product_roundoff

    def prefers_span(self, rows: Slots) -> bool:
        if len(rows) <= _ROWS_PER_COPY:
            return False
        copies = len(_run_bounds(rows)) - 1
        return copies > _ROWS_PER_COPY and copies * _ROWS_PER_COPY > rows[-1] - rows[0]

    def release(self) -> None:
        """Drop all rows, and give their memory back."""
        self._waiting.clear()
        if self._free:
            self._free()

    def allocate(self, rows: int) -> None:
        self.release()
        gpu = self.choice.gpu()
        key_bytes = _aligned(rows * self._dim * 4)
        with gpu.lock, gpu:
            self._keys = gpu.allocate(key_bytes + rows * 4)
        self._free = weakref.finalize(self, gpu.release, self._keys)
        self._free.atexit = False
        self._norms = self._keys + key_bytes

    def write(self, rows: Slots, keys: Keys, norms: NDArray[np.float32]) -> None:
        self._waiting.append((rows, keys, norms))
        if sum(keys.nbytes for _, keys, _ in self._waiting) > _MOST_WAITING_BYTES:
            gpu = self.choice.gpu()
            try:
                with gpu.lock, gpu:
                    _sent = _send(gpu, [self], keys[:0], 0)  # It must outlive the wait.
                    gpu.cuda.wait(gpu.stream)
            finally:
                self._waiting.clear()  # After a failed write, the backend sends every row again.

    def search(self, queries: Keys, size: int, k: int) -> tuple[NDArray[np.float32], Slots]:
        return self.search_all([(self, len(queries), size)], queries, k)

    def search_all(
        self, pieces: Sequence[Piece], queries: Keys, k: int
    ) -> tuple[NDArray[np.float32], Slots]:
        gpu, places = self.choice.gpu(), len(queries) * k
        changed = list({device: None for device, _, _ in pieces if device._waiting})
        results = np.empty(12 * places, np.uint8)  # The int64 rows, then the float32 distances.
        with gpu.lock, gpu:
            _sent, base, source = _send(gpu, changed, queries, results.nbytes)
            searches, rows, distances = [], base, base + 8 * places
            shapes = set()
            for device, left, size in pieces:
                most = gpu.max_queries(size, self._dim, k)
                while count := min(left, most):
                    search = size, count, k, source, rows, distances
                    searches.append(device._parameters(gpu, *search))
                    shapes.add((size, self._dim, count, k, source % _ALIGNMENT))
                    source += 4 * count * self._dim
                    rows += 8 * count * k
                    distances += 4 * count * k
                    left -= count
            gpu.run_searches(searches, shapes)
            gpu.cuda.copy(address_of(results), base, results.nbytes, cuda_api.DOWNLOAD, gpu.stream)
            gpu.cuda.wait(gpu.stream)
        for device in changed:
            device._waiting.clear()
        shape = len(queries), k
        return np.ndarray(shape, np.float32, results, 8 * places), np.ndarray(
            shape, np.int64, results
        )

    def _parameters(self, gpu: Gpu, *search: int) -> Any:
        """FAISS's description of a search. It is slow to fill in, and most calls repeat it."""
        if (self._keys, self._norms, *search) != self._last_search[0]:
            size, count, k, queries, rows, distances = search
            pointer, floats = (
                gpu.faiss.cast_integer_to_void_ptr,
                gpu.faiss.cast_integer_to_float_ptr,
            )
            params = gpu.faiss.GpuDistanceParams()  # By default: L2, float32, row-major, int64.
            params.vectors, params.vectorNorms = pointer(self._keys), floats(self._norms)
            params.numVectors, params.dims, params.k = size, self._dim, k
            params.queries, params.numQueries = pointer(queries), count
            params.outIndices, params.outDistances = pointer(rows), floats(distances)
            params.device, params.use_cuvs = gpu.number, False
            self._last_search = (self._keys, self._norms, *search), params
        return self._last_search[1]


def _send(
    gpu: Gpu, devices: list[FaissGpuDevice], queries: Keys, result_bytes: int
) -> tuple[NDArray[np.float32], int, int]:
    """Queue the upload of the queries and the waiting rows, and the copies that place the rows.

    Returns the array being uploaded, the address of room for the results, and that of the queries.
    """
    parts, moves, offset = [queries], [], queries.nbytes
    for device in devices:
        for rows, keys, norms in device._waiting:
            width, norms_at = 4 * device._dim, offset + keys.nbytes
            for start, stop in itertools.pairwise(_run_bounds(rows)):
                row, count = rows.item(start), stop - start
                moves.append((device._keys + row * width, offset + start * width, count * width))
                moves.append((device._norms + row * 4, norms_at + start * 4, count * 4))
            parts += keys, norms
            offset = norms_at + norms.nbytes
    sent = np.concatenate(parts, axis=None) if moves else queries
    base = gpu.staging(_aligned(result_bytes) + offset)
    staged = base + _aligned(result_bytes)
    gpu.cuda.copy(staged, address_of(sent), offset, cuda_api.UPLOAD, gpu.stream)
    for target, source, nbytes in moves:
        gpu.cuda.copy(target, staged + source, nbytes, cuda_api.WITHIN_DEVICE, gpu.stream)
    return sent, base, staged


def _run_bounds(rows: Slots) -> list[int]:
    """The positions at which each stretch of consecutive rows starts, and then their number."""
    if rows.item(-1) - rows.item(0) < len(rows):
        return [0, len(rows)]
    return [0, *(np.flatnonzero(rows[1:] - rows[:-1] != 1) + 1).tolist(), len(rows)]


def try_search(number: int) -> None:
    """Run a small search on a GPU, in a thread or process of ours. This may abort the process."""
    # Otherwise this thread would go back to GPU 0 after each call, and make a context there.
    libraries()[1].set_device(number)
    choice = GpuChoice(number)
    choice.settle(Gpu.shared(number))
    keys = np.eye(64, dtype=np.float32)
    device = FaissGpuDevice(64, choice)
    device.allocate(64)
    device.write(np.arange(64), keys, np.ones(64, np.float32))
    distances, rows = device.search(keys, 64, 2)
    device.release()
    if not (np.array_equal(rows[:, 0], np.arange(64)) and np.allclose(distances, [0, 2])):
        raise cuda_api.DeviceError("a trial search gave a wrong answer")


def require_a_gpu() -> None:
    """Raise unless FAISS sees a GPU that this process may use. This makes no CUDA context."""
    # The cheap checks come first, so that "auto" costs nothing on a machine without a GPU.
    if not cuda_api.has_driver():
        raise RuntimeError("no NVIDIA driver was found (libcuda.so.1)")
    if importlib.util.find_spec("faiss") is None:
        raise ImportError("FAISS is not installed")
    if not Gpu.is_reachable():
        raise RuntimeError("CUDA cannot be used after a fork; start processes with 'spawn'")
    gpu_trial.cards()


@fixed_options()
class FaissGpuBackend(FlatBackend):
    """FAISS's flat search over keys that stay on an NVIDIA GPU, made exact and mutable.

    It has run only on a CPU stand-in for CUDA, and never on a GPU.

    Args:
        capacity: The number of slots. Device memory is taken as they fill.
        dim: The keys' width.
        device: The GPU's CUDA number. The default is the thread's current one as the index is made,
            or else at its first use. That one is kept if it is full, but gives way to the first
            that works if it cannot search, or if another process holds it exclusively.
    """

    name = "faiss-gpu"
    install_hint = (
        "on Linux with an NVIDIA GPU and its driver, install ecore's `gpu` extra, or "
        "`pip install faiss-gpu` (uninstall faiss-cpu first: they overwrite each other). It needs "
        "cuBLAS 12.6, so a torch beside it must be built for CUDA 12.6 or later, or for the CPU"
    )

    _device: FaissGpuDevice

    def __init__(self, capacity: int, dim: int, *, device: int | None = None) -> None:
        super().__init__(capacity, dim)
        choice = GpuChoice(None if device is None else as_int(device, "device", 0, 1023))
        try:
            self._check_choice(choice)
        except (MemoryError, cuda_api.DeviceError) as error:
            raise BackendUnavailableError(
                f"backend 'faiss-gpu' is unusable: {error}. To fix it: choose another `device` "
                f"of the {gpu_trial.count()} here"
            ) from error
        self._device = FaissGpuDevice(self.dim, choice)

    @classmethod
    def check_usable(cls) -> None:
        require_a_gpu()
        GpuChoice(None).first_working(warn=True, or_any=True)  # `device` may name another.

    @classmethod
    def _join(cls, tables: Sequence[Any]) -> None:
        for table in tables:
            table._device.choice = tables[0]._device.choice

    def _check_choice(self, choice: GpuChoice) -> None:
        choice.first_working(warn=True)
