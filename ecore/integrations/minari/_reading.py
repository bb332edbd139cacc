"""Fills a replay buffer from a Minari dataset, one episode at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import minari
import numpy as np

from ecore._fields import Text
from ecore._fields.nesting import map_leaves
from ecore.replay import ReplayBuffer


def from_minari(
    dataset: minari.MinariDataset | str, capacity: int | None = None, **options: Any
) -> ReplayBuffer:
    """A buffer that holds a dataset's steps. `dataset` may be the id of a local one.

    `capacity` defaults to the number of steps. A larger one leaves room for online training, and a
    smaller one keeps the last steps. `options` are as for `ReplayBuffer.for_env`, so uint8 images
    become compressed Frames. With `demonstrations` the steps are pinned, and with `num_envs` the
    episodes go to the environments in turn. A dict of `extras` is read from the infos of the same
    keys, other extras from "extras", and with `durations` the durations from "duration", or 1
    without it. Rewards round to float32.

    Nothing is downloaded: an id that is not on this machine raises FileNotFoundError. A dataset
    that is damaged, or does not match its spaces, raises ValueError, which names the episode.
    """
    if isinstance(dataset, str):
        dataset = _load(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or the id of one, got {dataset!r}")
    name = f"the Minari dataset {dataset.id!r}"
    with _blaming(name):
        steps = dataset.total_steps
    capacity = max(steps, 1) if capacity is None else capacity
    buffer = ReplayBuffer.for_env(dataset, capacity, **options)  # It has an environment's spaces.
    pinned = buffer.demonstrations is not None
    _require_room(buffer, steps, pinned)

    episodes, count = dataset.iterate_episodes(), 0
    for turn, index in enumerate(dataset.episode_indices):
        env = None if buffer.num_envs is None else turn % buffer.num_envs
        where = f"episode {index} of {name}"
        with _blaming(where):
            arguments = _arguments(next(episodes), buffer)
        try:
            buffer.extend(**arguments, env_ids=env, pinned=pinned)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where} cannot be stored: {error}") from error
        # An episode may end without a flag, and the next may start from the same observation.
        buffer.end_episodes(env)
        count += len(arguments["reward"])
    if count != steps:
        raise ValueError(f"{name} should have {steps:,} steps, but its episodes have {count:,}")
    return buffer


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Minari, and the libraries below it, raise many types at a damaged dataset."""
    try:
        yield
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise ValueError(f"{what} cannot be read: {cause}") from error


def _load(dataset_id: str) -> minari.MinariDataset:
    with _blaming(f"the Minari dataset {dataset_id!r}"), contextlib.suppress(FileNotFoundError):
        return minari.load_dataset(dataset_id, download=False)
    raise FileNotFoundError(
        f"the Minari dataset {dataset_id!r} is not on this machine: "
        f"fetch it with minari.download_dataset({dataset_id!r})"
    )


def _require_room(buffer: ReplayBuffer, steps: int, pinned: bool) -> None:
    if pinned and steps > buffer.capacity:
        raise ValueError(
            f"capacity must be at least {steps:,}, as demonstrations pins all of the dataset's "
            f"steps, got {buffer.capacity:,}"
        )
    limit = buffer.insert_limit
    if limit is not None and not pinned and limit.head_start < steps:
        raise ValueError(
            f"the insert limit's head_start must be at least {steps:,}, as nothing samples while "
            f"the dataset is read, got {limit.head_start:,}"
        )


def _arguments(episode: minari.EpisodeData, buffer: ReplayBuffer) -> dict[str, Any]:
    """`extend`'s arguments for an episode."""
    length = len(episode.rewards)

    def require_length(rows: Any, name: str, expected: int) -> None:
        if len(rows) != expected:
            raise ValueError(f"its {length} rewards need {expected} {name}, got {len(rows)}")

    size = math.prod(np.shape(episode.rewards)[1:])
    if size > 1 and buffer._config.reward is None:
        raise ValueError(f"each step has {size} rewards: pass reward=ecore.Field(({size},))")
    # `extend` would spread a lone action or flag over all the steps.
    map_leaves(lambda rows: require_length(rows, "observations", length + 1), episode.observations)
    map_leaves(lambda rows: require_length(rows, "actions", length), episode.actions)
    require_length(episode.terminations, "terminations", length)
    require_length(episode.truncations, "truncations", length)
    arguments = {
        "obs": map_leaves(lambda rows: rows[:-1], episode.observations),
        "action": episode.actions,
        "reward": episode.rewards,
        "next_obs": map_leaves(lambda rows: rows[1:], episode.observations),
        "terminated": episode.terminations,
        "truncated": episode.truncations,
    }
    infos, extras = episode.infos or {}, buffer.extras_spec
    if extras is not None:
        wanted = extras if isinstance(extras, dict) else {"extras": extras}
        found = _from_infos(wanted, infos, "infos", length)
        arguments["extras"] = found if isinstance(extras, dict) else found["extras"]
    if buffer.durations and "duration" in infos:
        arguments["duration"] = _from_infos(None, infos["duration"], "infos['duration']", length)
    return arguments


def _from_infos(spec: Any, infos: Any, name: str, length: int) -> Any:
    """The part of the infos that a declaration names, with one row for each step."""
    if isinstance(spec, tuple):
        if isinstance(infos, Mapping):  # HDF5 and Arrow files each give a tuple back as a dict.
            prefix = "_index_" if "_index_0" in infos else ""
            infos = [infos[f"{prefix}{i}"] for i in range(len(infos))]
        parts = enumerate(zip(spec, infos, strict=True))
        return tuple(_from_infos(one, rows, f"{name}[{i}]", length) for i, (one, rows) in parts)
    if isinstance(spec, dict):
        wanted = {key: part for key, part in spec.items() if part is not None}
        present = list(infos) if isinstance(infos, Mapping) else []
        if missing := [key for key in wanted if key not in present]:
            raise ValueError(f"extras needs {name}[{missing[0]!r}], but the keys are {present}")
        return {
            k: _from_infos(one, infos[k], f"{name}[{k!r}]", length) for k, one in wanted.items()
        }
    rows = np.asarray(infos)
    if isinstance(spec, Text):  # HDF5 gives an info's texts back as bytes.
        texts = [text.decode() if isinstance(text, bytes) else text for text in infos]
        rows = np.array(texts, object)
    if rows.shape[:1] not in ((length,), (length + 1,)):
        raise ValueError(f"{name} must have {length} or {length + 1} rows, got {rows.shape}")
    return rows[len(rows) - length :]  # A row more is the reset's, which belongs to no step.
