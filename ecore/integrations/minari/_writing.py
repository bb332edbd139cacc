"""Writes a replay buffer's episodes as a Minari dataset, one at a time."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.storage import get_dataset_path
from numpy.typing import NDArray

from ecore._fields.nesting import map_leaves
from ecore.replay import ReplayBuffer


def to_minari(buffer: ReplayBuffer, dataset_id: str, **metadata: Any) -> minari.MinariDataset:
    """Writes each of `buffer.iter_episodes()` to a new local dataset, and returns that.

    `metadata` goes to `minari.create_dataset_from_buffers`: `env`, `author`, `description` and so
    on. Without `env` or the spaces, they are the widest Boxes of the buffer's dtypes. Images are
    kept exactly, unless `jpeg_encoding=True`. A run that did not end is marked as truncated.
    Extras and durations become infos, as `from_minari` reads them, with zeros for the reset.

    Raises ValueError if the id is malformed or taken, or if the spaces do not match the buffer.
    A call that fails leaves no dataset behind, and the buffer is never changed.
    """
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"buffer must be an ecore.ReplayBuffer, got {type(buffer).__name__}")
    try:
        parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise ValueError(
            f"dataset_id must be like 'name-v0' or 'namespace/name-v0', got {dataset_id!r}"
        ) from None
    folder = get_dataset_path(dataset_id)
    if folder.exists():
        raise ValueError(f"the dataset {dataset_id!r} already exists: choose another version")
    if not len(buffer):
        raise ValueError("the buffer is empty: add a step first")
    extras = buffer.extras_spec
    if buffer.durations and isinstance(extras, dict) and extras.get("duration") is not None:
        raise ValueError("extras['duration'] and the steps' durations cannot both be an info")
    own = {"observation_space": _space(buffer.obs_spec), "action_space": _space(buffer.action_spec)}
    arguments = {"jpeg_encoding": False, **(own if metadata.get("env") is None else {}), **metadata}
    try:
        empty = minari.create_dataset_from_buffers(dataset_id, [], **arguments)
        for name, space in own.items():
            _require_match(getattr(empty, name), space, name)
        empty.storage.update_episodes(_episodes(buffer))
        return minari.load_dataset(dataset_id, download=False)
    except BaseException as error:
        # If another process took the id just now, the folder is that one's.
        if not isinstance(error, FileExistsError) and f"{dataset_id} already" not in str(error):
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _space(spec: Any) -> spaces.Space[Any]:
    """The widest space that holds a declaration's values."""
    if isinstance(spec, dict):
        kept = [(key, _space(part)) for key, part in spec.items() if part is not None]
        return spaces.Dict(kept)
    if isinstance(spec, tuple):
        return spaces.Tuple(map(_space, spec))
    if spec.dtype.kind in "iu":
        limits = np.iinfo(spec.dtype)
        return spaces.Box(limits.min, limits.max, spec.shape, spec.dtype)
    low, high = (0, 1) if spec.dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, spec.shape, spec.dtype)


def _shapes(space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _shapes(part) for key, part in space.spaces.items()}
    return [*map(_shapes, space.spaces)] if isinstance(space, spaces.Tuple) else space.shape


def _dtypes(space: spaces.Space[Any]) -> list[Any]:
    if isinstance(space, spaces.Dict):
        return [dtype for key in sorted(space.spaces) for dtype in _dtypes(space[key])]
    if isinstance(space, spaces.Tuple):
        return [dtype for part in space.spaces for dtype in _dtypes(part)]
    return [space.dtype]


def _require_match(given: spaces.Space[Any], own: spaces.Space[Any], name: str) -> None:
    if _shapes(given) != _shapes(own):
        raise ValueError(
            f"{name} must have the buffer's shapes, {_shapes(own)}, got {_shapes(given)}: "
            f"pass an {name}= that has"
        )
    for theirs, ours in zip(_dtypes(given), _dtypes(own), strict=True):
        if not np.can_cast(ours, theirs, "same_kind"):
            raise ValueError(f"{name} must be able to hold the buffer's {ours}, got {theirs}")


def _episodes(buffer: ReplayBuffer) -> Iterator[EpisodeBuffer]:
    for run in buffer.iter_episodes():
        run["truncated"][-1] |= not run["terminated"][-1]
        extras = run.get("extras", {})
        infos = dict(extras) if isinstance(extras, dict) else {"extras": extras}
        if "duration" in run:
            infos["duration"] = run["duration"]
        # Minari gives the reset an observation and an info, so each has one row more than steps.
        observations = map_leaves(
            lambda obs, next_obs: np.concatenate([obs, next_obs[-1:]]), run["obs"], run["next_obs"]
        )
        infos = map_leaves(_as_info, infos)
        _require_storable_keys((observations, run["action"], infos))
        yield EpisodeBuffer(
            observations=observations,
            actions=run["action"],
            rewards=run["reward"],
            terminations=run["terminated"],
            truncations=run["truncated"],
            infos=infos,
        )


def _as_info(rows: NDArray[Any]) -> Any:
    """Minari's Arrow storage can read scalars back only if they were given as a list."""
    rows = np.concatenate([np.zeros_like(rows[:1]), rows])
    return list(rows) if rows.ndim == 1 else rows


def _require_storable_keys(tree: Any) -> None:
    """HDF5 reads a key as a path, so Minari would write such a dataset but not read it back."""
    if isinstance(tree, dict):
        if bad := [key for key in tree if "/" in key or key in ("", ".")]:
            raise ValueError(f"Minari's keys must be names without '/', got {bad[0]!r}")
        tree = tuple(tree.values())
    for part in tree if isinstance(tree, tuple) else ():
        _require_storable_keys(part)
