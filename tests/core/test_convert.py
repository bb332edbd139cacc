"""Arrays as users have them work like clean ones, and a cast never changes meaning."""

import itertools
import math

import numpy as np
import pytest

import ecore
import ecore.compat
from ecore._core.checks import as_flag, as_float, as_int
from ecore._core.convert import as_array, as_column, as_indices, as_keys, as_shaped, require_finite

CLEAN = np.arange(6, dtype=np.float32).reshape(2, 3)


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "given",
    [
        CLEAN.tolist(),
        list(CLEAN),
        CLEAN.astype(np.float64),
        CLEAN.astype(np.float16),
        CLEAN.astype(np.int64),
        CLEAN.astype(">f4"),
        CLEAN.astype(object),
        np.asfortranarray(CLEAN),
        np.repeat(CLEAN, 2, axis=1)[:, ::2],
        misaligned(CLEAN),
        CLEAN[:, None],
        CLEAN[None],
        CLEAN[..., None],
    ],
)
def test_untidy_arrays_become_clean(given):
    keys, single = as_keys(given, 3, "keys")
    assert not single
    assert keys.flags.c_contiguous
    assert keys.flags.aligned
    np.testing.assert_array_equal(keys, CLEAN, strict=True)


@pytest.mark.heavy
def test_tensors_are_detached():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(CLEAN, requires_grad=True)
    for given in (tensor, tensor.bfloat16(), tensor.T.contiguous().T, list(tensor)):
        np.testing.assert_array_equal(as_keys(given, 3, "keys")[0], CLEAN, strict=True)
    assert as_float(tensor[0, 1], "x") == as_int(torch.tensor([1]), "x") == 1


def test_one_key_and_no_keys():
    assert [(k.shape, one) for k, one in (as_keys(x, 3, "keys") for x in ([1, 2, 3], []))] == [
        ((1, 3), True),
        ((0, 3), False),
    ]


@pytest.mark.parametrize("shape", [(), (2,), (6,), (3, 2), (2, 2, 3)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match=r"keys must have shape \(3,\) or \(m, 3\)"):
        as_keys(np.zeros(shape), 3, "keys")
    with pytest.raises(ValueError, match=r"obs must have shape \(2, 3\)"):
        as_shaped(np.zeros(shape), CLEAN.dtype, (2, 3), "obs")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.5, "uint8"),
        (300, "uint8"),
        (-1, "uint8"),
        (-1, "uint64"),
        (2**63, "int64"),
        (2.0**63, "int64"),
        (2**70, "int64"),
        (np.uint8(200), "int8"),
        (np.nan, "int32"),
        (np.inf, "int32"),
        (2, "bool"),
        (0.5, "bool"),
        (np.nan, "bool"),
        (1e300, "float32"),
        (70_000, "float16"),
    ],
)
def test_a_cast_that_changes_meaning_is_refused(value, dtype):
    with pytest.raises(ValueError, match="x must fit"):
        as_array([value], np.dtype(dtype), "x")


@pytest.mark.parametrize(
    ("value", "dtype"), [(255.0, "uint8"), (1, "bool"), (0.1, "float32"), (np.inf, "float32")]
)
def test_a_faithful_cast_is_made(value, dtype):
    expected = np.array(value, dtype)
    np.testing.assert_array_equal(as_array(value, expected.dtype, "x"), expected, strict=True)


@pytest.mark.parametrize("value", [None, "1", [1, None], {"a": 1}, 1j, [[1], [1, 2]]])
def test_what_is_not_numbers_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="x must"):
        as_array(value, CLEAN.dtype, "x")


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_non_finite_values_are_found(bad, dtype):
    with pytest.raises(ValueError, match="x must be finite"):
        require_finite(np.array([*range(40), bad], dtype), "x")


def test_keys_are_limited():
    assert as_keys([1e17, -1e17], 2, "keys")[1]
    with pytest.raises(ValueError, match="within ±1e17"):
        as_keys([0, -2e17], 2, "keys")


def test_only_a_scalar_is_broadcast_and_only_on_request():
    flags = np.dtype(bool)
    assert as_column(1, flags, 3, "done", True).tolist() == [True] * 3
    for value, broadcast in ((1, False), ([1], True)):
        with pytest.raises(ValueError, match=r"done must have shape \(3,\)"):
            as_column(value, flags, 3, "done", broadcast)


def test_indices_are_in_range_and_never_a_mask():
    for bad in (-1, [0, 5]):
        with pytest.raises(IndexError, match=r"slots must be in \[0, 5\)"):
            as_indices(bad, 5, "slots")
    with pytest.raises(TypeError, match="booleans"):
        as_indices([True, False], 5, "slots")


def test_options_become_plain_values():
    values = as_int(1e6, "n"), as_int(np.int8(3), "n"), as_float(np.float32(2), "x")
    assert [(type(v), v) for v in values] == [(int, 1_000_000), (int, 3), (float, 2.0)]
    assert as_flag(np.True_, "f") is as_flag(1, "f") is True


@pytest.mark.parametrize("bad", [True, "3", None, np.nan, np.inf, -1, 10**400, [1, 2]])
@pytest.mark.parametrize("check", [as_int, as_float])
def test_bad_options_are_named(check, bad):
    with pytest.raises((TypeError, ValueError), match="size must"):
        check(bad, "size", 0)


DTYPES = ["bool", *(kind + size for kind in "iuf" for size in "1248" if kind + size != "f1")]
EDGES = sorted(
    {
        sign * (2**power + step)
        for sign in (1, -1)
        for power in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
        for step in (-1, 0, 1, 2)
    }
)


def samples(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind != "f":
        return np.array(
            [n for n in EDGES if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max], dtype
        )
    odd = [0.5, -0.0, 0.1, 1e-7, 1e-42, 65519.9, 65520, 1e39, math.inf, -math.inf, math.nan]
    with np.errstate(all="ignore"):
        return np.array([*map(float, EDGES), *odd]).astype(dtype)


def test_every_pair_of_dtypes_casts_as_numpy_does_or_refuses_a_change():
    for source, target in itertools.product([*DTYPES, "longdouble", ">i4", ">f8"], DTYPES):
        source, target = np.dtype(source), np.dtype(target)
        given, kept = samples(source), []
        with np.errstate(all="ignore"):
            expected = given.astype(target)
        for i, (old, new) in enumerate(zip(given, expected.tolist(), strict=True)):
            old = float(old) if source.kind == "f" else int(old)
            rounds = source.kind == target.kind == "f" and math.isinf(new) == math.isinf(old)
            if rounds or old == new:
                kept.append(i)
                continue
            with pytest.raises(ValueError, match=f"x must fit {target} .* at index 37"):
                as_array(np.insert(np.zeros(70, source), 37, given[i]), target, "x")
        with np.errstate(all="raise"):
            result = as_array(given[kept].repeat(2)[::2], target, "x")
        np.testing.assert_array_equal(result, expected[kept], strict=True)


def test_float16_has_numpys_bits():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = np.sort(halves[np.isfinite(halves)])
    wide = as_array(halves, np.dtype(np.float64), "x")
    assert wide.tobytes() == halves.astype(np.float64).tobytes()
    ties = (wide[1:] + wide[:-1]) / 2
    for given in wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf):
        assert as_array(given, halves.dtype, "x").tobytes() == given.astype(np.float16).tobytes()


@pytest.mark.parametrize(
    ("dtype", "n"), [("float16", 2**11 + 1), ("float32", 2**24 + 1), ("float64", 2**53 + 1)]
)
def test_an_integer_is_never_rounded_however_it_comes(dtype, n):
    forms = [n, -n, np.int64(n), [n], [0.5, n], ([0.5], np.array([n])), [np.array(n), 0.5]]
    for given in *forms, np.array([0.5, n], object), {0: 0.5, 1: n}.values():
        with pytest.raises(ValueError, match=f"got -?{n}.*convert it to a float first"):
            as_array(given, np.dtype(dtype), "x")
    assert as_array([float(n), n + 1, 0.5], np.dtype(dtype), "x").tolist() == [n - 1, n + 1, 0.5]


def test_integers_that_numpy_would_stack_as_floats_are_not_rounded():
    for given, dtype in ([2**53 + 1, 1.0], "int64"), ([2**63 + 1, -1], "float64"):
        with pytest.raises(ValueError, match=f"got {given[0]} at index 0"):
            as_array(given, np.dtype(dtype), "x")


def test_no_key_value_payload_or_leaf_rounds_an_integer():
    memory, tree = ecore.EpisodicMemory(10, 1, payload_shape=()), ecore.SumSegmentTree(2)
    for call in (
        lambda: memory.write([[2**24], [2**24 + 1]], [1, 2], payloads=[0, 0]),
        lambda: memory.write([0], 2**53 + 1, payloads=0),
        lambda: memory.write([0], 0, payloads=2**24 + 1),
        lambda: tree.__setitem__(0, 2**53 + 1),
        lambda: ecore.compat.LRU_KNN(2, 1, "game").add([0], 2**53 + 1),
    ):
        with pytest.raises(ValueError, match="This integer would be rounded"):
            call()
    assert len(memory) == tree.sum() == 0


def test_sets_ranges_and_views_stand_for_handles_ids_and_indices():
    for form in set, frozenset, lambda ns: dict.fromkeys(ns).keys(), lambda ns: range(len(ns)):
        memory, tree = ecore.EpisodicMemory(9, 1), ecore.SumSegmentTree(9)
        handles = memory.write([[0], [1], [2]], {0: 5, 1: 6, 2: 7}.values(), ids=form([0, 1, 2]))
        assert memory.get(form(handles.tolist()))["id"].tolist() == [0, 1, 2]
        assert memory.query([2], k=1, among=form([0, 1])).values == 6
        assert (memory.remove(form([])), memory.remove(form([0, 1]))) == (0, 2)
        tree[form([0, 1, 2])] = 1
        assert tree.sum() == 3
    with pytest.raises(TypeError, match="x must hold real numbers, got set"):
        as_array({1, 2}, np.dtype(np.int64), "x")  # Its order would be an accident.
