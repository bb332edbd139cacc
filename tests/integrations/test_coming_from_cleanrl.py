"""The manual's diffs apply to CleanRL's own scripts, which then train."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import cleanrl_scripts

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not {"ECORE_CLEANRL", "ECORE_OLD_GYMNASIUM"} <= set(os.environ),
        reason="needs CleanRL's scripts and their Gymnasium, which `make test` installs",
    ),
]


def test_the_scripts_train_on_the_gymnasium_that_they_were_written_for(tmp_path):
    old = Path(os.environ["ECORE_OLD_GYMNASIUM"], "0.29.1").absolute()
    paths = [old, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    result = subprocess.run(
        [sys.executable, "-m", cleanrl_scripts.__name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == "0.29.1"


def test_with_ecore_s_own_buffer_dqn_trains_on_the_current_gymnasium(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cleanrl_scripts.check_own_buffer()
