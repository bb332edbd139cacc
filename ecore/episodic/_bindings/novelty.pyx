"""Binds episodic novelty to keyed LRU tables, one per environment."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from ecore._core.convert cimport BOOL, as_column, as_indices, as_keys, new_vector
from ecore.episodic._bindings.tables cimport KeyRows, KeyedTables, Rows, Tables
from ecore._core.runtime cimport share_runtime

cnp.import_array()
share_runtime()

cdef extern from "episodic/novelty.hpp" namespace "ecore::episodic" nogil:
    cdef cppclass NativeNovelty "ecore::episodic::Novelty":
        KeyedTables* tables
        size_t k
        double epsilon, cluster_distance, offset, max_similarity
        double distance_sum
        int64_t distance_count
        void peek(const Rows& rows, double* rewards) except +
        void observe(const Rows& rows, const uint8_t* ended, double* rewards) except +


@cython.final
cdef class Novelty:
    """The rewards over these tables, and their running mean. The options come checked."""

    cdef NativeNovelty native
    cdef Tables tables

    def __cinit__(
        self, Tables tables not None, *, size_t k, double epsilon, double cluster_distance,
        double offset, double max_similarity,
    ):
        self.tables = tables
        self.native.tables = tables.native
        self.native.k = k
        self.native.epsilon = epsilon
        self.native.cluster_distance = cluster_distance
        self.native.offset = offset
        self.native.max_similarity = max_similarity

    @property
    def distances_seen(self):
        """The sum of the squared distances to all neighbours so far, and their number."""
        with self.tables._lock:
            return self.native.distance_sum, self.native.distance_count

    @distances_seen.setter
    def distances_seen(self, tuple seen):
        with self.tables._lock:
            self.native.distance_sum, self.native.distance_count = seen

    cdef KeyRows batch(self, object keys, object env_ids):
        cdef Py_ssize_t num_envs = self.tables.num_tables
        rows, single = as_keys(keys, self.tables.dim, "keys")
        if env_ids is not None:
            envs, one_for_all = as_indices(env_ids, num_envs, "env_ids")
            if not one_for_all and len(envs) != len(rows):
                raise ValueError(f"env_ids must be one id or {len(rows)} of them, got {len(envs)}")
            env_ids = envs[0] if one_for_all else envs
        elif num_envs > 1:
            if len(rows) not in (0, num_envs):
                raise ValueError(
                    f"without env_ids, keys must have one row per environment: {num_envs}, "
                    f"got {len(rows)}"
                )
            env_ids = cnp.PyArray_Arange(0, len(rows), 1, cnp.NPY_INT64)
        cdef KeyRows batch = self.tables.batch(rows, env_ids, None)
        batch.single = single
        return batch

    def peek(self, keys, env_ids):
        cdef KeyRows batch = self.batch(keys, env_ids)
        cdef cnp.ndarray rewards = new_vector(batch.rows.count, cnp.NPY_FLOAT64)
        with self.tables._lock, nogil:
            self.native.peek(batch.rows, <double*>rewards.data)
        return rewards[0] if batch.single else rewards

    def observe(self, keys, ended, env_ids):
        cdef KeyRows batch = self.batch(keys, env_ids)
        cdef cnp.ndarray flags = as_column(ended, BOOL, batch.rows.count, "ended", True)
        cdef cnp.ndarray rewards = new_vector(batch.rows.count, cnp.NPY_FLOAT64)
        with self.tables._lock, nogil:
            self.native.observe(batch.rows, <const uint8_t*>flags.data, <double*>rewards.data)
        return rewards[0] if batch.single else rewards
