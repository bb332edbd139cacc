cimport cython

from ecore.replay._bindings.batch cimport Nest
from ecore.replay._bindings.rows cimport StepRows


@cython.final
cdef class AliasWatch:
    cdef Nest obs, next_obs
    cdef list last
    cdef bint saw_final_obs

    cdef int look_at(self, StepRows rows, object obs, object next_obs) except -1
