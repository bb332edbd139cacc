"""Reads Gymnasium's spaces as declarations, without importing Gymnasium."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ecore._fields import Field, Frames, Ragged, Text
from ecore._fields.nesting import Path, require_within_limits

_ARRAY_SPACES = {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}
_ANY_LENGTH_SPACES = {"Text", "Sequence", "Graph"}
_MIN_FRAME_BYTES = 64  # Below this, sharing frames saves less than their ids cost.
_MAX_CHANNELS = 32


def is_gymnasiums(definition: Any) -> bool:
    """Whether a class or a function is Gymnasium's (or Gym's) own."""
    return definition.__module__.partition(".")[0] in ("gymnasium", "gym")


def gymnasium_classes(value: object) -> set[str]:
    """The names of the Gymnasium (or Gym) classes that `value` is an instance of."""
    return {cls.__name__ for cls in type(value).__mro__ if is_gymnasiums(cls)}


def is_space(value: object) -> bool:
    return "Space" in gymnasium_classes(value)


def from_space(
    space: Any, name: str, override: Any = None, *, images: bool = False, batched: bool = False
) -> Any:
    """The declaration that holds a space's samples exactly.

    An `override` takes its place, key by key in a Dict space. With `images`, uint8 images become
    compressed Frames. A `batched` space has an environment axis, which is dropped. Raises TypeError
    for a space that no declaration can hold.
    """

    def declare(space: Any, override: Any, path: Path, keys: Path) -> Any:
        """`keys` is the part of `path` that goes through dicts only."""
        kinds = gymnasium_classes(space)
        if "Dict" in kinds and (override is None or isinstance(override, dict)):
            given = override or {}
            if unknown := [key for key in given if key not in space.spaces]:
                raise ValueError(
                    f"{_spelled(name, path)} must use the keys of the environment's space, "
                    f"{list(space.spaces)}, got {unknown}"
                )
            left_out = {key for key, part in given.items() if part is None}
            return {
                key: None
                if key in left_out
                else declare(
                    part, given.get(key), (*path, key), (*keys, key) if keys == path else keys
                )
                for key, part in space.spaces.items()
            }
        if override is not None:
            return override
        if batched and "Tuple" in kinds and any(map(has_any_length, space.spaces)):
            space = space.spaces[0]  # Such a space's batch is a Tuple of one for each environment.
            kinds = gymnasium_classes(space)
        if has_any_length(space):
            try:
                return _any_length(space)
            except TypeError as error:
                raise TypeError(
                    f"the space of {_spelled(name, path)} cannot be stored, as {error}"
                    f"{_how_to_leave_out(name, keys)}"
                ) from None
        if "Tuple" in kinds:
            return tuple(
                declare(part, None, (*path, i), keys) for i, part in enumerate(space.spaces)
            )
        if not kinds & _ARRAY_SPACES:
            raise TypeError(
                f"the space of {_spelled(name, path)} must be a Box, Discrete, MultiDiscrete, "
                f"MultiBinary, Text, Sequence, Graph, Dict or Tuple, got {space!r}"
                f"{_how_to_leave_out(name, keys)}"
            )
        shape = tuple(map(int, space.shape))[batched:]
        if images and "Box" in kinds:
            return observation_field(shape, space.dtype)
        return Field(shape, space.dtype)

    require_within_limits(space, name)
    return declare(space, override, (), ())


def has_any_length(space: Any) -> bool:
    """MiniGrid's MissionSpace is no Text, but states that its samples are of type str."""
    is_text = getattr(getattr(space, "dtype", None), "kind", None) == "U"
    return is_text or bool(gymnasium_classes(space) & _ANY_LENGTH_SPACES)


def _any_length(space: Any) -> Any:
    kinds = gymnasium_classes(space)
    if "Graph" in kinds:
        edges = None if space.edge_space is None else _rows_of(space.edge_space)
        links = Ragged((2,), "int64")
        return {"nodes": _rows_of(space.node_space), "edges": edges, "edge_links": links}
    return _rows_of(space.feature_space) if "Sequence" in kinds else Text()


def _rows_of(space: Any) -> Any:
    """A Ragged for each leaf of an element's space. A Tuple becomes a dict by index.

    As a tuple, it could not be told from the tuple of elements that a Sequence's sample is.
    """
    kinds = gymnasium_classes(space)
    if kinds & _ARRAY_SPACES:
        return Ragged(tuple(map(int, space.shape)), space.dtype)
    if "Dict" in kinds:
        return {key: _rows_of(part) for key, part in space.spaces.items()}
    if "Tuple" in kinds and any(gymnasium_classes(part) & _ARRAY_SPACES for part in space.spaces):
        return {i: _rows_of(part) for i, part in enumerate(space.spaces)}
    raise TypeError(
        "its elements must be arrays of fixed shapes, or Dicts or Tuples that have some, "
        f"got {space!r}"
    )


def _spelled(name: str, path: Path) -> str:
    return name + "".join(f"[{key!r}]" for key in path)


def _how_to_leave_out(name: str, keys: Path) -> str:
    """Only a dict's key can be left out, so this names the innermost that is not inside a tuple."""
    if not keys:
        return ""
    override: Any = None
    for key in reversed(keys):
        override = {key: override}
    return (
        f". To leave it out, pass {name}={override} to for_env. The constructor takes the same, "
        "with the other keys beside it"
    )


def observation_field(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Field | Frames:
    """Compressed Frames for what looks like a uint8 image, and else a Field."""
    if dtype == np.uint8 and len(shape) >= 2:
        stack, axis = _likely_stacking(shape)
        if math.prod(shape) >= max(stack, 1) * _MIN_FRAME_BYTES:
            return Frames(shape, dtype, stack=stack, axis=axis, compress=True)
    return Field(shape, dtype)


def _likely_stacking(shape: tuple[int, ...]) -> tuple[int, int]:
    """Guesses an image's (stack, axis). A wrong guess costs memory, never exactness."""
    if len(shape) != 3:
        return (shape[0], 0) if len(shape) > 3 else (1, 0)
    first, _, last = shape
    if min(first, last) > _MAX_CHANNELS:
        return 1, 0
    if first <= last:
        # Three or six planes may be grey frames, and splitting colour planes costs little.
        return (first // 3 if first in (9, 12) else first), 0
    stack = last // 3 if last % 3 == 0 else last
    return (stack, 2) if stack > 1 else (1, 0)
