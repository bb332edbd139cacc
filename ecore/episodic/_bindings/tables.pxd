cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from ecore.backends._key_store cimport KeyStore
from ecore.backends._router cimport Routes, TableSearch
from ecore._core.locks cimport Lock

cdef extern from "episodic/keyed_tables.hpp" namespace "ecore::episodic" nogil:
    cdef cppclass Rows:
        const float* keys
        size_t count
        const int64_t* ids
        const int64_t* tables
        size_t table

    cdef cppclass Host:
        void* context
        int (*search)(void*, const TableSearch*, size_t, const float*) except -1
        int (*check_signals)() except -1
        Routes* routes

    cdef cppclass KeyedTable:
        size_t size()
        size_t extent()
        bint live(size_t slot)
        int64_t handle(int32_t slot)
        void restore_holes(size_t size, const int32_t*, const int64_t*, size_t count) except +
        void start_restoring(size_t size, bint with_ids) except +
        int64_t largest_handle()
        int64_t first_generation()
        void set_first_generation(int64_t generation)

    cdef cppclass KeyedTables:
        KeyedTables(const vector[KeyStore*]& stores, double threshold, bint matches, Host) except +
        KeyedTable& table "operator[]"(size_t table)
        size_t size()
        size_t nbytes()
        bint has_ids()
        void clear() except +
        void clear(size_t table) except +

cdef extern from "episodic/kernel.hpp" namespace "ecore::episodic" nogil:
    cdef enum class KernelKind:
        uniform
        inverse
        softmax

    cdef cppclass Kernel:
        KernelKind kind
        double delta
        double bandwidth


@cython.final
@cython.no_gc
cdef class KeyRows:
    cdef Rows rows
    cdef bint single
    cdef cnp.ndarray _keys, _tables, _ids


@cython.final
cdef class Tables:
    cdef KeyedTables* native
    cdef readonly Lock _lock
    cdef readonly tuple backends
    cdef object router
    cdef readonly Py_ssize_t capacity, dim, num_tables
    cdef readonly bint is_cosine

    cdef tuple as_keys(self, object keys, str name, cnp.ndarray unused=*)
    cdef KeyRows batch(self, object keys, object tables, object ids)
    cdef KeyRows batch_to_match(self, object keys, object tables, object ids)
    cdef KeyRows addressed(self, KeyRows batch, object tables, object ids)
    cdef cnp.ndarray checked(self, object handles)
    cdef tuple with_shape(self, object handles)
    cpdef cnp.ndarray field(self, str name, handles)
    cpdef cnp.ndarray keys(self, handles)


cdef cnp.ndarray as_actions(object actions, Py_ssize_t limit, Py_ssize_t count)
