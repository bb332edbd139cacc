"""Each object's lock, and how `fork` and the interpreter's exit wait for all of them."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

import atexit
import os
import weakref
from time import monotonic

cdef extern from "base/runtime.hpp" namespace "ecore" nogil:
    void prepare_to_throw()

cdef extern from "base/gate.hpp" namespace "ecore" nogil:
    cdef cppclass Gate:
        Gate() except +
        bint try_enter()
        bint enter_within(int milliseconds)
        void leave()

cdef extern from "base/wait_signal.hpp" namespace "ecore" nogil:
    cdef cppclass WaitSignal:
        uint64_t ticket()
        void notify()
        void wait(uint64_t ticket, int milliseconds)
    int locks_held_here, forks_here
    bint thread_is_prepared


# The GIL guards these variables and every Lock's fields. Where Python runs without one, a critical
# section on `guard` does. The signal only puts waiters to sleep.
cdef object guard = object()
cdef WaitSignal* released = new WaitSignal()
cdef int locks_held_anywhere = 0
cdef int locks_held_in_plugins = 0  # Those of threads that are running a plug-in's code.
cdef int stops_pending = 0  # How many forks, and the exit, want other threads out of all objects.
cdef int stops_granted = 0  # How many of those have finished waiting.
cdef unsigned long forks_survived = 0
cdef unsigned long forking_thread = 0
cdef unsigned long exiting_thread = 0
cdef double exit_due = 0  # When a real exit will have stopped every other thread.
cdef object gated_locks = weakref.WeakSet()
cdef dict held_for_fork = {}  # The gated locks that each forking thread has taken.

# A plug-in may be waiting for something that the fork has already locked, such as an executor.
cdef double FORK_WAITS_FOR_PLUGINS = 0.25
cdef double EXIT_WAITS = 1.0


cdef void wait_for_release() noexcept:
    """Sleeps without the GIL, until a lock is released or it is time to look for signals."""
    cdef uint64_t ticket = released.ticket()
    with nogil:
        released.wait(ticket, 20)


cdef bint wants_the_stop() noexcept:
    """Whether this thread is forking or exiting. Its hooks and handlers may still use objects."""
    return forks_here or <unsigned long>PyThread_get_thread_ident() == exiting_thread


cdef void resume_if_exit_never_came() noexcept:
    """A real exit would have stopped this thread by now. Some programs run the handlers early."""
    global stops_pending, exiting_thread
    if exiting_thread and monotonic() > exit_due:
        stops_pending -= 1
        exiting_thread = 0


cdef int enter_gate(Lock lock, bint hears_signals) except -1:
    """Waits for a native thread to leave. A signal handler may enter the gate in the meantime."""
    cdef Gate* gate = <Gate*>lock._gate
    # Most waits are shorter than it could take to get the GIL back.
    cdef bint entered = gate.try_enter() or gate.enter_within(1)
    while not entered:
        if hears_signals:
            PyErr_CheckSignals()
        if lock._is_in_gate or lock._gate == NULL:
            return 0
        with nogil:
            entered = gate.enter_within(20)
    lock._is_in_gate = True
    return 0


@cython.final
cdef class Lock:
    """An object's re-entrant lock. Taking a free one costs a few instructions.

    A waiter gives up the GIL and can be interrupted. One that loses a round becomes the next owner,
    so a thread that calls in a tight loop cannot starve the others. Threads without the GIL take
    only its gate, which the owner then holds too.
    """

    def __dealloc__(self):
        cdef Gate* gate = <Gate*>self._gate
        del gate

    cdef int acquire(self) except -1:
        global thread_is_prepared
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        if not thread_is_prepared:
            prepare_to_throw()
            thread_is_prepared = True
        with cython.critical_section(guard):
            if not self._take(thread):
                self._wait(thread)
        if self._gate != NULL and not self._is_in_gate:
            try:
                enter_gate(self, True)
            except BaseException:
                self.release()
                raise
        return 0

    cdef void release(self) noexcept:
        global locks_held_here, locks_held_anywhere
        with cython.critical_section(guard):
            locks_held_here -= 1
            locks_held_anywhere -= 1
            self._depth -= 1
            if self._depth == 0:
                if self._is_in_gate:
                    self._is_in_gate = False
                    (<Gate*>self._gate).leave()
                self._owner = 0
                if self._waiters or stops_pending:
                    released.notify()

    cdef void* gate(self) except NULL:
        """The Gate for native threads, which must keep this lock alive."""
        with self:
            if self._gate == NULL:
                gated_locks.add(self)
                self._gate = new Gate()
                enter_gate(self, False)
        return self._gate

    cdef bint _take(self, unsigned long thread) noexcept:
        global locks_held_here, locks_held_anywhere
        if self._forks != forks_survived:  # Every thread but one stayed in the parent.
            if self._owner != forking_thread:
                self._owner = self._depth = 0
            self._forks, self._next_owner, self._waiters = forks_survived, 0, 0
        if self._owner != thread:
            if self._owner:
                return False
            if stops_pending:  # Only the threads that wait, or are waited for, may go on.
                if locks_held_here == 0 and not wants_the_stop():
                    return False
            elif self._next_owner not in (0, thread):
                return False
        self._owner = thread
        self._depth += 1
        locks_held_here += 1
        locks_held_anywhere += 1
        return True

    cdef int _wait(self, unsigned long thread) except -1:
        if thread == exiting_thread:
            raise RuntimeError(
                "the interpreter is exiting, and a daemon thread is still inside this object"
            )
        self._waiters += 1
        try:
            while True:
                wait_for_release()
                PyErr_CheckSignals()
                resume_if_exit_never_came()
                if self._take(thread):
                    return 0
                if self._next_owner == 0:
                    self._next_owner = thread
        finally:
            self._waiters -= 1
            if self._next_owner == thread:
                self._next_owner = 0

    def refuse(self, str reason not None):
        """Shuts the object for good: whoever asks for its lock gets a RuntimeError."""
        self._refusal = reason

    def __enter__(self):
        self.acquire()

    def __exit__(self, kind, error, traceback, /):
        if self._owner != <unsigned long>PyThread_get_thread_ident():
            raise RuntimeError("this thread does not hold the lock")
        self.release()


def call_plugin(function, *arguments):
    """Calls a user's code under our locks, without making a fork wait for it to the end.

    The objects whose locks the thread holds must be whole, as a forked child finds them unlocked.
    """
    global locks_held_here, locks_held_anywhere, locks_held_in_plugins
    cdef int held = locks_held_here
    with cython.critical_section(guard):
        locks_held_in_plugins += held
        locks_held_here = 0
    cdef unsigned long forks = forks_survived
    try:
        return function(*arguments)
    finally:
        with cython.critical_section(guard):
            while stops_granted and not wants_the_stop():
                wait_for_release()
            if forks == forks_survived:
                locks_held_in_plugins -= held
            else:  # The plug-in itself forked, and this is the child.
                locks_held_anywhere += held
            locks_held_here = held


def _before_fork():
    """Waits until no other thread is inside an object, so that the child gets them all whole."""
    global forks_here, stops_pending, stops_granted
    cdef double deadline = monotonic() + FORK_WAITS_FOR_PLUGINS
    with cython.critical_section(guard):
        forks_here += 1
        stops_pending += 1
        while locks_held_anywhere > locks_held_here:
            only_plugins = locks_held_anywhere - locks_held_in_plugins <= locks_held_here
            if only_plugins and monotonic() > deadline:
                break
            wait_for_release()
        stops_granted += 1
    cdef Lock lock
    cdef unsigned long thread = PyThread_get_thread_ident()
    held = held_for_fork.setdefault((thread, forks_here), [])
    for lock in list(gated_locks):  # Holding these keeps the native threads out too.
        if lock._take(thread):  # Otherwise a plug-in has it, and stays until the fork is over.
            held.append(lock)
            if not lock._is_in_gate:
                enter_gate(lock, False)


cdef release_after_fork():
    cdef Lock lock
    for lock in held_for_fork.pop((<unsigned long>PyThread_get_thread_ident(), forks_here), ()):
        lock.release()


def _after_fork_in_parent():
    global forks_here, stops_pending, stops_granted
    release_after_fork()
    with cython.critical_section(guard):
        forks_here -= 1
        stops_pending -= 1
        stops_granted -= 1
    released.notify()


def _after_fork_in_child():
    global released, locks_held_anywhere, locks_held_in_plugins, stops_pending, stops_granted
    global forks_here, forks_survived, forking_thread, exiting_thread
    released = new WaitSignal()  # The old one may count sleepers that stayed in the parent.
    cdef Lock lock
    for lock in gated_locks:  # So may a gate, and no native thread came along.
        lock._gate, lock._is_in_gate = NULL, False
    gated_locks.clear()
    release_after_fork()
    locks_held_anywhere = locks_held_here
    forks_here = locks_held_in_plugins = stops_pending = stops_granted = exiting_thread = 0
    forks_survived += 1
    forking_thread = PyThread_get_thread_ident()


@cython.final
@cython.internal
cdef class LastExitHandler:
    """Lets daemon threads finish their calls before the interpreter stops them where they stand.

    Other exit handlers may still need those threads. Python drops its handlers once it has run them
    all, so this one only notes that it ran, and acts when it is dropped.
    """

    cdef bint has_run

    def __call__(self):
        self.has_run = True

    def __del__(self):
        global stops_pending, exiting_thread, exit_due
        if not self.has_run:
            return
        cdef double deadline = monotonic() + EXIT_WAITS
        with cython.critical_section(guard):
            exit_due = INFINITY  # A busy machine may keep this thread waiting far longer.
            stops_pending += 1
            exiting_thread = PyThread_get_thread_ident()
            while locks_held_anywhere > locks_held_here and monotonic() < deadline:
                wait_for_release()
            exit_due = monotonic() + 2 * EXIT_WAITS


prepare_to_throw()
atexit.register(LastExitHandler())
os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
