"""Finds this process's scratch files, which have no names, and takes them out of the page cache."""

import contextlib
import ctypes
import mmap
import os

import numpy as np

_LIBC = ctypes.CDLL(None)


def descriptors(folder, process="self"):
    """The paths under /proc of the files that a process has open in a folder."""
    found = []
    for number in os.listdir(f"/proc/{process}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path := f"/proc/{process}/fd/{number}").startswith(f"{folder}/"):
                found.append(path)
    return found


def mappings(folder):
    """The (start, size) of each mapping of a file in a folder."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if f" {folder}/" in line]
    return [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in spans]


def disk_bytes(folder):
    return sum(os.stat(path).st_blocks * 512 for path in descriptors(folder))


def cached_bytes(folder):
    """How much of the files is in the page cache."""
    pages = 0
    for start, size in mappings(folder):
        states = np.zeros(size // mmap.PAGESIZE, np.uint8)
        _LIBC.mincore(ctypes.c_void_p(start), ctypes.c_size_t(size), states.ctypes)
        pages += np.count_nonzero(states & 1)
    return pages * mmap.PAGESIZE


def evict(folder):
    """Writes the files out, and drops them, and no others, from the page cache."""
    for start, size in mappings(folder):
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    for path in descriptors(folder):
        descriptor = int(path.rpartition("/")[2])
        os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
