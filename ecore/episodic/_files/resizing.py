"""Edits an episodic memory's saved arrays into those of a memory with another capacity."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._core.checks import as_int
from ecore._persistent.edited import EditedSource, Indices, bits_for, places_in
from ecore._persistent.ragged import RaggedArrays
from ecore._persistent.state import Source

MAX_GENERATION = 2**62

#: The columns that have a value for each entry, but for the tables' bookkeeping.
_COLUMN = re.compile(
    r"keys|ids|value|count|internal|best_actions|payload|extras_\d+|values|passed_values"
)


def blob_arrays(column: str) -> RaggedArrays:
    """The two arrays that hold a column whose values have any length."""
    what = "payloads" if column == "payload" else "extras"
    return RaggedArrays(f"{column}_sizes", f"{column}_bytes", what)


def within(numbers: NDArray[Any], most: int) -> bool:
    return numbers.size == 0 or bool(numbers.min() >= 0 and numbers.max() <= most)


def is_permutation(slots: NDArray[np.int32]) -> bool:
    if not within(slots, len(slots) - 1):
        return False
    seen = np.zeros(len(slots), np.bool_)
    seen[slots] = True
    return bool(seen.all())


def require_states(source: Source, links: NDArray[np.int32], count: int) -> None:
    """Checks that saved edges join `count` states. A terminal edge's target is -1."""
    source.require(
        within(links[:, 0], count - 1) and within(links[:, 2] + 1, count),
        "an edge names a state that does not exist",
    )


def resized(source: Source, capacity: int) -> Source:
    """The saved memory with each table's most recently used entries, at most `capacity` of them.

    They stay in the order of their slots, so that ties between neighbours fall as they did. The
    holes between them are closed.
    """
    saved_capacity = as_int(source.config["capacity"], "capacity", 1, 2**31 - 1)
    if capacity == saved_capacity:
        return source
    sizes = source.read("sizes", np.int64, (None,))
    source.require(within(sizes, saved_capacity), "a table's size is beyond its capacity")
    count, starts = int(sizes.sum()), sizes.cumsum() - sizes
    saved_order = source.read("lru_order", np.int32, (count,))
    rows, orders = [], []
    for start, slots in zip(starts, np.split(saved_order, starts[1:]), strict=True):
        source.require(is_permutation(slots), "an LRU order must list each slot once")
        recent = slots[-capacity:]
        ranked = np.sort(recent)
        rows.append(start + ranked.astype(np.int64))
        order = recent if len(recent) == len(slots) else np.searchsorted(ranked, recent)
        orders.append(order.astype(np.int32))
    kept = np.concatenate(rows)

    edited = EditedSource(source)
    edited.put("sizes", sizes.clip(max=capacity))
    edited.put("lru_order", np.concatenate(orders))
    generation = np.int64(_unused_generation(source, len(sizes), count, saved_capacity, capacity))
    edited.put("first_generations", np.broadcast_to(generation, sizes.shape))
    edited.put("generations", np.broadcast_to(generation, kept.shape))
    for name in source.layouts:
        if _COLUMN.fullmatch(name):
            edited.keep_rows(name, count, kept)
        elif _COLUMN.fullmatch(column := name.removesuffix("_sizes")):
            blob_arrays(column).keep_rows(edited, count, kept)
    if "hole_counts" in source:
        edited.put("hole_counts", np.zeros_like(sizes))
        edited.put("holes", np.empty(0, np.int32))
        edited.put("hole_generations", np.empty(0, np.int64))
    if "edge_links" in source and len(kept) < count:
        _keep_edges(edited, count, kept)
    return edited


def _unused_generation(
    source: Source, num_tables: int, count: int, saved_capacity: int, capacity: int
) -> int:
    """A generation whose handles exceed all that the saved memory ever gave out."""
    latest = 0
    lengths: dict[str, int | None] = {"first_generations": num_tables, "generations": count}
    if "hole_counts" in source:
        lengths["hole_generations"] = None
    for name, length in lengths.items():
        for _, part in source.chunks(name, np.int64, (length,)):
            source.require(part.min() >= 0, "a generation is out of range")
            latest = max(latest, int(part.max()))
    unused = (latest + 1) << bits_for(saved_capacity)
    source.require(unused << bits_for(num_tables) <= 2**62, "a generation is out of range")
    return -(-unused >> bits_for(capacity))


def _keep_edges(edited: EditedSource, count: int, kept: Indices) -> None:
    """As in an eviction, an edge into a state that goes becomes an ending of the same worth."""
    source = edited.original
    future = source.read("passed_values", np.float64, (count,))
    future[np.isnan(future)] = 0
    edges = source.shape("edge_links", np.int32, (None, 4))[0]
    arrays = {"edge_links": (np.int32, (edges, 4)), "edge_tallies": (np.float64, (edges, 2))}
    all_links, all_tallies = [np.empty((0, 4), np.int32)], [np.empty((0, 2))]
    # Loading refuses the sums that overflow, so NumPy need not warn of them.
    with np.errstate(all="ignore"):
        for _, (links, tallies) in source.side_by_side(arrays):
            require_states(source, links, count)
            source.require((tallies[:, 0] >= 1).all(), "an edge's count is out of range")
            sources = places_in(kept, links[:, 0])
            links, tallies = links[sources >= 0], tallies[sources >= 0]
            targets = places_in(kept, links[:, 2])
            cut = (targets < 0) & (links[:, 2] >= 0)
            tallies[cut, 1] += source.config["gamma"] * future[links[cut, 2]]
            links[:, 0], links[:, 2], links[cut, 3] = sources[sources >= 0], targets, 0
            all_links.append(links)
            all_tallies.append(tallies)
        links, tallies = _merge_endings(np.concatenate(all_links), np.concatenate(all_tallies))
    edited.put("edge_links", links)
    edited.put("edge_tallies", tallies)


def _merge_endings(links: NDArray[Any], tallies: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Sorts the edges, and leaves each action one ending, with the mean reward of all it had."""
    order = np.lexsort((links[:, 2], links[:, 1], links[:, 0]))
    links, (counts, rewards) = links[order], tallies[order].T
    is_first = np.ones(len(links), np.bool_)
    is_first[1:] = (links[1:, :3] != links[:-1, :3]).any(axis=1) | (links[1:, 2] >= 0)
    group = is_first.cumsum() - 1
    totals, base = np.bincount(group, counts), rewards[is_first]
    # Offsets from the first reward leave an edge that merges with none exactly as it was.
    means = base + np.bincount(group, counts * (rewards - base[group])) / totals
    return links[is_first], np.stack([totals, means], axis=1)
