cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t, uint64_t
from libcpp.vector cimport vector

from ecore._core.convert cimport MAX_HANDLE_AXES
from ecore.replay._bindings.native cimport Buffer, Outputs

cdef enum:
    MAX_AXES = 20  # Of one declared array.


@cython.final
cdef class Nest:
    cdef str name
    cdef tuple children  # None for a leaf
    cdef tuple keys  # None for a leaf or a tuple
    cdef tuple left_out
    cdef dict template
    cdef Py_ssize_t index
    cdef cnp.dtype dtype
    cdef tuple shape
    cdef int ndim
    cdef cnp.npy_intp dims[MAX_AXES]
    cdef size_t nbytes
    cdef bint timed, broadcast
    cdef bint one_longer  # Whether its time axis has one position more than the batch's.
    cdef object spec  # The Text or Ragged of a leaf that is one, or None.
    cdef size_t column  # Such a leaf's.
    cdef bint has_entries  # Whether any leaf is such a one.
    cdef bint all_ragged  # Whether there are leaves, and each is a Ragged.


@cython.final
cdef class OutputArrays:
    cdef int batch_axes
    cdef cnp.npy_intp batch_dims[MAX_HANDLE_AXES]
    cdef Py_ssize_t time
    cdef size_t nbytes  # of one item
    cdef size_t fresh_bytes  # of all the arrays that are not the caller's
    cdef vector[uint8_t*] pointers
    cdef dict arrays
    cdef Nest plan
    cdef vector[uint64_t] frees  # Of the store of each Text or Ragged, by column.

    cdef Outputs outputs(self, size_t offset) noexcept
    cdef int begin_reading(self, Buffer* buffer) except -1
    cdef int read_entries(self, Buffer* buffer) except -1
    cdef int _note_frees(self, Nest nest, Buffer* buffer) except -1
    cdef object _with_entries(self, Nest nest, object arrays, Buffer* buffer)
    cdef object _build(self, Nest nest, object out)
    cdef cnp.ndarray _leaf(self, Nest leaf, object out)


cdef object parts_of(Nest nest, object value, bint partial, str name)
cdef OutputArrays new_batch(
    Nest plan, size_t num_outputs, tuple batch_shape, Py_ssize_t time, object out
)
cdef object with_callers_objects(object arrays, object out)
