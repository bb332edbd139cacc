"""Draws and reads batches: checks the arguments, makes the arrays, and has the engine fill them."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.float cimport DBL_MAX
from libc.stdint cimport INT32_MAX, int64_t, uint64_t
from libc.string cimport memcmp
from libcpp.vector cimport vector

from ecore._convert cimport as_indices, new_vector
from ecore._runtime cimport share_runtime
from ecore.replay cimport _native as native
from ecore.replay._engine cimport CHUNK_BYTES, Engine
from ecore.replay._nest cimport Batch, Nest, new_batch, with_callers_objects

from ecore._options import as_flag, as_float, as_int
from ecore.replay._policies import LinearSchedule

cnp.import_array()
share_runtime()

# Draws of more steps than this release the GIL.
cdef enum:
    LONG_DRAW = 1 << 14


cdef Py_ssize_t as_count(object value, str name, Py_ssize_t low) except -1:
    if type(value) is int and low <= value <= INT32_MAX:
        return value
    return as_int(value, name, low, INT32_MAX)


cdef double as_number(object value, str name, double high) except -1:
    if type(value) is float and 0 <= <double>value <= high:
        return value
    return as_float(value, name, 0, high)


cdef int is_set(object value, str name) except -1:
    return value is not False and as_flag(value, name)


cdef struct Drawing:
    size_t count
    double beta
    bint pinned_only


@cython.final
cdef class Reader:
    cdef Engine engine
    cdef native.Buffer* buffer
    cdef object layout, relabeler
    cdef Nest window_plan, sequence_plan
    cdef size_t num_outputs, n_step
    cdef list betas

    def __cinit__(self, Engine engine not None, config, layout, relabeler):
        self.engine, self.buffer = engine, engine.buffer
        self.layout, self.relabeler = layout, relabeler
        self.window_plan, self.sequence_plan = layout.window_plan(None), layout.sequence_plan(None)
        self.num_outputs, self.n_step = layout.num_outputs, config.n_step
        self.betas = [getattr(sampler, "beta", 0.0) for sampler in config.channels.values()]

    def sample(self, batch_size, beta, n_step, gamma, channel, step, pinned_only, fields, out):
        cdef native.Reading reading
        self.read_windows(reading, n_step, gamma)
        return self.draw_batch(reading, batch_size, beta, channel, step, pinned_only, fields, out)

    def sample_sequences(
        self, batch_size, length, burn_in, cross_episodes, beta, channel, step, pinned_only,
        fields, out,
    ):
        cdef native.Reading reading
        if self.relabeler is not None:
            raise ValueError(
                "sample_sequences cannot relabel goals, so it does not combine with hindsight; "
                "get(handles, length=...) gives sequences as they were stored"
            )
        self.read_sequences(reading, length, burn_in, cross_episodes)
        return self.draw_batch(reading, batch_size, beta, channel, step, pinned_only, fields, out)

    def get(self, handles, n_step, gamma, length, burn_in, cross_episodes, channel, fields, out):
        cdef native.Reading reading
        if length is None:
            if as_count(burn_in, "burn_in", 0) or is_set(cross_episodes, "cross_episodes"):
                raise ValueError("burn_in and cross_episodes are for sequences: give length too")
            self.read_windows(reading, n_step, gamma)
        elif n_step is not None or gamma is not None:
            raise ValueError("n_step and gamma must be None with length: sequences sum no rewards")
        else:
            self.read_sequences(reading, length, burn_in, cross_episodes)
        cdef cnp.ndarray given
        given, single = as_indices(handles, None, "handles")
        cdef size_t i, count = given.shape[0]
        cdef Batch batch = self.allocate(reading, -1 if single else <Py_ssize_t>count, fields, out)
        if channel is not None or "priority" in batch.arrays:
            reading.channel = self.engine.channel(channel)
        cdef vector[int64_t] slots = vector[int64_t](count)
        with self.engine.lock:
            for i in range(count):
                slots[i] = self.buffer.table.find_live((<int64_t*>given.data)[i])
            self.fill(batch, reading, slots.data(), count)
        if "weight" in batch.arrays:
            batch.arrays["weight"].fill(1)
        return with_callers_objects(batch.arrays, out)

    cdef int read_windows(self, native.Reading& reading, n_step, gamma) except -1:
        reading.n_step = self.n_step if n_step is None else as_count(n_step, "n_step", 1)
        reading.gamma = self.buffer.options.gamma if gamma is None else as_number(gamma, "gamma", 1)
        return 0

    cdef int read_sequences(self, native.Reading& reading, length, burn_in, cross) except -1:
        reading.length = as_count(length, "length", 1)
        reading.burn_in = as_count(burn_in, "burn_in", 0)
        reading.cross_episodes = is_set(cross, "cross_episodes")
        return 0

    cdef Batch allocate(self, const native.Reading& reading, Py_ssize_t count, fields, out):
        cdef Nest plan
        if reading.length > 0:
            plan = self.sequence_plan if fields is None else self.layout.sequence_plan(fields)
            return new_batch(plan, self.num_outputs, count, reading.burn_in + reading.length, out)
        if fields is None:
            return new_batch(self.window_plan, self.num_outputs, count, reading.n_step, out)
        plan = self.layout.window_plan(fields)
        # The arrays of "one_step" have a second table of pointers.
        tables = 2 if "one_step" in plan.template else 1
        return new_batch(plan, tables * self.num_outputs, count, reading.n_step, out)

    cdef double beta_for(self, size_t channel, beta, step) except -1:
        if beta is None:
            beta = self.betas[channel]
        if step is not None:
            step = as_int(step, "step")
        if type(beta) is not float and isinstance(beta, LinearSchedule):
            return beta(self.buffer.channels[channel].batches if step is None else step)
        return as_number(beta, "beta", DBL_MAX)

    cdef object draw_batch(
        self, native.Reading& reading, batch_size, beta, channel, step, pinned_only, fields, out
    ):
        cdef Drawing drawing
        reading.channel = self.engine.channel(channel)
        drawing.count = as_count(batch_size, "batch_size", 0)
        drawing.beta = self.beta_for(reading.channel, beta, step)
        drawing.pinned_only = is_set(pinned_only, "pinned_only")
        if (
            drawing.pinned_only
            and self.buffer.channels[reading.channel].options.sampler == native.Sampler.episodes
        ):
            raise ValueError("pinned_only needs a Uniform or Prioritized channel")
        if reading.n_step > 1 or reading.length > 0 or self.buffer.episodes.has_value():
            self.engine.warn_of_cuts()
        cdef Batch batch = self.allocate(reading, drawing.count, fields, out)
        cdef vector[int64_t] slots = vector[int64_t](drawing.count)
        if self.relabeler is not None:
            self.draw_with_hindsight(batch, reading, drawing, slots.data())
            return with_callers_objects(batch.arrays, out)
        self.engine.lock.acquire()
        try:
            self.draw(batch, reading, drawing, slots.data())
        finally:
            self.engine.lock.release()
        return with_callers_objects(batch.arrays, out)

    cdef int draw(
        self, Batch batch, const native.Reading& reading, Drawing how, int64_t* slots
    ) except -1:
        cdef native.Buffer* buffer = self.buffer
        cdef float* weights = <float*>batch.pointers[<size_t>native.kWeightOutput]
        cdef size_t channel = reading.channel
        if how.count < LONG_DRAW:
            native.draw(buffer[0], channel, how.pinned_only, how.beta, slots, weights, how.count)
        else:
            with nogil:
                native.draw(
                    buffer[0], channel, how.pinned_only, how.beta, slots, weights, how.count
                )
        return self.fill(batch, reading, slots, how.count)

    cdef int fill(
        self, Batch batch, const native.Reading& reading, const int64_t* slots, size_t count
    ) except -1:
        cdef native.Reading one_step
        self.copy(batch.outputs(0), batch.nbytes, reading, slots, count)
        if batch.pointers.size() > self.num_outputs:
            one_step.gamma = reading.gamma
            self.copy(batch.outputs(self.num_outputs), batch.nbytes, one_step, slots, count)
        return 0

    cdef int copy(
        self, native.Outputs out, size_t item_bytes, const native.Reading& reading,
        const int64_t* slots, size_t count,
    ) except -1:
        # Following a link costs about as much as copying a cache line.
        cdef size_t work = item_bytes + 64 * (reading.n_step + reading.burn_in + reading.length)
        if count * work <= CHUNK_BYTES:
            native.read(self.buffer[0], reading, slots, 0, count, out)
            return 0
        cdef size_t end, begin = 0
        cdef uint64_t clears = self.buffer.clears
        while begin < count:
            end = min(count, begin + 1 + 16 * CHUNK_BYTES // work)
            with nogil:
                native.read(self.buffer[0], reading, slots, begin, end, out)
            begin = end
            PyErr_CheckSignals()
            if self.buffer.clears != clears:
                raise RuntimeError("a signal handler cleared the buffer while it was being read")
        return 0

    cdef int draw_with_hindsight(
        self, Batch batch, const native.Reading& reading, Drawing how, int64_t* slots
    ) except -1:
        cdef native.Random before, after
        cdef uint64_t clears = 0
        with self.engine.lock:
            before = self.buffer.random
            self.draw(batch, reading, how, slots)
            chosen, goals, windows = self.read_goals(slots, how.count, reading.n_step)
            after, clears = self.buffer.random, self.buffer.clears
        try:
            self.relabeler(batch.arrays, chosen, goals, windows, reading.gamma)
        except BaseException:
            with self.engine.lock:
                # Unless another thread has drawn since, this draw never happened.
                unchanged = memcmp(&self.buffer.random, &after, sizeof(after)) == 0
                if unchanged and self.buffer.clears == clears:
                    self.buffer.random = before
                    self.buffer.channels[reading.channel].batches -= 1
                    self.buffer.counters.samples -= how.count
            raise
        return 0

    cdef tuple read_goals(self, const int64_t* slots, size_t count, size_t n_step):
        """The positions to relabel, the steps that give their goals, and their windows' steps."""
        cdef cnp.ndarray positions = new_vector(count, cnp.NPY_INT64)
        cdef vector[int64_t] starts = vector[int64_t](count), sources = vector[int64_t](count)
        cdef size_t chosen = native.draw_goals(
            self.buffer[0], slots, count, <int64_t*>positions.data, starts.data(), sources.data()
        )
        cdef native.Reading single, sequence
        sequence.length = min(n_step, self.buffer.table.size())
        cdef Batch goals = new_batch(self.relabeler.goal_plan, self.num_outputs, chosen, 1, None)
        cdef Batch windows = new_batch(
            self.relabeler.window_plan, self.num_outputs, chosen, sequence.length, None
        )
        self.fill(goals, single, sources.data(), chosen)
        self.fill(windows, sequence, starts.data(), chosen)
        return positions[:chosen], goals.arrays, windows.arrays
