cdef extern from "base/runtime.hpp" namespace "ecore" nogil:
    cdef cppclass Runtime:
        void after_fork() except +
    Runtime* shared_runtime
    size_t num_threads()

cdef extern from "exceptions.hpp":
    pass

cdef extern from "chunks.hpp" namespace "ecore":
    int run_in_chunks(size_t count, size_t chunk, bint brief, ...) except -1


cdef Runtime* process_runtime() noexcept
cdef int check_signals() except -1 nogil


cdef inline void share_runtime() noexcept:
    """Makes the calling extension use the process's SIMD level and pool. Call it on import."""
    (&shared_runtime)[0] = process_runtime()
