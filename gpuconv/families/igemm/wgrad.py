"""The wgrad as an implicit GEMM: an fprop with the roles exchanged. See block.cuh.

Weight (k, c, r) sums `grad_y[n, k, p] * x[n, c, r * dilation + p * stride - pad]` over n and p.
That is a convolution of x, with c for its batch and n for its channels, by the filter grad_y, where
stride and dilation have changed places. Its GEMM has a column for each (c, r, s).
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpuconv.core.axis import Axis, ceil_div
from gpuconv.core.dtypes import sum_dtype
from gpuconv.core.plan import Launch, TaggedPointer
from gpuconv.core.problem import Problem
from gpuconv.core.target import SECTOR_BYTES, Target
from gpuconv.core.tensor import Tensor
from gpuconv.core.work import Counts, Work
from gpuconv.families.common.geometry import index_for
from gpuconv.families.common.index import Index
from gpuconv.families.common.output import Output
from gpuconv.families.common.sm import WAVEFRONT_BYTES
from gpuconv.families.common.spec import Candidate, Step
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.igemm.gemm_candidates import LEAST_K_ITERATIONS, MOST_GEMM_K, best_fixup
from gpuconv.families.igemm.gemm_problem import Gemm, GemmProblem
from gpuconv.families.split_k.choose import best_split
from gpuconv.families.split_k.destination import room_bytes
from gpuconv.families.split_k.wgrad_reduce import Partials, reduce_us
from gpuconv.planner.cost import estimate_us

WIDE_INDEX_REGISTERS = 32  # to find a pixel in 64 bits, set so that no candidate spills
WIDE_REMAP_REGISTERS = 16  # and to remap a third axis there
MOST_CANDIDATES = 4  # of one list of tiles: each is a kernel more to compile, tune and validate


@dataclass(frozen=True)
class WgradAsFprop(Problem):
    """`x` is (C, N, H, W), `w` is grad_y as (K, N, P, Q), and `y` the result as (C/G, K, R, S)."""

    @property
    def group_inputs(self) -> int:
        """Still C/G, which is how far apart the groups lie along the outer axis of `x`."""
        return self.y.shape[0]


@dataclass(frozen=True)
class Operands:
    """x and grad_y as a GEMM reads them. Zeros may pad each group's channels."""

    x: Tensor
    grad_y: Tensor
    x_along_pixels: bool  # or else lanes copy neighbouring channels
    grad_y_along_pixels: bool
    repacks: tuple[Step, ...] = ()

    @classmethod
    def in_place(cls, problem: Problem) -> "Operands":
        x, grad_y = problem.x, problem.y
        return cls(x, grad_y, not x.is_fastest(1), not grad_y.is_fastest(1))

    def as_fprop(self, problem: Problem) -> WgradAsFprop:
        order = (1, 0, *problem.spatial_axes)
        shape = (self.x.shape[1] // problem.groups, self.grad_y.shape[1], *problem.w.shape[2:])
        return WgradAsFprop(
            x=self.x.permute(order),
            w=self.grad_y.permute(order),
            bias=None,
            residual=None,
            y=replace(problem.w.permute(order), shape=shape),
            axes=tuple(map(_fprop_axis, problem.axes)),
            groups=problem.groups,
            padding_mode=problem.padding_mode,
            activation=None,
            precision=problem.precision,
            caller_axes=order,
            conjugates=problem.conjugates,
        )


def gemm_candidates(
    gemms: Iterable[Gemm],
    operands: Operands,
    problem: Problem,
    target: Target,
    workspace: Workspace,
) -> Iterator[Candidate]:
    """The few most promising tiles, each with its best split. A Gemm's output names its run."""
    splitter = _Splitter(operands, problem, target, workspace)
    choices = filter(None, map(splitter.best_choice, gemms))
    most = 1 if target.shortlists else MOST_CANDIDATES
    for choice in sorted(choices, key=lambda choice: choice.estimated_us)[:most]:
        yield splitter.candidate(choice)


class _Choice(NamedTuple):
    gemm: Gemm
    splits: int  # 0 where the GEMM writes the gradient itself, with no fixup
    estimated_us: float


class _WgradGemm(GemmProblem):
    """A wgrad's GEMM. Its taps are the pixels of an image, too many for a mask."""

    def __init__(self, problem: Problem, target: Target, is_wide: bool) -> None:
        super().__init__(problem, target)
        self._tap_masks = self._one_tap = False
        if is_wide or self.gemm_k > MOST_GEMM_K:
            self._index = Index(64)

    def _registers(self, gemm: Gemm) -> int:
        remaps_volume = self._remaps and len(self.problem.axes) == 3
        wide = WIDE_INDEX_REGISTERS + WIDE_REMAP_REGISTERS * remaps_volume
        return super()._registers(gemm) + wide * (self._index.bits == 64)


class _Splitter:
    def __init__(
        self, operands: Operands, problem: Problem, target: Target, workspace: Workspace
    ) -> None:
        self.operands, self.problem, self.target = operands, problem, target
        self.workspace, self.fprop = workspace, operands.as_fprop(problem)
        self.is_wide = index_for(problem).bits == 64
        self.gemm_problem = _WgradGemm(self.fprop, target, self.is_wide)
        spatial = problem.spatial_axes
        self.column_axes = (0, *spatial) if operands.x_along_pixels else (*spatial, 0)
        sum_bytes = sum_dtype(problem.dtype).itemsize
        self.row_bytes = ceil_div(self.gemm_problem.pixels * sum_bytes, SECTOR_BYTES) * SECTOR_BYTES
        split_bytes = self.fprop.y.shape[1] * self.row_bytes
        self.taps = 1 if operands.x_along_pixels else math.prod(problem.w.shape[2:])
        self.sum_bytes = sum_bytes
        self.most_splits = room_bytes(problem, workspace) // split_bytes

    def best_choice(self, gemm: Gemm) -> _Choice | None:
        gemm_problem, target = self.gemm_problem, self.target
        if not (resident := gemm_problem.resident_blocks(gemm)):
            return None
        most = min(
            self.most_splits, ceil_div(gemm_problem.gemm_k, gemm.tile_k * LEAST_K_ITERATIONS)
        )
        filters, choices = self.problem.w.size // self.taps, []

        def total_us(splits: int) -> float:
            reducing_us = reduce_us(splits, filters, self.taps, self.sum_bytes, target)
            return estimate_us(gemm_problem.work(gemm, splits, resident), target) + reducing_us

        if best := best_split(
            total_us, gemm_problem.tiles(gemm), resident, range(1, most + 1), target
        ):
            choices.append(_Choice(gemm, best[1], best[0]))
        if self.fprop.y.size == self.problem.w.size and self.problem.w.dtype == self.problem.dtype:
            choices.append(_Choice(gemm, 0, estimate_us(self._work(gemm, 0, resident), target)))
            if fixup := best_fixup(gemm_problem, gemm, self._work):
                choices.append(_Choice(fixup[2], fixup[1], fixup[0]))
        return min(choices, key=lambda choice: choice.estimated_us, default=None)

    def candidate(self, choice: _Choice) -> Candidate:
        workspace, gemm, splits = self.workspace.fork(), choice.gemm, choice.splits
        work = self._work(gemm, splits, self.gemm_problem.resident_blocks(gemm))
        y, reduce, scratch = self.fprop.y, [], None
        if gemm.has_fixup:
            tiles = self.gemm_problem.tiles(gemm)
            scratch = self.gemm_problem.fixup(gemm).allocate(tiles, splits, workspace)
        if splits and not scratch:
            y, partials = self._scratch(splits, workspace)
            reduce = [partials.reduce(self.problem, self.target)]
        elif not self._stores_runs(gemm):
            gemm = gemm._replace(output=Output(True, run=1, from_registers=True))
        gemm_problem = _WgradGemm(replace(self.fprop, y=y), self.target, self.is_wide)
        step = Step.of(
            work, self.target, partial(self._launch, gemm_problem, gemm, splits, scratch)
        )
        name = gemm_problem.name(gemm, splits or 1).replace("_split_", f"_split{splits}_")
        name = name.replace("_fixup_", f"_fixup{splits}_")
        return Candidate(name, (*self.operands.repacks, step, *reduce), workspace)

    def _launch(
        self, gemm_problem: GemmProblem, gemm: Gemm, splits: int, scratch: TaggedPointer | None
    ) -> Launch:
        config, x_along_pixels = (
            gemm_problem.config(gemm, splits or 1),
            self.operands.x_along_pixels,
        )
        config = replace(
            config,
            common=replace(config.common, is_wgrad=True, outer_fastest=not x_along_pixels),
            strided_filter=True,
            channels_fastest=False,
            input_k_major=x_along_pixels,
            filter_k_major=self.operands.grad_y_along_pixels,
            is_unpadded=all(axis.padded_size == axis.input_size for axis in self.problem.axes),
            split_k=splits > 0,
        )
        return gemm_problem.launch(gemm, splits or 1, config, scratch)

    def _scratch(self, splits: int, workspace: Workspace) -> tuple[Tensor, Partials]:
        """As split_k.cuh lays it out: the first split as the GEMM's output, and all as Partials."""
        problem, y = self.problem, self.fprop.y
        dtype = sum_dtype(problem.dtype)
        scratch = workspace.allocate(dtype, (y.shape[1], splits, self.row_bytes // dtype.itemsize))
        first = Tensor.dense(scratch.pointer, dtype, y.shape, (1, *self.column_axes))
        row_bytes = splits * self.row_bytes
        channel_bytes, _, *tap_bytes = first.strides_bytes
        taps = self.taps
        group_bytes = self.fprop.group_outputs * row_bytes
        sums = replace(
            scratch,
            shape=(splits, problem.groups, problem.group_outputs, problem.gemm_k // taps, taps),
            strides_bytes=(self.row_bytes, group_bytes, row_bytes, dtype.itemsize, tap_bytes[-1]),
        )
        return replace(first, strides_bytes=(channel_bytes, row_bytes, *tap_bytes)), Partials(sums)

    def _stores_runs(self, gemm: Gemm) -> bool:
        return self.fprop.y.vector_length(self.column_axes) % gemm.output.run == 0

    def _work(self, gemm: Gemm, splits: int, resident: int) -> Work:
        work = self.gemm_problem.work(gemm, splits or 1, resident)
        if (splits and not gemm.has_fixup) or self._stores_runs(gemm):
            return work
        # Each weight takes as long as a whole line.
        scattering = Counts(
            l2_bytes=WAVEFRONT_BYTES * self.problem.w.size / self.gemm_problem.tiles(gemm)
        )
        return work._replace(edges=work.edges + scattering)


def _fprop_axis(axis: Axis) -> Axis:
    reached = (axis.output_size - 1) * axis.stride + axis.covered
    return Axis(
        axis.input_size,
        taps=axis.output_size,
        stride=axis.dilation,
        dilation=axis.stride,
        pad_before=axis.pad_before,
        pad_after=reached - axis.pad_before - axis.input_size,
    )
