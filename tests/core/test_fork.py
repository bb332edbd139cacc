"""`fork` returns at any moment, and the child can use every object."""

import sys

import pytest

from tests.support.subprocesses import output_of

pytestmark = pytest.mark.heavy


def test_a_fork_does_not_wait_for_ever_on_a_plugin_and_the_child_refills_it():
    code = """
        assert "concurrent.futures.thread" not in sys.modules
        forking = threading.Event()
        os.register_at_fork(before=forking.set)  # It runs after the hook that locks every executor.
        from concurrent.futures import ThreadPoolExecutor

        pool, inside, parent = ThreadPoolExecutor(1), threading.Event(), os.getpid()

        class Threaded(ecore.backends.KnnBackend):
            refills = 0

            def on_clear(self):
                Threaded.refills += 1

            def candidates(self, queries, k):
                if os.getpid() != parent:
                    return [self.slots()]
                inside.set()
                forking.wait()
                return [pool.submit(np.copy, self.slots()).result()]

        memory = ecore.EpisodicMemory(9, 1, k=1, backend=Threaded)
        memory.write([[0], [1], [2]], [5, 6, 7])
        show = lambda: os.write(1, b"%.1f %d\\n" % (memory.estimate([0.9])[0], Threaded.refills))
        thread = threading.Thread(target=show)
        thread.start()
        inside.wait()
        in_child(show)
        thread.join()
    """
    assert sorted(output_of(code).splitlines()) == ["6.0 0", "6.0 1"]


def test_the_forking_threads_own_hooks_may_use_an_object():
    code = """
        import subprocess
        subprocess.run([sys.executable, "-c", '''if True:
            import os
            os.register_at_fork(before=lambda: print(tree.sum(), flush=True))  # It runs last.
            import ecore
            tree = ecore.SumSegmentTree(3)
            os.fork()
        '''], timeout=60)
    """
    assert output_of(code) == "0.0"


def test_a_plugin_may_itself_fork():
    code = """
        class Forking(ecore.backends.KnnBackend):
            def candidates(self, queries, k):
                global child
                child = os.fork()
                return [self.slots()]

        memory = ecore.EpisodicMemory(9, 1, k=1, backend=Forking)
        memory.write([[0], [1]], [5, 6])
        memory.estimate([0.9])
        if child:
            os.waitpid(child, 0)
        in_child(lambda: print(len(memory)))
    """
    assert output_of(code).split() == ["2", "2"]


def test_no_first_use_imports_a_module_that_a_fork_could_catch_half_imported(tmp_path):
    code = """
        ecore.backends.resolve("kdtree")  # A fork waits for this one, as the next test shows.
        before = set(sys.modules)
        buffer = ecore.ReplayBuffer(9, obs=Frames((9, 9)), action=Field(), seed=0)
        buffer.add(np.ones((9, 9)), 0, 0, np.ones((9, 9)), False)
        memory = ecore.EpisodicMemory(9, 1, backend="kdtree")
        memory.write([[0]], [1])
        for thing in buffer, memory:
            thing.save("file")
            ecore.load("file")
        print(sorted(set(sys.modules) - before))
    """
    assert output_of(code, cwd=tmp_path) == "[]"


def test_a_fork_during_the_first_search_for_backends_leaves_the_child_able_to_find_them():
    code = """
        importing = threading.Event()

        class SlowFinder:
            def find_spec(self, name, *_):
                if name.startswith("importlib.metadata.") and not importing.is_set():
                    importing.set()
                    time.sleep(0.1)

        sys.meta_path.insert(0, SlowFinder())
        threading.Thread(target=ecore.backends.resolve, args=["kdtree"]).start()
        assert importing.wait(60)
        in_child(lambda: print(ecore.backends.resolve("kdtree").name))
    """
    assert output_of(code) == "kdtree"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_clearing_in_a_child_adds_no_mappings():
    code = """
        memory, keys = ecore.EpisodicNovelty(30_000, 16, 256), np.ones((256, 16))
        memory.observe(keys)

        def mappings():
            with open("/proc/self/maps") as file:
                return len(file.readlines())

        def end_every_episode():
            before = mappings()
            for _ in range(3):
                memory.observe(keys, True)
            print(mappings() - before)

        in_child(end_every_episode)
    """
    assert int(output_of(code)) < 20
