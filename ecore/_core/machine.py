"""The CPUs and memory that this process may use."""

from __future__ import annotations

import functools
import math
import os


def _container_limit(name: str) -> list[int]:
    """The numbers in one of the control group's limit files; none if it sets no limit."""
    try:
        with open(f"/sys/fs/cgroup/{name}", encoding="ascii") as file:
            return [int(word) for word in file.read().split()]
    except (OSError, ValueError):
        return []


def default_threads() -> int:
    """ECORE_NUM_THREADS, or else the CPUs left by the affinity mask and the container's quota."""
    if text := os.environ.get("ECORE_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(f"ECORE_NUM_THREADS must be a positive integer, got {text!r}")
        return int(text)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if quota := _container_limit("cpu.max"):
        return min(cpus, math.ceil(quota[0] / quota[1]))
    return cpus


@functools.cache
def memory_bytes() -> int:
    """The machine's physical memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
