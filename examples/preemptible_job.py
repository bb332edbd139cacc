"""A job that checkpoints every 100 steps and when it is pre-empted.

Its buffer has a seed, so a resumed run draws the same batches as one that never stopped.
"""

import signal
import tempfile
from pathlib import Path

import ecore


def train(folder, preempted_at=None):
    stop = []  # The handler only notes the signal, so that the loop ends between two steps.
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    if Path(folder, "manifest.json").exists():
        buffer = ecore.load(folder)
    else:
        buffer = ecore.ReplayBuffer(200, obs=ecore.Field(), action=ecore.Field(), seed=0)
        buffer.step = 0  # Attributes of your own are kept with the steps.
    while buffer.step < 500 and not stop:
        buffer.add(buffer.step, 0, 1.0, buffer.step + 1, False)
        batch = buffer.sample(32)
        buffer.step += 1
        if buffer.step % 100 == 0:
            buffer.checkpoint(folder, wait=False)
        if buffer.step == preempted_at:
            signal.raise_signal(signal.SIGTERM)  # As a scheduler would.
    buffer.checkpoint(folder)
    return batch


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        train(Path(root, "preempted"), preempted_at=250)
        resumed, undisturbed = train(Path(root, "preempted")), train(Path(root, "undisturbed"))
    assert (resumed["obs"] == undisturbed["obs"]).all()
