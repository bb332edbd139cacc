"""Shows a native buffer's state as arrays, and takes it back. _saving.py gives them their names."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy
from libcpp.string cimport string

from ecore._convert cimport new_vector
from ecore._frames cimport frame_arrays, restore_frames
from ecore._runtime cimport share_runtime
from ecore.replay cimport _native as native
from ecore.replay._engine cimport Engine

import numpy as np

cnp.import_array()
share_runtime()

# These mirror the structs in replay/step.hpp.
STEP = np.dtype([
    ("serial", np.int64),
    ("generation", np.uint32),
    ("stream", np.uint32),
    ("previous", np.uint32),
    ("next", np.uint32),
    ("reward", np.float32),
    ("flags", np.uint32),
])
STREAM = np.dtype(
    [("clock", np.int64), ("last", np.uint32), ("open", np.uint8), ("next_row", np.uint8)],
    align=True,
)


@cython.final
cdef class Storage:
    """Arrays named as views are writable windows on the engine. The caller holds its lock."""

    cdef Engine engine
    cdef native.Buffer* buffer

    def __cinit__(self, Engine engine not None):
        self.engine, self.buffer = engine, engine.buffer

    cdef view(self, const void* data, size_t count, object dtype):
        cdef cnp.npy_intp size = count * np.dtype(dtype).itemsize
        array = cnp.PyArray_SimpleNewFromData(1, &size, cnp.NPY_UINT8, <void*>data)
        cnp.set_array_base(array, self.engine)
        return array.view(dtype)

    def row_dtype(self, columns):
        """A structured dtype for packed rows, given each column's (name, dtype, stored shape)."""
        header = self.buffer.columns.header()
        fields = {name: (dtype, header + offset) for name, (dtype, offset) in STEP.fields.items()}
        for index, (name, dtype, shape) in enumerate(columns):
            fields[name] = (np.dtype((dtype, shape)), self.buffer.columns[index].offset)
        return np.dtype({
            "names": list(fields),
            "formats": [dtype for dtype, _ in fields.values()],
            "offsets": [offset for _, offset in fields.values()],
            "itemsize": self.buffer.columns.stride(),
        })

    def rows_view(self, dtype):
        return self.view(self.buffer.table.data(), self.buffer.table.size(), dtype)

    def streams_view(self):
        return self.view(self.buffer.streams.data(), self.buffer.streams.size(), STREAM)

    def random_view(self):
        return self.view(self.buffer.random.state, 4, np.uint64)

    def priority_views(self, size_t channel):
        """A prioritized channel's priorities and their masses."""
        cdef native.Priorities* priorities = &self.buffer.channels[channel].priorities(False)
        cdef size_t size = self.buffer.table.size()
        return (
            self.view(priorities.values(), size, np.float64),
            self.view(priorities.masses().leaves(), size, np.float64),
        )

    def counters(self):
        cdef native.Buffer* buffer = self.buffer
        cdef size_t c
        return {
            "cursor": buffer.cursor,
            "first_generation": buffer.table.first_generation,
            "next_serial": buffer.table.next_serial,
            "inserts": buffer.counters.inserts,
            "samples": buffer.counters.samples,
            "cuts": buffer.counters.cuts,
            "joins": buffer.counters.joins,
            "max_seen": [buffer.channels[c].max_seen for c in range(buffer.channels.size())],
            "batches": [buffer.channels[c].batches for c in range(buffer.channels.size())],
        }

    def load_counters(self, saved):
        cdef native.Buffer* buffer = self.buffer
        cdef size_t c
        buffer.cursor = saved["cursor"]
        buffer.table.first_generation = saved["first_generation"]
        buffer.table.next_serial = saved["next_serial"]
        buffer.counters.inserts, buffer.counters.samples = saved["inserts"], saved["samples"]
        buffer.counters.cuts, buffer.counters.joins = saved["cuts"], saved["joins"]
        for c in range(buffer.channels.size()):
            buffer.channels[c].max_seen = saved["max_seen"][c]
            buffer.channels[c].batches = saved["batches"][c]
            if not 1 <= buffer.channels[c].max_seen <= buffer.channels[c].limit:
                raise ValueError("a channel's greatest priority is out of range")

    def frames(self, size_t column, str prefix):
        return frame_arrays(self.buffer.columns[column].frames, prefix, self.engine)

    def load_frames(self, size_t column, str prefix, source):
        restore_frames(self.buffer.columns[column].frames, prefix, source)

    def waiting_rows(self, dtype):
        """A copy of the rows that wait, in their order of arrival."""
        cdef native.WaitingRoom* room = &self.buffer.waiting.value()
        cdef size_t stream, done = 0, stride = self.buffer.columns.stride()
        cdef cnp.ndarray rows = new_vector(self.buffer.num_waiting() * stride, cnp.NPY_UINT8)
        for stream in range(self.buffer.streams.size()):
            if room.size(stream):
                memcpy(rows.data + done, room.row(stream, 0), room.size(stream) * stride)
                done += room.size(stream) * stride
        packed = rows.view(dtype)
        return packed[np.argsort(packed["serial"])]

    def load_waiting(self, cnp.ndarray rows not None):
        native.load_waiting(self.buffer[0], <uint8_t*>rows.data, rows.shape[0])

    def resize(self, size_t size):
        self.buffer.table.resize(size)

    def load_steps(self):
        with nogil:
            native.load_steps(self.buffer[0])

    def episode_labels(self, size_t start, size_t stop):
        cdef cnp.ndarray labels = new_vector(stop - start, cnp.NPY_UINT32)
        cdef size_t slot
        for slot in range(start, stop):
            (<uint32_t*>labels.data)[slot - start] = self.buffer.episodes.value().newest(slot)
        return labels

    def load_episodes(self, cnp.ndarray labels not None):
        native.load_episodes(self.buffer[0], <const uint32_t*>labels.data)

    def load_priorities(
        self, size_t channel, size_t first, cnp.ndarray values not None, cnp.ndarray masses not None
    ):
        native.load_priorities(
            self.buffer[0], channel, first, <const double*>values.data, <const double*>masses.data,
            values.shape[0],
        )

    def snapshot_sizes(self):
        cdef cnp.ndarray sizes = new_vector(self.buffer.snapshots.size(), cnp.NPY_INT64)
        cdef size_t slot
        for slot in range(self.buffer.snapshots.size()):
            (<cnp.int64_t*>sizes.data)[slot] = self.buffer.snapshots[slot].size()
        return sizes

    def snapshot_bytes(self, size_t start, size_t at_least):
        """The joined snapshots from slot `start` on, and the slot after the last of them."""
        cdef string joined
        while start < self.buffer.snapshots.size() and joined.size() < at_least:
            joined.append(self.buffer.snapshots[start])
            start += 1
        return np.frombuffer(<bytes>joined, np.uint8), start

    def load_snapshots(self, const cnp.int64_t[::1] sizes, chunks):
        """The sizes add up to the bytes in the (first byte, bytes) chunks."""
        cdef cnp.ndarray chunk = new_vector(0, cnp.NPY_UINT8)
        cdef size_t slot, part, used = 0
        cdef string snapshot
        for slot in range(<size_t>sizes.shape[0]):
            snapshot.clear()
            while snapshot.size() < <size_t>sizes[slot]:
                if used == <size_t>chunk.shape[0]:
                    chunk, used = next(chunks)[1], 0
                part = min(<size_t>sizes[slot] - snapshot.size(), <size_t>chunk.shape[0] - used)
                snapshot.append(chunk.data + used, part)
                used += part
            self.buffer.set_snapshot(slot, snapshot)
        for _ in chunks:  # A source verifies its checksum at the end.
            pass
