"""A step that a writer accepted waits out whatever keeps the buffer from storing it."""

import threading

import pytest

import ecore
from ecore import ReplayBuffer
from ecore.replay._forecast import SizeForecast
from ecore.replay._writers import receiving
from tests.support.collectors import SCALARS, count, eventually, stored


def limited(timeout, **options):
    limit = ecore.InsertLimit(1, head_start=1, timeout=timeout)
    buffer = ReplayBuffer(100, **SCALARS, insert_limit=limit, **options)
    count(buffer, 0, 1)
    return buffer


def judged_by(admit, **options):
    return ReplayBuffer(100, **SCALARS, admission=ecore.WholeEpisodes(admit=admit), **options)


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_the_insert_limit_holds_each_step_and_its_timeout_loses_none(timeout):
    buffer = limited(timeout)
    writer = buffer.writer(batch_size=2, max_pending=3)
    count(writer, 1, 7)
    for call in (writer.flush, lambda: count(writer, 7, 8)):
        with pytest.raises(TimeoutError, match=r"insert limit .* 1 steps were added"):
            call()
    buffer.sample(2)
    with pytest.raises(TimeoutError, match="3 steps were added"):
        writer.flush()
    buffer.sample(50)
    with writer:
        count(writer, 7, 8)
    assert stored(buffer) == list(range(8))


def test_autoreset_goes_on_after_a_timeout():
    buffer = limited(0.01, autoreset="next_step")
    writer = buffer.writer()
    writer.add(1, 0, 1, 2, True)
    with pytest.raises(TimeoutError):
        writer.flush()
    buffer.sample(100)
    with writer:
        writer.add(2, 0, 0, 10, False)
        writer.add(10, 0, 1, 11, False)
    assert stored(buffer) == [0, 1, 10]


def test_a_collector_that_the_insert_limit_holds_hears_that_the_buffer_was_dropped():
    buffers = [limited(float("inf"))]
    writer = buffers[0].writer()
    count(writer, 1, 2)
    threading.Timer(0.02, buffers.clear).start()
    with pytest.raises(BrokenPipeError):
        writer.flush()


@pytest.mark.parametrize("kind", [OSError, MemoryError])
def test_a_lack_of_disk_or_memory_is_heard_and_passes_with_no_further_call(kind):
    is_lacking = True

    def admit(episode):
        if is_lacking:
            raise kind("no room, for now")
        return True

    buffer = judged_by(admit)
    writer = buffer.writer()
    for t in range(20):
        writer.add(t, 0, 1, t + 1, t % 10 == 9)
    with pytest.raises(kind, match="no room, for now"):
        writer.flush()
    del writer
    is_lacking = False
    eventually(lambda: stored(buffer) == list(range(20)))


class NeedsTwoArgumentsError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (KeyError("no such thing"), KeyError),
        (SystemExit("no such thing"), SystemExit),
        (NeedsTwoArgumentsError("no such", "thing"), RuntimeError),
        (ValueError("no such thing", threading.Lock()), RuntimeError),
        (ValueError("long " * 20_000 + "no such thing"), RuntimeError),
    ],
)
def test_any_other_error_is_heard_even_if_it_comes_only_once(error, kind):
    errors = [error]

    def admit(episode):
        if errors:
            raise errors.pop()
        return True

    buffer = judged_by(admit)
    with buffer.writer(batch_size=1, max_pending=1) as writer:
        writer.add(0, 0, 0, 1, True)
        with pytest.raises(kind, match="no such thing") as caught:
            writer.add(1, 0, 0, 2, True)
        assert "discard_failed()" in str(caught.value.__cause__ or caught.value)
        writer.add(1, 0, 0, 2, True)  # The call that raised added nothing.
    assert stored(buffer) == [0, 1]


@pytest.mark.parametrize("by_ending", [False, True])
def test_a_call_that_always_fails_blocks_no_other_collector_and_can_be_discarded(by_ending):
    buffer = judged_by(lambda episode: 1 // int(episode["obs"][0]) < 9, num_envs=2, gamma=1)
    writer = buffer.writer()
    assert writer.discard_failed() == 0
    count(writer, 0, 2, 0)
    writer.add(2, 0, 1, 3, not by_ending, env_ids=0)
    if by_ending:
        writer.end_episodes()
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            writer.flush()
    with buffer.writer() as other:
        other.add(50, 0, 1, 51, True, env_ids=1)
    assert (writer.discard_failed(), writer.discard_failed()) == (3, 0)
    with writer:
        writer.add(3, 0, 1, 4, True, env_ids=0)
    assert (stored(buffer), buffer.num_waiting) == ([50, 3], 0)


def test_pinned_steps_with_no_room_wait_until_there_is_some():
    buffer = ReplayBuffer(10, **SCALARS, demonstrations=ecore.Demonstrations())
    writer = buffer.writer()
    for t in range(11):
        writer.add(t, 0, 0, t + 1, True, pinned=True)
    with pytest.raises(ValueError, match="no room"):
        writer.flush()
    assert len(buffer) == 10
    buffer.clear()
    writer.flush()
    assert stored(buffer) == [10]


def test_an_error_that_comes_once_loses_no_step_of_a_collector_that_has_gone():
    all_are_queued, seen = threading.Event(), set()

    def admit(episode):
        all_are_queued.wait(60)
        if (obs := int(episode["obs"][0])) not in seen:
            seen.add(obs)
            raise RuntimeError("only the first time")
        return True

    buffer = judged_by(admit)
    writer = buffer.writer()
    for t in range(3):
        writer.add(t, 0, 0, t + 1, True)
    del writer
    all_are_queued.set()
    eventually(lambda: stored(buffer) == [0, 1, 2])


def test_a_collector_that_cannot_be_let_in_hears_why_and_may_try_again(monkeypatch):
    def fail(*arguments):
        monkeypatch.undo()
        raise MemoryError("no room for a queue")

    buffer = ReplayBuffer(100, **SCALARS)
    monkeypatch.setattr(receiving, "Drain", fail)
    with buffer.writer() as writer:
        with pytest.raises(MemoryError, match="no room for a queue"):
            count(writer, 0, 1)
        count(writer, 0, 1)
    assert stored(buffer) == [0]


def test_the_buffers_warning_of_memory_is_given_in_the_collector(monkeypatch):
    monkeypatch.setattr(SizeForecast, "check", lambda _: ecore._core.warning.warn("too large"))
    buffer = ReplayBuffer(100, obs=ecore.Frames((1, 1), compress=True), action=ecore.Field())
    writer = buffer.writer()
    with pytest.warns(RuntimeWarning, match="too large") as caught:  # noqa: PT031
        for _ in range(2):  # The first flush may return just before the buffer is measured.
            writer.add([[0]], 0, 0, [[0]], False)
            writer.flush()
    assert caught.pop(RuntimeWarning).filename == __file__
