"""DeviceReplayBuffer's hot calls never wait for the device, and each compiles to one graph."""

import functools

import numpy as np
import pytest

from tests.support.device_buffers import (
    ENVS,
    PRIORITIZED,
    VARIANTS,
    arguments,
    assert_equal,
    new_buffer,
    scalars,
    turn,
)

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

pytestmark = pytest.mark.heavy


def on_gpu(test):
    """These tests have never run: no GPU was at hand."""
    skip = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
    return pytest.mark.gpu(skip(test))


@VARIANTS
def test_it_runs_on_the_meta_device_where_no_value_can_be_read(options):
    buffer, twin = new_buffer(device="meta", **options), new_buffer(**options)
    (batch, live), (real, _) = turn(buffer, arguments(0, "meta")), turn(twin, arguments(0))
    buffer.end_episodes(torch.arange(2, device="meta"))
    assert live.is_meta
    assert buffer.nbytes == twin.nbytes
    for one in batch, buffer.get(batch["handle"]):
        assert one["obs"]["x"].dtype == torch.bfloat16
        assert all(one[k].is_meta and one[k].shape == real[k].shape for k in ("reward", "handle"))


@VARIANTS
def test_each_hot_call_compiles_to_one_graph_and_does_the_same(options):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    buffer, twin = new_buffer(**options), new_buffer(**options)
    backend = CompileCounterWithBackend("aot_eager")
    add, sample, update = (
        torch.compile(call, fullgraph=True, backend=backend)
        for call in (buffer.add, buffer.sample, buffer.update_priorities)
    )
    for time in range(14):
        add(**arguments(time))
        batch = sample(16)
        live = update(batch["handle"], batch["reward"].abs())
        assert_equal((batch, live), turn(twin, arguments(time)))
    assert backend.frame_count == 3
    add(**arguments(14) | {"reward": torch.full((ENVS,), torch.nan).double()})
    with pytest.raises(ValueError, match="reward must be finite"):
        len(buffer)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
def test_torchs_compiler_writes_in_place_and_copies_nothing_as_large_as_the_capacity():
    from functorch.compile import make_boxed_func
    from torch._guards import detect_fake_mode
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.fx_passes.post_grad import post_grad_passes
    from torch._inductor.virtualized import V

    sizes = []

    def optimise_without_generating_code(module, inputs, **_):
        with V.set_fake_mode(detect_fake_mode(inputs)):
            post_grad_passes(module, is_inference=True)
        for node in module.graph.nodes:
            if hasattr(node.target, "is_view") and torch.is_tensor(result := node.meta.get("val")):
                is_new = not (node.target.is_view or node.target._schema.is_mutable)
                sizes.append(result.numel() * is_new)
        return make_boxed_func(module.forward)

    torch.compiler.reset()
    buffer = new_buffer(100_000, autoreset="next_step", sampler=PRIORITIZED)
    backend = functools.partial(compile_fx, inner_compile=optimise_without_generating_code)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        torch.compile(buffer.add, fullgraph=True, backend=backend)(**arguments(0))
    assert len(buffer) == ENVS
    assert 0 < max(sizes) < 1000


def test_the_calls_options_compile_too():
    torch.compiler.reset()
    buffer, twin = new_buffer(sampler=PRIORITIZED), new_buffer(sampler=PRIORITIZED)

    def calls(buffer, x, ids, beta):
        buffer.add({"x": x}, x[:, 0], x[:, 0], {"x": x + 1}, 0, env_ids=ids, priority=2.0)
        return buffer.sample(
            4, beta=beta, n_step=2, gamma=0.5, fields=["obs.x", "weight", "reward"]
        )

    compiled = torch.compile(calls, fullgraph=True, backend="eager")
    for time in range(3):
        given = torch.full((2, 2), float(time)), torch.tensor([3, 1]), 0.1 * time
        assert_equal(compiled(buffer, *given), calls(twin, *given))


@VARIANTS
def test_no_hot_call_passes_over_the_capacity(options):
    touched = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if not (operation.is_view or operation.__name__.startswith("index")):
                touched.extend(one.numel() for one in (*args, result) if torch.is_tensor(one))
            return result

    buffer = new_buffer(10**8, device="meta", **options)
    with Sizes():
        turn(buffer, arguments(0, "meta"))
    assert 16 <= max(touched) < 1000


@on_gpu
@VARIANTS
def test_on_a_gpu_no_hot_call_synchronises(options):
    buffer, twin = new_buffer(device="cuda", **options), new_buffer(**options)
    for time in range(14):
        step = arguments(time, "cuda") | {"action": np.full((ENVS, 1), time / 2)}
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = turn(buffer, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(result, turn(twin, arguments(time)), check_device=False)
    buffer.add(**arguments(14, "cuda") | {"reward": np.full(ENVS, np.nan)})
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="reward must be finite"):
        buffer.sample(1)


@on_gpu
@VARIANTS
def test_on_a_gpu_a_turn_can_be_captured_in_a_cuda_graph(options):
    buffer, twin = new_buffer(device="cuda", **options), new_buffer(**options)
    step = arguments(0, "cuda")
    turn(buffer, step)
    turn(twin, arguments(0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = turn(buffer, step)
    for time in range(1, 14):
        leaves = (torch.utils._pytree.tree_leaves(one) for one in (step, arguments(time)))
        for static, new in zip(*leaves, strict=True):
            if torch.is_tensor(static):
                static.copy_(new)
        graph.replay()
        torch.testing.assert_close(result, turn(twin, arguments(time)), check_device=False)


def test_a_window_costs_no_more_than_an_environments_share():
    buffer = scalars(n_step=2**31 - 1, gamma=1)
    for time in range(3):
        buffer.add(time, 0, 1, time + 1, time == 2)
    batch = buffer.sample(4096)
    assert_equal(batch["reward"], 3 - batch["obs"])
