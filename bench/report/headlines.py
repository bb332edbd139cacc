"""Picks out the README's three figures, and the dozen races of the page's first plot."""

from __future__ import annotations

import re
from collections.abc import Mapping

from bench.report.results import Results, Row, described
from bench.report.tables import span, times

#: In the agent's races, ecore's own exact search is no peer.
SINGLE_STEPS = r"One query and one overwrite.*{}.*\| (?!ecore)[^|]*$"
LONG_STEPS = r"in steps of.*\| (?!ecore)[^|]*$"
#: In the exact races, hnswlib is no peer, since it is tuned to a lower recall than the others.
COLD = r"cold cache.*{}.*\| (?!hnswlib)[^|]*$"

#: For each panel of the plot, its bars: a label, a part, and a pattern for `described` rows.
BARS = {
    "Replay": [
        ("Sample 256 by priority, and update them", "replay", "Prioritized: sample"),
        ("Sample 256 uniformly", "replay", "Uniform: sample"),
        ("Add one step", "replay", "Add one step"),
        ("Add a step of 4,096 environments", "replay_wide", "Add.*environments, against"),
        ("Sample 32 compressed Atari steps", "replay_frames", ", compressed: sample"),
        ("Sample 16×65 compressed camera frames", "replay_images", "16×65 against"),
    ],
    "An agent's query and overwrite, at a recall of 0.99": [
        ("Ms. Pac-Man, 200,000×64", "knn_agent", SINGLE_STEPS.format("Pac-Man")),
        ("Conv, 50,000×128", "knn_agent", SINGLE_STEPS.format("Conv")),
        ("Text, 50,000×384", "knn_agent", SINGLE_STEPS.format("Text")),
    ],
    "One exact query on a cold cache, against a recall of 0.999": [
        ("Atari frames, 120,000 to 140,000×64", "knn", COLD.format("")),
        ("Conv, 50,000×128", "knn_learned", COLD.format("Conv")),
        ("Text, 50,000×384", "knn_learned", COLD.format("Text")),
    ],
}


def matching(
    parts: Mapping[str, Results], part: str, pattern: str, raced: bool = True
) -> list[Row]:
    """Raises LookupError if there is no such row. With `raced`, only rows with a peer count."""
    found = [
        row
        for text, row in described(parts[part])
        if re.search(pattern, text) and (row.race or not raced)
    ]
    if not found:
        raise LookupError(f"{part} has no row like {pattern!r}: mend bench/report/headlines.py")
    return found


def hardest(rows: list[Row]) -> Row:
    return min(rows, key=lambda row: row.race.ratio)


def bars(parts: Mapping[str, Results]) -> dict[str, dict[str, Row]]:
    """Where several rows match a bar, it shows the one in which ecore does worst."""
    return {
        title: {label: hardest(matching(parts, *where)) for label, *where in own}
        for title, own in BARS.items()
    }


def against_the_fastest(rows: list[Row]) -> tuple[str, str]:
    """The range over the works, each against its own fastest peer, and those peers' names."""
    races = [hardest([x for x in rows if x.work == row.work]).race for row in rows]
    return times(*(x.ratio for x in races)), " or ".join(dict.fromkeys(x.peer for x in races))


def gigabytes(values: list[float]) -> str:
    return f"{span([f'{value:#.2g}' for value in sorted(values)])} GB"


def bullets(parts: Mapping[str, Results]) -> str:
    replay = hardest(matching(parts, "replay", "Prioritized: sample"))
    torchrl, _ = against_the_fastest(matching(parts, "torchrl", r"\| (Sample|Update) 256[ \w]*\|"))
    single, index = against_the_fastest(matching(parts, "knn_agent", SINGLE_STEPS.format("")))
    batched, _ = against_the_fastest(matching(parts, "knn_agent", LONG_STEPS))
    games = matching(parts, "replay_frames", ", compressed: resident")
    ours = gigabytes([row.result.value for row in games])
    theirs = gigabytes([size.value for row in games for size in row.peers.values()])
    worst = gigabytes([matching(parts, "replay_images", "`krull`", raced=False)[0].result.value])
    return (
        f"- **Prioritized replay is {times(replay.race.ratio)} as fast** as the faster of"
        f" {' and '.join(sorted(replay.peers, key=str.lower))}, on a million small steps"
        f" ({torchrl} against TorchRL, on its TensorDicts).\n"
        f"- **An agent's kNN work is {single} as fast** as the fastest mutable index tried,"
        f" {index}, at recall 0.99 on real keys ({batched} in batches of 1,000).\n"
        f"- **A million Atari steps take {ours}** without loss, on four games, where cpprb needs"
        f" {theirs}. The worst game seen takes {worst}."
    )
