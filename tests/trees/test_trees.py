"""Segment trees against a plain array, and the cases that other libraries get wrong."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import ecore

KINDS = {
    ecore.SumSegmentTree: (0.0, np.sum),
    ecore.MinSegmentTree: (math.inf, np.min),
    ecore.MaxSegmentTree: (-math.inf, np.max),
}


def tree_of(leaves, kind=ecore.SumSegmentTree):
    tree = kind(len(leaves))
    tree[np.arange(len(leaves))] = leaves
    return tree


def leaves_of(tree):
    return tree[np.arange(len(tree))].tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("capacity", [1, 2, 7, 8, 9, 64, 65, 1000, 20_000])
def test_agrees_with_an_array(kind, capacity, simd):
    rng = np.random.default_rng(capacity)
    neutral, combine = KINDS[kind]
    tree, model = kind(capacity), np.full(capacity, neutral)
    for _ in range(40):
        # Small whole numbers add exactly, so the model's order of summation cannot matter.
        indices = rng.integers(rng.integers(capacity) + 1, size=rng.choice([1, 5, capacity]))
        values = rng.integers(4, size=len(indices)).astype(float)
        if len(indices) == 1:
            tree[int(indices[0])] = values[0]
        else:
            tree[indices] = values
        model[indices] = values
        start, end = rng.integers(capacity + 1, size=2)
        assert tree.reduce(start, end) == combine(model[start:end], initial=neutral)
        assert tree.reduce() == combine(model)
        assert tree[int(indices[0])] == model[indices[0]]
        if kind is ecore.SumSegmentTree and model.any():
            masses = rng.integers(2 * model.sum(), size=len(indices)) / 2
            expected = np.searchsorted(np.cumsum(model), masses, side="right")
            np.testing.assert_array_equal(tree.find_prefixsum_idx(masses), expected)
            assert tree.find_prefixsum_idx(masses[0]) == expected[0]
    assert leaves_of(tree) == model.tolist()


def test_known_ranges_and_searches():
    sums = tree_of([0, 0, 1, 3])
    assert sums.sum(2, -1) == 1
    assert [sums.find_prefixsum_idx(mass) for mass in (0, 1, 4)] == [2, 3, 3]
    minima = tree_of([1, math.inf, 4, 3], ecore.MinSegmentTree)
    assert (minima.min(2, -1), minima.min(2, 4), minima.min(2, 2)) == (4, 3, math.inf)
    assert tree_of([1, -math.inf, 4, 3], ecore.MaxSegmentTree).max(0, 2) == 1


def test_sums_do_not_drift():
    tree = tree_of([1e20, 1])
    tree[0] = 0
    assert tree.sum() == 1
    assert set(tree.find_prefixsum_idx(np.linspace(0, 1, 50))) == {1}


def test_a_leaf_without_mass_is_never_found(simd):
    masses = [0, np.nextafter(1, 0), 1, np.nextafter(1, 2)]
    assert tree_of([0, 1, 0, 0]).find_prefixsum_idx(masses).tolist() == [1] * 4

    rng = np.random.default_rng(0)
    leaves = 10.0 ** rng.uniform(-20, 20, 5000) * (rng.random(5000) < 0.1)
    tree = tree_of(leaves)
    edges = np.cumsum(leaves)
    found = tree.find_prefixsum_idx([*edges, *np.nextafter(edges, 0), tree.sum()])
    assert leaves[found].all()
    assert found[-1] == np.flatnonzero(leaves)[-1]


def test_the_last_duplicate_wins():
    tree = tree_of([1, 1])
    tree[[0, 0]] = [5, 2]
    assert (leaves_of(tree), tree.sum()) == ([2, 1], 3)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1])
def test_a_poisoned_update_changes_nothing(bad):
    tree = tree_of([1, 1])
    with pytest.raises(ValueError, match="value must be"):
        tree[[0, 1]] = [2, bad]
    assert (leaves_of(tree), tree.sum()) == ([1, 1], 2)


@pytest.mark.parametrize("count", [2, 10_000])
def test_an_overflowing_total_is_refused(count):
    tree = tree_of(np.ones(count))
    with pytest.raises(ValueError, match="overflow"):
        tree[np.arange(count)] = [1e308, *[2] * (count - 2), 1e308]
    assert (leaves_of(tree), tree.sum()) == ([1] * count, count)


@pytest.mark.parametrize("mass", [-1e-9, 2.1, math.nan, math.inf, [1, 3]])
def test_a_mass_outside_the_total_is_refused(mass):
    with pytest.raises(ValueError, match=r"mass must be in \[0, 2.0\]"):
        tree_of([1, 1]).find_prefixsum_idx(mass)


def test_an_empty_tree_has_nothing_to_find():
    with pytest.raises(ValueError, match="total is 0"):
        ecore.SumSegmentTree(4).find_prefixsum_idx(0.0)


@pytest.mark.parametrize("capacity", [0, -1, 2.5, "8", None, 10**15])
def test_a_bad_capacity_is_refused(capacity):
    with pytest.raises((TypeError, ValueError), match="capacity"):
        ecore.SumSegmentTree(capacity)


def test_memory_is_committed_as_the_tree_fills():
    tree = ecore.MinSegmentTree(100_000_000)
    empty = tree.nbytes
    tree[np.arange(100_000)] = 1
    assert empty < 100_000 < 800_000 < tree.nbytes < 1_100_000
    tree.clear()
    assert (tree.nbytes, tree.min()) == (empty, math.inf)


class TreeMachine(RuleBasedStateMachine):
    @initialize(kind=st.sampled_from(list(KINDS)), capacity=st.integers(1, 80))
    def build(self, kind, capacity):
        self.neutral, self.combine = KINDS[kind]
        self.tree, self.model = kind(capacity), np.full(capacity, self.neutral)

    @rule(
        pairs=st.lists(st.tuples(st.integers(-2, 90), st.sampled_from([0, 0.5, 3, -1, math.nan])))
    )
    def assign(self, pairs):
        indices, values = [i for i, _ in pairs], [v for _, v in pairs]
        lowest = 0 if self.combine is np.sum else -math.inf
        if all(0 <= i < len(self.model) and v >= lowest for i, v in pairs):
            self.tree[indices] = self.model[indices] = values
        else:
            with pytest.raises((IndexError, ValueError)):
                self.tree[indices] = values

    @rule(start=st.integers(-2, 90), end=st.integers(-90, 90))
    def reduce(self, start, end):
        if 0 <= start <= len(self.model) and abs(end) <= len(self.model):
            expected = self.combine(self.model[start:end], initial=self.neutral)
            assert self.tree.reduce(start, end) == expected
        else:
            with pytest.raises(IndexError):
                self.tree.reduce(start, end)

    @rule()
    def resume(self):
        self.tree = pickle.loads(pickle.dumps(self.tree))

    @rule()
    def clear(self):
        self.tree.clear()
        self.model[:] = self.neutral

    @invariant()
    def holds_the_models_leaves(self):
        assert leaves_of(self.tree) == self.model.tolist()
        assert self.tree.reduce() == self.combine(self.model)


TestTreeMachine = TreeMachine.TestCase


@pytest.mark.parametrize("cls", [ecore.SumSegmentTree, ecore.MinSegmentTree, ecore.MaxSegmentTree])
def test_a_run_of_leaves_gives_the_tree_that_any_order_does(cls):
    rng, in_order, shuffled = np.random.default_rng(0), cls(10_000), cls(10_000)
    for start, stop in (5003, 5021), (3, 9500), (60, 62):
        values, order = rng.random(stop - start), rng.permutation(stop - start)
        in_order[range(start, stop)] = values
        shuffled[start + order] = values[order]
        for ends in (0, None), *np.sort(rng.integers(10_000, size=(20, 2))):
            assert in_order.reduce(*ends) == shuffled.reduce(*ends)
    in_order[[0, 2, 1, 3]] = [0, 2, 1, 3]
    assert in_order[range(4)].tolist() == [0, 1, 2, 3]


def test_numpys_scalars_index_and_fill_a_tree():
    tree = ecore.SumSegmentTree(4)
    tree[np.int64(1)], tree[np.uint8(3)] = np.float32(0.5), 2
    assert (tree[np.int32(1)], tree.sum(), tree.find_prefixsum_idx(np.float32(1))) == (0.5, 2.5, 3)
    for bad in np.int64(-1), np.uint64(4):
        with pytest.raises(IndexError, match=r"index must be in \[0, 4\)"):
            tree[bad]
    with pytest.raises(ValueError, match="overflow"):
        tree[range(4)] = 1e308
    assert tree.sum() == 2.5
