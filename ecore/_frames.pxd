from libc.stdint cimport uint8_t, uint32_t
from libcpp cimport bool


cdef extern from "replay/frame_store.hpp" namespace "ecore" nogil:
    ctypedef uint32_t FrameId

    cdef struct FrameLayout:
        size_t outer
        size_t stack
        size_t inner

    cdef cppclass FramePool:
        size_t frame_bytes()
        size_t num_whole_slots()
        size_t num_patch_slots()
        const uint8_t* whole_slots()
        FrameId patch_base(size_t slot)
        size_t patch_bytes(size_t slot)
        const uint8_t* patch_data(size_t slot)
        void load_whole(const uint8_t* frame) except +
        void load_patch(FrameId base, const uint8_t* patch, size_t bytes) except +
        void link_loaded() except +

    cdef cppclass FrameStore:
        FrameStore(FrameLayout layout, bool compress, size_t streams,
                   size_t max_observations) except +
        size_t frames()
        size_t nbytes()
        FramePool& pool()
        size_t num_streams()
        size_t stream_words()
        void save_stream(size_t stream, uint32_t* words)
        void load_stream(size_t stream, const uint32_t* words) except +
        void adopt(const FrameId* ids) except +
        void finish_load() except +


cdef dict frame_arrays(FrameStore* store, str prefix, object owner)
cdef int restore_frames(FrameStore* store, str prefix, object source) except -1
