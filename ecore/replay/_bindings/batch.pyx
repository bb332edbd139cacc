"""Plans of nested dicts and tuples of arrays, and the result arrays that the engine fills."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t

from ecore._core.convert cimport as_mapping
from ecore._core.runtime cimport share_runtime
from ecore._fields.entries cimport read_entries
from ecore._fields.splitting cimport dict_parts, tuple_parts
from ecore.replay._bindings cimport native

import numpy as np

from ecore._core import machine
from ecore._fields import Ragged

cnp.import_array()
share_runtime()

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    cnp.ndarray PyArray_NewFromDescr(
        PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, PyObject*
    )

cdef enum:
    RECYCLED_FROM = 64 << 10  # malloc keeps smaller blocks by itself.
    MAX_IDLE_BLOCKS = 32
    MAX_IDLE_BYTES = 64 << 20
    ALIGNMENT = 64  # Some CPUs copy long runs several times as fast to the start of a cache line.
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
    "env_id": (native.kEnvIdOutput, "int32"),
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
    def leaf(
        str name, index, dtype, tuple shape=(), *, timed=False, broadcast=False, one_longer=False
    ):
        """`timed` outputs have a time axis. One row's value may fill a `broadcast` input."""
        cdef Nest nest = Nest.__new__(Nest)
        nest.name, nest.index, nest.dtype, nest.shape = name, index, np.dtype(dtype), shape
        nest.timed, nest.broadcast = timed, broadcast
        nest.one_longer = one_longer
        nest.ndim, nest.nbytes = len(shape), nest.dtype.itemsize
        for axis, length in enumerate(shape):
            nest.dims[axis] = length
            nest.nbytes *= length
        return nest

    def of_any_length(self, spec, size_t column):
        """Makes this leaf of blobs' ids stand for the Text or Ragged of that column."""
        self.spec, self.column = spec, column
        self.has_entries, self.all_ragged = True, isinstance(spec, Ragged)
        return self

    @staticmethod
    def branch(str name, children, tuple left_out=()):
        """From a dict or a tuple of nests. A dict may also come with the keys `left_out`."""
        cdef Nest nest = Nest.__new__(Nest)
        nest.name, nest.left_out = name, left_out
        if isinstance(children, dict):
            nest.keys, nest.template = tuple(children), dict.fromkeys(children)
            children = tuple(children.values())
        nest.children = children
        nests = [child for child in children if type(child) is Nest]
        nest.has_entries = any([(<Nest>child).has_entries for child in nests])
        nest.all_ragged = nest.has_entries and all([(<Nest>child).all_ragged for child in nests])
        return nest


cdef object parts_of(Nest nest, object value, bint partial, str name):
    """A branch's value as a dict, a tuple or a list. With `partial`, a dict may lack keys."""
    if nest.keys is None:
        return tuple_parts(len(nest.children), value, name)
    return dict_parts(nest.template, nest.left_out, value, partial, name)


# malloc returns a freed batch of images to the system, and faulting its pages back in costs ten
# times as much as filling them. So a few such blocks are kept. The GIL guards the list of them,
# or a critical section where Python runs without one.
cdef list idle = []  # The oldest block comes first.
cdef Py_ssize_t idle_bytes = 0
cdef object idle_guard = object()  # The list's own methods would suspend a section on the list.


@cython.final
@cython.internal
@cython.no_gc
cdef class Lease:
    """The base of one result. It dies with the last view of that result, and frees the block."""

    cdef cnp.ndarray block

    def __getbuffer__(self, Py_buffer* view, int flags):
        # NumPy asks the base for this before it makes a read-only result writable again.
        if self.block is None:
            raise BufferError("this lease holds no memory")
        PyBuffer_FillInfo(view, self, self.block.data, self.block.shape[0], False, flags)

    def __dealloc__(self):
        global idle_bytes
        if self.block is None or self.block.shape[0] > MAX_IDLE_BYTES:
            return
        with cython.critical_section(idle_guard):
            idle.append(self.block)
            idle_bytes += self.block.shape[0]
            while idle_bytes > MAX_IDLE_BYTES or len(idle) > MAX_IDLE_BLOCKS:
                idle_bytes -= len(idle[0])
                del idle[0]


cdef cnp.ndarray take_block(cnp.npy_intp size):
    global idle_bytes
    cdef Py_ssize_t i
    with cython.critical_section(idle_guard):
        for i in reversed(range(len(idle))):  # The newest is likeliest to be in the cache.
            if (<cnp.ndarray>idle[i]).shape[0] == size:
                idle_bytes -= size
                return idle.pop(i)
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)


cdef cnp.ndarray recycled_empty(cnp.dtype dtype, int ndim, cnp.npy_intp* dims):
    """An uninitialised C-contiguous array that shares memory with no living one."""
    cdef double size = dtype.itemsize  # A double cannot overflow.
    cdef int axis
    for axis in range(ndim):
        size *= dims[axis]
    if not RECYCLED_FROM <= size <= 2.0**60:  # NumPy refuses the larger ones.
        Py_INCREF(dtype)
        return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, dims, NULL, NULL, 0, NULL)
    cdef Lease lease = Lease.__new__(Lease)
    lease.block = take_block(<cnp.npy_intp>size + ALIGNMENT)
    cdef char* start = lease.block.data + -<size_t>lease.block.data % ALIGNMENT
    Py_INCREF(dtype)
    cdef cnp.ndarray array = PyArray_NewFromDescr(
        &PyArray_Type, dtype, ndim, dims, NULL, start, cnp.NPY_ARRAY_CARRAY, NULL
    )
    cnp.set_array_base(array, lease)
    return array


cdef int refuse_target(str name) except -1:
    raise ValueError(
        f"out must leave out {name}, which is a Text or a Ragged: its size varies, so each batch "
        "has fresh values"
    )


cdef cnp.ndarray as_target(object out, cnp.dtype dtype, tuple shape, str name):
    """The caller's array, or a view of the caller's tensor, if it can be written as it is."""
    if not cnp.PyArray_Check(out):
        try:
            view = out.numpy()
            # Other libraries' numpy() may give a copy, which would leave the tensor unfilled.
            shared = <size_t>cnp.PyArray_DATA(<cnp.ndarray?>view) == out.data_ptr() or not view.size
        except (AttributeError, TypeError, RuntimeError):
            shared = False
        if not shared:
            raise TypeError(
                f"out for {name} must be a NumPy array, or a torch CPU tensor that needs no "
                f"gradient, got {type(out).__name__}"
            )
        out = view
    if ((<cnp.ndarray>out).descr is not dtype and out.dtype != dtype) or out.shape != shape:
        raise ValueError(
            f"out for {name} must be {dtype} of shape {shape}, got {out.dtype} {out.shape}"
        )
    if not cnp.PyArray_ISCARRAY(out):
        raise ValueError(f"out for {name} must be writable, C-contiguous and aligned")
    return out


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class OutputArrays:
    """Uninitialised result arrays, and a table of pointers to them for the engine to fill."""

    cdef Outputs outputs(self, size_t offset) noexcept:
        cdef Outputs outputs
        outputs.arrays = self.pointers.data() + offset
        return outputs

    cdef int begin_reading(self, Buffer* buffer) except -1:
        """Call this and `read_entries` around the engine's work, if the plan `has_entries`."""
        self.frees.resize(self.pointers.size())
        return self._note_frees(self.plan, buffer)

    cdef int read_entries(self, Buffer* buffer) except -1:
        """Puts each Text's or Ragged's values in place of the ids that the engine gave."""
        self.arrays = self._with_entries(self.plan, self.arrays, buffer)
        return 0

    cdef int _note_frees(self, Nest nest, Buffer* buffer) except -1:
        if nest.spec is not None:
            self.frees[nest.column] = native.column_of(buffer[0], nest.column).blobs.frees()
        for child in nest.children or ():
            self._note_frees(child, buffer)
        return 0

    cdef object _with_entries(self, Nest nest, object arrays, Buffer* buffer):
        if not nest.has_entries:
            return arrays
        if nest.spec is not None:
            store = native.column_of(buffer[0], nest.column).blobs
            return read_entries(nest.spec, store, arrays, self.frees[nest.column])
        if nest.keys is None:
            parts = zip(nest.children, arrays)
            return tuple([self._with_entries(child, part, buffer) for child, part in parts])
        for key, child in zip(nest.keys, nest.children):
            arrays[key] = self._with_entries(child, arrays[key], buffer)
        return arrays

    cdef object _build(self, Nest nest, object out):
        cdef Py_ssize_t i
        cdef dict built
        if nest.children is None:
            return self._leaf(nest, out)
        if out is not None:
            out = parts_of(nest, out, True, f"out for {nest.name}")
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
        cdef cnp.npy_intp[MAX_HANDLE_AXES + 1 + MAX_AXES] dims
        cdef int axis, ndim = self.batch_axes
        cdef cnp.ndarray array
        for axis in range(ndim):
            dims[axis] = self.batch_dims[axis]
        if leaf.timed:
            dims[ndim] = self.time + leaf.one_longer
            ndim += 1
        for axis in range(leaf.ndim):
            dims[ndim + axis] = leaf.dims[axis]
        ndim += leaf.ndim
        if out is None:
            array = recycled_empty(leaf.dtype, ndim, dims)
            self.fresh_bytes += cnp.PyArray_NBYTES(array)
        elif leaf.has_entries:
            refuse_target(leaf.name)
        else:
            shape = tuple([dims[axis] for axis in range(ndim)])
            array = as_target(out, leaf.dtype, shape, leaf.name)
        self.pointers[leaf.index] = <uint8_t*>array.data
        self.nbytes += leaf.nbytes * (self.time if leaf.timed else 1)
        return array


cdef OutputArrays new_batch(
    Nest plan, size_t num_outputs, tuple batch_shape, Py_ssize_t time, object out
):
    """The arrays of a plan: those that `out` has, and fresh ones."""
    cdef OutputArrays batch = OutputArrays.__new__(OutputArrays)
    cdef size_t length, count = 1
    for length in batch_shape:
        batch.batch_dims[batch.batch_axes] = length
        batch.batch_axes += 1
        count *= length
    batch.time, batch.plan = time, plan
    batch.pointers.resize(num_outputs)
    batch.arrays = batch._build(plan, out)
    # The system grants each array without memory behind it, and kills the process that fills them.
    cdef size_t needed = batch.fresh_bytes + count * sizeof(int64_t)  # It needs slots too.
    if needed > FITS_ANY_MACHINE and needed > machine.memory_bytes():
        raise MemoryError(
            f"this batch would take {needed / 1e9:,.1f} GB, but this machine has "
            f"{machine.memory_bytes() / 1e9:,.1f} GB: read fewer steps or fields at a time"
        )
    return batch


cdef object with_callers_objects(object arrays, object out):
    """Changes the batch to hold the caller's tensors in place of the views of them."""
    if out is None:
        return arrays
    if isinstance(arrays, dict):
        for key, given in as_mapping(out).items():
            if key in <dict>arrays:
                arrays[key] = with_callers_objects(arrays[key], given)
        return arrays
    if isinstance(arrays, tuple):
        return tuple([with_callers_objects(part, given) for part, given in zip(arrays, out)])
    return out


cdef object paired(object batch, object out, str name, list pairs):
    """Lists each of the batch's arrays with its checked target in `out`, if it has one."""
    if out is None:
        return
    if isinstance(batch, Ragged.Rows) or getattr(batch, "dtype", None) == object:
        refuse_target(name)
    if not isinstance(batch, (dict, tuple)):
        pairs.append((as_target(out, batch.dtype, batch.shape, name), batch))
        return
    parts = parts_of(Nest.branch(name, batch), out, True, f"out for {name}")
    for key in parts if isinstance(batch, dict) else range(len(parts)):
        paired(batch[key], parts[key], key if name == "the batch" else f"{name}[{key!r}]", pairs)


def copied_to(batch, out):
    """A finished batch, copied into the arrays or tensors that `out` has, once all are checked."""
    cdef list pairs = []
    paired(batch, out, "the batch", pairs)
    for target, array in pairs:
        np.copyto(target, array)
    return with_callers_objects(batch, out)
