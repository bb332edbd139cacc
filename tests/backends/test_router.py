"""The native router on a device written in Python, which needs no FAISS and so runs sanitized."""

import numpy as np
import pytest

from ecore.backends import KnnBackend, _key_store
from ecore.backends._router import Router
from tests.support.backend_model import full_memory, normal


class Mirrored(KnnBackend):
    """Its device is a second store, which hears only of the changes that the router lists."""

    _shares_trips = True

    def __init__(self, capacity, dim):
        super().__init__(capacity, dim)
        self.mirror, self.cost, self.trips = None, 0.0, 0

    @classmethod
    def _join(cls, tables):
        router = Router([table._keys for table in tables], 100)
        router.assume_tree_costs(pair_seconds=20e-9, write_seconds=1e-6)
        for number, table in enumerate(tables):
            table._router, table.number = router, number

    def search_mirror(self, queries, k):
        changes = self._router.take_changes(self.number)
        if self.mirror is None:
            self.mirror, changes = (
                _key_store.LockedKeyStore(self.capacity, self.dim),
                [self.slots()],
            )
        if changes:
            self.mirror.set(changes[0], self.get(changes[0]))
        return self.mirror.search(queries, k)

    def _search_tables(self, spans, queries, k):
        if self.cost is None:
            return None
        found = [table.search_mirror(queries[start:stop], k) for table, start, stop in spans]
        self.trips += 1
        self._router.device_took(self.cost)
        return [np.concatenate(arrays) for arrays in zip(*found, strict=True)]


@pytest.mark.parametrize("later_cost", [60.0, None], ids=["slow", "declining"])
def test_a_memory_keeps_its_results_as_its_calls_go_to_a_device_and_back(later_cost):
    memory, twin = (full_memory(name, 3000, 64, tables=2) for name in (Mirrored, "kdtree"))
    first = memory._tables.backends[0]

    def trips(seeds):
        before = first.trips
        for seed in seeds:
            keys = normal(64, 64, seed)
            np.testing.assert_array_equal(memory.estimate(keys), twin.estimate(keys))
            for each in memory, twin:
                each.write(keys[:6], np.arange(6.0), np.arange(6) % 2)
        return first.trips - before

    trips(range(12))
    assert trips(range(12, 15)) == 3
    assert min(first._router.backlogs(1)) == 3 < max(first._router.backlogs(1))
    first.cost = later_cost
    trips(range(15, 19))
    assert trips(range(19, 22)) == 0
    assert first._router.backlogs(1)[0] == 0


def test_a_router_refuses_tables_that_hold_keys_and_numbers_that_it_lacks():
    keys = _key_store.LockedKeyStore(4, 2)
    with pytest.raises(IndexError, match="table must be in"):
        Router([keys], 10).take_changes(1)
    keys.set([0], [[1, 2]])
    with pytest.raises(ValueError, match="must be empty"):
        Router([keys], 10)
