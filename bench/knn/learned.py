"""Exact search on the keys of neural networks, in the races of `knn`.

Text keys are Debian's package summaries, through `all-MiniLM-L6-v2`, mean-pooled and scaled to
length 1. Conv keys come from an autoencoder with two convolutions, which trains on 42×42 frames of
Ms. Pac-Man while it writes their keys, so that they drift. The first run makes these keys, which
needs APT's package lists and downloads the text model.
"""

from __future__ import annotations

from bench.data.keys import QUERIES, like_atari
from bench.data.learned import conv_keys, text_keys
from bench.harness import Report
from bench.knn.race import Race, report_all

SIZE = 50_000


def run(report: Report, quick: bool) -> None:
    sets = (
        {"Stand-in": like_atari(3000, 32)[0]}
        if quick
        else {"Text": text_keys(), "Conv": conv_keys()}
    )
    races = []
    for label, keys in sets.items():
        races.append(Race(label, keys[:-QUERIES][-SIZE:], keys[-QUERIES:], graph=False))
        races[-1].run(quick)
    report_all(report, [(race, {}) for race in races])
