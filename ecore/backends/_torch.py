"""The ``torch`` backend: a matrix product and ``topk``, on any torch device."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._core.options import fixed_options
from ecore.backends._base import BackendUnavailableError, Keys, Slots, is_forked
from ecore.backends._flat import Device, FlatBackend
from ecore.backends._gpu.cuda import TF32_ROUNDOFF, forced_roundoff, relaxed_capture

# Distances computed at once: a cache's worth on the CPU, enough to hide launches on a GPU.
_CPU_TILE = 1 << 21
_GPU_TILE = 1 << 26

_ROUNDOFF = {"none": 0.0, "ieee": 0.0, "highest": 0.0, "tf32": TF32_ROUNDOFF, "high": TF32_ROUNDOFF}
_BFLOAT16_ROUNDOFF = 2.0**-7


def _default_device(torch: Any) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


class TorchDevice(Device):
    """Keys and norms in two tensors, which are searched a tile at a time."""

    max_queries = 256

    def __init__(self, dim: int, device: object) -> None:
        self._torch = torch = importlib.import_module("torch")
        self._dim = dim
        self._pid = os.getpid()
        wanted = _default_device(torch) if device is None else device
        try:
            wanted = torch.device(wanted)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device must name a torch device, got {device!r}") from error
        self._where = wanted
        try:
            with self._working():
                probe = torch.zeros(1, device=wanted)
                probe.cpu()
        except Exception as error:
            raise BackendUnavailableError(
                f"backend 'torch' cannot use the device '{wanted}': {error}. To fix it: install "
                "a torch build for that device, or pass another `device`"
            ) from error
        self._where = probe.device
        self._on_cpu = self._where.type == "cpu"
        self.allocate(0)

    def is_reachable(self) -> bool:
        return self._on_cpu or os.getpid() == self._pid

    def product_roundoff(self) -> float:
        # The setting is global and belongs to the user's model, so it is allowed for, not changed.
        backends = self._torch.backends
        library = backends.mkldnn if self._where.type in ("cpu", "xpu") else backends.cuda
        try:
            precision = library.matmul.fp32_precision
        except (AttributeError, AssertionError):  # Before torch 2.9.
            precision = self._torch.get_float32_matmul_precision()
        roundoff = _ROUNDOFF.get(precision, _BFLOAT16_ROUNDOFF)
        if self._where.type != "cuda":
            return roundoff
        torch_forces = os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1"
        return max(roundoff, TF32_ROUNDOFF if torch_forces else forced_roundoff())

    def allocate(self, rows: int) -> None:
        torch = self._torch
        self._keys: Any = None
        self._norms: Any = None
        try:
            with self._working():
                self._keys = torch.empty((rows, self._dim), dtype=torch.float32, device=self._where)
                self._norms = torch.empty(rows, dtype=torch.float32, device=self._where)
        except RuntimeError as error:
            raise MemoryError(
                f"the device '{self._where}' has no room for {rows} keys of width {self._dim}; "
                f"free some of its memory, or use backend='kdtree' ({error})"
            ) from error

    def write(self, rows: Slots, keys: Keys, norms: NDArray[np.float32]) -> None:
        self._avoid_lost_threads()
        with self._working():
            where = self._send(rows)
            self._keys[where] = self._send(keys)
            self._norms[where] = self._send(norms)

    def search(self, queries: Keys, size: int, k: int) -> tuple[NDArray[np.float32], Slots]:
        self._avoid_lost_threads()
        torch = self._torch
        step = max(k, (_CPU_TILE if self._on_cpu else _GPU_TILE) // len(queries))
        with self._working():
            sent = self._send(queries)
            tiles = [
                self._nearest(sent, at, min(at + step, size), k) for at in range(0, size, step)
            ]
            scores, rows = tiles[0]
            if len(tiles) > 1:
                scores, rows = (torch.cat(parts, dim=1) for parts in zip(*tiles, strict=True))
                scores, best = scores.topk(k, largest=False, sorted=False)
                rows = rows.gather(1, best)
            distances = scores + (sent * sent).sum(dim=1, keepdim=True)
            return distances.cpu().numpy(), rows.cpu().numpy()

    def _nearest(self, queries: Any, start: int, stop: int, k: int) -> tuple[Any, Any]:
        """Return |x|^2 - 2 q.x for the best rows in a range, and those rows."""
        keys, norms = self._keys[start:stop], self._norms[start:stop]
        scores = queries.new_empty((len(queries), stop - start))
        # Autocast leaves a call with `out=` in float32.
        self._torch.addmm(norms, queries, keys.T, alpha=-2, out=scores)
        scores, rows = scores.topk(min(k, stop - start), largest=False, sorted=False)
        return scores, rows + start if start else rows

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Ignores the caller's grad mode, and spoils no CUDA graph that another thread captures."""
        capture = relaxed_capture() if self._where.type == "cuda" else contextlib.nullcontext()
        with self._torch.inference_mode(), capture:
            yield

    def _send(self, array: NDArray[Any]) -> Any:
        return self._torch.from_numpy(array).to(self._where)

    def _avoid_lost_threads(self) -> None:
        if is_forked():
            self._torch.set_num_threads(1)


@fixed_options()
class TorchBackend(FlatBackend):
    """An exact flat search on a torch device: CUDA, ROCm, Apple's GPUs or the CPU.

    It has run only on the CPU.

    Args:
        capacity: The number of slots.
        dim: The keys' width.
        device: Anything that ``torch.device`` takes. The default is CUDA or ROCm if present,
            else MPS, else the CPU.
    """

    name = "torch"
    install_hint = "install ecore's `torch` extra, or `pip install torch`"

    def __init__(self, capacity: int, dim: int, *, device: object = None) -> None:
        super().__init__(capacity, dim)
        self._device = TorchDevice(self.dim, device)

    @classmethod
    def check_usable(cls) -> None:
        importlib.import_module("torch")
