"""How a warpgroup's results leave, slab by slab. See slab.cuh and the two *_output.cuh."""

import functools
from typing import NamedTuple, Self

from gpuconv.core.axis import ceil_div
from gpuconv.core.plan import TensorMap
from gpuconv.core.problem import Problem
from gpuconv.core.target import WARP_THREADS, WARPGROUP_THREADS
from gpuconv.core.tensor import VECTOR_BYTES
from gpuconv.core.work import Counts
from gpuconv.families.common.config import Config
from gpuconv.families.common.geometry import index_for
from gpuconv.families.common.launch import UnusedTensorMap
from gpuconv.families.common.output import choose_output
from gpuconv.families.common.sm import WAVEFRONT_BYTES, lines_touched
from gpuconv.families.hopper.plane_panels import ITEM_BYTES, planes_map
from gpuconv.families.hopper.tensor_maps import output_map
from gpuconv.families.hopper.tiles import BAND_CHANNELS, STAGING_BYTES

BUFFERS = 2
RESIDUAL_BUFFERS = 4  # so that TMA asks for a slab's residual three slabs before it is added
WARPS = WARPGROUP_THREADS // WARP_THREADS
SLAB_INSTRUCTIONS = 16  # of a warp: the barrier, the fence and the copies, or the loop


class SlabsConfig(Config):
    staging_bytes: int
    staging_buffers: int
    tma_stores: bool
    store_pixels: int
    pixel_columns: bool
    output_run: int
    any_output_run: bool


class Slabs(NamedTuple):
    problem: Problem
    by_tma: bool  # or else by the threads
    pixel_columns: bool  # whether a line of the output holds pixels rather than channels
    run: int  # the neighbours that a thread stores at once

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """For tiles of consecutive pixels."""
        vector = VECTOR_BYTES // problem.y.dtype.itemsize
        if all(output_map(each, problem, 1) for each in (problem.y, problem.residual) if each):
            return cls(problem, by_tma=True, pixel_columns=False, run=vector)
        output = choose_output(problem, runs=(vector, vector // 2, vector // 4))
        return cls(problem, by_tma=False, pixel_columns=output.pixel_columns, run=output.run)

    @classmethod
    def of_planes(cls, problem: Problem) -> Self:
        """For tiles of whole panels. See plane_panels.py."""
        return cls(problem, by_tma=True, pixel_columns=True, run=VECTOR_BYTES // ITEM_BYTES)

    def for_channels(self, tile_channels: int) -> Self:
        """TMA would write all of a band that overhangs its tile."""
        return self._replace(by_tma=False) if tile_channels % BAND_CHANNELS else self

    @property
    def buffers(self) -> int:
        can_halve_slabs = self.by_tma and not self.pixel_columns  # a panel cannot be cut
        return RESIDUAL_BUFFERS if can_halve_slabs and self.problem.residual else BUFFERS

    def pixels(self, tile_pixels: int) -> int:
        """Of a slab. TMA always stores a whole one, so then they divide the tile."""
        most = STAGING_BYTES // (self.buffers * BAND_CHANNELS * self.problem.y.dtype.itemsize)
        if not self.by_tma:
            # A thread's short runs are each of another pixel, and too many 64-bit places spill.
            is_short = not self.pixel_columns and self.run * self.problem.y.dtype.itemsize <= 4
            return most // 2 if is_short and index_for(self.problem).bits == 64 else most
        return next(pixels for pixels in range(most, 0, -8) if tile_pixels % pixels == 0)

    @property
    def varies_with_size(self) -> bool:
        """Whether one kernel should take every run. A residual leaves too few registers."""
        return self.pixel_columns and not (self.by_tma or self.problem.residual)

    def config(self, tile_pixels: int, takes_any_run: bool = False) -> SlabsConfig:
        vector = VECTOR_BYTES // self.problem.y.dtype.itemsize
        return SlabsConfig(
            staging_bytes=STAGING_BYTES,
            staging_buffers=self.buffers,
            tma_stores=self.by_tma,
            store_pixels=self.pixels(tile_pixels),
            pixel_columns=self.pixel_columns,
            output_run=vector if takes_any_run else self.run,
            any_output_run=takes_any_run,
        )

    def maps(self, tile_pixels: int) -> list[TensorMap | UnusedTensorMap]:
        """Of the output and of the residual."""
        problem, pixels = self.problem, self.pixels(tile_pixels)
        used = (each if self.by_tma else None for each in (problem.y, problem.residual))
        if self.pixel_columns:
            maps = (each and planes_map(each, problem.groups) for each in used)
        else:
            maps = (each and output_map(each, problem, pixels) for each in used)
        return [each or UnusedTensorMap() for each in maps]

    def counts(self, tile_pixels: int, tile_channels: int, stored_share: float = 1) -> Counts:
        """Of one tile, of whose pixels `stored_share` exist."""
        problem = self.problem
        item_bytes, operands = problem.y.dtype.itemsize, 2 if problem.residual else 1
        stores = self.by_tma, self.pixel_columns, self.run
        slab = _Slab(self.pixels(tile_pixels), item_bytes, operands, *stores)
        moved_bytes = operands * tile_pixels * tile_channels * item_bytes
        return _tile_counts(slab, tile_pixels, tile_channels, problem.bias is not None) + Counts(
            l2_bytes=moved_bytes * stored_share * min(1, problem.group_outputs / tile_channels)
        )


class _Slab(NamedTuple):
    pixels: int
    item_bytes: int
    operands: int  # the output, and the residual if there is one
    by_tma: bool
    pixel_columns: bool
    run: int


@functools.cache
def _tile_counts(slab: _Slab, tile_pixels: int, tile_channels: int, has_bias: bool) -> Counts:
    """All but the traffic to L2."""
    outputs = tile_pixels * tile_channels
    slabs = ceil_div(tile_pixels, slab.pixels) * ceil_div(tile_channels, BAND_CHANNELS)
    wavefronts = slab.operands * outputs * slab.item_bytes / WAVEFRONT_BYTES
    # For each sum: rounding and staging it, the bias, and fetching, widening and adding.
    instructions = 1 + has_bias + 2 * (slab.operands - 1)
    counts = Counts(
        instructions=outputs * instructions / WARP_THREADS + slabs * WARPS * SLAB_INSTRUCTIONS,
        wavefronts=wavefronts,
    )
    return counts + (
        Counts(wavefronts=wavefronts) if slab.by_tma else slabs * WARPS * _copies(slab)
    )


def _copies(slab: _Slab) -> Counts:
    """Of one warp, for one slab. A residual is prefetched, loaded and staged."""
    run_bytes = slab.run * slab.item_bytes
    runs = slab.pixels * BAND_CHANNELS / (slab.run * WARPGROUP_THREADS)
    columns = slab.pixels if slab.pixel_columns else BAND_CHANNELS
    row_runs = ceil_div(columns, WARP_THREADS * slab.run)
    pixels = row_runs if slab.pixel_columns else runs / row_runs
    passes = 3 if slab.operands == 2 else 1
    staged = ceil_div(WARP_THREADS * run_bytes, WAVEFRONT_BYTES)
    # Shorter runs than vectors begin anywhere in a cache line.
    stored = staged if run_bytes == VECTOR_BYTES else lines_touched(WARP_THREADS, run_bytes)
    return Counts(
        instructions=slab.operands * runs,
        accesses=passes * runs,
        addresses=passes * pixels,
        wavefronts=slab.operands * runs * (staged + stored),
    )
