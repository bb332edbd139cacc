"""Reports bad values that only the device has seen, without waiting for it.

The first fault is kept in one int64 on the device: its message's number, above its place. On a CUDA
device each call also queues a copy of it to pinned memory, where a later call finds it.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

#: Each kind of fault, with a mask of the places that have it. A kind may come more than once.
Found = list[tuple[str, Tensor]]

_PLACE_BITS = 32

_ROW = "row {place} of a call to add, which was not stored,"
_PRIORITY_RULE = "must be finite, at least 0, and small enough for priority**alpha to be summed"
_MESSAGES = {
    "bad reward": f"reward must be finite, but {_ROW} had one that is not",
    "bad priority": f"priority {_PRIORITY_RULE}, but {_ROW} had one that is not",
    "bad update": f"priorities {_PRIORITY_RULE}, but number {{place}} was not, and was skipped",
    "bad env_ids": "env_ids must be distinct and below num_envs, but number {place} was not, and "
    "was skipped",
    "bad beta": "beta must be finite and at least 0, but a batch was weighted by one that is not",
    "empty": "a batch was drawn with no step stored, or with every priority 0. Its handles are -1, "
    "and its weights 0",
    "overflow": "the n-step reward in row {place} of a batch overflowed float32: scale the rewards",
    "no final obs": "with autoreset='same_step', info['final_obs'] must hold the last observation "
    f"of each episode that ends, but {_ROW} had none. Pass the info that the step returned. "
    "If next_obs is already the last observation, use autoreset='disabled'",
    "undeclared reset": f"{_ROW} started from an episode's final observation, with no reward and "
    "no flag, as a row does that only resets its environment. Pass autoreset='next_step', or "
    "autoreset='disabled' if such rows are real steps",
    "unclear reset": f"{_ROW} came after an episode's end, but did not start from its final "
    "observation, so it may be a reset or a real step. Call end_episodes() when you reset the "
    "environments yourself, and otherwise pass the final observation on as obs",
    "reused obs": f"{_ROW} had an obs that the environment has overwritten with next_obs. Copy "
    "each observation before the next step, reset()'s too, as in obs = next_obs.clone()",
    "mixed stream": f"{_ROW} did not follow the step before it, but went on from an earlier one, "
    "so several environments seem to share one stream. Declare num_envs, and give each its own "
    "env_ids. If it is one environment that was reset, call end_episodes() at each reset",
    "unchecked cuts": "n-step windows were drawn, though most steps do not follow the one before, "
    "as when several environments share one stream. Declare num_envs, or make the buffer with "
    "n_step=, so that it checks each step",
}


class Faults:
    """The kinds of fault are those above, and a cast of each of the `leaves`, under its name."""

    def __init__(self, leaves: Iterable[str], device: torch.device) -> None:
        cast = f"must fit its dtype, but {_ROW} had a value that a cast would change"
        messages = _MESSAGES | {name: f"{name} {cast}" for name in leaves}
        self._messages = list(messages.values())
        self._codes = {kind: (i + 1) << _PLACE_BITS for i, kind in enumerate(messages)}
        self.first = torch.zeros((), dtype=torch.int64, device=device)
        self._pinned = None
        if device.type == "cuda":
            self._pinned = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=True)

    def note(self, found: Found, count: int) -> Tensor:
        """Keeps one of these faults, unless one is still unreported. Returns the sound places."""
        codes = self.first.new_zeros(count)
        for kind, is_bad in reversed(found):
            codes.masked_fill_(is_bad, self._codes[kind])
        if count > 0:
            code, place = codes.max(0)  # With no fault, both are 0.
            self.first.copy_(torch.where(self.first.bool(), self.first, code + place))
        if self._pinned is not None and not torch.compiler.is_compiling():
            self._pinned.copy_(self.first, non_blocking=True)
        return codes.logical_not()

    def raise_first(self, *, wait: bool) -> None:
        """Raises ValueError once for a fault. Without `wait`, it must have reached the host."""
        if self.first.is_meta:
            return
        if not (wait or self.first.is_cpu) and (self._pinned is None or not int(self._pinned)):
            return
        if code := int(self.first):
            self.first.zero_()
            if self._pinned is not None:
                self._pinned.copy_(self.first)
            number, place = divmod(code, 1 << _PLACE_BITS)
            message = self._messages[number - 1].replace("{place}", str(place))
            raise ValueError(f"{message}. (That was an earlier call. This one did nothing.)")
