"""A sharded buffer's saves and checkpoints, and the shards that are made from them."""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from ecore._core.checks import as_flag, as_int
from ecore._persistent.state import CheckpointError
from ecore.integrations.ray import _checkpoints
from ecore.integrations.ray._base import ShardedBase, start_shards
from ecore.integrations.ray._folder import Manifest, saving_into
from ecore.integrations.ray._replay_shard import mask_bits, masked
from ecore.integrations.ray._writing import share_maxima
from ecore.replay._config import encode

Self = TypeVar("Self", bound="SavesShards")


class SavesShards(ShardedBase):
    """Each shard writes and reads its own part, and a manifest ties the parts together."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Has each shard write its own file. Every node must see `folder` at the same path.

        The folder holds the old save until all of the new one is written. Flush writers first.
        """
        folder = Path(folder).absolute()
        manifest = self._new_manifest()
        with saving_into(folder):
            calls = {shard: (manifest.path(folder, shard),) for shard in range(self._count)}
            manifest.masks += self._shards.call("save", calls).values()
            manifest.write(folder)

    def checkpoint(self, folder: str | os.PathLike[str], *, wait: bool = True) -> Future[None]:
        """As `ReplayBuffer.checkpoint`. Every node must see `folder` at the same path.

        The folder holds the old checkpoint until every shard has written its part of the new one.
        Flush writers first.
        """
        manifest = dataclasses.replace(self._new_manifest(), is_checkpoint=True)
        folder, wait = Path(folder).absolute(), as_flag(wait, "wait")
        return _checkpoints.checkpoint(self._shards, manifest, folder, wait=wait)

    def _new_manifest(self) -> Manifest:
        tag, batches = secrets.token_hex(8), list(self._batches.values())
        for call in self._unfinished:
            call.saved_replies[tag] = dict(call.replies)
        return Manifest(
            tag,
            self._count,
            self._config.num_envs,
            self._entropy,
            batches,
            [],
            self._reseeded_at,
            self._seeded,
        )

    @classmethod
    def load(
        cls: type[Self],
        folder: str | os.PathLike[str],
        *,
        actor_options: Mapping[str, Any] | None = None,
        **callbacks: Any,
    ) -> Self:
        """Starts new shards from a save.

        Handles stay as they were saved. `seed`, callbacks and errors are as for `ecore.load`.
        """
        if callbacks.get("capacity") is not None:
            raise TypeError("capacity cannot change as a sharded buffer loads: leave it out")
        seeds = [callbacks.pop("seed")] if "seed" in callbacks else []
        folder = Path(folder).absolute()
        saved = Manifest.read(folder)
        buffer = cls.__new__(cls)
        buffer._shards = start_shards(saved.shards, actor_options)
        calls = {s: (saved.path(folder, s), callbacks, None, m) for s, m in enumerate(saved.masks)}
        parts = list(buffer._shards.call("load", calls).values())
        options = parts[0] | {"num_envs": saved.num_envs}
        del options["capacity"]
        capacity = sum(part["capacity"] for part in parts)
        buffer._configure(capacity, options, saved.shards, saved.entropy)
        expected = tuple(buffer._opening(shard)[0] for shard in range(saved.shards))
        alike = encode(tuple(parts), "", {}) == encode(expected, "", {})
        if not alike or len(saved.batches) != len(buffer._batches):
            raise CheckpointError(f"the files in {folder} are not the shards of one buffer")
        buffer._batches = dict(zip(buffer._batches, saved.batches, strict=True))
        buffer._reseeded_at = saved.reseeded_at
        for seed in seeds or [None] * (not saved.seeded):
            buffer.reseed(seed)
        return buffer

    def restore_shard(self, shard: int, folder: str | os.PathLike[str] | None = None) -> None:
        """Restarts a shard if it is dead, and fills it from a save, or with no folder empties it.

        The other shards keep their steps, and other copies of the buffer find the new actor.
        All handles that the shard has given out become stale, so late updates skip it, and
        `handles` gives its steps' new ones. Raises ShardError, and changes nothing, if the shard is
        out of reach but may be alive.
        """
        shard = as_int(shard, "shard", 0, self._count - 1)
        options, seed = self._opening(shard)
        method, arguments, saved = "open", tuple[Any, ...]((options, seed)), None
        if folder is not None:
            folder, callbacks = Path(folder).absolute(), dict[str, Any]()
            encode(options, "", callbacks)
            if index := self._config.index:
                callbacks["backend"] = index.backend
                callbacks["backend_options"] = index.backend_options or {}
            saved = Manifest.read(folder)
            method, arguments = "load", (saved.path(folder, shard), callbacks, options)
        self._is_only_sender = False
        self._shards.replace_if_dead(shard)
        mask = secrets.randbits(mask_bits(self._count))
        self._shards.call(method, {shard: (*arguments, mask)})
        for call in self._unfinished:  # The shard now has its part only if the save did.
            call.replies.pop(shard, None)
            if saved and (reply := call.saved_replies.get(saved.tag, {}).get(shard)):
                handles, *rest = reply
                call.replies[shard] = (masked(handles, saved.masks[shard] ^ mask), *rest)
        share_maxima(self._shards, self._shards.call_living("maxima"))
