cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from ecore.replay._bindings cimport native
from ecore.replay._bindings.batch cimport Nest

cdef enum:
    MAX_SCALARS = 12


@cython.final
cdef class StepRows:
    cdef native.Steps steps
    cdef int ndim  # The leading axes are time, environment, both or neither.
    cdef cnp.npy_intp dims[2]
    cdef list kept  # The arrays that the steps point into.
    cdef uint64_t scalars[MAX_SCALARS]
    cdef int num_scalars

    cdef int add_axis(self, Py_ssize_t length) except -1
    cdef int take(self, Nest nest, object value, Py_ssize_t offset=*, bint partial=*) except -1
    cdef int take_leaf(self, Nest leaf, object value, native.Input* into) except -1
    cdef int take_snapshots(self, value, int axis) except -1
    cdef int take_bytes(self, size_t index, cnp.ndarray array, size_t size) except -1
    cdef bint fits(self, Nest leaf, cnp.ndarray array) noexcept


cdef int fill_options(native.Options& options, object config, object layout) except -1
cdef Py_ssize_t channel_index(dict channels, object name) except -1
