"""The manifest: a file's header, and the tables in which the arrays' bytes lie."""

from __future__ import annotations

import json
import re
import zlib
from typing import Any, NamedTuple

from ecore._persistent.header import blaming_the_file, require_known_format, strict_json
from ecore._persistent.state import CheckpointError

NAME = "manifest.json"
#: A shard's folder holds its old and its new manifest until all the shards have finished.
TAGGED_NAME = re.compile(r"manifest-[0-9a-f]{16}\.json")
SEGMENT_NAME = re.compile(r"[0-9a-f]{16}\.segment")
#: Every manifest begins so. Eight hex digits follow: the CRC-32 of all that comes after them.
START = b'{"checksum":"'
_CHECKED_FROM = len(START) + 8


class Segment(NamedTuple):
    """A file of parts, one after another. See `segments.py` for what they are."""

    file: str
    items: int
    runs: int
    sizes: list[int]
    checksums: list[int]


class Table(NamedTuple):
    """Arrays whose bytes are cut into the same number of items."""

    name: str
    num_items: int
    #: The bytes that each array has for each item, or None where they vary.
    widths: dict[str, int | None]
    #: Whether changes are found by hashing. Such a table has one array.
    hashed: bool
    #: Oldest first.
    segments: list[Segment]

    @property
    def fixed_bytes(self) -> int:
        return sum(width or 0 for width in self.widths.values())

    @property
    def num_varying(self) -> int:
        return sum(width is None for width in self.widths.values())

    def goes_on_from(self, old: Table) -> bool:
        return (list(self.widths.items()), self.hashed) == (list(old.widths.items()), old.hashed)


def encode(header: dict[str, Any], tables: list[Table]) -> bytes:
    listed = [
        table._asdict() | {"segments": [segment._asdict() for segment in table.segments]}
        for table in tables
    ]
    rest = '",' + strict_json(header | {"tables": listed}, separators=(",", ":"))[1:]
    return START + f"{zlib.crc32(rest.encode()):08x}{rest}".encode()


def decode(text: bytes, name: str) -> tuple[dict[str, Any], list[Table]]:
    """The header and the tables. Each table is consistent, but is not held against the header."""
    if text[:_CHECKED_FROM] != START + b"%08x" % zlib.crc32(text[_CHECKED_FROM:]):
        raise CheckpointError(f"{name} is damaged, or is not a checkpoint's: its checksum is wrong")
    with blaming_the_file(f"{name} is malformed"):
        header = json.loads(text)
        require_known_format(header, name)
        tables = [_as_table(**fields) for fields in header.pop("tables")]
        files = [segment.file for table in tables for segment in table.segments]
        if len(set(files)) < len(files) or len({table.name for table in tables}) < len(tables):
            raise ValueError("it lists a segment or a table twice")
    return header, tables


def _require_counts(*numbers: Any, least: int = 0) -> None:
    if not all(type(number) is int and least <= number < 2**62 for number in numbers):
        raise ValueError(f"one of the numbers {numbers} is out of range")


def _as_table(segments: list[dict[str, Any]], **fields: Any) -> Table:
    table = Table(**fields, segments=[Segment(**segment) for segment in segments])
    _require_counts(table.num_items)
    _require_counts(*(width for width in table.widths.values() if width is not None), least=1)
    if type(table.name) is not str or not table.widths or (table.hashed and len(table.widths) > 1):
        raise ValueError(f"the table {table.name!r} has the arrays {list(table.widths)}")
    first_array = 1 + table.num_varying
    for segment in table.segments:
        _require_counts(segment.items, segment.runs, least=1)
        _require_counts(*segment.sizes, *segment.checksums)
        counts = [2 * segment.runs] + [segment.items] * table.num_varying
        sizes, widths = segment.sizes[first_array:], table.widths.values()
        if not (
            SEGMENT_NAME.fullmatch(segment.file)
            and len(segment.sizes) == len(segment.checksums) == first_array + len(widths)
            and all(s in (n, 2 * n, 4 * n, 8 * n) for s, n in zip(segment.sizes, counts))  # noqa: B905
            and all(w is None or s == w * segment.items for s, w in zip(sizes, widths, strict=True))
        ):
            raise ValueError(f"the parts of {segment.file!r} do not suit its table")
    if table.num_items > sum(segment.items for segment in table.segments):
        raise ValueError(f"the table {table.name!r} has more items than its segments")
    return table
