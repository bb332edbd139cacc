"""Reports bad values that only the device has seen, without waiting for it.

The first fault is kept in one int64 on the device: its message's number, above its place. On a CUDA
device each call also queues a copy of it to pinned memory, where a later call finds it.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

#: Each kind of fault, with a mask of the places that have it. A kind may come more than once.
Found = list[tuple[str, Tensor]]

_PLACE_BITS = 32


class Faults:
    """`messages` has one for each kind of fault, in which "{place}" stands for its place."""

    def __init__(self, messages: Mapping[str, str], device: torch.device) -> None:
        self._messages = list(messages.values())
        self._codes = {kind: (i + 1) << _PLACE_BITS for i, kind in enumerate(messages)}
        self.first = torch.zeros((), dtype=torch.int64, device=device)
        self._pinned = None
        if device.type == "cuda":
            self._pinned = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=True)

    def note(self, found: Found, places: Tensor) -> Tensor:
        """Keeps one of these faults, unless one is still unreported. Returns the sound places."""
        codes = torch.zeros_like(places)
        for kind, is_bad in reversed(found):
            codes = torch.where(is_bad, self._codes[kind] + places, codes)
        if places.numel() > 0:
            self.first.copy_(torch.where(self.first > 0, self.first, codes.amax()))
        if self._pinned is not None and not torch.compiler.is_compiling():
            self._pinned.copy_(self.first, non_blocking=True)
        return codes == 0

    def raise_first(self, *, wait: bool) -> None:
        """Raises ValueError once for a fault. Without `wait`, it must have reached the host."""
        if self.first.is_meta or torch.compiler.is_compiling():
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
