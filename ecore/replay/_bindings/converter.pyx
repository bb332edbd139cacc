"""Turns the arguments of a write into clean, checked rows. It needs a config, but no buffer."""

cimport cython
cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy
from libcpp.algorithm cimport copy_n
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

from ecore._core.convert cimport (
    FLOAT32, FLOAT64, as_array, as_column, as_indices, as_shaped, is_set, new_vector, require_finite
)
from ecore._core.runtime cimport share_runtime
from ecore.replay._bindings.batch cimport require_keys

import math
from collections.abc import Mapping

import numpy as np

from ecore.replay._fields import Frames
from ecore.replay._gymnasium import final_observation, frame_numbers
from ecore.replay._layout import Layout
from ecore.replay._packed import PackedSteps

cnp.import_array()
share_runtime()

cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(object value, int* overflow) except? -1

cdef Nest REWARD = Nest.leaf("reward", native.kRewardInput, "float32")
cdef Nest TERMINATED = Nest.leaf("terminated", native.kTerminatedInput, "bool", broadcast=True)
cdef Nest TRUNCATED = Nest.leaf("truncated", native.kTruncatedInput, "bool", broadcast=True)
cdef Nest EPISODE_END = Nest.leaf("episode_end", native.kEpisodeEndInput, "bool", broadcast=True)
cdef Nest FIRST = Nest.leaf("first", native.kFirstInput, "bool")
cdef Nest FRAME = Nest.leaf("info['episode_frame_number']", native.kFrameNumberInput, "int64")
cdef Nest TARGETS = Nest.leaf("evict", native.kTargetInput, "int64")
cdef Nest PRIORITY = Nest.leaf("priority", 0, "float64", broadcast=True)


cdef native.Leaf native_leaf(object spec) except *:
    cdef native.Leaf leaf
    leaf.bytes = math.prod(spec.shape) * spec.dtype.itemsize
    if isinstance(spec, Frames):
        leaf.frames.outer, leaf.frames.stack = math.prod(spec.shape[:spec.axis]), spec.stack
        leaf.frames.inner = leaf.bytes // (leaf.frames.outer * leaf.frames.stack)
        leaf.compress = spec.compress
    return leaf


cdef int add_settings(vector[native.Settings]& listed, dict given) except -1:
    listed.resize(listed.size() + 1)
    for name, value in given.items():
        if isinstance(value, str):
            listed.back().set_word(name.encode(), value.encode())
        else:
            listed.back().set_number(name.encode(), value)
    return 0


cdef int fill_options(native.Options& options, object config, object layout) except -1:
    options.capacity, options.num_envs = config.capacity, config.num_envs or 1
    options.gamma = config.gamma
    if config.autoreset == "next_step":
        options.autoreset = native.Autoreset.next_step
    elif config.autoreset == "same_step":
        options.autoreset = native.Autoreset.same_step
    for column in layout.columns:
        if column.group == "obs":
            options.obs.push_back(native_leaf(column.spec))
        elif column.group != "next_obs":
            options.others.push_back(native_leaf(column.spec))
    options.duration_column = layout.index_of("duration")
    options.return_column = layout.index_of("return")
    options.score_column = layout.index_of("score")
    for sampler in config.channels.values():
        add_settings(options.samplers, sampler._native_settings())
    for settings in config.policy_settings():
        add_settings(options.policies, settings)
    if config.whole_episodes:
        waiting = {"kind": "waiting", "max_steps": layout.max_waiting}
        add_settings(options.policies, waiting)
    return 0


cdef Py_ssize_t channel_index(dict channels, object name) except -1:
    if name is None and len(channels) == 1:
        return 0
    if isinstance(name, str) and name in channels:
        return channels[name]
    if None in channels:
        raise ValueError(f"channel must be None, as sampler is not a dict, got {name!r}")
    raise ValueError(f"channel must be one of {list(channels)}, got {name!r}")


cdef int needs(object option, str argument, str how) except -1:
    if not option:
        raise ValueError(f"{argument} needs a buffer made with {how}")
    return 0


cdef object widened(object value):
    """TD errors mostly come as a clean float32 vector, which NumPy is slow to start casting."""
    if not cnp.PyArray_CheckExact(value):
        return value
    cdef cnp.ndarray wide, array = value
    if array.ndim != 1 or array.descr is not FLOAT32 or not cnp.PyArray_ISCARRAY_RO(array):
        return value
    wide = new_vector(array.shape[0], cnp.NPY_FLOAT64)
    copy_n(<const float*>array.data, array.shape[0], <double*>wide.data)
    return wide


cdef bint store_scalar(object value, cnp.dtype dtype, void* cell) except -1:
    """Converts the commonest scalars without making an array. False if this is not one."""
    cdef int kind = dtype.type_num, overflow = 0
    cdef int64_t whole
    cdef float single
    if type(value) is <type>dtype.typeobj:
        cnp.PyArray_ScalarAsCtype(value, cell)
        return True
    if isinstance(value, float):
        if kind != cnp.NPY_FLOAT32 or not fabs(<double>value) <= FLT_MAX:
            return False
        single = <double>value
    elif isinstance(value, int):
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return False
        if kind == cnp.NPY_INT64:
            memcpy(cell, &whole, sizeof(whole))
            return True
        if kind == cnp.NPY_BOOL and whole in (0, 1):
            (<uint8_t*>cell)[0] = whole
            return True
        if kind != cnp.NPY_FLOAT32:
            return False
        single = whole
    else:
        return False
    memcpy(cell, &single, sizeof(single))
    return True


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class StepRows:
    """One call's steps. They point into the caller's arrays, so store or pack them at once."""

    @property
    def shape(self):
        """The leading axes of the arguments, and so of the handles."""
        return tuple([self.dims[axis] for axis in range(self.ndim)])

    @property
    def env_ids(self):
        return np.array([self.steps.env(lane) for lane in range(self.steps.width)], np.int64)

    def pack(self):
        """A copy that can be kept, split, joined and sent to another process."""
        cdef size_t index, row, width = self.steps.width
        cdef native.Input given
        cdef cnp.ndarray array
        arrays = {}
        for index in range(self.steps.inputs.size()):
            given = self.steps.inputs[index]
            if given.data == NULL:
                continue
            shape = self.steps.count // (width or 1), width, given.bytes
            array = arrays[index] = np.empty(shape, np.uint8)
            for row in range(self.steps.count):
                memcpy(array.data + row * given.bytes, given.at(row), given.bytes)
        return PackedSteps(arrays, self.env_ids, self.steps.pinned, self.steps.may_hold_resets)

    cdef int add_axis(self, Py_ssize_t length) except -1:
        self.dims[self.ndim] = length
        self.ndim += 1
        self.steps.count *= length
        return 0

    cdef int take(self, Nest nest, object value, Py_ssize_t offset=0, bint partial=False) except -1:
        """Fills a nest's inputs, moved by `offset`. With `partial`, its top level may lack keys."""
        cdef Py_ssize_t i
        if nest.children is None:
            return self.take_leaf(nest, value, &self.steps.inputs[offset + nest.index])
        require_keys(nest, value, partial, nest.name)
        for i in range(len(nest.children)):
            if nest.keys is None:
                self.take(nest.children[i], value[i], offset)
            elif not partial or nest.keys[i] in value:
                self.take(nest.children[i], value[nest.keys[i]], offset)
        return 0

    cdef bint fits(self, Nest leaf, cnp.ndarray array) noexcept:
        cdef int axis
        if array.ndim != self.ndim + leaf.ndim or not cnp.PyArray_ISCARRAY_RO(array):
            return False
        for axis in range(self.ndim):
            if array.shape[axis] != self.dims[axis]:
                return False
        for axis in range(leaf.ndim):
            if array.shape[self.ndim + axis] != leaf.dims[axis]:
                return False
        return True

    cdef int take_leaf(self, Nest leaf, object value, native.Input* into) except -1:
        cdef uint64_t* cell = self.scalars + self.num_scalars
        cdef cnp.ndarray array
        into.bytes = leaf.nbytes
        if (
            leaf.ndim == 0
            and (self.steps.count == 1 or leaf.broadcast)
            and self.num_scalars < MAX_SCALARS
            and store_scalar(value, leaf.dtype, cell)
        ):
            self.num_scalars += 1
            into.data, into.stride = <const uint8_t*>cell, 0
            return 0
        array = as_array(value, leaf.dtype, leaf.name)
        if leaf.broadcast and array.ndim == 0:
            into.stride = 0
        else:
            if not self.fits(leaf, array):
                array = as_shaped(array, leaf.dtype, self.shape + leaf.shape, leaf.name)
            into.stride = leaf.nbytes
        self.kept.append(array)
        into.data = <const uint8_t*>array.data
        return 0

    cdef int take_snapshots(self, value, int axis) except -1:
        cdef bytes data
        if axis < self.ndim:
            length = self.dims[axis]
            items = list(value) if isinstance(value, (list, tuple, cnp.ndarray)) else None
            if items is None or len(items) != length:
                came = type(value).__name__ if items is None else f"{len(items)} items"
                raise ValueError(f"snapshot must be a list of {length} items, got {came}")
            for item in items:
                self.take_snapshots(item, axis + 1)
        elif isinstance(value, (bytes, bytearray, memoryview)):
            data = value if type(value) is bytes else memoryview(value).tobytes()
            self.kept.append(data)
            self.steps.snapshots.push_back(string_view(<const char*>data, len(data)))
        else:
            raise TypeError(f"snapshot must hold bytes, got {type(value).__name__}")
        return 0

    cdef int take_bytes(self, size_t index, cnp.ndarray array, size_t size) except -1:
        """Takes a contiguous array that has `size` bytes for each row."""
        cdef native.Input* into = &self.steps.inputs[index]
        self.kept.append(array)
        into.data, into.stride, into.bytes = <const uint8_t*>array.data, size, size
        return 0


@cython.final
cdef class StepConverter:
    """Has a method for each kind of write, with the arguments of ReplayBuffer's own."""

    cdef readonly object config, layout
    cdef native.Options options
    cdef native.ValueChecks* checks
    cdef Nest obs, next_obs, action, extras, duration, bootstrap
    cdef dict channels
    cdef bint vectorized, whole_episodes

    def __cinit__(self, config):
        self.config, self.layout = config, Layout(config)
        fill_options(self.options, config, self.layout)
        self.checks = new native.ValueChecks(self.options)
        self.obs, self.next_obs, self.action, self.extras, self.duration, self.bootstrap = [
            self.layout.input(group, native.kColumnsInput)
            for group in ("obs", "next_obs", "action", "extras", "duration", "return")
        ]
        self.channels = config.channel_numbers
        self.vectorized, self.whole_episodes = config.num_envs is not None, config.whole_episodes

    def __dealloc__(self):
        del self.checks

    def __reduce__(self):
        return StepConverter, (self.config,)

    def add(
        self, obs, action, reward, next_obs, terminated, truncated, extras, info, env_ids,
        episode_end, priority, duration, pinned, bootstrap, snapshot, evict,
    ):
        cdef StepRows rows = self.rows_for(env_ids)
        if rows.steps.has_env_axis:
            rows.add_axis(rows.steps.width)
        rows.take(self.obs, obs)
        self.take_outcome(rows, action, reward, next_obs, terminated, truncated)
        self.take_extras(rows, extras)
        self.take_options(rows, priority, duration, pinned, bootstrap, snapshot)
        if episode_end is not None:
            rows.take(EPISODE_END, episode_end)
        if evict is not None:
            self.require_recycling("evict")
            rows.take(TARGETS, as_indices(evict, None, "evict")[0])
        if self.options.autoreset != native.Autoreset.none:
            self.take_info(rows, info)
        self.checks.check(rows.steps)
        return rows

    def extend(
        self, obs, action, reward, next_obs, terminated, truncated=False, extras=None, env_ids=None,
        priority=None, duration=None, pinned=False, bootstrap=None, snapshot=None, first=None,
    ):
        """The flags `first` may say where episodes open, in place of the observations."""
        cdef StepRows rows = self.rows_for(env_ids)
        cdef cnp.ndarray rewards = as_array(reward, FLOAT32, "reward")
        if rewards.ndim == 0:
            raise ValueError("reward must have a leading time axis, got a scalar: use add")
        cdef size_t size = cnp.PyArray_SIZE(rewards), width = rows.steps.width
        rows.add_axis(size // width if width and size % width == 0 else rewards.shape[0])
        if rows.steps.has_env_axis:
            rows.add_axis(width)
        rows.take(self.obs, obs)
        self.take_outcome(rows, action, rewards, next_obs, terminated, truncated)
        self.take_extras(rows, extras)
        self.take_options(rows, priority, duration, pinned, bootstrap, snapshot)
        if first is not None:
            rows.take(FIRST, first)
        self.checks.check(rows.steps)
        return rows

    def replace(
        self, handles, action, reward, next_obs, terminated, truncated, extras, priority, duration
    ):
        self.require_recycling("replace")
        cdef StepRows rows = self.rows_on(handles)
        self.take_outcome(rows, action, reward, next_obs, terminated, truncated)
        if extras is not None:
            needs(self.extras, "extras", "extras=")
            rows.take(self.extras, extras, 0, True)
        self.take_options(rows, priority, duration, False, None, None)
        self.checks.check(rows.steps)
        return rows

    def set_extras(self, handles, extras):
        needs(self.extras, "set_extras", "extras=")
        cdef StepRows rows = self.rows_on(handles)
        rows.take(self.extras, extras, 0, True)
        return rows

    def update_priorities(self, handles, priorities, channel):
        """The channel's number, the handles, a copy of the priorities, and their pinned bonus."""
        cdef size_t index = channel_index(self.channels, channel)
        cdef cnp.ndarray targets = as_indices(handles, None, "handles")[0]
        cdef size_t count = targets.shape[0]
        wide = widened(priorities)
        cdef cnp.ndarray values = as_column(wide, FLOAT64, count, "priorities")
        if wide is priorities:  # Other threads may run later, and must not change checked values.
            values = cnp.PyArray_Copy(values)
        cdef native.Input given
        given.data, given.stride = <const uint8_t*>values.data, sizeof(double)
        bonus = self.checks.check_priorities(index, given, count, "priorities")
        return index, targets, values, bonus

    def end_episodes(self, env_ids, bootstrap, discard):
        """Rows that only name the environments, their bootstrap values or None, and `discard`."""
        discard = is_set(discard, "discard")
        if discard:
            needs(self.whole_episodes, "discard", "WholeEpisodes or EpisodePrioritized")
        cdef StepRows rows = self.rows_for(env_ids)
        if bootstrap is not None:
            needs(self.bootstrap, "bootstrap", "admission=WholeEpisodes()")
            bootstrap = as_column(bootstrap, FLOAT32, rows.steps.width, "bootstrap", True)
            require_finite(bootstrap, "bootstrap")
        return rows, bootstrap, discard

    def unpack(self, packed, handles=None):
        """Undoes `pack`, which a converter of the same fields did. `handles` retarget the rows."""
        cdef StepRows rows = self.rows_for(packed.env_ids if self.vectorized else None)
        rows.add_axis(packed.length)
        rows.add_axis(rows.steps.width)
        for index, array in packed.arrays.items():
            rows.take_bytes(index, np.ascontiguousarray(array), array.shape[2])
        rows.steps.pinned, rows.steps.may_hold_resets = packed.pinned, packed.may_hold_resets
        if handles is None:
            self.checks.check(rows.steps)
        else:
            rows.take(TARGETS, handles)
        return rows

    def channel_number(self, name):
        return channel_index(self.channels, name)

    cdef StepRows new_rows(self):
        """One row with no inputs, until axes are added."""
        cdef StepRows rows = StepRows.__new__(StepRows)
        rows.kept = []
        rows.steps.open(self.options)
        return rows

    cdef StepRows rows_for(self, env_ids):
        cdef StepRows rows = self.new_rows()
        if env_ids is None:
            rows.steps.width, rows.steps.has_env_axis = self.options.num_envs, self.vectorized
            return rows
        needs(self.vectorized, "env_ids", "num_envs=")
        ids, single = as_indices(env_ids, self.options.num_envs, "env_ids")
        chosen = ids.tolist()
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"env_ids must be distinct, got {chosen}")
        for env in chosen:
            rows.steps.env_ids.push_back(env)
        rows.steps.width, rows.steps.has_env_axis = len(chosen), not single
        return rows

    cdef StepRows rows_on(self, handles):
        """One row for each of these stored steps."""
        cdef StepRows rows = self.new_rows()
        targets, single = as_indices(handles, None, "handles")
        if not single:
            rows.add_axis(len(targets))
        rows.take(TARGETS, targets)
        return rows

    cdef int require_recycling(self, str what) except -1:
        needs(self.config.eviction, what, "eviction=PrioritizedEviction()")
        if self.whole_episodes:
            raise ValueError(f"{what} is for single steps, but this buffer stores whole episodes")
        return 0

    cdef int take_outcome(
        self, StepRows rows, action, reward, next_obs, terminated, truncated
    ) except -1:
        rows.take(self.action, action)
        rows.take(REWARD, reward)
        rows.take(self.next_obs, next_obs)
        rows.take(TERMINATED, terminated)
        return rows.take(TRUNCATED, truncated)

    cdef int take_extras(self, StepRows rows, extras) except -1:
        if self.extras is None:
            return needs(extras is None, "extras", "extras=")
        if extras is None:
            raise ValueError("extras must be given, as this buffer declares them")
        return rows.take(self.extras, extras)

    cdef int take_options(
        self, StepRows rows, priority, duration, pinned, bootstrap, snapshot
    ) except -1:
        if priority is not None:
            self.take_priorities(rows, priority)
        if duration is not None or self.duration is not None:
            needs(self.duration, "duration", "durations=True")
            rows.take(self.duration, 1.0 if duration is None else duration)
        if is_set(pinned, "pinned"):
            needs(self.config.demonstrations, "pinned", "demonstrations=Demonstrations()")
            rows.steps.pinned = True
        if bootstrap is not None:
            needs(self.bootstrap, "bootstrap", "admission=WholeEpisodes()")
            rows.take(self.bootstrap, bootstrap)
        if snapshot is not None:
            needs(self.config.snapshots, "snapshot", "snapshots=True")
            rows.take_snapshots(snapshot, 0)
        return 0

    cdef int take_priorities(self, StepRows rows, priority) except -1:
        """They are copied: other threads may run during a long call, and must not change them."""
        cdef size_t index, first = rows.steps.first_priority
        if self.whole_episodes:
            raise ValueError(
                "priority cannot be given to steps that wait for their episode's end: "
                "call update_priorities once they are stored"
            )
        if type(priority) is not float:
            if isinstance(priority, Mapping):
                for name, value in priority.items():
                    value = as_array(value, FLOAT64, "priority").copy()
                    rows.take(PRIORITY, value, first + channel_index(self.channels, name))
                return 0
            priority = as_array(priority, FLOAT64, "priority").copy()
        rows.take(PRIORITY, priority, first)
        for index in range(first + 1, rows.steps.inputs.size()):
            rows.steps.inputs[index] = rows.steps.inputs[first]
        return 0

    cdef int take_info(self, StepRows rows, info) except -1:
        """Takes what autoreset needs. The rules that use it are in autoreset.hpp."""
        cdef size_t row
        rows.steps.may_hold_resets = True
        if info is not None and (type(info) is not dict or "episode_frame_number" in info):
            if (frames := frame_numbers(info)) is not None:
                rows.take(FRAME, frames)
        if self.options.autoreset == native.Autoreset.same_step:
            for row in range(rows.steps.count):
                if native.reports_reset(rows.steps, row):
                    final = final_observation(info, row if rows.ndim else None, rows.steps.count)
                    if final is not None:
                        self.take_final_obs(rows, row, final)
            native.require_final_obs(rows.steps, NULL)
        return 0

    cdef int take_final_obs(self, StepRows rows, size_t row, final) except -1:
        """Copies one row's final observation into arrays that have room for every row's."""
        cdef StepRows one = self.new_rows()
        cdef size_t index, size, count = rows.steps.count, first = rows.steps.first_final_obs
        cdef native.Input* inputs = rows.steps.inputs.data()
        one.take(self.next_obs, final, first - self.options.obs.size() - native.kColumnsInput)
        if inputs[<size_t>native.kHasFinalObsInput].data == NULL:
            rows.take_bytes(native.kHasFinalObsInput, np.zeros(count, np.bool_), 1)
        (<uint8_t*>inputs[<size_t>native.kHasFinalObsInput].data)[row] = True
        for index in range(first, rows.steps.first_priority):
            size = one.steps.inputs[index].bytes
            if inputs[index].data == NULL:
                rows.take_bytes(index, np.zeros(count * size, np.uint8), size)
            memcpy(<void*>inputs[index].at(row), one.steps.inputs[index].data, size)
        return 0
