"""Payloads of numbers, bytes and text. The models check which one each entry keeps."""

import pickle

import numpy as np
import pytest

import ecore
from ecore._persistent.state import CHUNK_BYTES
from tests.support.specimens import assert_identical, contents

CLASSES = pytest.mark.parametrize("cls", [ecore.EpisodicMemory, ecore.DifferentiableDictionary])


def test_only_a_write_that_raises_the_value_replaces_an_episodic_payload():
    kept = {}
    for cls in ecore.EpisodicMemory, ecore.DifferentiableDictionary:
        memory = cls(4, 1, update="max", payload_dtype=str)
        handles = memory.write([[0]] * 4, [1, 2, 2, 0], payloads=["first", "best", "tie", "worse"])
        kept[cls] = memory.get(handles[0])["payload"]
    assert kept == {ecore.EpisodicMemory: "best", ecore.DifferentiableDictionary: "worse"}


@CLASSES
def test_bytes_are_copied_from_any_container_and_come_back_as_objects(cls):
    memory, mutable = cls(9, 1, payload_dtype="bytes"), bytearray(b"a\0")
    handles = memory.write(
        [[0], [1], [2]], [0] * 3, payloads=(mutable, memoryview(b"b-c")[::2], b"")
    )
    mutable[0] = 0
    single = memory.write([3], 0, payloads=b"\0one\0")
    memory.write([[4], [5]], [0, 0], payloads=np.array([b"d", b"ef"], object))
    assert memory.get(single)["payload"] == b"\0one\0"
    assert memory.get([handles[:2], handles[1:]])["payload"].tolist() == [
        [b"a\0", b"bc"],
        [b"bc", b""],
    ]
    found = memory.query([5], k=3, radius=1).payloads
    assert (found.dtype, found.tolist()) == (object, [b"ef", b"d", b""])


def test_an_array_gives_its_items_and_not_what_iterating_over_it_gives():
    class Frame:
        """As in pandas, iterating gives the names of the columns."""

        def __init__(self, **columns):
            self.columns = columns

        def __iter__(self):
            return iter(self.columns)

        def __array__(self, dtype=None, copy=None):
            return np.array([*self.columns.values()], object).T

    memory = ecore.EpisodicMemory(9, 1, payload_dtype=str)
    for texts in ["a\0"], ["\0b", "\ud83d\ude00"]:
        keys = np.arange(len(texts))[:, None]
        handles = memory.write(keys, keys, payloads=Frame(text=texts), merge=False)
        assert memory.get(handles)["payload"].tolist() == texts
    with pytest.raises(ValueError, match=r"got object of shape \(2, 2\)"):
        memory.write([[5], [6]], [0, 0], payloads=Frame(x=["a", "b"], y=["c", "d"]))
    assert len(memory) == 3


def test_trailing_zeros_survive_in_the_arrays_that_the_manual_advises():
    memory, snapshots = ecore.EpisodicMemory(9, 1, payload_dtype=bytes), [b"a\0", b"\0\0"]
    for payloads in np.array(snapshots, object), np.array(snapshots, "V2"):
        handles = memory.write([[0], [1]], [0, 0], payloads=payloads, merge=False)
        assert memory.get(handles)["payload"].tolist() == snapshots


@CLASSES
@pytest.mark.parametrize(
    ("kind", "payloads", "error", "message"),
    [
        (bytes, None, ValueError, "payloads are required: bytes"),
        (bytes, [b"a", "b"], TypeError, "one bytes object for each key, got str at index 1"),
        (bytes, [b"a", 5], TypeError, "got int at index 1"),
        (bytes, b"ab", ValueError, "2 in all, got 1"),
        (bytes, {b"a", b"b"}, TypeError, "got set"),
        (str, ["a", b"b"], TypeError, "one str object for each key, got bytes at index 1"),
        (str, "ab", ValueError, "2 in all, got 1"),
        (str, ["a", "b", "c"], ValueError, "2 in all, got 3"),
        (str, np.array([["a", "b"], ["c", "d"]], object), ValueError, r"of shape \(2, 2\)"),
        (bytes, np.array([b"ab\0\0", b"abcd"]), TypeError, "trailing zeros: pass .* in a list"),
        (str, np.array(["a\0", "bc"]), TypeError, "trailing zeros: pass .* in a list"),
        (bytes, np.zeros((2, 3), np.uint8), ValueError, r"got uint8 of shape \(2, 3\)"),
        (str, np.ma.array(["a", "b"], object, mask=[0, 1]), TypeError, "got NoneType at index 1"),
        (str, np.float32(1), TypeError, "one str object for each key, got float"),
        ("uint8", [1, 300], ValueError, "payloads must fit uint8"),
        (None, [1, 2], ValueError, "payloads must be None"),
    ],
)
def test_bad_payloads_are_refused_whole(cls, kind, payloads, error, message):
    memory = cls(9, 1, payload_dtype=kind)
    with pytest.raises(error, match=message):
        memory.write([[0], [1]], [0, 0], payloads=payloads)
    assert len(memory) == 0


@CLASSES
def test_payloads_of_any_length_take_no_shape_and_objects_are_refused(cls):
    with pytest.raises(ValueError, match="payload_shape must be None with payload_dtype=bytes"):
        cls(9, 1, payload_shape=(3,), payload_dtype=bytes)
    for dtype in object, "S5":
        with pytest.raises(TypeError, match=r"payload_dtype must be.*may also be bytes or str"):
            cls(9, 1, payload_dtype=dtype)


def test_nbytes_follows_the_payloads_and_stays_flat_under_churn():
    rng = np.random.default_rng(0)
    memory, empty = (ecore.EpisodicMemory(50, 1, payload_dtype=bytes) for _ in range(2))
    most = 0
    for _ in range(60):
        keys, values = rng.integers(150, size=(40, 1)), rng.random(40)
        memory.write(keys, values, payloads=[bytes(n) for n in rng.integers(9000, size=40)])
        empty.write(keys, values, payloads=[b""] * 40)
        most = max(most, sum(map(len, memory.get(memory.handles())["payload"])))
        assert 0 < most <= memory.nbytes - empty.nbytes <= 1.5 * most + 20_000
        for one in memory, empty:
            one.remove(one.handles()[::7])
    memory.clear()
    empty.clear()
    assert memory.nbytes == empty.nbytes


@pytest.mark.parametrize("capacity", [None, 4, 30])
def test_payloads_longer_and_shorter_than_a_chunk_are_saved_as_plain_arrays(capacity, tmp_path):
    rng = np.random.default_rng(0)
    sizes = [0, 5, CHUNK_BYTES * 5 // 2, 0, CHUNK_BYTES // 2, CHUNK_BYTES, 3, 0]
    memory = ecore.EpisodicMemory(9, 1, payload_dtype=bytes)
    handles = memory.write(
        np.arange(8)[:, None], np.zeros(8), payloads=[rng.bytes(n) for n in sizes]
    )
    memory.remove(handles[1])
    memory.lookup([2])
    pickle.loads(pickle.dumps(memory)).save(tmp_path / "file")
    with np.load(tmp_path / "file", allow_pickle=False) as saved:
        assert saved["payload_sizes"].tolist() == sizes[:1] + sizes[2:]
        assert saved["payload_bytes"].dtype == np.uint8
    loaded = ecore.load(tmp_path / "file", **({"capacity": capacity} if capacity else {}))
    expected = memory.get(memory.handles()[-(capacity or 9) :])["payload"]
    assert loaded.get(loaded.handles())["payload"].tolist() == expected.tolist()


def test_a_memory_with_no_bytes_to_save_reopens():
    memory = ecore.EpisodicMemory(9, 1, payload_dtype=str)
    for _ in range(2):
        assert_identical(contents(pickle.loads(pickle.dumps(memory))), contents(memory))
        memory.write([0], 0, payloads="")
