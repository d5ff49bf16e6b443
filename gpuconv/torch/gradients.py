"""Autograd. Each operation's derivatives are other operations, so there are all orders of them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gpuconv.torch.batching import convolve_mapped
from gpuconv.torch.operator import convolve
from gpuconv.torch.settings import decode, encode, options_of
from gpuconv.torch.shapes import axes_of

Pair: TypeAlias = tuple[Tensor | None, Tensor | None]

_SLOPE_IN_RESULT = ("relu", "relu6")  # for the other activations, the sums are made again


class Convolution(torch.autograd.Function):
    """The operator under `torch.func` and in forward mode, where alone it would fail or give 0."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return convolve(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, second, bias, residual, ctx.result_shape, ctx.settings = inputs
        activation = decode(ctx.settings).get("activation")
        extra = (output,) if activation in _SLOPE_IN_RESULT else (bias, residual)
        saved = (first, second, *extra) if activation else (first, second)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.bias_dtype = None if bias is None else bias.dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, keywords = ctx.saved_tensors, decode(ctx.settings)
        grad = _times_slope(grad, keywords.pop("activation", None), saved, keywords)
        *factors_wanted, bias_wanted, residual_wanted = ctx.needs_input_grad[:4]
        grad_bias = None
        if bias_wanted:
            others = [axis for axis in range(grad.ndim) if axis != grad.ndim - 1 - keywords["rank"]]
            grad_bias = grad.sum(others, dtype=ctx.bias_dtype)
        rule = _RULES[keywords["operation"]]
        factors = rule(_Call(keywords, factors_wanted), saved[0], saved[1], grad)
        return *factors, grad_bias, grad if residual_wanted else None, None, None

    @staticmethod
    def jvp(ctx: Any, d_first: Tensor, d_second: Tensor, *d_others: Tensor | None) -> Tensor:
        keywords = decode(ctx.settings)
        activation = keywords.pop("activation", None)
        linear = ctx.result_shape, encode(keywords)
        # PyTorch turns forward mode off here, and an enclosing `jvp` would silently get zeros.
        with forward_ad._set_fwd_grad_enabled(True):
            saved = [None if each is None else _without_tangent(each) for each in ctx.saved_tensors]
            tangent = Convolution.apply(d_first, saved[1], *d_others[:2], *linear)
            tangent = tangent + Convolution.apply(saved[0], d_second, None, None, *linear)
            return _times_slope(tangent, activation, saved, keywords)

    @staticmethod
    def vmap(info: Any, mapped_axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        return convolve_mapped(Convolution.apply, info.batch_size, mapped_axes, *arguments)


# An exported program holds the bare operator.
convolve.register_autograd(Convolution.backward, setup_context=Convolution.setup_context)


def _without_tangent(tensor: Tensor) -> Tensor:
    """There is only one level, and a compiled graph does not tell Python that it has entered it."""
    return forward_ad.unpack_dual(tensor, level=0).primal


def _times_slope(
    factor: Tensor, activation: str | None, saved: Sequence[Tensor], linear: dict[str, Any]
) -> Tensor:
    """`linear` holds the call's keywords but for the activation."""
    aten = torch.ops.aten
    if activation is None:
        return factor
    if activation == "relu":
        return aten.threshold_backward(factor, saved[-1], 0)
    if activation == "relu6":
        return aten.hardtanh_backward(factor, saved[-1], 0, 6)
    sums = Convolution.apply(*saved, (), encode(linear))
    if activation == "gelu":
        return aten.gelu_backward(factor, sums)
    gate = sums.sigmoid()
    return factor * gate * (1 + sums * (1 - gate))


class _Call:
    """Runs other operations with the geometry of one, for those of its factors that want it."""

    def __init__(self, keywords: dict[str, Any], wanted: Sequence[bool]) -> None:
        self.keywords, self._wanted = keywords, wanted

    def changed(self, **changes: Any) -> "_Call":
        return _Call(self.keywords | changes, self._wanted)

    def run(
        self, factor: int, operation: str, a: Tensor, b: Tensor, shape: Sequence[int] = ()
    ) -> Tensor | None:
        if not self._wanted[factor]:
            return None
        # A family that takes one operation may refuse another, so `algorithm` is not passed on.
        keywords = self.keywords | {"operation": operation, "algorithm": None}
        keywords.pop("output_padding", None)
        return Convolution.apply(a, b, None, None, shape, encode(keywords))


def _of_forward(call: _Call, x: Tensor, w: Tensor, grad: Tensor) -> Pair:
    return call.run(0, "grad_input", w, grad, x.shape), call.run(1, "grad_weight", x, grad, w.shape)


def _of_grad_input(call: _Call, w: Tensor, grad_y: Tensor, grad: Tensor) -> Pair:
    return call.run(0, "grad_weight", grad, grad_y, w.shape), call.run(1, "forward", grad, w)


def _of_grad_weight(call: _Call, x: Tensor, grad_y: Tensor, grad: Tensor) -> Pair:
    return call.run(0, "grad_input", grad, grad_y, x.shape), call.run(1, "forward", x, grad)


def _of_per_sample(call: _Call, x: Tensor, w: Tensor, grad: Tensor) -> Pair:
    """The samples are the groups of one image."""
    if x.shape[0] == 0:
        return torch.zeros_like(x), torch.zeros_like(w)
    call = call.changed(groups=call.keywords["groups"] * int(x.shape[0]), channels_last=False)
    grad_x, grad_w = _of_forward(call, x.flatten(0, 1), w.flatten(0, 1), grad.flatten(0, 1))
    return (
        None if grad_x is None else grad_x.reshape(x.shape),
        None if grad_w is None else grad_w.reshape(w.shape),
    )


def _of_transpose(call: _Call, x: Tensor, w: Tensor, grad: Tensor) -> Pair:
    """The convolution that it runs backwards, without the rows that no window reaches."""
    axes = axes_of(x.shape, w.shape, options_of(encode(call.keywords)))
    reached = (slice(max(axis.input_size + min(axis.pad_after, 0), 0)) for axis in axes)
    grad = grad[(..., *reached)]
    # The padding may have cut off more than the windows reach.
    cuts = ((min(axis.pad_before, axis.padded_size), axis.pad_after) for axis in axes)
    pads = [(int(max(before, 0)), int(max(after, 0))) for before, after in cuts]
    call = call.changed(padding=pads)
    grad_w = call.run(1, "grad_weight", grad, x, w.shape)
    return call.run(0, "forward", grad, w.conj()), None if grad_w is None else grad_w.conj()


_RULES = {
    "forward": _of_forward,
    "per_sample": _of_per_sample,
    "transpose": _of_transpose,
    "grad_input": _of_grad_input,
    "grad_weight": _of_grad_weight,
}
