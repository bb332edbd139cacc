"""Saves and loads the values of a buffer's Text and Ragged fields.

Each field has a table of values, and the steps hold their numbers, counted from 1, or 0 for an
empty one. A value is saved at the place of the first step that holds it, and the other places
stay empty. So a file does not depend on how memory was reused, and a new step changes few places.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._fields import Ragged
from ecore._persistent.edited import EditedSource, Indices
from ecore._persistent.ragged import RaggedArrays
from ecore._persistent.state import Chunks, Source
from ecore.replay._bindings.state_io import StateIo
from ecore.replay._layout import Layout

Ids = NDArray[np.uint32]
#: The stored rows and any waiting ones, under the prefixes of their arrays.
RowsByPrefix = dict[str, NDArray[Any]]


def _table(leaf: str) -> RaggedArrays:
    return RaggedArrays(f"blobs.{leaf}.size", f"blobs.{leaf}.bytes", f"{leaf} values")


def _holders(leaf: str) -> list[str]:
    """The columns that name the values of a leaf such as "obs.0"."""
    return [leaf, f"next_{leaf}"] if leaf.startswith("obs.") else [leaf]


def _leaves(layout: Layout) -> Iterator[tuple[int, str]]:
    for index, column in enumerate(layout.columns):
        if column.any_length and column.group != "next_obs":
            yield index, column.name


def _require_in_table(source: Source, numbers: Ids, count: int) -> Ids:
    source.require((numbers <= count).all(), "a step names a text or an array that is not stored")
    return numbers


def blob_arrays(io: StateIo, layout: Layout, rows: RowsByPrefix) -> dict[str, Any]:
    """Each field's table, and its columns with the table's numbers in place of the blobs' ids."""
    arrays: dict[str, NDArray[Any] | Chunks] = {}
    for index, leaf in _leaves(layout):
        names = _holders(leaf)
        held = np.concatenate([np.stack([part[n] for n in names], 1) for part in rows.values()])
        places = np.arange(1, held.size + 1, dtype=np.uint32)
        first_place = np.full(int(held.max(initial=0)) + 1, held.size, np.uint32)
        np.minimum.at(first_place, held.ravel(), places)
        first_place[0] = 0
        numbers = first_place[held]
        ids = held.ravel() * (numbers.ravel() == places)

        def join(start: int, stop: int, index: int = index, ids: Ids = ids) -> NDArray[np.uint8]:
            return io.joined_blobs(index, ids[start:stop])

        arrays |= _table(leaf).to_save(io.blob_sizes(index, ids), join)
        for prefix, part in rows.items():
            own, numbers = np.split(numbers, [len(part)])
            arrays |= {f"{prefix}.{name}": own[:, i] for i, name in enumerate(names)}
    return arrays


class LoadedBlobs:
    """Loads every table, and holds on to its values until the rows have taken their own share."""

    def __init__(self, source: Source, layout: Layout, io: StateIo) -> None:
        self._source, self._io = source, io
        self._tables: list[tuple[int, str, Ids]] = []
        for index, leaf in _leaves(layout):
            spec, table = layout.columns[index].spec, _table(leaf)
            (count,) = source.shape(table.sizes, np.int64, (None,))
            ids = [np.zeros(1, np.uint32)]
            for _, sizes, joined in table.read(source, count):
                if isinstance(spec, Ragged):
                    are_whole = not (sizes % spec._row_bytes).any()
                    source.require(are_whole, f"an array of {leaf} ends within a row")
                else:
                    source.require(_are_texts(sizes, joined), f"a text of {leaf} is not UTF-8")
                ids.append(io.load_blobs(index, sizes, joined))
            self._tables.append((index, leaf, np.concatenate(ids)))

    def put_ids_in(self, rows: NDArray[Any]) -> None:
        for _, leaf, ids in self._tables:
            for name in _holders(leaf):
                rows[name] = ids[_require_in_table(self._source, rows[name], len(ids) - 1)]

    def release(self) -> None:
        for index, _, ids in self._tables:
            self._io.release_blobs(index, ids)


def _are_texts(sizes: Indices, joined: bytes) -> bool:
    """They are if all together are, and none starts with a byte that continues a character."""
    first_bytes = np.frombuffer(joined, np.uint8)[(sizes.cumsum() - sizes)[sizes > 0]]
    try:
        joined.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return False
    return not (first_bytes >> 6 == 0b10).any()


def keep_held_blobs(edited: EditedSource, leaf: str) -> None:
    """Cuts a leaf's table down to the values that the steps being loaded still hold."""
    table = _table(leaf)
    (count,) = edited.original.shape(table.sizes, np.int64, (None,))
    names = [f"{rows}.{one}" for rows in ("steps", "waiting") for one in _holders(leaf)]
    names = [name for name in names if name in edited]
    held = [_require_in_table(edited, edited.read(n, np.uint32, (None,)), count) for n in names]
    kept = np.unique(np.concatenate([[0], *held]))
    for name, numbers in zip(names, held, strict=True):
        edited.put(name, np.searchsorted(kept, numbers).astype(np.uint32))
    table.keep_rows(edited, count, kept[1:] - 1)
