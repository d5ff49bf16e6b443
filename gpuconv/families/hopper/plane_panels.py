"""A one-tap filter's NCHW operands, which TMA moves in place. See plane_panels.cuh."""

import math
from typing import Self

from gpuconv.core.axis import ceil_div
from gpuconv.core.plan import Box, TensorMap
from gpuconv.core.problem import Problem
from gpuconv.core.tensor import VECTOR_BYTES, Tensor
from gpuconv.families.common.index import Divisor, Index
from gpuconv.families.common.structs import Struct
from gpuconv.families.hopper.tensor_maps import LINE_BYTES, MAX_SIZE, is_plain_gemm, tiled_map

ITEM_BYTES = 2  # wgmma transposes no other
PANEL_PIXELS = PANEL_CHANNELS = LINE_BYTES // ITEM_BYTES


class PlanePanelsStruct(Struct):
    padded_pixels: Divisor

    @classmethod
    def of(cls, problem: Problem, index: Index) -> Self:
        return cls(padded_pixels=index.divisor(_padded_plane(problem)))


def are_planar(problem: Problem) -> bool:
    """Whether it is a plain GEMM, and maps describe x, y and the residual as planes."""
    return (
        problem.x.dtype.itemsize == problem.y.dtype.itemsize == ITEM_BYTES
        and not problem.x.is_channels_last
        and is_plain_gemm(problem)
        and all(map(planes_map, (problem.x, problem.y)))
        and all(planes_map(each, problem.groups) for each in (problem.y, problem.residual) if each)
    )


def padded_pixels(problem: Problem) -> int:
    return problem.y.shape[0] * _padded_plane(problem)


def planes_map(tensor: Tensor, groups: int | None = None) -> TensorMap | None:
    """Of (pixel, channel, image), or with `groups` (pixel, channel of the group, group, image)."""
    images, channels, *image = tensor.shape
    plane, (image_bytes, channel_bytes, *_) = math.prod(image), tensor.strides_bytes
    # A store that TMA clips within a vector writes the rest of that vector too.
    is_ragged = plane * ITEM_BYTES % VECTOR_BYTES != 0
    if (
        is_ragged
        or not 0 < plane <= MAX_SIZE
        or tensor.contiguous_run(range(2, len(tensor.shape))) < plane
    ):
        return None
    axes = [(channels, channel_bytes), (images, image_bytes)]
    if groups:
        width = channels // groups
        axes[:1] = [(width, channel_bytes), (groups, width * channel_bytes)]
    # `tiled_map` takes the tensor's second axis for the fastest.
    sizes, strides_bytes = zip(axes[0], (plane, ITEM_BYTES), *axes[1:], strict=True)
    box = Box((PANEL_PIXELS, PANEL_CHANNELS, *[1] * (len(axes) - 1)))
    slower = [[0], *([at] for at in range(2, len(sizes)))]
    return tiled_map(tensor.laid_out(sizes, strides_bytes), slower, box)


def _padded_plane(problem: Problem) -> int:
    return ceil_div(math.prod(problem.y.shape[2:]), PANEL_PIXELS) * PANEL_PIXELS
