"""The ``faiss-gpu`` backend: FAISS's flat search (``bfKnn``) over device memory that we own.

``GpuIndexFlatL2`` cannot overwrite a row, so the keys and their norms live in a buffer of ours.
FAISS reports many GPU faults by aborting the process. Each GPU is therefore tried once in a child
process before this one touches it, and limits are checked before FAISS can trip over them.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ecore._core.checks import as_int
from ecore.backends import _cuda
from ecore.backends._base import BackendUnavailableError, Keys, Slots
from ecore.backends._flat import Device, FlatBackend

_MIB = 1 << 20
_SCRATCH = 576 * _MIB  # Holds FAISS's two tiles of distances for 256 queries; its default is 1536.
_HEADROOM = 128 * _MIB  # Left free for cuBLAS, whose failures FAISS turns into aborts.
_ROWS_PER_COPY = 32  # A rough count of the rows that could be sent in the time to start one copy.
_TRIAL_SECONDS = 120


class Gpu:
    """One device's FAISS resources, shared by all its tables. They are not thread-safe."""

    _shared: ClassVar[dict[int, Gpu]] = {}
    _starting = threading.Lock()
    _owner: ClassVar[int | None] = None

    def __init__(self, faiss: Any, cuda: _cuda.Runtime, number: int) -> None:
        self.faiss, self.cuda, self.number = faiss, cuda, number
        self._lock = threading.Lock()
        with self.in_use():
            self.require_free(2 * _HEADROOM)
            self.resources = faiss.StandardGpuResources()
            # Never destroyed: the destructor would abort a forked child as it exits.
            self.resources.thisown = False
            self.resources.setTempMemory(min(_SCRATCH, cuda.free_bytes() // 8))
            self.resources.setPinnedMemory(0)
            # FAISS's stream does not wait for the default one, so copies must go on it.
            self.stream = faiss.cast_cudastream_t_to_integer(
                self.resources.getDefaultStream(number)
            )

    @classmethod
    def shared(cls, number: int) -> Gpu:
        """Return the device's one instance, starting CUDA if need be."""
        Gpu._owner = os.getpid()
        with cls._starting:
            if number not in cls._shared:
                cls._shared[number] = cls(*_libraries(), number)
            return cls._shared[number]

    @classmethod
    def is_reachable(cls) -> bool:
        """False in a process that was forked after CUDA started."""
        return Gpu._owner in (None, os.getpid())

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock, self.cuda.on_device(self.number):
            self.cuda.clear_error()  # Another library on this runtime may have left one.
            yield

    def require_free(self, nbytes: int) -> None:
        free = self.cuda.free_bytes()
        if free < nbytes:
            raise MemoryError(
                f"GPU {self.number} has {free // _MIB} MiB free, and faiss-gpu needs "
                f"{nbytes // _MIB} MiB; free some, choose another `device`, or use "
                "backend='kdtree'"
            )

    def release(self, address: int) -> None:
        # No lock: the garbage collector may call this in a thread that holds it.
        if self.is_reachable():
            with contextlib.suppress(RuntimeError), self.cuda.on_device(self.number):
                self.cuda.free(address)


class FaissGpuDevice(Device):
    """One allocation: the rows of keys, then their norms. CUDA starts at the first `allocate`."""

    max_k = 2048  # Above this, bfKnn aborts.
    max_queries = 256

    def __init__(self, dim: int, number: int) -> None:
        self._dim, self._number = dim, number
        self._keys = self._norms = 0
        self._free: Any = None

    def is_reachable(self) -> bool:
        return Gpu.is_reachable()

    def product_roundoff(self) -> float:
        return 2.0**-10 if os.environ.get("NVIDIA_TF32_OVERRIDE") == "1" else 0.0

    def prefers_span(self, rows: Slots) -> bool:
        copies = len(_runs(rows))
        return copies > _ROWS_PER_COPY and copies * _ROWS_PER_COPY > rows[-1] - rows[0]

    def allocate(self, rows: int) -> None:
        if self._free:
            self._free()
        gpu = Gpu.shared(self._number)
        key_bytes = -(-rows * self._dim * 4 // 256) * 256  # Aligns the norms as cudaMalloc would.
        with gpu.in_use():
            gpu.require_free(key_bytes + rows * 4 + _HEADROOM)
            self._keys = gpu.cuda.allocate(key_bytes + rows * 4)
        self._norms = self._keys + key_bytes
        self._free = weakref.finalize(self, gpu.release, self._keys)
        self._free.atexit = False

    def write(self, rows: Slots, keys: Keys, norms: NDArray[np.float32]) -> None:
        gpu = Gpu.shared(self._number)
        arrays = (self._keys, keys.ctypes.data, self._dim * 4), (self._norms, norms.ctypes.data, 4)
        with gpu.in_use():
            for start, row, count in _runs(rows).tolist():
                for target, source, width in arrays:
                    gpu.cuda.upload(
                        target + row * width, source + start * width, count * width, gpu.stream
                    )
            gpu.cuda.wait(gpu.stream)

    def search(self, queries: Keys, size: int, k: int) -> tuple[NDArray[np.float32], Slots]:
        gpu = Gpu.shared(self._number)
        faiss = gpu.faiss
        distances = np.empty((len(queries), k), np.float32)
        rows = np.empty((len(queries), k), np.int64)
        params = faiss.GpuDistanceParams()  # Its defaults: squared L2, float32, row-major, int64.
        params.vectors = faiss.cast_integer_to_void_ptr(self._keys)
        params.vectorNorms = faiss.cast_integer_to_float_ptr(self._norms)
        params.numVectors, params.dims, params.k = size, self._dim, k
        params.queries, params.numQueries = faiss.swig_ptr(queries), len(queries)
        params.outDistances, params.outIndices = faiss.swig_ptr(distances), faiss.swig_ptr(rows)
        params.device, params.use_cuvs = self._number, False
        with gpu.in_use():
            try:
                faiss.bfKnn(gpu.resources, params)
            except RuntimeError as error:
                gpu.cuda.clear_error()
                if "alloc fail" not in str(error):
                    raise
                raise MemoryError(f"GPU {self._number} ran out of memory: {error}") from error
            gpu.cuda.wait(gpu.stream)
        return distances, rows


def _runs(rows: Slots) -> Slots:
    """Return (position, first row, length) for each stretch of consecutive rows."""
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    return np.stack([starts, rows[starts], np.diff(starts, append=len(rows))], axis=1)


def _libraries() -> tuple[Any, _cuda.Runtime]:
    faiss = importlib.import_module("faiss")
    if not hasattr(faiss, "bfKnn"):
        raise RuntimeError("the installed FAISS is a CPU build")
    return faiss, _cuda.Runtime(_cuda.loaded_library())


def _try_here(number: int) -> None:
    """Print the number of GPUs, then run a small search on one. This may abort the process."""
    print(_libraries()[1].device_count(), flush=True)
    keys = np.eye(64, dtype=np.float32)
    device = FaissGpuDevice(64, number)
    device.allocate(64)
    device.write(np.arange(64), keys, np.ones(64, np.float32))
    distances, rows = device.search(keys, 64, 2)
    if not (np.array_equal(rows[:, 0], np.arange(64)) and np.allclose(distances, [0, 2])):
        raise RuntimeError("a trial search gave a wrong answer")


@functools.cache
def _trial(number: int) -> tuple[int, str | None]:
    """Try a GPU in a child process. Return the number of GPUs, and what went wrong, if anything."""
    program = f"import sys; sys.path = {list(map(str, sys.path))!r}\n"
    program += f"from {__name__} import _try_here; _try_here({number})"
    try:
        child = subprocess.run(
            [sys.executable, "-c", program],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 0, f"a trial search on GPU {number} did not finish ({type(error).__name__})"
    count = next((int(line) for line in child.stdout.splitlines() if line.isdecimal()), 0)
    if child.returncode == 0:
        return count, None
    last_words = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
    return count, f"a trial search on GPU {number} failed: {last_words}"


def _first_working_gpu() -> int:
    count, problem = _trial(0)
    for number in range(count):
        if _trial(number)[1] is None:
            return number
    raise RuntimeError(problem)


class FaissGpuBackend(FlatBackend):
    """FAISS's flat search over keys that stay on an NVIDIA GPU, made exact and mutable.

    Args:
        capacity: The number of slots. Device memory is taken as they fill.
        dim: The keys' width.
        device: The GPU's CUDA number. The default is the first that works.
    """

    name = "faiss-gpu"
    install_hint = (
        "on Linux with an NVIDIA GPU and its driver, install ecore's `gpu` extra, or "
        "`pip install faiss-gpu` (uninstall faiss-cpu first: they overwrite each other)"
    )

    def __init__(self, capacity: int, dim: int, *, device: int | None = None) -> None:
        super().__init__(capacity, dim)
        number = _first_working_gpu() if device is None else as_int(device, "device", 0, 1023)
        count, problem = _trial(number)
        if problem:
            raise BackendUnavailableError(
                f"backend 'faiss-gpu' is unusable: {problem}. To fix it: choose another `device` "
                f"of the {count} here"
            )
        self._device = FaissGpuDevice(self.dim, number)

    @classmethod
    def check_usable(cls) -> None:
        # The cheap checks come first, so that "auto" costs nothing on a machine without a GPU.
        if importlib.util.find_spec("faiss") is None:
            raise ImportError("FAISS is not installed")
        if not _cuda.has_driver():
            raise RuntimeError("no NVIDIA driver was found (libcuda.so.1)")
        if not Gpu.is_reachable():
            raise RuntimeError("CUDA cannot be used after a fork; start processes with 'spawn'")
        _first_working_gpu()
