"""One GPU's FAISS resources and staging buffer, shared by all the tables on it."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
from collections.abc import Hashable, Set
from typing import Any, ClassVar

from ecore._core.locks import Lock
from ecore.backends._gpu import cuda as cuda_api

_MIB = 1 << 20
_SCRATCH = 576 * _MIB  # Holds FAISS's two tiles of distances for 256 queries; its default is 1536.
_HEADROOM = 128 * _MIB  # Left free for cuBLAS, whose failures FAISS turns into aborts.
_KERNEL_ROOM = _HEADROOM // 2  # An estimate of what a search that loads a kernel needs free.
_MOST_KNOWN_SHAPES = 4096
_SCRATCH_PADDING = 4096  # FAISS rounds up each of a search's seven arrays.

# A fork waits for this lock, and so cannot catch FAISS half imported by the thread that starts it.
_importing = Lock()
# Its `is_by_default` is true in a thread that we left on GPU 0 only because it had chosen none.
_this_thread = threading.local()


def libraries() -> tuple[Any, cuda_api.Runtime]:
    """Import FAISS, and return it with the CUDA runtime that it uses."""
    with _importing:
        faiss = importlib.import_module("faiss")
    if not hasattr(faiss, "bfKnn"):
        raise cuda_api.DeviceError("the installed FAISS is a CPU build")
    cuda = cuda_api.loaded_runtime()
    if cuda is None:
        raise cuda_api.DeviceError(
            "FAISS did not load a shared CUDA runtime (libcudart 11, 12 or 13)"
        )
    return faiss, cuda


def users_device() -> int | None:
    """This thread's current GPU, unless only our own calls made it so. This starts no CUDA."""
    number = cuda_api.device_in_use()
    if number != 0:
        _this_thread.is_by_default = False
    return None if getattr(_this_thread, "is_by_default", False) else number


class Gpu:
    """FAISS's resources are not thread-safe, so all work goes inside `with gpu.lock, gpu:`.

    The second makes it the thread's current GPU, and keeps the calls from spoiling a CUDA graph's
    capture. The lock stands apart so that Ctrl-C cannot leave it held.
    """

    #: Whether a thread's current GPU, which torch relies on, is put back after each call.
    restores_device: ClassVar[bool] = True

    _shared: ClassVar[dict[int, Gpu]] = {}
    _starting = threading.Lock()
    _owner: ClassVar[int | None] = None

    def __init__(self, faiss: Any, cuda: cuda_api.Runtime, number: int) -> None:
        self.faiss, self.cuda, self.number = faiss, cuda, number
        self.product_roundoff = cuda_api.forced_roundoff()
        self.lock = threading.Lock()
        self._staging = self._staging_bytes = 0
        self._previous = 0, 0
        self._known_shapes: set[Hashable] = set()
        with self.lock, self:
            self._require_free(2 * _HEADROOM)
            self.resources = faiss.StandardGpuResources()
            # Never destroyed: the destructor would abort a forked child as it exits.
            self.resources.thisown = False
            self._scratch_bytes = min(_SCRATCH, cuda.free_bytes() // 8)
            self.resources.setTempMemory(self._scratch_bytes)
            self.resources.setPinnedMemory(0)
            # FAISS's stream does not wait for the default one, so copies must go on it.
            self.stream = faiss.cast_cudastream_t_to_integer(
                self.resources.getDefaultStream(number)
            )

    @classmethod
    def shared(cls, number: int) -> Gpu:
        """Return the device's one instance, starting CUDA if need be."""
        cls.claim()
        faiss, cuda = libraries()  # It may wait for a fork, and so must hold no lock.
        with cls._starting:
            if number not in cls._shared:
                cls._shared[number] = cls(faiss, cuda, number)
            return cls._shared[number]

    @classmethod
    def claim(cls) -> None:
        """Note that this process is about to start CUDA, which its forks then cannot use."""
        Gpu._owner = os.getpid()

    @classmethod
    def is_reachable(cls) -> bool:
        """False in a process that was forked after CUDA started."""
        return Gpu._owner in (None, os.getpid())

    def __enter__(self) -> None:
        self._previous = self._enter()
        self.cuda.clear_error()  # Another library on this runtime may have left one.

    def __exit__(self, *_: object) -> None:
        self._leave(*self._previous)

    def allocate(self, nbytes: int) -> int:
        """Take device memory, inside a `with` block. Give it back with `release`."""
        self._require_free(nbytes + _HEADROOM)
        return self.cuda.allocate(nbytes)

    def release(self, address: int) -> None:
        # No lock: the garbage collector may call this in a thread that holds it.
        if self.is_reachable():
            with contextlib.suppress(MemoryError, cuda_api.DeviceError):
                previous = self._enter()
                try:
                    self.cuda.free(address)
                finally:
                    self._leave(*previous)

    def staging(self, nbytes: int) -> int:
        """The address of a buffer of this size, the caller's until its `with` block ends."""
        if nbytes > self._staging_bytes:
            # The old one is freed last, so that smaller trips go on working on a full GPU.
            room = 1 << (max(nbytes, _MIB) - 1).bit_length()
            old, self._staging, self._staging_bytes = self._staging, self.allocate(room), room
            if old:
                self.cuda.free(old)
        return self._staging

    def max_queries(self, size: int, dim: int, k: int) -> int:
        """The most queries that one search of `size` keys can take within FAISS's scratch memory.

        FAISS sizes its tiles by the card, not by its scratch, and allocates whatever does not fit.
        For each query it keeps a norm, and two copies each of a row of a tile and of every tile's
        k best. A small card's tiles are half as wide, and so twice as many.
        """
        widest = 1 << (17 if dim <= 32 else 18)
        most_tiles = -(-size // (widest // 2))
        query_bytes = 4 + 2 * (4 * min(size, widest) + 12 * k * most_tiles)
        return max(1, (self._scratch_bytes - _SCRATCH_PADDING) // query_bytes)

    def run_searches(self, searches: list[Any], shapes: Set[Hashable]) -> None:
        """Queue FAISS's searches, inside a `with` block. `shapes` has all that picks their kernels.

        CUDA loads a kernel into device memory at its first launch, and FAISS aborts if that fails.
        cuBLAS picks its kernels by rules of its own, so any new shape needs free memory.
        """
        is_new = not shapes <= self._known_shapes
        if is_new:
            self._require_free(_KERNEL_ROOM)
        search, resources = self.faiss.bfKnn, self.resources
        try:
            for parameters in searches:
                search(resources, parameters)
        except RuntimeError as error:
            self.cuda.clear_error()
            if "alloc fail" in str(error):
                raise MemoryError(f"GPU {self.number} ran out of memory: {error}") from error
            message = f"FAISS's search on GPU {self.number} failed: {error}"
            raise cuda_api.DeviceError(message) from error
        if is_new:
            if len(self._known_shapes) > _MOST_KNOWN_SHAPES:
                self._known_shapes.clear()
            self._known_shapes |= shapes

    def _enter(self) -> tuple[int, int]:
        """Returns what `_leave` puts back: the thread's GPU and its stream capture mode."""
        previous = self.cuda.device()
        if previous != self.number:
            if cuda_api.device_in_use() is None:  # Going back will make a context there.
                _this_thread.is_by_default = True
            with cuda_api.relaxed_capture():
                self.cuda.set_device(self.number)
        return previous, cuda_api.swap_capture_mode(cuda_api.RELAXED_CAPTURE)

    def _leave(self, previous: int, capture_mode: int) -> None:
        if previous != self.number and self.restores_device:
            # That is GPU 0 by default, and it may be the full or broken one that we avoid.
            with contextlib.suppress(MemoryError, cuda_api.DeviceError):
                self.cuda.set_device(previous)
        cuda_api.swap_capture_mode(capture_mode)

    def _require_free(self, nbytes: int) -> None:
        free = self.cuda.free_bytes()
        if free < nbytes:
            raise MemoryError(
                f"GPU {self.number} has {free // _MIB} MiB free, and faiss-gpu needs "
                f"{nbytes // _MIB} MiB; free some, choose another `device`, or use "
                "backend='kdtree'"
            )
