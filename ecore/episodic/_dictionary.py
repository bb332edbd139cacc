"""Neural episodic control's differentiable dictionary, with its passes on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_flag, as_float, as_int, require_fit
from ecore._core.convert import as_handle_array, as_keys
from ecore._core.options import fixed_options
from ecore._core.public import public_in
from ecore._core.streams import Draws, RandomStream, Seed
from ecore._persistent.state import Source, State
from ecore.episodic._base import Backend, Handles
from ecore.episodic._bindings.formulas import pull_gradients
from ecore.episodic._bindings.values import one_for_each
from ecore.episodic._columns import Payloads, payload_spec
from ecore.episodic._valued import (
    Floats,
    Neighbors,
    PayloadMemory,
    as_delta,
    as_update,
)


@public_in("ecore.episodic")
class ForwardPass(NamedTuple):
    """The values of m queries, and a snapshot of all that their gradients depend on."""

    #: (m,) float64.
    values: Floats
    #: (m, k) float64. A row sums to 1, or to 0 if its table is empty.
    weights: Floats
    #: The entries that were averaged, without their payloads, which `get` has.
    neighbors: Neighbors
    #: (m, dim) float32, as they were given.
    queries: NDArray[np.float32]


@public_in("ecore.episodic")
class Gradients(NamedTuple):
    """A loss's float64 gradients. They are zero at padding, where the handle is -1."""

    #: (m, dim), for the encoder.
    queries: Floats
    #: (m, k) int64: the entries that the next two belong to.
    handles: Handles
    #: (m, k, dim).
    keys: Floats
    #: (m, k).
    values: Floats


@fixed_options()
class DifferentiableDictionary(Draws, PayloadMemory, kind="DifferentiableDictionary"):
    """A table per action whose keys and values learn by gradient descent (Pritzel et al. 2017).

    A query h reads Q = Σ wⱼvⱼ over its k nearest entries, with wⱼ ∝ 1/(‖h − hⱼ‖² + δ), even if one
    of them matches. Keys, actions, ids, uses and errors are as in `EpisodicMemory`. Write with ids
    where you can: embeddings move, so a repeated state rarely has an equal key.

    Args:
        capacity: The most entries per action.
        dim: The keys' width.
        num_actions: The number of tables.
        k: How many neighbours a read averages.
        update: How a write merges into its match, as in `EpisodicMemory`.
        delta: The kernel's δ.
        threshold: The plain Euclidean distance within which a written key matches.
        default: The value of an empty table.
        payload_shape: The shape of an array to keep with each entry, such as its observation.
            It defaults to () if only `payload_dtype` is given.
        payload_dtype: That array's dtype: boolean, integer or floating. It defaults to float32.
            With `bytes` or `str`, each payload is one such object, of any length.
        extras: Anything else to keep with each entry: a Field, a Text, a Ragged, a Gymnasium space,
            or a nested dict or tuple of them.
        seed: Seeds `sample_keys` and `kernel_scale`, as `reseed` does.
        metric: ``"euclidean"``, or ``"cosine"``, which scales keys and queries to length 1 as they
            enter. A zero vector is then refused.
        backend: A backend's name or class.
        backend_options: That backend's options.
    """

    _stream: RandomStream

    def __init__(
        self,
        capacity: int,
        dim: int,
        num_actions: int = 1,
        *,
        k: int = 50,
        update: str | float = 0.1,
        delta: float = 1e-3,
        threshold: float = 0.0,
        default: float = 0.0,
        payload_shape: int | Sequence[int] | None = None,
        payload_dtype: Any = None,
        extras: Any = None,
        seed: Seed = None,
        metric: str = "euclidean",
        backend: Backend = "auto",
        backend_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._delta = as_delta(delta)
        self._default = as_float(default, "default", finite=False)
        self._stream = RandomStream(seed)
        options: dict[str, Any] = {
            "update": as_update(update),
            "delta": self._delta,
            "default": self._default,
        }
        payload = payload_spec(payload_shape, payload_dtype)
        rules = {**options, "kernel": "inverse", "match_suffices": False, "payload": payload.layout}
        super().__init__(
            capacity,
            dim,
            num_actions,
            {**options, **payload.options},
            rules,
            k=k,
            threshold=threshold,
            metric=metric,
            backend=backend,
            backend_options=backend_options,
            extras=extras,
            entry_bytes=payload.nbytes,
        )

    @property
    def delta(self) -> float:
        """The kernel's δ."""
        return self._delta

    @property
    def default(self) -> float:
        """The value of an empty table."""
        return self._default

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
        """Writes as `EpisodicMemory.write` does, and returns the (m,) handles.

        `payloads` and `extras` have one value for each key, and are required if the dictionary
        keeps them. A match's are replaced.
        """
        return self._values.write(keys, values, actions, ids, merge, None, payloads, extras)

    def estimate(self, keys: ArrayLike, *, touch: bool = True) -> Floats:
        """Every action's Q, as (m, num_actions) float64: for acting, where no gradient is due."""
        return self._values.estimate(keys, None, touch)

    def forward(
        self, keys: ArrayLike, actions: ArrayLike | None = None, *, touch: bool = True
    ) -> ForwardPass:
        """Reads Q for each of (m, dim) keys and its action, and keeps what `backward` needs."""
        rows, single = as_keys(keys, self.dim, "keys")
        queries = (rows[0] if single else rows).copy()
        neighbors = self._neighbors(queries, actions, touch)
        kernels = 1 / (neighbors.distances + self._delta)
        totals = kernels.sum(axis=-1, keepdims=True)
        weights = kernels / np.where(totals > 0, totals, 1)
        means = (weights * neighbors.values).sum(axis=-1)
        values = np.where(totals[..., 0] > 0, means, self._default)[()]
        return ForwardPass(values, weights, neighbors, queries)

    def _neighbors(self, keys: ArrayLike, actions: ArrayLike | None, touch: bool) -> Neighbors:
        """As `query`, without the payloads, which may be far larger than all the rest."""
        return Neighbors(*self._values.query(keys, actions, self._k, touch, with_payloads=False))

    def backward(self, forward: ForwardPass, value_gradients: ArrayLike) -> Gradients:
        """Passes a loss's (m,) gradients with respect to `forward.values` on to its inputs.

        It changes nothing, and uses the keys and values as they were at the forward pass. Raises
        ValueError for a gradient, given or computed, that is not finite.

        Under ``metric="cosine"`` they pass through the scaling to length 1, so each is at right
        angles to its query or key.
        """
        if not isinstance(forward, ForwardPass):
            raise TypeError(f"forward must be a ForwardPass, got {type(forward).__name__}")
        neighbors, name = forward.neighbors, "value_gradients"
        upstream = one_for_each(value_gradients, np.shape(forward.values), name)
        on_values = upstream[..., None] * forward.weights
        # Not forward.values, in which an empty table's default may be infinite.
        means = (forward.weights * neighbors.values).sum(axis=-1, keepdims=True)
        with np.errstate(over="ignore", invalid="ignore"):
            pulls = 2 * on_values * (neighbors.values - means) / (neighbors.distances + self._delta)
        queries = forward.queries
        if self._tables.is_cosine:
            queries = self._tables.as_stored(queries, "forward.queries")
        on_queries, on_keys = pull_gradients(queries, neighbors.keys, pulls, self.dim)
        if self._tables.is_cosine:
            lengths = np.linalg.norm(forward.queries.astype(np.float64), axis=-1, keepdims=True)
            with np.errstate(over="ignore", invalid="ignore"):
                on_queries = _across(queries, on_queries) / lengths
                on_keys = _across(neighbors.keys, on_keys)
        if not np.isfinite(on_queries).all():  # A sum shows any of its terms that is not.
            raise ValueError(f"the keys' gradients overflow: scale down the values or {name}")
        return Gradients(on_queries, neighbors.handles.copy(), on_keys, on_values)

    def apply_gradients(
        self,
        handles: ArrayLike,
        key_gradients: ArrayLike | None = None,
        value_gradients: ArrayLike | None = None,
        *,
        learning_rate: float,
    ) -> int:
        """Subtracts `learning_rate` times the gradients from stored keys and values.

        `handles` may have any shape. `value_gradients` has the same, and `key_gradients` a further
        axis of `dim`; None leaves that part alone. The gradients of a repeated handle add up. Moved
        keys are searchable at once, and no use is counted. Skips stale handles and -1, and returns
        how many were live. Raises ValueError if a gradient or a result is out of range. A step
        is taken whole or not at all, also under Ctrl-C.

        Under ``metric="cosine"`` a key only turns: the part of its gradient that lies along it is
        dropped, and the moved key is scaled to length 1 again.
        """
        rate = as_float(learning_rate, "learning_rate", 0)
        handles = as_handle_array(handles, self._tables.largest_handle, "handles")
        return self._values.descend(handles, key_gradients, value_gradients, rate)

    def sample_keys(self, count: int, *, balanced: bool = False) -> NDArray[np.float32]:
        """Draws (count, dim) stored keys uniformly, with replacement, and counts no use.

        With `balanced`, the actions that hold any key give equal shares, however many they hold.
        Raises ValueError if the dictionary is empty.
        """
        count, balanced = as_int(count, "count"), as_flag(balanced, "balanced")
        require_fit(count * (8 + 4 * self.dim), f"a sample of {count:,} keys", "lower the count")
        self._stream.before_draw()
        with self._lock:
            return self._tables.keys(self._tables.draw(self._stream.words, count, balanced))

    def kernel_scale(self, count: int, *, balanced: bool = False) -> float:
        """−0.5 / mean ‖hᵢ − hⱼ‖², over the pairs i ≠ j of `sample_keys(count)`, in O(count·dim).

        It is the factor c that suits a Gaussian kernel exp(c·d²) to the keys, and -inf if those
        drawn are all equal. `count` must be at least 2.
        """
        keys = self.sample_keys(as_int(count, "count", 2), balanced=balanced)
        mean_squared = 2 * float(keys.var(axis=0, ddof=1, dtype=np.float64).sum())
        return -0.5 / mean_squared if mean_squared > 0 else -math.inf

    def _state(self) -> State:
        state = super()._state()
        state.arrays["random_state"] = self._stream.words
        state.arrays["seeded"] = np.array(self._stream.seeded)
        return state

    def _load(self, source: Source) -> None:
        super()._load(source)
        source.read_into("random_state", self._stream.words)
        source.require(self._stream.words.any(), "the random state is all zeros")
        self._stream.seeded = bool(source.read("seeded", np.bool_, ()))


def _across(units: NDArray[np.float32], gradients: Floats) -> Floats:
    """Each gradient, less its part along a vector of length 1."""
    along: Floats = np.einsum("...i,...i->...", gradients, units)[..., None] * units
    return gradients - along
