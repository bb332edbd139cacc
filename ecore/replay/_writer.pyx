"""Adds and changes steps: converts the arguments, and hands them to the engine as one batch."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport NAN
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy
from libcpp.algorithm cimport copy_n
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

from ecore._convert cimport (
    FLOAT32, FLOAT64, as_array, as_column, as_indices, new_vector, require_finite
)
from ecore._runtime cimport share_runtime
from ecore.replay cimport _native as native
from ecore.replay._engine cimport CHUNK_BYTES, Engine
from ecore.replay._nest cimport Batch, Inputs, Nest, new_batch, new_inputs

import time
from collections.abc import Mapping

from ecore._options import as_flag
from ecore.replay._infos import final_observation, frame_numbers

cnp.import_array()
share_runtime()

cdef Nest REWARD = Nest.leaf("reward", 0, "float32")
cdef Nest TERMINATED = Nest.leaf("terminated", 0, "bool", broadcast=True)
cdef Nest TRUNCATED = Nest.leaf("truncated", 0, "bool", broadcast=True)
cdef Nest EPISODE_END = Nest.leaf("episode_end", 0, "bool", broadcast=True)
cdef Nest FIRST = Nest.leaf("first", 0, "bool")
cdef Nest CLOCK = Nest.leaf("info['episode_frame_number']", 0, "int64")
cdef Nest PRIORITY = Nest.leaf("priority", 0, "float64", broadcast=True)
cdef Nest TARGETS = Nest.leaf("evict", 0, "int64")

cdef enum:
    UPDATES_PER_CHUNK = 1 << 14


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(4)
cdef class Call:
    """One call's batch of steps, and all that its pointers point into."""

    cdef native.Steps steps
    cdef Inputs inputs
    cdef vector[int64_t] env_ids
    cdef vector[native.Input] priorities
    cdef vector[string_view] snapshots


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


@cython.final
cdef class Writer:
    cdef Engine engine
    cdef native.Buffer* buffer
    cdef Nest obs, next_obs, action, extras, duration, bootstrap, episode_plan
    cdef object judge, limit
    cdef size_t num_outputs, row_work
    cdef bint vectorized, autoreset, same_step, uses_windows

    def __cinit__(self, Engine engine not None, config, layout, judge):
        self.engine, self.buffer = engine, engine.buffer
        self.obs, self.next_obs = layout.input("obs"), layout.input("next_obs")
        self.action, self.extras = layout.input("action"), layout.input("extras")
        self.duration, self.bootstrap = layout.input("duration"), layout.input("return")
        self.judge, self.limit = judge, config.insert_limit
        self.episode_plan = None if judge is None else judge.plan
        self.num_outputs = layout.num_outputs
        self.row_work = layout.value_bytes + 256 * (1 + self.buffer.options.eviction_candidates)
        self.vectorized = config.num_envs is not None
        self.autoreset = config.autoreset in ("next_step", "same_step")
        self.same_step = config.autoreset == "same_step"
        self.uses_windows = config.n_step > 1 or config.hindsight is not None or judge is not None

    def add(
        self, obs, action, reward, next_obs, terminated, truncated, extras, info, env_ids,
        episode_end, priority, duration, pinned, bootstrap, snapshot, evict,
    ):
        cdef Call call = self.new_call()
        if self.choose_envs(call, env_ids):
            call.inputs.add_axis(call.steps.width)
        call.inputs.take(self.obs, obs)
        self.take_outcome(call, action, reward, next_obs, terminated, truncated)
        self.take_extras(call, extras)
        self.take_options(call, priority, duration, pinned, bootstrap, snapshot)
        if episode_end is not None:
            call.inputs.take_leaf(EPISODE_END, episode_end, &call.steps.episode_end)
        if evict is not None:
            self.require_recycling("evict")
            handles = as_indices(evict, None, "evict")[0]
            call.inputs.take_leaf(TARGETS, handles, &call.steps.targets)
        if self.autoreset:
            self.take_info(call, info)
        return self.store(call)

    def extend(
        self, obs, action, reward, next_obs, terminated, truncated, extras, env_ids, priority,
        duration, pinned, bootstrap, snapshot, first,
    ):
        cdef Call call = self.new_call()
        cdef bint has_env_axis = self.choose_envs(call, env_ids)
        cdef cnp.ndarray rewards = as_array(reward, FLOAT32, "reward")
        if rewards.ndim == 0:
            raise ValueError("reward must have a leading time axis, got a scalar: use add")
        cdef size_t size = cnp.PyArray_SIZE(rewards), width = call.steps.width
        call.inputs.add_axis(size // width if width and size % width == 0 else rewards.shape[0])
        if has_env_axis:
            call.inputs.add_axis(width)
        call.inputs.take(self.obs, obs)
        self.take_outcome(call, action, rewards, next_obs, terminated, truncated)
        self.take_extras(call, extras)
        self.take_options(call, priority, duration, pinned, bootstrap, snapshot)
        if first is not None:
            call.inputs.take_leaf(FIRST, first, &call.steps.first)
        return self.store(call)

    def replace(
        self, handles, action, reward, next_obs, terminated, truncated, extras, priority, duration
    ):
        self.require_recycling("replace")
        cdef Call call = self.call_on(handles)
        self.take_outcome(call, action, reward, next_obs, terminated, truncated)
        if extras is not None:
            needs(self.extras, "extras", "extras=")
            call.inputs.take(self.extras, extras, True)
        self.take_options(call, priority, duration, False, None, None)
        cdef cnp.ndarray renewed = new_vector(call.inputs.count, cnp.NPY_INT64)
        cdef int64_t* out = <int64_t*>renewed.data
        with self.engine.lock:
            native.replace(self.buffer[0], call.steps, out)
        return renewed if call.inputs.ndim else out[0]

    def set_extras(self, handles, extras):
        needs(self.extras, "set_extras", "extras=")
        cdef Call call = self.call_on(handles)
        call.inputs.take(self.extras, extras, True)
        with self.engine.lock:
            return native.set_columns(self.buffer[0], call.steps)

    def update_priorities(self, handles, priorities, channel):
        cdef size_t index = self.engine.channel(channel)
        cdef cnp.ndarray targets = as_indices(handles, None, "handles")[0]
        cdef size_t end, begin = 0, live = 0, count = targets.shape[0]
        cdef cnp.ndarray values = as_column(widened(priorities), FLOAT64, count, "priorities")
        if count > UPDATES_PER_CHUNK:
            values = values.copy()  # Other threads will run, and must not change checked values.
        cdef const int64_t* which = <const int64_t*>targets.data
        cdef native.Buffer* buffer = self.buffer
        cdef native.Input given
        given.data, given.stride = <const uint8_t*>values.data, sizeof(double)
        cdef double bonus = native.check_priorities(
            buffer[0], buffer.channels[index], given, count, "priorities"
        )
        self.engine.lock.acquire()
        try:
            if count <= UPDATES_PER_CHUNK:
                return native.update_priorities(buffer[0], index, which, given, 0, count, bonus)
            while begin < count:
                end = min(count, begin + <size_t>UPDATES_PER_CHUNK)
                with nogil:
                    live += native.update_priorities(
                        buffer[0], index, which, given, begin, end, bonus
                    )
                begin = end
                PyErr_CheckSignals()
            return live
        finally:
            self.engine.lock.release()

    def end_episodes(self, env_ids, bootstrap, bint discard):
        if discard:
            needs(self.judge, "discard", "WholeEpisodes or EpisodePrioritized")
        cdef Call call = self.new_call()
        self.choose_envs(call, env_ids)
        cdef size_t i, stream, num_envs = self.buffer.options.num_envs
        envs = [call.steps.env(i) for i in range(call.steps.width)]
        cdef vector[size_t] streams = envs
        if self.buffer.options.demonstrations:
            streams = envs + [num_envs + env for env in envs]
        values = {}
        if bootstrap is not None:
            needs(self.bootstrap, "bootstrap", "admission=WholeEpisodes()")
            given = as_column(bootstrap, FLOAT32, len(envs), "bootstrap", True)
            values = dict(zip(envs, require_finite(given, "bootstrap")))
        cdef native.Admission admission
        with self.engine.lock:
            if self.judge is not None:
                admission.begin(self.buffer[0], streams)
            for stream in streams:
                native.end_episode(self.buffer.streams[stream])
            if self.judge is None:
                return
            if discard:
                admission.discard()
                return
            episodes = self.finished_episodes(admission)
        for i in range(admission.finished.size()):
            env = admission.finished[i].stream % num_envs
            admission.finished[i].bootstrap = values.get(env, NAN)
        self.admit(admission, episodes, NULL, 0)

    # Converting arguments.

    cdef Call new_call(self):
        cdef Call call = Call.__new__(Call)
        call.inputs = new_inputs(self.buffer.columns.size())
        call.steps.columns = call.inputs.columns.data()
        return call

    cdef Call call_on(self, handles):
        """A call with one row for each of these stored steps."""
        cdef Call call = self.new_call()
        targets, single = as_indices(handles, None, "handles")
        if not single:
            call.inputs.add_axis(len(targets))
        call.inputs.take_leaf(TARGETS, targets, &call.steps.targets)
        call.steps.count = call.inputs.count
        return call

    cdef int require_recycling(self, str what) except -1:
        needs(self.buffer.eviction.has_value(), what, "eviction=PrioritizedEviction()")
        if self.judge is not None:
            raise ValueError(f"{what} is for single steps, but this buffer stores whole episodes")
        return 0

    cdef bint choose_envs(self, Call call, env_ids) except -1:
        """Returns whether the arguments have an environment axis."""
        cdef size_t num_envs = self.buffer.options.num_envs
        if env_ids is None:
            call.steps.width = num_envs
            return self.vectorized
        needs(self.vectorized, "env_ids", "num_envs=")
        ids, single = as_indices(env_ids, num_envs, "env_ids")
        chosen = ids.tolist()
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"env_ids must be distinct, got {chosen}")
        call.env_ids = chosen
        call.steps.env_ids, call.steps.width = call.env_ids.data(), call.env_ids.size()
        return not single

    cdef int take_outcome(
        self, Call call, action, reward, next_obs, terminated, truncated
    ) except -1:
        call.steps.count = call.inputs.count
        call.inputs.take(self.action, action)
        call.inputs.take_leaf(REWARD, reward, &call.steps.reward)
        call.inputs.take(self.next_obs, next_obs)
        call.inputs.take_leaf(TERMINATED, terminated, &call.steps.terminated)
        return call.inputs.take_leaf(TRUNCATED, truncated, &call.steps.truncated)

    cdef int take_extras(self, Call call, extras) except -1:
        if self.extras is None:
            return needs(extras is None, "extras", "extras=")
        if extras is None:
            raise ValueError("extras must be given, as this buffer declares them")
        return call.inputs.take(self.extras, extras)

    cdef int take_options(
        self, Call call, priority, duration, pinned, bootstrap, snapshot
    ) except -1:
        if priority is not None:
            self.take_priorities(call, priority)
        if duration is not None or self.duration is not None:
            needs(self.duration, "duration", "durations=True")
            call.inputs.take(self.duration, 1.0 if duration is None else duration)
        if pinned is not False and as_flag(pinned, "pinned"):
            needs(self.buffer.options.demonstrations, "pinned", "demonstrations=Demonstrations()")
            call.steps.pinned = True
        if bootstrap is not None:
            needs(self.bootstrap, "bootstrap", "admission=WholeEpisodes()")
            call.inputs.take(self.bootstrap, bootstrap)
        if snapshot is not None:
            needs(self.buffer.options.snapshots, "snapshot", "snapshots=True")
            self.take_snapshots(call, snapshot, 0)
            call.steps.snapshots = call.snapshots.data()
        return 0

    cdef int take_priorities(self, Call call, priority) except -1:
        cdef size_t index
        if self.judge is not None:
            raise ValueError(
                "priority cannot be given to steps that wait for their episode's end: "
                "call update_priorities once they are stored"
            )
        if type(priority) is not float and not isinstance(priority, Mapping):
            # Other threads may run during a long call, and must not change checked values.
            priority = as_array(priority, FLOAT64, "priority").copy()
        call.priorities.resize(self.buffer.channels.size())
        call.steps.priorities = call.priorities.data()
        if isinstance(priority, Mapping):
            for name, value in priority.items():
                value = as_array(value, FLOAT64, "priority").copy()
                call.inputs.take_leaf(PRIORITY, value, &call.priorities[self.engine.channel(name)])
            return 0
        call.inputs.take_leaf(PRIORITY, priority, &call.priorities[0])
        for index in range(1, call.priorities.size()):
            call.priorities[index] = call.priorities[0]
        return 0

    cdef int take_snapshots(self, Call call, value, int axis) except -1:
        cdef bytes data
        if axis < call.inputs.ndim:
            length = call.inputs.dims[axis]
            items = list(value) if isinstance(value, (list, tuple, cnp.ndarray)) else None
            if items is None or len(items) != length:
                came = type(value).__name__ if items is None else f"{len(items)} items"
                raise ValueError(f"snapshot must be a list of {length} items, got {came}")
            for item in items:
                self.take_snapshots(call, item, axis + 1)
        elif isinstance(value, (bytes, bytearray, memoryview)):
            data = value if type(value) is bytes else memoryview(value).tobytes()
            call.inputs.kept.append(data)
            call.snapshots.push_back(string_view(<const char*>data, len(data)))
        else:
            raise TypeError(f"snapshot must hold bytes, got {type(value).__name__}")
        return 0

    cdef int take_info(self, Call call, info) except -1:
        call.steps.may_hold_resets = True
        if info is not None and (type(info) is not dict or "episode_frame_number" in info):
            if (clock := frame_numbers(info)) is not None:
                call.inputs.take_leaf(CLOCK, clock, &call.steps.clock)
        cdef size_t row
        cdef list rows
        if self.same_step:
            with self.engine.lock:
                rows = [row for row in range(call.steps.count) if self.was_reset(call.steps, row)]
            if rows:
                self.take_final_observations(call, info, rows)
        return 0

    cdef bint was_reset(self, native.Steps& steps, size_t row) noexcept:
        """Whether, under same-step autoreset, the row's next_obs is from the next episode."""
        if steps.episode_end.data != NULL:
            return steps.episode_end.flag(row)
        if steps.truncated.flag(row):
            return True
        cdef int64_t before = self.buffer.streams[steps.env(row)].clock
        cdef bint lost_a_life = steps.clock.data != NULL and 0 <= before < steps.clock.integer(row)
        return steps.terminated.flag(row) and not lost_a_life

    cdef int take_final_observations(self, Call call, info, list rows) except -1:
        """Puts the true successors into a copy of next_obs."""
        cdef native.Input* columns = call.inputs.columns.data()
        cdef vector[size_t] leaves
        cdef size_t c, row, size
        cdef cnp.ndarray copy
        for c in range(self.buffer.columns.size()):
            if self.buffer.columns.is_next_obs(c):
                size = self.buffer.columns[c].value_bytes
                copy = new_vector(call.steps.count * size, cnp.NPY_UINT8)
                memcpy(copy.data, columns[c].data, call.steps.count * size)
                call.inputs.kept.append(copy)
                columns[c].data, columns[c].stride = <const uint8_t*>copy.data, size
                leaves.push_back(c)
        cdef Inputs final = new_inputs(self.buffer.columns.size())
        for row in rows:
            value = final_observation(info, row if call.inputs.ndim else None, call.steps.count)
            final.take(self.next_obs, value)
            for c in leaves:
                memcpy(<void*>columns[c].at(row), final.columns[c].data, columns[c].stride)
        return 0

    # Storing.

    cdef object store(self, Call call):
        cdef int64_t handle = -1
        cdef int64_t* handles = &handle
        cdef cnp.ndarray array = None
        if call.inputs.ndim:
            array = cnp.PyArray_EMPTY(call.inputs.ndim, call.inputs.dims, cnp.NPY_INT64, 0)
            handles = <int64_t*>array.data
        if self.uses_windows:
            self.engine.warn_of_cuts()
        if self.judge is None:
            self.lock_for(call.steps)
            try:
                self.write(call.steps, handles)
            finally:
                self.engine.lock.release()
        else:
            self.write_waiting(call.steps, handles)
        return handle if array is None else array

    cdef int lock_for(self, native.Steps& steps) except -1:
        """Takes the lock, once the insert limit lets these steps in."""
        self.engine.lock.acquire()
        if self.limit is None or steps.pinned or steps.count == 0:
            return 0
        cdef native.Counters* counters = &self.buffer.counters
        cdef double head_start = self.limit.head_start, ratio = self.limit.inserts_per_sample
        cdef double waited = 0, start = 0
        # An empty buffer cannot be sampled, so waiting on one would never end.
        while (
            counters.inserts >= head_start + ratio * counters.samples and self.buffer.table.size()
        ):
            self.engine.lock.release()
            start = start or time.monotonic()
            waited = time.monotonic() - start
            if waited >= self.limit.timeout:
                raise TimeoutError(
                    f"the insert limit held this call for {waited:.3g} s: {counters.inserts} steps "
                    f"were added, and only {counters.samples} sampled"
                )
            time.sleep(min(1e-4 + waited / 8, 0.01))
            self.engine.lock.acquire()
        return 0

    cdef int write(self, native.Steps& steps, int64_t* handles) except -1:
        native.check(self.buffer[0], steps)
        if steps.count * self.row_work <= CHUNK_BYTES:
            native.write(self.buffer[0], steps, 0, steps.count, handles)
            return 0
        cdef size_t end, begin = 0
        # Whole time steps, so that an interruption leaves every environment at the same one.
        cdef size_t rows = steps.width * (1 + 16 * CHUNK_BYTES // (self.row_work * steps.width))
        while begin < steps.count:
            end = min(steps.count, begin + rows)
            with nogil:
                native.write(self.buffer[0], steps, begin, end, handles)
            begin = end
            PyErr_CheckSignals()
        return 0

    cdef int write_waiting(self, native.Steps& steps, int64_t* handles) except -1:
        cdef native.Admission admission
        cdef vector[size_t] streams
        cdef size_t lane
        for lane in range(steps.width):
            streams.push_back(steps.stream(self.buffer[0], lane))
            if steps.pinned and steps.may_hold_resets:
                streams.push_back(steps.env(lane))
        self.lock_for(steps)
        try:
            admission.begin(self.buffer[0], streams)
            self.write(steps, handles)
            episodes = self.finished_episodes(admission)
        finally:
            self.engine.lock.release()
        return self.admit(admission, episodes, handles, steps.count)

    cdef list finished_episodes(self, native.Admission& admission):
        cdef Batch batch
        cdef size_t i
        admission.find_finished()
        episodes = []
        for i in range(admission.finished.size()):
            length = admission.finished[i].length
            batch = new_batch(self.episode_plan, self.num_outputs, length, 1, None)
            admission.copy(admission.finished[i], batch.outputs(0))
            episodes.append(batch.arrays)
        return episodes

    cdef int admit(
        self, native.Admission& admission, list episodes, int64_t* handles, size_t count
    ) except -1:
        """Has the episodes judged, without the lock, and stores them or takes the call back."""
        cdef native.FinishedEpisode* episode
        cdef size_t i
        if not episodes:
            return 0
        try:
            for i in range(admission.finished.size()):
                episode = &admission.finished[i]
                episode.admitted, episode.score = self.judge(episodes[i], episode.pinned)
            with self.engine.lock:
                if count * self.row_work <= CHUNK_BYTES:
                    admission.finish(handles, count)
                else:
                    with nogil:
                        admission.finish(handles, count)
        except BaseException:
            with self.engine.lock:
                admission.undo()
            raise
        return 0
