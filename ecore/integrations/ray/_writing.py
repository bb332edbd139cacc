"""Checks steps where they are collected, and sends each to its stream's shard.

Environment e is stream e div n of shard e mod n.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._convert import as_array, as_indices, as_shaped
from ecore._options import as_int
from ecore.integrations.ray._replay_shard import Maxima, Steps, take
from ecore.integrations.ray._shards import ShardError, Shards
from ecore.replay import Field, ReplayBuffer, WholeEpisodes
from ecore.replay._config import Config
from ecore.replay._infos import final_observation, frame_numbers
from ecore.replay._leaves import map_leaves

_FLAG, _FLOAT, _PRIORITY, _CLOCK = (Field((), t) for t in ("bool", "float32", "float64", "int64"))


def cleaned(spec: Any, value: Any, lead: tuple[int, ...]) -> Any:
    """Copies of a valid value's arrays, in their declared dtypes and with these leading axes."""

    def clean(leaf: Any, given: Any) -> Any:
        array = as_array(given, leaf.dtype, "a step")
        if array.ndim == 0 and not leaf.shape:
            return np.full(lead, array)
        return as_shaped(array, leaf.dtype, lead + leaf.shape, "a step").copy()

    return map_leaves(clean, spec, value)


class StepReader:
    """Turns the arguments of `add` and `extend` into `Steps`.

    A local buffer of one step sees each call first. So a bad call gets the local buffer's error,
    and no shard stores a part of it.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._options: dict[str, Any] = config.options()
        self._options.update(n_step=1, hindsight=None)
        del self._options["capacity"]
        if config.admission:
            self._options["admission"] = WholeEpisodes()  # Users' functions run on the shards only.
        self.checker = ReplayBuffer(1, **self._options)
        self._specs = {
            **dict.fromkeys(("obs", "next_obs"), config.obs),
            **dict.fromkeys(("reward", "duration", "bootstrap"), _FLOAT),
            **dict.fromkeys(("terminated", "truncated", "episode_end"), _FLAG),
            "action": config.action,
            "extras": config.extras,
            "priority": _PRIORITY,
        }

    def read(self, method: str, *arguments: Any, **options: Any) -> tuple[Steps, tuple[int, ...]]:
        """Returns the steps, and the shape of their handles."""
        names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
        checker = self.checker
        if options.get("pinned"):  # They are never evicted, so they need room.
            given = dict(zip(names, arguments, strict=False)) | options
            rows = as_array(given.get("reward"), _FLOAT.dtype, "reward").size
            checker = ReplayBuffer(rows + 1, **self._options)
        shape = np.shape(getattr(checker, method)(*arguments, **options))

        given = {"truncated": False} | dict(zip(names, arguments, strict=False)) | options
        env_ids = self.env_ids(given.get("env_ids"))
        lead = (shape[0] if method == "extend" else 1, len(env_ids))
        specs = self._specs
        if isinstance(given.get("priority"), Mapping):
            specs = specs | {"priority": dict.fromkeys(given["priority"], _PRIORITY)}
        specs = {name: spec for name, spec in specs.items() if given.get(name) is not None}
        arrays = cleaned(specs, given, lead)

        resets = method == "add" and self._config.autoreset in ("next_step", "same_step")
        if resets and given.get("info") is not None:
            arrays["info"] = self._needed_info(given["info"], arrays, has_env_axis=bool(shape))
        real = not resets and "episode_end" not in arrays
        return Steps(arrays, env_ids, bool(given.get("pinned")), real), shape

    def env_ids(self, given: Any) -> NDArray[np.int64]:
        count = self._config.num_envs or 1
        return np.arange(count) if given is None else as_indices(given, count, "env_ids")[0].copy()

    def _needed_info(self, info: Any, arrays: dict[str, Any], has_env_axis: bool) -> dict[str, Any]:
        """What autoreset reads from an `info`, as dense arrays."""
        needed = {}
        if (clock := frame_numbers(info)) is not None:
            needed["episode_frame_number"] = cleaned(_CLOCK, clock, arrays["reward"].shape)
        ended = arrays.get("episode_end", arrays["terminated"] | arrays["truncated"])[0]
        if self._config.autoreset == "same_step" and ended.any():
            finals = needed["final_obs"] = map_leaves(np.copy, arrays["next_obs"])
            for row in np.flatnonzero(ended).tolist():
                # The checker has seen that only a lost life comes without one.
                with contextlib.suppress(ValueError):
                    final = final_observation(info, row if has_env_axis else None, len(ended))
                    final = cleaned(self._config.obs, final, (1,))
                    map_leaves(np.copyto, take(finals, np.s_[:, row]), final)
        return needed


def split(steps: Steps, count: int) -> dict[int, Steps]:
    """Each shard's part of the steps."""
    owners = steps.env_ids % count
    return {
        shard: steps._replace(
            arrays=take(steps.arrays, np.s_[:, owners == shard]),
            env_ids=steps.env_ids[owners == shard] // count,
        )
        for shard in np.unique(owners).tolist()
    }


def share_maxima(shards: Shards, reported: Iterable[Maxima]) -> None:
    """Tells every shard of a new largest priority, which new steps get wherever they land."""
    largest: Maxima = {}
    for channel, priority in itertools.chain.from_iterable(each.items() for each in reported):
        largest[channel] = max(priority, largest.get(channel, 0))
    if largest and len(shards) > 1:
        # A dead shard must not fail a call that did not need it. It catches up when restored.
        shards.call_living("adopt", largest)


def _kind(steps: Steps) -> object:
    """Steps of one kind can be joined in time."""
    names = [
        (name, *part) if isinstance(part, dict) else name for name, part in steps.arrays.items()
    ]
    return steps.env_ids.tolist(), steps.pinned, steps.real, names


class ShardWriter:
    """Adds steps without waiting for the shards. `ShardedReplayBuffer.writer` makes one.

    Each call is checked and copied at once. Leaving the `with` block, or `flush`, stores the rest.
    A `ShardError` may be for an earlier call: the steps on their way to that shard are lost.
    """

    _queued = 0

    def __init__(self, shards: Shards, config: Config, batch_size: int, max_pending: int) -> None:
        self._batch_size = as_int(batch_size, "batch_size", 1)
        self._max_pending = as_int(max_pending, "max_pending", 1)
        self._shards, self._reader = shards, StepReader(config)
        self._queue: list[Steps] = []
        self._pending: list[collections.deque[Any]] = [
            collections.deque() for _ in range(len(shards))
        ]
        self._lock = threading.RLock()

    def add(self, *arguments: Any, **options: Any) -> None:
        """As the buffer's `add`, but returns no handles."""
        self._put(self._reader.read("add", *arguments, **options)[0])

    def extend(self, *arguments: Any, **options: Any) -> None:
        """As the buffer's `extend`, but returns no handles."""
        self._put(self._reader.read("extend", *arguments, **options)[0])

    def flush(self) -> None:
        """Returns once every step added so far is stored."""
        with self._lock:
            self._send()
            self._wait_until(0)

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()

    def __del__(self) -> None:
        # It cannot send them now: calling Ray from a finaliser may deadlock.
        if self._queued:
            message = f"a ShardWriter was dropped with {self._queued} steps unsent: flush() it"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _put(self, steps: Steps) -> None:
        with self._lock:
            self._queue.append(steps)
            self._queued += max(1, steps.arrays["reward"].size)
            if self._queued >= self._batch_size:
                self._send()

    def _send(self) -> None:
        self._wait_until(self._max_pending - 1)
        queue, self._queue, self._queued = self._queue, [], 0
        messages = collections.defaultdict(list)
        for _, group in itertools.groupby(queue, _kind):
            run = list(group)
            joined = map_leaves(lambda *parts: np.concatenate(parts), *(s.arrays for s in run))
            for shard, part in split(run[0]._replace(arrays=joined), len(self._shards)).items():
                messages[shard].append(part)
        for shard, batches in messages.items():
            self._pending[shard].append(self._shards.submit(shard, "write", batches))

    def _wait_until(self, most_pending: int) -> None:
        for shard, pending in enumerate(self._pending):
            while len(pending) > most_pending:
                try:
                    _, maxima = self._shards.result(shard, pending.popleft())
                except ShardError:
                    pending.clear()
                    raise
                share_maxima(self._shards, [maxima])
