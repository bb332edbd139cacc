cimport cython

from ecore._runtime cimport Lock
from ecore.replay._native cimport Buffer

# Calls that move more than this release the GIL, and look for signals after each such amount.
cdef enum:
    CHUNK_BYTES = 1 << 20


@cython.final
cdef class Engine:
    cdef Buffer* buffer
    cdef readonly Lock lock
    cdef dict channels
    cdef bint warned_of_cuts

    cdef Py_ssize_t channel(self, object name) except -1
    cdef int warn_of_cuts(self) except -1
