"""Stores converted steps, and changes stored ones."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport SIZE_MAX, int64_t

from ecore._core.runtime cimport run_in_chunks, share_runtime
from ecore.replay._bindings cimport native
from ecore.replay._bindings.admission cimport WaitingCall
from ecore.replay._bindings.engine cimport BRIEF_BYTES, CHUNK_BYTES, Engine
from ecore.replay._bindings.rows cimport StepRows

from ecore.replay._forecast import SizeForecast
from ecore.replay._insert_limit import pause

cnp.import_array()
share_runtime()

cdef extern from "replay/insert_limit.hpp" namespace "ecore::replay" nogil:
    cdef cppclass InsertLimit:
        double head_start, inserts_per_sample
        bint holds(native.Buffer&, native.Steps&)

cdef enum:
    UPDATES_PER_CHUNK = 1 << 14


cdef size_t entry_bytes(native.Steps& steps) noexcept:
    """The bytes of an average row's values of any length."""
    cdef size_t index, row, total = 0
    for index in range(steps.inputs.size()):
        if steps.inputs[index].any_length:
            for row in range(steps.count):
                total += steps.inputs[index].view(row).size()
    return total // (steps.count or 1)


cdef int write_rows(
    native.Buffer* buffer, native.Steps* steps, int64_t* handles, size_t begin, size_t end
) except -1 nogil:
    native.write(buffer[0], steps[0], begin, end, handles)
    return 0


cdef int overwrite_rows(
    native.Buffer* buffer, native.Steps* steps, size_t* live, size_t begin, size_t end
) except -1 nogil:
    live[0] += native.set_columns(buffer[0], steps[0], begin, end)
    return 0


cdef int update_rows(
    native.Buffer* buffer, size_t channel, const int64_t* handles, const double* priorities,
    double bonus, size_t* live, size_t begin, size_t end,
) except -1 nogil:
    live[0] += native.update_priorities(buffer[0], channel, handles, priorities, bonus, begin, end)
    return 0


@cython.final
cdef class StepStore:
    """Its methods take what the StepConverter of the same config returns."""

    cdef readonly Engine engine
    cdef native.Buffer* buffer
    cdef readonly object admission
    cdef object forecast
    cdef readonly size_t row_work, next_forecast
    cdef bint has_entries
    cdef size_t key_work
    cdef InsertLimit limit

    def __cinit__(self, Engine engine not None, config, layout, admission):
        self.engine, self.buffer = engine, engine.buffer
        self.admission = admission
        if (limit := config.insert_limit) is not None:
            self.limit.head_start = limit.head_start
            self.limit.inserts_per_sample = limit.inserts_per_sample
        candidates = 0 if config.eviction is None else config.eviction.candidates
        # Work is counted as the bytes that could be copied in the same time.
        self.key_work = 0 if config.index is None else 4096 + 64 * layout.key_dim
        self.row_work = layout.value_bytes + 256 * (1 + candidates) + self.key_work
        self.has_entries = any([column.any_length for column in layout.columns])
        self.forecast = SizeForecast(config, layout, engine)
        self.next_forecast = 1 if layout.compresses else SIZE_MAX

    def replace(self, StepRows rows not None):
        cdef cnp.ndarray renewed = cnp.PyArray_EMPTY(rows.ndim, rows.dims, cnp.NPY_INT64, 0)
        cdef int64_t* handles = <int64_t*>renewed.data
        with self.engine.lock:
            native.replace(self.buffer[0], rows.steps, handles)
        return renewed if rows.ndim else handles[0]

    def overwrite(self, StepRows rows not None):
        cdef size_t live = 0, count = rows.steps.count
        # Without an index it only copies a few columns, which is never worth giving up the GIL.
        cdef bint brief = self.key_work == 0 or count * self.key_work <= BRIEF_BYTES
        cdef size_t chunk = 1 + CHUNK_BYTES // self.row_work
        self.engine.lock.acquire()
        try:
            run_in_chunks(count, chunk, brief, overwrite_rows, self.buffer, &rows.steps, &live)
        finally:
            self.engine.lock.release()
        return live

    def update_priorities(
        self, size_t channel, cnp.ndarray handles, cnp.ndarray priorities, double bonus
    ):
        cdef size_t live = 0, count = handles.shape[0]
        self.engine.lock.acquire()
        try:
            native.start_lookups(self.buffer[0], <const int64_t*>handles.data, count)
            run_in_chunks(
                count, UPDATES_PER_CHUNK, count <= UPDATES_PER_CHUNK, update_rows, self.buffer,
                channel, <const int64_t*>handles.data, <const double*>priorities.data, bonus, &live,
            )
        finally:
            self.engine.lock.release()
        return live

    def end_episodes(self, StepRows rows not None, bootstrap, bint discard):
        if self.admission is not None:
            return WaitingCall(self.engine, self.admission).end_episodes(rows, bootstrap, discard)
        self.engine.lock.acquire()
        try:
            native.end_episodes(self.buffer[0], rows.steps)
        finally:
            self.engine.lock.release()

    def store(self, StepRows rows not None):
        cdef int64_t handle = -1
        cdef int64_t* handles = &handle
        cdef cnp.ndarray array = None
        if rows.ndim:
            array = cnp.PyArray_EMPTY(rows.ndim, rows.dims, cnp.NPY_INT64, 0)
            handles = <int64_t*>array.data
        if self.engine.is_copy:
            self.engine.refuse_if_copied()
        if self.admission is None:
            self.lock_for(rows.steps)
            try:
                self.write(rows.steps, handles)
            finally:
                self.engine.lock.release()
        else:
            self.write_waiting(rows.steps, handles)
        self.check_forecast()
        return handle if array is None else array

    cpdef check_forecast(self):
        if self.buffer.size() >= self.next_forecast:
            self.next_forecast = self.forecast.check() or SIZE_MAX

    def expect_row(self, size_t env, bint is_reset):
        """For a buffer that has missed rows: says whether this environment's next only resets."""
        with self.engine.lock:
            native.expect_row(self.buffer[0], env, is_reset)

    def skip(self, StepRows rows not None):
        with self.engine.lock:
            native.skip(self.buffer[0], rows.steps)

    def check(self, StepRows rows not None):
        """Raises what `store` would if these rows are at odds with the steps before them."""
        with self.engine.lock:
            native.check_against_streams(self.buffer[0], rows.steps)

    def store_checked(self, StepRows rows not None):
        """Stores rows that `check` has passed, so that several blocks can all be checked first.

        It is for a buffer that has no pinned steps, no waiting steps and no insert limit.
        """
        cdef cnp.ndarray handles = cnp.PyArray_EMPTY(rows.ndim, rows.dims, cnp.NPY_INT64, 0)
        self.engine.refuse_if_copied()
        with self.engine.lock:
            self.write_checked(rows.steps, <int64_t*>handles.data)
        self.check_forecast()
        return handles

    cdef int lock_for(self, native.Steps& steps) except -1:
        """Takes the lock, once the insert limit lets these steps in."""
        cdef native.Counters counts
        began = None
        self.engine.lock.acquire()
        while self.limit.holds(self.buffer[0], steps):
            counts = self.buffer.counts()
            self.engine.lock.release()
            timeout = self.engine.config.insert_limit.timeout
            began = pause(timeout, began, counts.inserts, counts.samples)
            self.engine.lock.acquire()
        return 0

    cdef int write(self, native.Steps& steps, int64_t* handles) except -1:
        native.check(self.buffer[0], steps)
        return self.write_checked(steps, handles)

    cdef inline int write_checked(self, native.Steps& steps, int64_t* handles) except -1:
        # A chunk is whole time steps, so an interruption leaves every environment at the same one.
        cdef size_t width = steps.width or 1
        cdef size_t work = self.row_work + (entry_bytes(steps) if self.has_entries else 0)
        cdef size_t chunk = width * (1 + CHUNK_BYTES // (work * width))
        cdef bint brief = steps.count * work <= BRIEF_BYTES
        return run_in_chunks(steps.count, chunk, brief, write_rows, self.buffer, &steps, handles)

    cdef int write_waiting(self, native.Steps& steps, int64_t* handles) except -1:
        cdef WaitingCall call = WaitingCall(self.engine, self.admission)
        self.lock_for(steps)
        try:
            call.admission.begin_write(self.buffer[0], steps)
            try:
                try:
                    self.write(steps, handles)
                finally:
                    call.admission.note_progress()
                call.read_finished()
            except (MemoryError, OSError):
                call.admission.undo()
                raise
        finally:
            self.engine.lock.release()
        return call.admit(handles, steps.count, steps.count * self.row_work <= BRIEF_BYTES)
