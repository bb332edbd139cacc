"""Stable-Baselines3's PPO, with episodic novelty added to the reward by a wrapper.

SB3 resets an environment within its last step, so that step's key must come from
`terminal_observation`. Here the keys are the observations themselves. The episode returns that SB3
logs stay the task's own, because `Monitor` lies inside the wrapper.
"""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper

import ecore


class WithNovelty(VecEnvWrapper):
    def __init__(self, envs, scale=0.01):
        super().__init__(envs)
        dim = envs.observation_space.shape[0]
        self.novelty = ecore.EpisodicNovelty(1000, dim, num_envs=envs.num_envs)
        self.scale = scale

    def reset(self):
        self.novelty.end_episodes()
        return self.venv.reset()

    def step_wait(self):
        obs, rewards, ended, infos = self.venv.step_wait()
        keys = [info.get("terminal_observation", obs[i]) for i, info in enumerate(infos)]
        return obs, rewards + self.scale * self.novelty.observe(keys, ended), ended, infos


if __name__ == "__main__":
    envs = WithNovelty(make_vec_env("MountainCar-v0", n_envs=2, seed=0))
    model = PPO("MlpPolicy", envs, n_steps=256, n_epochs=1, seed=0, device="cpu").learn(512)

    assert (model.rollout_buffer.rewards > -1).mean() > 0.9  # The task itself pays -1 a step.
    assert len(envs.novelty) == 2 * (256 - 200)  # The first episodes, of 200 steps, are forgotten.
