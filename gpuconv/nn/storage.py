"""The order in memory in which the kernels read a layer's weights without a copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuconv.dtypes import FLOAT32, DType
from gpuconv.operations.input_gradient.strided import MOST_PHASES
from gpuconv.options import Options
from gpuconv.problem import KeptFilter
from gpuconv.tensor import VECTOR_BYTES

# Up to this many summed channels, the kernels for stems and narrow groups win. They pad nothing.
MOST_NARROW_CHANNELS = 4


@dataclass(frozen=True)
class Storage:
    """A dense buffer, of which the weights are a view."""

    shape: tuple[int, ...]  # of the view
    order: tuple[int, ...]  # its axes from the slowest in memory to the fastest
    kept_filter: KeptFilter
    reversed_axes: tuple[int, ...] = ()

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        """The last axis holds a run of weights, and the zeros after it."""
        sizes, run = [self.shape[axis] for axis in self.order], 1
        while run < self.kept_filter.run:
            run *= sizes.pop()
        return (*sizes, run + self.kept_filter.zeros)

    def pack(self, weight: NDArray[Any], dtype: DType) -> NDArray[Any]:
        buffer = np.zeros(self.buffer_shape, dtype)
        self.view(buffer)[...] = weight
        return buffer

    def with_zeros(self, buffer: Any) -> Any:
        """All that the kernels may read, as a view that starts where that of the weights does."""
        steps = (-1 if axis in self.reversed_axes else 1 for axis in self.order[: buffer.ndim - 1])
        return buffer[tuple(slice(None, None, step) for step in steps)]

    def view(self, buffer: Any) -> Any:
        runs = self.with_zeros(buffer)[..., : self.kept_filter.run]
        in_order = runs.reshape([self.shape[axis] for axis in self.order])
        return in_order.transpose(np.argsort(self.order).tolist())


def choose_storage(shape: tuple[int, ...], dtype: DType, options: Options) -> Storage:
    # Tensor cores take these types in whole vectors only.
    needs_vectors = dtype.itemsize == 2 or (dtype == FLOAT32 and options.precision == "fast")
    vector = VECTOR_BYTES // dtype.itemsize if needs_vectors else 1
    choose = _transposed if options.operation == "transpose" else _forward
    return choose(shape, vector, options)


def _forward(shape: tuple[int, ...], vector: int, options: Options) -> Storage:
    order, run = _summed_axes(1, range(2, len(shape)), shape, vector, options)
    has_separate_rows = 1 < shape[-1] <= options.stride[-1] and options.groups == 1
    if has_separate_rows and shape[1] <= MOST_NARROW_CHANNELS:
        # A row of the window stands for the channels. See lowering/views/embedding.py.
        run = shape[-1] * (shape[1] if options.channels_last else 1)
    return Storage(shape, (0, *order), _in_vectors(run, vector))


def _transposed(shape: tuple[int, ...], vector: int, options: Options) -> Storage:
    """Each phase of the stride is a convolution with its taps reversed. See input_gradient/."""
    spatial = range(2, len(shape))
    steps = zip(spatial, options.stride, options.dilation, strict=True)
    tap_steps = {axis: stride // math.gcd(stride, dilation) for axis, stride, dilation in steps}
    taps = tuple(axis for axis in spatial if tap_steps[axis] == 1)
    phases = tuple(axis for axis in spatial if axis not in taps)

    # A dense view cannot put a group's outputs between the groups and their inputs, nor keep
    # apart the phases and the taps that take turns along one axis.
    if options.groups > 1 or any(shape[axis] > tap_steps[axis] for axis in phases):
        is_depthwise = shape[:2] == (options.groups, 1)
        views_serve = is_depthwise and math.prod(options.stride) <= MOST_PHASES
        return Storage(shape, (*spatial, 1, 0), KeptFilter(copied_if_faster=not views_serve))
    order, run = _summed_axes(0, taps, shape, vector, options)
    return Storage(shape, (*phases, 1, *order), _in_vectors(run, vector), reversed_axes=taps)


def _summed_axes(
    channels: int, taps: Sequence[int], shape: tuple[int, ...], vector: int, options: Options
) -> tuple[tuple[int, ...], int | None]:
    """The order of the axes that an output sums over, and the channels if they need vectors.

    The other kernels want the order that the input has.
    """
    if vector > 1 and shape[channels] > MOST_NARROW_CHANNELS:
        return (*taps, channels), shape[channels]
    return (*taps, channels) if options.channels_last else (channels, *taps), None


def _in_vectors(run: int | None, vector: int) -> KeptFilter:
    return KeptFilter(run, -run % vector) if run else KeptFilter()
