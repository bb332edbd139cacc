"""One call's steps, as a table of pointers into clean arrays."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.float cimport FLT_MAX
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy
from libcpp.string_view cimport string_view

from ecore._core.convert cimport as_array, as_shaped, is_clean
from ecore._core.runtime cimport share_runtime
from ecore._fields.entries cimport as_entries, is_one_entry
from ecore._fields.splitting cimport by_key, by_leaf
from ecore.replay._bindings.batch cimport parts_of

import numpy as np

cnp.import_array()
share_runtime()

cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(object value, int* overflow) except? -1


cdef bint store_scalar(object value, cnp.dtype dtype, void* cell) except -1:
    """Converts the commonest scalars without making an array. False if this is not one."""
    cdef int kind = dtype.type_num, overflow = 0
    cdef int64_t whole
    cdef float single
    if type(value) is <type>dtype.typeobj:
        cnp.PyArray_ScalarAsCtype(value, cell)
        return True
    if isinstance(value, float):
        if kind == cnp.NPY_BOOL and <double>value in (0, 1):
            (<uint8_t*>cell)[0] = <double>value == 1
            return True
        if kind != cnp.NPY_FLOAT32 or not fabs(<double>value) <= FLT_MAX:
            return False
        single = <double>value
    elif isinstance(value, int):
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return False
        if kind == cnp.NPY_INT64:
            memcpy(cell, &whole, sizeof(whole))
            return True
        if kind == cnp.NPY_BOOL and whole in (0, 1):
            (<uint8_t*>cell)[0] = whole
            return True
        if kind != cnp.NPY_FLOAT32:
            return False
        single = whole
        if not -2**24 <= whole <= 2**24:  # It may not be exact, which `as_array` finds out.
            return False
    else:
        return False
    memcpy(cell, &single, sizeof(single))
    return True


cdef inline bint is_one_value(Nest leaf, cnp.ndarray array) except -1:
    return array.ndim == leaf.ndim and (leaf.ndim == 0 or (<object>array).shape == leaf.shape)


cdef int take_any_length(StepRows rows, Nest leaf, value, Py_ssize_t offset) except -1:
    cdef bint is_shared = leaf.broadcast and is_one_entry(leaf.spec, value)
    entries = as_entries(leaf.spec, value, () if is_shared else rows.shape, leaf.name)
    return rows.take_entries(offset + leaf.index, entries, is_shared)


cdef int take_branch(StepRows rows, Nest nest, value, Py_ssize_t offset, bint partial) except -1:
    """It is apart from `take`, so that a plain array does not pay for its set-up."""
    cdef Py_ssize_t i
    if nest.spec is not None:
        return take_any_length(rows, nest, value, offset)
    if nest.all_ragged and nest.keys is not None:
        value = by_leaf(nest.template, nest.left_out, value, partial, nest.name)
    if rows.ndim and nest.keys is not None and type(value) is not dict:
        value = by_key(nest.template, nest.left_out, value, partial, nest.name)
    value = parts_of(nest, value, partial, nest.name)
    for i in range(len(nest.children)):
        if nest.keys is None:
            rows.take(nest.children[i], value[i], offset, partial)
        elif not partial or nest.keys[i] in value:
            rows.take(nest.children[i], value[nest.keys[i]], offset, partial)
    return 0


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class StepRows:
    """One call's steps. They point into the caller's arrays, so store or pack them at once."""

    def __dealloc__(self):
        cdef int i
        for i in range(self.num_kept):
            Py_XDECREF(self.kept[i])

    @property
    def shape(self):
        """The leading axes of the arguments, and so of the handles."""
        return tuple([self.dims[axis] for axis in range(self.ndim)])

    @property
    def needs_history(self):
        """Whether only the buffer's own streams can tell if these rows are real steps."""
        return self.steps.traits & (native.kMayHoldResets | native.kVetted) == native.kMayHoldResets

    @property
    def env_ids(self):
        return np.array([self.steps.env(lane) for lane in range(self.steps.width)], np.int64)

    cdef int keep(self, object owner) except -1:
        """Holds on to what an input points into. A usual step has too few to be worth a list."""
        if self.num_kept < MAX_KEPT:
            Py_INCREF(owner)
            self.kept[self.num_kept] = <PyObject*>owner
            self.num_kept += 1
        elif self.more_kept is None:
            self.more_kept = [owner]
        else:
            self.more_kept.append(owner)
        return 0

    cdef int add_axis(self, Py_ssize_t length) except -1:
        self.dims[self.ndim] = length
        self.ndim += 1
        self.steps.count *= length
        return 0

    cdef int take(self, Nest nest, object value, Py_ssize_t offset=0, bint partial=False) except -1:
        """Fills a nest's inputs, moved by `offset`. With `partial`, its dicts may lack keys."""
        if nest.children is None and not nest.has_entries:
            return self.take_leaf(nest, value, &self.steps.inputs[offset + nest.index])
        return take_branch(self, nest, value, offset, partial)

    cdef bint fits(self, Nest leaf, cnp.ndarray array) noexcept:
        cdef int axis
        if array.ndim != self.ndim + leaf.ndim or not cnp.PyArray_ISCARRAY_RO(array):
            return False
        for axis in range(self.ndim):
            if array.shape[axis] != self.dims[axis]:
                return False
        for axis in range(leaf.ndim):
            if array.shape[self.ndim + axis] != leaf.dims[axis]:
                return False
        return True

    cdef int take_leaf(self, Nest leaf, object value, native.Input* into) except -1:
        cdef uint64_t* cell = self.scalars + self.num_scalars
        cdef cnp.ndarray array
        into.bytes = leaf.nbytes
        if (
            leaf.ndim == 0
            and (self.steps.count == 1 or leaf.broadcast)
            and self.num_scalars < MAX_SCALARS
            and store_scalar(value, leaf.dtype, cell)
        ):
            self.num_scalars += 1
            into.data, into.stride = <const uint8_t*>cell, 0
            return 0
        array = <cnp.ndarray>value if is_clean(value, leaf.dtype) else self.converted(leaf, value)
        if leaf.broadcast and is_one_value(leaf, array):
            into.stride = 0
        else:
            if not self.fits(leaf, array):
                array = as_shaped(array, leaf.dtype, self.shape + leaf.shape, leaf.name)
            into.stride = leaf.nbytes
        self.keep(array)
        into.data = <const uint8_t*>array.data
        return 0

    cdef int take_entries(self, size_t index, Entries entries, bint is_shared) except -1:
        """Takes the values of a Text or a Ragged: one for each row, or one that all share."""
        cdef native.Input* into = &self.steps.inputs[index]
        self.keep(entries)
        into.data, into.any_length = <const uint8_t*>entries.views.data(), True
        into.bytes = sizeof(string_view)
        into.stride = 0 if is_shared else into.bytes
        return 0

    cdef cnp.ndarray converted(self, Nest leaf, object value):
        """A clean array. If a value does not fit, the error names its environment."""
        try:
            return as_array(value, leaf.dtype, leaf.name)
        except ValueError as error:
            index = getattr(error, "index", ())
            if not self.steps.has_env_axis or len(index) != self.ndim + leaf.ndim:
                raise
            if index[self.ndim - 1] >= self.steps.width:
                raise
            env = self.steps.env(index[self.ndim - 1])
            raise ValueError(f"{error}, in environment {env}") from None

    cdef int take_snapshots(self, value, int axis) except -1:
        cdef bytes data
        if axis < self.ndim:
            length = self.dims[axis]
            is_column = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
            items = list(value) if is_column and not isinstance(value, memoryview) else None
            if items is None or len(items) != length:
                came = type(value).__name__ if items is None else f"{len(items)} items"
                raise ValueError(f"snapshot must be a list of {length} items, got {came}")
            for item in items:
                self.take_snapshots(item, axis + 1)
        elif isinstance(value, (bytes, bytearray, memoryview)):
            data = value if type(value) is bytes else memoryview(value).tobytes()
            self.keep(data)
            self.steps.snapshots.push_back(string_view(<const char*>data, len(data)))
        else:
            raise TypeError(f"snapshot must hold bytes, got {type(value).__name__}")
        return 0

    cdef int take_bytes(self, size_t index, cnp.ndarray array, size_t size) except -1:
        """Takes a contiguous array that has `size` bytes for each row."""
        cdef native.Input* into = &self.steps.inputs[index]
        self.keep(array)
        into.data, into.stride, into.bytes = <const uint8_t*>array.data, size, size
        return 0
