"""Copies converted steps into records, which can be kept and sent to a buffer elsewhere."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int8_t, uint8_t
from libc.string cimport memcpy

from ecore._core.convert cimport new_vector
from ecore._core.runtime cimport share_runtime
from ecore.replay._bindings cimport native
from ecore.replay._bindings.converter cimport fill_options
from ecore.replay._bindings.rows cimport StepRows

import numpy as np

from ecore.replay._layout import Layout
from ecore.replay._writers.packed import Ending, PackedSteps

cnp.import_array()
share_runtime()

MAY_HOLD_RESETS = <int>native.kMayHoldResets
VETTED = <int>native.kVetted

cdef enum:
    MESSAGE_BYTES = 4 << 20  # A writer sends its steps once they take this much.
    MAX_SPARE_BYTES = 32 << 20  # One huge call must not set the size of all later blocks.


cdef inline bint is_in_record(const native.Input& given) noexcept:
    return given.data != NULL and not given.any_length


cdef size_t record_bytes(const native.Steps* steps) noexcept:
    cdef size_t index, total = 0
    for index in range(steps.inputs.size()):
        if is_in_record(steps.inputs[index]):
            total += steps.inputs[index].bytes
    return total


cdef void copy_records(native.Steps* steps, uint8_t* into) noexcept:
    cdef native.Input* given
    cdef size_t row, index
    for row in range(steps.count):
        for index in range(steps.inputs.size()):
            given = &steps.inputs[index]
            if is_in_record(given[0]):
                memcpy(into, given.at(row), given.bytes)
                into += given.bytes


cdef list snapshots_of(StepRows rows):
    """A list for each time step, or None if the rows have no snapshots."""
    cdef size_t row, width = rows.steps.width
    if rows.steps.snapshots.empty():
        return None
    flat = [
        rows.steps.snapshots[row].data()[:rows.steps.snapshots[row].size()]
        for row in range(rows.steps.count)
    ]
    return [flat[start:start + width] for start in range(0, len(flat), width)]


cdef dict entries_of(StepRows rows):
    """For each input of any length, its rows' bytes as an object array of (time, environment)."""
    cdef native.Input* given
    cdef size_t index, row
    cdef dict entries = {}
    for index in range(rows.steps.inputs.size()):
        given = &rows.steps.inputs[index]
        if given.data != NULL and given.any_length:
            flat = [
                given.view(row).data()[:given.view(row).size()] for row in range(rows.steps.count)
            ]
            shape = rows.steps.count // (rows.steps.width or 1), rows.steps.width
            entries[index] = np.array(flat, object).reshape(shape)
    return entries


cdef object described(
    StepRows rows, cnp.ndarray data, size_t length, list snapshots, dict entries
):
    """`data` holds `length` time steps, each with the inputs and environments of these rows."""
    cdef native.Steps* steps = &rows.steps
    cdef size_t index
    sizes = [
        (index, steps.inputs[index].bytes)
        for index in range(steps.inputs.size())
        if is_in_record(steps.inputs[index])
    ]
    records = data.reshape(length, steps.width, record_bytes(steps))
    return PackedSteps(records, sizes, rows.env_ids, steps.pinned, steps.traits, snapshots, entries)


def pack(StepRows rows not None):
    """A copy of one call's steps."""
    cdef cnp.ndarray data = new_vector(rows.steps.count * record_bytes(&rows.steps), cnp.NPY_UINT8)
    copy_records(&rows.steps, <uint8_t*>data.data)
    length = rows.steps.count // (rows.steps.width or 1)
    return described(rows, data, length, snapshots_of(rows), entries_of(rows))


def all_have_rewards(StepRows rows not None):
    """Whether no row's reward is 0. It is False for vector rewards."""
    cdef native.Input* given = &rows.steps.inputs[native.kRewardInput]
    cdef float reward = 0
    cdef size_t row
    for row in range(rows.steps.count):
        if given.data != NULL:
            memcpy(&reward, given.at(row), sizeof(float))
        if reward == 0:
            return False
    return True


cdef bint are_alike(native.Steps* one, native.Steps* other) noexcept:
    """Whether the rows of two calls could have come in one."""
    cdef size_t i
    if (
        one.width != other.width
        or one.pinned != other.pinned
        or one.traits != other.traits
        or one.snapshots.empty() != other.snapshots.empty()
    ):
        return False
    for i in range(one.width):
        if one.env(i) != other.env(i):
            return False
    for i in range(one.inputs.size()):
        if (one.inputs[i].data == NULL) != (other.inputs[i].data == NULL):
            return False
    return True


@cython.final
cdef class RemoteEnvironments:
    """Makes the checks that need the steps before, for a process that lacks the buffer.

    A pickled copy starts afresh, as it may be for other environments.
    """

    cdef native.RemoteEnvironments envs
    cdef object config

    def __cinit__(self, config):
        self.config = config
        fill_options(self.envs.options, config, Layout(config))

    def __reduce__(self):
        return RemoteEnvironments, (self.config,)

    cpdef check(self, StepRows rows):
        self.envs.check(rows.steps)

    cpdef resets(self, StepRows rows):
        """`PackedSteps.resets` for checked rows that are not yet noted."""
        if self.config.autoreset != "next_step":
            return None
        cdef cnp.ndarray marks = new_vector(rows.steps.width, cnp.NPY_INT8)
        self.envs.mark_resets(rows.steps, <int8_t*>marks.data)
        return marks

    cpdef note_rows(self, StepRows rows):
        self.envs.note_rows(rows.steps)

    cpdef note_ending(self, StepRows rows):
        self.envs.note_ending(rows.steps)


@cython.final
cdef class StepQueue:
    """A Ray writer's unsent calls, in order. Neighbours that are alike are joined in time.

    The open run of such calls is `block[start:end]`, so a call costs one copy and no new array.
    The writer's lock guards it. Its length counts steps, and one for a call that has none.
    """

    cdef RemoteEnvironments environments
    cdef list closed
    cdef StepRows first  # The call that opened the run, or None. Only its form is read.
    cdef list snapshots, entries
    cdef object resets
    cdef cnp.ndarray block
    cdef bint whole_episodes
    cdef size_t start, end, length, count, nbytes, usual_bytes

    def __cinit__(self, config):
        self.environments, self.closed = RemoteEnvironments(config), []
        self.whole_episodes = config.whole_episodes

    def __len__(self):
        return self.count

    def streams_if_new(self, StepRows rows not None):
        """The rows' environments and whether they are pinned, unless they are the open run's."""
        if self.first is not None and are_alike(&self.first.steps, &rows.steps):
            return None
        return rows.env_ids.tolist(), bool(rows.steps.pinned)

    def put(self, StepRows rows not None, limit=None):
        """Checks and copies the steps, and says if it did.

        With a `limit` it does not if they would fill a message, in steps or in bytes.
        """
        cdef native.Steps* steps = &rows.steps
        cdef size_t count = self.count + (steps.count or 1)
        cdef size_t nbytes = steps.count * record_bytes(steps)
        self.environments.check(rows)
        cdef dict entries = entries_of(rows)
        cdef size_t total = self.nbytes + nbytes
        for values in entries.values():
            total += sum(map(len, values.flat))
        if limit is not None and (count >= <size_t>limit or total >= MESSAGE_BYTES):
            return False
        snapshots = snapshots_of(rows)
        # The buffer refuses or judges a call as a whole, so calls that may meet either stay apart.
        cdef bint apart = steps.pinned or self.whole_episodes
        if self.first is not None and (apart or not are_alike(&self.first.steps, steps)):
            self.close_run()
        self.reserve(nbytes)
        if self.first is None:
            self.resets = self.environments.resets(rows)
            self.first, self.snapshots, self.entries = rows, snapshots, []
        elif snapshots is not None:
            self.snapshots.extend(snapshots)
        if entries:
            self.entries.append(entries)
        copy_records(steps, <uint8_t*>self.block.data + self.end)
        self.end += nbytes
        self.length += steps.count // (steps.width or 1)
        self.count = count
        self.nbytes = total
        self.environments.note_rows(rows)
        return True

    def put_ending(self, StepRows rows not None, bootstrap, bint discard):
        """Takes what the converter's `end_episodes` returns."""
        self.close_run()
        values = None if bootstrap is None else np.array(bootstrap)
        self.closed.append(Ending(rows.env_ids, values, discard))
        self.count += 1
        self.environments.note_ending(rows)

    def take(self):
        """Empties the queue, and returns its PackedSteps and Endings."""
        self.close_run()
        taken, self.closed = self.closed, []
        self.usual_bytes = min(self.end, <size_t>MAX_SPARE_BYTES)
        self.block = None  # The taken steps are views of it.
        self.start = self.end = self.count = self.nbytes = 0
        return taken

    cdef int close_run(self) except -1:
        if self.first is not None:
            data = self.block[self.start:self.end]
            entries = {
                index: np.concatenate([call[index] for call in self.entries])
                for index in (self.entries[0] if self.entries else ())
            }
            steps = described(self.first, data, self.length, self.snapshots, entries)
            self.closed.append(steps._replace(resets=self.resets))
            self.first = self.snapshots = self.entries = None
            self.start, self.length = self.end, 0
        return 0

    cdef int reserve(self, size_t nbytes) except -1:
        """Moves the open run to a larger block, if need be. Closed runs keep the old one alive."""
        if self.block is not None and self.end + nbytes <= <size_t>self.block.shape[0]:
            return 0
        cdef size_t held = self.end - self.start
        cdef size_t size = max(2 * self.end + nbytes, self.usual_bytes)
        cdef cnp.ndarray larger = new_vector(size, cnp.NPY_UINT8)
        if held:
            memcpy(larger.data, self.block.data + self.start, held)
        self.block, self.start, self.end = larger, 0, held
        return 0
