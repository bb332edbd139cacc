"""The built-in episode score: the work that an episode did on its object."""

import math
from dataclasses import dataclass

import numpy as np

from ecore._core.checks import as_float, as_int
from ecore._core.public import public_in
from ecore.replay._policies import Episode, _require_str, _settle


@public_in("ecore")
@dataclass(frozen=True, kw_only=True)
class TrajectoryEnergy:
    """Scores an episode by the energy given to its object (Zhao and Tresp 2018).

    With E = 0 at the start,

        E[t] = w0 m g (z[t] - z[0]) + w1 m |dx / dt|**2 / 2 + w2 I |dφ / dt|**2 / 2.

    The score is the sum of the increases of E, each limited to `clip`.

    Args:
        key: The vector of `obs` that describes the object.
        position: The indices of x in that vector, in metres.
        height: The index of z. None leaves out the potential energy.
        angles: The indices of φ, in radians. Differences wrap at ±π.
        clip: The most that one step adds to the score.
        gravity: g.
        dt: The seconds between steps.
        mass: m.
        inertia: I.
        weights: (w0, w1, w2), for the potential, kinetic and rotational energy.
    """

    key: str = "achieved_goal"
    position: tuple[int, ...] = (0, 1, 2)
    height: int | None = 2
    angles: tuple[int, ...] = ()
    clip: float = 0.5
    gravity: float = 9.81
    dt: float = 0.04
    mass: float = 1.0
    inertia: float = 1.0
    weights: tuple[float, float, float] = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        _require_str(self.key, "key")
        for name in ("position", "angles", "weights"):
            if not np.iterable(value := getattr(self, name)):
                raise TypeError(f"{name} must be a tuple of numbers, got {value!r}")
        if len(self.weights) != 3:
            raise ValueError(f"weights must be three numbers, got {self.weights!r}")
        _settle(
            self,
            position=tuple(as_int(index, "position") for index in self.position),
            height=None if self.height is None else as_int(self.height, "height"),
            angles=tuple(as_int(index, "angles") for index in self.angles),
            clip=as_float(self.clip, "clip", 0, above=True, finite=False),
            gravity=as_float(self.gravity, "gravity", 0),
            dt=as_float(self.dt, "dt", 0, above=True),
            mass=as_float(self.mass, "mass", 0),
            inertia=as_float(self.inertia, "inertia", 0),
            weights=tuple(as_float(weight, "weights", 0) for weight in self.weights),
        )

    def __call__(self, episode: Episode) -> float:
        """The score of a dict whose "obs" and "next_obs" hold (T, width) arrays under `key`."""
        visited = [episode["obs"][self.key][:1], episode["next_obs"][self.key]]
        states = np.concatenate(visited, dtype=np.float64)
        moves = np.diff(states, axis=0)
        shifts = moves[:, list(self.position)]
        turns = (moves[:, list(self.angles)] + math.pi) % math.tau - math.pi
        rise = 0.0 if self.height is None else states[1:, self.height] - states[0, self.height]
        energy = (
            self.weights[0] * self.mass * self.gravity * rise
            + self.weights[1] * self.mass * np.square(shifts / self.dt).sum(axis=1) / 2
            + self.weights[2] * self.inertia * np.square(turns / self.dt).sum(axis=1) / 2
        )
        return float(np.clip(np.diff(energy, prepend=0.0), 0, self.clip).sum())
