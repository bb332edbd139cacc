"""Edits in place, chosen fields, calls by id alone, and one value for many rows, at their edges."""

import numpy as np
import pytest

import ecore

CLASSES = pytest.mark.parametrize("cls", [ecore.EpisodicMemory, ecore.DifferentiableDictionary])


@CLASSES
def test_ids_alone_find_entries(cls):
    memory = cls(9, 1, 2)
    assert memory.find(ids=[4], actions=0).tolist() == [-1]
    handles = memory.write([[0], [1]], [5, 6], [0, 1], ids=[4, 4])
    assert memory.find(ids=4, actions=1) == handles[1]
    assert np.shape(memory.lookup(ids=4, actions=0)) == ()
    np.testing.assert_array_equal(memory.lookup(ids=[4, 4, 7], actions=[1, 0, 0]), [6, 5, np.nan])
    assert (memory.find(ids=range(3000), actions=0) >= 0).sum() == 1
    with pytest.raises(TypeError, match="keys or ids are required"):
        memory.find(actions=0)
    with pytest.raises(TypeError, match="keys must hold real numbers"):
        memory.write(None, 0, 0, ids=4)


@CLASSES
def test_ids_alone_are_refused_where_none_were_written(cls):
    memory = cls(9, 1)
    memory.write([0], 1)
    with pytest.raises(ValueError, match="written without ids"):
        memory.lookup(ids=[0])


@CLASSES
def test_get_copies_only_the_fields_that_are_named(cls):
    memory = cls(9, 1, payload_dtype=str)
    assert memory.get([], fields="id")["id"].shape == (0,)
    handle = memory.write([3], 5, payloads="note")
    assert memory.get(handle, fields="payload") == {"payload": "note"}
    for fields in "id", ["value", "values"], 3:
        with pytest.raises(ValueError, match="fields must be among 'key', 'action', 'value'"):
            memory.get(handle, fields=fields)
    with pytest.raises(IndexError):
        memory.get(handle + 1, fields="count")


@CLASSES
@pytest.mark.parametrize(("dtype", "good", "bad"), [(bytes, b"a\0", "b"), ("uint8", 1, 300)])
def test_a_refused_edit_changes_nothing(cls, dtype, good, bad):
    memory = cls(9, 1, payload_dtype=dtype)
    handles = memory.write([[0], [1]], 0, payloads=[good, good])
    for call in (
        lambda: memory.set_payloads(handles, [good * 2, bad]),
        lambda: memory.set_payloads(handles, [good * 2]),
        lambda: memory.set_keys(handles, [[5], [np.nan]]),
        lambda: memory.set_keys(handles, [5]),
    ):
        with pytest.raises((TypeError, ValueError), match=r"(payloads|keys) must"):
            call()
    entries = memory.get(handles)
    assert (entries["key"].tolist(), entries["payload"].tolist()) == ([[0], [1]], [good, good])
    assert memory.set_payloads(handles[0], good * 2) == 1
    assert memory.get(handles[0])["payload"] == good * 2
    with pytest.raises(ValueError, match="keeps no payloads: build it with payload_dtype="):
        cls(9, 1).set_payloads([0], [good])


def test_one_value_serves_many_rows():
    keys = np.arange(16)[:, None]
    memory, dictionary = ecore.EpisodicMemory(16, 1), ecore.DifferentiableDictionary(16, 1)
    counts, graph = ecore.CountBasedMemory(16, 1), ecore.GraphMemory(16, 1, 1)
    handles = memory.write(keys, 2.5)
    assert memory.set_values(handles[:4].reshape(2, 2), 7) == 4
    assert memory.lookup(keys).tolist() == [7] * 4 + [2.5] * 12
    dictionary.apply_gradients(dictionary.write(keys, 3), None, 1, learning_rate=1)
    assert dictionary.lookup(keys).tolist() == [2] * 16
    assert np.allclose(dictionary.backward(dictionary.forward(keys), 1).values.sum(axis=1), 1)
    counts.write(keys[:2], 1, 2)
    counts.write_episode(keys[2:4], 1, gamma=1, bonuses=0)
    assert counts.lookup(keys[:4]).values.tolist() == [3, 3, 2, 1]
    graph.add(keys, 0, 4.0, keys, True)
    assert (graph.lookup(keys) == 4).all()


@pytest.mark.parametrize(("dtype", "payload"), [("uint8", 7), (bytes, b"7")])
def test_the_forward_pass_leaves_payloads_out(dtype, payload):
    dictionary = ecore.DifferentiableDictionary(9, 1, k=2, payload_dtype=dtype)
    dictionary.write([0], 1, payloads=payload)
    assert dictionary.forward([[0]]).neighbors.payloads is None
    assert dictionary.query([0]).payloads[0] == payload
