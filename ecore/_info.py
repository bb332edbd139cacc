"""Says in words what a saved file or a checkpoint holds, for `python -m ecore info`.

It reads the header and a few bookkeeping arrays, and never the steps, frames or keys themselves.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ecore._persistent import load_keywords, upgrade
from ecore._persistent.additions import Additions
from ecore._persistent.header import blaming_the_file
from ecore._persistent.opening import open_saved
from ecore._persistent.state import Source, nbytes_of
from ecore.replay._bindings.state_io import PINNED

#: A label, and what there is to say about it.
Facts = Iterator[tuple[str, str]]


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes} B"


def _rows(source: Source, name: str) -> int:
    return source.layouts[name][1][0] if name in source else 0


def _leaves(declared: Any, path: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each leaf of a saved declaration: its dotted name, its class and its options."""
    if isinstance(declared, list):
        declared = {"dict": enumerate(declared)}
    for kind, content in (declared or {}).items():
        if kind == "dict":
            for key, part in content:
                yield from _leaves(part, f"{path}.{key}")
        else:
            yield path, kind, content


def _declared(kind: str, leaf: dict[str, Any]) -> str:
    if kind == "Text":
        return "text"
    return "rows of " * (kind == "Ragged") + f"{leaf['dtype']} {tuple(leaf['shape'])}"


def _functions(value: Any) -> Iterator[str]:
    """The names under which `load` asks for a buffer's callbacks."""
    if isinstance(value, dict) and "function" in value:
        yield value["function"]
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _functions(part)


def _frames(source: Source, prefix: str) -> str:
    whole, frame_bytes = source.layouts[f"{prefix}.whole"][1]
    patches, residuals = 0, 0
    for _, part in source.chunks(f"{prefix}.patches", np.uint32, (None, 3)):
        patches += int(np.count_nonzero(part[:, 1]))  # A free slot has no pieces.
        residuals += int(np.count_nonzero(part[:, 2]))
    stored = whole * frame_bytes + math.prod(source.layouts[f"{prefix}.pieces"][1])
    return (
        f"{_size(stored)} of frames: {whole:,} whole, "
        f"{patches - residuals:,} as changed bytes, {residuals:,} as residuals"
    )


def _buffer(source: Source, config: dict[str, Any]) -> Facts:
    steps = f"{_rows(source, 'steps.flags'):,} of {config['capacity']:,}"
    if config["demonstrations"]:
        flags = source.chunks("steps.flags", np.uint32, (None,))
        steps += f", {sum(np.count_nonzero(part & PINNED) for _, part in flags):,} pinned"
    if waiting := _rows(source, "waiting.flags"):
        steps += f", and {waiting:,} waiting for an episode's end"
    yield "steps", steps
    for group in ("obs", "action", "extras", "reward"):
        for number, (path, kind, leaf) in enumerate(_leaves(config.get(group), group)):
            text = _declared(kind, leaf)
            if kind == "Frames":
                text += f", in {_frames(source, f'frames.{group}.{number}')}"
            elif kind != "Field":
                text += f", {_size(_rows(source, f'blobs.{group}.{number}.bytes'))}"
            yield path, text
    if config["snapshots"]:
        yield "snapshots", _size(_rows(source, "snapshots.bytes"))
    needed = list(_functions(config))
    if config.get("index"):
        index = config["index"]["KnnIndex"]
        yield "index", f"on {index['field']}, {index['metric']}, rebuilt at loading"
        needed += _missing_backend(config)
    yield from _needs(needed)


def _memory(source: Source, config: dict[str, Any]) -> Facts:
    tables = _rows(source, "sizes")
    room = f"{tables:,} table{'s' * (tables != 1)} of {config['capacity']:,}"
    yield "entries", f"{_rows(source, 'keys'):,} in {room}"
    if holes := _rows(source, "holes"):
        yield "holes", f"{holes:,} left by removals, which new entries fill first"
    keys = f"width {config['dim']}, {config.get('metric', 'euclidean')}"
    yield "keys", keys + ", with ids" * ("ids" in source)
    if "payload" in source:
        dtype, shape = source.layouts["payload"]
        yield "payloads", f"{dtype} {shape[1:]}, {_size(dtype.itemsize * math.prod(shape))}"
    if "payload_bytes" in source:
        yield "payloads", f"{config['payload_dtype']}, {_size(_rows(source, 'payload_bytes'))}"
    for number, (path, kind, leaf) in enumerate(_leaves(config.get("extras"), "extras")):
        name = f"extras_{number}" if kind == "Field" else f"extras_{number}_bytes"
        yield path, f"{_declared(kind, leaf)}, {_size(nbytes_of(source.layouts[name]))}"
    if "edge_links" in source:
        yield "edges", f"{_rows(source, 'edge_links'):,}"
    yield from _needs(_missing_backend(config))


def _missing_backend(config: dict[str, Any]) -> list[str]:
    return [name for name in ("backend", "backend_options") if config.get(name) is None]


def _needs(arguments: list[str]) -> Facts:
    if arguments:
        yield "load needs", ", ".join(f"{name}=" for name in arguments)


def _contents(source: Source) -> Facts:
    if "steps.flags" in source:  # An adapter of ecore.compat nests its buffer's config.
        yield from _buffer(source, source.config.get("engine", source.config))
    elif "lru_order" in source:
        yield from _memory(source, source.config)


def _additions(kind: str, source: Source) -> Facts:
    added = Additions.read(source)
    if added.class_name is not None:
        yield "subclass", f"{added.class_name}, which load needs as cls="
    if added.kept:
        yield "attributes", ", ".join(added.kept)
    if added.asked:
        yield from _needs(list(added.keywords(load_keywords(kind))))


def describe(path: str | os.PathLike[str]) -> str:
    """A file's contents, config and arrays. Raises CheckpointError or OSError."""
    with open_saved(path) as archive, blaming_the_file("its header is malformed"):
        sections = {
            "contents": [
                *_contents(upgrade.saved_state(archive.kind, archive)),
                *_additions(archive.kind, archive),
            ],
            "config": [(key, json.dumps(value)) for key, value in archive.config.items()],
            "arrays": [
                (name, f"{kind} {shape}") for name, (kind, shape) in archive.layouts.items()
            ],
        }
    lines = [
        f"{archive.kind}, {_size(archive.size)}, format version {archive.version}, "
        f"written by ecore {archive.written_by}"
    ]
    for title, facts in sections.items():
        if facts:
            width = max(len(label) for label, _ in facts)
            lines += [f"{title}:", *(f"  {label:<{width}}  {text}" for label, text in facts)]
    return "\n".join(lines)
