"""Implicit GEMM on Hopper, through TMA and wgmma."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

from gpuconv.core.axis import ceil_div
from gpuconv.core.plan import Capacity, Column, Launch
from gpuconv.core.problem import Problem
from gpuconv.core.target import WARP_THREADS, Target
from gpuconv.core.tensor import VECTOR_BYTES
from gpuconv.core.work import Counts, Work
from gpuconv.families.common import tensor_cores
from gpuconv.families.common.config import Config, Macro
from gpuconv.families.common.geometry import (
    OVERRUN,
    CommonConfig,
    GeometryStruct,
    index_for,
    operand_pointers,
)
from gpuconv.families.common.index import Divisor
from gpuconv.families.common.launch import make_launch
from gpuconv.families.common.shortlist import shortlist
from gpuconv.families.common.sm import WAVEFRONT_BYTES
from gpuconv.families.common.spec import Candidate, Spec, Step
from gpuconv.families.common.structs import Struct
from gpuconv.families.common.tensor_cores import STEP_BYTES
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.hopper.clusters import (
    resident_blocks,
    split_counts,
    split_slabs,
)
from gpuconv.families.hopper.plane_panels import (
    PANEL_PIXELS,
    PlanePanelsStruct,
    are_planar,
    padded_pixels,
    planes_map,
)
from gpuconv.families.hopper.slabs import Slabs, SlabsConfig
from gpuconv.families.hopper.tensor_maps import (
    ELEMENTS,
    LINE_BYTES,
    broken_limit,
    filter_map,
    filter_rows,
    input_map,
    make_readable,
    needs_padded_groups,
    straddles_runs,
)
from gpuconv.families.hopper.tiles import BAND_CHANNELS, CONSUMERS, TILES, Tile
from gpuconv.families.hopper.transposed_filter import TransposedFilter
from gpuconv.families.igemm import mma_bf16x6

ARCHS = ("sm_90",)

ARCH = "sm_90a"
MULTIPLY_ADDS_PER_CYCLE = 2048  # of an SM, in 16 bits: the H100's 989 TFLOP/s
STEPS = LINE_BYTES // STEP_BYTES
LEAST_GROUP_INPUTS = 16
LEAST_SPLIT_K_ITERATIONS = 2
# What a byte costs TMA beside one of a tiled copy, from the timings of an H100.
IM2COL_COST, ZERO_FILL_COST = 1.5, 2
MOST_CANDIDATES = 8  # each is a kernel more to compile, tune and validate


def applies(problem: Problem) -> bool:
    """Full-precision float32 is left out, or the rate of TF32 would set its floor."""
    return not mma_bf16x6.SPEC.applies(problem)


def refusal(problem: Problem, target: Target) -> str | None:
    if target.arch not in ARCHS:
        return f"only {', '.join(ARCHS)} has its instructions, not {target.arch}"
    if problem.dtype not in ELEMENTS:
        return f"it has no {problem.dtype} kernels"
    if problem.padding_mode != "zeros":
        return f"TMA pads with zeros, not as {problem.padding_mode!r} does"
    if problem.samples:
        return "its blocks cannot move from one sample's filter to another's"
    if problem.x.size == 0:
        return "TMA takes no empty input"
    if problem.groups > 1 and problem.group_inputs < LEAST_GROUP_INPUTS:
        return (
            f"it takes groups of {LEAST_GROUP_INPUTS} input channels or more, "
            f"not {problem.group_inputs}"
        )
    return tensor_cores.refusal(problem, target) or broken_limit(problem.without_skipped_inputs())


def candidates(
    family: str, problem: Problem, target: Target, workspace: Workspace
) -> Iterator[Candidate]:
    problem, transposed = problem.without_skipped_inputs(), TransposedFilter.of(problem)
    is_planar = _is_planar(problem)
    problem, copies = make_readable(
        problem, target, workspace, keeps_input=is_planar, keeps_filter=transposed is not None
    )
    gemm = _PersistentGemm(problem, target, transposed, is_planar)
    steps = {
        tile: gemm.step(tile) for tile in shortlist(TILES, problem, target) if gemm.suits(tile)
    }
    for tile in sorted(steps, key=lambda tile: steps[tile].estimated_us)[:MOST_CANDIDATES]:
        yield Candidate(gemm.name(tile), (*copies, steps[tile]), workspace)


def least_per_term(problem: Problem, target: Target) -> Counts:
    """TF32 runs at half the rate on elements twice the size, so bytes say it."""
    return Counts(wgmma_cycles=problem.dtype.itemsize / 2 / MULTIPLY_ADDS_PER_CYCLE)


def _is_planar(problem: Problem) -> bool:
    return are_planar(problem) and not needs_padded_groups(problem)


def _is_outdone(problem: Problem) -> bool:
    """wgmma_patch transposes planes for each tile of channels. With few, that beats a repack."""
    bands = 2 if problem.gemm_k == problem.group_inputs else 1
    is_narrow = problem.group_outputs <= bands * BAND_CHANNELS
    return problem.x.strides[-1] == 1 and is_narrow and not _is_planar(problem)


SPEC = Spec(
    "wgmma.cu",
    candidates,
    applies=applies,
    refusal=refusal,
    least_per_term=least_per_term,
    is_outdone=_is_outdone,
    transposes_filter=lambda problem: TransposedFilter.of(problem) is not None,
)


class WgmmaConfig(Config):
    common: CommonConfig
    tile_pixels: int
    tile_channels: int
    ping_pong: bool
    splits: int
    cluster_dims: Macro
    threads: int
    stages: int
    stage_bytes: int
    shared_bytes: int
    tail_steps: int
    planar: bool
    im2col: bool
    strided_filter: bool
    transposed_filter: bool
    slabs: SlabsConfig


class ScheduleStruct(Struct):
    channel_tiles: Divisor
    taps: Divisor
    planes: PlanePanelsStruct
    tiles: int
    whole_k_iterations: int
    k_iterations: int
    filter_row: Divisor
    filter_run: Divisor
    first_weight: int
    output_run: int


class _Grid(NamedTuple):
    tiles: int  # with each split as one
    blocks: int
    rounds: int  # the most tiles that a block takes


class _PersistentGemm:
    """A problem whose x and w have tensor maps. Each SM runs one persistent block."""

    def __init__(
        self, problem: Problem, target: Target, transposed: TransposedFilter | None, is_planar: bool
    ) -> None:
        self.problem, self.target, self.transposed = problem, target, transposed
        self.item_bytes = problem.dtype.itemsize
        self.taps = problem.gemm_k // problem.group_inputs
        self.tap_steps = ceil_div(problem.group_inputs * self.item_bytes, STEP_BYTES)
        self.k_iterations = self.taps * ceil_div(self.tap_steps, STEPS)
        self.k_bytes = self.taps * self.tap_steps * STEP_BYTES
        self.is_planar = is_planar
        self.pixels = padded_pixels(problem) if is_planar else problem.pixels
        self.slabs = Slabs.of_planes(problem) if is_planar else Slabs.of(problem)
        self.index = index_for(problem, also=self.pixels + OVERRUN)

    def name(self, tile: Tile) -> str:
        kind = "wgmma_planar" if self.is_planar else "wgmma"
        return f"{kind}_{tile.name}x{LINE_BYTES // self.item_bytes}_{self.problem.dtype_name}"

    def suits(self, tile: Tile) -> bool:
        # Three consumers have too few registers for the addresses of short runs, or 64-bit ones.
        is_plain = self.slabs.run * self.item_bytes == VECTOR_BYTES and self.index.bits == 32
        spills = tile.consumers > CONSUMERS and not (self.slabs.by_tma or is_plain)
        if spills or straddles_runs(self.problem, tile.channels):
            return False
        if self.is_planar:
            return tile.splits == 1 and tile.pixels % PANEL_PIXELS == 0
        if tile.splits == 1:
            return True
        tiles, blocks, _ = self._grid(tile)
        return self.k_iterations >= tile.splits * LEAST_SPLIT_K_ITERATIONS and tiles == blocks

    def step(self, tile: Tile) -> Step:
        _, blocks, rounds = self._grid(tile)
        main, epilogue = self._main_loop(tile), self._epilogue(tile)
        # In ping-pong only the last epilogue is exposed, and one warpgroup takes twice as long.
        hidden, exposed = (rounds - 1, 2) if tile.ping_pong else (0, rounds)
        start = Counts(round_trips=2)  # the tensor maps are fetched, and then the first stage
        loop, edges = rounds * main + hidden * epilogue, start + exposed * epilogue
        warps = tile.threads // WARP_THREADS
        work = Work(SPEC.source, blocks, warps, 1, loop, edges, self.problem.operand_bytes)
        return Step.of(work, self.target, partial(self._launch, tile))

    def _grid(self, tile: Tile) -> _Grid:
        problem = self.problem
        tiles = problem.groups * ceil_div(problem.group_outputs, tile.channels) * tile.splits
        tiles *= ceil_div(self.pixels, tile.pixels)
        blocks = min(tiles, resident_blocks(tile.splits, self.target))
        return _Grid(tiles, blocks, ceil_div(tiles, blocks or 1))

    def _share(self, tile: Tile) -> float:
        """Of a tile's GEMM K, in its longest split."""
        return ceil_div(self.k_iterations, tile.splits) / self.k_iterations

    def _main_loop(self, tile: Tile) -> Counts:
        problem, k_bytes, share = self.problem, self.k_bytes, self._share(tile)
        read_lines = tile.channels // BAND_CHANNELS * (BAND_CHANNELS + tile.pixels)
        shared_bytes = read_lines * k_bytes + self.k_iterations * tile.stage_bytes
        pixels, channels = min(tile.pixels, problem.pixels), min(tile.channels, problem.w.shape[0])
        line_bytes = self.k_iterations * LINE_BYTES
        input_bytes = pixels * line_bytes * (IM2COL_COST if self.taps > 1 else 1)
        zero_bytes = tile.channels * (line_bytes - k_bytes)
        if problem.groups == 1:  # or else a line of the input runs on into the next group
            zero_bytes += pixels * (line_bytes - k_bytes)
        multiply_adds = tile.pixels * tile.channels * k_bytes / 2
        return Counts(
            wgmma_cycles=share * multiply_adds / MULTIPLY_ADDS_PER_CYCLE,
            wavefronts=share * shared_bytes / WAVEFRONT_BYTES,
            l2_bytes=share * (input_bytes + channels * k_bytes + ZERO_FILL_COST * zero_bytes),
        )

    def _epilogue(self, tile: Tile) -> Counts:
        if tile.splits > 1:
            return split_counts(self._slabs(tile), tile)
        return self._slabs(tile).counts(tile.pixels, tile.channels)

    def _slabs(self, tile: Tile) -> Slabs:
        return self._split_slabs if tile.splits > 1 else self.slabs

    @cached_property
    def _split_slabs(self) -> Slabs:
        return split_slabs(self.problem)

    def _launch(self, tile: Tile) -> Launch:
        problem, target, index, transposed = self.problem, self.target, self.index, self.transposed
        x_map = (self.is_planar and planes_map(problem.x)) or input_map(problem, tile.pixels)
        if transposed:
            w_map, row, run = transposed.map(), transposed.row, transposed.inner.stride
        else:
            w_map, row, run = filter_map(problem, tile.channels), problem.w.strides[0], 1
        geometry, slabs = GeometryStruct.of(problem, index), self._slabs(tile)
        tiles, blocks, rounds = self._grid(tile)
        whole_blocks, tail_steps = divmod(self.tap_steps, STEPS)
        first_bytes = problem.w.pointer.offset_bytes - w_map.pointer.offset_bytes
        schedule = ScheduleStruct(
            channel_tiles=index.divisor(ceil_div(problem.group_outputs, tile.channels)),
            taps=index.divisor(self.taps),
            planes=PlanePanelsStruct.of(problem, index),
            tiles=tiles,
            whole_k_iterations=whole_blocks * self.taps,
            k_iterations=self.k_iterations,
            filter_row=index.divisor(row),
            filter_run=index.divisor(run),
            first_weight=first_bytes // self.item_bytes,
            output_run=slabs.run,
        )
        has_spare_registers = tile.consumers <= CONSUMERS and index.bits == 32
        config = WgmmaConfig(
            common=CommonConfig.of(problem, index),
            tile_pixels=tile.pixels,
            tile_channels=tile.channels,
            ping_pong=tile.ping_pong,
            splits=tile.splits,
            cluster_dims=tile.cluster_dims,
            threads=tile.threads,
            stages=tile.stages(target),
            stage_bytes=tile.stage_bytes,
            shared_bytes=tile.shared_bytes(target),
            tail_steps=tail_steps,
            planar=self.is_planar,
            im2col=isinstance(x_map.copy, Column),
            strided_filter=not transposed and filter_rows(problem) is not None,
            transposed_filter=transposed is not None,
            slabs=slabs.config(tile.pixels, slabs.varies_with_size and has_spare_registers),
        )
        maps = x_map, w_map, *slabs.maps(tile.pixels)
        _, _, *epilogue_pointers = operand_pointers(problem)
        k_iterations = rounds * ceil_div(self.k_iterations, tile.splits)
        terms = round(rounds * self._share(tile) * self.k_bytes / self.item_bytes)
        return make_launch(
            SPEC.source,
            self.name(tile),
            ARCH,
            config,
            grid=(blocks, 1, 1),
            threads=tile.threads,
            shared_bytes=tile.shared_bytes(target),
            arguments=(*maps, *epilogue_pointers, geometry, schedule),
            capacity=Capacity(
                multiply_adds=tile.pixels * tile.channels * terms,
                bytes_in_flight=min(k_iterations, tile.stages(target) - 1) * tile.stage_bytes,
            ),
            tiles=tiles,
        )
