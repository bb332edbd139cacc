"""A ReplayBuffer's options: checked, held against each other, and written as JSON and back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from ecore._core.checks import as_choice, as_flag, as_float, as_int
from ecore._fields import Field, Frames, declaring
from ecore._fields.declaring import Spec, as_spec
from ecore.replay._directory import as_directory
from ecore.replay._energy import TrajectoryEnergy
from ecore.replay._policies import (
    Demonstrations,
    EpisodePrioritized,
    Hindsight,
    InsertLimit,
    KnnIndex,
    LinearSchedule,
    Prioritized,
    PrioritizedEviction,
    Sampler,
    Settings,
    Uniform,
    WholeEpisodes,
)

MAX_CAPACITY = 2**31 - 1
_POLICIES = {
    "demonstrations": Demonstrations,
    "hindsight": Hindsight,
    "admission": WholeEpisodes,
    "eviction": PrioritizedEviction,
    "insert_limit": InsertLimit,
    "index": KnnIndex,
}
_SAVED_CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(*declaring.LEAF_CLASSES.values(), *get_args(Sampler)),
        *(LinearSchedule, TrajectoryEnergy, *_POLICIES.values()),
    )
}


def _stored_form(spec: Spec) -> Any:
    """The shapes and dtypes that a declaration's batches have."""
    if isinstance(spec, dict):
        return {key: _stored_form(part) for key, part in spec.items() if part is not None}
    if isinstance(spec, tuple):
        return [*map(_stored_form, spec)]
    return (spec.shape, spec.dtype) if isinstance(spec, Field | Frames) else spec


def _as_sampler(sampler: Any) -> Sampler | dict[str, Sampler]:
    if sampler is None:
        return Uniform()
    if isinstance(sampler, Sampler):
        return sampler
    if isinstance(sampler, Mapping) and sampler:
        channels = dict(sampler)
        if all(isinstance(k, str) and isinstance(v, Sampler) for k, v in channels.items()):
            return channels
    raise TypeError(
        "sampler must be Uniform(), Prioritized(), EpisodePrioritized(score), or a dict from "
        f"channel names to them, got {sampler!r}"
    )


@dataclass
class Config:
    """ReplayBuffer's arguments, but for the seed. It is never changed once made."""

    capacity: int
    obs: Spec
    action: Spec
    extras: Spec | None = None
    sampler: Any = None
    n_step: int = 1
    gamma: Any = None
    num_envs: int | None = None
    autoreset: str | None = None
    durations: bool = False
    snapshots: bool = False
    demonstrations: Demonstrations | None = None
    hindsight: Hindsight | None = None
    admission: WholeEpisodes | None = None
    eviction: PrioritizedEviction | None = None
    insert_limit: InsertLimit | None = None
    reward: Field | None = None
    directory: Any = None
    index: KnnIndex | None = None
    #: An argument of `add` that `for_env` found this environment to need.
    _required_argument: str | None = None

    def __post_init__(self) -> None:
        self.capacity = as_int(self.capacity, "capacity", 1, MAX_CAPACITY)
        self.obs, self.action = as_spec(self.obs, "obs"), as_spec(self.action, "action")
        if self.extras is not None:
            self.extras = as_spec(self.extras, "extras")
        self.sampler = _as_sampler(self.sampler)
        self.n_step = as_int(self.n_step, "n_step", 1, MAX_CAPACITY)
        if self.gamma is None and self.n_step > 1:
            raise ValueError(f"gamma must be given with n_step={self.n_step}")
        self.gamma = 0.99 if self.gamma is None else as_float(self.gamma, "gamma", 0, 1)
        if self.num_envs is not None:
            self.num_envs = as_int(self.num_envs, "num_envs", 1, 2**20)
        if self.autoreset is not None:
            as_choice(self.autoreset, "autoreset", ("next_step", "same_step", "disabled"))
        if self._required_argument is not None:
            as_choice(self._required_argument, "the required argument", ("info", "truncated"))
        self.durations = as_flag(self.durations, "durations")
        self.snapshots = as_flag(self.snapshots, "snapshots")
        if self.directory is not None:
            self.directory = as_directory(self.directory)
        for name, cls in _POLICIES.items():
            if not isinstance(getattr(self, name), cls | None):
                raise TypeError(f"{name} must be a {cls.__name__}, got {getattr(self, name)!r}")
        self._check_reward()
        self._check_priorities()
        self._check_episodes()
        if self.hindsight is not None:
            self._check_goals(self.hindsight)

    @property
    def channels(self) -> dict[str | None, Sampler]:
        """The samplers by name. A lone sampler is named None."""
        return dict(self.sampler) if isinstance(self.sampler, dict) else {None: self.sampler}

    @property
    def channel_numbers(self) -> dict[str | None, int]:
        return {name: number for number, name in enumerate(self.channels)}

    @property
    def episode_sampler(self) -> EpisodePrioritized | None:
        found = (one for one in self.channels.values() if isinstance(one, EpisodePrioritized))
        return next(found, None)

    @property
    def whole_episodes(self) -> bool:
        """Whether steps wait until their episode ends."""
        return self.admission is not None or self.episode_sampler is not None

    @property
    def has_episodes(self) -> bool:
        """Whether the buffer tracks which steps share an episode."""
        return self.hindsight is not None or self.episode_sampler is not None

    @property
    def num_streams(self) -> int:
        return (self.num_envs or 1) * (1 if self.demonstrations is None else 2)

    def policy_settings(self) -> Iterator[Settings]:
        """The settings of each native policy that the buffer has."""
        yield from (one._native_settings() for one in (self.demonstrations, self.hindsight) if one)
        if self.eviction is not None:
            channel = self.channel_numbers[self.eviction_channel()]
            yield self.eviction._native_settings() | {"channel": channel}
        if self.snapshots:
            yield {"kind": "snapshots"}

    def prioritized_channels(self) -> list[str | None]:
        return [name for name, one in self.channels.items() if isinstance(one, Prioritized)]

    def eviction_channel(self) -> str | None:
        """The channel whose priorities decide what is evicted."""
        assert self.eviction is not None
        names, chosen = self.prioritized_channels(), self.eviction.channel
        if not names:
            raise ValueError("PrioritizedEviction needs priorities: use sampler=Prioritized()")
        if chosen is None and len(names) == 1:
            return names[0]
        if chosen not in names:
            raise ValueError(f"the eviction's channel must be one of {names}, got {chosen!r}")
        return chosen

    def _check_reward(self) -> None:
        reward = self.reward
        if reward is None:
            return
        if not isinstance(reward, Field):
            raise TypeError(f"reward must be a Field, such as Field((2,)), got {reward!r}")
        if reward.dtype != "float32" or len(reward.shape) > 1 or 0 in reward.shape:
            raise ValueError(f"reward must be a float32 vector, such as Field((2,)), got {reward}")
        if not reward.shape:
            self.reward = None
        elif self.hindsight is not None or self.admission is not None:
            raise ValueError(
                "vector rewards do not combine with hindsight or WholeEpisodes, which compute one "
                "reward or return for each step"
            )

    def _check_priorities(self) -> None:
        if self.eviction is not None:
            self.eviction_channel()
        if self.demonstrations and self.demonstrations.bonus and not self.prioritized_channels():
            raise ValueError("a demonstration bonus needs priorities: use sampler=Prioritized()")

    def _check_episodes(self) -> None:
        if sum(isinstance(one, EpisodePrioritized) for one in self.channels.values()) > 1:
            raise ValueError("only one channel may be EpisodePrioritized: an episode has one score")
        if self.snapshots and self.whole_episodes:
            raise ValueError(
                "snapshots do not combine with WholeEpisodes or EpisodePrioritized: they serve to "
                "replace single steps, which would falsify an episode's returns and score"
            )
        if self.episode_sampler and isinstance(
            energy := self.episode_sampler.score, TrajectoryEnergy
        ):
            needed = 1 + max((*energy.position, *energy.angles, energy.height or 0))
            part = self._obs_part(energy.key, "TrajectoryEnergy")
            shape: tuple[int, ...] = part.shape if isinstance(part, Field | Frames) else ()
            if len(shape) != 1 or shape[0] < needed:
                raise ValueError(
                    f"TrajectoryEnergy needs obs[{energy.key!r}] to be a vector of at least "
                    f"{needed} numbers, got {part}"
                )

    def _check_goals(self, hindsight: Hindsight) -> None:
        achieved = self._obs_part(hindsight.achieved_key, "hindsight")
        desired = self._obs_part(hindsight.desired_key, "hindsight")
        if _stored_form(achieved) != _stored_form(desired):
            raise ValueError(
                f"hindsight needs goals of one shape and dtype, got {achieved} and {desired}"
            )
        if self.admission is not None:
            raise ValueError(
                "hindsight does not combine with WholeEpisodes: the stored returns are for the "
                "original goals"
            )

    def _obs_part(self, key: str, user: str) -> Spec:
        part = self.obs.get(key) if isinstance(self.obs, dict) else None
        if part is None:
            raise ValueError(
                f"{user} needs obs to be a dict with the array {key!r}, got {self.obs}"
            )
        return part

    def options(self) -> dict[str, Any]:
        """The constructor's arguments, but for the directory, which belongs to one machine."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "directory"]
        return {name: getattr(self, name) for name in names}


encode = functools.partial(declaring.encode, classes=_SAVED_CLASSES)
decode = functools.partial(declaring.decode, classes=_SAVED_CLASSES)
