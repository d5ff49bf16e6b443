"""The Hopper kernel with halo patches: its cells, its two loaders and its two main loops."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from bench.disassembly import Resources, main_loop_of, resources_of
from gpuconv.api.calls import describe_call
from gpuconv.families.hopper import wgmma_patch
from gpuconv.families.hopper.cell_grid import CellGrid
from gpuconv.families.hopper.tiles import Tile
from gpuconv.harness.views import untouched
from gpuconv.planner.choose import choose_plan, list_plans
from tests.arrays import VIEWS, integers, lay_out, poisoned
from tests.candidates import check_plans, constants_of, expected_of, run_plan, running, runs
from tests.devices import Emulated, device_for
from tests.families.hopper.layers import patch_layer, patch_plans_with

SMALL = Tile(64, 64, ping_pong=True)
UNSPILLED = Resources(168, 0, 0, 0)
LAYOUTS = ("dense", "channels_last")


@pytest.fixture
def device():
    return device_for("sm_90")


def fused(arguments, view, residual=True):
    y = expected_of(**arguments)
    more = {"bias": integers(y.shape[1:2], y.dtype, 3), "out": lay_out(y, view)}
    if residual:
        more["residual"] = lay_out(integers(y.shape, y.dtype, 4), view)
    return arguments | more | {"activation": "relu"}


def check(tile, device, sm_count=2, **arguments):
    (plan,) = patch_plans_with([tile], device, sm_count, **arguments)
    check_plans(device, [plan], **arguments)
    return plan


@pytest.mark.parametrize("tile", wgmma_patch.TILES, ids=str)
@pytest.mark.parametrize(
    "turn", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2, 3))]
)
def test_every_tile_with_ragged_ends_and_several_tiles_a_block(device, tile, turn):
    at = wgmma_patch.TILES.index(tile) + turn
    view, w_view = LAYOUTS[at % 2], LAYOUTS[at // 2 % 2]
    if tile.pixels == 256:
        view = "channels_last"  # beside that many accumulators, see the test of the widest tile
    dtype = ("float16", "bfloat16")[at % 3 == 2]
    inputs, sm_count = (336, 132) if tile.splits > 1 else (80, 2)  # a split has only one tile
    shapes = (tile.pixels // 48, inputs, 9, 14), (136, inputs, 3, 3)
    arguments = fused(patch_layer(*shapes, view, w_view, dtype, padding=1), view, residual=False)
    plan = check(tile, device, sm_count, **arguments)
    constants = constants_of(plan)
    assert constants["VECTOR_LOADS"] == str(view != "dense").lower()
    assert constants["TAPS_FASTEST"] == str(w_view == "dense").lower()
    assert len(plan.launches) == 1
    assert resources_of(plan.main_launch.kernel) == UNSPILLED


@pytest.mark.parametrize("view", LAYOUTS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_cells_find_the_windows_of_any_geometry(device, rank, view):
    random = np.random.default_rng([rank, LAYOUTS.index(view)])
    checked = 0
    for _ in range(24):
        batch, groups = random.integers(1, 3, 2)
        sizes, taps = random.integers(1, (60, 14, 7)[rank - 1], rank), random.integers(1, 5, rank)
        arguments = patch_layer(
            (batch, groups * 16, *sizes),
            (groups * 40, 16, *taps),
            view,
            "channels_last",
            stride=random.integers(1, (7, 4, 3)[rank - 1], rank),
            dilation=random.integers(1, 4, rank),
            padding=random.integers(0, 5, (rank, 2)),
        )
        if expected_of(**arguments).size and max(taps) > 1:
            check(SMALL, device, sm_count=int(random.integers(1, 4)), **arguments)
            checked += 1
    assert checked > 7


def test_a_halo_is_shared_only_where_it_is_padding_in_every_phase():
    """Each tap of each output finds its own input among the cells, or padding where it has that."""
    for size, taps, stride, dilation, before, after in itertools.product(
        (1, 4, 7), (1, 2, 3, 5), (1, 2, 3), (1, 2, 3), range(6), range(6)
    ):
        options = {
            "stride": (1, stride),
            "dilation": (1, dilation),
            "padding": (0, (before, after)),
        }
        problem, _ = describe_call((1, 1, 1, size), (1, 1, 1, taps), "float16", **options)
        if outputs := problem.axes[-1].output_size:
            axis = CellGrid.of(problem, most_halo_cells=64).axes[-1]
            assert outputs <= axis.cells
            for output, tap in itertools.product(range(outputs), range(taps)):
                steps, phase = divmod(tap, axis.tap_step)
                row, cell = divmod(output + steps * axis.cell_step, axis.cells)
                found = cell * stride - before + phase * dilation
                wanted = output * stride - before + tap * dilation
                is_padding = not (0 <= found < size or 0 <= wanted < size)
                assert is_padding or (row, found) == (0, wanted)


@pytest.mark.parametrize(("side", "cells"), [(7, 8 * 8), (56, 57 * 57), (224, 225 * 4 * 58)])
def test_neighbouring_rows_and_images_share_their_padding(side, cells):
    shapes = (1, side, side, 64), (64, 64, 3, 3)
    problem, _ = describe_call(*shapes, "float16", padding=1, layout="NHWC")
    assert CellGrid.of(problem, most_halo_cells=200).cells == cells


@pytest.mark.parametrize(
    ("view", "width", "taps", "run"),
    [("dense", 136, 3, 4), ("dense", 101, 3, 1), ("channels_last", 150, 3, 8), ("dense", 96, 9, 8)],
)
def test_a_wide_image_is_cut_into_strips(device, view, width, taps, run):
    shapes = (2, 16, 3, width), (8, 16, taps, taps)
    arguments = fused(patch_layer(*shapes, view, "channels_last", padding=taps // 2), view)
    assert CellGrid.of(describe_call(**arguments)[0], most_halo_cells=450).strips > 1
    assert constants_of(check(SMALL, device, **arguments))["OUTPUT_RUN"] == str(run)


def test_no_store_runs_from_one_strip_into_the_next_though_every_cell_is_an_output(device):
    arguments = patch_layer((1, 1024, 2, 66), (8, 1024, 3, 1), padding=(2, 0))
    problem, _ = describe_call(**arguments)
    grid = CellGrid.of(problem, most_halo_cells=400)
    assert (grid.strips, grid.cells) == (2, problem.pixels)
    check(SMALL, device, **arguments)


def test_a_halo_that_no_patch_holds_is_left_to_the_other_kernel(device):
    arguments = patch_layer((1, 16, 8, 8), (8, 16, 3, 3), padding=40, dilation=40)
    assert not patch_plans_with(wgmma_patch.TILES, device, **arguments)


@pytest.mark.parametrize(
    ("taps", "options"),
    [
        ((3,), {}),
        ((5, 1), {"dilation": 2}),
        ((1, 7), {"stride": (2, 1)}),
        ((3, 3), {"stride": 2, "dilation": 2}),
        ((9,), {"padding": 4}),
    ],
    ids=str,
)
def test_a_filter_in_pytorch_s_order_is_read_in_place(device, taps, options):
    arguments = patch_layer((2, 64, *[13] * len(taps)), (144, 32, *taps), **options)
    plan = check(SMALL, device, **arguments)
    assert (len(plan.launches), constants_of(plan)["TAPS_FASTEST"]) == (1, "true")


@pytest.mark.parametrize("w_view", LAYOUTS)
@pytest.mark.parametrize("tile", [SMALL, Tile(96, 128, ping_pong=False)], ids=str)
@pytest.mark.parametrize("inputs", [64, 192, 256])
def test_the_rings_keep_their_places_from_tile_to_tile(device, tile, inputs, w_view):
    arguments = patch_layer((5, inputs, 4, 12), (72, inputs, 1, 3), "channels_last", w_view)
    check(tile, device, sm_count=1, **arguments)


@pytest.mark.parametrize(
    ("view", "inputs", "taps", "stride"),
    [("dense", 200, (1, 1), 1), ("channels_last", 264, (3, 3), 2), ("dense", 272, (1, 5), 1)],
)
def test_splits_with_phases_a_short_last_block_and_a_residual(device, view, inputs, taps, stride):
    shapes = (2, inputs, 6, 6), (72, inputs, *taps)
    arguments = fused(patch_layer(*shapes, view, view, stride=stride), view)
    plan = check(Tile(112, 128, ping_pong=False, splits=4), device, sm_count=132, **arguments)
    assert (len(plan.launches), resources_of(plan.main_launch.kernel)) == (1, UNSPILLED)


@pytest.mark.parametrize(
    ("view", "channels", "groups"),
    [
        ("dense", 3, 1),
        ("dense", 16, 2),
        ("dense", 77, 2),
        ("channels_last", 24, 3),
        ("channels_last", 80, 2),
    ],
)
def test_a_nan_stays_in_its_group_and_its_windows(device, view, channels, groups):
    """At the ends of rows and images, which the cells that are no output join to the next."""
    shapes = (3, groups * channels, 6, 7), (groups * 8, channels, 3, 3)
    arguments = patch_layer(*shapes, view, padding=1)
    arguments["x"][1, (groups - 1) * channels, 0, 0] = np.nan
    arguments["x"][1, channels - 1, 5, 6] = np.inf
    arguments["x"][2, 0, 2, 6] = np.nan
    check(SMALL, device, **arguments)


def test_a_filter_read_in_place_meets_nothing_beside_it(device):
    arguments = patch_layer((2, 16, 6, 6), (8, 16, 3, 3))
    among_nan = poisoned((10, 32, 3, 3), "float16")[1:9, 8:24]
    among_nan[...] = arguments["w"]
    assert len(check(SMALL, device, **arguments | {"w": among_nan}).launches) == 1


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("operand", ["x", "w", "out"])
def test_any_strides(device, operand, view):
    arguments = patch_layer((2, 16, 6, 6), (24, 16, 3, 3), padding=1)
    arguments["out"] = lay_out(expected_of(**arguments))
    arguments[operand] = lay_out(arguments[operand], view)
    check(SMALL, device, **arguments)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pointwise_layer_is_transposed_as_it_is_loaded(device, stride):
    arguments = fused(patch_layer((9, 200, 7, 7), (72, 200, 1, 1), stride=stride), "dense")
    arguments["out"] = arguments["residual"]
    assert len(check(SMALL, device, **arguments).launches) == 1


def spread_out(x):
    first = untouched((2**32 + x[0].size,), x.dtype, (x.itemsize,))
    far = np.lib.stride_tricks.as_strided(first, x.shape, (2**32, *x.strides[1:]))
    far[...] = x
    return far


@pytest.mark.parametrize("view", LAYOUTS)
def test_images_gigabytes_apart(device, view):
    arguments = patch_layer((3, 16, 6, 7), (8, 16, 3, 3), view, padding=1)
    plan = check(SMALL, device, **arguments | {"x": spread_out(arguments["x"])})
    assert constants_of(plan)["Index"] == "long long"


@pytest.mark.thorough
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("epilogue", ["plain", "gelu", "residual"])
@pytest.mark.parametrize(
    ("view", "side", "outputs", "taps"),
    [
        ("dense", 7, 72, 3),
        ("dense", 8, 72, 1),
        *(("channels_last", 7, it, 3) for it in (72, 68, 71)),
    ],
)
def test_the_widest_tile_that_is_offered_does_not_spill(
    device, view, side, outputs, taps, epilogue, is_wide
):
    arguments = patch_layer((3, 80, side, side), (outputs, 80, taps, taps), view, padding=taps // 2)
    arguments = fused(arguments, view, residual=epilogue == "residual")
    arguments |= {"activation": "gelu"} if epilogue == "gelu" else {}
    arguments |= {"x": spread_out(arguments["x"])} if is_wide else {}
    tiles = sorted(wgmma_patch.TILES, key=lambda tile: (tile.pixels, tile.ping_pong), reverse=True)
    plan = next(plan for tile in tiles for plan in patch_plans_with([tile], device, **arguments))
    assert resources_of(plan.main_launch.kernel) == UNSPILLED


@pytest.mark.parametrize("view", LAYOUTS)
def test_the_estimate_counts_what_the_kernel_does(view):
    device, tile = Emulated("sm_90"), Tile(128, 64, ping_pong=True)
    arguments = patch_layer((2, 128, 15, 15), (64, 128, 3, 3), view, padding=1)
    (plan,) = patch_plans_with([tile], device, sm_count=4, **arguments)
    run_plan(device, plan, **arguments)
    counters, counts = device.launches[-1].counters, plan.main_launch.work.main_loop
    loads = counters.executed("ld.global") + counters.executed("cp.async.ca")
    assert 0.75 < loads / (4 * counts.accesses) <= 1
    assert counters.shared_wavefronts <= 1.05 * counters.ideal_shared_wavefronts
    # The estimate also counts the cells of padding, which are not read.
    assert 0.85 < counters.global_loads.bytes_used / (4 * counts.l2_bytes) <= 1
    loop = main_loop_of(plan.main_launch.kernel)
    assert (loop["HGMMA"], loop["LDS"], loop["PRMT"]) == (9, 36, 36)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_3x3_layer_takes_one_launch_and_a_new_image_size_no_new_kernel(layout):
    plans = []
    for batch, height, width in (64, 40, 40), (52, 36, 56):
        x_shape = (batch, height, width, 64) if layout == "NHWC" else (batch, 64, height, width)
        problem, target = describe_call(
            x_shape, (64, 64, 3, 3), "float16", padding=1, layout=layout
        )
        tile = Tile(224, 64, ping_pong=True, shortlisted=True)
        with mock.patch.object(wgmma_patch, "TILES", [tile]):
            plans.append(choose_plan(problem, target))
    assert all(runs(plan, wgmma_patch.SPEC) and len(plan.launches) == 1 for plan in plans)
    assert plans[0].main_launch.kernel == plans[1].main_launch.kernel


def test_an_input_that_many_tiles_would_transpose_is_copied_once(device):
    arguments = patch_layer((2, 64, 14, 14), (512, 64, 3, 3), w_view="channels_last", stride=2)
    problem, _ = describe_call(**arguments)
    plans = list_plans(problem, replace(device.target, sm_count=1), "wgmma")
    plan = running(wgmma_patch.SPEC, plans)[0]
    assert (len(plan.launches), constants_of(plan)["VECTOR_LOADS"]) == (2, "true")
    check_plans(device, [plan], **arguments)
