"""wgmma's clusters, whose blocks split GEMM K."""

from dataclasses import replace

import numpy as np
import pytest

from bench.disassembly import disassemble
from gpuconv.api.calls import describe_call
from gpuconv.core.target import typical_target
from gpuconv.families.hopper import wgmma
from gpuconv.families.hopper.clusters import resident_blocks
from gpuconv.families.hopper.tiles import TILES, Tile
from gpuconv.planner.choose import list_plans
from tests.arrays import assert_identical
from tests.candidates import best_of, check_plans, constants_of, expected_of, run_plan, running
from tests.devices import Emulated, device_for
from tests.families.hopper.layers import layer, plan_with
from tests.families.hopper.test_wgmma import with_epilogue

SPLIT = Tile(112, 128, ping_pong=False, splits=4)
ONE_CONSUMER = Tile(64, 64, ping_pong=False, splits=4)
KINDS = pytest.mark.parametrize("tile", [SPLIT, ONE_CONSUMER], ids=lambda tile: tile.name)


@pytest.fixture
def device():
    return device_for("sm_90")


def check(tile, device, sm_count=2, **arguments):
    plan = plan_with(tile, device, sm_count, **arguments)
    check_plans(device, [plan], **arguments)
    return plan


def test_each_tile_has_a_name_of_its_own():
    assert len({tile.name for tile in TILES}) == len(TILES)


@KINDS
@pytest.mark.parametrize("rank", [2, pytest.param(3, marks=pytest.mark.thorough)])
def test_a_cluster_finds_the_windows_of_any_geometry_and_group(device, tile, rank):
    random = np.random.default_rng([rank, tile.pixels])
    for _ in range(4):
        (batch, groups), sizes = (
            random.integers(1, 3, 2),
            random.integers(5, (14, 8)[rank - 2], rank),
        )
        arguments = layer(
            "float16",
            (batch, groups * 80, *sizes),
            (groups * 136, 80, *random.integers(2, 4, rank)),
            stride=random.integers(1, 3, rank),
            dilation=random.integers(1, 3, rank),
            padding=random.integers(0, 3, (rank, 2)),
        )
        check(tile, device, sm_count=4, **arguments)


def test_a_cluster_reads_the_operands_of_its_tile_once():
    """So w is read for each tile of pixels, and x for each tile of channels."""
    device, arguments = Emulated("sm_90"), layer("float16", (1, 512, 16, 16), (256, 512, 1, 1))
    check(SPLIT, device, **arguments)
    read_bytes = device.launches[-1].counters.global_loads.bytes_used
    assert read_bytes == 2 * arguments["x"].nbytes + 3 * arguments["w"].nbytes


@pytest.mark.parametrize("inputs", [8 * 64, 8 * 64 + 16, 10 * 64 + 8, 11 * 64])
def test_splits_of_unequal_length_and_a_tail_in_the_last(device, inputs):
    plan = check(SPLIT, device, **layer("float16", (2, inputs, 9, 7), (40, inputs, 1, 1)))
    assert (len(plan.launches), plan.workspace_bytes) == (1, 0)


def test_splits_that_hold_only_the_tail(device):
    check(SPLIT, device, **layer("float16", (2, 24, 9, 7), (40, 24, 3, 3), padding=1))


@pytest.mark.parametrize(
    ("view", "outputs", "side", "run"),
    [
        ("dense", 136, 8, 4),
        ("dense", 136, 7, 1),
        ("channels_last", 132, 7, 4),
        ("channels_last", 7, 7, 1),
    ],
)
def test_a_split_adds_its_epilogue_once_whatever_the_alignment(device, view, outputs, side, run):
    arguments = with_epilogue(
        layer("float16", (3, 64, side, side), (outputs, 64, 3, 3), padding=1), view
    )
    arguments["out"] = arguments["residual"]
    assert constants_of(check(SPLIT, device, **arguments))["OUTPUT_RUN"] == str(run)


def test_splits_are_added_in_the_order_of_their_ranks(device):
    """Only ((a + b) + c) + d loses the 1 and keeps the 2."""
    arguments = layer("bfloat16", (1, 512, 4, 4), (8, 512, 1, 1))
    arguments["w"][...], arguments["x"][...] = 1, 0
    arguments["x"][0, ::128] = np.reshape([2.0**30, 1, -(2.0**30), 2], (4, 1, 1))
    y = run_plan(device, plan_with(SPLIT, device, **arguments), **arguments)
    assert_identical(y, np.full_like(y, 2))


@KINDS
def test_a_nan_stays_in_its_windows(device, tile):
    arguments = layer("float16", (2, 64, 9, 9), (136, 64, 3, 3))
    arguments["x"][0, 3, 0, 0] = arguments["x"][1, 63, 8, 8] = np.nan
    assert np.isnan(expected_of(**arguments)).sum() == 2 * 136
    check(tile, device, **arguments)


@KINDS
def test_the_disassembly_has_a_cluster_s_instructions(device, tile):
    plan = plan_with(tile, device, **layer("float16", (2, 64, 9, 9), (136, 64, 3, 3)))
    assert "UCGABAR_ARV" in disassemble(plan.main_launch.kernel)


@pytest.mark.parametrize(
    ("sm_count", "cluster", "blocks"),
    [(132, 1, 132), (132, 2, 132), (132, 4, 116), (114, 4, 100), (1, 2, 0)],
)
def test_clusters_fit_however_the_sms_lie(sm_count, cluster, blocks):
    assert resident_blocks(cluster, replace(typical_target("sm_90"), sm_count=sm_count)) == blocks


@pytest.mark.parametrize(("batch", "is_split"), [(1, True), (64, False)])
def test_the_planner_splits_only_where_pixels_are_few(batch, is_split):
    shapes = (batch, 14, 14, 512), (512, 512, 3, 3)
    problem, target = describe_call(*shapes, "float16", stride=2, padding=1, layout="NHWC")
    best = best_of(running(wgmma.SPEC, list_plans(problem, target, "wgmma")))
    assert ("split" in best.candidate) == is_split
