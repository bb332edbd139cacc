"""A type that could have wrapped or rounded a handle is refused, in every memory."""

import pickle

import numpy as np
import pytest

import ecore
from ecore import compat


def lapped(capacity, laps, **options):
    """A buffer whose first slot is on this lap. Each clear starts a lap, as a wrap would."""
    fields = {"obs": ecore.Field(), "action": ecore.Field(), "extras": ecore.Field()}
    buffer = ecore.ReplayBuffer(capacity, **fields, sampler=ecore.Prioritized(), **options)
    for _ in range(laps):
        buffer.add(0, 0, 0, 1, False, extras=0)
        buffer.clear()
    return buffer, buffer.extend([0, 1], 0, [0, 0], [1, 2], False, extras=[0, 0])


@pytest.mark.parametrize(("dtype", "last_safe_lap"), [("int32", 2047), ("float32", 15)])
def test_a_type_serves_until_a_handle_outgrows_it(dtype, last_safe_lap):
    buffer, handles = lapped(1_000_000, last_safe_lap)
    assert buffer.update_priorities(handles.astype(dtype), [2, 3]) == 2
    buffer, handles = lapped(1_000_000, last_safe_lap + 1)
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        with pytest.raises(ValueError, match=f"handles must stay int64, got {dtype}"):
            each.update_priorities(handles.astype(dtype), [2, 3])
        assert each.get_priorities(handles.astype(np.float64)).tolist() == [1, 1]
        assert each.update_priorities([], []) == 0


def test_a_ring_that_wraps_is_measured_by_its_newest_handle():
    buffer, _ = lapped(4, 0)
    while buffer.add(0, 0, 0, 1, False, extras=0) < 127:
        assert buffer.is_live(buffer.handles().astype(np.int8)).all()
    buffer.add(0, 0, 0, 1, False, extras=0)
    with pytest.raises(ValueError, match="exact up to 127, and this memory has issued 128"):
        buffer.is_live(np.int8(127))


@pytest.mark.parametrize(
    "call",
    [
        lambda b, h: b.get(h),
        lambda b, h: b.get(list(h), length=2),
        lambda b, h: b.is_live(h),
        lambda b, h: b.get_priorities(h),
        lambda b, h: b.get_snapshots(h),
        lambda b, h: b.set_extras(h, [1, 1]),
        lambda b, h: b.replace(h[0], 0, 0, 0, False),
        lambda b, h: b.add(0, 0, 0, 0, False, extras=0, evict=h[0]),
    ],
)
def test_every_call_of_a_buffer_refuses_them(call):
    buffer, handles = lapped(1000, 40, snapshots=True, eviction=ecore.PrioritizedEviction())
    before = pickle.dumps(buffer)
    with pytest.raises(ValueError, match="too narrow"):
        call(buffer, handles.astype(np.int16))
    assert pickle.dumps(buffer) == before


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("library", "dtype", "laps"),
    [("jax.numpy", None, 2048), ("jax.numpy", "bfloat16", 1), ("torch", "bfloat16", 1)],
)
def test_handles_that_passed_through_another_library_are_refused(library, dtype, laps):
    module = pytest.importorskip(library)
    buffer, handles = lapped(1_000_000, laps)
    narrowed = module.asarray(handles, dtype=dtype and getattr(module, dtype))
    with pytest.raises(ValueError, match=f"got {dtype or 'int32'}, which is too narrow"):
        buffer.update_priorities(narrowed, [2, 3])


def write(memory):
    if isinstance(memory, ecore.GraphMemory):
        memory.add([0.0], 0, 0.0, [1.0], False)
    elif isinstance(memory, ecore.EpisodicNovelty):
        memory.observe([0.0])
    else:
        memory.write([0.0], 1.0)


@pytest.mark.parametrize(
    ("cls", "call"),
    [
        (ecore.EpisodicMemory, lambda m, h: m.get(h)),
        (ecore.EpisodicMemory, lambda m, h: m.set_values(h, [2.0])),
        (ecore.DifferentiableDictionary, lambda m, h: m.apply_gradients([h], learning_rate=1)),
        (ecore.GraphMemory, lambda m, h: m.get(h)),
        (ecore.GraphMemory, lambda m, h: m.edges(h)),
        (ecore.GraphMemory, lambda m, h: m.set_keys(h, [[5.0]])),
        (ecore.EpisodicNovelty, lambda m, h: m.get(h)),
    ],
)
def test_every_episodic_memory_refuses_them(cls, call):
    memory = cls(1000, 1, 1) if cls is ecore.GraphMemory else cls(1000, 1)
    write(memory)
    call(memory, memory.handles()[:1].astype(np.float16))
    while memory.handles().max() <= 2048:
        memory.clear()
        write(memory)
    for each in (memory, pickle.loads(pickle.dumps(memory))):
        with pytest.raises(ValueError, match="got float16, which is too narrow"):
            call(each, each.handles()[:1].astype(np.float16))


def test_the_familiar_classes_refuse_positions_that_may_have_wrapped():
    buffer, table = compat.PrioritizedReplayBuffer(200, 1.0), compat.QDND(200, 1, 1)
    for step in range(200):
        buffer.add(step, 0, 0, step + 1, False)
    table.add(np.arange(200.0)[:, None], 0, np.zeros(200))
    with pytest.raises(ValueError, match="idxes must stay int64"):
        buffer.update_priorities(np.int8([3]), [1.0])
    with pytest.raises(ValueError, match="indices must stay int64"):
        table.update_keys_and_values([0], [[[0.0]]], [[0.0]], np.int8([[3]]))
