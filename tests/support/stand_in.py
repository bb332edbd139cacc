"""The meters and faults of the CUDA stand-in, for commands run under tests/cuda_stand_in/run."""

import ctypes
from ctypes import c_double, c_int64

_COUNTS = ["uploads", "uploaded_bytes", "device_copies", "downloads", "waits", "searches"]


class Meters(ctypes.Structure):
    """The struct of that name in tests/cuda_stand_in/machine.hpp."""

    _fields_ = (
        *((name, c_int64) for name in _COUNTS),
        ("contexts", c_int64 * 2),
        ("used_bytes", c_int64 * 2),
        ("total_bytes", c_int64),
        ("lost", c_int64),
        ("capturing", c_int64),
        ("spoilt_captures", c_int64),
        ("device_seconds", c_double),
    )

    def take_counts(self):
        """The counts so far, which then start again from zero."""
        counts = {name: getattr(self, name) for name in _COUNTS}
        for name in _COUNTS:
            setattr(self, name, 0)
        return counts


def is_on_stand_in():
    try:
        return hasattr(ctypes.CDLL("libcuda.so.1"), "stand_in_reset")
    except OSError:
        return False


def fresh_meters():
    """Resets the stand-in and returns its meters, or None if this process does not run on it."""
    if not is_on_stand_in():
        return None
    driver = ctypes.CDLL("libcuda.so.1")
    driver.stand_in_reset()
    driver.stand_in_meters.restype = ctypes.POINTER(Meters)
    return driver.stand_in_meters().contents
