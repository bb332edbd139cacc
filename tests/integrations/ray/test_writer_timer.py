"""The writer's timer, against a real shard in this process, so that the order is fixed."""

import threading
from concurrent.futures import Future

import pytest

import ecore
from ecore.integrations.ray._replay_shard import ReplayShard
from ecore.integrations.ray._writing import ShardWriter


class OneLocalShard(list):
    """The calls that a writer makes on its shards. Each runs at once, and raises in `result`."""

    node = "here"

    def submit(self, shard, method, *arguments):
        reply = Future()
        try:
            reply.set_result(getattr(self[shard], method)(*arguments))
        except ZeroDivisionError as error:
            reply.set_exception(error)
        return reply

    def result(self, shard, reply):
        return reply.result()

    def call(self, method, calls):
        return {shard: self.submit(shard, method, *calls[shard]).result() for shard in calls}


def test_a_timer_that_runs_out_after_an_error_leaves_the_failed_call_to_be_discarded(monkeypatch):
    timers = []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    admission = ecore.WholeEpisodes(admit=lambda episode: 1 // int(episode["obs"][0]) < 9)
    shard, options = ReplayShard(0), {"obs": ecore.Field(), "action": ecore.Field()}
    shard.open(options | {"capacity": 20, "admission": admission}, 0, 0)
    memory = shard._buffer
    writer = ShardWriter(OneLocalShard([shard]), memory._config, batch_size=9, max_pending=1)

    def run_out():
        timer = timers.pop()
        timer.function(*timer.args)

    writer.add(0, 0, 0, 1, True)
    run_out()
    writer.add(1, 0, 0, 2, True)
    with pytest.raises(ZeroDivisionError):
        writer.flush()
    run_out()
    assert writer.discard_failed() == 1
    writer.add(2, 0, 0, 3, True)
    run_out()
    assert memory.get(memory.handles())["obs"].tolist() == [1, 2]
