"""Hands tensors to gpuconv without a copy: GPU ones as CuPy arrays, CPU ones as NumPy arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gpuconv import convolutions, reference
from gpuconv.dtypes import BFLOAT16, COMPLEXES, FLOATS, DType
from gpuconv.emulator import current_gpu
from gpuconv.ranks import call_in
from gpuconv.runtime.requirements import check_driver

DTYPES: dict[torch.dtype, DType] = {getattr(torch, str(each)): each for each in FLOATS + COMPLEXES}


def run(arguments: Mapping[str, Any]) -> None:
    """`arguments` are those of `call_in`, with an `out`. Their tensors are on one device."""
    if arguments["out"].is_cuda:
        _run_on_gpu(arguments, arguments["out"])
    else:
        call_in(convolutions if current_gpu() else reference, **_shared(arguments, _as_numpy))


def _run_on_gpu(arguments: Mapping[str, Any], out: torch.Tensor) -> None:
    check_driver()
    from gpuconv.runtime import foreign  # imports CuPy, which is now known to be there

    index = out.get_device()

    def memory_of(tensor: torch.Tensor) -> foreign.Allocation:
        return foreign.Allocation(index, tensor.data_ptr(), tensor)

    def as_cupy(tensor: torch.Tensor) -> Any:
        dtype = DTYPES[tensor.dtype]
        strides_bytes = tuple([stride * dtype.itemsize for stride in tensor.stride()])
        return foreign.view_of(memory_of(tensor), dtype, tuple(tensor.shape), strides_bytes)

    # PyTorch's allocator keeps what it has freed, so a pool of CuPy's could find the GPU full.
    def allocate(size_bytes: int) -> foreign.Allocation:
        return memory_of(out.new_empty(size_bytes, dtype=torch.uint8))

    stream_address = torch.cuda.current_stream(index).cuda_stream
    # PyTorch switches GPUs first: CuPy's way back would make a context on one that is not in use.
    with torch.cuda.device(index), foreign.as_guest(index, stream_address, allocate):
        call_in(convolutions, **_shared(arguments, as_cupy))


def _shared(arguments: Mapping[str, Any], share: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    """A tensor's memory may still lack a conjugation or a sign."""
    return {
        name: share(each.resolve_conj().resolve_neg()) if isinstance(each, torch.Tensor) else each
        for name, each in arguments.items()
    }


def _as_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.detach().view(torch.int16).numpy().view(BFLOAT16))
    return np.asarray(tensor.detach().numpy())
