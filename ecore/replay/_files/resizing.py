"""Edits a buffer's saved arrays into those of a buffer with another capacity.

A ring evicts from its cursor on, and a buffer with room has its cursor at 0. So the steps that are
kept get new slots: first those from the saved cursor on, and then those before it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._core.checks import as_int
from ecore._persistent.edited import EditedSource, Indices, bits_for, places_in
from ecore._persistent.state import Source, UnusableArgumentError
from ecore.replay._bindings.state_io import NO_SLOT, PINNED
from ecore.replay._config import MAX_CAPACITY
from ecore.replay._files.blobs import keep_held_blobs
from ecore.replay._files.resizing_frames import keep_shown_frames
from ecore.replay._files.saving import KEEPS_NEXT_OBS, SNAPSHOTS

# Generations have 32 bits. Starting in the lower half leaves them the upper half to rise through.
_MAX_FIRST_GENERATION = 2**31


def resized(source: Source, capacity: int) -> Source:
    """The saved buffer with its pinned steps, and as many of the newest others as fit."""
    saved_capacity = as_int(source.config["capacity"], "capacity", 1, MAX_CAPACITY)
    if capacity == saved_capacity:
        return source
    (count,) = source.shape("steps.reward", np.float32, (None,))
    source.require(count <= saved_capacity, "there are more steps than the capacity")
    counters = source.config["counters"]
    cursor = as_int(counters["cursor"], "cursor", 0, count - 1 if count == saved_capacity else 0)
    _require_room_for_pinned(source, capacity)
    kept = _slots_to_keep(source, count, capacity)
    turn = int(np.searchsorted(kept, cursor))

    def new_slots(slots: NDArray[Any]) -> NDArray[Any]:
        source.require(((slots < count) | (slots == NO_SLOT)).all(), "a slot is out of range")
        places = places_in(kept, slots)
        return np.where(places < 0, NO_SLOT, (places - turn) % max(len(kept), 1)).astype(np.uint32)

    def new_links(slots: NDArray[Any]) -> NDArray[Any]:
        links = new_slots(slots)
        is_lost = (links == NO_SLOT) & (slots != NO_SLOT)
        source.require(not is_lost.any(), "a link does not lead to a newer step")
        return links

    edited = EditedSource(source)
    for name in (*edited.names("steps."), *edited.names("channel.")):
        edited.keep_rows(name, count, kept[turn:], kept[:turn])
    for name in ("steps.next", "steps.episode"):
        if name in source:
            edited.change(name, new_links)
    edited.put("streams.last", new_slots(source.read("streams.last", np.uint32, (None,))))
    generation = _unused_generation(source, count, saved_capacity, capacity)
    edited.put("steps.generation", np.broadcast_to(np.uint32(generation), kept.shape))
    edited.config["counters"] = {**counters, "cursor": 0, "first_generation": generation}
    _keep_next_obs(edited, count, kept, turn)
    if SNAPSHOTS.sizes in source:
        SNAPSHOTS.keep_rows(edited, count, kept[turn:], kept[:turn])
    for name in edited.names("blobs."):
        if name.endswith(".size"):
            keep_held_blobs(edited, name.removeprefix("blobs.").removesuffix(".size"))
    for name in edited.names("frames."):
        if name.endswith(".whole"):
            keep_shown_frames(edited, name.removeprefix("frames.").removesuffix(".whole"))
    return edited


def _keep_next_obs(edited: EditedSource, count: int, kept: Indices, turn: int) -> None:
    """A kept step's next step is kept too, so no other step comes to need a next_obs of its own."""
    if KEEPS_NEXT_OBS not in edited:
        return
    places, total = np.empty_like(kept), 0
    for first, keeps in edited.original.chunks(KEEPS_NEXT_OBS, np.bool_, (count,)):
        here = slice(*np.searchsorted(kept, [first, first + len(keeps)]))
        slots = kept[here] - first
        places[here] = np.where(keeps[slots], total + keeps.cumsum(dtype=np.int32)[slots] - 1, -1)
        total += int(keeps.sum())
    for name in edited.names("next_obs."):
        edited.keep_rows(name, total, *(run[run >= 0] for run in (places[turn:], places[:turn])))


def _require_room_for_pinned(source: Source, capacity: int) -> None:
    """Steps that wait for their episode's end will need their places too."""
    pinned = {"steps.flags": 0, "waiting.flags": 0}
    others_wait = False
    for name in filter(source.__contains__, pinned):
        for _, flags in source.chunks(name, np.uint32, source.shape(name, np.uint32, (None,))):
            pinned[name] += (count := int(np.count_nonzero(flags & PINNED)))
            others_wait |= name == "waiting.flags" and count < len(flags)
    if capacity < (least := sum(pinned.values()) + others_wait):
        waiting = " and those that wait" if least > pinned["steps.flags"] else ""
        raise UnusableArgumentError(
            f"capacity must be at least {least}, to hold the pinned steps{waiting}, got {capacity}"
        )


def _slots_to_keep(source: Source, count: int, capacity: int) -> Indices:
    """In rising order. It takes memory in proportion to `capacity`, however long the file is."""
    if count <= capacity:
        return np.arange(count)
    ranks, slots = [], []
    arrays = {"steps.serial": (np.int64, (count,)), "steps.flags": (np.uint32, (count,))}
    for first, (serials, flags) in source.side_by_side(arrays):
        pinned = flags & PINNED != 0
        ranks.append(np.where(pinned, np.iinfo(np.int64).max, serials))
        slots.append(np.arange(first, first + len(serials)))
        if sum(map(len, ranks)) > 2 * capacity or first + len(serials) == count:
            joined = np.concatenate(ranks)
            best = np.argpartition(joined, -capacity)[-capacity:]
            ranks, slots = [joined[best]], [np.concatenate(slots)[best]]
    return np.sort(slots[0])


def _unused_generation(source: Source, count: int, saved_capacity: int, capacity: int) -> int:
    """A generation whose handles exceed all that the saved buffer ever gave out."""
    first_generation = source.config["counters"]["first_generation"]
    bits = bits_for(saved_capacity)
    unused = as_int(first_generation, "first_generation", 0, 2**32 - 1) << bits
    for first, generations in source.chunks("steps.generation", np.uint32, (count,)):
        handles = generations.astype(np.int64) << bits | np.arange(first, first + len(generations))
        unused = max(unused, int(handles.max()) + 1)
    generation = -(-unused >> bits_for(capacity))
    if generation > _MAX_FIRST_GENERATION:
        least = 2 ** (bits_for(-(-unused // _MAX_FIRST_GENERATION)) - 1) + 1
        raise UnusableArgumentError(
            f"capacity must be at least {least}, for new handles to differ from all that this "
            f"buffer has given out, got {capacity}"
        )
    return generation
