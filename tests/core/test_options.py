"""Assigning to an option takes effect or raises. It never reads back and does nothing."""

import copy
import inspect

import numpy as np
import pytest

import ecore
from ecore import compat
from ecore.backends import _registry

NEEDED = {"obs": ecore.Field(), "action": ecore.Field(), "env_name": "game", "alpha": 0.5}
#: The options that may be assigned. The tests below show that each takes effect.
ASSIGNABLE = {compat.QDND: {"learning_rate", "override_existing_keys", "rebuild_on_every_update"}}
CLASSES = {
    f"{module.__name__}.{name}": cls
    for module in (ecore, compat)
    for name in module.__all__
    if isinstance(cls := getattr(module, name), type)
    and not issubclass(cls, Exception)
    and cls.__module__ != "ecore"
}


def options_of(cls):
    parameters = inspect.signature(cls.__init__).parameters
    return {name: parameter for name, parameter in parameters.items() if name != "self"}


def assert_fixed(instance, names):
    for name in names:
        before = getattr(instance, name, None)
        with pytest.raises(AttributeError):
            setattr(instance, name, 3)
        assert getattr(instance, name, None) == before


def test_the_classes_are_found():
    assert {"ecore.GraphMemory", "ecore.MaxSegmentTree", "ecore.compat.QDND"} <= CLASSES.keys()


@pytest.mark.parametrize("cls", CLASSES.values(), ids=CLASSES)
def test_an_option_cannot_be_assigned(cls):
    options = options_of(cls)
    instance = cls(
        **{n: NEEDED.get(n, 4) for n, one in options.items() if one.default is one.empty}
    )
    for each in instance, copy.deepcopy(instance):
        assert_fixed(each, options.keys() - ASSIGNABLE.get(cls, set()))
        each.note = "An attribute of the user's own is welcome."


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["kdtree", "numpy", "faiss-cpu", "faiss-gpu", "torch", "ray"])
def test_a_backends_option_cannot_be_assigned(name):
    try:
        cls = _registry._entry_point(name).load()
    except ImportError as error:
        pytest.skip(str(error))
    assert_fixed(object.__new__(cls), options_of(cls))  # Unbuilt, so it needs no GPU or cluster.


def test_the_refusal_says_what_to_do():
    with pytest.raises(AttributeError, match="pass threshold= to its constructor"):
        ecore.EpisodicMemory(10, 1).threshold = 0.5
    with pytest.raises(AttributeError, match=r"or call reseed\(\)"):
        ecore.DifferentiableDictionary(10, 1).seed = 0


def test_qdnd_follows_its_assignable_options():
    dictionary = compat.QDND(9, 1, 1, new_value_shift_coefficient=1)
    dictionary.override_existing_keys, dictionary.learning_rate = True, 2
    dictionary.rebuild_on_every_update = True
    dictionary.add([[0], [0]], 0, [1, 5])
    dictionary.update_keys_and_values([0], np.zeros((1, 1, 1)), [[1]], [[0]])
    assert dictionary.query([[0]], 0, 2)[1].tolist() == [[3, 0]]


@pytest.mark.parametrize(
    ("cls", "ending"),
    [
        (
            ecore.EpisodicMemory,
            r"capacity, dim, .*\. A backend's own options go in backend_options",
        ),
        (ecore.ReplayBuffer, "capacity, obs, .*, seed"),
        (ecore.SumSegmentTree, "capacity"),
    ],
)
def test_a_constructor_lists_its_options_when_it_refuses_one(cls, ending):
    refusal = rf"^{cls.__name__} does not take 'recall'\. It takes {ending}\.$"
    with pytest.raises(TypeError, match=refusal):
        cls(4, recall=0.99)
