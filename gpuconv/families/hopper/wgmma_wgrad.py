"""The weight gradient on Hopper, through TMA and wgmma."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from gpuconv.core.axis import Axis, ceil_div
from gpuconv.core.dtypes import FLOAT32
from gpuconv.core.plan import Capacity, Column, Launch
from gpuconv.core.problem import Problem
from gpuconv.core.target import WARP_THREADS, Target
from gpuconv.core.tensor import VECTOR_BYTES, Tensor
from gpuconv.core.work import Counts, Work
from gpuconv.families.common.config import ELEMENT_TYPES, Config, Macro
from gpuconv.families.common.geometry import (
    OVERRUN,
    CommonConfig,
    GeometryStruct,
    StridesStruct,
    index_for,
)
from gpuconv.families.common.index import Divisor
from gpuconv.families.common.launch import make_launch
from gpuconv.families.common.shortlist import shortlist
from gpuconv.families.common.sm import WAVEFRONT_BYTES
from gpuconv.families.common.spec import Candidate, Spec, Step
from gpuconv.families.common.structs import Struct
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.hopper import wgmma
from gpuconv.families.hopper.clusters import (
    SPLIT_RUN,
    resident_blocks,
    split_counts,
)
from gpuconv.families.hopper.plane_panels import (
    PlanePanelsStruct,
    are_planar,
    padded_pixels,
    planes_map,
)
from gpuconv.families.hopper.slabs import Slabs, SlabsConfig
from gpuconv.families.hopper.tensor_maps import LINE_BYTES, broken_limit, input_map, make_readable
from gpuconv.families.hopper.tiles import BAND_CHANNELS, Tile
from gpuconv.families.split_k.choose import best_split
from gpuconv.families.split_k.destination import Destination, room_bytes
from gpuconv.families.split_k.wgrad_reduce import reduce_us
from gpuconv.planner.cost import estimate_us

SOURCE = "wgmma_wgrad.cu"
ITEM_BYTES = 2
TILE_K = LINE_BYTES // ITEM_BYTES  # pixels
PANEL_CHANNELS = BAND_CHANNELS
GROUP_MULTIPLE = VECTOR_BYTES // ITEM_BYTES  # TMA starts on a vector
MOST_ACCUMULATORS_BESIDE_SHORT_RUNS = 128  # of a thread, set so that ptxas reports no spill
MOST_CANDIDATES = 5  # each is a kernel more to compile, tune and validate


# A tile's pixels are the GEMM's columns (c, r, s), of which nine taps make multiples of 192.
TILES = (
    Tile(192, 256, ping_pong=False),
    Tile(256, 128, ping_pong=False, shortlisted=True),
    Tile(192, 128, ping_pong=False, shortlisted=True),
    Tile(128, 128, ping_pong=False),
    Tile(192, 64, ping_pong=False, shortlisted=True),
    Tile(128, 64, ping_pong=False, shortlisted=True),
    Tile(64, 64, ping_pong=False, shortlisted=True),
    # For fewer pixels, where a second launch would take as long as the first.
    Tile(128, 64, ping_pong=False, splits=3),
    Tile(64, 64, ping_pong=False, splits=4, shortlisted=True),
    Tile(64, 64, ping_pong=False, splits=8, shortlisted=True),
)


def refusal(problem: Problem, target: Target) -> str | None:
    if reason := wgmma.refusal(problem, target):
        return reason
    if problem.dtype.itemsize != ITEM_BYTES:
        return "wgmma transposes only 16-bit operands, as a weight gradient from TMA needs"
    if problem.y.size == 0:
        return "TMA takes no empty gradient"
    if (
        problem.groups > 1
        and math.gcd(problem.group_inputs, problem.group_outputs) % GROUP_MULTIPLE
    ):
        return (
            f"it takes groups whose channels are multiples of {GROUP_MULTIPLE}, not "
            f"{problem.group_inputs} and {problem.group_outputs}"
        )
    return broken_limit(_reading_grad_y(problem))


def candidates(
    family: str, problem: Problem, target: Target, workspace: Workspace
) -> Iterator[Candidate]:
    problem = problem.without_skipped_inputs()
    is_planar = are_planar(problem)
    readable = partial(make_readable, keeps_input=is_planar, keeps_filter=True)
    x, x_copies = readable(_reading(problem.x, problem.axes, problem), target, workspace)
    grad_y, grad_y_copies = readable(_reading_grad_y(problem), target, workspace)
    gemm = _WgradGemm(problem, x, grad_y, is_planar, target, workspace)
    choices = filter(None, (gemm.best_choice(tile) for tile in shortlist(TILES, problem, target)))
    most = 1 if target.shortlists else MOST_CANDIDATES
    for choice in sorted(choices, key=lambda choice: choice.estimated_us)[:most]:
        yield gemm.candidate(choice).between((*x_copies, *grad_y_copies))


SPEC = Spec(SOURCE, candidates, "grad_weight", wgmma.applies, refusal, wgmma.least_per_term)


def _reading(operand: Tensor, axes: tuple[Axis, ...], problem: Problem) -> Problem:
    """A problem of one group with the operand for its input, as tensor_maps.py takes it."""
    w = replace(problem.w, shape=(1, operand.shape[1], *(axis.taps for axis in axes)))
    return replace(problem, x=operand, w=w, axes=axes, groups=1)


def _reading_grad_y(problem: Problem) -> Problem:
    return _reading(problem.y, tuple(Axis(size, 1, 1, 1) for size in problem.y.shape[2:]), problem)


class WgmmaWgradConfig(Config):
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
    planar: bool
    x_im2col: bool
    grad_im2col: bool
    slabs: SlabsConfig


class ScheduleStruct(Struct):
    channel_tiles: Divisor
    column_tiles: Divisor
    taps: Divisor
    planes: PlanePanelsStruct
    panels: int
    split_k_iterations: int
    longer_splits: int
    split_stride: int


class _Choice(NamedTuple):
    tile: Tile
    partials: int  # in scratch, for each weight; 0 where the GEMM writes the gradient itself
    estimated_us: float


class _WgradGemm:
    """A wgrad, with the problems that read its x and its grad_y through tensor maps."""

    def __init__(
        self,
        problem: Problem,
        x: Problem,
        grad_y: Problem,
        is_planar: bool,
        target: Target,
        workspace: Workspace,
    ) -> None:
        self.problem, self.x, self.grad_y = problem, x, grad_y
        self.target, self.workspace = target, workspace
        self.taps = problem.gemm_k // problem.group_inputs
        self.panels = self.taps * ceil_div(problem.group_inputs, PANEL_CHANNELS)
        self.is_planar = is_planar
        self.pixels = padded_pixels(problem) if is_planar else problem.pixels
        self.k_iterations = ceil_div(self.pixels, TILE_K)
        self.most_partials = room_bytes(problem, workspace) // (problem.w.size * FLOAT32.itemsize)
        order = (0, *problem.spatial_axes, 1)
        exchanged = (1, 0, *problem.spatial_axes)
        self._writing = cache(lambda weights: replace(problem, y=weights.permute(exchanged)))
        self.sums = Tensor.dense(problem.w.pointer, FLOAT32, problem.w.shape, order)

    def best_choice(self, tile: Tile) -> _Choice | None:
        target, blocks = self.target, self._blocks(tile)
        most = self.k_iterations // tile.splits
        resident = resident_blocks(tile.splits, target)
        if not (most and resident):
            return None
        if tile.splits > 1 and blocks > resident:
            return None
        choices = []
        if not self._spills(tile, self.problem.w):
            work = self._work(tile, 0, self._epilogue(tile, self.problem.w))
            choices.append(_Choice(tile, 0, estimate_us(work, target)))
        filters, to_scratch = self.problem.w.size // self.taps, self._epilogue(tile, self.sums)

        def total_us(partials: int) -> float:
            reducing_us = reduce_us(partials, filters, self.taps, FLOAT32.itemsize, target)
            return estimate_us(self._work(tile, partials, to_scratch), target) + reducing_us

        most = 0 if self._spills(tile, self.sums) else min(most, self.most_partials)
        filling = blocks * target.sm_count / resident
        if best := best_split(total_us, filling, 1, range(1, most + 1), target):
            choices.append(_Choice(tile, best[1], best[0]))
        return min(choices, key=lambda choice: choice.estimated_us, default=None)

    def candidate(self, choice: _Choice) -> Candidate:
        (tile, partials, _), workspace = choice, self.workspace.fork()
        destination = Destination(self.problem)
        if partials:
            destination = Destination.channels_last(self.problem, partials, self.target, workspace)
        work = self._work(tile, partials, self._epilogue(tile, destination.problem.w))
        step = Step.of(work, self.target, partial(self._launch, tile, partials, destination))
        name = self._name(tile, partials).replace("_partials_", f"_partials{partials}_")
        return Candidate(name, (step, *destination.reduce), workspace)

    def _name(self, tile: Tile, partials: int) -> str:
        kind = "wgmma_wgrad" + "_planar" * self.is_planar + "_partials" * bool(partials)
        return f"{kind}_{tile.name}x{TILE_K}_{self.problem.dtype_name}"

    def _spills(self, tile: Tile, weights: Tensor) -> bool:
        """The addresses of short runs crowd out the largest tile's accumulators."""
        is_full = tile.thread_accumulators > MOST_ACCUMULATORS_BESIDE_SHORT_RUNS
        return is_full and self._slabs(tile, weights).run * weights.dtype.itemsize < VECTOR_BYTES

    def _channel_tiles(self, tile: Tile) -> int:
        return ceil_div(self.problem.group_outputs, tile.channels)

    def _column_tiles(self, tile: Tile) -> int:
        return ceil_div(self.panels * PANEL_CHANNELS, tile.pixels)

    def _blocks(self, tile: Tile) -> int:
        """That sum every weight once."""
        tiles = self.problem.groups * self._channel_tiles(tile) * self._column_tiles(tile)
        return tiles * tile.splits

    def _split_k_iterations(self, tile: Tile, partials: int) -> int:
        return ceil_div(self.k_iterations, tile.splits * (partials or 1))

    def _work(self, tile: Tile, partials: int, epilogue: Counts) -> Work:
        problem = self.problem
        blocks, k_iterations = (
            self._blocks(tile) * (partials or 1),
            self._split_k_iterations(tile, partials),
        )
        columns = tile.pixels * (wgmma.IM2COL_COST if self.taps > 1 else 1)
        rows = min(tile.channels, problem.y.shape[1])
        read_lines = tile.channels // BAND_CHANNELS * (BAND_CHANNELS + tile.pixels)
        loop = Counts(
            wgmma_cycles=k_iterations
            * tile.pixels
            * tile.channels
            * TILE_K
            / wgmma.MULTIPLY_ADDS_PER_CYCLE,
            wavefronts=k_iterations
            * (read_lines * LINE_BYTES + tile.stage_bytes)
            / WAVEFRONT_BYTES,
            l2_bytes=k_iterations * (columns + rows) * LINE_BYTES,
        )
        start = Counts(round_trips=2)  # the tensor maps are fetched, and then the first stage
        # Partial sums count in the launch that reads them.
        dram_bytes = problem.operand_bytes - (problem.w.size_bytes if partials else 0)
        return Work(
            SOURCE, blocks, tile.threads // WARP_THREADS, 1, loop, start + epilogue, dram_bytes
        )

    def _slabs(self, tile: Tile, weights: Tensor) -> Slabs:
        """For the outputs, a weight (k, c, r, s) is channel k of the pixel (c, r, s)."""
        vector = SPLIT_RUN if tile.splits > 1 else VECTOR_BYTES // weights.dtype.itemsize
        run = math.gcd(vector, weights.vector_length([1]))
        run = 1 if tile.splits > 1 and run < SPLIT_RUN else run
        return Slabs(self._writing(weights), by_tma=False, pixel_columns=True, run=run)

    def _epilogue(self, tile: Tile, weights: Tensor) -> Counts:
        slabs, inputs = self._slabs(tile, weights), self.problem.group_inputs
        if tile.splits > 1:
            counts = split_counts(slabs, tile)
        else:
            counts = slabs.counts(tile.pixels, tile.channels, min(1, inputs / PANEL_CHANNELS))
        if weights.contiguous_run([1]) == inputs:
            return counts
        # Each weight takes as long as a whole line.
        return counts + Counts(l2_bytes=WAVEFRONT_BYTES * weights.size / self._blocks(tile))

    def _launch(self, tile: Tile, partials: int, destination: Destination) -> Launch:
        problem, target, weights = self.problem, self.target, destination.problem.w
        x_map, grad_y_map = (
            (self.is_planar and planes_map(each.x)) or input_map(each, TILE_K)
            for each in (self.x, self.grad_y)
        )
        index, slabs = index_for(problem, also=self.pixels + OVERRUN), self._slabs(tile, weights)
        geometry = replace(GeometryStruct.of(problem, index), y=StridesStruct.of(slabs.problem.y))
        shortest, longer_splits = divmod(self.k_iterations, tile.splits * (partials or 1))
        schedule = ScheduleStruct(
            channel_tiles=index.divisor(self._channel_tiles(tile)),
            column_tiles=index.divisor(self._column_tiles(tile)),
            taps=index.divisor(self.taps),
            planes=PlanePanelsStruct.of(problem, index),
            panels=self.panels,
            split_k_iterations=shortest,
            longer_splits=longer_splits,
            split_stride=destination.split_stride,
        )
        common = CommonConfig.of(problem, index)
        config = WgmmaWgradConfig(
            common=replace(common, output_element=ELEMENT_TYPES[weights.dtype]),
            tile_pixels=tile.pixels,
            tile_channels=tile.channels,
            ping_pong=False,
            splits=tile.splits,
            cluster_dims=tile.cluster_dims,
            threads=tile.threads,
            stages=tile.stages(target),
            stage_bytes=tile.stage_bytes,
            shared_bytes=tile.shared_bytes(target),
            planar=self.is_planar,
            x_im2col=isinstance(x_map.copy, Column),
            grad_im2col=isinstance(grad_y_map.copy, Column),
            slabs=slabs.config(tile.pixels),
        )
        k_iterations = self._split_k_iterations(tile, partials)
        return make_launch(
            SOURCE,
            self._name(tile, partials),
            wgmma.ARCH,
            config,
            grid=(self._blocks(tile), partials or 1, 1),
            threads=tile.threads,
            shared_bytes=tile.shared_bytes(target),
            arguments=(x_map, grad_y_map, weights.pointer, geometry, schedule),
            capacity=Capacity(
                multiply_adds=tile.pixels * tile.channels * TILE_K * k_iterations,
                bytes_in_flight=min(k_iterations, tile.stages(target) - 1) * tile.stage_bytes,
            ),
        )
