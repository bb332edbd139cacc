"""Renders results as text: the blocks of docs/benchmarks.md and the README, and the full tables.

A block is whatever stands between `<!-- NAME -->` and `<!-- end -->`.
"""

from __future__ import annotations

import ast
import re
import statistics
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from bench.__main__ import PARTS
from bench.report import headlines, losses, tables
from bench.report.machine import Machine
from bench.report.results import Results, described

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?s)<!-- (\w+) -->.*?<!-- end -->")
#: The modules that are run by hand, by the start of their results' names.
HAND_RUN = {"mfec": "episodic.mfec", "beyond_memory": "replay.beyond_memory"}
#: If other programs took more than this share of one core during a run, the page says so.
SHARED = 0.2

Parts = Mapping[str, Results]

PREFACE = """# Full benchmark results

`python -m bench.report` writes this file from the JSON beside it, and takes each part's method from
its module's docstring. `python -m bench NAME` runs one part.

A result is the fastest peer's time over ecore's, unless its row or title says otherwise. Where each
peer has a column, the brackets hold the share of the true neighbours that it found. Losses and
missed targets are in bold. A floor is the least time that the work could take on this machine."""


def hardware(machine: Machine) -> str:
    gpu = machine.gpu or "no GPU"
    return f"{machine.cores} cores of {machine.cpu}, {machine.memory_gib} GiB, {gpu}"


def software(machine: Machine) -> str:
    return ", ".join([machine.system, *map(" ".join, machine.software.items())])


def require_one_machine(parts: Parts) -> None:
    """Raises ValueError unless every part ran on the same hardware and software."""
    (first, reference), *others = parts.items()
    if apart := [name for name, part in others if part.machine != reference.machine]:
        raise ValueError(
            f"{', '.join(apart)} ran on another machine or other libraries than {first}: "
            "run `python -m bench` whole"
        )


def distinct(texts: Iterable[str]) -> str:
    return ", and ".join(dict.fromkeys(texts))


def run_in_words(parts: Parts) -> str:
    """It names every machine, and any parts that were run again at another commit."""
    stamps = [part.stamp for part in parts.values()]
    when = {
        name: f"on {x.date} at commit `{x.commit}`" if x else "earlier"
        for name, x in zip(parts, stamps, strict=True)
    }
    usual = statistics.mode(when.values())
    text = f"Measured {usual}, on {distinct(hardware(part.machine) for part in parts.values())}."
    if apart := [f"`{name}`" for name in parts if when[name] != usual]:
        text += f" The parts {', '.join(apart)} were run again, as their JSON records."
    known = list(filter(None, stamps))
    seconds, others = sum(x.seconds for x in known), sum(x.others_seconds for x in known)
    if all(stamps):
        text += f" The run took {seconds / 60:.0f} minutes."
    if others > SHARED * seconds:
        text += f" **Other programs kept {others / seconds:.1f} cores busy, so times are rough.**"
    return text


def targets_met(parts: Parts) -> str:
    rows = [row for part in parts.values() for _, row in described(part) if row.verdict]
    return (
        f"Apart from `calls`, ecore met {sum(not x.missed for x in rows)} of {len(rows)} targets."
    )


BLOCKS: dict[str, Callable[[Parts], str]] = {
    "figures": headlines.bullets,
    "run": lambda parts: f"{run_in_words(parts)} {targets_met(parts)}",
    "losses": losses.table,
    "calls": lambda parts: tables.calls_summary(parts["calls"].data["rows"]),
}


def rendered(text: str, parts: Parts) -> str:
    """The text with every block filled in."""
    return BLOCK.sub(lambda x: f"<!-- {x[1]} -->\n\n{BLOCKS[x[1]](parts)}\n\n<!-- end -->", text)


def method(module: str) -> str:
    """The module's docstring. It is not imported, since that would need every peer."""
    path = ROOT.joinpath("bench", *module.split(".")).with_suffix(".py")
    return ast.get_docstring(ast.parse(path.read_text("utf-8")))


def missed_targets(parts: Parts) -> str:
    lines = []
    for name, part in parts.items():
        for section in part.sections:
            for row in (row for row in section.rows if row.missed):
                where = f"[`{name}`](#{name})", *map(tables.escaped, [section.title, row.work])
                lines.append([*where, str(row.result), row.verdict.removeprefix("MISSED ")])
    return tables.markdown(["Part", "Table", "Work", "Result", "Target"], lines)


def _paragraphs(parts: Parts, by_hand: Parts) -> Iterable[str]:
    versions = distinct(software(part.machine) for part in parts.values())
    yield from (PREFACE, run_in_words(parts), f"Software: {versions}.")
    yield from ("## Missed targets", missed_targets(parts))
    for name, part in parts.items():
        yield from (f"## {name}", method(PARTS[name]))
        yield tables.every_call(part.data["rows"]) if name == "calls" else tables.tables(part)
    for start, module in HAND_RUN.items():
        yield from (f"## {start}, run by hand", method(module))
        for part in (part for name, part in by_hand.items() if name.startswith(start)):
            yield from (tables.tables(part), f"On {hardware(part.machine)}.")


def full_tables(parts: Parts, by_hand: Parts) -> str:
    return "\n\n".join(_paragraphs(parts, by_hand)) + "\n"


def texts(parts: Parts, by_hand: Parts) -> dict[Path, str]:
    """What each file that shows results should hold."""
    pages = ROOT / "docs/benchmarks.md", ROOT / "README.md"
    filled = {path: rendered(path.read_text("utf-8"), parts) for path in pages}
    return filled | {ROOT / "bench/results/README.md": full_tables(parts, by_hand)}
