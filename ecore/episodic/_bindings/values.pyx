"""Values, counts, flags and payloads over keyed LRU tables."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t
from libcpp.vector cimport vector

from ecore._core.convert cimport (
    BOOL, FLOAT32, FLOAT64, INT64, as_array, as_column, as_handles, as_shaped, is_set,
    new_matrix, new_vector, place_of, require_finite,
)
from ecore.episodic._bindings.tables cimport (
    Kernel, KernelKind, KeyedTables, KeyRows, Rows, Tables, as_actions
)
from ecore._core.runtime cimport share_runtime

import math
from collections.abc import Sequence

import numpy as np

from ecore._core.checks import require_fit

cnp.import_array()
share_runtime()

cdef extern from "episodic/gradient_step.hpp" namespace "ecore::episodic" nogil:
    cdef enum class Column:
        pass

    cdef enum class Update:
        step

    cdef cppclass ValueRules:
        Update update
        double step, internal_step, empty_value
        size_t num_flags, payload_bytes, k
        Kernel kernel
        bint match_suffices, has_blobs, payload_follows_max

    cdef struct Blob:
        const char* data
        size_t size

    cdef cppclass Restriction:
        double radius
        bint has_among, per_row
        const int64_t* among
        size_t count

    cdef cppclass WrittenValues:
        const double* values
        const double* internals
        const int64_t* flagged
        const uint8_t* payloads
        const Blob* blobs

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
        Blob blob(int64_t handle) except +
        size_t scatter_blobs(const int64_t* handles, size_t count, const Blob* blobs) except +
        void gather(Column, const int64_t* handles, size_t count, uint8_t* out) except +
        size_t scatter(Column, const int64_t* handles, size_t count, const uint8_t*) except +

    size_t descend(
        ValueMemory&, const int64_t*, size_t, const double*, const double*, double rate, bint unit
    ) except +
    void pull "ecore::episodic::pull_gradients"(
        const float*, const float*, const double*, size_t, size_t, size_t, double*, double*
    )
    void discount "ecore::episodic::discounted_sums"(const double*, size_t, double, double*)

# In the order of the native enums.
UPDATES = ("max", "mean", "replace")
KERNELS = ("uniform", "inverse", "softmax")
cdef tuple COLUMNS = ("value", "internal", "count", "best_actions", "payload")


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


cdef list as_blobs(object payloads, type kind, Py_ssize_t count):
    """One bytes object for each key. Text is encoded so that any str comes back as it was."""
    cdef tuple accepted = (str,) if kind is str else (bytes, bytearray, memoryview)
    wanted = f"payloads must be one {kind.__name__} object for each key"
    if isinstance(payloads, (str, bytes, bytearray, memoryview)):
        payloads = [payloads]
    elif hasattr(payloads, "__array__"):
        # Iterating need not give an array's items: a data frame gives its columns' names.
        payloads = np.asanyarray(payloads)
        if payloads.dtype.kind in "SU":
            raise TypeError(
                f"{wanted}, got an array of {payloads.dtype}, which drops each item's trailing "
                "zeros: pass the objects in a list, or in an array of dtype=object"
            )
        if sum([length != 1 for length in payloads.shape]) > 1:
            raise ValueError(f"{wanted}, got {payloads.dtype} of shape {payloads.shape}")
        payloads = payloads.reshape(-1).tolist()
    elif not isinstance(payloads, Sequence):
        raise TypeError(f"{wanted}, got {type(payloads).__name__}")
    cdef list blobs = []
    for row, payload in enumerate(payloads):
        if not isinstance(payload, accepted):
            raise TypeError(f"{wanted}, got {type(payload).__name__}{place_of((row,))}")
        if kind is str:
            payload = str.encode(payload, "utf-8", "surrogatepass")
        blobs.append(payload if type(payload) is bytes else bytes(memoryview(payload)))
    if len(blobs) != count:
        raise ValueError(f"{wanted}, {count} in all, got {len(blobs)}")
    return blobs


cdef vector[Blob] borrowed(list payloads) except *:
    """Views of bytes objects, for as long as the list lives."""
    cdef vector[Blob] blobs
    for blob in payloads:
        blobs.push_back(Blob(PyBytes_AS_STRING(blob), len(blob)))
    return blobs


cdef object from_blob(Blob blob, type kind):
    cdef bytes copy = PyBytes_FromStringAndSize(blob.data, blob.size)
    return copy.decode("utf-8", "surrogatepass") if kind is str else copy


def discounted_sums(rewards, Py_ssize_t count, double gamma, str name):
    """For each of `count` steps, the discounted sum of the rewards from there on."""
    cdef cnp.ndarray given = as_values(rewards, count, name)
    cdef cnp.ndarray sums = new_vector(count, cnp.NPY_FLOAT64)
    discount(<const double*>given.data, count, gamma, <double*>sums.data)
    return require_finite(sums, f"the discounted sums of {name}")


def pull_gradients(queries, keys, pulls, Py_ssize_t dim):
    """Returns the gradients of the queries and of the keys.

    A key's is pull × (query − key), and a query's is minus the sum of its keys'.
    """
    cdef tuple shape = np.shape(pulls)
    cdef size_t count = math.prod(shape[:-1]), k = shape[-1]
    cdef cnp.ndarray factors = as_shaped(pulls, FLOAT64, shape, "pulls")
    cdef cnp.ndarray starts = as_shaped(keys, FLOAT32, (*shape, dim), "forward.neighbors.keys")
    cdef cnp.ndarray ends = as_shaped(queries, FLOAT32, (*shape[:-1], dim), "forward.queries")
    cdef cnp.ndarray on_queries = np.empty((*shape[:-1], dim)), on_keys = np.empty((*shape, dim))
    with nogil:
        pull(
            <const float*>ends.data, <const float*>starts.data, <const double*>factors.data,
            count, k, dim, <double*>on_queries.data, <double*>on_keys.data,
        )
    return on_queries, on_keys


@cython.final
cdef class Values:
    """The columns of a value memory, and its calls. The options come checked."""

    cdef ValueMemory* native
    cdef Tables tables
    cdef ValueRules rules
    #: The dtype and row shape of each column in use, by name.
    cdef readonly dict columns
    #: bytes or str if payloads have any length, and are then not among the columns. Else None.
    cdef readonly type blob_type

    def __cinit__(
        self, Tables tables not None, *, k, update, kernel, delta, default, bandwidth=1.0,
        internal_step=0.0, num_flags=0, payload=None, match_suffices=True,
        payload_follows_max=False,
    ):
        self.tables = tables
        self.columns = {"value": (FLOAT64, ()), "count": (INT64, ())}
        if internal_step:
            self.columns["internal"] = (FLOAT64, ())
        if num_flags:
            self.columns["best_actions"] = (BOOL, (num_flags,))
        if payload is bytes or payload is str:
            self.blob_type = payload
            self.rules.has_blobs = True
        elif payload is not None:
            self.columns["payload"] = payload
            self.rules.payload_bytes = payload[0].itemsize * math.prod(payload[1])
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

    def __dealloc__(self):
        del self.native

    @property
    def nbytes(self):
        with self.tables._lock:
            return self.native.nbytes()

    def clear(self):
        with self.tables._lock:
            self.native.clear()

    def write(self, keys, values, actions, ids, merge, internals=None, payloads=None, stored=None):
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
        payloads = self._as_payloads(payloads, count)

        cdef WrittenValues written
        written.values = <const double*>data_or_null(values)
        written.internals = <const double*>data_or_null(internals)
        written.flagged = <const int64_t*>data_or_null(flagged)
        cdef vector[Blob] blobs
        if self.blob_type is None:
            written.payloads = <const uint8_t*>data_or_null(payloads)
        else:
            blobs = borrowed(payloads)
            written.blobs = blobs.data()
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

    cdef object _as_payloads(self, object payloads, Py_ssize_t count):
        if self.blob_type is not None:
            if payloads is None:
                raise ValueError(f"payloads are required: {self.blob_type.__name__} for each key")
            return as_blobs(payloads, self.blob_type, count)
        if "payload" not in self.columns:
            if payloads is not None:
                raise ValueError("payloads must be None: no payload_shape or payload_dtype is set")
            return None
        dtype, shape = self.columns["payload"]
        if payloads is None:
            raise ValueError(f"payloads are required: {dtype} of shape {shape} for each key")
        return as_shaped(payloads, dtype, (count, *shape), "payloads")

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
        cdef double place_bytes = 24 + 4 * self.tables.dim + self.rules.payload_bytes
        if place_bytes * count * k > 1e8:  # Lesser results are spared the check's cost.
            what = f"the result for {count:,} keys and k={k:,}"
            require_fit(int(place_bytes * count * k), what, "lower k, or query fewer keys at once")
        found_keys = np.empty((count, k, self.tables.dim), np.float32)
        distances = new_matrix(count, k, cnp.NPY_FLOAT64)
        handles = new_matrix(count, k, cnp.NPY_INT64)
        values = new_matrix(count, k, cnp.NPY_FLOAT64)
        payloads = None
        if with_payloads and "payload" in self.columns:
            dtype, shape = self.columns["payload"]
            payloads = np.empty((count, k, *shape), dtype)
        cdef NeighborLists out
        out.distances = <double*>data_or_null(distances)
        out.handles = <int64_t*>data_or_null(handles)
        out.keys = <float*>data_or_null(found_keys)
        out.values = <double*>data_or_null(values)
        out.payloads = <uint8_t*>data_or_null(payloads)
        with self.tables._lock:
            with nogil:
                self.native.query(batch.rows, k, restriction, touching, out)
            if with_payloads and self.blob_type is not None:
                payloads = self._blobs(handles, {-1: self.blob_type()}).reshape(count, k)
        return unbatched((distances, handles, found_keys, values, payloads), batch.single)

    cdef object _blobs(self, cnp.ndarray handles, dict known):
        """An object array. A handle that comes again shares its first object."""
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(handles)
        blobs = np.empty(count, object)
        for i in range(count):
            handle = (<const int64_t*>handles.data)[i]
            if handle not in known:
                known[handle] = from_blob(self.native.blob(handle), self.blob_type)
            blobs[i] = known[handle]
        return blobs

    def gather_blobs(self, handles):
        """The payloads of any length. Raises IndexError for a stale handle."""
        cdef cnp.ndarray given = self.tables.checked(handles)
        with self.tables._lock:
            return self._blobs(given, {})

    def blob_sizes(self, const int64_t[::1] handles):
        """The payloads' lengths in bytes."""
        cdef cnp.ndarray sizes = new_vector(len(handles), cnp.NPY_INT64)
        cdef Py_ssize_t i
        with self.tables._lock:
            for i in range(len(handles)):
                (<int64_t*>sizes.data)[i] = self.native.blob(handles[i]).size
        return sizes

    def joined_blobs(self, const int64_t[::1] handles):
        """The payloads' bytes, one after another."""
        cdef Py_ssize_t i
        with self.tables._lock:
            parts = [from_blob(self.native.blob(handles[i]), bytes) for i in range(len(handles))]
        return np.frombuffer(b"".join(parts), np.uint8)

    def restore_blobs(self, const int64_t[::1] handles, const int64_t[::1] sizes, bytes joined):
        """The inverse of `joined_blobs`, for checked sizes. Raises ValueError for broken text."""
        cdef Blob blob = Blob(PyBytes_AS_STRING(joined), 0)
        cdef Py_ssize_t i
        cdef vector[Blob] blobs
        for i in range(len(handles)):
            blob = Blob(blob.data + blob.size, sizes[i])
            if self.blob_type is str:
                from_blob(blob, str)
            blobs.push_back(blob)
        if blobs.size():
            with self.tables._lock:
                self.native.scatter_blobs(&handles[0], blobs.size(), blobs.data())

    def set_payloads(self, handles, payloads):
        """Overwrites the payloads of handles of any shape, and returns how many were live."""
        cdef cnp.ndarray given
        given, shape = as_handles(handles, self.tables.largest_handle, "handles")
        if self.blob_type is None:
            if "payload" not in self.columns:
                raise ValueError("this memory keeps no payloads: build it with payload_dtype=")
            return self.scatter("payload", handles, payloads)
        if len(shape) > 1:
            payloads = np.asarray(payloads, None if hasattr(payloads, "__array__") else object)
            if payloads.shape == shape:
                payloads = payloads.reshape(-1)
        cdef list owners = as_blobs(payloads, self.blob_type, given.shape[0])
        cdef vector[Blob] blobs = borrowed(owners)
        with self.tables._lock:
            return self.native.scatter_blobs(<const int64_t*>given.data, blobs.size(), blobs.data())

    def gather(self, str name, handles):
        """One column's rows. Raises IndexError for a stale handle."""
        dtype, shape = self.columns[name]
        cdef Column column = <Column><int>COLUMNS.index(name)
        cdef cnp.ndarray given = self.tables.checked(handles)
        cdef size_t count = given.shape[0]
        cdef cnp.ndarray rows = np.empty((count, *shape), dtype)
        with self.tables._lock, nogil:
            self.native.gather(column, <const int64_t*>given.data, count, <uint8_t*>rows.data)
        return rows

    def scatter(self, str name, handles, rows):
        """Overwrites one column's rows, and returns how many handles were live."""
        dtype, shape = self.columns[name]
        cdef Column column = <Column><int>COLUMNS.index(name)
        cdef cnp.ndarray given, clean
        given, leading = as_handles(handles, self.tables.largest_handle, "handles")
        cdef size_t count = given.shape[0]
        if name in ("value", "internal"):
            clean = one_for_each(rows, leading, name + "s")
        else:
            clean = as_shaped(rows, dtype, leading + shape, name + "s")
        with self.tables._lock:
            return self.native.scatter(
                column, <const int64_t*>given.data, count, <const uint8_t*>clean.data
            )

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
