"""State recycling on a real Atari game (Bu and Chang 2020).

Each step is stored with a snapshot of the emulator. Now and then the steps next in line for
eviction are restored and played again with another action, and replaced in place. The fresh step
then takes the place of the one that surprises the learner least.

As a check, each restored state first repeats its stored action, which must give the stored outcome.

    python examples/state_recycling_atari.py
"""

import argparse
import collections
import pickle

import ale_py
import numpy as np
from ale_py import roms

import ecore

SCREEN, FRAME_SKIP, GAMMA = (105, 80), 4, 0.99


class Game:
    def __init__(self, name):
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.loadROM(roms.get_rom_path(name))
        self.actions = self.ale.getMinimalActionSet()

    def screen(self):
        return self.ale.getScreenGrayscale()[:210:2, ::2]

    def step(self, action):
        reward = sum(self.ale.act(self.actions[action]) for _ in range(FRAME_SKIP))
        return float(np.sign(reward)), self.screen(), self.ale.game_over()

    def snapshot(self):
        return pickle.dumps(self.ale.cloneState(include_rng=True))

    def step_from(self, snapshot, action):
        self.ale.restoreState(pickle.loads(snapshot))  # only ever this program's own bytes
        return self.step(action)


class LinearQ:
    """A stand-in for a deep learner: here only its TD errors matter."""

    def __init__(self, num_actions):
        self.weights = np.zeros((num_actions, 35 * 20))

    def features(self, obs):
        return obs[:, ::3, ::4].reshape(len(obs), -1) / 255

    def errors(self, obs, action, reward, next_obs, terminated):
        best = (self.features(next_obs) @ self.weights.T).max(axis=1)
        value = (self.features(obs) * self.weights[action]).sum(axis=1)
        return reward + GAMMA * ~terminated * best - value

    def learn(self, buffer):
        batch = buffer.sample(32)
        keys = ("obs", "action", "reward", "next_obs", "terminated")
        errors = self.errors(*(batch[key] for key in keys))
        change = 1e-3 * (batch["weight"] * errors)[:, None] * self.features(batch["obs"])
        np.add.at(self.weights, batch["action"], change)
        buffer.update_priorities(batch["handle"], abs(errors))


def recycle(buffer, spare, learner, rng, counts):
    """Plays the eviction candidates again. Returns the one whose new TD error is smallest."""
    handles = buffer.eviction_candidates()
    old, snapshots = buffer.get(handles), buffer.get_snapshots(handles)
    for i, snapshot in enumerate(snapshots):
        reward, screen, _ = spare.step_from(snapshot, old["action"][i])
        counts["exact"] += reward == old["reward"][i] and (screen == old["next_obs"][i]).all()

    num_actions = len(spare.actions)
    actions = (old["action"] + rng.integers(1, num_actions, len(handles))) % num_actions
    outcomes = map(spare.step_from, snapshots, actions)
    reward, next_obs, ended = map(np.array, zip(*outcomes, strict=True))
    errors = abs(learner.errors(old["obs"], actions, reward, next_obs, ended))
    handles = buffer.replace(handles, actions, reward, next_obs, ended, priority=errors)
    counts["restored"] += len(handles)
    counts["changed"] += (buffer.get(handles)["next_obs"] != old["next_obs"]).any((1, 2)).sum()
    return handles[errors.argmin()]


def run(name, capacity, steps, seed):
    """Counts the states restored, those that replayed exactly, and those with a new outcome."""
    game, spare, rng = Game(name), Game(name), np.random.default_rng(seed)
    learner, counts = LinearQ(len(game.actions)), collections.Counter()
    buffer = ecore.ReplayBuffer(
        capacity,
        obs=ecore.Frames(SCREEN, compress=True),
        action=ecore.Field((), "int64"),
        sampler=ecore.Prioritized(),
        eviction=ecore.PrioritizedEviction(candidates=8),
        snapshots=True,
        seed=seed,
    )
    obs = game.screen()
    for t in range(steps):
        snapshot, action = game.snapshot(), rng.integers(len(game.actions))
        reward, next_obs, ended = game.step(action)
        due = len(buffer) == capacity and t % 25 == 0
        evict = recycle(buffer, spare, learner, rng, counts) if due else None
        buffer.add(obs, action, reward, next_obs, ended, snapshot=snapshot, evict=evict)
        if t % 4 == 0:
            learner.learn(buffer)
        if ended:
            game.ale.reset_game()
        obs = game.screen()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="ms_pacman")
    parser.add_argument("--capacity", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    counts = run(args.game, args.capacity, args.steps, args.seed)
    print(
        f"{counts['restored']} states restored: {counts['exact']} repeated their stored step "
        f"exactly, and {counts['changed']} gave another screen under another action"
    )


if __name__ == "__main__":
    main()
