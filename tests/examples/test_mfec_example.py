"""The Atari example runs from end to end."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "mfec_atari.py"


@pytest.mark.heavy
def test_a_brief_run_fills_the_memory_and_reports(tmp_path):
    pytest.importorskip("ale_py")
    flags = ["--steps=700", "--random-episodes=1", "--backend=kdtree", f"--out={tmp_path}"]
    printed = subprocess.check_output([sys.executable, EXAMPLE, *flags], text=True, timeout=300)
    run = json.loads((tmp_path / "mfec_qbert.json").read_text())
    assert 0 < run["entries"] <= run["ends"][-1] <= 700
    assert all(word in printed for word in ("random play", "kdtree", "memory", "emulator"))
    assert (tmp_path / "mfec_qbert.png").read_bytes().startswith(b"\x89PNG")
