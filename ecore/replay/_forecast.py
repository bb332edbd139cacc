"""Warns early if compressed frames will not fit, which only measuring them can tell."""

from ecore._core.machine import warn_if_too_large
from ecore.replay._bindings.engine import Engine
from ecore.replay._config import Config
from ecore.replay._directory import warn_if_disk_too_small
from ecore.replay._layout import Layout

# Memory grows in pieces, so less growth than this says little about the bytes of a step.
_MEASURED_GROWTH = 64 << 20


class SizeForecast:
    def __init__(self, config: Config, layout: Layout, engine: Engine) -> None:
        self._capacity, self._directory, self._engine = config.capacity, config.directory, engine
        # Each stream keeps its last observation, and its first is not compressed.
        self._fixed_bytes = engine.nbytes + config.num_streams * layout.value_bytes

    def check(self) -> int | None:
        """Returns the number of steps at which to check again, or None once it has warned."""
        with self._engine.lock:
            stored, nbytes = len(self._engine), self._engine.nbytes
            steps = stored + self._engine.count("waiting")
        if nbytes >= self._fixed_bytes + _MEASURED_GROWTH and steps and self._warn(steps, nbytes):
            return None
        return stored + stored // 4 + 1

    def _warn(self, steps: int, nbytes: int) -> bool:
        each = (nbytes - self._fixed_bytes) / steps
        what = f"at the {each:,.0f} bytes a step measured so far, {self._capacity:,} steps"
        full = nbytes + each * (self._capacity - steps)
        if self._directory is None:
            return warn_if_too_large(full, what, "lower the capacity, or give a directory")
        return warn_if_disk_too_small(self._directory, full, nbytes, what)
