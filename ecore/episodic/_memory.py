"""Model-free episodic control's memory: the value that each action has earned in each state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_float, as_int
from ecore._core.options import fixed_options
from ecore._core.public import public_in
from ecore.episodic._base import MAX_TABLES, Backend, Handles
from ecore.episodic._columns import Payloads, payload_spec
from ecore.episodic._valued import Floats, PayloadMemory, as_update, kernel_options


@public_in("ecore.episodic")
class Reading(NamedTuple):
    """A detailed read of m keys. On a miss, each number is the neighbours' kernel-weighted mean."""

    #: (m, num_actions) float64, as `estimate` gives them.
    values: Floats
    #: (m, num_actions) float64 numbers of writes; 0 for an empty table.
    counts: Floats
    #: (m, best_actions) float64 in [0, 1], or None if the memory keeps no flags.
    best_actions: Floats | None
    #: (m, num_actions) bool.
    matched: NDArray[np.bool_]


@fixed_options()
class EpisodicMemory(PayloadMemory, kind="EpisodicMemory"):
    """A table of values per action, searched by k nearest neighbours and evicted in LRU order.

    A key matches an entry with an equal key, or else the nearest one within `threshold`. Calls with
    `ids` (int64 identities of states) match by id alone, and such a write also moves the entry's
    key. A memory is written always with ids or always without.

    Every method takes (m, dim) keys, or one (dim,) key for results without the batch axis.
    `actions` is one action or one per key, and is required when there are several. Writes, matches
    and the neighbours that a read uses all count as uses; `touch=False` makes a read leave no
    trace. A call that raises ValueError, TypeError or IndexError has changed nothing.

    Args:
        capacity: The most entries per action, up to 2³¹ − 1. Memory is committed as they come.
        dim: The keys' width. Keys are stored as float32, and must lie within ±1e17.
        num_actions: The number of tables, up to 65,536.
        k: How many neighbours an estimate averages.
        update: How a write merges into its match: ``"max"``, ``"mean"`` (of all its writes),
            ``"replace"``, or a rate α in (0, 1] for v ← v + α(new − v).
        kernel: The weight of a neighbour at plain distance d: ``"uniform"``, ``"inverse"``
            (1/(d² + `delta`)) or ``"softmax"`` (of −d/`bandwidth`).
        delta: See `kernel`.
        bandwidth: See `kernel`.
        threshold: The plain Euclidean distance within which a key matches.
        default: The estimate of an empty table. It may be infinite, for optimism.
        best_actions: A number of actions that share the one table. Each entry then keeps a flag
            per action, which a write sets for its action if it inserts or strictly raises the
            value. Flags stay set until the entry goes. Only `write` takes `actions`, and
            `num_actions` must be 1.
        payload_shape: The shape of an array to keep with each entry, such as its observation.
            It defaults to () if only `payload_dtype` is given.
        payload_dtype: That array's dtype: boolean, integer or floating. It defaults to float32.
            With `bytes` or `str`, each payload is one such object, of any length.
        extras: Anything else to keep with each entry: a Field, a Text, a Ragged, a Gymnasium space,
            or a nested dict or tuple of them. Frames and bfloat16 are refused.
        metric: ``"euclidean"``, or ``"cosine"``, which scales keys and queries to length 1 as they
            enter. A zero vector is then refused.
        backend: A backend's name or class. See `ecore.backends.create`.
        backend_options: That backend's options.
    """

    def __init__(
        self,
        capacity: int,
        dim: int,
        num_actions: int = 1,
        *,
        k: int = 11,
        update: str | float = "max",
        kernel: str = "uniform",
        delta: float = 1e-3,
        bandwidth: float = 1.0,
        threshold: float = 0.0,
        default: float = 0.0,
        best_actions: int | None = None,
        payload_shape: int | Sequence[int] | None = None,
        payload_dtype: Any = None,
        extras: Any = None,
        metric: str = "euclidean",
        backend: Backend = "auto",
        backend_options: Mapping[str, Any] | None = None,
    ) -> None:
        rules = {
            "update": as_update(update),
            **kernel_options(kernel, delta, bandwidth),
            "default": as_float(default, "default", finite=False),
        }
        if best_actions is not None:
            best_actions = as_int(best_actions, "best_actions", 1, MAX_TABLES)
            if as_int(num_actions, "num_actions", 1) != 1:
                raise ValueError(
                    "num_actions must be 1 with best_actions, which flags the actions that share "
                    f"one table, got {num_actions}"
                )
        payload = payload_spec(payload_shape, payload_dtype)
        columns = {
            "num_flags": best_actions or 0,
            "payload": payload.layout,
            "payload_follows_max": rules["update"] == "max",
        }
        super().__init__(
            capacity,
            dim,
            num_actions,
            options={**rules, "best_actions": best_actions, **payload.options},
            rules={**rules, **columns},
            k=k,
            threshold=threshold,
            metric=metric,
            backend=backend,
            backend_options=backend_options,
            extras=extras,
            entry_bytes=(best_actions or 0) + payload.nbytes,
        )

    def write(
        self,
        keys: ArrayLike,
        values: ArrayLike,
        actions: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        *,
        payloads: Payloads | None = None,
        extras: Any = None,
        merge: bool = True,
    ) -> Handles:
        """Merges each of (m,) finite values into its key's match, or inserts it.

        Rows are taken in order, so each sees those before it. An insertion into a full table evicts
        the least recently used entry. With `merge=False` every row is inserted, match or not.
        One value may serve all keys. Returns the entries' (m,) int64 handles.

        `payloads` and `extras` have one value for each key, and are required if the memory keeps
        them. Under ``update="max"`` a match's are replaced only by a write that raises its value.
        Under any other rule they are always replaced.

        `extras` may be a dict of batches or a list of dicts. Give `bytes` or `str` payloads as a
        list, or as an array of object or ``V`` dtype. NumPy's ``S`` and ``U`` arrays are refused,
        since they drop trailing zeros.
        """
        return self._values.write(keys, values, actions, ids, merge, None, payloads, extras)

    def estimate(
        self, keys: ArrayLike, ids: ArrayLike | None = None, *, touch: bool = True
    ) -> Floats:
        """Every action's value, as (m, num_actions) float64.

        It is the match's value, else the weighted mean over the k nearest entries (or as many as
        there are), else `default`.
        """
        return self._values.estimate(keys, ids, touch)

    def read(self, keys: ArrayLike, ids: ArrayLike | None = None, *, touch: bool = True) -> Reading:
        """As `estimate`, with visit counts, best-action flags, and whether each key matched."""
        return Reading(*self._values.read(keys, ids, touch))
