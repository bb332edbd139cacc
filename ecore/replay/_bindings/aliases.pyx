"""Finds the parts of an observation that an environment may be writing over.

A loop that keeps `obs = next_obs` then passes one piece of memory as both, call after call. So does
a correct program whose state stays the same. step_checks.hpp tells the two apart by the contents.
"""

cimport cython
cimport numpy as cnp

from ecore.replay._bindings cimport native

cnp.import_array()

cdef object MISSING = object()


cdef size_t address_of(object value) except? 0:
    """Where a value's numbers are, before any conversion. Only a living value has that address."""
    if cnp.PyArray_Check(value):
        return <size_t>cnp.PyArray_DATA(<cnp.ndarray>value)
    if (data_ptr := getattr(value, "data_ptr", None)) is not None and not hasattr(value, "keys"):
        return data_ptr()
    return <size_t><void*>value


cdef object part_of(object value, object key, bint is_tuple):
    if type(value) is dict:
        return (<dict>value).get(key, MISSING)
    is_branch = isinstance(value, (tuple, list)) if is_tuple else hasattr(value, "keys")
    return value[key] if is_branch else MISSING


cdef int note_shared(StepRows rows, Nest nest, obs, next_obs, last, bint all_shared) except -1:
    """Lists the leaves that all three share. If one dict is all three, so is each of its leaves."""
    cdef Py_ssize_t i
    cdef size_t address
    cdef bint is_tuple = nest.keys is None
    if nest.children is not None:
        all_shared = all_shared or (obs is next_obs and obs is last)
        for i in range(len(nest.children)):
            key = i if is_tuple else nest.keys[i]
            if all_shared:
                note_shared(rows, nest.children[i], None, None, None, True)
            elif (part := part_of(obs, key, is_tuple)) is not MISSING:
                after, before = part_of(next_obs, key, is_tuple), part_of(last, key, is_tuple)
                note_shared(rows, nest.children[i], part, after, before, False)
        return 0
    if not all_shared:
        if isinstance(obs, (int, float)):  # Python shares equal numbers, which never change.
            return 0
        address = address_of(obs)
        if address != address_of(next_obs) or address != address_of(last):
            return 0
    rows.steps.share_leaf(nest.index - native.kColumnsInput, nest.name.encode(errors="replace"))
    return 0


@cython.final
cdef class AliasWatch:
    """Keeps each caller's last next_obs alive, so that no other array can get its address."""

    def __cinit__(self, Nest obs not None):
        self.obs, self.last_next_obs = obs, []  # By the first environment of a call.

    cdef int look_at(self, StepRows rows, object obs, object next_obs) except -1:
        if rows.steps.count == 0:
            return 0
        cdef Py_ssize_t env = rows.steps.env(0)
        while env >= len(self.last_next_obs):
            self.last_next_obs.append(MISSING)
        if not (cnp.PyArray_CheckExact(obs) and cnp.PyArray_CheckExact(next_obs)) or (
            cnp.PyArray_DATA(<cnp.ndarray>obs) == cnp.PyArray_DATA(<cnp.ndarray>next_obs)
        ):
            note_shared(rows, self.obs, obs, next_obs, self.last_next_obs[env], False)
        elif not cnp.PyArray_CHKFLAGS(<cnp.ndarray>next_obs, cnp.NPY_ARRAY_OWNDATA):
            next_obs = MISSING  # A row of a dataset would keep all of it in memory.
        self.last_next_obs[env] = next_obs
        return 0
