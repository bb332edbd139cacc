"""Exact search on noise, which leaves nothing to prune by, in the races of `knn`.

The last table's peers are FAISS's scan, a torch product with `topk`, and SciPy's and scikit-learn's
trees.
"""

from __future__ import annotations

import numpy as np

from bench.data.keys import gaussian, uniform
from bench.harness import Report
from bench.knn.peers import PEERS, filled, floor, race, verify
from bench.knn.race import FLAT, WARM, Race, report_all


def other_shapes(report: Report, quick: bool) -> None:
    report.section("One query on other noise, warm cache, against the fastest exact peer")
    for draw, count, dim, k, target in [
        (uniform, 100_000, 512, 10, 3),
        (gaussian, 1_000_000, 4, 4, 3),
        (uniform, 10_000, 32, 4, 2),
    ]:
        keys, queries = draw(1000 if quick else count, dim)
        queries = queries[:16] if dim == 512 or quick else queries
        index = filled(keys)
        verify(index, keys, queries, k)
        # Trees are hopeless on wide noise and scans on a million narrow keys, as knn_sweep shows.
        names = {512: ["faiss", "torch"], 4: ["scipy", "sklearn"]}.get(dim, list(PEERS))
        searches = {name: PEERS[name](keys, k) for name in names}
        searches["ecore"] = lambda rows, index=index, k=k: index.search(rows, k)
        lone = np.split(queries, len(queries))
        times = race(searches, lone, 0.01 if quick else 0.3)
        work = f"{draw.__name__.capitalize()}, {len(keys):,}×{dim}, k={k}"
        report.speedup(work, times.pop("ecore"), times, target=target, floor=floor(index, lone, k))


def run(report: Report, quick: bool) -> None:
    # A graph takes many minutes to build on this much noise.
    noise = Race("Gaussian", *(gaussian(2000) if quick else gaussian()), graph=False)
    noise.run(quick)
    report_all(report, [(noise, {(WARM, FLAT): 3.5})])
    other_shapes(report, quick)
