"""torch's tools treat a DictionaryModule as they treat a module whose entries are parameters."""

import copy
import io
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ecore

pytestmark = pytest.mark.heavy

KEYS, VALUES = [[0, 0], [1, 0], [0, 1]], [1, 2, 3]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def new_model(torch, *, filled=True, capacity=100, **options):
    from ecore.integrations.torch import DictionaryModule

    torch.manual_seed(0)
    dictionary = ecore.DifferentiableDictionary(capacity, 2, **{"k": 3, "delta": 0.5, **options})
    if filled:
        dictionary.write(KEYS, VALUES)
    head = DictionaryModule(dictionary, learning_rate=0.1)
    return torch.nn.Sequential(torch.nn.Linear(2, 2), head)


@pytest.fixture
def model(torch):
    return new_model(torch)


@pytest.fixture
def plain(torch, model):
    """The same model, with its three entries as an ordinary parameter."""

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.entries = torch.nn.Parameter(torch.tensor(entries(model), dtype=torch.float32))

        def forward(self, queries):
            kernels = 1 / ((queries[:, None] - self.entries[:, :2]).square().sum(-1) + 0.5)
            return (kernels * self.entries[:, 2]).sum(-1) / kernels.sum(-1)

    return torch.nn.Sequential(copy.deepcopy(model[0]), Head())


@pytest.fixture
def x(torch):
    return torch.tensor([[1.0, 1.0], [-2.0, 0.5]])


def entries(model):
    stored = model[1].dictionary.get(np.sort(model[1].dictionary.handles()))
    return np.column_stack([stored["key"], stored["value"]])


def assert_alike(model, plain):
    assert_allclose(entries(model), plain[1].entries.detach(), atol=1e-5)
    assert_allclose(model[0].weight.detach(), plain[0].weight.detach(), atol=1e-5)


def through_a_file(torch, state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("clip", [None, "norm", "value"])
def test_random_training_equals_that_of_plain_parameters(torch, model, plain, clip, scaled, fused):
    for one in (model, plain):
        rng = np.random.default_rng(0)
        optimizer = torch.optim.SGD(one.parameters(), lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)

        def backward(size, one=one, rng=rng, scaler=scaler):
            inputs = torch.tensor(rng.normal(size=(4, 2)), dtype=torch.float32)
            scaler.scale(size * (one(inputs) - 1).square().mean()).backward()

        for turn in range(24):
            backward(1000)
            [optimizer, one][rng.integers(2)].zero_grad(set_to_none=bool(rng.integers(2)))
            for _ in range(rng.integers(1, 3)):
                backward(np.inf if scaled and turn % 5 == 2 else rng.choice([0.01, 1]))
            if clip:
                scaler.unscale_(optimizer)
                getattr(torch.nn.utils, f"clip_grad_{clip}_")(one.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            if one is model:
                one[1].step()
        assert scaler.get_scale() == (2**11 if scaled else 1)
    assert_alike(model, plain)
    assert not np.allclose(entries(model)[:, 2], VALUES, atol=0.01)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("foreach", [False, True])
def test_cleared_gradients_are_not_applied(torch, model, x, set_to_none, foreach):
    before = entries(model)
    (torch.nan * model(x)).sum().backward()
    torch.optim.SGD(model.parameters(), foreach=foreach).zero_grad(set_to_none)
    assert model[1].step() == 0
    assert_array_equal(entries(model), before)


def test_clearing_between_the_two_steps_is_refused(torch, model, x):
    optimizer = torch.optim.SGD(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match=r"step\(\) before zero_grad"):
        model[1].step()


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_the_encoder_alone_never_gives_a_scaled_step(torch, model, x, fused):
    optimizer = torch.optim.SGD(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(x).sum() + torch.inf * model[0].bias.sum()).backward()
    scaler.step(optimizer)
    model[1].step()
    assert_allclose(entries(model)[:, 2].sum(), 6 if fused else 5.8, rtol=1e-6)


@pytest.mark.parametrize("autocast", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("encoder_steps_first", [False, True])
def test_gradients_that_no_scaler_reached_are_refused(
    torch, model, x, autocast, encoder_steps_first
):
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    with torch.autocast("cpu", autocast and getattr(torch, autocast), enabled=bool(autocast)):
        loss = model(x).float().sum()
    scaler.scale(loss).backward()
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in model]
    if encoder_steps_first:
        scaler.step(optimizers[0])
    for call in model[1].step, model[1].take_gradients:
        with pytest.raises(RuntimeError, match=r"parameters\(\) to the optimizer"):
            call()
    scaler.step(optimizers[1])
    model[1].step()
    assert_allclose(entries(model)[:, 2].sum(), 5.8, rtol=1e-4)


def test_only_a_live_and_enabled_scaler_counts_whenever_it_is_made(torch, model, x):
    class Scaler(torch.amp.GradScaler):
        pass

    def train(scaler):
        optimizer = torch.optim.SGD(model[0].parameters())
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return model[1].step()

    assert train(Scaler("cpu", enabled=False)) == 6
    with pytest.raises(RuntimeError, match="GradScaler"):
        train(Scaler("cpu"))
    model.zero_grad()
    garbage = Scaler("cpu")
    garbage.itself = garbage
    del garbage
    assert train(Scaler("cpu", enabled=False)) == 6


def test_a_backward_pass_trains_the_entries_exactly_when_it_is_for_the_marker(
    torch, model, plain, x
):
    for one in (model, plain):
        one(-x).sum().backward(inputs=list(one[0].parameters()))
        torch.autograd.grad(one(2 * x).sum(), list(one.parameters()))
        one(x).sum().backward(inputs=list(one.parameters()))
        (slopes,) = torch.autograd.grad(one(x).sum(), one[0].bias, create_graph=True)
        slopes.square().sum().backward(inputs=list(one[1].parameters()))
        torch.optim.SGD(one.parameters(), lr=0.1).step()
    assert model[1].step() == 12
    assert_alike(model, plain)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"weight_decay": 0.5}),
        ("Adam", {"weight_decay": 0.5, "maximize": True, "foreach": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.5, "foreach": True}),
    ],
)
def test_the_optimizers_rule_and_weight_penalties_leave_the_dictionary_alone(
    torch, model, x, name, options
):
    twin = copy.deepcopy(model)
    optimizer = getattr(torch.optim, name)(model[1].parameters(), lr=1, **options)
    torch.nn.init.normal_(model[1].marker)
    for _ in range(3):
        (sum(one.square().sum() for one in model.parameters()) + model(x).sum()).backward()
        optimizer.step()
        twin(x).sum().backward()
        assert model[1].step() == twin[1].step() == 6
    assert_array_equal(entries(model), entries(twin))


def test_clipping_inside_a_closure_is_followed(torch, model, plain, x):
    for one in (model, plain):

        def closure(one=one):
            one(x).sum().backward()
            torch.nn.utils.clip_grad_norm_(one.parameters(), 0.1)

        one(-x).sum().backward()
        torch.optim.SGD(one.parameters(), lr=0.1).step(closure)
    model[1].step()
    assert_alike(model, plain)


def test_a_frozen_dictionary_passes_gradients_on_and_keeps_none(model, plain, x):
    model[1].requires_grad_(False)
    for one in (model, plain):
        one(x).sum().backward()
    assert model[1].step() == 0
    assert_allclose(model[0].weight.grad, plain[0].weight.grad, rtol=1e-5)
    assert not model.requires_grad_(False)(x).requires_grad
    model.requires_grad_()(x).sum().backward()
    assert model[1].step() == 6


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_cast_model_still_trains_its_dictionary(torch, model, x, dtype):
    dtype = getattr(torch, dtype)
    model(x).sum().backward()
    model.to(dtype)(x.to(dtype)).sum().backward()
    assert model[1].step() == 12
    assert_allclose(entries(model)[:, 2].sum(), 5.6, rtol=1e-5)
    assert model.to("meta")[1].marker.is_meta


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_target_network_has_its_own_dictionary_until_it_is_updated(model, x, clone):
    model(x).sum().backward()
    target, before = clone(model), entries(model)
    assert (target[1].step(), model[1].step()) == (0, 6)
    assert_array_equal(entries(target), before)
    target.load_state_dict(model.state_dict())
    assert_array_equal(entries(target), entries(model))
    target(x).sum().backward()
    assert (target[1].step(), model[1].step()) == (6, 0)


@pytest.mark.parametrize("options", [{}, {"payload_dtype": str}, {"payload_shape": (2,)}])
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_fills_the_dictionary_in_place(torch, x, options, assign):
    model = new_model(torch, filled=False, capacity=3, seed=1, **options)
    twin = new_model(torch, filled=False, capacity=3, backend="numpy", **options)
    saved, held = model[1].dictionary, twin[1].dictionary
    payloads = None if not options else [*"abc"] if "payload_dtype" in options else KEYS
    saved.write(KEYS, VALUES, ids=[7, 8, 9], payloads=payloads)
    saved.remove(saved.handles()[1:2])
    held.write(np.add(KEYS, 5), VALUES, payloads=payloads)
    twin(x).sum().backward()

    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    twin.load_state_dict(through_a_file(torch, state), assign=assign)
    assert twin[1].dictionary is held
    assert held.backend_name == "numpy"
    assert twin[1].step() == 0
    np.testing.assert_equal(held.get(held.handles()), saved.get(saved.handles()))
    assert_array_equal(held.sample_keys(9), saved.sample_keys(9))
    assert torch.equal(twin(x), model(x))
    twin(x).sum().backward()
    assert twin[1].step() == 4


def test_a_state_dict_holds_the_extras_and_needs_the_same_declaration(torch):
    declared = {"note": ecore.Text(), "tokens": ecore.Ragged((), "int32")}
    model, twin = (new_model(torch, filled=False, extras=declared) for _ in range(2))
    saved, held = model[1].dictionary, twin[1].dictionary
    saved.write(KEYS, VALUES, extras={"note": [*"abc"], "tokens": [[1], [], [2, 3]]})
    twin.load_state_dict(through_a_file(torch, model.state_dict()))
    extras = held.get(held.handles())["extras"]
    assert (extras["note"].tolist(), extras["tokens"].values.tolist()) == ([*"abc"], [1, 2, 3])

    for other in None, declared | {"tokens": ecore.Ragged((), "float32")}:
        with pytest.raises(RuntimeError, match="its extras is"):
            new_model(torch, filled=False, extras=other).load_state_dict(model.state_dict())


def test_a_state_dict_is_a_snapshot_and_an_empty_one_empties(torch, model):
    state, before = model.state_dict(), entries(model)
    model.load_state_dict(new_model(torch, filled=False).state_dict())
    assert len(model[1].dictionary) == 0
    model.load_state_dict(state)
    assert_array_equal(entries(model), before)


def test_a_state_dict_that_does_not_fit_is_refused_and_changes_nothing(torch, model):
    before, state = entries(model), model.state_dict()
    for wrong, message in [
        (new_model(torch, capacity=9).state_dict(), "capacity is 9, but this one's is 100"),
        (new_model(torch, filled=False, metric="cosine").state_dict(), "metric is 'cosine'"),
        ({name: 0.5 * tensor for name, tensor in state.items()}, "averaged"),
        (state | {"1.dictionary.keys": torch.zeros(2, 2)}, "'keys' must have shape"),
        ({k: v for k, v in state.items() if "dictionary" not in k}, "Missing key.*dictionary"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(wrong)
        assert_array_equal(entries(model), before)


def test_a_state_dict_from_before_format_3_loads_and_leaves_the_dictionary_alone(torch, model):
    # The module then wrote what one with no state writes.
    old = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Module())
    before = entries(model)
    model.load_state_dict(through_a_file(torch, old.state_dict()))
    assert torch.equal(model[0].weight, old[0].weight)
    assert_array_equal(entries(model), before)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_pickle_of_the_module_trains(torch, version):
    saved = Path(__file__).parents[2] / f"persistence/saved/v{version}/pickles"
    (path,) = saved.glob("dictionary_module.*")
    head = pickle.loads(path.read_bytes())
    queries = torch.ones(2, head.dictionary.dim)
    head(queries).sum().backward()
    torch.optim.SGD(head.parameters()).zero_grad()
    assert head.step() == 0
    head(queries).sum().backward()
    assert head.step() > 0


def test_taken_gradients_are_summed_and_leave_out_removed_entries(model, plain, x):
    for one in (model, plain):
        one(x).sum().backward()
    stored = np.sort(model[1].dictionary.handles())
    model[1].dictionary.remove(stored[:1])
    handles, gradients = model[1].take_gradients()
    assert_array_equal(handles, stored[1:])
    assert_allclose(gradients, plain[1].entries.grad[1:], rtol=1e-5)
    assert model[1].step() == 0


def test_the_examples_rmsprop_equals_torchs(torch, model, plain, x):
    recipe = runpy.run_path(str(Path(__file__).parents[3] / "examples/dictionary_rmsprop.py"))
    optimizer = torch.optim.RMSprop(plain[1].parameters(), lr=0.1)
    for _ in range(5):
        for one in (model, plain):
            one.zero_grad()
            one(x).square().sum().backward()
        recipe["rmsprop_step"](model[1])
        optimizer.step()
    assert_alike(model, plain)
