"""Notices an environment that writes each observation over the one before.

A loop that keeps `obs = next_obs` then passes one piece of memory as both. So does a correct
program whose state stays the same. The difference is that the reused memory holds something else
at the next call, in the middle of an episode.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcmp

from ecore.replay._bindings cimport native

from collections.abc import Mapping

from ecore._core.warning import warn

cnp.import_array()

cdef enum:
    # One change may be a reset that the buffer was not told of.
    CHANGES_BEFORE_WARNING = 2
    # Looking costs time. A reused array shows at once, so later calls are only sampled.
    FIRST_LOOKS = 32
    PERIOD = 128
    LOOKS_PER_PERIOD = 4


@cython.final
@cython.internal
cdef class Sighting:
    """A leaf that `obs` and `next_obs` shared in one call."""

    cdef object holder  # It is kept alive, so that no other memory can get its address.
    cdef size_t address
    cdef bytes contents
    cdef bytes ended  # For each row, whether its episode ended.
    cdef readonly int changes  # In how many calls running it had changed.


cdef inline bint has_keys(object value) except -1:
    return type(value) is dict or isinstance(value, Mapping)


cdef inline bint are_separate_arrays(object obs, object next_obs) noexcept:
    return (
        cnp.PyArray_CheckExact(obs)
        and cnp.PyArray_CheckExact(next_obs)
        and cnp.PyArray_DATA(<cnp.ndarray>obs) != cnp.PyArray_DATA(<cnp.ndarray>next_obs)
    )


cdef list shared_leaves(StepRows rows, Nest nest, Nest twin, obs, next_obs, list found, holder):
    """Adds the (leaf, holder, address) of each leaf that the two share, or that `holder` has."""
    cdef Py_ssize_t i
    cdef const native.Input* inputs = rows.steps.inputs.data()
    cdef const void* address = <void*>holder
    if nest.children is not None:
        if holder is None and obs is next_obs and nest.keys is not None:
            holder = obs  # One dict, into which each step may put new arrays.
        if holder is None and nest.keys is not None and not (has_keys(obs) and has_keys(next_obs)):
            return found
        for i in range(len(nest.children)):
            key = i if nest.keys is None else nest.keys[i]
            part, next_part = (obs[key], next_obs[key]) if holder is None else (None, None)
            found = shared_leaves(
                rows, nest.children[i], twin.children[i], part, next_part, found, holder
            )
        return found
    if holder is None:
        if cnp.PyArray_Check(obs) and cnp.PyArray_Check(next_obs):
            address = cnp.PyArray_DATA(<cnp.ndarray>obs)
            if address != cnp.PyArray_DATA(<cnp.ndarray>next_obs):
                return found
        elif inputs[nest.index].data == inputs[twin.index].data:
            address = inputs[nest.index].data
        elif obs is next_obs and not isinstance(obs, (int, float)):
            address = <void*>obs
        else:
            return found
        holder = obs
    found = found or []
    found.append((nest, holder, <size_t>address))
    return found


cdef bint changed_in_mid_episode(Sighting before, bytes contents, size_t size) except -1:
    cdef bytes earlier = before.contents, ended = before.ended
    cdef const char* was = earlier
    cdef const char* now = contents
    cdef Py_ssize_t row
    if len(earlier) != len(contents):
        return False
    for row in range(len(ended)):
        if not ended[row] and memcmp(was + row * size, now + row * size, size) != 0:
            return True
    return False


@cython.final
cdef class AliasWatch:
    """Looks at each environment's first steps, and then at a few in every period."""

    def __cinit__(self, Nest obs not None, Nest next_obs not None, size_t num_envs):
        self.obs, self.next_obs, self.num_envs = obs, next_obs, num_envs
        self.sightings = {}  # By the first environment of a call, and then by leaf.

    @property
    def has_suspect(self):
        """Whether reused memory may be why steps do not follow one another."""
        seen = [one for leaves in list(self.sightings.values()) for one in leaves.values()]
        return self.warned or any([one.changes for one in seen])

    cdef int look_at(self, StepRows rows, object obs, object next_obs) except -1:
        if self.warned or (not self.sightings and are_separate_arrays(obs, next_obs)):
            return 0
        if rows.steps.count == 0:
            return 0
        cdef size_t time = self.rows_seen // self.num_envs
        self.rows_seen += rows.steps.count
        if time >= FIRST_LOOKS and time % PERIOD >= LOOKS_PER_PERIOD:
            return self.forget()
        cdef list shared = shared_leaves(rows, self.obs, self.next_obs, obs, next_obs, None, None)
        if shared is not None:
            return self.compare(rows, shared)
        self.sightings.pop(rows.steps.env(0), None)
        return 0

    cdef int compare(self, StepRows rows, list shared) except -1:
        cdef Nest leaf
        cdef Sighting before, seen
        cdef size_t row, count = rows.steps.count
        cdef dict earlier = self.sightings.get(rows.steps.env(0), {}), now = {}
        ended = bytes([
            rows.steps.end_flags(row) != 0 or native.reports_reset(rows.steps, row)
            for row in range(count)
        ])
        for leaf, holder, address in shared:
            seen = now[leaf] = Sighting()
            seen.holder, seen.address, seen.ended = holder, address, ended
            seen.contents = (<const char*>rows.steps.inputs[leaf.index].data)[:count * leaf.nbytes]
            before = earlier.get(leaf)
            if before is not None and before.address == seen.address:
                if changed_in_mid_episode(before, seen.contents, leaf.nbytes):
                    seen.changes = before.changes + 1
            if seen.changes == CHANGES_BEFORE_WARNING:
                self.warned, self.sightings = True, {}
                warn(
                    f"{leaf.name} and next_{leaf.name} are the same memory, which is overwritten "
                    "at every step, so the stored steps have obs == next_obs. Copy each "
                    "observation before the next step, as in obs = copy.deepcopy(next_obs), or "
                    "have the environment copy it (copy=True in Gymnasium's vector environments)"
                )
                return 0
        self.sightings[rows.steps.env(0)] = now
        return 0

    cdef int forget(self) except -1:
        """The next call is not the successor of the last one that was compared."""
        if self.sightings:
            self.sightings = {}
        return 0
