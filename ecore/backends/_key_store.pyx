"""The one host copy of a backend's keys, and the native KD-tree that may index them."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from ecore._core.convert cimport (
    BOOL, as_array, as_count, as_indices, as_keys, as_numbers, is_clean, new_matrix, new_vector,
    place_of,
)
from ecore._core.runtime cimport check_signals, num_threads, run_in_chunks, share_runtime

from ecore._core.checks import require_fit

cnp.import_array()
share_runtime()

cdef extern from "knn/kdtree/index.hpp" namespace "ecore::knn::kdtree" nogil:
    cdef cppclass Index(KeyIndex):
        Index(const KeyStore& store, double recall) except +
        uint64_t bytes_read()

cdef extern from "knn/unit_length.hpp" namespace "ecore::knn" nogil:
    bint scale_to_unit_length(const float* key, size_t dim, float* out)

cdef enum:
    # Work is counted in coordinates. Below this much, the GIL is not worth giving up.
    BRIEF = 1 << 14
    # The most that is written, or compared by a scan, between two looks for Ctrl-C.
    WRITE_CHUNK = 1 << 22
    SCAN_CHUNK = 1 << 28
    # An index is often this many times faster than a scan, but on tied keys it is no faster. So
    # that is trusted only as far as the group of queries that it needs to share its reads.
    INDEX_GAIN = 64
    INDEX_GROUP = 256
    MAX_ROWS = 1 << 16


cdef tuple empty_results(size_t count, size_t k):
    if <double>count * k > 1e8:
        require_fit(16 * int(count) * int(k), "the results", "lower k, or search in batches")
    return new_matrix(count, k, cnp.NPY_FLOAT64), new_matrix(count, k, cnp.NPY_INT64)


cpdef cnp.ndarray unit_keys(cnp.ndarray keys, str name, bint single, cnp.ndarray unused=None):
    """A copy of the keys that `as_keys` gave, each at length 1. `unused` rows may be zero."""
    cdef Py_ssize_t row, count = keys.shape[0], dim = keys.shape[1]
    cdef cnp.ndarray scaled = new_matrix(count, dim, cnp.NPY_FLOAT32)
    for row in range(count):
        if scale_to_unit_length(<float*>keys.data + row * dim, dim, <float*>scaled.data + row * dim):
            continue
        if unused is None or row >= unused.shape[0] or not unused.data[row]:
            raise ValueError(
                f"{name} must not be all zeros under metric='cosine', got a zero vector"
                f"{'' if single else place_of((row,))}"
            )
        scaled[row] = 0
    return scaled


cdef int write_rows(
    KeyStore* store, const int64_t* slots, const float* keys, size_t begin, size_t end
) except -1 nogil:
    cdef size_t i
    for i in range(begin, end):
        store.set(slots[i], keys + i * store.dim())
    return store.flush_and_poll(check_signals)


cdef int search_rows(
    KeyStore* store, const float* queries, size_t k, double* distances, int64_t* slots,
    const Filter* filter, size_t begin, size_t end,
) except -1 nogil:
    queries += begin * store.dim()
    return store.search_and_poll(
        queries, end - begin, k, distances + begin * k, slots + begin * k, filter[0], check_signals
    )


cdef class LockedKeyStore:
    """Owns a native KeyStore and the lock that guards it. Every method checks its input."""

    def __cinit__(self, size_t capacity, size_t dim):
        self.store = new KeyStore(capacity, dim)
        self.lock = Lock()

    def __dealloc__(self):
        del self.store

    def __len__(self):
        with self.lock:
            return self.store.size()

    @property
    def nbytes(self):
        with self.lock:
            return self.store.nbytes()

    @property
    def indexed(self):
        """Whether a native index is attached."""
        return self.store.indexed()

    @property
    def clears(self):
        """How often the store has been cleared."""
        return self.store.clears()

    def prepare(self, queries, k):
        """The clean (m, dim) queries, and k."""
        return as_keys(queries, self.store.dim(), "queries")[0], as_count(k, "k", 1)

    def as_mask(self, allow):
        """A clean (capacity,) array of booleans. Integers are refused: they may be slots."""
        mask = as_numbers(allow, "allow")
        wanted = f"allow must be a mask of {self.store.capacity()} booleans, one for each slot"
        if mask.dtype != BOOL:
            raise TypeError(f"{wanted}, got {mask.dtype} values")
        if (<object>mask).shape != (self.store.capacity(),):
            raise ValueError(f"{wanted}, got shape {(<object>mask).shape}")
        return as_array(mask, BOOL, "allow")

    def count_allowed(self, mask):
        """How many keys a mask allows."""
        with self.lock:
            return filter_of(self.store, mask).count

    def set(self, slots, keys):
        cdef size_t dim = self.store.dim()
        cdef cnp.ndarray where = own_slots(self.store, slots)[0]
        cdef cnp.ndarray rows = as_keys(keys, dim, "keys")[0]
        cdef size_t count = where.shape[0]
        if <size_t>rows.shape[0] != count:
            raise ValueError(f"keys must have one row per slot, {count}, got {rows.shape[0]}")
        cdef const int64_t* targets = <const int64_t*>where.data
        cdef const float* source = <const float*>rows.data
        cdef size_t chunk = min(<size_t>MAX_ROWS, 1 + WRITE_CHUNK // dim)
        self.lock.acquire()
        try:
            self.store.await_writes(count)
            run_in_chunks(
                count, chunk, count * dim < BRIEF, write_rows, self.store, targets, source
            )
        finally:
            self.store.stop_awaiting()
            self.lock.release()

    def expect(self, size_t writes):
        """Says that so many keys are about to be written, so that an index takes them in bulk."""
        with self.lock:
            self.store.await_writes(writes)

    def remove(self, slots):
        cdef cnp.ndarray where = own_slots(self.store, slots)[0]
        cdef const int64_t* targets = <const int64_t*>where.data
        cdef size_t i, count = where.shape[0]
        with self.lock:
            for i in range(count):
                self.store.remove(targets[i])
            if count * self.store.dim() < BRIEF:
                self.store.flush()
                return
            with nogil:
                self.store.flush()

    def clear(self):
        with self.lock:
            self.store.clear()

    def get(self, slots):
        cdef cnp.ndarray where
        where, single = own_slots(self.store, slots)
        cdef const int64_t* sources = <const int64_t*>where.data
        cdef size_t i, count = where.shape[0], dim = self.store.dim()
        cdef cnp.ndarray keys = new_matrix(count, dim, cnp.NPY_FLOAT32)
        with self.lock:
            for i in range(count):
                if not self.store.live(sources[i]):
                    raise IndexError(f"slots must hold keys, but {sources[i]} is empty")
                memcpy(<float*>keys.data + i * dim, self.store.key(sources[i]), dim * sizeof(float))
        return keys[0] if single else keys

    def live_slots(self):
        """The slots that hold keys, ascending."""
        cdef cnp.npy_intp extent
        with self.lock:
            extent = self.store.extent()
            flags = cnp.PyArray_SimpleNewFromData(
                1, &extent, cnp.NPY_BOOL, <void*>self.store.live_flags()
            )
            return flags.nonzero()[0]

    def take_changes(self):
        """Empties the log. Returns its slots and whether each holds a key; None if it had none."""
        with self.lock:
            changes = listed_changes(self.store, self.store.changes(), self.store.change_count())
            self.store.forget_changes()
        return changes

    def search(self, queries, k, mask=None):
        """Exact (m, k) squared distances and slots: by the native index, or else by a scan.

        A mask is a clean array of booleans by slot. It allows no slot beyond its end.
        """
        cdef Filter filter
        cdef size_t dim = self.store.dim(), width = as_count(k, "k", 1)
        cdef cnp.ndarray rows = as_keys(queries, dim, "queries")[0]
        cdef size_t count = rows.shape[0]
        cdef tuple results = empty_results(count, width)
        cdef const float* source = <const float*>rows.data
        cdef double* distances = <double*>(<cnp.ndarray>results[0]).data
        cdef int64_t* slots = <int64_t*>(<cnp.ndarray>results[1]).data
        self.lock.acquire()
        try:
            if mask is not None:
                filter = filter_of(self.store, mask)
            run_in_chunks(
                count, queries_per_chunk(self.store), is_brief(self.store, count, width),
                search_rows, self.store, source, width, distances, slots, &filter,
            )
        finally:
            self.lock.release()
        return results

    def rank(self, queries, const cnp.int64_t[:, ::1] candidates not None, k):
        """As `search`, among each query's candidates. Those that hold no key are skipped."""
        cdef size_t width = as_count(k, "k", 1)
        cdef cnp.ndarray rows = as_keys(queries, self.store.dim(), "queries")[0]
        if candidates.shape[0] != rows.shape[0]:
            raise ValueError(f"candidates must have {len(rows)} rows, got {candidates.shape[0]}")
        cdef tuple results = empty_results(rows.shape[0], width)
        cdef double* distances = <double*>(<cnp.ndarray>results[0]).data
        cdef int64_t* slots = <int64_t*>(<cnp.ndarray>results[1]).data
        cdef const int64_t* first = NULL
        if candidates.shape[0] and candidates.shape[1]:
            first = <const int64_t*>&candidates[0, 0]
        with self.lock:
            with nogil:
                self.store.rank(
                    <const float*>rows.data,
                    candidates.shape[0],
                    first,
                    candidates.shape[1],
                    width,
                    distances,
                    slots,
                )
        return results


@cython.final
cdef class KdTree:
    """Gives keys a KD-tree, which they own and keep up to date from then on."""

    cdef LockedKeyStore keys
    cdef Index* index

    def __cinit__(self, LockedKeyStore keys not None, double recall):
        with keys.lock:
            if keys.store.indexed():
                raise ValueError("keys must not have an index yet")
            self.keys = keys
            self.index = new Index(keys.store[0], recall)
            keys.store.attach(self.index)

    @property
    def bytes_read(self):
        """The bytes of boxes, codes and keys that all searches so far have read."""
        return self.index.bytes_read()


cdef tuple own_slots(KeyStore* store, object slots):
    """As `as_indices`, but a copy: no other thread can put a slot out of range after the check."""
    if cnp.PyArray_Check(slots):
        slots = cnp.PyArray_NewCopy(<cnp.ndarray>slots, cnp.NPY_CORDER)
    return as_indices(slots, store.capacity(), "slots")


cdef Filter filter_of(KeyStore* store, cnp.ndarray mask) except *:
    if not is_clean(mask, BOOL):
        raise TypeError("mask must be a C-contiguous array of booleans")
    return store.filter_by(<const uint8_t*>mask.data, cnp.PyArray_SIZE(mask))


cdef KeyIndex* new_tree(KeyStore* store) except NULL:
    return new Index(store[0], 1)


cdef tuple listed_changes(KeyStore* store, const int64_t* slots, size_t count):
    """These slots and whether each holds a key; None if there are none."""
    if count == 0:
        return None
    cdef size_t i
    cdef cnp.ndarray changed = new_vector(count, cnp.NPY_INT64)
    cdef cnp.ndarray live = new_vector(count, cnp.NPY_BOOL)
    memcpy(changed.data, slots, count * sizeof(int64_t))
    for i in range(count):
        live.data[i] = store.live(slots[i])
    return changed, live


cdef bint is_brief(KeyStore* store, size_t count, size_t k) noexcept:
    """Whether a search for so many queries should keep the GIL."""
    return 0 < count * (store.size() * store.dim() + k) < BRIEF


cdef size_t queries_per_chunk(KeyStore* store) noexcept:
    cdef size_t rows = 1 + <size_t>SCAN_CHUNK // (store.extent() * store.dim() + 1)
    if store.indexed():
        rows = max(rows, min(<size_t>INDEX_GROUP, rows * INDEX_GAIN))
    return min(<size_t>MAX_ROWS, rows * num_threads())
