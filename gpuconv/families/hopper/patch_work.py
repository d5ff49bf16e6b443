"""What a block of wgmma_patch.cu does, counted for the cost model."""

from gpuconv.core.axis import ceil_div
from gpuconv.core.target import SECTOR_BYTES, WARP_THREADS
from gpuconv.core.tensor import VECTOR_BYTES
from gpuconv.core.work import Counts, Work
from gpuconv.families.common.sm import WAVEFRONT_BYTES, lines_touched
from gpuconv.families.common.tensor_cores import STEP_BYTES
from gpuconv.families.hopper import wgmma
from gpuconv.families.hopper.cell_grid import CellGrid
from gpuconv.families.hopper.clusters import SPLIT_RUN, split_counts
from gpuconv.families.hopper.patch_layer import (
    CONSUMER_WARPS,
    ITEM_BYTES,
    LOADER_WARPS,
    PLANE_CHANNELS,
    PatchLayer,
)
from gpuconv.families.hopper.tensor_maps import LINE_BYTES
from gpuconv.families.hopper.tiles import BAND_CHANNELS, THREADS, Tile

TRIP_LOADS = 128  # that one warp issues in the time of a round trip, which comes on top


def work_of(layer: PatchLayer, source: str, tile: Tile, grid: CellGrid) -> Work:
    _, blocks, rounds = layer.schedule(tile, grid)
    cells = tile.pixels + grid.halo_cells
    patches = layer.channel_blocks * grid.phases * _patch(layer, cells)
    main = layer.share(tile) * (_products(layer, tile) + patches)
    epilogue = _epilogue(layer, tile, grid)
    # In ping-pong only the last epilogue is exposed, and one warpgroup takes twice as long.
    hidden, exposed = (rounds - 1, 2) if tile.ping_pong else (0, rounds)
    # The filter's map is fetched and then its first stage, while the first patch arrives.
    start = Counts(round_trips=max(2, _patch_trips(layer, cells, CONSUMER_WARPS)))
    loop, edges = rounds * main + hidden * epilogue, start + exposed * epilogue
    warps = THREADS // WARP_THREADS
    return Work(source, blocks, warps, 1, loop, edges, layer.problem.operand_bytes)


def _products(layer: PatchLayer, tile: Tile) -> Counts:
    """Of one tile, with its filter."""
    bands, k_bytes = tile.channels // BAND_CHANNELS, layer.taps * layer.steps * STEP_BYTES
    read_bytes = bands * (BAND_CHANNELS + tile.pixels) * k_bytes
    zero_bytes = 0 if layer.taps_fastest else layer.stages * LINE_BYTES - k_bytes  # of a row
    # From registers, each warp loads and permutes four words for each wgmma.
    words = 16 * bands * layer.taps * layer.steps if layer.taps_fastest else 0
    return Counts(
        wgmma_cycles=tile.pixels * tile.channels * k_bytes / 2 / wgmma.MULTIPLY_ADDS_PER_CYCLE,
        instructions=2 * words,
        wavefronts=(read_bytes + layer.stages * tile.channels * layer.row_bytes) / WAVEFRONT_BYTES,
        l2_bytes=min(tile.channels, layer.problem.w.shape[0]) * k_bytes
        + wgmma.ZERO_FILL_COST * tile.channels * zero_bytes,
    )


def _patch_trips(layer: PatchLayer, cells: int, warps: int) -> float:
    """The round trips that so many warps take to load one patch."""
    passes = ceil_div(cells, WARP_THREADS)
    if layer.vector_loads:
        # With its shuffle and its part of an address, a copy counts as three loads.
        return 1 + 3 * (passes * LINE_BYTES // VECTOR_BYTES) / warps / TRIP_LOADS
    return ceil_div(passes, warps) * (1 + layer.block_channels / TRIP_LOADS)


def _patch(layer: PatchLayer, cells: int) -> Counts:
    """Of the loaders, for one patch."""
    problem, passes, channels = layer.problem, ceil_div(cells, WARP_THREADS), layer.block_channels
    patch_bytes, trips = cells * channels * ITEM_BYTES, _patch_trips(layer, cells, LOADER_WARPS)
    if layer.vector_loads:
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


def _epilogue(layer: PatchLayer, tile: Tile, grid: CellGrid) -> Counts:
    slabs = layer.slabs_of(grid)
    if tile.splits > 1:
        run = SPLIT_RUN if slabs.run >= SPLIT_RUN else 1
        return split_counts(slabs._replace(run=run), tile)
    return slabs.counts(tile.pixels, tile.channels, layer.problem.pixels / grid.cells)
