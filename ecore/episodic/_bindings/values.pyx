"""Values, counts, flags, payloads and extras over keyed LRU tables."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libcpp.vector cimport vector

from ecore._core.convert cimport (
    BOOL, FLOAT64, INT64, as_array, as_column, as_handles, as_shaped, is_set, new_matrix,
    new_vector, require_finite,
)
from ecore._fields.entries cimport BlobId, BlobStore, read_entries
from ecore._fields.splitting cimport split
from ecore.episodic._bindings.columns cimport Column, ColumnInput, ColumnInputs, Inputs
from ecore.episodic._bindings.tables cimport (
    Kernel, KernelKind, KeyedTables, KeyRows, Rows, Tables, as_actions
)
from ecore._core.runtime cimport share_runtime

import numpy as np

from ecore._core.checks import require_fit
from ecore._fields import Ragged

cnp.import_array()
share_runtime()

cdef extern from "episodic/gradient_step.hpp" namespace "ecore::episodic" nogil:
    cdef enum:
        kValueColumn, kInternalColumn, kCountColumn, kFlagsColumn, kFirstUserColumn

    cdef enum class Update:
        step

    cdef cppclass ValueRules:
        Update update
        double step, internal_step, empty_value
        size_t num_flags, k
        vector[size_t] user_widths, blob_columns
        Kernel kernel
        bint match_suffices, payload_follows_max

    cdef cppclass Restriction:
        double radius
        bint has_among, per_row
        const int64_t* among
        size_t count

    cdef cppclass WrittenValues:
        const double* values
        const double* internals
        const int64_t* flagged
        ColumnInputs user_columns

    cdef cppclass ValueOutputs:
        double* values
        double* counts
        uint8_t* matched
        double* flags

    cdef cppclass NeighborLists:
        double* distances
        int64_t* handles
        float* keys
        double* values
        uint8_t* payloads

    cdef cppclass ValueMemory:
        ValueMemory(KeyedTables& tables, const ValueRules& rules) except +
        size_t nbytes()
        void clear() except +
        void write(const Rows&, const WrittenValues&, bint merge, int64_t* handles) except +
        void lookup(const Rows&, bint touch, const ValueOutputs&) except +
        void estimate(const Rows&, bint touch, const ValueOutputs&) except +
        void query(const Rows&, size_t k, const Restriction&, bint, const NeighborLists&) except +
        size_t remove(const int64_t* handles, size_t count) except +
        const BlobStore& blobs()
        void gather(size_t column, const int64_t* handles, size_t count, uint8_t* out) except +
        size_t scatter(const int64_t* handles, size_t count, ColumnInputs) except +

    size_t descend(
        ValueMemory&, const int64_t*, size_t, const double*, const double*, double rate, bint unit
    ) except +

# In the order of the native enums.
UPDATES = ("max", "mean", "replace")
KERNELS = ("uniform", "inverse", "softmax")

cdef object BYTES = Ragged((), "uint8")


cdef inline void* data_or_null(cnp.ndarray array) noexcept:
    return NULL if array is None else array.data


cdef ValueOutputs readings(
    cnp.ndarray values, cnp.ndarray counts, cnp.ndarray flags, cnp.ndarray matched
) noexcept:
    cdef ValueOutputs out
    out.values = <double*>data_or_null(values)
    out.counts = <double*>data_or_null(counts)
    out.flags = <double*>data_or_null(flags)
    out.matched = <uint8_t*>data_or_null(matched)
    return out


cdef cnp.ndarray as_values(object values, Py_ssize_t count, str name):
    return require_finite(as_column(values, FLOAT64, count, name, True), name)


cpdef cnp.ndarray one_for_each(object values, tuple shape, str name):
    """Finite float64 numbers of this shape. One scalar serves for all."""
    cdef cnp.ndarray array = require_finite(as_array(values, FLOAT64, name), name)
    return np.full(shape, array) if array.ndim == 0 else as_shaped(array, FLOAT64, shape, name)


cdef tuple unbatched(tuple arrays, bint single):
    return tuple([None if a is None else a[0] for a in arrays]) if single else arrays


@cython.final
cdef class Values:
    """The columns of a value memory, and its calls. The options come checked."""

    cdef ValueMemory* native
    cdef Tables tables
    cdef ValueRules rules
    #: Each Column in use, by the name of its array in a file.
    cdef readonly dict columns
    cdef Column payload  # None if there are no payloads.
    cdef object extras  # Their declaration with their columns' names for leaves, or None.
    cdef dict extras_kinds

    def __cinit__(
        self, Tables tables not None, *, k, update, kernel, delta, default, bandwidth=1.0,
        internal_step=0.0, num_flags=0, payload=None, extras=None, match_suffices=True,
        payload_follows_max=False,
    ):
        """`payload` is what a Column takes as its `kind`, and `extras` is an Extras."""
        self.tables, self.columns = tables, {}
        self.columns["value"] = Column(kValueColumn, (FLOAT64, ()))
        self.columns["count"] = Column(kCountColumn, (INT64, ()))
        if internal_step:
            self.columns["internal"] = Column(kInternalColumn, (FLOAT64, ()))
        if num_flags:
            self.columns["best_actions"] = Column(kFlagsColumn, (BOOL, (num_flags,)))
        if payload is not None:
            self.payload = self._add_user_column("payload", payload)
        if extras is not None:
            self.extras, self.extras_kinds = extras.tree, extras.kinds
            for name, kind in extras.kinds.items():
                self._add_user_column(name, kind)
        if update in UPDATES:
            self.rules.update = <Update><int>UPDATES.index(update)
        else:
            self.rules.update = Update.step
            self.rules.step = update
        self.rules.internal_step = internal_step
        self.rules.num_flags = num_flags
        self.rules.kernel.kind = <KernelKind><int>KERNELS.index(kernel)
        self.rules.kernel.delta = delta
        self.rules.kernel.bandwidth = bandwidth
        self.rules.k = k
        self.rules.empty_value = default
        self.rules.match_suffices = match_suffices
        self.rules.payload_follows_max = payload_follows_max
        self.native = new ValueMemory(tables.native[0], self.rules)

    cdef Column _add_user_column(self, str name, object kind):
        cdef Column column = Column(kFirstUserColumn + self.rules.user_widths.size(), kind)
        self.rules.user_widths.push_back(column.width)
        if column.holds_blobs:
            self.rules.blob_columns.push_back(column.number)
        self.columns[name] = column
        return column

    def __dealloc__(self):
        del self.native

    @property
    def nbytes(self):
        with self.tables._lock:
            return self.native.nbytes()

    def clear(self):
        with self.tables._lock:
            self.native.clear()

    def write(
        self, keys, values, actions, ids, merge, internals=None, payloads=None, extras=None,
        stored=None,
    ):
        """With flags, `actions` names the flag to set, and not a table.

        The list `stored` gets the handles of the rows that were completed, even if the rest fail.
        """
        cdef KeyRows batch = self.tables.batch(keys, None if self.rules.num_flags else actions, ids)
        cdef Py_ssize_t count = batch.rows.count
        cdef bint merging = is_set(merge, "merge")
        flagged = None
        if self.rules.internal_step:
            values = as_values(values, count, "external")
            internals = as_values(internals, count, "internal")
        else:
            values, internals = as_values(values, count, "values"), None
        if self.rules.num_flags:
            if actions is None:
                raise ValueError("actions are required, as this memory keeps best_actions")
            flagged = as_actions(actions, self.rules.num_flags, count)

        cdef WrittenValues written
        written.values = <const double*>data_or_null(values)
        written.internals = <const double*>data_or_null(internals)
        written.flagged = <const int64_t*>data_or_null(flagged)
        cdef Inputs inputs
        if self.rules.user_widths.size() or payloads is not None or extras is not None:
            inputs = Inputs.__new__(Inputs)
            self._take_payloads(inputs, payloads, count)
            self._take_extras(inputs, extras, () if batch.single else (count,), False)
            written.user_columns = inputs.native()
        cdef cnp.ndarray handles = new_vector(count, cnp.NPY_INT64)
        if stored is not None:
            handles.fill(-1)
        try:
            with self.tables._lock, nogil:
                self.native.write(batch.rows, written, merging, <int64_t*>handles.data)
        finally:
            if stored is not None:
                stored.extend(handles[handles >= 0].tolist())
        return handles[0] if batch.single else handles

    cdef int _take_payloads(self, Inputs inputs, object payloads, Py_ssize_t count) except -1:
        if self.payload is None:
            if payloads is not None:
                raise ValueError("payloads must be None: no payload_shape or payload_dtype is set")
            return 0
        if payloads is None:
            kind = self.payload.kind
            each = kind.__name__ if self.payload.holds_blobs else f"{kind[0]} of shape {kind[1]}"
            raise ValueError(f"payloads are required: {each} for each key")
        return inputs.take(self.payload, payloads, (count,), "payloads")

    cdef int _take_extras(self, Inputs inputs, object extras, tuple shape, bint is_edit) except -1:
        """An edit may leave extras out, and may give one value for all entries."""
        cdef Column column
        if self.extras is None:
            if extras is not None:
                raise ValueError("extras must be None: this memory was built without extras=")
            return 0
        if extras is None:
            raise ValueError("extras are required, as this memory was built with extras=")
        parts = split(self.extras, self.extras_kinds, extras, "extras", len(shape) > 0, is_edit)
        for leaf, value, name in parts:
            column = self.columns[leaf]
            if is_edit:
                value = column.repeated(value, shape, name)
            inputs.take(column, value, shape, name)
        return 0

    def remove(self, handles):
        cdef cnp.ndarray given = self.tables.checked(handles)
        cdef size_t removed = 0, count = given.shape[0]
        with self.tables._lock, nogil:
            removed = self.native.remove(<const int64_t*>given.data, count)
        return removed

    def lookup(self, keys, actions, ids, touch):
        """Values, with NaN for a miss."""
        cdef KeyRows batch = self.tables.batch_to_match(keys, actions, ids)
        values = new_vector(batch.rows.count, cnp.NPY_FLOAT64)
        self._lookup(batch, is_set(touch, "touch"), readings(values, None, None, None))
        return values[0] if batch.single else values

    def lookup_counts(self, keys, actions, ids, touch):
        """Values and counts, with NaN and 0 for a miss."""
        cdef KeyRows batch = self.tables.batch_to_match(keys, actions, ids)
        values = new_vector(batch.rows.count, cnp.NPY_FLOAT64)
        counts = new_vector(batch.rows.count, cnp.NPY_FLOAT64)
        self._lookup(batch, is_set(touch, "touch"), readings(values, counts, None, None))
        return unbatched((values, counts), batch.single)

    cdef void _lookup(self, KeyRows batch, bint touch, ValueOutputs out):
        with self.tables._lock, nogil:
            self.native.lookup(batch.rows, touch, out)

    def estimate(self, keys, ids, touch):
        """Values, for every table."""
        cdef KeyRows batch = self.tables.batch(keys, 0, ids)
        values = new_matrix(batch.rows.count, self.tables.num_tables, cnp.NPY_FLOAT64)
        self._estimate(batch, is_set(touch, "touch"), readings(values, None, None, None))
        return values[0] if batch.single else values

    def read(self, keys, ids, touch):
        """Values, counts, flags (or None) and whether the key matched, for every table."""
        cdef KeyRows batch = self.tables.batch(keys, 0, ids)
        cdef Py_ssize_t count = batch.rows.count, width = self.tables.num_tables
        values = new_matrix(count, width, cnp.NPY_FLOAT64)
        counts = new_matrix(count, width, cnp.NPY_FLOAT64)
        matched = new_matrix(count, width, cnp.NPY_BOOL)
        flags = None
        if self.rules.num_flags:
            flags = new_matrix(count, width * self.rules.num_flags, cnp.NPY_FLOAT64)
        self._estimate(batch, is_set(touch, "touch"), readings(values, counts, flags, matched))
        return unbatched((values, counts, flags, matched), batch.single)

    cdef void _estimate(self, KeyRows batch, bint touch, ValueOutputs out):
        with self.tables._lock, nogil:
            self.native.estimate(batch.rows, touch, out)

    def query(self, keys, actions, Py_ssize_t k, touch, radius=None, among=None, with_payloads=True):
        """Squared distances, handles, keys, values and payloads (or None), nearest first."""
        cdef KeyRows batch = self.tables.batch(keys, actions, None)
        cdef bint touching = is_set(touch, "touch")
        cdef Restriction restriction
        if radius is not None:
            restriction.radius = radius
        if among is not None:
            among, shape = as_handles(among, self.tables.largest_handle, "among")
            if len(shape) > 2 or (len(shape) == 2 and shape[0] != batch.rows.count):
                raise ValueError(
                    f"among must have shape (n,) for all keys, or ({batch.rows.count}, n) with a "
                    f"row for each, got {shape}: pass among.ravel() to let every key search them all"
                )
            restriction.has_among, restriction.per_row = True, len(shape) == 2
            restriction.count = shape[1] if len(shape) == 2 else len(among)
            restriction.among = <const int64_t*>data_or_null(among)
        cdef Py_ssize_t count = batch.rows.count
        cdef Column payload = self.payload if with_payloads else None
        cdef size_t payload_bytes = 0 if payload is None else payload.width
        cdef double place_bytes = 24 + 4 * self.tables.dim + payload_bytes
        if place_bytes * count * k > 1e8:  # Lesser results are spared the check's cost.
            what = f"the result for {count:,} keys and k={k:,}"
            require_fit(int(place_bytes * count * k), what, "lower k, or query fewer keys at once")
        found_keys = np.empty((count, k, self.tables.dim), np.float32)
        distances = new_matrix(count, k, cnp.NPY_FLOAT64)
        handles = new_matrix(count, k, cnp.NPY_INT64)
        values = new_matrix(count, k, cnp.NPY_FLOAT64)
        payloads = None if payload is None else payload.empty((count, k))
        cdef NeighborLists out
        out.distances = <double*>data_or_null(distances)
        out.handles = <int64_t*>data_or_null(handles)
        out.keys = <float*>data_or_null(found_keys)
        out.values = <double*>data_or_null(values)
        out.payloads = <uint8_t*>data_or_null(payloads)
        cdef uint64_t frees
        with self.tables._lock:
            frees = self.native.blobs().frees()
            with nogil:
                self.native.query(batch.rows, k, restriction, touching, out)
            if payload is not None and payload.holds_blobs:
                payloads = payload.read(&self.native.blobs(), payloads, frees)
        return unbatched((distances, handles, found_keys, values, payloads), batch.single)

    cdef cnp.ndarray _rows(self, Column column, cnp.ndarray handles, tuple shape):
        """The rows as they are stored. The caller holds the lock."""
        cdef size_t count = handles.shape[0]
        cdef cnp.ndarray rows = column.empty(shape)
        with nogil:
            self.native.gather(
                column.number, <const int64_t*>handles.data, count, <uint8_t*>rows.data
            )
        return rows

    cdef object _read(self, Column column, cnp.ndarray handles, tuple shape):
        """The values as a user gets them. The caller holds the lock."""
        cdef uint64_t frees = self.native.blobs().frees()
        rows = self._rows(column, handles, shape)
        return column.read(&self.native.blobs(), rows, frees) if column.holds_blobs else rows

    def gather(self, str name, handles):
        """One column's values, with the handles' shape. Raises IndexError for a stale handle."""
        given, shape = self.tables.with_shape(handles)
        with self.tables._lock:
            return self._read(self.columns[name], given, shape)

    def get(self, handles, nest):
        """A nest of the names of columns and of the tables' own fields, with their values."""
        given, shape = self.tables.with_shape(handles)
        with self.tables._lock:
            return self._get(nest, given, shape)

    cdef object _get(self, object nest, cnp.ndarray handles, tuple shape):
        if type(nest) is dict:
            return {key: self._get(part, handles, shape) for key, part in (<dict>nest).items()}
        if type(nest) is tuple:
            return tuple([self._get(part, handles, shape) for part in nest])
        if nest in self.columns:
            values = self._read(self.columns[nest], handles, shape)
        else:
            values = self.tables.field(nest, handles)
            if len(shape) != 1:
                values = values.reshape(shape + values.shape[1:])
        # One handle gives a number or a str, and not an array with no axes.
        return values[()] if not shape and cnp.PyArray_IsZeroDim(values) else values

    cdef size_t _scatter(self, cnp.ndarray handles, ColumnInputs inputs) except? 0:
        self.tables._lock.acquire()
        try:
            return self.native.scatter(<const int64_t*>handles.data, handles.shape[0], inputs)
        finally:
            self.tables._lock.release()

    cdef size_t _scatter_rows(self, size_t column, cnp.ndarray handles, cnp.ndarray rows) except? 0:
        cdef ColumnInput input = ColumnInput(column, <const uint8_t*>rows.data, NULL)
        return self._scatter(handles, ColumnInputs(&input, 1))

    def set_values(self, handles, values):
        """Overwrites the values, and returns how many handles were live."""
        given, shape = self.tables.with_shape(handles)
        return self._scatter_rows(kValueColumn, given, one_for_each(values, shape, "values"))

    def scatter(self, str name, handles, rows, str argument):
        """Overwrites any one column, and returns how many handles were live."""
        cdef Column column = self.columns[name]
        cdef tuple shape
        given, shape = self.tables.with_shape(handles)
        if column.number == kValueColumn or column.number == kInternalColumn:
            rows = one_for_each(rows, shape, argument)
        if not column.holds_blobs:
            rows = as_shaped(rows, column.dtype, shape + column.shape, argument)
            return self._scatter_rows(column.number, given, rows)
        cdef Inputs inputs = Inputs.__new__(Inputs)
        inputs.take(column, rows, shape, argument)
        return self._scatter(given, inputs.native())

    def set_extras(self, handles, extras):
        """Overwrites some or all of the extras, and returns how many handles were live."""
        cdef Inputs inputs = Inputs.__new__(Inputs)
        given, shape = self.tables.with_shape(handles)
        self._take_extras(inputs, extras, shape, True)
        return self._scatter(given, inputs.native())

    def blob_sizes(self, str name, handles):
        """The lengths in bytes of a column's blobs."""
        given, shape = self.tables.with_shape(handles)
        cdef cnp.ndarray ids, sizes = new_vector(len(given), cnp.NPY_INT64)
        cdef Py_ssize_t i
        with self.tables._lock:
            ids = self._rows(self.columns[name], given, shape)
            for i in range(sizes.shape[0]):
                (<int64_t*>sizes.data)[i] = self.native.blobs()[(<BlobId*>ids.data)[i]].size()
        return sizes

    def joined_blobs(self, str name, handles):
        """The bytes of a column's blobs, one after another."""
        given, shape = self.tables.with_shape(handles)
        cdef const BlobStore* store = &self.native.blobs()
        with self.tables._lock:
            ids = self._rows(self.columns[name], given, shape)
            return read_entries(BYTES, store, ids, store.frees()).values

    def restore_blobs(self, str name, handles, const int64_t[::1] sizes, bytes joined):
        """Fills a column from a file. Raises ValueError for bytes that are not of its kind."""
        cdef Inputs inputs = Inputs.__new__(Inputs)
        given = as_shaped(handles, INT64, (len(sizes),), "handles")
        inputs.take_joined(self.columns[name], sizes, joined)
        self._scatter(given, inputs.native())

    def descend(self, handles, key_gradients, value_gradients, double rate):
        """One gradient step. The gradients have the shape of `handles`, and either may be None."""
        cdef cnp.ndarray given = self.tables.checked(handles.reshape(-1))
        cdef size_t live = 0, count = given.shape[0]
        key_shape = (*handles.shape, self.tables.dim)
        if key_gradients is not None:
            key_gradients = as_shaped(key_gradients, FLOAT64, key_shape, "key_gradients")
            require_finite(key_gradients, "key_gradients")
        if value_gradients is not None:
            value_gradients = one_for_each(value_gradients, handles.shape, "value_gradients")
        cdef const double* on_keys = <const double*>data_or_null(key_gradients)
        cdef const double* on_values = <const double*>data_or_null(value_gradients)
        with self.tables._lock, nogil:
            live = descend(
                self.native[0], <const int64_t*>given.data, count, on_keys, on_values, rate,
                self.tables.is_cosine,
            )
        return live
