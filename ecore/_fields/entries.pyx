"""Turns the values of a Text or a Ragged into bytes, and stored bytes into a batch of them."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ecore._core.convert cimport INT64, as_array, as_shaped, is_clean
from ecore._core.runtime cimport run_in_chunks, share_runtime

import numpy as np

from ecore._core import machine
from ecore._fields import MAX_ENTRY_BYTES as _MAX_ENTRY_BYTES, Ragged, Text

cnp.import_array()
share_runtime()

cdef extern from "base/platform.hpp" namespace "ecore" nogil:
    void prefetch(const void*)

cdef enum:
    BRIEF_BYTES = 1 << 20  # Copying less keeps the GIL.
    CHUNK_BYTES = 64 << 20  # After about this much, a copy looks for signals.
    FITS_ANY_MACHINE = 1 << 26
    AHEAD = 4  # How many entries early a copy starts to fetch one.

cdef size_t MAX_BYTES = _MAX_ENTRY_BYTES


cdef bint is_joined(object value) except -1:
    return isinstance(value, tuple) and getattr(value, "_fields", None) == ("values", "lengths")


@cython.final
cdef class Entries:
    """The bytes of each of a batch's values. They point into objects that it keeps alive."""

    cdef int take(self, object value, Py_ssize_t axis) except -1:
        """Takes all that lies under one position of the axes before `axis`."""
        cdef bint is_text = isinstance(self.spec, Text)
        if not is_text and is_joined(value):
            return self.take_joined(value, self.shape[axis:])
        if axis == len(self.shape):
            return self.take_text(value) if is_text else self.take_array(value)
        length = self.shape[axis]
        is_list = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
        items = list(value) if is_list and len(value) == length else None
        if items is None or len(items) != length:
            came = f"{len(value)} items" if is_list else type(value).__name__
            other = "" if is_text else ", or Ragged.Rows(values, lengths)"
            raise ValueError(
                f"{self.next_name(axis)} must be a list of {length} items{other}, got {came}"
            )
        for item in items:
            self.take(item, axis + 1)
        return 0

    cdef int take_text(self, object value) except -1:
        cdef Py_ssize_t size = 0
        cdef const char* data
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, str):
            name = self.next_name(len(self.shape))
            raise TypeError(f"{name} must be a str, got {type(value).__name__}")
        if <size_t>len(value) > MAX_BYTES:  # It is refused without being encoded.
            return self.append(NULL, len(value))
        try:
            data = PyUnicode_AsUTF8AndSize(value, &size)
        except UnicodeEncodeError:
            value = str.encode(value, "utf-8", "surrogatepass")
            data, size = <bytes>value, len(value)
        self.kept.append(value)
        return self.append(data, size)

    cdef int take_array(self, object value) except -1:
        if isinstance(value, np.ndarray):
            if value.ndim == 0 and value.dtype == object:
                value = value.item()
            elif (size := value.size * self.spec.dtype.itemsize) > MAX_BYTES:
                return self.append(NULL, size)  # It is refused without being converted.
        cdef cnp.ndarray rows = self.rows_of(value, "")
        return self.append(rows.data, cnp.PyArray_NBYTES(rows))

    cdef int take_joined(self, object rows, tuple shape) except -1:
        name = self.next_name(len(self.shape) - len(shape))
        lengths = as_shaped(rows.lengths, INT64, shape, f"{name}.lengths").ravel().tolist()
        if (most := max(lengths, default=0) * self.spec._row_bytes) > MAX_BYTES:
            raise ValueError(f"each array of {name} must take at most 1 GiB, got {most:,} bytes")
        cdef cnp.ndarray values = self.rows_of(rows.values, ".values")
        if min(lengths, default=0) < 0 or sum(lengths) != len(values):
            raise ValueError(
                f"{name}.lengths must be at least 0, and add up to the {len(values)} rows of its "
                f"values, got a least of {min(lengths, default=0)} and a sum of {sum(lengths)}"
            )
        cdef size_t length, start = 0, row_bytes = self.spec._row_bytes
        for length in lengths:
            self.append(values.data + start, length * row_bytes)
            start += length * row_bytes
        return 0

    cdef cnp.ndarray rows_of(self, object value, str part):
        """A clean array of any number of the declared rows, which it keeps alive."""
        dtype, row_shape = self.spec.dtype, self.spec.shape
        if not is_clean(value, dtype):
            try:
                value = as_array(value, dtype, self.name)
            except (TypeError, ValueError):  # An entry's name is costly, so only an error has it.
                value = as_array(value, dtype, self.name + part if part else self.next_name(-1))
        shape = value.shape
        if shape != (0,) and (not shape or shape[1:] != row_shape):
            wanted = ", ".join(map(str, ("any", *row_shape))) + "," * (not row_shape)
            name = self.name + part if part else self.next_name(-1)
            raise ValueError(f"{name} must have shape ({wanted}), got {shape}")
        self.kept.append(value)
        return value

    cdef int append(self, const char* data, size_t size) except -1:
        if size > MAX_BYTES:
            raise ValueError(
                f"{self.next_name(-1)} must take at most 1 GiB, got {size:,} bytes or more"
            )
        self.views.push_back(string_view(data, size))
        self.nbytes += size
        return 0

    cdef str next_name(self, Py_ssize_t axes):
        """What errors call the next entry, or the list that holds it after this many axes."""
        if 0 in self.shape:
            return self.name
        index = np.unravel_index(self.views.size(), self.shape)
        return self.name + "".join([f"[{i}]" for i in (index if axes < 0 else index[:axes])])


cpdef Entries as_entries(object spec, object value, tuple shape, str name):
    """Checks a batch of values of a Text or a Ragged, whose leading axes must have this shape."""
    cdef Entries entries = Entries.__new__(Entries)
    entries.spec, entries.shape, entries.name, entries.kept = spec, shape, name, []
    entries.take(value, 0)
    return entries


cdef Entries of_bytes(object values):
    """The entries that some bytes objects hold, which were made by `as_entries` elsewhere."""
    cdef Entries entries = Entries.__new__(Entries)
    cdef bytes value
    entries.kept = list(values)
    for value in entries.kept:
        entries.views.push_back(string_view(<const char*>value, len(value)))
    return entries


cdef bint is_one_entry(object spec, object value) except -1:
    """Whether this is clearly one str or one array of rows, and not a batch of them."""
    if isinstance(spec, Text):
        return isinstance(value, str) or (isinstance(value, np.ndarray) and value.ndim == 0)
    if is_joined(value):
        return np.ndim(value.lengths) == 0
    return getattr(value, "ndim", 0) == 1 + len(spec.shape) and value.dtype != object


cdef int require_unchanged(const BlobStore* store, uint64_t frees) except -1 nogil:
    if store.frees() != frees:
        raise RuntimeError("a signal handler removed entries while they were being read")
    return 0


cdef int copy_rows(
    const BlobStore* store, uint64_t frees, const BlobId* ids, char** out, size_t begin, size_t end
) except -1 nogil:
    cdef string_view value
    cdef size_t i
    require_unchanged(store, frees)
    for i in range(begin, end):
        if i + AHEAD < end:
            prefetch(store[0][ids[i + AHEAD]].data())
        if ids[i] != 0:
            value = store[0][ids[i]]
            memcpy(out[0], value.data(), value.size())
            out[0] += value.size()
    return 0


cdef cnp.ndarray read_texts(const BlobStore* store, cnp.ndarray ids):
    cdef cnp.ndarray texts = cnp.PyArray_EMPTY(ids.ndim, ids.shape, cnp.NPY_OBJECT, 0)
    cdef PyObject** cells = <PyObject**>texts.data
    cdef const BlobId* numbers = <const BlobId*>ids.data
    cdef string_view value
    cdef Py_ssize_t i
    text = None
    for i in range(cnp.PyArray_SIZE(ids)):
        if i == 0 or numbers[i] != numbers[i - 1]:  # A sequence mostly repeats one text.
            value = store[0][numbers[i]]
            text = PyUnicode_DecodeUTF8(<char*>value.data(), value.size(), "surrogatepass")
        Py_INCREF(text)
        Py_XDECREF(cells[i])
        cells[i] = <PyObject*>text
    return texts


cdef object read_entries(object spec, const BlobStore* store, cnp.ndarray ids, uint64_t frees):
    """A batch of a Text or a Ragged, from a C-contiguous uint32 array of blobs' ids.

    The caller holds the lock of the store's owner. `frees` is the store's count of that name from
    before the ids were read: a signal handler can enter the lock, and may have freed some of them.
    """
    cdef const BlobId* numbers = <const BlobId*>ids.data
    cdef size_t i, total = 0, count = cnp.PyArray_SIZE(ids)
    cdef bint is_text = isinstance(spec, Text)
    cdef size_t row_bytes = 1 if is_text else spec._row_bytes
    cdef cnp.ndarray lengths = cnp.PyArray_EMPTY(ids.ndim, ids.shape, cnp.NPY_INT64, 0)
    require_unchanged(store, frees)
    for i in range(count):
        store.prefetch_record(numbers[i])
    for i in range(count):
        (<int64_t*>lengths.data)[i] = store[0][numbers[i]].size() // row_bytes
        if not is_text or i == 0 or numbers[i] != numbers[i - 1]:
            total += store[0][numbers[i]].size()
    # The system grants an array without memory behind it, and kills the process that fills it.
    if total > FITS_ANY_MACHINE and total > machine.memory_bytes():
        raise MemoryError(
            f"these values of {spec} would take {total / 1e9:,.1f} GB, but this machine has "
            f"{machine.memory_bytes() / 1e9:,.1f} GB: read fewer of them at a time"
        )
    if is_text:
        require_unchanged(store, frees)
        return read_texts(store, ids)
    cdef cnp.ndarray values = np.empty((total // row_bytes, *spec.shape), spec.dtype)
    cdef char* out = values.data
    cdef size_t chunk = 1 + count // (1 + total // CHUNK_BYTES)
    run_in_chunks(count, chunk, total <= BRIEF_BYTES, copy_rows, store, frees, numbers, &out)
    return tuple.__new__(Ragged.Rows, (values, lengths))
