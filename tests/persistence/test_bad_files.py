"""A damaged, foreign, newer or impossible file raises CheckpointError, and never crashes."""

import contextlib
import functools
import io
import json
import pickle
import warnings
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ecore
from ecore._persistent.archive import write_archive
from ecore._persistent.state import MissingArgumentError, State, UnusableArgumentError
from tests.support.allocations import traced_memory
from tests.support.specimens import RESIZABLE, SPECIMENS, assert_identical, contents

many = settings(max_examples=3 * settings().max_examples)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("bad") / "file.ecore"


def archived(kind, state):
    file = io.BytesIO()
    write_archive(file, kind, state)
    return file.getvalue()


@functools.cache
def saved(name):
    thing = SPECIMENS[name].used()
    return archived(thing._kind, thing._state()), contents(thing)


def load(path, data, name="sum_tree", capacity=None):
    path.write_bytes(data)
    return ecore.load(path, capacity=capacity, **SPECIMENS[name].callbacks)


def with_header(data, **changes):
    """The file with other header fields, and right checksums."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
        new.writestr("header.json", json.dumps(json.loads(old.read("header.json")) | changes))
        for name in old.namelist()[1:]:
            new.writestr(name, old.read(name))
    return file.getvalue()


def test_every_truncation_is_named(path):
    data, _ = saved("sum_tree")
    for length in range(len(data)):
        with pytest.raises(ecore.CheckpointError, match="truncated"):
            load(path, data[:length])


def loads_identically_or_raises(path, name, position, bit):
    data, expected = saved(name)
    flipped = bytearray(data)
    flipped[position] ^= 1 << bit
    try:
        thing = load(path, flipped, name)
    except ecore.CheckpointError as error:
        return str(error)
    assert_identical(contents(thing), expected)
    return "harmless"


def test_a_flip_in_any_byte_is_caught_or_harmless(path):
    size = len(saved("sum_tree")[0])
    outcomes = [loads_identically_or_raises(path, "sum_tree", i, i % 8) for i in range(size)]
    assert sum("checksum" in outcome for outcome in outcomes) > size / 2


def test_a_flip_is_blamed_even_where_it_makes_a_value_impossible(path):
    tree = ecore.SumSegmentTree(400_000)
    tree[np.arange(400_000)] = 1
    data = bytearray(archived(tree._kind, tree._state()))
    data[data.index(np.float64(1).tobytes()) + 7] ^= 0x80
    with pytest.raises(ecore.CheckpointError, match=r"leaves\.npy is damaged: its checksum"):
        load(path, data)


def test_foreign_files_are_named(path):
    arrays = io.BytesIO()
    np.savez(arrays, leaves=np.ones(3))
    other = with_header(saved("sum_tree")[0], format="other")
    for data in (b"text", pickle.dumps(ecore.SumSegmentTree(2)), arrays.getvalue(), other):
        with pytest.raises(ecore.CheckpointError, match=r"file\.ecore: not an ecore file"):
            load(path, data)


def test_a_missing_file_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        ecore.load(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 99, "written_by": "9.1"}, "version 99 is newer .* upgrade to ecore 9.1"),
        ({"version": "1"}, "format version"),
        ({"kind": "Heap"}, "'Heap', which this version"),
        ({"config": {}}, "no 'capacity'"),
        ({"config": {"capacity": 2}}, r"index must be in \[0, 2\)"),
        ({"config": {"capacity": 10**17}}, "too large to open here: .* this machine has"),
        ({"arrays": {}}, "'leaves' is missing"),
        ({"arrays": []}, "malformed"),
        ({"arrays": {"leaves": ["|O", [20]]}}, "dtype"),
        ({"arrays": {"leaves": ["<f8", [10**12]]}}, "cannot hold"),
        ({"arrays": {"leaves": ["<f8", [10**12, 0]]}}, "cannot hold"),
        ({"arrays": {"leaves": ["<f8", [5, 10**12]]}}, "cannot hold"),
        ({"arrays": {"leaves": ["<f8", [19]]}}, "layout"),
    ],
)
def test_an_impossible_header_is_named(path, changes, cause):
    with pytest.raises(ecore.CheckpointError, match=cause):
        load(path, with_header(saved("sum_tree")[0], **changes))


@pytest.mark.parametrize("name", SPECIMENS)
@given(data=st.data())
def test_mutated_bytes_are_caught_or_harmless(path, name, data):
    position = data.draw(st.integers(0, len(saved(name)[0]) - 1))
    loads_identically_or_raises(path, name, position, data.draw(st.integers(0, 7)))


INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 7, 19, 20, 255, 2**16, 2**31 - 1, 2**32, 2**62]
FLOATS = [np.nan, np.inf, -np.inf, -1.0, 0.0, 1e-320, 0.5, 1e38, 1.7e308]


def mutate_array(array, rng):
    how = rng.integers(8)
    if how == 0 and array.ndim:
        return array[: rng.integers(len(array) + 1)]
    if how == 1 and array.ndim:
        return rng.permutation(array)
    array = array.copy()
    if array.size:
        pool = array.flat if how == 2 else FLOATS if array.dtype.kind == "f" else INTEGERS
        where = slice(None) if how == 3 else rng.integers(array.size)
        array.flat[where] = np.array(pool[rng.integers(len(pool))]).astype(array.dtype)
    return array


def mutate_config(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        key = list(value if isinstance(value, dict) else range(len(value)))[
            rng.integers(len(value))
        ]
        value[key] = mutate_config(value[key], rng)
        return value
    pool = [*INTEGERS, *FLOATS, None, True, False, "", [], {}]
    return pool[rng.integers(len(pool))]


@pytest.mark.parametrize("name", RESIZABLE)
def test_a_flip_among_the_rows_that_a_smaller_capacity_drops_is_caught(path, name):
    data, _ = saved(name)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        starts = [member.header_offset for member in archive.infolist()]
    for end in starts[1:]:  # A member's last byte lies just before the next one's header.
        flipped = bytearray(data)
        flipped[end - 1] ^= 1
        with pytest.raises(ecore.CheckpointError, match="damaged"):
            load(path, flipped, name, capacity=7)


@pytest.mark.parametrize("name", RESIZABLE)
@given(seed=st.integers(0, 2**32), capacity=st.sampled_from([3, 7, 50]))
def test_mutated_contents_are_refused_or_safe_at_another_capacity(path, name, seed, capacity):
    with contextlib.suppress(UnusableArgumentError):
        refused_or_safe_to_use(path, name, seed, capacity)


@pytest.mark.parametrize("name", SPECIMENS)
@many
@given(seed=st.integers(0, 2**32))
def test_mutated_contents_are_refused_or_safe_to_use(path, name, seed):
    refused_or_safe_to_use(path, name, seed)


def refused_or_safe_to_use(path, name, seed, capacity=None):
    """The checksums are right, so only the loader's own checks protect the native code."""
    rng = np.random.default_rng(seed)
    with np.load(io.BytesIO(saved(name)[0])) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header.json"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if arrays and rng.random() < 0.75:
            chosen = rng.choice(list(arrays))
            arrays[chosen] = mutate_array(arrays[chosen], rng)
        else:
            chosen = rng.choice(list(header["config"]))
            header["config"][chosen] = mutate_config(header["config"][chosen], rng)
        data = archived(header["kind"], State(header["config"], arrays))

        try:
            with traced_memory() as traced:
                thing = load(path, data, name, capacity)
        except (ecore.CheckpointError, ecore.BackendUnavailableError, MissingArgumentError):
            return
        finally:
            assert traced.peak < 20e6
        assert getattr(thing, "nbytes", 0) < 20e6

        if hasattr(thing, "reduce") and len(thing) > 2**16:
            return  # Our own random writes would fill gigabytes of this tree.

        # It may be another object now, which refuses our calls, but only with clear errors.
        for _ in range(15):
            with contextlib.suppress(ValueError, IndexError, TypeError, KeyError):
                SPECIMENS[name].step(thing, rng)
                contents(thing)
        thing.save(path)
