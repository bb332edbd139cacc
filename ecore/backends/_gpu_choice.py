"""Which GPU an index, or all the tables of a memory, will use."""

from __future__ import annotations

import contextlib
from typing import ClassVar

from ecore.backends import _cuda, _gpu_trial
from ecore.backends._gpu import Gpu


def become_shard(rank: int) -> None:
    """Make this process, which ecore owns, the `rank`-th to share its machine's GPUs."""
    GpuChoice.rank = rank
    Gpu.restores_device = False  # Going back to GPU 0 would make a context there.


class GpuChoice:
    """The GPU that was named, else the current one, else the first that works.

    The current GPU is read as this is made. If there is none yet, it is read again at first use.
    """

    rank: ClassVar[int | None] = None

    def __init__(self, named: int | None) -> None:
        self.number = _cuda.device_in_use() if named is None and self.rank is None else named
        self._gpu: Gpu | None = None

    def follow_current(self) -> None:
        """Call this in the user's thread, just before CUDA is started."""
        Gpu.claim()
        if self.number is not None or self.rank is not None:
            return
        self.number = _cuda.device_in_use()
        # A runtime may have selected a GPU that has no context yet. Its 0 may be a mere default.
        if self.number is None and (cuda := _cuda.loaded_runtime()):
            with contextlib.suppress(_cuda.DeviceError):
                self.number = cuda.device() or None

    def first_working(self, *, warn: bool, or_any: bool = False) -> int:
        """Try the GPUs that may be used, or all. If none works, raise what the first did."""
        count = len(_gpu_trial.cards())
        first = (self.rank or 0) % count if self.number is None else self.number
        others = [n for n in range(count) if n != first] if or_any or self.number is None else []
        errors: list[Exception] = []
        for number in [first, *others]:
            try:
                _gpu_trial.require_working(number, warn=warn)
            except (MemoryError, _cuda.DeviceError) as error:
                errors.append(error)
            else:
                return number
        raise errors[0]

    def settle(self, gpu: Gpu) -> None:
        """Use this GPU, which has started, from now on."""
        self._gpu = gpu

    def gpu(self) -> Gpu:
        """The GPU, which is started if need be."""
        if self._gpu is None:
            self.follow_current()
            self._gpu = Gpu.shared(self.first_working(warn=True))
        return self._gpu
