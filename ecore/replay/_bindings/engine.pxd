cimport cython

from ecore._core.locks cimport Lock
from ecore.replay._bindings.native cimport Buffer, RawRolloutSigns, Steps

cdef enum:
    BRIEF_BYTES = 1 << 20  # A call that moves more than this releases the GIL.
    CHUNK_BYTES = 16 << 20  # It looks for signals after each such amount.


@cython.final
cdef class Engine:
    cdef Buffer* buffer
    cdef object __weakref__
    cdef readonly Lock lock
    cdef object config
    cdef dict channels
    cdef object backend  # The index's, if there is one. Every write goes to its keys too.
    cdef bint is_copy  # Whether this process got the buffer from its parent, and was not told yet.
    cdef bint warned_of_cuts, warned_of_overflow
    cdef bint watches_adds, watches_extends  # For rows that belie the autoreset mode.
    cdef bint stores_every_episode
    # After `extend`, or a collector's lost steps, the next row need not follow a stored step.
    cdef bint may_have_gap
    cdef RawRolloutSigns raw_rollout

    cpdef warn_if_copied(self)
    cdef int warn_of_cuts(self, aliases) except -1
    cdef int warn_of_resets(self, const Steps& steps) except -1
    cdef int warn_of_overflow(self) except -1
