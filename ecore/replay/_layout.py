"""Numbers a buffer's arrays as native columns, and plans which of them each batch holds."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ecore._core import machine
from ecore._core.checks import require_fit
from ecore._fields import Field, Frames, Ragged, Text
from ecore._fields.declaring import Spec
from ecore._fields.nesting import Path, paths_in, pruned
from ecore.replay._bindings.batch import OUTPUTS, Nest
from ecore.replay._config import Config
from ecore.replay._policies import KnnIndex, Settings

_STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_ONE_STEP_KEYS = ("reward", "next_obs", "terminated", "truncated", "discount")
_UNTIMED_KEYS = ("weight", "handle", "priority")
_BROADCAST_GROUPS = ("action", "duration", "return")
_HEADER_BYTES = 32
_FRAME_INDEX_BYTES = 12
_MAX_ROW_BYTES = 1 << 30
_MAX_KEY_DIM = 1 << 24
_MAX_PLANS = 256
_BLOB_ID = Field((), "uint32")


class Column(NamedTuple):
    group: str  # The batch key that it belongs to.
    number: int  # Its place within the group.
    spec: Field | Frames | Text | Ragged

    @property
    def name(self) -> str:
        """What files call it."""
        return f"{self.group}.{self.number}"

    @property
    def any_length(self) -> bool:
        return isinstance(self.spec, Text | Ragged)

    @property
    def form(self) -> Field | Frames:
        """What the engine gives of each step. For a value of any length, that is its blob's id."""
        return _BLOB_ID if isinstance(self.spec, Text | Ragged) else self.spec

    @property
    def value_bytes(self) -> int:
        return math.prod(self.form.shape) * self.form.dtype.itemsize

    @property
    def in_successor(self) -> bool:
        """A plain next_obs is not in its own row: it is usually the next step's obs."""
        return self.group == "next_obs" and isinstance(self.spec, Field)

    @property
    def row_bytes(self) -> int:
        return 4 * self.spec.stack if isinstance(self.spec, Frames) else self.value_bytes


def _nest(tree: Any, name: str, leaf: Callable[[str, int], Nest]) -> Nest:
    if isinstance(tree, dict):
        kept = {k: _nest(v, f"{name}[{k!r}]", leaf) for k, v in tree.items() if v is not None}
        return Nest.branch(name, kept, tuple(key for key in tree if key not in kept))
    if isinstance(tree, tuple):
        return Nest.branch(name, tuple(_nest(v, f"{name}[{i}]", leaf) for i, v in enumerate(tree)))
    return leaf(name, tree)


class Layout:
    """`groups` maps each stored batch key to its declaration, with column numbers for leaves."""

    def __init__(self, config: Config) -> None:
        specs = {
            "obs": config.obs,
            "next_obs": config.obs,
            "action": config.action,
            "extras": config.extras,
            "reward": config.reward,
            "duration": Field() if config.durations else None,
            "return": Field() if config.admission else None,
            "score": Field((), "float64") if config.episode_sampler else None,
        }
        self.columns: list[Column] = []
        self.groups = {
            key: self._number(spec, key, len(self.columns))
            for key, spec in specs.items()
            if spec is not None
        }
        # The leaves of "all_obs" have outputs of their own, after the columns'.
        obs_leaves = sum(column.group == "obs" for column in self.columns)
        self.num_outputs = len(OUTPUTS) + len(self.columns) + obs_leaves
        self._reward_shape = () if config.reward is None else config.reward.shape
        self.value_bytes = sum(column.value_bytes for column in self.columns)
        self._key_column = -1 if config.index is None else self._find_keys(config.index.field)
        #: The declared shape of the index's keys, and their width. That is 0 if there is no index.
        self.key_shape = (0,) if config.index is None else self.columns[self._key_column].form.shape
        self.key_dim = math.prod(self.key_shape)
        self._require_fit(config)

        declared: list[str] = [key for key in ("extras", "duration") if key in self.groups]
        self.episode_keys = (*_STEP_KEYS, *declared)
        declared += ["pinned"] * bool(config.demonstrations) + ["return"] * bool(config.admission)
        placing = ("first", "valid", "step_handle")
        self.sequence_keys = (*_STEP_KEYS, *placing, "weight", "handle", *declared)
        declared += ["relabeled"] * bool(config.hindsight)
        self.window_keys = (*_STEP_KEYS, "steps", "discount", "weight", "handle", *declared)
        self._plans: dict[tuple[bool, tuple[str, ...]], Nest] = {}

    def _number(self, spec: Spec, group: str, first: int) -> Any:
        if spec is None:  # A key that is left out.
            return None
        if isinstance(spec, dict):
            return {key: self._number(part, group, first) for key, part in spec.items()}
        if isinstance(spec, tuple):
            return tuple(self._number(part, group, first) for part in spec)
        if isinstance(spec, Field) and spec.is_bfloat16:
            raise TypeError(
                f"{group} has a bfloat16 Field, which only DeviceReplayBuffer takes: declare "
                "float32, which holds its values exactly"
            )
        self.columns.append(Column(group, len(self.columns) - first, spec))
        return len(self.columns) - 1

    def _find_keys(self, name: str) -> int:
        """The column of the Field that a KnnIndex names."""
        stored: Any = {group: self.groups.get(group) for group in ("obs", "extras")}
        parts = {
            ".".join(map(str, path)): functools.reduce(operator.getitem, path, stored)
            for path in paths_in(stored)
        }
        leaves = {key: part for key, part in parts.items() if isinstance(part, int)}
        if name not in leaves:
            raise ValueError(
                f"the index's field must name one array of obs or extras, among {list(leaves)}, "
                f"got {name!r}"
            )
        spec = self.columns[leaves[name]].spec
        if not isinstance(spec, Field):
            raise ValueError(
                f"the index's field must be a Field, but {name!r} is {spec}: store a projection or "
                "an embedding of it in extras, and index that"
            )
        if not 1 <= math.prod(spec.shape) <= _MAX_KEY_DIM:
            raise ValueError(
                f"the index's field must hold from 1 to {_MAX_KEY_DIM:,} numbers, got {spec}"
            )
        return leaves[name]

    def index_settings(self, index: KnnIndex) -> Settings:
        """What the native code needs, to read and check the index's keys."""
        dtype = self.columns[self._key_column].form.dtype.name
        key: Settings = {"column": self._key_column, "dim": self.key_dim, "dtype": dtype}
        return {"kind": "index", "field": index.field, "metric": index.metric, **key}

    def _require_fit(self, config: Config) -> None:
        waiting_row = _HEADER_BYTES + sum(column.row_bytes for column in self.columns)
        row = waiting_row - sum(column.row_bytes for column in self.columns if column.in_successor)
        # A step usually adds one frame to each store.
        stores = [
            (column.value_bytes // column.spec.stack, column.spec.compress)
            for column in self.columns
            if isinstance(column.spec, Frames) and column.group != "next_obs"
        ]
        frames = sum(size for size, compress in stores if not compress)
        self.compresses = any(compress for _, compress in stores)
        waiting_step = waiting_row + sum(size for size, _ in stores)
        #: The most steps that may wait for episodes longer than the buffer.
        self.max_waiting = machine.memory_limit()[0] // 2 // waiting_step
        # Priorities, and the kNN index's copy of each key, are always in memory.
        in_memory = 18 * len(config.prioritized_channels()) + 4 * self.key_dim
        #: The bytes of a full buffer's rows and uncompressed frames.
        self.full_bytes = config.capacity * (row + frames)
        what = f"a buffer of {config.capacity:,} such steps"
        if config.directory is None:
            require_fit(
                self.full_bytes + config.capacity * in_memory,
                what,
                "lower the capacity, declare images as Frames(..., compress=True), or keep the "
                "steps on disk with directory=",
            )
        else:
            indexes = in_memory + _FRAME_INDEX_BYTES * len(stores)
            require_fit(config.capacity * indexes, f"the indexes of {what}")
        if self.value_bytes > _MAX_ROW_BYTES:
            raise ValueError(f"one step must take at most 1 GiB, got {self.value_bytes:,} bytes")

    def index_of(self, group: str) -> int:
        """The column of a group that is one array, or -1."""
        return int(self.groups.get(group, -1))

    def input(self, group: str, offset: int, *, one_for_all: bool = False) -> Nest | None:
        """How this group's argument is read, if the buffer has it. Columns start at `offset`.

        With `one_for_all`, one row's value may serve every row, whatever its shape.
        """

        def leaf(name: str, index: int) -> Nest:
            spec = self.columns[index].spec
            is_number = isinstance(spec, Field) and not spec.shape
            broadcast = one_for_all or (group in _BROADCAST_GROUPS and is_number)
            return self._leaf(name, index, offset, broadcast=broadcast)

        name = "bootstrap" if group == "return" else group
        return _nest(self.groups[group], name, leaf) if group in self.groups else None

    def output(
        self, key: str, *, timed: bool = False, offset: int = 0, parts: Sequence[Path] | None = None
    ) -> Nest:
        """The plan of one batch key, or of some `parts` of it."""
        if key == "step_rewards":
            return Nest.leaf(key, *OUTPUTS[key], self._reward_shape, timed=True)
        if key in OUTPUTS and key not in self.groups:
            index, dtype = OUTPUTS[key]
            return Nest.leaf(key, offset + index, dtype, timed=timed)
        if key == "one_step":
            second = {key: self.output(key, offset=self.num_outputs) for key in _ONE_STEP_KEYS}
            return Nest.branch("one_step", second)
        is_all_obs = key == "all_obs"
        first = offset + len(OUTPUTS) + len(self.columns) * is_all_obs

        def leaf(name: str, index: int) -> Nest:
            return self._leaf(name, index, first, timed=timed, one_longer=is_all_obs)

        return _nest(pruned(self._tree_of(key), parts or [()]), key, leaf)

    def _leaf(self, name: str, index: int, offset: int, **options: bool) -> Nest:
        column = self.columns[index]
        leaf = Nest.leaf(name, offset + index, column.form.dtype, column.form.shape, **options)
        return leaf.of_any_length(column.spec, index) if column.any_length else leaf

    def _tree_of(self, key: str) -> Any:
        return self.groups.get("obs" if key == "all_obs" else key, 0)

    def plan(self, names: Iterable[str], *, timed: bool = False) -> Nest:
        """The plan of a batch of windows, or of sequences if `timed`. Names may be dotted."""
        usual = self.sequence_keys if timed else self.window_keys
        optional = ("all_obs",) if timed else ("step_rewards", "one_step")
        known = {
            ".".join(map(str, (key, *path))): (key, path)
            for key in (*usual, "priority", "env_id", *optional)
            for path in paths_in(self._tree_of(key))
        }
        parts: dict[str, list[Path]] = {}
        for name in names:
            if name not in known:
                raise ValueError(f"fields must be among {list(known)}, got {name!r}")
            key, path = known[name]
            parts.setdefault(key, []).append(path)
        outputs = {
            key: self.output(key, timed=timed and key not in _UNTIMED_KEYS, parts=paths)
            for key, paths in parts.items()
        }
        return Nest.branch("the batch", outputs)

    def chosen_plan(self, fields: Any, *, timed: bool) -> Nest:
        """The plan of the fields that a user asked for: of sequences if `timed`."""
        usual = self.sequence_keys if timed else self.window_keys
        try:
            keys = usual if fields is None else (fields,) if isinstance(fields, str) else (*fields,)
            plan = self._plans.get((timed, keys))
        except TypeError:
            raise TypeError(f"fields must be a list of batch keys, got {fields!r}") from None
        if plan is None:
            plan = self.plan(keys, timed=timed)
            if len(self._plans) < _MAX_PLANS:
                self._plans[timed, keys] = plan
        return plan
