"""An approximate kNN backend for ecore, on USearch's HNSW graph."""

import importlib

import numpy as np

from ecore.backends import KnnBackend


class HnswBackend(KnnBackend):
    """`connectivity` is the number of links per key, and `expansion` the width of a search."""

    name = "hnsw"
    api_version = 1
    exact = False
    min_recall = 0.95
    install_hint = "pip install usearch"

    @classmethod
    def check_usable(cls):
        importlib.import_module("usearch.index")

    def __init__(self, capacity, dim, *, connectivity=16, expansion=64):
        from usearch.index import Index

        super().__init__(capacity, dim)
        self.graph = Index(
            ndim=self.dim,
            metric="l2sq",
            dtype="f32",
            connectivity=connectivity,
            expansion_search=expansion,
        )

    def on_set(self, slots, keys):
        # USearch cannot overwrite, but it gives a removed key's node to the next key added.
        self.on_remove(slots)
        # With one thread, the same calls always build the same graph.
        self.graph.add(slots.astype(np.uint64), keys, threads=1)

    def on_remove(self, slots):
        self.graph.remove(slots.astype(np.uint64))

    def on_clear(self):
        self.graph.clear()

    def candidates(self, queries, k):
        found = self.graph.search(queries, k, threads=1)
        slots = np.atleast_2d(found.keys).astype(np.int64)
        if len(queries) > 1:  # A batch's rows are only filled up to their counts.
            slots[np.arange(k) >= found.counts[:, None]] = -1
        return slots

    def index_nbytes(self):
        return self.graph.memory_usage
