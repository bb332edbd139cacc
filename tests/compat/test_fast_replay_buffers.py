"""FastReplayBuffer and FiGARReplayBuffer, against a list of every step."""

import pickle

import numpy as np
import pytest

from ecore.compat import FastReplayBuffer, FiGARReplayBuffer

SIZE, N = 9, 4
MAKERS = {
    "visual": lambda data=None: FastReplayBuffer(SIZE, data, True, 2, 3, seed=0),
    "plain": lambda data=None: FastReplayBuffer(SIZE, data, visual_data=False, seed=0),
    "figar": lambda data=None: FiGARReplayBuffer(SIZE, data, seed=0),
}


def random_steps(rng, count):
    shapes = {"obs": (count, 3), "nobs": (count, 3), "act": (count, 2), "rew": count}
    data = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
    data["don"] = (rng.random(count) < 0.1).astype(np.float32)
    data["first"] = rng.random(count) < 0.2
    data["ims"] = rng.integers(256, size=(count, 5, 5, 9), dtype=np.uint8)
    data["reps"] = rng.integers(1, 9, size=count, dtype=np.int32)
    return data


def expected_row(steps, start, kind):
    """Every key that any method gives for this start."""
    window = [steps[start]]
    for step in steps[start + 1 : start + N]:
        if step["first"] or window[-1]["don"]:
            break
        window.append(step)

    def padded(values):
        return np.array(values + [np.zeros_like(values[0])] * (N - len(values)))

    row = {key: window[0][key] for key in ("obs", "nobs", "act", "rew", "don")}
    row.update(done=row["don"], mask=padded([np.float32(1)] * len(window)))
    plurals = {"nobses": "nobs", "acts": "act", "rews": "rew", "dones": "don"}
    if kind == "figar":
        plurals["reps"] = "reps"
    row.update({plural: padded([step[key] for step in window]) for plural, key in plurals.items()})
    if kind == "visual":
        row.update(ims=window[0]["ims"][..., :6], nims=window[0]["ims"][..., 3:])
        row["nimses"] = padded([step["ims"][..., 3:] for step in window])
    return row


def assert_batch(batch, rows, keys):
    assert set(batch) == set(keys.split()) & set(rows[0])
    for key, array in batch.items():
        np.testing.assert_array_equal(array, np.array([row[key] for row in rows]), strict=True)


@pytest.mark.parametrize("kind", MAKERS)
def test_agrees_with_a_slow_model(kind):
    rng, buffer, steps = np.random.default_rng(0), MAKERS[kind](), []
    for count in [1, *rng.integers(1, 5, size=25), 2 * SIZE + 1, 1]:
        data = random_steps(rng, count)
        steps += [{key: array[i] for key, array in data.items()} for i in range(count)]
        if count == 1:
            buffer.add_frame(steps[-1])
        else:
            buffer.add({**data, "n": count})
        if rng.random() < 0.3:
            buffer = pickle.loads(pickle.dumps(buffer))
        assert (buffer.index, buffer.full) == (len(steps) % SIZE, len(steps) >= SIZE)

        starts = rng.permutation(range(max(0, len(steps) - SIZE), len(steps)))
        rows, at = [expected_row(steps, start, kind) for start in starts], starts % SIZE
        singles = [{**row, "reps": row["reps"][0]} if "reps" in row else row for row in rows]
        single_keys, action_keys = "obs nobs act rew don reps", "acts mask reps"
        window_keys = "obs nobses acts rews dones mask ims nimses reps"
        assert_batch(buffer.gather_indices(at), singles, single_keys)
        assert_batch(buffer.gather_n_steps_indices(at, N), rows, window_keys)
        assert_batch(buffer.gather_n_steps_actions(at, N), rows, action_keys)
        batch = buffer.gather_n_steps_indices_for_representations(at, N)
        assert_batch(batch, rows, "obs nobs act acts rew done ims nims nimses mask reps")

        for batch, known, keys in [
            (buffer.get_random_batch(5), singles, single_keys),
            (buffer.get_n_steps_random_batch(5, N), rows, window_keys),
            (buffer.get_n_steps_random_actions_batch(5, N), rows, action_keys),
        ]:
            by_action = {row["act"].tobytes(): row for row in known}
            actions = batch["act"] if "act" in batch else batch["acts"][:, 0]
            assert_batch(batch, [by_action[action.tobytes()] for action in actions], keys)


def test_every_row_of_a_batch_gets_its_own_mask():
    buffer, data = MAKERS["plain"](), random_steps(np.random.default_rng(0), 4)
    buffer.add({**data, "n": 4, "first": [1, 0, 1, 0], "don": np.zeros(4)})
    masks = buffer.gather_n_steps_actions([0, 0, 1], 4)["mask"]
    assert masks.tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]]


def test_initial_data_fixes_the_shapes_and_is_not_stored():
    data = {**random_steps(np.random.default_rng(0), 2), "n": 2}
    buffer = MAKERS["visual"](data)
    assert (len(buffer), buffer.index) == (0, 0)
    with pytest.raises(ValueError, match="obs"):
        buffer.add({**data, "obs": np.zeros((2, 7))})
    buffer.add(data)
    assert len(buffer) == 2


@pytest.mark.parametrize("scalar", [(), (1,)])
def test_initial_data_may_be_one_step_with_no_leading_axis(scalar):
    step = {"obs": np.ones(5), "nobs": np.ones(5), "act": np.ones(2)}
    step |= dict.fromkeys(("rew", "don", "first"), np.zeros(scalar))
    buffer = MAKERS["plain"](step)
    buffer.add_frame(step)
    assert buffer.get_random_batch(3)["obs"].shape == (3, 5)


def assert_same_steps(buffer, other):
    assert len(buffer) == len(other) > 0
    got, expected = (each.gather_n_steps_indices(range(len(other)), N) for each in (buffer, other))
    assert got.keys() == expected.keys()
    for key in expected:
        np.testing.assert_array_equal(got[key], expected[key], strict=True)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_field_of_one_step_serves_every_row(kind):
    rng, buffer, spelled_out = np.random.default_rng(0), MAKERS[kind](), MAKERS[kind]()
    for number, count in enumerate([3, *rng.integers(1, 6, size=40)]):
        data, short = random_steps(rng, count), {}
        # Before the shapes are fixed, only numbers can go without the axis.
        for key in data if number else ("rew", "don", "first", "reps"):
            if not number or rng.random() < 0.5:
                data[key][:] = data[key][0]
                short[key] = data[key][:1] if number and rng.random() < 0.5 else data[key][0]
        add = buffer.add_frame if count == 1 and number % 2 else buffer.add
        add({**data, **short, "n": count})
        spelled_out.add({**data, "n": count})
        assert_same_steps(buffer, spelled_out)


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("with_axis", [(), ("obs", "nobs", "act", "ims"), ("rew", "first")])
@pytest.mark.parametrize("declared", [False, True])
def test_the_first_step_needs_no_leading_axis(kind, with_axis, declared):
    data = random_steps(np.random.default_rng(0), 1) | {"act": np.ones((1, 1))}
    step = {key: array if key in with_axis else array[0] for key, array in data.items()} | {"n": 1}
    buffer, spelled_out = MAKERS[kind](step if declared else None), MAKERS[kind]()
    buffer.add(step)
    spelled_out.add({**data, "n": 1})
    assert_same_steps(buffer, spelled_out)


@pytest.mark.parametrize("kind", MAKERS)
def test_initial_data_keep_their_axis_of_steps_beside_plain_numbers(kind):
    data = random_steps(np.random.default_rng(0), 1) | {"obs": [4], "nobs": [5], "n": 1}
    buffer, undeclared = MAKERS[kind](data | {"rew": 0, "don": 0}), MAKERS[kind]()
    buffer.add(data)
    undeclared.add(data)
    assert_same_steps(buffer, undeclared)


def test_the_parts_of_a_dict_observation_broadcast_separately():
    buffer, obs = MAKERS["plain"](), {"goal": np.ones(2), "state": np.zeros(3)}
    step = {"obs": obs, "nobs": obs, "act": 0, "rew": 0, "don": False, "first": False}
    buffer.add({**step, "n": 1})
    buffer.add({**step, "obs": {**obs, "state": np.eye(3)}, "n": 3})
    stored = buffer.gather_indices([1, 2, 3])["obs"]
    assert (stored["goal"].tolist(), stored["state"].tolist()) == ([[1, 1]] * 3, np.eye(3).tolist())


def test_first_data_of_another_length_are_not_taken_for_one_step():
    buffer, data = MAKERS["plain"](), random_steps(np.random.default_rng(0), 3)
    with pytest.raises(ValueError, match="must hold 3 steps"):
        buffer.add({**data, "act": np.zeros((2, 2)), "n": 3})
    buffer.add({**data, "n": 3})
    assert buffer.gather_indices([0])["act"].shape == (1, 2)


def test_refused_calls_change_nothing():
    buffer, data = MAKERS["visual"](), {**random_steps(np.random.default_rng(0), 3), "n": 3}
    buffer.add(data)
    before = pickle.dumps(buffer)
    for name, change in [
        ("4 steps", {"n": 4}),
        ("3 steps", {"obs": 0.0}),
        ("3 steps", {"first": [True, False]}),
        ("reward", {"rew": [0, np.nan, 0]}),
        ("terminated", {"don": [0, 0.5, 0]}),
        ("ims", {"ims": data["ims"][..., :5]}),
        ("ims", {"ims": data["ims"] + 0.5}),
    ]:
        with pytest.raises(ValueError, match=name):
            buffer.add({**data, **change})
    with pytest.raises(ValueError, match="lacks"):
        buffer.add_frame({"obs": np.zeros(3)})
    with pytest.raises(IndexError):
        buffer.gather_indices([3])
    with pytest.raises(ValueError, match="n must be"):
        buffer.get_n_steps_random_batch(2, 0)
    assert pickle.dumps(buffer) == before
