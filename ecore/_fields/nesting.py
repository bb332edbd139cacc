"""Work on nests of arrays, such as a batch's dict or tuple observations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ecore._fields import Ragged

#: The keys and indices that lead to a part of a nest.
Path = tuple[str | int, ...]

MAX_DEPTH = 16
MAX_PARTS = 100_000
_NESTS = Mapping, tuple


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies a function to the matching leaves of nested dicts and tuples. A Rows is a leaf."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple) and not isinstance(tree, Ragged.Rows):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def indexed(leaf: Any, index: Any) -> Any:
    """A fresh `leaf[index]`, for an index into the leading axes of an array or a Rows."""
    if not isinstance(leaf, Ragged.Rows):
        taken = leaf[index]
        return taken if taken.base is None else taken.copy()
    starts = (leaf.lengths.cumsum().reshape(leaf.lengths.shape) - leaf.lengths)[index].ravel()
    lengths = np.array(leaf.lengths[index])
    shifts = np.repeat(starts + lengths.ravel() - lengths.cumsum(), lengths.ravel())
    return Ragged.Rows(leaf.values[shifts + np.arange(len(shifts))], lengths)


def concatenated(*leaves: Any) -> Any:
    """Arrays, or Rows, joined along their first axis."""
    if isinstance(leaves[0], Ragged.Rows):
        return Ragged.Rows(*map(np.concatenate, zip(*leaves, strict=True)))
    return np.concatenate(leaves)


def reshaped(leaf: Any, shape: tuple[int, ...]) -> Any:
    """An array or a Rows, with these axes in place of its first."""
    if isinstance(leaf, Ragged.Rows):
        return leaf._replace(lengths=reshaped(leaf.lengths, shape))
    return leaf.reshape(shape + leaf.shape[1:])


def paths_in(tree: Any) -> Iterator[Path]:
    """The path of each of a nest's parts, from the whole down to its leaves."""
    yield ()
    if isinstance(tree, dict | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if part is not None:
                yield from ((key, *rest) for rest in paths_in(part))


def pruned(tree: Any, paths: Sequence[Path]) -> Any:
    """Only these parts of a nest. What is left of a tuple becomes a dict by index."""
    if () in paths:
        return tree
    keys = dict.fromkeys(path[0] for path in paths)
    return {key: pruned(tree[key], [p[1:] for p in paths if p[0] == key]) for key in keys}


def require_within_limits(declared: Any, name: str) -> None:
    """Raises ValueError for a declaration or a Gymnasium space that is too large or too deep.

    It counts level by level, so even an endless one is refused at once.
    """
    level, count = [declared], 0
    for _ in range(MAX_DEPTH + 2):
        nests = [getattr(part, "spaces", part) for part in level]
        nests = [
            x.values() if isinstance(x, Mapping) else x for x in nests if isinstance(x, _NESTS)
        ]
        if not nests:
            return
        if (count := count + sum(map(len, nests))) > MAX_PARTS:
            raise ValueError(
                f"{name} must have at most {MAX_PARTS:,} fields, dicts and tuples in all: join "
                "fields of one dtype into an array"
            )
        level = [part for nest in nests for part in nest]
    raise ValueError(f"{name} must nest at most {MAX_DEPTH} deep")
