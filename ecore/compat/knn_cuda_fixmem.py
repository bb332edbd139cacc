"""The functions of the `knn_cuda_fixmem` extension, on any kNN backend."""

from __future__ import annotations

import functools
import itertools

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore import backends
from ecore._core.checks import as_int
from ecore._core.convert import as_array, as_keys, as_shaped
from ecore._core.locks import Lock

__all__ = ["add", "allocate", "free", "knn", "knn_conditional"]


class _Block:
    """An index of the slots below the last search's `n`. The others wait in a second one."""

    def __init__(self, backend: str | type[backends.KnnBackend], capacity: int, dim: int) -> None:
        self.searched = backends.create(backend, capacity, dim)
        self.waiting = backends.create("numpy", capacity, dim)
        self.limit = self.searched.capacity
        self.end = 0  # No slot from here on has been written.
        self.lock = Lock()

    @functools.cached_property
    def allow(self) -> NDArray[np.bool_]:
        """It is kept between searches, so that each writes only the flags below its limit."""
        return np.zeros(self.searched.capacity, np.bool_)

    def set(self, slot: int, vector: NDArray[np.float32]) -> None:
        if self.limit >= self.end:  # None waits, so the limit is free to rise.
            self.limit = self.searched.capacity
        (self.searched if slot < self.limit else self.waiting).set(slot, vector)
        self.end = max(self.end, slot + 1)

    def search_below(self, limit: int) -> None:
        low, high = sorted((self.limit, limit))
        if low < min(high, self.end):
            rising = limit > self.limit
            source, target = (self.waiting, self.searched)[:: 1 if rising else -1]
            slots = source.slots()
            slots = slots[(slots >= low) & (slots < high)]
            target.set(slots, source.get(slots))
            source.remove(slots)
        self.limit = limit

    def search(
        self, queries: ArrayLike, k: int, limit: int, hidden: NDArray[np.bool_] | None = None
    ) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
        queries = as_keys(queries, self.searched.dim, "queries")[0]
        with self.lock:
            self.search_below(limit)
            if hidden is not None:
                np.logical_not(hidden[:limit], out=self.allow[:limit])
            allow = None if hidden is None else self.allow
            squared, slots = self.searched.search(queries, k, allow=allow)
        return np.sqrt(squared.T, order="C"), (slots.T + 1).astype(np.int32, order="C")


_blocks: dict[int, _Block] = {}
_addresses = itertools.count()


def allocate(
    capacity: int,
    dim: int,
    max_queries: int,
    k: int,
    *,
    backend: str | type[backends.KnnBackend] = "auto",
) -> int:
    """Makes room for `capacity` vectors of width `dim`, and returns its address.

    `max_queries` and `k` set no limit: any batch and any k may be searched.
    """
    as_int(max_queries, "max_queries", 1)
    as_int(k, "k", 1)
    block, address = _Block(backend, capacity, dim), next(_addresses)
    _blocks[address] = block
    return address


def add(address: int, slot: int, vector: ArrayLike) -> None:
    """Writes one (dim,) vector to a slot, counted from 0."""
    block = _block_at(address)
    slot = as_int(slot, "slot", 0, block.searched.capacity - 1)
    vector = as_shaped(vector, np.dtype(np.float32), (block.searched.dim,), "vector")
    with block.lock:
        block.set(slot, vector)


def knn(
    address: int, queries: ArrayLike, k: int, n: int
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """Searches the written slots below `n` for the k nearest to each of (m, dim) queries.

    Returns plain distances and slots counted from 1, each (k, m), nearest first. Where there are
    fewer than k, the rest have distance inf and index 0.
    """
    block = _block_at(address)
    return block.search(queries, k, as_int(n, "n", 0, block.searched.capacity))


def knn_conditional(
    address: int, queries: ArrayLike, mask: ArrayLike, k: int, n: int
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """As `knn`, without the slots whose `mask` is true. It has a flag for every slot below `n`."""
    block = _block_at(address)
    capacity = block.searched.capacity
    n, mask = as_int(n, "n", 0, capacity), as_array(mask, np.dtype(np.bool_), "mask")
    if mask.ndim != 1 or not n <= len(mask) <= capacity:
        raise ValueError(
            f"mask must be a vector of {n} to {capacity} flags, got shape {mask.shape}"
        )
    return block.search(queries, k, n, mask)


def free(address: int) -> None:
    """Releases the vectors. The address is never given out again."""
    _block_at(address)
    del _blocks[int(address)]


def _block_at(address: int) -> _Block:
    block = _blocks.get(as_int(address, "address"))
    if block is None:
        raise ValueError(f"address must come from allocate() and not be freed, got {address}")
    return block
