"""Binds the graph memory's edges, values and backups to one keyed LRU table."""

cimport cython
cimport numpy as cnp
from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t, uint8_t

from ecore._core.convert cimport BOOL, FLOAT64, INT64, as_column, new_matrix, new_vector
from ecore.episodic._bindings.tables cimport (
    KeyRows, KeyedTable, KeyedTables, Rows, Tables, as_actions
)
from ecore._core.runtime cimport share_runtime

cnp.import_array()
share_runtime()

cdef extern from "episodic/graph/graph_memory.hpp" namespace "ecore::episodic" nogil:
    cdef enum class Backup:
        maximum
        expected

    cdef cppclass EdgeLists:
        size_t size()

    cdef cppclass StateGraph:
        size_t pending()
        size_t nbytes()
        const EdgeLists& edges()
        void clear() except +

    cdef cppclass GraphSteps:
        Rows states, next_states
        const int64_t* actions
        const double* rewards
        const uint8_t* terminated

    cdef cppclass GraphReading:
        double* values
        double* counts
        uint8_t* open
        int64_t* handles

    cdef cppclass GraphReadOptions:
        size_t k
        double bandwidth, default_value
        bint pseudo_counts, touch

    cdef cppclass GraphMemory:
        GraphMemory(KeyedTables&, size_t num_actions, Backup, double gamma, double) except +
        StateGraph& graph()
        void add(const GraphSteps& steps, size_t budget, int64_t* handles) except +
        size_t remove(const int64_t* handles, size_t count) except +
        size_t sweep(size_t budget) except +
        void read(const Rows&, const GraphReadOptions&, const GraphReading&) except +
        void describe(const int64_t* states, size_t count, const GraphReading&)

cdef extern from "episodic/graph/graph_rows.hpp" namespace "ecore::episodic" nogil:
    size_t count_edges(const StateGraph&, const int64_t* states, size_t count)
    void export_edges(const StateGraph&, const int64_t*, size_t, int32_t*, double*) except +
    void export_passed(const StateGraph&, const int64_t* states, size_t count, double*)
    void import_states(StateGraph&, size_t count) except +
    void import_edges(StateGraph&, const int32_t*, const double*, size_t count) except +
    void import_values(StateGraph&, const int64_t*, size_t, const double*, const double*) except +

# No sum of such rewards can overflow, however long a cycle is swept.
cdef double REWARD_LIMIT = 1e100


cdef cnp.ndarray as_rewards(object rewards, Py_ssize_t count):
    cdef cnp.ndarray array = as_column(rewards, FLOAT64, count, "rewards", True)
    cdef const double* values = <const double*>array.data
    cdef Py_ssize_t i
    for i in range(count):
        if not fabs(values[i]) <= REWARD_LIMIT:
            raise ValueError(
                f"rewards must be finite and within ±1e100, got {values[i]} at index {i}"
            )
    return array


@cython.final
cdef class Graph:
    """The graph over an empty table's slots. The options come checked."""

    cdef GraphMemory* native
    cdef Tables tables
    cdef Py_ssize_t num_actions

    def __cinit__(
        self, Tables tables not None, Py_ssize_t num_actions, bint maximum, double gamma,
        double tolerance,
    ):
        self.tables = tables
        self.num_actions = num_actions
        cdef Backup backup = Backup.maximum if maximum else Backup.expected
        self.native = new GraphMemory(tables.native[0], num_actions, backup, gamma, tolerance)

    def __dealloc__(self):
        del self.native

    @property
    def num_edges(self):
        with self.tables._lock:
            return self.native.graph().edges().size()

    @property
    def pending(self):
        with self.tables._lock:
            return self.native.graph().pending()

    @property
    def nbytes(self):
        with self.tables._lock:
            return self.native.graph().nbytes()

    def add(self, keys, actions, rewards, next_keys, terminated, ids, next_ids, size_t budget):
        if (ids is None) != (next_ids is None):
            raise ValueError("ids and next_ids must be given together, got only one of them")
        cdef KeyRows batch = self.tables.batch(keys, None, ids)
        cdef Py_ssize_t count = batch.rows.count
        cdef cnp.ndarray chosen = as_actions(actions, self.num_actions, count)
        cdef cnp.ndarray paid = as_rewards(rewards, count)
        # A copy, as the flags say how many rows there are, and are read more than once.
        cdef cnp.ndarray ended = cnp.PyArray_Copy(
            as_column(terminated, BOOL, count, "terminated", True)
        )
        # A terminal step's next key is not stored, and callers often leave it zero.
        cdef cnp.ndarray targets = self.tables.as_keys(next_keys, "next_keys", ended)[0]
        if targets.shape[0] != count:
            raise ValueError(f"next_keys must have {count} rows, like keys, got {targets.shape[0]}")
        cdef cnp.ndarray target_ids

        cdef GraphSteps steps
        steps.states = batch.rows
        steps.next_states.keys = <const float*>targets.data
        if next_ids is not None:
            target_ids = as_column(next_ids, INT64, count, "next_ids")
            steps.next_states.ids = <const int64_t*>target_ids.data
        steps.actions = <const int64_t*>chosen.data
        steps.rewards = <const double*>paid.data
        steps.terminated = <const uint8_t*>ended.data

        cdef cnp.ndarray handles = new_vector(count, cnp.NPY_INT64)
        with self.tables._lock, nogil:
            self.native.add(steps, budget, <int64_t*>handles.data)
        return handles[0] if batch.single else handles

    def remove(self, handles):
        cdef cnp.ndarray given = self.tables.checked(handles)
        cdef size_t removed = 0, count = given.shape[0]
        with self.tables._lock, nogil:
            removed = self.native.remove(<const int64_t*>given.data, count)
        return removed

    def sweep(self, size_t budget):
        cdef size_t done = 0
        with self.tables._lock, nogil:
            done = self.native.sweep(budget)
        return done

    cdef tuple new_reading(self, Py_ssize_t count, GraphReading* reading):
        cdef cnp.ndarray values = new_matrix(count, self.num_actions, cnp.NPY_FLOAT64)
        cdef cnp.ndarray counts = new_matrix(count, self.num_actions, cnp.NPY_FLOAT64)
        cdef cnp.ndarray is_open = new_matrix(count, self.num_actions, cnp.NPY_BOOL)
        cdef cnp.ndarray handles = new_vector(count, cnp.NPY_INT64)
        reading.values = <double*>values.data
        reading.counts = <double*>counts.data
        reading.open = <uint8_t*>is_open.data
        reading.handles = <int64_t*>handles.data
        return values, counts, is_open, handles

    def read(
        self, keys, ids, size_t k, double bandwidth, bint pseudo_counts, bint touch, double default
    ):
        """(values, counts, open, handles). A k of 0 reads matches only."""
        cdef KeyRows batch = self.tables.batch(keys, None, ids)
        cdef GraphReadOptions options
        options.k = k
        options.bandwidth = bandwidth
        options.default_value = default
        options.pseudo_counts = pseudo_counts
        options.touch = touch
        cdef GraphReading reading
        arrays = self.new_reading(batch.rows.count, &reading)
        with self.tables._lock, nogil:
            self.native.read(batch.rows, options, reading)
        return tuple([array[0] for array in arrays]) if batch.single else arrays

    def describe(self, handles):
        """The same four arrays, for what these states know themselves."""
        cdef GraphReading reading
        cdef cnp.ndarray slots
        with self.tables._lock:
            slots = self.tables.field("slot", self.tables.checked(handles))
            arrays = self.new_reading(slots.shape[0], &reading)
            with nogil:
                self.native.describe(<const int64_t*>slots.data, slots.shape[0], reading)
        return arrays

    def passed_values(self, handles):
        cdef cnp.ndarray slots, passed
        with self.tables._lock:
            slots = self.tables.field("slot", self.tables.checked(handles))
            passed = new_vector(slots.shape[0], cnp.NPY_FLOAT64)
            export_passed(
                self.native.graph(), <const int64_t*>slots.data, slots.shape[0],
                <double*>passed.data,
            )
        return passed

    cpdef tuple edges(self, handles):
        """The links (e, 4) and tallies (e, 2) of the edges that leave these states."""
        cdef cnp.ndarray slots, links, tallies
        cdef size_t count
        with self.tables._lock:
            slots = self.tables.field("slot", self.tables.checked(handles))
            count = count_edges(self.native.graph(), <const int64_t*>slots.data, slots.shape[0])
            links = new_matrix(count, 4, cnp.NPY_INT32)
            tallies = new_matrix(count, 2, cnp.NPY_FLOAT64)
            with nogil:
                export_edges(
                    self.native.graph(), <const int64_t*>slots.data, slots.shape[0],
                    <int32_t*>links.data, <double*>tallies.data,
                )
        return links, tallies

    def edge_columns(self, handles):
        """The same edges, as `GraphMemory.edges` gives them."""
        cdef cnp.ndarray links, tallies, sources, actions, targets, counts, rewards
        cdef KeyedTable* table = &self.tables.native.table(0)
        cdef const int32_t* link
        cdef Py_ssize_t i, count
        with self.tables._lock:
            links, tallies = self.edges(handles)
            count = links.shape[0]
            sources, actions = new_vector(count, cnp.NPY_INT64), new_vector(count, cnp.NPY_INT64)
            targets, counts = new_vector(count, cnp.NPY_INT64), new_vector(count, cnp.NPY_INT64)
            rewards = new_vector(count, cnp.NPY_FLOAT64)
            for i in range(count):
                link = <const int32_t*>links.data + 4 * i
                (<int64_t*>sources.data)[i] = table.handle(link[0])
                (<int64_t*>actions.data)[i] = link[1]
                (<int64_t*>targets.data)[i] = -1 if link[2] < 0 else table.handle(link[2])
                (<int64_t*>counts.data)[i] = <int64_t>(<const double*>tallies.data)[2 * i]
                (<double*>rewards.data)[i] = (<const double*>tallies.data)[2 * i + 1]
        return dict(source=sources, action=actions, target=targets, count=counts, reward=rewards)

    def clear(self):
        with self.tables._lock, nogil:
            self.tables.native.clear()
            self.native.graph().clear()

    # Loading calls these three in turn, on a memory that no other thread can see yet. It checks
    # the arrays' shapes, and the native code their contents.

    def restore_states(self):
        import_states(self.native.graph(), self.tables.native.table(0).extent())

    def restore_edges(self, const int32_t[:, ::1] links, const double[:, ::1] tallies):
        import_edges(self.native.graph(), &links[0, 0], &tallies[0, 0], links.shape[0])

    def restore_values(
        self, const int64_t[::1] slots, const double[:, ::1] values, const double[::1] passed
    ):
        import_values(self.native.graph(), &slots[0], values.shape[0], &values[0, 0], &passed[0])
