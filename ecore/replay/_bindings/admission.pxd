cimport cython
from libc.stdint cimport int64_t

from ecore.replay._bindings cimport native
from ecore.replay._bindings.engine cimport Engine
from ecore.replay._bindings.rows cimport StepRows


@cython.final
cdef class WaitingCall:
    cdef native.Admission admission
    cdef Engine engine
    cdef object judge
    cdef list episodes

    cdef object end_episodes(self, StepRows rows, bootstrap, bint discard)
    cdef int read_finished(self) except -1
    cdef int admit(self, int64_t* handles, size_t count, bint brief) except -1
