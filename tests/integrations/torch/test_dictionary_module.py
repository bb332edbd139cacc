"""Through the torch module, gradients reach the encoder, the keys and the values."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ecore

pytestmark = pytest.mark.heavy

DIM = 4
ACTIONS = [0, 1, 2, 0, 0]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def module(torch):
    """Action 0 has more entries than k, action 1 has fewer, and action 2 has none."""
    from ecore.integrations.torch import DictionaryModule

    rng = np.random.default_rng(0)
    dictionary = ecore.DifferentiableDictionary(50, DIM, 3, k=5, default=2.5)
    dictionary.write(rng.normal(size=(11, DIM)), rng.normal(size=11), [0] * 8 + [1] * 3)
    return DictionaryModule(dictionary, learning_rate=0.1)


@pytest.fixture
def embeddings(torch):
    values = np.random.default_rng(1).normal(size=(5, DIM)).astype("f4")
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def contents(dictionary):
    stored = dictionary.get(np.sort(dictionary.handles()))
    return np.column_stack([stored["key"], stored["value"]])


@pytest.mark.parametrize("actions", [ACTIONS, None])
def test_gradients_of_the_embeddings_pass_gradcheck(torch, module, embeddings, actions):
    assert torch.autograd.gradcheck(lambda h: module(h, actions), embeddings)
    assert module.step() == 0  # torch.autograd.grad leaves no gradient behind, as for parameters.


def test_a_step_equals_the_numpy_passes(torch, module, embeddings):
    twin, upstream = copy.deepcopy(module.dictionary), np.arange(1.0, 6.0)
    forward = twin.forward(embeddings, ACTIONS)
    gradients = twin.backward(forward, upstream)
    twin.apply_gradients(gradients.handles, gradients.keys, gradients.values, learning_rate=0.1)

    before = contents(module.dictionary)
    q = module(embeddings, torch.tensor(ACTIONS))
    q.backward(torch.tensor(upstream))
    assert_array_equal(contents(module.dictionary), before)
    assert module.step() == 5 + 3 + 0 + 5 + 5
    assert module.step() == 0

    assert_allclose(q.detach(), forward.values)
    assert_allclose(embeddings.grad, gradients.queries, atol=1e-12)
    assert_allclose(contents(module.dictionary), contents(twin), rtol=1e-6)
    assert (contents(module.dictionary) != before).any(axis=0).all()


def test_two_backward_passes_add_up(module, embeddings):
    twin = copy.deepcopy(module)
    (2 * twin(embeddings, ACTIONS).sum()).backward()
    loss = module(embeddings, ACTIONS).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert module.step() == 2 * twin.step()
    assert_allclose(contents(module.dictionary), contents(twin.dictionary), rtol=1e-6)


def test_training_an_encoder_and_the_dictionary_lowers_the_loss(torch, module):
    torch.manual_seed(0)
    encoder, inputs, targets = torch.nn.Linear(3, DIM), torch.randn(6, 3), torch.randn(6)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)
    first_weights, losses = encoder.weight.detach().clone(), []
    for _ in range(100):
        loss = (module(encoder(inputs), 0) - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        module.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
    assert not torch.equal(encoder.weight, first_weights)


def test_the_dictionary_learns_under_a_frozen_encoder(module, embeddings):
    module(embeddings.detach(), 0).sum().backward()
    assert module.step() == 25


def test_no_gradient_is_kept_at_rate_zero_or_after_zero_grad(module, embeddings):
    module(embeddings, 0).sum().backward()
    module.zero_grad()
    module.learning_rate = 0
    module(embeddings, 0).sum().backward()
    assert module.step() == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_all_actions_read_alike_with_and_without_gradients(torch, module, embeddings, dtype):
    embeddings = embeddings.to(getattr(torch, dtype))
    tracked = module(embeddings)
    with torch.no_grad():
        plain, single = module(embeddings), module(embeddings[0])
    assert tracked.shape == (5, 3)
    assert tracked.dtype == embeddings.dtype
    torch.testing.assert_close(tracked, plain)
    torch.testing.assert_close(module(embeddings[0]), single)
    assert module(embeddings[:0], 0).shape == (0,)


def test_evaluation_mode_leaves_the_lru_order_alone(module, embeddings):
    order = module.dictionary.handles()
    module.eval()(embeddings)
    assert_array_equal(module.dictionary.handles(), order)
    module.train()(embeddings)
    assert (module.dictionary.handles() != order).any()


def test_bad_input_is_refused_and_changes_nothing(torch, module, embeddings):
    before = contents(module.dictionary)
    with pytest.raises(ValueError, match="keys must have shape"):
        module(embeddings[:, :3], 0)
    with pytest.raises(IndexError, match="actions"):
        module(embeddings, 3)
    with pytest.raises(TypeError, match="floating-point tensor"):
        module(embeddings.long(), 0)
    (module(embeddings, 0).sum() * torch.nan).backward()
    with pytest.raises(ValueError, match="key_gradients must be finite"):
        module.step()
    assert_array_equal(contents(module.dictionary), before)


@pytest.mark.parametrize("delta", [1e-100, 1e-25, 1e-12, 1e12, 1e100])
def test_float32_embeddings_on_a_stored_key_stay_finite_at_any_delta(torch, delta):
    from ecore.integrations.torch import DictionaryModule

    dictionary = ecore.DifferentiableDictionary(4, 1, k=2, delta=delta)
    dictionary.write([[0], [1]], [1, 3])
    module = DictionaryModule(dictionary, learning_rate=0.1)
    embedding = torch.zeros(1, requires_grad=True)
    q = module(embedding)
    q.backward()
    assert_allclose(q.item(), dictionary.estimate([0])[0], rtol=1e-6)
    assert embedding.grad.isfinite().all()
    assert module.step() == 2


@pytest.mark.parametrize("scale", [1e-25, 1, 1e16])
def test_cosine_gradients_equal_the_numpy_passes_at_any_length(torch, scale):
    from ecore.integrations.torch import DictionaryModule

    rng = np.random.default_rng(0)
    dictionary = ecore.DifferentiableDictionary(50, DIM, k=5, metric="cosine")
    dictionary.write(rng.normal(size=(11, DIM)), rng.normal(size=11))
    queries = torch.tensor(
        scale * rng.normal(size=(5, DIM)), dtype=torch.float32, requires_grad=True
    )
    twin = copy.deepcopy(dictionary)
    forward = twin.forward(queries)
    gradients = twin.backward(forward, np.ones(5))
    twin.apply_gradients(gradients.handles, gradients.keys, gradients.values, learning_rate=0.1)

    module = DictionaryModule(dictionary, learning_rate=0.1)
    q = module(queries)
    q.sum().backward()
    module.step()
    assert_allclose(q.detach(), forward.values, atol=1e-5)
    assert_allclose(queries.grad * scale, gradients.queries * scale, atol=1e-4)
    assert_allclose(contents(dictionary), contents(twin), atol=1e-4)
