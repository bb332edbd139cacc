"""Arrays work as users have them, and bad input gets a clear error and changes nothing."""

import math
import pickle

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, Prioritized, ReplayBuffer
from tests.support.replay_model import same, tree_map

OBS = {"position": Field((2,)), "sensors": (Field((), "uint8"), Frames((2, 2), stack=2))}
GOALS = {"achieved_goal": Field(), "desired_goal": Field()}


def obs(position=(1, 2), byte=3, frames=((1, 2), (3, 4))):
    return {"position": position, "sensors": (byte, frames)}


def step(**changes):
    row = {"obs": obs(), "action": 1, "reward": 0.5, "next_obs": obs(), "terminated": False}
    return row | {"extras": {"mask": [True, False]}} | changes


def make(**options):
    declared = {"obs": OBS, "action": Field((), "int64"), "extras": {"mask": Field(2, bool)}}
    return ReplayBuffer(4, **{**declared, "sampler": Prioritized(), "seed": 0, **options})


def rows(count, **changes):
    def repeat(value):
        return np.stack([value] * count)

    nested = step(obs=obs([1, 2], 3, [[1, 2], [3, 4]]), next_obs=obs([1, 2], 3, [[1, 2], [3, 4]]))
    return tree_map(repeat, nested) | changes


def assert_refused(buffer, error, message, call):
    before = pickle.dumps(buffer)
    with pytest.raises(error, match=message):
        call()
    assert pickle.dumps(buffer) == before


BAD_STEPS = [
    ({"obs": {"position": [1, 2]}}, ValueError, r"obs lacks the keys \['sensors'\]"),
    ({"next_obs": obs() | {"x": 1}}, ValueError, "next_obs has the unknown key 'x'"),
    ({"obs": np.zeros(2)}, TypeError, "obs must be a dict"),
    ({"obs": obs() | {"sensors": (1,)}}, ValueError, r"obs\['sensors'\] must have 2 items"),
    ({"obs": obs() | {"sensors": 1}}, TypeError, r"obs\['sensors'\] must be a tuple"),
    ({"obs": obs([1, 2, 3])}, ValueError, r"obs\['position'\] must have shape \(2,\), got \(3,\)"),
    ({"obs": obs(1.0)}, ValueError, "must have shape"),
    ({"obs": obs(frames=[1, 2, 3, 4])}, ValueError, "must have shape"),
    ({"obs": obs([1e300, 0])}, ValueError, "must fit float32"),
    ({"next_obs": obs(byte=0.5)}, ValueError, r"next_obs\['sensors'\]\[0\] must fit uint8"),
    ({"next_obs": obs(byte=300)}, ValueError, "must fit uint8"),
    ({"action": 0.5}, ValueError, "action must fit int64"),
    ({"action": 2**63}, ValueError, "action must fit"),
    ({"action": "left"}, TypeError, "action must hold real numbers"),
    ({"reward": math.nan}, ValueError, "reward must be finite"),
    ({"reward": np.float32("inf")}, ValueError, "reward must be finite"),
    ({"reward": 1e300}, ValueError, "reward must fit float32"),
    ({"reward": None}, TypeError, "reward must hold real numbers"),
    ({"terminated": 2}, ValueError, "terminated must fit bool"),
    ({"truncated": {}}, TypeError, "truncated must hold real numbers"),
    ({"extras": None}, ValueError, "extras must be given"),
    ({"extras": {}}, ValueError, "extras lacks the keys"),
    ({"priority": -1.0}, ValueError, "priority must be finite and at least 0"),
    ({"priority": 1e308}, ValueError, "priority must be small enough"),
    ({"priority": {"critic": 1}}, ValueError, "channel must be None"),
    ({"env_ids": 0}, ValueError, "env_ids needs a buffer made with num_envs"),
    ({"duration": 2}, ValueError, "durations=True"),
    ({"pinned": True}, ValueError, "demonstrations="),
    ({"bootstrap": 1}, ValueError, "admission="),
    ({"snapshot": b""}, ValueError, "snapshots=True"),
    ({"evict": 0}, ValueError, "eviction="),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_STEPS)
def test_a_bad_step_is_refused(changes, error, message):
    buffer = make()
    buffer.extend(**rows(5))
    assert_refused(buffer, error, message, lambda: buffer.add(**step(**changes)))


BAD_CALLS = [
    (lambda b: b.extend(**rows(3, reward=[0, 0, math.nan])), ValueError, "reward must be finite"),
    (lambda b: b.extend(**rows(3, reward=[0, 0])), ValueError, "must have shape"),
    (lambda b: b.extend(**step()), ValueError, "leading time axis"),
    (lambda b: b.sample(-1), ValueError, "batch_size must be at least 0"),
    (lambda b: b.sample(2.5), ValueError, "batch_size must be an integer"),
    (lambda b: b.sample(2**40), ValueError, "batch_size must be at most"),
    (lambda b: b.sample(1, beta=-1.0), ValueError, "beta must be at least 0"),
    (lambda b: b.sample(1, beta=math.nan), ValueError, "beta must be finite"),
    (lambda b: b.sample(1, n_step=0), ValueError, "n_step must be at least 1"),
    (lambda b: b.sample(1, gamma=1.5), ValueError, "gamma must be at most 1"),
    (lambda b: b.sample(1, step=-1), ValueError, "step must be at least 0"),
    (lambda b: b.sample(1, channel="actor"), ValueError, "channel must be None"),
    (lambda b: b.sample(1, pinned_only=True), ValueError, "no step is pinned"),
    (lambda b: b.sample(1, fields=["valid"]), ValueError, "fields must be among"),
    (lambda b: b.sample(1, fields=3), TypeError, "fields must be a list"),
    (lambda b: b.sample(1, out=[]), TypeError, "out for the batch must be a dict"),
    (lambda b: b.sample(1, out={"rewards": 0}), ValueError, "unknown key 'rewards'"),
    (lambda b: b.sample(1, out={"reward": [0]}), TypeError, "must be a NumPy array"),
    (lambda b: b.sample(1, out={"reward": np.zeros(1)}), ValueError, "must be float32 of shape"),
    (lambda b: b.sample(2, out={"handle": np.zeros(4, int)[::2]}), ValueError, "C-contiguous"),
    (lambda b: b.sample(1, out={"handle": np.frombuffer(bytes(8), int)}), ValueError, "writable"),
    (lambda b: b.sample_sequences(1, 0), ValueError, "length must be at least 1"),
    (lambda b: b.sample_sequences(1, 1, burn_in=-1), ValueError, "burn_in must be at least 0"),
    (lambda b: b.sample_sequences(2**31 - 1, 2**31 - 1), (ValueError, MemoryError), None),
    (lambda b: b.get([0]), IndexError, "handles must name stored steps, got 0"),
    (lambda b: b.get(-1), IndexError, "got -1"),
    (lambda b: b.get(1, burn_in=1), ValueError, "give length too"),
    (lambda b: b.get(1, length=2, n_step=2), ValueError, "must be None with length"),
    (lambda b: b.get_priorities(2**62), IndexError, "handles must name stored steps"),
    (lambda b: b.update_priorities([1, 2], [1]), ValueError, r"priorities must have shape \(2,\)"),
    (lambda b: b.update_priorities([1, 2], [1]), ValueError, "priorities must have shape"),
    (lambda b: b.update_priorities([1.5], [1]), ValueError, "handles must fit int64"),
    (lambda b: b.update_priorities([True], [1]), TypeError, "handles must hold integers"),
    (lambda b: b.set_extras([1], {"other": 0}), ValueError, "unknown key"),
    (lambda b: b.set_extras([1, 2], {"mask": [0, 1, 0]}), ValueError, "must have shape"),
    (lambda b: b.replace(1, 0, 0, obs(), False), ValueError, "eviction="),
    (lambda b: b.eviction_candidates(), ValueError, "eviction="),
    (lambda b: b.get_snapshots(1), ValueError, "snapshots=True"),
    (lambda b: b.end_episodes(bootstrap=1), ValueError, "admission="),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_a_bad_call_is_refused(call, error, message):
    buffer = make()
    buffer.extend(**rows(5))
    assert_refused(buffer, error, message, lambda: call(buffer))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"env_ids": [0, 0]}, ValueError, "env_ids must be distinct"),
        ({"env_ids": [0, 2]}, IndexError, r"env_ids must be in \[0, 2\)"),
        ({"env_ids": [1]}, ValueError, "must have shape"),
        ({"reward": 1.0}, ValueError, r"reward must have shape \(2,\)"),
        ({"terminated": [0, 1]}, ValueError, r"info\['final_obs'\]\[1\] must hold"),
        ({"truncated": 1, "info": {"final_obs": [obs(), None]}}, ValueError, "final_obs"),
        ({"truncated": 1, "info": {"final_obs": [obs(), obs(0)]}}, ValueError, "must have shape"),
        ({"info": 3}, TypeError, "info must be a dict"),
        ({"duration": [1, -1]}, ValueError, "duration must be finite and at least 0"),
        ({"snapshot": b"ab"}, ValueError, "snapshot must be a list of 2"),
        ({"snapshot": [b"a", "b"]}, TypeError, "snapshot must hold bytes"),
    ],
)
def test_a_bad_vector_step_is_refused(changes, error, message):
    buffer = make(num_envs=2, autoreset="same_step", durations=True, snapshots=True)
    buffer.add(**rows(2, truncated=False))
    changes = {"truncated": False} | changes
    assert_refused(buffer, error, message, lambda: buffer.add(**rows(2, **changes)))


def test_draws_that_cannot_be_made_are_refused():
    buffer = make(sampler={"p": Prioritized(epsilon=0, draw="distinct"), "u": ecore.Uniform()})
    assert_refused(buffer, ValueError, "empty buffer", lambda: buffer.sample(1, channel="u"))
    handles = buffer.extend(**rows(3), priority=[1, 0, 1])
    assert_refused(buffer, ValueError, r"one of \['p', 'u'\]", lambda: buffer.sample(1))
    assert_refused(buffer, ValueError, "at most 2", lambda: buffer.sample(3, channel="p"))
    buffer.update_priorities(handles, [0, 0, 0], channel="p")
    assert_refused(buffer, ValueError, "every priority is 0", lambda: buffer.sample(1, channel="p"))
    update = buffer.update_priorities
    assert_refused(buffer, ValueError, "finite", lambda: update(handles[0], -1, channel="u"))


@pytest.mark.parametrize("options", [{}, {"admission": ecore.WholeEpisodes()}])
def test_pinned_steps_are_never_pushed_out(options):
    eviction = ecore.PrioritizedEviction()
    buffer = make(demonstrations=ecore.Demonstrations(), eviction=eviction, **options)
    pinned = buffer.extend(**rows(2, terminated=True), pinned=True)
    buffer.extend(**rows(2, terminated=True))
    assert_refused(buffer, ValueError, "no room", lambda: buffer.extend(**rows(3), pinned=True))
    message = "whole episodes" if options else "must not name a pinned step"
    assert_refused(buffer, ValueError, message, lambda: buffer.add(**step(), evict=pinned[0]))
    assert_refused(buffer, ValueError, message, lambda: buffer.replace(pinned[0], 0, 0, obs(), 0))
    buffer.extend(**rows(2, terminated=True), pinned=True)
    assert_refused(buffer, ValueError, "hold 4 of the 4 places", lambda: buffer.add(**step()))


def fail(*_):
    raise KeyError("the user's own fault")


class Callback:
    """A function that can be made to go wrong, and that pickles the same either way."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments):
        return self.function(*arguments)

    def __reduce__(self):
        return str, ()


@pytest.mark.parametrize(
    ("name", "function", "error", "message"),
    [
        ("compute_reward", fail, KeyError, "own fault"),
        ("compute_reward", lambda a, d, i: 0.0, ValueError, "compute_reward must have shape"),
        ("compute_reward", lambda a, d, i: a * math.nan, ValueError, "must be finite"),
        ("compute_reward", lambda a, d, i: None, TypeError, "compute_reward must hold"),
        ("compute_terminated", lambda a, d, i: a + 0.5, ValueError, "must fit bool"),
    ],
)
def test_a_failed_hindsight_callback_changes_nothing(name, function, error, message):
    callbacks = {"compute_reward": Callback(lambda a, d, i: a), name: Callback(function)}
    hindsight = ecore.Hindsight(**callbacks)
    buffer = ReplayBuffer(4, obs=GOALS, action=Field(), hindsight=hindsight, seed=0)
    goals = dict.fromkeys(GOALS, 1)
    buffer.add(goals, 0, 0, goals, False)
    assert_refused(buffer, error, message, lambda: buffer.sample(20))
    assert_refused(buffer, ValueError, "hindsight", lambda: buffer.sample_sequences(1, 1))


@pytest.mark.parametrize(
    ("name", "function", "error", "message"),
    [
        ("admit", fail, KeyError, "own fault"),
        ("admit", lambda episode: None, TypeError, "the result of admit"),
        ("admit", lambda episode: episode["reward"] > 0, ValueError, "must have shape"),
        ("score", fail, KeyError, "own fault"),
        ("score", lambda episode: math.nan, ValueError, "score must be finite"),
        ("score", lambda episode: -1, ValueError, "score must be at least 0"),
        ("score", lambda episode: 1e308, ValueError, "score must be small enough"),
        ("score", lambda episode: episode["reward"], TypeError, "score must be a number"),
    ],
)
def test_a_failed_episode_callback_loses_nothing_and_can_be_retried(name, function, error, message):
    callbacks = {"admit": Callback(lambda _: True), "score": Callback(lambda _: 1)}
    buffer = ReplayBuffer(
        8,
        obs=Field(),
        action=Field(),
        autoreset="next_step",
        admission=ecore.WholeEpisodes(admit=callbacks["admit"]),
        sampler=ecore.EpisodePrioritized(callbacks["score"]),
    )
    buffer.extend([0, 1], 0, [1, 1], [1, 2], False)
    good, callbacks[name].function = callbacks[name].function, function
    assert_refused(buffer, error, message, lambda: buffer.add(2, 0, 1, 3, True))
    assert_refused(buffer, error, message, lambda: buffer.extend([7, 8], 0, [1, 1], [8, 9], False))
    assert_refused(buffer, error, message, lambda: buffer.end_episodes(bootstrap=5))
    callbacks[name].function = good
    buffer.add(2, 0, 1, 3, True)
    assert buffer.episodes()["length"].tolist() == [3]


def test_a_callback_may_use_its_own_buffer():
    def admit(episode):
        buffer.clear()
        return True

    buffer = make(admission=ecore.WholeEpisodes(admit=admit))
    assert buffer.extend(**rows(2, terminated=True)).tolist() == [-1, -1]
    assert (len(buffer), buffer.num_waiting) == (0, 0)


ENERGY = ecore.EpisodePrioritized(ecore.TrajectoryEnergy(key="position"))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ReplayBuffer(0, obs=Field(), action=Field()), ValueError, "capacity"),
        (lambda: make(obs=(4,)), TypeError, r"obs\[0\] must be a Field"),
        (lambda: make(obs={1.5: Field()}), TypeError, "must be strings or integers"),
        (lambda: make(n_step=3), ValueError, "gamma must be given"),
        (lambda: make(num_envs=0), ValueError, "num_envs"),
        (lambda: make(autoreset="next"), ValueError, "autoreset must be one of"),
        (lambda: make(sampler=Prioritized), TypeError, "sampler must be"),
        (lambda: make(sampler={}), TypeError, "sampler must be"),
        (lambda: make(demonstrations=True), TypeError, "must be a Demonstrations"),
        (lambda: make(seed=-1), ValueError, "seed"),
        (lambda: make(hindsight=ecore.Hindsight(fail)), ValueError, "the array 'achieved_goal'"),
        (lambda: make(sampler=ENERGY), ValueError, "vector of at least 3"),
        (lambda: make(sampler={"a": ENERGY, "b": ENERGY}), ValueError, "only one channel"),
        (
            lambda: make(sampler=None, eviction=ecore.PrioritizedEviction()),
            ValueError,
            "needs priorities",
        ),
        (
            lambda: make(sampler=None, demonstrations=ecore.Demonstrations(bonus=1)),
            ValueError,
            "needs priorities",
        ),
        (
            lambda: make(eviction=ecore.PrioritizedEviction(channel="a")),
            ValueError,
            "channel must be one of",
        ),
        (
            lambda: ReplayBuffer(10**9, obs=Field((4, 84, 84), "uint8"), action=Field()),
            ValueError,
            r"would take 28,2\d\d.\d GB.*compress=True",
        ),
        (lambda: Field((-1,)), ValueError, "shape"),
        (lambda: Field((), object), TypeError, "dtype must be"),
        (lambda: Frames((5, 2), stack=2), ValueError, "stack must divide"),
        (lambda: Frames((4, 2), axis=2), ValueError, "axis"),
        (lambda: Prioritized(alpha=-1), ValueError, "alpha"),
        (lambda: Prioritized(draw="ranked"), ValueError, "draw must be one of"),
        (lambda: ecore.Hindsight("reward"), TypeError, "must be a function"),
        (lambda: ecore.InsertLimit(0), ValueError, "inserts_per_sample"),
    ],
)
def test_bad_options_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "disguise",
    [
        lambda a: a.tolist(),
        lambda a: a.astype(np.float64),
        lambda a: a.astype(np.float32),
        lambda a: a.astype(np.float16),
        lambda a: a.astype(">f4"),
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=0)[::2],
        lambda a: a[..., None],
        read_only,
    ],
)
def test_untidy_arrays_work_like_clean_ones(disguise):
    clean = rows(3, reward=np.float32([1, 2, 3]), terminated=np.array([False, True, False]))
    tidy, untidy = make(), make()
    handles = tidy.extend(**clean)
    untidy.extend(**tree_map(disguise, clean))
    tidy.update_priorities(handles, [1, 2, 3])
    untidy.update_priorities(disguise(handles), disguise(np.array([1.0, 2, 3])))
    assert pickle.dumps(tidy) == pickle.dumps(untidy)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"]
)
def test_every_kind_of_scalar_is_stored_as_its_value(dtype):
    buffer = ReplayBuffer(20, obs=Field((), dtype), action=Field((), dtype))
    ones = [1, 1.0, True, np.True_, np.int8(1), np.int64(1), np.float32(1), np.ones(()), [1]]
    batch = buffer.get([buffer.add(one, one, one, one, one) for one in ones])
    for key in ("obs", "action", "reward", "next_obs", "terminated"):
        assert (batch[key] == 1).all()
    assert batch["obs"].dtype == dtype


@pytest.mark.parametrize("width", [0, 1, 2, 3, 5, 8, 15, 17, 33, 63, 64, 100, 129, 256, 257, 700])
def test_fields_of_every_width_come_back_bit_for_bit(width):
    buffer = ReplayBuffer(150, obs=Field(width, "uint8"), action=Field((), "uint8"))
    states = np.random.default_rng(width).integers(256, size=(151, width), dtype=np.uint8)
    handles = buffer.extend(states[:-1], 7, np.zeros(150), states[1:], False)
    batch = pickle.loads(pickle.dumps(buffer)).get(handles, n_step=2)
    assert np.array_equal(batch["obs"], states[:-1])
    assert np.array_equal(batch["next_obs"], states[np.minimum(np.arange(2, 152), 150)])


def test_calls_too_long_for_one_chunk_give_the_same_results():
    count = 80_000
    buffer = ReplayBuffer(count, obs=Field(), action=Field(), sampler=Prioritized(epsilon=0))
    states = np.arange(count + 5)
    handles = buffer.extend(states, 0, states, states + 1, False)
    assert buffer.update_priorities(handles, states) == count
    batch = buffer.sample(150_000, n_step=2, gamma=1, fields=["obs", "priority", "step_rewards"])
    assert np.array_equal(batch["priority"], batch["obs"])
    assert np.array_equal(batch["step_rewards"][:, 0], batch["obs"])


def test_empty_batches_have_the_declared_shapes():
    buffer = make()
    nothing = tree_map(lambda array: array[:0], rows(1))
    assert buffer.extend(**nothing).shape == (0,)
    assert buffer.get([])["obs"]["sensors"][1].shape == (0, 2, 2)
    assert buffer.update_priorities([], []) == 0
    assert buffer.episodes()["length"].shape == buffer.handles().shape == (0,)
    buffer.add(**step())
    assert buffer.sample_sequences(0, 3)["reward"].shape == (0, 3)
    assert make(num_envs=2).add(**nothing, env_ids=[]).shape == (0,)


def test_inputs_are_copied_and_outputs_are_fresh():
    buffer, given = make(), rows(1)
    buffer.extend(**given)
    first = buffer.sample(2)
    kept = tree_map(np.copy, first)
    tree_map(lambda array: array.fill(0), given)
    assert same(buffer.sample(2), kept)
    buffer.extend(**given)
    buffer.sample(2)
    assert same(first, kept)


def test_out_is_filled_in_place_and_what_it_lacks_is_fresh():
    buffer, twin = make(), make()
    for one in (buffer, twin):
        one.extend(**rows(4, reward=[1, 2, 3, 4]))
    out = tree_map(np.zeros_like, twin.get(twin.handles()))
    del out["weight"], out["obs"]["position"]
    batch = buffer.sample(4, out=out)
    assert same(batch, twin.sample(4))
    assert batch["reward"] is out["reward"]
    assert batch["obs"]["sensors"][1] is out["obs"]["sensors"][1]


@pytest.mark.heavy
def test_tensors_work_as_inputs_and_as_out():
    torch = pytest.importorskip("torch")
    buffer = make()
    handles = buffer.extend(**tree_map(torch.as_tensor, rows(2, reward=[5, 5])))
    errors = torch.tensor([[2.0], [3.0]], requires_grad=True)
    buffer.update_priorities(torch.as_tensor(handles), errors)
    assert buffer.get_priorities(handles) == pytest.approx([2, 3], abs=1e-5)
    out = {"reward": torch.zeros(3)}
    assert buffer.sample(3, out=out)["reward"] is out["reward"]
    assert out["reward"].tolist() == [5, 5, 5]
    with pytest.raises(TypeError, match="needs no gradient"):
        buffer.sample(3, out={"reward": torch.zeros(3, requires_grad=True)})
