"""Converts the values of a memory's columns, on their way in and on their way out."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_DecodeUTF8

from ecore._core.convert cimport as_array, as_shaped, new_vector, place_of
from ecore._core.runtime cimport share_runtime
from ecore._fields.entries cimport BlobId, as_entries, read_entries

import math
from collections.abc import Sequence

import numpy as np

from ecore._fields import Ragged, Text

cnp.import_array()
share_runtime()

cdef dict WANTED = {
    kind: f"payloads must be one {kind.__name__} object for each key" for kind in (bytes, str)
}


cdef object flat_payloads(object payloads, tuple leading, str wanted):
    """A sequence of the payloads that are given for handles or keys of this shape."""
    if type(payloads) is list and len(leading) < 2:  # Fast path: a plain list.
        return payloads
    if isinstance(payloads, (str, bytes, bytearray, memoryview)):
        return [payloads]
    if len(leading) > 1 and not hasattr(payloads, "__array__"):
        payloads = np.asarray(payloads, object)
    if hasattr(payloads, "__array__"):
        # Iterating need not give an array's items: a data frame gives its columns' names.
        payloads = np.asanyarray(payloads)
        if payloads.dtype.kind in "SU":
            raise TypeError(
                f"{wanted}, got an array of {payloads.dtype}, which drops each item's trailing "
                "zeros: pass the objects in a list, or in an array of dtype=object"
            )
        if payloads.shape != leading and sum([length != 1 for length in payloads.shape]) > 1:
            raise ValueError(f"{wanted}, got {payloads.dtype} of shape {payloads.shape}")
        return payloads.reshape(-1).tolist()
    if not isinstance(payloads, Sequence):
        raise TypeError(f"{wanted}, got {type(payloads).__name__}")
    return payloads


cdef Entries as_payloads(type kind, object payloads, tuple leading):
    """The bytes of each payload. Text is encoded so that any str comes back as it was."""
    cdef tuple accepted = (str,) if kind is str else (bytes, bytearray, memoryview)
    cdef Entries entries = Entries.__new__(Entries)
    cdef bytes blob
    cdef Py_ssize_t row, count = leading[0] if len(leading) == 1 else math.prod(leading)
    wanted = WANTED[kind]
    entries.kept = []
    entries.views.reserve(count)
    for row, payload in enumerate(flat_payloads(payloads, leading, wanted)):
        if type(payload) is not kind and not isinstance(payload, accepted):
            raise TypeError(f"{wanted}, got {type(payload).__name__}{place_of((row,))}")
        if kind is str:
            payload = str.encode(payload, "utf-8", "surrogatepass")
        blob = payload if type(payload) is bytes else bytes(memoryview(payload))
        entries.kept.append(blob)
        entries.views.push_back(string_view(PyBytes_AS_STRING(blob), len(blob)))
    if len(entries.kept) != count:
        raise ValueError(f"{wanted}, {count} in all, got {len(entries.kept)}")
    return entries


cdef object from_blob(string_view blob, type kind):
    if kind is str:
        return PyUnicode_DecodeUTF8(<char*>blob.data(), blob.size(), "surrogatepass")
    return PyBytes_FromStringAndSize(blob.data(), blob.size())


cdef object read_payloads(type kind, const BlobStore* store, cnp.ndarray ids, uint64_t frees):
    """An object array. Queries often share neighbours, so a blob is copied only once."""
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    cdef BlobId id
    cdef dict known = {}
    payloads = np.empty(count, object)
    for i in range(count):
        id = (<const BlobId*>ids.data)[i]
        if id not in known:
            if store.frees() != frees:
                raise RuntimeError("a signal handler changed payloads while they were being read")
            known[id] = from_blob(store[0][id], kind)
        payloads[i] = known[id]
    return payloads.reshape((<object>ids).shape)


@cython.final
cdef class Column:
    """One of a memory's columns. `dtype` and `shape` are those of a stored row.

    Its `kind` is (dtype, shape) for values of a fixed size. For values of any length it is a Text,
    a Ragged, or a payload's type, bytes or str. A stored row is then the id of a blob.
    """

    def __cinit__(self, size_t number, kind):
        self.number, self.kind, self.holds_blobs = number, kind, not isinstance(kind, tuple)
        self.dtype, self.shape = (np.dtype(np.uint32), ()) if self.holds_blobs else kind
        self.width = self.dtype.itemsize * math.prod(self.shape)

    cdef object repeated(self, object value, tuple leading, str name):
        """Makes a batch of one entry's array or text. Anything else stays."""
        if self.holds_blobs:
            is_one = isinstance(self.kind, Text) and isinstance(value, str)
            return np.broadcast_to(np.array(value, object), leading) if is_one else value
        cdef cnp.ndarray array = as_array(value, self.dtype, name)
        is_one = array.ndim == len(self.shape) and (<object>array).shape == self.shape
        return np.broadcast_to(array, leading + self.shape) if is_one else array

    cdef cnp.ndarray empty(self, tuple leading):
        if len(leading) == 1 and not self.shape:  # Fast path: a number for each of some entries.
            return new_vector(leading[0], self.dtype.type_num)
        return np.empty(leading + self.shape, self.dtype)

    cdef object read(self, const BlobStore* store, cnp.ndarray ids, uint64_t frees):
        """The values that a column of blobs names. The arguments are those of `read_entries`."""
        if isinstance(self.kind, type):
            return read_payloads(self.kind, store, ids, frees)
        return read_entries(self.kind, store, ids, frees)


@cython.final
cdef class Inputs:
    """One call's checked values for some columns. They point into objects that it keeps alive."""

    def __cinit__(self):
        self.kept = []

    cdef ColumnInputs native(self) noexcept:
        return ColumnInputs(self.listed.data(), self.listed.size())

    cdef int take(self, Column column, object value, tuple leading, str name) except -1:
        """Takes a batch of a column's values, whose leading axes must have this shape."""
        if isinstance(column.kind, type):
            return self.take_entries(column, as_payloads(column.kind, value, leading))
        if column.holds_blobs:
            return self.take_entries(column, as_entries(column.kind, value, leading, name))
        cdef cnp.ndarray rows = as_shaped(value, column.dtype, leading + column.shape, name)
        self.kept.append(rows)
        self.listed.push_back(ColumnInput(column.number, <const uint8_t*>rows.data, NULL))
        return 0

    cdef int take_joined(self, Column column, const int64_t[::1] sizes, bytes joined) except -1:
        """Takes a file's blobs, whose sizes are known to add up to the length of `joined`."""
        cdef bint is_text = column.kind is str or isinstance(column.kind, Text)
        cdef int64_t row_bytes = column.kind._row_bytes if isinstance(column.kind, Ragged) else 1
        cdef const char* data = PyBytes_AS_STRING(joined)
        cdef Entries entries = Entries.__new__(Entries)
        cdef Py_ssize_t i
        entries.kept = [joined]
        for i in range(len(sizes)):
            if sizes[i] % row_bytes:
                raise ValueError(f"a value of {column.kind} cannot take {sizes[i]} bytes")
            entries.views.push_back(string_view(data, sizes[i]))
            if is_text:
                from_blob(entries.views.back(), str)  # It raises for broken text.
            data += sizes[i]
        return self.take_entries(column, entries)

    cdef int take_entries(self, Column column, Entries entries) except -1:
        self.kept.append(entries)
        self.listed.push_back(ColumnInput(column.number, NULL, entries.views.data()))
        return 0
