"""A ReplayBuffer's state as the config and arrays of docs/reference/file-format.md."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._core.checks import as_int
from ecore._fields import Field, Frames
from ecore._persistent.ragged import RaggedArrays
from ecore._persistent.state import (
    Chunks,
    Marks,
    Source,
    State,
    Tracked,
    UnusableArgumentError,
    marked_array,
    marked_view,
    rows_per_chunk,
    spans,
)
from ecore.replay._bindings.engine import Engine
from ecore.replay._bindings.state_io import STEP, STREAM, StateIo
from ecore.replay._config import Config, decode, encode
from ecore.replay._directory import as_directory
from ecore.replay._files.blobs import LoadedBlobs, blob_arrays
from ecore.replay._layout import Layout

Arrays = dict[str, NDArray[Any] | Chunks]

SNAPSHOTS = RaggedArrays("snapshots.size", "snapshots.bytes", "snapshots")
KEEPS_NEXT_OBS = "steps.keeps_next_obs"

_WAITING_HEADER = ("stream", "reward", "flags")
_STORED_HEADER = (*_WAITING_HEADER, "serial", "generation", "next")
_COUNTERS = ("cursor", "first_generation", "next_serial", "inserts", "samples", "cuts", "joins")
_NOT_OPTIONS = ("counters", "backend", "backend_options")
_SAVED_FLAGS = 0b1111  # The others are derived.


def _row_dtype(io: StateIo, layout: Layout, *, waiting: bool = False) -> np.dtype[Any]:
    """Stored rows lack their plain next_obs, which waiting rows have."""
    columns = (
        (column.name, np.uint32, (column.spec.stack,), False)
        if isinstance(column.spec, Frames)
        else (column.name, column.form.dtype, column.form.shape, column.in_successor)
        for column in layout.columns
    )
    return io.row_dtype(columns, waiting)


def _column_names(layout: Layout, *, waiting: bool = False) -> list[str]:
    return [column.name for column in layout.columns if waiting or not column.in_successor]


def _plain_next_obs(layout: Layout) -> Iterator[tuple[int, str, Field | Frames]]:
    """Each such column's number, the name of its array, and its declaration."""
    for index, column in enumerate(layout.columns):
        if column.in_successor:
            yield index, column.name, column.form


def _next_obs_arrays(io: StateIo, layout: Layout, marks: Marks) -> Arrays:
    def lengths(slots: NDArray[np.int64]) -> NDArray[np.int64]:
        return io.keeps_next_obs(slots).astype(np.int64)

    arrays: Arrays = {}
    for index, name, spec in _plain_next_obs(layout):
        tracked = Tracked(marks, functools.partial(io.next_obs, index, spec), lengths)
        arrays[KEEPS_NEXT_OBS] = marked_array(np.bool_, (), Tracked(marks, io.keeps_next_obs))
        arrays[name] = marked_array(spec.dtype, spec.shape, tracked, io.num_kept_next_obs())
    return arrays


def _frame_stores(layout: Layout) -> Iterator[tuple[int, str]]:
    """Each store's column, and the prefix of its arrays."""
    for index, column in enumerate(layout.columns):
        if isinstance(column.spec, Frames) and column.group != "next_obs":
            yield index, f"frames.{column.name}."


def _sampler_arrays(config: Config) -> Iterator[tuple[int, list[str]]]:
    """Each channel's number, and the names of the arrays that its sampler saves."""
    for channel, sampler in enumerate(config.channels.values()):
        yield channel, [f"channel.{channel}.{name}" for name in sampler._saved_arrays]


def _narrow_columns(rows: NDArray[Any], names: list[str]) -> dict[str, NDArray[Any]]:
    """Copies of as many columns as take a small share of the rows, made in one pass.

    Each column that is saved from its place costs a pass over all the rows, which on disk is slow.
    """
    copies, room = {}, rows.itemsize // 32
    for name in sorted(names, key=lambda name: rows.dtype[name].itemsize):
        if (room := room - rows.dtype[name].itemsize) >= 0:
            copies[name] = np.empty(len(rows), rows.dtype[name])
    for start, stop in spans(rows.dtype, rows.shape) if copies else ():
        for name, column in copies.items():
            column[start:stop] = rows[name][start:stop]
    return copies


def _step_arrays(rows: NDArray[Any], names: list[str], marks: Marks, *, on_disk: bool) -> Arrays:
    copies = functools.cache(lambda: _narrow_columns(rows, names) if on_disk else {})

    def saved(name: str, values: NDArray[Any]) -> NDArray[Any]:
        return values & _SAVED_FLAGS if name == "flags" else values

    def parts(name: str) -> Iterator[NDArray[Any]]:
        column = copies().get(name, rows[name])
        for start, stop in spans(column.dtype, column.shape):
            yield saved(name, column[start:stop])

    def read(name: str, slots: NDArray[np.int64]) -> NDArray[Any]:
        return saved(name, rows[name][slots])

    return {
        f"steps.{name}": Chunks(
            rows[name].dtype,
            rows[name].shape,
            parts(name),
            tracked=Tracked(marks, functools.partial(read, name)),
        )
        for name in names
    }


def describe(config: Config, layout: Layout, engine: Engine) -> State:
    """The state, mostly as views of the engine, whose lock the caller holds."""
    io, callbacks = StateIo(engine), dict[str, Any]()
    rows, streams = io.rows_view(_row_dtype(io, layout)), io.streams_view()
    arrays: Arrays = {"random": io.random_view()}
    arrays |= {f"streams.{name}": streams[name] for name in STREAM.names or ()}
    if len(cut_memory := io.cut_memory()):
        arrays["cut_memory"] = cut_memory
    marks, names = io.step_marks(), [*_STORED_HEADER, *_column_names(layout)]
    arrays |= _step_arrays(rows, names, marks, on_disk=config.directory is not None)
    arrays |= _next_obs_arrays(io, layout, marks)
    all_rows = {"steps": rows}
    if config.whole_episodes:
        all_rows["waiting"] = waiting = io.waiting_rows(_row_dtype(io, layout, waiting=True))
        names = [*_WAITING_HEADER, *_column_names(layout, waiting=True)]
        waiting["flags"] &= _SAVED_FLAGS
        arrays |= {f"waiting.{name}": waiting[name] for name in names}
    arrays |= blob_arrays(io, layout, all_rows)
    if config.has_episodes:
        labels = (io.episode_labels(a, b) for a, b in spans(np.uint32, rows.shape))
        arrays["steps.episode"] = Chunks(np.uint32, rows.shape, labels)
    for channel, names in _sampler_arrays(config):
        for index, name in enumerate(names):
            arrays[name] = marked_view(io.sampler_view(channel, index), io.sampler_marks(channel))
    if config.snapshots:
        arrays |= SNAPSHOTS.to_save(io.snapshot_sizes(), io.joined_snapshots, marks)
    for index, prefix in _frame_stores(layout):
        arrays |= io.frames(index, prefix)
    options = {name: encode(value, name, callbacks) for name, value in config.options().items()}
    return State({**options, "counters": io.counters()}, arrays, callbacks)


def saved_options(source: Source, callbacks: Mapping[str, Any], directory: Any) -> dict[str, Any]:
    """The constructor's arguments, with the caller's functions in their places."""
    asked = set()

    def callback(name: str) -> Any:
        asked.add(name)
        return source.argument(name, callbacks[name])

    saved = {name: value for name, value in source.config.items() if name not in _NOT_OPTIONS}
    options = {name: decode(value, callback) for name, value in saved.items()}
    if unused := [name for name in callbacks if callbacks[name] is not None and name not in asked]:
        raise UnusableArgumentError(
            f"this buffer was saved with no function for {unused[0]}: leave that option out"
        )
    # Streams take memory at construction, so the file must show that it has that many.
    source.shape("streams.clock", np.int64, (Config(**options).num_streams,))
    try:  # The file has no say in where it is written.
        return options | {"directory": None if directory is None else as_directory(directory)}
    except (TypeError, ValueError) as error:
        raise UnusableArgumentError(str(error)) from None


def _count_rows(source: Source, prefix: str, dtype: np.dtype[Any], names: list[str]) -> int:
    """How many rows there are, once the file is seen to hold all their bytes."""
    (count,) = source.shape(f"{prefix}.reward", STEP["reward"], (None,))
    for name in names:
        source.shape(f"{prefix}.{name}", dtype[name].base, (count, *dtype[name].shape))
    return count


def _as_records(array: NDArray[Any]) -> NDArray[Any]:
    """Each row as one opaque item, which NumPy copies much faster than a short run of numbers."""
    if array.ndim == 1 or array.size == 0:
        return array
    flat = array.reshape(len(array), -1)
    return flat.view(np.dtype((np.void, flat[0].nbytes)))[:, 0]


def _read_rows(source: Source, prefix: str, rows: NDArray[Any], names: list[str]) -> None:
    """Fills all the columns side by side, so that each stretch of rows is fetched only once."""
    views, count = [rows[name] for name in names], 2 * rows_per_chunk(rows.dtype, rows.shape)
    streams = [
        source.chunks(f"{prefix}.{name}", view.dtype, view.shape, rows=count)
        for name, view in zip(names, views, strict=True)
    ]
    for parts in zip(*streams, strict=True):
        for view, (first, part) in zip(views, parts, strict=True):
            _as_records(view[first : first + len(part)])[:] = _as_records(part)


def _load_counters(source: Source, io: StateIo) -> None:
    counters = dict(source.config["counters"])
    for name in _COUNTERS:
        counters[name] = as_int(counters[name], name, 0, 2**61)
    counters["batches"] = [as_int(count, "batches", 0, 2**61) for count in counters["batches"]]
    io.load_counters(counters)
    source.read_into("random", io.random_view())
    source.require(io.random_view().any(), "the random stream is all zeros")


def _load_next_obs(source: Source, layout: Layout, io: StateIo, size: int) -> None:
    if not (columns := list(_plain_next_obs(layout))):
        return
    slots = np.flatnonzero(source.read(KEEPS_NEXT_OBS, np.bool_, (size,)))
    # So far, just the steps that have no next step keep one.
    are_all_given = io.keeps_next_obs(slots).sum() == io.num_kept_next_obs()
    source.require(are_all_given, "a step has neither a next_obs nor a next step")
    for index, name, spec in columns:
        for first, part in source.chunks(name, spec.dtype, (len(slots), *spec.shape)):
            io.load_next_obs(index, slots[first : first + len(part)], part)


def _load_rows(source: Source, config: Config, layout: Layout, io: StateIo) -> int:
    blobs = LoadedBlobs(source, layout, io)
    if config.whole_episodes:
        dtype = _row_dtype(io, layout, waiting=True)
        names = [*_WAITING_HEADER, *_column_names(layout, waiting=True)]
        waiting = np.zeros(_count_rows(source, "waiting", dtype, names), dtype)
        _read_rows(source, "waiting", waiting, names)
        blobs.put_ids_in(waiting)
        io.load_waiting(waiting)
    dtype, names = _row_dtype(io, layout), [*_STORED_HEADER, *_column_names(layout)]
    size = _count_rows(source, "steps", dtype, names)
    source.require(size <= config.capacity, "there are more steps than the capacity")
    io.resize(size)
    _read_rows(source, "steps", io.rows_view(dtype), names)
    blobs.put_ids_in(io.rows_view(dtype))
    io.load_steps()
    blobs.release()
    _load_next_obs(source, layout, io, size)
    io.complete_final_hashes()
    return size


def restore(source: Source, config: Config, layout: Layout, engine: Engine) -> None:
    """Fills a new engine. After an error it must be thrown away."""
    io = StateIo(engine)
    _load_counters(source, io)
    for name in STREAM.names or ():
        source.read_into(f"streams.{name}", io.streams_view()[name])
    if "cut_memory" in source:
        io.load_cut_memory(source.read("cut_memory", np.uint64, (None,)))
    for index, prefix in _frame_stores(layout):
        io.load_frames(index, prefix, source)
    size = _load_rows(source, config, layout, io)
    engine.find_largest_handle()
    if config.has_episodes:
        io.load_episodes(source.read("steps.episode", np.uint32, (size,)))
    rows = rows_per_chunk(np.float64, (size,))
    for channel, names in _sampler_arrays(config):
        chunks = [source.chunks(name, np.float64, (size,), rows=rows) for name in names]
        for first, *parts in zip(range(0, size, rows), *chunks, strict=True):
            io.load_sampler(channel, first, min(rows, size - first), [part for _, part in parts])
    if config.snapshots:
        for group in SNAPSHOTS.read(source, size):
            io.load_snapshots(*group)
