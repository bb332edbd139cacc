cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

from ecore._core.locks cimport Lock

cdef extern from "knn/filter.hpp" namespace "ecore::knn" nogil:
    cdef cppclass Filter:
        const uint8_t* mask
        size_t length
        size_t count
        double ceiling

cdef extern from "knn/key_store.hpp" namespace "ecore::knn" nogil:
    cdef cppclass KeyIndex:
        pass

    cdef cppclass KeyStore:
        KeyStore(size_t capacity, size_t dim) except +
        size_t capacity()
        size_t dim()
        size_t size()
        size_t extent()
        size_t nbytes()
        bint live(size_t slot)
        const float* key(size_t slot)
        const float* keys()
        const uint8_t* live_flags()
        Filter filter_by(const uint8_t* mask, size_t length)
        void set(size_t slot, const float* key) except +
        void remove(size_t slot) except +
        void clear() except +
        uint64_t clears()
        const int64_t* changes()
        size_t change_count()
        void forget_changes() except +
        void attach(KeyIndex* index)
        bint indexed()
        void flush() except +
        int flush_and_poll "flush"(int (*poll)() except -1 nogil) except +
        void await_writes "await"(size_t writes)
        void stop_awaiting()
        void search(
            const float* queries, size_t count, size_t k, double* distances, int64_t* slots
        ) except +
        int search_and_poll "search"(
            const float* queries, size_t count, size_t k, double* distances, int64_t* slots,
            const Filter& filter, int (*poll)() except -1 nogil,
        ) except +
        void rank(
            const float* queries,
            size_t count,
            const int64_t* candidates,
            size_t width,
            size_t k,
            double* distances,
            int64_t* slots,
        ) except +


cdef class LockedKeyStore:
    cdef KeyStore* store
    cdef readonly Lock lock


cdef KeyIndex* new_tree(KeyStore* store) except NULL
cdef tuple empty_results(size_t count, size_t k)
cdef tuple listed_changes(KeyStore* store, const int64_t* slots, size_t count)
cdef bint is_brief(KeyStore* store, size_t count, size_t k) noexcept
cdef size_t queries_per_chunk(KeyStore* store) noexcept
cpdef cnp.ndarray unit_keys(cnp.ndarray keys, str name, bint single, cnp.ndarray unused=*)
