"""Binds the random projection's kernels."""

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport uint8_t

from ecore._core.convert cimport FLOAT32, FLOAT64, as_rows, new_matrix, require_finite
from ecore._core.runtime cimport run_in_chunks, share_runtime

import numpy as np

cnp.import_array()
share_runtime()


cdef extern from "episodic/projection.hpp" namespace "ecore::episodic" nogil:
    cdef cppclass Projection:
        const uint8_t* signs
        size_t inputs, dim
        void project_rows[Input](const Input* rows, size_t count, float* out) except +
        size_t rows_costing(size_t weights)


cdef cnp.dtype UINT8 = np.dtype(np.uint8)
cdef size_t WEIGHTS_PER_CHUNK = 1 << 28


cdef cnp.dtype kernel_dtype(object value):
    """The narrowest dtype with a kernel that loses nothing. All three give the same bits."""
    dtype = getattr(value, "dtype", None)
    if dtype is UINT8 or dtype is FLOAT32 or dtype is FLOAT64:
        return dtype
    name = str(dtype).removeprefix("torch.")
    return UINT8 if name == "uint8" else FLOAT32 if name == "float32" else FLOAT64


cdef int project_rows(
    Projection* projection, int kind, const void* rows, float* keys, size_t begin, size_t end
) except -1 nogil:
    cdef size_t first = begin * projection.inputs
    keys += begin * projection.dim
    if kind == cnp.NPY_UINT8:
        projection.project_rows(<const uint8_t*>rows + first, end - begin, keys)
    elif kind == cnp.NPY_FLOAT32:
        projection.project_rows(<const float*>rows + first, end - begin, keys)
    else:
        projection.project_rows(<const double*>rows + first, end - begin, keys)
    return 0


cdef bint all_finite(const float* keys, size_t count) noexcept:
    cdef size_t i
    for i in range(count):
        if not isfinite(keys[i]):
            return False
    return True


def project(cnp.ndarray signs not None, tuple input_shape not None, size_t dim, observations):
    """Keys of shape (m, dim), or (dim,) for one observation. `signs` must fit the two shapes."""
    cdef cnp.dtype dtype = kernel_dtype(observations)
    cdef cnp.ndarray rows
    rows, single = as_rows(observations, dtype, input_shape, "observations")
    cdef size_t count = rows.shape[0]
    cdef cnp.ndarray keys = new_matrix(count, dim, cnp.NPY_FLOAT32)

    cdef Projection projection
    projection.signs = <const uint8_t*>signs.data
    projection.inputs = signs.shape[1]
    projection.dim = dim
    run_in_chunks(
        count, projection.rows_costing(WEIGHTS_PER_CHUNK), False,
        project_rows, &projection, dtype.type_num, <const void*>rows.data, <float*>keys.data,
    )
    # Every input reaches every output, so the small result shows any bad input.
    if dtype is not UINT8 and not all_finite(<const float*>keys.data, count * dim):
        require_finite(rows, "observations")
        largest = np.abs(rows).max()
        raise ValueError(f"observations must give keys that fit float32, got up to {largest}")
    return keys[0] if single else keys
