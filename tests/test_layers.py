"""Imports and includes point one way, as docs/internals/architecture.md says, in every language."""

import re
from pathlib import Path

import pytest

import ecore

PACKAGE = Path(ecore.__file__).parent
# A part may use itself and the parts on later lines.
PYTHON_LAYERS = [
    {"__main__"},
    {"__init__"},
    {"compat", "integrations", "testing"},
    {"episodic", "replay", "_trees"},
    {"backends", "_segtree"},
    {"_persistent"},
    {"_core", "_version"},
]
NATIVE_LAYERS = [{"episodic", "replay"}, {"knn", "trees"}, {"base"}]


def imported_parts(source):
    for part, names in re.findall(r"(?m)^\s*from ecore(?:\.(\w+)\S*)? c?import (.*)", source):
        yield from [part] if part else re.findall(r"\w+", re.sub(r" as \w+", "", names))
    for part in re.findall(r"(?m)^\s*c?import ecore\b\.?(\w*)", source):
        yield part or "__init__"
    assert not re.search(r"(?m)^\s*from \.", source), "imports must be absolute"


def included_parts(source):
    return re.findall(r'(?m)^#include "(\w+)', source)


@pytest.mark.parametrize(
    ("root", "suffixes", "layers", "parts_used"),
    [
        (PACKAGE, {".py", ".pyi", ".pyx", ".pxd"}, PYTHON_LAYERS, imported_parts),
        (PACKAGE / "_native", {".hpp"}, NATIVE_LAYERS, included_parts),
    ],
    ids=["python", "native"],
)
def test_a_part_uses_only_the_parts_below_it(root, suffixes, layers, parts_used):
    files = [path for path in root.rglob("*") if path.suffix in suffixes]
    if not files:
        pytest.skip("an installed ecore has no headers")
    depth = {part: number for number, layer in enumerate(layers) for part in layer}
    upward = []
    for path in files:
        own = path.relative_to(root).parts[0].partition(".")[0]
        used = set(parts_used(path.read_text("utf-8"))) - {own}
        upward += [(str(path), part) for part in used if depth[part] <= depth[own]]
    assert upward == []
