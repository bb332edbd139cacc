"""A sharded buffer's checkpoints. Each shard keeps its own, in a folder inside the buffer's.

The shards write new manifests beside their old ones. Only when all have finished does the buffer's
manifest name the new ones, and then the old ones go.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from pathlib import Path

from ecore._persistent.checkpoints.series import Outcome, Series, Work
from ecore._persistent.undisturbed import handlers_deferred
from ecore.integrations.ray._folder import Manifest, require_only_a_save, saving_into
from ecore.integrations.ray._shards import Shards

_POLL_SECONDS = 0.01
# These are kept apart from the buffer, which is pickled for other processes.
_series = weakref.WeakKeyDictionary[Shards, tuple[Series, threading.Lock]]()


def _await_shards(shards: Shards) -> None:
    """Waits until none is writing, and then raises a failure if there was one.

    It asks again and again, because a shard that waited would serve no other call meanwhile.
    """

    def await_one(shard: int) -> None:
        while not shards.call("has_checkpointed", {shard: ()})[shard]:
            time.sleep(_POLL_SECONDS)

    with contextlib.ExitStack() as each_in_turn:
        for shard in range(len(shards)):
            each_in_turn.callback(await_one, shard)


def await_unfinished(shards: Shards) -> None:
    if shards in _series:
        _series[shards][0].await_unfinished()


def checkpoint(shards: Shards, manifest: Manifest, folder: Path, *, wait: bool) -> Outcome:
    """`manifest` has no masks yet."""

    def capture() -> Work:
        with contextlib.ExitStack() as stack:
            stack.enter_context(saving_into(folder))
            require_only_a_save(folder)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(_await_shards, shards)
                calls = {shard: (manifest.path(folder, shard),) for shard in range(len(shards))}
                manifest.masks += shards.call("checkpoint", calls).values()
                on_failure.pop_all()
            saving = stack.pop_all()

        def finish() -> None:
            with saving:
                _await_shards(shards)
                manifest.write(folder)

        return finish

    series, lock = _series.setdefault(shards, (Series(), threading.Lock()))
    with handlers_deferred():
        return series.run_next(lock, capture, wait=wait)
