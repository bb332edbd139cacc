"""A saved sharded buffer: a manifest, and one ordinary ecore file for each shard.

The shards' files carry a fresh tag at each save, and the manifest that names it is replaced last.
So the folder always holds one whole save.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from ecore._core.checks import as_flag, as_int
from ecore._core.streams import MAX_SEED
from ecore._persistent import upgrade
from ecore._persistent.atomic_file import replacing
from ecore._persistent.state import CheckpointError
from ecore.integrations.ray._replay_shard import mask_bits

_VERSION = 2
_NAME = "manifest.json"
_SHARD_FILE = re.compile(r"shard-\d+-([0-9a-f]{16})\.ecore")


@contextlib.contextmanager
def saving_into(folder: Path) -> Iterator[None]:
    """Keeps other savers out, and before and after deletes the shard files of no whole save."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network disks have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _delete_unnamed(folder)  # A killed save's files may take the room that this one needs.
        try:
            yield
        finally:
            _delete_unnamed(folder)
    finally:
        with contextlib.suppress(OSError):  # Closing would not do if a forked child shares it.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _delete_unnamed(folder: Path) -> None:
    try:
        tag = Manifest.read(folder).tag
    except FileNotFoundError:
        tag = None
    except (CheckpointError, OSError):
        return  # Any of the files may be all that is left of a save.
    for path in folder.iterdir():
        if (match := _SHARD_FILE.fullmatch(path.name)) and match[1] != tag:
            path.unlink(missing_ok=True)


def _checksum(fields: dict[str, object]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


@dataclasses.dataclass
class Manifest:
    tag: str
    shards: int
    num_envs: int | None
    entropy: int
    batches: list[int]  # Drawn so far from each channel.
    masks: list[int]  # Of each shard's handles.
    reseeded_at: int = 0  # How many of the batches were drawn before `entropy` was chosen.
    seeded: bool = True  # Whether the user chose it.

    def path(self, folder: Path, shard: int) -> str:
        return str(folder / f"shard-{shard}-{self.tag}.ecore")

    def write(self, folder: Path) -> None:
        """Makes this the folder's save."""
        fields = dataclasses.asdict(self)
        fields = {"version": _VERSION, "checksum": _checksum(fields), **fields}
        with replacing(folder / _NAME) as file:
            file.write(json.dumps(fields).encode())

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        text = (folder / _NAME).read_bytes()
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) not in range(1, _VERSION + 1):
                raise ValueError(f"it has version {version}: upgrade ecore")
            if fields.pop("checksum") != _checksum(fields):
                raise ValueError("its checksum is wrong")
            manifest = cls(**upgrade.shard_manifest(fields))
            manifest._check(folder)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{folder / _NAME} is not a usable manifest: {error}") from error
        return manifest

    def _check(self, folder: Path) -> None:
        self.shards = as_int(self.shards, "shards", 1, as_int(self.num_envs or 1, "num_envs", 1))
        self.entropy = as_int(self.entropy, "entropy", 0, MAX_SEED)
        self.batches = [as_int(count, "batches") for count in self.batches]
        self.reseeded_at = as_int(self.reseeded_at, "reseeded_at", 0, sum(self.batches))
        self.seeded = as_flag(self.seeded, "seeded")
        widest = 2 ** mask_bits(self.shards) - 1
        self.masks = [as_int(mask, "masks", 0, widest) for mask in self.masks]
        if len(self.masks) != self.shards:
            raise ValueError(f"it has {len(self.masks)} masks for {self.shards} shards")
        if not _SHARD_FILE.fullmatch(f"shard-0-{self.tag}.ecore"):
            raise ValueError(f"its tag is {self.tag!r}")
        for shard in range(self.shards):
            if not Path(self.path(folder, shard)).is_file():
                raise ValueError(f"the file {self.path(folder, shard)} is missing")
