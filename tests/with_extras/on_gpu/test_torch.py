"""On small integers, so that each result must equal PyTorch's on the CPU in float64."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import gpuconv.torch as ours
from tests.runtime.machine import integers, operands_that_need_scratch
from tests.with_extras.on_gpu.cuda_tensors import cuda_tensors

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")

X, W = (2, 8, 5, 6), (8, 8, 3, 3)
DELAY_CYCLES = 10**8


def tensors(device, dtype, *shapes):
    wide = complex if dtype.is_complex else float
    return [torch.from_numpy(integers(shape, wide)).to(device, dtype) for shape in shapes]


def exact(*tensors):
    return [t.detach().cpu().to(torch.promote_types(t.dtype, torch.float64)) for t in tensors]


def assert_exact(y, x, w, **options):
    assert y.device == x.device
    assert torch.equal(*exact(y), functional.conv2d(*exact(x, w), **options))


def with_gradients(function, inputs, grad_y):
    y = function(*[each.requires_grad_() for each in inputs])
    return y, *torch.autograd.grad(y, inputs, grad_y)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_both_passes(machine, dtype):
    def layer(module):
        return lambda x, w, bias: module.conv2d(x, w, bias, padding=1)

    with cuda_tensors(machine) as device:
        *inputs, grad_y = tensors(device, getattr(torch, dtype), X, W, W[:1], X)
        results = with_gradients(layer(ours), inputs, grad_y)
    expected = with_gradients(layer(functional), exact(*inputs), *exact(grad_y))
    assert all(map(torch.equal, exact(*results), expected))


VIEWS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[1:, :, 1:, ::2],
    "broadcast": lambda x: x[:1].expand(3, -1, -1, -1),
    "conjugated": lambda x: x.conj(),
    "negated": lambda x: x.conj().imag,
    "no samples": lambda x: x[:0].clone(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(machine, view):
    with cuda_tensors(machine) as device:
        x = VIEWS[view](*tensors(device, torch.complex64, X))
        (w,) = tensors(device, x.dtype, W)
        y = ours.conv2d(x, w, algorithm="direct")
    assert_exact(y, x, w)
    assert view != "channels last" or y.is_contiguous(memory_format=torch.channels_last)


def test_scratch_is_not_from_cupy_s_pool(machine):
    pool = machine.cupy.cuda.MemoryPool()
    with cuda_tensors(machine) as device, machine.cupy.cuda.using_allocator(pool.malloc):
        x, w = (torch.from_numpy(each).to(device) for each in operands_that_need_scratch())
        y = ours.conv2d(x, w, algorithm="mma")
    assert_exact(y, x, w)
    assert pool.total_bytes() == 0


def test_a_thread_that_has_never_used_the_gpu(machine):
    """As autograd's may be."""
    with cuda_tensors(machine) as device, ThreadPoolExecutor(1) as thread:
        x, w = tensors(device, torch.float32, X, W)
        ours.conv2d(-x, w)
        assert_exact(thread.submit(ours.conv2d, x, w).result(), x, w)


def test_the_gpu_and_the_stream_are_pytorch_s(standin):
    cuda = standin.cupy.cuda
    with cuda.Device(1):
        stream = cuda.Stream(non_blocking=True)
    with cuda_tensors(standin, 1, stream.ptr) as device:
        x, w = tensors(device, torch.float32, X, W)
        assert_exact(ours.conv2d(x, w), x, w)
    launch = standin.state.launches[-1]
    assert (launch.gpu, launch.stream, cuda.get_device_id()) == (1, stream.ptr, 0)


def test_autocast_follows_the_device_of_the_tensors():
    """`torch.autocast` would turn itself off where there is no GPU."""
    with FakeTensorMode():
        x, w = torch.empty(X, device="cuda"), torch.empty(W, device="cuda")
        with torch.autocast("cpu"):
            assert ours.conv2d(x, w).dtype == torch.float32
        torch.set_autocast_enabled("cuda", True)
        try:
            y = ours.conv2d(x, w)
        finally:
            torch.set_autocast_enabled("cuda", False)
        assert (y.dtype, y.device) == (torch.float16, x.device)
        with pytest.raises(TypeError, match="w is on cpu"):
            ours.conv2d(x, torch.empty(W))


@needs_gpu
def test_a_real_stream_orders_the_call_after_earlier_work():
    x, later, w = tensors("cuda", torch.float32, X, X, W)
    ours.conv2d(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        y = ours.conv2d(x.copy_(later), w)
        assert_exact(y, later, w)


@needs_gpu
def test_a_real_graph_replays_with_its_scratch():
    x, w = (torch.from_numpy(each).cuda() for each in operands_that_need_scratch())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ours.conv2d(x, w, algorithm="mma")
    for _ in range(2):
        x.neg_()
        graph.replay()
        assert_exact(y, x, w)


@needs_gpu
def test_a_real_model_trains_under_autocast_and_cuda_graphs():
    model = ours.convert(torch.nn.Conv2d(8, 8, 3, padding=1, bias=False))
    model.weight = torch.nn.Parameter(*tensors("cuda", torch.float32, W))
    compiled = torch.compile(model, fullgraph=True, backend="cudagraphs")
    for _ in range(3):  # to warm up, to record, and to replay
        x, grad_y = tensors("cuda", torch.float32, X, X)
        with torch.autocast("cuda"):
            y = compiled(x)
        (grad_w,) = torch.autograd.grad(y, model.weight, grad_y.half())
        assert y.dtype == torch.float16
        assert_exact(y, x, model.weight, padding=1)
        expected = torch.nn.grad.conv2d_weight(*exact(x), W, *exact(grad_y), padding=1)
        assert torch.equal(*exact(grad_w), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="PyTorch has no second GPU")
def test_a_real_second_gpu():
    x, w = tensors("cuda:1", torch.float32, X, W)
    assert_exact(ours.conv2d(x, w), x, w)
    assert torch.cuda.current_device() == 0
