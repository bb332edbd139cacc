"""Steps that were given up after their writer had ended, so that no call of its own could raise."""

from __future__ import annotations

from ecore._core.locks import Lock
from ecore._persistent.checkpoints.series import Outcome


class Losses:
    """One error tells of all the losses so far. If no call has raised it, the exit does."""

    def __init__(self) -> None:
        self._lock = Lock()
        self.unread: Outcome | None = None
        self._steps, self._first_cause = 0, ""

    def report(self, steps: int, cause: str) -> None:
        if not steps:
            return
        with self._lock:
            if self.unread is None:
                self._steps, self._first_cause = 0, cause
            else:
                self.unread.exception()  # The new error takes its place.
            self._steps += steps
            self.unread = Outcome()
            self.unread.settle(self._fail)

    def _fail(self) -> None:
        raise RuntimeError(
            f"a writer has ended with {self._steps:,} steps that could not be stored, and they are "
            "lost. This is raised once, by a call that has done nothing and can be repeated. To "
            "hear of such failures while the steps are still kept, use the writer in a `with` "
            f"block. The first cause was:\n{self._first_cause}"
        )

    def raise_unread(self) -> None:
        if self.unread is not None:
            with self._lock:
                outcome, self.unread = self.unread, None
            if outcome is not None:
                outcome.wait_and_raise_if_unread()  # In a forked child, it is left to the parent.
