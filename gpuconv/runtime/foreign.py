"""Running on a stream, and in memory, that another library owns. Importing this imports CuPy."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cupy
from cupy import cuda

from gpuconv.dtypes import DType
from gpuconv.runtime.capture import graph_safe_allocator, using_stream


@dataclass(frozen=True)
class Allocation:
    device_index: int
    address: int
    owner: object  # keeps it alive


def view_of(
    allocation: Allocation, dtype: DType, shape: tuple[int, ...], strides_bytes: tuple[int, ...]
) -> Any:
    """Unlike DLPack this orders no streams, so the array is for its owner's stream only."""
    return cupy.ndarray(shape, dtype, _pointer_to(allocation), strides_bytes)


@contextlib.contextmanager
def as_guest(
    device_index: int, stream_address: int, allocate: Callable[[int], Allocation]
) -> Iterator[None]:
    """Calls inside run on that stream, where 0 is the default one, with scratch from `allocate`.

    Scratch is let go once its kernels are queued. So `allocate` may lend it again only on this
    stream and, if the stream is being captured, only to the same graph.
    """
    handle = _StreamHandle(stream_address)
    with cuda.Device(device_index), graph_safe_allocator(lambda size: _pointer_to(allocate(size))):
        stream = cuda.Stream.from_external(handle) if stream_address else cuda.Stream.null
        with using_stream(stream):
            yield


@dataclass(frozen=True)
class _StreamHandle:
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address  # the version of CUDA's stream protocol comes first


def _pointer_to(allocation: Allocation) -> Any:
    size_bytes = 0  # CuPy only stores it
    memory = cuda.UnownedMemory(
        allocation.address, size_bytes, allocation.owner, allocation.device_index
    )
    return cuda.MemoryPointer(memory, 0)
