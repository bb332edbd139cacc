"""Every public constructor documents its arguments."""

import importlib
import inspect
import re

import pytest

LIGHT = ["ecore", "ecore.replay", "ecore.episodic", "ecore.backends", "ecore.compat"]
HEAVY = [f"ecore.integrations.{name}" for name in ("sb3", "torch", "torchrl", "ray", "minari")]
MODULES = [*LIGHT, *(pytest.param(name, marks=pytest.mark.heavy) for name in HEAVY)]
STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def built_by_users(value):
    """Errors, result tuples and writers are made by ecore itself."""
    return (
        inspect.isclass(value)
        and not issubclass(value, BaseException | tuple)
        and not value.__name__.endswith("Writer")
    )


def documented_arguments(cls):
    section = re.search(r"(?m)^Args:\n((?:    .*\n?)+)", inspect.cleandoc(cls.__doc__))
    return re.findall(r"(?m)^    (\**\w+): \S", section[1]) if section else []


def arguments(cls):
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    return [
        STARS.get(parameter.kind, "") + parameter.name
        for parameter in parameters
        if parameter.name[0] != "_"
    ]


@pytest.mark.parametrize("name", MODULES)
def test_args_sections_list_the_constructors_arguments_in_order(name):
    module = importlib.import_module(name)
    classes = filter(built_by_users, (getattr(module, each) for each in module.__all__))
    for cls in classes:
        assert documented_arguments(cls) == arguments(cls), cls.__name__
