"""The state of the blocks that run together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from gpuconv.emulator.global_memory import GlobalPort
from gpuconv.emulator.hopper.register_pool import RegisterPool
from gpuconv.emulator.hopper.waits import Waits
from gpuconv.emulator.lanes import EVERY_LANE, Array
from gpuconv.emulator.parser import Instruction
from gpuconv.emulator.private_memory import LocalMemory, ParamMemory
from gpuconv.emulator.shared_memory import SharedMemory


class Space(Protocol):
    """A state space. Data has `raw_dtype`; what idle lanes load is arbitrary."""

    def load(self, addresses: Array, lanes: Array, width_bytes: int, by: Instruction) -> Array: ...

    def store(self, addresses: Array, lanes: Array, data: Array, by: Instruction) -> None: ...


@dataclass(slots=True)
class Cohort:
    """Blocks of one launch that step through the program together, each a row of every value."""

    shape: tuple[int, int]  # blocks, and threads rounded up to whole warps
    registers: list[Array]
    global_memory: GlobalPort
    shared: SharedMemory
    local: LocalMemory
    param: ParamMemory
    live: Array  # the lanes that exist and have not exited
    active: Array = field(default_factory=lambda: EVERY_LANE)
    # A bit for each register that some inactive lane will read. The others can be overwritten
    # whole, which is faster and keeps a uniform value uniform inside a branch.
    preserved: int = 0
    # Operands of mma and sums of wgmma as matrices, by their registers, with the values in those.
    matrices: dict[tuple[object, ...], tuple[list[Array], Array]] = field(default_factory=dict)
    # wgmma that have been issued and not yet multiplied: by their form, a place and operands.
    queued_wgmma: dict[Any, tuple[str, list[Array]]] = field(default_factory=dict)
    # Only for a program that `needs_waits`.
    waits: Waits = field(init=False)
    register_pool: RegisterPool = field(init=False)

    def write(self, register: int, value: Array) -> None:
        if self.preserved and self.preserved >> register & 1:
            value = np.where(self.active, value, self.registers[register].view(value.dtype))
        self.registers[register] = value


# One decoded instruction.
Step: TypeAlias = Callable[[Cohort], None]
