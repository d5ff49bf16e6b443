"""A filter whose output channels are contiguous, which wgmma reads in place and transposes."""

from unittest import mock

import numpy as np
import pytest

from bench.disassembly import resources_of
from gpuconv.families.hopper import wgmma, wgmma_patch
from gpuconv.families.hopper.tiles import TILES, Tile
from gpuconv.families.layout import repack
from tests.arrays import integers, lay_out, poisoned
from tests.candidates import best_of, check_plans, constants_of, plans_for
from tests.devices import device_for
from tests.families.dgrads import gradient, random_geometry, transposed
from tests.families.hopper.layers import layer, plan_with, unspilled

LAST = "channels_last"
SMALL = Tile(64, 64, ping_pong=True)


@pytest.fixture
def device():
    return device_for("sm_90")


def stored_as(values, order):
    """`order` lists the axes from the slowest in memory to the fastest."""
    stored = poisoned([values.shape[axis] for axis in order], values.dtype)
    stored[...] = values.transpose(order)
    return stored.transpose(np.argsort(order))


def copies_filter(plan):
    repacks = (each for each in plan.launches if each.kernel.source == repack.SOURCE)
    return any(each.arguments[0].buffer == "w" for each in repacks)


def small_plans(device, call):
    with mock.patch.object(wgmma, "TILES", [SMALL]), mock.patch.object(wgmma_patch, "TILES", []):
        return plans_for(device, "wgmma", **call)


def check_in_place(device, plans, call):
    assert not any(map(copies_filter, plans))
    assert {constants_of(plan)["TRANSPOSED_FILTER"] for plan in plans} == {"true"}
    check_plans(device, plans, **call)


def every_tile():
    """Those with another way to cut the filter into copies run each time."""
    for tile in TILES:
        is_usual = tile.name not in ("192x192", "192x64", "128x256", "split4_64x128")
        yield pytest.param(tile, id=tile.name, marks=[pytest.mark.thorough] * is_usual)


@pytest.mark.parametrize("tile", list(every_tile()))
def test_every_tile_reads_a_channels_last_filter_backwards(device, tile):
    images, outputs = (1, 152) if tile.splits == 8 else (3, 88)  # few clusters, each with work
    call = gradient((images, 200, 9, 8), (outputs, 200, 2, 3), "bfloat16", LAST, padding=1)
    call["w"] = lay_out(call["w"], LAST)
    plan = plan_with(tile, device, **call)
    check_in_place(device, [plan], call)
    assert resources_of(plan.main_launch.kernel) == unspilled(tile)


@pytest.mark.parametrize(("groups", "outputs"), [(1, 8), (1, 72), (3, 48)])
def test_a_pointwise_dgrad_is_one_launch(device, groups, outputs):
    call = gradient(
        (2, groups * 40, 5, 6), (groups * outputs, 40, 1, 1), "float16", LAST, groups=groups
    )
    plans = small_plans(device, call)
    assert len(best_of(plans).launches) == 1
    check_in_place(device, plans, call)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (2, 3, 0, 1), (2, 0, 3, 1)], ids=str)
@pytest.mark.parametrize("rank", [2, pytest.param(3, marks=pytest.mark.thorough)])
def test_the_phases_of_any_dgrad_read_their_taps_in_place(device, order, rank):
    order = order if rank == 2 else (*order[:-1], 4, 1)
    in_place = 0
    for seed in range(12):
        x_shape, w_shape, options = random_geometry(seed, rank, channels=(24, 64), outputs=(16, 48))
        call = gradient(x_shape, w_shape, "float16", LAST, **options)
        call["w"] = stored_as(call["w"], order)
        try:
            plans = small_plans(device, call)
        except ValueError:  # every tap falls on the padding, say
            continue
        check_plans(device, plans, **call)
        in_place += not copies_filter(best_of(plans))
    assert in_place >= 7


@pytest.mark.parametrize("view", [LAST, "dense"])
def test_a_strided_transposed_convolution_copies_no_filter_and_its_input_once(device, view):
    call = transposed((2, 32, 5, 6), (32, 64, 3, 3), "float16", view, ["bias"], stride=2)
    call["w"] = lay_out(call["w"], LAST)
    plans = small_plans(device, call)
    for plan in plans:
        repacks = (each for each in plan.launches if each.kernel.source == repack.SOURCE)
        assert sum(each.arguments[0].buffer != "bias" for each in repacks) == (view == "dense")
    check_in_place(device, plans, call)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_forward_filter_in_tensorflow_s_order(device, groups):
    arguments = layer("float16", (2, groups * 48, 7, 6), (groups * 24, 48, 3, 2))
    arguments["w"] = stored_as(arguments["w"], (2, 3, 1, 0))
    check_in_place(device, small_plans(device, arguments), arguments)


def test_a_slice_of_a_filter_reads_nothing_beside_it(device):
    arguments = layer("float16", (2, 21, 7, 6), (13, 21, 3, 2))
    arguments["w"] = poisoned((5, 4, 32, 24), "float16")[::2, 3:1:-1, 2:23, 8:21].transpose(
        3, 2, 0, 1
    )
    arguments["w"][...] = integers((13, 21, 3, 2), "float16", 2)
    check_in_place(device, small_plans(device, arguments), arguments)


@pytest.mark.parametrize(
    ("dtype", "groups", "inputs", "outputs"),
    [
        ("float32", 1, 16, 16),
        ("float16", 1, 16, 12),
        ("float16", 2, 24, 16),
        ("float16", 2, 16, 12),
    ],
    ids=[
        "TF32",
        "rows of 24 bytes",
        "a group ends within a step",
        "a group starts within a vector",
    ],
)
def test_what_tma_or_wgmma_cannot_transpose_is_copied(device, dtype, groups, inputs, outputs):
    arguments = layer(dtype, (2, groups * inputs, 7, 6), (groups * outputs, inputs, 3, 2))
    arguments["w"] = stored_as(arguments["w"], (2, 3, 1, 0))
    (plan,) = small_plans(device, arguments)
    assert copies_filter(plan)
    check_plans(device, [plan], **arguments)
