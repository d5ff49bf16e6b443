"""The few tiles that are worth a candidate for a problem."""

from gpuconv.core.axis import balanced
from gpuconv.core.dtypes import sum_dtype, term_fmas
from gpuconv.core.problem import Problem
from gpuconv.core.target import Target
from gpuconv.core.tensor import VECTOR_BYTES
from gpuconv.families.common.quantization import pads_with_0
from gpuconv.families.common.views import is_line
from gpuconv.families.stencil.planes import Lattice
from gpuconv.families.stencil.stencil_microkernel import Microkernel, Tile, WholeRow, unroll

MOST_CHANNELS = 8  # of a tile
MOST_STRIDE = 4  # past these two, a plane would be mostly inputs that a window skips
MOST_COLUMN_DILATION = 4
MOST_DECIMATION = 16  # a stride along a line, where the windows leave no gaps
LEAST_WIDE_TAPS = 9  # that repay the long window of a tile with one row
LONG_LINE_VECTORS = 16  # of outputs, from which a line has tiles of its own
LINE_VECTORS = {1: (5, 7), 2: (3, 5)}  # of a tile, by the stride, which lengthens its window
BUSY_THREADS = 256  # of an SM; an output too small to give it those also gets a small tile


def microkernels_for(problem: Problem, target: Target, only_smallest: bool) -> list[Microkernel]:
    """Never empty, since one row of the smallest tile has the registers for any filter."""
    slices, rows, columns = problem.three_axes
    # Phases along the columns scatter the stores, unless channels are what is contiguous.
    most_dilation = 1 if problem.y.is_channels_last else MOST_COLUMN_DILATION
    deep, down = Lattice.of(slices, MOST_STRIDE), Lattice.of(rows, MOST_STRIDE)
    decimates = is_line(problem) and columns.dilation == 1 and columns.stride <= columns.taps
    across = Lattice.of(columns, MOST_DECIMATION if decimates else MOST_STRIDE, most_dilation)
    sum_bytes = sum_dtype(problem.dtype).itemsize
    vector, fmas = VECTOR_BYTES // sum_bytes, term_fmas(problem.dtype)

    def microkernels_of(tiles: list[Tile]) -> list[Microkernel]:
        microkernels = []
        for tile in tiles:
            whole_row = _whole_row(problem, across, tile) if tile.columns > vector else None
            microkernels += [
                Microkernel(
                    tile, deep, down, across, rows.taps, columns.taps, sum_bytes, fmas, whole_row
                )
            ]
        return list(filter(None, map(unroll, microkernels)))

    *larger, smallest = _tiles(problem, vector)
    microkernels = [] if only_smallest or across.stride > MOST_STRIDE else microkernels_of(larger)
    if not microkernels or problem.y.size < target.sm_share * BUSY_THREADS * larger[0].accumulators:
        microkernels += microkernels_of([smallest])
    return microkernels or microkernels_of([smallest._replace(rows=1)])


def _tiles(problem: Problem, vector: int) -> list[Tile]:
    """A tile's width is a whole number of 16-byte vectors."""
    height, width = problem.y.shape[-2:]
    is_wide = problem.axes[-1].taps >= LEAST_WIDE_TAPS or height == 1
    channels = balanced(problem.group_outputs, MOST_CHANNELS)
    half = balanced(problem.group_outputs, MOST_CHANNELS // 2)
    # Eight channels of complex128 would leave no registers for a dilated window.
    smallest = Tile(1, vector, channels if vector > 1 else half)
    if is_line(problem) and width > LONG_LINE_VECTORS * vector:
        # Lanes have no rows to go down. An odd number of vectors apart, they share no banks.
        counts = LINE_VECTORS.get(problem.axes[-1].stride, (3,)) if channels == 1 else (3,)
        return [*(Tile(1, count * vector, half) for count in counts), smallest]
    if channels == 1:
        tall = Tile(min(7, 8, key=lambda rows: -height % rows), vector, 1)
        long = Tile(1, (8 if 4 * vector < width <= 8 * vector else 4) * vector, 1)
        return [tall, *([long] if is_wide else []), Tile(2, vector, 1)]
    # In complex128, the windows of four rows would not fit the registers.
    is_one_row = 2 * vector < width and (width <= 4 * vector or vector == 1)
    broad = Tile(1, 4 * vector, half) if is_one_row else Tile(4, vector, half)
    is_long = is_wide or vector < width <= 2 * vector
    deep = Tile(1, 2 * vector, channels) if is_long else Tile(2, vector, channels)
    thin = [Tile(1, 8 * vector, min(channels, 2))] if 4 * vector < width <= 8 * vector else []
    return [broad, deep, *thin, smallest]


def _whole_row(problem: Problem, across: Lattice, tile: Tile) -> WholeRow | None:
    """A WholeRow comes in two widths, so that the sizes of images make few kernels."""
    axis = problem.axes[-1]
    is_dense = across.step == across.phases == 1 and across.most_taps == axis.taps
    if not pads_with_0(problem) or not is_dense:
        return None
    for outputs in (tile.columns - tile.columns // 8, tile.columns):
        inputs = outputs * axis.stride
        if axis.output_size <= outputs and axis.input_size <= inputs:
            return (
                WholeRow(outputs, inputs, axis.pad_before)
                if axis.pad_before < axis.covered
                else None
            )
    return None
