"""Draws and reads batches: checks the arguments, makes the arrays, and has the engine fill them."""

cimport cython
cimport numpy as cnp
from libc.float cimport DBL_MAX
from libc.stdint cimport INT32_MAX, int64_t, uint64_t
from libcpp.vector cimport vector

from ecore._core.convert cimport (
    INT64, as_count, as_handles, as_shaped, is_set, new_vector,
)
from ecore._core.runtime cimport run_in_chunks, share_runtime
from ecore.replay._bindings cimport native
from ecore.replay._bindings.engine cimport BRIEF_BYTES, Engine
from ecore.replay._bindings.converter cimport channel_index
from ecore.replay._bindings.batch cimport OutputArrays, Nest, new_batch, with_callers_objects

from ecore._core.checks import as_choice, as_float, as_int
from ecore.replay._policies import beta_at

cnp.import_array()
share_runtime()

cdef enum:
    LONG_DRAW = 1 << 14  # Draws of more steps than this release the GIL.
    READ_CHUNK_BYTES = 64 << 20  # Threads share this much, and then the caller looks for signals.


cdef double as_number(object value, str name, double high) except -1:
    if type(value) is float and 0 <= <double>value <= high:
        return value
    return as_float(value, name, 0, high)


cdef bint pads_with_edge(object pad) except -1:
    if type(pad) is str and pad == "zero":
        return False
    return as_choice(pad, "pad", ("zero", "edge")) == "edge"


cdef cnp.ndarray window_lengths(object n_step, tuple shape):
    """A checked copy, which other threads cannot change during a long read."""
    lengths = as_shaped(n_step, INT64, shape, "n_step").copy()
    for extreme in (lengths.min(initial=1), lengths.max(initial=1)):
        as_int(extreme, "n_step", 1, INT32_MAX)
    return lengths


cdef int choose_steps(
    native.DrawOptions& drawing, batch_size, pinned_only, pinned_fraction, newest
) except -1:
    drawing.count = as_count(batch_size, "batch_size", 0)
    drawing.pinned_only = is_set(pinned_only, "pinned_only")
    if pinned_fraction is not None:
        if drawing.pinned_only:
            raise ValueError("pinned_fraction must be None with pinned_only, which sets it to 1")
        fraction = as_number(pinned_fraction, "pinned_fraction", 1)
        drawing.pinned_rows = round(drawing.count * fraction)
    if newest is not None:
        drawing.newest = as_count(newest, "newest", 1)
    return 0


cdef int read_rows(
    native.Buffer* buffer, uint64_t clears, const native.ReadOptions* reading, const int64_t* slots,
    size_t work, bint cold, native.Outputs* out, size_t begin, size_t end,
) except -1 nogil:
    if buffer.clears() != clears:
        raise RuntimeError("a signal handler cleared the buffer while it was being read")
    if cold:
        native.start_reads(buffer[0], reading[0], slots, begin, end, out[0])
    native.read(buffer[0], reading[0], slots, begin, end, work, out[0])
    return 0


@cython.final
cdef class Reader:
    cdef Engine engine
    cdef native.Buffer* buffer
    cdef object layout, relabeler
    cdef Nest window_plan
    cdef Nest sequence_plan  # None until the first read of sequences, which most buffers never do.
    cdef size_t num_outputs, n_step
    cdef double gamma
    cdef list betas
    cdef tuple last_choice

    def __cinit__(self, Engine engine not None, config, layout, relabeler):
        self.engine, self.buffer = engine, engine.buffer
        self.layout, self.relabeler = layout, relabeler
        self.window_plan = layout.chosen_plan(None, timed=False)
        self.num_outputs, self.n_step = layout.num_outputs, config.n_step
        self.gamma = config.gamma
        self.betas = [getattr(sampler, "beta", 0.0) for sampler in config.channels.values()]

    def sample(
        self, batch_size, beta, n_step, gamma, channel, step, pinned_only, pinned_fraction, newest,
        fields, out,
    ):
        cdef native.ReadOptions reading
        cdef native.DrawOptions drawing
        self.read_windows(reading, n_step, gamma)
        choose_steps(drawing, batch_size, pinned_only, pinned_fraction, newest)
        return self.draw_batch(reading, drawing, beta, channel, step, fields, out)

    def sample_sequences(
        self, batch_size, length, burn_in, cross_episodes, full, pad, beta, channel, step,
        pinned_only, pinned_fraction, newest, fields, out,
    ):
        cdef native.ReadOptions reading
        cdef native.DrawOptions drawing
        if self.relabeler is not None:
            raise ValueError(
                "sample_sequences cannot relabel goals, so it does not combine with hindsight; "
                "get(handles, length=...) gives sequences as they were stored"
            )
        self.read_sequences(reading, length, burn_in, cross_episodes, pad)
        choose_steps(drawing, batch_size, pinned_only, pinned_fraction, newest)
        if is_set(full, "full"):
            drawing.full = reading.sequence
        return self.draw_batch(reading, drawing, beta, channel, step, fields, out)

    def get(
        self, handles, n_step, gamma, length, burn_in, cross_episodes, pad, channel, fields, out
    ):
        cdef native.ReadOptions reading
        cdef cnp.ndarray given, lengths
        given, shape = as_handles(handles, self.engine.largest_handle, "handles")
        if length is not None:
            if n_step is not None or gamma is not None:
                raise ValueError(
                    "n_step and gamma must be None with length: sequences sum no rewards"
                )
            self.read_sequences(reading, length, burn_in, cross_episodes, pad)
        elif (
            as_count(burn_in, "burn_in", 0)
            or is_set(cross_episodes, "cross_episodes")
            or pads_with_edge(pad)
        ):
            raise ValueError("burn_in, cross_episodes and pad are for sequences: give length too")
        elif n_step is not None and (
            isinstance(n_step, (list, tuple)) or getattr(n_step, "ndim", 0) > 0
        ):
            lengths = window_lengths(n_step, shape)
            self.read_windows(reading, lengths.max(initial=1), gamma)
            reading.window_lengths = <const int64_t*>lengths.data
        else:
            self.read_windows(reading, n_step, gamma)
        cdef size_t count = given.shape[0]
        cdef OutputArrays batch = self.allocate(reading, shape, fields, out)
        if channel is not None or "priority" in batch.arrays:
            reading.channel = channel_index(self.engine.channels, channel)
        cdef vector[int64_t] slots = vector[int64_t](count)
        self.engine.lock.acquire()
        try:
            native.start_lookups(self.buffer[0], <int64_t*>given.data, count)
            native.find_slots(self.buffer[0], <int64_t*>given.data, count, slots.data())
            self.fill(batch, reading, slots.data(), count)
        finally:
            self.engine.lock.release()
        if "weight" in batch.arrays:
            batch.arrays["weight"].fill(1)
        return with_callers_objects(batch.arrays, out)

    cdef int read_windows(self, native.ReadOptions& reading, n_step, gamma) except -1:
        reading.n_step = self.n_step if n_step is None else as_count(n_step, "n_step", 1)
        reading.gamma = self.gamma if gamma is None else as_number(gamma, "gamma", 1)
        return 0

    cdef int read_sequences(
        self, native.ReadOptions& reading, length, burn_in, cross_episodes, pad
    ) except -1:
        reading.sequence.length = as_count(length, "length", 1)
        reading.sequence.burn_in = as_count(burn_in, "burn_in", 0)
        reading.sequence.cross_episodes = is_set(cross_episodes, "cross_episodes")
        reading.pad_with_edge = pads_with_edge(pad)
        return 0

    cdef OutputArrays allocate(self, const native.ReadOptions& reading, tuple shape, fields, out):
        cdef bint timed = reading.sequence.length > 0
        cdef Py_ssize_t time = reading.sequence.span() if timed else reading.n_step
        cdef Nest plan = self.sequence_plan if timed else self.window_plan
        if fields is not None:
            plan = self.plan_of(fields, timed)
        elif plan is None:
            plan = self.sequence_plan = self.layout.chosen_plan(None, timed=True)
        # The arrays of "one_step" have a second table of pointers.
        tables = 2 if fields is not None and "one_step" in plan.template else 1
        return new_batch(plan, tables * self.num_outputs, shape, time, out)

    cdef Nest plan_of(self, fields, bint timed):
        """A loop passes the same fields each time, so the last ones' plan is kept at hand."""
        if self.last_choice is not None:
            last_fields, last_timed, plan = self.last_choice
            if fields is last_fields and <bint>last_timed == timed:
                return plan
        plan = self.layout.chosen_plan(fields, timed=timed)
        if type(fields) is str or type(fields) is tuple:  # Any other kind may change.
            self.last_choice = fields, timed, plan
        return plan

    cdef double beta_for(self, size_t channel, beta, step) except -1:
        if beta is None:
            beta = self.betas[channel]
        if step is None and type(beta) is float:
            return as_number(beta, "beta", DBL_MAX)
        return beta_at(beta, native.batches_drawn(self.buffer[0], channel) if step is None else step)

    cdef object draw_batch(
        self, native.ReadOptions& reading, native.DrawOptions& drawing, beta, channel, step, fields,
        out,
    ):
        reading.channel = channel_index(self.engine.channels, channel)
        drawing.beta = self.beta_for(reading.channel, beta, step)
        cdef OutputArrays batch = self.allocate(reading, (drawing.count,), fields, out)
        cdef vector[int64_t] slots = vector[int64_t](drawing.count)
        cdef native.UndoableDraw undoable
        self.engine.lock.acquire()
        try:
            if reading.n_step > 1 or reading.sequence.span() > 1:
                native.require_unmixed_streams(self.buffer[0])
            self.draw(undoable, batch, reading.channel, drawing, slots.data())
            self.fill(batch, reading, slots.data(), drawing.count)
            if self.relabeler is not None:
                goals = self.read_goals(undoable, slots.data(), drawing.count, reading.n_step)
        except BaseException:
            undoable.undo()
            raise
        finally:
            self.engine.lock.release()
        if self.relabeler is not None:
            try:
                self.relabeler(batch.arrays, *goals, reading.gamma)
            except BaseException:
                with self.engine.lock:
                    undoable.undo()
                raise
        return with_callers_objects(batch.arrays, out)

    cdef int draw(
        self, native.UndoableDraw& undoable, OutputArrays batch, size_t channel,
        native.DrawOptions how, int64_t* slots,
    ) except -1:
        cdef float* weights = <float*>batch.pointers[<size_t>native.kWeightOutput]
        if how.count < LONG_DRAW:
            undoable.draw(self.buffer[0], channel, how, slots, weights)
        else:
            with nogil:
                undoable.draw(self.buffer[0], channel, how, slots, weights)
        return 0

    cdef int fill(
        self, OutputArrays batch, const native.ReadOptions& reading,
        const int64_t* slots, size_t count
    ) except -1:
        cdef native.ReadOptions one_step
        if batch.plan.has_entries:
            batch.begin_reading(self.buffer)
        self.copy(batch.outputs(0), batch.nbytes, reading, slots, count)
        if batch.pointers.size() > self.num_outputs:
            one_step.gamma = reading.gamma
            self.copy(batch.outputs(self.num_outputs), batch.nbytes, one_step, slots, count)
        if self.buffer.take_overflow():
            raise ValueError(
                "the discounted sum of a window's rewards must fit float32, but one is beyond it: "
                "lower n_step, or scale the rewards down with set_rewards"
            )
        if batch.plan.has_entries:
            batch.read_entries(self.buffer)
        return 0

    cdef int copy(
        self, native.Outputs out, size_t item_bytes, const native.ReadOptions& reading,
        const int64_t* slots, size_t count,
    ) except -1:
        # Following a link costs about as much as copying a cache line.
        cdef size_t work = item_bytes + 64 * (reading.n_step + reading.sequence.span())
        cdef bint cold = native.seems_cold(self.buffer[0], slots, count, out)
        return run_in_chunks(
            count, 1 + READ_CHUNK_BYTES // work, count * work <= BRIEF_BYTES and not cold,
            read_rows, self.buffer, self.buffer.clears(), &reading, slots, work, cold, &out,
        )

    cdef tuple read_goals(
        self, native.UndoableDraw& undoable, const int64_t* slots, size_t count, size_t n_step
    ):
        """The positions to relabel, the steps that give their goals, and their windows' steps."""
        cdef cnp.ndarray positions = new_vector(count, cnp.NPY_INT64)
        cdef vector[int64_t] starts = vector[int64_t](count), sources = vector[int64_t](count)
        cdef size_t chosen = undoable.choose_goals(
            slots, <int64_t*>positions.data, starts.data(), sources.data()
        )
        cdef native.ReadOptions single, steps
        cdef size_t length = native.longest_window(self.buffer[0], starts.data(), chosen, n_step)
        steps.sequence.length = length
        cdef OutputArrays goals = new_batch(
            self.relabeler.goal_plan, self.num_outputs, (chosen,), 1, None
        )
        cdef OutputArrays windows = new_batch(
            self.relabeler.window_plan, self.num_outputs, (chosen,), length, None
        )
        self.fill(goals, single, sources.data(), chosen)
        self.fill(windows, steps, starts.data(), chosen)
        return positions[:chosen], goals.arrays, windows.arrays
