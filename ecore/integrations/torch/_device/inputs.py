"""Turns arguments into tensors. Bad shapes and dtypes raise, and bad values are masked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ecore._core.checks import dtype_name
from ecore._core.convert import as_mapping, as_shaped
from ecore._fields import Field
from ecore.integrations.torch._device.faults import Found
from ecore.integrations.torch._tensors import to_tensors

Shape = tuple[int, ...]


class Leaf(NamedTuple):
    """One array of an argument. With `broadcast`, one value may serve every row."""

    name: str
    dtype: torch.dtype
    shape: Shape = ()
    broadcast: bool = False


class Declared:
    """A nest of Fields, as a list of `leaves`, and a `tree` of their names. None has no leaves."""

    def __init__(self, spec: Any, name: str) -> None:
        self._spec, self._name = spec, name
        self.leaves: list[Leaf] = []
        self.tree = None if spec is None else self._named(spec, name)

    def _named(self, spec: Any, name: str) -> Any:
        if isinstance(spec, dict):
            kept = {key: part for key, part in spec.items() if part is not None}
            return {key: self._named(part, f"{name}[{key!r}]") for key, part in kept.items()}
        if isinstance(spec, tuple):
            return tuple(self._named(part, f"{name}[{i}]") for i, part in enumerate(spec))
        if not isinstance(spec, Field):
            raise TypeError(
                f"{name} must be a Field in a DeviceReplayBuffer, got {spec}: for others, use "
                "ecore.ReplayBuffer"
            )
        dtype = torch.bfloat16 if spec.is_bfloat16 else getattr(torch, spec.dtype.name)
        self.leaves.append(Leaf(name, dtype, spec.shape, broadcast=self._name == "action"))
        return name

    def split(self, value: Any) -> list[Any]:
        """What an argument gives for each leaf."""
        if (value is None) != (self._spec is None):
            raise ValueError(f"{self._name} must be given exactly when the buffer declares it")
        return [] if value is None else _split(self._spec, value, self._name)


def _split(spec: Any, value: Any, name: str) -> list[Any]:
    """The host's own is compiled code, which torch.compile cannot trace."""
    if isinstance(spec, dict):
        parts = value if isinstance(value, Mapping) else as_mapping(value)
        keys = [key for key, part in spec.items() if part is not None]
        if parts is None:
            raise TypeError(f"{name} must be a dict with the keys {keys}, got {type(value)}")
        given = [key for key in parts.keys()]  # noqa: C416, SIM118  A TensorDict iterates rows.
        if any(key not in given for key in keys) or any(key not in spec for key in given):
            raise ValueError(
                f"{name} must have the keys {keys}, got {given}. Declare a key as None to have it "
                "left out"
            )
        return [one for key in keys for one in _split(spec[key], parts[key], f"{name}[{key!r}]")]
    if isinstance(spec, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(spec):
            raise TypeError(f"{name} must be a tuple of {len(spec)} items")
        return [one for i, s in enumerate(spec) for one in _split(s, value[i], f"{name}[{i}]")]
    return [value]


def any_in_row(mask: Tensor) -> Tensor:
    return mask.flatten(1).any(1) if mask.ndim > 1 else mask


class Inputs:
    """Converts one call's arguments, which lead with the axes `shape`, to tensors of flat rows."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.shape, self.count, self.device = tuple(shape), math.prod(shape), device
        #: The rows whose values a cast would change, under their leaf's name.
        self.found: Found = []

    def take(self, leaf: Leaf, value: Any, used: Tensor | None = None) -> Tensor:
        """The (count, *leaf.shape) tensor. Only the rows that are `used` have to fit the dtype."""
        rows = (self.count, *leaf.shape)
        tensor = self._on_device(leaf, value)
        if _squeezed(tensor.shape) == _squeezed((*self.shape, *leaf.shape)):
            tensor = tensor.reshape(rows)
        elif leaf.broadcast and tensor.ndim == 0 and not leaf.shape:
            tensor = tensor.expand(rows)
        else:
            raise ValueError(
                f"{leaf.name} must have shape {(*self.shape, *leaf.shape)}, "
                f"got {tuple(tensor.shape)}"
            )
        if tensor.dtype == leaf.dtype:
            return tensor
        holds_floats = leaf.dtype.is_floating_point or leaf.dtype == torch.bool
        if tensor.is_complex() or (tensor.is_floating_point() and not holds_floats):
            raise TypeError(f"{leaf.name} must fit the dtype {leaf.dtype}, got {tensor.dtype}")
        cast = tensor.to(leaf.dtype)
        changed = any_in_row(_changed_by_cast(tensor, cast))
        self.found.append((leaf.name, changed if used is None else changed & used))
        return cast

    def take_all(self, declared: Declared, value: Any, used: Tensor | None = None) -> list[Tensor]:
        parts = zip(declared.leaves, declared.split(value), strict=True)
        return [self.take(leaf, part, used) for leaf, part in parts]

    def _on_device(self, leaf: Leaf, value: Any) -> Tensor:
        if isinstance(value, bool):
            return torch.full((), value, device=self.device)
        if not isinstance(value, Tensor):
            if isinstance(value, float) and leaf.dtype.is_floating_point:
                return torch.full((), value, dtype=torch.float64, device=self.device)
            if isinstance(value, int) and -(2**63) <= value < 2**63:
                return torch.full((), value, dtype=torch.int64, device=self.device)
            name = "float32" if leaf.dtype == torch.bfloat16 else dtype_name(leaf.dtype)
            value = to_tensors(as_shaped(value, np.dtype(name), np.shape(value), leaf.name))
        tensor: Tensor = value.detach()
        if tensor.is_cpu and self.device.type == "cuda":
            # Only a copy from pinned memory does not wait. The caller may overwrite its own.
            pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            return pinned.to(self.device, non_blocking=True)
        return tensor.to(self.device)


def environments(env_ids: Any, num_envs: int | None, device: torch.device) -> tuple[Tensor, Inputs]:
    """Each row's environment, which is the spare one for a bad id, and the call's Inputs."""
    if env_ids is None:
        inputs = Inputs(() if num_envs is None else (num_envs,), device)
        return torch.arange(inputs.count, device=device), inputs
    if num_envs is None:
        raise ValueError("env_ids needs a buffer made with num_envs=")
    if getattr(env_ids, "dtype", None) in (torch.bool, bool) or len(shape_of(env_ids)) > 1:
        raise TypeError("env_ids must be an integer or a vector of them, and not a mask")
    inputs = Inputs(shape_of(env_ids), device)
    envs = inputs.take(Leaf("env_ids", torch.int64), env_ids)
    envs = torch.where((envs >= 0) & (envs < num_envs), envs, num_envs)
    times = envs.new_zeros(num_envs + 1).index_add_(0, envs, torch.ones_like(envs))
    is_bad = (envs == num_envs) | (times[envs] > 1)
    inputs.found = [("bad env_ids", is_bad)]
    return torch.where(is_bad, num_envs, envs), inputs


def shape_of(value: Any) -> Shape:
    return tuple(value.shape if isinstance(value, Tensor) else np.shape(value))


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _changed_by_cast(tensor: Tensor, cast: Tensor) -> Tensor:
    """Floats may round, but not overflow. Any other number must stay what it was."""
    if tensor.is_floating_point() and cast.is_floating_point():
        return cast.isinf() & ~tensor.isinf()
    # Each test alone misses something: wrapping between signs, or rounding beyond 2**53.
    return (cast.to(tensor.dtype) != tensor) | (cast.double() != tensor.double())
