"""A memory's extras. The models check which ones each entry keeps."""

import json
import pickle

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, Ragged, Text
from ecore._persistent import _restore
from ecore._persistent.state import CHUNK_BYTES, MemorySource, whole_copy
from tests.support.specimens import assert_identical, contents

CLASSES = pytest.mark.parametrize("cls", [ecore.EpisodicMemory, ecore.DifferentiableDictionary])
EXTRAS = {"user": Field((), "int8"), "said": {"text": Text(), "tokens": Ragged((), "int32")}}


def row(user):
    return {"user": user, "said": {"text": "é" * user, "tokens": [7] * user}}


def filled(cls=ecore.EpisodicMemory, count=4):
    memory, users = cls(9, 1, extras=EXTRAS), np.arange(count)
    return memory, memory.write(users[:, None], users, extras=list(map(row, range(count))))


@CLASSES
def test_results_have_the_handles_shape(cls):
    memory, handles = filled(cls)
    said = memory.get(handles.reshape(2, 2))["extras"]["said"]
    assert said["text"].tolist() == [["", "é"], ["éé", "ééé"]]
    assert said["tokens"].padded(3).sum(axis=2).tolist() == [[0, 7], [14, 21]]

    one = memory.get(memory.write([9], 0, extras=row(2)))["extras"]
    assert (type(one["user"]), type(one["said"]["text"])) == (np.int8, str)
    assert one["said"]["tokens"].values.tolist() == [7, 7]
    assert memory.get([])["extras"]["said"]["tokens"].lengths.shape == (0,)


def test_what_get_gives_can_be_written_and_set():
    (memory, handles), (other, others) = filled(), filled()
    grid = handles[::-1].reshape(2, 2)
    assert other.set_extras(others.reshape(2, 2), memory.get(grid)["extras"]) == 4
    entries = other.get(others[::-1])
    written = memory.write(entries["key"], 0, extras=entries["extras"], merge=False)
    assert_identical(memory.get(written)["extras"], memory.get(handles)["extras"])


def test_one_value_serves_all_handles_in_an_edit():
    memory, handles = filled()
    assert memory.set_extras([handles[1:3]], {"user": 9, "said": {"text": "ab\0"}}) == 2
    extras = memory.get(handles)["extras"]
    assert extras["user"].tolist() == [0, 9, 9, 3]
    assert extras["said"]["text"].tolist() == ["", "ab\0", "ab\0", "ééé"]
    assert extras["said"]["tokens"].lengths.tolist() == [0, 1, 2, 3]


def test_dotted_names_choose_parts():
    memory, handles = filled()
    part = memory.get(handles[1], fields=["extras.said.text", "value", "extras.user"])
    assert part == {"value": 1, "extras": {"said": {"text": "é"}, "user": 1}}
    for name in "extras.text", "extras_0":
        with pytest.raises(ValueError, match=r"fields must be among .*'extras\.said\.text'"):
            memory.get(handles, fields=name)
    memory.remove(handles[0])
    with pytest.raises(IndexError, match="stale"):
        memory.get(handles, fields="extras.said")


@CLASSES
def test_samples_of_graphs_and_sequences_are_taken_as_they_come(cls):
    spaces = pytest.importorskip("gymnasium").spaces
    digit = spaces.Discrete(9)
    declared = spaces.Dict(
        graph=spaces.Graph(digit, digit), pairs=spaces.Sequence(spaces.Tuple((digit, digit)))
    )
    lone = {"graph": spaces.GraphInstance(np.array([5]), None, None), "pairs": ()}
    linked = spaces.GraphInstance(np.array([1, 2]), np.array([3]), np.array([[0, 1]]))
    full = {"graph": linked, "pairs": ((1, 2), (3, 4))}
    memory = cls(9, 1, extras=declared)
    handles = [*memory.write([[0], [1]], 0, extras=[lone, full]), memory.write([2], 0, extras=full)]
    memory.set_extras(handles[2], {"graph": lone["graph"]})
    stored = memory.get(handles)["extras"]
    assert stored["graph"]["nodes"].padded().tolist() == [[5, 0], [1, 2], [5, 0]]
    assert stored["graph"]["edge_links"].lengths.tolist() == [0, 1, 0]
    assert stored["pairs"][1].padded().tolist() == [[0, 0], [2, 4], [2, 4]]


def test_extras_may_be_one_array_a_space_or_have_keys_left_out():
    spaces = pytest.importorskip("gymnasium").spaces
    for declared, given, expected in [
        (Text(), "\0a\0", "\0a\0"),
        (spaces.Dict(a=spaces.Discrete(5)), {"a": 3}, {"a": 3}),
        (({"a": Field(), "b": None},), [{"a": 1, "b": object()}], ({"a": 1},)),
        ({}, {}, {}),
    ]:
        memory = ecore.EpisodicMemory(9, 1, extras=declared)
        handle = memory.write([0], 0, extras=given)
        assert pickle.loads(pickle.dumps(memory)).get(handle)["extras"] == expected


@CLASSES
@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"a": Frames((2, 2))}, r"extras\['a'\] is Frames.*declare Field\(\(2, 2\), 'uint8'\)"),
        ((Field((), "bfloat16"),), r"extras\[0\] is a bfloat16 Field.*declare float32"),
        ({"a": str}, r"extras\['a'\] must be a Field"),
    ],
)
def test_what_a_memory_cannot_hold_is_refused_by_name(cls, declared, message):
    with pytest.raises(TypeError, match=message):
        cls(9, 1, extras=declared)


@CLASSES
@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        ({"user": 300}, ValueError, r"extras\['user'\] must fit int8"),
        ({"usr": 1}, ValueError, "row 1 of extras has the unknown key 'usr'"),
        ({"said": {"text": b"", "tokens": []}}, TypeError, r"\['text'\]\[1\] must be a str"),
        ({"said": {"text": "", "tokens": 5}}, ValueError, r"\['tokens'\]\[1\] must have shape"),
    ],
)
def test_bad_extras_are_refused_whole(cls, last, error, message):
    memory, handles = filled(cls)
    before, rows = contents(memory), [row(5), row(6) | last]
    with pytest.raises(error, match=message):
        memory.write([[7], [8]], 0, extras=rows)
    with pytest.raises(error, match=message):
        memory.set_extras(handles[:2], rows)
    assert_identical(contents(memory), before)


@CLASSES
def test_a_write_has_all_the_extras_that_were_declared_and_no_others(cls):
    memory, plain = cls(9, 1, extras=EXTRAS), cls(9, 1)
    with pytest.raises(ValueError, match="extras are required"):
        memory.write([0], 0)
    with pytest.raises(ValueError, match=r"extras lacks the keys \['said'\]"):
        memory.write([0], 0, extras={"user": 1})
    with pytest.raises(ValueError, match="extras must be None"):
        plain.write([0], 0, extras={"user": 1})
    with pytest.raises(ValueError, match="keeps no extras: build it with extras="):
        plain.set_extras([0], {"user": 1})
    assert len(memory) == len(plain) == 0


@pytest.mark.parametrize("how", ["evict", "merge", "remove", "set"])
def test_later_extras_take_the_room_of_those_that_went(how):
    memory = ecore.EpisodicMemory(20, 1, 2, update="replace", extras=(Text(), Ragged()))
    keys, sizes = np.arange(20)[:, None], []
    for turn in range(10):
        extras = [str(turn) * 4000] * 20, np.full((20, 1000), turn)
        if how == "set" and turn:
            memory.set_extras(memory.handles(), extras)
        elif how == "remove":  # The other table's entries can take the room too.
            memory.remove(memory.write(keys, 0, turn % 2, extras=extras))
        else:
            memory.write(keys, 0, 0, extras=extras, merge=how == "merge")
        sizes.append(memory.nbytes - memory._tables.nbytes)
    assert 160_000 < sizes[0] <= sizes[-1] < 1.25 * 160_000


@pytest.mark.parametrize("capacity", [None, 2, 30])
def test_a_file_holds_the_extras_at_any_capacity(capacity, tmp_path):
    memory, handles = filled(count=6)
    memory.set_extras(handles[2], {"said": {"tokens": np.arange(CHUNK_BYTES // 3)}})
    memory.remove(handles[1])
    memory.lookup([2])
    memory.save(tmp_path / "file")
    loaded = ecore.load(tmp_path / "file", capacity=capacity)
    expected = memory.get(memory.handles()[-(capacity or 9) :])
    assert_identical(loaded.get(loaded.handles()), expected)
    assert "'tokens': Ragged((), 'int32')" in repr(loaded)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("extras_0", np.zeros(3, np.int8), "must have shape"),
        ("extras_1_sizes", np.array([0, 1, 5, 6]), "utf-8"),
        ("extras_2_sizes", np.array([0, 5, 7, 12]), "cannot take 5 bytes"),
        ("extras_2_sizes", np.array([0, 4, 8, 16]), "do not add up"),
    ],
)
def test_impossible_extras_are_refused_at_loading(name, array, message):
    state = filled()[0]._state()
    arrays = {key: whole_copy(one) for key, one in state.arrays.items()} | {name: array}
    with pytest.raises(ecore.CheckpointError, match=message):
        _restore("EpisodicMemory", MemorySource(json.loads(json.dumps(state.config)), arrays), {})
