"""Shows a native buffer's state as arrays, and takes it back. _files/saving.py names them."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy
from libcpp.string cimport string
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

from ecore._core.convert cimport new_vector
from ecore._core.runtime cimport share_runtime
from ecore._fields.entries cimport BlobStore, read_entries
from ecore.replay._bindings cimport native
from ecore.replay._bindings.engine cimport Engine
from ecore.replay._bindings.native cimport ChangedRows, FramePool, FrameStore, kPieceBytes

import numpy as np

from ecore._fields import Ragged
from ecore._persistent.state import CheckpointError, Marks, Tracked, marked_array, marked_view

cnp.import_array()
share_runtime()

PINNED, NO_SLOT = native.kPinned, native.kNoSlot
FIRST_PATCH, MAX_PATCH_DEPTH = native.kFirstPatch, native.kMaxDepth

# These mirror the structs in replay/step.hpp. Files call a stream's frame number its clock.
STEP = np.dtype([
    ("serial", np.int64),
    ("generation", np.uint32),
    ("stream", np.uint32),
    ("previous", np.uint32),
    ("next", np.uint32),
    ("reward", np.float32),
    ("flags", np.uint32),
])
STREAM = np.dtype([
    ("clock", np.int64),
    ("final_hash", np.uint64),
    ("last", np.uint32),
    ("open", np.uint8),
    ("next_row", np.uint8),
], align=True)


@cython.final
cdef class StateIo:
    """Arrays named as views are writable windows on the engine. The caller holds its lock."""

    cdef Engine engine
    cdef native.Buffer* buffer
    cdef native.RawState raw

    def __cinit__(self, Engine engine not None):
        self.engine, self.buffer = engine, engine.buffer
        self.raw = native.raw_state(self.buffer[0])

    cdef view(self, const void* data, size_t count, object dtype):
        cdef cnp.npy_intp size = count * np.dtype(dtype).itemsize
        if size == 0:  # An array that was never used has no address.
            return np.empty(0, dtype)
        array = cnp.PyArray_SimpleNewFromData(1, &size, cnp.NPY_UINT8, <void*>data)
        cnp.set_array_base(array, self.engine)
        return array.view(dtype)

    def row_dtype(self, columns, bint waiting):
        """A structured dtype for stored or waiting rows.

        Each column is (name, dtype, stored shape, whether it is a plain next_obs).
        """
        header = self.raw.header
        fields = {name: (dtype, header + offset) for name, (dtype, offset) in STEP.fields.items()}
        for index, (name, dtype, shape, in_successor) in enumerate(columns):
            offset = native.column_of(self.buffer[0], index).offset
            if waiting or not in_successor:
                fields[name] = (np.dtype((dtype, shape)), offset + self.raw.stride * in_successor)
        return np.dtype({
            "names": list(fields),
            "formats": [dtype for dtype, _ in fields.values()],
            "offsets": [offset for _, offset in fields.values()],
            "itemsize": self.raw.packed_bytes if waiting else self.raw.stride,
        })

    def rows_view(self, dtype):
        return self.view(native.rows_of(self.buffer[0]), self.buffer.size(), dtype)

    def streams_view(self):
        return self.view(self.raw.streams, self.raw.num_streams, STREAM)

    def random_view(self):
        return self.view(self.raw.random, 4, np.uint64)

    def sampler_view(self, size_t channel, size_t index):
        """One of the arrays that the channel's option names."""
        cdef const double* values = native.saved_array(self.buffer[0], channel, index)
        return self.view(values, self.buffer.size(), np.float64)

    def step_marks(self):
        return self.marks("steps", native.changed_steps(self.buffer[0]), self.buffer.size())

    def sampler_marks(self, size_t channel):
        cdef ChangedRows* changed = native.changed_priorities(self.buffer[0], channel)
        return self.marks(f"channel.{channel}", changed, self.buffer.size())

    cdef marks(self, str name, ChangedRows* changed, size_t rows):
        cdef MarkTaker taker = MarkTaker.__new__(MarkTaker)
        taker.changed, taker.rows, taker.io = changed, rows, self
        return Marks(name, rows, taker.take)

    def counters(self):
        cdef dict counters = native.save_counters(self.buffer[0])
        channels = range(len(self.engine.channels))
        counters["max_seen"] = [native.max_seen(self.buffer[0], c) for c in channels]
        counters["batches"] = [native.batches_drawn(self.buffer[0], c) for c in channels]
        return counters

    def load_counters(self, saved):
        native.load_counters(self.buffer[0], <native.SavedCounters>saved)
        for c in range(len(self.engine.channels)):
            native.load_channel(self.buffer[0], c, saved["max_seen"][c], saved["batches"][c])

    def cut_memory(self):
        """Its words. There are none if the links between steps have never mattered."""
        cdef cnp.ndarray words = new_vector(native.kMaxCutWords, cnp.NPY_UINT64)
        return words[: native.save_cut_memory(self.buffer[0], <uint64_t*>words.data)].copy()

    def load_cut_memory(self, cnp.ndarray words not None):
        native.load_cut_memory(self.buffer[0], <const uint64_t*>words.data, words.shape[0])

    def frames(self, size_t column, str prefix):
        cdef FrameSaver saver = FrameSaver.__new__(FrameSaver)
        saver.store, saver.io = native.column_of(self.buffer[0], column).frames, self
        cdef FramePool* pool = &saver.store.pool()
        whole = self.view(pool.whole_slots(), pool.num_whole_slots() * pool.frame_bytes(), np.uint8)
        whole = whole.reshape(pool.num_whole_slots(), pool.frame_bytes())
        of_whole = self.marks(f"{prefix}whole", &pool.changed_whole, pool.num_whole_slots())
        of_patches = self.marks(f"{prefix}patches", &pool.changed_patches, pool.num_patch_slots())
        pieces = Tracked(of_patches, saver.pieces, saver.num_pieces)
        return {
            f"{prefix}whole": marked_view(whole, of_whole),
            f"{prefix}patches": marked_array(np.uint32, (3,), Tracked(of_patches, saver.patches)),
            f"{prefix}pieces": marked_array(
                np.uint8, (kPieceBytes,), pieces, pool.all_patch_bytes() // kPieceBytes
            ),
            f"{prefix}streams": saver.streams(),
        }

    def load_frames(self, size_t column, str prefix, source):
        cdef FrameStore* store = native.column_of(self.buffer[0], column).frames
        try:
            _restore_whole(&store.pool(), prefix, source)
            _restore_patches(&store.pool(), prefix, source)
            store.pool().link_loaded()
            _restore_streams(store, prefix, source)
        except CheckpointError:
            raise
        except ValueError as error:
            source.require(False, str(error))

    def waiting_rows(self, dtype):
        """A copy of the rows that wait, in their order of arrival."""
        cdef size_t size = self.buffer.num_waiting() * self.raw.packed_bytes
        cdef cnp.ndarray rows = new_vector(size, cnp.NPY_UINT8)
        native.copy_waiting(self.buffer[0], <uint8_t*>rows.data)
        packed = rows.view(dtype)
        return packed[np.argsort(packed["serial"])]

    def load_waiting(self, cnp.ndarray rows not None):
        native.load_waiting(self.buffer[0], <uint8_t*>rows.data, rows.shape[0])

    def resize(self, size_t size):
        native.resize_rows(self.buffer[0], size)

    def load_steps(self):
        with nogil:
            native.load_steps(self.buffer[0])

    def num_kept_next_obs(self):
        return native.num_kept_next_obs(self.buffer[0])

    def keeps_next_obs(self, const int64_t[::1] slots):
        """Whether each of these steps has a plain next_obs that no later obs repeats."""
        cdef cnp.ndarray kept = new_vector(slots.shape[0], cnp.NPY_BOOL)
        cdef Py_ssize_t i
        for i in range(slots.shape[0]):
            kept.data[i] = native.keeps_next_obs(self.buffer[0], slots[i])
        return kept

    def next_obs(self, size_t column, spec, slots):
        """A copy of one plain next_obs column, for those of these slots that keep theirs."""
        cdef cnp.ndarray kept = slots[self.keeps_next_obs(slots)]
        cdef cnp.ndarray values = np.empty((len(kept), *spec.shape), spec.dtype)
        native.copy_next_obs(
            self.buffer[0], column, <int64_t*>kept.data, len(kept), <uint8_t*>values.data
        )
        return values

    def load_next_obs(self, size_t column, const int64_t[::1] slots, cnp.ndarray values not None):
        native.load_next_obs(
            self.buffer[0], column, &slots[0], slots.shape[0], <const uint8_t*>values.data
        )

    def complete_final_hashes(self):
        native.complete_final_hashes(self.buffer[0])

    def episode_labels(self, size_t start, size_t stop):
        cdef cnp.ndarray labels = new_vector(stop - start, cnp.NPY_UINT32)
        native.label_episodes(self.buffer[0], start, stop, <uint32_t*>labels.data)
        return labels

    def load_episodes(self, cnp.ndarray labels not None):
        native.load_episodes(self.buffer[0], <const uint32_t*>labels.data)

    def load_sampler(self, size_t channel, size_t first, size_t count, parts):
        """`parts` has `count` float64 values from each of the sampler's arrays."""
        cdef vector[const double*] arrays
        for part in parts:
            arrays.push_back(<const double*>cnp.PyArray_DATA(part))
        native.load_sampler(self.buffer[0], channel, first, count, arrays.data())

    def blob_sizes(self, size_t column, const uint32_t[::1] ids):
        cdef BlobStore* store = native.column_of(self.buffer[0], column).blobs
        cdef cnp.ndarray sizes = new_vector(ids.shape[0], cnp.NPY_INT64)
        cdef Py_ssize_t i
        for i in range(ids.shape[0]):
            (<int64_t*>sizes.data)[i] = store[0][ids[i]].size()
        return sizes

    def joined_blobs(self, size_t column, cnp.ndarray ids not None):
        cdef BlobStore* store = native.column_of(self.buffer[0], column).blobs
        return read_entries(Ragged((), np.uint8), store, ids, store.frees()).values

    def load_blobs(self, size_t column, const int64_t[::1] sizes, bytes joined not None):
        """Returns their ids, each with a reference to release. The sizes add up to `joined`."""
        cdef BlobStore* store = native.column_of(self.buffer[0], column).blobs
        cdef cnp.ndarray ids = new_vector(sizes.shape[0], cnp.NPY_UINT32)
        cdef const char* start = joined
        cdef Py_ssize_t i
        for i in range(sizes.shape[0]):
            (<uint32_t*>ids.data)[i] = store.add(string_view(start, <size_t>sizes[i]))
            start += sizes[i]
        return ids

    def release_blobs(self, size_t column, const uint32_t[::1] ids):
        cdef Py_ssize_t i
        for i in range(ids.shape[0]):
            native.column_of(self.buffer[0], column).blobs.release(ids[i])

    def snapshot_sizes(self):
        cdef native.Snapshots* snapshots = native.snapshots_of(self.buffer[0])
        cdef cnp.ndarray sizes = new_vector(snapshots.size(), cnp.NPY_INT64)
        cdef size_t slot
        for slot in range(snapshots.size()):
            (<cnp.int64_t*>sizes.data)[slot] = snapshots.bytes_of(slot)
        return sizes

    def joined_snapshots(self, size_t start, size_t stop):
        cdef string joined
        cdef size_t slot
        for slot in range(start, stop):
            native.snapshots_of(self.buffer[0]).append_to(joined, slot)
        return np.frombuffer(<bytes>joined, np.uint8)

    def load_snapshots(self, size_t first, const cnp.int64_t[::1] sizes, bytes joined not None):
        """Gives the slots from `first` on their snapshots. The sizes add up to `joined`."""
        cdef const char* start = joined
        cdef string snapshot
        cdef size_t i
        for i in range(<size_t>sizes.shape[0]):
            snapshot.clear()
            snapshot.append(start, <size_t>sizes[i])
            native.snapshots_of(self.buffer[0]).set(first + i, snapshot)
            start += sizes[i]


@cython.internal
cdef class MarkTaker:
    cdef ChangedRows* changed
    cdef size_t rows
    cdef StateIo io

    def take(self):
        cdef cnp.ndarray words = np.empty((self.rows + 63) // 64, np.uint64)
        self.changed.take(self.rows, <uint64_t*>words.data)
        return words


@cython.internal
cdef class FrameSaver:
    """Copies out the frames' arrays of the file format, for any of the patches' slots."""

    cdef FrameStore* store
    cdef StateIo io

    cdef streams(self):
        table = np.empty((self.store.num_streams(), self.store.stream_words()), np.uint32)
        cdef uint32_t[:, ::1] words = table
        for stream in range(words.shape[0]):
            self.store.save_stream(stream, &words[stream, 0])
        return table

    def patches(self, const int64_t[::1] slots):
        cdef FramePool* pool = &self.store.pool()
        cdef Py_ssize_t i
        part = np.empty((slots.shape[0], 3), np.uint32)
        cdef uint32_t[:, ::1] rows = part
        for i in range(slots.shape[0]):
            rows[i, 0] = pool.patch_base(slots[i])
            rows[i, 1] = pool.patch_bytes(slots[i]) // kPieceBytes
            rows[i, 2] = pool.patch_codec(slots[i])
        return part

    def num_pieces(self, const int64_t[::1] slots):
        cdef cnp.ndarray counts = new_vector(slots.shape[0], cnp.NPY_INT64)
        cdef Py_ssize_t i
        for i in range(slots.shape[0]):
            (<int64_t*>counts.data)[i] = self.store.pool().patch_bytes(slots[i]) // kPieceBytes
        return counts

    def pieces(self, const int64_t[::1] slots):
        cdef FramePool* pool = &self.store.pool()
        cdef Py_ssize_t i
        part = np.empty((self.num_pieces(slots).sum(), kPieceBytes), np.uint8)
        cdef char* out = cnp.PyArray_BYTES(part)
        for i in range(slots.shape[0]):
            if pool.patch_bytes(slots[i]):
                memcpy(out, pool.patch_data(slots[i]), pool.patch_bytes(slots[i]))
                out += pool.patch_bytes(slots[i])
        return part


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
    cdef const uint8_t* patch
    cdef size_t i, size, used = 0
    pieces = source.chunks(f"{prefix}pieces", np.uint8, (None, kPieceBytes))
    cdef cnp.ndarray pending = np.empty(0, np.uint8)
    for _, part in source.chunks(f"{prefix}patches", np.uint32, (None, 3)):
        rows = part
        for i in range(<size_t>rows.shape[0]):
            size = rows[i, 1] * kPieceBytes
            while used + size > <size_t>pending.shape[0]:
                source.require(size <= pool.frame_bytes(), "a frame patch is larger than a frame")
                _, more = next(pieces, (None, None))
                source.require(more is not None, "the frame patches run past their pieces")
                pending, used = np.concatenate([pending[used:], more.reshape(-1)]), 0
            patch = <const uint8_t*>cnp.PyArray_BYTES(pending) + used
            pool.load_patch(rows[i, 0], rows[i, 2], patch, size)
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
