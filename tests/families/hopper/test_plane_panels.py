"""1x1 layers in NCHW, whose planes TMA moves in place, in all three operations."""

import numpy as np
import pytest

from bench.disassembly import resources_of
from gpuconv.api.calls import describe_call
from gpuconv.families.hopper import wgmma, wgmma_wgrad
from gpuconv.families.hopper.plane_panels import PANEL_PIXELS, are_planar
from gpuconv.families.hopper.tiles import TILES
from tests.arrays import assert_identical, integers, poisoned
from tests.candidates import check_plans, expected_of, plans_for, ranked, run_plan
from tests.devices import device_for
from tests.families.hopper.layers import plan_with, unspilled

PANEL_TILES = [tile for tile in TILES if tile.splits == 1 and tile.pixels % PANEL_PIXELS == 0]


@pytest.fixture
def device():
    return device_for("sm_90")


def call(operation="forward", dtype="float16", images=3, c=72, k=136, image=(9, 8), groups=1):
    """By default the planes, the inputs and the outputs all end within a panel."""
    shapes = {
        "x": (images, c, *image),
        "w": (k, c // groups, *[1] * len(image)),
        "grad_y": (images, k, *image),
    }
    arrays = {name: integers(shapes[name], dtype, seed) for seed, name in enumerate(shapes)}
    result = {"forward": "grad_y", "grad_input": "x", "grad_weight": "w"}[operation]
    arguments = arrays | {result: shapes[result]}
    if operation == "forward":
        del arguments["grad_y"]
    return arguments | {"operation": operation, "rank": len(image), "groups": groups}


def planar_plans(device, **arguments):
    return ranked(
        it for it in plans_for(device, "wgmma", **arguments) if "_planar_" in it.candidate
    )


@pytest.mark.parametrize("tile", PANEL_TILES, ids=lambda tile: tile.name)
def test_every_tile_crosses_images_with_a_whole_epilogue(device, tile):
    dtype = ("float16", "bfloat16")[PANEL_TILES.index(tile) % 2]
    arguments = call(dtype=dtype, images=5)
    y = expected_of(**arguments)
    residual = integers(y.shape, dtype, 4)
    arguments |= {"bias": integers((136,), dtype, 3), "residual": residual, "activation": "relu"}
    plan = plan_with(tile, device, 2, **arguments, out=residual)
    assert "_planar_" in plan.candidate
    assert len(plan.launches) == 1
    assert resources_of(plan.main_launch.kernel) == unspilled(tile)
    check_plans(device, [plan], **arguments, out=residual)


@pytest.mark.parametrize("operation", ["forward", "grad_input", "grad_weight"])
@pytest.mark.parametrize(
    "sizes",
    [{}, {"image": (200,)}, {"image": (2, 3, 4), "images": 1}, {"c": 96, "k": 160, "groups": 2}],
    ids=["ragged", "signal", "small-volume", "groups"],
)
def test_no_operand_is_copied(device, operation, sizes):
    arguments = call(operation, **sizes)
    plan = planar_plans(device, **arguments)[0]
    spec = wgmma_wgrad.SPEC if operation == "grad_weight" else wgmma.SPEC
    assert plan.launches[0].kernel.source == spec.source
    check_plans(device, [plan], **arguments)


def test_slices_of_channels_and_images_keep_their_neighbours(device):
    arguments = call()
    wider_x, wider_y = poisoned((6, 90, 9, 8), "float16"), poisoned((3, 150, 9, 8), "float16")
    wider_x[::2, 7:79] = arguments["x"]
    arguments |= {"x": wider_x[::2, 7:79], "out": wider_y[:, 3:139]}
    check_plans(device, planar_plans(device, **arguments)[:1], **arguments)
    assert np.isnan(wider_y[:, :3]).all()
    assert np.isnan(wider_y[:, 139:]).all()


@pytest.mark.parametrize("operation", ["forward", "grad_weight"])
def test_a_nan_stays_in_its_group(device, operation):
    arguments = call(operation, c=96, k=160, groups=2)
    arguments["x"][1, 48, 0, 0] = np.nan
    plan = planar_plans(device, **arguments)[0]
    assert_identical(run_plan(device, plan, **arguments), expected_of(**arguments))


@pytest.mark.parametrize(
    "change",
    [
        {"x": integers((3, 72, 7, 7), "float16")},
        {"x": integers((3, 72, 9, 16), "float16")[..., :8]},
        {
            "x": integers((3, 72, 1, 24), "float16")[..., :21],
            "out": poisoned((3, 136, 1, 24), "float16")[..., :21],
        },
        {"stride": 2},
        {"padding": ((0, 1), (0, 0))},
        {"out": poisoned((3, 9, 8, 136), "float16").transpose(0, 3, 1, 2)},
        {"groups": 3, "w": integers((135, 24, 1, 1), "float16")},
    ],
    ids=[
        "odd-plane",
        "rows-apart",
        "ends-mid-vector",
        "stride",
        "padding",
        "channels-last-out",
        "groups-mid-step",
    ],
)
def test_what_no_map_describes_takes_another_way(device, change):
    arguments = call() | change
    assert not planar_plans(device, **arguments)
    check_plans(device, ranked(plans_for(device, "wgmma", **arguments))[:1], **arguments)


@pytest.mark.parametrize(("side", "fits"), [(46336, True), (46344, False)])
def test_a_plane_s_coordinates_must_fit_an_int(side, fits):
    problem, _ = describe_call((1, 8, side, side), (8, 8, 1, 1), "float16")
    assert are_planar(problem) == fits
