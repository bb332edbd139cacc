"""A progress line for long saves and loads."""

from __future__ import annotations

import sys
import time


class Progress:
    """Counts bytes, and if `shown`, rewrites one line of standard error a few times a second."""

    def __init__(self, label: str, total: int, *, shown: bool) -> None:
        self._label = label
        self._total = total
        self._shown = shown
        self._done = 0
        self._next_time = 0.0

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._shown and time.monotonic() >= self._next_time:
            self._next_time = time.monotonic() + 0.2
            self._print(end="")

    def finish(self) -> None:
        if self._shown:
            self._print(end="\n")

    def _print(self, end: str) -> None:
        share = min(1, self._done / self._total) if self._total else 1
        line = f"\r{self._label}: {share:4.0%} of {self._total / 1e6:,.1f} MB"
        print(line, end=end, file=sys.stderr, flush=True)
