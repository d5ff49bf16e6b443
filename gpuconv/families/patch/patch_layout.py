"""Ways to cut the output into strips, and to lay a tile's patch out. See patch_layout.cuh."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gpuconv.core.axis import Axis, ceil_div
from gpuconv.core.problem import Problem
from gpuconv.core.target import SECTOR_BYTES
from gpuconv.core.tensor import VECTOR_BYTES
from gpuconv.families.common.output import has_pixel_columns
from gpuconv.families.common.sm import BANK_VECTORS, WAVEFRONT_BYTES

WIDTHS = (16, 32, 64, 128)  # of a strip, at most
MOST_WHOLE_WIDTH = 256  # of one more strip for an NCHW output, which cuts few rows
MATRIX_ROWS = BANK_VECTORS  # of an ldmatrix, each a slot of 16 bytes


@dataclass(frozen=True)
class StripAxis:
    outputs: int
    inputs: int
    phases: int
    step_bytes: int
    phase_bytes: int


@dataclass(frozen=True)
class Strips:
    axes: tuple[StripAxis, StripAxis]
    image_bytes: int
    plane_bytes: int
    pixels: int  # of one strip
    count: int
    tiles: int  # of all strips
    elements: float  # of a patch, on average
    conflicts: float  # the wavefronts of reading it, over the ideal

    @property
    def width(self) -> int:
        return self.axes[-1].outputs


@dataclass(frozen=True)
class _Cut:
    """Strips of one width, and the most that a tile spans in them."""

    rows: Axis
    columns: Axis
    images: int
    width: int
    tile_pixels: int

    @property
    def pixels(self) -> int:
        return self.images * self.rows.output_size * self.width

    @property
    def inputs(self) -> tuple[int, int]:
        return (
            (self.rows.output_size - 1) * self.rows.stride + self.rows.covered,
            (self.width - 1) * self.columns.stride + self.columns.covered,
        )

    def crossings(self, stretch: int) -> int:
        """How often a tile can pass from one stretch of that many pixels to the next."""
        latest_start = stretch - math.gcd(self.tile_pixels, stretch)
        return min((latest_start + self.tile_pixels - 1) // stretch, self.pixels // stretch - 1)

    def span(self, row_bytes: int, image_bytes: int) -> int:
        """From the start of a tile's first row of outputs to the start of its last."""
        between_images = image_bytes - self.rows.output_size * row_bytes
        images = self.crossings(self.rows.output_size * self.width)
        return self.crossings(self.width) * row_bytes + images * max(between_images, 0)

    def strips(
        self,
        axes: tuple[StripAxis, StripAxis],
        image_bytes: int,
        plane_bytes: int,
        conflicts: float,
    ) -> Strips:
        count = ceil_div(self.columns.output_size, self.width)
        tiles = ceil_div(self.pixels, self.tile_pixels)
        rows = self.images * self.inputs[0] / tiles + self.rows.covered - 1
        elements = min(rows, self.images * self.inputs[0]) * self.inputs[1]
        return Strips(
            axes, image_bytes, plane_bytes, self.pixels, count, count * tiles, elements, conflicts
        )


def vector_strips(problem: Problem, tile_pixels: int, is_copied: bool) -> Iterator[Strips]:
    """For slots of 16 bytes, which ldmatrix reads. `is_copied` if cp.async fills them."""
    for cut in _cuts(problem, tile_pixels):
        cells = cut.width + (cut.columns.covered - 1) // cut.columns.stride
        if cut.width % MATRIX_ROWS:
            # A matrix may run on in the next row. This pitch keeps its slots on different banks.
            yield _phased(cut, _at_least(cells, cut.width, MATRIX_ROWS), is_copied)
        yield _phased(cut, cells, is_copied)


def element_strips(problem: Problem, tile_pixels: int) -> Iterator[Strips]:
    """For slots of one element. A load's lanes read two rows at most, half the banks apart."""
    item_bytes, banks_bytes = problem.dtype.itemsize, WAVEFRONT_BYTES
    for cut in _cuts(problem, tile_pixels):
        rows, columns = cut.inputs
        apart_bytes = banks_bytes // 2 + cut.columns.covered // 2 * item_bytes
        row_bytes = _at_least(columns * item_bytes, apart_bytes, banks_bytes)
        last_row_bytes = (cut.rows.covered - 1) * row_bytes
        span_bytes = cut.span(cut.rows.stride * row_bytes, rows * row_bytes)
        plane_bytes = span_bytes + last_row_bytes + row_bytes
        axes = (
            StripAxis(cut.rows.output_size, rows, 1, row_bytes, 0),
            StripAxis(cut.width, columns, 1, item_bytes, 0),
        )
        plane_bytes = _at_least(plane_bytes, last_row_bytes + apart_bytes, banks_bytes)
        yield cut.strips(axes, rows * row_bytes, plane_bytes, conflicts=1)


def _cuts(problem: Problem, tile_pixels: int) -> Iterator[_Cut]:
    rows, columns = problem.axes[-2:]
    whole = columns.output_size
    even_widths = (ceil_div(whole, ceil_div(whole, width)) for width in WIDTHS)
    if has_pixel_columns(problem):
        # Two strips should not write one sector.
        multiple = max(MATRIX_ROWS, SECTOR_BYTES // problem.y.dtype.itemsize)
        extra_width = min(whole, MOST_WHOLE_WIDTH)
    else:
        multiple = extra_width = MATRIX_ROWS
    widths = {min(_at_least(width, 0, multiple), whole) for width in (*even_widths, extra_width)}
    if rows.output_size * WIDTHS[-1] < 2 * tile_pixels:
        widths.add(min(whole, tile_pixels))
    for width in sorted(widths, reverse=True):
        yield _Cut(rows, columns, problem.pixels // (rows.output_size * whole), width, tile_pixels)


def _phased(cut: _Cut, pitch: int, is_copied: bool) -> Strips:
    """Counted in slots. A cell holds one element of each phase, and an output has one cell."""
    rows, columns = cut.rows, cut.columns
    halo_rows = (rows.covered - 1) // rows.stride
    runs_on = (pitch - cut.width) % MATRIX_ROWS == 0
    image = (rows.output_size + halo_rows) * pitch
    if runs_on:
        image = _at_least(image, rows.output_size * cut.width, MATRIX_ROWS)
    phase = cut.span(pitch, image) + (halo_rows + 1) * pitch
    # Eight lanes store at once: two elements in four planes each, or else eight elements.
    phase = _at_least(phase, 1 if is_copied else MATRIX_ROWS // columns.stride, MATRIX_ROWS)
    plane = _at_least(phase * rows.stride * columns.stride, 2, MATRIX_ROWS)

    heights, widths = cut.inputs
    slot = VECTOR_BYTES
    axes = (
        StripAxis(
            rows.output_size, heights, rows.stride, pitch * slot, columns.stride * phase * slot
        ),
        StripAxis(cut.width, widths, columns.stride, slot, phase * slot),
    )
    split_matrices = (MATRIX_ROWS - math.gcd(cut.width, MATRIX_ROWS)) / cut.width
    return cut.strips(axes, image * slot, plane * slot, 1 if runs_on else 1 + split_matrices)


def _at_least(least: int, remainder: int, modulus: int) -> int:
    """The first number from `least` on that leaves this remainder."""
    return least + (remainder - least) % modulus
