"""What child processes find out about the GPUs, since FAISS reports many faults by aborting.

The survey makes no CUDA context. A trial runs a small search, and so also leaves in the driver's
cache whatever it had to compile for that GPU.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import threading
import time
import warnings
from typing import NamedTuple

from ecore.backends._gpu import cuda as cuda_api
from ecore.backends._gpu.cuda import DeviceError
from ecore.backends._gpu.shared import libraries

#: After this long, a GPU that is still starting is worth a warning.
SLOW_SECONDS = 10.0
SLOW_ADVICE = (
    "On a GPU newer than the faiss-gpu wheel, the driver first compiles FAISS's kernels, which can "
    "take minutes. It keeps them for later runs"
)
#: Once set, trials in progress end at once.
exiting = threading.Event()

_LIMIT_SECONDS = 900
_POLL_SECONDS = 0.1
_OLDEST_CAPABILITY = 7  # The wheel has no code for earlier GPUs.
_ANSWER = "ecore's answer: "

_outcomes: dict[int, str | None] = {}  # What went wrong in each GPU's trial, if anything.
# Callers share one child's answer. Each trial takes a context, so several at once may fill a GPU.
_surveying, _trying = threading.Lock(), threading.Lock()


def _renew_locks() -> None:
    """A thread that held one has stayed in the parent. A fork cannot wait out a trial's minutes."""
    global _surveying, _trying
    _surveying, _trying = threading.Lock(), threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)


class Card(NamedTuple):
    capability: int | None  # Its major version.
    compute_mode: int | None


def cards() -> list[Card]:
    """Return the visible GPUs, of which there is at least one, or raise DeviceError."""
    with _surveying:
        found = _survey()
    if isinstance(found, str):
        raise DeviceError(found)
    return found


def count() -> int:
    """The number of visible GPUs, which is 0 if the survey failed."""
    with _surveying:
        found = _survey()
    return 0 if isinstance(found, str) else len(found)


def is_exclusive(number: int) -> bool:
    """Tell whether only one process may hold a GPU, which then gets no trial.

    A child would fail if torch has it here, and otherwise might keep it from torch.
    """
    return cards()[number].compute_mode == cuda_api.EXCLUSIVE_PROCESS


def require_working(number: int, *, warn: bool) -> None:
    """Raise MemoryError if a GPU is full, and DeviceError if FAISS cannot search on it."""
    if number >= len(cards()):
        raise DeviceError(f"there is no GPU {number}")
    capability = cards()[number].capability
    if capability is not None and capability < _OLDEST_CAPABILITY:
        raise DeviceError(f"GPU {number} is older than compute capability {_OLDEST_CAPABILITY}.0")
    if is_exclusive(number):
        return
    if (problem := _outcomes.get(number, "")) == "":
        problem = _try(number, _Patience(warn))
    if problem:
        kind = MemoryError if problem.startswith("MemoryError") else DeviceError
        raise kind(f"a trial search on GPU {number} failed: {problem}")


def forget_full_gpus() -> None:
    """Have the GPUs that were full tried again, since they may have room by now."""
    for number, problem in list(_outcomes.items()):
        if problem and problem.startswith("MemoryError"):
            _outcomes.pop(number, None)


class _Patience:
    """Warns once, if it should, when a wait for this thread's trial or another's has grown long."""

    def __init__(self, warn: bool) -> None:
        self._warn, self._start = warn, time.monotonic()

    def check(self) -> None:
        if self._warn and time.monotonic() - self._start > SLOW_SECONDS:
            self._warn = False
            message = f"faiss-gpu is waiting for its GPU to start. {SLOW_ADVICE}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _try(number: int, patience: _Patience) -> str | None:
    # The lock is taken only by `with`, so that Ctrl-C cannot leave it held.
    while _trying.locked():
        time.sleep(_POLL_SECONDS)
        patience.check()
    with _trying:
        if (problem := _outcomes.get(number, "")) == "":
            call = f"from ecore.backends._faiss_gpu import try_search; try_search({number})"
            problem = _outcomes[number] = _in_child(call, patience)[1]
        return problem


@functools.cache
def _survey() -> list[Card] | str:
    output, problem = _in_child(f"from {__name__} import _print_cards; _print_cards()")
    if problem:
        return f"looking for GPUs failed: {problem}"
    listed = json.loads(output.partition(_ANSWER)[2].splitlines()[0])
    return [Card(*card) for card in listed] or "CUDA sees no GPU"


def _print_cards() -> None:
    wanted = cuda_api.CAPABILITY_MAJOR, cuda_api.COMPUTE_MODE
    numbers = range(libraries()[1].device_count())
    print(_ANSWER, json.dumps([[cuda_api.attribute(each, n) for each in wanted] for n in numbers]))


def _in_child(code: str, patience: _Patience | None = None) -> tuple[str, str | None]:
    """Run some code in a fresh interpreter. Return its output, and what went wrong, if anything."""
    program = f"import sys; sys.path = {list(map(str, sys.path))!r}\n{code}"
    try:
        child = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # Else a terminal's Ctrl-C would kill it, and fail the GPU.
        )
    except OSError as error:
        return "", f"a child process could not start ({error})"
    start = time.monotonic()
    with child:
        try:
            while not exiting.is_set() and time.monotonic() - start < _LIMIT_SECONDS:
                try:
                    output, errors = child.communicate(timeout=_POLL_SECONDS)
                except subprocess.TimeoutExpired:
                    if patience:
                        patience.check()
                    continue
                last_words = errors.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
                return output, last_words if child.returncode else None
        finally:
            child.kill()
    return "", f"it did not finish in {_LIMIT_SECONDS} s"
