"""Turns arrays as users have them into clean ones, or says why not.

A clean array is C-contiguous, aligned and of the native dtype asked for. It may be the caller's
own, and read-only: copy from it, and never write to it or keep it.
"""

cimport numpy as cnp
from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport INFINITY, fabsf
from libc.stdint cimport INT32_MAX, int64_t, uint64_t

import numpy as np

from ecore._core.checks import as_flag, as_int

cnp.import_array()

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

# Squared distances between such keys stay finite even in float32, at moderate widths.
cdef float KEY_LIMIT = 1e17


cdef Py_ssize_t as_count(object value, str name, Py_ssize_t low) except -1:
    if type(value) is int and low <= value <= INT32_MAX:
        return value
    return as_int(value, name, low, INT32_MAX)


cdef bint is_set(object value, str name) except -1:
    return value is True or (value is not False and as_flag(value, name))


cdef inline bint is_clean(object value, cnp.dtype dtype):
    return (
        cnp.PyArray_CheckExact(value)
        and <void*>cnp.PyArray_DESCR(<cnp.ndarray>value) == <void*>dtype
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)
    )


cdef object untangled(object value, int depth):
    """Replaces tensors and object arrays, however nested in lists, by what NumPy can stack."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # NumPy has no bfloat16.
        return value.numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, (list, tuple)) and depth > 0:
        return [untangled(item, depth - 1) for item in value]
    return value


cdef cnp.ndarray as_numbers(object value, str name):
    """An array of booleans, integers or floats, in whichever dtype and layout came."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or (<cnp.ndarray>array).descr.type_num == cnp.NPY_OBJECT:
        try:
            array = np.asarray(untangled(value, 8))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} must be a regular array of numbers: {error}") from None
    if (<cnp.ndarray>array).descr.kind not in b"biuf":
        if array.size == 1 and type(array.item()) is int:
            raise ValueError(f"{name} must fit 64 bits, got {array.item()}")
        came = type(value).__name__ if array.ndim == 0 else f"an array of {array.dtype}"
        raise TypeError(f"{name} must hold real numbers, got {came}")
    return array


cdef cnp.ndarray narrowed(cnp.ndarray array):
    """The commonest cast, float64 to float32, without NumPy's overhead. None on overflow."""
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(array.ndim, array.shape, cnp.NPY_FLOAT32, 0)
    cdef const double* source = <const double*>array.data
    cdef float* target = <float*>result.data
    cdef int overflows = 0
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(array)):
        target[i] = <float>source[i]
        overflows |= fabsf(target[i]) == INFINITY
    return None if overflows else result


cdef cnp.ndarray cast(cnp.ndarray array, cnp.dtype dtype, str name):
    if is_clean(array, dtype):
        return array
    if dtype is FLOAT32 and is_clean(array, FLOAT64):
        result = narrowed(array)
        if result is not None:
            return result
    if cnp.PyArray_CanCastSafely(array.descr.type_num, dtype.type_num):
        return array.astype(dtype, order="C")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if dtype.kind == b"f":
            changed = np.isinf(result) & np.isfinite(array)
        else:
            changed = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
            if array.descr.kind == b"f" and dtype.kind != b"b":
                # Some CPUs saturate, and the saturated value rounds back to the original.
                changed |= array.astype(np.float64) >= float(np.iinfo(dtype).max + 1)
    if changed.any():
        raise ValueError(f"{name} must fit {dtype} without changing, got {array[changed][0]}")
    return result


cpdef cnp.ndarray as_array(object value, cnp.dtype dtype, str name):
    """A clean array of any shape. Floats round; a cast that changes meaning is refused."""
    if is_clean(value, dtype):
        return <cnp.ndarray>value
    return cast(as_numbers(value, name), dtype, name)


cdef tuple shape_of(cnp.ndarray array):
    return (<object>array).shape


cdef bint ends_with(cnp.ndarray array, int first_axis, tuple shape) except -1:
    """Whether the axes from `first_axis` on are exactly `shape`."""
    if array.ndim - first_axis != len(shape):
        return False
    cdef int axis
    for axis in range(first_axis, array.ndim):
        if array.shape[axis] != <Py_ssize_t>shape[axis - first_axis]:
            return False
    return True


cdef list squeezed(tuple shape):
    return [length for length in shape if length != 1]


cpdef cnp.ndarray as_shaped(object value, cnp.dtype dtype, tuple shape, str name):
    """A clean array of this shape. Only axes of length 1 may be added or dropped."""
    cdef cnp.ndarray array = as_array(value, dtype, name)
    if ends_with(array, 0, shape):
        return array
    if squeezed(shape_of(array)) == squeezed(shape) or (shape_of(array) == (0,) and 0 in shape):
        return array.reshape(shape)
    raise ValueError(f"{name} must have shape {shape}, got {shape_of(array)}")


cdef tuple split_rows(cnp.ndarray array, tuple row_shape, str name):
    """The array, reshaped if it has spare axes, and whether it is one row with no batch axis."""
    if ends_with(array, 0, row_shape):
        return array, True
    if ends_with(array, 1, row_shape):
        return array, False
    cdef tuple shape = shape_of(array)
    if shape == (0,):
        return array.reshape((0, *row_shape)), False
    if len(shape) > len(row_shape):
        for axis in range(len(shape) - len(row_shape)):
            if squeezed(shape[:axis] + shape[axis + 1:]) == squeezed(row_shape):
                return array.reshape((shape[axis], *row_shape)), False
    if squeezed(shape) == squeezed(row_shape):
        return array.reshape(row_shape), True
    batch_shape = ", ".join(["m", *map(str, row_shape)]) if row_shape else "m,"
    raise ValueError(f"{name} must have shape {row_shape} or ({batch_shape}), got {shape}")


cpdef tuple as_rows(object value, cnp.dtype dtype, tuple row_shape, str name):
    """A clean (m, *row_shape) array, and whether one row came with no batch axis."""
    cdef cnp.ndarray array
    array, single = split_rows(as_array(value, dtype, name), row_shape, name)
    return (array[None] if single else array), single


cpdef cnp.ndarray as_column(
    object value, cnp.dtype dtype, Py_ssize_t count, str name, bint broadcast=False
):
    """A clean (count,) array. With `broadcast`, one scalar serves the whole batch."""
    cdef cnp.ndarray array = as_array(value, dtype, name)
    if array.ndim == 1 and array.shape[0] == count:
        return array
    if array.ndim == 0 and (broadcast or count == 1):
        return array.repeat(count)
    return as_shaped(array, dtype, (count,), name)


cpdef tuple as_indices(object value, object limit, str name):
    """A clean (m,) int64 array, and whether one scalar came.

    Raises IndexError outside [0, limit). A limit of None allows any value, as for handles.
    """
    cdef cnp.ndarray array = value if is_clean(value, INT64) else as_numbers(value, name)
    if array.descr.kind == b"b":
        raise TypeError(f"{name} must hold integers, got booleans")
    array, single = as_rows(array, INT64, (), name)
    if limit is None:
        return array, single
    cdef const int64_t* indices = <const int64_t*>array.data
    cdef uint64_t end = limit
    cdef Py_ssize_t i
    for i in range(array.shape[0]):
        if <uint64_t>indices[i] >= end:
            raise IndexError(f"{name} must be in [0, {limit}), got {indices[i]}")
    return array, single


ctypedef fused real:
    float
    double


cdef bint all_within(const real* values, Py_ssize_t count, real limit) noexcept:
    """False for NaN too. It has no early exit, so that the compiler vectorises it."""
    cdef int outside = 0
    cdef Py_ssize_t i
    for i in range(count):
        outside |= not ((values[i] <= limit) & (values[i] >= -limit))
    return not outside


cpdef tuple as_keys(object value, Py_ssize_t dim, str name):
    """Clean (m, dim) float32 keys within ±1e17, and whether one came with no batch axis."""
    cdef tuple rows = as_rows(value, FLOAT32, (dim,), name)
    cdef cnp.ndarray keys = rows[0]
    if not all_within[float](<const float*>keys.data, cnp.PyArray_SIZE(keys), KEY_LIMIT):
        bad = keys[~(np.abs(keys) <= KEY_LIMIT)][0]
        raise ValueError(f"{name} must be finite and within ±1e17, got {bad}")
    return rows


cpdef cnp.ndarray require_finite(cnp.ndarray array, str name):
    """Returns the array, or raises ValueError if it holds a NaN or an infinity."""
    cdef Py_ssize_t count = cnp.PyArray_SIZE(array)
    cdef bint finite
    if is_clean(array, FLOAT32):
        finite = all_within[float](<const float*>array.data, count, FLT_MAX)
    elif is_clean(array, FLOAT64):
        finite = all_within[double](<const double*>array.data, count, DBL_MAX)
    else:
        finite = np.isfinite(array).all()
    if not finite:
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")
    return array
