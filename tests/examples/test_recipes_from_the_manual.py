"""The programs that the manual links to instead of printing. Each asserts its own results."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "name",
    [
        "compat_classes",
        "dictionary_rmsprop",
        "experience_memory",
        "knn_tables",
        "novelty_ppo",
        "preemptible_job",
    ],
)
def test_it_runs_and_its_assertions_hold(name, tmp_path):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
