"""A numbered group of Ray actors, whose failures come back as plain exceptions."""

from __future__ import annotations

import contextlib
import importlib
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

_START_SECONDS = 300
_NAMESPACE = "ecore"


class ShardError(RuntimeError):
    """A shard's actor is dead or out of reach. `shard` is its number."""

    __module__ = "ecore.integrations.ray"

    def __init__(self, message: str, shard: int) -> None:
        super().__init__(message, shard)
        self.shard = shard

    def __str__(self) -> str:
        return str(self.args[0])


def import_ray() -> Any:
    return importlib.import_module("ray")


def connect() -> str:
    """Joins the cluster at RAY_ADDRESS or starts a local one, if need be. Names the connection."""
    try:
        ray = import_ray()
    except ImportError as error:
        raise ImportError(f"{error}: install ecore's `ray` extra, or `pip install ray`") from error
    if not ray.is_initialized():
        ray.init(address=os.environ.get("RAY_ADDRESS") or "local", include_dashboard=False)
    return _connection(ray)


def _connection(ray: Any) -> str:
    context = ray.get_runtime_context()
    return f"{os.getpid()} {context.get_worker_id()} {context.get_node_id()}"


class Shards:
    """Actors of one class, each made with its number. A pickled copy reaches the same actors.

    They live while some process holds this object, and at most as long as the one that made them.
    Each has a name in the cluster, by which other processes find its replacement.
    """

    def __init__(
        self, cls: type, count: int, options: Mapping[str, Any] | None, advice: str
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"actor_options must be a dict, got {options!r}")
        if ours := {"name", "namespace", "max_restarts", "max_concurrency"} & set(options or ()):
            raise ValueError(f"actor_options must not set {', '.join(sorted(ours))}")
        # They reserve no CPU by default, so they start even when collectors have taken them all.
        self._options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **(options or {})}
        self._cls, self._advice = cls, advice
        self._prefix = f"{cls.__name__}-{uuid.uuid4().hex}"
        self._connection = connect()
        self._actors = [self._start(shard) for shard in range(count)]
        self._await_start(range(count))

    def __len__(self) -> int:
        return len(self._actors)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _connection=connect())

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
        """As `call_all`, but leaves out the dead."""
        results, errors = self._attempt(method, dict.fromkeys(range(len(self)), arguments))
        for error in errors:
            if not isinstance(error, ShardError):
                raise error
        return list(results.values())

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
        ray = import_ray()
        if not (ray.is_initialized() and _connection(ray) == self._connection):
            raise ShardError(f"shard {shard} is out of reach after ray.shutdown() or a fork", shard)
        return getattr(self._actors[shard], method).remote(*arguments)

    def result(self, shard: int, reply: Any) -> Any:
        """Waits for a call. Raises what the shard raised, or ShardError if it is dead."""
        with self._plain_errors(shard):
            return import_ray().get(reply)

    def replace(self, shard: int) -> None:
        """Puts a fresh actor in a shard's place."""
        self._kill(shard)
        self._actors[shard] = self._start(shard)
        self._await_start([shard])

    def close(self) -> None:
        ray = import_ray()
        if ray.is_initialized() and _connection(ray) == self._connection:
            for shard in range(len(self)):
                self._kill(shard)

    def _kill(self, shard: int) -> None:
        self._find_replacement(shard)
        import_ray().kill(self._actors[shard])

    def _start(self, shard: int) -> Any:
        actor = import_ray().remote(self._cls)
        name = f"{self._prefix}-{shard}"
        return actor.options(name=name, namespace=_NAMESPACE, **self._options).remote(shard)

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
            actor = import_ray().get_actor(f"{self._prefix}-{shard}", _NAMESPACE)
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
            self._find_replacement(shard)
            message = f"shard {shard} of {len(self)} is dead or out of reach; {self._advice}"
            raise ShardError(f"{message} ({type(error).__name__})", shard) from error
