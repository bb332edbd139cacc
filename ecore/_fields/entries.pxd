cimport cython
cimport numpy as cnp
from libc.stdint cimport uint32_t, uint64_t
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector


cdef extern from "base/blob_store.hpp" namespace "ecore" nogil:
    ctypedef uint32_t BlobId

    cdef cppclass BlobStore:
        size_t id_limit()
        bint holds(BlobId)
        uint64_t frees()
        string_view operator[](BlobId)
        void prefetch_record(BlobId)
        BlobId add(string_view) except +
        void release(BlobId)


@cython.final
cdef class Entries:
    cdef vector[string_view] views  # One for each entry, in C order.
    cdef size_t nbytes  # Of them all.
    cdef list kept
    cdef object spec
    cdef tuple shape
    cdef str name

    cdef int take(self, object value, Py_ssize_t axis) except -1
    cdef int take_text(self, object value) except -1
    cdef int take_array(self, object value) except -1
    cdef int take_joined(self, object rows, tuple shape) except -1
    cdef cnp.ndarray rows_of(self, object value, str part)
    cdef int append(self, const char* data, size_t size) except -1
    cdef str next_name(self, Py_ssize_t axes)


cpdef Entries as_entries(object spec, object value, tuple shape, str name)
cdef Entries of_bytes(object values)
cdef bint is_one_entry(object spec, object value) except -1
cdef object read_entries(object spec, const BlobStore* store, cnp.ndarray ids, uint64_t frees)
