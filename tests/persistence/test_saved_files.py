"""Files that earlier releases wrote open whole, for ever.

`saved/v<N>` holds each specimen as format version N wrote it, beside what was read back from it
then. Those files never change.
`python -m tests.persistence.test_saved_files` adds any that are missing.
"""

from pathlib import Path

import numpy as np
import pytest

import ecore
from ecore._persistent.state import FORMAT_VERSION
from tests.support.specimens import SPECIMENS, assert_identical, contents, flattened

SAVED = Path(__file__).parent / "saved"
CURRENT = SAVED / f"v{FORMAT_VERSION}"
FILES = sorted([*SAVED.glob("v*/*.ecore"), *SAVED.glob("v*/*.checkpoint")])
IN_FOLDERS_TOO = {"replay_recycling", "replay_episodes", "archive"}


def test_the_current_format_has_a_file_of_each_specimen():
    assert {path.stem for path in CURRENT.glob("*.ecore")} == set(SPECIMENS)
    assert {path.stem for path in CURRENT.glob("*.checkpoint")} == IN_FOLDERS_TOO


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_an_old_file_holds_what_it_held_and_goes_on(path):
    specimen = SPECIMENS[path.stem]
    thing = ecore.load(path, **specimen.callbacks)
    found = flattened(contents(thing))
    with np.load(path.with_suffix(".npz")) as expected:
        for name in expected:
            # Discounts are computed as they are read, by a `pow` that varies between systems.
            rtol = 1e-6 if name.endswith(("reward", "discount")) else 0
            np.testing.assert_allclose(found[name], expected[name], rtol=rtol, err_msg=name)
    rng = np.random.default_rng(0)
    for _ in range(20):
        specimen.step(thing, rng)


@pytest.mark.parametrize("capacity", [8, 50])
@pytest.mark.parametrize(
    "path",
    [path for path in FILES if path.stem in ("replay_frames", "replay_episodes")],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_an_old_buffer_opens_at_another_capacity(path, capacity):
    buffers = ecore.load(path), ecore.load(path, capacity=capacity)
    fields = [key for key in buffers[0].batch_keys if key != "handle"]
    assert_identical(*(one.get(one.handles()[-capacity:], fields=fields) for one in buffers))


@pytest.mark.parametrize("name", SPECIMENS)
def test_the_format_has_not_changed_without_a_new_version(name, tmp_path):
    ecore.load(CURRENT / f"{name}.ecore", **SPECIMENS[name].callbacks).save(tmp_path / name)
    with np.load(CURRENT / f"{name}.ecore") as old, np.load(tmp_path / name) as new:
        assert_identical(*({k: f[k] for k in f if k != "header.json"} for f in (new, old)))


if __name__ == "__main__":
    CURRENT.mkdir(parents=True, exist_ok=True)
    for name, specimen in SPECIMENS.items():
        if not (CURRENT / f"{name}.ecore").exists():
            thing = specimen.used()
            thing.save(CURRENT / f"{name}.ecore")
            np.savez_compressed(CURRENT / f"{name}.npz", **flattened(contents(thing)))
    for name in IN_FOLDERS_TOO:
        if not (folder := CURRENT / f"{name}.checkpoint").exists():
            thing, rng = SPECIMENS[name].build(), np.random.default_rng(0)
            for _ in range(40):  # These are the steps of `used`.
                SPECIMENS[name].step(thing, rng)
                thing.checkpoint(folder)
