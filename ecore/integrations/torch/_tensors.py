"""Turns a batch's arrays into tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch


def to_tensors(batch: Any, device: torch.device | str = "cpu") -> Any:
    """The batch with each array as a tensor on `device`, of the same shape and dtype.

    `batch` is an array, or any nest of dicts, tuples and lists of them. On the CPU a tensor shares
    its array's memory, which is safe because batches are fresh arrays. Only an array that torch
    cannot view (read-only, reversed or byte-swapped) is copied. A `Ragged.Rows` then holds tensors,
    and a Text's object array stays as it is. Raises TypeError for any other leaf without numbers.
    """
    if device == "cpu":
        return _map_leaves(_on_cpu, batch)
    return map_tensors(lambda tensor: tensor.to(device), batch)


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """The same nest, holding what `function` makes of each leaf's tensor."""

    def apply(leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, torch.Tensor) else _on_cpu(leaf)
        return function(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return _map_leaves(apply, batch)


def _map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """Unlike the host's `map_leaves`, it enters lists, named tuples and every kind of mapping."""
    if type(batch) is dict or isinstance(batch, Mapping):
        return {
            key: function(part) if type(part) is np.ndarray else _map_leaves(function, part)
            for key, part in batch.items()
        }
    if isinstance(batch, tuple | list):
        parts = [_map_leaves(function, part) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)  # Named tuples have _make.
    return function(batch)


def _on_cpu(leaf: Any) -> Any:
    """The leaf as a tensor, unless it is a Text's array."""
    if not isinstance(leaf, np.ndarray):
        return leaf.cpu() if isinstance(leaf, torch.Tensor) else _on_cpu(np.asarray(leaf))
    if leaf.dtype.kind not in "biuf":
        if leaf.dtype == object and all(isinstance(item, str) for item in leaf.flat):
            return leaf
        raise TypeError(f"batch must hold arrays of numbers, got one of dtype {leaf.dtype}")
    try:
        if leaf.flags.writeable:
            return torch.from_numpy(leaf)
    except ValueError:
        pass  # Torch cannot view these strides, or this byte order.
    return torch.from_numpy(leaf.astype(leaf.dtype.newbyteorder("="), order="C"))
