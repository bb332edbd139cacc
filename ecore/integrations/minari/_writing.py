"""Writes a replay buffer's episodes as a Minari dataset, one at a time."""

from __future__ import annotations

import re
import string
import sys
from typing import TYPE_CHECKING, Any

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.storage import get_dataset_path
from numpy.typing import NDArray

from ecore._core.convert import as_array
from ecore._fields import MAX_ENTRY_BYTES, Ragged, Text
from ecore._fields.nesting import map_leaves
from ecore.integrations.minari._files import new_dataset, write_episodes
from ecore.replay import ReplayBuffer

if TYPE_CHECKING:
    from ecore.integrations import sb3

# HDF5 ends a text at a NUL, as NumPy does with Arrow's infos. Neither format takes surrogates.
_UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")


def to_minari(
    buffer: ReplayBuffer | sb3.ReplayBuffer, dataset_id: str, **metadata: Any
) -> minari.MinariDataset:
    """Writes each of `buffer.iter_episodes()` to a new local dataset, and returns that.

    `buffer` may be a Stable-Baselines3 model's `replay_buffer`, if that is ecore's. Its steps and
    spaces are written as the environment had them, with actions unscaled and images untransposed.

    `metadata` goes to `minari.create_dataset_from_buffers`: `env`, `author`, `description` and so
    on. Without `env` or the spaces, they are the widest Boxes of the buffer's dtypes. Images are
    kept exactly, unless `jpeg_encoding=True`. A run that did not end is marked as truncated.
    Extras and durations become infos, as `from_minari` reads them, with zeros for the reset. A Text
    is written exactly, by default in a Text space of the printable ASCII characters.

    `data_format` is "hdf5", "arrow" or "parquet". Minari cannot hold a Ragged, a text with a NUL or
    a lone surrogate, a key with "/" or an unprintable character, a part that holds no numbers, or
    vector rewards in any format but HDF5.

    Raises ValueError if the id is malformed or taken, if the spaces do not match the buffer, or if
    the `data_format` could not give the steps back. Raises OSError if the disk is full. A call that
    fails leaves no dataset behind, and the buffer is never changed. A killed process leaves only a
    hidden ".partial" folder, which can be deleted.
    """
    buffer, forms = _memory_and_forms(buffer)
    try:
        parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise ValueError(
            f"dataset_id must be like 'name-v0' or 'namespace/name-v0', got {dataset_id!r}"
        ) from None
    if get_dataset_path(dataset_id).exists():
        raise ValueError(f"the dataset {dataset_id!r} already exists: choose another version")
    if not len(buffer):
        raise ValueError("the buffer is empty: add a step first")
    _require_storable(buffer, metadata.get("data_format"), with_extras=forms is None)
    own = {"observation_space": _space(buffer.obs_spec), "action_space": _space(buffer.action_spec)}
    runs = buffer.iter_episodes()
    if forms is not None:
        own, runs = forms.dataset_spaces(), map(forms.to_env, runs)
    arguments = {"jpeg_encoding": False, **(own if metadata.get("env") is None else {}), **metadata}
    with new_dataset(dataset_id, arguments) as storage:
        for name, space in own.items():
            _require_match(getattr(storage, name), space, name)
        write_episodes(storage, (_as_episode(run, storage) for run in runs))
    return minari.load_dataset(dataset_id, download=False)


def _memory_and_forms(buffer: Any) -> tuple[ReplayBuffer, Any]:
    """The ecore buffer that holds the steps, and SB3's Forms if the steps are in those."""
    if "ecore.integrations.sb3" in sys.modules:  # Otherwise no buffer can be SB3's.
        from ecore.integrations import sb3
        from ecore.integrations.sb3._forms import FORMS_OF

        if isinstance(buffer, sb3.ReplayBuffer):
            return buffer.memory, buffer._forms()
        if isinstance(buffer, ReplayBuffer):
            return buffer, FORMS_OF.get(buffer)
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(
            "buffer must be an ecore.ReplayBuffer or an ecore.integrations.sb3.ReplayBuffer, whose "
            f"extend_from takes one of SB3's own, got {type(buffer).__name__}"
        )
    return buffer, None


def _require_storable(buffer: ReplayBuffer, data_format: str | None, with_extras: bool) -> None:
    """Refuses what Minari would fail to write, or would write and then fail to read."""
    extras = buffer.extras_spec if with_extras else None
    if buffer.durations and isinstance(extras, dict) and extras.get("duration") is not None:
        raise ValueError("extras['duration'] and the steps' durations cannot both be an info")
    if buffer._config.reward is not None and data_format in ("arrow", "parquet"):
        raise ValueError(
            f"Minari's {data_format} format holds one reward a step, but this buffer has "
            f"{buffer._config.reward}: pass data_format='hdf5'"
        )
    for name, spec in {"obs": buffer.obs_spec, "action": buffer.action_spec}.items():
        _require_storable_spec(spec, name)
    if extras not in (None, {}):
        _require_storable_spec(extras, "extras")


def _require_storable_spec(spec: Any, name: str) -> None:
    if isinstance(spec, Ragged):
        raise ValueError(f"Minari has no space for arrays of any length, but {name} is {spec}")
    parts = dict(enumerate(spec)) if isinstance(spec, tuple) else spec
    if isinstance(parts, dict):
        parts = {key: part for key, part in parts.items() if part is not None}
    if parts == {} or 0 in getattr(spec, "shape", ()):
        raise ValueError(f"Minari cannot store {name}, which holds no numbers: leave it out")
    for key, part in parts.items() if isinstance(parts, dict) else ():
        if isinstance(spec, dict) and not _is_name(key):
            raise ValueError(f"Minari's keys must be printable names without '/', got {key!r}")
        _require_storable_spec(part, f"{name}[{key!r}]")


def _is_name(key: Any) -> bool:
    """HDF5 reads a key as a path, and ends it at a NUL."""
    return isinstance(key, str) and key.isprintable() and "/" not in key and key not in ("", ".")


def _space(spec: Any) -> spaces.Space[Any]:
    """The widest space that holds a declaration's values."""
    if isinstance(spec, dict):
        kept = [(key, _space(part)) for key, part in spec.items() if part is not None]
        return spaces.Dict(kept)
    if isinstance(spec, tuple):
        return spaces.Tuple(map(_space, spec))
    if isinstance(spec, Text):
        return spaces.Text(MAX_ENTRY_BYTES, min_length=0, charset=string.printable)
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


def _as_episode(run: dict[str, Any], storage: Any) -> EpisodeBuffer:
    run["truncated"][-1] |= not run["terminated"][-1]
    extras = run.get("extras", {})
    infos = dict(extras) if isinstance(extras, dict) else {"extras": extras}
    if "duration" in run:
        infos["duration"] = run["duration"]
    # Minari gives the reset an observation and an info, so each has one row more than steps.
    observations = map_leaves(
        lambda obs, next_obs: np.concatenate([obs, next_obs[-1:]]), run["obs"], run["next_obs"]
    )
    return EpisodeBuffer(
        observations=_in_space(observations, storage.observation_space, "obs"),
        actions=_in_space(run["action"], storage.action_space, "action"),
        rewards=run["reward"],
        terminations=run["terminated"],
        truncations=run["truncated"],
        infos=map_leaves(_as_info, infos),
    )


def _in_space(rows: Any, space: Any, name: str) -> Any:
    """The rows in the space's own dtypes, as Arrow needs them."""

    def converted(part: NDArray[Any], leaf: Any) -> Any:
        return _as_texts(part, name) if part.dtype == object else as_array(part, leaf.dtype, name)

    return map_leaves(converted, rows, space)


def _as_texts(rows: NDArray[Any], name: str) -> list[str]:
    if found := _UNSTORABLE_CHARACTER.search("".join(rows)):
        raise ValueError(
            f"Minari cannot store the character {found[0]!r}, which a text of {name} holds"
        )
    return list(rows)


def _as_info(rows: NDArray[Any]) -> Any:
    """Minari's Arrow storage can read scalars back only if they were given as a list."""
    if rows.dtype == object:
        return ["", *_as_texts(rows, "extras")]
    rows = np.concatenate([np.zeros_like(rows[:1]), rows])
    return list(rows) if rows.ndim == 1 else rows
