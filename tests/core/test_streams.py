"""Seeds in every form, `reseed`, `load(seed=)`, and what a child process draws."""

import copy
import multiprocessing
import pickle
import random
import warnings

import numpy as np
import pytest

import ecore
from ecore import compat

STATES = np.arange(201.0)


def buffer(seed, **options):
    made = ecore.ReplayBuffer(200, obs=ecore.Field(), action=ecore.Field(), seed=seed, **options)
    made.extend(STATES[:-1], 0, np.ones(200), STATES[1:], False)
    return made


def dictionary(seed):
    made = ecore.DifferentiableDictionary(200, 1, seed=seed, backend="kdtree")
    made.write(STATES[:200, None], STATES[:200])
    return made


def baselines(seed):
    made = compat.PrioritizedReplayBuffer(200, 0.6, seed=seed)
    for state in STATES[:200]:
        made.add(state, 0, 0, state + 1, False)
    return made


def qdnd(seed):
    made = compat.QDND(200, 1, 1, seed=seed, backend="kdtree")
    made.add(STATES[:200, None], 0, STATES[:200])
    return made


def uniform_baselines(seed):
    made = compat.ReplayBuffer(200, seed=seed)
    for state in STATES[:200]:
        made.add(state, 0, 0, state + 1, False)
    return made


def frame_history(seed):
    made = compat.FrameHistoryBuffer(200, 1, lander=True, seed=seed)
    for state in STATES:
        made.store_effect(made.store_frame([state]), 0, 0, False)
    return made


def with_dict_of_steps(made):
    numbers = dict.fromkeys(["act", "rew", "don", "first", "reps"], 0)
    made.add({"n": 200, "obs": STATES[:-1], "nobs": STATES[1:], **numbers})
    return made


def fast(seed):
    return with_dict_of_steps(compat.FastReplayBuffer(200, visual_data=False, seed=seed))


def figar(seed):
    return with_dict_of_steps(compat.FiGARReplayBuffer(200, seed=seed))


def draw(thing):
    if isinstance(thing, ecore.ReplayBuffer):
        return tuple(thing.sample(12)["obs"])
    if isinstance(thing, ecore.DifferentiableDictionary):
        return tuple(thing.sample_keys(12).ravel())
    if isinstance(thing, compat.QDND):
        return tuple(thing.sample_embeddings(12).ravel())
    if isinstance(thing, compat.FastReplayBuffer):
        return tuple(thing.get_random_batch(12)["obs"])
    return tuple(thing.sample(12)[0].ravel())


def report(pipe, work, arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # Earlier tests' garbage may give one.
        pipe.send((work(*arguments), [str(one.message) for one in caught]))


def in_child(work, *arguments, method="fork"):
    """What the function returns in a new process, and the warnings that it gives there."""
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=report, args=(theirs, work, arguments))
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


every_kind = pytest.mark.parametrize("build", [buffer, dictionary, baselines, qdnd])
pytestmark = pytest.mark.filterwarnings("error:this object", "ignore:.*fork")

SEEDS = {
    "huge": lambda n: 2**200 + n,
    "list": lambda n: [n, 7],
    "array": lambda n: np.array([n, 7], np.uint32),
    "sequence": np.random.SeedSequence,
    "spawned": lambda n: np.random.SeedSequence(0).spawn(3)[n],
    "bits": np.random.Philox,
    "generator": np.random.default_rng,
    "legacy": np.random.RandomState,
}


@every_kind
@pytest.mark.parametrize("form", SEEDS.values(), ids=SEEDS)
def test_a_seed_may_have_any_form_that_numpy_takes(build, form):
    first, thing = draw(build(form(1))), build(form(2))
    assert draw(pickle.loads(pickle.dumps(thing))) == draw(thing) != first
    thing.reseed(form(1))
    assert draw(thing) == first


def test_forms_that_numpy_treats_alike_are_alike():
    forms = [5, np.int8(5), [5], np.random.SeedSequence(5)]
    assert len({draw(buffer(seed)) for seed in forms}) == 1
    keys = [ecore.RandomProjection(9, 8, seed=seed)(np.arange(9)) for seed in [*forms, [5, 1]]]
    assert len({key.tobytes() for key in keys}) == 2


def test_one_generator_seeds_many_objects_differently():
    generator = np.random.default_rng(0)
    assert draw(buffer(generator)) != draw(buffer(generator))


@pytest.mark.parametrize("seed", [-1, 0.5, "7", True, [1, -2], [[1], "a"], {1: 2}])
def test_a_bad_seed_is_refused_and_the_stream_stays(seed):
    thing = buffer(0)
    with pytest.raises((TypeError, ValueError), match="seed must"):
        thing.reseed(seed)
    assert draw(thing) == draw(buffer(0))


@pytest.mark.parametrize("build", [buffer, dictionary, baselines])
def test_load_resumes_unless_it_is_given_a_seed(build, tmp_path):
    thing, path = build(0), tmp_path / "file"
    draw(thing)
    thing.save(path)
    assert draw(ecore.load(path)) == draw(thing)
    assert draw(ecore.load(path, seed=3)) == draw(build(3))
    assert draw(ecore.load(path, seed=None)) != draw(ecore.load(path, seed=None))


def test_what_never_draws_takes_no_seed(tmp_path):
    ecore.SumSegmentTree(4).save(tmp_path / "tree")
    with pytest.raises(TypeError, match="seed"):
        ecore.load(tmp_path / "tree", seed=1)


def test_an_adapter_is_reseeded_before_its_first_step():
    early = compat.PrioritizedReplayBuffer(200, 0.6)
    early.reseed(4)
    early = pickle.loads(pickle.dumps(early))
    for state in STATES[:200]:
        early.add(state, 0, 0, state + 1, False)
    assert draw(early) == draw(baselines(4))


# Each adapter is listed with the module whose global stream its original draws from.
every_adapter = pytest.mark.parametrize(
    ("build", "module"),
    [(build, random) for build in (baselines, uniform_baselines, frame_history)]
    + [(build, np.random) for build in (fast, figar, qdnd)],
)


def draw_after(module, seed, thing):
    module.seed(seed)
    return draw(thing)


@every_adapter
def test_global_seeds_reach_an_adapter_and_its_copies(build, module, tmp_path):
    module.seed(0)
    first = draw(build(None))
    thing = build(None)
    assert first == draw_after(module, 0, thing) != draw(thing)
    assert first != draw_after(module, 1, thing)
    assert first == draw_after(module, 0, pickle.loads(pickle.dumps(thing)))
    if build is not qdnd:
        thing.save(tmp_path / "file")
        assert first == draw_after(module, 0, ecore.load(tmp_path / "file"))
        assert draw(ecore.load(tmp_path / "file", seed=3)) == draw(build(3))


@every_adapter
def test_an_adapter_with_its_own_stream_leaves_the_global_one_alone(build, module):
    module.seed(0)
    expected = module.random()
    module.seed(0)
    reseeded = build(None)
    reseeded.reseed(3)
    assert draw(pickle.loads(pickle.dumps(reseeded))) == draw(reseeded) == draw(build(3))
    assert module.random() == expected


@every_adapter
def test_a_child_mixes_its_number_into_the_global_stream_or_takes_a_fresh_one(build, module):
    thing = pickle.loads(pickle.dumps(build(None)))
    first, second = (in_child(draw_after, module, 1, thing) for _ in range(2))
    assert first != second
    assert first == in_child(draw_after, module, 1, pickle.loads(pickle.dumps(build(None))))
    first, second = (in_child(lambda: thing.reseed() or draw(thing)) for _ in range(2))
    assert first != second


@pytest.mark.parametrize("build", [buffer, dictionary])
def test_an_unseeded_object_takes_a_fresh_stream_in_each_child(build):
    thing = build(None)
    twin = pickle.loads(pickle.dumps(thing))
    (first, said), (second, _) = in_child(draw, thing), in_child(draw, thing)
    parents = draw(thing)
    assert (len({first, second, parents}), said) == (3, [])
    assert parents == draw(twin)


@every_kind
@pytest.mark.parametrize("copied", [False, True])
def test_the_children_of_a_seeded_object_differ_and_the_run_repeats(build, copied):
    def run():
        thing = build(1)
        work = (lambda: draw(copy.deepcopy(thing))) if copied else (lambda: draw(thing))
        grandchild = in_child(lambda: in_child(work)[0])
        return [in_child(work), in_child(work), grandchild, (draw(thing), [])]

    first = run()
    assert len({drawn for drawn, _ in first}) == 4
    assert first == run()
    assert first[-1] == (draw(build(1)), [])


def test_the_tasks_of_a_pool_draw_differently_from_an_unseeded_object():
    thing = buffer(None)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert len(set(pool.map(draw, [thing, thing], chunksize=1))) == 2


def test_a_child_that_only_saves_keeps_its_parents_stream(tmp_path):
    thing = buffer(0)
    in_child(thing.save, tmp_path / "file")
    assert draw(ecore.load(tmp_path / "file")) == draw(thing)


@pytest.mark.parametrize("build", [buffer, dictionary])
def test_runs_that_load_an_object_that_was_never_seeded_differ(build, tmp_path):
    thing = build(None)
    assert draw(copy.deepcopy(thing)) == draw(thing)
    copy.deepcopy(thing).save(tmp_path / "file")
    assert draw(ecore.load(tmp_path / "file")) != draw(ecore.load(tmp_path / "file"))


@every_kind
def test_a_child_that_reseeds_draws_by_that_seed_alone(build):
    thing = build(1)
    assert in_child(lambda: thing.reseed(2) or draw(thing)) == (draw(build(2)), [])


@pytest.mark.heavy
def test_a_spawned_child_follows_the_rule_for_fork():
    unseeded, seeded = buffer(None), buffer(1)
    drawn, said = in_child(draw, unseeded, method="spawn")
    assert (drawn != draw(unseeded), said) == (True, [])
    drawn = in_child(draw, seeded, method="spawn")
    assert drawn == in_child(draw, buffer(1)) != in_child(draw, seeded)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_workers_of_a_data_loader_draw_different_batches():
    data = pytest.importorskip("torch.utils.data")
    unseeded = buffer(None)

    class Batches(data.IterableDataset):
        def __iter__(self):
            return (unseeded.sample(12)["obs"] for _ in range(2))

    loader = data.DataLoader(Batches(), None, num_workers=2, multiprocessing_context="fork")
    assert len({tuple(batch.tolist()) for _ in range(2) for batch in loader}) == 8
