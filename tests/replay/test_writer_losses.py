"""A step that can never be stored, and whose collector has gone, is raised by the buffer."""

import threading

import pytest

import ecore
from ecore import ReplayBuffer
from tests.support.collectors import SCALARS, eventually, stored
from tests.support.subprocesses import output_of


def buffer_that_has_lost_two_steps():
    """It stores the odd ones of 0 to 3. Its callback reads it, as a user's may."""
    has_gone = threading.Event()

    def admit(episode):
        return has_gone.wait(60) and len(buffer) < 9 and 1 // int(episode["obs"][0] % 2) < 9

    buffer = ReplayBuffer(100, **SCALARS, admission=ecore.WholeEpisodes(admit=admit))
    writer = buffer.writer()
    for t in range(4):
        writer.add(t, 0, 0, t + 1, True)
    del writer
    has_gone.set()
    eventually(lambda: "2 of 100 steps" in repr(buffer))
    return buffer


@pytest.mark.parametrize(
    "call",
    [
        len,
        lambda buffer: buffer.add(5, 0, 0, 6, True),
        lambda buffer: buffer.sample(1),
        lambda buffer: buffer.sample_sequences(1, 2),
        lambda buffer: buffer.get([]),
        lambda buffer: buffer.update_priorities([], []),
        ReplayBuffer.end_episodes,
        ReplayBuffer.episodes,
        ReplayBuffer.handles,
        ReplayBuffer.iter_episodes,
        ReplayBuffer.writer,
    ],
)
def test_the_next_call_raises_once_and_does_nothing(call):
    buffer = buffer_that_has_lost_two_steps()
    with pytest.raises(RuntimeError, match=r"(?s)with 2 steps that could not.*ZeroDivisionError"):
        call(buffer)
    assert stored(buffer) == [1, 3]
    call(buffer)


@pytest.mark.parametrize("is_heard", [False, True])
def test_a_save_goes_ahead_and_the_exit_raises_what_no_call_has(is_heard, tmp_path):
    code = f"""
    sys.stderr = sys.stdout
    pinning = ecore.Demonstrations()
    buffer = ecore.ReplayBuffer(2, obs=Field(), action=Field(), demonstrations=pinning)
    writer = buffer.writer()
    writer.extend([0, 1, 2], 0, [0, 0, 0], [1, 2, 3], False, pinned=True)
    del writer
    while not ((loss := buffer._receiver._losses.unread) and loss.done()):
        time.sleep(0.002)
    buffer.save("saved")
    if {is_heard}:
        try:
            len(buffer)
        except RuntimeError:
            pass
    """
    output = output_of(code, cwd=tmp_path)
    assert output.count("RuntimeError: a writer has ended with 3 steps") == (not is_heard)
    assert len(ecore.load(tmp_path / "saved")) == 0
