"""Pickles that earlier releases wrote open whole, for ever, though they name private modules.

`saved/v<N>/pickles` holds one of each kind, as format version N wrote it. Those files never change.
`python -m tests.persistence.test_saved_pickles` adds any that are missing.
"""

import io
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ecore
from ecore import backends, compat, episodic
from ecore._persistent.state import FORMAT_VERSION
from tests.support.specimens import SPECIMENS, assert_identical, contents, reached

SAVED = Path(__file__).parent / "saved"
CURRENT = SAVED / f"v{FORMAT_VERSION}"
KEYS = np.arange(24.0).reshape(8, 3) ** 2 % 7


def stored(name):
    """Runs the test with each version's pickle of this name, which may be a pattern."""
    paths = sorted(SAVED.glob(f"v*/pickles/{name}"))
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parents[1].name}-{p.stem}")


# The tests' one callback is stored by name, so that the tests' own modules are free to move.
def dump(thing, path):
    with path.open("wb") as file:
        pickler = pickle.Pickler(file, protocol=4)
        pickler.persistent_id = lambda value: "reached" if value is reached else None
        pickler.dump(thing)


def load(path):
    with path.open("rb") as file:
        unpickler = pickle.Unpickler(file)
        unpickler.persistent_load = {"reached": reached}.__getitem__
        return unpickler.load()


def options():
    return [
        ecore.Field((2, 3), "int16"),
        ecore.Frames((4, 8, 8), stack=4, compress=True),
        ecore.Uniform(draw="distinct"),
        ecore.Prioritized(alpha=0.5, beta=ecore.LinearSchedule(0.4, 1, 100), normalize="batch"),
        ecore.EpisodePrioritized(ecore.TrajectoryEnergy(), temperature=2, floor=0.1),
        ecore.Demonstrations(bonus=0.5, relative=True),
        ecore.InsertLimit(4, head_start=10, timeout=1),
        ecore.Hindsight(reached, strategy="final", k=2),
        ecore.WholeEpisodes(admit="positive_reward"),
        ecore.PrioritizedEviction(alpha=0.3, candidates=5),
    ]


def index_option():
    return ecore.KnnIndex("obs.state", metric="cosine", backend="numpy")


def results():
    kinds = (getattr(episodic, name) for name in sorted(episodic.__all__))
    tuples = [kind for kind in kinds if issubclass(kind, tuple)]
    return [kind(*(KEYS + i for i in range(len(kind._fields)))) for kind in tuples]


def errors():
    return [ecore.CheckpointError("damaged"), ecore.BackendUnavailableError("missing")]


def index_on(name):
    index = backends.create(name, 20, 3)
    index.set(np.arange(0, 16, 2), KEYS)
    return index


def routed_index():
    """What "auto" builds beside a GPU. Without one, its tree answers."""
    from ecore.backends._routed import RoutedBackend

    index = RoutedBackend(20, 3)
    index.set(np.arange(0, 16, 2), KEYS)
    return index


def buffer_with_steps(directory="/tmp"):
    fields = {"obs": ecore.Field(3), "action": ecore.Frames(3, "float32", compress=True)}
    buffer = ecore.ReplayBuffer(5, **fields, directory=directory, seed=0)
    buffer.extend(KEYS[:-1], -KEYS[1:], np.arange(7), KEYS[1:], False)
    return buffer


def lru_knn():
    table = compat.LRU_KNN(6, 3, "maze", backend="kdtree")
    for value, key in enumerate(KEYS):
        table.add(key, value)
    return table


def qdnd():
    dictionary = compat.QDND(6, 3, 2, return_additional_data=True, backend="kdtree")
    dictionary.add(KEYS, np.arange(8) % 2, np.arange(8.0), [{"step": i} for i in range(8)])
    return dictionary


def dictionary_module():
    from ecore.integrations.torch import DictionaryModule

    return DictionaryModule(SPECIMENS["dictionary"].used(), learning_rate=0.01)


def trained_dqn():
    from ecore.integrations.sb3 import PrioritizedDQN

    sizes = {"policy_kwargs": {"net_arch": [4]}, "buffer_size": 50, "learning_starts": 10}
    return PrioritizedDQN("MlpPolicy", "CartPole-v1", device="cpu", seed=0, **sizes).learn(20)


def sb3_buffer():
    from gymnasium import spaces

    from ecore.integrations.sb3 import ReplayBuffer

    box, actions = spaces.Box(-9, 9, (3,)), spaces.Discrete(2)
    buffer = ReplayBuffer(20, box, actions, "cpu", n_steps=2, gamma=0.5, seed=0)
    for t in range(7):
        buffer.add(KEYS[[t]], KEYS[[t + 1]], np.array([t % 2]), np.array([t]), [t == 3], [{}])
    return buffer


def her_buffer():
    from gymnasium import spaces

    from ecore.integrations.sb3 import HerReplayBuffer

    names = "observation", "achieved_goal", "desired_goal"
    goals = spaces.Dict(dict.fromkeys(names, spaces.Box(-9, 9, (3,))))
    buffer = HerReplayBuffer(
        20, goals, spaces.Discrete(2), None, "cpu", copy_info_dict=True, seed=0
    )
    for t in range(7):
        obs, next_obs = (dict.fromkeys(names, KEYS[[row]]) for row in (t, t + 1))
        buffer.add(obs, next_obs, np.array([t % 2]), np.array([t]), [t == 3], [{"time": t}])
    return buffer


BUILDERS = {
    "disk_buffer": buffer_with_steps,
    **{one.__name__: one for one in (index_option, routed_index, her_buffer)},
    **{one.__name__: one for one in (options, results, errors, lru_knn, qdnd)},
    **{one.__name__: one for one in (dictionary_module, sb3_buffer)},
    **{f"backend-{n}": partial(index_on, n) for n in ("kdtree", "numpy", "faiss-cpu", "torch")},
    **{
        f"specimen-{name}": partial(ecore.load, CURRENT / f"{name}.ecore", **specimen.callbacks)
        for name, specimen in SPECIMENS.items()
    },
}


def test_the_current_format_has_a_pickle_of_each_kind():
    assert {path.stem for path in CURRENT.glob("pickles/*")} == {*BUILDERS, "sb3_model"}


@pytest.mark.heavy
def test_new_pickles_name_only_these_private_modules():
    pytest.importorskip("stable_baselines3")
    named = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    for build in BUILDERS.values():
        Listing(io.BytesIO(pickle.dumps(build()))).load()
    backend_modules = "base", "faiss_cpu", "kdtree", "numpy", "routed", "torch"
    assert {name for name in named if name.startswith("ecore") and "._" in name} == {
        *("ecore._persistent", "ecore._persistent.spool", "ecore.integrations.sb3._her"),
        *(f"ecore.backends._{name}" for name in backend_modules),
    }


@stored("specimen-*")
def test_a_memory_holds_what_its_file_holds_and_goes_on(path):
    name = path.stem.removeprefix("specimen-")
    specimen, thing = SPECIMENS[name], load(path)
    twin = ecore.load(path.parents[1] / f"{name}.ecore", **specimen.callbacks)
    assert type(thing) is type(twin)
    assert_identical(contents(thing), contents(twin))
    assert_identical(*(specimen.step(one, np.random.default_rng(0)) for one in (thing, twin)))


@stored("options.*")
def test_options_are_equal_to_new_ones(path):
    assert load(path) == options()


@stored("index_option.*")
def test_an_index_option_is_equal_to_a_new_one(path):
    assert load(path) == index_option()


@stored("disk_buffer.*")
def test_a_buffer_on_disk_returns_to_its_folder_and_draws_the_same_batches(path):
    buffer, twin = load(path), buffer_with_steps(directory=None)
    assert buffer.directory == "/tmp"
    assert_identical(buffer.get(buffer.handles()), twin.get(twin.handles()))
    assert_identical(buffer.sample(16), twin.sample(16))


@stored("routed_index.*")
def test_an_index_that_was_beside_a_gpu_finds_its_keys(path):
    assert_identical(load(path).search(KEYS + 0.1, 3), index_on("numpy").search(KEYS + 0.1, 3))


@stored("results.*")
def test_result_tuples_keep_their_types_and_fields(path):
    for result in load(path):
        assert type(result) is getattr(episodic, type(result).__name__)
        assert_identical(list(result), [KEYS + i for i in range(len(result._fields))])


@stored("errors.*")
def test_errors_keep_their_types_and_messages(path):
    assert [(type(e), str(e)) for e in load(path)] == [(type(e), str(e)) for e in errors()]


@stored("backend-*")
@pytest.mark.heavy
def test_a_backend_finds_its_keys(path):
    name = path.stem.removeprefix("backend-")
    if name not in backends.available():
        pytest.skip(f"{name} is not installed")
    index = load(path)
    assert index.name == name
    assert_identical(index.search(KEYS + 0.1, 3), index_on("numpy").search(KEYS + 0.1, 3))


@stored("lru_knn.*")
def test_lru_knn_keeps_its_values_and_its_order_of_use(path):
    def go_on(table):
        table.add([9, 9, 9], 9.0)
        return table.states, table.q_values_decay, table.knn_value([1, 2, 3], 2)

    assert_identical(go_on(load(path)), go_on(lru_knn()))


@stored("qdnd.*")
def test_qdnd_keeps_its_entries_and_their_additional_data(path):
    assert_identical(load(path).query(KEYS[:2], 1, 2), qdnd().query(KEYS[:2], 1, 2))


@stored("dictionary_module.*")
@pytest.mark.heavy
def test_the_torch_module_gives_the_same_values(path):
    keys = pytest.importorskip("torch").tensor(KEYS).float()
    assert_identical(*(module(keys).detach() for module in (load(path), dictionary_module())))


@stored("sb3_buffer.*")
@pytest.mark.heavy
def test_an_sb3_buffer_draws_the_same_samples(path):
    pytest.importorskip("stable_baselines3")
    assert_identical(load(path).sample(16), sb3_buffer().sample(16))


@stored("her_buffer.*")
@pytest.mark.heavy
def test_a_hindsight_buffer_relabels_the_same_samples_with_their_infos(path):
    pytest.importorskip("stable_baselines3")

    class Environments:
        def env_method(self, name, achieved, desired, infos, indices):
            return [np.array([100 + info["time"] for info in infos])]

    buffers = load(path), her_buffer()
    for buffer in buffers:
        buffer.set_env(Environments())
    samples = [buffer.sample(16) for buffer in buffers]
    assert samples[0].rewards.max() >= 100
    assert_identical(*samples)


@stored("sb3_model.*")
@pytest.mark.heavy
def test_a_saved_sb3_model_finds_its_buffers_class_and_trains_on(path):
    gym, _ = pytest.importorskip("gymnasium"), pytest.importorskip("stable_baselines3")
    from ecore.integrations import sb3

    model = sb3.PrioritizedDQN.load(path, gym.make("CartPole-v1"), device="cpu")
    assert type(model.replay_buffer) is sb3.ReplayBuffer
    assert len(model.learn(20).replay_buffer.memory) == 20


if __name__ == "__main__":
    folder = CURRENT / "pickles"
    folder.mkdir(exist_ok=True)
    for name, build in BUILDERS.items():
        if not (folder / f"{name}.pickle").exists():
            dump(build(), folder / f"{name}.pickle")
    if not (folder / "sb3_model.zip").exists():
        trained_dqn().save(folder / "sb3_model.zip")
