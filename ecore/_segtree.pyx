"""Bindings for the segment trees. `_trees.py` gives them their public faces."""

cimport numpy as cnp
from cpython.number cimport PyNumber_Index
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.math cimport INFINITY, isnan
from libc.stdint cimport int64_t

from ecore._core.convert cimport FLOAT64, as_column, as_indices, as_rows, new_vector
from ecore._core.locks cimport Lock
from ecore._core.runtime cimport run_in_chunks, share_runtime

import numpy as np

from ecore._core.checks import as_int, require_fit

cnp.import_array()
share_runtime()

cdef extern from "trees/any_tree.hpp" namespace "ecore::trees" nogil:
    cdef cppclass AnyTree:
        size_t nbytes()
        size_t extent()
        const double* leaves()
        double get(size_t leaf)
        double reduce(size_t begin, size_t end)
        bint accepts(double value)
        bint are_ordinary(const double* values, size_t count) except +
        void get(const int64_t* leaves, double* values, size_t count)
        bint try_set(const int64_t* leaves, const double* values, size_t count) except +
        void clear() except +
        SumTree& sum() except +

    cdef cppclass SumTree:
        double root()
        size_t find(double mass)
        void find(double* masses, int64_t* leaves, size_t count)

    AnyTree* new_tree(const char* operation, size_t capacity) except +

# Batches go in chunks, between which Ctrl-C is heard. A shorter batch keeps the GIL.
cdef Py_ssize_t CHUNK = 4096
# A mass that was computed in float32 may exceed the total by this factor.
cdef double ROUNDING = 1 + 1e-6
cdef object NUMPY_INTEGER = np.integer, NUMPY_FLOAT32 = np.float32


cdef inline bint is_plain_number(value) except -1:
    """Whether it is one number that a float64 holds exactly."""
    if isinstance(value, float) or type(value) is NUMPY_FLOAT32:
        return True
    return type(value) is int and -1000_000_000 < value < 1000_000_000


cdef class Tree:
    cdef AnyTree* tree
    cdef Py_ssize_t capacity
    cdef readonly Lock _lock

    def __cinit__(self):
        self._lock = Lock()
        self.tree = new_tree(self._operation, 1)  # So that no method ever finds a null pointer.

    def __init__(self, capacity):
        leaves = as_int(capacity, "capacity", 1)
        require_fit(leaves * 64 // 7, f"a tree of {leaves:,} leaves")
        if self.capacity:
            raise TypeError("a tree cannot be initialised twice")
        cdef AnyTree* sized = new_tree(self._operation, leaves)
        del self.tree
        self.tree, self.capacity = sized, leaves

    def __dealloc__(self):
        del self.tree

    def __len__(self):
        return self.capacity

    @property
    def nbytes(self):
        """The bytes committed so far. The tree grows to cover the highest leaf set."""
        with self._lock:
            return self.tree.nbytes()

    @property
    def _leaves(self):
        """A view of the leaves up to the last that takes memory. The caller holds the lock."""
        cdef cnp.npy_intp count = self.tree.extent()
        view = cnp.PyArray_SimpleNewFromData(1, &count, cnp.NPY_FLOAT64, <void*>self.tree.leaves())
        cnp.set_array_base(view, self)
        return view

    def clear(self):
        """Makes every leaf neutral again."""
        with self._lock:
            self.tree.clear()

    cdef int64_t leaf_of(self, index) except -2:
        """The leaf that one Python or NumPy integer names. -1 for anything else."""
        if type(index) is not int:
            if not PyObject_TypeCheck(index, <PyTypeObject*>NUMPY_INTEGER):
                return -1
            index = PyNumber_Index(index)
        return index if 0 <= index < self.capacity else -1

    def __getitem__(self, index):
        cdef double value
        cdef int64_t leaf = self.leaf_of(index)
        if leaf >= 0:
            self._lock.acquire()
            value = self.tree.get(leaf)
            self._lock.release()
            return value
        cdef cnp.ndarray leaves
        leaves, single = as_indices(index, self.capacity, "index")
        cdef cnp.ndarray values = new_vector(leaves.shape[0], cnp.NPY_FLOAT64)
        with self._lock:
            self.tree.get(<const int64_t*>leaves.data, <double*>values.data, leaves.shape[0])
        return values.item() if single else values

    def __setitem__(self, index, value):
        cdef int64_t leaf = self.leaf_of(index)
        cdef double number
        if leaf >= 0 and is_plain_number(value):
            number = value
            self.assign(&leaf, &number, 1)
            return
        cdef cnp.ndarray leaves = as_indices(index, self.capacity, "index")[0]
        cdef cnp.ndarray values = as_column(value, FLOAT64, leaves.shape[0], "value", True)
        self.assign(<int64_t*>leaves.data, <double*>values.data, leaves.shape[0])

    cdef int assign(self, const int64_t* leaves, const double* values, Py_ssize_t count) except -1:
        cdef Py_ssize_t i, size = CHUNK
        self._lock.acquire()
        try:
            if not self.tree.are_ordinary(values, count):
                size = max(count, 1)  # It might be refused, so it goes in one piece, to be undone.
                for i in range(count):
                    self.require_accepted(leaves[i], values[i])
            return run_in_chunks(count, size, count < CHUNK, store, self.tree, leaves, values)
        finally:
            self._lock.release()

    cdef int require_accepted(self, int64_t leaf, double value) except -1:
        if not self.tree.accepts(value):
            expected = "a number" if isnan(value) else "finite and at least 0"
            raise ValueError(f"value must be {expected}, got {value} for leaf {leaf}")
        return 0

    def reduce(self, start=0, end=None):
        """Combines the leaves in [start, end). An empty range gives the neutral value.

        `end=None` is the capacity, and a negative `end` counts back from it.
        """
        first = start if type(start) is int else as_int(start, "start", -2**62)
        last = self.capacity if end is None else as_int(end, "end", -2**62)
        if not 0 <= first <= self.capacity:
            raise IndexError(f"start must be in [0, {self.capacity}], got {start}")
        if abs(last) > self.capacity:
            raise IndexError(f"end must be in [{-self.capacity}, {self.capacity}], got {end}")
        cdef size_t begin = first, stop = last + self.capacity if last < 0 else last
        self._lock.acquire()
        cdef double result = self.tree.reduce(begin, stop)
        self._lock.release()
        return result


cdef int store(
    AnyTree* tree, const int64_t* leaves, const double* values, size_t begin, size_t end
) except -1 nogil:
    if not tree.try_set(leaves + begin, values + begin, end - begin):
        raise ValueError("value must keep the total finite, but would overflow it")
    return 0


cdef int find(
    SumTree* tree, double* masses, int64_t* leaves, size_t begin, size_t end
) except -1 nogil:
    if begin < end:
        check_masses(tree[0], masses + begin, end - begin)
        tree.find(masses + begin, leaves + begin, end - begin)
    return 0


cdef int check_masses(SumTree& tree, const double* masses, Py_ssize_t count) except -1 nogil:
    cdef double total = tree.root()
    if total == 0:
        raise ValueError("no leaf can be found: the tree's total is 0")
    cdef Py_ssize_t i
    for i in range(count):
        if not 0 <= masses[i] <= total * ROUNDING or masses[i] == INFINITY:
            with gil:
                raise ValueError(f"mass must be in [0, {total}], got {masses[i]} at index {i}")
    return 0


cdef class SearchableTree(Tree):
    def find_prefixsum_idx(self, mass):
        """The first leaf whose running sum exceeds `mass`: an int, or (m,) int64 for m masses.

        At the total it is the last leaf with mass, and it is never a leaf without any.
        Raises ValueError if the total is 0, or a mass lies outside [0, total].
        """
        cdef double number
        if is_plain_number(mass):
            number = mass
            self._lock.acquire()
            try:
                check_masses(self.tree.sum(), &number, 1)
                return self.tree.sum().find(number)
            finally:
                self._lock.release()

        given, single = as_rows(mass, FLOAT64, (), "mass")
        cdef cnp.ndarray scratch = given.copy()
        cdef double* masses = <double*>scratch.data
        cdef cnp.ndarray found = new_vector(scratch.shape[0], cnp.NPY_INT64)
        cdef int64_t* leaves = <int64_t*>found.data
        cdef Py_ssize_t count = found.shape[0]
        with self._lock:
            run_in_chunks(count, CHUNK, count < CHUNK, find, &self.tree.sum(), masses, leaves)
        return found.item() if single else found
