"""float32 at full precision on wgmma, as six bfloat16 products. See docs/numerics.md."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuconv.core.problem import Problem
from gpuconv.core.target import WARP_THREADS, Rates, Target
from gpuconv.core.work import Counts
from gpuconv.families.common.output import has_pixel_columns
from gpuconv.families.common.shortlist import shortlist
from gpuconv.families.common.sm import WAVEFRONT_BYTES
from gpuconv.families.common.spec import Candidate, Spec
from gpuconv.families.common.tensor_cores import MMA_M, STEP_BYTES
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.hopper.tensor_maps import LINE_BYTES
from gpuconv.families.hopper.tiles import BAND_CHANNELS
from gpuconv.families.hopper.wgmma import ARCH, ARCHS, MULTIPLY_ADDS_PER_CYCLE
from gpuconv.families.igemm import mma_bf16x6, mma_wgrad
from gpuconv.families.igemm.gemm_problem import Gemm
from gpuconv.families.igemm.in_place import in_place_candidates
from gpuconv.families.igemm.mma_bf16x6 import PART_PRODUCTS, SPLIT_FLOAT_INSTRUCTIONS
from gpuconv.families.igemm.tensor_tiles import Arithmetic, Tile, vector_candidates
from gpuconv.families.igemm.whole_window import as_one_tap

KERNEL = "wgmma_bf16x6"
TILE_K, TILE_K_BYTES = 16, 64
STAGES = 5  # one is being split, so three are on their way
PARTS = 3
PART_BUFFERS = 3
SPLIT_LOGIC_INSTRUCTIONS = 3.5  # for each term, as counted in the disassembly
STEP_INSTRUCTIONS = 40  # likewise: the wgmma with their descriptors, fences and the two rings
ROW_WORDS = 4 * PARTS  # of a lane, for one step
SPLIT_REGISTERS = 20  # set so that no candidate spills


class Shape(NamedTuple):
    """A tile, by the GEMM's rows and columns."""

    rows: int
    columns: int
    shortlisted: bool = False


# Two warpgroups share the splitting of their columns. One is for few channels or few pixels.
SHAPES = (
    Shape(128, 128, shortlisted=True),
    Shape(128, 64),
    Shape(64, 128),
    Shape(64, 96, shortlisted=True),
    Shape(64, 64, shortlisted=True),
    Shape(64, 32, shortlisted=True),
)
# These fill the last wave. Two warpgroups copy so many lines only element by element.
PIXEL_SHAPES = (Shape(128, 112), Shape(128, 96, shortlisted=True))


def refusal(problem: Problem, target: Target) -> str | None:
    if target.arch not in ARCHS:
        return f"only {', '.join(ARCHS)} has its instructions, not {target.arch}"
    return mma_bf16x6.refusal(problem, target)


def candidates(
    family: str, problem: Problem, target: Target, workspace: Workspace
) -> Iterator[Candidate]:
    problem, before = as_one_tap(problem, target, workspace)
    pixel_columns = has_pixel_columns(problem)

    def listed(
        list_candidates: Callable[..., Iterator[Candidate]], *shapes: Shape
    ) -> list[Candidate]:
        short = shortlist(shapes, problem, target)
        tiles = dict(_tile(each, pixel_columns, target.rates) for each in short)
        return list(list_candidates(KERNEL, tiles, tiles.__getitem__, problem, target, workspace))

    found = listed(in_place_candidates, *SHAPES, *PIXEL_SHAPES * pixel_columns)
    return (each.between(before) for each in found or listed(vector_candidates, *SHAPES))


def wgrad_candidates(
    family: str, problem: Problem, target: Target, workspace: Workspace
) -> Iterator[Candidate]:
    return mma_wgrad.candidates_on(_wgrad_tiles, problem, target, workspace)


def _wgrad_tiles(problem: Problem, target: Target) -> tuple[str, list[tuple[Tile, Arithmetic]]]:
    return KERNEL, [_tile(each, True, target.rates) for each in shortlist(SHAPES, problem, target)]


@functools.cache
def _tile(shape: Shape, pixel_columns: bool, rates: Rates) -> tuple[Tile, Arithmetic]:
    rows, columns, _ = shape
    if pixel_columns:
        tile = Tile(columns, rows, TILE_K_BYTES, columns, MMA_M, STAGES)
    else:
        tile = Tile(rows, columns, TILE_K_BYTES, MMA_M, columns, STAGES)
    # These are of a lane in a k-iteration, which a Tile takes for two steps of mma.sync.
    threads = tile.warps * WARP_THREADS
    terms = (rows + columns) * TILE_K / threads
    fma_instructions = SPLIT_FLOAT_INSTRUCTIONS * terms + tile.accumulators
    shared_accesses = 2 + (2 + PARTS) * 2 * columns / threads
    other_instructions = SPLIT_LOGIC_INSTRUCTIONS * terms + shared_accesses + STEP_INSTRUCTIONS
    return tile, Arithmetic(
        step_instructions=round((fma_instructions + other_instructions) / tile.steps),
        multiply_adds_per_cycle=MULTIPLY_ADDS_PER_CYCLE / PART_PRODUCTS,
        step_fma_cycles=fma_instructions * WARP_THREADS / rates.float32 / tile.steps,
        amend=_on_warpgroups,
    )


def _on_warpgroups(gemm: Gemm) -> Gemm:
    rows = gemm.threads // WARP_THREADS * MMA_M
    columns = gemm.pixels + gemm.channels - rows
    # A stage is written and read once. So are the columns' parts, and then read for each product.
    shared_bytes = 2 * (rows + columns) * TILE_K_BYTES
    shared_bytes += (PARTS + PART_PRODUCTS * rows // BAND_CHANNELS) * columns * STEP_BYTES
    return gemm._replace(
        arch=ARCH,
        shared_bytes=gemm.shared_bytes + PART_BUFFERS * columns * LINE_BYTES,
        fragment_registers=gemm.accumulator_registers + 2 * ROW_WORDS + SPLIT_REGISTERS,
        iteration=gemm.iteration._replace(
            mma_cycles=0,
            wgmma_cycles=gemm.iteration.mma_cycles,
            wavefronts=shared_bytes / WAVEFRONT_BYTES,
            prefetches=1 / (STAGES - 2) - 1 / (STAGES - 1),  # beyond those of pipeline.cuh
        ),
    )


SPEC = Spec(
    f"{KERNEL}.cu",
    candidates,
    applies=mma_bf16x6.SPEC.applies,
    refusal=refusal,
    least_per_term=lambda *_: Counts(wgmma_cycles=PART_PRODUCTS / MULTIPLY_ADDS_PER_CYCLE),
)
WGRAD_SPEC = mma_wgrad.spec_of(SPEC, wgrad_candidates)
