"""Tells the encoder how a frame's shape makes a picture. A wrong guess costs only memory."""

from __future__ import annotations

from typing import NamedTuple

from ecore._fields import Frames

# These are the kinds of pixel in _native/replay/frames/residuals/format.hpp.
BYTES, WORDS, COLOURS_LAST, COLOURS_FIRST = range(4)
_MAX_CHANNELS = 16


class Picture(NamedTuple):
    """A kind of pixel, and how many of those lead to the next row and to the next column."""

    pixels: int
    row: int
    column: int


def picture_of(spec: Frames) -> Picture:
    lengths = list(spec.shape)
    lengths[spec.axis] //= spec.stack
    shape = [length for length in lengths if length > 1] or [1]
    itemsize = spec.dtype.itemsize
    channels_last = len(shape) >= 3 and shape[-1] <= _MAX_CHANNELS
    if itemsize == 1 and len(shape) >= 3:
        if shape[-1] == 3:
            return Picture(COLOURS_LAST, shape[-2], 1)
        if shape[0] == 3:
            return Picture(COLOURS_FIRST, shape[-1], 1)
    pixels, column = (WORDS, 1) if itemsize == 2 else (BYTES, itemsize)
    if channels_last:
        column *= shape.pop()
    return Picture(pixels, shape[-1] * column, column)
