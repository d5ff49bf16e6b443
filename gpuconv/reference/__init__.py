"""The operations on NumPy arrays, summed in 64 bits and rounded once.

Each takes the arguments of its namesake in gpuconv; `precision` and `algorithm` change nothing.
This shares no size or address code with the planner, so that an error cannot agree with itself.
"""

from gpuconv.reference.convolutions import (
    conv1d,
    conv1d_grad_input,
    conv1d_grad_weight,
    conv1d_per_sample,
    conv2d,
    conv2d_grad_input,
    conv2d_grad_weight,
    conv2d_per_sample,
    conv3d,
    conv3d_grad_input,
    conv3d_grad_weight,
    conv3d_per_sample,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from gpuconv.reference.quantized import conv2d_integer, conv2d_quantized

__all__ = [
    "conv1d",
    "conv1d_grad_input",
    "conv1d_grad_weight",
    "conv1d_per_sample",
    "conv2d",
    "conv2d_grad_input",
    "conv2d_grad_weight",
    "conv2d_integer",
    "conv2d_per_sample",
    "conv2d_quantized",
    "conv3d",
    "conv3d_grad_input",
    "conv3d_grad_weight",
    "conv3d_per_sample",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]
