"""The result of the operator, from its operands.

Sizes may be symbols here, so they go through nothing but arithmetic and comparisons.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from gpuconv.axis import Axis, build_axes, build_transposed_axes
from gpuconv.checks import Shape, check_like_convolution, check_like_result, check_operands
from gpuconv.dtypes import DType
from gpuconv.options import Options
from gpuconv.torch.bridge import DTYPES
from gpuconv.torch.settings import decode, options_of


class Outline(NamedTuple):
    name: str
    shape: Shape
    dtype: DType


class Layout(NamedTuple):
    shape: Shape
    order: tuple[int, ...]  # of the axes in memory


def outline_of(name: str, tensor: torch.Tensor, device: torch.device) -> Outline:
    if tensor.device != device or device.type not in ("cpu", "cuda", "meta"):
        raise TypeError(
            f"{name} is on {tensor.device}; all tensors must be on one GPU, or all on the CPU"
        )
    if tensor.dtype not in DTYPES:
        raise TypeError(
            f"the dtype of {name} must be one of {', '.join(map(str, DTYPES))}; got {tensor.dtype}"
        )
    return Outline(name, tuple(tensor.shape), DTYPES[tensor.dtype])


def result_layout(outlines: Sequence[Outline], result_shape: Shape, settings: str) -> Layout:
    """Also checks the operands. `result_shape` is given for a gradient only."""
    operands = {each.name: each for each in outlines}
    options = replace(options_of(settings), result_shape=result_shape)
    check_operands(operands, options)
    x_shape, w_shape = (operands[n].shape if n in operands else result_shape for n in "xw")
    shape = _y_shape(x_shape, w_shape, options)
    if "grad_y" in operands:
        check_like_convolution(operands["grad_y"].shape, shape, x_shape)
        shape = result_shape
    check_like_result(operands, shape)

    order = list(range(len(shape)))
    if options.operation != "grad_weight" and decode(settings)["channels_last"]:
        order.append(order.pop(-1 - options.rank))
    return Layout(shape, tuple(order))


def axes_of(x_shape: Sequence[int], w_shape: Sequence[int], options: Options) -> tuple[Axis, ...]:
    build = build_transposed_axes if options.operation == "transpose" else build_axes
    return build(tuple(x_shape[-options.rank :]), tuple(w_shape[-options.rank :]), options)


def _y_shape(x_shape: Shape, w_shape: Shape, options: Options) -> Shape:
    batch, axes = x_shape[: -1 - options.rank], axes_of(x_shape, w_shape, options)
    if options.operation == "transpose":
        return (*batch, w_shape[1] * options.groups, *(axis.input_size for axis in axes))
    return (*batch, w_shape[-2 - options.rank], *(axis.output_size for axis in axes))


def is_channels_last(tensor: torch.Tensor, rank: int) -> bool:
    """Where the sizes leave it open, the strides of axes of size 1 decide, as in PyTorch.

    The operator cannot ask this itself: a compiler may change such strides, but not its result's.
    """
    if tensor.ndim <= rank:
        return False
    (channels, *sizes), (step, *steps) = tensor.shape[-1 - rank :], tensor.stride()[-1 - rank :]
    taken = [each for size, each in zip(sizes, steps, strict=True) if size > 1]
    if channels > 1:
        return all(0 < step < each for each in taken or steps)
    return bool(taken) and all(0 < step <= each for each in taken)
