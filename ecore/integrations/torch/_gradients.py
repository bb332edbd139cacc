"""Holds a dictionary's gradients from `backward()` until its step, where torch's tools reach them.

Those tools act only on parameters, and a batch touches too few entries to make them all parameters.
So the gradients stay here, and one small parameter, the marker, stands for them. Its gradient is:

    [the norm of the real gradients, a fixed small share of that norm, a constant probe]

The norm makes `clip_grad_norm_` count the dictionary, and shows `GradScaler` an overflow. What a
tool multiplies the probe by, it means for the real gradients: 0 for `zero_grad`, 1/scale for
`GradScaler`. `clip_grad_value_` shows as a norm that has fallen out of proportion to its share.
"""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ecore.integrations.torch._scalers import has_enabled_scaler

# Powers of two scale exactly, and these are too small to add to the norm.
_SHARE = 2.0**-16
_PROBE = 2.0**-40

_ALL_PENDING: weakref.WeakValueDictionary[int, PendingGradients] = weakref.WeakValueDictionary()


def new_marker() -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(3, dtype=torch.float32))


def will_accumulate(node: torch.autograd.graph.Node) -> bool:
    """Whether the running backward pass adds to `grad` at this node of a parameter."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # This is torch's answer under autograd.grad, which only returns them.
        return False


class PendingGradients:
    """Each touched entry's summed gradient: a float64 row of its key's, and then its value's."""

    def __init__(self, marker: torch.Tensor, dim: int) -> None:
        self.marker, self._dim = marker, dim
        self.clear()
        _watch_optimizers()
        _ALL_PENDING[id(marker)] = self

    def clear(self) -> None:
        self.handles: NDArray[np.int64] = np.empty(0, np.int64)
        self.rows = torch.empty(0, self._dim + 1, dtype=torch.float64, device="cpu")
        #: How often each entry was a neighbour.
        self.counts: NDArray[np.int64] = np.empty(0, np.int64)
        self._may_be_scaled = self._optimizer_stepped = False

    def add(self, handles: NDArray[np.int64], rows: torch.Tensor) -> None:
        """Adds one backward pass's gradients. Handles may repeat, or be -1."""
        self._follow_marker()
        counts = np.concatenate([self.counts, np.ones_like(handles)])
        self.handles, places = np.unique(np.append(self.handles, handles), return_inverse=True)
        self.counts = np.bincount(places, counts).astype(np.int64)
        rows = torch.cat([self.rows, rows.cpu().double()])
        sums = rows.new_zeros(len(self.handles), self._dim + 1)
        self.rows = sums.index_add_(0, torch.from_numpy(places), rows)
        self._may_be_scaled, self._optimizer_stepped = True, False
        if self.marker.grad is None:
            self.marker.grad = torch.zeros_like(self.marker)
        self.show()

    def prepare_step(self) -> None:
        """Brings the gradients up to date, and refuses those that cannot be what the user meant."""
        was_due = self._optimizer_stepped and len(self.handles) > 0
        if self._follow_marker() == 0 and was_due:
            raise RuntimeError(
                "zero_grad() cleared the dictionary's gradients after the optimizer's step, but "
                "before the dictionary's own: call this module's step() before zero_grad()"
            )
        self.show()
        if self._may_be_scaled and has_enabled_scaler():
            raise RuntimeError(
                "this program has a GradScaler, which may have scaled the dictionary's gradients, "
                "but has not unscaled them: give this module's parameters() to the optimizer, and "
                "step the optimizer before this module"
            )

    def show(self) -> None:
        """Describes the gradients in the marker's, and puts the marker itself back to 0."""
        self.marker.data.zero_()
        if self.marker.grad is not None:
            norm = self._norm()
            shown = [norm, norm * _SHARE, _PROBE * (len(self.handles) > 0)]
            self.marker.grad.detach().copy_(self.rows.new_tensor(shown))

    def _norm(self) -> float:
        return float(torch.linalg.vector_norm(self.rows))

    def _follow_marker(self) -> float:
        """Does to the gradients what was done to the marker's since `show`. Returns the factor."""
        norm, share, probe = [0, 0, 0] if self.marker.grad is None else self.marker.grad.tolist()
        factor: float = probe / _PROBE
        if factor != 1:
            self._rescale(factor, overflowed=not math.isfinite(norm + self._norm()))
        if norm < share / _SHARE:
            self.rows.clamp_(-norm, norm)
        return factor

    def _rescale(self, factor: float, *, overflowed: bool) -> None:
        if factor == 0 or overflowed:  # GradScaler skips the step after an overflow.
            self.clear()
        else:
            self.rows *= factor
            self._may_be_scaled = False

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._follow_marker()
        # GradScaler leaves it to a fused optimizer to unscale, and to skip.
        if (overflowed := getattr(optimizer, "found_inf", None)) is not None:
            scale = getattr(optimizer, "grad_scale", None)
            self._rescale(1 if scale is None else 1 / float(scale), overflowed=bool(overflowed))
        self._may_be_scaled, self._optimizer_stepped = False, True
        self.show()

    def after_optimizer_step(self) -> None:
        # Some optimizers overwrite gradients. But if a closure has run backward() meanwhile, the
        # marker's gradient may tell of clipping that is still to be followed.
        if not self._optimizer_stepped:
            self._follow_marker()
        self.show()


def _pending_in(optimizer: torch.optim.Optimizer) -> list[PendingGradients]:
    parameters = (one for group in optimizer.param_groups for one in group["params"])
    return [found for one in parameters if (found := _ALL_PENDING.get(id(one))) is not None]


@functools.cache
def _watch_optimizers() -> None:
    """Adds hooks, at the first gradient, that do nothing to an optimizer that holds no marker."""

    def before(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for pending in _pending_in(optimizer):
            pending.before_optimizer_step(optimizer)

    def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for pending in _pending_in(optimizer):
            pending.after_optimizer_step()

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
