"""Stores converted steps, and changes stored ones."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport SIZE_MAX, int64_t

from ecore._core.runtime cimport run_in_chunks, share_runtime
from ecore.replay._bindings cimport native
from ecore.replay._bindings.batch cimport Nest, OutputArrays, new_batch
from ecore.replay._bindings.engine cimport BRIEF_BYTES, CHUNK_BYTES, Engine
from ecore.replay._bindings.rows cimport StepRows

import time

from ecore._core.machine import warn_if_too_large
from ecore.replay._directory import warn_if_disk_too_small

cnp.import_array()
share_runtime()

cdef enum:
    UPDATES_PER_CHUNK = 1 << 14
    # Memory grows in pieces, so less growth than this says little about the bytes of a step.
    MEASURED_GROWTH = 64 << 20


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
cdef class Writer:
    """Its methods take what the StepConverter of the same config returns."""

    cdef Engine engine
    cdef native.Buffer* buffer
    cdef Nest episode_plan
    cdef object admission, limit
    cdef size_t num_outputs, row_work, key_work
    cdef public object owner  # A weak reference to the ReplayBuffer, once it has collectors.
    cdef bint uses_windows
    cdef size_t capacity, fixed_bytes, next_size_check

    def __cinit__(self, Engine engine not None, config, layout, admission):
        self.engine, self.buffer = engine, engine.buffer
        self.admission, self.limit = admission, config.insert_limit
        self.episode_plan = None if admission is None else admission.plan
        self.num_outputs = layout.num_outputs
        candidates = 0 if config.eviction is None else config.eviction.candidates
        # Work is counted as the bytes that could be copied in the same time.
        self.key_work = 0 if config.index is None else 4096 + 64 * layout.key_dim
        self.row_work = layout.value_bytes + 256 * (1 + candidates) + self.key_work
        self.uses_windows = config.n_step > 1 or config.hindsight is not None or bool(admission)
        self.capacity = config.capacity
        # Each stream keeps its last observation, and its first is not compressed.
        self.fixed_bytes = self.buffer.nbytes() + config.num_streams * layout.value_bytes
        self.next_size_check = 1 if layout.compresses else SIZE_MAX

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
        with self.engine.lock:
            run_in_chunks(count, chunk, brief, overwrite_rows, self.buffer, &rows.steps, &live)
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
        cdef native.Admission ending
        cdef size_t i
        with self.engine.lock:
            if self.admission is not None:
                ending.begin_ending(self.buffer[0], rows.steps)
            native.end_episodes(self.buffer[0], rows.steps)
            if self.admission is None:
                return
            try:
                if discard:
                    ending.discard()
                    return
                episodes = self.finished_episodes(ending)
            except (MemoryError, OSError):
                ending.undo()
                raise
        if bootstrap is not None:
            values = dict(zip(rows.env_ids.tolist(), bootstrap))
            for i in range(ending.finished.size()):
                ending.finished[i].bootstrap = values[ending.finished[i].env]
        self.admit(ending, episodes, NULL, 0)

    def store(self, StepRows rows not None):
        cdef int64_t handle = -1
        cdef int64_t* handles = &handle
        cdef cnp.ndarray array = None
        if rows.ndim:
            array = cnp.PyArray_EMPTY(rows.ndim, rows.dims, cnp.NPY_INT64, 0)
            handles = <int64_t*>array.data
        if self.uses_windows:
            self.engine.warn_of_cuts()
        if self.engine.watches_adds or self.engine.watches_extends:
            self.engine.warn_of_resets(rows.steps)
        if self.admission is None:
            self.lock_for(rows.steps)
            try:
                self.write(rows.steps, handles)
            finally:
                self.engine.lock.release()
        else:
            self.write_waiting(rows.steps, handles)
        if self.buffer.size() >= self.next_size_check:
            self.check_size()
        return handle if array is None else array

    def skip(self, StepRows rows not None):
        with self.engine.lock:
            native.skip(self.buffer[0], rows.steps)
            self.engine.may_have_gap = True

    cdef int check_size(self) except -1:
        """Only measuring tells how large compressed frames are. This warns if they will not fit."""
        with self.engine.lock:
            steps, nbytes = self.buffer.size() + self.buffer.num_waiting(), self.buffer.nbytes()
            self.next_size_check = self.buffer.size() + self.buffer.size() // 4 + 1
        if nbytes < self.fixed_bytes + MEASURED_GROWTH or steps == 0:
            return 0
        each = <double>(nbytes - self.fixed_bytes) / steps
        what = f"at the {each:,.0f} bytes a step measured so far, {self.capacity:,} steps"
        full = nbytes + each * (<double>self.capacity - steps)
        directory = self.engine.config.directory
        if directory is None:
            warned = warn_if_too_large(full, what, "lower the capacity, or give a directory")
        else:
            warned = warn_if_disk_too_small(directory, full, nbytes, what)
        if warned:
            self.next_size_check = SIZE_MAX
        return 0

    cdef int lock_for(self, native.Steps& steps) except -1:
        """Takes the lock, once the insert limit lets these steps in."""
        self.engine.lock.acquire()
        if self.limit is None or steps.pinned or steps.count == 0:
            return 0
        cdef native.Counters counters = self.buffer.counts()
        cdef double head_start = self.limit.head_start, ratio = self.limit.inserts_per_sample
        cdef double waited = 0, start = 0
        # An empty buffer cannot be sampled, so waiting on one would never end.
        while counters.inserts >= head_start + ratio * counters.samples and self.buffer.size():
            self.engine.lock.release()
            start = start or time.monotonic()
            waited = time.monotonic() - start
            if self.owner is not None and self.owner() is None:
                raise TimeoutError("the buffer was dropped while its insert limit held this call")
            if waited >= self.limit.timeout:
                raise TimeoutError(
                    f"the insert limit held this call for {waited:.3g} s: {counters.inserts} steps "
                    f"were added, and only {counters.samples} sampled"
                )
            time.sleep(min(1e-4 + waited / 8, 0.01))
            self.engine.lock.acquire()
            counters = self.buffer.counts()
        return 0

    cdef int write(self, native.Steps& steps, int64_t* handles) except -1:
        native.check(self.buffer[0], steps)
        # A chunk is whole time steps, so an interruption leaves every environment at the same one.
        cdef size_t width = steps.width or 1
        cdef size_t chunk = width * (1 + CHUNK_BYTES // (self.row_work * width))
        cdef bint brief = steps.count * self.row_work <= BRIEF_BYTES
        return run_in_chunks(steps.count, chunk, brief, write_rows, self.buffer, &steps, handles)

    cdef int write_waiting(self, native.Steps& steps, int64_t* handles) except -1:
        cdef native.Admission admission
        self.lock_for(steps)
        try:
            admission.begin_write(self.buffer[0], steps)
            try:
                try:
                    self.write(steps, handles)
                finally:
                    admission.note_progress()
                episodes = self.finished_episodes(admission)
            except (MemoryError, OSError):
                admission.undo()
                raise
        finally:
            self.engine.lock.release()
        return self.admit(admission, episodes, handles, steps.count)

    cdef list finished_episodes(self, native.Admission& admission):
        cdef OutputArrays batch
        cdef size_t i
        admission.find_finished()
        episodes = []
        for i in range(admission.finished.size()):
            length = admission.finished[i].length
            batch = new_batch(self.episode_plan, self.num_outputs, (length,), 1, None)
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
                episode.admitted, episode.score = self.admission(episodes[i], episode.pinned)
            with self.engine.lock:
                if count * self.row_work <= BRIEF_BYTES:
                    admission.finish(handles, count)
                else:
                    with nogil:
                        admission.finish(handles, count)
        except BaseException:
            with self.engine.lock:
                admission.undo()
            raise
        return self.engine.warn_of_overflow()
