"""An adapter in a file or a checkpoint: its memory's state, and its constructor's arguments."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces

from ecore import replay
from ecore._core.attributes import note_own_names
from ecore._core.checks import as_flag, as_int
from ecore._core.locks import Lock
from ecore._persistent import Savable
from ecore._persistent.additions import pack, unpack
from ecore._persistent.checkpoints.series import Series
from ecore._persistent.state import Source, State
from ecore.backends._saving import Backend
from ecore.replay._config import decode, encode

_PLAIN_ARGUMENTS = (
    "n_envs",
    "optimize_memory_usage",
    "handle_timeout_termination",
    "n_steps",
    "gamma",
)
_SPACES = ("observation_space", "action_space")


def _describe(space: spaces.Space[Any]) -> tuple[str, dict[str, Any]]:
    """The name of the space's class, and its constructor's arguments."""
    if isinstance(space, spaces.Dict):
        return "Dict", {key: _describe(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.MultiBinary):
        return "MultiBinary", {"n": space.n}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Box):
        return "Box", {"low": space.low, "high": space.high, "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return "MultiDiscrete", {"nvec": space.nvec, "start": space.start, "dtype": dtype}
    if isinstance(space, spaces.Discrete):  # Only later versions of Gymnasium take its dtype.
        return "Discrete", {"n": space.n, "start": space.start} | (
            {} if dtype == "int64" else {"dtype": dtype}
        )
    raise TypeError(f"files cannot hold the space {space}: use the algorithm's save_replay_buffer")


def _rebuild(name: str, arguments: dict[str, Any]) -> Any:
    if name == "Dict":
        return spaces.Dict([(key, _rebuild(*part)) for key, part in arguments.items()])
    if not arguments.keys() <= {"n", "nvec", "start", "low", "high", "dtype"}:
        raise ValueError(f"a space has the arguments {list(arguments)}")
    classes = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {cls.__name__: cls for cls in classes}[name](**arguments)


class SavesMemory(Savable):
    memory: replay.ReplayBuffer
    _ended: tuple[int, ...]
    _env_space: spaces.Space[Any] | None
    _obs_override: Any
    #: True from `ecore.load` until an algorithm first uses this buffer, and gives it its settings.
    _awaits_algorithm: bool = False

    if TYPE_CHECKING:

        def _keep(self, memory: replay.ReplayBuffer) -> None: ...

    @property
    def _lock(self) -> Lock:
        return self.memory._lock

    def _scanning(self) -> contextlib.AbstractContextManager[None]:
        return self.memory._scanning()

    def _series(self) -> Series:
        """The memory tells of each change only once, so its own checkpoints are in this series."""
        return self.memory._series()

    def _state(self) -> State:
        inner, own = self.memory._state(), self.__getstate__()
        arguments = {name: own[name] for name in _PLAIN_ARGUMENTS}
        arguments |= {"buffer_size": self.memory.capacity, "device": str(own["device"])}
        config = {
            "arguments": arguments,
            "obs": encode(self._obs_override, "obs", {}),
            "follows_global": own["_follows_global"],
            "ended": list(self._ended),
            "engine": inner.config,
        }
        known = {name: own[name] for name in _SPACES} | {"env": self._env_space}
        described = {name: _describe(space) for name, space in known.items() if space is not None}
        return State(config, inner.arrays | pack("spaces", described))

    @classmethod
    def _restore(
        cls,
        source: Source,
        *,
        directory: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
        backend_options: Mapping[str, Any] | None = None,
    ) -> Any:
        options = {"directory": directory, "backend": backend, "backend_options": backend_options}
        return cls._around_memory(source, options, {})

    @classmethod
    def _around_memory(cls, source: Source, overrides: dict[str, Any], more: dict[str, Any]) -> Any:
        """Loads the memory with these `overrides`, and builds the adapter with `more` arguments."""
        config, inner = source.config, copy.copy(source)
        inner.config = config["engine"]
        memory = replay.ReplayBuffer._restore(inner, **overrides)
        saved = {name: _rebuild(*space) for name, space in unpack(source, "spaces").items()}
        adapter: Any = cls.__new__(cls)
        vars(adapter)["memory"] = memory  # The constructor then makes none.
        adapter.__init__(
            **{name: config["arguments"][name] for name in ("buffer_size", *_PLAIN_ARGUMENTS)},
            **{name: saved[name] for name in _SPACES},
            **{name: getattr(memory, name) for name in ("sampler", "index", "directory")},
            **more,
            device=_as_device(config["arguments"]["device"]),
            obs=decode(config["obs"], lambda name: None),
        )
        sizes = adapter.buffer_size * adapter.n_envs, adapter.n_envs, adapter.n_steps
        is_alike = sizes == (memory.capacity, memory.num_envs, memory.n_step)
        source.require(is_alike, "the adapter and its memory have different sizes")
        adapter._follows_global = as_flag(config["follows_global"], "follows_global")
        if adapter._follows_global:
            memory._stream.seeded = False
        elif not memory._stream.seeded:
            memory.reseed(None)  # Otherwise all runs that load this file would draw alike.
        adapter._ended = tuple(as_int(handle, "ended", 0, 2**63 - 1) for handle in config["ended"])
        adapter._env_space = saved.get("env")
        adapter._keep(memory)
        adapter._awaits_algorithm = True
        return adapter


def _as_device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise ValueError(str(error)) from None


# An unpickled adapter has these, though no constructor may have run in this process.
note_own_names(
    SavesMemory,
    [*_PLAIN_ARGUMENTS, *_SPACES, "buffer_size", "obs_shape", "action_dim", "device"],
)
