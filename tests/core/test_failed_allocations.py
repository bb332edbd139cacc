"""Every native allocation fails in turn, in every mutating call of every kind of memory.

Afterwards the object must be the twin of one that was given only some first rows of that call: in
what it holds, in what its file holds, and in all that it does from then on. The other tests hold
such a twin to the slow models. These need the test build, so `make sanitize` runs them.
"""

import ctypes
import itertools
import pickle

import pytest

import ecore
from tests.support.scripts import SCRIPTS
from tests.support.specimens import flattened

PROCESS = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(
    not hasattr(PROCESS, "ecore_start_failing"), reason="needs the test build: run `make sanitize`"
)

# Loading these takes thousands of allocations, of no kind that the others lack.
LARGE = {"kdtree_rebuilding", "episodic_recalled", "graph_hub", "graph_hub_removed"}


def each_failure(prepare, act):
    """Yields what `prepare` made, and whether `act` on it raised, once for each way of failing."""
    for successes in itertools.count():
        for persistent in True, False:
            thing, raised = prepare(), False
            PROCESS.ecore_start_failing(ctypes.c_long(successes), persistent)
            try:
                act(thing)
            except MemoryError as error:
                raised = "ulimit" in str(error) or pytest.fail(f"no way out is given: {error}")
            finally:
                failures = PROCESS.ecore_stop_failing()
            if failures == 0:
                return
            yield thing, raised
            if failures == 1:  # Nothing was tried after it, so failing only once is the same.
                break


def fingerprint(value):
    return [(name, a.dtype, a.shape, a.tobytes()) for name, a in flattened(value).items()]


def play(thing, calls):
    """Each call's result. One that depended on the rows that were lost may be refused."""
    results = []
    for call in calls:
        try:
            results.append(call.make(thing, call.rows))
        except (IndexError, RuntimeError, ValueError) as error:
            results.append(str(error))
    return results


def played(script, stop):
    thing = script.build()
    for call in script.calls[:stop]:
        call.make(thing, call.rows)
    return thing


def future(script, thing, start):
    """What the object holds now, what the rest of the script returns, and what it then holds."""
    return fingerprint([script.read(thing), play(thing, script.calls[start:]), script.read(thing)])


def reopened(script, thing, path):
    if not hasattr(thing, "__deepcopy__"):
        return pickle.loads(pickle.dumps(thing))
    thing.save(path)
    return ecore.load(path, **script.callbacks)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_failed_call_leaves_whole_rows_that_save_load_and_go_on(name, tmp_path, record_property):
    script, points = SCRIPTS[name], 0
    for number, call in enumerate(script.calls):
        twins = []
        for rows in range(call.rows + 1):
            twin = played(script, number)
            if rows:
                call.make(twin, rows)
            twins.append(future(script, twin, number))

        prepare = lambda number=number: played(script, number)  # noqa: E731
        for thing, raised in each_failure(prepare, lambda t, call=call: call.make(t, call.rows)):
            loaded = reopened(script, thing, tmp_path / "file")
            outcome = future(script, thing, number)
            place = f"call {number}, after {points} failures"
            assert outcome in (twins if raised else twins[-1:]), f"half a row is left: {place}"
            assert future(script, loaded, number) == outcome, f"the file differs: {place}"
            points += 1
    assert points > 0
    record_property("failure points", points)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in LARGE])
def test_building_saving_and_loading_fail_cleanly(name, tmp_path, record_property):
    script, path = SCRIPTS[name], tmp_path / "file"
    thing = played(script, max(1, len(script.calls) - 2))
    expected = fingerprint(script.read(thing))

    def copy(found):
        found.append(reopened(script, thing, path))

    points = 0
    for found, raised in each_failure(list, copy):
        assert raised or fingerprint(script.read(found[0])) == expected
        points += 1
    assert fingerprint(script.read(thing)) == expected
    assert points > 0
    record_property("failure points", points)
