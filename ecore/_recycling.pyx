"""Large result arrays, in the memory of earlier results that nothing refers to any more.

malloc returns a freed batch of images to the system, and faulting its pages back in costs ten times
as much as filling them. So a few such blocks are kept. The GIL guards the list of them.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    cnp.ndarray PyArray_NewFromDescr(
        PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, PyObject*
    )

cdef enum:
    RECYCLED_FROM = 64 << 10  # malloc keeps smaller blocks by itself
    MAX_IDLE_BLOCKS = 32
    MAX_IDLE_BYTES = 64 << 20

cdef list idle = []  # oldest first
cdef Py_ssize_t idle_bytes = 0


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
        if self.block is None:
            return
        idle.append(self.block)
        idle_bytes += self.block.shape[0]
        while idle_bytes > MAX_IDLE_BYTES or len(idle) > MAX_IDLE_BLOCKS:
            idle_bytes -= len(idle.pop(0))


cdef cnp.ndarray take_block(cnp.npy_intp size):
    global idle_bytes
    cdef Py_ssize_t i
    for i in reversed(range(len(idle))):  # the newest is likeliest to be in the cache
        if (<cnp.ndarray>idle[i]).shape[0] == size:
            idle_bytes -= size
            return idle.pop(i)
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)


cdef cnp.ndarray recycled_empty(cnp.dtype dtype, int ndim, cnp.npy_intp* dims):
    """An uninitialised C-contiguous array that shares memory with no living one."""
    cdef double size = dtype.itemsize  # a double cannot overflow
    cdef int axis
    for axis in range(ndim):
        size *= dims[axis]
    if not RECYCLED_FROM <= size <= MAX_IDLE_BYTES:
        Py_INCREF(dtype)
        return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, dims, NULL, NULL, 0, NULL)
    cdef Lease lease = Lease.__new__(Lease)
    lease.block = take_block(<cnp.npy_intp>size)
    Py_INCREF(dtype)
    cdef cnp.ndarray array = PyArray_NewFromDescr(
        &PyArray_Type, dtype, ndim, dims, NULL, lease.block.data, cnp.NPY_ARRAY_CARRAY, NULL
    )
    cnp.set_array_base(array, lease)
    return array
