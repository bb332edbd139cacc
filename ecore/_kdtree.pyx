"""The native KD-tree, as an index on a backend's keys."""

cimport cython
from libc.stdint cimport uint64_t

from ecore._keys cimport KeyIndex, Keys, KeyStore
from ecore._runtime cimport share_runtime

share_runtime()

cdef extern from "kdtree/index.hpp" namespace "ecore::kdtree" nogil:
    cdef cppclass Index(KeyIndex):
        Index(const KeyStore& store) except +
        uint64_t bytes_read()


@cython.final
cdef class KdTree:
    """Gives keys a KD-tree, which they own and keep up to date from then on."""

    cdef Keys keys
    cdef Index* index

    def __cinit__(self, Keys keys not None):
        with keys.lock:
            if keys.store.indexed():
                raise ValueError("keys must not have an index yet")
            self.keys = keys
            self.index = new Index(keys.store[0])
            keys.store.attach(self.index)

    @property
    def bytes_read(self):
        """The bytes of boxes, codes and keys that all searches so far have read."""
        return self.index.bytes_read()
