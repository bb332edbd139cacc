from ecore.replay._bindings cimport native
from ecore.replay._bindings.batch cimport Nest
from ecore.replay._bindings.rows cimport StepRows


cdef int take_info(
    StepRows rows, Nest next_obs, object info, const native.Options& options
) except -1
