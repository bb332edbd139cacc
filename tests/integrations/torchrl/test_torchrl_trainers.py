"""TorchRL's real collectors and trainers, on the adapter."""

import pytest
import torch
from tensordict.nn import TensorDictSequential

import ecore
from ecore.integrations.torchrl import ReplayBuffer
from tests.support.torchrl_modules import (
    algorithms,
    checkpoint,
    collectors,
    envs,
    modules,
    objectives,
    trainers,
)

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*experimental"),
]


def cartpole():
    return envs.GymEnv("CartPole-v1", categorical_action_encoding=True, max_episode_steps=15)


def dqn_parts(frames, **collecting):
    torch.manual_seed(0)
    env = envs.TransformedEnv(envs.SerialEnv(2, cartpole), envs.StepCounter())
    env.set_seed(0)
    actor = modules.QValueActor(torch.nn.Linear(4, 2), spec=env.action_spec_unbatched)
    greedy = modules.EGreedyModule(env.action_spec)
    policy = TensorDictSequential(actor, greedy)
    collector = collectors.Collector(
        env, policy, **{"frames_per_batch": 4, "total_frames": frames} | collecting
    )
    loss = objectives.DQNLoss(actor, action_space="categorical")
    loss.make_value_estimator(gamma=0.5)
    options = {"collector": collector, "total_frames": frames, "loss_module": loss}
    options |= {"optimizer": torch.optim.Adam(loss.parameters()), "optim_steps_per_batch": 1}
    options |= {"frame_skip": 1, "progress_bar": False}
    return options, objectives.SoftUpdate(loss, tau=0.01), greedy


def new_buffer():
    sampler = ecore.Prioritized(draw="distinct")
    return ReplayBuffer(100, batch_size=4, sampler=sampler, n_step=3, gamma=0.5, seed=0)


def assert_whole_windows(buffer, count):
    """A window is short only at an episode's end, or at the newest steps of both environments."""
    assert len(buffer) == buffer.write_count == count
    batch = buffer.sample(count)
    steps = batch["steps_to_next_obs"]
    assert torch.equal(batch["next", "step_count"], batch["step_count"] + steps)
    assert torch.equal(batch["next", "reward"], 2 - 2 * 0.5**steps)
    assert ((steps < 3) & ~batch["next", "done"]).sum() <= 2 * 2
    assert (
        batch["next", "step_count"][batch["next", "truncated"] & ~batch["next", "terminated"]] == 15
    ).all()
    assert batch["next", "done"].any()
    return batch


@pytest.mark.parametrize(
    "collecting",
    [{}, {"extend_buffer": False}, {"init_random_frames": 8}],
    ids=["batches", "steps", "random frames"],
)
def test_a_collector_writes_to_it(collecting):
    buffer = new_buffer()
    collector = dqn_parts(40, replay_buffer=buffer, **collecting)[0]["collector"]
    assert all(batch is None for batch in collector)
    assert_whole_windows(buffer, 40)


def test_a_collector_with_processes_is_told_not_to_fill_copies():
    with pytest.raises(RuntimeError, match="without replay_buffer="):
        collectors.MultiSyncCollector(
            [cartpole], None, frames_per_batch=4, total_frames=4, replay_buffer=new_buffer()
        )


def plain_trainer(buffer, **saving):
    options, updater, _ = dqn_parts(40)
    trainer = trainers.Trainer(**options, **saving)
    trainers.ReplayBufferTrainer(buffer, flatten_tensordicts=True).register(trainer)
    trainer.register_op("post_optim", updater.step)
    return trainer


def dqn_trainer(buffer, **saving):
    options, updater, greedy = dqn_parts(40)
    return algorithms.DQNTrainer(
        **options,
        **saving,
        replay_buffer=buffer,
        target_net_updater=updater,
        greedy_module=greedy,
        enable_logging=False,
    )


@pytest.mark.filterwarnings("ignore:.*CKPT_BACKEND")
@pytest.mark.parametrize(
    ("make", "unified"), [(plain_trainer, False), (plain_trainer, True), (dqn_trainer, True)]
)
def test_a_trainer_runs_and_its_saved_state_has_the_buffer(make, unified, tmp_path):
    def trainer_of(buffer):
        saving = {"checkpoint": checkpoint.Checkpoint()} if unified else {}
        return make(buffer, save_trainer_file=tmp_path / "run", **saving)

    buffer, loaded = new_buffer(), new_buffer()
    trainer_of(buffer).train()
    trainer_of(loaded).load_from_file(tmp_path / "run")
    batch, again = assert_whole_windows(buffer, 40), assert_whole_windows(loaded, 40)
    assert (batch == again).all()
    assert len(batch["priority_weight"].unique()) > 10


def test_a_prioritized_three_step_dqn_learns_cartpole():
    def whole_cartpole():
        return envs.GymEnv("CartPole-v1", categorical_action_encoding=True)

    frames = 5120
    torch.manual_seed(0)
    env = whole_cartpole()
    env.set_seed(0)
    network = modules.MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU)
    actor = modules.QValueActor(network, spec=env.action_spec)
    explore = modules.EGreedyModule(env.action_spec, eps_end=0.1, annealing_num_steps=frames // 2)
    policy = TensorDictSequential(actor, explore)
    loss = objectives.DQNLoss(actor, action_space="categorical", double_dqn=True)
    loss.make_value_estimator(gamma=0.98)
    trainer = trainers.Trainer(
        collector=collectors.Collector(env, policy, frames_per_batch=64, total_frames=frames),
        total_frames=frames,
        frame_skip=1,
        optim_steps_per_batch=12,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 2e-3),
        progress_bar=False,
    )
    buffer = ReplayBuffer(frames, batch_size=128, sampler=ecore.Prioritized(), n_step=3, gamma=0.98)
    trainers.ReplayBufferTrainer(buffer).register(trainer)
    trainer.register_op("post_optim", objectives.SoftUpdate(loss, tau=0.05).step)
    trainer.register_op("post_steps", lambda: explore.step(64))
    trainer.train()

    env = whole_cartpole()
    env.set_seed(1)
    with torch.no_grad():
        lengths = [len(env.rollout(200, actor)) for _ in range(5)]
    assert sum(lengths) / 5 > 100, lengths  # Random play lasts about 22 steps.
