"""Lists the public calls and the rows, so that a test can hold one against the other."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

import ecore.integrations
from bench.calls.table import Scene
from ecore.replay._writers.sending import ProcessWriter

SCENES = "replay", "episodic", "compat", "integrations", "torchrl", "sharded"
_PROTOCOLS = {"__call__", "__len__", "__getitem__", "__setitem__", "__next__", "__deepcopy__"}

#: The calls that have no row, by the reason why.
UNTIMED = {
    "A backend's author writes it, and the rows of `search` and `set` include it": [
        f"{backend}.{hook}"
        for backend in ("backends.KnnBackend", "ray.RayBackend")
        for hook in (
            "candidates",
            "check_usable",
            "index_nbytes",
            "on_clear",
            "on_remove",
            "on_set",
        )
    ],
    "It sets a program up or describes it, and does no work that a baseline could": [
        *("ecore.get_num_threads", "ecore.set_num_threads", "testing.check_backend"),
        *("backends.available", "backends.resolve", "torch.DictionaryModule.extra_repr"),
        "torchrl.ReplayBuffer.share",
    ],
    "It only follows an error": ["ProcessWriter.discard_failed", "ray.ShardWriter.discard_failed"],
    "It is another name for `dumps` or `loads`": [
        f"torchrl.ReplayBuffer.{name}" for name in ("dump", "save", "load")
    ],
    "Starting or ending a process or a thread takes nearly all of its time": [
        *(f"ray.ShardedReplayBuffer.{name}" for name in ("for_env", "load", "close")),
        "torch.Prefetcher.close",
    ],
    "SB3's networks and files take nearly all of its time": [
        f"sb3.Prioritized{algorithm}.{name}"
        for algorithm in ("DQN", "SAC")
        for name in ("train", "load", "load_replay_buffer")
    ],
}


def scenes() -> Iterator[type[Scene]]:
    for name in SCENES:
        module = importlib.import_module(f"bench.calls.{name}")
        for value in list(vars(module).values()):
            is_own = inspect.isclass(value) and value.__module__ == module.__name__
            if is_own and "rows" in vars(value):
                yield value


def timed_calls() -> set[str]:
    """A word with a dot is a call's whole name. Words in brackets only describe a row."""
    return {
        word if "." in word else f"{scene.of}.{word}"
        for scene in scenes()
        for title in scene.rows
        for word in title.partition("(")[0].split()
    }


def _public_objects() -> dict[Any, str]:
    """Each class and function, by the first name that it is offered under."""
    adapters = [x.name for x in pkgutil.iter_modules(ecore.integrations.__path__)]
    modules = {name: f"ecore.integrations.{name}" for name in adapters}
    for name in "backends", "compat", "compat.knn_cuda_fixmem", "testing":
        modules[name] = f"ecore.{name}"
    found: dict[Any, str] = {ProcessWriter: "ProcessWriter"}
    for prefix, path in {"ecore": "ecore", **modules}.items():
        module = importlib.import_module(path)
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                is_bare = prefix == "ecore" and inspect.isclass(value)
                found.setdefault(value, name if is_bare else f"{prefix}.{name}")
    return found


def public_calls() -> set[str]:
    """The functions and methods. One that a class inherits from a public class counts there."""
    objects, calls = _public_objects(), set()
    for value, name in objects.items():
        if not inspect.isclass(value):
            calls.add(name)
            continue
        for member, _ in inspect.getmembers(value, inspect.isroutine):
            owner = next(base for base in value.__mro__ if member in vars(base))
            is_inherited = any(
                owner in base.__mro__ for base in value.__mro__[1:] if base in objects
            )
            is_public = not member.startswith("_") or member in _PROTOCOLS
            if is_public and owner.__module__.startswith("ecore") and not is_inherited:
                calls.add(f"{name}.{member}")
    return calls
