"""A saved sharded buffer: a manifest, and one ordinary ecore file for each shard.

The shards' files carry a fresh tag at each save, and the manifest that names it is replaced last.
So the folder always holds one whole save.
"""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path

from ecore._atomic_file import replacing
from ecore._options import as_int
from ecore._state import CheckpointError

_VERSION = 1
_NAME = "manifest.json"
_SHARD_FILE = re.compile(r"shard-\d+-([0-9a-f]{16})\.ecore")


@dataclasses.dataclass
class Manifest:
    tag: str
    shards: int
    num_envs: int | None
    entropy: int
    batches: list[int]  # Drawn so far from each channel.

    def path(self, folder: Path, shard: int) -> str:
        return str(folder / f"shard-{shard}-{self.tag}.ecore")

    def write(self, folder: Path) -> None:
        """Makes this the folder's save, and deletes the files of all others."""
        with replacing(folder / _NAME) as file:
            file.write(json.dumps({"version": _VERSION, **dataclasses.asdict(self)}).encode())
        for path in folder.iterdir():
            if (match := _SHARD_FILE.fullmatch(path.name)) and match[1] != self.tag:
                path.unlink(missing_ok=True)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        text = (folder / _NAME).read_bytes()
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) != _VERSION:
                raise ValueError(f"it has version {version}: upgrade ecore")
            manifest = cls(**fields)
            manifest._check(folder)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{folder / _NAME} is not a usable manifest: {error}") from error
        return manifest

    def _check(self, folder: Path) -> None:
        self.shards = as_int(self.shards, "shards", 1, as_int(self.num_envs or 1, "num_envs", 1))
        self.entropy = as_int(self.entropy, "entropy", 0, 2**128)
        self.batches = [as_int(count, "batches") for count in self.batches]
        if not _SHARD_FILE.fullmatch(f"shard-0-{self.tag}.ecore"):
            raise ValueError(f"its tag is {self.tag!r}")
        for shard in range(self.shards):
            if not Path(self.path(folder, shard)).is_file():
                raise ValueError(f"the file {self.path(folder, shard)} is missing")
