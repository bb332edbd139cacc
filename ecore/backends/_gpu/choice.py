"""Which GPU an index, or all the tables of a memory, will use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import ClassVar

from ecore.backends._gpu import cuda as cuda_api
from ecore.backends._gpu import trial as gpu_trial
from ecore.backends._gpu.shared import Gpu, users_device


def become_shard(rank: int) -> None:
    """Make this process, which ecore owns, the `rank`-th to share its machine's GPUs."""
    GpuChoice.rank = rank
    Gpu.restores_device = False  # Going back to GPU 0 would make a context there.


class GpuChoice:
    """The GPU that was named, else the current one, else the first that works.

    The current GPU is read as this is made. If there is none yet, it is read again at first use.
    It is given up if it cannot search, but not if it is only full: the others may be other ranks'.
    """

    rank: ClassVar[int | None] = None

    def __init__(self, named: int | None) -> None:
        self.number = users_device() if named is None and self.rank is None else named
        self._is_named = named is not None
        self._gpu: Gpu | None = None

    def follow_current(self) -> None:
        """Call this in the user's thread, just before CUDA is started."""
        Gpu.claim()
        if self.number is not None or self.rank is not None:
            return
        self.number = users_device()
        # A runtime may have selected a GPU that has no context yet. Its 0 may be a mere default.
        if self.number is None and (cuda := cuda_api.loaded_runtime()):
            with contextlib.suppress(cuda_api.DeviceError):
                self.number = cuda.device() or None

    def first_working(
        self, *, warn: bool, or_any: bool = False, start: Callable[[int], object] | None = None
    ) -> int:
        """Try the GPUs that may be used, or all. If none works, raise what the first did.

        Only `start` can tell whether another process holds a GPU that gets no trial in a child.
        """
        count = len(gpu_trial.cards())
        first = (self.rank or 0) % count if self.number is None else self.number
        errors: list[Exception] = []
        for number in [first, *(n for n in range(count) if n != first)]:
            try:
                gpu_trial.require_working(number, warn=warn)
                if start and gpu_trial.is_exclusive(number):
                    start(number)
            except (MemoryError, cuda_api.DeviceError) as error:
                must_stay = self._is_named or isinstance(error, MemoryError)
                if number == self.number and must_stay and not or_any:
                    raise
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
            self._gpu = Gpu.shared(self.first_working(warn=True, start=Gpu.shared))
        return self._gpu
