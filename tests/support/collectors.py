"""Collectors for child processes. A spawned child imports this module, so it stays light."""

import copy
import time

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


def stored(buffer):
    return buffer.get(buffer.handles())["obs"].tolist()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def count_aloud(writer, accepted):
    """Adds steps, and keeps in shared memory how many of them `add` has accepted."""
    for t in range(50_000):  # However late it is killed, they fit in its buffer and in memory.
        writer.add(t, 0, 1, t + 1, False, snapshot=snapshot_for(t))
        accepted.value = t + 1


def snapshot_for(t):
    return bytes([t % 251]) * (600_000 if t % 300 == 299 else t * 7919 % 3000)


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


def play_with_the_kept_writer(episode):
    """It never flushes, and a pool's `with` block kills its workers."""
    for t in range(100 * episode, 100 * episode + 50):
        kept_writer.add(t, 0, 1, t + 1, t % 100 == 49, env_ids=episode % 3)
