"""The names and signatures that the latest release's manual shows are still there.

`released_names.json` lists them. At a release, `python -m tests.test_released_names` rewrites it.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("released_names.json")
LIGHT = ["", ".backends", ".compat", ".compat.knn_cuda_fixmem", ".episodic", ".replay", ".testing"]
HEAVY = {"minari": "minari", "ray": "numpy", "sb3": "stable_baselines3", "torch": "torch"}
PROTOCOLS = {"__call__", "__len__", "__getitem__", "__setitem__", "__enter__", "__exit__"}
PROTOCOLS |= {"__iter__", "__next__"}


def parameters(function):
    """Each parameter as "name", "name=default", "*args" or "**options", and "*" between kinds."""
    found = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in found if one.name not in ("self", "cls")]
    words = [str(one) for one in bare]
    keywords = sum(one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) for one in found)
    return [*words[: len(words) - keywords], "*", *words[len(words) - keywords :]]


def members(cls):
    """The public attributes that ecore's own classes define."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ecore")]
    return sorted({n for base in ours for n in vars(base) if n[0] != "_" or n in PROTOCOLS})


def surface(module):
    """The module's public names, each with its parameters if it is a function or a class."""
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_class = inspect.isclass(value)
        has_signature = callable(value) and not (is_class and issubclass(value, BaseException))
        found[name] = parameters(value) if has_signature else None
        for member in members(value) if is_class else ():
            attribute = getattr(value, member)
            is_function = inspect.isroutine(attribute) and member not in PROTOCOLS - {"__call__"}
            found[f"{name}.{member}"] = parameters(attribute) if is_function else None
        if is_class and issubclass(value, tuple):
            found[f"len({name})={len(value._fields)}"] = None
    return found


def takes_the_same_calls(new, old):
    """Whether old parameters keep their names, places and defaults, and new ones are optional.

    A required parameter may gain a default.
    """
    new = [name if (name := word.partition("=")[0]) in old else word for word in new]
    positional = old[: old.index("*")]
    added = set(new) - set(old)
    optional = all("=" in word or word.startswith("*") for word in added)
    return new[: len(positional)] == positional and set(old) <= set(new) and optional


def assert_kept(now, released):
    assert sorted(released.keys() - now.keys()) == []
    changed = {
        name: (old, now[name])
        for name, old in released.items()
        if old is not None and not takes_the_same_calls(now[name], old)
    }
    assert changed == {}


@pytest.mark.parametrize(
    "module",
    [
        *(f"ecore{suffix}" for suffix in LIGHT),
        *(pytest.param(f"ecore.integrations.{name}", marks=pytest.mark.heavy) for name in HEAVY),
    ],
)
def test_a_modules_names_and_signatures_are_still_there(module):
    pytest.importorskip(HEAVY.get(module.rpartition(".")[2], "numpy"))
    released = json.loads(RELEASED.read_text())
    assert_kept(surface(importlib.import_module(module)), released[module])


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=0, *, c=2, e=0: 0, True),
        (lambda a, b=1, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=3, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, e: 0, False),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(new, kept):
    assert takes_the_same_calls(parameters(new), parameters(lambda a, b=1, *, c=2: 0)) == kept


if __name__ == "__main__":
    names = [*(f"ecore{suffix}" for suffix in LIGHT), *(f"ecore.integrations.{n}" for n in HEAVY)]
    surfaces = {name: surface(importlib.import_module(name)) for name in names}
    blocks = [
        f"{json.dumps(module)}: {{\n"
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(words)}" for name, words in found.items())
        for module, found in surfaces.items()
    ]
    RELEASED.write_text("{" + "\n},\n".join(blocks) + "\n}}\n")
