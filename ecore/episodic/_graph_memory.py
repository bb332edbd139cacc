"""An episodic memory whose states are joined by the steps that were taken between them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_choice, as_flag, as_float, as_int
from ecore._core.options import fixed_options
from ecore._core.public import public_in
from ecore._persistent.state import Chunks, Source, State, spans
from ecore.episodic._base import MAX_TABLES, Backend, Handles, MatchingMemory
from ecore.episodic._bindings.graph import Graph
from ecore.episodic._files.holes import Ranks
from ecore.episodic._files.resizing import require_states

_STATE_BYTES = 124  # With one edge, as every state but an episode's first has.
_ACTION_BYTES = 20


@public_in("ecore.episodic")
class GraphReading(NamedTuple):
    """What `GraphMemory.read` found. Each array is (m, num_actions), but `handles` is (m,)."""

    #: Q as `estimate` gives it.
    values: NDArray[np.float64]
    #: The internal value: `bonus` where the count is below `bonus_tries`, else 0.
    bonuses: NDArray[np.float64]
    #: How often each action was tried in the state, or its pseudo-count.
    counts: NDArray[np.float64]
    #: Whether each action is untried, or leads to a state where some action is.
    open: NDArray[np.bool_]
    #: The state that matched, or -1.
    handles: NDArray[np.int64]

    @property
    def matched(self) -> NDArray[np.bool_]:
        """Whether each key matched a stored state, (m,)."""
        return self.handles >= 0


@fixed_options()
class GraphMemory(MatchingMemory, kind="GraphMemory"):
    """States, the steps between them, and action values that flow back along those steps.

    Episodes that cross share a state, so the memory finds routes that no single episode took.
    When it is full, the least recently used state goes, and each edge into it becomes a terminal
    edge of the same worth: no other state's values change.

    Args:
        capacity: The number of states, which all actions share. At least 2.
        dim: The width of a key.
        num_actions: The number of actions.
        backup: "max" keeps the best return found, for near-deterministic tasks (ERLAM).
            "expected" is prioritized sweeping on the counted model, for stochastic ones.
        gamma: The discount.
        tolerance: A state passes a change of value on only if the change is larger.
        budget: The most backups that one `add` runs. With 0, only `sweep` runs any.
        k: How many nearest states estimate a value that is not known.
        bandwidth: The plain distance over which a neighbour's weight falls by a factor of e.
        pseudo_counts: Reads pool the tries of the k nearest states, even for a known action.
            Needs backup="expected".
        bonus: The internal value of an action that has not been tried enough.
        bonus_tries: How many tries are enough.
        threshold: Without ids, the nearest key within this plain distance matches too.
        default: The estimate of an action that no neighbour knows. May be infinite.
        metric: ``"euclidean"``, or ``"cosine"``, which scales keys and queries to length 1 as they
            enter. A zero vector is then refused, except as a terminal step's next key.
        backend: The kNN backend's name or class.
        backend_options: Keywords for that backend.
    """

    def __init__(
        self,
        capacity: int,
        dim: int,
        num_actions: int,
        *,
        backup: Literal["max", "expected"] = "max",
        gamma: float = 0.99,
        tolerance: float = 1e-6,
        budget: int = 1000,
        k: int = 11,
        bandwidth: float = 1.0,
        pseudo_counts: bool = False,
        bonus: float = 1.0,
        bonus_tries: int = 1,
        threshold: float = 0.0,
        default: float = 0.0,
        metric: str = "euclidean",
        backend: Backend = "auto",
        backend_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._num_actions = as_int(num_actions, "num_actions", 1, MAX_TABLES)
        self._options: dict[str, Any] = {
            "backup": as_choice(backup, "backup", ("max", "expected")),
            "gamma": as_float(gamma, "gamma", 0, 1),
            "tolerance": as_float(tolerance, "tolerance", 0),
            "budget": as_int(budget, "budget"),
            "k": as_int(k, "k", 1),
            "bandwidth": as_float(bandwidth, "bandwidth", 0, above=True),
            "pseudo_counts": as_flag(pseudo_counts, "pseudo_counts"),
            "bonus": as_float(bonus, "bonus", 0),
            "bonus_tries": as_int(bonus_tries, "bonus_tries"),
            "default": as_float(default, "default", finite=False),
        }
        if pseudo_counts and backup == "max":
            raise ValueError(
                'pseudo_counts needs backup="expected": a maximum does not depend on counts'
            )
        super().__init__(
            as_int(capacity, "capacity", 2),  # Both ends of a step must fit at once.
            dim,
            1,
            threshold=threshold,
            metric=metric,
            backend=backend,
            backend_options=backend_options,
            entry_bytes=_STATE_BYTES + _ACTION_BYTES * self._num_actions,
        )
        rules = backup == "max", self._options["gamma"], self._options["tolerance"]
        self._graph = Graph(self._tables, self._num_actions, *rules)

    def add(
        self,
        keys: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_keys: ArrayLike,
        terminated: ArrayLike = False,
        *,
        ids: ArrayLike | None = None,
        next_ids: ArrayLike | None = None,
    ) -> NDArray[np.int64]:
        """Records steps, then runs up to `budget` backups. Returns the handles of `keys`, (m,).

        `keys` and `next_keys` are (m, dim), or (dim,) for one step. The rest are (m,), and one
        action, reward or flag may serve the whole batch. A terminal step's next key is not stored.
        A time limit is not a termination. With backup="max" the batch is first backed up from its
        last row to its first, so give an episode in the order played.

        Raises ValueError or IndexError, and changes nothing, for a wrong shape, an action out of
        range, a key beyond ±1e17, a reward beyond ±1e100, or only one of `ids` and `next_ids`.
        """
        return self._graph.add(
            keys, actions, rewards, next_keys, terminated, ids, next_ids, self._options["budget"]
        )

    def sweep(self, budget: int) -> int:
        """Runs up to `budget` backups, the largest change first, and returns how many it ran."""
        return self._graph.sweep(as_int(budget, "budget"))

    def lookup(
        self, keys: ArrayLike, ids: ArrayLike | None = None, *, touch: bool = True
    ) -> NDArray[np.float64]:
        """The stored Q, (m, num_actions): NaN where no state matches or an action is unknown."""
        return self._graph.read(keys, ids, 0, 1.0, False, as_flag(touch, "touch"), math.nan)[0]

    def estimate(
        self, keys: ArrayLike, ids: ArrayLike | None = None, *, touch: bool = True
    ) -> NDArray[np.float64]:
        """Q, (m, num_actions): the stored value, else the neighbours', else `default`.

        The neighbours' value is the softmax(−d / bandwidth) mean over those of the k nearest
        states that know the action. With `pseudo_counts` it comes first, and each weight is
        multiplied by that state's tries.
        """
        return self._read(keys, ids, touch)[0]

    def read(
        self, keys: ArrayLike, ids: ArrayLike | None = None, *, touch: bool = True
    ) -> GraphReading:
        """The estimate, with what exploration needs: bonuses, counts and open actions."""
        values, counts, is_open, handles = self._read(keys, ids, touch)
        bonuses = (counts < self._options["bonus_tries"]) * self._options["bonus"]
        return GraphReading(values, bonuses, counts, is_open, handles)

    def _read(
        self, keys: ArrayLike, ids: ArrayLike | None, touch: bool
    ) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_], NDArray[np.int64]]:
        options = self._options
        weighting = options["k"], options["bandwidth"], options["pseudo_counts"]
        return self._graph.read(keys, ids, *weighting, as_flag(touch, "touch"), options["default"])

    def find(
        self,
        keys: ArrayLike | None = None,
        actions: ArrayLike | None = None,
        ids: ArrayLike | None = None,
    ) -> Handles:
        """The (m,) int64 handles of the states that match, or -1. It does not count as a use.

        `actions` must be None, because all actions share the states. With `ids`, `keys` may be too.
        """
        if actions is not None:
            raise ValueError(
                "actions must be None, as all actions share a graph's states: pass ids by name"
            )
        return self._tables.find(keys, None, ids)

    def remove(self, handles: ArrayLike) -> int:
        """Removes states, skipping stale handles and -1, and returns how many it removed.

        As in an eviction, each edge into one becomes a terminal edge of the same worth, so no other
        state's values change. New states take their room before any state is evicted.
        The time taken is proportional to the removed states' edges.
        """
        return self._graph.remove(handles)

    def get(self, handles: ArrayLike) -> dict[str, NDArray[Any]]:
        """What these states hold. It is not a use, and a stale handle raises IndexError.

        `key` is (m, dim). `value` (NaN where unknown), `count` and `open` are (m, num_actions).
        `id` is (m,), and is there only if the memory was written with ids.
        """
        handles, shape = self._as_handles(handles)
        with self._lock:
            values, counts, is_open, _ = self._graph.describe(handles)
            states: dict[str, NDArray[Any]] = {
                "key": self._tables.keys(handles),
                "value": values,
                "count": counts.astype(np.int64),
                "open": is_open,
            }
            if self._tables.has_ids:
                states["id"] = self._tables.field("id", handles)
        return self._shaped_like(shape, states)

    def edges(self, handles: ArrayLike | None = None) -> dict[str, NDArray[Any]]:
        """The edges that leave these states, or all states, oldest first.

        Each array has one row per edge: `source` (a handle), `action`, `target` (a handle, or -1
        for a terminal edge), `count` and `reward` (the mean). A stale handle raises IndexError.
        """
        with self._lock:
            return self._graph.edge_columns(self.handles() if handles is None else handles)

    def clear(self) -> None:
        """Forgets every state and edge. Earlier handles stay stale."""
        self._graph.clear()

    @property
    def num_actions(self) -> int:
        """The number of actions."""
        return self._num_actions

    @property
    def num_edges(self) -> int:
        """The number of edges, terminal ones included."""
        return self._graph.num_edges

    @property
    def pending(self) -> int:
        """How many states wait for a backup. At 0 the values have converged."""
        return self._graph.pending

    @property
    def nbytes(self) -> int:
        """The bytes in use, the search index included.

        Beside its key and table entry, a state takes about 80 bytes, and 20 more per action. An
        edge takes 44 bytes, or more where its list has spare room.
        """
        return super().nbytes + self._graph.nbytes

    def __repr__(self) -> str:
        return (
            f"<GraphMemory({self.capacity}, {self.dim}, {self._num_actions}, "
            f"backup={self._options['backup']!r}{self._metric_repr()}) on {self.backend_name}: "
            f"{len(self)} states, {self.num_edges} edges>"
        )

    def _state(self) -> State:
        options = {"num_actions": self._num_actions, "threshold": self._threshold, **self._options}
        state, graph = self._table_state(options), self._graph
        state.arrays |= {
            "values": self._column(
                np.float64, (self._num_actions,), lambda handles: graph.describe(handles)[0]
            ),
            "passed_values": self._column(np.float64, (), graph.passed_values),
            "edge_links": Chunks(np.int32, (self.num_edges, 4), self._edge_parts(0)),
            "edge_tallies": Chunks(np.float64, (self.num_edges, 2), self._edge_parts(1)),
        }
        return state

    def _edge_parts(self, which: Literal[0, 1]) -> Iterator[NDArray[Any]]:
        ranks = Ranks(self._tables, 0)
        edges_per_state = self.num_edges // max(len(self), 1) + 1
        for start, stop in spans(np.float64, (len(self), edges_per_state, 4)):
            links, tallies = self._graph.edges(self._tables.numbered(start, stop))
            if which == 0:
                links[:, ::2] = ranks.of_slots(links[:, ::2])  # The sources and the targets.
            yield (links, tallies)[which]

    def _load(self, source: Source) -> None:
        super()._load(source)
        graph, states, ranks = self._graph, len(self), Ranks(self._tables, 0)
        shape = source.shape("values", np.float64, (states, self.num_actions))
        graph.restore_states()

        edges = source.shape("edge_links", np.int32, (None, 4))[0]
        arrays = {"edge_links": (np.int32, (edges, 4)), "edge_tallies": (np.float64, (edges, 2))}
        for _, (saved, tallies) in source.side_by_side(arrays):
            require_states(source, saved, states)
            links = saved.copy()
            links[:, ::2] = ranks.to_slots(saved[:, ::2])
            graph.restore_edges(links, tallies)
        values = {"values": (np.float64, shape), "passed_values": (np.float64, (states,))}
        for first, parts in source.side_by_side(values):
            graph.restore_values(ranks.to_slots(first + np.arange(len(parts[0]))), *parts)
