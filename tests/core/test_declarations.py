"""Text, Ragged and a Ragged's batches, apart from any buffer or memory."""

import pickle

import numpy as np
import pytest

from ecore import Ragged, Text
from ecore._fields.entries import as_entries

ROWS = Ragged.Rows(np.arange(1, 7).reshape(3, 2), np.array([[2, 0], [0, 1]]))


def test_padding_puts_zeros_after_each_arrays_rows():
    none = [[0, 0], [0, 0]]
    assert ROWS.padded().tolist() == [[[[1, 2], [3, 4]], none], [none, [[5, 6], [0, 0]]]]
    assert ROWS.padded(5).shape == (2, 2, 5, 2)
    assert Ragged.Rows(np.ones(2), np.array(2)).padded(3).tolist() == [1, 1, 0]
    assert Ragged.Rows(np.ones((0, 3)), np.zeros(0, int)).padded().shape == (0, 0, 3)
    with pytest.raises(ValueError, match="length must be at least 2"):
        ROWS.padded(1)


def test_they_pickle_under_their_public_names():
    for declared in (Text(), Ragged(3, "int8")):
        assert pickle.loads(pickle.dumps(declared)) == declared
    assert b"_fields" not in pickle.dumps((Text(), Ragged(), ROWS))


def test_a_row_must_take_some_bytes():
    with pytest.raises(ValueError, match="from 1 byte to 1 GiB"):
        Ragged((0, 3))


@pytest.mark.parametrize(
    ("declared", "value", "message"),
    [
        (Text(), "ab", "x must be a list of 2 items, got str"),
        (Text(), ["a", b"b"], r"x\[1\] must be a str, got bytes"),
        (Ragged(3), [[], np.ones(3)], r"x\[1\] must have shape \(any, 3\), got \(3,\)"),
        (Ragged((), "int8"), [[1], [300]], r"x\[1\]"),
        (Ragged(), [[], np.broadcast_to(0.0, 2**40)], r"x\[1\] must take at most 1 GiB"),
        (Ragged(), Ragged.Rows(np.ones(3), [1, 1]), "add up to the 3 rows"),
        (Ragged(), Ragged.Rows(np.ones(3), [4, -1]), "x.lengths must be at least 0"),
    ],
)
def test_a_refusal_names_the_entry_at_fault(declared, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        as_entries(declared, value, (2,), "x")
