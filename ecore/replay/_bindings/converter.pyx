"""Turns the arguments of a write into clean, checked rows. It needs a config, but no buffer."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t
from libcpp.algorithm cimport copy_n
from libcpp.vector cimport vector

from ecore._core.convert cimport (
    FLOAT32, FLOAT64, as_array, as_column, as_handles, as_indices, as_numbers, as_shaped,
    is_set, new_vector, require_finite,
)
from ecore._core.runtime cimport share_runtime
from ecore._fields.entries cimport of_bytes
from ecore.replay._bindings.aliases cimport AliasWatch
from ecore.replay._bindings.batch cimport Nest
from ecore.replay._bindings.info cimport take_info
from ecore.replay._bindings.rows cimport StepRows

import collections
import math
from collections.abc import Mapping

import numpy as np

from ecore._fields import Frames, Ragged, Text
from ecore.replay._layout import Layout
from ecore.replay._pictures import picture_of

cnp.import_array()
share_runtime()

cdef Nest REWARD = Nest.leaf("reward", native.kRewardInput, "float32")
cdef Nest ONE_REWARD = Nest.leaf("reward", native.kRewardInput, "float32", broadcast=True)
cdef Nest TERMINATED = Nest.leaf("terminated", native.kTerminatedInput, "bool", broadcast=True)
cdef Nest TRUNCATED = Nest.leaf("truncated", native.kTruncatedInput, "bool", broadcast=True)
cdef Nest EPISODE_END = Nest.leaf("episode_end", native.kEpisodeEndInput, "bool", broadcast=True)
cdef Nest FIRST = Nest.leaf("first", native.kFirstInput, "bool")
cdef Nest TARGETS = Nest.leaf("evict", native.kTargetInput, "int64")
cdef Nest PRIORITY = Nest.leaf("priority", 0, "float64", broadcast=True)


cdef native.Leaf native_leaf(object spec) except *:
    cdef native.Leaf leaf
    leaf.any_length = isinstance(spec, (Text, Ragged))
    if leaf.any_length:
        return leaf
    leaf.bytes = math.prod(spec.shape) * spec.dtype.itemsize
    if isinstance(spec, Frames):
        leaf.frames.outer, leaf.frames.stack = math.prod(spec.shape[:spec.axis]), spec.stack
        leaf.frames.inner = leaf.bytes // (leaf.frames.outer * leaf.frames.stack)
        leaf.compress = spec.compress
        pixels, leaf.frames.picture.row, leaf.frames.picture.column = picture_of(spec)
        leaf.frames.picture.pixels = <native.Pixels><int>pixels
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
    elif config.autoreset == "disabled":
        options.autoreset = native.Autoreset.disabled
    options.links_matter = config.n_step > 1 or config.whole_episodes or config.has_episodes
    for column in layout.columns:
        if column.group == "obs":
            options.obs.push_back(native_leaf(column.spec))
        elif column.group != "next_obs":
            options.others.push_back(native_leaf(column.spec))
    options.reward_column = layout.index_of("reward")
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
    if config.index is not None:
        add_settings(options.policies, layout.index_settings(config.index))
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


cdef inline int take_reward(StepRows rows, reward, Nest scalar, Nest vector) except -1:
    if vector is None:
        return rows.take(scalar, reward)
    rows.take(ONE_REWARD, 0.0)
    return rows.take(vector, reward)


def none_issued():
    return -1


def converter_for(config):
    """A converter that belongs to no buffer, so its caller checks any handles first."""
    return StepConverter(config, Layout(config), none_issued)


@cython.final
cdef class StepConverter:
    """Has a method for each kind of write, with the arguments of ReplayBuffer's own."""

    cdef readonly object config, layout
    cdef AliasWatch aliases
    cdef object largest_handle  # A function that gives the greatest handle issued so far.
    cdef native.Options options
    cdef native.ValueChecks* checks
    cdef Nest obs, next_obs, action, extras, duration, bootstrap, reward_vector
    cdef Nest edited_extras, edited_reward_vector  # In an edit, one value may serve every handle.
    cdef dict channels
    cdef bint vectorized, whole_episodes, resets_itself, needs_info, needs_truncated

    def __cinit__(self, config, layout, largest_handle):
        self.config, self.layout, self.largest_handle = config, layout, largest_handle
        fill_options(self.options, config, self.layout)
        self.checks = new native.ValueChecks(self.options)
        self.obs, self.next_obs, self.action, self.extras, self.duration, self.bootstrap = [
            self.layout.input(group, native.kColumnsInput)
            for group in ("obs", "next_obs", "action", "extras", "duration", "return")
        ]
        self.reward_vector = self.layout.input("reward", native.kColumnsInput)
        self.edited_extras, self.edited_reward_vector = [
            self.layout.input(group, native.kColumnsInput, one_for_all=True)
            for group in ("extras", "reward")
        ]
        self.channels = config.channel_numbers
        self.vectorized, self.whole_episodes = config.num_envs is not None, config.whole_episodes
        self.aliases = AliasWatch(self.obs, self.next_obs)
        self.resets_itself = config.autoreset in ("next_step", "same_step")
        self.needs_info = config._required_argument == "info"
        self.needs_truncated = config._required_argument == "truncated"

    def __dealloc__(self):
        del self.checks

    def __reduce__(self):
        return converter_for, (self.config,)

    def add(
        self, obs, action, reward, next_obs, terminated, truncated, extras, info, env_ids,
        episode_end, priority, duration, pinned, bootstrap, snapshot, evict,
    ):
        cdef StepRows rows = self.rows_for(env_ids)
        if rows.steps.has_env_axis:
            rows.add_axis(rows.steps.width)
        if self.resets_itself:
            if episode_end is None:
                self.require_flags(rows, truncated, info)
            rows.steps.traits = native.kMayHoldResets
        elif rows.steps.has_env_axis and self.options.autoreset == native.Autoreset.unstated:
            rows.steps.traits = native.kMayHoldResets
        rows.take(self.obs, obs)
        self.take_outcome(rows, action, reward, next_obs, terminated, truncated)
        self.take_extras(rows, extras)
        self.take_options(rows, priority, duration, pinned, bootstrap, snapshot)
        if episode_end is not None:
            rows.take(EPISODE_END, episode_end)
        if evict is not None:
            self.require_recycling("evict")
            rows.take(TARGETS, as_handles(evict, self.largest_handle, "evict")[0])
        if info is not None:
            take_info(rows, self.next_obs, info, self.options)
        self.checks.check(rows.steps)
        self.aliases.look_at(rows, obs, next_obs)
        return rows

    def extend(
        self, obs, action, reward, next_obs, terminated, truncated=None, extras=None, env_ids=None,
        priority=None, duration=None, pinned=False, bootstrap=None, snapshot=None, first=None,
    ):
        """The flags `first` may say where episodes open, in place of the observations."""
        cdef StepRows rows = self.rows_for(env_ids)
        cdef cnp.ndarray rewards = as_numbers(reward, "reward")
        if rewards.ndim == 0:
            raise ValueError("reward must have a leading time axis, got a scalar: use add")
        cdef size_t size = cnp.PyArray_SIZE(rewards), width = rows.steps.width
        cdef size_t each = width * (1 if self.reward_vector is None else self.reward_vector.dims[0])
        rows.add_axis(size // each if each and size % each == 0 else rewards.shape[0])
        if rows.steps.has_env_axis:
            rows.add_axis(width)
            if self.resets_itself:
                self.require_flags(rows, truncated, None)
            if self.options.autoreset != native.Autoreset.disabled:
                rows.steps.traits = native.kMayHoldResets | native.kHasNoInfo
        rows.take(self.obs, obs)
        self.take_outcome(rows, action, rewards, next_obs, terminated, truncated)
        self.take_extras(rows, extras)
        self.take_options(rows, priority, duration, pinned, bootstrap, snapshot)
        if first is not None:
            rows.take(FIRST, first)
        self.checks.check(rows.steps)
        return rows

    def lone_step(self, obs, action, reward, next_obs, terminated, extras, first):
        """As `extend` with the flag `first`, for one step that has no time axis."""
        cdef StepRows rows = self.new_rows()
        rows.take(self.obs, obs)
        self.take_outcome(rows, action, reward, next_obs, terminated, None)
        self.take_extras(rows, extras)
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
        rows.take(self.edited_extras, extras, 0, True)
        self.checks.check_keys(rows.steps)
        return rows

    def set_rewards(self, handles, rewards):
        if self.whole_episodes:
            raise ValueError(
                "set_rewards does not combine with WholeEpisodes or EpisodePrioritized, whose "
                "stored returns and scores would no longer match the rewards"
            )
        cdef StepRows rows = self.rows_on(handles)
        take_reward(rows, rewards, ONE_REWARD, self.edited_reward_vector)
        self.checks.check(rows.steps)
        return rows

    def update_priorities(self, handles, priorities, channel):
        """The channel's number, the handles, a copy of the priorities, and their pinned bonus."""
        cdef size_t index = channel_index(self.channels, channel)
        cdef cnp.ndarray targets
        cdef tuple shape
        targets, shape = as_handles(handles, self.largest_handle, "handles")
        cdef native.Steps rows
        rows.count = targets.shape[0]
        wide = widened(priorities)
        cdef cnp.ndarray values = as_array(wide, FLOAT64, "priorities")
        if len(shape) < 2 or values.ndim == 0:
            values = as_column(values, FLOAT64, rows.count, "priorities", True)
        else:
            values = as_shaped(values, FLOAT64, shape, "priorities").reshape(-1)
        if wide is priorities:  # Other threads may run later, and must not change checked values.
            values = cnp.PyArray_Copy(values)
        cdef native.Input given
        given.data, given.stride = <const uint8_t*>values.data, sizeof(double)
        bonus = self.checks.check_priorities(index, given, rows, "priorities")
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
        """Rows from steps that were packed for the same fields. `handles` name their targets."""
        cdef StepRows rows = self.rows_for(packed.env_ids if self.vectorized else None)
        rows.add_axis(packed.length)
        rows.add_axis(rows.steps.width)
        cdef cnp.ndarray records = np.ascontiguousarray(packed.records)
        cdef native.Input* into
        cdef size_t offset = 0
        rows.keep(records)
        for index, size in packed.sizes:
            into = &rows.steps.inputs[index]
            into.data, into.bytes = <const uint8_t*>records.data + offset, size
            into.stride = records.shape[2]
            offset += into.bytes
        for index, values in packed.entries.items():
            rows.take_entries(index, of_bytes(values.flat), False)
        if packed.snapshots is not None:
            rows.take_snapshots(packed.snapshots, 0)
        rows.steps.pinned, rows.steps.traits = packed.pinned, packed.traits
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
        rows.steps.open(self.options)
        return rows

    cdef StepRows rows_for(self, env_ids):
        cdef StepRows rows = self.new_rows()
        if env_ids is None:
            rows.steps.width, rows.steps.has_env_axis = self.options.num_envs, self.vectorized
            return rows
        needs(self.vectorized, "env_ids", "num_envs=")
        if type(env_ids) is int and 0 <= env_ids < self.options.num_envs:
            # Fast path: a single environment id.
            rows.steps.env_ids.push_back(env_ids)
            return rows
        ids, single = as_indices(env_ids, self.options.num_envs, "env_ids")
        chosen = ids.tolist()
        if len(set(chosen)) < len(chosen):
            repeated, times = collections.Counter(chosen).most_common(1)[0]
            raise ValueError(f"env_ids must be distinct, got environment {repeated} {times} times")
        for env in chosen:
            rows.steps.env_ids.push_back(env)
        rows.steps.width, rows.steps.has_env_axis = len(chosen), not single
        return rows

    cdef StepRows rows_on(self, handles):
        """One row for each of these stored steps."""
        cdef StepRows rows = self.new_rows()
        targets, shape = as_handles(handles, self.largest_handle, "handles")
        for length in shape:
            rows.add_axis(length)
        rows.take(TARGETS, targets if len(shape) == 1 else targets.reshape(shape))
        return rows

    cdef int require_flags(self, StepRows rows, truncated, info) except -1:
        """An environment that resets itself needs every sign of when it does."""
        if truncated is None and (rows.steps.has_env_axis or self.needs_truncated):
            raise TypeError(
                f"truncated must be given with autoreset={self.config.autoreset!r}, or episodes "
                "that reach a time limit would be joined to the next: pass the flags that the "
                "step returned, or truncated=False if there is no time limit"
            )
        if info is None and self.needs_info:
            raise TypeError(
                "info must be given for ale-py's vector environment, as only that tells a lost "
                "life from a reset: pass each step to add, with the info that it returned"
            )
        return 0

    cdef int require_recycling(self, str what) except -1:
        needs(self.config.eviction, what, "eviction=PrioritizedEviction()")
        if self.whole_episodes:
            raise ValueError(f"{what} is for single steps, but this buffer stores whole episodes")
        return 0

    cdef int take_outcome(
        self, StepRows rows, action, reward, next_obs, terminated, truncated
    ) except -1:
        rows.take(self.action, action)
        take_reward(rows, reward, REWARD, self.reward_vector)
        rows.take(self.next_obs, next_obs)
        rows.take(TERMINATED, terminated)
        return rows.take(TRUNCATED, False if truncated is None else truncated)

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
                    value = as_array(value, FLOAT64, f"priority[{name!r}]").copy()
                    rows.take(PRIORITY, value, first + channel_index(self.channels, name))
                return 0
            priority = as_array(priority, FLOAT64, "priority").copy()
        rows.take(PRIORITY, priority, first)
        for index in range(first + 1, rows.steps.inputs.size()):
            rows.steps.inputs[index] = rows.steps.inputs[first]
        return 0
