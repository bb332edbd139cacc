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
        return map_tensors(torch.Tensor.cpu, batch)
    return map_tensors(lambda tensor: tensor.to(device), batch)


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """The same nest, holding what `function` makes of each leaf's tensor."""
    if isinstance(batch, np.ndarray):
        is_text = batch.dtype == object and all(isinstance(item, str) for item in batch.flat)
        return batch if is_text else function(_view(batch))
    if type(batch) is dict or isinstance(batch, Mapping):
        return {key: map_tensors(function, part) for key, part in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [map_tensors(function, part) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)  # named tuples have _make
    return function(batch if isinstance(batch, torch.Tensor) else _view(np.asarray(batch)))


def _view(array: np.ndarray[Any, Any]) -> torch.Tensor:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"batch must hold arrays of numbers, got one of dtype {array.dtype}")
    try:
        if array.flags.writeable:
            return torch.from_numpy(array)
    except ValueError:
        pass  # Torch cannot view these strides, or this byte order.
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
