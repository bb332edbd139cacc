"""The example learns to swing its pendulums up, in a short run on the CPU."""

import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

EXAMPLE = Path(__file__).parents[2] / "examples" / "device_td3.py"


def test_td3_learns(monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--steps", "400", "--batch", "256"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    first, *_, last = map(int, re.findall(r"mean return (-?\d+)", capsys.readouterr().out))
    assert first < -1000
    assert last > -600
