"""The differentiable dictionary as a layer of a torch model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_flag, as_float
from ecore._core.public import public_in
from ecore._persistent import upgrade
from ecore.episodic import DifferentiableDictionary
from ecore.integrations.torch._dictionary_state import load_state_tensors, state_tensors
from ecore.integrations.torch._gradients import PendingGradients, new_marker, will_accumulate

Actions = ArrayLike | torch.Tensor


@public_in("ecore.integrations.torch")
class DictionaryModule(torch.nn.Module):
    """Reads Q from a dictionary so that gradients reach the encoder, the keys and the values.

    The search runs on the dictionary's backend, and the kernel on the embeddings' device. Stored
    keys and values are not parameters, since a batch reaches only a few of them: ``backward()``
    leaves their gradients here, and `step` applies them.

    One parameter, `marker`, stands for them all. Give it to the optimizer with the model's others.
    Clearing, clipping or unscaling its gradient does the same to the dictionary's, and freezing it
    freezes the dictionary, while the encoder's gradients still pass. Its value means nothing, and
    the optimizer's rate, momentum and weight decay do not reach the dictionary.

    - ``backward(inputs=...)`` gives the dictionary gradients if `marker` is among the inputs.
      ``torch.autograd.grad`` gives it none.
    - ``state_dict()`` holds a copy of every entry, as tensors.
    - ``load_state_dict()`` fills the dictionary in place. It keeps its own backend and options,
      such as `k`. Its capacity, width, actions, metric, payloads and extras must match.
    - ``copy.deepcopy`` copies the dictionary too.
    - ``to()`` and ``half()`` leave the dictionary on its backend, with float32 keys.

    Args:
        dictionary: The memory to read. Write to it directly.
        learning_rate: The rate of `step`, which may be changed later. At 0 no gradient is kept for
            the dictionary.
    """

    _version = 2  # torch writes this into a state_dict's metadata.
    _pending: PendingGradients | None = None

    def __init__(self, dictionary: DifferentiableDictionary, *, learning_rate: float) -> None:
        super().__init__()
        if not isinstance(dictionary, DifferentiableDictionary):
            came = type(dictionary).__name__
            raise TypeError(f"dictionary must be a DifferentiableDictionary, got {came}")
        self.dictionary = dictionary
        self.learning_rate = as_float(learning_rate, "learning_rate", 0)
        self.marker = new_marker()

    def extra_repr(self) -> str:
        return f"{self.dictionary!r}, learning_rate={self.learning_rate}"

    def forward(
        self, embeddings: torch.Tensor, actions: Actions | None = None, *, touch: bool | None = None
    ) -> torch.Tensor:
        """Q of (m, dim) embeddings: (m,) for their actions, in the embeddings' dtype.

        Without `actions`, a dictionary that has several gives (m, num_actions). Neighbours count
        as used if `touch` is true; it defaults to the module's training mode.
        """
        if not (isinstance(embeddings, torch.Tensor) and embeddings.is_floating_point()):
            came = getattr(embeddings, "dtype", type(embeddings).__name__)
            raise TypeError(f"embeddings must be a floating-point tensor, got {came}")
        touch = self.training if touch is None else as_flag(touch, "touch")
        num_actions = self.dictionary.num_actions
        if actions is not None or num_actions == 1:
            return self._read(embeddings, actions, touch)
        if not torch.is_grad_enabled():
            return embeddings.new_tensor(self.dictionary.estimate(embeddings, touch=touch))
        return torch.stack([self._read(embeddings, a, touch) for a in range(num_actions)], dim=-1)

    def step(self) -> int:
        """Applies the gradients kept since the last step, by plain descent, and drops them.

        Call it after the optimizer's step, and before `zero_grad`. Returns how many neighbours were
        still stored. Raises ValueError, and changes nothing, if a gradient is not finite; under a
        `GradScaler` it skips that step instead. Raises RuntimeError if the program has a
        `GradScaler`, and the optimizer that holds `marker` has not stepped.
        """
        pending = self._gradients()
        pending.prepare_step()
        self.dictionary.apply_gradients(
            pending.handles,
            pending.rows[:, :-1],
            pending.rows[:, -1],
            learning_rate=self.learning_rate,
        )
        live = self._count_live(np.repeat(pending.handles, pending.counts))
        self.zero_grad(set_to_none=False)
        return live

    def take_gradients(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Hands over the gradients that `step` would apply, for an optimizer of your own.

        Returns the (m,) distinct handles of entries that are still stored, and their (m, dim + 1)
        summed gradients: each key's, and last its value's.
        """
        pending = self._gradients()
        pending.prepare_step()
        handles, rows = pending.handles, pending.rows.numpy()
        live = self._are_live(handles)
        self.zero_grad(set_to_none=False)
        return handles[live], rows[live]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that `step` would apply."""
        super().zero_grad(set_to_none)
        self._pending = None

    def _gradients(self) -> PendingGradients:
        # torch may replace a parameter, as load_state_dict(assign=True) does.
        if self._pending is None or self._pending.marker is not self.marker:
            self._pending = PendingGradients(self.marker, self.dictionary.dim)
        return self._pending

    def _count_live(self, handles: NDArray[np.int64]) -> int:
        return self.dictionary.apply_gradients(handles, learning_rate=0)

    def _are_live(self, handles: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Finds the few stale handles by halving, which never reads the whole dictionary."""
        issued = handles >= 0
        if (count := self._count_live(handles)) in (0, issued.sum()):
            return issued & (count > 0)
        return np.concatenate([self._are_live(half) for half in np.array_split(handles, 2)])

    def _read(self, embeddings: torch.Tensor, actions: Actions | None, touch: bool) -> torch.Tensor:
        neighbors = self.dictionary._neighbors(embeddings, actions, touch)
        # The gradient contains 1/δ², which half precision never holds, and float32 not always.
        least = torch.float32 if 1e-12 <= self.dictionary.delta <= 1e12 else torch.float64
        queries = embeddings.to(torch.promote_types(embeddings.dtype, least))
        queries = queries.reshape(*neighbors.handles.shape[:-1], 1, self.dictionary.dim)
        if self.dictionary._tables.is_cosine:
            # Dividing by the largest coordinate first keeps the squares in range.
            queries = queries / queries.detach().abs().amax(dim=-1, keepdim=True)
            queries = queries / queries.square().sum(dim=-1, keepdim=True).sqrt()

        # One tensor holds each neighbour's key and then its value, so one hook gets both gradients.
        joined = np.concatenate([neighbors.keys, neighbors.values[..., None]], axis=-1)
        entries = torch.from_numpy(joined).to(queries)
        if self.marker.requires_grad and torch.is_grad_enabled():
            entries = self._tracked(entries, neighbors.handles.reshape(-1))
        keys, values = entries[..., :-1], entries[..., -1]

        kernels = ((queries - keys).square().sum(dim=-1) + self.dictionary.delta).reciprocal()
        if (are_present := neighbors.handles >= 0).all():
            return ((kernels * values).sum(dim=-1) / kernels.sum(dim=-1)).to(embeddings.dtype)
        present = torch.from_numpy(are_present).to(queries.device)
        kernels, filled = kernels * present, present[..., 0]
        means = (kernels * values).sum(dim=-1) / torch.where(filled, kernels.sum(dim=-1), 1)
        return torch.where(filled, means, self.dictionary.default).to(embeddings.dtype)

    def _tracked(self, entries: torch.Tensor, handles: NDArray[np.int64]) -> torch.Tensor:
        """The same entries, whose gradients `backward()` will leave here."""
        marker = self.marker
        # At 0, a penalty on the model's weights adds nothing to the marker's gradient.
        marker.data.zero_()
        # Through an empty sum, the entries get a gradient exactly when the marker does.
        tracked = entries + marker[:0].sum().to(entries)
        node = torch.autograd.graph.get_gradient_edge(marker).node

        def keep(gradient: torch.Tensor | None) -> None:
            if gradient is not None and will_accumulate(node):
                self._gradients().add(handles, gradient.detach().flatten(end_dim=-2))

        if self.learning_rate > 0:
            tracked.register_hook(keep)  # type: ignore[no-untyped-call]
        return tracked

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """The marker follows `to()` to any device, but stays float32, as the stored keys do."""

        def move(tensor: torch.Tensor) -> torch.Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no gradients, as with any module."""
        return {**super().__getstate__(), "_pending": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade.dictionary_module_attributes(state, new_marker))  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in state_tensors(self.dictionary).items():
            destination[f"{prefix}dictionary.{name}"] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        start = f"{prefix}dictionary."
        names = [name for name in state_dict if name.startswith(start)]
        tensors = {name.removeprefix(start): state_dict.pop(name) for name in names}
        if not tensors and upgrade.dictionary_was_saved_apart(local_metadata):
            return
        if "header" not in tensors:
            missing_keys.append(f"{start}header")
        else:
            try:
                load_state_tensors(self.dictionary, tensors)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"cannot load {prefix}dictionary: {error}")
            else:
                self.zero_grad()  # The gradients were for entries that are gone.
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
