import gpuconv
from tests.runtime.machine import operands, operands_that_need_scratch


def test_a_call_runs_on_another_library_s_stream(standin):
    from gpuconv.runtime.foreign import as_guest

    cuda, (x, w) = standin.cupy.cuda, operands()
    with cuda.Device(1):
        theirs, on_gpu = cuda.Stream(non_blocking=True), standin.upload(x, w)
        out = standin.cupy.empty((2, 16, 4, 5), x.dtype)
    with as_guest(1, theirs.ptr, allocate=None):
        gpuconv.conv2d(*on_gpu, algorithm="direct", out=out)
        with as_guest(1, 0, allocate=None):
            assert cuda.get_current_stream().ptr == 0
    assert (cuda.get_device_id(), cuda.get_current_stream().ptr) == (0, 0)
    assert standin.state.launches[-1].stream == theirs.ptr
    with cuda.Device(1), theirs:
        standin.assert_result(out, x, w)


def test_the_caller_s_stream_stays_current(standin):
    from gpuconv.runtime.foreign import as_guest

    cuda = standin.cupy.cuda
    ours = cuda.Stream().use()
    with as_guest(0, 0, allocate=None):
        pass
    current = cuda.get_current_stream()
    cuda.Stream.null.use()
    assert current is ours


def test_a_graph_takes_its_scratch_from_the_other_library(standin):
    from gpuconv.runtime.foreign import Allocation, as_guest

    cuda, (x, w), lent = standin.cupy.cuda, operands_that_need_scratch(), []

    def allocate(size_bytes):
        lent.append(cuda.Memory(size_bytes))
        return Allocation(0, lent[-1].ptr, lent[-1])

    on_gpu, out = standin.upload(x, w), standin.cupy.empty((2, 16, 4, 5), x.dtype)
    theirs, nodes_before = cuda.Stream(), standin.state.graph_allocations
    theirs.begin_capture()
    with as_guest(0, theirs.ptr, allocate):
        gpuconv.conv2d(*on_gpu, algorithm="mma", out=out)
    graph = theirs.end_capture()
    graph.launch(theirs)
    standin.assert_result(out, x, w)
    assert (len(lent), standin.state.graph_allocations) == (1, nodes_before)
