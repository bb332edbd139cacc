"""Sends each call to the native trees or to a device, and hands Python a trip's searches."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from ecore._core.convert cimport FLOAT64, INT64, as_count, as_keys, as_shaped, new_matrix
from ecore._core.runtime cimport check_signals, run_in_chunks, share_runtime
from ecore.backends._key_store cimport (
    LockedKeyStore, empty_results, is_brief, listed_changes, new_tree, queries_per_chunk
)

cnp.import_array()
share_runtime()


cdef int search_together(
    object backends, const TableSearch* searches, size_t count, const float* queries
) except -1:
    """Has the backends, by table, answer in one call. Returns 0 if they leave it to the trees."""
    cdef size_t i, row, rows = 0, k = 0
    cdef list spans = []
    first = backends[searches[0].table]
    for i in range(count):
        spans.append((backends[searches[i].table], rows, rows + searches[i].count))
        rows += searches[i].count
        k = max(k, searches[i].k)
    cdef cnp.ndarray array = new_matrix(rows, first.dim, cnp.NPY_FLOAT32)
    memcpy(array.data, queries, cnp.PyArray_NBYTES(array))
    found = first._search_tables(spans, array, k)
    if found is None:
        return 0
    cdef cnp.ndarray distances = as_shaped(found[0], FLOAT64, (rows, k), "a backend's distances")
    cdef cnp.ndarray slots = as_shaped(found[1], INT64, (rows, k), "a backend's slots")
    cdef size_t at = 0, width
    for i in range(count):
        width = searches[i].k
        for row in range(searches[i].count):
            memcpy(searches[i].distances + row * width, <double*>distances.data + at, width * 8)
            memcpy(searches[i].slots + row * width, <int64_t*>slots.data + at, width * 8)
            at += k
    return 1


cdef int route_rows(
    Routes* routes, void* backend, const float* queries, size_t dim, TableSearch* whole,
    size_t begin, size_t end,
) except -1 nogil:
    cdef TableSearch part = whole[0]
    part.count = end - begin
    part.distances += begin * part.k
    part.slots += begin * part.k
    queries += begin * dim
    if routes.prefers_device(&part, 1):
        with gil:
            if search_together({part.table: <object>backend}, &part, 1, queries):
                return 0
    return routes.by_tree(part, queries, check_signals)


@cython.final
@cython.no_gc
cdef class Router:
    """Gives each of these empty tables a KD-tree, and routes their calls together.

    It replaces any earlier router of theirs, which must not be used again. Callers hold the lock
    of the table, or that of its memory.
    """

    def __cinit__(self, tables, size_t max_k):
        cdef LockedKeyStore keys
        self.keys = tuple(tables)
        self.routes = new Routes(max_k)
        for keys in self.keys:
            if len(keys):
                raise ValueError("tables must be empty")
            self.routes.add(keys.store[0], new_tree(keys.store))

    def __dealloc__(self):
        del self.routes

    cdef RoutedIndex* index(self, Py_ssize_t table) except NULL:
        if not 0 <= table < len(self.keys):
            raise IndexError(f"table must be in [0, {len(self.keys)}), got {table}")
        return &self.routes.index(table)

    def search(self, size_t table, backend, queries, k):
        """As `LockedKeyStore.search` on one table. Its `backend` makes the trips to the device."""
        cdef LockedKeyStore keys = self.keys[table]
        cdef size_t dim = keys.store.dim()
        cdef TableSearch whole
        whole.table, whole.k = table, as_count(k, "k", 1)
        cdef cnp.ndarray rows = as_keys(queries, dim, "queries")[0]
        whole.count = rows.shape[0]
        cdef tuple results = empty_results(whole.count, whole.k)
        whole.distances = <double*>(<cnp.ndarray>results[0]).data
        whole.slots = <int64_t*>(<cnp.ndarray>results[1]).data
        keys.lock.acquire()
        try:
            run_in_chunks(
                whole.count, queries_per_chunk(keys.store),
                is_brief(keys.store, whole.count, whole.k) and not self.index(table).tree_behind(),
                route_rows, self.routes, <void*>backend, <const float*>rows.data, dim, &whole,
            )
        finally:
            keys.lock.release()
        return results

    def take_changes(self, Py_ssize_t table):
        """As `LockedKeyStore.take_changes`, for the device. A table's changes are listed from then on."""
        cdef RoutedIndex* index = self.index(table)
        changes = listed_changes(
            (<LockedKeyStore>self.keys[table]).store,
            index.device_backlog().slots(),
            index.device_backlog().size(),
        )
        index.set_mirrored(True)
        return changes

    def backlogs(self, Py_ssize_t table):
        """How many changed slots are listed for the tree, and how many for the device."""
        cdef RoutedIndex* index = self.index(table)
        return index.tree_behind(), index.device_backlog().size()

    def device_took(self, double seconds):
        """Reports the cost of the call that the device has just answered."""
        self.routes.chooser().device_took(seconds)

    def assume_tree_costs(self, double pair_seconds, double write_seconds):
        """For tests: sets the trees' time for each pair of a query and a key, and for each write."""
        self.routes.chooser().assume_tree_costs(pair_seconds, write_seconds)

    def rest_device(self, double start_seconds):
        """Stops listing changes for the device, and asks it only once it would save this much."""
        cdef size_t table
        for table in range(<size_t>len(self.keys)):
            self.routes.index(table).set_mirrored(False)
        self.routes.chooser().set_start_cost(start_seconds)
