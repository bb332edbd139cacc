"""Saves and restores a FrameStore as the arrays that docs/formats/frames.md describes."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from ecore._runtime cimport share_runtime

import numpy as np

from ecore._state import CHUNK_BYTES, CheckpointError, Chunks

cnp.import_array()
share_runtime()

cdef extern from "replay/frame_patch.hpp" namespace "ecore::frame_patch":
    const size_t kPieceBytes


cdef dict frame_arrays(FrameStore* store, str prefix, object owner):
    """The store's state, as views and lazy chunks that keep `owner` alive."""
    cdef _Saver saver = _Saver.__new__(_Saver)
    saver.store, saver.owner = store, owner
    patches = (store.pool().num_patch_slots(), 2)
    pieces = (saver.num_pieces(), kPieceBytes)
    return {
        f"{prefix}whole": saver.whole(),
        f"{prefix}patches": Chunks(np.uint32, patches, saver.patches()),
        f"{prefix}pieces": Chunks(np.uint8, pieces, saver.pieces()),
        f"{prefix}streams": saver.streams(),
    }


@cython.internal
cdef class _Saver:
    cdef FrameStore* store
    cdef object owner

    cdef size_t num_pieces(self) noexcept:
        cdef size_t slot, total = 0
        for slot in range(self.store.pool().num_patch_slots()):
            total += self.store.pool().patch_bytes(slot)
        return total // kPieceBytes

    cdef whole(self):
        cdef FramePool* pool = &self.store.pool()
        cdef cnp.npy_intp[2] shape = [pool.num_whole_slots(), pool.frame_bytes()]
        view = cnp.PyArray_SimpleNewFromData(2, shape, cnp.NPY_UINT8, <void*>pool.whole_slots())
        cnp.set_array_base(view, self)
        view.flags.writeable = False
        return view

    cdef streams(self):
        table = np.empty((self.store.num_streams(), self.store.stream_words()), np.uint32)
        cdef uint32_t[:, ::1] words = table
        for stream in range(words.shape[0]):
            self.store.save_stream(stream, &words[stream, 0])
        return table

    def patches(self):
        cdef FramePool* pool = &self.store.pool()
        cdef uint32_t[:, ::1] rows
        cdef size_t i, start = 0
        while start < pool.num_patch_slots():
            part = np.empty((min(CHUNK_BYTES // 8, pool.num_patch_slots() - start), 2), np.uint32)
            rows = part
            for i in range(<size_t>rows.shape[0]):
                rows[i, 0] = pool.patch_base(start + i)
                rows[i, 1] = pool.patch_bytes(start + i) // kPieceBytes
            start += rows.shape[0]
            yield part

    def pieces(self):
        cdef FramePool* pool = &self.store.pool()
        cdef size_t size, slot = 0, chunk = CHUNK_BYTES
        cdef char* out
        while slot < pool.num_patch_slots():
            part = np.empty(chunk + pool.frame_bytes(), np.uint8)
            out, size = cnp.PyArray_BYTES(part), 0
            while slot < pool.num_patch_slots() and size < chunk:
                memcpy(out + size, pool.patch_data(slot), pool.patch_bytes(slot))
                size += pool.patch_bytes(slot)
                slot += 1
            yield part[:size].reshape(-1, kPieceBytes)


cdef int restore_frames(FrameStore* store, str prefix, object source) except -1:
    """Fills a new store. The caller goes on with adopt() and finish_load()."""
    try:
        _restore_whole(&store.pool(), prefix, source)
        _restore_patches(&store.pool(), prefix, source)
        store.pool().link_loaded()
        _restore_streams(store, prefix, source)
    except CheckpointError:
        raise
    except ValueError as error:
        source.require(False, str(error))
    return 0


cdef _restore_whole(FramePool* pool, str prefix, source):
    cdef size_t i
    name, expected = f"{prefix}whole", (None, pool.frame_bytes())
    count, size = source.shape(name, np.uint8, expected)
    source.require(size or not count, "there are frames of no bytes")
    for _, part in source.chunks(name, np.uint8, expected):
        for i in range(<size_t>len(part)):
            pool.load_whole(<const uint8_t*>cnp.PyArray_BYTES(part) + i * pool.frame_bytes())


cdef _restore_patches(FramePool* pool, str prefix, source):
    cdef const uint32_t[:, ::1] rows
    cdef size_t i, size, used = 0
    pieces = source.chunks(f"{prefix}pieces", np.uint8, (None, kPieceBytes))
    cdef cnp.ndarray pending = np.empty(0, np.uint8)
    for _, part in source.chunks(f"{prefix}patches", np.uint32, (None, 2)):
        rows = part
        for i in range(<size_t>rows.shape[0]):
            size = rows[i, 1] * kPieceBytes
            while used + size > <size_t>pending.shape[0]:
                source.require(size <= pool.frame_bytes(), "a frame patch is larger than a frame")
                _, more = next(pieces, (None, None))
                source.require(more is not None, "the frame patches run past their pieces")
                pending, used = np.concatenate([pending[used:], more.reshape(-1)]), 0
            pool.load_patch(rows[i, 0], <const uint8_t*>cnp.PyArray_BYTES(pending) + used, size)
            used += size
    source.require(
        used == <size_t>pending.shape[0] and next(pieces, None) is None,
        "there are pieces that no frame patch uses",
    )


cdef _restore_streams(FrameStore* store, str prefix, source):
    shape = (store.num_streams(), store.stream_words())
    cdef const uint32_t[:, ::1] words = source.read(f"{prefix}streams", np.uint32, shape)
    for stream in range(words.shape[0]):
        store.load_stream(stream, &words[stream, 0])
