"""The README's table of figures, taken from the tables of docs/benchmarks.md."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bench.plot import REFERENCE
from bench.published import Line, quantity, races_in


def times(*ratios: float) -> str:
    """One ratio, or the range of several."""
    ends = dict.fromkeys(f"{r:.0f}×" if r >= 9.95 else f"{r:#.2g}×" for r in sorted(ratios))
    first, *others = ends
    return f"{first} to {others[-1]}" if others else first


def headlines(page: Sequence[Line]) -> list[tuple[str, str]]:
    """(work, result) pairs. Raises LookupError if a line that they quote has left the page."""

    def lines(block: str, section: str, work: str = "") -> list[Line]:
        found = [x for x in page if x.block == block and section in x.section and work in x.work]
        if not found:
            raise LookupError(f"the page's {block} block has no line for {section!r}, {work!r}")
        return found

    def against(peer: str, *where: str) -> str:
        return times(*(r.ratio for x in lines(*where) for r in races_in(x) if r.peer == peer))

    def strongest(*where: str) -> str:
        return times(
            *(min(r.ratio for r in races_in(x) if r.peer != REFERENCE) for x in lines(*where))
        )

    def results(*where: str) -> list[float]:
        return [quantity(line.cells["Result"])[0] for line in lines(*where)]

    def searches(block: str, section: str, work: str = "") -> str:
        where = block, section, work
        flat, best = against("IndexFlatL2", *where), strongest(*where)
        return f"{flat} as fast as `IndexFlatL2`; {best} FAISS's best scan at recall 0.999"

    atari = "replay_frames", "1,000,000 Atari steps"
    stored = [size / 1e9 for size in results(*atari, ", compressed: resident")]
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
            "One query among 100,000×384 embeddings, cold",
            searches("knn_synthetic", "cold", "Embed"),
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
