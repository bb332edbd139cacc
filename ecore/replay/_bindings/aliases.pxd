cimport cython

from ecore.replay._bindings.batch cimport Nest
from ecore.replay._bindings.rows cimport StepRows


@cython.final
cdef class AliasWatch:
    cdef Nest obs, next_obs
    cdef dict sightings
    cdef size_t num_envs, rows_seen
    cdef bint warned

    cdef int look_at(self, StepRows rows, object obs, object next_obs) except -1
    cdef int compare(self, StepRows rows, list shared) except -1
    cdef int forget(self) except -1
