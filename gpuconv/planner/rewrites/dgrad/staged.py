"""The phases go to scratch, and one launch interleaves them and adds the padding back.

Phases with equally many taps are one GEMM there, as more output channels. So any stride takes at
most two launches along each axis, and all stores fill their sectors.

An axis may also be unfolded: all its taps become output channels, and the last launch adds up the
windows that overlap (col2im). The GEMM then multiplies no padding along it, and is wider.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from gpuconv.core.axis import ceil_div
from gpuconv.core.dtypes import DType, sum_dtype
from gpuconv.core.problem import Problem
from gpuconv.core.target import SECTOR_BYTES, Target
from gpuconv.core.tensor import VECTOR_BYTES, Tensor, channels_last_order
from gpuconv.families.common.phases import (
    Part,
    PhaseSet,
    crossed,
    merged_phases,
    unfolded_taps,
    with_cells,
)
from gpuconv.families.common.spec import Candidate
from gpuconv.families.common.workspace import SCRATCH_ALLOWANCE_BYTES, Workspace
from gpuconv.families.direct.direct_dgrad import has_many_images
from gpuconv.families.layout import interleave
from gpuconv.planner.family import Family
from gpuconv.planner.rewrites.dgrad import phase_convolutions
from gpuconv.planner.rewrites.dgrad.unfolding import RemappedPart, TapsFastestPart

MOST_PIECES, MOST_UNFOLDED_PIECES = 4, 16  # of the result; each takes as long to plan as the whole
SPARE_BYTES = SCRATCH_ALLOWANCE_BYTES // 2
# Rows of the scratch that strips may cut. They are whole sectors, which adds under 7% to them.
WIDE_ROW_BYTES = 16 * SECTOR_BYTES


@dataclass(frozen=True)
class Staging:
    problem: Problem
    dtype: DType  # of the scratch
    unfolded: tuple[int, ...] = ()  # of `problem.axes`
    start_bytes: int = 0  # of the scratch, in the workspace
    remapped: Problem | None = None  # the forward problem under a padding mode that this stands for

    @classmethod
    def of(cls, problem: Problem, keeps_sums: bool, unfolded: tuple[int, ...] = ()) -> Self | None:
        # A 16-bit result is rounded once, so what is added after the GEMMs needs their sums.
        adds = problem.padding_mode != "zeros" or problem.residual or unfolded
        dtype = sum_dtype(problem.dtype) if adds else problem.dtype
        can_write = dtype == problem.dtype or keeps_sums
        return cls(problem, dtype, unfolded) if can_write and not has_many_images(problem) else None

    @cached_property
    def phase_sets(self) -> list[list[PhaseSet]]:
        """The phase sets of each axis."""
        problem, remaps = self.problem, self.problem.padding_mode != "zeros"
        *others, last = (
            unfolded_taps(a)
            if at in self.unfolded
            else merged_phases(
                a, range(-a.pad_before * remaps, a.input_size + a.pad_after * remaps)
            )
            for at, a in enumerate(problem.axes)
        )
        if self._is_planar:
            # A channel's pixels are one row of the GEMM, in whole vectors.
            rows = problem.x.shape[0] * math.prod(len(along[0].cells) for along in others)
            multiple = self._vector // math.gcd(self._vector, rows)
            if len(last[0].cells) * self.dtype.itemsize >= WIDE_ROW_BYTES:
                multiple = SECTOR_BYTES // self.dtype.itemsize
            last = with_cells(last, ceil_div(len(last[0].cells), multiple) * multiple)
        return [*others, last]

    @cached_property
    def scratch(self) -> Tensor:
        problem, (batch, channels, *_) = self.problem, self.problem.x.shape
        channels *= math.prod(along[-1].phases.stop for along in self.phase_sets)
        shape = (batch, channels, *(len(along[0].cells) for along in self.phase_sets))
        order = (
            (1, 0, *problem.spatial_axes) if self._is_planar else channels_last_order(len(shape))
        )
        return Workspace(self.start_bytes).allocate(self.dtype, shape, order)

    @cached_property
    def parts(self) -> list[Part]:
        parts, first = [], 0
        make = partial(RemappedPart, asked=self.remapped) if self.remapped else Part
        make = TapsFastestPart if self._has_taps_fastest else make
        for phase_sets in crossed(self.phase_sets):
            channels = self.problem.x.shape[1] * math.prod(
                len(phase_set.phases) for phase_set in phase_sets
            )
            parts.append(make(phase_sets, self.scratch.take(1, range(first, first + channels))))
            first += channels
        return parts

    @property
    def part_count(self) -> int:
        return math.prod(map(len, self.phase_sets))

    @cached_property
    def pieces(self) -> int:
        """Into how many the result must be cut, for the scratch and a copy of `y` to fit."""
        problem = self.problem
        copied_bytes = 0 if problem.y.is_channels_last else problem.y.size_bytes
        room_bytes = problem.x.size_bytes + problem.y.size_bytes + SPARE_BYTES
        if self._cuts_channels:
            return ceil_div(self.scratch.size_bytes, room_bytes - copied_bytes)
        return ceil_div(self.scratch.size_bytes + copied_bytes, room_bytes)

    @property
    def fits(self) -> bool:
        return self.pieces <= min(len(self._units), self._most_pieces)

    def candidates(
        self, family: Family, target: Target, workspace: Workspace
    ) -> Iterator[Candidate]:
        units = self._units
        size = ceil_div(len(units), min(self.pieces, self._most_pieces))
        if self._cuts_channels and VECTOR_BYTES < size < len(units):
            size -= size % (VECTOR_BYTES // self.problem.dtype.itemsize)  # so that all stay aligned
        whole = replace(self, start_bytes=workspace.size_bytes) if workspace.size_bytes else self
        pieces = [whole]
        if size < len(units):
            cut = whole._of_channels if self._cuts_channels else whole._of_samples
            pieces = [cut(units[first : first + size]) for first in units[::size]]
        listed = [{each.name: each for each in p._at_once(family, target)} for p in pieces]
        for name in listed[0]:
            if all(name in each for each in listed):
                yield phase_convolutions.in_sequence(
                    f"{name}_{self._suffix}", [each[name] for each in listed]
                )

    @property
    def _suffix(self) -> str:
        letters = "dhw"[-len(self.problem.axes) :]
        return (
            "col2im_" + "".join(letters[at] for at in self.unfolded) if self.unfolded else "staged"
        )

    @property
    def _vector(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def _is_planar(self) -> bool:
        """Unrounded sums are stored in whole vectors only."""
        has_runs = self.dtype == self.problem.dtype or self.problem.group_inputs % self._vector == 0
        return not (self.problem.x.is_channels_last and has_runs)

    @property
    def _has_taps_fastest(self) -> bool:
        """Whether a filter that outweighs `y` is a matrix as it lies, and so needs no repack."""
        problem, w = self.problem, self.problem.w
        unfolds_all = all(
            at in self.unfolded or axis.taps == axis.stride == 1
            for at, axis in enumerate(problem.axes)
        )
        is_matrix = w.contiguous_run(range(1, len(w.shape))) == problem.gemm_k
        is_plain = self._is_planar and not (problem.x.is_channels_last or self.remapped)
        return (
            self._cuts_channels
            and w.size > problem.y.size
            and unfolds_all
            and is_matrix
            and is_plain
        )

    @property
    def _most_pieces(self) -> int:
        return MOST_UNFOLDED_PIECES if self.unfolded else MOST_PIECES

    @property
    def _cuts_channels(self) -> bool:
        """Every piece of the batch reads all of `w`, and every piece of the channels all of `y`."""
        problem = self.problem
        is_better = problem.w.size > problem.y.size or (
            problem.x.shape[0] < min(problem.x.shape[1], MOST_UNFOLDED_PIECES)
            and problem.y.size < problem.x.size
        )
        return bool(self.unfolded) and problem.groups == 1 and is_better

    @property
    def _units(self) -> range:
        return range(self.problem.x.shape[self._cuts_channels])

    def _of_channels(self, channels: range) -> "Staging":
        problem = self.problem
        problem = replace(
            problem,
            x=problem.x.take(1, channels),
            w=problem.w.take(1, channels),
            bias=problem.bias and problem.bias.take(0, channels),
            residual=problem.residual and problem.residual.take(1, channels),
        )
        return replace(self, problem=problem)

    def _of_samples(self, samples: range) -> "Staging":
        problem = self.problem
        problem = replace(
            problem,
            x=problem.x.take(0, samples),
            y=problem.y.take(0, samples),
            residual=problem.residual and problem.residual.take(0, samples),
        )
        return replace(self, problem=problem)

    def _at_once(self, family: Family, target: Target) -> Iterator[Candidate]:
        problem, parts = self.problem, self.parts
        is_rounded = self.dtype != sum_dtype(problem.dtype)
        applies_epilogue = is_rounded and bool(problem.bias or problem.activation)
        if applies_epilogue:
            parts = [replace(p, bias=problem.bias, activation=problem.activation) for p in parts]
        # In scratch a group's channels run by phase, so with taps fastest each channel is a group.
        grouped = replace(problem, groups=problem.x.shape[1]) if self._has_taps_fastest else problem
        after = interleave.assemble(
            grouped, target, self.scratch, self.phase_sets, applies_epilogue
        )
        workspace = Workspace(self.scratch.pointer.offset_bytes + self.scratch.size_bytes)
        for each in phase_convolutions.candidates(family, problem, parts, target, workspace):
            yield each.between((), [after])
