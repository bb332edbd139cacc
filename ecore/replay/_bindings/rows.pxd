cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ecore._core.convert cimport MAX_HANDLE_AXES
from ecore._fields.entries cimport Entries
from ecore.replay._bindings cimport native
from ecore.replay._bindings.batch cimport Nest

cdef enum:
    MAX_SCALARS = 12
    MAX_KEPT = 8


@cython.final
cdef class StepRows:
    cdef native.Steps steps
    cdef int ndim  # The leading axes are time, environment, both or neither, or the handles'.
    cdef cnp.npy_intp dims[MAX_HANDLE_AXES]
    cdef PyObject* kept[MAX_KEPT]
    cdef int num_kept
    cdef list more_kept
    cdef uint64_t scalars[MAX_SCALARS]
    cdef int num_scalars

    cdef int keep(self, object owner) except -1
    cdef int add_axis(self, Py_ssize_t length) except -1
    cdef int take(self, Nest nest, object value, Py_ssize_t offset=*, bint partial=*) except -1
    cdef int take_leaf(self, Nest leaf, object value, native.Input* into) except -1
    cdef int take_entries(self, size_t index, Entries entries, bint is_shared) except -1
    cdef cnp.ndarray converted(self, Nest leaf, object value)
    cdef int take_snapshots(self, value, int axis) except -1
    cdef int take_bytes(self, size_t index, cnp.ndarray array, size_t size) except -1
    cdef bint fits(self, Nest leaf, cnp.ndarray array) noexcept
