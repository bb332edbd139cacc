"""TD3 in the style of FastTD3, with the environments, the replay and the learner on one device.

Many environments step at once, each with its own level of exploration noise. Every step is followed
by a few updates on large batches of n-step windows. Nothing in the loop waits for the device,
except the progress line.

    python examples/device_td3.py
    python examples/device_td3.py --device cuda --envs 4096 --batch 32768

The task is to swing a pendulum up. Random torques return about -1,200 an episode, and a good policy
about -150. FastTD3's distributional critic is left out, and the second command has never been run.
"""

import argparse
import copy

import torch
from torch import nn

import ecore
from ecore.integrations.torch import DeviceReplayBuffer

OBS, ACTION, EPISODE = 3, 1, 200
GAMMA, N_STEP = 0.97, 3
STEPS_KEPT = 512  # For each environment.
UPDATES_PER_STEP = 2
WARM_UP = 10
LEARNING_RATE, TAU = 2e-3, 0.05
REWARD_SCALE = 0.1


class Pendulums:
    """A batch of pendulums that reset in the step that ends an episode, as Isaac Lab's do."""

    def __init__(self, count, device):
        self.angle, self.speed = self.start(torch.empty(count, device=device))
        self.time = torch.randint(
            EPISODE, (count,), device=device
        )  # So they end at different steps.

    def start(self, like):
        return torch.pi * (2 * torch.rand_like(like) - 1), 2 * torch.rand_like(like) - 1

    def observe(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed / 8], dim=1)

    def step(self, action):
        torque = 2 * action[:, 0]
        from_top = (self.angle + torch.pi) % (2 * torch.pi) - torch.pi
        reward = -(from_top**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = (self.speed + 0.05 * (15 * self.angle.sin() + 3 * torque)).clamp(-8, 8)
        self.angle = self.angle + 0.05 * self.speed
        self.time = (self.time + 1) % EPISODE

        truncated, info = self.time == 0, {"final_obs": self.observe()}
        angle, speed = self.start(self.angle)
        self.angle = torch.where(truncated, angle, self.angle)
        self.speed = torch.where(truncated, speed, self.speed)
        return self.observe(), reward, torch.zeros_like(truncated), truncated, info


def network(inputs, outputs, width=64):
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Agent:
    def __init__(self, device):
        self.actor = nn.Sequential(network(OBS, ACTION), nn.Tanh()).to(device)
        self.critics = nn.ModuleList(network(OBS + ACTION, 1) for _ in range(2)).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), LEARNING_RATE)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), LEARNING_RATE)

    def values(self, critics, obs, action):
        """Each critic's values, as (2, batch)."""
        return torch.stack([critic(torch.cat([obs, action], dim=1))[:, 0] for critic in critics])

    def update(self, batch, with_actor):
        with torch.no_grad():
            action = self.actor(batch["next_obs"])
            action = (action + 0.1 * torch.randn_like(action)).clamp(-1, 1)
            later = self.values(self.targets, batch["next_obs"], action).amin(0)
            # The discount already accounts for the window's length, and for how its episode ended.
            target = REWARD_SCALE * batch["reward"] + batch["discount"] * later
        errors = self.values(self.critics, batch["obs"], batch["action"]) - target
        descend(self.critic_optimizer, errors.square().mean())
        if with_actor:
            values = self.values(self.critics, batch["obs"], self.actor(batch["obs"]))
            descend(self.actor_optimizer, -values.amin(0).mean())
        with torch.no_grad():
            for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                old.lerp_(new, TAU)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def mean_return(actor, device):
    envs, total = Pendulums(256, device), 0
    envs.time.zero_()
    for _ in range(EPISODE):
        total += envs.step(actor(envs.observe()))[1]
    return total.mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--envs", type=int, default=128)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--steps", type=int, default=1000, help="of all environments at once")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The networks are too small to gain from more.

    envs, agent = Pendulums(args.envs, args.device), Agent(args.device)
    buffer = DeviceReplayBuffer(
        STEPS_KEPT * args.envs,
        obs=ecore.Field(OBS),
        action=ecore.Field(ACTION),
        num_envs=args.envs,
        autoreset="same_step",
        n_step=N_STEP,
        gamma=GAMMA,
        device=args.device,
        seed=args.seed,
    )
    noise = torch.linspace(0.05, 0.8, args.envs, device=args.device)[:, None]
    obs = envs.observe()
    for step in range(args.steps + 1):
        if step % 250 == 0 or step == args.steps:
            # len() waits for the device, and raises for any bad value that was left out.
            score, stored = mean_return(agent.actor, args.device), len(buffer)
            print(f"step {step}: mean return {score:.0f}, {stored} steps stored")
        with torch.no_grad():
            action = agent.actor(obs)
            action = (action + noise * torch.randn_like(action)).clamp(-1, 1)
        next_obs, reward, terminated, truncated, info = envs.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, info=info)
        obs = next_obs
        for update in range(UPDATES_PER_STEP if step >= WARM_UP else 0):
            agent.update(buffer.sample(args.batch), with_actor=update % 2 == 1)


if __name__ == "__main__":
    main()
