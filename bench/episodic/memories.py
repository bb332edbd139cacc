"""Episodic memories: finding a stored key, and a training step of the dictionary.

A lookup's peer is a `dict` of the keys' bytes. The dictionary's is torch's `cdist`, `topk` and
`index_add_`, with the gradients written out.
"""

from __future__ import annotations

import itertools

import numpy as np
import torch

import ecore
from bench.harness import Report

BATCH, K, DELTA, LEARNING_RATE = 32, 50, 1e-3, 0.1
EPISODE = 1000


def fill(memory, keys, values) -> None:
    """Writes an episode at a time, and then half as much again, so that entries are evicted."""
    evicted = keys[: len(keys) // 2] * np.float32(0.99)
    for part in evicted, keys:
        for start in range(0, len(part), EPISODE):
            episode = part[start : start + EPISODE]
            memory.write(episode, values[start : start + len(episode)])


def stored_key_lookup(report: Report, size: int) -> None:
    rng = np.random.default_rng(0)
    keys, values = rng.standard_normal((size, 64), np.float32), rng.random(size)
    memory = ecore.EpisodicMemory(size, 64, backend="kdtree")
    fill(memory, keys, values)
    assert np.array_equal(memory.lookup(keys), values)
    known = dict(zip(map(bytes, keys), values.tolist(), strict=True))

    # Every key takes its turn, in a random order, so that the cache holds few of them.
    queries = itertools.cycle(list(rng.permutation(keys)))
    report.compare(
        f"Look up a stored key among {size:,}",
        lambda: memory.lookup(next(queries)),
        {"dict": lambda: known.get(next(queries).tobytes())},
    )


def dictionary_step(dictionary, queries, targets):
    forward = dictionary.forward(queries)
    gradients = dictionary.backward(forward, (forward.values - targets) / BATCH)
    dictionary.apply_gradients(
        gradients.handles, gradients.keys, gradients.values, learning_rate=LEARNING_RATE
    )
    return forward.values


def torch_step(keys, values, queries, targets):
    """The same maths, with the gradients written out: autograd would only add work."""
    queries, targets = torch.from_numpy(queries), torch.from_numpy(targets)
    distances, nearest = torch.cdist(queries, keys).topk(K, largest=False)
    kernels = 1 / (distances.square() + DELTA)
    weights = kernels / kernels.sum(dim=1, keepdim=True)
    q = (weights * values[nearest]).sum(dim=1)
    on_values = ((q - targets) / BATCH)[:, None] * weights
    pulls = 2 * on_values * kernels * (values[nearest] - q[:, None])
    on_keys = pulls[..., None] * (queries[:, None] - keys[nearest])
    keys.index_add_(0, nearest.ravel(), on_keys.flatten(end_dim=1), alpha=-LEARNING_RATE)
    values.index_add_(0, nearest.ravel(), on_values.ravel(), alpha=-LEARNING_RATE)
    return q.numpy()


def training_step(report: Report, size: int, target: float | None) -> None:
    rng = np.random.default_rng(0)
    keys, values = rng.standard_normal((size, 128), np.float32), rng.random(size, np.float32)
    dictionary = ecore.DifferentiableDictionary(size, 128, k=K, delta=DELTA, backend="kdtree")
    fill(dictionary, keys, values)
    tensors = torch.tensor(keys), torch.tensor(values)
    batches = itertools.cycle(
        (rng.standard_normal((BATCH, 128), np.float32), rng.random(BATCH, np.float32))
        for _ in range(1000)
    )

    # The median, because torch's float32 distances now and then swap in a wrong neighbour.
    for batch in [next(batches)] * 2:
        gaps = dictionary_step(dictionary, *batch) - torch_step(*tensors, *batch)
        assert np.median(np.abs(gaps)) < 1e-6, "the two steps must do the same work"

    report.compare(
        f"Dictionary training step, {BATCH} queries, k={K}, {size:,}×128",
        lambda: dictionary_step(dictionary, *next(batches)),
        {"torch": lambda: torch_step(*tensors, *next(batches))},
        target=target,
        seconds=max(size / 50_000, 0.5),
    )


def run(report: Report, quick: bool) -> None:
    report.section("Episodic memories, on Gaussian keys")
    stored_key_lookup(report, 2_000 if quick else 200_000)
    if not quick:
        training_step(report, 100_000, 2)
    training_step(report, 2_000, 1.2)
