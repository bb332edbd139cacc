"""DeviceReplayBuffer: the host buffer's calls, on tensors that never leave their device."""

from __future__ import annotations

import contextlib
import math
import multiprocessing.context
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ecore._core.attributes import KeepsAttributes
from ecore._core.checks import as_float, as_int, require_fit
from ecore._core.forks import call_in_forked_children
from ecore._core.options import fixed_options
from ecore._core.public import public_in
from ecore._core.streams import Seed, random_state
from ecore._fields import Field, Frames
from ecore._fields.declaring import as_spec
from ecore._fields.nesting import map_leaves, reshaped
from ecore._persistent.state import FORMAT_VERSION
from ecore.integrations.torch._device import episodes
from ecore.integrations.torch._device.aliases import AliasWatch
from ecore.integrations.torch._device.batches import Batch, Reader
from ecore.integrations.torch._device.draws import Priorities, random_fractions
from ecore.integrations.torch._device.faults import Faults
from ecore.integrations.torch._device.inputs import Declared, Inputs, Leaf, environments, shape_of
from ecore.integrations.torch._device.rings import Rings
from ecore.replay import LinearSchedule, Prioritized, Uniform
from ecore.replay._config import Config
from ecore.replay._gymnasium.environments import env_options

_REWARD = Leaf("reward", torch.float32)
_TERMINATED = Leaf("terminated", torch.bool, broadcast=True)
_TRUNCATED = Leaf("truncated", torch.bool, broadcast=True)
_EPISODE_END = Leaf("episode_end", torch.bool, broadcast=True)
_PRIORITY = Leaf("priority", torch.float64, broadcast=True)


@fixed_options()
@public_in("ecore.integrations.torch")
class DeviceReplayBuffer(KeepsAttributes):
    """Stores steps on a torch device, and draws n-step windows there, as `ecore.ReplayBuffer` does.

    `add`, `sample` and `update_priorities` never wait for the device, and have static shapes. A bad
    shape or dtype raises at once. A row with a bad value, such as a NaN reward, is left out, and a
    later call raises ValueError for it. The same holds for a row that the host buffer would refuse
    as a step that may never have happened. `len`, `get`, `state_dict` and `load_state_dict` wait
    for the device, so they always raise for an earlier fault. On CUDA the other calls do once the
    device has got that far. Compiled or captured calls cannot raise, so call `len` now and then,
    which waits. This class has never run on a GPU.

    Environments must not take turns in one stream. With `n_step` above 1, each step is checked for
    that. Otherwise a draw of longer windows is a fault if most steps did not follow the one before.

    Args:
        capacity: The most steps. Each environment has an equal share, rounded down, in which an
            episode's final observation takes a step's place.
        obs: A Field, which may be bfloat16, a Gymnasium space, or a nested dict or tuple of them.
        action: Declared as `obs` is.
        extras: Anything else to keep with each step, declared as `obs` is.
        num_envs: Gives arguments an environment axis.
        autoreset: Gymnasium's mode: "next_step", "same_step" or "disabled".
        n_step: The most steps in a window.
        gamma: The discount. It is required when `n_step` is above 1, and is 0.99 otherwise.
        sampler: Uniform() by default, or Prioritized(). Neither may have `draw="distinct"`.
        device: Where the steps are kept, all allocated at once. It defaults to torch's default.
        seed: Starts the buffer's own random stream.
    """

    #: An argument of `add` that `for_env` found the environment to need.
    _required_argument: str | None = None

    def __init__(
        self,
        capacity: int,
        *,
        obs: Any,
        action: Any,
        extras: Any = None,
        num_envs: int | None = None,
        autoreset: str | None = None,
        n_step: int = 1,
        gamma: float | None = None,
        sampler: Uniform | Prioritized | None = None,
        device: torch.device | str | None = None,
        seed: Seed = None,
    ) -> None:
        self._config = config = Config(
            capacity, obs, action, extras, sampler, n_step, gamma, num_envs, autoreset
        )
        count, sampler = config.num_envs or 1, config.sampler
        if not isinstance(sampler, Uniform | Prioritized) or sampler.draw == "distinct":
            raise ValueError(
                "sampler must be one Uniform or Prioritized, without draw='distinct', got "
                f"{sampler}: for others, use ecore.ReplayBuffer"
            )
        if config.capacity < count:
            raise ValueError(f"capacity must be at least num_envs, got {capacity}")
        self._device = device = torch.empty(0, device=device).device
        self._obs, self._next_obs = Declared(config.obs, "obs"), Declared(config.obs, "next_obs")
        self._action = Declared(config.action, "action")
        self._extras = Declared(config.extras, "extras")
        others = [_REWARD, _TERMINATED, _TRUNCATED, *self._action.leaves, *self._extras.leaves]
        stored = [*self._obs.leaves, *others]
        if device.type == "cpu":
            step_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in stored)
            require_fit(config.capacity * step_bytes, f"a buffer of {config.capacity:,} such steps")

        finals = [f"info['_{key}']" for key in episodes.FINAL_KEYS]
        leaves = (*stored, *self._next_obs.leaves, _EPISODE_END, _PRIORITY)
        self._faults = Faults([*(leaf.name for leaf in leaves), *finals], device)
        self._rings = Rings(count, config.capacity // count, self._obs.leaves, others, device)
        self._streams = episodes.Streams(config, self._obs.leaves, self._faults, device)
        self._priorities = None
        if isinstance(config.sampler, Prioritized):
            self._priorities = Priorities(config.sampler, self._rings.size, device)
        self._random = torch.tensor(int(random_state(seed).view("int64")[0]), device=device)
        self._batches = torch.zeros_like(self._random)
        self._seeded = seed is not None

        trees = {"obs": self._obs.tree, "action": self._action.tree, "extras": self._extras.tree}
        self._reader = Reader(config, trees, self._rings, self._priorities, self._faults)
        self._lock = threading.RLock()
        self._aliases = AliasWatch(self._obs)
        self._may_hold_steps = self._is_in_child = False
        call_in_forked_children(DeviceReplayBuffer._enter_child, self)

    @classmethod
    def for_env(cls, env: Any, capacity: int, **options: Any) -> DeviceReplayBuffer:
        """A buffer with an environment's spaces, `num_envs` and autoreset mode.

        `options` are the constructor's, and override those, as in `ReplayBuffer.for_env`. Images
        are stored as plain Fields.
        """
        if options.get("obs") is not None:
            Declared(as_spec(options["obs"], "obs"), "obs")  # This refuses the caller's own Frames.
        found = env_options(env, options)
        found["obs"] = map_leaves(_without_frames, found["obs"])
        required = found.pop("_required_argument", None)
        buffer = cls(capacity, **found)
        buffer._required_argument = required
        return buffer

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        *,
        extras: Any = None,
        info: Any = None,
        env_ids: Any = None,
        episode_end: Any = None,
        priority: Any = None,
    ) -> Tensor:
        """Stores one step of each environment, as `ReplayBuffer.add` does, and returns the handles.

        A handle is -1 for a row that only reset its environment, or that had a bad value. A final
        observation in `info` may be a tensor with a row for every environment, of which only those
        that reset are read. ale-py's vector environment needs `episode_end`, to tell a lost life
        from a reset. NumPy arrays are copied to the device, and a float tensor is refused for an
        integer field.
        """
        with self._entered(wait=False):
            envs, inputs = environments(env_ids, self._config.num_envs, self._device)
            if episode_end is None and self._config.autoreset in ("next_step", "same_step"):
                self._require_flags(bool(inputs.shape), truncated, info)
            shown = inputs.take_all(self._next_obs, next_obs)
            reward = inputs.take(_REWARD, reward)
            terminated = inputs.take(_TERMINATED, terminated)
            truncated = inputs.take(_TRUNCATED, False if truncated is None else truncated)
            others = [reward, terminated, truncated, *inputs.take_all(self._action, action)]
            others += inputs.take_all(self._extras, extras)
            ends = resets = terminated | truncated
            if episode_end is not None:
                resets = inputs.take(_EPISODE_END, episode_end)
                ends = ends | resets
            successors, had_final, has_reset = episodes.with_final_obs(
                inputs, self._next_obs, shown, resets, info
            )
            starts = inputs.take_all(self._obs, obs)
            inputs.found.append(("bad reward", ~reward.isfinite()))
            if priority is not None:
                priority = inputs.take(_PRIORITY, priority)
                inputs.found.append(("bad priority", self._are_bad(priority)))
            if self._config.autoreset == "same_step":
                inputs.found.append(("no final obs", resets & ~had_final))

            # Nothing below raises.
            stored, follows = self._streams.admit(
                inputs, envs, starts, successors, reward, ends=ends, shown=shown,
                may_reset_next=resets & ~has_reset, reused=self._aliases.look_at(obs, next_obs),
            )  # fmt: skip
            numbers, filled, emptied = self._rings.append(
                envs, stored, follows, starts, successors, others
            )
            if self._priorities is not None:
                self._priorities.replace(emptied, filled, priority)
            self._may_hold_steps = True
            return torch.where(stored, self._handles(envs, numbers), -1).view(inputs.shape)

    def _require_flags(self, has_env_axis: bool, truncated: Any, info: Any) -> None:
        """An environment that resets itself needs every sign of when it does."""
        if truncated is None and (has_env_axis or self._required_argument == "truncated"):
            raise TypeError(
                "truncated must be given under autoreset, or else episode_end: without it, "
                "episodes that reach a time limit would be joined. If there is no limit, pass "
                "truncated=False"
            )
        is_ales = isinstance(info, Mapping) and "episode_frame_number" in info and "env_id" in info
        if is_ales or self._required_argument == "info":
            raise TypeError(
                "episode_end must say which environments really reset, since ale-py may report a "
                "lost life as a termination. ecore.ReplayBuffer tells that by itself"
            )

    def end_episodes(self, env_ids: Any = None) -> None:
        """Ends the episodes in progress, as before a manual reset, and expects no reset row."""
        with self._entered(wait=False):
            envs, inputs = environments(env_ids, self._config.num_envs, self._device)
            if inputs.found:
                self._faults.note(inputs.found, inputs.count)
            self._streams.end_episodes(envs)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float | LinearSchedule | Tensor | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        step: int | Tensor | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draws n-step windows, as `ReplayBuffer.sample` does, as tensors on the device.

        A captured graph fixes Python numbers, so `beta` and `step` may also be tensors. A schedule
        that is given no `step` moves on with each batch, in a captured graph too.
        """
        count = as_int(batch_size, "batch_size")
        reading = self._reader.reading(n_step, gamma, fields)
        with self._entered(wait=False):
            if not self._may_hold_steps:
                raise ValueError("cannot sample: the buffer is empty")
            beta = self._beta(beta, step)
            if self._priorities is None:
                envs, numbers = self._rings.pick(random_fractions(self._random, count))
                weights = torch.ones_like(envs, dtype=torch.float32)
                is_empty = self._rings.sizes().sum() == 0
            else:
                rows = self._priorities.draw(self._random, count)
                envs, numbers = self._rings.step_in(rows)
                weights = self._priorities.weights(rows, beta)
                is_empty = self._priorities.are_all_zero()
            self._batches.add_(1)
            found = [("empty", is_empty)]
            if isinstance(beta, Tensor):
                found.append(("bad beta", _are_out_of_range(beta)))
            if reading.n_step > 1 and self._config.n_step == 1:
                found.append(("unchecked cuts", self._streams.joins_less_cuts < 0))
            self._faults.note(found, 1)
            handles = self._handles(envs, numbers).masked_fill_(is_empty, -1)
            known = {"handle": handles, "weight": weights.masked_fill_(is_empty, 0)}
            return self._reader.read(envs, numbers, reading, known)

    def _beta(self, beta: Any, step: Any) -> Tensor | float:
        def scalar(name: str, value: Any) -> Tensor:
            return Inputs((), self._device).take(Leaf(name, torch.float64), value)[0]

        if beta is None:
            beta = getattr(self._config.sampler, "beta", 0.0)
        if not isinstance(step, Tensor):
            step = self._batches if step is None else as_int(step, "step")
        if isinstance(beta, LinearSchedule):
            progress = (scalar("step", step) / beta.steps).clamp(0, 1)
            return beta.start + progress * (beta.end - beta.start)
        # A float is checked on the device, so that one compiled graph serves all its values.
        is_plain = isinstance(beta, Tensor) or (
            torch.compiler.is_compiling() and type(beta) is float
        )
        return scalar("beta", beta) if is_plain else as_float(beta, "beta", 0)

    def get(
        self,
        handles: Any,
        *,
        n_step: int | None = None,
        gamma: float | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """The windows that start at these steps, with the leading axes of `handles`.

        It waits for the device, so that it can raise IndexError for a stale handle.
        """
        reading = self._reader.reading(n_step, gamma, fields)
        with self._entered(wait=True):
            inputs, handles, envs, numbers = self._locate(handles)
            stale = ~self._rings.is_stored(envs, numbers)
            if not stale.is_meta and stale.any():
                raise IndexError(f"handles must name stored steps, got {int(handles[stale][0])}")
            known = {"handle": handles.clone(), "weight": torch.ones_like(envs, dtype=torch.float)}
            batch = self._reader.read(envs, numbers, reading, known)
        if len(inputs.shape) != 1:
            batch = map_leaves(lambda one: reshaped(one, inputs.shape), batch)
        return batch

    def update_priorities(self, handles: Any, priorities: Any) -> Tensor:
        """Sets each handle's priority, or one for all, and returns how many were not stale.

        Handles must stay int64. The last duplicate wins. Under Uniform it only checks the input.
        """
        with self._entered(wait=False):
            inputs, handles, envs, numbers = self._locate(handles)
            given = inputs.take(Leaf("priorities", torch.float64, broadcast=True), priorities)
            live = self._faults.note([("bad update", self._are_bad(given))], inputs.count)
            live = live & self._rings.is_stored(envs, numbers)
            if self._priorities is not None:
                rows = torch.where(live, self._rings.row(envs, numbers), self._rings.size)
                self._priorities.update(rows, given)
            return live.sum()

    def _are_bad(self, priorities: Tensor) -> Tensor:
        is_bad = _are_out_of_range(priorities)
        return is_bad | self._priorities.overflow(priorities) if self._priorities else is_bad

    def _handles(self, envs: Tensor, numbers: Tensor) -> Tensor:
        return envs.add(numbers, alpha=self._rings.num_envs)

    def _locate(self, handles: Any) -> tuple[Inputs, Tensor, Tensor, Tensor]:
        """The inputs that go with these handles, and the flat handles, environments and numbers."""
        if getattr(handles, "dtype", torch.int64) not in (torch.int64, "int64"):
            raise TypeError(f"handles must stay int64, or they may wrap, got {handles.dtype}")
        inputs = Inputs(shape_of(handles), self._device)
        flat = inputs.take(Leaf("handles", torch.int64), handles)
        return inputs, flat, flat % self._rings.num_envs, flat // self._rings.num_envs

    @contextlib.contextmanager
    def _entered(self, *, wait: bool) -> Any:
        """Holds the lock, and first raises for any earlier call's fault."""
        if torch.compiler.is_compiling():
            yield
            return
        if self._is_in_child:
            raise RuntimeError(
                "a DeviceReplayBuffer cannot be used in a child process, whose steps would be lost "
                "and whose draws would repeat the parent's: make the child's own buffer there, or "
                "use ecore.ReplayBuffer and its writer()"
            )
        with self._lock:
            self._faults.raise_first(wait=wait)
            yield

    def _enter_child(self) -> None:
        self._is_in_child = True

    def __len__(self) -> int:
        """The number of stored steps. It waits for the device."""
        with self._entered(wait=True):
            return int(self._rings.sizes().sum())

    def __repr__(self) -> str:
        options = "".join(f"{name}={value!r}, " for name, value in self._options().items())
        return f"DeviceReplayBuffer({options}device={str(self._device)!r})"

    @property
    def nbytes(self) -> int:
        """The bytes that it holds on the device."""
        trees = self._priorities.tensors() if self._priorities else []
        arrays = self._rings.arrays() | self._streams.arrays()
        return sum(one.nbytes for one in (*arrays.values(), *trees))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state on the CPU, which `torch.load` opens under its defaults."""
        where = "meta" if self._device.type == "meta" else "cpu"
        with self._entered(wait=True):
            state = {name: one.to(where, copy=True) for name, one in self._saved().items()}
        return {"version": FORMAT_VERSION, "layout": self._layout(), "seeded": self._seeded} | state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes on a saved state in place, so that compiled and captured graphs stay valid.

        The saved random stream goes on, if it was seeded. Raises ValueError, and
        changes nothing, unless the saved buffer had this one's capacity, environments, autoreset
        mode, fields and kind of sampler.
        """
        if not isinstance(version := state_dict.get("version"), int):
            raise ValueError("state_dict has no version, so it is not a DeviceReplayBuffer's")
        if version > FORMAT_VERSION:
            raise ValueError(f"state_dict has format version {version}: upgrade ecore to load it")
        for name, own in self._layout().items():
            if (saved := state_dict.get("layout", {}).get(name)) != own:
                raise ValueError(f"state_dict must have this buffer's {name}, {own}, got {saved}")
        with self._entered(wait=True):
            targets = self._saved()
            # A buffer of one-step windows remembers no cuts.
            cuts = {name: one for name, one in targets.items() if name.startswith("cut_memory.")}
            state_dict = {name: torch.zeros_like(one) for name, one in cuts.items()} | {
                **state_dict
            }
            for name, like in targets.items():
                one = state_dict.get(name)
                if not (isinstance(one, Tensor) and _form(one) == _form(like)):
                    raise ValueError(f"state_dict[{name!r}] must be {_form(like)}")
            if not state_dict.get("seeded"):  # Runs that start from one file then draw differently.
                del targets["random"]
            for name, target in targets.items():
                target.copy_(state_dict[name])
            if self._priorities is not None:
                rows = torch.arange(self._rings.size, device=self._device)
                self._priorities.set(rows, targets["priorities"])
            self._seeded |= bool(state_dict.get("seeded"))
            self._may_hold_steps = True

    def _layout(self) -> dict[str, Any]:
        """What gives the saved tensors their meaning."""
        leaves = (*self._obs.leaves, *self._action.leaves, *self._extras.leaves)
        return {
            "capacity": self._config.capacity,
            "num_envs": self._config.num_envs,
            "autoreset": self._config.autoreset,
            "sampler": "Uniform" if self._priorities is None else "Prioritized",
            "fields": ", ".join(f"{one.name} {_form(one)}" for one in leaves),
        }

    def _saved(self) -> dict[str, Tensor]:
        """The buffer's own tensors, less their spare rows. Only "priorities" is a copy."""
        arrays = self._rings.arrays() | self._streams.arrays()
        tensors = {name: array[:-1] for name, array in arrays.items()}
        if self._priorities is not None:
            rows = torch.arange(self._rings.size, device=self._device)
            tensors["priorities"] = self._priorities.get(rows)
            tensors["max_seen"] = self._priorities.max_seen
        tensors["joins_less_cuts"] = self._streams.joins_less_cuts
        return tensors | {"random": self._random, "batches": self._batches}

    def _options(self) -> dict[str, Any]:
        options = self._config.options().items()
        return {name: value for name, value in options if value is not None and value is not False}

    def __reduce__(self) -> tuple[Any, ...]:
        # A process that is spawned gets its objects by pickle. They follow the rule for fork.
        for_child = multiprocessing.context.get_spawning_popen() is not None
        state = DeviceReplayBuffer.state_dict(self)
        options = self._options() | {"device": self._device}
        arguments = type(self), options, self._required_argument, state, for_child
        return DeviceReplayBuffer._unpickle, arguments, self._pickled_attributes()

    @staticmethod
    def _unpickle(
        kind: type[DeviceReplayBuffer], options: Any, required: Any, state: Any, in_child: bool
    ) -> DeviceReplayBuffer:
        buffer = kind.__new__(kind)
        DeviceReplayBuffer.__init__(buffer, **options)
        DeviceReplayBuffer.load_state_dict(buffer, state)
        buffer._random.copy_(state["random"])  # A copy draws what its original would.
        buffer._required_argument, buffer._is_in_child = required, in_child
        return buffer


def _are_out_of_range(numbers: Tensor) -> Tensor:
    """Which are negative or not finite. A NaN differs even from itself."""
    return numbers != numbers.clamp(0, sys.float_info.max)


def _form(array: Tensor | Leaf) -> str:
    return f"{array.dtype} {tuple(array.shape)}"


def _without_frames(spec: Any) -> Any:
    return Field(spec.shape, spec.dtype) if isinstance(spec, Frames) else spec
