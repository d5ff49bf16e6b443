"""The Hopper kernel: its tiles, TMA's addressing, its two ways out, and its limits."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import gpuconv
from bench.disassembly import disassemble, resources_of
from gpuconv.api.calls import describe_call
from gpuconv.core.plan import Box, Column, TensorMap
from gpuconv.families.hopper import wgmma
from gpuconv.families.hopper.tiles import TILES, Tile
from gpuconv.families.layout import repack
from gpuconv.harness.accuracy import distance, exact_and_bound
from gpuconv.harness.views import untouched
from gpuconv.planner.choose import choose_plan
from tests.arrays import VIEWS, assert_identical, integers, lay_out, poisoned
from tests.candidates import check_plans, expected_of, run_plan
from tests.devices import device_for
from tests.families.hopper.layers import layer, plan_with, plans_with, unspilled

SMALL = Tile(64, 128, ping_pong=True)
THREE_CONSUMERS = Tile(192, 192, ping_pong=False)
# For each way that the registers are shared, the tile with the most accumulators.
CROWDED = (
    THREE_CONSUMERS,
    Tile(256, 128, ping_pong=False),
    Tile(192, 64, ping_pong=True),
    Tile(128, 256, ping_pong=False),
    Tile(128, 128, ping_pong=True),
    Tile(128, 64, ping_pong=False, splits=4),
)


@pytest.fixture
def device():
    return device_for("sm_90")


def check(tile, device, sm_count=2, **arguments):
    plan = plan_with(tile, device, sm_count, **arguments)
    check_plans(device, [plan], **arguments)
    return plan


def with_epilogue(arguments, view):
    y = expected_of(**arguments)
    return arguments | {
        "bias": integers(y.shape[1:2], y.dtype, 3),
        "residual": lay_out(integers(y.shape, y.dtype, 4), view),
        "out": lay_out(y, view),
        "activation": "relu",
    }


def stores_through_tma(plan):
    return isinstance(plan.main_launch.arguments[2], TensorMap)


@pytest.mark.parametrize(
    "way_out", ["TMA", "dense", pytest.param("channels_last", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.name)
def test_every_tile_with_ragged_ends_and_several_tiles_a_block(device, tile, way_out):
    dtype = ("float16", "bfloat16", "float32")[TILES.index(tile) % (2 if way_out == "TMA" else 3)]
    # All of a split's clusters must fit the GPU at once, and each block needs its k-iterations.
    inputs, outputs = (72, 264) if tile.splits == 1 else (136, tile.channels + 8)
    arguments = layer(
        dtype, (5 if tile.splits == 1 else 3, inputs, 11, 8), (outputs, inputs, 2, 3), padding=1
    )
    if way_out == "TMA":
        arguments |= {"bias": integers((outputs,), "float32", 3), "activation": "relu6"}
    else:
        arguments = with_epilogue(arguments, way_out)
    plan = check(tile, device, **arguments)
    assert stores_through_tma(plan) == (way_out != "dense" and tile.splits == 1)
    assert resources_of(plan.main_launch.kernel) == unspilled(tile)


@pytest.mark.parametrize(
    ("tile", "activation"),
    [
        (Tile(256, 128, ping_pong=False), "gelu"),
        pytest.param(THREE_CONSUMERS, "gelu", marks=pytest.mark.thorough),
        pytest.param(Tile(256, 128, ping_pong=False), "silu", marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_a_long_activation_of_the_most_sums_does_not_spill(device, tile, activation):
    arguments = layer("float16", (3, 16, 10, 10), (136, 16, 1, 1), activation=activation)
    plan = plan_with(tile, device, **arguments)
    assert stores_through_tma(plan)
    assert resources_of(plan.main_launch.kernel) == unspilled(tile)
    exact, bound = exact_and_bound(**arguments)
    assert (distance(run_plan(device, plan, **arguments), exact) <= bound).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("tile", [SMALL, Tile(64, 128, ping_pong=False, splits=4)], ids=str)
def test_one_kernel_stores_planes_of_every_alignment(device, tile, dtype):
    kernels = set()
    for columns in (24, 28, 26, 25):
        arguments = layer(dtype, (2, 64, 3, columns), (72, 64, 3, 3), "dense", padding=1)
        kernels.add(check(tile, device, **arguments).main_launch.kernel)
    (kernel,) = kernels
    assert "ANY_OUTPUT_RUN = true" in kernel.config
    assert resources_of(kernel) == unspilled(tile)


def test_the_disassembly_has_hopper_s_instructions(device):
    plan = plan_with(SMALL, device, **layer("float16", (2, 64, 8, 8), (64, 64, 3, 3)))
    listing = disassemble(plan.main_launch.kernel)
    for opcode in ("HGMMA", "UTMALDG.4D.IM2COL", "UTMASTG", "USETMAXREG"):
        assert opcode in listing


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_tma_finds_the_windows_of_any_geometry(device, rank):
    random = np.random.default_rng(rank)
    checked = 0
    for _ in range(40):
        batch, groups = random.integers(1, 4, 2)
        sizes, taps = random.integers(1, (40, 14, 7)[rank - 1], rank), random.integers(1, 4, rank)
        arguments = layer(
            "float16",
            (batch, groups * 16, *sizes),
            (groups * 8 * random.integers(1, 4), 16, *taps),
            stride=random.integers(1, (9, 5, 4)[rank - 1], rank),
            dilation=random.integers(1, 4, rank),
            padding=random.integers(0, 5, (rank, 2)),
        )
        if expected_of(**arguments).size:
            check(SMALL, device, sm_count=int(random.integers(1, 6)), **arguments)
            checked += 1
    assert checked > 20


def test_the_map_of_a_volume_is_the_one_that_cutlass_encodes(device):
    """For a layer of its tests. The driver wants the width first, though cuda.h says {D, H, W}."""
    options = {"padding": ((1, 0), (0, 2), (1, 0)), "stride": (2, 2, 3), "dilation": (2, 2, 3)}
    arguments = layer("float16", (2, 64, 16, 10, 16), (96, 64, 3, 4, 5), **options)
    x_map = plan_with(SMALL, device, **arguments).main_launch.arguments[0]
    assert (x_map.sizes, x_map.steps) == ((64, 16, 10, 16, 2), (1, 3, 2, 2, 1))
    assert x_map.copy == Column(64, 64, lower_corner=(-1, 0, -1), upper_corner=(-12, -4, -4))


@pytest.mark.parametrize("tile", [SMALL, Tile(112, 128, ping_pong=False)], ids=str)
@pytest.mark.parametrize("k_iterations", [1, 2, 7, 8, 9, 17])
def test_the_ring_keeps_its_place_from_tile_to_tile(device, tile, k_iterations):
    arguments = layer("float16", (7, 64 * k_iterations, 9, 10), (16, 64 * k_iterations, 1, 1))
    plan = check(tile, device, sm_count=1, **arguments)
    assert isinstance(plan.main_launch.arguments[0].copy, Box)


def test_a_pointwise_layer_with_gaps_between_its_pixels_is_read_in_place(device):
    plan = check(SMALL, device, **layer("float16", (2, 64, 23, 25), (64, 64, 1, 1), stride=11))
    assert isinstance(plan.main_launch.arguments[0].copy, Column)
    assert len(plan.launches) == 1


@pytest.mark.parametrize(
    ("channels", "groups", "copies"),
    [(3, 1, 2), (8, 1, 0), (40, 1, 0), (77, 1, 2), (16, 3, 0), (24, 3, 2), (80, 2, 0), (17, 2, 2)],
)
def test_a_nan_stays_in_its_group_and_its_windows(device, channels, groups, copies):
    arguments = layer("float16", (2, groups * channels, 6, 7), (groups * 8, channels, 3, 3))
    arguments["x"][0, (groups - 1) * channels, 0, 0] = np.nan
    arguments["x"][1, channels - 1, 5, 6] = np.inf
    assert len(check(SMALL, device, **arguments).launches) == 1 + copies


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("operand", ["x", "w", "out"])
def test_any_strides(device, operand, view):
    arguments = layer("float16", (2, 16, 6, 6), (24, 16, 3, 3), padding=1)
    arguments["out"] = lay_out(expected_of(**arguments), "channels_last")
    arguments[operand] = lay_out(arguments[operand], view)
    check(SMALL, device, **arguments)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 3, 2, 1), (2, 3, 0, 1)], ids=str)
def test_ragged_channels_beside_nan_are_read_in_place_if_the_strides_rise(device, order):
    arguments = layer("float16", (3, 11, 6, 7), (24, 11, 3, 3), padding=1)
    for name in ("x", "w"):
        values = arguments[name]
        stored = poisoned([*(values.shape[axis] for axis in order[:-1]), 16], "float16")
        arguments[name] = stored[..., :11].transpose(np.argsort(order))
        arguments[name][...] = values
    maps = check(SMALL, device, **arguments).main_launch.arguments
    assert (maps[0].pointer.buffer == "x") == (order == (0, 2, 3, 1))


def gigabytes_apart(x):
    first = untouched(((len(x) - 1) * 2**31 + x[0].size,), x.dtype, (x.itemsize,))
    spread = np.lib.stride_tricks.as_strided(first, x.shape, (2**31 * x.itemsize, *x.strides[1:]))
    spread[...] = x
    return spread


@pytest.mark.thorough
@pytest.mark.parametrize("tile", CROWDED[1:], ids=lambda tile: tile.name)
def test_volumes_gigabytes_apart_with_single_results(device, tile):
    arguments = layer("float16", (3, 40, 4, 5, 6), (135, 40, 3, 3, 3), padding=1)
    arguments["x"] = gigabytes_apart(arguments["x"])
    plan = check(tile, device, **with_epilogue(arguments, "channels_last"))
    assert "using Index = long long;" in plan.main_launch.kernel.config
    assert resources_of(plan.main_launch.kernel) == unspilled(tile)


@pytest.mark.thorough
@pytest.mark.parametrize("is_far", [False, True])
@pytest.mark.parametrize(
    ("dtype", "view", "outputs", "side"),
    [
        ("float16", "dense", 136, 3),
        ("float16", "dense", 136, 4),
        ("float16", "channels_last", 134, 3),
        ("float32", "channels_last", 135, 3),
    ],
)
def test_the_most_crowded_tiles_do_not_spill(device, is_far, dtype, view, outputs, side):
    arguments = layer(dtype, (2, 72, side, side, side), (outputs, 72, 3, 3, 3), padding=1)
    arguments["x"] = gigabytes_apart(arguments["x"]) if is_far else arguments["x"]
    arguments = with_epilogue(arguments, view) | {"activation": "gelu"}
    takes_three_consumers = side == 4 and not is_far
    for tile in CROWDED[0 if takes_three_consumers else 1 :]:
        plan = plan_with(tile, device, **arguments)
        assert resources_of(plan.main_launch.kernel) == unspilled(tile), tile
    if not takes_three_consumers:
        # In 16 bits the family is left with its halo-patch kernel, and otherwise with nothing.
        with nullcontext() if dtype == "float16" else pytest.raises(ValueError, match="no sm_90"):
            assert not plans_with(THREE_CONSUMERS, device, **arguments)


def test_a_broadcast_batch_is_left_to_other_families(device):
    arguments = layer("float16", (1, 16, 6, 6), (24, 16, 3, 3))
    arguments["x"] = np.broadcast_to(arguments["x"], (3, 16, 6, 6))
    with pytest.raises(ValueError, match="broadcast batch"):
        plan_with(SMALL, device, **arguments)


def test_tma_writes_a_slice_of_channels_and_nothing_beside_it(device):
    arguments = layer("float16", (2, 32, 6, 6), (48, 16, 3, 3))
    whole = poisoned((2, 4, 4, 64), "float16").transpose(0, 3, 1, 2)
    assert stores_through_tma(check(SMALL, device, out=whole[:, 8:56], **arguments))
    assert np.isnan(whole[:, :8]).all()
    assert np.isnan(whole[:, 56:]).all()


@pytest.mark.parametrize(
    ("view", "outputs", "side"), [("dense", 8, 7), ("dense", 8, 6), ("channels_last", 7, 4)]
)
def test_the_residual_may_be_the_output_whatever_its_alignment(device, view, outputs, side):
    arguments = layer("float16", (5, 16, side, side), (outputs, 16, 3, 3), padding=1)
    arguments = with_epilogue(arguments, view)
    arguments["out"] = arguments["residual"]
    check(SMALL, device, **arguments)


def test_nchw_results_are_written_directly(device):
    plan = check(SMALL, device, **layer("float16", (2, 16, 8, 8), (24, 16, 3, 3), view="dense"))
    assert [launch.kernel.source for launch in plan.launches] == [repack.SOURCE, wgmma.SPEC.source]


def test_tf32_is_rounded_and_not_cut_off(device):
    arguments = layer("float32", (1, 8, 4, 4), (8, 8, 1, 1))
    arguments["x"][...], arguments["w"][...] = 1 + 2**-10 - 2**-20, 1
    y = run_plan(device, plan_with(SMALL, device, **arguments), **arguments)
    assert_identical(y, np.full_like(y, 8 * (1 + 2**-10)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stride": 8}, None),
        ({"stride": 9}, "strides up to 8"),
        ({"padding": ((128, 0), 0)}, None),
        ({"padding": ((129, 0), 0)}, "within 128 positions"),
        ({"padding": (0, (0, 128))}, None),
        ({"padding": (0, (0, 129))}, "within 128 positions"),
        ({"dilation": (129, 1), "padding": ((128, 0), 0)}, "within 128 positions"),
        ({"padding": 1, "padding_mode": "reflect"}, "pads with zeros"),
    ],
    ids=str,
)
def test_what_breaks_a_limit_goes_to_another_family(device, options, cause):
    arguments = layer("float16", (1, 16, 130, 3), (8, 16, 2, 2), **options)
    if cause is None:
        assert expected_of(**arguments).any(), "every tap falls on the padding"
        check(SMALL, device, **arguments)
        return
    problem, target = describe_call(**arguments)
    assert choose_plan(problem, target).algorithm != "wgmma"
    with pytest.raises(ValueError, match=cause):
        choose_plan(problem, target, "wgmma")


@pytest.mark.parametrize(
    ("rank", "axis", "most"),
    [(1, 0, 254), (2, 0, 254), (2, 1, 254), (3, 0, 30), (3, 1, 30), (3, 2, 30)],
)
def test_an_im2col_offset_stays_one_below_what_its_bits_hold(device, rank, axis, most):
    def along(value, elsewhere):
        return tuple(value if at == axis else elsewhere for at in range(rank))

    def reaching(offset):
        """Some windows have their first tap in the image, and some their last."""
        shapes = (1, 16, *along(most // 2 + 4, 3)), (8, 16, *[2] * rank)
        pads = along(most // 2 + 1, 0)
        return layer("float16", *shapes, dilation=along(offset, 1), padding=pads)

    check(SMALL, device, **reaching(most))
    problem, target = describe_call(**reaching(most + 1))
    assert choose_plan(problem, target).algorithm != "wgmma"
    with pytest.raises(ValueError, match=f"cover up to {most + 1} positions, not {most + 2}"):
        choose_plan(problem, target, "wgmma")


@pytest.mark.parametrize(
    ("dtype", "arch", "cause"),
    [
        ("float16", "sm_80", "only sm_90"),
        ("float16", "sm_100", "only sm_90"),
        ("float32", "sm_80", "only sm_90"),
        ("float64", "sm_90", "no float64"),
    ],
)
def test_it_says_why_it_cannot(dtype, arch, cause):
    with pytest.raises(ValueError, match=cause):
        gpuconv.plan_conv2d((1, 64, 8, 8), (64, 64, 3, 3), dtype, arch=arch, algorithm="wgmma")


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_large_dense_layer_gets_it_unless_it_is_disabled(layout):
    x_shape = (64, 28, 28, 256) if layout == "NHWC" else (64, 256, 28, 28)
    problem, target = describe_call(x_shape, (256, 256, 3, 3), "float16", padding=1, layout=layout)
    assert choose_plan(problem, target).algorithm == "wgmma"
    disabled = replace(target, disabled=frozenset({"wgmma"}))
    assert choose_plan(problem, disabled).algorithm != "wgmma"
    assert choose_plan(problem, disabled, "wgmma").algorithm == "wgmma"
