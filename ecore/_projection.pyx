"""Binds the random projection's kernels."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint8_t

from ecore._convert cimport FLOAT32, FLOAT64, as_rows, new_matrix, require_finite
from ecore._runtime cimport share_runtime

import numpy as np

cnp.import_array()
share_runtime()


cdef extern from "projection.hpp" namespace "ecore" nogil:
    cdef cppclass Projection:
        const uint8_t* signs
        size_t inputs, dim
        void project_rows[Input](const Input* rows, size_t count, float* out) except +
        size_t rows_costing(size_t weights)


ctypedef fused number:
    uint8_t
    float
    double

cdef cnp.dtype UINT8 = np.dtype(np.uint8)
cdef size_t WEIGHTS_PER_CHUNK = 1 << 28


cdef cnp.dtype kernel_dtype(object value):
    """The narrowest dtype with a kernel that loses nothing. All three give the same bits."""
    dtype = getattr(value, "dtype", None)
    if dtype is UINT8:
        return UINT8
    name = str(dtype).removeprefix("torch.")
    return UINT8 if name == "uint8" else FLOAT32 if name == "float32" else FLOAT64


cdef int run(Projection* projection, const number* rows, size_t count, float* out) except -1:
    cdef size_t start = 0, length
    while start < count:
        if start > 0:
            PyErr_CheckSignals()
        length = min(count - start, projection.rows_costing(WEIGHTS_PER_CHUNK))
        with nogil:
            projection.project_rows(
                rows + start * projection.inputs, length, out + start * projection.dim
            )
        start += length
    return 0


def project(cnp.ndarray signs not None, tuple input_shape not None, size_t dim, observations):
    """Keys of shape (m, dim), or (dim,) for one observation. `signs` must fit the two shapes."""
    cdef cnp.dtype dtype = kernel_dtype(observations)
    cdef cnp.ndarray rows
    rows, single = as_rows(observations, dtype, input_shape, "observations")
    cdef size_t count = rows.shape[0]
    cdef cnp.ndarray keys = new_matrix(count, dim, cnp.NPY_FLOAT32)
    cdef float* out = <float*>keys.data

    cdef Projection projection
    projection.signs = <const uint8_t*>signs.data
    projection.inputs = signs.shape[1]
    projection.dim = dim
    if dtype is UINT8:
        run(&projection, <const uint8_t*>rows.data, count, out)
    else:
        if dtype is FLOAT32:
            run(&projection, <const float*>rows.data, count, out)
        else:
            run(&projection, <const double*>rows.data, count, out)
        # Every input reaches every output, so the small result shows any bad input.
        if not np.isfinite(keys).all():
            require_finite(rows, "observations")
            largest = np.abs(rows).max()
            raise ValueError(f"observations must give keys that fit float32, got up to {largest}")
    return keys[0] if single else keys
