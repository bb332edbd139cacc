"""The two ends of a collector's queue in shared memory. replay/writers/*.hpp explains each name."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

from ecore._core.runtime cimport share_runtime
from ecore.replay._bindings cimport native
from ecore.replay._bindings.admission cimport WaitingCall
from ecore.replay._bindings.converter cimport fill_options
from ecore.replay._bindings.engine cimport BRIEF_BYTES, Engine
from ecore.replay._bindings.rows cimport StepRows

import numpy as np

share_runtime()

cdef extern from "replay/writers/outbox.hpp" namespace "ecore::replay" nogil:
    cdef cppclass QueueMemory:
        QueueMemory(int file) except +

    cdef enum class Call:
        ask_to_store, ask_to_end

    cdef enum News:
        kPassingFailure, kLastingFailure, kWarnings, kClosed

    cdef enum Request:
        kReport, kDiscard

    const size_t kFrontBytes "ecore::replay::QueueMemory::kFrontBytes"
    const size_t kReplyBytes "ecore::replay::Notes::kReplyBytes"

    cdef cppclass NativeOutbox "ecore::replay::Outbox":
        NativeOutbox(QueueMemory&, int pipe, size_t max_steps, native.RemoteEnvironments&) except +
        bint put_steps(native.Steps&) except +
        bint put_ending(native.Steps&, bint discard, bint needs_grant) except +
        bint put_question(Call, native.Steps&) except +
        bint put_release() except +
        void take_answer(Call, native.Steps&) except +
        bint is_granted(Call, native.Steps&)
        uint64_t head()
        uint64_t tail()
        uint32_t news()
        uint64_t holds()
        int64_t inserts()
        int64_t samples()
        void request(Request)
        bint is_answered()
        string_view reply()
        void expect_bell()
        void sleep(int milliseconds)

cdef extern from "replay/writers/drain.hpp" namespace "ecore::replay" nogil:
    cdef cppclass Gate "ecore::Gate":
        pass

    cdef cppclass NativeClaims "ecore::replay::Claims":
        NativeClaims(native.Buffer&) except +
        bint is_mid_episode(size_t stream)

    cdef enum class Pause:
        needs_judge, needs_forecast, failed, ended

    cdef cppclass DrainSettings:
        double head_start "limit.head_start", inserts_per_sample "limit.inserts_per_sample"
        size_t rows_at_a_time
        bint has_judge

    cdef cppclass NativeDrain "ecore::replay::Drain":
        NativeDrain(
            QueueMemory&, int pipe, native.Buffer&, Gate&, NativeClaims&, DrainSettings&
        ) except +
        size_t forecast_at
        Pause run()
        Pause store_some()
        void throw_failure() except +
        void hand_over(native.Admission&)
        void give_bootstraps(native.Admission&)
        void pop()
        size_t discard() except +
        void release_streams()
        void set_news(uint32_t news)
        void close()
        bint is_closed()
        bint is_asked()
        uint64_t request()
        void answer(uint64_t request, const char* reply, size_t size)
        void wake_producer()
        void rest(int milliseconds)
        bint is_alone()
        uint64_t head()

    void resume_write(
        native.Buffer&, native.Steps&, size_t& done, size_t end, vector[int64_t]& handles
    ) except +

FRONT_BYTES, REPLY_BYTES = kFrontBytes, kReplyBytes
PASSING_FAILURE, LASTING_FAILURE = <int>kPassingFailure, <int>kLastingFailure
WARNINGS, CLOSED = <int>kWarnings, <int>kClosed


cdef Call question(bint to_end) noexcept:
    return Call.ask_to_end if to_end else Call.ask_to_store


@cython.final
cdef class Outbox:
    """The collector's end. Each `put` returns whether it pushed, and changes nothing if not.

    Only `sleep` gives up the GIL, so a call is whole for other threads and for signal handlers.
    """

    cdef native.RemoteEnvironments envs
    cdef QueueMemory* memory
    cdef NativeOutbox* outbox
    cdef readonly object file
    cdef object pipe

    def __cinit__(self, converter, file, pipe, size_t max_steps):
        self.file, self.pipe = file, pipe
        fill_options(self.envs.options, converter.config, converter.layout)
        self.memory = new QueueMemory(file.fileno())
        self.outbox = new NativeOutbox(self.memory[0], pipe.fileno(), max_steps, self.envs)

    def __dealloc__(self):
        del self.outbox
        del self.memory

    def put_steps(self, StepRows rows not None):
        return self.outbox.put_steps(rows.steps)

    def put_ending(self, StepRows rows not None, bootstrap, bint discard, bint needs_grant):
        """Takes what the converter's `end_episodes` returns."""
        rows.steps.count = rows.steps.width
        if bootstrap is not None:
            values = np.ascontiguousarray(bootstrap, np.float32)
            rows.take_bytes(native.kRewardInput, values, sizeof(float))
        return self.outbox.put_ending(rows.steps, discard, needs_grant)

    def put_question(self, StepRows rows not None, bint to_end):
        return self.outbox.put_question(question(to_end), rows.steps)

    def take_answer(self, StepRows rows not None, bint to_end):
        self.outbox.take_answer(question(to_end), rows.steps)

    def is_granted(self, StepRows rows not None, bint to_end):
        return self.outbox.is_granted(question(to_end), rows.steps)

    def put_release(self):
        return self.outbox.put_release()

    @property
    def head(self):
        return self.outbox.head()

    @property
    def tail(self):
        return self.outbox.tail()

    @property
    def news(self):
        return self.outbox.news()

    @property
    def holds(self):
        """How often the insert limit has held the queue, and the inserts and samples then."""
        return self.outbox.holds(), self.outbox.inserts(), self.outbox.samples()

    def request(self, bint discard):
        self.outbox.request(kDiscard if discard else kReport)

    def reply(self):
        """The answer to the last request, or None if it has not come."""
        if not self.outbox.is_answered():
            return None
        return self.outbox.reply().data()[:self.outbox.reply().size()]

    def expect_bell(self):
        self.outbox.expect_bell()

    def sleep(self, int milliseconds):
        with nogil:
            self.outbox.sleep(milliseconds)


@cython.final
cdef class Claims:
    """Which collector holds each of a buffer's streams."""

    cdef NativeClaims* claims
    cdef Engine engine

    def __cinit__(self, Engine engine not None):
        self.engine = engine
        self.claims = new NativeClaims(engine.buffer[0])

    def __dealloc__(self):
        del self.claims

    def is_mid_episode(self, size_t env, bint pinned):
        cdef size_t num_envs = self.engine.config.num_envs or 1
        if env >= num_envs:
            raise IndexError(f"env must be below {num_envs}, got {env}")
        with self.engine.lock:
            return self.claims.is_mid_episode(env + num_envs * pinned)


@cython.final
cdef class Drain:
    """The owner's end. It belongs to one thread, but any may call `close`."""

    cdef QueueMemory* memory
    cdef NativeDrain* drain
    cdef Engine engine
    cdef Claims claims
    cdef object store, file, pipe

    def __cinit__(self, store, Claims claims not None, file, pipe):
        self.store, self.claims, self.engine = store, claims, claims.engine
        self.file, self.pipe = file, pipe
        cdef DrainSettings settings
        if (limit := self.engine.config.insert_limit) is not None:
            settings.head_start = limit.head_start
            settings.inserts_per_sample = limit.inserts_per_sample
        settings.rows_at_a_time = 1 + BRIEF_BYTES // store.row_work
        settings.has_judge = store.admission is not None and not store.admission.admits_all
        cdef Gate* gate = <Gate*>self.engine.lock.gate()
        self.memory = new QueueMemory(file.fileno())
        self.drain = new NativeDrain(
            self.memory[0], pipe.fileno(), self.engine.buffer[0], gate[0], claims.claims[0], settings
        )

    def __dealloc__(self):
        del self.drain
        del self.memory

    def run(self):
        """Stores records without the GIL until Python is needed. False if no more will come."""
        cdef Pause pause
        self.drain.forecast_at = self.store.next_forecast
        with nogil:
            pause = self.drain.run()
        self.follow_up(pause)
        return pause != Pause.ended

    def retry(self):
        """Tries the oldest record again, without waiting for anything but the lock."""
        self.follow_up(self.store_some())
        return True

    cdef Pause store_some(self) except *:
        with self.engine.lock:
            return self.drain.store_some()

    cdef int follow_up(self, Pause pause) except -1:
        while pause == Pause.needs_judge:
            self.judge()
            if self.drain.is_asked() or self.drain.is_closed():
                break
            # It keeps the GIL, as a busy learner would make it wait for that at each episode.
            pause = self.store_some()
        self.drain.wake_producer()
        if pause == Pause.failed:
            self.drain.throw_failure()
        self.store.check_forecast()
        return 0

    cdef int judge(self) except -1:
        cdef WaitingCall call = WaitingCall.__new__(WaitingCall, self.engine, self.store.admission)
        self.drain.hand_over(call.admission)
        with self.engine.lock:
            try:
                call.read_finished()
            except BaseException:
                call.admission.undo()
                raise
        self.drain.give_bootstraps(call.admission)
        call.admit(NULL, 0, True)
        self.drain.pop()
        self.drain.wake_producer()
        return 0

    def discard(self):
        with self.engine.lock:
            return self.drain.discard()

    def release_streams(self):
        with self.engine.lock:
            self.drain.release_streams()

    def rest(self, int milliseconds):
        with nogil:
            self.drain.rest(milliseconds)

    def set_news(self, uint32_t news):
        self.drain.set_news(news)

    def request(self):
        """The number of a request that needs an answer and whether it is to discard, or None."""
        if not self.drain.is_asked():
            return None
        cdef uint64_t number = self.drain.request()
        return number, number % 2 == <uint64_t>kDiscard

    def answer(self, uint64_t number, bytes reply not None):
        self.drain.answer(number, reply, len(reply))

    def close(self):
        self.drain.close()

    @property
    def is_closed(self):
        return self.drain.is_closed()

    @property
    def is_alone(self):
        return self.drain.is_alone()

    @property
    def head(self):
        return self.drain.head()


@cython.final
cdef class ResumableWrite:
    """Stores one call's rows. If that fails, the next attempt goes on from the row that failed."""

    cdef readonly size_t rows_done

    def attempt(self, Engine engine not None, StepRows rows not None):
        cdef vector[int64_t] handles
        with engine.lock, nogil:
            resume_write(engine.buffer[0], rows.steps, self.rows_done, rows.steps.count, handles)
