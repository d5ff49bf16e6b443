"""PyTorch's convolution modules, computed by gpuconv.

A pickled model names these classes and this module, so neither can be renamed.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from gpuconv.ranks import function_name
from gpuconv.torch import functions

Model = TypeVar("Model", bound=torch.nn.Module)


class _Forward:
    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        convolve = getattr(functions, function_name("forward", len(self.kernel_size)))
        geometry = *_geometry_of(self), self.groups
        result: torch.Tensor = convolve(
            input, self.weight, self.bias, *geometry, padding_mode=self.padding_mode
        )
        return result


class _Transposed:
    def forward(
        self: Any, input: torch.Tensor, output_size: Sequence[int] | None = None
    ) -> torch.Tensor:
        rank, (stride, padding, dilation) = len(self.kernel_size), _geometry_of(self)
        output_padding = self._output_padding(
            input, output_size, stride, padding, self.kernel_size, rank, dilation
        )
        convolve = getattr(functions, function_name("transpose", rank))
        geometry = stride, padding, _per_axis(output_padding, rank), self.groups, dilation
        result: torch.Tensor = convolve(input, self.weight, self.bias, *geometry)
        return result


def _geometry_of(module: Any) -> list[Any]:
    options = module.stride, module.padding, module.dilation
    return [_per_axis(option, len(module.kernel_size)) for option in options]


def _per_axis(option: Any, rank: int) -> Any:
    """PyTorch lets a sequence of one number stand for all axes."""
    return option * rank if isinstance(option, list | tuple) and len(option) == 1 else option


# fmt: off
class Conv1d(_Forward, torch.nn.Conv1d): ...
class Conv2d(_Forward, torch.nn.Conv2d): ...
class Conv3d(_Forward, torch.nn.Conv3d): ...
class ConvTranspose1d(_Transposed, torch.nn.ConvTranspose1d): ...
class ConvTranspose2d(_Transposed, torch.nn.ConvTranspose2d): ...
class ConvTranspose3d(_Transposed, torch.nn.ConvTranspose3d): ...
# fmt: on


_OURS = {
    ours.__bases__[1]: ours
    for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}


def convert(model: Model) -> Model:
    """Makes the model's convolution modules run on gpuconv, in place, and returns the model.

    Each keeps its parameters, hooks and name, so the state dict and any optimiser stay valid.
    Subclasses of PyTorch's modules may compute something else, and are left as they are.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    for module in model.modules():
        _convert_one(module)
    return model


def _convert_one(module: torch.nn.Module) -> None:
    kind = type(module)
    if kind in _OURS:
        module.__class__ = _OURS[kind]
    elif parametrize.is_parametrized(module) and kind.__base__ in _OURS:
        # Its class holds the parametrisations. Copies of the module share it, so it stays as it is.
        module.__class__ = type(kind.__name__, (_OURS[kind.__base__],), dict(vars(kind)))
    elif isinstance(module, LazyModuleMixin) and module.cls_to_become in _OURS:
        module.cls_to_become = _OURS[module.cls_to_become]
