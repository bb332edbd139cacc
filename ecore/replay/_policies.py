"""The options that compose on a ReplayBuffer. Each is an immutable, checked description.

An option with a native part gives it its settings, as numbers and words by name. A sampler also
names the float64 arrays, one value a step, that its native part saves.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from ecore._core.checks import as_choice, as_flag, as_float, as_int
from ecore._core.public import public_in
from ecore.backends import KnnBackend

#: A finished episode as callbacks get it: obs, action, reward, next_obs, terminated, truncated,
#: and extras and duration if declared, each with a leading time axis.
Episode = dict[str, Any]
Settings = dict[str, float | str]


def _settle(policy: object, **values: Any) -> None:
    """Replaces a frozen policy's options by their checked forms."""
    for name, value in values.items():
        object.__setattr__(policy, name, value)


def _require_callable(value: Any, name: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}")


def _require_str(value: Any, name: str) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")


@public_in("ecore")
@dataclass(frozen=True)
class LinearSchedule:
    """A value that goes from `start` at step 0 to `end` at step `steps`, and stays there.

    Args:
        start: The first value.
        end: The last value.
        steps: The step at which `end` is reached.
    """

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        _settle(
            self,
            start=as_float(self.start, "start", 0),
            end=as_float(self.end, "end", 0),
            steps=as_int(self.steps, "steps", 1),
        )

    def __call__(self, step: int) -> float:
        """The value at this step."""
        return self.start + min(as_int(step, "step") / self.steps, 1.0) * (self.end - self.start)


def beta_at(beta: float | LinearSchedule, step: int) -> float:
    """The exponent of a draw's weights, with a schedule read at `step`."""
    step = as_int(step, "step")
    return beta(step) if isinstance(beta, LinearSchedule) else as_float(beta, "beta", 0)


@public_in("ecore")
@dataclass(frozen=True, kw_only=True)
class Uniform:
    """Draws every stored step equally often. Weights are ones.

    Args:
        draw: "independent", or "distinct" for batches without replacement.
    """

    draw: str = "independent"

    def __post_init__(self) -> None:
        as_choice(self.draw, "draw", ("independent", "distinct"))

    _saved_arrays: ClassVar[tuple[str, ...]] = ()

    def _native_settings(self) -> Settings:
        return {"kind": "uniform", "draw": self.draw}


@public_in("ecore")
@dataclass(frozen=True, kw_only=True)
class Prioritized:
    """Draws a step in proportion to p**alpha (Schaul et al. 2016).

    p is the priority given plus `epsilon`. Weights are `(p_min / p)**(alpha * beta)`.

    Args:
        alpha: The priorities' exponent.
        epsilon: Added to each priority given. A step with p = 0 is never drawn, and does not count
            in p_min.
        beta: A number or a LinearSchedule, for the calls to `sample` that give none.
        initial: The p of a step that is added with no priority: "max_seen", the largest so far (1
            at first), or "max_stored", the largest now stored.
        draw: "stratified" (one draw from each of B equal slices of the total), "independent", or
            "distinct" (without replacement). Distinct draws use the same weights, which only
            approximate their true correction.
        normalize: Whether p_min is over the whole "buffer" or over the "batch".
    """

    alpha: float = 0.6
    epsilon: float = 1e-6
    beta: float | LinearSchedule = 0.4
    initial: str = "max_seen"
    draw: str = "stratified"
    normalize: str = "buffer"

    def __post_init__(self) -> None:
        _settle(
            self,
            alpha=as_float(self.alpha, "alpha", 0),
            epsilon=as_float(self.epsilon, "epsilon", 0, 1),
        )
        if type(self.beta) is not LinearSchedule:
            if callable(self.beta):  # A subclass too: files would hold only its three numbers.
                raise TypeError(
                    f"beta must be a number or a LinearSchedule, got {type(self.beta).__name__}: "
                    "for another schedule, pass its value to sample(beta=)"
                )
            _settle(self, beta=as_float(self.beta, "beta", 0))
        as_choice(self.initial, "initial", ("max_seen", "max_stored"))
        as_choice(self.draw, "draw", ("stratified", "independent", "distinct"))
        as_choice(self.normalize, "normalize", ("buffer", "batch"))

    _saved_arrays: ClassVar[tuple[str, ...]] = ("priority", "mass")

    def _native_settings(self) -> Settings:
        names = ("alpha", "epsilon", "initial", "draw", "normalize")
        return {"kind": "prioritized"} | {name: getattr(self, name) for name in names}


@public_in("ecore")
@dataclass(frozen=True)
class EpisodePrioritized:
    """Draws an episode in proportion to (score + floor)**(1 / temperature), then any of its steps.

    Steps wait until their episode ends, and only then are stored. If all scores are 0, episodes are
    drawn uniformly. Weights are ones.

    Args:
        score: Gives a finite number >= 0 for a dict of one finished episode's arrays.
            TrajectoryEnergy is one such function.
        temperature: The higher it is, the more evenly episodes are drawn.
        floor: Added to each score, so that an episode that scores 0 can be drawn.
    """

    score: Callable[[Episode], float]
    _: KW_ONLY
    temperature: float = 1.0
    floor: float = 0.0

    def __post_init__(self) -> None:
        _require_callable(self.score, "score")
        _settle(
            self,
            temperature=as_float(self.temperature, "temperature", 1e-6),
            floor=as_float(self.floor, "floor", 0),
        )

    _saved_arrays: ClassVar[tuple[str, ...]] = ()

    def _native_settings(self) -> Settings:
        return {"kind": "by_episode", "floor": self.floor, "exponent": 1 / self.temperature}


@public_in("ecore")
@dataclass(frozen=True, kw_only=True)
class Demonstrations:
    """Allows steps added with `pinned=True`, which are never evicted (Večerík et al. 2017).

    Batches gain the flags "pinned".

    Args:
        bonus: Added to each priority that is given to a pinned step.
        relative: Multiplies `bonus` by the largest priority in the same call.
    """

    bonus: float = 0.0
    relative: bool = False

    def __post_init__(self) -> None:
        _settle(
            self,
            bonus=as_float(self.bonus, "bonus", 0),
            relative=as_flag(self.relative, "relative"),
        )

    def _native_settings(self) -> Settings:
        return {"kind": "demonstrations", "bonus": self.bonus, "relative": self.relative}


@public_in("ecore")
@dataclass(frozen=True)
class InsertLimit:
    """Makes a collecting thread wait for the learner.

    `add` and `extend` go ahead while fewer than `head_start + inserts_per_sample * drawn` steps
    have been added, and otherwise wait. Pinned steps neither wait nor count.

    Args:
        inserts_per_sample: The steps that may be added for each step or sequence drawn.
        head_start: The steps that may be added before any is drawn.
        timeout: The seconds after which a waiting call raises TimeoutError. It may be inf.
    """

    inserts_per_sample: float
    _: KW_ONLY
    head_start: int = 1000
    timeout: float = 60.0

    def __post_init__(self) -> None:
        _settle(
            self,
            inserts_per_sample=as_float(
                self.inserts_per_sample, "inserts_per_sample", 0, above=True
            ),
            head_start=as_int(self.head_start, "head_start", 1),
            timeout=as_float(self.timeout, "timeout", 0, finite=False),
        )


@public_in("ecore")
@dataclass(frozen=True)
class Hindsight:
    """Relabels sampled steps with goals that their own episode achieved (Andrychowicz et al. 2017).

    Observations are dicts. A relabelled step's desired goal, in `obs` and `next_obs`, becomes the
    goal achieved after another step. Batches gain the flags "relabeled".

    Args:
        compute_reward: Called once a batch as `compute_reward(achieved, desired, info)`, with (M,
            ...) arrays and a dict of those M steps' extras. It returns M rewards.
        compute_terminated: Takes the same arguments and returns M flags, if reaching a goal ends an
            episode.
        strategy: Which step gives the goal: any from this one on ("future"), the last ("final"), or
            any ("episode").
        k: A drawn step is relabelled with probability k / (k + 1).
        achieved_key: The key of the achieved goal in an observation.
        desired_key: The key of the desired goal.
    """

    compute_reward: Callable[[Any, Any, dict[str, Any]], Any]
    _: KW_ONLY
    compute_terminated: Callable[[Any, Any, dict[str, Any]], Any] | None = None
    strategy: str = "future"
    k: float = 4
    achieved_key: str = "achieved_goal"
    desired_key: str = "desired_goal"

    def __post_init__(self) -> None:
        _require_callable(self.compute_reward, "compute_reward")
        if self.compute_terminated is not None:
            _require_callable(self.compute_terminated, "compute_terminated")
        as_choice(self.strategy, "strategy", ("future", "final", "episode"))
        _settle(self, k=as_float(self.k, "k", 0))
        _require_str(self.achieved_key, "achieved_key")
        _require_str(self.desired_key, "desired_key")

    def _native_settings(self) -> Settings:
        return {
            "kind": "hindsight",
            "strategy": self.strategy,
            "probability": self.k / (self.k + 1),
        }


@public_in("ecore")
@dataclass(frozen=True, kw_only=True)
class WholeEpisodes:
    """Holds steps back until their episode ends, then stores all or none (Oh et al. 2018).

    Batches gain "return", each step's discounted return to the end of its episode. An episode that
    is longer than the capacity keeps its newest steps. Finished episodes that Ctrl-C leaves waiting
    enter at their stream's next call, or at `end_episodes`.

    Args:
        admit: "all", "positive_reward" (some reward is above 0), or a function from a dict of the
            episode's arrays to True or False. Pinned episodes are always admitted.
    """

    admit: str | Callable[[Episode], bool] = "all"

    def __post_init__(self) -> None:
        if not callable(self.admit):
            as_choice(self.admit, "admit", ("all", "positive_reward"))


@public_in("ecore")
@dataclass(frozen=True, kw_only=True)
class PrioritizedEviction:
    """Evicts steps of low priority rather than the oldest (Bu and Chang 2020).

    A full buffer draws some distinct steps, and evicts the oldest of them. Steps with p = 0 go
    first.

    Args:
        alpha: Steps are drawn in proportion to `p**-alpha`.
        candidates: How many are drawn.
        channel: Names the priorities to use, if several channels have them.
    """

    alpha: float = 0.6
    candidates: int = 128
    channel: str | None = None

    def __post_init__(self) -> None:
        _settle(
            self,
            alpha=as_float(self.alpha, "alpha", 0),
            candidates=as_int(self.candidates, "candidates", 1, 2**31 - 1),
        )
        if self.channel is not None:
            _require_str(self.channel, "channel")

    def _native_settings(self) -> Settings:
        return {"kind": "eviction", "alpha": self.alpha, "candidates": self.candidates}


Sampler = Uniform | Prioritized | EpisodePrioritized


@public_in("ecore")
@dataclass(frozen=True)
class KnnIndex:
    """Lets `ReplayBuffer.nearest` search the stored steps by one of their arrays.

    That array, flattened and rounded to float32, is a step's key. The index follows every add,
    eviction, `replace` and `set_extras`. It keeps a copy of the keys in memory, even for a buffer
    with a directory. A write raises ValueError, and changes nothing, if a key is not finite and
    within ±1e17, or under "cosine" is all zeros. That holds for rows that autoreset drops too.

    Args:
        field: The dotted name of one Field of `obs` or `extras`, such as "obs", "obs.state" or
            "extras.z". It may have any shape and dtype.
        metric: "euclidean", or "cosine", under which keys and queries are scaled to length 1, so
            that distances are 2 - 2 cos. The steps themselves are stored as they come.
        backend: A backend's name or class, as for an episodic memory.
        backend_options: The backend's own options.
    """

    field: str
    _: KW_ONLY
    metric: str = "euclidean"
    # A file keeps these two apart from the other options, as an episodic memory's file does.
    backend: str | type[KnnBackend] = dataclasses.field(default="auto", metadata={"apart": True})
    backend_options: Mapping[str, Any] | None = dataclasses.field(
        default=None, hash=False, metadata={"apart": True}
    )

    def __post_init__(self) -> None:
        _require_str(self.field, "field")
        backend, options = self.backend, self.backend_options
        is_class = isinstance(backend, type) and issubclass(backend, KnnBackend)
        if not is_class and not isinstance(backend, str):
            raise TypeError(f"backend must be a name or a KnnBackend subclass, got {backend!r}")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"backend_options must be a dict or None, got {options!r}")
        _settle(
            self,
            metric=as_choice(self.metric, "metric", ("euclidean", "cosine")),
            backend_options=dict(options) if options else None,
        )
