"""The calls on Ray. Each baseline is a bare actor call that takes and returns the same bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import ray

import ecore
from bench.calls.episodic import DIM, Backend, K
from bench.calls.replay import FIELDS, Steps
from bench.calls.table import Rows, Scene, Size
from ecore.integrations.ray import RayBackend, ShardedReplayBuffer


class Echo:
    """Gives back what it was told to keep."""

    def keep(self, answer: Any) -> None:
        self.answer = answer

    def reply(self, *_: Any) -> Any:
        return self.answer


class Echoing(Scene):
    _actor: ClassVar[Any] = None
    _answers_for: Any = None

    def echo(self, call: Callable[[Any], object], arguments: Any) -> Any:
        if Echoing._actor is None:
            Echoing._actor = ray.remote(num_cpus=0)(Echo).remote()
        if self._answers_for is not call:
            self._answers_for = call
            ray.get(self._actor.keep.remote(call(self)))
        return ray.get(self._actor.reply.remote(*arguments))


def remote(
    name: str, arguments: Callable[[Any], Any] = lambda s: (), **keywords: Any
) -> dict[str, Any]:
    """The row of one method of `ours`."""

    def ours(s: Any) -> Any:
        return getattr(s.ours, name)(*arguments(s), **keywords)

    return {name: beside_echo(ours, arguments)}


def beside_echo(ours: Callable[[Any], object], sent: Callable[[Any], Any] = lambda s: ()) -> Any:
    return ours, lambda s: s.echo(ours, sent(s))


def add_episode(s: Any) -> None:
    for step in s.steps:
        s.writer.add(*step, extras=0.0)
    s.writer.flush()


def extend(s: Any, to: Any) -> Any:
    return to.extend(*s.some, extras=s.numbers)


def open_writer(s: Any) -> None:
    with s.ours.writer() as writer:
        extend(s, writer)


def restore(s: Any) -> None:
    s.ours.save(s.folder / "shards")
    s.ours.restore_shard(0, s.folder / "shards")


class Sharded(Echoing, Steps):
    of = "ray.ShardedReplayBuffer"
    rows: ClassVar[Rows] = {
        **remote("__len__"),
        **remote("sample", lambda s: [s.batch]),
        **remote("sample_sequences", lambda s: [s.batch // 8, 8]),
        **remote("get", lambda s: [s.handles]),
        **remote("get_priorities", lambda s: [s.handles]),
        **remote("is_live", lambda s: [s.handles]),
        **remote("handles"),
        **remote("episodes"),
        **remote("nearest", lambda s: [s.numbers[:8], 5]),
        **remote("update_priorities", lambda s: [s.handles, s.numbers]),
        **remote("set_rewards", lambda s: [s.handles, s.numbers]),
        **remote("set_extras", lambda s: [s.handles, s.numbers]),
        **remote("reseed", lambda s: [0]),
        **remote("end_episodes"),
        "iter_episodes": beside_echo(lambda s: list(s.ours.iter_episodes())),
        **remote("add", lambda s: s.step(), extras=0.0),
        "extend": beside_echo(lambda s: extend(s, s.ours), lambda s: s.some),
        "writer": beside_echo(open_writer, lambda s: s.some),
        "ray.ShardWriter.add ray.ShardWriter.flush": beside_echo(add_episode, lambda s: [s.steps]),
        "ray.ShardWriter.extend": beside_echo(
            lambda s: (extend(s, s.writer), s.writer.flush()), lambda s: s.some
        ),
        "ray.ShardWriter.end_episodes": beside_echo(
            lambda s: (s.writer.end_episodes(), s.writer.flush())
        ),
        "checkpoint": (lambda s: s.ours.checkpoint(s.folder / "checkpoint"), Scene.save_arrays),
        "save restore_shard": (restore, lambda s: (s.save_arrays(), s.load_arrays())),
        **remote("clear"),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size._replace(stored=max(size.stored // 10, size.batch)))
        options = {"extras": ecore.Field(), "index": ecore.KnnIndex("extras")}
        buffer = ShardedReplayBuffer(
            self.size.stored, shards=1, **FIELDS, **options, sampler=ecore.Prioritized()
        )
        self.fill(buffer, extras=self.all[2])
        self.writer = buffer.writer()

    def close(self) -> None:
        self.ours.close()
        super().close()


class ShardedBackend(Echoing, Backend):
    of = "ray.RayBackend"
    rows: ClassVar[Rows] = {
        **remote("search", lambda s: [s.queries, K]),
        **remote("set", lambda s: [s.places, s.moved()]),
    }

    def make(self) -> Any:
        return RayBackend(self.count, DIM, shards=1)
