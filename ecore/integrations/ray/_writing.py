"""Sends converted steps, each to its stream's shard.

Environment e is stream e div n of shard e mod n.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import dataclasses
import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ecore.integrations.ray._claims import Collector, Stream, new_sender
from ecore.integrations.ray._delivery import Loss, Message, steps_in
from ecore.integrations.ray._replay_shard import Maxima
from ecore.integrations.ray._shards import ShardError, Shards, is_death, is_worker
from ecore.replay._bindings.packing import StepQueue
from ecore.replay._bindings.rows import StepRows
from ecore.replay._config import Config
from ecore.replay._writers.base import Writer, repeat_warnings
from ecore.replay._writers.losses import Losses
from ecore.replay._writers.packed import Call

#: The seconds for which steps wait for a full batch. A worker that Ray ends runs no handlers.
LONGEST_DELAY = 0.1
# The last steps of a stream's holder may be on their way, or its process may be ending.
_PAUSES_BETWEEN_QUESTIONS = (0.1, 0.2, 0.4, 0.8, 1.6)

#: What this process's writers have lost, by the name of their shards.
_losses = collections.defaultdict[str, Losses](Losses)


def raise_unread_losses(shards: Shards) -> None:
    if shards.name in _losses:
        _losses[shards.name].raise_unread()


def split(call: Call, count: int) -> dict[int, Call]:
    """Each shard's part of the call."""
    own, owners = np.divmod(call.env_ids, count)
    return {
        shard: call.in_lanes(owners == shard, own[owners == shard])
        for shard in np.unique(owners).tolist()
    }


def share_maxima(shards: Shards, reported: Iterable[Maxima]) -> None:
    """Tells every shard of a new largest priority, which new steps get wherever they land."""
    largest: Maxima = {}
    for channel, priority in itertools.chain.from_iterable(each.items() for each in reported):
        largest[channel] = max(priority, largest.get(channel, 0))
    if largest and len(shards) > 1:
        # A dead shard must not fail a call that did not need it. It catches up when restored.
        shards.call_living("adopt", largest)


@dataclasses.dataclass
class Pending:
    """A message that a shard has not yet confirmed."""

    number: int
    calls: list[Call]
    releases: bool
    reply: Any = None  # None if it must be sent, or sent again.


class ShardWriter(Writer):
    """Adds steps without waiting for the shards. `ShardedReplayBuffer.writer` makes one.

    Each call is checked and copied at once, and returns None instead of handles. Steps are sent
    within a tenth of a second, so a collector that is killed loses only its very latest. The writer
    flushes at the end of a `with` block, and when it is dropped or the driver exits.

    The first call for an environment waits for its shard, and raises ValueError if another writer
    is in the middle of an episode there. That one lets go at the end of its `with` block, when it
    is dropped, or when its process ends.

    An error may be for an earlier call, whose steps are then kept and sent again, unless their
    shard is dead. The call that raises it adds nothing, and nothing more is sent until you add or
    flush again. `discard_failed` also gives up the neighbouring calls that had the same `env_ids`
    and travelled with the failed one.

    A writer that is dropped with such a call gives it up if it still fails, and stores the rest.
    The buffer's next call in that process then raises RuntimeError, or else the exit does. A Ray
    worker may never make another, so its loss is logged, and raised by any copy's next read.

    An actor that ends normally drops its attributes, and so flushes. A worker that ends while a
    global or a reference cycle holds its writer loses its very latest steps too: use `with` there,
    or flush in the actor's `__ray_shutdown__`.
    """

    def __init__(self, shards: Shards, config: Config, batch_size: int, max_pending: int) -> None:
        super().__init__(config, batch_size, max_pending)
        self._shards, self._queue = shards, StepQueue(config)
        self._collector = Collector(new_sender(), shards.node, os.getpid(), len(shards))
        self._numbers = [0] * len(shards)
        self._granted: set[Stream] = set()  # These have the buffer's numbers for environments.
        self._shards_to_release: set[int] = set()
        self._warned: set[str] = set()
        self._pending = [collections.deque[Pending]() for _ in range(len(shards))]
        self._process: int | None = os.getpid()
        self._has_timer = False
        _writers.add(self)
        # The handler that was registered last runs first, and this one must run before Ray's own.
        atexit.unregister(_flush_all)
        atexit.register(_flush_all)

    def _store_converted_rows(self, rows: StepRows) -> None:
        with self._lock:
            if (streams := self._queue.streams_if_new(rows)) is not None:
                self._ask_for(itertools.product(streams[0], [streams[1]]))
            self._end_new_envs(rows)
            if not self._has_timer:
                self._start_timer()
            if not self._queue.put(rows, self._batch_size):
                # Waiting may raise. It comes first, so that the call can simply be made again.
                self._wait_until(self._max_pending - 1)
                self._queue.put(rows)
                self._send()

    def _ask_for(self, streams: Iterable[Stream]) -> None:
        """Returns once it has been granted all of these. If it raises, it has taken none."""
        if not (new := set(streams) - self._granted):
            return
        count, parts = len(self._shards), collections.defaultdict[int, list[Stream]](list)
        for env, pinned in sorted(new):
            parts[env % count].append((env // count, pinned))
        with contextlib.ExitStack() as on_failure:
            for shard, own in sorted(parts.items()):  # In this order, one of two rivals gets all.
                self._ask_shard(shard, own)
                on_failure.callback(self._shards.call, "release", {shard: (self._collector, own)})
            on_failure.pop_all()
        self._granted |= new
        self._shards_to_release.update(parts)

    def _ask_shard(self, shard: int, streams: list[Stream]) -> None:
        question = {shard: (self._collector, streams)}
        for pause in _PAUSES_BETWEEN_QUESTIONS:
            with contextlib.suppress(ValueError):
                self._shards.call("ask", question)
                return
            time.sleep(pause)
        self._shards.call("ask", question)

    def _start_timer(self) -> None:
        self._wait_until(self._max_pending)  # The last timer sent without waiting for room.
        timer = threading.Timer(LONGEST_DELAY, _send_if_alive, [weakref.ref(self)])
        timer.daemon = True
        timer.start()
        self._has_timer = True

    def _send_overdue(self) -> None:
        with self._lock:
            if self._has_timer:
                self._has_timer = False
                self._send()

    def _end_some(self, envs: set[int], bootstrap: Any, discard: bool, *, is_named: bool) -> None:
        if not is_named and self._queue:  # The unsent steps' environments are its own too.
            self.flush()
        super()._end_some(envs, bootstrap, discard, is_named=is_named)

    def _send_ending(self, rows: StepRows, bootstrap: Any, discard: bool, is_named: bool) -> None:
        if is_named:
            kinds = (False, True) if self._converter.config.demonstrations else (False,)
            self._ask_for(itertools.product(rows.env_ids.tolist(), kinds))
        self._wait_until(self._max_pending - 1)
        self._queue.put_ending(rows, bootstrap, discard)
        self._send()

    def flush(self) -> None:
        self._flush(release=False)

    def __exit__(self, *exception: object) -> None:
        """Flushes, and lets other collectors have this one's environments."""
        self._flush(release=True)

    def _flush(self, *, release: bool) -> None:
        with self._lock:
            self._wait_until(self._max_pending - 1)
            self._send(release=release)
            self._wait_until(0)

    def discard_failed(self) -> int:
        with self._lock:
            failed = {
                shard: (self._message(shard, pending[0]),)
                for shard, pending in enumerate(self._pending)
                if pending and pending[0].reply is None
            }
            return sum(self._shards.call("discard_failed", failed).values())

    def _send(self, *, release: bool = False) -> None:
        messages = collections.defaultdict[int, list[Call]](list)
        for call in self._queue.take():
            self._own_envs.update(call.env_ids.tolist())
            for shard, part in split(call, len(self._shards)).items():
                messages[shard].append(part)
        self._shards_to_release.update(messages)
        if release:
            for shard in self._shards_to_release:
                messages.setdefault(shard, [])
            self._granted, self._shards_to_release = set(), set()
        for shard, parts in messages.items():
            self._pending[shard].append(Pending(self._numbers[shard], parts, release))
            self._numbers[shard] += 1
        for shard in messages:
            # The steps are accepted, so raising now would have the caller add them twice.
            with contextlib.suppress(Exception):  # The next wait tries again, and raises.
                self._submit(shard)

    def _message(self, shard: int, one: Pending) -> Message:
        oldest = self._pending[shard][0].number
        return Message(self._collector, one.number, oldest, one.calls, one.releases)

    def _submit(self, shard: int) -> None:
        for one in self._pending[shard]:
            if one.reply is None:
                one.reply = self._shards.submit(shard, "write", self._message(shard, one))

    def _wait_until(self, most_pending: int) -> None:
        for shard, pending in enumerate(self._pending):
            while len(pending) > most_pending:
                self._await_oldest(shard)

    def _await_oldest(self, shard: int) -> None:
        pending = self._pending[shard]
        try:
            self._submit(shard)
            maxima, messages = self._shards.result(shard, pending[0].reply)
        except Exception as error:
            if isinstance(error, ShardError) and is_death(error):
                pending.clear()
                self._shards_to_release.discard(shard)
            for one in pending:  # The shard passes over those behind a failed one.
                one.reply = None
            # A timer would send the failed call again, and `discard_failed` would miss it.
            self._has_timer = False
            raise
        pending.popleft()
        share_maxima(self._shards, [maxima])
        repeat_warnings(messages, self._warned)

    def __del__(self) -> None:
        self._flush_at_the_end()

    def _flush_at_the_end(self) -> None:
        # The constructor may have refused its arguments, and a forked child has only a copy.
        if (process := getattr(self, "_process", None)) is None or process != os.getpid():
            return
        self._process = None
        with self._lock:
            self._send(release=True)
            losses = [one for shard in range(len(self._shards)) for one in self._finish(shard)]
        if losses := [(steps, cause) for steps, cause in losses if steps]:
            _report(self._shards, losses)

    def _finish(self, shard: int) -> list[Loss]:
        """Has the shard store all that it can of what is pending, and returns the rest."""
        pending, losses = self._pending[shard], list[Loss]()
        while any(one.calls for one in pending):  # A release alone is not worth waiting for.
            unconfirmed = sum(steps_in(call) for one in pending for call in one.calls)
            is_last_try = pending[0].reply is None
            try:
                if is_last_try:
                    losses += self._write_what_can_be(shard)
                else:
                    self._await_oldest(shard)
            except Exception as error:
                if is_last_try or (isinstance(error, ShardError) and is_death(error)):
                    cause = "Their shard never confirmed them, though it may have stored some.\n"
                    return [*losses, (unconfirmed, cause + traceback.format_exc())]
        with contextlib.suppress(Exception):
            self._submit(shard)
        return losses

    def _write_what_can_be(self, shard: int) -> list[Loss]:
        message = self._message(shard, self._pending[shard][0])
        reply = self._shards.submit(shard, "write_what_can_be", message)
        maxima, losses = self._shards.result(shard, reply)
        self._pending[shard].popleft()
        share_maxima(self._shards, [maxima])
        return list(losses)


def _report(shards: Shards, losses: list[Loss]) -> None:
    if is_worker():  # It may make no other call, and Ray may end it without running exit handlers.
        for steps, cause in losses:
            print(f"ecore: a writer has lost {steps:,} steps:\n{cause}", file=sys.stderr)
        for shard in range(len(shards)):
            with contextlib.suppress(ShardError):
                shards.call("report", {shard: (losses,)})
                return
    for loss in losses:
        _losses[shards.name].report(*loss)


_writers: weakref.WeakSet[ShardWriter] = weakref.WeakSet()


def _send_if_alive(reference: weakref.ref[ShardWriter]) -> None:
    if (writer := reference()) is not None:
        writer._send_overdue()


def _flush_all() -> None:
    for writer in list(_writers):
        writer._flush_at_the_end()
