"""The Ape-X example, with no cluster: it starts a local Ray."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.ray, pytest.mark.heavy]

EXAMPLE = Path(__file__).parents[2] / "examples" / "apex_ray.py"


def test_its_collectors_fill_both_shards_while_it_learns():
    for library in ("ray", "torch", "gymnasium"):
        pytest.importorskip(library)
    output = subprocess.check_output(
        [sys.executable, EXAMPLE, "--rounds", "3"], text=True, timeout=240
    )
    assert "with 1,536 steps on 2 shards" in output
