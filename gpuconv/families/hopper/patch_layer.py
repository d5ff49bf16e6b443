"""How wgmma_patch.cu cuts a layer into patches, stages and tiles, and which tiles fit."""

import functools
from typing import NamedTuple

from gpuconv.core.axis import ceil_div
from gpuconv.core.problem import Problem
from gpuconv.core.target import MBARRIER_BYTES, Limits, Target
from gpuconv.core.tensor import VECTOR_BYTES
from gpuconv.families.common.geometry import OVERRUN, index_for
from gpuconv.families.common.tensor_cores import STEP_BYTES
from gpuconv.families.hopper.cell_grid import CellGrid
from gpuconv.families.hopper.clusters import resident_blocks
from gpuconv.families.hopper.slabs import Slabs
from gpuconv.families.hopper.tensor_maps import LINE_BYTES, straddles_runs
from gpuconv.families.hopper.tiles import BAND_CHANNELS, OUTPUT_BYTES, Tile

ITEM_BYTES = 2
TILE_K, STEP_CHANNELS, PLANE_CHANNELS = (
    each // ITEM_BYTES for each in (LINE_BYTES, STEP_BYTES, VECTOR_BYTES)
)
LOADER_WARPS, CONSUMER_WARPS = 3, 8
FILTER_RING_BYTES = 64 * 1024  # or a little more, which also holds a split's partial sums
MOST_STAGES = 8
FASTEST_TAPS = (3, 5, 7, 9)  # odd ones spread over the banks, and more would take the registers


def has_vectors(problem: Problem) -> bool:
    """Whether cp.async can fetch the input's planes."""
    whole_planes = problem.group_inputs % PLANE_CHANNELS == 0
    return whole_planes and problem.x.vector_length([1]) == PLANE_CHANNELS


def has_fastest_taps(problem: Problem) -> bool:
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


class Rings(NamedTuple):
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
    def of(stage_bytes: int, patches: int, limits: Limits) -> "Rings":
        """The patches take all the room, whatever the image, so new sizes reuse the kernel."""
        stages = min(ceil_div(FILTER_RING_BYTES, stage_bytes), MOST_STAGES)
        rings = Rings(stages, stage_bytes, patches)
        cells = (limits.shared_bytes_per_block - rings.shared_bytes) // (patches * LINE_BYTES)
        return rings._replace(plane_cells=cells - 1 + cells % 2)


class PatchLayer:
    """A problem whose filter has a tensor map. Each SM runs one persistent block."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.taps = problem.gemm_k // problem.group_inputs
        self.taps_fastest, self.vector_loads = has_fastest_taps(problem), has_vectors(problem)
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

    def grid_for(self, tile: Tile) -> CellGrid | None:
        """None if the tile does not suit the layer."""
        grid = self._grid(self.rings(tile).plane_cells - tile.pixels)
        return grid if grid and self._suits(tile, grid) else None

    def _grid(self, most_halo_cells: int) -> CellGrid | None:
        """Most tiles have room for the grid that no limit shapes, and so share it."""
        free = self.free_grid
        is_short = free and free.halo_cells <= most_halo_cells
        return free if is_short else CellGrid.of(self.problem, most_halo_cells)

    def _suits(self, tile: Tile, grid: CellGrid) -> bool:
        has_empty_band = tile.channels >= self.problem.group_outputs + BAND_CHANNELS
        return not (
            has_empty_band
            or straddles_runs(self.problem, tile.channels)
            or tile.pixels > self._most_cells(grid)
            or (tile.splits > 1 and not self._can_split(tile, grid))
        )

    def _can_split(self, tile: Tile, grid: CellGrid) -> bool:
        tiles, blocks, _ = self.schedule(tile, grid)
        return tiles == blocks and tile.splits <= self.channel_blocks and not self.is_wide

    def _most_cells(self, grid: CellGrid) -> int:
        """Whose accumulators leave the epilogue enough registers. Set so that nothing spills."""
        problem, slabs = self.problem, self.slabs_of(grid)
        run = 1 if self.takes_any_run else slabs.run
        has_many_pixels = not slabs.pixel_columns and run < PLANE_CHANNELS
        if self.is_wide and has_many_pixels:
            return 128
        needs_more = problem.residual or problem.activation in ("gelu", "silu") or has_many_pixels
        has_fewer = not self.vector_loads or self.is_wide or run < 4
        if needs_more and has_fewer:
            return 192
        return 224 if not self.vector_loads and (self.taps_fastest or run == 1) else 256

    def rings(self, tile: Tile) -> Rings:
        return Rings.of(tile.channels * self.row_bytes, self.patches, self.target.limits)

    def slabs_of(self, grid: CellGrid) -> Slabs:
        """Only where the cells are the pixels, in their order, may a run leave its row."""
        are_pixels = grid.cells == self.problem.pixels and grid.strips == 1
        if are_pixels or not self.slabs.pixel_columns:
            return self.slabs
        return self.slabs._replace(run=grid.run)

    def share(self, tile: Tile) -> float:
        """Of a tile's GEMM K, in its longest split."""
        return ceil_div(self.channel_blocks, tile.splits) / self.channel_blocks

    def schedule(self, tile: Tile, grid: CellGrid) -> tuple[int, int, int]:
        """The tiles, the blocks, and the most tiles that a block takes."""
        tiles = self.problem.groups * ceil_div(self.problem.group_outputs, tile.channels)
        tiles *= ceil_div(grid.cells, tile.pixels) * tile.splits
        blocks = min(tiles, resident_blocks(tile.splits, self.target))
        return tiles, blocks, ceil_div(tiles, blocks or 1)
