"""The local buffer's options that cannot work across shards, each with its reason."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ecore._core.checks import as_flag
from ecore._core.options import keywords_of, unknown_option
from ecore.replay import Prioritized, ReplayBuffer, Uniform
from ecore.replay._config import Config

_LOCAL_ONLY = {"eviction", "snapshots", "insert_limit", "directory"}


def refuse_unknown_options(who: str, options: Mapping[str, Any]) -> None:
    """Those that only a local buffer takes are left to be refused with their reasons."""
    local = keywords_of(ReplayBuffer.__init__) or ()
    taken = ["shards", "actor_options", *(name for name in local if name not in _LOCAL_ONLY)]
    given = (name for name in options if name not in _LOCAL_ONLY)
    if message := unknown_option(who, given, taken, lambda _: ""):
        raise TypeError(message)


def refuse_what_cannot_be_sharded(config: Config) -> None:
    samplers = config.channels.values()
    prioritized = [one for one in samplers if isinstance(one, Prioritized)]
    reasons = {
        "eviction and snapshots: they choose among all steps": config.eviction or config.snapshots,
        "insert_limit: it would stall a shard": config.insert_limit,
        "directory: its shards keep their steps in their machines' memory": config.directory,
        **{
            f"{type(one).__name__}: shards do not report the totals that it draws by": True
            for one in samplers
            if not isinstance(one, Uniform | Prioritized)
        },
        "Prioritized(draw='distinct'): each draw would change every shard's share": any(
            one.draw == "distinct" for one in prioritized
        ),
        "Prioritized(initial='max_stored'): each add would have to ask every shard": any(
            one.initial == "max_stored" for one in prioritized
        ),
        "Demonstrations(relative=True): a shard sees only its part of an update": (
            config.demonstrations and config.demonstrations.relative
        ),
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"a sharded buffer cannot have {reason}")


def refuse_restricted_draws(options: Mapping[str, Any]) -> None:
    """A batch is split by the shards' totals, which count steps that these would leave out."""
    given = {name: options.get(name) is not None for name in ("newest", "pinned_fraction")}
    given["full"] = as_flag(options.get("full", False), "full")
    for name, is_given in given.items():
        if is_given:
            raise ValueError(
                f"a sharded buffer cannot take {name}=, as its shards know neither each other's "
                "order nor how many of their steps qualify: leave it out, or use a local buffer"
            )
