"""The example plug-in, installed by pip and found only through its entry point."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

PLUGIN = Path(__file__).parents[2] / "examples" / "hnsw_plugin"


def test_it_installs_and_passes_the_conformance_suite_at_its_stated_recall(tmp_path):
    pytest.importorskip("usearch")
    source, site = shutil.copytree(PLUGIN, tmp_path / "source"), tmp_path / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source]
    subprocess.run(install, check=True)

    path = os.pathsep.join([str(site), *sys.path])
    output = subprocess.check_output(
        [sys.executable, "-m", "ecore", "check", "hnsw"],
        env={**os.environ, "PYTHONPATH": path},
        text=True,
    )
    assert output.startswith("hnsw passed every rule (recall ")
    assert float(output.split()[5]) >= 0.95
