"""ecore's memories in place of four tables that programs build on `knn_cuda_fixmem`."""

import numpy as np

import ecore

rng = np.random.default_rng(0)


def counts():
    """LRU_KNN_COUNT_GPU_FIXMEM. One memory holds every action's table.

    `write_episode` replaces the backward loop of `peek` and `add`.
    """
    memory = ecore.CountBasedMemory(
        100_000, 2, num_actions=2, k=4, beta=0.1, r_max=8, threshold=1e-8
    )
    keys, actions, rewards = np.array([[0.0, 0], [1, 0], [2, 0]]), [1, 0, 1], [0, 0, 4]
    for _ in range(4):
        memory.write_episode(keys, rewards, actions, gamma=0.5)

    # In place of knn_value and act_value, for all actions.
    values, bonuses = memory.estimate(keys[0])
    assert np.allclose(bonuses, [0.1, 0.1 / np.sqrt(4)])
    assert np.argmax(values + bonuses) == 1

    assert memory.lookup([9, 9], 0).bonuses == 8  # In place of peek: a miss earns r_max.
    entries = memory.get(memory.handles())  # The two kinds of value, kept apart.
    assert sorted(entries["value"]) == [1, 2, 4]
    assert entries["internal"].max() > 0


def means_with_best_actions():
    """LRU_KNN_UCB_GPU_FIXMEM. All actions share one table of states.

    `update="max"` gives the table's other mode.
    """
    memory = ecore.EpisodicMemory(
        100_000, 2, k=4, update="mean", kernel="softmax", threshold=1e-7, best_actions=3
    )
    keys = np.array([[0.0, 0], [1, 0], [2, 0]])
    episodes = [([2, 0, 1], [0, 0, 0]), ([6, 0, 0], [2, 1, 1]), ([1, 0, 8], [1, 1, 2])]
    for returns, actions in episodes:
        memory.write(keys, returns, actions)  # In place of peek(modify=True), then add on a miss.

    # In place of act_value.
    values, counts, best_actions, matched = memory.read([[0, 0], [0.5, 0]])
    assert matched.ravel().tolist() == [True, False]
    assert (values[0], counts[0], best_actions[0].tolist()) == (3, 3, [1, 0, 1])
    upper_bounds = values + 0.1 / np.sqrt(counts)
    assert upper_bounds.argmax() == 0


def contrastive_batch(memory, handles, size, negatives):
    """The ids of up to `size` states, of a successor of each, and of other states."""
    edges = memory.edges(rng.choice(handles, min(size, len(handles)), replace=False))
    onward = rng.permutation(np.flatnonzero(edges["target"] >= 0))
    chosen = onward[np.unique(edges["source"][onward], return_index=True)[1]]
    states, successors = edges["source"][chosen], edges["target"][chosen]

    others = rng.choice(handles, (len(chosen), negatives))
    # A draw is no negative if it is the state itself or any of its successors.
    linked = (others[..., None] == edges["target"]) & (states[:, None, None] == edges["source"])
    usable = ~linked.any(axis=2) & (others != states[:, None])
    return *(memory.get(part)["id"] for part in (states, successors, others)), usable


def backups_with_a_contrastive_loss():
    """LRU_KNN_GPU_BP_2. `add` replaces `add_node`, `add_edge` and the loop that passes values back.

    The encoder learns, so states are written with ids, which here are the rows of their
    observations. `edges` also has each step's `action` and `reward`, and `get` each state's
    `value`, for losses that fit those. `read(keys).open` marks the actions still worth exploring.
    """
    observations = rng.normal(size=(12, 32))
    encoder = rng.normal(size=(32, 4))
    memory = ecore.GraphMemory(100_000, 4, num_actions=2, gamma=0.5)

    for ids, action, prize in [([0, 1, 2, 3, 4, 5], 0, 0), ([6, 7, 2, 8, 9, 10], 1, 16)]:
        keys, last = observations[ids] @ encoder, np.arange(5) == 4
        memory.add(keys[:-1], action, prize * last, keys[1:], last, ids=ids[:-1], next_ids=ids[1:])
    # The second episode's prize has reached the first one's start.
    assert memory.lookup(observations[0] @ encoder)[0] == 1

    handles = memory.handles()  # It lists every state, so take it once for many batches.
    states, successors, others, usable = contrastive_batch(memory, handles, 32, negatives=5)
    steps = {(0, 1), (1, 2), (2, 3), (3, 4), (6, 7), (7, 2), (2, 8), (8, 9)}
    assert len(states) == 7
    assert set(zip(states, successors, strict=True)) <= steps
    assert not steps & set(zip(states.repeat(5)[usable.ravel()], others[usable], strict=True))

    anchors = observations[states] @ encoder
    near = np.linalg.norm(anchors - observations[successors] @ encoder, axis=1)
    far = np.linalg.norm(anchors[:, None] - observations[others] @ encoder, axis=2)
    loss = np.maximum(1 + near[:, None] - far, 0)[usable].mean()
    assert loss > 0

    encoder *= 0.9  # In place of the optimizer's step. The stored keys then follow the encoder.
    memory.set_keys(handles, observations[memory.get(handles)["id"]] @ encoder)
    assert memory.lookup(observations[0] @ encoder)[0] == 1


def prioritized_sweeping():
    """LRU_KNN_GPU_PS. `add` counts the step, and `sweep` replaces the queue and its worker process.

    `sweep` releases the GIL, so a thread can call it while the agent acts. `pseudo_counts=True`
    gives the variant that shares counts between close states. `contrastive_batch` works on this
    memory too, if it is written with ids.
    """
    memory = ecore.GraphMemory(
        100_000, 1, 2, backup="expected", gamma=0.9, budget=0, bonus=100_000, bonus_tries=2
    )
    for outcome, prize in [(1, 0.0), (1, 0.0), (1, 0.0), (2, 40.0)]:
        memory.add([[0], [outcome]], 0, [0, prize], [[outcome], [3]], terminated=[False, True])
    while memory.pending:
        memory.sweep(10_000)

    reading = memory.read([0])  # In place of act_value: external and internal values.
    assert np.isclose(reading.values[0], 0.9 * 40 / 4)
    assert np.argmax(reading.values + reading.bonuses) == 1  # It has not been tried twice.


if __name__ == "__main__":
    counts()
    means_with_best_actions()
    backups_with_a_contrastive_loss()
    prioritized_sweeping()
