"""Describes the machine, the software and the commit that a benchmark runs on."""

from __future__ import annotations

import contextlib
import datetime
import os
import platform
import shutil
import subprocess
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

#: The libraries whose versions are kept with the results, if they are installed.
LIBRARIES = [
    "numpy",
    "faiss-cpu",
    "faiss-gpu",
    "hnswlib",
    "rabitqlib",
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


@dataclass
class Stamp:
    """When a part ran and for how long, and the CPU time that other programs took meanwhile."""

    date: str
    commit: str
    seconds: float
    others_seconds: float


class Stopwatch:
    """Is made as a part starts, and gives its stamp as it ends."""

    def __init__(self) -> None:
        self._start, self._others = time.perf_counter(), _others_seconds()

    def stamp(self) -> Stamp:
        seconds, others = time.perf_counter() - self._start, _others_seconds() - self._others
        today = datetime.date.today().isoformat()
        return Stamp(today, _commit(), round(seconds, 1), round(max(others, 0), 1))


def _others_seconds() -> float:
    """The machine's busy time, less that of this process and its children.

    It is 0 without psutil, which `make bench` installs, but an offline GPU host may lack.
    """
    try:
        import psutil
    except ModuleNotFoundError:
        return 0.0

    machine, ours = psutil.cpu_times(), sum(os.times()[:4])
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            ours += sum(child.cpu_times()[:4])
    return float(machine.user + getattr(machine, "nice", 0) + machine.system - ours)


def _commit() -> str:
    """It ends in "-dirty" if the checkout has changes."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        folder, quiet = Path(__file__).parent, subprocess.DEVNULL
        return subprocess.check_output(command, cwd=folder, stderr=quiet, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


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
