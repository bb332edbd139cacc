"""What the backend tests share: data, the exact reference, and a way to run code after a fork."""

import multiprocessing

import numpy as np

import ecore
from ecore import backends
from ecore.backends import _key_store


def normal(count, dim, seed=0):
    return np.random.default_rng(seed).standard_normal((count, dim), np.float32)


def filled(backend, keys, capacity=None, **options):
    index = backends.create(backend, capacity or len(keys), keys.shape[1], **options)
    index.set(np.arange(len(keys)), keys)
    return index


def assert_exact(index, queries, k):
    """The index gives the same bits as a native scan of its keys."""
    scan = _key_store.LockedKeyStore(index.capacity, index.dim)
    scan.set(index.slots(), index.get(index.slots()))
    for found, expected in zip(index.search(queries, k), scan.search(queries, k), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def assert_passes_after_fork(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def full_memory(backend, size, dim, tables=3, **options):
    memory = ecore.EpisodicMemory(size, dim, tables, k=5, backend=backend, **options)
    for table in range(tables):
        memory.write(normal(size, dim, seed=100 + table), normal(size, 1, seed=table)[:, 0], table)
    return memory
