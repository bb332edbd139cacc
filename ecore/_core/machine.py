"""The CPUs and memory that this process may use."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from ecore._core.warning import warn

_CGROUPS = "/sys/fs/cgroup"
_MEMBERSHIPS = "/proc/self/cgroup"
_limit_watchers: list[Callable[[list[str]], None]] = []


def _read(path: str) -> str:
    """A kernel file's text, or none where the system does not have it."""
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _numbers(path: str) -> list[int]:
    """The numbers in a limit's file, or none if it says "max" or -1."""
    words = _read(path).split()
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _group_folders(controller: str) -> Iterator[str]:
    """The folders of this process's control group and of all above it, each of which binds it.

    A container sees its own group as the root, whatever its path, so some folders may not exist.
    """
    groups = {_CGROUPS: "/"}
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2 has one tree, and version 1 a tree for each controller.
            groups[_CGROUPS] = path
        elif controller in controllers.split(","):
            groups[f"{_CGROUPS}/{controller}"] = path
    for root, path in groups.items():
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            yield f"{root}{group}".rstrip("/")


def default_threads() -> int:
    """ECORE_NUM_THREADS, or else the CPUs left by the affinity mask and the container's quota."""
    if text := os.environ.get("ECORE_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(f"ECORE_NUM_THREADS must be a positive integer, got {text!r}")
        return int(text)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _group_folders("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        quota = [number for name in names for number in _numbers(f"{folder}/{name}")]
        if len(quota) == 2:
            cpus = min(cpus, math.ceil(quota[0] / quota[1]))
    return cpus


@functools.cache
def memory_bytes() -> int:
    """The machine's physical memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@functools.cache
def memory_limit() -> tuple[int, str]:
    """The most memory that this process may use, and a phrase that names the limit."""
    names = ("memory.max", "memory.limit_in_bytes")
    paths = [f"{folder}/{name}" for folder in _group_folders("memory") for name in names]
    limits = {path: limit for path in paths for limit in _numbers(path) if limit < memory_bytes()}
    for watcher in _limit_watchers:
        watcher(list(limits))
    path = min(limits, key=limits.__getitem__, default=None)
    limit = memory_bytes() if path is None else limits[path]
    name = "this machine's memory" if path is None else f"the container's limit in {path}"
    return limit, f"{name} is {limit / 1e9:,.1f} GB"


def report_limits_to(watcher: Callable[[list[str]], None]) -> None:
    """Gives `watcher` the files that hold the container's memory limits, whenever they are read."""
    _limit_watchers.append(watcher)
    memory_limit.cache_clear()
    memory_limit()


def warn_if_too_large(nbytes: float, what: str, way_out: str) -> bool:
    """Warns, at the user's line, of storage that will outgrow the limit. Says whether it did."""
    limit, phrase = memory_limit()
    if nbytes <= limit:
        return False
    warn(f"{what} would take {nbytes / 1e9:,.1f} GB when full, but {phrase}: {way_out}")
    return True
