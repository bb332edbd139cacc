"""Keyed LRU tables over any backend: the part that all episodic memories share."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from ecore._core.convert cimport (
    FLOAT64, INT64, as_column, as_handles, as_indices, as_keys, as_shaped, is_clean, new_matrix,
    new_vector,
)
from ecore.backends._key_store cimport Filter, KeyStore, LockedKeyStore, unit_keys
from ecore.backends._router cimport Router, search_together
from ecore._core.runtime cimport check_signals, share_runtime

import numpy as np

from ecore._core.convert import listed

cnp.import_array()
share_runtime()

cdef extern from "base/random.hpp" namespace "ecore" nogil:
    cdef cppclass Random:
        uint64_t[4] state

cdef extern from "episodic/entries.hpp" namespace "ecore::episodic" nogil:
    cdef enum class EntryField:
        table
        slot
        generation
        id

    void copy_field(const KeyedTables&, EntryField, const int64_t*, size_t, int64_t*) except +
    void copy_keys(const KeyedTables&, const int64_t*, size_t, float*) except +
    void find_matches(KeyedTables&, const Rows&, int64_t*) except +
    void list_holes(const KeyedTable&, int32_t*, int64_t*)
    void list_oldest_first(const KeyedTable&, int64_t*)
    void list_numbered(const KeyedTables&, size_t, size_t, int64_t*) except +
    size_t touch_all(KeyedTables&, const int64_t*, size_t)
    size_t move_keys(KeyedTables&, const int64_t*, size_t, const float*) except +
    void restore_rows(KeyedTables&, const int64_t* sizes, const Rows&, const int64_t*) except +
    void list_lru_order(const KeyedTables&, int32_t*) except +
    void restore_lru_order(KeyedTables&, const int32_t*) except +
    void draw_uniform(const KeyedTables&, Random&, size_t, int64_t*) except +
    void draw_balanced(const KeyedTables&, Random&, size_t, int64_t*) except +

# An entry's action is the number of its table.
cdef dict FIELDS = {
    "action": <int>EntryField.table,
    "slot": <int>EntryField.slot,
    "generation": <int>EntryField.generation,
    "id": <int>EntryField.id,
}


cdef inline int64_t* integers(cnp.ndarray array) noexcept nogil:
    return <int64_t*>cnp.PyArray_DATA(array)


cdef cnp.ndarray as_actions(object actions, Py_ssize_t limit, Py_ssize_t count):
    """One action in [0, limit) per row. It is a copy, so no thread can change it once checked."""
    cdef cnp.ndarray given
    given, one_for_all = as_indices(actions, None, "actions")
    if not one_for_all and given.shape[0] != count:
        raise ValueError(f"actions must be one action or {count} of them, got {given.shape[0]}")
    given = as_indices(cnp.PyArray_Copy(given), limit, "actions")[0]
    return given if given.shape[0] == count else given.repeat(count)


cdef int search_backends(
    void* owner, const TableSearch* searches, size_t count, const float* queries
) except -1 with gil:
    cdef Tables tables = <Tables>owner
    if tables.backends[0]._shares_trips and searches.filter.mask == NULL:
        return search_together(tables.backends, searches, count, queries)
    cdef size_t i
    for i in range(count):
        search_alone(tables, &searches[i], queries)
        queries += searches[i].count * tables.dim
    return 1


cdef cnp.ndarray copy_of_mask(const Filter* filter):
    cdef cnp.ndarray mask = new_vector(filter.length, cnp.NPY_BOOL)
    memcpy(mask.data, filter.mask, filter.length)
    return mask


cdef int search_alone(Tables tables, const TableSearch* search, const float* queries) except -1:
    cdef tuple shape = (search.count, search.k)
    cdef cnp.ndarray array = new_matrix(search.count, tables.dim, cnp.NPY_FLOAT32)
    memcpy(array.data, queries, cnp.PyArray_NBYTES(array))
    backend = tables.backends[search.table]
    if search.filter.mask == NULL:
        found_distances, found_slots = backend.search(array, search.k)
    else:
        mask = copy_of_mask(&search.filter)
        found_distances, found_slots = backend._search_allowed(array, search.k, mask)
    array = as_shaped(found_distances, FLOAT64, shape, "a backend's distances")
    memcpy(search.distances, array.data, cnp.PyArray_NBYTES(array))
    array = as_shaped(found_slots, INT64, shape, "a backend's slots")
    memcpy(search.slots, array.data, cnp.PyArray_NBYTES(array))
    return 0


@cython.final
@cython.no_gc
cdef class KeyRows:
    """Checked rows for the engine, with the arrays that they point into."""


@cython.final
cdef class Tables:
    """One keyed LRU table over each of these empty backends, and the lock of their memory."""

    def __cinit__(self, backends, double threshold, bint is_cosine, bint matches):
        self.is_cosine = is_cosine
        self.backends = tuple(backends)
        self.num_tables = len(self.backends)
        self.capacity = self.backends[0].capacity
        self.dim = self.backends[0].dim
        self._lock = Lock()
        cdef vector[KeyStore*] stores
        for backend in self.backends:
            stores.push_back((<LockedKeyStore?>backend._keys).store)
        cdef Host host
        host.context = <void*>self
        host.search = search_backends
        host.check_signals = check_signals
        host.routes = NULL
        self.router = self.backends[0]._router
        if self.router is not None:
            host.routes = (<Router?>self.router).routes
        self.native = new KeyedTables(stores, threshold, matches, host)

    def __dealloc__(self):
        del self.native

    cdef tuple as_keys(self, object keys, str name, cnp.ndarray unused=None):
        """Keys as they enter the memory. The rows that `unused` flags may be zero under cosine."""
        cdef tuple given = as_keys(keys, self.dim, name)
        return (unit_keys(given[0], name, given[1], unused), given[1]) if self.is_cosine else given

    def as_stored(self, keys, str name):
        """(m, dim) keys, or one (dim,) key, as the memory would store them."""
        rows, single = self.as_keys(keys, name)
        return rows[0] if single else rows

    cdef KeyRows batch(self, object keys, object tables, object ids):
        cdef KeyRows batch = KeyRows.__new__(KeyRows)
        batch._keys, batch.single = self.as_keys(keys, "keys")
        batch.rows.keys = <const float*>batch._keys.data
        batch.rows.count = batch._keys.shape[0]
        return self.addressed(batch, tables, ids)

    cdef KeyRows batch_to_match(self, object keys, object tables, object ids):
        """As `batch`, for a call that only matches, and so needs no keys where it has ids."""
        if keys is not None:
            return self.batch(keys, tables, ids)
        if ids is None:
            raise TypeError("keys or ids are required, got neither")
        cdef KeyRows batch = KeyRows.__new__(KeyRows)
        ids, batch.single = as_indices(ids, None, "ids")
        batch.rows.count = len(ids)
        return self.addressed(batch, tables, ids)

    cdef KeyRows addressed(self, KeyRows batch, object tables, object ids):
        """Gives each row its table and its id."""
        if type(tables) is int and 0 <= tables < self.num_tables:
            batch.rows.table = tables
        elif tables is not None:
            batch._tables = as_actions(tables, self.num_tables, batch.rows.count)
            batch.rows.tables = integers(batch._tables)
        elif self.num_tables > 1:
            raise ValueError(f"actions are required, as this memory has {self.num_tables}")
        if ids is not None:
            batch._ids = as_column(listed(ids), INT64, batch.rows.count, "ids")
            batch.rows.ids = integers(batch._ids)
        return batch

    cdef cnp.ndarray checked(self, object handles):
        if is_clean(handles, INT64) and (<cnp.ndarray>handles).ndim == 1:
            return handles
        return as_handles(handles, self.largest_handle, "handles")[0]

    cdef tuple with_shape(self, object handles):
        """As `as_handles`."""
        if is_clean(handles, INT64) and (<cnp.ndarray>handles).ndim == 1:
            return handles, ((<cnp.ndarray>handles).shape[0],)
        return as_handles(handles, self.largest_handle, "handles")

    def largest_handle(self):
        """The greatest handle that was ever issued, or -1."""
        with self._lock:
            return max([self.native.table(t).largest_handle() for t in range(self.num_tables)])

    def __len__(self):
        self._lock.acquire()
        cdef size_t size = self.native.size()
        self._lock.release()
        return size

    @property
    def has_ids(self):
        with self._lock:
            return self.native.has_ids()

    @property
    def nbytes(self):
        with self._lock:
            return self.native.nbytes() + sum([backend.nbytes for backend in self.backends])

    def sizes(self):
        """The number of entries in each table."""
        cdef cnp.ndarray sizes = new_vector(self.num_tables, cnp.NPY_INT64)
        cdef Py_ssize_t table
        with self._lock:
            for table in range(self.num_tables):
                integers(sizes)[table] = self.native.table(table).size()
        return sizes

    def handles(self, table=None):
        """One table's handles, or each table's in turn, the least recently used first."""
        cdef size_t t, first = 0, end = self.num_tables
        if table is not None:
            first = integers(as_actions(table, self.num_tables, 1))[0]
            end = first + 1
        cdef cnp.ndarray handles
        cdef int64_t* out
        with self._lock:
            handles = new_vector(
                self.native.size() if table is None else self.native.table(first).size(),
                cnp.NPY_INT64,
            )
            out = integers(handles)
            with nogil:
                for t in range(first, end):
                    list_oldest_first(self.native.table(t), out)
                    out += self.native.table(t).size()
        return handles

    def lru_order(self):
        """The same order for all tables, with each entry as its rank in its table."""
        cdef cnp.ndarray ranks
        with self._lock:
            ranks = new_vector(self.native.size(), cnp.NPY_INT32)
            with nogil:
                list_lru_order(self.native[0], <int32_t*>ranks.data)
        return ranks

    def handles_at(self, table, slots):
        """The handles of one table's slots. Raises IndexError for an empty slot."""
        cdef KeyedTable* chosen
        cdef cnp.ndarray handles
        cdef Py_ssize_t i
        with self._lock:
            chosen = &self.native.table(integers(as_actions(table, self.num_tables, 1))[0])
            handles = as_indices(slots, chosen.extent(), "slots")[0].copy()
            for i in range(handles.shape[0]):
                if not chosen.live(integers(handles)[i]):
                    raise IndexError(f"slots must hold entries, but {handles[i]} is empty")
                integers(handles)[i] = chosen.handle(integers(handles)[i])
        return handles

    def find(self, keys, actions, ids):
        """The matches' handles, or -1. This is not a use."""
        cdef KeyRows batch = self.batch_to_match(keys, actions, ids)
        cdef cnp.ndarray handles = new_vector(batch.rows.count, cnp.NPY_INT64)
        with self._lock, nogil:
            find_matches(self.native[0], batch.rows, integers(handles))
        return handles[0] if batch.single else handles

    def hole_counts(self):
        """The number of slots in each table that removals have left empty."""
        cdef cnp.ndarray counts = new_vector(self.num_tables, cnp.NPY_INT64)
        cdef Py_ssize_t t
        with self._lock:
            for t in range(self.num_tables):
                integers(counts)[t] = self.native.table(t).extent() - self.native.table(t).size()
        return counts

    def holes(self, table):
        """One table's holes in the order of their reuse, and the generation that each last had."""
        cdef KeyedTable* chosen
        cdef cnp.ndarray holes, generations
        with self._lock:
            chosen = &self.native.table(integers(as_actions(table, self.num_tables, 1))[0])
            holes = new_vector(chosen.extent() - chosen.size(), cnp.NPY_INT32)
            generations = new_vector(holes.shape[0], cnp.NPY_INT64)
            list_holes(chosen[0], <int32_t*>holes.data, integers(generations))
        return holes, generations

    def numbered(self, size_t start, size_t stop):
        """The handles of entries `start` to `stop`, counted table by table in slot order."""
        cdef cnp.ndarray handles
        with self._lock:
            stop = min(stop, self.native.size())
            handles = new_vector(stop - min(start, stop), cnp.NPY_INT64)
            list_numbered(self.native[0], start, handles.shape[0], integers(handles))
        return handles

    def draw(self, uint64_t[::1] random_state, Py_ssize_t count, bint balanced):
        """Handles drawn with replacement. Advances the four words of `random_state` in place."""
        cdef cnp.ndarray handles = new_vector(count, cnp.NPY_INT64)
        cdef Random random
        with self._lock:
            if self.native.size() == 0:
                raise ValueError("there are no keys to sample: the memory is empty")
            memcpy(random.state, &random_state[0], sizeof(random.state))
            if balanced:
                draw_balanced(self.native[0], random, count, integers(handles))
            else:
                draw_uniform(self.native[0], random, count, integers(handles))
            memcpy(&random_state[0], random.state, sizeof(random.state))
        return handles

    cpdef cnp.ndarray field(self, str name, handles):
        """The entries' "key", or one of FIELDS. A stale handle raises IndexError."""
        if name == "key":
            return self.keys(handles)
        cdef EntryField field = <EntryField><int>FIELDS[name]
        cdef cnp.ndarray given = self.checked(handles)
        cdef cnp.ndarray column = new_vector(given.shape[0], cnp.NPY_INT64)
        self._lock.acquire()
        try:
            copy_field(self.native[0], field, integers(given), given.shape[0], integers(column))
        finally:
            self._lock.release()
        return column

    cpdef cnp.ndarray keys(self, handles):
        cdef cnp.ndarray given = self.checked(handles)
        cdef size_t count = given.shape[0]
        cdef cnp.ndarray keys = new_matrix(count, self.dim, cnp.NPY_FLOAT32)
        with self._lock, nogil:
            copy_keys(self.native[0], integers(given), count, <float*>keys.data)
        return keys

    def touch(self, handles):
        """Uses the entries in this order, and returns how many were live."""
        cdef cnp.ndarray given = self.checked(handles)
        with self._lock:
            return touch_all(self.native[0], integers(given), given.shape[0])

    def move_keys(self, handles, keys):
        """Replaces keys in place, which is not a use. Returns how many handles were live."""
        cdef cnp.ndarray given = self.checked(handles)
        cdef cnp.ndarray moved = self.as_keys(keys, "keys")[0]
        cdef size_t live = 0, count = given.shape[0]
        if moved.shape[0] != given.shape[0]:
            raise ValueError(f"keys must have {count} rows, one per handle, got {moved.shape[0]}")
        with self._lock, nogil:
            live = move_keys(self.native[0], integers(given), count, <const float*>moved.data)
        return live

    def clear(self, table=None):
        """Empties one table, or all. The caller empties its own columns, under the same lock."""
        with self._lock:
            if table is None:
                self.native.clear()
            else:
                self.native.clear(integers(as_actions(table, self.num_tables, 1))[0])

    def first_generations(self):
        """The generation that each table's unused slots start with."""
        with self._lock:
            return [self.native.table(t).first_generation() for t in range(self.num_tables)]

    def restore_first_generations(self, generations):
        cdef cnp.ndarray given = as_column(generations, INT64, self.num_tables, "generations")
        cdef Py_ssize_t table
        with self._lock:
            for table in range(self.num_tables):
                self.native.table(table).set_first_generation(integers(given)[table])

    def restore_holes(
        self, size_t table, size_t size, const int32_t[::1] holes, const int64_t[::1] generations
    ):
        """Readies an empty table for `size` saved entries, among these checked holes."""
        with self._lock:
            self.native.table(table).restore_holes(size, &holes[0], &generations[0], len(holes))

    def start_restoring(self, const int64_t[::1] sizes, bint with_ids):
        """Makes room for this many saved entries in each table."""
        cdef Py_ssize_t table
        with self._lock:
            for table in range(self.num_tables):
                self.native.table(table).start_restoring(sizes[table], with_ids)

    def restore_rows(self, const int64_t[::1] sizes, keys, ids, generations):
        """Inserts the next of those entries."""
        cdef KeyRows batch = self.batch(keys, 0, ids)
        cdef cnp.ndarray given = as_column(generations, INT64, batch.rows.count, "generations")
        cdef const int64_t* wanted = &sizes[0]
        with self._lock, nogil:
            restore_rows(self.native[0], wanted, batch.rows, integers(given))

    def restore_lru_order(self, cnp.ndarray ranks):
        """Takes what `lru_order` gave. Raises ValueError unless it lists each entry once."""
        with self._lock:
            ranks = as_column(ranks, np.dtype(np.int32), self.native.size(), "an LRU order")
            with nogil:
                restore_lru_order(self.native[0], <const int32_t*>ranks.data)
