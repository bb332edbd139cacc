"""Describes the machine and the software that a benchmark runs on."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

#: The libraries whose versions are kept with the results, if they are installed.
LIBRARIES = [
    "numpy",
    "faiss-cpu",
    "faiss-gpu",
    "hnswlib",
    "torch",
    "scipy",
    "scikit-learn",
    "cpprb",
    "tianshou",
    "stable-baselines3",
    "flashbax",
    "torchrl",
    "ray",
]


@dataclass
class Machine:
    """`software` has versions by name, and `gpu` is empty if there is none."""

    cpu: str
    cores: int
    memory_gib: int
    gpu: str
    system: str
    software: dict[str, str]


def this_machine() -> Machine:
    software = {"Python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            software[name] = metadata.version(name)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Machine(
        _cpu(), os.cpu_count(), round(memory / 2**30), _gpu(), platform.system(), software
    )


def _cpu() -> str:
    """A virtual machine may hide the CPU's generation, so its family and model are given too."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if not facts.keys() >= {"model name", "cpu family", "model", "flags"}:
        return platform.processor() or platform.machine()
    flags = facts["flags"].split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    virtual = ", virtual" if "hypervisor" in flags else ""
    model = f"family {facts['cpu family']}, model {facts['model']}"
    return f"{facts['model name']} ({model}, {vectors}{virtual})"


def _gpu() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if answer.returncode else ", ".join(answer.stdout.splitlines())
