"""Pinned demonstrations survive 100 times the capacity in inserts (Večerík et al. 2017).

A lock opens after 20 right choices out of four, and any wrong one ends the episode, so random play
never opens it. The buffer gets one demonstration and then a flood of random play. At the end a new
learner trains on the buffer alone.

    python examples/pinned_demonstrations.py
"""

import argparse

import numpy as np

import ecore

LENGTH, CHOICES = 20, 4


def act(code, state, action):
    """Returns the reward, the next state, and whether the episode ends."""
    right = action == code[state]
    opened = right and state == LENGTH - 1
    return float(opened), (state + 1) % LENGTH, opened or not right


def flooded_buffer(code, capacity, pin, seed):
    """Returns the buffer and the demonstration's handles."""
    index = ecore.Field((), "int64")
    buffer = ecore.ReplayBuffer(
        capacity,
        obs=index,
        action=index,
        sampler=ecore.Prioritized(epsilon=1e-3),
        demonstrations=ecore.Demonstrations(bonus=0.1),
        n_step=3,
        gamma=0.95,
        seed=seed,
    )
    handles = [
        buffer.add(state, action, *act(code, state, action), pinned=pin)
        for state, action in enumerate(code)
    ]
    state = 0
    for action in np.random.default_rng([seed, 1]).integers(CHOICES, size=100 * capacity).tolist():
        reward, next_state, ended = act(code, state, action)
        buffer.add(state, action, reward, next_state, ended)
        state = 0 if ended else next_state
    return buffer, handles


def learn(buffer, updates):
    """Q-learning on one-step and 3-step targets. Returns Q, and the pinned share of the draws."""
    q, pinned = np.zeros((LENGTH, CHOICES)), []

    def target(steps):
        return steps["reward"] + steps["discount"] * q[steps["next_obs"]].max(axis=1)

    for _ in range(updates):
        batch = buffer.sample(32, fields=(*buffer.batch_keys, "one_step"))
        taken = batch["obs"], batch["action"]
        error = (target(batch) + target(batch["one_step"])) / 2 - q[taken]
        q[taken] += batch["weight"] * error / 2
        buffer.update_priorities(batch["handle"], abs(error))
        pinned.append(batch["pinned"].mean())
    return q, np.mean(pinned)


def run(capacity, pin, seed):
    code = np.random.default_rng(seed).integers(CHOICES, size=LENGTH).tolist()
    buffer, handles = flooded_buffer(code, capacity, pin, seed)
    q, share = learn(buffer, 500)
    kept = int(buffer.is_live(handles).sum())
    return {"kept": kept, "share": share, "opens": q.argmax(axis=1).tolist() == code}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--capacity", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    for name, pin in (("ordinary", False), ("pinned", True)):
        runs = [run(args.capacity, pin, seed) for seed in range(args.seeds)]
        kept, share, opens = ([each[key] for each in runs] for key in ("kept", "share", "opens"))
        print(
            f"{name}: at least {min(kept)} of {LENGTH} steps kept, {np.mean(share):.0%} of draws; "
            f"the lock opens in {sum(opens)} of {args.seeds} seeds"
        )


if __name__ == "__main__":
    main()
