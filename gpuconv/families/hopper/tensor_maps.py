"""A convolution's operands as tensor maps, within the limits that cuda.h gives."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from gpuconv.core.axis import Axis, ceil_div
from gpuconv.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from gpuconv.core.plan import Box, Column, TensorMap
from gpuconv.core.problem import Problem
from gpuconv.core.target import Target
from gpuconv.core.tensor import VECTOR_BYTES, Tensor, channels_last_order, extent_bytes
from gpuconv.families.common.geometry import OVERRUN
from gpuconv.families.common.spec import Step
from gpuconv.families.common.tensor_cores import STEP_BYTES
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.layout.repack import Repacked, copy_channels

LINE_BYTES: Literal[128] = 128  # of a copy's fastest axis, which is also the span of its swizzle
MAX_SIZE = 2**31 - OVERRUN  # a coordinate is an int, and a tile may overhang
MAX_STRIDE_BYTES = 2**40 - 1
# What leaves room within those for the padding of a copy's channels.
MAX_AXIS = MAX_SIZE // 2
MAX_OPERAND_BYTES = MAX_STRIDE_BYTES // 8
MAX_STEP = 8
CORNER_BITS = {2: 8, 3: 5}  # by spatial axes: of a signed corner, and of an unsigned tap's reach

ELEMENTS: dict[DType, Literal["float16", "bfloat16", "tfloat32"]] = {
    FLOAT16: "float16",
    BFLOAT16: "bfloat16",
    FLOAT32: "tfloat32",  # TMA rounds to it; wgmma by itself would cut the low bits off
}

# A map's axes after the fastest, each as the tensor's axes that it flattens.
MapAxes = Sequence[Sequence[int]]


def broken_limit(problem: Problem) -> str | None:
    """The limit of TMA that no reasonable copy of an operand would mend, if there is any."""
    if max(*problem.x.shape, problem.w.shape[0], problem.gemm_k) > MAX_AXIS:
        return f"TMA takes axes of up to {MAX_AXIS} elements"
    if max(problem.x.size_bytes, problem.w.size_bytes) > MAX_OPERAND_BYTES:
        return f"TMA takes operands of up to {MAX_OPERAND_BYTES} bytes"
    if problem.x.shape[0] > 1 and problem.x.strides_bytes[0] == 0:
        return "TMA takes no broadcast batch, and a copy would spell it out"
    half = 2 ** (CORNER_BITS[len(problem.axes)] - 1)
    # The last tap's offset stays one below the largest that its bits hold, which some releases of
    # CUTLASS refuse.
    most_covered = 2 * half - 1
    for axis in problem.axes:
        if axis.stride > MAX_STEP:
            return f"TMA takes strides up to {MAX_STEP}, not {axis.stride}"
        if axis.covered > most_covered:
            return (
                f"TMA takes filters that cover up to {most_covered} positions, not {axis.covered}"
            )
        if not all(-half <= corner < half for corner in _corners(axis)):
            return (
                f"TMA takes windows that start within {half} positions of the image's edges, and "
                f"pads of {axis.pad_before} and {axis.pad_after} around a filter that covers "
                f"{axis.covered} do not"
            )
    return None


def needs_padded_groups(problem: Problem) -> bool:
    """A group's last step must not reach the next group's channels, where a NaN may be.

    A single group ends with the map, which then gives zeros.
    """
    return problem.groups > 1 and problem.group_inputs * problem.dtype.itemsize % STEP_BYTES != 0


def make_readable(
    problem: Problem,
    target: Target,
    workspace: Workspace,
    *,
    keeps_input: bool = False,
    keeps_filter: bool = False,
) -> tuple[Problem, tuple[Step, ...]]:
    """Copies the operands that no map describes. For one that it keeps, the caller has a map."""
    step = STEP_BYTES // problem.dtype.itemsize
    needs_padding = needs_padded_groups(problem)
    multiple = step if needs_padding else VECTOR_BYTES // problem.dtype.itemsize

    def readable(tensor: Tensor, axes: MapAxes, groups: int) -> Repacked:
        if not needs_padding and _strides_bytes(tensor, axes):
            return Repacked(tensor)
        channels = groups * ceil_div(problem.group_inputs, multiple) * multiple
        shape = (tensor.shape[0], channels, *tensor.shape[2:])
        copy = workspace.allocate(tensor.dtype, shape, channels_last_order(len(shape)))
        launches = copy_channels(tensor, copy, target, groups)
        return Repacked(copy if needs_padding else replace(copy, shape=tensor.shape), launches)

    x = (
        Repacked(problem.x)
        if keeps_input
        else readable(problem.x, _image_axes(problem), problem.groups)
    )
    in_place = keeps_filter or (not needs_padding and filter_rows(problem))
    w = Repacked(problem.w) if in_place else readable(problem.w, _filter_axes(problem), 1)
    return problem.reading(x.tensor, w.tensor), (*x.steps, *w.steps)


def is_plain_gemm(problem: Problem) -> bool:
    """One tap, with no stride or pads: each pixel of x meets only the same pixel of y."""
    return all(axis == Axis(axis.input_size, 1, 1, axis.dilation) for axis in problem.axes)


def input_map(problem: Problem, pixels: int) -> TensorMap:
    """A matrix of pixels where the filter has one tap, or else the images for im2col."""
    x, line = problem.x, LINE_BYTES // problem.dtype.itemsize
    if is_plain_gemm(problem) and _strides_bytes(x, _pixel_axes(problem)):
        return _map(x, _pixel_axes(problem), Box((line, pixels)))
    fastest_first = problem.axes[::-1]
    lower, upper = zip(*map(_corners, fastest_first), strict=True)
    images = _map(x, _image_axes(problem), Column(line, pixels, lower, upper))
    return replace(images, steps=(1, *(axis.stride for axis in fastest_first), 1))


def filter_map(problem: Problem, channels: int) -> TensorMap:
    line = LINE_BYTES // problem.dtype.itemsize
    return _map(filter_rows(problem) or problem.w, _filter_axes(problem), Box((line, 1, channels)))


def has_filter_map(problem: Problem) -> bool:
    """Whether a map has the filter's own shape."""
    return _strides_bytes(problem.w, _filter_axes(problem)) is not None


def filter_rows(problem: Problem) -> Tensor | None:
    """All the memory of a kept filter as a filter of one tap, where no map has its own shape.

    Each tap of each output channel lies in one row, and the next output channel's in the next.
    """
    w, levels, axes = problem.w, problem.filter_levels, _filter_axes(problem)
    if not problem.kept_filter or (not levels and _strides_bytes(w, axes)):
        return None
    pitch, taps = w.strides[0], w.strides[2:]
    if pitch <= 0 or any(stride % pitch for stride in taps):
        return None
    columns = w.shape[1] + sum((level.runs - 1) * (level.stride % pitch) for level in levels)
    counts = (problem.filter_run, *w.shape[2:], *(level.runs for level in levels))
    steps = (stride // pitch for stride in (pitch, *taps, *(level.stride for level in levels)))
    rows = extent_bytes(counts, tuple(steps), item_bytes=1)
    start_bytes = w.pointer.offset_bytes + rows.start * w.strides_bytes[0]
    matrix = replace(
        w,
        pointer=replace(w.pointer, offset_bytes=start_bytes),
        shape=(len(rows), columns, *(1,) * len(taps)),
    )
    return matrix if columns <= pitch and _strides_bytes(matrix, axes) else None


def straddles_runs(problem: Problem, tile_channels: int) -> bool:
    """One copy cannot fetch a tile's weights from two runs of the filter's output channels."""
    run = problem.filter_run if problem.filter_levels else problem.group_outputs
    return run < problem.group_outputs and run % tile_channels != 0


def output_map(y: Tensor, problem: Problem, pixels: int) -> TensorMap | None:
    """A map of (channel of the group, group, pixel), if the output or the residual has one."""
    channels = problem.group_outputs
    if channels * y.dtype.itemsize % VECTOR_BYTES or y.contiguous_run([1]) < channels:
        return None
    by_group = replace(
        y,
        shape=(y.shape[0], channels, *y.shape[2:], problem.groups),
        strides_bytes=(*y.strides_bytes, channels * y.strides_bytes[1]),
    )
    axes = [[len(y.shape)], *_pixel_axes(problem)]
    box = Box((LINE_BYTES // y.dtype.itemsize, 1, pixels))
    whole = tiled_map(by_group, axes, box)
    if whole and y.dtype == FLOAT32:
        return replace(whole, element="float32")  # never rounded
    return whole


def tiled_map(tensor: Tensor, axes: MapAxes, box: Box) -> TensorMap | None:
    return _map(tensor, axes, box) if _strides_bytes(tensor, axes) else None


def _corners(axis: Axis) -> tuple[int, int]:
    """Where the first window starts, from the first position, and the last may, from the last."""
    return -axis.pad_before, axis.pad_after - (axis.covered - 1)


def _image_axes(problem: Problem) -> MapAxes:
    return [[axis] for axis in (*reversed(problem.spatial_axes), 0)]


def _pixel_axes(problem: Problem) -> MapAxes:
    return [[0, *problem.spatial_axes]]


def _filter_axes(problem: Problem) -> MapAxes:
    return [problem.spatial_axes, [0]]


def _map(tensor: Tensor, axes: MapAxes, copy: Box | Column) -> TensorMap:
    strides_bytes = _strides_bytes(tensor, axes)
    assert strides_bytes, "make_readable has copied any other"
    sizes = tuple(math.prod(tensor.shape[axis] for axis in each) for each in ([1], *axes))
    steps = (1,) * len(sizes)
    element = ELEMENTS[tensor.dtype]
    return TensorMap(tensor.pointer, element, sizes, strides_bytes, steps, copy, LINE_BYTES)


def _strides_bytes(tensor: Tensor, axes: MapAxes) -> tuple[int, ...] | None:
    """The strides of a map with the channels fastest, if there is one. They must not fall."""
    if tensor.alignment_bytes % VECTOR_BYTES or tensor.contiguous_run([1]) < tensor.shape[1]:
        return None
    strides_bytes = []
    span_bytes = ceil_div(tensor.shape[1] * tensor.dtype.itemsize, VECTOR_BYTES) * VECTOR_BYTES
    for flattened in axes:
        taken = [axis for axis in reversed(flattened) if tensor.shape[axis] > 1]
        # A single element gets the stride that a dense tensor would have.
        stride_bytes = span_bytes = tensor.strides_bytes[taken[0]] if taken else span_bytes
        if stride_bytes % VECTOR_BYTES or not 0 < stride_bytes <= MAX_STRIDE_BYTES:
            return None
        for axis in taken:
            if tensor.strides_bytes[axis] != span_bytes:
                return None
            span_bytes *= tensor.shape[axis]
        if span_bytes // stride_bytes > MAX_SIZE:
            return None
        strides_bytes.append(stride_bytes)
    return tuple(strides_bytes) if strides_bytes == sorted(strides_bytes) else None
