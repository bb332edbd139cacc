"""Lets an adapter that has no seed follow the global random stream of the class it replaces."""

from __future__ import annotations

import random
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ecore._core.streams import Draws, Seed


def fill_from_numpy(words: NDArray[np.uint64]) -> None:
    """Takes the words from the stream that `numpy.random.seed` starts."""
    # NumPy's default generator gives only 32 bits at a time.
    words.view(np.uint32)[:] = np.random.get_bit_generator().random_raw(8)  # type: ignore[attr-defined]


def fill_from_python(words: NDArray[np.uint64]) -> None:
    """Takes the words from the stream that `random.seed` starts."""
    words.data.cast("B")[:] = random.randbytes(32)


class FollowsGlobalStream:
    """An adapter without a seed sets `_follows_global`, and calls `_before_draw` for each batch."""

    _follows_global = False
    _fill_words = staticmethod(fill_from_numpy)

    def _stream_owner(self) -> Draws:
        """The object whose random stream the adapter draws from. By default it is the adapter."""
        return cast(Draws, self)

    def _before_draw(self) -> None:
        if self._follows_global:
            owner = self._stream_owner()
            with owner._lock:
                stream = owner._stream
                self._fill_words(stream.words)
                # Forked children share the global stream too, so each batch takes their numbers.
                stream.unmixed = stream.lineage

    def reseed(self, seed: Seed = None) -> None:
        """Gives this object a random stream of its own, which global seeds no longer reach.

        `seed` is anything that `numpy.random.default_rng` takes. None draws a fresh one.
        """
        owner = self._stream_owner()
        with owner._lock:
            owner._stream.reseed(seed)
            self._follows_global = False
