"""`search(allow=)` on the tree's every route, and on backends that know nothing of masks."""

import numpy as np
import pytest

from ecore import backends
from ecore.backends._numpy import NumpyBackend


def brute_force(keys, allow, queries, k):
    """The keys are small whole numbers, so these sums are exact and ties are common."""
    slots = np.flatnonzero(allow)
    kept, queries = keys[slots].astype(float), queries.astype(float)
    squared = (queries**2).sum(axis=1)[:, None] + (kept**2).sum(axis=1) - 2 * queries @ kept.T
    order = np.argsort(squared, axis=1, kind="stable")[:, :k]
    distances, found = np.full((len(queries), k), np.inf), np.full((len(queries), k), -1)
    distances[:, : order.shape[1]] = np.take_along_axis(squared, order, axis=1)
    found[:, : order.shape[1]] = slots[order]
    return distances, found


@pytest.mark.parametrize(("size", "dim"), [(200, 40), (12_000, 3), (12_000, 24), (3000, 128)])
def test_the_tree_finds_the_nearest_allowed_keys(size, dim):
    rng = np.random.default_rng(dim)
    keys = rng.integers(-9, 10, (size + 50, dim))
    index = backends.create("kdtree", size + 50, dim)
    index.set(np.arange(size), keys[:size])
    live = (np.arange(size + 50) < size) & (rng.random(size + 50) < 0.9)
    index.remove(np.flatnonzero(~live))
    masks = [rng.random(size + 50) < share for share in (0, 0.001, 0.02, 0.2, 0.6, 1)]
    for allow in [*masks, keys[:, 0] > 0]:
        for count, k in ((1, 5), (70, 1), (70, 11), (20, 100)):
            queries = rng.integers(-9, 10, (count, dim))
            expected = brute_force(keys, allow & live, queries, k)
            np.testing.assert_equal(index.search(queries, k, allow=allow), expected)


def test_a_plugin_is_asked_only_while_that_narrows_the_search():
    asked = []

    class Watched(NumpyBackend):
        def candidates(self, queries, k):
            asked.append(k)
            return super().candidates(queries, k)

    rng = np.random.default_rng(0)
    keys, queries = rng.integers(50, size=(4000, 4)), rng.integers(50, size=(30, 4))
    index = backends.create(Watched, 4000, 4)
    index.set(np.arange(4000), keys)
    for allow, calls in ((rng.random(4000) < 0.01, 0), (keys[:, 0] < 25, 1)):
        expected = brute_force(keys, allow, queries, 5)
        np.testing.assert_equal(index.search(queries, 5, allow=allow), expected)
        assert len(asked) == calls


@pytest.mark.parametrize("name", ["kdtree", "numpy"])
def test_masks_are_taken_as_users_have_them_and_slots_are_refused(name):
    index = backends.create(name, 4, 1)
    assert index.search([0], 1, allow=[True] * 4)[1] == -1
    index.set([0, 1, 2], [[0], [1], [2]])
    for allow in ([False, True, False, True], np.array([0, 0, 1, 1, 0, 0, 1, 1], bool)[::2]):
        assert index.search([0], 2, allow=allow)[1].tolist() == [[1, -1]]
    with pytest.raises(TypeError, match=r"allow must be a mask of 4 booleans.*got int64"):
        index.search([0], 1, allow=[0, 1, 1, 0])
    with pytest.raises(ValueError, match=r"one for each slot, got shape \(3,\)"):
        index.search([0], 1, allow=[True] * 3)
