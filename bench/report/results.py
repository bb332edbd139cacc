"""What a benchmark finds, and its JSON form. The published results are in bench/results/."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bench.report.machine import Machine, Stamp

#: The results that the manual shows, in one file for each part.
PUBLISHED = Path(__file__).parents[1] / "results"
#: The results of the programs that are too long for the benchmark's run.
BY_HAND = PUBLISHED / "by_hand"
#: Each part's last run, which git ignores.
RUNS = Path("results/bench")

LESS_IS_BETTER = "s", "B", "MB", "GB"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds / 1e-9)} ns"


class Amount(NamedTuple):
    """A number and its unit. Times are in seconds, and are shown in the unit that suits them."""

    value: float
    unit: str = "s"

    def __str__(self) -> str:
        if self.unit == "s":
            return duration(self.value)
        space = "" if self.unit in ("", "×", "%", "/s", "k/s") else " "
        return f"{number(self.value)}{space}{self.unit}"


class Race(NamedTuple):
    """A row's strongest peer, and how many times better ecore is. Below 1, ecore loses."""

    peer: str
    ratio: float


@dataclass
class Row:
    """One result.

    Attributes:
        work: What was measured.
        result: The figure to show.
        is_speedup: Whether the result is the fastest peer's time over ours.
        ours: ecore's own time, size or rate, if the result is worked out from it.
        peers: The rivals' amounts. None stands for one of which only the speedup is known.
        baselines: Amounts that are shown for scale and are no rivals, such as ecore's own
            without an option.
        floor: The least time that the work could take.
        recall: The share of the true neighbours that the peer found.
        cell: The row's line and column, if its section is a grid.
        at_least: The target, if the result should be high.
        at_most: The target, if it should be low.
    """

    work: str
    result: Amount
    is_speedup: bool = False
    ours: Amount | None = None
    peers: dict[str, Amount | None] = field(default_factory=dict)
    baselines: dict[str, Amount] = field(default_factory=dict)
    floor: Amount | None = None
    recall: float | None = None
    cell: tuple[str, str] | None = None
    at_least: float | None = None
    at_most: float | None = None

    def __post_init__(self) -> None:
        unit = (self.ours or self.result).unit
        if any(theirs and theirs.unit != unit for theirs in self.peers.values()):
            raise ValueError(f"{self.work}: give the peers' amounts in {unit!r}, as ecore's is")

    @property
    def race(self) -> Race | None:
        if not self.peers:
            return None
        if self.is_speedup:
            return Race(min(self.peers, key=self.peers.__getitem__), self.result.value)
        ours, unit = self.ours or self.result
        ratios = {
            peer: _ratio(theirs, ours) if unit in LESS_IS_BETTER else _ratio(ours, theirs)
            for peer, (theirs, _) in self.peers.items()
        }
        return Race(*min(ratios.items(), key=lambda item: item[1]))

    @property
    def missed(self) -> bool:
        if self.at_most is not None:
            return self.result.value > self.at_most
        return self.at_least is not None and self.result.value < self.at_least

    @property
    def verdict(self) -> str:
        """The target and whether it is met, or nothing if there is none."""
        sign, target = ("≥", self.at_least) if self.at_most is None else ("≤", self.at_most)
        if target is None:
            return ""
        return f"{'MISSED' if self.missed else 'met'} {sign} {Amount(target, self.result.unit)}"

    @property
    def beside(self) -> str:
        """The peers and baselines in words. A speedup names only the fastest peer."""
        names = [self.race.peer] if self.is_speedup else self.peers
        shown = {name: self.peers[name] for name in names} | self.baselines
        return ", ".join(f"{name} {amount}" if amount else name for name, amount in shown.items())


def _ratio(one: float, other: float) -> float:
    return one / other if other else float("inf")


@dataclass
class Section:
    """The rows of one table. It has a line for each row, unless `by_peer` or `grid` is set.

    Attributes:
        by_peer: Whether it has one line for each work, and a column for each peer.
        grid: The heading of the first column, if the rows are placed by their `cell`.
    """

    title: str
    by_peer: bool = False
    grid: str = ""
    rows: list[Row] = field(default_factory=list)


@dataclass
class Results:
    """One run of one part. `data` holds any further numbers, such as the points of a curve."""

    machine: Machine
    sections: list[Section] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    stamp: Stamp | None = None

    def save(self, path: Path) -> None:
        """Writes the results with one line for each row, so that their changes are easy to read."""
        sections = []
        for section in self.sections:
            heading = _filled(section)
            rows = ",".join(f"\n   {_json(_filled(row))}" for row in section.rows)
            heading.pop("rows", None)
            sections.append(f'\n  {_json(heading)[:-1]}, "rows": [{rows}\n  ]}}')
        path.write_text(
            f'{{\n "machine": {_json(asdict(self.machine))},\n'
            f' "stamp": {_json(self.stamp and asdict(self.stamp))},\n'
            f' "sections": [{",".join(sections)}\n ],\n'
            f' "data": {_json(self.data)}\n}}\n',
            "utf-8",
        )

    @classmethod
    def load(cls, path: Path) -> Results:
        stored = json.loads(path.read_text("utf-8"))
        sections = [
            Section(**section | {"rows": [_row(row) for row in section["rows"]]})
            for section in stored["sections"]
        ]
        stamp = stored["stamp"] and Stamp(**stored["stamp"])
        return cls(Machine(**stored["machine"]), sections, stored["data"], stamp)


def load(folder: Path, names: Iterable[str] | None = None) -> dict[str, Results]:
    """The results of these names, or all in the folder. Raises LookupError if any is missing."""
    names = sorted(path.stem for path in folder.glob("*.json")) if names is None else list(names)
    if missing := " ".join(name for name in names if not (folder / f"{name}.json").exists()):
        raise LookupError(f"{folder} has no finished run of {missing}: run it, without --quick")
    return {name: Results.load(folder / f"{name}.json") for name in names}


def described(part: Results) -> Iterator[tuple[str, Row]]:
    """Each row, with a text by which patterns find it: "section | work | strongest peer"."""
    for section in part.sections:
        for row in section.rows:
            yield f"{section.title} | {row.work} | {row.race.peer if row.race else ''}", row


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=float)  # NumPy's scalars become floats.


def _filled(record: Row | Section) -> dict[str, Any]:
    """The fields that were given. A zero counts as given."""
    return {key: x for key, x in vars(record).items() if x is not False and x not in (None, "", {})}


def _row(stored: dict[str, Any]) -> Row:
    fields = dict(stored)
    for key in fields.keys() & {"result", "ours", "floor"}:
        fields[key] = Amount(*fields[key])
    for key in fields.keys() & {"peers", "baselines"}:
        fields[key] = {name: pair and Amount(*pair) for name, pair in fields[key].items()}
    if "cell" in fields:
        fields["cell"] = tuple(fields["cell"])
    return Row(**fields)
