"""Declarations of what a step holds: Field, Frames, Text and Ragged."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ecore._core.checks import as_dtype, as_flag, as_int, dtype_name
from ecore._core.public import public_in

_MAX_AXES = 16
_MAX_BYTES = 1 << 40
#: The most that one value of a Text or a Ragged may take.
MAX_ENTRY_BYTES = 1 << 30


def _as_shape(shape: Any) -> tuple[int, ...]:
    lengths = shape if np.iterable(shape) else (shape,)
    clean = tuple(as_int(length, "each length in shape", 0, 2**31 - 1) for length in lengths)
    if len(clean) > _MAX_AXES or math.prod(length or 1 for length in clean) > _MAX_BYTES:
        raise ValueError(f"shape must have at most {_MAX_AXES} axes and 2**40 items, got {clean}")
    return clean


@public_in("ecore")
@dataclass(frozen=True, init=False, repr=False)
class Field:
    """One array of a step, stored as it comes.

    Args:
        shape: Its shape, without the batch and environment axes.
        dtype: A bool, an integer or a float, as NumPy, torch, JAX or pandas names it. Only
            DeviceReplayBuffer takes bfloat16.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: NumPy has no bfloat16, so `dtype` is then float32, which holds its values exactly.
    is_bfloat16: bool = field(default=False, metadata={"apart": True})

    def __init__(self, shape: Any = (), dtype: Any = "float32") -> None:
        object.__setattr__(self, "shape", _as_shape(shape))
        if dtype_name(getattr(dtype, "dtype", dtype)) == "bfloat16":
            object.__setattr__(self, "is_bfloat16", True)
            dtype = "float32"
        object.__setattr__(self, "dtype", as_dtype(dtype, "dtype"))

    def __repr__(self) -> str:
        return f"Field({self.shape}, {'bfloat16' if self.is_bfloat16 else self.dtype.name!r})"


@public_in("ecore")
@dataclass(frozen=True, init=False, repr=False)
class Frames:
    """A stack of frames, of which each is stored once however many steps show it.

    New frames are found by comparison with the stream's recent ones, so any padding style works.
    What is added is what is sampled, bit for bit.

    Args:
        shape: The shape of a whole observation, as the environment gives it.
        dtype: As for Field.
        stack: The number of equal frames that an observation splits into.
        axis: The axis along which it splits.
        compress: Keeps only what earlier frames do not predict, from a fixed or a moving camera.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stack: int
    axis: int
    compress: bool

    def __init__(
        self,
        shape: Any,
        dtype: Any = "uint8",
        *,
        stack: int = 1,
        axis: int = 0,
        compress: bool = False,
    ) -> None:
        shape = _as_shape(shape)
        if not shape or 0 in shape:
            raise ValueError(f"shape must have at least one axis and no empty one, got {shape}")
        stack = as_int(stack, "stack", 1, 1024)
        axis = as_int(axis, "axis", -len(shape), len(shape) - 1) % len(shape)
        if shape[axis] % stack:
            raise ValueError(f"stack must divide axis {axis} of the shape {shape}, got {stack}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", as_dtype(dtype, "dtype"))
        object.__setattr__(self, "stack", stack)
        object.__setattr__(self, "axis", axis)
        object.__setattr__(self, "compress", as_flag(compress, "compress"))

    def __repr__(self) -> str:
        return (
            f"Frames({self.shape}, {self.dtype.name!r}, stack={self.stack}, axis={self.axis}, "
            f"compress={self.compress})"
        )


@public_in("ecore")
@dataclass(frozen=True)
class Text:
    """A str of up to 1 GiB in UTF-8, which comes back exactly. Batches give object arrays of them.

    A batch of inputs is a list. In a buffer, a text that the next step repeats is stored once.
    """


@public_in("ecore")
@dataclass(frozen=True, init=False, repr=False)
class Ragged:
    """An array of any number of rows, of up to 1 GiB. Batches give a `Ragged.Rows`.

    A batch of inputs is a list of arrays, or a `Ragged.Rows`. In a buffer, an array that the next
    step repeats is stored once.

    Args:
        shape: The shape of one row: (3,) for a cloud of points, and () for tokens.
        dtype: As for Field.
    """

    @public_in("ecore")
    class Rows(NamedTuple):
        """A batch of a Ragged's arrays.

        Attributes:
            values: The rows of all the arrays, joined: (lengths.sum(), *shape).
            lengths: How many rows each array has, as int64 in the batch's leading shape.
        """

        values: NDArray[Any]
        lengths: NDArray[np.int64]

        def padded(self, length: int | None = None) -> NDArray[Any]:
            """The arrays as one of (..., length, *shape), with zeros after each one's rows.

            Args:
                length: By default, that of the longest array.

            Raises:
                ValueError: If an array has more rows than `length`.
            """
            values: Any = self.values
            lengths: Any = self.lengths
            longest = int(lengths.max()) if 0 not in lengths.shape else 0
            length = longest if length is None else as_int(length, "length", 0, 2**62)
            if longest > length:
                raise ValueError(
                    f"length must be at least {longest}, the most rows in this batch, got {length}"
                )
            shape = (*lengths.shape, length, *values.shape[1:])
            if hasattr(values, "new_zeros"):  # They are torch tensors, on any device.
                padded = values.new_zeros(shape)
                positions = lengths.new_ones(length).cumsum(0) - 1
            else:
                padded, positions = np.zeros(shape, values.dtype), np.arange(length)
            padded[positions < lengths[..., None]] = values
            return padded  # type: ignore[no-any-return]

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Any = (), dtype: Any = "float32") -> None:
        object.__setattr__(self, "shape", _as_shape(shape))
        object.__setattr__(self, "dtype", as_dtype(dtype, "dtype"))
        if not 0 < self._row_bytes <= MAX_ENTRY_BYTES:
            raise ValueError(
                f"shape is that of one row, which must take from 1 byte to 1 GiB, got {self.shape}"
            )

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"Ragged({self.shape}, {self.dtype.name!r})"
