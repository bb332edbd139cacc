cimport cython

from ecore.replay._bindings cimport native
from ecore.replay._bindings.batch cimport Nest
from ecore.replay._bindings.rows cimport StepRows


@cython.final
cdef class InfoReader:
    cdef Nest next_obs
    cdef bint same_step, warned

    cdef int take(self, StepRows rows, object info, const native.Options& options) except -1
    cdef int warn_of_mode(self, StepRows rows, object info, const native.Options& options) except -1
