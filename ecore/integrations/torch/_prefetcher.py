"""An iterator that prepares the next batches while the learner works on this one."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from ecore._core.checks import as_int
from ecore.backends._gpu import cuda as cuda_api
from ecore.integrations.torch._tensors import map_tensors, to_tensors


def _prepare_thread(gpu: torch.device) -> None:
    torch.cuda.set_device(gpu)  # A new thread starts on GPU 0, and would make a context there.
    # Otherwise its pinning and waiting would spoil any CUDA graph that the learner is capturing.
    cuda_api.swap_capture_mode(cuda_api.RELAXED_CAPTURE)


class Prefetcher:
    """Yields `sample()`'s batches as tensors on `device`, drawn `depth` ahead in one thread.

    Drawing starts at the first `next`, so the buffer may be empty until then. What `sample` raises
    is raised by the `next` that would have returned that batch, and closes the iterator;
    StopIteration thus ends it. Use it from one thread, and `close` it, as a `with` block does.

    A batch misses the writes and priority updates made since it was drawn, and their order against
    the draws depends on timing: a seeded run that prefetches does not repeat exactly.

    Args:
        sample: A function of no arguments, such as `lambda: buffer.sample(256)`. It must return
            fresh arrays, so no `out=`.
        device: Where the tensors go. For a CUDA device, batches go through pinned memory on a
            stream of their own, and other threads may capture CUDA graphs meanwhile. That path has
            never run on a GPU.
        depth: How many batches are drawn ahead.
    """

    def __init__(
        self, sample: Callable[[], Any], *, device: torch.device | str = "cpu", depth: int = 2
    ) -> None:
        if not callable(sample):
            raise TypeError(
                f"sample must be a function, such as lambda: buffer.sample(256), got {sample!r}"
            )
        self._sample = sample
        self._depth = as_int(depth, "depth", 1, 1024)
        # This fails now if the device is unusable, and turns "cuda" into this thread's own GPU.
        self._device = torch.empty(0, device=device).device
        self._stream: torch.cuda.Stream | None = None
        prepare = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
            prepare = functools.partial(_prepare_thread, self._device)
        self._worker = ThreadPoolExecutor(1, "ecore-prefetch", initializer=prepare)
        self._pending: deque[Future[Any]] = deque()
        self._process = os.getpid()
        self._closed = False

    def __iter__(self) -> Prefetcher:
        return self

    def __next__(self) -> Any:
        if os.getpid() != self._process:
            raise RuntimeError("a Prefetcher's thread does not survive a fork: make a new one here")
        if self._closed:
            raise StopIteration
        while len(self._pending) <= self._depth:
            self._pending.append(self._worker.submit(self._fetch))
        try:
            batch = self._pending[0].result()  # It stays queued, so Ctrl-C here loses nothing.
        except Exception:
            self.close()
            raise
        self._pending.popleft()
        if self._stream is not None:
            # Otherwise torch may give this memory to the next upload while kernels still read it.
            consumer = torch.cuda.current_stream(self._device)
            map_tensors(lambda tensor: tensor.record_stream(consumer), batch)
        return batch

    def _fetch(self) -> Any:
        batch = self._sample()
        if self._stream is None:
            return to_tensors(batch, self._device)
        with torch.cuda.stream(self._stream):
            batch = map_tensors(self._upload, batch)
        self._stream.synchronize()
        return batch

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(
            self._device, non_blocking=True
        )

    def close(self) -> None:
        """Waits for a draw in progress, drops the batches drawn ahead, and ends the thread."""
        self._closed = True
        self._worker.shutdown(cancel_futures=True)
        self._pending.clear()

    def __enter__(self) -> Prefetcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
