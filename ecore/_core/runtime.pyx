"""What the whole process shares: the SIMD level, threads, memory limits and signal handlers."""

from cpython.exc cimport PyErr_CheckSignals
from libcpp.string cimport string
from libcpp.vector cimport vector
from posix.signal cimport sigaction, sigaction_t

import _signal
import os
import signal

from ecore._core.machine import default_threads, report_limits_to
from ecore._core.checks import as_int

cdef extern from "base/runtime.hpp" namespace "ecore" nogil:
    cdef enum class Simd:
        pass
    bint cpu_supports(Simd level)
    Simd native_simd_level "ecore::simd_level"()
    void store_simd "ecore::runtime().simd.store"(Simd level)
    void store_threads "ecore::runtime().threads.store"(size_t threads)
    void watch_limits "ecore::runtime().memory.watch"(const vector[string]& files) except +

cdef extern from "base/call_python.hpp" namespace "ecore" nogil:
    int call_python(int (*call)() except -1 nogil) except -1


cdef Runtime* process_runtime() noexcept:
    return shared_runtime


cdef tuple SIMD_NAMES = ("scalar", "avx2", "avx512", "neon")


def simd_levels():
    """The SIMD levels that this CPU runs, from the plainest to the best."""
    return [name for level, name in enumerate(SIMD_NAMES) if cpu_supports(<Simd><int>level)]


def simd_level():
    """The SIMD level in use."""
    return SIMD_NAMES[<int>native_simd_level()]


def set_simd_level(name):
    """Forces a SIMD level, as ECORE_SIMD does."""
    if name not in simd_levels():
        raise ValueError(f"ECORE_SIMD must be one of {simd_levels()} on this CPU, got {name!r}")
    store_simd(<Simd><int>SIMD_NAMES.index(name))


def get_num_threads():
    """The most threads that one call may use."""
    return num_threads()


def set_num_threads(n):
    """Lets one call use up to `n` threads, the caller's included. Results do not depend on it.

    The default is ECORE_NUM_THREADS, or else the CPUs that the process may use.
    """
    store_threads(as_int(n, "n", 1, 4096))


cdef int check_signals() except -1 nogil:
    """Runs pending signal handlers, for native loops that cannot go through `run_in_chunks`."""
    return call_python(run_signal_handlers)


cdef int run_signal_handlers() except -1 with gil:
    return PyErr_CheckSignals()


def own_signal_handlers():
    """The Python handlers, by signal, other than the default one for Ctrl-C."""
    # `signal.getsignal` is the same but for looking each result up in an enum, at ten times the cost.
    return {
        number: handler
        for number in range(1, signal.NSIG)
        if callable(handler := _signal.getsignal(number))
        and handler is not signal.default_int_handler
    }


def swap_signal_handler(int number, handler):
    """As `signal.signal`, but the system's own settings stay, such as faulthandler's hook."""
    cdef sigaction_t action
    sigaction(number, NULL, &action)
    signal.signal(number, handler)
    sigaction(number, &action, NULL)


def _watch_memory_limits(files):
    watch_limits([os.fsencode(file) for file in files])


def _after_fork_in_child():
    shared_runtime.after_fork()


os.register_at_fork(after_in_child=_after_fork_in_child)
set_num_threads(default_threads())
report_limits_to(_watch_memory_limits)
if os.environ.get("ECORE_SIMD"):
    set_simd_level(os.environ["ECORE_SIMD"].strip().lower())
