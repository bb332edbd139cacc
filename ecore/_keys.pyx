"""The one host copy of a backend's keys."""

from ecore._runtime cimport share_runtime

share_runtime()


cdef class Keys:
    """Owns a native KeyStore and the lock that guards it."""

    def __cinit__(self, size_t capacity, size_t dim):
        self.store = new KeyStore(capacity, dim)
        self.lock = Lock()

    def __dealloc__(self):
        del self.store
