"""The lock, the settings read from the environment, and what importing ecore loads."""

import os
import subprocess
import sys
import threading
import time

import pytest

import ecore
from ecore._core.locks import Lock
from tests.support.interrupts import assert_ctrl_c_ends


def test_the_lock_excludes_other_threads_and_is_reentrant():
    lock, counter = Lock(), [0]

    def count():
        for _ in range(200):
            with lock, lock:
                seen = counter[0]
                time.sleep(0)
                counter[0] = seen + 1

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counter == [800]


def test_a_busy_thread_cannot_starve_a_waiter():
    lock, held, served = Lock(), threading.Event(), threading.Event()
    deadline = time.monotonic() + 60

    def hog():
        while not served.is_set() and time.monotonic() < deadline:
            with lock:
                held.set()
                time.sleep(0.001)

    thread = threading.Thread(target=hog)
    thread.start()
    for _ in range(50):  # An unfair lock may let a waiter in now and then.
        held.wait(deadline - time.monotonic())
        with lock:
            held.clear()
    served.set()
    thread.join()
    assert time.monotonic() < deadline


def test_ctrl_c_reaches_a_waiter():
    lock, held, done = Lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait(60)

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    try:
        assert_ctrl_c_ends(lock.__enter__)
        assert thread.is_alive()
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("bad", [0, -1, 1.5, "2", None])
def test_a_bad_thread_count_is_refused(bad):
    ecore.set_num_threads(3)
    with pytest.raises((TypeError, ValueError), match="n must"):
        ecore.set_num_threads(bad)
    assert ecore.get_num_threads() == 3


def run(code, **variables):
    command = [sys.executable, "-c", f"import sys, ecore; {code}"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.heavy
def test_the_environment_sets_threads_and_simd():
    code = "print(ecore.get_num_threads(), ecore._core.runtime.simd_level())"
    assert run(code, ECORE_NUM_THREADS="3", ECORE_SIMD="scalar").stdout == "3 scalar\n"
    assert "ECORE_NUM_THREADS must be a positive" in run(code, ECORE_NUM_THREADS="0").stderr
    assert "ECORE_SIMD must be one of" in run(code, ECORE_SIMD="mmx").stderr


@pytest.mark.heavy
def test_importing_loads_no_optional_library():
    code = "print({'faiss', 'gymnasium', 'ray', 'stable_baselines3', 'torch'} & set(sys.modules))"
    assert run(code).stdout == "set()\n"
