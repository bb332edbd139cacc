"""Count-based exploration: an episodic memory that pays a bonus for rarely visited states."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ecore._core.checks import as_float
from ecore._core.convert import as_keys
from ecore._core.options import fixed_options
from ecore._core.public import public_in
from ecore.episodic._base import Backend, Handles
from ecore.episodic._bindings.formulas import discounted_sums, visit_bonuses
from ecore.episodic._valued import Floats, ValuedMemory, kernel_options


@public_in("ecore.episodic")
class ValuesAndBonuses(NamedTuple):
    """Two float64 arrays of one shape. An exploring agent acts on their sum."""

    #: External plus internal values.
    values: Floats
    #: Exploration bonuses.
    bonuses: Floats


@fixed_options()
class CountBasedMemory(ValuedMemory, kind="CountBasedMemory"):
    """An episodic memory with a bonus of β/√N for an entry that was written N times.

    Each entry has an external value E, the best return so far, and an internal value I, a moving
    average of the bonuses that followed it. Reads and `query` report E + I. `get` has E as `value`
    and I as `internal`. Keys, actions, ids, uses and errors are as in `EpisodicMemory`.

    Args:
        capacity: The most entries per action.
        dim: The keys' width.
        num_actions: The number of tables.
        k: How many neighbours an estimate averages.
        alpha: The rate in (0, 1] of I ← I + α(i − I).
        beta: The bonus of an entry written once, and of an estimate that has no match.
        r_max: The bonus of a lookup that has no match. It defaults to 2400β.
        kernel: ``"softmax"``, ``"inverse"`` or ``"uniform"``, as in `EpisodicMemory`.
        delta: See `kernel`.
        bandwidth: See `kernel`.
        threshold: The plain Euclidean distance within which a key matches.
        metric: ``"euclidean"``, or ``"cosine"``, which scales keys and queries to length 1 as they
            enter. A zero vector is then refused.
        backend: A backend's name or class.
        backend_options: That backend's options.
    """

    def __init__(
        self,
        capacity: int,
        dim: int,
        num_actions: int = 1,
        *,
        k: int = 11,
        alpha: float = 0.1,
        beta: float = 0.01,
        r_max: float | None = None,
        kernel: str = "softmax",
        delta: float = 1e-3,
        bandwidth: float = 1.0,
        threshold: float = 1e-2,
        metric: str = "euclidean",
        backend: Backend = "auto",
        backend_options: Mapping[str, Any] | None = None,
    ) -> None:
        alpha = as_float(alpha, "alpha", 0, 1, above=True)
        self._beta = as_float(beta, "beta", 0)
        self._r_max = as_float(2400 * self._beta if r_max is None else r_max, "r_max", 0)
        weighting = kernel_options(kernel, delta, bandwidth)
        super().__init__(
            capacity,
            dim,
            num_actions,
            options={"alpha": alpha, "beta": self._beta, "r_max": self._r_max, **weighting},
            rules={"update": "max", "internal_step": alpha, "default": self._beta, **weighting},
            k=k,
            threshold=threshold,
            metric=metric,
            backend=backend,
            backend_options=backend_options,
            entry_bytes=8,
        )

    def write(
        self,
        keys: ArrayLike,
        external: ArrayLike,
        internal: ArrayLike,
        actions: ArrayLike | None = None,
        ids: ArrayLike | None = None,
    ) -> Handles:
        """Counts a visit to each key and merges its (m,) finite values. Returns (m,) handles."""
        return self._values.write(keys, external, actions, ids, True, internal)

    def write_episode(
        self,
        keys: ArrayLike,
        rewards: ArrayLike,
        actions: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        *,
        gamma: float = 0.99,
        bonuses: ArrayLike | None = None,
    ) -> Handles:
        """Writes one whole episode of m steps, given in order. Returns their (m,) handles.

        Step t's external value is its return Gₜ = rₜ + γGₜ₊₁. Its internal value is
        iₜ = bₜ₊₁ + γiₜ₊₁, and 0 at the last step. The (m,) `bonuses` b default to those that
        `lookup` reports before the episode is written.
        """
        gamma = as_float(gamma, "gamma", 0, 1)
        rows, single = as_keys(keys, self.dim, "keys")
        returns = discounted_sums(rewards, len(rows), gamma, "rewards")
        with self._lock:
            if bonuses is None:
                bonuses = self.lookup(rows, actions, ids, touch=False).bonuses
            internal = np.zeros(len(rows))
            internal[:-1] = discounted_sums(bonuses, len(rows), gamma, "bonuses")[1:]
            return self.write(rows[0] if single else rows, returns, internal, actions, ids)

    def lookup(
        self,
        keys: ArrayLike | None = None,
        actions: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        *,
        touch: bool = True,
    ) -> ValuesAndBonuses:
        """(m,) values and bonuses: E + I and β/√N for a match, NaN and `r_max` for a miss."""
        values, counts = self._values.lookup_counts(keys, actions, ids, touch)
        return ValuesAndBonuses(values, visit_bonuses(counts, None, self._beta, self._r_max))

    def estimate(
        self, keys: ArrayLike, ids: ArrayLike | None = None, *, touch: bool = True
    ) -> ValuesAndBonuses:
        """Every action's value and bonus, each (m, num_actions).

        A match reads E + I and β/√N. A miss reads its neighbours' weighted mean of E + I, and β.
        An empty table reads β for both.
        """
        values, counts, _, matched = self._values.read(keys, ids, touch)
        return ValuesAndBonuses(values, visit_bonuses(counts, matched, self._beta, self._beta))
