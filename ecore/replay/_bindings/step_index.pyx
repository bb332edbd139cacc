"""Ties a backend's keys to a buffer's steps, and turns the slots that it finds into handles."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from ecore._core.convert cimport FLOAT64, INT64, as_shaped
from ecore._core.runtime cimport run_in_chunks, share_runtime
from ecore.backends._key_store cimport LockedKeyStore, KeyStore
from ecore.replay._bindings cimport native
from ecore.replay._bindings.engine cimport Engine

import numpy as np

cnp.import_array()
share_runtime()

cdef extern from "replay/policies/step_index.hpp" namespace "ecore::replay" nogil:
    cdef cppclass NativeIndex "ecore::replay::StepIndex":
        void load(size_t begin, size_t end) except +
        void mark_pinned(uint8_t* flags)
        int64_t next_serial()
        void to_handles(int64_t serial, size_t count, size_t k, double* distances, int64_t* found)

    NativeIndex* attach "ecore::replay::StepIndex::attach"(native.Buffer&, KeyStore&) except +

cdef enum:
    COORDINATES_PER_CHUNK = 1 << 18


cdef int load_rows(NativeIndex* index, size_t begin, size_t end) except -1 nogil:
    index.load(begin, end)
    return 0


@cython.final
cdef class StepIndex:
    """Gives a new engine an empty backend, which only the engine's lock guards from then on."""

    cdef Engine engine
    cdef NativeIndex* index
    cdef cnp.ndarray pinned_flags
    cdef tuple pinned_as_of

    def __cinit__(self, Engine engine not None, backend):
        self.engine = engine
        self.index = attach(engine.buffer[0], (<LockedKeyStore?>backend._keys).store[0])
        engine.backend = backend

    def index_loaded_steps(self):
        cdef size_t chunk = 1 + COORDINATES_PER_CHUNK // (self.engine.backend.dim + 32)
        with self.engine.lock:
            run_in_chunks(self.engine.buffer.size(), chunk, False, load_rows, self.index)

    def search(self, cnp.ndarray queries not None, size_t k, bint pinned_only):
        """(m, k) squared distances and handles, for (m, dim) queries that are ready to compare."""
        cdef tuple shape = (queries.shape[0], k)
        cdef cnp.ndarray distances, found
        cdef int64_t serial
        with self.engine.lock:
            serial = self.index.next_serial()
            allow = self.pinned_mask() if pinned_only else None
            results = self.engine.backend.search(queries, k, allow=allow)
            # A plug-in that overrides `search` may return anything, even arrays that it keeps.
            distances = as_shaped(results[0], FLOAT64, shape, "a backend's distances").copy()
            found = as_shaped(results[1], INT64, shape, "a backend's slots").copy()
            self.index.to_handles(
                serial, queries.shape[0], k, <double*>distances.data, <int64_t*>found.data
            )
        return distances, found

    cdef cnp.ndarray pinned_mask(self):
        """A pinned step keeps its slot until a clear, so two counts tell if the mask is current."""
        cdef tuple now = (self.engine.buffer.clears(), self.engine.buffer.num_pinned())
        cdef cnp.ndarray flags
        if now != self.pinned_as_of:
            flags = np.zeros(self.engine.config.capacity, np.bool_)
            self.index.mark_pinned(<uint8_t*>flags.data)
            self.pinned_flags, self.pinned_as_of = flags, now
        return self.pinned_flags
