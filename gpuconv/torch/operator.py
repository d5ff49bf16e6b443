"""One custom operator for all operations: `torch.ops.gpuconv.convolve`.

Its images have their channels first. `first` and `second` are the two tensors that the operation
multiplies, in the order of its function's arguments.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gpuconv.calls import REMEMBERED_CALLS
from gpuconv.options import GRADIENTS
from gpuconv.torch import bridge
from gpuconv.torch.settings import decode, options_of
from gpuconv.torch.shapes import Layout, outline_of, result_layout

_FACTORS = {"grad_input": ("w", "grad_y"), "grad_weight": ("x", "grad_y")}

_remembered_layout = functools.lru_cache(REMEMBERED_CALLS)(result_layout)


@torch.library.custom_op("gpuconv::convolve", mutates_args=())
def convolve(
    first: torch.Tensor,
    second: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    result_shape: Sequence[int],
    settings: str,
) -> torch.Tensor:
    operands = _operands(settings, first, second, bias, residual)
    out = _new_result(_remembered_layout, operands, result_shape, settings)
    keywords = decode(settings) | operands | {"out": out}
    del keywords["channels_last"]
    if result := GRADIENTS.get(keywords["operation"]):
        keywords[result] = tuple(result_shape)
    bridge.run(keywords)
    return out


@convolve.register_fake
def _convolve_without_data(*arguments: Any) -> torch.Tensor:
    """Sizes may be symbols here, which cannot be remembered."""
    *tensors, result_shape, settings = arguments
    return _new_result(result_layout, _operands(settings, *tensors), result_shape, settings)


def operand_names(operation: str) -> tuple[str, ...]:
    return (*_FACTORS.get(operation, ("x", "w")), "bias", "residual")


def _operands(settings: str, *tensors: torch.Tensor | None) -> dict[str, torch.Tensor]:
    names = operand_names(options_of(settings).operation)
    return {name: each for name, each in zip(names, tensors, strict=True) if each is not None}


def _new_result(
    layout_of: Callable[..., Layout],
    operands: Mapping[str, torch.Tensor],
    result_shape: Sequence[int],
    settings: str,
) -> torch.Tensor:
    first = next(iter(operands.values()))
    outlines = tuple([outline_of(name, each, first.device) for name, each in operands.items()])
    shape, order = layout_of(outlines, tuple(result_shape), settings)
    return torch.empty_permuted(shape, order, dtype=first.dtype, device=first.device)
