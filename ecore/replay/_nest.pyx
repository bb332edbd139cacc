"""Moves nested dicts and tuples of arrays to and from flat tables of pointers."""

cimport cython
cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport fabs
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ecore._convert cimport as_array, as_shaped
from ecore._recycling cimport recycled_empty
from ecore.replay cimport _native as native

from collections.abc import Mapping

import numpy as np

from ecore import _machine

cnp.import_array()

cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(object value, int* overflow) except? -1

cdef enum:
    FITS_ANY_MACHINE = 1 << 26

#: The position and dtype of each array that the engine can compute. Columns come after them.
OUTPUTS = {
    "reward": (native.kRewardOutput, "float32"),
    "terminated": (native.kTerminatedOutput, "bool"),
    "truncated": (native.kTruncatedOutput, "bool"),
    "first": (native.kFirstOutput, "bool"),
    "pinned": (native.kPinnedOutput, "bool"),
    "valid": (native.kValidOutput, "bool"),
    "relabeled": (native.kRelabeledOutput, "bool"),
    "steps": (native.kStepsOutput, "int32"),
    "discount": (native.kDiscountOutput, "float32"),
    "weight": (native.kWeightOutput, "float32"),
    "handle": (native.kHandleOutput, "int64"),
    "step_handle": (native.kStepHandleOutput, "int64"),
    "priority": (native.kPriorityOutput, "float64"),
    "step_rewards": (native.kStepRewardsOutput, "float32"),
}


@cython.final
cdef class Nest:
    """A dict or tuple of nests, or a leaf: one array, with its place in the table of pointers."""

    @staticmethod
    def leaf(str name, index, dtype, tuple shape=(), *, timed=False, broadcast=False):
        """`timed` outputs have a time axis. One scalar may stand for a `broadcast` input."""
        cdef Nest nest = Nest.__new__(Nest)
        nest.name, nest.index, nest.dtype, nest.shape = name, index, np.dtype(dtype), shape
        nest.timed, nest.broadcast = timed, broadcast and not shape
        nest.ndim, nest.nbytes = len(shape), nest.dtype.itemsize
        for axis, length in enumerate(shape):
            nest.dims[axis] = length
            nest.nbytes *= length
        return nest

    @staticmethod
    def branch(str name, children):
        """From a dict or a tuple of nests."""
        cdef Nest nest = Nest.__new__(Nest)
        nest.name = name
        if isinstance(children, dict):
            nest.keys, nest.template = tuple(children), dict.fromkeys(children)
            children = tuple(children.values())
        nest.children = children
        return nest


cdef bint store_scalar(object value, cnp.dtype dtype, void* cell) except -1:
    """Converts the commonest scalars without making an array. False if this is not one."""
    cdef int kind = dtype.type_num, overflow = 0
    cdef int64_t whole
    cdef float single
    if type(value) is <type>dtype.typeobj:
        cnp.PyArray_ScalarAsCtype(value, cell)
        return True
    if isinstance(value, float):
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
    else:
        return False
    memcpy(cell, &single, sizeof(single))
    return True


cdef int require_keys(Nest nest, object value, bint partial, str name) except -1:
    """Checks that a value has a branch's keys or length, or with `partial` no other keys."""
    if nest.keys is None:
        if not isinstance(value, (tuple, list)):
            raise TypeError(f"{name} must be a tuple, got {type(value).__name__}")
        if len(value) != len(nest.children):
            raise ValueError(f"{name} must have {len(nest.children)} items, got {len(value)}")
        return 0
    if type(value) is not dict and not isinstance(value, Mapping):
        raise TypeError(
            f"{name} must be a dict with the keys {list(nest.keys)}, got {type(value).__name__}"
        )
    for key in value:
        if key not in nest.template:
            raise ValueError(f"{name} has the unknown key {key!r}: expected {list(nest.keys)}")
    if not partial and len(value) != len(nest.keys):
        raise ValueError(f"{name} lacks the keys {[key for key in nest.keys if key not in value]}")
    return 0


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Inputs:
    """The arguments of one call, as pointers to clean arrays with the same leading axes."""

    cdef int add_axis(self, Py_ssize_t length) except -1:
        self.dims[self.ndim] = length
        self.ndim += 1
        self.count *= length
        return 0

    cdef tuple lead(self):
        return tuple([self.dims[axis] for axis in range(self.ndim)])

    cdef int take(self, Nest nest, object value, bint partial=False) except -1:
        """Fills the columns of a nest. With `partial`, its top level may lack keys."""
        cdef Py_ssize_t i
        if nest.children is None:
            return self.take_leaf(nest, value, &self.columns[nest.index])
        require_keys(nest, value, partial, nest.name)
        for i in range(len(nest.children)):
            if nest.keys is None:
                self.take(nest.children[i], value[i])
            elif not partial or nest.keys[i] in value:
                self.take(nest.children[i], value[nest.keys[i]])
        return 0

    cdef bint _fits(self, Nest leaf, cnp.ndarray array) noexcept:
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

    cdef int take_leaf(self, Nest leaf, object value, Input* into) except -1:
        cdef uint64_t* cell = self.scalars + self.num_scalars
        cdef cnp.ndarray array
        if (
            leaf.ndim == 0
            and (self.count == 1 or leaf.broadcast)
            and self.num_scalars < MAX_SCALARS
            and store_scalar(value, leaf.dtype, cell)
        ):
            self.num_scalars += 1
            into.data, into.stride = <const uint8_t*>cell, 0
            return 0
        array = as_array(value, leaf.dtype, leaf.name)
        if leaf.broadcast and array.ndim == 0:
            into.stride = 0
        else:
            if not self._fits(leaf, array):
                array = as_shaped(array, leaf.dtype, self.lead() + leaf.shape, leaf.name)
            into.stride = leaf.nbytes
        self.kept.append(array)
        into.data = <const uint8_t*>array.data
        return 0


cdef Inputs new_inputs(size_t num_columns):
    """Inputs for one row, until axes are added."""
    cdef Inputs inputs = Inputs.__new__(Inputs)
    inputs.count, inputs.kept = 1, []
    inputs.columns.resize(num_columns)
    return inputs


cdef cnp.ndarray as_target(object out, cnp.dtype dtype, tuple shape, str name):
    """The caller's array, or a view of the caller's tensor, if it can be written as it is."""
    name = f"out for {name}"
    if not isinstance(out, np.ndarray):
        try:
            view = out.numpy()
            # Other libraries' numpy() may give a copy, which would leave the tensor unfilled.
            shared = view.size == 0 or view.ctypes.data == out.data_ptr()
        except (AttributeError, TypeError, RuntimeError):
            shared = False
        if not shared:
            raise TypeError(
                f"{name} must be a NumPy array, or a torch CPU tensor that needs no gradient, "
                f"got {type(out).__name__}"
            )
        out = view
    if out.dtype != dtype or out.shape != shape:
        raise ValueError(f"{name} must be {dtype} of shape {shape}, got {out.dtype} {out.shape}")
    if not cnp.PyArray_ISCARRAY(out):
        raise ValueError(f"{name} must be writable, C-contiguous and aligned")
    return out


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Batch:
    """Uninitialised result arrays, and a table of pointers to them for the engine to fill."""

    cdef Outputs outputs(self, size_t offset) noexcept:
        cdef Outputs outputs
        outputs.arrays = self.pointers.data() + offset
        return outputs

    cdef object _build(self, Nest nest, object out):
        cdef Py_ssize_t i
        cdef dict built
        if nest.children is None:
            return self._leaf(nest, out)
        if out is not None:
            require_keys(nest, out, True, f"out for {nest.name}")
        if nest.keys is None:
            return tuple([
                self._build(nest.children[i], None if out is None else out[i])
                for i in range(len(nest.children))
            ])
        built = nest.template.copy()
        for i in range(len(nest.keys)):
            key = nest.keys[i]
            built[key] = self._build(nest.children[i], None if out is None else out.get(key))
        return built

    cdef cnp.ndarray _leaf(self, Nest leaf, object out):
        cdef cnp.npy_intp[MAX_AXES + 2] dims
        cdef int axis, ndim = 0
        cdef cnp.ndarray array
        if self.count >= 0:
            dims[ndim] = self.count
            ndim += 1
        if leaf.timed:
            dims[ndim] = self.time
            ndim += 1
        for axis in range(leaf.ndim):
            dims[ndim + axis] = leaf.dims[axis]
        ndim += leaf.ndim
        if out is None:
            array = recycled_empty(leaf.dtype, ndim, dims)
            self.fresh_bytes += cnp.PyArray_NBYTES(array)
        else:
            shape = tuple([dims[axis] for axis in range(ndim)])
            array = as_target(out, leaf.dtype, shape, leaf.name)
        self.pointers[leaf.index] = <uint8_t*>array.data
        self.nbytes += leaf.nbytes * (self.time if leaf.timed else 1)
        return array


cdef Batch new_batch(Nest plan, size_t num_outputs, Py_ssize_t count, Py_ssize_t time, object out):
    """The arrays of a plan: those that `out` has, and fresh ones."""
    cdef Batch batch = Batch.__new__(Batch)
    batch.count, batch.time = count, time
    batch.pointers.resize(num_outputs)
    batch.arrays = batch._build(plan, out)
    # The system grants each array without memory behind it, and kills the process that fills them.
    cdef size_t needed = batch.fresh_bytes + max(count, 1) * sizeof(int64_t)  # and their slots
    if needed > FITS_ANY_MACHINE and needed > _machine.memory_bytes():
        raise MemoryError(
            f"this batch would take {needed / 1e9:,.1f} GB, but this machine has "
            f"{_machine.memory_bytes() / 1e9:,.1f} GB: read fewer steps or fields at a time"
        )
    return batch


cdef object with_callers_objects(object arrays, object out):
    """The batch, with the caller's tensors in place of the views of them."""
    if out is None:
        return arrays
    if isinstance(arrays, dict):
        return {key: with_callers_objects(part, out.get(key)) for key, part in arrays.items()}
    if isinstance(arrays, tuple):
        return tuple([with_callers_objects(part, given) for part, given in zip(arrays, out)])
    return out
