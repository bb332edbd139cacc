"""Random streams: the seeds that start them, and what becomes of them in a child process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ecore._core.checks import as_int
from ecore._core.forks import call_in_forked_children, count_forks

if TYPE_CHECKING:
    from ecore._core.locks import Lock

Seed: TypeAlias = (
    "int | Sequence[int] | NDArray[np.integer[Any]] | np.random.SeedSequence"
    " | np.random.BitGenerator | np.random.Generator | np.random.RandomState | None"
)

#: Files hold a seed as one number, up to this.
MAX_SEED = 2**128


def as_seed(seed: Any) -> int:
    """One number for any seed that NumPy's generators take. None gives a fresh one.

    An integer up to MAX_SEED stays as it is. A generator is drawn from, and so moves on.
    """
    if seed is None:
        return int.from_bytes(os.urandom(16), "little")
    if type(seed) is int and 0 <= seed <= MAX_SEED:
        return seed
    if isinstance(seed, np.random.BitGenerator):
        seed = np.random.Generator(seed)
    if isinstance(seed, np.random.Generator | np.random.RandomState):
        return int.from_bytes(seed.bytes(16), "little")
    if not isinstance(seed, np.random.SeedSequence):
        seed = np.random.SeedSequence(_as_entropy(seed))
    # NumPy makes one stream from an integer and from its plain SeedSequence, and so does this.
    is_plain = not seed.spawn_key and seed.pool_size == 4
    if is_plain and isinstance(seed.entropy, int | np.integer) and seed.entropy <= MAX_SEED:
        return int(seed.entropy)
    return int.from_bytes(seed.generate_state(4).astype("<u4").tobytes(), "little")


def _as_entropy(seed: Any) -> int | list[int]:
    try:
        is_array = isinstance(seed, list | tuple | range) or np.ndim(seed) > 0
        items = np.asarray(seed, object).ravel().tolist() if is_array else [seed]
        numbers = [as_int(item, "seed", 0, None) for item in items]
    except TypeError:
        raise TypeError(
            "seed must be an integer, a sequence of them, a SeedSequence, a NumPy generator or "
            f"None, got {seed!r}"
        ) from None
    return numbers[0] if len(numbers) == 1 else numbers


def random_state(seed: Seed) -> NDArray[np.uint64]:
    """The four words that start a native random stream."""
    words = np.random.SeedSequence(as_seed(seed)).generate_state(4, np.uint64)
    return np.asarray(words, np.uint64)


class RandomStream:
    """The four `words` that an object draws from, and where they came from.

    `seeded` means that the user chose them. A child process gets a copy of its parent's words, and
    must not draw the same. An unseeded stream starts afresh there. A seeded one is mixed with the
    child's number, so the run repeats. That waits for the first draw, so that a child which only
    saves the object saves the parent's stream.
    """

    def __init__(self, seed: Seed) -> None:
        self.words = np.empty(4, np.uint64)
        self.reseed(seed)
        call_in_forked_children(RandomStream._enter_forked_child, self)

    def reseed(self, seed: Seed) -> None:
        self.seed, self.seeded = as_seed(seed), seed is not None
        self.words[:] = random_state(self.seed)
        self._forks_before, self._spawns = count_forks(), 0
        #: The numbers of this process and its ancestors, and those that the words lack so far.
        self.lineage: tuple[int, ...] = ()
        self.unmixed: tuple[int, ...] = ()

    def take_over(self, other: RandomStream) -> None:
        """Goes on from where another stream is."""
        self.words[:] = other.words
        self.seed, self.seeded = other.seed, other.seeded
        self.lineage, self.unmixed = other.lineage, other.unmixed

    def number_for_spawned_child(self) -> int:
        self._spawns += 1
        return self._count_children()

    def enter_child(self, number: int) -> None:
        lineage, unmixed = (*self.lineage, number), (*self.unmixed, number)
        if not self.seeded:
            self.reseed(None)
        self.lineage, self.unmixed = lineage, unmixed

    def before_draw(self) -> None:
        unmixed, self.unmixed = self.unmixed, ()
        if unmixed:
            self.words[:] = random_state([*self.words.tolist(), *unmixed])

    def _count_children(self) -> int:
        return count_forks() - self._forks_before + self._spawns

    def _enter_forked_child(self) -> None:
        self.enter_child(self._count_children())


class Draws:
    """Gives `reseed` to a Persistent class that has a `_stream`."""

    if TYPE_CHECKING:

        @property
        def _lock(self) -> Lock: ...

        @property
        def _stream(self) -> RandomStream: ...

    def reseed(self, seed: Seed = None) -> None:
        """Starts the random stream anew, as the constructor's `seed` does. Nothing else changes.

        `seed` is anything that `numpy.random.default_rng` takes. None draws a fresh one.
        """
        with self._lock:
            self._stream.reseed(seed)

    def _enter_spawned_child(self, number: int) -> None:
        self._stream.enter_child(number)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = super().__deepcopy__(memo)  # type: ignore[misc]
        # The copies that two workers make must draw differently too.
        twin._stream.lineage, twin._stream.unmixed = self._stream.lineage, self._stream.unmixed
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = self.__reduce__()
        # A process that is spawned gets its objects by pickle. So does a pool's task, but a queue
        # may also be handing a seeded object over, which must then go on exactly.
        context = sys.modules.get("multiprocessing.context")
        is_spawning = context is not None and context.get_spawning_popen() is not None
        is_queued = sys._getframe(1).f_globals.get("__name__") == "multiprocessing.reduction"
        if not (is_spawning or (is_queued and not self._stream.seeded)):
            return reduced
        rebuild, arguments, *rest = reduced
        numbers = *self._stream.unmixed, self._stream.number_for_spawned_child()
        return _rebuild_in_child, (rebuild, arguments, numbers, is_spawning), *rest


def _rebuild_in_child(
    rebuild: Callable[..., Draws],
    arguments: tuple[Any, ...],
    numbers: tuple[int, ...],
    is_spawned: bool,
) -> Draws:
    twin = rebuild(*arguments)
    twin._stream.unmixed = numbers[:-1]
    enter = twin._enter_spawned_child if is_spawned else twin._stream.enter_child
    enter(numbers[-1])
    return twin
