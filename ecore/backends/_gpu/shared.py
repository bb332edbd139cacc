"""One GPU's FAISS resources and staging buffer, shared by all the tables on it."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
from typing import Any, ClassVar

from ecore._core.locks import Lock
from ecore.backends._gpu import cuda as cuda_api

_MIB = 1 << 20
_SCRATCH = 576 * _MIB  # Holds FAISS's two tiles of distances for 256 queries; its default is 1536.
_HEADROOM = 128 * _MIB  # Left free for cuBLAS, whose failures FAISS turns into aborts.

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

    The second makes it the thread's current GPU. The lock stands apart so that Ctrl-C cannot leave
    it held.
    """

    #: Whether a thread's current GPU, which torch relies on, is put back after each call.
    restores_device: ClassVar[bool] = True

    _shared: ClassVar[dict[int, Gpu]] = {}
    _starting = threading.Lock()
    _owner: ClassVar[int | None] = None

    def __init__(self, faiss: Any, cuda: cuda_api.Runtime, number: int) -> None:
        self.faiss, self.cuda, self.number = faiss, cuda, number
        self.product_roundoff = 2.0**-10 if os.environ.get("NVIDIA_TF32_OVERRIDE") == "1" else 0.0
        self.lock = threading.Lock()
        self._staging = self._staging_bytes = self._previous = 0
        with self.lock, self:
            self._require_free(2 * _HEADROOM)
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
        self._leave(self._previous)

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
                    self._leave(previous)

    def staging(self, nbytes: int) -> int:
        """The address of a buffer of this size, the caller's until its `with` block ends."""
        if nbytes > self._staging_bytes:
            old, self._staging, self._staging_bytes = self._staging, 0, 0
            if old:
                self.cuda.free(old)
            room = 1 << (max(nbytes, _MIB) - 1).bit_length()
            self._staging = self.allocate(room)
            self._staging_bytes = room
        return self._staging

    def _enter(self) -> int:
        previous = self.cuda.device()
        if previous != self.number:
            if cuda_api.device_in_use() is None:  # Going back will make a context there.
                _this_thread.is_by_default = True
            self.cuda.set_device(self.number)
        return previous

    def _leave(self, previous: int) -> None:
        if previous != self.number and self.restores_device:
            # That is GPU 0 by default, and it may be the full or broken one that we avoid.
            with contextlib.suppress(MemoryError, cuda_api.DeviceError):
                self.cuda.set_device(previous)

    def _require_free(self, nbytes: int) -> None:
        free = self.cuda.free_bytes()
        if free < nbytes:
            raise MemoryError(
                f"GPU {self.number} has {free // _MIB} MiB free, and faiss-gpu needs "
                f"{nbytes // _MIB} MiB; free some, choose another `device`, or use "
                "backend='kdtree'"
            )
