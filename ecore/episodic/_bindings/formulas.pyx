"""Returns, bonuses and gradients: the memories' arithmetic on plain arrays."""

cimport numpy as cnp
from libc.math cimport sqrt

from ecore._core.convert cimport (
    BOOL, FLOAT32, FLOAT64, as_array, as_column, as_shaped, new_vector, require_finite
)

import math

import numpy as np

cnp.import_array()

cdef extern from "episodic/formulas.hpp" namespace "ecore::episodic" nogil:
    void pull "ecore::episodic::pull_gradients"(
        const float*, const float*, const double*, size_t, size_t, size_t, double*, double*
    )
    void discount "ecore::episodic::discounted_sums"(const double*, size_t, double, double*)


def discounted_sums(rewards, Py_ssize_t count, double gamma, str name):
    """For each of `count` steps, the discounted sum of the rewards from there on."""
    cdef cnp.ndarray given = require_finite(as_column(rewards, FLOAT64, count, name, True), name)
    cdef cnp.ndarray sums = new_vector(count, cnp.NPY_FLOAT64)
    discount(<const double*>given.data, count, gamma, <double*>sums.data)
    return require_finite(sums, f"the discounted sums of {name}")


def visit_bonuses(counts, matched, double beta, double on_miss):
    """β/√N for these counts where `matched`, which None makes those above 0. Else `on_miss`."""
    cdef cnp.ndarray visits = as_array(counts, FLOAT64, "counts")
    cdef cnp.ndarray hits = None if matched is None else as_array(matched, BOOL, "matched")
    cdef cnp.ndarray bonuses = cnp.PyArray_EMPTY(visits.ndim, visits.shape, cnp.NPY_FLOAT64, 0)
    cdef Py_ssize_t i
    cdef double count
    cdef bint is_hit
    for i in range(cnp.PyArray_SIZE(visits)):
        count = (<const double*>visits.data)[i]
        is_hit = count > 0 if hits is None else hits.data[i] != 0
        (<double*>bonuses.data)[i] = beta / sqrt(max(count, 1.0)) if is_hit else on_miss
    return bonuses if bonuses.ndim else bonuses[()]


def pull_gradients(queries, keys, pulls, Py_ssize_t dim):
    """Returns the gradients of the queries and of the keys.

    A key's is pull × (query − key), and a query's is minus the sum of its keys'.
    """
    cdef tuple shape = np.shape(pulls)
    cdef size_t count = math.prod(shape[:-1]), k = shape[-1]
    cdef cnp.ndarray factors = as_shaped(pulls, FLOAT64, shape, "pulls")
    cdef cnp.ndarray starts = as_shaped(keys, FLOAT32, (*shape, dim), "forward.neighbors.keys")
    cdef cnp.ndarray ends = as_shaped(queries, FLOAT32, (*shape[:-1], dim), "forward.queries")
    cdef cnp.ndarray on_queries = np.empty((*shape[:-1], dim)), on_keys = np.empty((*shape, dim))
    with nogil:
        pull(
            <const float*>ends.data, <const float*>starts.data, <const double*>factors.data,
            count, k, dim, <double*>on_queries.data, <double*>on_keys.data,
        )
    return on_queries, on_keys
