"""Convolution on Hopper from halo patches, through wgmma."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gpuconv.core.axis import ceil_div
from gpuconv.core.plan import Box, Capacity, Launch, TensorMap
from gpuconv.core.problem import Problem
from gpuconv.core.target import MBARRIER_BYTES, SECTOR_BYTES, WARP_THREADS, Limits, Target
from gpuconv.core.tensor import VECTOR_BYTES
from gpuconv.core.work import Counts, Work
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
from gpuconv.families.common.sm import WAVEFRONT_BYTES, lines_touched
from gpuconv.families.common.spec import Candidate, Spec, Step
from gpuconv.families.common.structs import Struct
from gpuconv.families.common.tensor_cores import STEP_BYTES
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.hopper import wgmma
from gpuconv.families.hopper.cell_grid import CellGrid
from gpuconv.families.hopper.clusters import SPLIT_RUN, resident_blocks, split_counts
from gpuconv.families.hopper.slabs import Slabs, SlabsConfig
from gpuconv.families.hopper.tensor_maps import (
    ELEMENTS,
    LINE_BYTES,
    filter_map,
    filter_rows,
    has_filter_map,
    straddles_runs,
)
from gpuconv.families.hopper.tiles import BAND_CHANNELS, OUTPUT_BYTES, THREADS, Tile
from gpuconv.families.layout.repack import Repacked, to_channels_last

ITEM_BYTES = 2
TILE_K, STEP_CHANNELS, PLANE_CHANNELS = (
    each // ITEM_BYTES for each in (LINE_BYTES, STEP_BYTES, VECTOR_BYTES)
)
LOADER_WARPS, CONSUMER_WARPS = 3, 8
FILTER_RING_BYTES = 64 * 1024  # or a little more, which also holds a split's partial sums
MOST_STAGES = 8
FASTEST_TAPS = (3, 5, 7, 9)  # odd ones spread over the banks, and more would take the registers
TRIP_LOADS = 128  # that one warp issues in the time of a round trip, which comes on top
MOST_CANDIDATES = 2  # each is a kernel more to compile, tune and validate


# Wide tiles fetch the filter least often, and those between the powers of two fill the last wave.
# Their pixels are cells, and a consumer has one band.
TILES = (
    Tile(256, 128, ping_pong=False),
    Tile(224, 128, ping_pong=False, shortlisted=True),
    Tile(192, 128, ping_pong=False),
    Tile(96, 128, ping_pong=False),
    Tile(256, 64, ping_pong=True),
    Tile(224, 64, ping_pong=True, shortlisted=True),
    Tile(128, 64, ping_pong=True, shortlisted=True),
    Tile(64, 64, ping_pong=True),
    Tile(112, 128, ping_pong=False, splits=4, shortlisted=True),
    Tile(64, 128, ping_pong=False, splits=4),
)


def candidates(
    family: str, problem: Problem, target: Target, workspace: Workspace
) -> Iterator[Candidate]:
    problem = problem.without_skipped_inputs()
    has_one_tap = problem.gemm_k == problem.group_inputs
    is_in_rows = _is_in_rows(problem)
    if (problem.filter_levels and not is_in_rows) or (has_one_tap and problem.x.is_channels_last):
        return
    is_deep = any(axis.taps > 1 for axis in problem.axes[:-2])
    if is_deep and 2 * problem.group_outputs <= BAND_CHANNELS:
        return  # each depth would load a patch of its own, for wgmma that are half empty
    w = Repacked(problem.w)
    if not (is_in_rows or has_filter_map(problem) or _has_fastest_taps(problem)):
        if problem.kept_filter or (problem.w.shape[0] > 1 and problem.w.strides[0] == 0):
            return  # it must not be copied, or a copy would stay broadcast
        padded = to_channels_last(problem.w, target, workspace, multiple=PLANE_CHANNELS)
        w = Repacked(replace(padded.tensor, shape=problem.w.shape), padded.steps)
    inputs = [(Repacked(problem.x), workspace)]
    if not (has_one_tap or target.shortlists) and _may_copy_input(problem):
        larger = workspace.fork()
        inputs.append((to_channels_last(problem.x, target, larger), larger))

    found = []
    for x, scratch in inputs:
        layer = _PatchLayer(problem.reading(x.tensor, w.tensor), target)
        for tile in shortlist(TILES, problem, target):
            if step := layer.step(tile):
                name = layer.name(tile) + "_copied_x" * bool(x.steps)
                found.append(Candidate(name, (*x.steps, *w.steps, step), scratch))
    yield from sorted(found, key=lambda each: each.estimated_us)[:MOST_CANDIDATES]


SPEC = Spec(
    "wgmma_patch.cu",
    candidates,
    applies=lambda problem: problem.dtype.itemsize == ITEM_BYTES,
    refusal=wgmma.refusal,
    least_per_term=wgmma.least_per_term,
)


def _is_in_rows(problem: Problem) -> bool:
    """Whether `filter_rows` maps a kept filter, with no other weights within a tap's last step."""
    rows = filter_rows(problem)
    inputs = problem.group_inputs
    return rows is not None and (inputs % STEP_CHANNELS == 0 or rows.shape[1] == inputs)


def _may_copy_input(problem: Problem) -> bool:
    """One pass may cost less than each tile of channels transposing the input again."""
    return problem.group_inputs % PLANE_CHANNELS == 0 and not _has_vectors(problem)


def _has_vectors(problem: Problem) -> bool:
    """Whether cp.async can fetch the input's planes."""
    whole_planes = problem.group_inputs % PLANE_CHANNELS == 0
    return whole_planes and problem.x.vector_length([1]) == PLANE_CHANNELS


def _has_fastest_taps(problem: Problem) -> bool:
    """Whether filter_by_steps.cuh reads the filter in place."""
    w, (*depths, _, _) = problem.w, problem.axes
    return (
        not problem.filter_levels
        and problem.gemm_k // problem.group_inputs in FASTEST_TAPS
        and all(axis.taps == 1 for axis in depths)
        and all(axis.taps == 1 or axis.dilation % axis.stride == 0 for axis in problem.axes)
        and problem.group_inputs % STEP_CHANNELS == 0
        and problem.has_contiguous_gemm_k(channels_fastest=False)
        and w.vector_length(problem.gemm_k_axes(channels_fastest=False)) == PLANE_CHANNELS
        and (w.shape[0] == 1 or w.strides[0] >= problem.gemm_k)
    )


class WgmmaPatchConfig(Config):
    common: CommonConfig
    tile_pixels: int
    tile_channels: int
    ping_pong: bool
    splits: int
    cluster_dims: Macro
    threads: int
    stages: int
    stage_bytes: int
    patches: int
    plane_cells: int
    shared_bytes: int
    tail_channels: int
    vector_loads: bool
    strided_filter: bool
    taps_fastest: bool
    taps: int  # these two are 1 unless they are fastest
    row_taps: int
    slabs: SlabsConfig


class FilterRowsStruct(Struct):
    pitch: Divisor
    first_weight: int


class PatchScheduleStruct(Struct):
    channel_tiles: Divisor
    filter_rows: FilterRowsStruct
    tiles: int
    tile_stages: int
    tile_patches: int
    output_run: int


class _Rings(NamedTuple):
    """A block's shared memory. See stage_ring.cuh and patch_ring.cuh."""

    stages: int
    stage_bytes: int
    patches: int
    plane_cells: int = 0

    @property
    def shared_bytes(self) -> int:
        stages_bytes = self.stages * (self.stage_bytes + 2 * MBARRIER_BYTES)
        patch_bytes = self.plane_cells * LINE_BYTES + 2 * MBARRIER_BYTES
        return stages_bytes + self.patches * patch_bytes + OUTPUT_BYTES

    @staticmethod
    @functools.cache
    def of(stage_bytes: int, patches: int, limits: Limits) -> "_Rings":
        """The patches take all the room, whatever the image, so new sizes reuse the kernel."""
        stages = min(ceil_div(FILTER_RING_BYTES, stage_bytes), MOST_STAGES)
        rings = _Rings(stages, stage_bytes, patches)
        cells = (limits.shared_bytes_per_block - rings.shared_bytes) // (patches * LINE_BYTES)
        return rings._replace(plane_cells=cells - 1 + cells % 2)


class _PatchLayer:
    """A problem whose filter has a tensor map. Each SM runs one persistent block."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.taps = problem.gemm_k // problem.group_inputs
        self.taps_fastest, self.vector_loads = _has_fastest_taps(problem), _has_vectors(problem)
        self.steps = ceil_div(problem.group_inputs, STEP_CHANNELS)  # of each tap
        self.channel_blocks = ceil_div(problem.group_inputs, TILE_K)
        self.block_channels = problem.group_inputs / self.channel_blocks  # on average
        self.stages = self.steps if self.taps_fastest else self.channel_blocks * self.taps
        self.row_bytes = self.taps * STEP_BYTES + VECTOR_BYTES if self.taps_fastest else LINE_BYTES
        # A phase of few taps is soon multiplied, so the loaders need to be further ahead.
        is_strided = any(axis.stride > 1 for axis in problem.axes)
        self.patches = 3 if self.taps == 1 or is_strided else 2
        self.is_wide = index_for(problem).bits == 64
        self.slabs = Slabs.of(problem)._replace(by_tma=False)
        self.takes_any_run = self.slabs.varies_with_size and not self.is_wide
        self.free_grid = CellGrid.of(problem, OVERRUN)

    def name(self, tile: Tile) -> str:
        return f"wgmma_patch_{tile.name}x{TILE_K}_{self.problem.dtype_name}"

    def step(self, tile: Tile) -> Step | None:
        grid = self._grid(self._rings(tile).plane_cells - tile.pixels)
        if not (grid and self._suits(tile, grid)):
            return None
        tiles, blocks, rounds = self._schedule(tile, grid)
        can_split = tiles == blocks and tile.splits <= self.channel_blocks and not self.is_wide
        if tile.splits > 1 and not can_split:
            return None
        cells = tile.pixels + grid.halo_cells
        patches = self.channel_blocks * grid.phases * self._patch(cells)
        main = self._share(tile) * (self._products(tile) + patches)
        epilogue = self._epilogue(tile, grid)
        # In ping-pong only the last epilogue is exposed, and one warpgroup takes twice as long.
        hidden, exposed = (rounds - 1, 2) if tile.ping_pong else (0, rounds)
        # The filter's map is fetched and then its first stage, while the first patch arrives.
        start = Counts(round_trips=max(2, self._patch_trips(cells, CONSUMER_WARPS)))
        loop, edges = rounds * main + hidden * epilogue, start + exposed * epilogue
        warps = THREADS // WARP_THREADS
        work = Work(SPEC.source, blocks, warps, 1, loop, edges, self.problem.operand_bytes)
        return Step.of(work, self.target, functools.partial(self._launch, tile, grid))

    def _suits(self, tile: Tile, grid: CellGrid) -> bool:
        has_empty_band = tile.channels >= self.problem.group_outputs + BAND_CHANNELS
        return not (
            has_empty_band
            or straddles_runs(self.problem, tile.channels)
            or tile.pixels > self._most_cells(grid)
        )

    def _most_cells(self, grid: CellGrid) -> int:
        """Whose accumulators leave the epilogue enough registers. Set so that nothing spills."""
        problem, slabs = self.problem, self._slabs(grid)
        run = 1 if self.takes_any_run else slabs.run
        has_many_pixels = not slabs.pixel_columns and run < PLANE_CHANNELS
        if self.is_wide and has_many_pixels:
            return 128
        needs_more = problem.residual or problem.activation in ("gelu", "silu") or has_many_pixels
        has_fewer = not self.vector_loads or self.is_wide or run < 4
        if needs_more and has_fewer:
            return 192
        return 224 if not self.vector_loads and (self.taps_fastest or run == 1) else 256

    def _rings(self, tile: Tile) -> _Rings:
        return _Rings.of(tile.channels * self.row_bytes, self.patches, self.target.limits)

    def _grid(self, most_halo_cells: int) -> CellGrid | None:
        """Most tiles have room for the grid that no limit shapes, and so share it."""
        free = self.free_grid
        is_short = free and free.halo_cells <= most_halo_cells
        return free if is_short else CellGrid.of(self.problem, most_halo_cells)

    def _slabs(self, grid: CellGrid) -> Slabs:
        """Only where the cells are the pixels, in their order, may a run leave its row."""
        are_pixels = grid.cells == self.problem.pixels and grid.strips == 1
        if are_pixels or not self.slabs.pixel_columns:
            return self.slabs
        return self.slabs._replace(run=grid.run)

    def _epilogue(self, tile: Tile, grid: CellGrid) -> Counts:
        slabs = self._slabs(grid)
        if tile.splits > 1:
            run = SPLIT_RUN if slabs.run >= SPLIT_RUN else 1
            return split_counts(slabs._replace(run=run), tile)
        return slabs.counts(tile.pixels, tile.channels, self.problem.pixels / grid.cells)

    def _share(self, tile: Tile) -> float:
        """Of a tile's GEMM K, in its longest split."""
        return ceil_div(self.channel_blocks, tile.splits) / self.channel_blocks

    def _schedule(self, tile: Tile, grid: CellGrid) -> tuple[int, int, int]:
        """The tiles, the blocks, and the most tiles that a block takes."""
        tiles = self.problem.groups * ceil_div(self.problem.group_outputs, tile.channels)
        tiles *= ceil_div(grid.cells, tile.pixels) * tile.splits
        blocks = min(tiles, resident_blocks(tile.splits, self.target))
        return tiles, blocks, ceil_div(tiles, blocks or 1)

    def _products(self, tile: Tile) -> Counts:
        """Of one tile, with its filter."""
        bands, k_bytes = tile.channels // BAND_CHANNELS, self.taps * self.steps * STEP_BYTES
        read_bytes = bands * (BAND_CHANNELS + tile.pixels) * k_bytes
        zero_bytes = 0 if self.taps_fastest else self.stages * LINE_BYTES - k_bytes  # of a row
        # From registers, each warp loads and permutes four words for each wgmma.
        words = 16 * bands * self.taps * self.steps if self.taps_fastest else 0
        return Counts(
            wgmma_cycles=tile.pixels * tile.channels * k_bytes / 2 / wgmma.MULTIPLY_ADDS_PER_CYCLE,
            instructions=2 * words,
            wavefronts=(read_bytes + self.stages * tile.channels * self.row_bytes)
            / WAVEFRONT_BYTES,
            l2_bytes=min(tile.channels, self.problem.w.shape[0]) * k_bytes
            + wgmma.ZERO_FILL_COST * tile.channels * zero_bytes,
        )

    def _patch_trips(self, cells: int, warps: int) -> float:
        """The round trips that so many warps take to load one patch."""
        passes = ceil_div(cells, WARP_THREADS)
        if self.vector_loads:
            # With its shuffle and its part of an address, a copy counts as three loads.
            return 1 + 3 * (passes * LINE_BYTES // VECTOR_BYTES) / warps / TRIP_LOADS
        return ceil_div(passes, warps) * (1 + self.block_channels / TRIP_LOADS)

    def _patch(self, cells: int) -> Counts:
        """Of the loaders, for one patch."""
        problem, passes, channels = self.problem, ceil_div(cells, WARP_THREADS), self.block_channels
        patch_bytes, trips = cells * channels * ITEM_BYTES, self._patch_trips(cells, LOADER_WARPS)
        if self.vector_loads:
            copies = passes * LINE_BYTES // VECTOR_BYTES
            return Counts(
                instructions=2 * copies,
                accesses=copies,
                addresses=2 * passes,
                wavefronts=2 * patch_bytes / WAVEFRONT_BYTES + copies,
                l2_bytes=patch_bytes,
                prefetches=trips,
            )
        loads, (*_, rows, columns) = passes * channels, problem.axes
        step_bytes = abs(problem.x.strides_bytes[-1]) * columns.stride or ITEM_BYTES
        # A warp's cells run on into the next rows, which may lie apart.
        row_cells = min(columns.output_size, WARP_THREADS)
        gap_bytes = abs(problem.x.strides_bytes[-2]) * rows.stride / row_cells
        spacing_bytes = max(step_bytes, gap_bytes) if row_cells < WARP_THREADS else step_bytes
        return Counts(
            instructions=loads / 2,
            accesses=loads + loads / PLANE_CHANNELS,
            addresses=2 * passes,
            wavefronts=loads * lines_touched(WARP_THREADS, int(spacing_bytes))
            + patch_bytes / WAVEFRONT_BYTES,
            l2_bytes=cells * channels * min(step_bytes, SECTOR_BYTES),
            prefetches=trips,
        )

    def _filter_map(self, tile: Tile) -> TensorMap:
        problem, w = self.problem, self.problem.w
        if not self.taps_fastest:
            return filter_map(problem, tile.channels)
        step_weights = self.taps * STEP_CHANNELS
        return TensorMap(
            w.pointer,
            ELEMENTS[w.dtype],
            sizes=(step_weights, self.steps, w.shape[0]),
            strides_bytes=(
                step_weights * ITEM_BYTES,
                (w.strides[0] or problem.gemm_k) * ITEM_BYTES,
            ),
            steps=(1, 1, 1),
            copy=Box((self.row_bytes // ITEM_BYTES, 1, tile.channels)),
            swizzle_bytes=0,
        )

    def _launch(self, tile: Tile, grid: CellGrid) -> Launch:
        problem, rings, slabs = self.problem, self._rings(tile), self._slabs(grid)
        index = index_for(problem, also=grid.cells + OVERRUN)
        tiles, blocks, rounds = self._schedule(tile, grid)
        w_map = self._filter_map(tile)
        first_bytes = problem.w.pointer.offset_bytes - w_map.pointer.offset_bytes
        schedule = PatchScheduleStruct(
            channel_tiles=index.divisor(ceil_div(problem.group_outputs, tile.channels)),
            filter_rows=FilterRowsStruct(
                pitch=index.divisor(problem.w.strides[0]), first_weight=first_bytes // ITEM_BYTES
            ),
            tiles=tiles,
            tile_stages=self.stages,
            tile_patches=self.channel_blocks * grid.phases,
            output_run=slabs.run,
        )
        config = WgmmaPatchConfig(
            common=CommonConfig.of(problem, index),
            tile_pixels=tile.pixels,
            tile_channels=tile.channels,
            ping_pong=tile.ping_pong,
            splits=tile.splits,
            cluster_dims=tile.cluster_dims,
            threads=THREADS,
            stages=rings.stages,
            stage_bytes=rings.stage_bytes,
            patches=rings.patches,
            plane_cells=rings.plane_cells,
            shared_bytes=rings.shared_bytes,
            tail_channels=problem.group_inputs % TILE_K,
            vector_loads=self.vector_loads,
            strided_filter=not self.taps_fastest and filter_rows(problem) is not None,
            taps_fastest=self.taps_fastest,
            taps=self.taps if self.taps_fastest else 1,
            row_taps=problem.axes[-1].taps if self.taps_fastest else 1,
            slabs=slabs.config(tile.pixels, self.takes_any_run),
        )
        x, _, *epilogue_pointers = operand_pointers(problem)
        structs = GeometryStruct.of(problem, index), grid.struct(tile.pixels, index), schedule
        loading_cells = tile.pixels if self.vector_loads else LOADER_WARPS * WARP_THREADS
        terms = round(self._share(tile) * self.taps * self.steps * STEP_CHANNELS)
        return make_launch(
            SPEC.source,
            self.name(tile),
            wgmma.ARCH,
            config,
            grid=(blocks, 1, 1),
            threads=THREADS,
            shared_bytes=rings.shared_bytes,
            arguments=(w_map, x, *epilogue_pointers, *structs),
            capacity=Capacity(
                multiply_adds=rounds * tile.pixels * tile.channels * terms,
                bytes_in_flight=min(rounds * self.stages, rings.stages - 1) * rings.stage_bytes
                + loading_cells * min(problem.group_inputs, TILE_K) * ITEM_BYTES,
            ),
            tiles=tiles,
        )
