"""What a buffer does when the machine, a tensor or an episode cannot give what is asked."""

import copy
import math
import signal
import subprocess
import sys

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, ReplayBuffer
from ecore._core import machine


def one_image(**options):
    spec = Frames((1024, 1024), compress=True)
    buffer = ReplayBuffer(4, obs=spec, action=Field(), seed=0, **options)
    image = np.ones(spec.shape, np.uint8)
    return buffer, buffer.add(image, 0, 0, image, False)


def test_a_batch_whose_arrays_fit_one_by_one_but_not_together_is_refused(monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 70 << 20)
    buffer, handle = one_image()
    for read in (
        lambda: buffer.sample(40),
        lambda: buffer.sample_sequences(1, 40),
        lambda: buffer.get([handle] * 40),
        lambda: buffer.sample(10_000_000, fields=[]),
    ):
        with pytest.raises(MemoryError, match="fewer steps"):
            read()
    # The caller's own arrays may be mapped files, so they do not count.
    assert buffer.sample(40, out=buffer.sample(40, fields=["obs"]))["next_obs"].all()


def test_a_tensor_that_numpy_cannot_write_through_is_refused():
    class Immutable:
        def numpy(self):
            return np.zeros(2, np.float32)

    with pytest.raises(TypeError, match="out for reward"):
        one_image()[0].sample(2, out={"reward": Immutable()})


LIMITED = """
import os, resource, ecore

def atari(capacity, **options):
    obs = ecore.Frames((4, 84, 84), stack=4, compress=True)
    return ecore.ReplayBuffer(capacity, obs=obs, action=ecore.Field(), **options)

def limit(size):
    resource.setrlimit(resource.RLIMIT_AS, (size, resource.getrlimit(resource.RLIMIT_AS)[1]))

limit(4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + (64 << 30))
atari(1_000_000, admission=ecore.WholeEpisodes())
limit(4 << 30)
atari(1_000_000)
try:
    atari(100_000_000)
except MemoryError as error:
    print(error)
"""


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_reserved_addresses_are_bounded_by_the_machine_and_a_refusal_names_its_cause():
    run = subprocess.run([sys.executable, "-c", LIMITED], capture_output=True, text=True)
    assert "ulimit -v" in run.stdout, run.stderr


def test_an_episode_that_cannot_be_scored_can_be_discarded():
    sampler = ecore.EpisodePrioritized(lambda episode: episode["obs"].sum())
    buffer = ReplayBuffer(8, obs=Field(), action=Field(), sampler=sampler, num_envs=2)
    buffer.add([math.nan, 1], 0, [0, 0], [2, 2], False)
    for ending in (lambda: buffer.add([2, 2], 0, [0, 0], [3, 3], True), buffer.end_episodes):
        with pytest.raises(ValueError, match="score"):
            ending()
    buffer.end_episodes(0, discard=True)
    assert (len(buffer), buffer.num_waiting) == (0, 1)
    buffer.add([7, 2], 0, [0, 0], [8, 3], True)
    assert sorted(buffer.episodes()["score"]) == [3, 7]
    with pytest.raises(ValueError, match="discard needs"):
        one_image()[0].end_episodes(discard=True)


def test_a_schedule_that_a_file_could_not_hold_is_refused():
    class Stepwise(ecore.LinearSchedule):
        def __call__(self, step):
            return 1.0

    with pytest.raises(TypeError, match="Stepwise"):
        ecore.Prioritized(beta=Stepwise(0, 1, 5))


@pytest.mark.parametrize("name", ["position", "angles", "weights"])
def test_the_energy_names_an_option_that_is_no_tuple(name):
    with pytest.raises(TypeError, match=f"{name} must be a tuple"):
        ecore.TrajectoryEnergy(**{name: 3})


def test_a_step_added_by_a_signal_handler_holds_up_no_episode():
    buffer = ReplayBuffer(
        100, obs=Field((256,), "uint8"), action=Field(), admission=ecore.WholeEpisodes()
    )
    count = 100_000
    obs, ends = np.zeros((count, 256), np.uint8), np.arange(1, count + 1) % 1000 == 0
    rewards, interruptions = np.zeros(count, np.float32), []

    def interrupt(*_):
        if 0 < buffer.num_waiting < count and not interruptions:
            interruptions.append(buffer.num_waiting)
            buffer.add(obs[0] + 1, 0, 0, obs[0] + 1, False)

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3, 1e-3)
    try:
        for _ in range(20):
            buffer.extend(obs, 0, rewards, obs, ends)
            if interruptions:
                break
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert interruptions
    assert buffer.num_waiting == 0


def test_steps_that_wait_are_accepted_only_while_they_can_all_be_stored():
    options = {"demonstrations": ecore.Demonstrations(), "admission": ecore.WholeEpisodes()}
    buffer = ReplayBuffer(4, obs=Field(), action=Field(), num_envs=3, **options)

    def add(t, env, pinned=True):
        buffer.add(t, 0, 1, t + 1, False, env_ids=env, pinned=pinned)

    add(0, 0), add(0, 1), add(1, 0), add(0, 2, pinned=False)
    with pytest.raises(ValueError, match="need 3 of the 4 places, and the unpinned steps"):
        add(1, 1)
    buffer.end_episodes([2], discard=True)
    add(1, 1)
    for pinned in True, False:
        with pytest.raises(ValueError, match="need 4 of the 4 places"):
            add(2, 1, pinned)
    buffer = copy.deepcopy(buffer)
    with pytest.raises(ValueError, match="no room for 1 more steps"):
        add(2, 0)
    buffer.end_episodes([0], discard=True)
    add(2, 1), add(3, 1)
    buffer.end_episodes()
    assert (buffer.num_pinned, buffer.num_waiting) == (4, 0)
