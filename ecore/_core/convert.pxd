cimport numpy as cnp

cdef enum:
    MAX_HANDLE_AXES = 8

cpdef str place_of(tuple index)
cpdef dict as_mapping(object value)
cpdef cnp.ndarray as_numbers(object value, str name)
cpdef cnp.ndarray as_array(object value, cnp.dtype dtype, str name)
cpdef cnp.ndarray as_shaped(object value, cnp.dtype dtype, tuple shape, str name)
cpdef tuple as_rows(object value, cnp.dtype dtype, tuple row_shape, str name)
cpdef cnp.ndarray as_column(
    object value, cnp.dtype dtype, Py_ssize_t count, str name, bint broadcast=*
)
cpdef tuple as_indices(object value, object limit, str name)
cpdef cnp.ndarray as_handle_array(object value, object largest_issued, str name)
cpdef tuple as_handles(object value, object largest_issued, str name)
cpdef tuple as_keys(object value, Py_ssize_t dim, str name)
cpdef cnp.ndarray require_finite(cnp.ndarray array, str name)
cdef Py_ssize_t as_count(object value, str name, Py_ssize_t low) except -1
cdef bint is_set(object value, str name) except -1

cdef cnp.dtype BOOL, INT64, FLOAT32, FLOAT64


cdef inline bint is_clean(object value, cnp.dtype dtype) noexcept:
    return (
        cnp.PyArray_CheckExact(value)
        and <void*>cnp.PyArray_DESCR(<cnp.ndarray>value) == <void*>dtype
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)
    )


cdef inline cnp.ndarray new_vector(cnp.npy_intp count, int typenum):
    """A fresh, uninitialised array. The calling module must have run cnp.import_array()."""
    return cnp.PyArray_EMPTY(1, &count, typenum, 0)


cdef inline cnp.ndarray new_matrix(cnp.npy_intp rows, cnp.npy_intp columns, int typenum):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_EMPTY(2, shape, typenum, 0)
