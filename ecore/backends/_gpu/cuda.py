"""The few calls of the CUDA driver and runtime that ecore needs, through ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

# cudaMemcpyKind
UPLOAD, DOWNLOAD, WITHIN_DEVICE = 1, 2, 3
# CUdevice_attribute, and one CUcomputemode
COMPUTE_MODE, CAPABILITY_MAJOR, EXCLUSIVE_PROCESS = 20, 75, 3
# CUstreamCaptureMode
RELAXED_CAPTURE = 2
#: The relative error of a factor that is rounded to TF32.
TF32_ROUNDOFF = 2.0**-10

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation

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


class DeviceError(RuntimeError):
    """The GPU failed for another reason than a lack of memory."""


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def has_driver() -> bool:
    """Tell whether NVIDIA's driver library is installed. This does not start CUDA."""
    return _driver() is not None


def _ask_driver(name: str, *arguments: int) -> int | None:
    answer, function = c_int(), getattr(_driver(), name, None)
    return answer.value if function and not function(byref(answer), *arguments) else None


def device_in_use() -> int | None:
    """The GPU whose context is current in this thread, if any. This does not start CUDA."""
    return _ask_driver("cuCtxGetDevice")


def attribute(which: int, device: int) -> int | None:
    """A GPU's attribute, once `Runtime.device_count` has started the driver."""
    return _ask_driver("cuDeviceGetAttribute", which, device)


def swap_capture_mode(mode: int) -> int:
    """Set this thread's stream capture mode and return the old one. This does not start CUDA.

    In the default mode, allocating, freeing or waiting spoils a CUDA graph that any thread is
    capturing, as torch does. In `RELAXED_CAPTURE`, such calls run and the graph is left alone.
    """
    swapped = c_int(mode)
    function = getattr(_driver(), "cuThreadExchangeStreamCaptureMode", None)
    return swapped.value if function and not function(byref(swapped)) else 0


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Put this thread in `RELAXED_CAPTURE` for a `with` block."""
    previous = swap_capture_mode(RELAXED_CAPTURE)
    try:
        yield
    finally:
        swap_capture_mode(previous)


def forced_roundoff() -> float:
    """The error to which the environment has cuBLAS round its factors, whoever calls it."""
    return TF32_ROUNDOFF if os.environ.get("NVIDIA_TF32_OVERRIDE") == "1" else 0.0


def loaded_runtime() -> Runtime | None:
    """Return the CUDA runtime that importing FAISS, or another library, has loaded."""
    for version in ("12", "13", "11.0"):
        with contextlib.suppress(OSError):
            return Runtime(ctypes.CDLL(f"libcudart.so.{version}", mode=os.RTLD_NOLOAD))
    return None


class Runtime:
    """Checked calls: a failure raises MemoryError or DeviceError. Addresses are integers."""

    def __init__(self, library: Any) -> None:
        self._library = library
        for name, arguments in _ARGUMENTS.items():
            getattr(library, name).argtypes = arguments
        library.cudaGetErrorString.restype = c_char_p

    def device_count(self) -> int:
        count = c_int()
        self._call("cudaGetDeviceCount", byref(count))
        return count.value

    def device(self) -> int:
        """This thread's current GPU, which is 0 until something chooses another."""
        number = c_int()
        self._call("cudaGetDevice", byref(number))
        return number.value

    def set_device(self, number: int) -> None:
        """Make a GPU current in this thread. That makes a context on it, if there is none."""
        self._call("cudaSetDevice", number)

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

    def copy(self, target: int, source: int, nbytes: int, kind: int, stream: int) -> None:
        """Queue a copy. What it reads or writes on the host must live until `wait` returns."""
        self._call("cudaMemcpyAsync", target, source, nbytes, kind, stream)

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
            kind = MemoryError if code == _OUT_OF_MEMORY else DeviceError
            raise kind(f"{name} failed with CUDA error {code}: {text}")
