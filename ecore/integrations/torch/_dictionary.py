"""The differentiable dictionary as a layer of a torch model."""

from __future__ import annotations

import functools

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_flag, as_float
from ecore._core.public import public_in
from ecore.episodic import DifferentiableDictionary

Actions = ArrayLike | torch.Tensor


@public_in("ecore.integrations.torch")
class DictionaryModule(torch.nn.Module):
    """Reads Q from a dictionary so that gradients reach the encoder, the keys and the values.

    The search runs on the dictionary's backend, and the kernel on the embeddings' device. Stored
    keys and values are not parameters, since a batch reaches only a few of them: ``backward()``
    leaves their gradients here, and `step` applies them. For the same reason ``state_dict()``
    leaves the dictionary out. Save it with its own `save`.

    Args:
        dictionary: The memory to read. Write to it directly.
        learning_rate: The rate of `step`, which may be changed later. At 0 no gradient is kept for
            the dictionary. Otherwise call `step` or `zero_grad` after each ``backward()``: an
            optimizer's ``zero_grad()`` does not reach these gradients.
    """

    def __init__(self, dictionary: DifferentiableDictionary, *, learning_rate: float) -> None:
        super().__init__()
        if not isinstance(dictionary, DifferentiableDictionary):
            came = type(dictionary).__name__
            raise TypeError(f"dictionary must be a DifferentiableDictionary, got {came}")
        self.dictionary = dictionary
        self.learning_rate = as_float(learning_rate, "learning_rate", 0)
        self._handles: list[NDArray[np.int64]] = []
        self._gradients: list[torch.Tensor] = []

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

        Returns how many neighbours were still stored. Raises ValueError, and changes nothing, if a
        gradient is not finite.
        """
        if not self._handles:
            return 0
        gradients = torch.cat(self._gradients)
        live = self.dictionary.apply_gradients(
            np.concatenate(self._handles),
            gradients[:, :-1],
            gradients[:, -1],
            learning_rate=self.learning_rate,
        )
        self.zero_grad()
        return live

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that `step` would apply."""
        super().zero_grad(set_to_none)
        self._handles, self._gradients = [], []

    def _read(self, embeddings: torch.Tensor, actions: Actions | None, touch: bool) -> torch.Tensor:
        neighbors = self.dictionary.query(embeddings, actions, touch=touch)
        # The gradient contains 1/δ², which half precision never holds, and float32 not always.
        least = torch.float32 if 1e-12 <= self.dictionary.delta <= 1e12 else torch.float64
        queries = embeddings.to(torch.promote_types(embeddings.dtype, least))
        queries = queries.reshape(*neighbors.handles.shape[:-1], 1, self.dictionary.dim)
        if self.dictionary._tables.is_cosine:
            # Dividing by the largest coordinate first keeps the squares in range.
            queries = queries / queries.detach().abs().amax(dim=-1, keepdim=True)
            queries = queries / queries.square().sum(dim=-1, keepdim=True).sqrt()

        # One leaf holds each neighbour's key and then its value, so one hook gets both gradients.
        parts = [torch.from_numpy(neighbors.keys), torch.from_numpy(neighbors.values[..., None])]
        entries = torch.cat([part.to(queries) for part in parts], dim=-1)
        if self.learning_rate > 0 and torch.is_grad_enabled():
            keep = functools.partial(self._keep_gradient, neighbors.handles.reshape(-1))
            entries.requires_grad_().register_post_accumulate_grad_hook(keep)  # type: ignore[no-untyped-call]
        keys, values = torch.split(entries, [self.dictionary.dim, 1], dim=-1)

        present = torch.from_numpy(neighbors.handles >= 0).to(queries.device)
        kernels = present / ((queries - keys).square().sum(dim=-1) + self.dictionary.delta)
        filled = present[..., 0]
        means = (kernels * values[..., 0]).sum(dim=-1) / torch.where(filled, kernels.sum(dim=-1), 1)
        return torch.where(filled, means, self.dictionary.default).to(embeddings.dtype)

    def _keep_gradient(self, handles: NDArray[np.int64], entries: torch.Tensor) -> None:
        assert entries.grad is not None
        self._handles.append(handles)
        self._gradients.append(entries.grad.detach().flatten(end_dim=-2).cpu())
        entries.grad = None  # A second backward pass through this graph must not count it again.
