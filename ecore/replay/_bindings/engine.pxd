cimport cython

from ecore._core.runtime cimport Lock
from ecore.replay._bindings.native cimport Buffer

cdef enum:
    BRIEF_BYTES = 1 << 20  # A call that moves more than this releases the GIL.
    CHUNK_BYTES = 16 << 20  # It looks for signals after each such amount.


@cython.final
cdef class Engine:
    cdef Buffer* buffer
    cdef readonly Lock lock
    cdef object config
    cdef dict channels
    cdef bint warned_of_cuts, warned_of_overflow

    cdef int warn_of_cuts(self) except -1
    cdef int warn_of_overflow(self) except -1
