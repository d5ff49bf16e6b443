"""A problem as an implicit GEMM, and from a tile to its launch, its registers and its estimate.

See pipeline.cuh and tile_output.cuh. gemm_candidates.py makes candidates of the tiles.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from gpuconv.core.axis import ceil_div
from gpuconv.core.dtypes import FLOAT64, sum_dtype
from gpuconv.core.plan import Capacity, Launch, TaggedPointer
from gpuconv.core.problem import Problem
from gpuconv.core.target import MAX_REGISTERS_PER_THREAD, WARP_THREADS, Target
from gpuconv.core.tensor import VECTOR_BYTES, WORD_BYTES
from gpuconv.core.work import TILE_SETUP, Counts, Work
from gpuconv.families.common.config import Config
from gpuconv.families.common.geometry import (
    CommonConfig,
    GeometryStruct,
    index_for,
    operand_pointers,
)
from gpuconv.families.common.launch import UnusedTaggedPointer, make_launch
from gpuconv.families.common.output import Output, OutputConfig
from gpuconv.families.common.sm import resident_blocks
from gpuconv.families.common.spec import Step
from gpuconv.families.split_k.fixup import LOAD_REGISTERS, Fixup

MASK_BITS = 31  # a window's mask has a bit for each tap of each axis, and its top bit stays free
LEAST_REQUEST_BYTES = 64  # a narrower group's channels take L2 as long as so many

# A thread's registers, set so that ptxas reports no spill in any candidate.
BASE_REGISTERS = 31
COORDINATE_REGISTERS = 4  # more where windows are coordinates, not masks
WIDE_REMAP_REGISTERS = 16  # more where 64-bit coordinates are remapped into the image
WIDE_VOLUME_REGISTERS = 6  # more for each window of three axes, with 64-bit offsets
SM_120_WIDE_REGISTERS = 8  # more for each window with 64-bit offsets, from sm_120
RESIDUAL_REGISTERS = 80  # a batch of loads in the epilogue, with their addresses
FLOAT64_VOLUME_REGISTERS = 20  # more for a float64 residual in NCDHW
SAMPLE_REGISTERS = 6  # more where the pointers have moved, and so are no longer constants
SPARE_REGISTERS = 10  # before the compiler is held to an occupancy


class Gemm(NamedTuple):
    """A tiled kernel, as its family describes it."""

    family: str
    pixels: int
    channels: int
    tile_k: int
    threads: int
    stages: int
    shared_bytes: int
    async_copies: bool
    piece: int  # the elements of one copy
    channels_fastest: bool  # the order of GEMM K
    output: Output
    accumulator_registers: int
    fragment_registers: int
    own_config: Callable[["Gemm"], Config]  # what its kernel has beside a GemmConfig's constants
    iteration: Counts  # of the main loop, apart from issuing its copies
    partial_run_bytes: int = VECTOR_BYTES  # of one store of partial sums in split-K
    strided_filter: bool = False  # or else each output channel's weights are one run
    input_k_major: bool = True  # or else neighbouring lanes take neighbouring pixels
    iteration_taps: int = 1  # where `tile_k` is this many tiles, which share their windows
    filter_piece: int | None = None  # where the filter's copies are counted apart
    transposes_filter: bool = False  # which lanes then copy along the output channels
    has_fixup: bool = False  # its splits add themselves up, and the last writes the output
    arch: str | None = None  # to compile for, if not the target's own

    @property
    def input_pieces(self) -> int:
        return self.pixels * self.tile_k // (self.piece * self.threads)

    @property
    def pieces(self) -> int:
        if self.filter_piece:
            return self.input_pieces + self.channels * self.tile_k // (
                self.filter_piece * self.threads
            )
        return ceil_div((self.pixels + self.channels) * self.tile_k, self.piece * self.threads)


def suits_channels(tile_channels: int, problem: Problem) -> bool:
    """A tile of an unusual width is worth listing where it wastes less than the next usual one."""
    usual = max(WARP_THREADS, 1 << (tile_channels - 1).bit_length())
    channels = problem.group_outputs
    return tile_channels == usual or -channels % tile_channels < -channels % usual


class GemmConfig(Config):
    common: CommonConfig
    tile_pixels: int
    tile_channels: int
    tile_k: int
    threads: int
    resident_blocks: int
    stages: int
    shared_bytes: int
    async_copies: bool
    channels_fastest: bool
    input_k_major: bool
    filter_k_major: bool
    strided_filter: bool
    is_unpadded: bool
    tap_masks: bool
    one_tap: bool
    split_k: bool
    has_fixup: bool
    output: OutputConfig
    own: Config


class GemmProblem:
    """A problem as an implicit GEMM on one GPU. It holds what all tiles' launches share."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.pixels, self.channels = problem.pixels, problem.group_outputs
        self.gemm_k = problem.gemm_k
        self._index = index_for(problem)
        self._remaps = problem.padding_mode != "zeros"
        self._tap_masks = not self._remaps and sum(axis.taps for axis in problem.axes) <= MASK_BITS
        self._one_tap = all(axis.is_pointwise for axis in problem.axes)
        self._operand_bytes, self._result_bytes = problem.operand_bytes, problem.y.size_bytes
        self._item_bytes, self._output_bytes = problem.dtype.itemsize, problem.y.dtype.itemsize
        group_bytes = problem.group_inputs * self._item_bytes if problem.groups > 1 else 0
        self._overfetch = max(1, LEAST_REQUEST_BYTES / group_bytes) if group_bytes else 1
        self._sum_bytes, self._is_depthwise = (
            sum_dtype(problem.dtype).itemsize,
            problem.is_depthwise,
        )

    def tiles(self, gemm: Gemm) -> int:
        channel_tiles = ceil_div(self.channels, gemm.channels)
        return channel_tiles * self.problem.groups * ceil_div(self.pixels, gemm.pixels)

    def resident_blocks(self, gemm: Gemm) -> int:
        """0 if the kernel would not fit the SM, or would spill registers."""
        registers = self._registers(gemm)
        if (
            registers > MAX_REGISTERS_PER_THREAD
            or gemm.shared_bytes > self.target.limits.shared_bytes_per_block
        ):
            return 0
        registers = min(registers + SPARE_REGISTERS, MAX_REGISTERS_PER_THREAD)
        return resident_blocks(self.target, gemm.threads, registers, gemm.shared_bytes)

    def name(self, gemm: Gemm, splits: int = 1) -> str:
        kind = f"{gemm.family}_transposing" if gemm.transposes_filter else gemm.family
        if splits > 1 or self.problem.keeps_sums:
            kind += "_fixup" if gemm.has_fixup else "_split"
        return f"{kind}_{gemm.pixels}x{gemm.channels}x{gemm.tile_k}_{self.problem.dtype_name}"

    def fixup(self, gemm: Gemm) -> Fixup:
        return Fixup(gemm.threads, gemm.pixels * gemm.channels * self._sum_bytes)

    def step(
        self, gemm: Gemm, splits: int = 1, scratch: TaggedPointer | None = None
    ) -> Step | None:
        """`scratch` is that of the fixup."""
        if not (resident := self.resident_blocks(gemm)):
            return None
        work = self.work(gemm, splits, resident)
        return Step.of(
            work, self.target, lambda: self.launch(gemm, splits, self.config(gemm, splits), scratch)
        )

    def config(self, gemm: Gemm, splits: int) -> GemmConfig:
        resident = self.resident_blocks(gemm)
        writes_sums = splits > 1 or self.problem.keeps_sums
        # The rare variants' needs are harder to foresee, so they may take what they like.
        is_common = self._index.bits == 32 and (self._tap_masks or self._remaps)
        return GemmConfig(
            common=CommonConfig.of(self.problem, self._index),
            tile_pixels=gemm.pixels,
            tile_channels=gemm.channels,
            tile_k=gemm.tile_k // gemm.iteration_taps,
            threads=gemm.threads,
            resident_blocks=resident if is_common else 1,
            stages=gemm.stages,
            shared_bytes=gemm.shared_bytes,
            async_copies=gemm.async_copies,
            channels_fastest=gemm.channels_fastest,
            input_k_major=gemm.input_k_major,
            filter_k_major=not gemm.transposes_filter,
            strided_filter=gemm.strided_filter,
            is_unpadded=self._one_tap,
            tap_masks=self._tap_masks,
            one_tap=self._one_tap,
            split_k=writes_sums,
            has_fixup=gemm.has_fixup,
            output=gemm.output.config,
            own=gemm.own_config(gemm),
        )

    def launch(
        self, gemm: Gemm, splits: int, config: GemmConfig, scratch: TaggedPointer | None
    ) -> Launch:
        name, geometry = self.name(gemm, splits), GeometryStruct.of(self.problem, self._index)
        channel_tiles = self._index.divisor(ceil_div(self.channels, gemm.channels))
        return make_launch(
            f"{gemm.family}.cu",
            name,
            gemm.arch or self.target.arch,
            config,
            grid=(self.tiles(gemm), splits, 1),
            threads=gemm.threads,
            shared_bytes=gemm.shared_bytes,
            arguments=(
                *operand_pointers(self.problem),
                geometry,
                channel_tiles,
                scratch or UnusedTaggedPointer(),
            ),
            capacity=self._capacity(gemm, splits),
        )

    def work(self, gemm: Gemm, splits: int, resident: int) -> Work:
        iterations = ceil_div(self.gemm_k, gemm.tile_k * splits)
        are_channels_copied = gemm.input_k_major and gemm.channels_fastest
        input_lines = min(gemm.pixels, self.pixels) * (
            self._overfetch if are_channels_copied else 1
        )
        warps = gemm.threads // WARP_THREADS
        l2_bytes = (
            (input_lines + min(gemm.channels, self.channels)) * gemm.tile_k * self._item_bytes
        )
        # Finding the tap is half of an iteration's address arithmetic. Remapping redoes each axis.
        remaps = len(self.problem.axes) * gemm.input_pieces if self._remaps else 0
        accesses, addresses = warps * (gemm.pieces + remaps), warps / (2 if self._one_tap else 1)
        output_bytes = self._output_bytes if splits == 1 or gemm.has_fixup else self._sum_bytes
        edges = _edges(gemm.output, gemm.pixels * gemm.channels, output_bytes, warps)
        # Partial sums count in the launch that reads them.
        dram_bytes = self._operand_bytes - (self._result_bytes if splits > 1 else 0)
        if gemm.has_fixup:
            fixup = self.fixup(gemm)
            edges += fixup.counts(splits)
            dram_bytes = self._operand_bytes + fixup.scratch_bytes(self.tiles(gemm), splits)
        if gemm.stages == 1:  # with no ring, the MMAs wait for the whole load
            edges += Counts(l2_bytes=iterations * l2_bytes, round_trips=iterations - 1)
        return Work(
            f"{gemm.family}.cu",
            self.tiles(gemm) * splits,
            warps,
            resident,
            iterations * _with_copies(gemm.iteration, gemm.stages, accesses, addresses, l2_bytes),
            edges,
            dram_bytes,
            self._is_depthwise,
        )

    def _capacity(self, gemm: Gemm, splits: int) -> Capacity:
        k_iterations = ceil_div(self.gemm_k, gemm.tile_k * splits)
        lines = gemm.pixels + min(gemm.channels, self.channels)
        requested_k = min(ceil_div(self.gemm_k, splits), max(gemm.stages - 1, 1) * gemm.tile_k)
        return Capacity(
            multiply_adds=gemm.pixels * gemm.channels * gemm.tile_k * k_iterations,
            bytes_in_flight=lines * requested_k * self.problem.dtype.itemsize,
        )

    def _registers(self, gemm: Gemm) -> int:
        """What a thread needs if it is not to spill."""
        index_words = self._index.bits // 32
        window_words = 1 if self._tap_masks else (len(self.problem.axes) + 1) * index_words
        windows = gemm.input_pieces // gemm.iteration_taps
        in_loop = gemm.fragment_registers + windows * (index_words + window_words)
        if not self._tap_masks:
            in_loop += COORDINATE_REGISTERS
        if self.problem.filter_levels:
            in_loop += index_words * (gemm.pieces - gemm.input_pieces)  # an offset for each line
        if self._index.bits == 64:
            # Each piece has an address of its own, and one of the filter a 64-bit offset besides.
            in_loop += 2 * gemm.pieces + 2 * (gemm.pieces - gemm.input_pieces)
            if self._remaps:
                in_loop += WIDE_REMAP_REGISTERS
            if len(self.problem.axes) == 3 and self._tap_masks:
                in_loop += WIDE_VOLUME_REGISTERS * windows
            if self.target.capability >= 120:
                in_loop += SM_120_WIDE_REGISTERS * windows
        if not gemm.async_copies:
            piece_words = max(2, gemm.piece * self.problem.dtype.itemsize // WORD_BYTES)
            in_loop += gemm.pieces * (piece_words + 2 * (index_words - 1))
        in_epilogue = max(self._residual_registers() * index_words, LOAD_REGISTERS * gemm.has_fixup)
        pointers = SAMPLE_REGISTERS if self.problem.samples else 0
        return BASE_REGISTERS + pointers + gemm.accumulator_registers + max(in_loop, in_epilogue)

    def _residual_registers(self) -> int:
        problem = self.problem
        if not problem.residual:
            return 0
        is_planar_volume = len(problem.axes) >= 3 and not problem.y.is_channels_last
        if problem.dtype == FLOAT64 and is_planar_volume:
            return RESIDUAL_REGISTERS + FLOAT64_VOLUME_REGISTERS
        return RESIDUAL_REGISTERS


@functools.lru_cache(maxsize=1024)
def _with_copies(
    iteration: Counts, stages: int, accesses: int, addresses: float, l2_bytes: float
) -> Counts:
    iteration += Counts(accesses=accesses, addresses=addresses)
    if stages == 1:
        return iteration + Counts(barriers=2)
    return iteration + Counts(l2_bytes=l2_bytes, prefetches=1 / (stages - 1), barriers=1)


@functools.cache
def _edges(output: Output, outputs: int, item_bytes: int, warps: int) -> Counts:
    return warps * TILE_SETUP + Counts(round_trips=1) + output.counts(outputs, item_bytes)
