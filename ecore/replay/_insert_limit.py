"""The wait of a call that an InsertLimit holds back."""

import time


def held_too_long(waited: float, inserts: int, samples: int) -> TimeoutError:
    return TimeoutError(
        f"the insert limit held this call for {waited:.3g} s: {inserts} steps were added, "
        f"and only {samples} sampled"
    )


def pause(timeout: float, began: float | None, inserts: int, samples: int) -> float:
    """Sleeps briefly, or raises TimeoutError. Returns `began`, which is None at first."""
    began = began or time.monotonic()
    waited = time.monotonic() - began
    if waited >= timeout:
        raise held_too_long(waited, inserts, samples)
    time.sleep(min(1e-4 + waited / 8, 0.01))
    return began
