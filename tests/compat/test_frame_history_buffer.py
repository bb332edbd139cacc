"""FrameHistoryBuffer, against lists of each episode's frames."""

import pickle

import numpy as np
import pytest

from ecore.compat import FrameHistoryBuffer


def stack(frames, length):
    if frames[-1].ndim == 1:
        return frames[-1]
    return np.concatenate(([np.zeros_like(frames[0])] * length + frames)[-length:], axis=-1)


@pytest.mark.parametrize("alpha", [None, 0.6])
@pytest.mark.parametrize(
    ("shape", "length", "lander"),
    [((9, 9, 1), 4, False), ((5, 4, 3), 2, False), ((5, 4, 2), 1, True), ((8,), 4, True)],
)
def test_agrees_with_a_slow_model(shape, length, lander, alpha):
    rng, size = np.random.default_rng(0), 7
    buffer = FrameHistoryBuffer(size, length, alpha, lander, seed=0)
    episode, steps, pending = [], [], None
    for t in range(80):
        episode.append(rng.uniform(1, 255, shape).astype("float32" if lander else "uint8"))
        obs = stack(episode, length)
        idx = buffer.store_frame(episode[-1])
        assert idx == t % size
        np.testing.assert_array_equal(buffer.encode_recent_observation(), obs, strict=True)
        if pending:
            steps.append((*pending, obs, 0))
        if rng.random() < 0.2:
            buffer = pickle.loads(pickle.dumps(buffer))
        pending, done = (obs, t, t / 4), rng.random() < 0.25
        buffer.store_effect(idx, t, t / 4, done)
        if done:
            steps.append((*pending, np.zeros_like(obs), 1))
            episode, pending = [], None
        if rng.random() < 0.2:
            buffer = pickle.loads(pickle.dumps(buffer))

        count = min(len(steps), size)
        assert not buffer.can_sample(count + 1)
        assert buffer.can_sample(count) == (count > 0)
        if count:
            batch = buffer.sample(count, 0.4)
            assert len(batch) == (5 if alpha is None else 7)
            # With equal priorities, a stratified batch of this size also holds each step once.
            assert sorted(batch[1]) == [step[1] for step in steps[-size:]]
            for row in zip(*batch[:5], strict=True):
                np.testing.assert_equal(row, steps[row[1]])


def three_steps(alpha=None):
    buffer = FrameHistoryBuffer(10, 2, alpha, seed=0)
    for t in range(3):
        buffer.store_effect(buffer.store_frame(np.full((2, 2, 1), t)), t, 0.0, t == 2)
    return buffer


def test_priorities_steer_the_draws():
    buffer = three_steps(alpha=1.0)
    buffer.update_priorities([0, 1, 2], [1.0, 0.0, 3.0])
    _, actions, _, _, _, weights, idxes = buffer.sample(4, 1.0)
    assert actions.tolist() == idxes.tolist()
    assert sorted(idxes) == [0, 2, 2, 2]
    np.testing.assert_allclose(weights, np.where(idxes == 0, 1, 1 / 3))
    with pytest.raises(ValueError, match="alpha"):
        three_steps().update_priorities([0], [1.0])


def test_a_frame_without_an_effect_makes_no_step():
    buffer = FrameHistoryBuffer(10, 2)
    buffer.store_frame([[[1]]])
    buffer.store_effect(buffer.store_frame([[[2]]]), 0, 0.0, True)
    assert (len(buffer), buffer.num_in_buffer) == (1, 2)
    assert buffer.sample(1)[0].ravel().tolist() == [1, 2]


def test_refused_calls_change_nothing():
    with pytest.raises(ValueError, match="store a frame"):
        FrameHistoryBuffer(4, 2).encode_recent_observation()
    with pytest.raises(ValueError, match=r"\(H, W, C\)"):
        FrameHistoryBuffer(4, 2).store_frame(np.zeros((4, 4)))
    buffer = three_steps()
    with pytest.raises(ValueError, match="already ended"):
        buffer.store_effect(2, 0, 0.0, False)
    idx = buffer.store_frame(np.ones((2, 2, 1)))
    before = pickle.dumps(buffer)
    for error, name, call in [
        (ValueError, "frame", lambda: buffer.store_frame(np.ones((3, 2, 1)))),
        (ValueError, "frame", lambda: buffer.store_frame(np.full((2, 2, 1), 0.5))),
        (IndexError, "idx", lambda: buffer.store_effect(idx - 1, 0, 0.0, False)),
        (ValueError, "action", lambda: buffer.store_effect(idx, 0.5, 0.0, False)),
        (ValueError, "reward", lambda: buffer.store_effect(idx, 0, np.inf, False)),
        (ValueError, "reward", lambda: buffer.store_effect(idx, 0, np.nan, False)),
        (ValueError, "reward", lambda: buffer.store_effect(idx, 0, -1e39, False)),
        (ValueError, "done", lambda: buffer.store_effect(idx, 0, 0.0, 2)),
    ]:
        with pytest.raises(error, match=name):
            call()
    assert pickle.dumps(buffer) == before


def test_the_largest_priority_can_be_read():
    buffer = FrameHistoryBuffer(4, 1, alpha=0.5)
    assert buffer._max_priority == 1
    buffer.store_effect(buffer.store_frame([1]), 0, 0.0, True)
    buffer.update_priorities([0], [3])
    assert buffer._max_priority == 3
