"""The native KD-tree, as an index on a backend's keys."""

from ecore._keys cimport KeyIndex, Keys, KeyStore
from ecore._runtime cimport share_runtime

share_runtime()

cdef extern from "kdtree/index.hpp" namespace "ecore::kdtree" nogil:
    cdef cppclass Index(KeyIndex):
        Index(const KeyStore& store) except +


def attach(Keys keys not None):
    """Gives the keys a KD-tree, which they own and keep up to date from then on."""
    with keys.lock:
        keys.store.attach(new Index(keys.store[0]))
