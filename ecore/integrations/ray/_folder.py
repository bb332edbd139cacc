"""A saved sharded buffer: a manifest, and an ordinary file or checkpoint for each shard.

The shards' files, or their checkpoints' manifests, carry a fresh tag at each save. The manifest
that names it is replaced last. So the folder always holds one whole save. A failed save deletes its
files, and saves to one folder take turns if the disk has locks.

docs/reference/file-format.md describes the files.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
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
from ecore._persistent.atomic_file import locked, replacing, require_writable
from ecore._persistent.checkpoints.folder import delete_unnamed_segments, refuse_other_things
from ecore._persistent.checkpoints.manifest import SEGMENT_NAME, TAGGED_NAME
from ecore._persistent.state import CheckpointError
from ecore.integrations.ray._replay_shard import mask_bits

_VERSION = 2
_NAME = "manifest.json"
_SHARD_FILE = re.compile(r"shard-\d+-([0-9a-f]{16})\.ecore")
_SHARD_FOLDER = re.compile(r"shard-\d+")


@contextlib.contextmanager
def saving_into(folder: Path) -> Iterator[None]:
    """Keeps other savers out, and before and after deletes the shard files of no whole save."""
    folder.mkdir(parents=True, exist_ok=True)
    require_writable(folder / _NAME)
    # Another kind of object's checkpoint is here. If that lives, its lock would never come free.
    refuse_other_things(folder, set(filter(SEGMENT_NAME.fullmatch, os.listdir(folder))))
    with contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        stack.enter_context(locked(descriptor, fcntl.LOCK_EX))
        _delete_unnamed(folder)  # A killed save's files may take the room that this one needs.
        stack.callback(_delete_unnamed, folder)
        yield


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
        elif _SHARD_FOLDER.fullmatch(path.name) and path.is_dir():
            for name in filter(TAGGED_NAME.fullmatch, os.listdir(path)):
                if name != f"manifest-{tag}.json":
                    (path / name).unlink(missing_ok=True)
            delete_unnamed_segments(path)
            with contextlib.suppress(OSError):  # It goes only if it is empty.
                path.rmdir()


def require_only_a_save(folder: Path) -> None:
    names = os.listdir(folder)
    ours = {name for name in names if _SHARD_FILE.fullmatch(name) or _SHARD_FOLDER.fullmatch(name)}
    refuse_other_things(folder, set(names) - (ours | {_NAME} if ours else ours))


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
    is_checkpoint: bool = False

    def path(self, folder: Path, shard: int) -> str:
        if self.is_checkpoint:
            return str(folder / f"shard-{shard}" / f"manifest-{self.tag}.json")
        return str(folder / f"shard-{shard}-{self.tag}.ecore")

    def write(self, folder: Path) -> None:
        """Makes this the folder's save, once every shard's part is seen to be there."""
        if missing := self._missing_file(folder):
            problem = "A shard was restarted as it wrote, or its node does not share this folder"
            raise FileNotFoundError(errno.ENOENT, problem, missing)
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
        if missing := self._missing_file(folder):
            raise ValueError(f"the file {missing} is missing")

    def _missing_file(self, folder: Path) -> str | None:
        paths = (self.path(folder, shard) for shard in range(self.shards))
        return next((path for path in paths if not os.path.isfile(path)), None)
