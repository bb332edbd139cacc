cimport cython
from libc.stdint cimport int64_t

from ecore.backends._key_store cimport Filter, KeyIndex, KeyStore

cdef extern from "knn/search.hpp" namespace "ecore::knn" nogil:
    cdef cppclass TableSearch:
        size_t table
        size_t count
        size_t k
        double* distances
        int64_t* slots
        Filter filter

cdef extern from "knn/routing/routes.hpp" namespace "ecore::knn::routing" nogil:
    cdef cppclass Chooser:
        void device_took(double seconds)
        void set_start_cost(double seconds)
        void assume_tree_costs(double pair_seconds, double write_seconds)

    cdef cppclass Backlog:
        const int64_t* slots()
        size_t size()

    cdef cppclass RoutedIndex:
        size_t tree_behind()
        const Backlog& device_backlog()
        void set_mirrored(bint mirrored)

    cdef cppclass Routes:
        Routes(size_t max_k) except +
        void add(KeyStore& store, KeyIndex* tree) except +
        Chooser& chooser()
        RoutedIndex& index(size_t table)
        bint prefers_device(const TableSearch* searches, size_t count) except +
        int by_tree(
            const TableSearch& search, const float* queries, int (*poll)() except -1 nogil
        ) except +


@cython.final
@cython.no_gc
cdef class Router:
    cdef Routes* routes
    cdef tuple keys

    cdef RoutedIndex* index(self, Py_ssize_t table) except NULL


cdef int search_together(
    object backends, const TableSearch* searches, size_t count, const float* queries
) except -1
