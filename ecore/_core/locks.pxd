cdef class Lock:
    cdef unsigned long _owner
    cdef unsigned long _next_owner
    cdef unsigned long _forks
    cdef int _depth
    cdef int _waiters
    cdef str _refusal
    cdef void* _gate  # A Gate of base/gate.hpp, once native threads use the object too.
    cdef bint _is_in_gate
    cdef object __weakref__

    cdef int acquire(self) except -1
    cdef void release(self) noexcept
    cdef void* gate(self) except NULL
    cdef bint _take(self, unsigned long thread) noexcept
    cdef int _wait(self, unsigned long thread) except -1
