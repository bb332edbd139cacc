"""A numbered group of Ray actors, whose failures come back as plain exceptions."""

from __future__ import annotations

import contextlib
import importlib
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

_START_SECONDS = 300
_NAMESPACE = "ecore"
_PAUSES_BETWEEN_PROBES = (0, 0.1, 0.2, 0.4, 0.8, 1.6)
_PROBE_SECONDS = 5

_OUR_OPTIONS = {"name", "namespace", "max_restarts", "max_concurrency"}
# With any value but these, Ray may repeat, reorder or drop one process's calls to an actor.
_ORDERLY_OPTIONS = {
    "max_task_retries": (None, 0),
    "allow_out_of_order_execution": (None, False),
    "max_pending_calls": (None, -1),
}


class ShardError(RuntimeError):
    """A shard's actor is dead or out of reach. `shard` is its number."""

    __module__ = "ecore.integrations.ray"
    _dead = False

    def __init__(self, message: str, shard: int) -> None:
        super().__init__(message, shard)
        self.shard = shard

    def __str__(self) -> str:
        return str(self.args[0])


def is_death(error: BaseException | None) -> bool:
    """Whether a ShardError or one of Ray's errors says that an actor is gone for good."""
    if isinstance(error, ShardError):
        return error._dead
    errors = import_ray().exceptions
    gone = errors.RayActorError, errors.ActorUnschedulableError, errors.RuntimeEnvSetupError
    return isinstance(error, gone) and not isinstance(error, errors.ActorUnavailableError)


def import_ray() -> Any:
    return importlib.import_module("ray")


def connect() -> str:
    """Joins the cluster at RAY_ADDRESS, unless Ray is running. Names the connection."""
    try:
        ray = import_ray()
    except ImportError as error:
        raise ImportError(f"{error}: install ecore's `ray` extra, or `pip install ray`") from error
    if not ray.is_initialized():
        if not (address := os.environ.get("RAY_ADDRESS")):
            raise RuntimeError(
                "Ray is not running, and ecore does not start it, since it contacts outside "
                "addresses as it starts: call ray.init() first, or set RAY_ADDRESS"
            )
        ray.init(address=address, include_dashboard=False)
    return _connection(ray)


def _connection(ray: Any) -> str:
    """Each `ray.init` starts a job, whose number only a new cluster, with new nodes, uses again."""
    context = ray.get_runtime_context()
    return f"{os.getpid()} {context.get_job_id()} {context.get_node_id()}"


def is_worker() -> bool:
    """Whether Ray started this process, for a task or an actor."""
    ray = import_ray()
    return bool(ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def on_node(node: str, *, soft: bool) -> dict[str, Any]:
    """The options of a task or an actor that runs there, and reserves no CPU."""
    strategies = importlib.import_module("ray.util.scheduling_strategies")
    strategy = strategies.NodeAffinitySchedulingStrategy(node, soft=soft)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def _start_actor(cls: type, options: dict[str, Any], shard: int) -> Any:
    return import_ray().remote(cls).options(**options).remote(shard)


class Keeper:
    """An actor that starts and holds the replacements of dead shards. Every copy holds the keeper.

    A handle that is found by name does not keep its actor alive, and an actor ends with the process
    that started it. So a replacement would otherwise last only as long as the copy that made it.
    """

    def __init__(self) -> None:
        self._replacements: dict[int, Any] = {}

    def start(self, cls: type, options: dict[str, Any], shard: int) -> Any:
        actor = self._replacements[shard] = _start_actor(cls, options, shard)
        return actor


class Shards:
    """Actors of one class, each made with its number. A pickled copy reaches the same actors.

    They live while some process holds this object, and at most as long as the one that made them.
    Each has a name in the cluster, by which other processes find its replacement. Only
    `replaceable` ones have a Keeper.
    """

    def __init__(
        self,
        cls: type,
        count: int,
        options: Mapping[str, Any] | None,
        advice: str,
        *,
        replaceable: bool = False,
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"actor_options must be a dict, got {options!r}")
        if ours := _OUR_OPTIONS & set(options or ()):
            raise ValueError(f"actor_options must not set {', '.join(sorted(ours))}")
        for name, allowed in _ORDERLY_OPTIONS.items():
            if (options or {}).get(name) not in allowed:
                raise ValueError(
                    f"actor_options must not set {name}: a shard must get each write once, and in "
                    "the order that it was sent"
                )
        # They reserve no CPU by default, so they start even when collectors have taken them all.
        self._options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **(options or {})}
        self._cls, self._advice = cls, advice
        self.name = f"{cls.__name__}-{uuid.uuid4().hex}"
        self._connection = connect()
        self._actors = [_start_actor(cls, self._named(shard), shard) for shard in range(count)]
        self._keeper: Any = self._start_keeper() if replaceable else None
        self._await_start(range(count))

    def __len__(self) -> int:
        return len(self._actors)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _connection=connect())

    @property
    def node(self) -> str:
        """The id of this process's node."""
        return self._connection.split()[-1]

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Calls a method on some shards at once, each with its own arguments.

        It waits for them all, even if one fails, so that none is still at work afterwards.
        """
        results, errors = self._attempt(method, arguments)
        if errors:
            raise errors[0]
        return results

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        return list(self.call(method, dict.fromkeys(range(len(self)), arguments)).values())

    def call_living(self, method: str, *arguments: Any) -> list[Any]:
        """As `call_all`, but leaves out those that are dead or out of reach."""
        results, _ = self.call_reachable(method, dict.fromkeys(range(len(self)), arguments))
        return list(results.values())

    def call_reachable(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]]
    ) -> tuple[dict[int, Any], list[Exception]]:
        """As `call`, but returns the ShardErrors beside the other shards' results."""
        results, errors = self._attempt(method, arguments)
        for error in errors:
            if not isinstance(error, ShardError):
                raise error
        return results, errors

    def _attempt(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]]
    ) -> tuple[dict[int, Any], list[Exception]]:
        actors = list(self._actors)
        replies = {shard: self.submit(shard, method, *each) for shard, each in arguments.items()}
        results, errors = {}, []
        for shard, reply in replies.items():
            try:
                try:
                    results[shard] = self.result(shard, reply)
                except ShardError:
                    if self._actors[shard] is actors[shard]:
                        raise
                    again = self.submit(shard, method, *arguments[shard])  # To its replacement.
                    results[shard] = self.result(shard, again)
            except Exception as error:
                errors.append(error)
        return results, errors

    def submit(self, shard: int, method: str, *arguments: Any) -> Any:
        """Starts a call. One process's calls to a shard run in order."""
        self._require_connection(shard)
        return getattr(self._actors[shard], method).remote(*arguments)

    def result(self, shard: int, reply: Any) -> Any:
        """Waits for a call. Raises what the shard raised, or ShardError if it gave no answer."""
        self._require_connection(shard)  # Without one, `get` would start a new cluster.
        with self._plain_errors(shard):
            return import_ray().get(reply)

    def _is_connected(self) -> bool:
        ray = import_ray()
        return bool(ray.is_initialized()) and _connection(ray) == self._connection

    def _require_connection(self, shard: int) -> None:
        if not self._is_connected():
            raise ShardError(f"shard {shard} is out of reach after ray.shutdown() or a fork", shard)

    def replace_if_dead(self, shard: int) -> None:
        """Puts a fresh actor in a dead shard's place. Raises ShardError if it may be alive."""
        try:
            self.call("__ray_ready__", {shard: ()})
            return
        except ShardError as error:
            if not is_death(error):
                raise
        ray, arguments = import_ray(), (self._cls, self._named(shard), shard)
        self._kill(shard)
        try:
            self._actors[shard] = ray.get(self._keeper.start.remote(*arguments))
        except ray.exceptions.RayActorError:  # It ended with the process that made the shards.
            self._actors[shard] = _start_actor(*arguments)
        self._await_start([shard])

    def close(self) -> None:
        if self._is_connected():
            for shard in range(len(self)):
                self._kill(shard)
            if self._keeper is not None:
                import_ray().kill(self._keeper)

    def _kill(self, shard: int) -> None:
        self._find_replacement(shard)
        import_ray().kill(self._actors[shard])

    def _named(self, shard: int) -> dict[str, Any]:
        return {"name": f"{self.name}-{shard}", "namespace": _NAMESPACE, **self._options}

    def _start_keeper(self) -> Any:
        """It runs on this process's node, whose loss ends all the shards anyway."""
        return import_ray().remote(Keeper).options(**on_node(self.node, soft=True)).remote()

    def _await_start(self, shards: Any) -> None:
        replies = {shard: self.submit(shard, "__ray_ready__") for shard in shards}
        for shard, reply in replies.items():
            if not import_ray().wait([reply], timeout=_START_SECONDS)[0]:
                raise ShardError(
                    f"shard {shard} did not start in {_START_SECONDS} s: check that the cluster "
                    f"has room for actors with {self._options}",
                    shard,
                )
            self.result(shard, reply)

    def _find_replacement(self, shard: int) -> None:
        with contextlib.suppress(ValueError):  # No living actor has that name.
            actor = import_ray().get_actor(f"{self.name}-{shard}", _NAMESPACE)
            if actor != self._actors[shard]:
                self._actors[shard] = actor

    @contextlib.contextmanager
    def _plain_errors(self, shard: int) -> Iterator[None]:
        errors = import_ray().exceptions
        try:
            yield
        except errors.RayTaskError as error:
            raise error.cause from error
        except errors.RayError as error:
            raise self._explained(shard, error) from error

    def _explained(self, shard: int, error: Exception) -> ShardError:
        which, cause = f"shard {shard} of {len(self)}", type(error).__name__
        if not (is_death(error) or self._proves_dead(shard)):
            return ShardError(
                f"{which} is out of reach for now ({cause}), and may still hold all its data: try "
                "again. The call that failed may or may not have run there",
                shard,
            )
        self._find_replacement(shard)
        death = ShardError(f"{which} is dead; {self._advice} ({cause})", shard)
        death._dead = True
        return death

    def _proves_dead(self, shard: int) -> bool:
        """Ray reports an actor that has just died as unavailable, until it knows better."""
        ray = import_ray()
        for pause in _PAUSES_BETWEEN_PROBES:
            time.sleep(pause)
            try:
                ray.get(self._actors[shard].__ray_ready__.remote(), timeout=_PROBE_SECONDS)
            except ray.exceptions.ActorUnavailableError:
                continue
            except ray.exceptions.RayError as error:
                return is_death(error)
            break
        return False
