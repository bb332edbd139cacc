cimport cython

from ecore._core.locks cimport Lock
from ecore.replay._bindings.native cimport Buffer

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
    cdef bint is_copy  # Whether this process got the buffer from its parent.

    cpdef refuse_if_copied(self)
