"""Reads the compressed frames of a saved buffer with NumPy alone, for programs without ecore.

It follows "Frames" in docs/reference/file-format.md, and is written to be read, not to be fast:

    python examples/decode_frames.py buffer.ecore ID [ID ...]
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

FIRST_PATCH = 2**31


class SavedFrames:
    """The frames of one field, by the ids that an array such as `steps.obs.0` holds."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]], prefix: str = "frames.obs.0.") -> None:
        self.whole, self.patches = arrays[prefix + "whole"], arrays[prefix + "patches"]
        self.pieces = np.split(arrays[prefix + "pieces"], self.patches[:, 1].cumsum())

    def __getitem__(self, frame_id: int) -> Bytes:
        if frame_id == 0:
            return np.zeros(self.whole.shape[1], np.uint8)
        if frame_id < FIRST_PATCH:
            return np.array(self.whole[frame_id - 1])
        base_id, _, codec = self.patches[frame_id - FIRST_PATCH].tolist()
        base, pieces = self[base_id], self.pieces[frame_id - FIRST_PATCH]
        return apply_residuals(base, pieces.tobytes()) if codec else apply_pieces(base, pieces)


def apply_pieces(base: Bytes, pieces: Bytes) -> Bytes:
    """Codec 0. `pieces` has a row of 10 bytes for each piece."""
    frame, position = base.copy(), 0
    for piece in pieces:
        position += int(piece[0]) + 256 * int(piece[1])
        frame[position : position + 8] = piece[2:]
    return frame


def apply_residuals(base: Bytes, record: bytes) -> Bytes:
    """Codec 1. `record` is the patch's pieces, joined."""
    kind, row, repeat, shift, code_bytes = struct.unpack_from("<IIIiI", record)
    codes = int.from_bytes(record[20 : 20 + code_bytes], "little")
    blocks = int.from_bytes(record[20 + code_bytes :], "little")
    frame, planes = np.empty_like(base), [1, 2, 3, 3][kind]

    def pixels(raw: Bytes) -> NDArray[Any]:
        if kind == 1:
            return raw.view("<u2")[:, None]
        return raw.reshape(3, -1).T if kind == 3 else raw.reshape(-1, planes)

    own, old, run = pixels(frame), pixels(base), 0
    predictors = [(np.zeros_like(old), 0, False), (own, -repeat, False)]
    for source, offset in [(own, -row), (old, 0), (old, shift)]:
        predictors += [(source, offset, False), (source, offset, True)]
    for start in range(0, len(own), 32):
        values = np.zeros((planes * 4, 8), int)
        if run:
            run -= 1
        elif codes & 8:
            code, codes = codes, codes >> 8 * [2, 4, 5, 5][kind]
            for block in range(planes * 4):
                bits = [0, 1, 2, 3, 4, 5, 6, 8][code >> 4 + 3 * block & 7]
                for i in range(8):
                    value, blocks = blocks % 2**bits, blocks >> bits
                    values[block, i] = value - 2**bits * (2 * value >= 2**bits)
        else:
            code, run, codes = codes, codes >> 4 & 15, codes >> 8
        mix = [[[1]], [[1], [256]], [[1, 1, 1], [1, 0, 0], [0, 0, 1]]][min(kind, 2)]
        source, offset, corrected = predictors[code & 7]
        p = min(start, len(own) - 32) + np.arange(32)
        error = own[p - row] - source[p - row + offset] if corrected else 0
        own[p] = source[p + offset] + error + values.reshape(planes, 32).T @ mix
    return frame


if __name__ == "__main__":
    with np.load(sys.argv[1]) as file:
        frames = SavedFrames(file)
    for argument in sys.argv[2:]:
        print(frames[int(argument)])
