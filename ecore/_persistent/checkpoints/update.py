"""One checkpoint into one folder: what changed is copied under the lock, and written after it."""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ecore._core.machine import memory_limit
from ecore._persistent.atomic_file import replacing, sync_file, sync_folder
from ecore._persistent.checkpoints import changes, manifest, segments
from ecore._persistent.checkpoints.changes import Bits, Hashes
from ecore._persistent.checkpoints.folder import Folder
from ecore._persistent.checkpoints.ledger import Ledger, segments_to_clean
from ecore._persistent.checkpoints.manifest import Table
from ecore._persistent.checkpoints.segments import Batch
from ecore._persistent.header import header_of, layouts_of
from ecore._persistent.state import CheckpointError, State, nbytes_of

MAX_WAITING_BYTES = 256 << 20
_LEAST_SEGMENT_BYTES, _MAX_SEGMENT_BYTES = 64 << 10, 32 << 20


class Known(NamedTuple):
    """A checkpoint that the object wrote or was loaded from, which the next one can build on."""

    manifest_name: str
    text: bytes
    tables: dict[str, Table]
    hashes: dict[str, Hashes]


class Destination:
    """A folder, and how the object differs from the checkpoint in it."""

    def __init__(self, path: Path, known: Known | None = None) -> None:
        self.folder, self.known = Folder(path), known
        #: The items that have changed since `known`, by the name of their table.
        self.marked: dict[str, Bits] = {}
        #: These only save reading the segments' item numbers again.
        self.ledgers: dict[str, Ledger] = {}

    def note(self, taken: dict[str, Bits]) -> None:
        self.marked = {
            name: changes.either(self.marked[name], bits) if name in self.marked else bits
            for name, bits in taken.items()
        }

    def forget_if_disturbed(self) -> None:
        """Somebody may have replaced the checkpoint, or deleted a part of it."""
        known, self.known = self.known, None
        if known and self.folder.text_of(known.manifest_name) == known.text:
            with contextlib.suppress(CheckpointError):
                for table in known.tables.values():
                    for segment in table.segments:
                        segments.require_present(self.folder.path, segment)
                self.known = known


class Update:
    """Until `finish` replaces the manifest, the folder's checkpoint is the earlier one."""

    def __init__(self, destination: Destination, manifest_name: str) -> None:
        self._destination, self._folder = destination, destination.folder
        self._manifest_name, self._mode = manifest_name, destination.folder.mode()
        self._old = destination.known or Known("", b"", {}, {})
        # They change as segments are written, so they go back only if all goes well.
        self._old_ledgers, destination.ledgers = destination.ledgers, {}
        self._tables: list[Table] = []
        self._hashes: dict[str, Hashes] = {}
        self._ledgers: dict[str, Ledger] = {}
        self._waiting = collections.deque[tuple[Table, Batch]]()
        self._waiting_bytes = 0
        self._max_waiting = min(MAX_WAITING_BYTES, memory_limit()[0] // 64)
        self._written: set[str] = set()

    def capture(self, kind: str, state: State) -> None:
        """Copies what has changed. Past the bound on copies, it writes the oldest of them."""
        self._header = copy.deepcopy(header_of(kind, state))
        self._nbytes = {name: nbytes_of(layout) for name, layout in layouts_of(state).items()}
        largest = min(_MAX_SEGMENT_BYTES, self._max_waiting // 4)
        wanted = sum(self._nbytes.values()) // 64
        self._segment_bytes = max(_LEAST_SEGMENT_BYTES, min(wanted, largest))
        if self._destination.known is None:
            self._folder.sweep()  # A killed writer's segments may take the room that this needs.
        self._tables = changes.tables_of(state)
        for table in self._tables:
            for batch in self._changes(state, table):
                self._waiting.append((table, batch))
                self._waiting_bytes += batch.nbytes
                self._write_waiting(down_to=self._max_waiting)

    def _old_table(self, table: Table) -> Table | None:
        old = self._old.tables.get(table.name)
        return old if old and table.goes_on_from(old) else None

    def _changes(self, state: State, table: Table) -> Iterable[Batch]:
        goes_on = self._old_table(table) is not None
        if table.hashed:
            old = self._old.hashes.get(table.name) if goes_on else None
            new = self._hashes[table.name] = np.empty(table.num_items, np.uint64)
            return changes.hashed_batches(state, table, old, new, self._segment_bytes)
        if table.name == changes.SMALL:
            return [changes.small_batch(state, table)]
        bits = self._destination.marked[table.name] if goes_on else None
        return changes.marked_batches(state, table, bits, self._segment_bytes)

    def _ledger(self, table: Table) -> Ledger:
        if table.name not in self._ledgers:
            old = self._old_table(table)
            ledger = self._old_ledgers.get(table.name) if old else None
            with self._distrusting_the_folder():
                ledger = self._ledgers[table.name] = ledger or Ledger(
                    self._folder.path, old or table
                )
            ledger.resize(table)
        return self._ledgers[table.name]

    @contextlib.contextmanager
    def _distrusting_the_folder(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self._destination.known = None
            raise CheckpointError(
                f"{self._folder.path}: {error}. Call checkpoint again, which will write everything"
            ) from None

    def _write_waiting(self, *, down_to: int) -> None:
        while self._waiting_bytes > down_to:
            table, batch = self._waiting.popleft()
            self._waiting_bytes -= batch.nbytes
            self._write(self._ledger(table), batch)

    def _write(self, ledger: Ledger, batch: Batch) -> None:
        segment = segments.write_segment(self._folder.path, batch, self._mode)
        self._written.add(segment.file)
        lengths = [each for _, each in batch.columns if not isinstance(each, int)]
        ledger.add(segment, batch.items, lengths)

    def _clean(self, ledger: Ledger, numbers: list[int]) -> None:
        """Moves the live items of these segments into new ones."""
        batches: list[Batch] = []
        for number in numbers:
            batch = segments.read_segment(self._folder.path, ledger.table, ledger.segments[number])
            batches.append(batch.pick(ledger.live_places(number, batch.items)))
            if number == numbers[-1] or sum(b.nbytes for b in batches) >= self._segment_bytes:
                batch, batches = Batch.joined(batches), []
                self._write(ledger, batch.pick(np.argsort(batch.items, kind="stable")))
        ledger.drop_unneeded()

    def _require_whole(self, ledger: Ledger) -> None:
        """A change that an object failed to mark must not become a folder that cannot load."""
        table = ledger.table
        varying = sum(self._nbytes[name] for name, width in table.widths.items() if width is None)
        if ledger.total_bytes() != varying + table.num_items * table.fixed_bytes:
            raise CheckpointError(f"the items of {table.name} do not add up to its arrays")

    def finish(self) -> None:
        """Writes the rest, and makes it the folder's checkpoint. It needs no lock."""
        self._write_waiting(down_to=0)
        ledgers = [self._ledger(table) for table in self._tables]
        with self._distrusting_the_folder():
            for ledger in ledgers:
                self._require_whole(ledger)
                ledger.drop_unneeded()
            chosen = segments_to_clean(ledgers, file_cost=self._segment_bytes // 32)
            for ledger in ledgers:
                self._clean(ledger, [number for owner, number in chosen if owner is ledger])
        tables = [ledger.listed() for ledger in ledgers]
        for name in self._written & {each.file for table in tables for each in table.segments}:
            sync_file(self._folder.path / name)
        sync_folder(self._folder.path)
        text = manifest.encode(self._header, tables)
        self._folder.before_replacing(self._manifest_name)
        with replacing(self._folder.path / self._manifest_name) as file:
            file.write(text)
        destination, by_name = self._destination, {table.name: table for table in tables}
        destination.known = Known(self._manifest_name, text, by_name, self._hashes)
        destination.ledgers, destination.marked = self._ledgers, {}

    def close(self) -> None:
        """Frees the copies, and deletes the segments that the folder's checkpoint does not need."""
        self._waiting.clear()
        self._folder.sweep()
