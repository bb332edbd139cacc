"""Copies and hashes many spans of bytes in one call. Every span is checked against its array."""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

import numpy as np

cdef extern from "base/hash_bytes.hpp" namespace "ecore" nogil:
    uint64_t hash_bytes(uint64_t hash, const uint8_t* data, size_t size)


@cython.boundscheck(False)
@cython.wraparound(False)
cdef int require_within(
    const int64_t[::1] starts, const int64_t[::1] lengths, Py_ssize_t size
) except -1:
    cdef Py_ssize_t i
    if starts.shape[0] != lengths.shape[0]:
        raise ValueError("each span needs a start and a length")
    for i in range(starts.shape[0]):
        if not (0 <= starts[i] <= size and 0 <= lengths[i] <= size - starts[i]):
            raise ValueError("a span of bytes lies outside its array")
    return 0


@cython.boundscheck(False)
@cython.wraparound(False)
def copy_spans(
    const uint8_t[::1] source not None,
    const int64_t[::1] source_starts not None,
    uint8_t[::1] target not None,
    const int64_t[::1] target_starts not None,
    const int64_t[::1] lengths not None,
):
    cdef Py_ssize_t i
    require_within(source_starts, lengths, source.shape[0])
    require_within(target_starts, lengths, target.shape[0])
    with nogil:
        for i in range(lengths.shape[0]):
            if lengths[i]:
                memcpy(&target[target_starts[i]], &source[source_starts[i]], lengths[i])


@cython.boundscheck(False)
@cython.wraparound(False)
def hash_spans(
    const uint8_t[::1] data not None,
    const int64_t[::1] starts not None,
    const int64_t[::1] lengths not None,
):
    cdef Py_ssize_t i
    require_within(starts, lengths, data.shape[0])
    hashes = np.empty(lengths.shape[0], np.uint64)
    cdef uint64_t[::1] out = hashes
    with nogil:
        for i in range(lengths.shape[0]):
            out[i] = hash_bytes(0, &data[starts[i]], lengths[i])
    return hashes
