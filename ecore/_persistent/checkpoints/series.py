"""One object's successive checkpoints: their folders, their order, and their failures."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import os
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ecore._core.forks import call_in_forked_children
from ecore._persistent.checkpoints import changes
from ecore._persistent.checkpoints.update import Destination, Known, Update
from ecore._persistent.state import State

# Each folder that is remembered costs memory and an open file. A job may name a new one each time.
_MAX_FOLDERS = 3

#: What is left of a checkpoint once the changes are copied.
Work = Callable[[], None]

_unread: list[Outcome] = []


class Outcome(concurrent.futures.Future[None]):
    """A future that knows whether anybody has heard of its failure."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        with contextlib.suppress(ValueError):
            _unread.remove(self)
        return error

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def settle(self, work: Work) -> None:
        try:
            work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the copies, and the folder.
            _unread.append(self)
            self.set_exception(error)
        else:
            self.set_result(None)

    def run(self, work: Work, *, wait: bool) -> None:
        """Does the work now, or on a thread that the interpreter waits for at exit."""
        if not wait:
            thread = threading.Thread(target=self.settle, args=[work], daemon=False)
            with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                # One that starts in an exit handler would not be waited for.
                if threading.main_thread().is_alive():
                    return thread.start()
        self.settle(work)
        return self.result() if wait else None

    def wait_and_raise_if_unread(self) -> None:
        concurrent.futures.wait([self])
        if self in _unread:
            self.result()


@atexit.register
def _raise_unread_failures() -> None:
    with contextlib.ExitStack() as each_in_turn:
        for outcome in list(_unread):
            each_in_turn.callback(outcome.result)


os.register_at_fork(after_in_child=_unread.clear)


class Series:
    """All but `run_next` and `await_unfinished` need the object's lock."""

    def __init__(self) -> None:
        self._latest: Outcome | None = None
        # The most recently used comes last.
        self._destinations: dict[Path, Destination] = {}
        call_in_forked_children(Series._leave_to_parent, self)

    def _leave_to_parent(self) -> None:
        self._latest = None
        self._forget(len(self._destinations))

    def _forget(self, count: int) -> None:
        for path in list(self._destinations)[: max(count, 0)]:
            self._destinations.pop(path).folder.release()

    def _take_marks(self, state: State) -> None:
        try:
            taken = {name: marks.take() for name, marks in changes.all_marks(state).items()}
            for destination in self._destinations.values():
                destination.note(taken)
        except BaseException:  # Some marks may be lost, so nothing can be built on.
            for destination in self._destinations.values():
                destination.known = None
            raise

    def run_next(
        self,
        lock: contextlib.AbstractContextManager[Any],
        capture: Callable[[], Work],
        *,
        wait: bool,
    ) -> Outcome:
        """Calls `capture` under the lock once no checkpoint is unfinished, then runs its work."""
        outcome, work = Outcome(), None
        try:
            while work is None:
                if (earlier := self._latest) is not None:
                    earlier.wait_and_raise_if_unread()
                with lock:
                    if self._latest is earlier:  # Else another thread came first.
                        work, self._latest = capture(), outcome
        finally:
            if work is not None:  # Even after Ctrl-C, since the next call will wait for it.
                outcome.run(work, wait=wait)
        return outcome

    def await_unfinished(self) -> None:
        """A failure stays unread."""
        concurrent.futures.wait([self._latest] if self._latest else [])

    def start_from(self, folder: Path, known: Known, state: State) -> None:
        """For an object that was just loaded from that folder."""
        self._take_marks(state)
        self._destinations[folder] = Destination(folder, known)

    def claim(self, folder: Path) -> Destination:
        destination = self._destinations.get(folder) or Destination(folder)
        destination.folder.claim()
        self._destinations.pop(folder, None)
        self._destinations[folder] = destination
        self._forget(len(self._destinations) - _MAX_FOLDERS)
        destination.forget_if_disturbed()
        return destination

    def capture(
        self, destination: Destination, manifest_name: str, kind: str, state: State
    ) -> Work:
        """Copies what has changed, and returns the rest of the work, which needs no lock."""
        self._take_marks(state)
        # The work lets go of it when it is done, so that a deleted object's folder is free at once.
        held = [Update(destination, manifest_name)]
        try:
            held[0].capture(kind, state)
        except BaseException:
            held.pop().close()
            raise

        def finish() -> None:
            with contextlib.closing(held.pop()) as update:
                update.finish()

        return finish
