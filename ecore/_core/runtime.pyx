"""What the whole process shares: the SIMD level, the thread pool, and locks that survive fork."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint64_t

import os

from ecore._core.machine import default_threads
from ecore._core.checks import as_int

cdef extern from "base/runtime.hpp" namespace "ecore" nogil:
    cdef enum class Simd:
        pass
    bint cpu_supports(Simd level)
    Simd native_simd_level "ecore::simd_level"()
    void store_simd "ecore::runtime().simd.store"(Simd level)
    void store_threads "ecore::runtime().threads.store"(size_t threads)

cdef extern from "base/wait_signal.hpp" namespace "ecore" nogil:
    cdef cppclass WaitSignal:
        uint64_t ticket()
        void notify()
        void wait(uint64_t ticket, int milliseconds)
    int locks_held_here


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
    with gil:
        return PyErr_CheckSignals()


# The GIL guards these variables and every Lock's fields. The signal only puts waiters to sleep.
cdef WaitSignal* released = new WaitSignal()
cdef int locks_held_anywhere = 0
cdef int forks_pending = 0
cdef unsigned long forks_survived = 0


cdef void wait_for_release() noexcept:
    """Sleeps without the GIL, until a lock is released or it is time to look for signals."""
    cdef uint64_t ticket = released.ticket()
    with nogil:
        released.wait(ticket, 20)


@cython.final
cdef class Lock:
    """An object's re-entrant lock. Taking a free one costs a few instructions.

    A waiter gives up the GIL and can be interrupted. One that loses a round becomes the next owner,
    so a thread that calls in a tight loop cannot starve the others.
    """

    cdef int acquire(self) except -1:
        global locks_held_here, locks_held_anywhere
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self._owner != thread and not self._is_free_for(thread):
            self._wait(thread)
        self._owner = thread
        self._depth += 1
        locks_held_here += 1
        locks_held_anywhere += 1
        return 0

    cdef void release(self) noexcept:
        global locks_held_here, locks_held_anywhere
        locks_held_here -= 1
        locks_held_anywhere -= 1
        self._depth -= 1
        if self._depth == 0:
            self._owner = 0
            if self._waiters or forks_pending:
                released.notify()

    cdef bint _is_free_for(self, unsigned long thread) noexcept:
        if self._owner:
            return False
        if forks_pending:  # Only threads that the fork is waiting for may go on.
            return locks_held_here > 0
        return self._next_owner in (0, thread) or self._next_owner_forks != forks_survived

    cdef int _wait(self, unsigned long thread) except -1:
        self._waiters += 1
        try:
            while True:
                wait_for_release()
                PyErr_CheckSignals()
                if self._is_free_for(thread):
                    return 0
                if self._next_owner == 0 or self._next_owner_forks != forks_survived:
                    self._next_owner = thread
                    self._next_owner_forks = forks_survived
        finally:
            self._waiters -= 1
            if self._next_owner == thread:
                self._next_owner = 0

    def __enter__(self):
        self.acquire()

    def __exit__(self, kind, error, traceback, /):
        if self._owner != <unsigned long>PyThread_get_thread_ident():
            raise RuntimeError("this thread does not hold the lock")
        self.release()


def _before_fork():
    """Waits until no other thread is inside an object, so that the child gets them all whole."""
    global forks_pending
    forks_pending += 1
    while locks_held_anywhere > locks_held_here:
        wait_for_release()


def _after_fork_in_parent():
    global forks_pending
    forks_pending -= 1
    released.notify()


def _after_fork_in_child():
    global released, forks_pending, forks_survived
    released = new WaitSignal()  # The old one may count sleepers that stayed in the parent.
    forks_pending = 0
    forks_survived += 1
    shared_runtime.after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
set_num_threads(default_threads())
if os.environ.get("ECORE_SIMD"):
    set_simd_level(os.environ["ECORE_SIMD"].strip().lower())
