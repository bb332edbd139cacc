"""Turns arrays as users have them into clean ones, or says why not.

A clean array is C-contiguous, aligned and of the native dtype asked for. It may be the caller's
own, and read-only: copy from it, and never write to it or keep it. Other libraries' values come in
by `__array__`, DLPack, `__index__` and `keys()`, so none of those libraries is imported.
"""

cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport fabs
from libc.stdint cimport INT32_MAX, INT64_MAX, INT64_MIN, int64_t, uint64_t
from libc.string cimport memcpy

import operator
from collections.abc import Mapping, MappingView, Set

import numpy as np

from ecore._core.checks import as_flag, as_int, dtype_name

cnp.import_array()

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

cdef extern from "knn/key_limit.hpp":
    const float KEY_LIMIT "ecore::knn::kKeyLimit"

cdef extern from "base/checked_cast.hpp" namespace "ecore":
    cdef struct NumberType:
        char kind
        size_t size

    size_t checked_cast(const void* source, NumberType, void* target, NumberType, size_t count)

cdef tuple DLPACK_CPU = (1, 0)  # The kind of device, and its number.

cdef str ROUNDING_ADVICE = (
    ". This integer would be rounded: convert it to a float first if that is meant, and otherwise "
    "keep it in an integer dtype, as ids are and as a field or payload can be"
)


cdef Py_ssize_t as_count(object value, str name, Py_ssize_t low) except -1:
    if type(value) is int and low <= value <= INT32_MAX:
        return value
    return as_int(value, name, low, INT32_MAX)


cdef bint is_set(object value, str name) except -1:
    return value is True or (value is not False and as_flag(value, name))


cpdef str place_of(tuple index):
    """The words that tell where a bad value is. A scalar needs none."""
    if not index:
        return ""
    return f" at index {index[0] if len(index) == 1 else index}"


cdef object refusal(str problem, object array, Py_ssize_t position, str advice=""):
    """A ValueError for the value at a flat position. Its `index` lets a caller say more."""
    index = tuple(map(int, np.unravel_index(position, array.shape)))
    error = ValueError(f"{problem}, got {array[index]}{place_of(index)}{advice}")
    error.index = index
    return error


cpdef dict as_mapping(object value):
    """A dict of the parts of a mapping, a table or a structured array. None for anything else.

    It asks for the keys, because a TensorDict iterates over its rows.
    """
    if type(value) is dict:
        return value
    if isinstance(value, (np.ndarray, np.void)):
        names = value.dtype.names
        return None if names is None else {name: value[name] for name in names}
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        return {key: value[key] for key in value.keys()}
    return None


cdef object from_tensor(object tensor):
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":  # It is too common to pay for torch's exception.
        return tensor.float().numpy()
    try:
        return tensor.numpy()
    except TypeError:  # NumPy has no bfloat16 and no float8. float32 holds them exactly.
        if not tensor.is_floating_point():
            raise
        return tensor.float().numpy()


class CopiedToHost:
    """Asks an array on a device for a copy on the CPU, as NumPy itself can only from 2.1 on."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | {"dl_device": DLPACK_CPU})


cdef object from_dlpack(object value):
    is_on_host = not hasattr(value, "__dlpack_device__") or value.__dlpack_device__() == DLPACK_CPU
    return np.from_dlpack(value if is_on_host else CopiedToHost(value))


cdef object untangled(object value, int depth):
    """Replaces other libraries' values, however nested in lists, by what NumPy can stack."""
    if isinstance(value, (int, float, str, bytes)):
        return value
    if isinstance(value, Mapping):
        return None
    if hasattr(value, "detach"):
        return from_tensor(value)
    if hasattr(value, "__array__"):
        try:
            value = np.asarray(value)
        except TypeError:  # An array on a device may refuse to be copied without being asked.
            if not hasattr(value, "__dlpack__"):
                raise
            return from_dlpack(value)
        if value.dtype != object:
            return in_numpys_own_dtype(value)
        value = value.tolist()
    elif hasattr(value, "__dlpack__"):
        return from_dlpack(value)
    elif hasattr(value, "__index__"):
        return operator.index(value)
    if isinstance(value, (list, tuple, MappingView)) and depth > 0:
        return [untangled(item, depth - 1) for item in value]
    return value


cdef cnp.ndarray in_numpys_own_dtype(cnp.ndarray array):
    """Widens a small type that another library has added to NumPy, such as JAX's bfloat16."""
    if cnp.PyTypeNum_ISUSERDEF(array.descr.type_num):
        for wider in (np.int8, np.float32):
            if np.can_cast(array.dtype, wider):
                return array.astype(wider)
    return array


cdef str odd_one_out(object items):
    """Says which row of an irregular list is unlike the first, if one is."""
    try:
        shapes = [np.shape(item) for item in items]
    except (TypeError, ValueError):
        return ""
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            return f"row {row} has shape {shape}, but row 0 has {shapes[0]}"
    return ""


cdef object not_numbers(object value, cnp.ndarray array, str name):
    """The error for an array of something else."""
    if array.size == 1 and type(array.item()) is int:
        return ValueError(f"{name} must fit 64 bits, got {array.item()}")
    came = type(value).__name__ if array.ndim == 0 else f"an array of {array.dtype}"
    if array.ndim and array.dtype == object:
        for index, item in np.ndenumerate(array):
            if not isinstance(item, (int, float, np.number)):
                came += f", with no number{place_of(index)}"
                break
    return TypeError(f"{name} must hold real numbers, got {came}")


cdef cnp.ndarray stacked(object value, str name):
    """The array that NumPy makes of a value. It turns integers that are among floats into floats."""
    try:
        # torch would refuse a tensor that has a gradient, and takes ten times as long to do so.
        has_gradient = getattr(value, "requires_grad", None) is True and hasattr(value, "cpu")
        array = np.asarray(from_tensor(value) if has_gradient else value)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or (<cnp.ndarray>array).descr.type_num == cnp.NPY_OBJECT:
        plain = None
        try:
            plain = untangled(value, 8)
            array = np.asarray(plain)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            problem = odd_one_out(plain) or error
            raise ValueError(f"{name} must be a regular array of numbers: {problem}") from None
    array = in_numpys_own_dtype(array)
    if (<cnp.ndarray>array).descr.kind not in b"biuf":
        raise not_numbers(value, array, name)
    return array


cdef bint may_hide_integers(object value, cnp.ndarray array) except -1:
    """Whether NumPy chose a float dtype for a container, which may have held integers too."""
    if array.descr.kind != b"f" or array.ndim == 0:
        return False
    dtype = getattr(value, "dtype", None)
    return dtype is None or (isinstance(dtype, np.dtype) and dtype.kind == "O")


cdef bint any_reaches(cnp.ndarray array, double limit) except -1:
    if is_clean(array, FLOAT32):
        return not all_within(<const float*>array.data, cnp.PyArray_SIZE(array), limit - 1)
    cdef cnp.ndarray wide = array if is_clean(array, FLOAT64) else array.astype(FLOAT64, order="C")
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(wide)):
        if fabs((<const double*>wide.data)[i]) >= limit:
            return True
    return False


cdef cnp.ndarray with_integers_kept(object value, cnp.ndarray result, str name):
    """Returns what a container's numbers became, or refuses an integer in it that has changed."""
    cdef int size = result.descr.itemsize if result.descr.kind == b"f" else 8
    if any_reaches(result, 2.0 ** (11 if size == 2 else 24 if size == 4 else 53)):
        items = np.array(untangled(value, 8), object)
        for position, (item, kept) in enumerate(zip(items.flat, result.ravel().tolist())):
            if not isinstance(item, float) and np.asarray(item).dtype.kind in "iu":
                if int(item) != kept:
                    dtype = result.descr if result.descr.kind == b"f" else "a list with floats"
                    problem = f"{name} must fit {dtype} without changing"
                    raise refusal(problem, items, position, ROUNDING_ADVICE)
    return result


cpdef cnp.ndarray as_numbers(object value, str name):
    """An array of booleans, integers or floats, in whichever dtype and layout came."""
    if is_real_array(value):
        return <cnp.ndarray>value
    cdef cnp.ndarray array = stacked(value, name)
    return with_integers_kept(value, array, name) if may_hide_integers(value, array) else array


cdef inline bint is_real_array(object value) noexcept:
    if not cnp.PyArray_CheckExact(value):
        return False
    cdef int number = cnp.PyArray_TYPE(<cnp.ndarray>value)
    return number <= cnp.NPY_LONGDOUBLE or number == cnp.NPY_FLOAT16


cdef inline NumberType number_type(cnp.dtype dtype) noexcept:
    return NumberType(dtype.kind, dtype.itemsize)


cdef cnp.ndarray cast(cnp.ndarray array, cnp.dtype dtype, str name):
    if is_clean(array, dtype):
        return array
    if array.descr.kind == dtype.kind and array.descr.itemsize == dtype.itemsize:
        return array.astype(dtype, order="C")
    if not cnp.PyArray_ISCARRAY_RO(array):  # That tests the byte order too.
        array = array.astype(cnp.PyArray_DescrFromType(array.descr.type_num), order="C")
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(array.ndim, array.shape, dtype.type_num, 0)
    cdef size_t count = cnp.PyArray_SIZE(array)
    cdef size_t kept = checked_cast(
        array.data, number_type(array.descr), result.data, number_type(dtype), count
    )
    if kept < count:
        advice = ROUNDING_ADVICE if dtype.kind == b"f" and array.descr.kind != b"f" else ""
        raise refusal(f"{name} must fit {dtype} without changing", array, kept, advice)
    return result


cdef cnp.ndarray from_python_number(object value, cnp.dtype dtype):
    """A quick way to a 0-d array. None if the value is anything else, or may not fit."""
    cdef double real
    cdef int64_t whole
    cdef const void* source
    cdef NumberType given
    if isinstance(value, float):
        real = value
        source, given = &real, NumberType(ord("f"), 8)
    elif isinstance(value, int) and INT64_MIN <= value <= INT64_MAX:
        whole = value
        source, given = &whole, NumberType(ord("i"), 8)
    else:
        return None
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(0, NULL, dtype.type_num, 0)
    return result if checked_cast(source, given, result.data, number_type(dtype), 1) else None


cpdef cnp.ndarray as_array(object value, cnp.dtype dtype, str name):
    """A clean array of any shape. Floats round; any other value that would change is refused."""
    if is_real_array(value):
        return cast(<cnp.ndarray>value, dtype, name)
    cdef cnp.ndarray array = from_python_number(value, dtype)
    if array is not None:
        return array
    array = stacked(value, name)
    if may_hide_integers(value, array):
        return with_integers_kept(value, cast(array, dtype, name), name)
    return cast(array, dtype, name)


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


def listed(integers):
    """Lets a set stand for handles, ids or indices, and spares a range NumPy's slow loop."""
    if type(integers) is range and max(map(abs, (integers.start, integers.stop))) < 2**31:
        return np.arange(integers.start, integers.stop, integers.step)
    if type(integers) is int or type(integers) is list or cnp.PyArray_Check(integers):
        return integers
    return list(integers) if isinstance(integers, Set) else integers


cpdef tuple as_indices(object value, object limit, str name):
    """A clean (m,) int64 array, and whether one scalar came.

    Raises IndexError outside [0, limit). A limit of None allows any value.
    """
    cdef cnp.ndarray array = value if is_clean(value, INT64) else as_numbers(listed(value), name)
    if array.descr.kind == b"b":
        raise TypeError(f"{name} must hold integers, got booleans")
    array, single = as_rows(array, INT64, (), name)
    if limit is None:
        return array, single
    cdef const int64_t* indices = <const int64_t*>array.data
    cdef uint64_t end = limit, signs = 0
    cdef Py_ssize_t i
    for i in range(array.shape[0]):  # This loop vectorises. The next finds the fault, if any.
        signs |= <uint64_t>indices[i] | (end - 1 - <uint64_t>indices[i])
    for i in range(array.shape[0] if signs >> 63 else 0):
        if <uint64_t>indices[i] >= end:
            place = "" if single else place_of((i,))
            raise IndexError(f"{name} must be in [0, {limit}), got {indices[i]}{place}")
    return array, single


cdef tuple exact_range(object value, cnp.ndarray array):
    """The name of the type that `value` came in, and the integer up to which it holds them all."""
    cdef int bits = 8 * array.descr.itemsize
    given = getattr(value, "dtype", None)
    if given is not None and given is not array.descr:
        name = dtype_name(given)
        if name.startswith(("bfloat", "float8", "float6_", "float4")):  # They have been widened.
            return name, 256 if name == "bfloat16" else 2
    if array.descr.kind == b"f":
        return array.descr, 1 << (np.finfo(array.descr).nmant + 1)
    return array.descr, (<object>1 << (bits - (array.descr.kind == b"i"))) - 1


cpdef cnp.ndarray as_handle_array(object value, object largest_issued, str name):
    """A clean int64 array of any shape. `largest_issued()` is the memory's greatest handle so far.

    A handle that was wrapped or rounded looks like any other number, and may name another entry.
    So the type is refused, whatever its values, once any handle would not survive in it.
    """
    if is_clean(value, INT64):
        return <cnp.ndarray>value
    cdef cnp.ndarray array = as_numbers(listed(value), name)
    if array.descr.kind == b"b":
        raise TypeError(f"{name} must hold integers, got booleans")
    if array.descr.type_num != cnp.NPY_INT64 and cnp.PyArray_SIZE(array):
        dtype, exact = exact_range(value, array)
        if exact < (largest := largest_issued()):
            raise ValueError(
                f"{name} must stay int64, got {dtype}, which is too narrow: it is exact up to "
                f"{exact:,}, and this memory has issued {largest:,}. Keep them as the NumPy array "
                "that they came in, outside JAX (which cuts int64 to int32) and any cast to floats"
            )
    return cast(array, INT64, name)


cpdef tuple as_handles(object value, object largest_issued, str name):
    """A clean (m,) int64 array, and the shape that the handles came in. See `as_handle_array`."""
    cdef cnp.ndarray array = as_handle_array(value, largest_issued, name)
    cdef tuple shape = shape_of(array)
    if array.ndim == 1:
        return array, shape
    if len(shape) > MAX_HANDLE_AXES:
        raise ValueError(f"{name} must have at most {MAX_HANDLE_AXES} axes, got {len(shape)}")
    return array.reshape(-1), shape


cdef bint all_within(const float* values, Py_ssize_t count, float limit) noexcept:
    """False for NaN too. It has no early exit, so that the compiler vectorises it."""
    cdef int outside = 0
    cdef Py_ssize_t i
    for i in range(count):
        outside |= not ((values[i] <= limit) & (values[i] >= -limit))
    return not outside


cdef bint all_finite(const double* values, Py_ssize_t count) noexcept:
    """It tests the bits, because the compiler does not vectorise comparisons of doubles here."""
    cdef uint64_t one = <uint64_t>1 << 52, exponent = 0x7FF * one, bits = 0, carries = 0
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(&bits, values + i, sizeof(bits))
        carries |= (bits & exponent) + one  # Only the largest exponent carries into the sign.
    return carries >> 63 == 0


cpdef tuple as_keys(object value, Py_ssize_t dim, str name):
    """Clean (m, dim) float32 keys within ±1e17, and whether one came with no batch axis."""
    cdef tuple rows = as_rows(value, FLOAT32, (dim,), name)
    cdef cnp.ndarray keys = rows[0]
    if not all_within(<const float*>keys.data, cnp.PyArray_SIZE(keys), KEY_LIMIT):
        given = keys[0] if rows[1] else keys
        bad = ~(np.abs(given) <= KEY_LIMIT)
        raise refusal(f"{name} must be finite and within ±1e17", given, np.argmax(bad))
    return rows


cpdef cnp.ndarray require_finite(cnp.ndarray array, str name):
    """Returns the array, or raises ValueError if it holds a NaN or an infinity."""
    cdef Py_ssize_t count = cnp.PyArray_SIZE(array)
    cdef bint finite
    if is_clean(array, FLOAT32):
        finite = all_within(<const float*>array.data, count, FLT_MAX)
    elif is_clean(array, FLOAT64):
        finite = all_finite(<const double*>array.data, count)
    else:
        finite = np.isfinite(array).all()
    if not finite:
        raise refusal(f"{name} must be finite", array, np.argmin(np.isfinite(array)))
    return array
