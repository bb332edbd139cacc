"""Owns a native buffer and its lock, and answers the small questions about it."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libcpp.vector cimport vector

from ecore._convert cimport as_indices, new_vector
from ecore._runtime cimport share_runtime
from ecore.replay cimport _native as native

import math
import warnings

import numpy as np

from ecore._options import as_float, as_int, random_state
from ecore.replay._fields import Frames
from ecore.replay._policies import EpisodePrioritized, Prioritized

cnp.import_array()
share_runtime()

cdef enum:
    CUTS_BEFORE_WARNING = 32

# In the order of the native enumerations.
DRAWS = ("independent", "stratified", "distinct")
STRATEGIES = ("future", "final", "episode")


cdef native.Leaf native_leaf(object spec) except *:
    cdef native.Leaf leaf
    leaf.bytes = math.prod(spec.shape) * spec.dtype.itemsize
    if isinstance(spec, Frames):
        leaf.frames.outer, leaf.frames.stack = math.prod(spec.shape[:spec.axis]), spec.stack
        leaf.frames.inner = leaf.bytes // (leaf.frames.outer * leaf.frames.stack)
        leaf.compress = spec.compress
    return leaf


cdef native.ChannelOptions native_channel(object sampler) except *:
    cdef native.ChannelOptions channel
    if isinstance(sampler, EpisodePrioritized):
        channel.sampler = native.Sampler.episodes
        return channel
    channel.draw = <native.Draw><int>DRAWS.index(sampler.draw)
    if isinstance(sampler, Prioritized):
        channel.sampler = native.Sampler.prioritized
        channel.alpha, channel.epsilon = sampler.alpha, sampler.epsilon
        channel.initial_is_stored_max = sampler.initial == "max_stored"
        channel.normalize_over_batch = sampler.normalize == "batch"
    return channel


cdef int set_policies(native.Options& options, object config) except -1:
    if config.demonstrations is not None:
        options.demonstrations = True
        options.bonus = config.demonstrations.bonus
        options.bonus_is_relative = config.demonstrations.relative
    if config.eviction is not None:
        options.eviction_candidates = config.eviction.candidates
        options.eviction_alpha = config.eviction.alpha
        options.eviction_channel = list(config.channels).index(config.eviction_channel())
    if config.hindsight is not None:
        options.hindsight = True
        options.goal_strategy = <native.Goal><int>STRATEGIES.index(config.hindsight.strategy)
        options.relabel_probability = config.hindsight.k / (config.hindsight.k + 1)
    if config.episode_sampler is not None:
        options.score_floor = config.episode_sampler.floor
        options.score_exponent = 1 / config.episode_sampler.temperature
    return 0


cdef object result(cnp.ndarray array, bint single):
    return array[0].item() if single else array


@cython.final
cdef class Engine:
    def __cinit__(self, config, layout, seed):
        cdef native.Options options
        options.capacity, options.num_envs = config.capacity, config.num_envs or 1
        options.gamma, options.snapshots = config.gamma, config.snapshots
        options.next_step_autoreset = config.autoreset == "next_step"
        for column in layout.columns:
            if column.group == "obs":
                options.obs.push_back(native_leaf(column.spec))
            elif column.group != "next_obs":
                options.others.push_back(native_leaf(column.spec))
        options.duration_column = layout.index_of("duration")
        options.return_column = layout.index_of("return")
        options.score_column = layout.index_of("score")
        for sampler in config.channels.values():
            options.channels.push_back(native_channel(sampler))
        set_policies(options, config)
        words = random_state(seed)
        self.lock = Lock()
        self.channels = {name: index for index, name in enumerate(config.channels)}
        self.buffer = new native.Buffer(options)
        for i in range(4):
            self.buffer.random.state[i] = words[i]

    def __dealloc__(self):
        del self.buffer

    cdef Py_ssize_t channel(self, object name) except -1:
        if name is None and len(self.channels) == 1:
            return 0
        if isinstance(name, str) and name in self.channels:
            return self.channels[name]
        if None in self.channels:
            raise ValueError(f"channel must be None, as sampler is not a dict, got {name!r}")
        raise ValueError(f"channel must be one of {list(self.channels)}, got {name!r}")

    cdef int warn_of_cuts(self) except -1:
        """For calls that rely on steps following one another."""
        cdef int64_t cuts = self.buffer.counters.cuts, joins = self.buffer.counters.joins
        if cuts >= CUTS_BEFORE_WARNING and cuts > joins and not self.warned_of_cuts:
            self.warned_of_cuts = True
            warnings.warn(
                f"{cuts} of {cuts + joins} steps did not follow the step before, because their obs "
                "was not its next_obs, so windows and episodes stop there. If several "
                "environments share this buffer, declare num_envs.",
                RuntimeWarning,
                stacklevel=2,
            )
        return 0

    def __len__(self):
        self.lock.acquire()
        cdef size_t size = self.buffer.table.size()
        self.lock.release()
        return size

    @property
    def nbytes(self):
        with self.lock:
            return self.buffer.nbytes()

    @property
    def num_pinned(self):
        with self.lock:
            return self.buffer.num_pinned()

    @property
    def num_waiting(self):
        with self.lock:
            return self.buffer.num_waiting()

    @property
    def num_cuts(self):
        with self.lock:
            return self.buffer.counters.cuts

    @property
    def cursor(self):
        with self.lock:
            if self.buffer.table.size() < self.buffer.options.capacity:
                return self.buffer.table.size()
            return self.buffer.cursor

    def clear(self):
        with self.lock:
            self.buffer.clear()

    def handles(self):
        cdef vector[native.Slot] slots
        cdef cnp.ndarray handles
        cdef size_t i
        with self.lock:
            with nogil:
                slots = native.slots_by_age(self.buffer[0])
            handles = new_vector(slots.size(), cnp.NPY_INT64)
            for i in range(slots.size()):
                (<int64_t*>handles.data)[i] = self.buffer.table.handle(slots[i])
        return handles

    def is_live(self, handles):
        cdef cnp.ndarray given
        given, single = as_indices(handles, None, "handles")
        cdef cnp.ndarray live = new_vector(given.shape[0], cnp.NPY_BOOL)
        cdef Py_ssize_t i
        with self.lock:
            for i in range(given.shape[0]):
                slot = self.buffer.table.find((<int64_t*>given.data)[i])
                (<uint8_t*>live.data)[i] = slot != native.kNoSlot
        return result(live, single)

    def handles_at(self, positions):
        cdef cnp.ndarray given, handles
        cdef Py_ssize_t i
        with self.lock:
            given, single = as_indices(positions, self.buffer.table.size(), "positions")
            handles = new_vector(given.shape[0], cnp.NPY_INT64)
            for i in range(given.shape[0]):
                (<int64_t*>handles.data)[i] = self.buffer.table.handle((<int64_t*>given.data)[i])
        return result(handles, single)

    def positions_of(self, handles):
        cdef cnp.ndarray given
        given, single = as_indices(handles, None, "handles")
        return result(given & <int64_t>self.buffer.table.slot_of(-1), single)

    def priorities(self, handles, channel):
        cdef native.Channel* source = &self.buffer.channels[self.channel(channel)]
        cdef cnp.ndarray given
        given, single = as_indices(handles, None, "handles")
        cdef cnp.ndarray values = new_vector(given.shape[0], cnp.NPY_FLOAT64)
        cdef Py_ssize_t i
        with self.lock:
            for i in range(given.shape[0]):
                slot = self.buffer.table.find_live((<int64_t*>given.data)[i])
                (<double*>values.data)[i] = source.priority(slot)
        return result(values, single)

    def priority_stats(self, channel, bint pinned_only):
        cdef native.Channel* source = &self.buffer.channels[self.channel(channel)]
        cdef native.Priorities* priorities
        with self.lock:
            count = self.buffer.num_pinned() if pinned_only else self.buffer.table.size()
            if count == 0:
                return 0, 0.0, math.inf, source.max_seen
            if not source.prioritized():
                return count, float(count), 1.0, 1.0
            priorities = &source.priorities(pinned_only)
            return count, priorities.masses().root(), priorities.least(), source.max_seen

    def raise_max_priority(self, priority, channel):
        cdef native.Channel* target = &self.buffer.channels[self.channel(channel)]
        cdef double value = as_float(priority, "priority", 0, target.limit)
        with self.lock:
            target.max_seen = max(target.max_seen, value)

    def snapshots(self, handles):
        if not self.buffer.options.snapshots:
            raise ValueError("get_snapshots needs a buffer made with snapshots=True")
        given, single = as_indices(handles, None, "handles")
        with self.lock:
            found = [self.buffer.snapshots[self.buffer.table.find_live(h)] for h in given.tolist()]
        return found[0] if single else found

    def eviction_candidates(self, count):
        if not self.buffer.eviction.has_value():
            raise ValueError("eviction_candidates needs eviction=PrioritizedEviction()")
        cdef vector[int64_t] slots
        cdef size_t wanted
        with self.lock:
            unpinned = self.buffer.table.size() - self.buffer.num_pinned()
            if count is None:
                wanted = min(self.buffer.options.eviction_candidates, unpinned)
            else:
                wanted = as_int(count, "count", 0, unpinned)
            slots = self.buffer.eviction.value().candidates(self.buffer.random, wanted)
            return np.array([self.buffer.table.handle(slot) for slot in slots], np.int64)

    def episodes(self):
        cdef vector[native.EpisodeSummary] found
        with self.lock, nogil:
            found = native.summarize_episodes(self.buffer[0])
        cdef size_t i, count = found.size()
        table = {
            "handle": np.array([found[i].handle for i in range(count)], np.int64),
            "length": np.array([found[i].length for i in range(count)], np.int64),
            "total_reward": np.array([found[i].total_reward for i in range(count)], np.float64),
            "finished": np.array([found[i].finished for i in range(count)], np.bool_),
        }
        if self.buffer.options.scored():
            table["score"] = np.array([found[i].score for i in range(count)], np.float64)
        return table
