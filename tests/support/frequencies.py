"""Checks that random draws have the distribution that they should."""

import itertools
import math
import statistics
from collections import Counter

import numpy as np


def assert_frequencies(drawn, weights):
    """A chi-squared test at the 1e-4 level. `weights` maps each outcome to its relative chance."""
    counts = Counter(np.ravel(drawn).tolist() if isinstance(drawn, np.ndarray) else drawn)
    possible = {outcome: weight for outcome, weight in weights.items() if weight > 0}
    assert counts.keys() <= possible.keys()
    expected = counts.total() * np.array(list(possible.values())) / sum(possible.values())
    assert expected.min() >= 5
    statistic = (np.square([counts[outcome] for outcome in possible] - expected) / expected).sum()
    spread = 2 / (9 * (len(possible) - 1))  # Wilson and Hilferty's approximation.
    assert statistic < (len(possible) - 1) * (1 - spread + 3.72 * math.sqrt(spread)) ** 3


def successive(weights, count):
    """The chance of each ordered draw without replacement."""
    chances = {}
    for order in itertools.permutations(range(len(weights)), count):
        left = sum(weights) - np.cumsum([0, *(weights[i] for i in order[:-1])])
        chances[order] = math.prod(weights[i] / rest for i, rest in zip(order, left, strict=True))
    return chances


def shuffled(chances):
    """The chance of each order, once the draws are shuffled."""
    return {
        order: statistics.fmean(map(chances.get, itertools.permutations(order)))
        for order in chances
    }
