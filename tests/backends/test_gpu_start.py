"""Starting a GPU, among threads, forks and signals. These need neither a GPU nor the stand-in."""

import builtins
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ecore.backends._gpu import shared
from ecore.backends._gpu import trial as gpu_trial
from ecore.backends._gpu.cuda import DeviceError
from tests.support.backend_model import assert_passes_after_fork

pytestmark = pytest.mark.heavy


class Trials:
    """Stands for the children. The first of them lasts until `may_end` is set."""

    def __init__(self):
        self.count, self.has_begun, self.may_end = 0, threading.Event(), threading.Event()

    def __call__(self, code, patience):
        self.count += 1
        if self.count == 1:
            self.has_begun.set()
            self.may_end.wait(60)
        return "", None


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.setattr(gpu_trial, "_in_child", trials := Trials())
    monkeypatch.setattr(gpu_trial, "_outcomes", {})
    monkeypatch.setattr(gpu_trial, "_survey", lambda: [gpu_trial.Card(9, 0)] * 2)
    return trials


def begin_trial(pool):
    return pool.submit(gpu_trial.require_working, 0, warn=False)


def test_threads_share_one_trial(trials):
    with ThreadPoolExecutor(9) as pool:
        calls = [begin_trial(pool) for _ in range(9)]
        time.sleep(0.1)
        trials.may_end.set()
    assert ([call.result() for call in calls], trials.count) == ([None] * 9, 1)


def test_a_long_wait_for_another_thread_s_trial_is_warned_of(trials, monkeypatch):
    monkeypatch.setattr(gpu_trial, "SLOW_SECONDS", 0)
    warned = []
    monkeypatch.setattr(
        "warnings.warn", lambda text, *_, **__: (warned.append(text), trials.may_end.set())
    )
    with ThreadPoolExecutor(1) as pool:
        begin_trial(pool)
        trials.has_begun.wait()
        gpu_trial.require_working(0, warn=True)
    assert (len(warned), trials.count) == (1, 1)


def test_a_child_forked_during_a_trial_can_make_its_own(trials):
    def in_child():
        gpu_trial.require_working(0, warn=False)
        assert trials.count == 2

    with ThreadPoolExecutor(1) as pool:
        begin_trial(pool)
        trials.has_begun.wait()
        assert_passes_after_fork(in_child)
        trials.may_end.set()


def test_ctrl_c_at_the_terminal_does_not_fail_a_trial():
    # A terminal signals the program's whole process group, which here is one of its own.
    program = """
import os, signal
from ecore.backends._gpu.trial import _in_child
signal.signal(signal.SIGINT, lambda *_: print("heard"))
print(_in_child(f"import os, time; os.killpg({os.getpid()}, 2); time.sleep(0.1)")[1])
"""
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, start_new_session=True, text=True)
    assert output.split() == ["heard", "None"]


def test_a_fork_waits_until_faiss_is_imported(tmp_path, monkeypatch):
    (tmp_path / "faiss.py").write_text(
        "import time\nimport_has_begun.set()\ntime.sleep(0.3)\nis_whole = True\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(builtins, "import_has_begun", begun := threading.Event(), raising=False)
    monkeypatch.setitem(sys.modules, "faiss", None)  # So that what was there is put back.
    del sys.modules["faiss"]

    def in_child():
        assert sys.modules["faiss"].is_whole

    with ThreadPoolExecutor(1) as pool:
        importing = pool.submit(shared.libraries)
        begun.wait()
        assert_passes_after_fork(in_child)
    with pytest.raises(DeviceError, match="CPU build"):
        importing.result()
