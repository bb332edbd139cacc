"""The actor behind one shard of a replay buffer."""

from __future__ import annotations

import collections
import functools
import pickle
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._persistent import load
from ecore._persistent.state import CheckpointError
from ecore.integrations.ray._claims import Claims, Collector, Stream
from ecore.integrations.ray._delivery import Delivery, Loss, Message
from ecore.integrations.ray._shards import ShardError
from ecore.replay import ReplayBuffer
from ecore.replay._config import encode
from ecore.replay._exporting import Stretch, read_runs
from ecore.replay._nearest import Nearest
from ecore.replay._writers.losses import Losses
from ecore.replay._writers.packed import PackedSteps

#: The largest priority of each channel in which it has risen, for the other shards to adopt.
Maxima = dict[str | None, float]

_EPISODE_BYTES_A_TRIP = 4 << 20


def handle_keys(result: Any) -> set[str]:
    """The keys that hold handles, if this is a batch."""
    return {"handle", "step_handle"}.intersection(result if isinstance(result, dict) else ())


def mask_bits(shards: int) -> int:
    """The widest mask that leaves room in an int64 for the shard's number."""
    return 63 - shards.bit_length()


def masked(handles: NDArray[np.int64], mask: int) -> NDArray[np.int64]:
    """Its own inverse. -1 stays -1."""
    return np.where(handles < 0, handles, handles ^ mask) if mask else handles


def _marking_padding(read: Callable[..., dict[str, Any]], fields: Any) -> dict[str, Any]:
    """Reads sequences whose padding has the "env_id" -1, as 0 is one of this shard's own."""
    names = [fields] if isinstance(fields, str) else fields
    if names is None or "env_id" not in names:
        return read()
    batch = read(fields=[*names, "valid"])
    valid = batch["valid"] if "valid" in names else batch.pop("valid")
    batch["env_id"][~valid] = -1
    return batch


class ReplayShard:
    """A local buffer. Handles and environment numbers are its own here.

    Handles go in and out XORed with a mask. A restored buffer would issue again the handles that
    followed its save, so it gets a new random mask, under which no earlier handle names a step.
    """

    def __init__(self, number: int) -> None:
        self._held: ReplayBuffer | None = None
        self._number = number
        self._mask = 0
        self._shared: Maxima = {}
        self._claims = claims = Claims(number)
        self._deliveries = collections.defaultdict[Collector, Delivery](lambda: Delivery(claims))
        self._losses = Losses()
        self._writing: Future[None] | None = None

    @property
    def _buffer(self) -> ReplayBuffer:
        if self._held is None:
            raise ShardError(f"shard {self._number} is not restored yet", self._number)
        return self._held

    def open(self, options: dict[str, Any], seed: int, mask: int) -> None:
        self._hold(ReplayBuffer(**options, seed=seed), mask)

    def _hold(self, buffer: ReplayBuffer, mask: int) -> None:
        self._held, self._shared, self._mask = buffer, {}, mask
        self._claims.forget_senders()
        for delivery in self._deliveries.values():
            delivery.restart_call()

    def load(
        self, path: str, callbacks: dict[str, Any], expected: dict[str, Any] | None, mask: int
    ) -> dict[str, Any]:
        """Takes up a saved shard, if it has the options expected, and returns its options."""
        buffer = load(path, **callbacks)
        if not isinstance(buffer, ReplayBuffer):
            raise CheckpointError(f"{path} does not hold a replay buffer")
        options = buffer._config.options()
        if expected and encode(options, "", {}) != encode(expected, "", {}):
            raise CheckpointError(f"{path} is from a buffer with other options")
        self._hold(buffer, mask)
        return options

    def save(self, path: str) -> int:
        """Writes the buffer's file, and returns the mask to load it with."""
        self._buffer.save(path)
        return self._mask

    def checkpoint(self, manifest: str) -> int:
        """Starts a checkpoint, and returns the mask to load it with."""
        path = Path(manifest)
        self._writing = self._buffer._checkpoint(path.parent, path.name, wait=False)
        return self._mask

    def has_checkpointed(self) -> bool:
        """False while it is still writing. Raises the checkpoint's failure, once."""
        if self._writing is not None and self._writing.done():
            finished, self._writing = self._writing, None
            finished.result()
        return self._writing is None

    def call(self, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if method != "reseed":  # The other shards would go on with that.
            self._losses.raise_unread()
        function = functools.partial(getattr(self._buffer, method), *arguments, **options)
        pads_with_zeros = options.get("length") is not None and options.get("pad") != "edge"
        result = (
            _marking_padding(function, options.get("fields")) if pads_with_zeros else function()
        )
        for key in handle_keys(result):
            result[key] = self._masked(result[key])
        return result

    def call_on(self, method: str, handles: Any, options: dict[str, Any]) -> Any:
        """As `call`, for a method that takes handles first."""
        return self.call(method, (self._masked(handles),), options)

    def end_episodes(self, env_ids: NDArray[np.int64], bootstrap: Any, discard: bool) -> None:
        self._buffer.end_episodes(env_ids, bootstrap=bootstrap, discard=discard)
        self._claims.note_ending(env_ids)

    def handles(self) -> NDArray[np.int64]:
        self._losses.raise_unread()
        return self._masked(self._buffer.handles())

    def nearest(self, keys: NDArray[np.float32], k: int, pinned_only: bool) -> Nearest:
        self._losses.raise_unread()
        distances, handles = self._buffer.nearest(keys, k, pinned_only=pinned_only)
        return distances, self._masked(handles)

    def runs(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        self._losses.raise_unread()
        handles, ends = self._buffer._engine.runs()
        return self._masked(handles), ends

    def read_episodes(
        self, handles: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> tuple[list[bytes], int]:
        """The first few of these runs, and how many handles that used up.

        Each is pickled, which measures it, and gives the caller arrays that it can write to.
        """
        reader, pickles, nbytes, used = self._buffer._run_reader(), [], 0, 0

        def read(run: NDArray[np.int64]) -> Stretch:
            nonlocal used
            stretch = reader.read_stretch(run)
            used += stretch[1]
            return stretch

        for episode in read_runs(read, self._masked(handles), ends):
            pickles.append(pickle.dumps(episode, protocol=4))
            if (nbytes := nbytes + len(pickles[-1])) >= _EPISODE_BYTES_A_TRIP:
                break
        return pickles, used

    def _masked(self, handles: NDArray[np.int64]) -> NDArray[np.int64]:
        return masked(handles, self._mask)

    def largest_handle(self) -> int:
        """No handle that this shard has issued is greater."""
        return self._buffer._engine.largest_handle() | self._mask

    def check(self, steps: PackedSteps, sender: int) -> None:
        self._buffer._intake().check(self._claims.catch_up(sender, steps, self._buffer))

    def store(self, steps: PackedSteps, sender: int) -> tuple[NDArray[np.int64], Maxima, list[str]]:
        """Returns the steps' (T, n) handles, and any warnings."""
        marked = self._claims.catch_up(sender, steps, self._buffer)
        with warnings.catch_warnings(record=True) as caught:
            handles = self._buffer._intake().store(marked)
        self._claims.note_sender(sender, steps)
        return self._masked(handles), self.risen_maxima(), [str(one.message) for one in caught]

    def ask(self, writer: Collector, streams: list[Stream]) -> None:
        self._claims.ask(writer, streams, self._buffer)

    def release(self, writer: Collector, streams: list[Stream]) -> None:
        self._claims.release(writer, streams)

    def write(self, message: Message) -> tuple[Maxima, list[str]]:
        """Makes a writer's calls, up to any that raises. Returns any warnings."""
        with warnings.catch_warnings(record=True) as caught:
            self._deliveries[message.writer].store(message, self._buffer)
        return self.risen_maxima(), [str(one.message) for one in caught]

    def discard_failed(self, message: Message) -> int:
        return self._deliveries[message.writer].discard_failed(message, self._buffer)

    def write_what_can_be(self, message: Message) -> tuple[Maxima, list[Loss]]:
        losses = self._deliveries[message.writer].store_what_can_be(message, self._buffer)
        return self.risen_maxima(), losses

    def report(self, losses: list[Loss]) -> None:
        """Has the next call that reads this shard raise them, whichever process makes it."""
        for loss in losses:
            self._losses.report(*loss)

    def overwrite(self, handles: Any, values: PackedSteps) -> int:
        rows = self._buffer._converter.unpack(values, self._masked(handles))
        return self._buffer._store.overwrite(rows)

    def update(self, handles: Any, priorities: Any, channel: str | None) -> tuple[int, Maxima]:
        live = self._buffer.update_priorities(self._masked(handles), priorities, channel=channel)
        return live, self.risen_maxima()

    def clear(self) -> None:
        self._buffer.clear()
        self._shared = {}

    def maxima(self) -> Maxima:
        channels = self._buffer._config.prioritized_channels()
        return {channel: self._buffer._priority_stats(channel)[3] for channel in channels}

    def risen_maxima(self) -> Maxima:
        risen = {name: p for name, p in self.maxima().items() if p > self._shared.get(name, 1)}
        self._shared.update(risen)
        return risen

    def adopt(self, maxima: Maxima) -> None:
        for channel, priority in maxima.items():
            self._buffer._engine.raise_max_priority(priority, channel)
            self._shared[channel] = max(priority, self._shared.get(channel, 1))
