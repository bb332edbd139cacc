"""The dictionary's gradients, steps, payloads and sampling."""

import copy
import math
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ecore

DIM = 4


@pytest.fixture
def dictionary():
    """Action 0 has more entries than k, action 1 has fewer, and action 2 has none."""
    rng = np.random.default_rng(0)
    memory = ecore.DifferentiableDictionary(50, DIM, 3, k=5, delta=0.1, seed=0)
    memory.write(rng.normal(size=(12, DIM)), rng.normal(size=12), [0] * 9 + [1] * 3)
    return memory


def test_gradients_equal_finite_differences(dictionary):
    rng = np.random.default_rng(1)
    queries, actions, upstream = rng.normal(size=(4, DIM)), [0, 0, 1, 2], rng.normal(size=4)
    gradients = dictionary.backward(dictionary.forward(queries, actions), upstream)

    def loss(size, on_queries, on_keys, on_values):
        moved = copy.deepcopy(dictionary)
        moved.apply_gradients(
            gradients.handles, -size * on_keys, -size * on_values, learning_rate=1
        )
        return moved.forward(queries + size * on_queries, actions).values @ upstream

    # A shared entry moves by the sum of its directions, so give each entry just one.
    _, entry = np.unique(gradients.handles, return_inverse=True)
    entry = entry.reshape(gradients.handles.shape)
    uses = np.bincount(entry.ravel())[entry]
    for wanted in np.eye(3):
        on_queries = wanted[0] * rng.normal(size=queries.shape)
        on_keys = wanted[1] * rng.normal(size=(entry.size, DIM))[entry]
        on_values = wanted[2] * rng.normal(size=entry.size)[entry]
        shares = on_queries, on_keys / uses[..., None], on_values / uses
        slope = (loss(1e-3, *shares) - loss(-1e-3, *shares)) / 2e-3
        predicted = (
            np.vdot(gradients.queries, on_queries)
            + np.vdot(gradients.keys, on_keys)
            + np.vdot(gradients.values, on_values)
        )
        assert abs(predicted) > 0.01
        assert slope == pytest.approx(predicted, rel=2e-3)


def test_one_query_gives_gradients_without_the_batch_axis(dictionary):
    batched = dictionary.backward(dictionary.forward(np.ones((1, DIM)), 0), [2])
    single = dictionary.backward(dictionary.forward(np.ones(DIM), 0), 2)
    for one, many in zip(single, batched, strict=True):
        assert_array_equal(one, many[0], strict=True)


def test_an_empty_table_reads_its_default_and_passes_no_gradient():
    dictionary = ecore.DifferentiableDictionary(5, 2, default=math.inf)
    forward = dictionary.forward([[1, 2]])
    gradients = dictionary.backward(forward, [1])
    assert forward.values.tolist() == [math.inf]
    assert not any(part.any() for part in (gradients.queries, gradients.keys, gradients.values))


def test_a_match_is_averaged_with_its_neighbours_like_any_key():
    dictionary = ecore.DifferentiableDictionary(5, 1, delta=1)
    dictionary.write([[0], [1], [0]], [0, 4, 10])
    assert dictionary.lookup([0]) == 1
    assert dictionary.estimate([0]) == dictionary.forward([0]).values == 2


def test_a_moved_key_is_searchable_at_once(backend):
    dictionary = ecore.DifferentiableDictionary(5, 1, k=1, backend=backend)
    first, second = dictionary.write([[0], [10]], [1, 2])
    assert dictionary.query([1]).handles == first
    assert dictionary.apply_gradients([first, first], [[-15], [-5]], learning_rate=1) == 2
    assert dictionary.query([1]).handles == second
    assert_array_equal(dictionary.lookup([[20], [0]]), [1, math.nan])


@pytest.mark.parametrize(
    ("message", "on_key", "on_value"),
    [
        ("key_gradients must be finite", math.nan, 0),
        ("value_gradients must be finite", 0, math.inf),
        ("keep keys within", 1e17, 0),
        ("keep keys within", 1e308, 0),
        ("keep values finite", 0, 1e308),
    ],
)
def test_a_step_that_would_poison_one_entry_changes_none(dictionary, message, on_key, on_value):
    handles = dictionary.handles()
    before = dictionary.get(handles)
    on_keys, on_values = np.ones((12, DIM)), np.ones(12)
    on_keys[-1, 0], on_values[-1] = on_key, on_value
    with pytest.raises(ValueError, match=message):
        dictionary.apply_gradients(handles, on_keys, on_values, learning_rate=10)
    np.testing.assert_equal(dictionary.get(handles), before)


def test_misshapen_gradients_are_refused(dictionary):
    forward = dictionary.forward(np.ones((2, DIM)), 0)
    with pytest.raises(ValueError, match=r"value_gradients must have shape \(2,\)"):
        dictionary.backward(forward, [1, 2, 3])
    with pytest.raises(ValueError, match=r"key_gradients must have shape \(2, 5, 4\)"):
        dictionary.apply_gradients(forward.neighbors.handles, np.ones((5, 2, 4)), learning_rate=1)


def test_payloads_come_back_as_written_and_are_checked():
    dictionary = ecore.DifferentiableDictionary(5, 1, k=2, payload_shape=(2, 3), payload_dtype="u1")
    frame = np.arange(6).reshape(2, 3)
    handle = dictionary.write([0], 1, payloads=frame)
    assert_array_equal(dictionary.get(handle)["payload"], frame.astype("u1"), strict=True)
    assert_array_equal(dictionary.query([5]).payloads, [frame, 0 * frame])
    for payloads in None, frame.T, frame + 300:
        with pytest.raises(ValueError, match="payloads"):
            dictionary.write([1], 1, payloads=payloads)
    assert len(dictionary) == 1
    with pytest.raises(ValueError, match="payloads must be None"):
        ecore.DifferentiableDictionary(5, 1).write([0], 1, payloads=1)
    with pytest.raises(TypeError, match="payload_dtype"):
        ecore.DifferentiableDictionary(5, 1, payload_dtype=object)


@pytest.mark.parametrize(
    ("balanced", "shares"), [(False, [1 / 12] * 12), (True, [1 / 18] * 9 + [1 / 6] * 3)]
)
def test_keys_are_sampled_evenly(dictionary, balanced, shares):
    stored = dictionary.get(dictionary.handles())["key"]
    drawn = dictionary.sample_keys(12_000, balanced=balanced)
    counts = (drawn[:, None] == stored).all(axis=-1).sum(axis=0)
    expected = 12_000 * np.array(shares)
    assert counts.sum() == 12_000
    assert ((counts - expected) ** 2 / expected).sum() < 31.3  # χ², 11 degrees, p = 0.001


def test_the_kernels_scale_equals_the_mean_over_all_pairs(dictionary):
    keys = copy.deepcopy(dictionary).sample_keys(40).astype(float)
    total = ((keys[:, None] - keys) ** 2).sum()
    assert_allclose(dictionary.kernel_scale(40), -0.5 / (total / (40 * 39)))


def test_sampling_needs_keys_and_a_scale_needs_their_spread():
    dictionary = ecore.DifferentiableDictionary(5, 1)
    with pytest.raises(ValueError, match="empty"):
        dictionary.sample_keys(1)
    dictionary.write([3], 0)
    assert dictionary.kernel_scale(5) == -math.inf
    with pytest.raises(ValueError, match="count must be at least 2"):
        dictionary.kernel_scale(1)
    with pytest.raises(ValueError, match="lower the count"):
        dictionary.sample_keys(10**15)


def test_gradients_that_overflow_are_refused():
    memory = ecore.DifferentiableDictionary(4, 1, k=2)
    memory.write([[0], [1]], [1e308, -1e308])
    with pytest.raises(ValueError, match="overflow"):
        memory.backward(memory.forward([0]), 1)


def test_a_signal_handler_never_sees_half_a_gradient_step():
    count = 300_000
    memory = ecore.DifferentiableDictionary(count, 1, backend="numpy")
    handles = memory.write(np.arange(count)[:, None], np.zeros(count))
    gaps = []

    def compare_first_and_last(*_):
        gaps.append(np.ptp(memory.get(handles[[0, -1]])["value"]))

    previous = signal.signal(signal.SIGALRM, compare_first_and_last)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        for _ in range(8):
            memory.apply_gradients(handles, np.ones((count, 1)), np.ones(count), learning_rate=1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert set(gaps) == {0}
