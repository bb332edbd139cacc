"""A float64 brute force that mirrors an index, and the kinds of keys that trouble one."""

import numpy as np

import ecore


def squared_distances(queries, keys):
    """In ecore's order of summation, so that results can be compared bit for bit."""
    dim = keys.shape[-1]
    squares = np.zeros((*np.broadcast_shapes(queries.shape, keys.shape)[:-1], -(-dim // 8) * 8))
    squares[..., :dim] = (queries.astype(np.float64) - keys) ** 2
    lanes = sum(squares[..., start : start + 8] for start in range(0, dim, 8))
    four = lanes[..., :4] + lanes[..., 4:]
    return (four[..., 0] + four[..., 2]) + (four[..., 1] + four[..., 3])


class Mirrored:
    """A KD-tree, and a plain copy of its keys to check it against."""

    def __init__(self, capacity, dim):
        self.index = ecore.backends.create("kdtree", capacity, dim)
        self.keys = np.zeros((capacity, dim), np.float32)
        self.live = np.zeros(capacity, bool)

    def set(self, slots, keys):
        self.index.set(slots, keys)
        self.keys[slots] = keys
        self.live[slots] = True

    def remove(self, slots):
        self.index.remove(slots)
        self.live[slots] = False

    def clear(self):
        self.index.clear()
        self.live[:] = False

    def nearest(self, queries, k):
        slots = np.flatnonzero(self.live)
        keys = self.keys[slots]
        distances, found = np.full((len(queries), k), np.inf), np.full((len(queries), k), -1)
        for row, query in enumerate(queries):
            to_all = squared_distances(query, keys)
            order = np.argsort(to_all, kind="stable")[:k]
            distances[row, : len(order)], found[row, : len(order)] = to_all[order], slots[order]
        return distances, found

    def check(self, queries, k):
        """A batch and lone queries take different routes, so both are tried."""
        queries = np.asarray(queries, np.float32)
        expected = self.nearest(queries, k)
        alone = zip(*(self.index.search(query, k) for query in queries), strict=True)
        for distances, slots in self.index.search(queries, k), map(np.concatenate, alone):
            np.testing.assert_array_equal(slots, expected[1])
            np.testing.assert_array_equal(distances, expected[0])


def _normal(rng, count, dim):
    return rng.standard_normal((count, dim), np.float32)


def _fixed(count, dim):
    return _normal(np.random.default_rng(1), count, dim)


def _low_rank(rng, count, dim):
    return _normal(rng, count, 5) @ _fixed(5, dim) + 0.01 * _normal(rng, count, dim)


def _any_of(rows, rng, count):
    return rows[rng.integers(len(rows), size=count)]


def _outliers(rng, count, dim):
    keys = _low_rank(rng, count, dim)
    far = np.flatnonzero(rng.random(count) < 0.02)
    keys[far] *= 10 ** rng.uniform(1, 15, (len(far), 1))
    return keys


#: Each takes (rng, count, dim). Low-rank keys make the tree rotate.
KINDS = {
    "gaussian": _normal,
    "low rank": _low_rank,
    "duplicates": lambda rng, n, d: _any_of(_fixed(40, d), rng, n),
    "all equal": lambda rng, n, d: np.full((n, d), 3.25),
    "lattice": lambda rng, n, d: rng.integers(3, size=(n, d)),
    "binary": lambda rng, n, d: rng.integers(2, size=(n, d)),
    "sparse": lambda rng, n, d: (rng.random((n, d)) < 0.02) * rng.uniform(0.5, 1, (n, d)),
    "rotated lattice": lambda rng, n, d: rng.integers(6, size=(n, 4)) @ np.sign(_fixed(4, d)),
    "far clusters": lambda rng, n, d: (
        _any_of(1e4 * _fixed(5, d), rng, n) + 2e-3 * _normal(rng, n, d)
    ),
    "a fine cluster far from the mean": lambda rng, n, d: (
        _any_of(np.array([[0], [1e3], [2e3]]), rng, n) + 1e-5 * _low_rank(rng, n, d)
    ),
    "outliers": _outliers,
    "heavy tails": lambda rng, n, d: rng.standard_cauchy((n, d)),
    "tiny": lambda rng, n, d: 1e-23 * _low_rank(rng, n, d),
    "denormal": lambda rng, n, d: 1e-43 * _low_rank(rng, n, d).astype(np.float64),
    "huge": lambda rng, n, d: 9.9e16 * np.tanh(_low_rank(rng, n, d)),
    "every scale": lambda rng, n, d: _normal(rng, n, d) * 10 ** rng.uniform(-40, 16, (n, 1)),
}
