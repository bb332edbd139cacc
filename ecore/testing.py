"""The conformance suite for kNN backends. It needs no test framework."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore import backends
from ecore.backends import KnnBackend

__all__ = ["check_backend"]

# Two float64 sums of the same squares, in different orders, differ by less than this share.
_TOLERANCE = 1e-12


def check_backend(backend: str | type[KnnBackend], /, **options: Any) -> float:
    """Test a backend against a float64 brute force, on seeded data, in a few seconds.

    The rules cover storage, padding and the neighbours found; overwriting, removal, clearing and
    churn; bad input, array layouts and fresh outputs; threads and independent indexes; a memory's
    writes; and filters. Those on exactness cover ties, cancellation, extreme scales, many queries
    and a large k.

    A backend with ``exact = False`` is spared the rules on exactness, and must reach its
    ``min_recall`` in the others, and over a long run of queries whose keys change their kind.

    Args:
        backend: A registered name, or a `KnnBackend` subclass.
        **options: The backend's own options.

    Returns:
        The recall under churn: the share of the true 10 nearest that it found, while its keys
        were replaced many times over. It is 1.0 for an exact backend.

    Raises:
        AssertionError: A rule is broken. The message names the rule and what was seen.
        BackendUnavailableError: The backend cannot run here.
    """
    sample = backends.create(backend, 1, 1, **options)  # A bad option is no rule's fault.
    recalls = {}
    for rule in _RULES + (_EXACT_RULES if sample.exact else _APPROXIMATE_RULES):
        trial = _Trial(type(sample), options)
        try:
            rule(trial)
            recalls[rule] = trial.recall()
            _require(
                sample.exact or recalls[rule] >= sample.min_recall,
                f"its recall is {recalls[rule]:.3f}, below its min_recall of {sample.min_recall}",
            )
        except Exception as error:
            seen = str(error) if isinstance(error, AssertionError) else f"it raised {error!r}"
            raise AssertionError(
                f"backend {sample.name!r} breaks the rule {rule.__name__.strip('_')!r} "
                f"({rule.__doc__}): {' '.join(seen.split())}"
            ) from error
    return recalls[_churn]


def _require(condition: object, seen: str) -> None:
    if not condition:
        raise AssertionError(seen)


@contextlib.contextmanager
def _refused(call: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError):
        return
    raise AssertionError(f"it accepted {call}")


class _Trial:
    """One rule's random stream, its indexes, and its tally of neighbours."""

    def __init__(self, cls: type[KnnBackend], options: dict[str, Any]) -> None:
        self.cls, self.options = cls, options
        self.random = np.random.default_rng(0)
        self.found = self.wanted = 0

    def normal(self, count: int, dim: int) -> NDArray[np.float32]:
        return self.random.standard_normal((count, dim), np.float32)

    def empty(self, capacity: int, dim: int) -> _Pair:
        return _Pair(self, backends.create(self.cls, capacity, dim, **self.options), capacity, dim)

    def holding(self, keys: NDArray[Any]) -> _Pair:
        pair = self.empty(*keys.shape)
        pair.set(self.random.permutation(len(keys)), keys)
        return pair

    def recall(self) -> float:
        return self.found / self.wanted if self.wanted else 1.0


class _Pair:
    """An index beside the plain arrays that say what it should hold."""

    def __init__(self, trial: _Trial, index: KnnBackend, capacity: int, dim: int) -> None:
        self.trial, self.index = trial, index
        self.keys = np.zeros((capacity, dim), np.float32)
        self.live = np.zeros(capacity, bool)

    def set(self, slots: Any, keys: Any) -> None:
        self.index.set(slots, keys)
        for slot, key in zip(slots, keys, strict=True):
            self.keys[slot], self.live[slot] = key, True

    def remove(self, slots: Any) -> None:
        self.index.remove(slots)
        self.live[slots] = False

    def check_contents(self) -> None:
        slots = np.flatnonzero(self.live)
        _require(len(self.index) == len(slots), f"len is {len(self.index)}, not {len(slots)}")
        keys = self.index.get(slots)
        _require(keys.dtype == np.float32, f"get gave {keys.dtype} keys")
        _require(np.array_equal(keys, self.keys[slots]), "get gave other keys than were set")

    def check_search(
        self, queries: ArrayLike, k: int, *, every: int = 1, allow: NDArray[Any] | None = None
    ) -> None:
        """Search, and compare every so many rows of the result with a brute force."""
        distances, slots = self.index.search(queries, k, allow=allow)
        wanted = self.live if allow is None else self.live & allow
        rows = np.atleast_2d(np.asarray(queries, np.float32))
        shapes, dtypes = (distances.shape, slots.shape), (distances.dtype, slots.dtype)
        _require(shapes == ((len(rows), k),) * 2, f"{len(rows)} queries at k={k} gave {shapes}")
        _require(
            list(map(str, dtypes)) == ["float64", "int64"], f"the results' dtypes are {dtypes}"
        )
        keys = self.keys.astype(np.float64)
        for row in range(0, len(rows), every):
            truth = np.where(wanted, np.square(keys - rows[row]).sum(axis=1), np.inf)
            self._check_row(distances[row], slots[row], truth)

    def _check_row(self, distances: NDArray[Any], slots: NDArray[Any], truth: NDArray[Any]) -> None:
        count = np.count_nonzero(slots != -1)
        padded = (slots[count:] == -1).all() and (distances[count:] == np.inf).all()
        _require(padded, f"the padding is not inf and -1 at the end: {distances}, {slots}")
        best = np.sort(truth)[: min(len(slots), np.count_nonzero(truth < np.inf))]
        distances, slots = distances[:count], slots[:count]
        _require(np.isin(slots, np.flatnonzero(self.live)).all(), f"{slots} has an empty slot")
        _require((truth[slots] < np.inf).all(), f"{slots} has a slot that is not allowed")
        _require(len(set(slots)) == count, f"{slots} repeats a slot")
        close = np.abs(distances - truth[slots]) <= _TOLERANCE * truth[slots]
        _require(close.all(), f"it gave {distances} for the squared distances {truth[slots]}")
        ordered = np.array_equal(np.lexsort((slots, distances)), np.arange(count))
        _require(ordered, f"{distances}, {slots} is not ranked by distance, then slot")
        if not len(best):
            return
        self.trial.wanted += len(best)
        self.trial.found += int(np.count_nonzero(distances <= best[-1] * (1 + _TOLERANCE)))
        if self.index.exact:
            nearest = count == len(best) and (distances <= best * (1 + _TOLERANCE)).all()
            _require(nearest, f"it found keys at {distances}, but the nearest are at {best}")


def _storage(trial: _Trial) -> None:
    """set copies its keys, the last duplicate wins, and get and len tell what is stored"""
    pair = trial.empty(50, 3)
    pair.check_contents()
    keys = trial.normal(5, 3)
    pair.set([49, 0, 7, 0, 20], keys)
    keys += 1
    pair.check_contents()
    pair.remove([7])
    pair.check_contents()
    pair.check_search(keys, 3)


def _padding(trial: _Trial) -> None:
    """search gives (m, k) float64 distances and int64 slots, padded with inf and -1"""
    pair = trial.empty(10, 4)
    pair.check_search(trial.normal(2, 4), 3)
    pair.set([8, 3], trial.normal(2, 4))
    for k in (1, 2, 5, 30):
        pair.check_search(trial.normal(3, 4), k)
    pair.check_search(trial.normal(1, 4)[0], 2)
    pair.check_search(trial.normal(0, 4), 2)


def _neighbours(trial: _Trial) -> None:
    """search gives the nearest keys and their squared distances, ranked by distance, then slot"""
    for dim in (1, 7, 33):
        pair = trial.holding(trial.normal(500, dim))
        pair.check_search(trial.normal(20, dim), 10)
        pair.check_search(pair.keys[:10], 1)


def _overwriting(trial: _Trial) -> None:
    """the next search finds an overwritten key at its new place"""
    pair = trial.holding(trial.normal(300, 6))
    for slots in np.arange(60).reshape(6, 10):
        old = pair.keys[slots]
        pair.check_search(old, 1)
        pair.set(slots, trial.normal(10, 6))
        pair.check_search(np.concatenate([old, pair.keys[slots]]), 2)


def _removal(trial: _Trial) -> None:
    """a removed key is never found and hides no other, and its slot can be filled again"""
    pair = trial.holding(trial.normal(300, 6))
    for slots in trial.random.permutation(300).reshape(5, 60):
        pair.check_search(pair.keys[slots[:10]], 5)
        pair.remove(slots)
    pair.check_search(pair.keys[:2], 5)
    pair.set(np.arange(0, 300, 3), trial.normal(100, 6))
    pair.check_search(trial.normal(20, 6), 5)


def _clearing(trial: _Trial) -> None:
    """after clear, no old key is found or hides a new one"""
    pair = trial.holding(trial.normal(300, 6))
    pair.check_search(trial.normal(2, 6), 5)
    pair.index.clear()
    pair.live[:] = False
    pair.set(np.arange(40), trial.normal(40, 6))
    pair.check_search(trial.normal(20, 6), 5)


def _churn(trial: _Trial) -> None:
    """searches stay right while drifting keys are replaced and removed many times over"""
    pair = trial.holding(trial.normal(2000, 16))
    for step in range(30):
        centre = step / 10
        pair.set(trial.random.integers(2000, size=400), trial.normal(400, 16) + centre)
        pair.remove(trial.random.choice(np.flatnonzero(pair.live), 40, replace=False))
        pair.check_search(trial.normal(8, 16) + centre, 10)
    pair.check_contents()


def _refusal(trial: _Trial) -> None:
    """bad input raises ValueError, TypeError or IndexError, and changes nothing"""
    pair = trial.empty(20, 2)
    pair.set(np.arange(10), trial.normal(10, 2))
    for slots in ([0, 20], [0, -1], [0, 1.5]):
        with _refused(f"set at the slots {slots}, of 20"):
            pair.index.set(slots, np.ones((2, 2)))
        with _refused(f"remove at the slots {slots}, of 20"):
            pair.index.remove(slots)
    out_of_range: list[Any] = [[[1, 1], [1, bad]] for bad in (np.nan, np.inf, -1e18)]
    for keys in [*out_of_range, [[1] * 3] * 2]:
        with _refused(f"set with the keys {keys}, at width 2"):
            pair.index.set([0, 11], keys)
        with _refused(f"search with the queries {keys}, at width 2"):
            pair.index.search(keys, 1)
    with _refused("three keys for two slots"):
        pair.index.set([0, 11], np.ones((3, 2)))
    with _refused("get at an empty slot"):
        pair.index.get([11])
    with _refused("k=0"):
        pair.index.search(np.ones((1, 2)), 0)
    pair.check_contents()
    pair.check_search(trial.normal(10, 2), 3)


def _arrays(trial: _Trial) -> None:
    """lists and arrays of any layout work like clean ones, and are left as they were"""
    keys = trial.normal(80, 4).astype(np.float16)
    frozen = keys.astype(np.float32)
    frozen.flags.writeable = False
    pair = trial.empty(80, 4)
    for form in (keys, keys.tolist(), keys.astype(">f8"), frozen[::-1], frozen.copy("F"), frozen):
        pair.set(np.arange(80, dtype=np.int32), form)
        pair.check_search(form[:10], 3)
    queries = frozen.copy()
    pair.index.search(queries, 3)
    _require(np.array_equal(queries, frozen), "search changed the caller's queries")


def _fresh_outputs(trial: _Trial) -> None:
    """no later call changes a result, and changing a result does not change the index"""
    pair = trial.holding(trial.normal(100, 4))
    results: list[Any] = [*pair.index.search(trial.normal(5, 4), 3), pair.index.get([0, 1])]
    copies = [result.copy() for result in results]
    pair.set([0, 1], trial.normal(2, 4))
    pair.check_search(trial.normal(5, 4), 3)
    pair.index.get([2, 3])
    _require(all(map(np.array_equal, results, copies)), "a later call changed an earlier result")
    for result in results:
        result[...] = 0
    pair.check_contents()


def _independence(trial: _Trial) -> None:
    """two indexes share no keys"""
    pairs = [trial.holding(trial.normal(200, 5)) for _ in range(2)]
    for pair in pairs * 2:
        pair.check_search(trial.normal(10, 5), 4)


def _threads(trial: _Trial) -> None:
    """several threads may write and search at once"""
    pair = trial.holding(trial.normal(400, 8))
    keys = trial.normal(400, 8)

    def work(slots: NDArray[Any]) -> None:
        for batch in slots.reshape(-1, 10):
            pair.set(batch, keys[batch])
            distances, found = pair.index.search(keys[batch], 1)
            at_once = (found[:, 0] == batch).all() and not distances.any()
            _require(at_once or not pair.index.exact, "a thread did not find what it had written")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, np.arange(400).reshape(4, 100)))
    pair.check_contents()
    pair.check_search(trial.normal(20, 8), 5)


def _memory_writes(trial: _Trial) -> None:
    """search sees a memory's writes, which reach the hooks but no override of set or remove"""
    pair = trial.holding(trial.normal(300, 6))
    pair.check_search(trial.normal(2, 6), 5)
    pair.keys[:150], pair.live[200:] = trial.normal(150, 6), False
    KnnBackend.set(pair.index, np.arange(150), pair.keys[:150])
    KnnBackend.remove(pair.index, np.arange(200, 300))
    pair.check_search(trial.normal(20, 6), 5)


def _filters(trial: _Trial) -> None:
    """search with allow gives the nearest of the allowed keys, however few or far they are"""
    pair = trial.holding(trial.normal(1500, 6))
    pair.remove(trial.random.choice(1500, 200, replace=False))
    masks = [trial.random.random(1500) < share for share in (0, 0.002, 0.05, 0.5, 0.95, 1)]
    for allow in [*masks, pair.keys[:, 0] > 0, ~pair.live]:
        pair.set(trial.random.choice(np.flatnonzero(pair.live), 20), trial.normal(20, 6))
        pair.check_search(trial.normal(40, 6), 5, every=3, allow=allow)
        pair.check_search(trial.normal(1, 6), 10, allow=allow)
    for bad in (masks[0][:-1], masks[0].reshape(2, -1), np.arange(1500)):
        with _refused(f"allow with {bad.dtype} values in the shape {bad.shape}, for 1500 slots"):
            pair.index.search(trial.normal(1, 6), 1, allow=bad)


def _ties(trial: _Trial) -> None:
    """of keys at the same distance, those in the lowest slots are found"""
    for keys in (trial.random.integers(3, size=(600, 3)), np.ones((300, 5))):
        pair = trial.holding(keys)
        queries = trial.random.integers(3, size=(10, keys.shape[1]))
        truth = np.square(pair.keys - queries[:, None]).sum(axis=2)  # Whole numbers, so exact.
        half = trial.random.random(len(keys)) < 0.5
        for k, allow in ((1, None), (40, None), (3, half)):
            found = pair.index.search(queries, k, allow=allow)[1]
            ranked = truth if allow is None else np.where(allow, truth, np.inf)
            lowest = np.argsort(ranked, axis=1, kind="stable")[:, :k]
            _require(np.array_equal(found, lowest), f"it found {found[0]}, not {lowest[0]}, say")


def _precision(trial: _Trial) -> None:
    """results stay exact for tight clusters far from the origin, outliers and extreme scales"""
    noise = trial.normal(600, 12)
    signs = trial.random.choice([-1, 1], (600, 1))
    outliers = np.where(np.arange(600)[:, None] % 100, noise, noise * 1e12)
    clusters = (100 + noise * 1e-3, signs * 1e4 + noise * 1e-2)
    for keys in (*clusters, outliers, noise * 1e-30, noise * 1e16):
        pair = trial.holding(keys)
        pair.check_search(pair.keys[:10], 5)
        pair.check_search((pair.keys[:10] + pair.keys[10:20]) / 2, 5)


def _large_calls(trial: _Trial) -> None:
    """results stay exact for many keys, many queries or a large k, where methods change"""
    pair = trial.holding(trial.normal(12_000, 16) + 1000)
    pair.check_search(pair.keys[0], 10)
    pair.check_search(pair.keys[1], 2500)
    pair = trial.holding(trial.normal(300, 64) + 1000)
    pair.check_search(trial.normal(2100, 64) + 1000, 3, every=50)


def _lasting_recall(trial: _Trial) -> None:
    """min_recall holds over thousands of queries, also once the keys are of another kind"""
    size, dim, k = 3000, 24, 10
    spreads = np.float32(0.85) ** np.arange(dim, dtype=np.float32)
    pair = trial.holding(trial.normal(size, dim) * spreads)
    for stretch, axes in enumerate([spreads, spreads[::-1]]):
        for slots in np.arange(size // 2).reshape(-1, 100) + stretch * size // 2:
            keys = trial.normal(len(slots), dim) * axes
            pair.check_search(keys, k, every=4)
            pair.set(slots, keys)
        recall, least = trial.recall(), pair.index.min_recall
        _require(recall >= least, f"its recall is {recall:.3f}, below its min_recall of {least}")
        trial.found = trial.wanted = 0


_Rule = Callable[[_Trial], None]
_RULES: tuple[_Rule, ...] = (
    _storage,
    _padding,
    _neighbours,
    _overwriting,
    _removal,
    _clearing,
    _churn,
    _refusal,
    _arrays,
    _fresh_outputs,
    _independence,
    _threads,
    _memory_writes,
    _filters,
)
_EXACT_RULES: tuple[_Rule, ...] = (_ties, _precision, _large_calls)
_APPROXIMATE_RULES: tuple[_Rule, ...] = (_lasting_recall,)
