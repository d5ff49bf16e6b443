"""The family for 1x1 filters on planes."""

import numpy as np
import pytest

import gpuconv
from gpuconv.core.target import TYPICAL_TARGETS
from gpuconv.families.igemm import pointwise
from tests.arrays import integers, lay_out, poisoned
from tests.candidates import best_of, plans_for
from tests.devices import Emulated, device_for
from tests.families.spills import check_without_spills

# Each way to copy the input: height and width, stride, the pixels of a piece, their spacing.
PIECES = {
    "16_bytes": ((8, 9), 1, 8, 1),
    "8_bytes": ((6, 10), 1, 4, 1),
    "4_bytes": ((5, 10), 1, 2, 1),
    "2_bytes": ((7, 7), 1, 1, 1),
    "half_of_16_bytes": ((9, 24), 2, 4, 2),
    "half_of_8_bytes": ((13, 12), 2, 2, 2),
}
SMALL_TILE = "pointwise_64x64x"


def layer(sizes, dtype="float16", batch=3, inputs=136, outputs=40, groups=1, **options):
    return {
        "x": integers((batch, groups * inputs, *sizes), dtype, 1),
        "w": integers((groups * outputs, inputs, 1, 1), dtype, 2),
        "groups": groups,
        **options,
    }


def check(device, arguments, prefix=SMALL_TILE):
    """The plans whose names start with `prefix` are exact and do not spill."""
    plans = plans_for(device, "pointwise", **arguments)
    plans = [plan for plan in plans if plan.candidate.startswith(prefix)]
    check_without_spills(device, plans, **arguments)
    assert {plan.main_launch.kernel.source for plan in plans} == {pointwise.SPEC.source}
    return plans


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        variants = [("sm_90", "8_bytes")]
        if metafunc.config.getoption("--full-matrix"):
            variants = [(arch, piece) for arch in TYPICAL_TARGETS for piece in PIECES]
        metafunc.parametrize("variant", variants, ids="-".join)


@pytest.mark.thorough
def test_every_tile(variant):
    arch, piece = variant
    sizes, stride, _, _ = PIECES[piece]
    plans = check(device_for(arch), layer(sizes, batch=4, outputs=270, stride=stride), "pointwise")
    assert len(plans) >= 4


@pytest.mark.parametrize("piece", PIECES)
def test_each_piece_runs_across_images_in_one_launch_without_bank_conflicts(piece):
    sizes, stride, pixels, spacing = PIECES[piece]
    device = Emulated("sm_90")
    (plan,) = check(device, layer(sizes, stride=stride))
    assert (len(plan.launches), plan.workspace_bytes) == (1, 0)
    assert f"INPUT_RUN = {pixels};" in plan.main_launch.kernel.config
    assert f"INPUT_SPACING = {spacing};" in plan.main_launch.kernel.config
    counters = device.launches[0].counters
    assert counters.shared_wavefronts == counters.ideal_shared_wavefronts


def test_aligned_planes_move_in_whole_sectors():
    device = Emulated("sm_90")
    check(device, layer((8, 16)))
    counters = device.launches[0].counters
    assert counters.global_stores.efficiency == 1
    assert counters.global_loads.efficiency > 0.9


@pytest.mark.parametrize(
    ("arch", "dtype", "sizes"),
    [
        ("sm_75", "float16", (8, 9)),
        ("sm_80", "bfloat16", (8, 9)),
        ("sm_90", "float32", (8, 9)),
        ("sm_90", "float32", (7, 7)),
    ],
)
def test_types_with_groups_ragged_channels_and_an_epilogue(arch, dtype, sizes):
    arguments = layer(sizes, dtype, inputs=75, outputs=70, groups=2, precision="fast")
    arguments["bias"] = integers((140,), dtype, 3)
    arguments["residual"] = arguments["out"] = integers((3, 140, *sizes), dtype, 4)
    check(device_for(arch), {**arguments, "activation": "relu"})


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_padding(device, mode):
    check(device, layer((4, 8), padding=((3, 0), (9, 2)), stride=(1, 2), padding_mode=mode))


@pytest.mark.parametrize("view", ["cropped", "reversed", "every_second", "offset_one_element"])
@pytest.mark.parametrize("stride", [1, 2])
def test_views_of_the_input_are_read_in_place(device, view, stride):
    arguments = layer((5, 8), stride=stride)
    arguments["x"] = lay_out(arguments["x"], view)
    # An output that is not in planes takes single stores, so these all share a kernel.
    arguments["out"] = poisoned((3, -(-5 // stride), 8 // stride, 40), "float16").transpose(
        0, 3, 1, 2
    )
    assert check(device, arguments)[0].workspace_bytes == 0


def test_non_finite_inputs_reach_their_own_pixels_only(device):
    arguments = layer((13, 12), stride=2)
    arguments["x"][:, :, :, 1::2] = np.nan  # loaded, and to be dropped
    arguments["x"][1, -1, 2, 4] = np.nan
    check(device, arguments)


@pytest.mark.parametrize("sizes", [(7, 7), (4, 4)])
def test_a_deep_layer_with_few_pixels_is_split(device, sizes):
    arguments = layer(sizes, batch=1, inputs=4104, outputs=32)
    plans = plans_for(device, "pointwise", **arguments)
    best = best_of(plans)
    assert best.candidate.startswith(("pointwise_split", "pointwise_fixup"))
    check(device, arguments, best.candidate)


def test_the_planner_prefers_it_to_a_transposing_pass():
    plan = gpuconv.plan_conv2d((32, 256, 56, 56), (64, 256, 1, 1), "float16", arch="sm_80")
    assert (plan.algorithm, plan.workspace_bytes) == ("pointwise", 0)


@pytest.mark.parametrize(
    ("taps", "dtype", "layout", "reason"),
    [
        ((1, 3), "float16", "NCHW", "filters of one tap, not 3"),
        ((1, 1), "float16", "NHWC", "channels last"),
        ((1, 1), "float32", "NCHW", 'needs precision="fast"'),
        ((1, 1), "float64", "NCHW", "no float64"),
    ],
)
def test_refusals_say_why(taps, dtype, layout, reason):
    with pytest.raises(ValueError, match=reason):
        gpuconv.plan_conv2d(
            (8, 8, 8, 8), (8, 8, *taps), dtype, layout=layout, algorithm="pointwise"
        )
