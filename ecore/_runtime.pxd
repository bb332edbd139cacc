cdef extern from "runtime.hpp" namespace "ecore" nogil:
    cdef cppclass Runtime:
        void after_fork() except +
    Runtime* shared_runtime


cdef Runtime* process_runtime() noexcept


cdef inline void share_runtime() noexcept:
    """Makes the calling extension use the process's SIMD level and pool. Call it on import."""
    (&shared_runtime)[0] = process_runtime()


cdef class Lock:
    cdef unsigned long _owner
    cdef unsigned long _heir
    cdef unsigned long _heir_forks
    cdef int _depth
    cdef int _waiters

    cdef int acquire(self) except -1
    cdef void release(self) noexcept
    cdef bint _is_free_for(self, unsigned long thread) noexcept
    cdef int _wait(self, unsigned long thread) except -1
