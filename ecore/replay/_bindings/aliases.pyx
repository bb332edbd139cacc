"""Finds the parts of an observation that an environment may be writing over.

A loop that keeps `obs = next_obs` then passes one piece of memory as both, call after call. So does
a correct program whose state stays the same. step_checks.hpp tells the two apart by the contents.
"""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.string cimport memcmp
from libcpp.string_view cimport string_view

from ecore.replay._bindings cimport native

cnp.import_array()

cdef extern from "replay/steps.hpp" namespace "ecore::replay":
    void share_leaf(native.Steps&, size_t leaf, const char* name, bint was_copied) except +

cdef object MISSING = object()


cdef size_t address_of(object value) except? 0:
    """Where a value's numbers are, before any conversion. Only a living value has that address."""
    if cnp.PyArray_Check(value):
        return <size_t>cnp.PyArray_DATA(<cnp.ndarray>value)
    if value is MISSING or type(value) is dict:
        return <size_t><void*>value
    if (data_ptr := getattr(value, "data_ptr", None)) is not None and not hasattr(value, "keys"):
        return data_ptr()
    return <size_t><void*>value


cdef object part_of(object value, object key, bint is_tuple):
    if type(value) is dict:
        return (<dict>value).get(key, MISSING)
    if isinstance(value, tuple) and hasattr(value, "edge_links"):  # A sample of Gymnasium's Graph.
        part = getattr(value, str(key), None)
        return MISSING if part is None else part
    is_branch = isinstance(value, (tuple, list)) if is_tuple else hasattr(value, "keys")
    return value[key] if is_branch else MISSING


cdef int note_shared(StepRows rows, Nest nest, Nest twin, tuple values, bint by_hand) except -1:
    """`values` are this call's obs and next_obs, and the last call's. `twin` is next_obs's nest."""
    cdef Py_ssize_t i
    cdef bint is_tuple = nest.keys is None
    obs = values[0]
    if nest.children is None:
        if not isinstance(obs, (int, float, str)):  # Python shares equal ones, which never change.
            note_leaf(rows, nest, twin, address_of(obs), values[1], values[2], values[3], by_hand)
        return 0
    for i in range(len(nest.children)):
        key = i if is_tuple else nest.keys[i]
        if part_of(obs, key, is_tuple) is not MISSING:
            parts = tuple([part_of(value, key, is_tuple) for value in values])
            note_shared(rows, nest.children[i], twin.children[i], parts, by_hand)
    return 0


cdef void join_equal_views(StepRows rows, Nest leaf, Nest twin) noexcept:
    """Values of any length are compared by their views, so this gives equal ones the same view."""
    cdef string_view one
    cdef string_view* other
    cdef size_t row
    for row in range(rows.steps.count):
        one = rows.steps.inputs[leaf.index].view(row)
        other = <string_view*>rows.steps.inputs[twin.index].at(row)
        if one == other[0]:
            other[0] = one


cdef int note_leaf(
    StepRows rows, Nest leaf, Nest twin, size_t address, next_obs, last_obs, last_next_obs,
    bint by_hand,
) except -1:
    """Lists a leaf of obs, which is at this address, if the last call passed its memory too."""
    cdef bint was_obs = address == address_of(last_obs)
    cdef const native.Input* inputs = rows.steps.inputs.data()
    if not was_obs and (address != address_of(next_obs) or address != address_of(last_next_obs)):
        return 0
    if leaf.has_entries and type(next_obs) is not tuple:  # Python shares equal tuples too.
        join_equal_views(rows, leaf, twin)
    # The loop may copy next_obs for the call, and still go on from the original.
    if was_obs and memcmp(inputs[leaf.index].data, inputs[twin.index].data, leaf.nbytes) != 0:
        return 0
    name = leaf.name.encode(errors="replace")
    share_leaf(rows.steps, leaf.index - native.kColumnsInput, name, by_hand and not was_obs)
    return 0


cdef inline object worth_keeping(object value):
    """The value, unless it is a row of a dataset, all of which it would keep in memory."""
    if not cnp.PyArray_CheckExact(value):
        return value
    cdef PyObject* base = cnp.PyArray_BASE(<cnp.ndarray>value)
    if base == NULL or not cnp.PyArray_Check(<object>base):
        return value
    cdef size_t own_bytes = cnp.PyArray_NBYTES(<cnp.ndarray>value)
    return MISSING if cnp.PyArray_NBYTES(<cnp.ndarray>base) > 16 * own_bytes else value


@cython.final
cdef class AliasWatch:
    """Keeps each caller's last observations alive, so that no other array gets their addresses."""

    def __cinit__(self, Nest obs not None, Nest next_obs not None):
        self.obs, self.next_obs = obs, next_obs
        self.last = []  # The obs and the next_obs, by the first environment of a call.

    cdef int look_at(self, StepRows rows, object obs, object next_obs) except -1:
        if rows.steps.count == 0:
            return 0
        cdef Py_ssize_t at = 2 * rows.steps.env(0)
        while at + 1 >= len(self.last):
            self.last.append(MISSING)
        last_obs, last_next_obs = self.last[at], self.last[at + 1]
        # An environment that resets itself leaves no reset() result for the loop to copy.
        cdef bint by_hand = not (self.saw_final_obs or rows.steps.traits & native.kMayHoldResets)
        self.saw_final_obs |= rows.steps.inputs[<size_t>native.kHasFinalObsInput].data != NULL
        if self.obs.children is None and cnp.PyArray_CheckExact(obs):
            note_leaf(
                rows, self.obs, self.next_obs, address_of(obs), next_obs, last_obs, last_next_obs,
                by_hand,
            )
        else:
            values = obs, next_obs, last_obs, last_next_obs
            note_shared(rows, self.obs, self.next_obs, values, by_hand)
        cdef bint is_shared = address_of(obs) == address_of(next_obs)
        self.last[at] = obs if is_shared else worth_keeping(obs)
        self.last[at + 1] = next_obs if is_shared else worth_keeping(next_obs)
        return 0
