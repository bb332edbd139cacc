"""The few calls of the CUDA runtime that `faiss-gpu` needs, through ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_HOST_TO_DEVICE = 1  # cudaMemcpyHostToDevice

_ARGUMENTS: dict[str, list[Any]] = {
    "cudaGetDeviceCount": [POINTER(c_int)],
    "cudaGetDevice": [POINTER(c_int)],
    "cudaSetDevice": [c_int],
    "cudaMemGetInfo": [POINTER(c_size_t), POINTER(c_size_t)],
    "cudaMalloc": [POINTER(c_void_p), c_size_t],
    "cudaFree": [c_void_p],
    "cudaMemcpyAsync": [c_void_p, c_void_p, c_size_t, c_int, c_void_p],
    "cudaStreamSynchronize": [c_void_p],
    "cudaGetLastError": [],
    "cudaGetErrorString": [c_int],
}


def has_driver() -> bool:
    """Tell whether NVIDIA's driver library is installed. This does not start CUDA."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def loaded_library() -> ctypes.CDLL:
    """Return the CUDA runtime that importing FAISS has loaded."""
    for version in ("12", "13", "11.0"):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(f"libcudart.so.{version}", mode=os.RTLD_NOLOAD)
    raise RuntimeError("FAISS did not load a shared CUDA runtime (libcudart 11, 12 or 13)")


class Runtime:
    """Checked calls: a failure raises MemoryError or RuntimeError. Addresses are integers."""

    def __init__(self, library: Any) -> None:
        self._library = library
        for name, arguments in _ARGUMENTS.items():
            getattr(library, name).argtypes = arguments
        library.cudaGetErrorString.restype = c_char_p

    def device_count(self) -> int:
        count = c_int()
        self._call("cudaGetDeviceCount", byref(count))
        return count.value

    @contextlib.contextmanager
    def on_device(self, device: int) -> Iterator[None]:
        """Make a device current, then restore this thread's own, which torch relies on."""
        previous = c_int()
        self._call("cudaGetDevice", byref(previous))
        self._call("cudaSetDevice", device)
        try:
            yield
        finally:
            if previous.value != device:
                # That is GPU 0 by default, and it may be the full or broken one that we avoid.
                with contextlib.suppress(MemoryError, RuntimeError):
                    self._call("cudaSetDevice", previous.value)

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self._call("cudaMemGetInfo", byref(free), byref(total))
        return free.value

    def allocate(self, nbytes: int) -> int:
        address = c_void_p()
        self._call("cudaMalloc", byref(address), nbytes)
        return address.value or 0

    def free(self, address: int) -> None:
        self._call("cudaFree", address)

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy from the host. The source must live until `wait` returns."""
        self._call("cudaMemcpyAsync", target, source, nbytes, _HOST_TO_DEVICE, stream)

    def wait(self, stream: int) -> None:
        self._call("cudaStreamSynchronize", stream)

    def clear_error(self) -> None:
        """Forget the last failure: FAISS aborts if it finds one after launching a kernel."""
        self._library.cudaGetLastError()

    def _call(self, name: str, *arguments: object) -> None:
        code = getattr(self._library, name)(*arguments)
        if code:
            self.clear_error()
            text = self._library.cudaGetErrorString(code).decode()
            kind = MemoryError if code == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"{name} failed with CUDA error {code}: {text}")
