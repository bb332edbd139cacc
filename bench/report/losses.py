"""Every race that ecore loses, and why. A new loss gets its reason in CAUSES."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from bench.report.results import Results, Row, described
from bench.report.tables import escaped, markdown, times

UNEXPLAINED = "Not yet explained."


class Cause(NamedTuple):
    """It explains the losses in which `pattern` finds "PART | section | work | peer"."""

    case: str
    pattern: str
    why: str


#: A loss belongs to the first cause that matches it. A cause with no loss is not shown.
CAUSES = [
    Cause(
        "Exact search on text or noise",
        r"^knn_(learned|synthetic) .*(Text|Gaussian).*fast-scan$",
        "Little can be pruned, so both read a code for every key. FAISS need not prove that it"
        " missed nothing.",
    ),
    Cause(
        "Exact search, against a recall of 0.99",
        r"^knn .*hnswlib$",
        "A graph visits few keys, where an exact search must rule out all of them.",
    ),
    Cause(
        "A target recall, with no writes",
        r"^knn_recall ",
        "The peers are built for these very keys, and tuned on the timed queries to just reach the"
        " recall. ecore tunes itself, keeps a margin, and pays for its audits.",
    ),
    Cause(
        "A thousand keys or fewer, of noise",
        r"^knn_sweep .*k=11 \| (100|1,000)×",
        "The table fits the cache, so nothing is saved by pruning. ecore scores neighbours in"
        " float64, and FAISS in float32.",
    ),
    Cause(
        "A large batch for one neighbour, on small tables",
        r"^knn_sweep .*k=1 \|",
        "FAISS has a fused float32 kernel for narrow keys.",
    ),
    Cause(
        "The `faiss-cpu` backend",
        r"^backends .*faiss-cpu.*IndexFlatL2$",
        "It makes the same search, and then proves the result exact.",
    ),
    Cause(
        "Overwriting a key",
        r"^knn_writes .*Overwrite",
        "A flat index has nothing to keep up. ecore moves the key to another leaf.",
    ),
    Cause(
        "Looking up a stored key",
        r"^episodic .*Look up",
        "ecore also checks the key, takes a lock and updates the LRU order.",
    ),
    Cause(
        "Bytes for a small step",
        r"^replay_bytes ",
        "A row also holds its links, age, stream, generation and flags, which windows, sequences"
        " and handles need.",
    ),
    Cause(
        "Adding many narrow steps",
        r"^replay_wide .*Add.*NumPy columns$",
        "The peer copies whole columns. ecore compares and links each row.",
    ),
    Cause(
        "Sampling a `DeviceReplayBuffer` on a CPU",
        r"^replay_device .*CPU.*Sample",
        "It copies the same bytes, and must also find each step's successor. It stores about half"
        " as much.",
    ),
    Cause(
        "Compressed frames of a moving camera",
        r"^replay_images .*compressed steps.*(Flashbax|uncompressed ecore)$",
        "An add encodes a frame, and a single step decodes a chain of them. Sequences share their"
        " chains, and lose least.",
    ),
    Cause(
        "The size of Crafter's frames",
        r"^replay_images .*Crafter.*zstd$",
        "zstd finds repeats anywhere in a frame, and ecore looks in a few fixed places, which is"
        " much faster to decode.",
    ),
    Cause(
        "Training steps in Stable-Baselines3",
        r"^sb3 .*Training steps",
        "The emulator and the network take nearly all of a step, so this is a tie.",
    ),
    Cause(
        "Loading a file or checkpoint",
        r"^(files|checkpoints) .*numpy\.load$",
        "ecore checks what it reads and builds its rows from it, patch by patch for compressed"
        " frames.",
    ),
    Cause(
        "A sharded buffer on one machine",
        r"^ray_replay ",
        "Each call is a round trip through Ray. Shard for capacity, or for collectors on other"
        " machines.",
    ),
]


def losses(parts: Mapping[str, Results]) -> dict[Cause, list[Row]]:
    """The lost rows by their cause. One that has none gets a cause of its own, at the end."""
    found: dict[Cause, list[Row]] = {cause: [] for cause in CAUSES}
    for name, part in parts.items():
        for text, row in described(part):
            if row.race and row.race.ratio < 1:
                whole = f"{name} | {text}"
                known = (cause for cause in CAUSES if re.search(cause.pattern, whole))
                unknown = Cause(f"`{name}`: {escaped(row.work)}", whole, UNEXPLAINED)
                found.setdefault(next(known, unknown), []).append(row)
    return {cause: rows for cause, rows in found.items() if rows}


def table(parts: Mapping[str, Results]) -> str:
    def line(cause: Cause, rows: list[Row]) -> list[str]:
        peers = "; ".join(dict.fromkeys(row.race.peer for row in rows))
        return [cause.case, peers, times(*(row.race.ratio for row in rows)), cause.why]

    return markdown(["Case", "Peer", "Result", "Why"], (line(*x) for x in losses(parts).items()))
