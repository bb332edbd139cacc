"""The classes of `ecore.compat`, called as programs call their originals."""

import numpy as np

from ecore.compat import LRU_KNN, QDND, FastReplayBuffer, FrameHistoryBuffer
from ecore.compat import knn_cuda_fixmem as knn


def frame_history():
    """The buffer holds single frames, and stacks them."""
    buffer = FrameHistoryBuffer(10_000, frame_history_len=4)
    for t in range(100):
        idx = buffer.store_frame(np.full((84, 84, 1), t, np.uint8))
        state = buffer.encode_recent_observation()  # (84, 84, 4), zeros before the episode
        buffer.store_effect(idx, action=0, reward=1.0, done=t % 30 == 29)

    assert buffer.can_sample(32)
    obs, _actions, _rewards, next_obs, _dones = buffer.sample(32)
    assert obs.shape[1:] == next_obs.shape[1:] == state.shape


def dicts_of_steps():
    """A window stops before the next `first`, after a `don`, and at the newest step."""
    buffer = FastReplayBuffer(10_000, visual_data=False)
    states = np.arange(10, dtype=np.float32).reshape(5, 2)
    steps = {"obs": states[:-1], "nobs": states[1:], "act": np.zeros((4, 1)), "rew": np.ones(4)}
    buffer.add({**steps, "n": 4, "don": np.zeros(4), "first": [1, 0, 1, 0]})

    windows = buffer.gather_n_steps_indices([0], 4)  # obs nobses acts rews dones mask
    assert windows["mask"].tolist() == [[1, 1, 0, 0]]


def emdqn_table():
    """It writes three files into the current folder, as EMDQN's does."""
    table = LRU_KNN(5_000_000, 4, "Pong")
    key = [0.1, 0.2, 0.3, 0.4]
    if table.peek(key, 7.0, modify=True) is None:
        table.add(key, 7.0)
    assert table.knn_value([0, 0, 0, 0], 11) == 7

    table.save(0)  # ./buffer/Pong/{states,q_values_decay,lru}_0.npy
    table.load(0)


def knn_extension():
    """Slots are written from 0 and returned from 1. Results are (k, m), with plain distances."""
    address = knn.allocate(1000, 2, 32, 5)
    knn.add(address, 0, [0, 0])
    knn.add(address, 1, [3, 4])
    distances, indices = knn.knn(address, [[3, 4]], 2, 2)
    assert distances.tolist() == [[0], [5]]
    assert indices.tolist() == [[2], [1]]

    distances, indices = knn.knn_conditional(address, [[3, 4]], [False, True], 1, 2)
    assert indices.tolist() == [[1]]  # The masked slot is left out.
    knn.free(address)


def coach_dictionary():
    """Entries are named by slot, and `query` gives the dtypes that Coach declares."""
    rng = np.random.default_rng(0)
    dictionary = QDND(500_000, 64, 3)
    dictionary.add(rng.random((300, 64)), rng.integers(3, size=300), rng.random(300))
    assert dictionary.has_enough_entries(10)

    keys, values, slots = dictionary.query(rng.random((8, 64)), 1, 10)
    dictionary.update_keys_and_values([1] * 8, np.ones_like(keys), np.ones_like(values), slots)
    assert dictionary.sample_embeddings(500).shape == (500, 64)


if __name__ == "__main__":
    frame_history()
    dicts_of_steps()
    emdqn_table()
    knn_extension()
    coach_dictionary()
