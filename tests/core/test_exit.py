"""The interpreter exits cleanly, whatever its daemon threads are doing."""

import time

import pytest

from tests.support.subprocesses import output_of

pytestmark = pytest.mark.heavy

KEYS = "keys = np.random.default_rng(0).normal(size=(4000, 32))"
IMAGES = """
    buffer = ecore.ReplayBuffer(300, obs=Field((84, 84, 4), "uint8"), action=Field())
    images = np.zeros((300, 84, 84, 4), np.uint8)
    buffer.extend(images, 0, np.zeros(300), images, False)
"""
STUCK_PLUGIN = """
    is_stuck = threading.Event()

    class Stuck(ecore.backends.KnnBackend):
        def candidates(self, queries, k):
            is_stuck.set()
            while True:
                time.sleep(0.001)

    memory = ecore.EpisodicMemory(100, 32, k=1, backend=Stuck)
    memory.write(keys[:9], np.ones(9))
"""
CALLS = {
    "an endless sweep": """
        memory = ecore.GraphMemory(9, 1, 1, gamma=1)
        memory.add([[0], [1], [1]], 0, [1, 1, 1], [[1], [0], [2]], [False, False, True])
        call = lambda: memory.sweep(10**15)
    """,
    "a batched estimate": """
        memory = ecore.EpisodicMemory(4000, 32)
        memory.write(keys, np.ones(4000))
        call = lambda queries=keys.repeat(8, axis=0) + 0.1: memory.estimate(queries)
    """,
    "novelty": """
        memory = ecore.EpisodicNovelty(3000, 32, 64)
        call = lambda: memory.observe(keys[:64])
    """,
    "a backend written in Python": """
        memory = ecore.EpisodicMemory(4000, 32, backend="numpy")
        memory.write(keys, np.ones(4000))
        call = lambda: memory.query(keys[0])
    """,
    "a plug-in that never returns": STUCK_PLUGIN + "    call = lambda: memory.query(keys[0])",
    "sampling": IMAGES + "    call = lambda: buffer.sample(256)",
    "saving": IMAGES + "    call = lambda: buffer.save('buffer')",
}
DAEMON = """
    def repeat():
        while True:
            call()

    threading.Thread(target=repeat, daemon=True).start()
    time.sleep(0.1)
"""
# A slow finaliser gives the daemon thread time to ask for the GIL. It hangs on a module, since
# the thread keeps the program's own globals alive.
FINALISER = """
    class Finaliser:
        def __init__(self, last_call):
            self.last_call, self.sleep, self.write = last_call, time.sleep, os.write

        def __del__(self):
            self.sleep(0.1)
            try:
                self.write(1, b"%d" % self.last_call())
            except RuntimeError as error:
                self.write(1, str(error).encode())

    sys.modules["finaliser"] = Finaliser
"""


def finaliser(last_call):
    return FINALISER.replace("= Finaliser\n", f"= Finaliser({last_call})\n")


@pytest.mark.parametrize("name", CALLS)
def test_a_daemon_thread_inside_a_call_lets_the_process_exit(name, tmp_path):
    assert output_of(KEYS, CALLS[name], DAEMON, finaliser("int"), cwd=tmp_path) == "0"


def test_a_finaliser_can_use_what_a_daemon_thread_was_using():
    code = CALLS["sampling"], DAEMON, finaliser("buffer.__len__")
    for _ in range(5):
        began, printed = output_of(*code, "print(time.monotonic(), flush=True)").split("\n")
        # The exit gives the thread one second, and a stall may use that up.
        if "is exiting" not in printed or time.monotonic() < float(began) + 1:
            break
    assert printed == "300"


def test_a_finaliser_is_refused_what_a_daemon_thread_never_gave_up():
    stuck = CALLS["a plug-in that never returns"]
    printed = output_of(KEYS, stuck, DAEMON, "is_stuck.wait()", finaliser("memory.__len__"))
    assert "is exiting" in printed


def test_an_exit_that_stalls_is_not_taken_for_one_that_never_came():
    stall = """
    import ctypes
    is_stuck.wait()
    for _ in range(4):  # Each thread that waits for a lock looks whether the exit is overdue.
        threading.Thread(target=memory.__len__, daemon=True).start()
    hold_the_gil = threading.Timer(0.3, ctypes.PyDLL(None).usleep, [2_200_000])
    hold_the_gil.daemon = True
    hold_the_gil.start()
    """
    stuck = CALLS["a plug-in that never returns"]
    assert "is exiting" in output_of(KEYS, stuck, DAEMON, stall, finaliser("memory.__len__"))


def test_an_earlier_exit_handler_can_still_wait_for_a_daemon_thread():
    code = """
        import subprocess
        subprocess.run([sys.executable, "-c", '''if True:
            import atexit, threading
            go = threading.Event()
            atexit.register(lambda: (go.set(), thread.join()))
            import ecore
            tree = ecore.SumSegmentTree(3)
            thread = threading.Thread(target=lambda: go.wait() and print(tree.sum()), daemon=True)
            thread.start()
        '''], timeout=60)
    """
    assert output_of(code) == "0.0"


def test_threads_go_on_if_the_exit_handlers_were_run_and_no_exit_came():
    code = """
        import atexit
        tree = ecore.SumSegmentTree(3)
        atexit._run_exitfuncs()
        threading.Thread(target=lambda: print(tree.sum())).start()
    """
    assert output_of(code) == "0.0"
