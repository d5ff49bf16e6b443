"""The public functions. They differ from their namesakes in having no `out` or `allow_empty`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gpuconv import convolutions
from gpuconv.options import GRADIENTS, IMAGE_OPERANDS, parse_shape
from gpuconv.ranks import NAMES, function_name
from gpuconv.torch.gradients import Convolution
from gpuconv.torch.settings import checked_settings
from gpuconv.torch.shapes import is_channels_last

Function = Callable[..., torch.Tensor]

_EPILOGUE = ("bias", "residual")
_TENSORS = ("x", "w", "grad_y", *_EPILOGUE)


def _on_tensors(operation: str, rank: int) -> Function:
    namesake = getattr(convolutions, function_name(operation, rank))
    parameters = inspect.signature(namesake).parameters.values()
    signature = inspect.Signature([p for p in parameters if p.name not in ("out", "allow_empty")])

    def function(*arguments: Any, **keywords: Any) -> torch.Tensor:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{namesake.__name__}(): {error}") from None
        bound.apply_defaults()
        return _call(operation, rank, dict(bound.arguments))

    vars(function)["__signature__"] = signature
    function.__name__ = function.__qualname__ = namesake.__name__
    function.__doc__ = f"As `gpuconv.{namesake.__name__}`, on tensors and with autograd."
    # Dynamo then records the call whole, and the later stages trace it down to the operator.
    torch.compiler.allow_in_graph(function)
    return function


def _call(operation: str, rank: int, arguments: dict[str, Any]) -> torch.Tensor:
    tensors = {name: arguments.pop(name) for name in _TENSORS if name in arguments}
    for name, tensor in tensors.items():
        if tensor is not None or name not in _EPILOGUE:
            _check_tensor(name, tensor)
    shape = []
    if operation in GRADIENTS:
        shape_name = f"{GRADIENTS[operation]}_shape"
        shape = _checked_shape(shape_name, arguments.pop(shape_name))
    options = {name: _plain(each) for name, each in arguments.items()}
    is_last = arguments["layout"] == NAMES[rank].layouts[1]
    deciding = [tensors["x" if "x" in tensors else "grad_y"]]
    if rank > 1 and "w" in tensors:  # PyTorch has no channels-last filters in 1-D
        deciding.append(tensors["w"])
    options["channels_last"] = is_last or any(is_channels_last(each, rank) for each in deciding)
    settings = checked_settings({"operation": operation, "rank": rank, **options})

    if is_last:
        for name in IMAGE_OPERANDS:
            if tensors.get(name) is not None and tensors[name].ndim > rank:
                tensors[name] = tensors[name].movedim(-1, -1 - rank)
        if operation == "grad_input" and len(shape) > rank:
            shape = [*shape[: -1 - rank], shape[-1], *shape[-1 - rank : -1]]
    first, second, *epilogue = _autocast(tensors)
    result = Convolution.apply(first, second, *(epilogue or (None, None)), shape, settings)
    return result.movedim(-1 - rank, -1) if is_last and operation != "grad_weight" else result


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        got = "a nested one" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense tensor; got {got}")


def _plain(value: Any) -> Any:
    """An option may be a symbol under `torch.compile`, which then compiles for each value."""
    if isinstance(value, torch.SymInt):
        return int(value)
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _checked_shape(name: str, shape: Any) -> list[Any]:
    """Its sizes stay symbols."""
    if isinstance(shape, list | tuple) and any(isinstance(size, torch.SymInt) for size in shape):
        return list(shape)
    return list(parse_shape(name, shape))


def _autocast(tensors: Mapping[str, Any]) -> list[Any]:
    """As PyTorch's own convolutions do, but a float32 bias keeps its precision."""
    device_type = next(iter(tensors.values())).device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return list(tensors.values())
    dtype = torch.get_autocast_dtype(device_type)

    def cast(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
            return tensor
        return tensor if name == "bias" and tensor.dtype == torch.float32 else tensor.to(dtype)

    return [cast(name, tensor) for name, tensor in tensors.items()]


def _in_each_rank(operation: str) -> list[Function]:
    return [_on_tensors(operation, rank) for rank in NAMES]


conv1d, conv2d, conv3d = _in_each_rank("forward")
conv1d_per_sample, conv2d_per_sample, conv3d_per_sample = _in_each_rank("per_sample")
conv_transpose1d, conv_transpose2d, conv_transpose3d = _in_each_rank("transpose")
conv1d_grad_input, conv2d_grad_input, conv3d_grad_input = _in_each_rank("grad_input")
conv1d_grad_weight, conv2d_grad_weight, conv3d_grad_weight = _in_each_rank("grad_weight")
