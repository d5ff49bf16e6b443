"""A filter whose output channels are contiguous, read in place as wgmma's mn-major operand.

That is a dgrad's view of a 1x1 or channels-last filter, and TensorFlow's order in a forward pass.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

from gpuconv.core.plan import Box, TensorMap
from gpuconv.core.problem import Problem
from gpuconv.core.tensor import VECTOR_BYTES, extent_bytes
from gpuconv.families.common.tensor_cores import STEP_BYTES
from gpuconv.families.hopper.tensor_maps import ELEMENTS, LINE_BYTES, MAX_SIZE, MAX_STRIDE_BYTES
from gpuconv.families.hopper.tiles import BAND_CHANNELS


class _Axis(NamedTuple):
    """An axis of the map that holds several of the filter's, flipped or not. In elements."""

    stride: int
    size: int
    first: int  # the offset of the filter's first weight from the lowest

    @classmethod
    def holding(cls, axes: list[tuple[int, int]], unused_stride: int) -> Self:
        """Of (size, stride) pairs."""
        sizes, strides = [size for size, _ in axes], [stride for _, stride in axes]
        stride, offsets = math.gcd(*strides) or unused_stride, extent_bytes(sizes, strides, 1)
        return cls(stride, len(offsets[::stride]), -offsets.start)


class TransposedFilter(NamedTuple):
    """A map of (output channel of a run, inner, input channel, outer).

    The taps and the levels of output channels are inner if their steps are shorter than the input
    channels', and otherwise outer. A copy takes one place of each, and TMA gives zeros past the
    ends of the other two axes. So it reads nothing but the filter's own weights.
    """

    problem: Problem
    inner: _Axis
    outer: _Axis

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        w, run, inputs = problem.w, problem.filter_run, problem.group_inputs
        item_bytes, (output_stride, pitch, *tap_strides) = w.dtype.itemsize, w.strides
        if item_bytes != 2 or output_stride != 1 or pitch <= 0:
            return None
        vector, outputs = VECTOR_BYTES // item_bytes, problem.group_outputs
        # A group's last step must not reach the next group's input, and a copy starts on a vector.
        if problem.groups > 1 and (
            inputs * item_bytes % STEP_BYTES or (run > outputs and outputs % vector)
        ):
            return None
        if run < outputs and run % BAND_CHANNELS:
            return None
        levels = ((level.runs, level.stride) for level in problem.filter_levels)
        axes = [each for each in (*zip(w.shape[2:], tap_strides, strict=True), *levels) if each[1]]
        inner = _Axis.holding([each for each in axes if abs(each[1]) < pitch], pitch)
        outer = _Axis.holding([each for each in axes if abs(each[1]) >= pitch], inputs * pitch)
        is_nested = (
            run <= inner.stride
            and (inner.size - 1) * inner.stride + run <= pitch
            and inputs * pitch <= outer.stride <= MAX_STRIDE_BYTES // item_bytes
        )
        common = math.gcd(w.alignment_bytes // item_bytes, inner.stride, pitch, outer.stride)
        fits = is_nested and common % vector == 0 and max(inner.size, outer.size) <= MAX_SIZE
        return cls(problem, inner, outer) if fits else None

    @property
    def first_weight(self) -> int:
        return self.inner.first + self.outer.first

    @property
    def row(self) -> int:
        """What divides the offset of a weight of input channel 0 into its outer and inner parts."""
        return self.outer.stride if self.outer.size > 1 else self.problem.w.strides[1]

    def map(self) -> TensorMap:
        w, inner, outer = self.problem.w, self.inner, self.outer
        item_bytes = w.dtype.itemsize
        start_bytes = w.pointer.offset_bytes - self.first_weight * item_bytes
        return TensorMap(
            replace(w.pointer, offset_bytes=start_bytes),
            ELEMENTS[w.dtype],
            sizes=(self.problem.filter_run, inner.size, w.shape[1], outer.size),
            strides_bytes=(
                inner.stride * item_bytes,
                w.strides_bytes[1],
                outer.stride * item_bytes,
            ),
            steps=(1, 1, 1, 1),
            copy=Box((BAND_CHANNELS, 1, BAND_CHANNELS, 1)),
            swizzle_bytes=LINE_BYTES,
        )
