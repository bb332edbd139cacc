"""Collectors for child processes. A spawned child imports this module, so it stays light."""

import copy
import warnings

import ecore

SCALARS = {"obs": ecore.Field(), "action": ecore.Field((), "int64")}


def count(writer, start, stop, env_id=None):
    """Adds the steps from obs `start` to obs `stop`, with the environment as their action."""
    for t in range(start, stop):
        writer.add(t, env_id or 0, 1, t + 1, False, env_ids=env_id)


def collect(writer, env_id, steps):
    with writer:
        count(writer, 0, steps, env_id)
        writer.end_episodes(env_id)


def print_warnings():
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *_: print(message, flush=True)


def forget_to_flush(writer):
    print_warnings()
    count(writer, 0, 3, 0)


def add_to_a_copy(buffer, add=lambda buffer: count(buffer, 0, 3, 0)):
    try:
        add(buffer)
    except RuntimeError as error:
        print(error, flush=True)
    count(copy.deepcopy(buffer), 0, 3, 0)


def collect_until_the_owner_goes(writer, env_id, started):
    try:
        count(writer, 0, 1, env_id)
        writer.flush()
        started.send(None)
        with writer:
            count(writer, 1, 10**9, env_id)
    except BrokenPipeError as error:
        print(f"{error}\n", end="", flush=True)


def keep(writer):
    global kept_writer
    kept_writer = writer


def collect_with_the_kept_writer(env_id):
    collect(kept_writer, env_id, 100)
