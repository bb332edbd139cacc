"""ReplayBuffer: the public face of the one engine."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.locks import Lock
from ecore._core.options import fixed_options
from ecore._core.streams import Draws, RandomStream, Seed
from ecore._fields import Field
from ecore._persistent import Persistent
from ecore._persistent.spool import reduce_through_file
from ecore._persistent.state import Source, State, UnusableArgumentError
from ecore.backends._saving import Backend, loading_backend
from ecore.replay._adding import AddsSteps
from ecore.replay._admission import EpisodeAdmission
from ecore.replay._bindings.converter import StepConverter
from ecore.replay._bindings.engine import Engine
from ecore.replay._bindings.reader import Reader
from ecore.replay._bindings.state_io import StateIo
from ecore.replay._bindings.store import StepStore
from ecore.replay._config import Config
from ecore.replay._exporting import RunReader, read_runs
from ecore.replay._files import saving
from ecore.replay._files.resizing import resized
from ecore.replay._gymnasium.environments import env_options
from ecore.replay._hindsight import Relabeler
from ecore.replay._layout import Layout
from ecore.replay._nearest import Nearest, StepSearch, as_search
from ecore.replay._policies import (
    Demonstrations,
    Hindsight,
    InsertLimit,
    KnnIndex,
    PrioritizedEviction,
    Sampler,
    WholeEpisodes,
)
from ecore.replay._reading import ReadsSteps
from ecore.replay._writers.intake import Intake

if TYPE_CHECKING:
    from ecore.replay._writers.sending import ProcessWriter


_UNSHOWN = ("capacity", "_required_argument")


def _option(name: str, doc: str) -> Any:
    """A read-only attribute. Dicts are copied, so that the caller cannot change the config."""

    def get(self: ReplayBuffer) -> Any:
        value = getattr(self._config, name)
        if name == "sampler":
            return copy.copy(value) if isinstance(value, dict) else value
        return copy.deepcopy(value) if isinstance(value, dict | tuple) else value

    return property(get, doc=doc)


@fixed_options()
class ReplayBuffer(AddsSteps, ReadsSteps, Draws, Persistent, kind="ReplayBuffer"):
    """Stores steps, and draws n-step windows or sequences of them.

    Args:
        capacity: The most steps, over all environments together.
        obs: A Field, Frames, Text, Ragged or Gymnasium space, or nests of them. A key that is
            declared as None is left out of the steps that have it. Keys are strings or integers. A
            nest may be 16 deep, and have 100,000 fields, dicts and tuples in all.
        action: Declared as `obs` is.
        extras: Anything else to keep with each step, declared as `obs` is.
        reward: `Field((k,))` gives each step k rewards. Windows sum them element by element, and
            `discount` stays (B,).
        sampler: Uniform() by default, Prioritized() or EpisodePrioritized(score). A dict of them
            makes named channels over the same steps.
        n_step: The most steps in a window.
        gamma: The discount. It is required when `n_step` is above 1, and is 0.99 otherwise.
        num_envs: Gives arguments an environment axis. Each environment is its own stream.
        autoreset: Gymnasium's mode: "next_step", "same_step" or "disabled". With None, a row that
            looks like a vector environment's reset is refused.
        durations: Steps have durations, and one of duration d discounts by `gamma**d`.
        snapshots: Each step may carry some bytes, such as a simulator's state.
        demonstrations: A Demonstrations, to allow steps that are never evicted.
        hindsight: A Hindsight, to relabel the goals of drawn steps.
        admission: A WholeEpisodes, to store episodes only once they end.
        eviction: A PrioritizedEviction. By default the oldest step goes.
        insert_limit: An InsertLimit, to make collectors wait for the learner.
        index: A KnnIndex, to let `nearest` search the steps by one of their arrays.
        directory: A folder, made if need be, for scratch files that let the steps outgrow memory.
            The files go when the buffer or its process does. `clear` empties them. A forked child
            cannot use them.
        seed: Starts the random stream, as `reseed` does.

    Raises:
        ValueError: An option is bad, options cannot work together, or uncompressed storage could
            never fit in this machine's memory. An option of the wrong type raises TypeError.
        MemoryError: The process may not reserve enough address space.
        OSError: The folder is unusable. From a write, it means that the disk is full.
    """

    _stream: RandomStream

    def __init__(
        self,
        capacity: int,
        *,
        obs: Any,
        action: Any,
        extras: Any = None,
        reward: Field | None = None,
        sampler: Sampler | Mapping[str, Sampler] | None = None,
        n_step: int = 1,
        gamma: float | None = None,
        num_envs: int | None = None,
        autoreset: str | None = None,
        durations: bool = False,
        snapshots: bool = False,
        demonstrations: Demonstrations | None = None,
        hindsight: Hindsight | None = None,
        admission: WholeEpisodes | None = None,
        eviction: PrioritizedEviction | None = None,
        insert_limit: InsertLimit | None = None,
        index: KnnIndex | None = None,
        directory: str | os.PathLike[str] | None = None,
        seed: Seed = None,
        _required_argument: str | None = None,
    ) -> None:
        self._config = config = Config(
            capacity=capacity, obs=obs, action=action, extras=extras, reward=reward,
            sampler=sampler, n_step=n_step, gamma=gamma, num_envs=num_envs, autoreset=autoreset,
            durations=durations, snapshots=snapshots, demonstrations=demonstrations,
            hindsight=hindsight, admission=admission, eviction=eviction, insert_limit=insert_limit,
            index=index, directory=directory, _required_argument=_required_argument,
        )  # fmt: skip
        self._stream = RandomStream(seed)
        self._layout = layout = Layout(config)
        self._engine = engine = Engine(config, layout, self._stream.seed)
        self._stream.words = StateIo(engine).random_view()
        self._converter = StepConverter(config, layout, engine.largest_handle)
        self._search = None if index is None else StepSearch(config, layout, engine)
        judge = EpisodeAdmission(config, layout) if config.whole_episodes else None
        relabeler = None if hindsight is None else Relabeler(hindsight, layout)
        self._store = StepStore(engine, config, layout, judge)
        self._reader = Reader(engine, config, layout, relabeler)
        # A method that passed the rows on would add a tenth to the time of `add`.
        self._store_converted_rows = self._store.store  # type: ignore[method-assign]

    @classmethod
    def for_env(cls, env: Any, capacity: int, **options: Any) -> ReplayBuffer:
        """A buffer for a Gymnasium environment or vector environment.

        It reads the spaces, `num_envs` and the autoreset mode, and stores uint8 images as
        compressed Frames. `options` override any of that; `obs=` and `action=` do so by key for a
        Dict space, where None leaves a key out, as in `obs={"mission": None}`.
        """
        return cls(capacity, **env_options(env, options))

    def end_episodes(
        self, env_ids: ArrayLike | None = None, *, bootstrap: Any = None, discard: bool = False
    ) -> None:
        """Ends the episodes in progress, as before a manual reset, and expects no reset row.

        Their last steps still bootstrap. `bootstrap` gives one value for each environment.
        Where steps wait for their episode's end, `discard` drops them unjudged.
        """
        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        self._store.end_episodes(*self._converter.end_episodes(env_ids, bootstrap, discard))

    def writer(self, *, batch_size: int = 256, max_pending: int = 4) -> ProcessWriter:
        """A writer for one collector: pass it to a `multiprocessing.Process`, and use it in `with`.

        It has `add`, `extend` and `end_episodes`, which check their arguments in the collector and
        return None. Once a call returns, its steps are in a queue in shared memory, and this
        process stores them whatever becomes of the collector. `flush()`, or leaving the block,
        returns once all steps are visible. Each process that has the writer gets its own queue.

        - A call waits while the queue holds `batch_size` × `max_pending` steps, or 16 MB. A larger
          call waits for an empty queue, and then passes whole.
        - Give each collector its own `env_ids`, since a second one in an episode is refused. The
          first call for an environment waits for that check, as does the first after a block.
        - What only the buffer can find, such as a callback's error, is raised by a later call. The
          steps stay queued until they are stored, or `discard_failed()` gives up the call at fault.
          The buffer's warnings appear in the collector that caused them.
        - If the collector has ended, that call is given up and the rest are stored. The buffer's
          next call that adds, draws, reads or counts steps, or sets priorities, then raises
          RuntimeError, once. If there is none, the exit does. A save goes ahead.
        - Ctrl-C leaves a call queued whole or not at all, and the block then ends without waiting.
        - Calls raise BrokenPipeError once the buffer or its process is gone, so `join` the
          collectors. Without that, a normal exit goes on storing for those that are not daemons,
          except that under Python 3.12 a collector's first call then raises RuntimeError.
        """
        # These load multiprocessing, which most programs never need.
        from ecore.replay._writers.receiving import Receiver
        from ecore.replay._writers.sending import ProcessWriter, portable_options

        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        self._engine.refuse_if_copied()
        with self._lock:
            receiver = self._receiver
        # This is not under the lock, because a fork takes the pipes' lock and then this one.
        if receiver is None or receiver.is_inherited:
            stale, made = receiver, Receiver(self._intake())
            weakref.finalize(self, made.close).atexit = False
            with self._lock:  # Another thread may have made one meanwhile, and all must share it.
                receiver = self._receiver = made if self._receiver is stale else self._receiver
            assert receiver is not None
            store = functools.partial(receiver.store_unless_lost, self._store.store)
            self._store_converted_rows = store  # type: ignore[method-assign]
        options = portable_options(self._config)
        return ProcessWriter(receiver.entrance, options, batch_size, max_pending)

    def nearest(self, keys: ArrayLike, k: int, *, pinned_only: bool = False) -> Nearest:
        """Finds the k stored steps that are nearest to each key, by the buffer's KnnIndex.

        `keys` is (m, *the field's shape) or flattened to (m, dim); a lone key counts as m = 1.
        Returns (m, k) float64 squared distances and (m, k) int64 handles, nearest first, and padded
        with inf and -1. A stored key finds its own step. Ties come in the order of the steps'
        places in the buffer, which is not their age. Steps that wait for their episode's end are
        not found. `pinned_only` searches only the pinned steps.

        Raises ValueError if the buffer has no index, for k < 1, and for a key that `add` would
        refuse.
        """
        arguments = as_search(self._config, self._layout, keys, k, pinned_only)
        assert self._search is not None
        return self._search.nearest(*arguments)

    def update_priorities(
        self, handles: ArrayLike, priorities: Any, *, channel: str | None = None
    ) -> int:
        """Sets each handle's priority, skips the stale, and returns how many were live.

        One value may serve all the handles, as in `set_extras` and `set_rewards`. The last
        duplicate wins. A channel without priorities only checks the input. Raises ValueError, and
        changes none, if any is negative or not finite. Like every call that takes handles, it
        refuses them in a type that is too narrow for those issued so far.
        """
        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        update = self._converter.update_priorities(handles, priorities, channel)
        return self._store.update_priorities(*update)

    def get_priorities(self, handles: ArrayLike, *, channel: str | None = None) -> Any:
        """The float64 priorities p, with epsilon and bonus. Raises IndexError for stale handles."""
        return self._engine.priorities(handles, channel)

    def set_extras(self, handles: ArrayLike, extras: Any) -> int:
        """Overwrites some or all of these steps' extras, and returns how many handles were live."""
        return self._store.overwrite(self._converter.set_extras(handles, extras))

    def set_rewards(self, handles: ArrayLike, rewards: Any) -> int:
        """Overwrites these steps' one-step rewards, and returns how many handles were live.

        Raises ValueError, and changes none, if any is not finite, or if the buffer stores returns
        or episode scores.
        """
        return self._store.overwrite(self._converter.set_rewards(handles, rewards))

    def handles(self, *, newest: int | None = None) -> NDArray[np.int64]:
        """The handles of all stored steps, or of the `newest` so many, oldest first."""
        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        return self._engine.handles(newest)

    def is_live(self, handles: ArrayLike) -> Any:
        """Whether each handle still names a stored step."""
        return self._engine.is_live(handles)

    def episodes(self) -> dict[str, NDArray[Any]]:
        """One entry for each unbroken run of an episode's stored steps, oldest first.

        The arrays are "handle" (of its first step), "length", "total_reward" (undiscounted),
        "finished", and under EpisodePrioritized "score".
        """
        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        return self._engine.episodes()

    def iter_episodes(self) -> Iterator[dict[str, Any]]:
        """Yields each unbroken run, oldest first, as `extend`'s arguments with no environment axis.

        The keys are obs, action, reward, next_obs, terminated and truncated. Where they are
        declared, so are extras, duration, snapshot (a list) and pinned (one bool). It holds one
        run at a time, and 8 bytes for each step.

        It covers the steps that are stored at the call, so none that wait for their episode's end.
        The buffer may change meanwhile: a step that has gone by its turn is left out, and splits
        its run if it was in the middle.
        """
        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        return read_runs(self._run_reader().read_stretch, *self._engine.runs())

    def eviction_candidates(self, count: int | None = None) -> NDArray[np.int64]:
        """Draws distinct unpinned steps as PrioritizedEviction would, by default as many."""
        self._stream.before_draw()
        return self._engine.eviction_candidates(count)

    def get_snapshots(self, handles: ArrayLike) -> Any:
        """A list of these steps' snapshots, or the bytes for one handle; b"" if none was given."""
        return self._engine.snapshots(handles)

    def replace(
        self,
        handles: ArrayLike,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        extras: Any = None,
        priority: Any = None,
        duration: Any = None,
    ) -> Any:
        """Gives stored steps a new action and outcome, and returns their new handles.

        Each keeps its `obs`, its snapshot and the extras not given, and becomes the newest step,
        with no predecessor or successor. A stale handle is skipped, and gives -1. Needs
        PrioritizedEviction, and raises ValueError for a pinned step.
        """
        rows = self._converter.replace(
            handles, action, reward, next_obs, terminated, truncated, extras, priority, duration
        )
        return self._store.replace(rows)

    def clear(self) -> None:
        """Forgets every step and priority, and frees their memory. All handles become stale."""
        self._engine.clear()

    def __len__(self) -> int:
        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        return len(self._engine)

    def __repr__(self) -> str:
        shown = [
            f"{name}={value!r}"
            for name, value in (self._config.options() | {"directory": self.directory}).items()
            if value is not None and value is not False and name not in _UNSHOWN
        ]
        return f"ReplayBuffer({len(self._engine):,} of {self.capacity:,} steps, {', '.join(shown)})"

    @property
    def nbytes(self) -> int:
        """The bytes committed so far: in memory, and with a directory in its files too."""
        with self._lock:
            return self._engine.nbytes + (self._search.backend.nbytes if self._search else 0)

    @property
    def num_pinned(self) -> int:
        """How many of the stored steps are pinned."""
        return self._engine.count("pinned")

    @property
    def num_waiting(self) -> int:
        """How many steps wait for their episode's end. They do not count in len()."""
        return self._engine.count("waiting")

    @property
    def num_cuts(self) -> int:
        """How many steps came in mid-episode with an `obs` that was not the last `next_obs`."""
        return self._engine.count("cuts")

    @property
    def batch_keys(self) -> tuple[str, ...]:
        """The keys that `sample` gives when `fields` is None."""
        return self._layout.window_keys

    capacity = _option("capacity", "The most steps that it holds.")
    obs_spec = _option("obs", "The declaration of observations, as Field, Frames and so on.")
    action_spec = _option("action", "The declaration of actions.")
    extras_spec = _option("extras", "The declaration of extras, or None.")
    sampler = _option("sampler", "The sampler, or the dict of channels.")
    n_step = _option("n_step", "The default length of a window.")
    gamma = _option("gamma", "The default discount.")
    num_envs = _option("num_envs", "The length of the environment axis, or None.")
    autoreset = _option("autoreset", "The autoreset mode, or None.")
    durations = _option("durations", "Whether steps have durations.")
    snapshots = _option("snapshots", "Whether steps may carry snapshots.")
    demonstrations = _option("demonstrations", "The Demonstrations option, or None.")
    hindsight = _option("hindsight", "The Hindsight option, or None.")
    admission = _option("admission", "The WholeEpisodes option, or None.")
    eviction = _option("eviction", "The PrioritizedEviction option, or None.")
    insert_limit = _option("insert_limit", "The InsertLimit option, or None.")
    index = _option("index", "The KnnIndex option, or None.")
    directory = _option("directory", "The absolute path of the scratch files' folder, or None.")

    @property
    def _lock(self) -> Lock:
        return self._engine.lock

    def _priority_stats(
        self, channel: str | None = None, pinned_only: bool = False
    ) -> tuple[int, float, float, float]:
        """The number of steps, their total mass, their least positive p, and the most seen."""
        return self._engine.priority_stats(channel, pinned_only)

    def _enter_spawned_child(self, number: int) -> None:
        super()._enter_spawned_child(number)
        if self.directory is None:  # One on disk has files of its own by now.
            self._engine.enter_child()

    def _intake(self) -> Intake:
        return Intake(self._converter, self._store)

    def _run_reader(self) -> RunReader:
        return RunReader(self._config, self._layout, self._engine, self.get)

    def _state(self) -> State:
        state = saving.describe(self._config, self._layout, self._engine)
        state.arrays["seeded"] = np.array(self._stream.seeded)
        if self._search is not None:
            self._search.describe(state)
        return state

    @contextlib.contextmanager
    def _scanning(self) -> Iterator[None]:
        self._engine.expect_scan(True)
        try:
            yield
        finally:
            self._engine.expect_scan(False)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.directory is None:
            return super().__reduce__()
        return reduce_through_file(self, self.directory)

    @classmethod
    def _restore(
        cls,
        source: Source,
        *,
        capacity: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
        backend_options: Mapping[str, Any] | None = None,
        compute_reward: Callable[..., Any] | None = None,
        compute_terminated: Callable[..., Any] | None = None,
        score: Callable[..., Any] | None = None,
        admit: Callable[..., Any] | None = None,
    ) -> ReplayBuffer:
        callbacks = {
            "compute_reward": compute_reward,
            "compute_terminated": compute_terminated,
            "score": score,
            "admit": admit,
        }
        options = saving.saved_options(source, callbacks, directory)
        if capacity is not None:
            options["capacity"] = capacity
        if (index := options.pop("index", None)) is not None:
            with loading_backend(source, backend, backend_options) as choice:
                buffer = cls(**options, index=dataclasses.replace(index, **choice))
        elif backend is None and backend_options is None:
            buffer = cls(**options)
        else:
            raise UnusableArgumentError("this buffer has no index, so it takes no backend")
        if capacity is not None:
            source = resized(source, capacity)
        saving.restore(source, buffer._config, buffer._layout, buffer._engine)
        if buffer._search is not None:
            buffer._search.index_loaded_steps()
        buffer._stream.seeded = bool(source.read("seeded", np.bool_, ()))
        return buffer
