"""Tensor cores fed from a patch of the input, which is loaded once, with any strides."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gpuconv.core.axis import ceil_div
from gpuconv.core.dtypes import FLOAT32
from gpuconv.core.problem import Problem
from gpuconv.core.target import WARP_THREADS, Target
from gpuconv.core.tensor import VECTOR_BYTES, WORD_BYTES
from gpuconv.core.work import Counts
from gpuconv.families.common import tensor_cores
from gpuconv.families.common.config import Config
from gpuconv.families.common.geometry import index_for
from gpuconv.families.common.output import Output, int8_output, vector_output
from gpuconv.families.common.shortlist import shortlist
from gpuconv.families.common.sm import WAVEFRONT_BYTES
from gpuconv.families.common.spec import Candidate, Spec
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.igemm.gemm_problem import suits_channels
from gpuconv.families.igemm.tensor_tiles import Tile, filter_taps_in_vectors, summed_lines
from gpuconv.families.patch.patch_block import PatchKernel, PatchPlanes
from gpuconv.families.patch.patch_launch import patch_step

BATCH_LOADS = 32  # of the patch, that a thread has in flight
OTHER_REGISTERS = 96  # beside the accumulators, set so that ptxas reports no spill
LONG_WARP_REGISTERS = 48  # more, for the windows and fragments of a warp with over 64 pixels

# Up to four warps each, so that two blocks or more share an SM.
TILES = (
    Tile(128, 128, 128, 64, 64, stages=3),
    Tile(128, 128, 64, 64, 64, stages=3, shortlisted=True),
    Tile(256, 64, 128, 64, 64, stages=3),
    Tile(256, 64, 64, 64, 64, stages=3),
    Tile(128, 64, 128, 64, 32, stages=3),
    Tile(128, 64, 64, 64, 32, stages=3, shortlisted=True),
    Tile(64, 64, 128, 32, 32, stages=3, shortlisted=True),
    Tile(256, 32, 64, 64, 32, stages=3, shortlisted=True),
    # For a network's last layer. A stage of its filter has vectors for two warps only.
    Tile(256, 16, 64, 128, 16, stages=3, shortlisted=True),
)
# These tiles have no registers to spare for the zero points of int8.
FULLEST_TILES = [tile for tile in TILES if tile.mmas == 32 and tile.tile_k_bytes == 128]


def refusal(problem: Problem, target: Target) -> str | None:
    if problem.group_inputs == 0:
        return "there are no input channels"
    if math.prod(problem.w.shape[2:]) == 1:
        return "a filter of one tap reads no input twice"
    return tensor_cores.refusal(problem, target)


def candidates(
    family: str, problem: Problem, target: Target, workspace: Workspace
) -> Iterator[Candidate]:
    w = filter_taps_in_vectors(problem, target, workspace)
    problem = replace(problem, w=w.tensor)
    # Remapped 64-bit coordinates and a residual leave no room for the most accumulators.
    remaps_and_adds = problem.residual is not None and problem.padding_mode != "zeros"
    is_crowded = remaps_and_adds and index_for(problem).bits == 64
    for tile in shortlist(TILES, problem, target):
        spills = tile in FULLEST_TILES and summed_lines(tile, problem.quantization) > 0
        spills = spills or (is_crowded and tile.mmas == 32)
        if spills or not suits_channels(tile.channels, problem):
            continue
        output = vector_output(problem).narrowed(tile.warp_pixels, tile.warp_channels)
        if problem.quantization:
            output = int8_output(problem, tile.warp_pixels, tile.warp_channels)
        if output.pixel_columns:
            # Runs in a lane's registers would need pixels out of order, which then share banks.
            output = output._replace(run=min(output.run, 4), from_registers=False)
        kernel = _describe(tile, problem, target, output)
        if step := patch_step(kernel, problem, target):
            yield Candidate(kernel.name, (*w.steps, step), workspace)


SPEC = Spec(
    "patch.cu",
    candidates,
    refusal=refusal,
    least_per_term=tensor_cores.least_per_term,
    takes_int8=True,
    keeps_sums=True,
)


class FilterRingConfig(Config):
    tile_k: int
    warp_pixels: int
    warp_channels: int
    stages: int
    patch_bytes: int


def _describe(tile: Tile, problem: Problem, target: Target, output: Output) -> PatchKernel:
    item_bytes = problem.dtype.itemsize
    tile_k, vector = tile.tile_k_bytes // item_bytes, VECTOR_BYTES // item_bytes
    stages = tile.stages if target.has_async_copies else 2
    stage_bytes = tile.channels * tile.tile_k_bytes
    loads = ceil_div(problem.group_inputs, tile_k) * math.prod(problem.w.shape[2:-2])
    k_iterations = loads * math.prod(problem.w.shape[-2:])

    threads = tile.warps * WARP_THREADS
    roundings = tile.fragment_words if problem.dtype == FLOAT32 else 0
    copies = stage_bytes // (threads * VECTOR_BYTES)
    summed = summed_lines(tile, problem.quantization)
    instructions = tile.steps * (tile.mmas + 1.5 * tile.matrix_loads + roundings + summed // 4)
    step_cycles = tensor_cores.step_cycles(tile.pixels, tile.channels, target)
    if problem.quantization:
        step_cycles *= 2 * target.rates.tensor_16_bit / target.rates.tensor_8_bit
    k_iteration = Counts(
        instructions=tile.warps * instructions,
        accesses=tile.warps * copies,
        addresses=tile.warps,
        mma_cycles=tile.steps * step_cycles,
        wavefronts=(stage_bytes + tile.warps * tile.warp_channels * tile.tile_k_bytes)
        / WAVEFRONT_BYTES,
        l2_bytes=min(tile.channels, problem.group_outputs) * tile.tile_k_bytes,
        barriers=1,
    )
    planes, warp_bytes = tile_k // vector, tile.warp_pixels * tile.tile_k_bytes
    registers = tile.accumulators + OTHER_REGISTERS + summed // 8
    if tile.warp_pixels > 64:
        registers += LONG_WARP_REGISTERS
    if problem.filter_levels:
        registers += copies  # an offset for each line
    if problem.quantization and not target.has_async_copies:
        registers += copies * VECTOR_BYTES // WORD_BYTES  # where the filter's next stage waits
    return PatchKernel(
        source=SPEC.source,
        name=f"patch_{tile.pixels}x{tile.channels}x{tile_k}_{problem.dtype_name}",
        pixels=tile.pixels,
        channels=tile.channels,
        threads=threads,
        registers=registers,
        planes=PatchPlanes(planes, vector, tile_k, batch_planes=min(planes, BATCH_LOADS // vector)),
        output=output,
        own_config=lambda: FilterRingConfig(
            tile_k=tile_k,
            warp_pixels=tile.warp_pixels,
            warp_channels=tile.warp_channels,
            stages=stages,
            patch_bytes=stages * stage_bytes,
        ),
        multiply_adds=k_iterations * tile.pixels * tile.channels * tile_k,
        main_loop=k_iterations * k_iteration,
        patch_wavefronts=k_iterations * tile.warps * warp_bytes // WAVEFRONT_BYTES,
        loads=loads,
        ring_bytes=stages * stage_bytes,
    )
