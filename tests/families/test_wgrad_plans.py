"""The wgrad on any geometry, and what the planner makes of its tiles and splits."""

import math
from dataclasses import replace

import numpy as np
import pytest

from bench.disassembly import main_loop_of
from gpuconv.api.calls import describe_call
from gpuconv.core.target import typical_target
from gpuconv.families.depthwise import narrow_wgrad
from gpuconv.families.hopper import wgmma_bf16x6, wgmma_wgrad
from gpuconv.families.igemm import mma, mma_wgrad, simt_wgrad
from gpuconv.families.patch import patch_wgrad
from gpuconv.planner.choose import default_plan, list_plans
from gpuconv.planner.cost import estimate_us
from tests.arrays import poisoned
from tests.candidates import best_of, check_plans, id_of, running
from tests.families.spills import assert_no_spills
from tests.families.wgrads import check_best, random_call, wgrad_named
from tests.round_figures import ROUND_SM_90


@pytest.mark.parametrize("rank", [1, 2, pytest.param(3, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    ("family", "dtype", "view", "channels"),
    [
        ("direct", "float32", "dense", (1, 2, 3)),
        ("simt", "float32", "dense", (1, 3, 20)),
        ("mma", "float16", "channels_last", (8, 24)),
    ],
)
def test_random_geometry_on_one_tile(device, monkeypatch, family, dtype, view, channels, rank):
    for module in (simt_wgrad, mma_wgrad):
        monkeypatch.setattr(module, "TILES", module.TILES[-1:])
    for seed in range(10):
        call = random_call(seed, rank, dtype, view, channels=channels, outputs=channels)
        check_best(device, family, call)


@pytest.mark.parametrize(
    ("name", "out_view"),
    [("simt", "dense"), ("mma", "channels_last"), ("depthwise-channels", "dense")],
)
def test_a_short_sum_goes_straight_into_the_gradient(name, out_view):
    wgrad = wgrad_named(name)
    call = wgrad.call(x_shape=(1, wgrad.x_shape[1], 5, 5))
    outputs, inputs, *taps = wgrad.w_shape
    if out_view == "channels_last":
        call["out"] = np.moveaxis(poisoned((outputs, *taps, inputs), wgrad.dtype), -1, 1)
    plan = wgrad.plans(call)[0]
    assert (len(plan.launches), plan.workspace_bytes) == (1, 0)
    check_plans(wgrad.device, [plan], **call)


def layer(x_shape, w_shape, dtype, layout, arch="sm_90", **options):
    options["groups"] = x_shape[1] // w_shape[1]
    y_shape = describe_call(x_shape, w_shape, dtype, **options)[0].y.shape
    if layout == "NHWC":
        x_shape, y_shape = ((n, *rest, c) for n, c, *rest in (x_shape, y_shape))
    options |= {"operation": "grad_weight", "grad_y": y_shape, "layout": layout, "arch": arch}
    return describe_call(x_shape, w_shape, dtype, **options)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dtype", "spec"),
    [
        ((32, 256, 28, 28), (256, 256, 3, 3), "float16", mma.SPEC),
        ((32, 256, 28, 28), (256, 256, 3, 3), "float16", wgmma_wgrad.SPEC),
        ((32, 256, 28, 28), (256, 256, 3, 3), "float32", wgmma_bf16x6.WGRAD_SPEC),
        ((32, 256, 56, 56), (64, 256, 1, 1), "bfloat16", mma.SPEC),
        ((32, 3, 224, 224), (64, 3, 7, 7), "float16", mma.SPEC),
        ((8, 64, 56, 56), (64, 64, 3, 3), "complex64", simt_wgrad.SPEC),
        ((32, 144, 56, 56), (144, 1, 3, 3), "float16", narrow_wgrad.SPEC),
        ((1, 1, 4000, 4000), (1, 1, 7, 7), "float32", narrow_wgrad.SPEC),
        ((32, 256, 28, 28), (256, 8, 3, 3), "float32", narrow_wgrad.SPEC),
        ((32, 1024, 14, 14), (1024, 32, 3, 3), "float16", patch_wgrad.SPEC),
    ],
    ids=id_of,
)
def test_real_layers_fill_the_gpu_on_the_kernel_made_for_them(
    x_shape, w_shape, dtype, spec, layout
):
    problem, target = layer(x_shape, w_shape, dtype, layout, padding="same")
    if spec == mma.SPEC:
        target = typical_target("sm_80")  # which has no wgmma
    launch = default_plan(problem, target).main_launch
    assert launch.kernel.source == spec.source
    assert math.prod(launch.grid) >= 0.9 * target.sm_count


@pytest.mark.parametrize(("layout", "most_ratio"), [("NHWC", 1), ("NCHW", 1.05)])
def test_only_a_second_repack_lets_a_gemm_tie_with_patches_on_groups_of_32(layout, most_ratio):
    problem, target = layer((32, 512, 28, 28), (512, 32, 3, 3), "float16", layout, padding="same")
    choice = default_plan(problem, target)
    patches = best_of(running(patch_wgrad.SPEC, list_plans(problem, target)))
    assert patches.estimated_us <= most_ratio * choice.estimated_us
    for plan in (choice, patches):
        assert math.prod(plan.main_launch.grid) >= 0.9 * target.sm_count


@pytest.mark.parametrize("family", ["direct", "simt", "mma"])
def test_a_filter_too_large_for_partial_sums_has_plans(family):
    problem, target = layer((2, 4096, 4, 4), (4096, 4096, 3, 3), "float16", "NHWC", padding=1)
    assert {plan.workspace_bytes for plan in list_plans(problem, target, family)} == {0}


@pytest.mark.parametrize("family", ["direct", "simt", "mma", "depthwise"])
def test_a_sum_of_over_2_to_the_31_terms_counts_in_64_bits(family):
    problem, target = layer((3, 1, 2**15, 2**15), (1, 1, 3, 3), "float32", "NCHW", padding=1)
    broadcast = replace(problem.x, strides_bytes=(0, 0, 0, 4))
    plan = default_plan(replace(problem, x=broadcast, y=broadcast), target, family)
    assert "using Index = long long" in plan.main_launch.kernel.config
    assert_no_spills(plan)


@pytest.mark.thorough
def test_a_huge_remapped_volume_does_not_spill():
    images, options = (256, 64, 64, 64, 64), {"padding": 1, "padding_mode": "circular"}
    options |= {"operation": "grad_weight", "rank": 3, "grad_y": images, "arch": "sm_90"}
    plan = default_plan(*describe_call(images, (64, 64, 3, 3, 3), "float64", **options))
    assert plan.algorithm != "direct"
    assert_no_spills(plan)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "dtype", "opcode", "least_share"),
    [
        ("mma", "float16", "HMMA", 1 / 2.7),
        ("patch", "float16", "HMMA", 1 / 2.5),
        ("simt", "float32", "FFMA", 0.85),
    ],
)
def test_the_main_loop_of_a_large_layer_is_mostly_products(family, dtype, opcode, least_share):
    problem, target = layer((32, 256, 56, 56), (256, 256, 3, 3), dtype, "NHWC", padding=1)
    plans = list_plans(problem, target, family)
    # At published rates, where the products and not the latencies decide.
    best = min(
        plans,
        key=lambda it: sum(estimate_us(each.work, target, ROUND_SM_90) for each in it.launches),
    )
    loop = main_loop_of(best.main_launch.kernel)
    assert loop[opcode] >= least_share * loop.total()
    assert not loop["MUFU"], "it divides"
