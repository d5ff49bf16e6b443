"""The weight gradient on wgmma: its tiles, its three ways to add splits, and TMA's addressing."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from bench.disassembly import resources_of
from gpuconv.api.calls import describe_call
from gpuconv.core.plan import Box, Column
from gpuconv.families.common.index import Index
from gpuconv.families.hopper import wgmma_wgrad
from gpuconv.families.hopper.tiles import Tile
from gpuconv.families.hopper.wgmma_wgrad import TILES
from gpuconv.planner.choose import choose_plan, list_plans
from tests.arrays import VIEWS, lay_out, poisoned
from tests.candidates import check_plans, expected_of, runs
from tests.devices import device_for
from tests.families.spills import check_without_spills
from tests.families.wgrads import random_call, weight_gradient

PLAIN = Tile(192, 64, ping_pong=False)
SPLIT = Tile(64, 64, ping_pong=False, splits=8)
LARGEST = TILES[0]
LAST = "channels_last"


@pytest.fixture
def device():
    return device_for("sm_90")


def plan_with(tile, partials, device, call):
    """With so many sums of each weight in scratch, whatever the estimate and the count of SMs."""
    problem, _ = describe_call(**call)
    with (
        mock.patch.object(wgmma_wgrad, "TILES", [tile]),
        mock.patch.object(wgmma_wgrad, "best_split", return_value=partials and (0, partials)),
    ):
        (plan,) = list_plans(problem, replace(device.target, sm_count=264), "wgmma")
    assert runs(plan, wgmma_wgrad.SPEC)
    assert plan.main_launch.grid[1] == (partials or 1)
    assert ("partials" in plan.candidate) == (partials > 0)
    return plan


def check(tile, partials, device, call):
    plan = plan_with(tile, partials, device, call)
    check_without_spills(device, [plan], **call)
    resources = resources_of(plan.main_launch.kernel)
    assert resources.notes == 0
    assert tile.consumers == 1 or resources.registers == 168  # which setmaxnreg shares out
    return plan


@pytest.mark.parametrize(
    ("taps", "partials"), [(3, 2), pytest.param(1, 0, marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.name)
def test_every_tile_with_ragged_ends(device, tile, taps, partials):
    """The 17 k-iterations go round a ring, and no count of splits divides them."""
    dtype = "bfloat16" if tile.splits == 3 else "float16"
    outputs, inputs = tile.channels + 8, 72 if taps > 1 else 200
    call = weight_gradient((5, inputs, 14, 14 + taps), (outputs, inputs, 1, taps), dtype, LAST)
    check(tile, partials, device, call)


@pytest.mark.thorough
@pytest.mark.parametrize("inputs", [8, 9])
@pytest.mark.parametrize("partials", [0, 1])
def test_no_listed_tile_spills_beside_64_bit_offsets_of_a_volume(device, inputs, partials):
    call = weight_gradient((3, inputs, 5, 6, 7), (9, inputs, 2, 2, 2), "float16", LAST)
    tiles = [each for each in TILES if each.pixels == 192]
    if inputs % 8 or not partials:
        tiles.remove(LARGEST)
    with mock.patch.object(Index, "holding", return_value=Index(64)):
        for tile in tiles:
            check(tile, partials, device, call)


def test_the_largest_tile_is_left_out_where_it_would_store_single_weights(device):
    call = weight_gradient((3, 9, 9, 9), (9, 9, 3, 3), "float16", LAST)
    with pytest.raises(ValueError, match="no sm_90 kernel"):
        plan_with(LARGEST, 0, device, call)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_tma_finds_the_windows_of_any_geometry(device, rank):
    for seed in range(12):
        call = random_call(seed, rank, "float16", LAST, channels=(24, 72), outputs=(8, 16))
        check_plans(device, [plan_with(PLAIN, 1, device, call)], **call)


@pytest.mark.parametrize(("tile", "partials"), [(PLAIN, 0), (SPLIT, 2)])
def test_a_nan_stays_out_of_the_next_group_and_of_the_next_split(device, tile, partials):
    call = weight_gradient((6, 72, 15, 14), (24, 24, 1, 3), "float16", LAST, groups=3)
    call["x"][-1, 24, -1, -1] = call["x"][0, 47, 0, 0] = call["grad_y"][-1, 16, -1, -1] = np.nan
    assert np.isfinite(expected_of(**call)[:8]).all()
    check(tile, partials, device, call)


def test_partial_sums_are_not_rounded_to_16_bits(device):
    call = weight_gradient((6, 24, 15, 14), (24, 24, 1, 3), "float16", LAST)
    call["x"][...], call["grad_y"][...] = 1, 2.0**-6
    call["grad_y"][0], call["grad_y"][-1] = 256, -256
    check(SPLIT, 2, device, call)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("operand", ["x", "grad_y", "out"])
def test_any_strides(device, operand, view):
    call = weight_gradient((2, 16, 6, 6), (24, 16, 3, 3), "float16", LAST, padding=1)
    call["out"] = expected_of(**call)
    call[operand] = lay_out(call[operand], view)
    check_plans(device, [plan_with(PLAIN, 0, device, call)], **call)


def test_a_pointwise_layer_is_read_as_matrices_and_a_cropped_one_as_images(device):
    call = weight_gradient((2, 40, 9, 9), (24, 40, 1, 1), "float16", LAST)
    (launch,) = check(PLAIN, 0, device, call).launches
    assert [type(each.copy) for each in launch.arguments[:2]] == [Box, Box]

    for name in ("x", "grad_y"):
        cropped = poisoned((2, 11, 12, call[name].shape[1]), "float16")[:, 1:10, 2:11]
        cropped[...] = call[name].transpose(0, 2, 3, 1)
        call[name] = cropped.transpose(0, 3, 1, 2)
    (launch,) = check(LARGEST, 0, device, call).launches
    assert [type(each.copy) for each in launch.arguments[:2]] == [Column, Column]


@pytest.mark.parametrize(
    ("dtype", "w_shape", "options", "cause"),
    [
        ("float32", (16, 32, 3, 3), {"precision": "fast"}, "only 16-bit operands"),
        ("float16", (12, 16, 3, 3), {"groups": 2}, "multiples of 8, not 16 and 6"),
        ("float16", (16, 32, 1, 2), {"stride": 9}, "strides up to 8"),
        ("float16", (16, 32, 3, 3), {"padding": 1, "padding_mode": "reflect"}, "pads with zeros"),
    ],
)
def test_what_breaks_a_limit_goes_to_another_family(dtype, w_shape, options, cause):
    problem, target = describe_call(**weight_gradient((2, 32, 20, 20), w_shape, dtype, **options))
    assert choose_plan(problem, target).algorithm != "wgmma"
    with pytest.raises(ValueError, match=cause):
        choose_plan(problem, target, "wgmma")


def test_a_large_dense_layer_gets_it_unless_it_is_disabled():
    shape, options = (64, 28, 28, 256), {"padding": 1, "layout": "NHWC", "operation": "grad_weight"}
    problem, target = describe_call(shape, (256, 256, 3, 3), "float16", grad_y=shape, **options)
    assert runs(choose_plan(problem, target), wgmma_wgrad.SPEC)
    assert choose_plan(problem, replace(target, disabled=frozenset({"wgmma"}))).algorithm != "wgmma"
