"""The README's table of figures, taken from the published results."""

from __future__ import annotations

import math
from collections.abc import Mapping

from bench.report.races import strongest
from bench.report.results import Results, Row


def times(*ratios: float) -> str:
    """One ratio, or the range of several."""
    ends = dict.fromkeys(f"{r:.0f}×" if r >= 9.95 else f"{r:#.2g}×" for r in sorted(ratios))
    first, *others = ends
    return f"{first} to {others[-1]}" if others else first


def headlines(parts: Mapping[str, Results]) -> list[tuple[str, str]]:
    """Returns (work, result) pairs, and raises LookupError if a row that they quote is gone."""

    def rows(part: str, section: str, work: str = "") -> list[Row]:
        found = [
            row
            for each in parts[part].sections
            for row in each.rows
            if section in each.title and work in row.work
        ]
        if not found:
            raise LookupError(f"the README quotes {section!r}, {work!r} from {part}, which is gone")
        return found

    def results(*where: str) -> list[float]:
        return [row.result.value for row in rows(*where)]

    def searches(part: str, section: str, work: str = "") -> str:
        raced = rows(part, section, work)
        flat = times(*(row.race.ratio for row in raced if row.race.peer == "IndexFlatL2"))
        best = times(*(row.race.ratio for row in strongest(raced)))
        return f"{flat} as fast as `IndexFlatL2`; {best} FAISS's best scan at recall 0.999"

    atari = "replay_frames", "1,000,000 Atari steps"
    stored = results(*atari, ", compressed: resident")
    largest = math.ceil(100 * max(stored)) / 100
    sampled = times(*results(*atari, ", compressed: sample"))
    cameras = [
        results("replay_images", "Raw size", scene)[0] for scene in ("Walker, ", "Crafter", "car ")
    ]
    small = "replay", "17-float"
    return [
        (
            "One unseen query among the keys of four Atari games, cold cache",
            searches("knn", "cold"),
        ),
        ("The same on a warm cache", searches("knn", "One query, warm")),
        ("`estimate` of an unseen state, cold cache", searches("estimate", "", "cold")),
        (
            "One query among 50,000×384 sentence embeddings, cold",
            searches("knn_learned", "cold", "Text"),
        ),
        ("One query among 1M×64 keys of noise, cold", searches("knn_synthetic", "cold", "Gauss")),
        (
            "Sample 256 of 1M steps by priority, and update them",
            times(*results(*small, "Prioritized")),
        ),
        (
            "Sample 256 uniformly; add a step",
            "; ".join(times(*results(*small, work)) for work in ("Uniform", "Add one step")),
        ),
        (
            "1M Atari steps, compressed without loss",
            f"{min(stored):.2f} to {largest:.2f} GB, sampled {sampled} as fast",
        ),
        (
            "Frames from a moving camera, without loss: dm_control's walker; Crafter; real video",
            f"{'; '.join(map(times, cameras))} smaller",
        ),
    ]
