"""Owns a native buffer and its lock, and answers the small questions about it."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport SIZE_MAX, int64_t, uint64_t
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

from ecore._core.convert cimport as_handles, as_indices, new_vector
from ecore._core.runtime cimport share_runtime
from ecore.replay._bindings cimport native
from ecore.replay._bindings.converter cimport channel_index, fill_options

import os

import numpy as np

from ecore._core.checks import as_float, as_int
from ecore._core.forks import call_in_forked_children
from ecore._core.streams import random_state
from ecore.replay import _directory

cnp.import_array()
share_runtime()

cdef extern from "replay/queries.hpp" namespace "ecore::replay":
    void find_places(native.Buffer&, const int64_t*, size_t, int64_t*, int64_t*) except +
    void find_at_places(native.Buffer&, const int64_t*, size_t, int64_t*) except +

cdef str ON_THE_PARENTS_DISK = (
    "this buffer's steps are in files that belong to the parent process, so a forked child cannot "
    "use it. To add steps from a child, give it a buffer.writer(). To read them there, save the "
    "buffer and load it in the child"
)


cdef object result(cnp.ndarray array, tuple shape):
    """One value for each handle, in the handles' shape."""
    if len(shape) == 1:
        return array
    return array.reshape(shape) if shape else array.item()


@cython.final
cdef class Engine:
    def __cinit__(self, config, layout, seed):
        cdef cnp.ndarray words = random_state(seed)
        self.lock, self.config, self.channels = Lock(), config, config.channel_numbers
        cdef native.Options options
        fill_options(options, config, layout)
        if config.directory is not None:
            _directory.make_directory(config.directory)
            path = os.fsencode(config.directory)
            options.directory.append(<const char*>path)
        self.buffer = new native.Buffer(options, <uint64_t*>words.data)
        if config.directory is not None:
            what = f"a buffer of {config.capacity:,} such steps"
            _directory.warn_if_disk_too_small(config.directory, layout.full_bytes, 0, what)
        call_in_forked_children(Engine.enter_child, self)

    def __dealloc__(self):
        del self.buffer

    def __len__(self):
        self.lock.acquire()
        cdef size_t size = self.buffer.size()
        self.lock.release()
        return size

    @property
    def nbytes(self):
        with self.lock:
            return self.buffer.nbytes()

    def count(self, str what):
        """The steps that are "pinned" or "waiting", or the "cuts"."""
        with self.lock:
            if what == "cuts":
                return self.buffer.counts().cuts
            return {"pinned": self.buffer.num_pinned(), "waiting": self.buffer.num_waiting()}[what]

    # Positions are for ecore's own adapters. Without pinning or prioritized eviction, the i-th
    # step added is at position i % capacity.
    def next_position(self):
        with self.lock:
            return native.ring_position(self.buffer[0])

    def clear(self):
        with self.lock:
            self.buffer.clear()

    def enter_child(self):
        """Notes that this process has only a copy. One on disk lets go of the parent's files."""
        self.is_copy = True
        if self.config.directory is not None:
            self.lock.refuse(ON_THE_PARENTS_DISK)
            self.buffer.leave_files_to_parent()

    cpdef refuse_if_copied(self):
        if self.is_copy:
            raise RuntimeError(ON_THE_PARENTS_DISK if self.config.directory else (
                "this process has only a copy of its parent's replay buffer, so steps added here "
                "would be lost when it ends. To send them to the parent, call an "
                "ecore.ReplayBuffer's writer() there and pass the writer to this process. To keep "
                "them here, add to copy.deepcopy(buffer)"
            ))

    def expect_scan(self, bint scanning):
        """Says whether any files are about to be read from start to end. Hold the lock."""
        self.buffer.expect_scan(scanning)

    def handles(self, newest):
        cdef cnp.ndarray handles
        cdef size_t count = SIZE_MAX if newest is None else as_int(newest, "newest", 0, 2**63)
        with self.lock:
            count = min(count, self.buffer.size())
            handles = new_vector(count, cnp.NPY_INT64)
            if count > 0:
                with nogil:
                    native.list_handles(self.buffer[0], count, <int64_t*>handles.data)
        return handles

    def runs(self):
        """All handles, run by run with the oldest run first, and where each run ends among them."""
        cdef cnp.ndarray handles, ends
        cdef vector[int64_t] found
        cdef size_t i
        with self.lock:
            handles = new_vector(self.buffer.size(), cnp.NPY_INT64)
            with nogil:
                found = native.list_runs(self.buffer[0], <int64_t*>handles.data)
        ends = new_vector(found.size(), cnp.NPY_INT64)
        for i in range(found.size()):
            (<int64_t*>ends.data)[i] = found[i]
        return handles, ends

    def largest_handle(self):
        """The greatest handle that was ever issued, or -1."""
        with self.lock:
            return native.largest_handle(self.buffer[0])

    def find_largest_handle(self):
        """Loading calls this once the steps are in place."""
        with self.lock, nogil:
            native.find_largest_handle(self.buffer[0])

    def is_live(self, handles):
        cdef cnp.ndarray given
        given, shape = as_handles(handles, self.largest_handle, "handles")
        cdef cnp.ndarray live = new_vector(given.shape[0], cnp.NPY_BOOL)
        with self.lock:
            native.find_live(self.buffer[0], <int64_t*>given.data, given.shape[0], live.data)
        return result(live, shape)

    def handles_at(self, positions):
        cdef cnp.ndarray given, handles
        with self.lock:
            given, single = as_indices(positions, self.buffer.size(), "positions")
            handles = new_vector(given.shape[0], cnp.NPY_INT64)
            native.find_handles(
                self.buffer[0], <int64_t*>given.data, given.shape[0], <int64_t*>handles.data
            )
        return handles[0].item() if single else handles

    def positions_of(self, handles):
        cdef cnp.ndarray given
        given, shape = as_handles(handles, self.largest_handle, "handles")
        return result(given & native.slot_mask(self.buffer[0]), shape)

    # These two need a buffer that lists its episodes' steps, as one with Hindsight does.
    def places_in_episodes(self, handles):
        """Each step's place among the stored steps of its episode, and how many those are."""
        cdef cnp.ndarray given = as_handles(handles, self.largest_handle, "handles")[0]
        cdef size_t count = given.shape[0]
        cdef cnp.ndarray places = new_vector(count, cnp.NPY_INT64)
        cdef cnp.ndarray lengths = new_vector(count, cnp.NPY_INT64)
        with self.lock:
            find_places(
                self.buffer[0], <int64_t*>given.data, count, <int64_t*>places.data,
                <int64_t*>lengths.data,
            )
        return places, lengths

    def handles_in_episodes(self, handles, places):
        """The step at each place, in the episode of each handle."""
        cdef cnp.ndarray given = as_handles(handles, self.largest_handle, "handles")[0]
        cdef cnp.ndarray found = np.array(places, np.int64).reshape(given.shape[0])
        with self.lock:
            find_at_places(
                self.buffer[0], <int64_t*>given.data, given.shape[0], <int64_t*>found.data
            )
        return found

    def priorities(self, handles, channel):
        cdef size_t index = channel_index(self.channels, channel)
        cdef cnp.ndarray given
        given, shape = as_handles(handles, self.largest_handle, "handles")
        cdef cnp.ndarray values = new_vector(given.shape[0], cnp.NPY_FLOAT64)
        self.lock.acquire()
        try:
            native.copy_priorities(
                self.buffer[0], index, <int64_t*>given.data, given.shape[0], <double*>values.data
            )
        finally:
            self.lock.release()
        return result(values, shape)

    def priority_stats(self, channel, bint pinned_only):
        cdef size_t index = channel_index(self.channels, channel)
        with self.lock:
            stats = native.priority_stats(self.buffer[0], index, pinned_only)
        return stats.count, stats.total_mass, stats.least, stats.max_seen

    def raise_max_priority(self, priority, channel):
        cdef size_t index = channel_index(self.channels, channel)
        cdef double value = as_float(priority, "priority", 0)
        with self.lock:
            native.raise_max_priority(self.buffer[0], index, value)

    def snapshots(self, handles):
        if not self.config.snapshots:
            raise ValueError("get_snapshots needs a buffer made with snapshots=True")
        cdef cnp.ndarray given
        given, shape = as_handles(handles, self.largest_handle, "handles")
        cdef vector[string_view] views
        cdef size_t i, count = given.shape[0]
        # A list is made beforehand, as making one can run finalisers that change the buffer.
        cdef list found = [b""] * count
        with self.lock:
            views = native.find_snapshots(self.buffer[0], <int64_t*>given.data, count)
            for i in range(count):
                found[i] = PyBytes_FromStringAndSize(views[i].data(), views[i].size())
        return found if len(shape) == 1 else np.array(found, object).reshape(shape).tolist()

    def eviction_candidates(self, count):
        if self.config.eviction is None:
            raise ValueError("eviction_candidates needs eviction=PrioritizedEviction()")
        with self.lock:
            unpinned = self.buffer.size() - self.buffer.num_pinned()
            wanted = -1 if count is None else as_int(count, "count", 0, unpinned)
            return np.array(native.eviction_candidates(self.buffer[0], wanted), np.int64)

    def episodes(self):
        cdef vector[native.EpisodeSummary] found
        cdef cnp.ndarray totals = None
        with self.lock:
            with nogil:
                found = native.summarize_episodes(self.buffer[0])
            if self.config.reward is not None:
                totals = np.empty((found.size(), *self.config.reward.shape))
                native.sum_reward_vectors(self.buffer[0], found, <double*>totals.data)
        cdef size_t i, count = found.size()
        cdef cnp.ndarray handles = new_vector(count, cnp.NPY_INT64)
        cdef cnp.ndarray lengths = new_vector(count, cnp.NPY_INT64)
        cdef cnp.ndarray rewards = new_vector(count, cnp.NPY_FLOAT64)
        cdef cnp.ndarray finished = new_vector(count, cnp.NPY_BOOL)
        cdef cnp.ndarray scores = new_vector(count, cnp.NPY_FLOAT64)
        for i in range(count):
            (<int64_t*>handles.data)[i] = found[i].handle
            (<int64_t*>lengths.data)[i] = found[i].length
            (<double*>rewards.data)[i] = found[i].total_reward
            finished.data[i] = found[i].finished
            (<double*>scores.data)[i] = found[i].score
        runs = {"handle": handles, "length": lengths, "total_reward": rewards, "finished": finished}
        if self.config.episode_sampler is not None:
            runs["score"] = scores
        return runs if totals is None else runs | {"total_reward": totals}
