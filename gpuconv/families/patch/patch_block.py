"""A block of a halo-patch kernel on one choice of strips: its smem, grid and estimate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gpuconv.core.axis import ceil_div
from gpuconv.core.problem import Problem
from gpuconv.core.target import (
    KIB,
    MAX_REGISTERS_PER_THREAD,
    REGISTERS_PER_SM,
    SECTOR_BYTES,
    WARP_THREADS,
    Target,
)
from gpuconv.core.tensor import VECTOR_BYTES, WORD_BYTES
from gpuconv.core.work import TILE_SETUP, Counts, Work
from gpuconv.families.common.config import Config
from gpuconv.families.common.output import Output
from gpuconv.families.common.sm import WAVEFRONT_BYTES, lines_touched, resident_blocks
from gpuconv.families.common.tensor_cores import STEP_BYTES
from gpuconv.families.patch.patch_layout import Strips

MOST_BLOCK_TILES = 8  # enough to pay for a resident filter
MOST_SLAB_BYTES = 20 * KIB  # of results in shared memory; more leave slab by slab
SLAB_PADDING = 8  # sums after each row, as in warp_accumulators.cuh
# A cut in a row of the output takes DRAM as long as so many bytes, from the timings of an H100. A
# sector that two blocks write is read first.
CUT_BYTES, SPLIT_SECTOR_BYTES = 24, 200
LEAST_REGISTERS = 128  # held to fewer, some variants spill


@dataclass(frozen=True)
class PatchPlanes:
    """The channels that a patch holds at once."""

    count: int
    slot_channels: int
    unit_inputs: int
    batch_planes: int  # that a thread loads of each element before it stores any
    batch_elements: int = 1
    slices: int = 1  # of a volume's filter, each with `count` planes

    @property
    def total(self) -> int:
        return self.slices * self.count


@dataclass(frozen=True)
class PatchKernel:
    """A kernel that multiplies a halo patch on tensor cores, as its host file describes it."""

    source: str
    name: str
    pixels: int
    channels: int
    threads: int
    registers: int
    planes: PatchPlanes
    output: Output
    own_config: Callable[[], Config]  # what it has beside a PatchConfig's constants
    multiply_adds: int  # of one tile
    main_loop: Counts  # of one tile, but for reading the patch
    patch_wavefronts: int
    block_groups: int = 1
    loads: int = 1  # of a patch, for one tile
    ring_bytes: int = 0  # of a filter that streams, before the patch
    resident_steps: int = 0  # of a filter that stays, after the patch


class Fit:
    def __init__(
        self,
        kernel: PatchKernel,
        problem: Problem,
        target: Target,
        strips: Strips,
        has_vectors: bool,
    ) -> None:
        self.kernel, self.problem, self.target, self.strips = kernel, problem, target, strips
        self.has_vectors = has_vectors
        self.is_copied = has_vectors and target.has_async_copies
        self.output = _within_rows(kernel.output, problem, strips)

        planes, steps = kernel.planes, kernel.resident_steps
        reaches = steps * STEP_BYTES // problem.dtype.itemsize // planes.slot_channels
        slots = 2 * steps * (kernel.channels + 1) + 1
        self.filter_bytes = 8 * reaches + VECTOR_BYTES * slots if steps else 0
        self.slab_bytes = 0 if self.output.from_registers else _slab_bytes(kernel)
        patch_bytes = ceil_div(planes.total * strips.plane_bytes, VECTOR_BYTES) * VECTOR_BYTES
        self.shared_bytes = (
            max(kernel.ring_bytes + patch_bytes, self.slab_bytes) + self.filter_bytes
        )

        registers = min(max(kernel.registers, LEAST_REGISTERS), MAX_REGISTERS_PER_THREAD)
        self.resident_by_registers = REGISTERS_PER_SM // (kernel.threads * registers)
        self.resident = max(
            1, resident_blocks(target, kernel.threads, registers, self.shared_bytes)
        )
        self.group_parts = ceil_div(problem.group_outputs, kernel.channels)
        self.bundles = ceil_div(problem.groups, kernel.block_groups)
        shares = self.group_parts * self.bundles
        # As many blocks as fill whole waves, each with the same number of tiles.
        wave = max(1, int(target.sm_share * self.resident))
        waves = ceil_div(strips.tiles * shares, wave * MOST_BLOCK_TILES)
        self.block_tiles = ceil_div(strips.tiles, max(1, waves * wave // shares)) if steps else 1
        self.block_tiles = min(self.block_tiles, MOST_BLOCK_TILES)
        self.blocks = shares * ceil_div(strips.tiles, self.block_tiles)

    @property
    def bytes_in_flight(self) -> int:
        planes = self.kernel.planes
        batch = self.kernel.threads * planes.batch_elements
        elements = self.strips.elements if self.is_copied else min(self.strips.elements, batch)
        channels = planes.slot_channels * (planes.total if self.is_copied else planes.batch_planes)
        return int(elements * channels * self.problem.dtype.itemsize)

    def work(self) -> Work:
        kernel, problem, warps = self.kernel, self.problem, self.kernel.threads // WARP_THREADS
        reading = Counts(wavefronts=kernel.patch_wavefronts * self.strips.conflicts)
        stored_share = min(1, kernel.block_groups * problem.group_outputs / kernel.channels)
        outputs = kernel.pixels * kernel.channels
        storing = self.output.counts(outputs, problem.y.dtype.itemsize, stored_share)
        edges = self.block_tiles * (warps * TILE_SETUP + kernel.loads * self._load() + storing)
        loop = self.block_tiles * (kernel.main_loop + reading)
        edges += self._filter()
        dram_bytes = problem.operand_bytes + self._cut_bytes()
        return Work(kernel.source, self.blocks, warps, self.resident, loop, edges, dram_bytes)

    def _cut_bytes(self) -> int:
        """What DRAM loses where strips cut the rows of the output's planes."""
        y, strips = self.problem.y, self.strips
        if not self.output.pixel_columns:
            return 0
        starts_bytes = math.gcd(strips.width * y.dtype.itemsize, *y.taken_strides_bytes[:-1])
        each = SPLIT_SECTOR_BYTES if starts_bytes % SECTOR_BYTES else CUT_BYTES
        return math.prod(y.shape[:-1]) * (strips.count - 1) * each

    def _filter(self) -> Counts:
        """A resident filter passes through registers, an element at a time."""
        weight_bytes = self.kernel.resident_steps * STEP_BYTES * self.kernel.channels
        weights = weight_bytes // self.problem.dtype.itemsize
        return Counts(
            accesses=3 * weights / WARP_THREADS,
            wavefronts=3 * weights / WARP_THREADS,
            l2_bytes=weight_bytes,
            round_trips=ceil_div(weights, 16 * self.kernel.threads),
        )

    def _load(self) -> Counts:
        planes, elements, threads = self.kernel.planes, self.strips.elements, self.kernel.threads
        item_bytes, step_bytes = self.problem.dtype.itemsize, self.problem.x.strides_bytes[-1]
        patch_bytes = elements * planes.total * planes.slot_channels * item_bytes
        if self.is_copied:
            lanes = 4 if planes.count % 4 == 0 else planes.count
            return Counts(
                accesses=elements * planes.total / WARP_THREADS,
                addresses=elements * lanes / WARP_THREADS,
                wavefronts=2 * patch_bytes / WAVEFRONT_BYTES,
                l2_bytes=patch_bytes,
                round_trips=1,
            )
        loads = planes.total * (1 if self.has_vectors else planes.slot_channels)
        row = self.strips.axes[-1].inputs
        # A strip's rows start and end within sectors, and on lines of their own.
        is_cut = self.strips.count > 1 and not self.problem.x.is_channels_last
        lines = lines_touched(WARP_THREADS, step_bytes) + is_cut * WARP_THREADS / row
        rounds = math.ceil(elements / (threads * planes.batch_elements))
        warps = math.ceil(elements / (WARP_THREADS * planes.batch_elements)) * planes.batch_elements
        return Counts(
            instructions=warps * loads,
            accesses=warps * loads,
            addresses=warps,
            wavefronts=warps * loads * lines + patch_bytes / WAVEFRONT_BYTES,
            l2_bytes=patch_bytes * (1 + is_cut * SECTOR_BYTES / (row * item_bytes)),
            round_trips=rounds * planes.total // planes.batch_planes,
        )


def _within_rows(output: Output, problem: Problem, strips: Strips) -> Output:
    """A run of pixels must not pass from one row of a strip to the next."""
    if not output.pixel_columns or strips.count == 1 or problem.y.shape[-1] % output.run == 0:
        return output
    return output._replace(run=4 if problem.y.shape[-1] % 4 == 0 else 1, from_registers=False)


def _slab_bytes(kernel: PatchKernel) -> int:
    rows, columns = kernel.pixels, kernel.channels
    if kernel.output.pixel_columns:
        rows, columns = columns, rows
    row_bytes = WORD_BYTES * (columns + SLAB_PADDING)
    while rows * row_bytes > max(MOST_SLAB_BYTES, kernel.ring_bytes) and rows % 16 == 0:
        rows //= 2
    return rows * row_bytes
