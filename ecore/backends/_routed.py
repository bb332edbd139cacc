"""What ``"auto"`` builds where there is a GPU: ``faiss-gpu`` with a native tree beside it.

The native router sends each call to whichever has been faster. This module makes the trips that it
asks for, starts the GPU in the background at the first of them, and gives it up if it fails.
"""

from __future__ import annotations

import atexit
import math
import threading
import warnings
import weakref
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore.backends import _faiss_gpu
from ecore.backends._base import Keys, SearchResult, Slots, Span
from ecore.backends._faiss_gpu import FaissGpuBackend
from ecore.backends._gpu import trial as gpu_trial
from ecore.backends._gpu.choice import GpuChoice
from ecore.backends._gpu.cuda import DeviceError, relaxed_capture
from ecore.backends._gpu.shared import Gpu
from ecore.backends._router import Router

#: The GPU is started once it would have saved this long.
START_SECONDS = 0.25
_BACK_OFF = 4  # A full GPU must promise this many times more before each new try.


def describe() -> str:
    """Say how calls are routed on this machine."""
    return (
        "each call goes to the GPU or to the native tree, whichever has been faster for calls of "
        f"its size. The GPU (the current one, else the first that works, of {gpu_trial.count()}) "
        f"is left alone until it would have saved {START_SECONDS} s. If it fails, the tree "
        'answers. backend="faiss-gpu" sends every search to the GPU.'
    )


class _Start(threading.Thread):
    """Tries a GPU and starts CUDA on it, which takes from a second to minutes."""

    def __init__(self, choice: GpuChoice) -> None:
        super().__init__(name="ecore-gpu-start", daemon=True)
        self.choice, self.began = choice, perf_counter()
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            gpu_trial.forget_full_gpus()
            with relaxed_capture():  # The user's thread may be capturing a CUDA graph.
                number = self.choice.first_working(warn=False, start=_faiss_gpu.try_search)
                _faiss_gpu.try_search(number)
            self.choice.settle(Gpu.shared(number))
        except MemoryError as error:
            self.error = error
        except Exception as error:
            self.error = DeviceError(str(error) or type(error).__name__)


@atexit.register
def _finish_starts() -> None:
    """A thread that is still inside CUDA as its libraries unload would crash the process."""
    gpu_trial.exiting.set()
    for thread in threading.enumerate():
        if isinstance(thread, _Start):
            thread.join()


class RoutedTables:
    """What the tables that are routed together share."""

    def __init__(self, tables: Sequence[RoutedBackend]) -> None:
        # The device is asked for a quarter more candidates than there are neighbours.
        self.router = Router([table._keys for table in tables], tables[0]._device.max_k * 4 // 5)
        self._tables = [weakref.ref(table) for table in tables]
        self._choice = tables[0]._device.choice
        self._start_seconds = START_SECONDS
        self.router.rest_device(self._start_seconds)
        self.start: _Start | None = None
        self._has_warned = False

    def is_ready(self) -> bool:
        """Tell whether the GPU has started. Raise what kept it from starting."""
        if not Gpu.is_reachable():
            raise DeviceError("CUDA does not survive a fork; start processes with 'spawn'")
        if self.start is None:
            self._choice.follow_current()
            start = _Start(self._choice)
            try:
                start.start()
            except RuntimeError as error:
                raise MemoryError(f"no thread could be made to start it ({error})") from error
            self.start = start
        if self.start.is_alive():
            if perf_counter() - self.start.began > gpu_trial.SLOW_SECONDS:
                self._warn(f"until its GPU has started. {gpu_trial.SLOW_ADVICE}")
            return False
        if failure := self.start.error:
            self.start = None
            raise failure
        return True

    def fall_back_to_cpu(self, error: Exception) -> None:
        """Give back the tables' device memory. Only a GPU that was full is tried again."""
        is_full = isinstance(error, MemoryError)
        self._start_seconds = self._start_seconds * _BACK_OFF if is_full else math.inf
        # Mark each GPU copy as outdated first, since changes are no longer tracked after this.
        for reference in self._tables:
            if (table := reference()) is not None:
                table._drop_device_copy()
        self.router.rest_device(self._start_seconds)
        self._warn(f"{'while its GPU is full' if is_full else 'from now on'}: {error}")

    def _warn(self, rest: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"the faiss-gpu backend searches on the CPU, with the same results, {rest}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class RoutedBackend(FaissGpuBackend):
    """A `faiss-gpu` index, with the same options, whose tree answers when that is faster."""

    name = "faiss-gpu"

    _group: RoutedTables
    _router: Router
    _number: int  # Among the group's tables.

    def __init__(self, capacity: int, dim: int, *, device: int | None = None) -> None:
        super().__init__(capacity, dim, device=device)
        self._clears_seen = None  # No change is listed for the device before its first upload.
        self._join([self])

    @classmethod
    def check_usable(cls) -> None:
        _faiss_gpu.require_a_gpu()

    def search(self, queries: ArrayLike, k: int, *, allow: ArrayLike | None = None) -> SearchResult:
        if allow is not None:
            return super().search(queries, k, allow=allow)
        return self._router.search(self._number, self, queries, k)

    @classmethod
    def _join(cls, tables: Sequence[Any]) -> None:
        super()._join(tables)
        group = RoutedTables(tables)
        for number, table in enumerate(tables):
            table._group, table._router, table._number = group, group.router, number

    def _check_choice(self, choice: GpuChoice) -> None:
        # A trial would make a context. With no GPU at all, as for a pickle, the tree answers.
        if choice.number and 0 < gpu_trial.count() <= choice.number:
            raise DeviceError(f"there is no GPU {choice.number}")

    def _take_changes(self) -> tuple[Slots, NDArray[np.bool_]] | None:
        return self._router.take_changes(self._number)

    def _search_tables(self, spans: Sequence[Span], queries: Keys, k: int) -> SearchResult | None:
        try:
            if not self._group.is_ready():
                return None
            began = perf_counter()
            found = super()._search_tables(spans, queries, k)
        except (MemoryError, DeviceError) as error:
            self._group.fall_back_to_cpu(error)
            return None
        self._router.device_took(perf_counter() - began)
        return found

    def _drop_device_copy(self) -> None:
        self._clears_seen, self._room = None, 0
        self._device.release()
