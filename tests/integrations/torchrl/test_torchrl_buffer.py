"""The adapter's batches against the steps that went in, however those were cut up and joined."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import ecore
from ecore.integrations.torchrl import ReplayBuffer

pytestmark = pytest.mark.heavy

ENVS, TIMES, GAMMA = 3, 24, 0.5
IDS = ("collector", "traj_ids")
EVERY_STEP = ecore.Prioritized(draw="distinct")


def rollout(seed=0, *, constant=False, ending=0.08):
    """(ENVS, TIMES) steps, whose actions number them. With `constant`, all look the same."""
    random, shape = np.random.default_rng(seed), (ENVS, TIMES)
    number = torch.arange(ENVS * TIMES).reshape(shape)
    terminated, truncated = torch.tensor(random.random((2, *shape, 1)) < ending)
    done = terminated | truncated
    episode = done[..., 0].cumsum(1) - done[..., 0].long() + 100 * torch.arange(ENVS)[:, None]
    place = (number + 1000 * episode)[..., None].float()
    after = {"done": done, "terminated": terminated, "truncated": truncated}
    after["reward"] = torch.tensor(random.integers(1, 9, (*shape, 1))).float()
    after |= {"sensors": {"place": (place + 1) * (not constant)}, "report": -number}
    steps = {"sensors": {"place": place * (not constant)}, "action": number, "next": after}
    return TensorDict(steps | {"collector": {"traj_ids": episode}}, shape)


def assert_windows(buffer, steps):
    """Every step is there once, with the longest window that its own episode allows."""
    batch = buffer.sample(len(buffer))
    assert sorted(batch["action"].tolist()) == list(range(ENVS * TIMES))
    for row in batch:
        env, time = divmod(int(row["action"]), TIMES)
        window = []
        for step in steps[env, time : time + buffer.n_step]:
            window.append(step["next"])
            if step["next", "done"]:
                break
        assert row["steps_to_next_obs"] == len(window)
        assert row["next", "reward"] == sum(
            GAMMA**k * one["reward"] for k, one in enumerate(window)
        )
        assert row["sensors", "place"] == steps["sensors", "place"][env, time]
        for key in ("done", "terminated", "report", ("sensors", "place")):
            assert row["next"][key] == window[-1][key]


def windowed(**options):
    return ReplayBuffer(1000, sampler=EVERY_STEP, n_step=3, gamma=GAMMA, **options)


def as_a_trainer_flattens(chunk):
    chunk = chunk.clone()
    chunk["next", "truncated"][:, -1] = True
    return [chunk.reshape(-1)]


def padded(chunk):
    junk = chunk.clone().zero_()
    junk["collector", "mask"] = torch.zeros(chunk.shape, dtype=torch.bool)
    chunk = chunk.clone().set(("collector", "mask"), ~junk["collector", "mask"])
    return [torch.cat([chunk, junk], 1)]


FORMS = {
    "batched": lambda chunk: [chunk],
    "two axes of environments": lambda chunk: [chunk[:, None]],
    "time first": lambda chunk: [chunk.permute(1, 0).refine_names("time", None)],
    "flattened": lambda chunk: [chunk.reshape(-1)],
    "flattened by a trainer": as_a_trainer_flattens,
    "interleaved": lambda chunk: [chunk.permute(1, 0).reshape(-1)],
    "workers in turns": lambda chunk: chunk.unbind(0)[::-1],
    "padded": padded,
}


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_windows_follow_each_trajectory_across_batches(form, constant):
    steps, buffer = rollout(len(form), constant=constant), windowed()
    for chunk in steps.split([1, 2, 13, 1, 7], 1):
        for part in FORMS[form](chunk):
            buffer.extend(part)
    assert buffer.write_count == len(buffer) == ENVS * TIMES
    assert_windows(buffer, steps)


@pytest.mark.parametrize("call", ["add", "extend"])
def test_without_ids_the_environment_axis_keeps_them_apart(call):
    steps, buffer = rollout(constant=True).exclude("collector"), windowed()
    for part in steps.unbind(1) if call == "add" else steps.split(5, 1):
        handles = getattr(buffer, call)(part)
        assert torch.equal(buffer[handles]["action"], part["action"])
    assert_windows(buffer, steps)


def test_flattened_environments_without_ids_are_refused():
    chunks, buffer = rollout(ending=0).exclude("collector").split(4, 1), windowed()
    with pytest.raises(ValueError, match=r"most are not.*traj_ids"):
        buffer.extend(chunks[0].permute(1, 0))
    assert len(buffer) == buffer.write_count == 0
    with pytest.raises(ValueError, match=r"take turns.*traj_ids"):
        [buffer.extend(chunk.reshape(-1)) for chunk in chunks]


def test_collectors_that_share_ids_are_refused_before_any_of_the_batch_is_stored():
    steps, buffer = rollout(ending=0), windowed(seed=0)
    steps[IDS] = torch.zeros_like(steps[IDS])  # As from two collectors, which both count from 0.
    other = rollout(ending=0)[2]
    chunks = [env for chunk in steps[:2].split(2, 1) for env in chunk]
    refusal = ""
    while not refusal:
        before, time = copy.deepcopy(buffer), len(buffer) // 3
        try:
            buffer.extend(torch.cat([other[time : time + 1], chunks[time]]))
        except ValueError as error:
            refusal = str(error)
    assert "take turns" in refusal
    assert len(buffer) == buffer.write_count == len(before)
    for one in (buffer, before):  # The other trajectory goes on, too.
        one.extend(other[time:])
    assert (buffer.sample(len(buffer)) == before.sample(len(before))).all()


def test_a_slice_counts_from_the_oldest_step():
    buffer = ReplayBuffer(10)
    for count, chunk in enumerate(rollout()[0].split(4), 1):
        buffer.extend(chunk)
        for index in (np.s_[:], np.s_[2:7:2], np.s_[-3:], np.s_[::-1], np.s_[5:2]):
            assert buffer[index]["action"].tolist() == list(range(4 * count))[-10:][index]


def test_single_steps_may_come_in_any_order():
    steps, buffer = rollout().reshape(-1)[torch.randperm(ENVS * TIMES)], ReplayBuffer(100)
    assert (buffer[buffer.extend(steps)].exclude("index") == steps).all()


def test_a_num_envs_that_is_too_small_shortens_no_window():
    steps, buffer = rollout(), windowed(num_envs=1)
    for chunk in steps.split(2, 1):
        for env in chunk:
            buffer.extend(env)
    assert_windows(buffer, steps)


@pytest.fixture
def two_streams(monkeypatch):
    """A buffer whose first steps are one trajectory's then has room for two."""
    monkeypatch.setattr("ecore.integrations.torchrl._buffer._FEWEST_STREAMS", 2)


@pytest.mark.usefixtures("two_streams")
def test_an_abandoned_trajectory_gives_up_its_stream_and_is_not_joined_to_the_next():
    steps, buffer = rollout(constant=True, ending=0), windowed()
    for env in steps:
        buffer.extend(env)
    assert_windows(buffer, steps)
    with pytest.raises(ValueError, match="num_envs=3"):
        buffer.extend(steps.set(IDS, steps[IDS] + 1))
    assert len(buffer) == ENVS * TIMES


@pytest.mark.usefixtures("two_streams")
@pytest.mark.parametrize("has_ids_of_the_old", [False, True])
def test_abandoned_trajectories_are_never_refused_and_are_forgotten(has_ids_of_the_old):
    buffer = ReplayBuffer(20, n_step=3, gamma=GAMMA)
    for number, chunk in enumerate(rollout(ending=0).permute(1, 0).reshape(-1).split(1)):
        chunk = chunk.clone()
        chunk[IDS] = torch.tensor([number % 5 if has_ids_of_the_old else number])
        buffer.extend(chunk)
    assert len(buffer._trajectories.displaced) <= len(buffer) == 20


def test_slices_are_unbroken_and_cross_batches():
    steps, buffer = (
        rollout(constant=True),
        ReplayBuffer(100, slice_len=4, sampler=ecore.Prioritized()),
    )
    for chunk in steps.split(2, 1):
        buffer.extend(*as_a_trainer_flattens(chunk))
    batch = buffer.sample(4 * 2000)
    assert (batch.shape, batch.names) == ((2000, 4), [None, "time"])
    episodes = steps[IDS]
    starts = steps["action"][:, :-3][episodes[:, :-3] == episodes[:, 3:]]
    assert set(batch["action"][:, 0].tolist()) == set(starts.tolist())
    assert (batch["action"].diff() == 1).all()
    assert torch.equal(batch["next", "done"], steps["next", "done"].reshape(-1, 1)[batch["action"]])

    batch["td_error"] = torch.where(batch["action"] == starts[0], 1e12, 0.0)
    buffer.update_tensordict_priority(batch)
    assert (buffer.sample(40)["action"][:, 0] == starts[0]).float().mean() > 0.8


def team_steps(count=6):
    def agents(**parts):
        return TensorDict(parts, (count, 2))

    seen = torch.arange(2.0 * count + 2).reshape(-1, 2, 1).bfloat16()
    pixels = torch.randint(0, 255, (count + 1, 3, 16, 16), dtype=torch.uint8)
    after = {
        "agents": agents(observation=seen[1:], reward=seen[1:].double()),
        "pixels": pixels[1:],
        "done": torch.zeros(count, 1, dtype=torch.bool),
    }
    team = agents(observation=seen[:-1], action=torch.ones(count, 2, dtype=torch.int16))
    return TensorDict({"agents": team, "pixels": pixels[:-1], "next": after}, [count])


def test_nested_keys_keep_their_shapes_dtypes_and_batch_sizes():
    steps, buffer = team_steps(), windowed()
    buffer.extend(steps)
    back = buffer[:]
    for key, value in steps.items(include_nested=True, leaves_only=True):
        assert back[key].dtype == value.dtype
        assert torch.equal(back[key], value)
    assert back["next", "agents"].batch_size == (6, 2)
    assert buffer[back["index"][2]]["agents"].batch_size == (2,)
    assert buffer[:0].shape == (0,)

    batch = buffer.sample(6)
    first = batch[batch["index"] == back["index"][0]][0]
    assert first["next", "agents", "reward"].tolist() == [[2 + 2 + 1.5], [3 + 2.5 + 1.75]]
    assert first["steps_to_next_obs"].tolist() == [[3], [3]]


def test_priorities_come_with_steps_and_stale_handles_are_skipped():
    steps, buffer = rollout()[0], ReplayBuffer(4, sampler=ecore.Prioritized(epsilon=0))
    old = buffer.extend(steps[:4].set("td_error", torch.tensor([0.0, 0, 1, 0])))
    batch, info = buffer.sample(9, return_info=True)
    assert set(batch["action"].tolist()) == {2}
    assert list(info) == ["index", "priority_weight"]
    buffer.extend(steps[4:8].set("td_error", torch.tensor([0.0, 1, 0, 0])))
    buffer.update_priority(old, 5)
    assert set(buffer.sample(9)["action"].tolist()) == {5}
    with pytest.raises(KeyError, match="priority_key"):
        buffer.update_tensordict_priority(batch.exclude("td_error"))


def test_torch_s_seed_fixes_the_batches_unless_the_buffer_has_its_own():
    def draws(torch_seed, **options):
        buffer = ReplayBuffer(100, batch_size=20, **options)
        buffer.extend(rollout())
        torch.manual_seed(torch_seed)
        return [batch["action"].tolist() for batch in itertools.islice(buffer, 2)]

    assert draws(0) == draws(0) != draws(1)
    assert draws(0)[0] != draws(0)[1]
    assert draws(0, seed=5) == draws(1, seed=5) != draws(0, seed=6)


def through_state_dict(buffer, folder):
    torch.save(buffer.state_dict(), folder / "state.pt")
    twin = windowed()
    twin.load_state_dict(torch.load(folder / "state.pt", weights_only=True))
    return twin


def through_dumps(buffer, folder):
    buffer.dumps(folder)
    twin = windowed(directory=folder / "scratch")
    twin.loads(folder)
    return twin


@pytest.mark.parametrize("saved_at", [0, 7])
@pytest.mark.parametrize(
    "restore",
    [
        through_state_dict,
        through_dumps,
        lambda buffer, _: copy.deepcopy(buffer),
        lambda buffer, _: pickle.loads(pickle.dumps(buffer)),
    ],
)
def test_a_saved_buffer_goes_on_with_its_trajectories(restore, saved_at, tmp_path):
    steps, buffer = rollout(constant=True), windowed()
    buffer.extend(steps[:, :saved_at])
    buffer = restore(buffer, tmp_path)
    buffer.extend(steps[:, saved_at:].reshape(-1))
    assert buffer.write_count == ENVS * TIMES
    assert_windows(buffer, steps)


@pytest.mark.usefixtures("two_streams")
@pytest.mark.parametrize("constant", [False, True])
def test_more_trajectories_in_turns_than_there_is_room_for_are_refused(constant, tmp_path):
    steps, buffer = rollout(constant=constant, ending=0), windowed()
    for env in steps[:, :4]:
        buffer.extend(env)
    for one in (buffer, through_dumps(buffer, tmp_path)):
        with pytest.raises(ValueError, match=r"more than 2 trajectories take turns.*num_envs="):
            one.extend(steps[:2, 4:])
        assert len(one) == one.write_count == ENVS * 4

    larger = windowed(num_envs=ENVS)
    with pytest.raises(ValueError, match="room for 2 trajectories"):
        larger.loads(tmp_path)
    larger.extend(buffer[:])
    for env in steps[:, 4:]:
        larger.extend(env)
    assert_windows(larger, steps)


def test_slices_of_large_workers_that_take_turns_are_whole_or_refused():
    def batch(worker, time):
        ids = 400 * worker + torch.arange(400)
        place = (10.0 * ids + time)[:, None]
        after = {"place": place + 1, "reward": place, "done": torch.zeros(400, 1, dtype=torch.bool)}
        return TensorDict({"place": place, "next": after, IDS: ids}, [400])

    def fill(**options):
        buffer = ReplayBuffer(5000, slice_len=2, **options)
        for time, worker in itertools.product(range(2), range(3)):
            buffer.add(batch(worker, time))
        return buffer

    with pytest.raises(ValueError, match="more than 1,024 trajectories take turns"):
        fill()
    starts = fill(num_envs=1200, seed=0).sample(60_000)[IDS][:, 0]
    assert len(starts.unique()) == 1200


def test_a_state_of_another_capacity_or_sampler_is_refused():
    for other, name in [
        (ReplayBuffer(9, sampler=EVERY_STEP), "capacity"),
        (ReplayBuffer(1000), "sampler"),
    ]:
        with pytest.raises(ValueError, match=f"saved buffer's {name}"):
            windowed().load_state_dict(other.state_dict())


def test_saved_rewards_that_are_sums_already_are_not_summed_again():
    steps, summed, buffer = rollout(), ReplayBuffer(1000, sampler=EVERY_STEP), windowed()
    summed.extend(steps.clone().set("steps_to_next_obs", torch.full(steps.shape, 3)))
    buffer.extend(steps)
    with pytest.raises(ValueError, match="sums already"):
        buffer.load_state_dict(summed.state_dict())
    assert_windows(buffer, steps)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda steps: steps.set(("next", "new"), torch.ones(steps.shape)), r"'new'\) was absent"),
        (lambda steps: steps.exclude("action"), r"\('action',\) was"),
        (lambda steps: steps.set("note", "text"), "must be a tensor"),
        (lambda steps: steps.set_at_(("next", "reward"), torch.nan, (-1, -1)), "reward"),
        (lambda steps: steps[0, 0], "use add"),
        (lambda steps: steps.to_dict(), "must be a TensorDict"),
    ],
)
def test_a_refused_batch_changes_nothing(spoil, message):
    steps, buffer = rollout(), windowed()
    buffer.extend(steps[:, :5])
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.extend(spoil(steps[:, 5:].clone()))
    buffer.extend(steps[:, 5:])
    assert_windows(buffer, steps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: windowed().extend(rollout().exclude(("next", "sensors"))), "compact_obs"),
        (lambda: windowed().extend(rollout().exclude(("next", "reward"))), "reward_keys"),
        (
            lambda: windowed().extend(rollout().set("steps_to_next_obs", rollout()[IDS])),
            "MultiStep",
        ),
        (lambda: windowed(slice_len=2), "does not combine"),
        (lambda: ReplayBuffer(9, slice_len=2, batch_size=3), "multiple"),
        (lambda: ReplayBuffer(9, n_step=2), "gamma"),
        (lambda: ReplayBuffer(9).sample(), "batch_size"),
        (lambda: ReplayBuffer(9).sample(1), "empty"),
    ],
)
def test_what_cannot_be_right_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_reward_of_another_name_is_summed_and_empty_forgets_the_steps():
    steps, buffer = rollout(ending=0), windowed(reward_keys=["score"])
    buffer.extend(steps[0, :2].clone().rename_key_(("next", "reward"), ("next", "score")))
    first, second = steps["next", "reward"][0, :2, 0].tolist()
    assert set(buffer.sample(2)["next", "score"][:, 0].tolist()) == {first + GAMMA * second, second}
    buffer.empty(empty_write_count=False)
    assert (len(buffer), buffer.write_count) == (0, 2)
