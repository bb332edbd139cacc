"""ReplayBuffer: an ecore buffer with the calls that TorchRL makes on its own."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from tensordict import NestedKey, TensorDict, TensorDictBase

from ecore import replay
from ecore._core.checks import as_int
from ecore._core.convert import as_numbers
from ecore._core.locks import Lock
from ecore._core.streams import Seed
from ecore._persistent import load
from ecore.integrations.torchrl._keys import Keys
from ecore.integrations.torchrl._steps import (
    HOW_TO_ORDER,
    INDEX,
    STEPS,
    WEIGHT,
    Key,
    Steps,
    rows_differ,
)
from ecore.integrations.torchrl._streams import Trajectories, plan_streams

_FILE = "buffer.ecore"
_FEWEST_STREAMS = 1024
_STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "extras")


class ReplayBuffer:
    """Takes and gives TensorDicts, and goes where TorchRL takes a `TensorDictReplayBuffer`.

    The first steps settle the keys, shapes and dtypes. Batches have those keys, all three end flags
    under "next", and "index", which holds handles. With priorities they have "priority_weight",
    and with windows "steps_to_next_obs". TorchRL's losses read both.

    Keys may be nested. Each observation is stored once, uint8 images are compressed, and rewards
    are stored as float32. A trainer's checkpoints hold the buffer.

    Args:
        capacity: The most steps, over all environments together.
        batch_size: The steps in a batch, for iteration and for calls to `sample` that give none.
        sampler: `ecore.Uniform()` by default, or `ecore.Prioritized()`.
        n_step: The most steps in a window. Everything under "next" comes from its last step, but
            for the rewards, which are its discounted sums.
        gamma: The discount, which `n_step` needs. Give the loss the same.
        slice_len: Batches are then (batch_size / slice_len, slice_len), and each row is an unbroken
            stretch of one episode. Its flags stay as stored, so its last step is not marked as
            truncated.
        priority_key: Where a loss leaves its errors.
        reward_keys: The rewards' keys under "next". By default, all that end in "reward".
        num_envs: The environments of all collectors together. There is room for twice as many
            trajectories in progress, or twice those in the first steps, and always for 1,024.
            Beyond that, the one that was longest unheard of counts as abandoned. Until then, each
            unfinished one keeps its last image uncompressed.
        device: Where batches are put.
        directory: Keeps the steps in scratch files there.
        seed: Gives the buffer a random stream of its own. By default it draws from torch's global
            one, as TorchRL's buffer does.
    """

    #: TorchRL's collectors read this, and call `share` before they start other processes.
    shared = False

    def __init__(
        self,
        capacity: int,
        *,
        batch_size: int | None = None,
        sampler: replay.Uniform | replay.Prioritized | None = None,
        n_step: int = 1,
        gamma: float | None = None,
        slice_len: int | None = None,
        priority_key: NestedKey = "td_error",
        reward_keys: Sequence[NestedKey] | None = None,
        num_envs: int | None = None,
        device: torch.device | str = "cpu",
        directory: str | os.PathLike[str] | None = None,
        seed: Seed = None,
    ) -> None:
        if not isinstance(sampler, replay.Uniform | replay.Prioritized | None):
            raise TypeError(
                f"sampler must be an ecore.Uniform or Prioritized, got {sampler!r}. For a "
                "SliceSampler, pass slice_len="
            )
        # Until the first steps come, this one stands in: it checks the options, and is empty.
        self._memory = memory = replay.ReplayBuffer(
            capacity, obs={}, action={}, sampler=sampler, n_step=n_step, gamma=gamma,
            directory=directory, seed=seed,
        )  # fmt: skip
        self._options = {
            name: getattr(memory, name)
            for name in ("capacity", "sampler", "n_step", "gamma", "directory")
        }
        self._slice_len = None if slice_len is None else as_int(slice_len, "slice_len", 1, capacity)
        if slice_len is not None and memory.n_step > 1:
            raise ValueError("slice_len does not combine with n_step: a slice has one-step rewards")
        self._batch_size = None if batch_size is None else self._checked_size(batch_size)
        self._num_envs = None if num_envs is None else as_int(num_envs, "num_envs", 1, 2**20 - 1)
        self._priority_key = _as_key(priority_key)
        if isinstance(reward_keys, str):
            reward_keys = [reward_keys]
        self._reward_keys = None if reward_keys is None else [*map(_as_key, reward_keys)]
        self._device = torch.device(device)
        self._follows_torch = seed is None
        self._keys: Keys | None = None
        self._trajectories = _no_trajectories(memory)
        self._write_count = 0
        self._lock = Lock()

    def extend(self, data: TensorDictBase) -> torch.Tensor:
        """Stores steps, and returns their int64 handles in the shape of `data`.

        Time is the axis named "time", or else the last, and any others are environments. Steps are
        joined by ("collector", "traj_ids") where there are any, so a batch may be flattened, and
        workers may take turns. Padding that ("collector", "mask") marks is skipped, and gives -1.
        Under `Prioritized`, steps that have `priority_key` start with that priority.

        Keys at the root that the first steps lacked are not stored. Raises ValueError for any other
        difference in keys, and, with `n_step` or `slice_len`, for steps that are out of order,
        whose environments cannot be told apart, or that take turns with more than `num_envs` has
        room for. A refused batch changes nothing.
        """
        return self._write(Steps(data, has_time=True))

    def add(self, data: TensorDictBase) -> torch.Tensor:
        """As `extend`, for one step of each environment: `data` has no time axis."""
        return self._write(Steps(data, has_time=False))

    def _write(self, steps: Steps) -> torch.Tensor:
        handles = np.full(steps.count, -1)
        if len(steps.order):
            with self._lock:
                self._store(steps, handles)
        return torch.from_numpy(handles.reshape(steps.shape))

    def _store(self, steps: Steps, handles: NDArray[np.int64]) -> None:
        keys = self._keys or Keys.of(steps, self._reward_keys)
        keys.require_same(steps)
        self._require_single_steps(keys)
        if self.n_step > 1 or self._slice_len:
            steps.require_time_order(keys.obs)
            if self._trajectories.displaced:
                self._refuse_return_of_displaced(keys, steps)
        memory = self._memory if self._keys else self._new_memory(keys, steps)
        trajectories = self._trajectories if self._keys else _no_trajectories(memory)
        plan = plan_streams(steps, trajectories.in_progress, memory.num_envs - 1)

        priorities = None
        if self._is_prioritized and self._priority_key in steps.arrays:
            priorities = _largest_of_each(steps.arrays[self._priority_key], steps.count)
        converted = [  # Every block is checked before any is stored.
            memory._converter.extend(
                **keys.arguments(steps, rows),
                env_ids=streams,
                priority=None if priorities is None else priorities[rows],
            )
            for rows, streams in plan.blocks
        ]
        try:
            for rows in converted:
                memory._store.check(rows)
        except ValueError as error:
            raise _in_torchrl_s_terms(error) from None
        if plan.begun:
            memory.end_episodes(plan.begun)
        stored = [memory._store.store_checked(rows) for rows in converted]
        for block, own in zip(plan.blocks, stored, strict=True):
            handles[block.rows] = own
        trajectories.carry_out(plan, stored, memory)
        self._memory, self._keys, self._trajectories = memory, keys, trajectories
        self._write_count += len(steps.order)

    def _refuse_return_of_displaced(self, keys: Keys, steps: Steps) -> None:
        """Such a trajectory could not be joined to its stored steps."""
        handles, rows = self._trajectories.returning(steps, self._memory)
        if not handles:
            return
        # An id alone proves nothing, since a new collector counts from 0 again.
        last = Steps(self[handles], has_time=False).arrays
        cuts = [rows_differ(last[("next", *key)], steps.arrays[key][rows]) for key in keys.obs]
        if not np.any(cuts, axis=0).all():
            raise ValueError(
                f"more than {self._memory.num_envs - 1:,} trajectories take turns, which would cut "
                "their windows and slices short: make the buffer with num_envs= set to the "
                "environments of all collectors together. To keep the steps, use new.extend(old[:])"
            )

    def _require_single_steps(self, keys: Keys | None) -> None:
        if self.n_step > 1 and keys is not None and (STEPS,) in keys.leaves:
            raise ValueError(
                f"these steps have {STEPS!r}, so their rewards are sums already: leave out either "
                "MultiStep or n_step"
            )

    def _new_memory(self, keys: Keys, steps: Steps) -> replay.ReplayBuffer:
        expected = max(self._num_envs or 0, len(steps.bounds) - 1)
        streams = min(max(_FEWEST_STREAMS, 2 * expected), 2**20 - 1)
        return replay.ReplayBuffer(
            **keys.declaration(steps),
            **self._options,
            num_envs=streams + 1,
            autoreset="disabled",  # TorchRL gives true next observations, and no reset rows.
            seed=self._memory._stream.seed,
        )

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """Draws a TensorDict of `batch_size` steps.

        With `return_info`, a dict of its "index" and any "priority_weight" comes beside it. Raises
        ValueError if there is nothing to draw.
        """
        size = self._batch_size if batch_size is None else self._checked_size(batch_size)
        if size is None:
            raise ValueError("batch_size must be given, to sample or to the constructor")
        with self._lock:
            self._require_steps()
            if self._follows_torch:
                torch.from_numpy(self._memory._stream.words.view(np.int64)).random_()
            try:
                data = self._slices(size) if self._slice_len else self._windows(size)
            except ValueError as error:
                raise _in_torchrl_s_terms(error) from None
        if return_info:
            return data, {key: data[key] for key in (INDEX, *[WEIGHT] * self._is_prioritized)}
        return data

    def _windows(self, size: int) -> TensorDict:
        keys, n_step = self._require_steps(), self.n_step
        fields = (*_STEP_FIELDS, "handle", "weight", "steps")
        batch = self._memory.sample(size, n_step=n_step, gamma=self.gamma, fields=fields)
        more: dict[Key, NDArray[Any]] = {(INDEX,): batch["handle"]}
        if self._is_prioritized:
            more[WEIGHT,] = batch["weight"]
        if n_step > 1:
            # The value estimators view this in the reward's shape.
            shape = keys.leaves[keys.rewards[0]][0]
            more[STEPS,] = np.multiply.outer(batch["steps"], np.ones(shape, np.int64))
            if keys.outcomes:
                names = [f"extras.{name}" for name in keys.outcomes]
                windows = self._memory.get(batch["handle"], length=n_step, fields=names)
                for name, array in windows["extras"].items():
                    batch["extras"][name] = array[np.arange(size), batch["steps"] - 1]
        return keys.tensordict(batch, more, self._device)

    def _slices(self, size: int) -> TensorDict:
        keys, length = self._require_steps(), self._slice_len or 1
        fields = (*_STEP_FIELDS, "step_handle", "weight")
        batch = self._memory.sample_sequences(size // length, length, full=True, fields=fields)
        more: dict[Key, NDArray[Any]] = {(INDEX,): batch["step_handle"]}
        if self._is_prioritized:
            more[WEIGHT,] = batch["weight"][:, None].repeat(length, axis=1)
        data = keys.tensordict(batch, more, self._device)
        data.names = [None, "time"]
        return data

    def __iter__(self) -> Iterator[TensorDict]:
        """Yields batches for ever."""
        while True:
            yield self.sample()

    def __getitem__(self, index: slice | ArrayLike) -> TensorDict:
        """Single steps: by the handles of "index", or a slice of all that are stored, oldest first.

        Raises IndexError for a step that is no longer stored.
        """
        with self._lock:
            keys = self._require_steps()
            handles = self._handles_by_age(index) if isinstance(index, slice) else index
            batch = self._memory.get(handles, n_step=1, fields=(*_STEP_FIELDS, "handle"))
        return keys.tensordict(batch, {(INDEX,): batch["handle"]}, self._device)

    def _handles_by_age(self, ages: slice) -> Any:
        engine, size = self._memory._engine, len(self)
        positions = engine.next_position() - size + np.arange(*ages.indices(size))
        return engine.handles_at(positions % self._memory.capacity)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets a batch's priorities from the errors that a loss has left in it.

        Of several errors for one step, the largest counts. Under `Uniform` it does nothing.
        """
        if not self._is_prioritized:
            return
        if (errors := data.get(self._priority_key, None)) is None:
            raise KeyError(
                f"the batch has no {self._priority_key}: call the loss on it first, or name the "
                "key of its errors with priority_key="
            )
        handles = data[INDEX].flatten()
        self.update_priority(handles, _largest_of_each(as_numbers(errors, "errors"), len(handles)))

    def update_priority(self, index: ArrayLike, priority: Any) -> None:
        """Sets the priorities of these handles, and skips the steps that have gone since."""
        self._memory.update_priorities(index, priority)

    def empty(self, empty_write_count: bool = True) -> None:
        """Forgets every step. The keys stay settled."""
        with self._lock:
            self._memory.clear()
            self._trajectories = _no_trajectories(self._memory)
            if empty_write_count:
                self._write_count = 0

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Writes the whole state into a folder, as one file that is replaced in one step."""
        Path(path).mkdir(parents=True, exist_ok=True)
        self._save(Path(path, _FILE))

    def _save(self, file: Path | io.BytesIO) -> None:
        with self._lock:
            keys = self._keys and dict(vars(self._keys))
            # A memory's file keeps the plain attributes that were added to it.
            vars(self._memory)["torchrl"] = keys, vars(self._trajectories), self._write_count
            self._memory.save(file)

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Takes its steps, priorities and random stream from a folder that `dumps` wrote.

        The other options stay this buffer's own. Raises ValueError, and changes nothing, if the
        capacity or the sampler differs, if the saved buffer has no room for `num_envs`, or if
        `n_step` would sum rewards that are sums already.
        """
        self._load(Path(path, _FILE))

    def _load(self, file: Path | io.BytesIO) -> None:
        memory = load(file, directory=self._options["directory"])
        for name in ("capacity", "sampler"):
            if (saved := getattr(memory, name)) != self._options[name]:
                raise ValueError(
                    f"the saved buffer's {name} is {saved!r}, but this one's is "
                    f"{self._options[name]!r}: make it with the same"
                )
        form, trajectories, write_count = vars(memory).pop("torchrl")
        keys = form and Keys(**form)
        self._require_single_steps(keys)
        if keys and (self._num_envs or 0) >= memory.num_envs:
            raise ValueError(
                f"the saved buffer has room for {memory.num_envs - 1:,} trajectories, but this "
                f"one's num_envs is {self._num_envs:,}: load it into one that has no num_envs, "
                "and use new.extend(old[:])"
            )
        with self._lock:
            if not memory._stream.seeded:
                memory._stream.take_over(self._memory._stream)
            self._memory, self._keys = memory, keys
            self._trajectories, self._write_count = Trajectories(**trajectories), write_count

    # TorchRL's Checkpoint calls these, and so saves a large buffer without a copy in memory.
    dump = save = dumps
    load = loads

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The bytes that `dumps` writes, as a tensor, so that `torch.load` accepts them."""
        self._save(file := io.BytesIO())
        return {"file": torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """As `loads`, from what `state_dict` gave."""
        self._load(io.BytesIO(state_dict["file"].numpy(force=True).data))

    def share(self, shared: bool = True) -> NoReturn:
        """Raises RuntimeError, since another process would fill a copy that nobody samples."""
        raise RuntimeError(
            "an ecore buffer lives in one process: make a collector with several processes without "
            "replay_buffer=, and pass the batches that it yields to extend"
        )

    def __len__(self) -> int:
        return len(self._memory)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"ReplayBuffer({len(self):,} steps, {options})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=Lock())

    @property
    def batch_size(self) -> int | None:
        """The constructor's batch size."""
        return self._batch_size

    @property
    def sampler(self) -> Any:
        """The `ecore.Uniform` or `ecore.Prioritized`."""
        return self._options["sampler"]

    @property
    def n_step(self) -> Any:
        """The most steps in a window."""
        return self._options["n_step"]

    @property
    def gamma(self) -> Any:
        """The discount within a window."""
        return self._options["gamma"]

    @property
    def write_count(self) -> int:
        """How many steps it has taken so far, evicted ones included."""
        return self._write_count

    @property
    def nbytes(self) -> int:
        """The bytes committed so far."""
        return self._memory.nbytes

    @property
    def storage(self) -> SimpleNamespace:
        """Has only the batches' `device`, which is all that collectors and trainers read of it."""
        return SimpleNamespace(device=self._device)

    _storage = storage

    @property
    def _is_prioritized(self) -> bool:
        return isinstance(self.sampler, replay.Prioritized)

    def _require_steps(self) -> Keys:
        if self._keys is None:
            raise ValueError("the buffer is empty: add steps first")
        return self._keys

    def _checked_size(self, batch_size: int) -> int:
        size = as_int(batch_size, "batch_size", 1, None)
        if size % (self._slice_len or 1):
            raise ValueError(
                f"batch_size counts steps, so it must be a multiple of slice_len="
                f"{self._slice_len}, got {size}"
            )
        return size


def _no_trajectories(memory: replay.ReplayBuffer) -> Trajectories:
    return Trajectories(np.full(memory.num_envs or 1, -1))


def _as_key(key: NestedKey) -> Key:
    return (key,) if isinstance(key, str) else tuple(name for part in key for name in _as_key(part))


def _largest_of_each(errors: NDArray[Any], count: int) -> Any:
    return errors.reshape(count, -1).max(axis=1)


def _in_torchrl_s_terms(error: ValueError) -> ValueError:
    """The memory's advice on mixed streams names arguments that this class does not have."""
    if "share one stream" not in str(error):
        return error
    return ValueError(
        "several environments seem to take turns as one, which would cut their windows and slices "
        f"short. {HOW_TO_ORDER}, which must differ between collectors"
    )
