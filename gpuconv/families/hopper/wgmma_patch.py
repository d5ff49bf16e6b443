"""Convolution on Hopper from halo patches, through wgmma."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from gpuconv.core.axis import ceil_div
from gpuconv.core.plan import Box, Capacity, Launch, TensorMap
from gpuconv.core.problem import Problem
from gpuconv.core.target import WARP_THREADS, Target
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
from gpuconv.families.common.spec import Candidate, Spec, Step
from gpuconv.families.common.structs import Struct
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.hopper import wgmma
from gpuconv.families.hopper.cell_grid import CellGrid
from gpuconv.families.hopper.patch_layer import (
    ITEM_BYTES,
    LOADER_WARPS,
    PLANE_CHANNELS,
    STEP_CHANNELS,
    TILE_K,
    PatchLayer,
    has_fastest_taps,
    has_vectors,
)
from gpuconv.families.hopper.patch_work import work_of
from gpuconv.families.hopper.slabs import SlabsConfig
from gpuconv.families.hopper.tensor_maps import (
    ELEMENTS,
    filter_map,
    filter_rows,
    has_filter_map,
)
from gpuconv.families.hopper.tiles import BAND_CHANNELS, THREADS, Tile
from gpuconv.families.layout.repack import Repacked, to_channels_last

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
    if not (is_in_rows or has_filter_map(problem) or has_fastest_taps(problem)):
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
        layer = PatchLayer(problem.reading(x.tensor, w.tensor), target)
        for tile in shortlist(TILES, problem, target):
            if grid := layer.grid_for(tile):
                work = work_of(layer, SPEC.source, tile, grid)
                step = Step.of(work, target, functools.partial(_launch, layer, tile, grid))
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
    return problem.group_inputs % PLANE_CHANNELS == 0 and not has_vectors(problem)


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


def _filter_map(layer: PatchLayer, tile: Tile) -> TensorMap:
    problem, w = layer.problem, layer.problem.w
    if not layer.taps_fastest:
        return filter_map(problem, tile.channels)
    step_weights = layer.taps * STEP_CHANNELS
    return TensorMap(
        w.pointer,
        ELEMENTS[w.dtype],
        sizes=(step_weights, layer.steps, w.shape[0]),
        strides_bytes=(
            step_weights * ITEM_BYTES,
            (w.strides[0] or problem.gemm_k) * ITEM_BYTES,
        ),
        steps=(1, 1, 1),
        copy=Box((layer.row_bytes // ITEM_BYTES, 1, tile.channels)),
        swizzle_bytes=0,
    )


def _launch(layer: PatchLayer, tile: Tile, grid: CellGrid) -> Launch:
    problem, rings, slabs = layer.problem, layer.rings(tile), layer.slabs_of(grid)
    index = index_for(problem, also=grid.cells + OVERRUN)
    tiles, blocks, rounds = layer.schedule(tile, grid)
    w_map = _filter_map(layer, tile)
    first_bytes = problem.w.pointer.offset_bytes - w_map.pointer.offset_bytes
    schedule = PatchScheduleStruct(
        channel_tiles=index.divisor(ceil_div(problem.group_outputs, tile.channels)),
        filter_rows=FilterRowsStruct(
            pitch=index.divisor(problem.w.strides[0]), first_weight=first_bytes // ITEM_BYTES
        ),
        tiles=tiles,
        tile_stages=layer.stages,
        tile_patches=layer.channel_blocks * grid.phases,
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
        vector_loads=layer.vector_loads,
        strided_filter=not layer.taps_fastest and filter_rows(problem) is not None,
        taps_fastest=layer.taps_fastest,
        taps=layer.taps if layer.taps_fastest else 1,
        row_taps=problem.axes[-1].taps if layer.taps_fastest else 1,
        slabs=slabs.config(tile.pixels, layer.takes_any_run),
    )
    x, _, *epilogue_pointers = operand_pointers(problem)
    structs = GeometryStruct.of(problem, index), grid.struct(tile.pixels, index), schedule
    loading_cells = tile.pixels if layer.vector_loads else LOADER_WARPS * WARP_THREADS
    terms = round(layer.share(tile) * layer.taps * layer.steps * STEP_CHANNELS)
    return make_launch(
        SPEC.source,
        layer.name(tile),
        wgmma.ARCH,
        config,
        grid=(blocks, 1, 1),
        threads=THREADS,
        shared_bytes=rings.shared_bytes,
        arguments=(w_map, x, *epilogue_pointers, *structs),
        capacity=Capacity(
            multiply_adds=rounds * tile.pixels * tile.channels * terms,
            bytes_in_flight=min(rounds * layer.stages, rings.stages - 1) * rings.stage_bytes
            + loading_cells * min(problem.group_inputs, TILE_K) * ITEM_BYTES,
        ),
        tiles=tiles,
    )
