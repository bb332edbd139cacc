cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

from ecore._fields.entries cimport BlobStore, Entries

cdef extern from "episodic/column_inputs.hpp" namespace "ecore::episodic" nogil:
    cdef struct ColumnInput:
        size_t column
        const uint8_t* rows
        const string_view* blobs

    cdef struct ColumnInputs:
        const ColumnInput* first
        size_t count


@cython.final
cdef class Column:
    cdef size_t number, width
    cdef readonly object kind
    cdef readonly bint holds_blobs
    cdef readonly cnp.dtype dtype
    cdef readonly tuple shape

    cdef object repeated(self, object value, tuple leading, str name)
    cdef cnp.ndarray empty(self, tuple leading)
    cdef object read(self, const BlobStore* store, cnp.ndarray ids, uint64_t frees)


@cython.final
cdef class Inputs:
    cdef vector[ColumnInput] listed
    cdef list kept

    cdef ColumnInputs native(self) noexcept
    cdef int take(self, Column column, object value, tuple leading, str name) except -1
    cdef int take_joined(self, Column column, const int64_t[::1] sizes, bytes joined) except -1
    cdef int take_entries(self, Column column, Entries entries) except -1
