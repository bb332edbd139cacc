"""Turns what earlier releases stored into today's form. No other module knows an old format.

Pickles also name modules. When one that any release's pickles name moves, its old name goes into
`_MOVED_MODULES`, and nothing stays where it was.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore import _fields
from ecore._persistent.edited import EditedSource
from ecore._persistent.state import Source

_MOVED_MODULES = {"ecore.replay._fields": _fields}
sys.modules.update(_MOVED_MODULES)


def saved_state(kind: str, source: Source) -> Source:
    """The state in a file or a pickle, as today's format would hold it."""
    version = source.version
    if version < 2:
        source = _from_version_1(source)
    return _from_version_2(kind, source) if version < 3 else source


def _from_version_1(source: Source) -> Source:
    """Version 1 had one codec for frames, so its patches have no column that names theirs."""

    def with_codecs(name: str) -> Iterator[NDArray[Any]]:
        for _, part in source.chunks(name, np.uint32, (None, 2)):
            yield np.pad(part, [(0, 0), (0, 1)])

    edited = EditedSource(source)
    for name in edited.names("frames."):
        if name.endswith(".patches"):
            count = source.shape(name, np.uint32, (None, 2))[0]
            edited.put_parts(name, np.uint32, (count, 3), functools.partial(with_codecs, name))
    return edited


def _from_version_2(kind: str, source: Source) -> Source:
    edited = EditedSource(source)
    if kind.startswith("compat."):  # These always had a random stream of their own.
        edited.config.setdefault("follows_global", False)
    if "random" in source or "random_state" in source:  # Every stream was resumed exactly.
        edited.put("seeded", np.array(True))
    if "streams.clock" in source:  # No final observation was recorded.
        streams = source.shape("streams.clock", np.int64, (None,))
        edited.put("streams.final_hash", np.zeros(streams, np.uint64))
    _give_every_step_its_next_obs(edited)
    return edited


def _give_every_step_its_next_obs(edited: EditedSource) -> None:
    """Until format 3, a file held a plain next_obs even where the next step's obs repeated it."""
    for name in edited.names("steps.next_obs."):
        number = name.removeprefix("steps.next_obs.")
        if f"frames.obs.{number}.whole" not in edited:
            edited.put("steps.keeps_next_obs", np.broadcast_to(True, edited.layouts[name][1][:1]))
            edited.rename(name, f"next_obs.{number}")


def shard_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always resumed its streams, and might leave out a `reseeded_at` of 0."""
    return {"reseeded_at": 0, "seeded": True, "is_checkpoint": False} | fields


def sb3_buffer_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A Stable-Baselines3 buffer follows global seeds if its pickle says it had its algorithm's."""
    if "_follows_global" in attributes:
        return attributes
    dropped = ("_seed", "_algorithm_seed", "_follows_algorithm")
    kept = {name: value for name, value in attributes.items() if name not in dropped}
    return kept | {"_follows_global": attributes.get("_follows_algorithm", False)}


def dictionary_module_attributes(
    attributes: dict[str, Any], new_marker: Callable[[], Any]
) -> dict[str, Any]:
    """Until format 3 a DictionaryModule had no parameter, and its pickle listed its gradients."""
    if "marker" in attributes["_parameters"]:
        return attributes
    kept = {k: v for k, v in attributes.items() if k not in ("_handles", "_gradients")}
    return kept | {"_parameters": {**attributes["_parameters"], "marker": new_marker()}}


def dictionary_was_saved_apart(metadata: dict[str, Any]) -> bool:
    """Until format 3 a DictionaryModule's state_dict was empty, and torch gave it version 1."""
    return metadata.get("version") == 1
