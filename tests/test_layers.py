"""Imports and includes point one way, as docs/internals/architecture.md says, in every language."""

import graphlib
import re
from pathlib import Path

import pytest

import ecore

PACKAGE = Path(ecore.__file__).parent
# A part may use itself and the parts on later lines.
PYTHON_LAYERS = [
    {"__main__"},
    {"__init__"},
    {"compat", "integrations", "testing", "_info"},
    {"episodic", "replay", "_trees"},
    {"backends", "_segtree"},
    {"_persistent"},
    {"_fields"},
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


def modules_imported(path):
    """The package's own modules that a file imports, at any depth and for its types too."""
    text = path.read_text("utf-8")
    found = re.findall(r"(?m)^\s*from (ecore[\w.]*) c?import (\([^)]*|.*)", text)
    for module, names in found:
        for name in re.findall(r"\w+", re.sub(r" as \w+|#.*", "", names)):
            yield f"{module}.{name}" if f"{module}.{name}" in MODULES else module


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


SOURCES = [path for path in PACKAGE.rglob("*") if path.suffix in {".py", ".pyi", ".pyx", ".pxd"}]
MODULES = set(map(module_of, SOURCES))


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter()
    for path in SOURCES:
        order.add(module_of(path), *set(modules_imported(path)) - {module_of(path)})
    assert set(order.static_order()) == MODULES


def test_no_headers_include_each_other_in_a_circle():
    headers = {
        str(path.relative_to(PACKAGE / "_native")): re.findall(
            r'#include "(.*)"', path.read_text("utf-8")
        )
        for path in (PACKAGE / "_native").rglob("*.hpp")
    }
    assert set(graphlib.TopologicalSorter(headers).static_order()) == set(headers)
