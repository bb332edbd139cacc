"""The wait of a call that an InsertLimit holds back."""

import time


class InsertWaiter:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        #: Set once the buffer is dropped, since no learner can then let the call go on.
        self.is_abandoned = False

    def pause(self, began: float | None, inserts: int, samples: int) -> float:
        """Sleeps briefly, or raises TimeoutError. Returns `began`, which is None at first."""
        began = began or time.monotonic()
        waited = time.monotonic() - began
        if self.is_abandoned:
            raise TimeoutError("the buffer was dropped while its insert limit held this call")
        if waited >= self._timeout:
            raise TimeoutError(
                f"the insert limit held this call for {waited:.3g} s: {inserts} steps were added, "
                f"and only {samples} sampled"
            )
        time.sleep(min(1e-4 + waited / 8, 0.01))
        return began
