"""Every usable kNN backend over size, width, batch and overwrites; and FAISS's bare indexes.

One thing varies at a time, around 20,000 keys of width 64. No real set comes in every width and
size, so the keys are Gaussian, with a spread that falls along rotated axes. `hnsw` is the example
plug-in, which is approximate and not tuned. The run also prints each backend's slowest steps and
its memory.

With a GPU, it also shows where the GPU overtakes the tree, and how well "auto" follows that. Under
tests/cuda_stand_in/run, it gives only the figures that mean something without one.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import ecore
from bench.harness import Report, timings
from bench.report.results import Amount, duration
from ecore import backends
from ecore.backends import _key_store
from tests.support.stand_in import Meters, fresh_meters

K = 11
RECALL_QUERIES = 64
# Building a graph index of more keys would take longer than all the rest together.
MOST_APPROXIMATE_KEYS = 20_000


class Case(NamedTuple):
    size: int
    width: int = 64
    batch: int = 1
    overwrites: float = 0.0  # Their share of all rows written and queried.

    def __str__(self) -> str:
        return f"{self.size:,}×{self.width}, batch {self.batch}, {self.overwrites:.0%} overwrites"


def sweeps(quick: bool) -> dict[str, list[Case]]:
    """One axis varies at a time, around one central case."""
    centre = Case(1000 if quick else 20_000)
    axes = {
        "size": [300, 1000] if quick else [1000, 20_000, 100_000, 1_000_000],
        "width": [4, 64] if quick else [4, 16, 64, 256],
        "batch": [1, 16] if quick else [1, 16, 256],
        "overwrites": [0.0, 0.5] if quick else [0.0, 0.5, 0.9, 0.99],
    }
    return {axis: [centre._replace(**{axis: x}) for x in values] for axis, values in axes.items()}


def embeddings(count: int, width: int, seed: int) -> np.ndarray:
    """Gaussian keys whose spread falls as 1/i along rotated axes, as learned embeddings' does."""
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((width, width)))[0]
    mixing = (rotation / np.arange(1, width + 1)[:, None]).astype(np.float32)
    return np.random.default_rng(seed).standard_normal((count, width), np.float32) @ mixing


def filled(name: str, keys: np.ndarray) -> backends.KnnBackend:
    index = backends.create(name, *keys.shape)
    index.set(np.arange(len(keys)), keys)
    index.search(keys[0], K)  # Backends index their keys at the first search.
    return index


def latencies(index: backends.KnnBackend, case: Case, seconds: float) -> list[float]:
    """The time of each step: its overwrites, then one search."""
    writes = round(case.batch * case.overwrites / (1 - case.overwrites))
    pool, parents = (embeddings(8192, case.width, seed) for seed in (2, 5))
    random = np.random.default_rng(3)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times) < 3:
        queries = pool[random.integers(len(pool), size=case.batch)]
        slots = random.integers(case.size, size=writes)
        # A scaled sum of two such keys is a new one, and far cheaper to make.
        keys = parents[random.integers(len(pool), size=(2, writes))].sum(axis=0) * 0.5**0.5
        start = time.perf_counter()
        if writes:
            index.set(slots, keys)
        index.search(queries, K)
        times.append(time.perf_counter() - start)
    return times


def recall(index: backends.KnnBackend) -> float:
    """The share of the true neighbours found, against a float64 scan of the keys held now."""
    scan = _key_store.LockedKeyStore(index.capacity, index.dim)
    scan.set(index.slots(), index.get(index.slots()))
    queries = embeddings(RECALL_QUERIES if len(index) < 500_000 else 8, index.dim, seed=4)
    found, true = index.search(queries, K)[1], scan.search(queries, K)[1]
    return float((found[:, :, None] == true[:, None, :]).any(axis=1).mean())


def measure(names: list[str], cases: list[Case], seconds: float) -> Iterator[dict]:
    for shape, group in itertools.groupby(sorted(set(cases)), key=lambda case: case[:2]):
        keys, alike = embeddings(*shape, seed=1), list(group)
        for name in names:
            if not backends.resolve(name).exact and len(keys) > MOST_APPROXIMATE_KEYS:
                continue
            index = filled(name, keys)
            for case in alike:
                times = latencies(index, case, seconds)
                yield {
                    "backend": name,
                    **case._asdict(),
                    "steps": len(times),
                    "median": float(np.median(times)),
                    "p99": float(np.percentile(times, 99)),
                    "recall": recall(index),
                    "nbytes": index.nbytes,
                }


def table_line(*cells: object) -> str:
    return "| " + " | ".join(f"{cell:>10}" for cell in cells) + " |"


def sweep(report: Report, names: list[str], quick: bool) -> None:
    report.section(f"Backends, k={K}: the median time of a step's overwrites and its search")
    header = ["backend", *Case._fields, "steps", "median", "99th", "recall", "memory"]
    print(table_line(*header), table_line(*["---:"] * len(header)), sep="\n")
    medians: dict[Case, dict[str, float]] = {}
    for row in measure(names, [*itertools.chain(*sweeps(quick).values())], 0.02 if quick else 0.3):
        times = duration(row["median"]), duration(row["p99"])
        quality = f"{row['recall']:.3f}", f"{row['nbytes'] / 1e6:,.1f} MB"
        print(table_line(*map(row.get, header[:6]), *times, *quality), flush=True)
        name = row["backend"] + f" (recall {row['recall']:.3f})" * (row["recall"] < 1)
        medians.setdefault(Case(*map(row.get, Case._fields)), {})[name] = row["median"]
    for case, times in medians.items():
        tree, others = times.pop("kdtree"), {name: Amount(time) for name, time in times.items()}
        report.figure(f"kdtree, {case}", tree, "s", baselines=others)


def searching(search, blocks: np.ndarray):
    turns = itertools.cycle(blocks)
    return lambda: search(next(turns))


def against_bare(
    report: Report, index, name: str, bare, batches: dict[int, float | None], seconds: float
) -> None:
    """Reports the index's search time over that of a FAISS index holding the same keys."""
    for batch, target in batches.items():
        blocks = np.random.default_rng(2).standard_normal((8, batch, index.dim), np.float32)
        calls = {
            "ours": searching(lambda queries: index.search(queries, K), blocks),
            "bare": searching(bare, blocks),
        }
        times = timings(calls, seconds=seconds)
        report.figure(
            f"{index.name}, {len(index):,}×{index.dim}, batch {batch}: time over the bare index's",
            times["ours"] / times["bare"],
            "×",
            at_most=target,
            ours=Amount(times["ours"]),
            peers={name: Amount(times["bare"])},
        )


def churned(name: str, size: int) -> tuple[backends.KnnBackend, np.ndarray]:
    """An index of Gaussian keys, a tenth of them overwritten in episodes, and its keys."""
    random = np.random.default_rng(1)
    index = filled(name, random.standard_normal((size, 64), np.float32))
    for slots in random.integers(size, size=(20, size // 200)):
        index.set(slots, random.standard_normal((len(slots), 64), np.float32))
        index.search(index.get(0), K)
    return index, index.get(index.slots())


def faiss_on_cpu(report: Report, quick: bool) -> None:
    import faiss

    report.section("faiss-cpu, exact and mutable, against a bare IndexFlatL2")
    index, keys = churned("faiss-cpu", 2000 if quick else 200_000)
    bare = faiss.IndexFlatL2(64)
    bare.add(keys)
    default = faiss.cvar.distance_compute_blas_threshold

    def at_its_best(queries: np.ndarray) -> None:
        faiss.cvar.distance_compute_blas_threshold = 0 if len(queries) > 1 else default
        bare.search(queries, K)
        faiss.cvar.distance_compute_blas_threshold = default

    seconds = 0.02 if quick else 1.5
    against_bare(report, index, "IndexFlatL2", at_its_best, {1: 1.3, 256: 1.3}, seconds)


def faiss_on_gpu(report: Report, quick: bool) -> None:
    import faiss

    report.section("faiss-gpu against a bare GpuIndexFlatL2")
    index, keys = churned("faiss-gpu", 2000 if quick else 1_000_000)
    resources = faiss.StandardGpuResources()
    bare = faiss.GpuIndexFlatL2(resources, 64)
    bare.add(keys)
    seconds = 0.02 if quick else 1.5
    search = functools.partial(bare.search, k=K)
    against_bare(report, index, "GpuIndexFlatL2", search, {1: None, 256: 1.2}, seconds)

    random = np.random.default_rng(2)
    new = random.standard_normal((32, 64), np.float32)

    def overwrite():
        index.set(random.integers(len(keys), size=len(new)), new)
        index.search(new, K)

    def refill():
        keys[random.integers(len(keys), size=len(new))] = new
        bare.reset()
        bare.add(keys)
        bare.search(new, K)

    work = f"Overwrite 32 scattered keys of {len(keys):,}×64, then search 32"
    report.compare(work, overwrite, {"reset and add": refill}, target=10, seconds=seconds)


def crossover_cases(quick: bool) -> list[Case]:
    """The sweep's cases, and batches at each of its sizes and widths."""
    axes = sweeps(quick)
    batched = [
        case._replace(batch=other.batch)
        for case in axes["size"] + axes["width"]
        for other in axes["batch"]
    ]
    return sorted({*batched, *axes["overwrites"]})


def settle(index: backends.KnnBackend, case: Case, seconds: float) -> None:
    """Lets "auto" learn a case's costs, and start the GPU in its thread if it wants to."""
    latencies(index, case, seconds)
    for thread in threading.enumerate():
        if thread.name == "ecore-gpu-start":
            thread.join()
    latencies(index, case, seconds)


def crossover(report: Report, cases: list[Case], seconds: float) -> None:
    report.section('Where the GPU overtakes the tree: the time of "auto" over the faster one\'s')
    for shape, alike in itertools.groupby(cases, key=lambda case: case[:2]):
        keys = embeddings(*shape, seed=1)
        indexes = {name: filled(name, keys) for name in ("kdtree", "faiss-gpu", "auto")}
        for case in alike:
            settle(indexes["auto"], case, 3 * seconds)
            # Means, not medians, so that the tries of the slower route count.
            rounds = [
                [np.mean(latencies(index, case, seconds / 3)) for index in indexes.values()]
                for _ in range(3)
            ]
            tree, device, auto = np.median(rounds, axis=0)
            report.figure(
                f"{case}: {'the GPU' if device < tree else 'the tree'} wins",
                auto / min(tree, device),
                "×",
                at_most=1.2,
                ours=Amount(auto),
                baselines={"kdtree": Amount(tree), "faiss-gpu": Amount(device)},
            )


def control_step(backend: str, size: int, tables: int = 9) -> Callable[[], None]:
    """One step of episodic control on full tables: a new key's estimate, then its write."""
    memory = ecore.EpisodicMemory(size, 64, tables, k=K, backend=backend)
    for action in range(tables):
        memory.write(embeddings(size, 64, seed=10 + action), np.zeros(size), action)
    # More keys than the tables hold, so that none is still stored when its turn comes again.
    keys = itertools.cycle(embeddings(2 * tables * size, 64, seed=2))
    actions = itertools.cycle(range(tables))

    def step() -> None:
        key = next(keys)
        memory.estimate(key)
        memory.write(key, 1.0, next(actions))

    return step


def control(report: Report, size: int, seconds: float, meters: Meters | None) -> None:
    left_out = ", less the stand-in's arithmetic" if meters else ""
    report.section(f"Estimate one key and write it, 9 tables of {size:,}×64{left_out}")
    times = timings(
        {name: control_step(name, size) for name in ("kdtree", "auto")}, seconds=seconds
    )
    tree = {"kdtree": Amount(times["kdtree"])}
    ratio, ours = times["auto"] / times["kdtree"], Amount(times["auto"])
    report.figure(
        '"auto": time over the tree\'s', ratio, "×", at_most=1.2, ours=ours, baselines=tree
    )
    if meters:
        report.figure('"auto": device memory taken', sum(meters.used_bytes), "B", at_most=0)

    def clock() -> float:
        return time.perf_counter() - (meters.device_seconds if meters else 0)

    step, ticks = control_step("faiss-gpu", size), [clock()]
    for _ in range(max(20, round(200 * seconds))):
        step()
        ticks.append(clock())
    device = float(np.median(np.diff(ticks)))
    ratio, ours = device / times["kdtree"], Amount(device)
    report.figure("faiss-gpu: time over the tree's", ratio, "×", ours=ours, baselines=tree)


def run(report: Report, quick: bool) -> None:
    os.environ.pop("ECORE_BACKEND", None)
    table_size, seconds = (300, 0.02) if quick else (10_000, 1.5)
    if meters := fresh_meters():
        control(report, table_size, seconds, meters)
        if quick:  # These have no meaning here, and are only checked to run.
            faiss_on_gpu(report, quick)
            crossover(report, crossover_cases(quick), seconds)
        return
    names = backends.available()
    if "ray" in names and "ECORE_LOOPBACK_ONLY" not in os.environ:
        print("The ray backend would start Ray: use scripts/loopback-only to include it.")
        names.remove("ray")
    elif "ray" in names:
        importlib.import_module("ray").init(include_dashboard=False)
    if "faiss-cpu" in names:
        faiss_on_cpu(report, quick)
    if "faiss-gpu" in names:
        control(report, table_size, seconds, None)
        faiss_on_gpu(report, quick)
        crossover(report, crossover_cases(quick), seconds / 3)
    else:
        print("faiss-gpu is not usable here, so its rows are left out; `python -m ecore` says why.")
    sweep(report, names, quick)
