"""The host's work around a flat search on a device. NumPy's overhead would dominate a small one.

A trip lists (table, start, stop): a `FlatBackend`, and its rows of the call's checked queries.
Callers hold the tables' lock.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uintptr_t
from libcpp.algorithm cimport sort

from ecore._core.convert cimport new_matrix, new_vector
from ecore._core.runtime cimport run_in_chunks, share_runtime
from ecore.backends._key_store cimport LockedKeyStore, KeyStore

cnp.import_array()
share_runtime()

cdef extern from "knn/candidates.hpp" namespace "ecore::knn" nogil:
    cdef cppclass Fetched:
        const float* distances
        const int64_t* rows
        size_t fetch
        const int64_t* slot_of_row
        size_t num_rows
        double product_roundoff

    double centre_row(const float* row, const float* centre, size_t dim, float* out)
    size_t settle(
        const KeyStore& store, const float* queries, const double* query_norms, size_t count,
        const Fetched& fetched, size_t k, double* distances, int64_t* slots, uint8_t* doubtful,
    ) except +

cdef enum:
    BRIEF = 1 << 14  # Coordinates. Below this many, the GIL is not worth giving up.

# Squared. With both norms below it, no partial sum overflows float32.
cdef double SAFE_NORM = 2.0**124
LARGEST_SAFE_NORM = SAFE_NORM


cdef void* data_of(object array, int kind, size_t least) except NULL:
    """The elements of a clean array of this type, which must have at least so many."""
    if not (
        cnp.PyArray_Check(array)
        and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), kind)
        and cnp.PyArray_ISCARRAY_RO(array)
        and <size_t>cnp.PyArray_SIZE(array) >= least
    ):
        raise ValueError(f"expected a C-contiguous array of NumPy type {kind} and size {least}")
    return cnp.PyArray_DATA(array)


def address_of(cnp.ndarray array not None):
    """Where an array's first element lies."""
    return <uintptr_t>array.data


def overwritten_rows(slots, live, row_after):
    """The sorted rows of these changed slots, or None unless each had a key and still has one."""
    cdef size_t i, count = len(slots), capacity = len(row_after)
    cdef const int64_t* changed = <const int64_t*>data_of(slots, cnp.NPY_INT64, count)
    cdef const uint8_t* has_key = <const uint8_t*>data_of(live, cnp.NPY_BOOL, count)
    cdef const int64_t* after = <const int64_t*>data_of(row_after, cnp.NPY_INT64, capacity)
    cdef cnp.ndarray found = new_vector(count, cnp.NPY_INT64)
    cdef int64_t* rows = <int64_t*>found.data
    for i in range(count):
        if not (has_key[i] and <size_t>changed[i] < capacity and after[changed[i]]):
            return None
        rows[i] = after[changed[i]] - 1
    sort(rows, rows + count)
    return found


def centre_keys(LockedKeyStore keys not None, slots, centre):
    """These slots' keys less the centre, their float32 squared norms, and the largest norm."""
    cdef size_t i, count = len(slots), dim = keys.store.dim()
    cdef const int64_t* listed = <const int64_t*>data_of(slots, cnp.NPY_INT64, count)
    cdef const float* origin = <const float*>data_of(centre, cnp.NPY_FLOAT32, dim)
    cdef cnp.ndarray rows = new_matrix(count, dim, cnp.NPY_FLOAT32)
    cdef cnp.ndarray norms = new_vector(count, cnp.NPY_FLOAT32)
    cdef double norm, largest = 0
    for i in range(count):
        if not keys.store.live(listed[i]):
            raise IndexError(f"slots must hold keys, but {listed[i]} is empty")
        norm = centre_row(keys.store.key(listed[i]), origin, dim, <float*>rows.data + i * dim)
        (<float*>norms.data)[i] = min(norm, SAFE_NORM)
        largest = max(largest, norm)
    return rows, norms, largest


def centre_queries(list trip, cnp.ndarray queries not None):
    """The trip's queries less their tables' centres, their squared norms, and the largest norm."""
    cdef size_t start, stop, row, at = 0, count = 0, dim = queries.shape[1]
    for _, start, stop in trip:
        count += max(start, stop) - start
    cdef cnp.ndarray centred = new_matrix(count, dim, cnp.NPY_FLOAT32)
    cdef cnp.ndarray norms = new_vector(count, cnp.NPY_FLOAT64)
    cdef const float* source
    cdef const float* origin
    cdef double norm, largest = 0
    for table, start, stop in trip:
        source = <const float*>data_of(queries, cnp.NPY_FLOAT32, stop * dim)
        origin = <const float*>data_of(table._centre, cnp.NPY_FLOAT32, dim)
        for row in range(start, stop):
            norm = centre_row(source + row * dim, origin, dim, <float*>centred.data + at * dim)
            (<double*>norms.data)[at] = norm
            largest = max(largest, norm)
            at += 1
    return centred, norms, largest


cdef int settle_rows(
    KeyStore* store, const float* queries, const double* norms, const Fetched* fetched, size_t k,
    double* distances, int64_t* slots, uint8_t* doubtful, size_t* in_doubt, size_t _, size_t count,
) except -1 nogil:
    in_doubt[0] += settle(store[0], queries, norms, count, fetched[0], k, distances, slots, doubtful)
    return 0


def settle_trip(list trip, queries, norms, found, double product_roundoff, results):
    """Writes the exact nearest of the candidates that the device `found` into the call's `results`.

    Returns None if they are all certain, and otherwise which of the trip's queries are in doubt.
    """
    reported, rows = found
    cdef size_t start, stop, dim, count, at = 0, in_doubt = 0, total = len(norms)
    cdef size_t k = results[0].shape[1], all_rows = len(results[0])
    cdef Fetched fetched
    fetched.fetch, fetched.product_roundoff = rows.shape[1], product_roundoff
    fetched.distances = <const float*>data_of(reported, cnp.NPY_FLOAT32, total * fetched.fetch)
    fetched.rows = <const int64_t*>data_of(rows, cnp.NPY_INT64, total * fetched.fetch)
    cdef const double* query_norms = <const double*>data_of(norms, cnp.NPY_FLOAT64, total)
    cdef double* distances = <double*>data_of(results[0], cnp.NPY_FLOAT64, all_rows * k)
    cdef int64_t* slots = <int64_t*>data_of(results[1], cnp.NPY_INT64, all_rows * k)
    cdef cnp.ndarray doubtful = new_vector(total, cnp.NPY_BOOL)
    cdef const float* source
    cdef KeyStore* store
    for table, start, stop in trip:
        store, count = (<LockedKeyStore?>table._keys).store, stop - start
        if not start <= stop <= all_rows or at + count > total:
            raise ValueError("the trip must list the queries that were searched for")
        dim, slot_of_row = store.dim(), table._rows.slots
        source = <const float*>data_of(queries, cnp.NPY_FLOAT32, stop * dim) + start * dim
        fetched.num_rows = len(slot_of_row)
        fetched.slot_of_row = <const int64_t*>data_of(slot_of_row, cnp.NPY_INT64, 0)
        run_in_chunks(
            count, count, count * fetched.fetch * dim < BRIEF, settle_rows, store, source,
            query_norms + at, &fetched, k, distances + start * k, slots + start * k,
            <uint8_t*>doubtful.data + at, &in_doubt,
        )
        fetched.distances += count * fetched.fetch
        fetched.rows += count * fetched.fetch
        at += count
    return doubtful if in_doubt else None
