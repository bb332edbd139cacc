cdef class Lock:
    cdef unsigned long _owner
    cdef unsigned long _next_owner
    cdef unsigned long _forks
    cdef int _depth
    cdef int _waiters
    cdef str _refusal

    cdef int acquire(self) except -1
    cdef void release(self) noexcept
    cdef bint _take(self, unsigned long thread) noexcept
    cdef int _wait(self, unsigned long thread) except -1
