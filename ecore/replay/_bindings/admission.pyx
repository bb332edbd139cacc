"""Has the episodes that a call finishes judged, and then stores them or takes the call back."""

cimport cython

from ecore._core.runtime cimport share_runtime
from ecore.replay._bindings.batch cimport OutputArrays, new_batch

share_runtime()


@cython.final
cdef class WaitingCall:
    """One call on a buffer whose steps wait for their episode's end."""

    def __cinit__(self, Engine engine not None, judge):
        self.engine, self.judge, self.episodes = engine, judge, []

    cdef object end_episodes(self, StepRows rows, bootstrap, bint discard):
        cdef size_t i
        with self.engine.lock:
            self.admission.begin_ending(self.engine.buffer[0], rows.steps)
            native.end_episodes(self.engine.buffer[0], rows.steps)
            try:
                if discard:
                    self.admission.discard()
                    return
                self.read_finished()
            except (MemoryError, OSError):
                self.admission.undo()
                raise
        if bootstrap is not None:
            values = dict(zip(rows.env_ids.tolist(), bootstrap))
            for i in range(self.admission.finished.size()):
                self.admission.finished[i].bootstrap = values[self.admission.finished[i].env]
        self.admit(NULL, 0, True)

    cdef int read_finished(self) except -1:
        """Copies the finished episodes for the judge. The caller holds the lock."""
        cdef OutputArrays batch
        cdef size_t i
        self.admission.find_finished()
        for i in range(self.admission.finished.size()):
            length = self.admission.finished[i].length
            batch = new_batch(self.judge.plan, self.judge.num_outputs, (length,), 1, None)
            batch.begin_reading(self.engine.buffer)
            self.admission.copy(self.admission.finished[i], batch.outputs(0))
            batch.read_entries(self.engine.buffer)
            self.episodes.append(batch.arrays)
        return 0

    cdef int admit(self, int64_t* handles, size_t count, bint brief) except -1:
        """The judge may be a user's callback, so the caller must not hold the lock."""
        cdef native.FinishedEpisode* episode
        cdef size_t i
        if not self.episodes:
            return 0
        try:
            for i in range(self.admission.finished.size()):
                episode = &self.admission.finished[i]
                episode.admitted, episode.score = self.judge(self.episodes[i], episode.pinned)
            with self.engine.lock:
                if brief:
                    self.admission.finish(handles, count)
                else:
                    with nogil:
                        self.admission.finish(handles, count)
        except BaseException:
            with self.engine.lock:
                self.admission.undo()
            raise
        return 0
