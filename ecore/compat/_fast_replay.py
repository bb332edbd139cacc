"""Buffers that take dicts of consecutive steps and give masked windows of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ecore import replay
from ecore._core.checks import as_flag, as_int
from ecore._core.convert import as_array, as_mapping, as_shaped
from ecore._core.options import fixed_options
from ecore._core.streams import Seed
from ecore._fields.nesting import map_leaves
from ecore.compat._replay_adapter import ReplayAdapter

Arrays = dict[str, Any]

_DTYPES = {
    **dict.fromkeys(("obs", "nobs", "act", "rew", "don"), np.dtype(np.float32)),
    "first": np.dtype(np.bool_),
    "ims": np.dtype(np.uint8),
    "reps": np.dtype(np.int32),
}
_STEP_FIELDS = (
    "obs.obs",
    "action",
    "reward",
    "next_obs.obs",
    "terminated",
)  # These have no images.
_NUMBERS = dict.fromkeys(("rew", "don", "first"), replay.Field(()))


def _converted(value: Any, key: str, name: str) -> Any:
    if key in ("obs", "nobs", "act") and isinstance(value, Mapping):
        return {part: _converted(x, key, f"{name}[{part!r}]") for part, x in value.items()}
    return as_array(value, _DTYPES[key], name)


def _shapes(value: Any) -> list[tuple[int, ...]]:
    """The shape of an array, or of each in a nested dict."""
    if isinstance(value, dict):
        return [shape for part in value.values() for shape in _shapes(part)]
    return [value.shape]


def _repeated(value: Any, field: Any, count: int) -> Any:
    """`count` rows of whatever holds one step of its field. The rest is left for the checks."""
    if isinstance(field, replay.Field) and isinstance(value, np.ndarray):
        return _repeated_array(value, field.shape, count)
    if isinstance(value, dict) and isinstance(field, Mapping):
        return {key: _repeated(part, field.get(key), count) for key, part in value.items()}
    return value


def _repeated_array(array: NDArray[Any], shape: tuple[int, ...], count: int) -> NDArray[Any]:
    wanted = (count, *shape)
    if array.shape == wanted or array.shape != (1,) * (array.ndim - len(shape)) + shape:
        return array
    return array.reshape(wanted) if count == 1 else np.broadcast_to(array.reshape(shape), wanted)


def _guessed_fields(steps: Arrays, count: int) -> Arrays:
    """The fields of the first data, which nothing has declared."""
    if all(shape[:1] == (count,) for shape in _shapes(steps)):
        batched = set(steps)
    elif count == 1:
        # A field of shape (1,) is a vector of one step, unless the observations have the axis too.
        has_axis = all(len(shape) > 1 and shape[0] == 1 for shape in _shapes(steps["obs"]))
        lengths = {key: {shape[:1] for shape in _shapes(steps[key])} for key in steps}
        batched = {key for key in steps if has_axis and lengths[key] == {(1,)}}
    else:
        # An array of another length could be one step or a mistake, so only numbers are repeated.
        batched = {key for key in steps if _shapes(steps[key]) != [()]}
    return {
        key: map_leaves(lambda x, skip=key in batched: replay.Field(x.shape[skip:]), value)
        for key, value in steps.items()
    }


@fixed_options(stored=["buffer_size", "visual_data", "stacked_frames", "ims_channels"])
class FastReplayBuffer(ReplayAdapter, kind="compat.FastReplayBuffer"):
    """A ring of `buffer_size` steps, given and returned as dicts of arrays.

    A step has float32 `obs`, `nobs`, `act`, `rew` and `don` (true termination only), and bool
    `first` (it opens an episode). With `visual_data` it also has uint8 `ims`, whose last axis holds
    two overlapping stacks of `stacked_frames * ims_channels` channels. `initial_data`, or else the
    first step, fixes the shapes; `initial_data` is not stored. `obs`, `nobs` and `act` may be dicts
    of arrays.

    Indices are ring positions; an unfilled one raises IndexError. A window's `mask` (float32) is 1
    up to its episode's end or the newest step, and from there it and every field are 0. An episode
    ends after a `don`, and before the next `first`.

    Args:
        buffer_size: The most steps.
        initial_data: An example of what `add` takes, which fixes the shapes and is not stored.
        visual_data: Whether steps have `ims`.
        stacked_frames: The frames in each of the two stacks.
        ims_channels: The channels of one frame.
        seed: Gives the buffer a random stream of its own. By default it follows NumPy's global one.
    """

    _EXTRAS: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        buffer_size: int,
        initial_data: Mapping[str, Any] | None = None,
        visual_data: bool = True,
        stacked_frames: int = 3,
        ims_channels: int = 3,
        *,
        seed: Seed = None,
    ) -> None:
        self.buffer_size = as_int(buffer_size, "buffer_size", 1)
        self.visual_data = as_flag(visual_data, "visual_data")
        self.stacked_frames = as_int(stacked_frames, "stacked_frames", 1)
        self.ims_channels = as_int(ims_channels, "ims_channels", 1)
        names = ("buffer_size", "visual_data", "stacked_frames", "ims_channels")
        super().__init__(self.buffer_size, seed, {name: getattr(self, name) for name in names})
        self._keys = ("obs", "nobs", "act", "rew", "don", "first", *self._EXTRAS)
        self._keys += ("ims",) * self.visual_data
        if initial_data is not None and as_mapping(initial_data) != {}:
            example = self._arrays(initial_data, [key for key in self._keys if key != "first"])
            lengths = {shape[:1] for shape in _shapes(example)}
            # If every array starts with an axis of length 1, that is the axis of steps.
            if np.array_equal(initial_data.get("n", 0), 1) and not lengths <= {(), (1,)}:
                example = self._broadcast(example, 1)
            batched = "n" in initial_data or (len(lengths) == 1 and lengths != {()})
            self._buffer = self._build(example, batched=batched)

    @property
    def index(self) -> int:
        """The position that the next step is written to."""
        return 0 if self._buffer is None else self._buffer._engine.next_position()

    @property
    def full(self) -> bool:
        """Whether the write position has wrapped round."""
        return len(self) == self.buffer_size

    def add(self, data: Mapping[str, Any]) -> None:
        """Stores `data["n"]` consecutive steps, each field with a leading axis of that length.

        A field that holds one step, with or without that axis, serves all of them. Until the shapes
        are fixed, that goes only for numbers, or for any field if `data["n"]` is 1. So a
        single true `first` makes every row open an episode.
        """
        if self._stored_as_given(data, batched=True):
            return
        steps = self._arrays(data, self._keys)
        if "n" not in data:
            raise ValueError("data must have 'n', its number of steps")
        count = as_int(data["n"], "data['n']")
        steps = self._broadcast(steps, count)
        for key, value in steps.items():
            if wrong := [shape for shape in _shapes(value) if shape[:1] != (count,)]:
                raise ValueError(f"data[{key!r}] must hold {count} steps, got shape {wrong[0]}")
        if count:
            self._write(
                lambda: self._build(steps, batched=True), lambda to: self._extend(to, steps)
            )

    def add_frame(self, data: Mapping[str, Any]) -> None:
        """Stores one step, whose fields have no leading axis."""
        if not self._stored_as_given(data, batched=False):
            self.add({"n": 1, **map_leaves(lambda x: x[None], self._arrays(data, self._keys))})

    def gather_indices(self, indices: Any) -> Arrays:
        """`obs`, `nobs`, `act`, `rew` and `don` of these positions, each (B, ...)."""
        with self._lock:
            return self._steps(self._read(self._handles_at(indices), _STEP_FIELDS))

    def get_random_batch(self, batch_size: int) -> Arrays:
        """As `gather_indices`, at uniformly drawn positions."""
        with self._lock:
            return self._steps(self._draw_batch(batch_size, fields=self._with_extras(_STEP_FIELDS)))

    def gather_n_steps_indices(self, indices: Any, n: int) -> Arrays:
        """The starting `obs` (and `ims`), and `nobses acts rews dones mask` (and `nimses`).

        The windows are (B, n, ...).
        """
        with self._lock:
            return self._windows(self._handles_at(indices), n)

    def get_n_steps_random_batch(self, batch_size: int, n: int) -> Arrays:
        """As `gather_n_steps_indices`, at uniformly drawn positions."""
        with self._lock:
            return self._windows(self._draw(batch_size, n), n)

    def gather_n_steps_actions(self, indices: Any, n: int) -> Arrays:
        """The windows' `acts` and `mask`, each (B, n, ...)."""
        with self._lock:
            return self._actions(self._handles_at(indices), n)

    def get_n_steps_random_actions_batch(self, batch_size: int, n: int) -> Arrays:
        """As `gather_n_steps_actions`, at uniformly drawn positions."""
        with self._lock:
            return self._actions(self._draw(batch_size, n), n)

    def gather_n_steps_indices_for_representations(self, indices: Any, n: int) -> Arrays:
        """`obs nobs act rew done ims nims` of the starts, and `acts nimses mask` of the windows."""
        batch = self.gather_n_steps_indices(indices, n)
        firsts = {"nobs": "nobses", "act": "acts", "rew": "rews", "done": "dones", "nims": "nimses"}
        windows = {key: batch[of] for key, of in firsts.items() if of in batch}
        batch |= map_leaves(lambda x: x[:, 0].copy(), windows)
        return {key: x for key, x in batch.items() if key not in ("nobses", "rews", "dones")}

    def _arrays(self, data: Mapping[str, Any], keys: Any) -> Arrays:
        if (parts := as_mapping(data)) is None:
            raise TypeError(f"data must be a dict, got {type(data).__name__}")
        if missing := [key for key in keys if key not in parts]:
            raise ValueError(f"data must have the keys {list(keys)}, but lacks {missing}")
        return {key: _converted(parts[key], key, f"data[{key!r}]") for key in keys}

    def _broadcast(self, steps: Arrays, count: int) -> Arrays:
        """Repeats the fields that hold a single step, as an assignment to NumPy arrays would."""
        if self._buffer is None:
            fields = _guessed_fields(steps, count)
        else:
            config = self._buffer._config  # The public attributes would copy it for every step.
            obs, extras = config.obs["obs"], config.extras or {}
            fields = {"obs": obs, "nobs": obs, "act": config.action, **extras}
            if self.visual_data:
                shape = (*config.obs["ims"].shape[:-1], *steps["ims"].shape[-1:])
                steps = steps | {"ims": _repeated_array(steps["ims"], shape, count)}
        repeated: Arrays = _repeated(steps, fields | _NUMBERS, count)
        return repeated

    def _build(self, example: Arrays, *, batched: bool) -> replay.ReplayBuffer:
        fields = map_leaves(lambda x: replay.Field(x.shape[batched:], x.dtype), example)
        obs: dict[str, replay.Field | replay.Frames] = {"obs": fields["obs"]}
        if self.visual_data:
            shape = self._stacks(example["ims"])[0].shape[batched:]
            obs["ims"] = replay.Frames(shape, stack=self.stacked_frames, axis=-1, compress=True)
        extras = {key: fields[key] for key in self._EXTRAS} or None
        return self._new_buffer(obs=obs, action=fields["act"], extras=extras)

    def _stacks(self, ims: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        channels = self.stacked_frames * self.ims_channels
        if ims.ndim < 2 or not channels <= ims.shape[-1] <= 2 * channels:
            raise ValueError(
                f"data['ims'] must hold two overlapping stacks of {channels} channels on its last "
                f"axis, got shape {ims.shape}"
            )
        return ims[..., :channels], ims[..., -channels:]

    def _arguments_of(self, steps: Mapping[str, Any]) -> tuple[tuple[Any, ...], Arrays | None]:
        """The buffer's obs, action, reward, next_obs and terminated, and then its extras."""
        obs, next_obs = {"obs": steps["obs"]}, {"obs": steps["nobs"]}
        if self.visual_data:
            obs["ims"], next_obs["ims"] = self._stacks(_converted(steps["ims"], "ims", "ims"))
        extras = {key: steps[key] for key in self._EXTRAS} if self._EXTRAS else None
        return (obs, steps["act"], steps["rew"], next_obs, steps["don"]), extras

    def _stored_as_given(self, data: Mapping[str, Any], batched: bool) -> bool:
        """Stores data that fits the fields as it is. Other data needs repeating, or is refused."""
        if (buffer := self._buffer) is None or type(data) is not dict:
            return False
        try:
            (obs, act, rew, nobs, don), extras = self._arguments_of(data)
            if batched:
                rows = buffer._converter.extend(
                    obs, act, rew, nobs, don, extras=extras, first=data["first"]
                )
                if rows.shape != (as_int(data["n"], "n"),):
                    return False
            else:
                rows = buffer._converter.lone_step(obs, act, rew, nobs, don, extras, data["first"])
        except (KeyError, TypeError, ValueError):
            return False
        with self._lock:
            buffer._store.store(rows)
        return True

    def _extend(self, buffer: replay.ReplayBuffer, steps: Arrays) -> None:
        (obs, act, rew, nobs, don), extras = self._arguments_of(steps)
        first = as_shaped(steps["first"], _DTYPES["first"], (len(steps["rew"]),), "data['first']")
        rows = buffer._converter.extend(obs, act, rew, nobs, don, extras=extras, first=first)
        buffer._store.store(rows)

    def _handles_at(self, indices: Any) -> NDArray[np.int64]:
        return np.atleast_1d(self._filled()._engine.handles_at(indices))

    def _draw(self, batch_size: int, n: int) -> Any:
        as_int(n, "n", 1)  # This comes first, so that a bad `n` leaves the random stream alone.
        return self._draw_batch(batch_size, fields=("handle",))["handle"]

    def _with_extras(self, fields: tuple[str, ...]) -> tuple[str, ...]:
        return (*fields, "extras") if self._EXTRAS else fields

    def _read(self, handles: Any, fields: tuple[str, ...], n: int | None = None) -> Arrays:
        return self._filled().get(handles, length=n, fields=self._with_extras(fields))

    def _steps(self, batch: Arrays) -> Arrays:
        return {
            "obs": batch["obs"]["obs"],
            "nobs": batch["next_obs"]["obs"],
            "act": batch["action"],
            "rew": batch["reward"],
            "don": batch["terminated"].astype(np.float32),
            **batch.get("extras", {}),
        }

    def _actions(self, handles: Any, n: int) -> Arrays:
        return self._masked_actions(self._read(handles, ("action", "valid"), as_int(n, "n", 1)))

    def _masked_actions(self, batch: Arrays) -> Arrays:
        mask = batch["valid"].astype(np.float32)
        return {"acts": batch["action"], "mask": mask, **batch.get("extras", {})}

    def _windows(self, handles: Any, n: int) -> Arrays:
        fields = ("action", "valid", "reward", "next_obs", "terminated")
        batch = self._read(handles, fields, as_int(n, "n", 1))
        return {
            **self._read(handles, ("obs",))["obs"],
            "nobses": batch["next_obs"]["obs"],
            "rews": batch["reward"],
            "dones": batch["terminated"].astype(np.float32),
            **self._masked_actions(batch),
            **({"nimses": batch["next_obs"]["ims"]} if self.visual_data else {}),
        }


class FiGARReplayBuffer(FastReplayBuffer, kind="compat.FiGARReplayBuffer"):
    """A FastReplayBuffer without images, whose steps also have int32 `reps`.

    Every result has `reps`: (B, ...) with single steps, and (B, n, ...) with windows.

    Args:
        buffer_size: The most steps.
        initial_data: An example of what `add` takes, which fixes the shapes and is not stored.
        seed: Gives the buffer a random stream of its own. By default it follows NumPy's global one.
    """

    _EXTRAS = ("reps",)

    def __init__(
        self,
        buffer_size: int,
        initial_data: Mapping[str, Any] | None = None,
        *,
        seed: Seed = None,
    ) -> None:
        super().__init__(buffer_size, initial_data, visual_data=False, seed=seed)
        self._arguments = {"buffer_size": self.buffer_size}
