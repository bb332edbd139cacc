"""Takes what autoreset needs from a step's `info`. The rules that use it are in autoreset.hpp."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from ecore._core.convert cimport BOOL, as_mapping, as_shaped
from ecore._core.runtime cimport share_runtime
from ecore.replay._bindings.batch cimport parts_of

from collections.abc import Mapping

import numpy as np

from ecore._fields import Ragged

cnp.import_array()
share_runtime()

cdef Nest FRAME = Nest.leaf("info['episode_frame_number']", native.kFrameNumberInput, "int64")

# As Gymnasium since 1.1, ale-py and Isaac Lab name it; as Gymnasium 0.29 and ManiSkill do; and as
# Stable-Baselines3's vector environments do.
cdef tuple FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


cdef object frame_numbers(object info):
    """Each row's frame number within its game, if `info` may report a lost life with no reset."""
    if isinstance(info, Mapping):
        return frame_number(info)
    if not isinstance(info, (list, tuple)) or not all([isinstance(one, Mapping) for one in info]):
        raise TypeError(f"info must be a dict or a list of dicts, got {type(info).__name__}")
    numbers = [frame_number(one) for one in info]
    return None if any([number is None for number in numbers]) else numbers


cdef object frame_number(object info):
    # Only ale-py's own vector environment, which adds "env_id", goes on without a reset. Gymnasium
    # resets separate emulators at every termination, even if a wrapper keeps their game running.
    separate_emulators = "frame_number" in info and "env_id" not in info
    return None if separate_emulators else info.get("episode_frame_number", None)


cdef object final_key(object info):
    for key in FINAL_KEYS:
        if key in info and info[key] is not None:
            return key
    return None


cdef object final_of(object info):
    key = final_key(info)
    return None if key is None else info[key]


cdef bint any_reset(StepRows rows) noexcept:
    cdef size_t row
    for row in range(rows.steps.count):
        if native.reports_reset(rows.steps, row):
            return True
    return False


cdef bint any_certain_reset(StepRows rows) noexcept:
    cdef size_t row
    for row in range(rows.steps.count):
        if native.reports_reset(rows.steps, row) and not native.may_be_lost_life(rows.steps, row):
            return True
    return False


@cython.final
@cython.internal
cdef class FinalObservations:
    """Fills the final_obs inputs of `rows`, and flags the rows that have one."""

    cdef StepRows rows
    cdef StepRows one  # It converts a single row's.
    cdef cnp.ndarray flags
    cdef Py_ssize_t offset  # From a leaf's next_obs input to its final_obs input.

    cdef int read(self, Nest nest, object info) except -1:
        cdef size_t row, count = self.rows.steps.count
        if isinstance(info, Mapping):
            key = final_key(info)
            if key is None:
                return 0
            entries = info[key] if self.rows.ndim else [info[key]]
            mask = info.get(f"_{key}", None) if self.rows.ndim else None
        else:
            entries, mask = [final_of(one) for one in info], None
        for row in range(count):
            self.flags.data[row] = native.reports_reset(self.rows.steps, row)
        self.take(nest, entries)
        if mask is not None:
            self.flags &= as_shaped(mask, BOOL, (count,), f"info['_{key}']")
        return self.rows.take_bytes(native.kHasFinalObsInput, self.flags, 1)

    cdef int take(self, Nest nest, object entries) except -1:
        """`entries` has one for each row, or is nested like an observation of all the rows."""
        cdef Py_ssize_t i
        if nest.children is not None and is_nested_like(nest, entries):
            parts = parts_of(nest, entries, False, f"the final {nest.name}")
            for i in range(len(nest.children)):
                self.take(nest.children[i], parts[i if nest.keys is None else nest.keys[i]])
            return 0
        if isinstance(entries, Ragged.Rows):
            return self.rows.take(nest, entries, self.offset)
        try:
            length = len(entries)
        except TypeError:
            length = f"a {type(entries).__name__}"
        if length != self.rows.steps.count:
            raise ValueError(
                f"info must have a 'final_obs' entry for each of the {self.rows.steps.count} "
                f"environments in this call, in their order, got {length}"
            )
        if nest.children is None and getattr(entries, "dtype", object) != object:
            try:
                return self.rows.take(nest, entries, self.offset)
            except ValueError:
                pass  # Only the rows that ended have to make sense, so go through those.
        return self.take_each(nest, entries)

    cdef int take_each(self, Nest nest, object entries) except -1:
        cdef size_t row
        for row in range(self.rows.steps.count):
            if not self.flags.data[row]:
                continue
            entry = entries[row]
            if entry is None:
                self.flags.data[row] = False
                continue
            self.one.num_scalars = 0
            try:
                self.one.take(nest, entry)
            except (TypeError, ValueError) as error:
                if native.may_be_lost_life(self.rows.steps, row):  # It then needs none.
                    self.flags.data[row] = False
                    continue
                env = self.rows.steps.env(row)
                raise type(error)(
                    f"{error}, in the final observation that info has for environment {env}"
                ) from None
            self.copy(nest, row)
        return 0

    cdef int copy(self, Nest nest, size_t row) except -1:
        """Copies a converted entry into arrays that have room for every row's."""
        if nest.children is not None:
            for child in nest.children:
                self.copy(child, row)
            return 0
        cdef size_t index = nest.index + self.offset
        cdef native.Input* into = &self.rows.steps.inputs[index]
        cdef native.Input* given = &self.one.steps.inputs[nest.index]
        if into.data == NULL:
            room = np.zeros(self.rows.steps.count * given.bytes, np.uint8)
            self.rows.take_bytes(index, room, given.bytes)
            into.any_length = given.any_length
        memcpy(<void*>into.at(row), given.data, given.bytes)
        return 0


cdef bint is_nested_like(Nest branch, object entries) except -1:
    """Whether these are a branch's parts, each for all rows, and not one entry for each row."""
    if branch.keys is not None:
        return as_mapping(entries) is not None
    # A single row's entry is a tuple, a list or None.
    return type(entries) is tuple and any([
        not isinstance(part, (tuple, list, type(None))) for part in entries
    ])


cdef int take_final_obs(
    StepRows rows, Nest next_obs, object info, const native.Options& options
) except -1:
    cdef FinalObservations finals = FinalObservations()
    finals.rows, finals.flags = rows, np.zeros(rows.steps.count, np.bool_)
    finals.offset = rows.steps.first_final_obs - options.obs.size() - native.kColumnsInput
    finals.one = StepRows.__new__(StepRows)
    finals.one.steps.open(options)
    rows.keep(finals.one)  # It holds the values of any length, of which `rows` gets only views.
    return finals.read(next_obs, info)


cdef bint may_have_final_obs(object info) except -1:
    if isinstance(info, Mapping):
        return final_key(info) is not None
    return isinstance(info, (list, tuple)) and all([isinstance(one, Mapping) for one in info])


cdef int take_info(
    StepRows rows, Nest next_obs, object info, const native.Options& options
) except -1:
    """Takes the final observations under any mode, and under autoreset the frame numbers too."""
    if options.autoreset in (native.Autoreset.next_step, native.Autoreset.same_step):
        if type(info) is not dict or "episode_frame_number" in info:
            if (frames := frame_numbers(info)) is not None:
                rows.take(FRAME, frames)
    if any_reset(rows) and may_have_final_obs(info):
        try:
            take_final_obs(rows, next_obs, info, options)
        except ValueError:
            if any_certain_reset(rows):  # Otherwise they may all be lost lives, which need none.
                raise
    return 0
