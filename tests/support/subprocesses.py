"""Runs code in a Python of its own, for tests of crashes, hangs and limits."""

import subprocess
import sys
import textwrap

PREAMBLE = """
import os, resource, sys, threading, time
import numpy as np
import ecore
from ecore import Field, Frames

def statm(column):
    with open("/proc/self/statm") as file:
        return int(file.read().split()[column]) * os.sysconf("SC_PAGE_SIZE")

def limit_addresses(spare):
    size = resource.RLIM_INFINITY if spare is None else statm(0) + spare
    resource.setrlimit(resource.RLIMIT_AS, (size, resource.RLIM_INFINITY))

def in_child(function):
    sys.stdout.flush()
    if not (child := os.fork()):
        import signal, traceback
        signal.alarm(60)
        try:
            function()
            sys.stdout.flush()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
"""


def output_of(*parts, cwd=None, under=()):
    """What the code prints. It must exit with status 0, and a hang becomes a failure."""
    code = PREAMBLE + "\n".join(map(textwrap.dedent, parts))
    command = [*under, sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=cwd)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()
