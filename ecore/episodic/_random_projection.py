"""Turns observations into short keys."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_int, require_fit
from ecore._core.locks import Lock
from ecore._core.options import fixed_options
from ecore._core.streams import Seed, random_state
from ecore._persistent import Persistent
from ecore._persistent.state import Source, State
from ecore.episodic._bindings.projection import project


@fixed_options()
class RandomProjection(Persistent, kind="RandomProjection"):
    """A fixed random linear map from observations to keys, which keeps distances on average.

    Its weights are ±1/√dim, so a squared distance is right in expectation, with a relative
    standard deviation of at most √(2/dim). An observation gives the same bits in any batch, in any
    dtype that holds it, on any CPU and at any thread count: its key always matches itself.

    Args:
        input_shape: The shape of one observation, or its length.
        dim: The width of a key.
        seed: Chooses the weights, in any form that NumPy's generators take. None draws fresh ones.
    """

    _lock: Lock

    def __init__(self, input_shape: int | Sequence[int], dim: int, *, seed: Seed = 0) -> None:
        shape = self._configure(input_shape, dim)
        size = math.prod(shape)
        require_fit(size, "the projection's weights", "lower dim or shrink the observations")
        # Unlike a Generator's methods, a bit generator's raw stream is the same in every NumPy.
        words = np.random.PCG64(random_state(seed)).random_raw((size + 7) // 8)
        self._signs = np.asarray(words, "<u8").view(np.uint8)[:size].reshape(shape)

    def _configure(self, input_shape: int | Sequence[int], dim: int) -> tuple[int, int]:
        """Sets everything but the signs, and returns the shape that they must have."""
        lengths = np.atleast_1d(np.asarray(input_shape, dtype=object))
        self._input_shape = tuple(as_int(length, "input_shape", 1) for length in lengths)
        self._dim = as_int(dim, "dim", 1)
        self._lock = Lock()
        return (self._dim + 7) // 8, math.prod(self._input_shape)

    def __call__(self, observations: ArrayLike) -> NDArray[np.float32]:
        """Float32 keys: (m, dim) for (m, *input_shape), or (dim,) for one observation.

        Arrays of uint8 take the fastest path. Raises ValueError for a wrong shape or a value that
        is not finite.
        """
        return project(self._signs, self._input_shape, self._dim, observations)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return self._input_shape

    @property
    def dim(self) -> int:
        """The width of a key."""
        return self._dim

    @property
    def nbytes(self) -> int:
        """The size of the weights, which take one bit each."""
        return self._signs.nbytes

    def __repr__(self) -> str:
        return f"RandomProjection({self._input_shape}, {self._dim})"

    def _state(self) -> State:
        config = {"input_shape": list(self._input_shape), "dim": self._dim}
        return State(config, {"signs": self._signs})

    @classmethod
    def _restore(cls, source: Source) -> RandomProjection:
        projection = cls.__new__(cls)
        shape = projection._configure(source.config["input_shape"], source.config["dim"])
        projection._signs = source.read("signs", np.uint8, shape)
        return projection
