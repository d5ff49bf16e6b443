"""The Plan: every decision about a call, in a form that a GPU and the emulator both run."""

import hashlib
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from gpuconv.core.target import Target
from gpuconv.core.work import Work

# The two buffers that a plan writes. The others carry the names of conv2d's arguments.
OUTPUT = "out"
WORKSPACE = "workspace"
# Among a run's arrays, bytes that take the place of the `numbers` of each Record.
HOST_NUMBERS = "host_numbers"

# Every CUDA allocator gives at least this, and plans rely on it for the buffers they ask for.
ALLOCATION_ALIGNMENT_BYTES = 256


@dataclass(frozen=True)
class Kernel:
    """A compile key: a file of kernels/ and the constants that specialise it."""

    source: str
    name: str  # of the `extern "C"` entry point
    arch: str
    config: str  # the text that the source gets for `#include "config.cuh"`
    # static_asserts that follow the source, and hold its parameters to a launch's arguments
    checks: str = field(default="", repr=False)


@dataclass(frozen=True)
class Pointer:
    """An address that only the call knows: the first element of a buffer, plus an offset."""

    buffer: str
    offset_bytes: int = 0


@dataclass(frozen=True)
class TaggedPointer:
    """An address, then 64 bits that the device draws at random for each launch.

    By them a kernel tells its own marks from whatever the scratch held before. See fixup.cuh.
    """

    pointer: Pointer


@dataclass(frozen=True)
class Record:
    """A struct that the call completes: fixed fields, addresses, and numbers from the host."""

    head: bytes
    pointers: tuple[Pointer | None, ...]
    numbers: bytes

    def __len__(self) -> int:
        return len(self.head) + 8 * len(self.pointers) + len(self.numbers)

    def pack(self, address_of: Callable[[Pointer], int], numbers: bytes | None) -> bytes:
        addresses = [address_of(pointer) if pointer else 0 for pointer in self.pointers]
        return (
            self.head + struct.pack(f"<{len(addresses)}Q", *addresses) + (numbers or self.numbers)
        )


@dataclass(frozen=True)
class Box:
    """What one tiled copy moves: this many elements along each axis."""

    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Column:
    """What one im2col copy moves. The corners bound the windows' origins on each spatial axis."""

    channels: int
    pixels: int
    lower_corner: tuple[int, ...]  # counted from the first position
    upper_corner: tuple[int, ...]  # and from the last


@dataclass(frozen=True)
class TensorMap:
    """A tensor as TMA sees it. The device encodes it once the address is known.

    Every tuple runs from the fastest axis to the slowest. Loads outside the tensor give zeros.
    """

    pointer: Pointer
    element: Literal["float16", "bfloat16", "float32", "tfloat32"]  # the last rounds as it loads
    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of all axes but the first, which is contiguous
    steps: tuple[int, ...]  # a copy takes every so many elements of each axis
    copy: Box | Column
    swizzle_bytes: Literal[0, 32, 64, 128]


@dataclass(frozen=True)
class Capacity:
    """What one block of a main launch multiplies and has in flight, for the scorecard."""

    multiply_adds: int  # that it makes room for, needed or not
    bytes_in_flight: int  # that it has asked global memory for while it waits


Passed: TypeAlias = Pointer | TaggedPointer | TensorMap | Record | bytes | None


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Among its arguments None is a null pointer, and bytes are a struct."""

    kernel: Kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    arguments: tuple[Passed, ...]
    # The planner fills these two in.
    estimated_us: float = 0.0
    work: Work | None = None
    capacity: Capacity | None = None  # unless it only copies or reduces
    tiles: int | None = None  # where any number of blocks may share them, each taking many

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def is_dependent(self) -> bool:
        """Whether it may start before the previous launch has ended, and waits for that itself."""
        return bool(self.work and self.work.is_dependent)

    @property
    def has_fixup(self) -> bool:
        """Whether it is a split-K that adds its own splits up."""
        return any(isinstance(argument, TaggedPointer) for argument in self.arguments)

    def __str__(self) -> str:
        return f"{self.name}: grid {self.grid}, block {self.block}, {self.shared_bytes} B shared"


@dataclass(frozen=True, repr=False)
class Plan:
    """The launches that compute one convolution, in order, with the scratch that they share."""

    algorithm: str
    candidate: str  # tells this plan from the others for the same problem
    target: Target
    dtype: np.dtype[Any]
    output_shape: tuple[int, ...]
    output_strides_bytes: tuple[int, ...]
    workspace_bytes: int
    launches: tuple[Launch, ...]
    tuned: bool = False  # chosen by a measurement, not by its estimate

    @property
    def estimated_us(self) -> float:
        """What the planner ranks plans by. It comes from a model, not from a clock."""
        return sum(launch.estimated_us for launch in self.launches)

    @property
    def digest(self) -> str:
        """A hash of all that the launches' speed depends on. A candidate's name says less."""
        facts = []
        for launch in self.launches:
            arguments = [it.head if isinstance(it, Record) else it for it in launch.arguments]
            facts.append((launch.kernel, launch.grid, launch.block, launch.shared_bytes, arguments))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    @property
    def main_launch(self) -> Launch:
        """The one that multiplies, or else the first. A plan for an empty result has none."""
        return max(self.launches, key=lambda launch: launch.capacity is not None)

    def __repr__(self) -> str:
        lines = [
            f"{self.algorithm} on {self.target.arch} ({self.target.name})"
            + (", tuned" if self.tuned else ""),
            f"  output     {self.output_shape} {self.dtype}",
            f"  workspace  {self.workspace_bytes} B",
            f"  estimate   {self.estimated_us:.1f} us (a model, not a timing)",
            *(f"  launch     {launch}" for launch in self.launches),
        ]
        return "\n".join(lines)


class Device(Protocol):
    """What runs a Plan: CuPy on a GPU, or the emulator on a CPU."""

    @property
    def target(self) -> Target: ...

    def checked_target(self) -> Target:
        """`target`, after the gated family's first-use check, if that is still to be run."""

    def address_of(self, array: Any) -> int:
        """The address of the array's element (0, ..., 0)."""

    def run(self, plan: Plan, arrays: Mapping[str, Any]) -> Any:
        """Run the plan and return its output, which is allocated here unless `arrays` has one.

        A call that fails to compile or to allocate has launched nothing.
        """
