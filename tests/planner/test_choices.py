"""Which family the estimate picks for each class of layer, in the catalogue and outside it."""

import contextlib
import functools
import itertools
import math
from dataclasses import replace

import pytest

from bench.scorecard.layers import copies_input
from gpuconv.api.calls import describe_call
from gpuconv.cases import Case, select
from gpuconv.core.options import LAYOUTS
from gpuconv.core.target import DEFAULT_ARCH, TYPICAL_TARGETS
from gpuconv.families.hopper import wgmma_patch
from gpuconv.families.patch import bundle, gather
from gpuconv.families.stencil import stencil, toeplitz
from gpuconv.harness.validation.cover import kernel_id_of
from gpuconv.planner.choose import default_plan, list_plans
from gpuconv.planner.registry import FAMILIES
from tests.candidates import kernel_id, running, runs

CATALOGUE = select("all[:211]")
TENSOR_CORE_FAMILIES = {"mma", "pointwise", "patch", "wgmma"}
# What a narrow layer gets in the place of these families, on the same units.
LIKE_FAMILY = {
    kernel_id("stem", bundle.SPEC): "patch",
    kernel_id("stem", gather.SPEC): "patch",
    kernel_id("stem", stencil.SPEC): "simt",
}
MEMORY_BOUND_FLOPS = 100  # for each element of the operands


def layer(kind, batch, inputs, side, outputs, taps, stride=1, groups=1, dilation=1):
    pad = 0 if stride == taps else dilation * (taps // 2)
    return Case(
        f"{kind}-{batch}x{inputs}x{side}-{outputs}x{taps}",
        kind,
        (batch, inputs, side, side),
        (outputs, inputs // groups, taps, taps),
        stride=(stride, stride),
        padding=((pad, pad), (pad, pad)),
        dilation=(dilation, dilation),
        groups=groups,
    )


# No network of the catalogue has these.
OTHERS = [
    layer("dense", 12, 320, 40, 320, 3),
    layer("dense", 5, 80, 75, 176, 3, stride=2),
    layer("pointwise", 24, 112, 38, 672, 1),
    layer("pointwise", 7, 1280, 19, 320, 1),
    layer("depthwise", 24, 240, 38, 240, 5, groups=240),
    layer("depthwise", 9, 728, 33, 728, 3, groups=728, dilation=2),
    layer("depthwise", 16, 48, 75, 96, 3, stride=2, groups=48),
    layer("depthwise_large", 20, 160, 44, 160, 9, groups=160),
    layer("depthwise_large", 8, 96, 56, 96, 51, groups=96),
    layer("image", 3, 1, 1531, 1, 9),
    layer("image", 1, 1, 2048, 1, 101),
    layer("grouped", 24, 96, 60, 96, 3, groups=48),
    layer("grouped", 24, 208, 30, 208, 3, groups=26),
    layer("stem", 10, 3, 299, 32, 3, stride=2),
    layer("stem", 16, 4, 256, 64, 5),
    layer("stem", 4, 64, 360, 3, 3),
]


def describe(case, dtype, layout, arch=DEFAULT_ARCH, precision="full"):
    batch, channels, *sides = case.x_shape
    x_shape = (batch, *sides, channels) if layout == "NHWC" else case.x_shape
    options = case.options | {"layout": layout, "precision": precision, "arch": arch}
    return describe_call(x_shape, case.w_shape, dtype, **options)


@functools.cache
def plans_of(case, *setting, **more):
    """The planner's choice first."""
    return sorted(list_plans(*describe(case, *setting, **more)), key=lambda plan: plan.estimated_us)


def falls_to_direct(problem, target):
    """Listing every family would take minutes here, so it stops at the first that is better."""
    direct_us = default_plan(problem, target, "direct").estimated_us
    for family in reversed(FAMILIES):
        with contextlib.suppress(ValueError):  # the family cannot compute it
            if default_plan(problem, target, family).estimated_us < direct_us:
                return False
    return True


def strays(cases, families, *setting):
    choices = {case.name: plans_of(case, *setting)[0] for case in cases}
    return {
        name: plan.candidate
        for name, plan in choices.items()
        if plan.algorithm not in families and LIKE_FAMILY.get(kernel_id_of(plan)) not in families
    }


def strays_among_products(cases, families, *setting):
    """Where memory binds, `simt` may win too: it reads the operands where they lie."""
    light = [case for case in cases if flops_per_element(case) < MEMORY_BOUND_FLOPS]
    heavy = [case for case in cases if case not in light]
    return strays(heavy, families, *setting) | strays(light, {*families, "simt"}, *setting)


def flops_per_element(case):
    return case.flops / sum(map(math.prod, (case.x_shape, case.w_shape, case.y_shape)))


def of_kinds(*kinds):
    return [case for case in CATALOGUE + OTHERS if case.kind in kinds]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("arch", TYPICAL_TARGETS)
@pytest.mark.thorough
def test_no_layer_falls_to_direct(arch, dtype, layout):
    layers = CATALOGUE + OTHERS
    assert [c.name for c in layers if falls_to_direct(*describe(c, dtype, layout, arch))] == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "arch", "families"),
    [
        ("float16", "sm_90", TENSOR_CORE_FAMILIES),
        ("float16", "sm_75", TENSOR_CORE_FAMILIES),
        ("bfloat16", "sm_86", TENSOR_CORE_FAMILIES),
        ("bfloat16", "sm_75", {"simt"}),
        ("float32", "sm_90", {"simt", *TENSOR_CORE_FAMILIES}),
        ("float64", "sm_90", {"simt", "mma"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.thorough
def test_ordinary_layers_are_matrix_products(dtype, arch, families, layout):
    assert (
        strays_among_products(of_kinds("dense", "pointwise"), families, dtype, layout, arch) == {}
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_one_channel_a_group_is_depthwise(dtype, layout):
    assert strays(of_kinds("depthwise", "depthwise_large"), {"depthwise"}, dtype, layout) == {}
    assert strays(of_kinds("image"), {"depthwise", "stem"}, dtype, layout) == {}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_narrow_groups_are_grouped(dtype, layout):
    # From 16 channels a group, a small tile of a matrix product can be full.
    narrow = [case for case in of_kinds("grouped") if case.w_shape[1] < 16]
    assert strays(narrow, {"grouped"}, dtype, layout) == {}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stems_have_their_own_kernels(layout):
    few_inputs = [case for case in of_kinds("stem") if case.w_shape[1] <= 5]
    assert strays(few_inputs, {"stem", "depthwise"}, "float16", layout) == {}
    few_outputs = [case for case in of_kinds("stem") if case.w_shape[0] <= 8]
    others = strays(few_outputs, {"stem", "patch"}, "float16", layout)
    assert all("col2im" in name for name in others.values())  # whose taps fill a GEMM's tile
    assert strays(few_outputs, {"stem"}, "float32", layout) == {}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("end", "most"), [("inputs", 12), ("outputs", 18)])
def test_one_more_channel_is_no_cliff(end, most, dtype, layout):
    def estimate_us(count):
        inputs, outputs = (count, 64) if end == "inputs" else (64, count)
        return plans_of(layer("stem", 8, inputs, 256, outputs, 3), dtype, layout)[0].estimated_us

    estimates = [estimate_us(count) for count in range(4, most + 1)]
    for count, (fewer, more) in enumerate(itertools.pairwise(estimates), 5):
        # The 17th output doubles the tile's MMAs, which sm_90 runs at 1/1.4 of its peak.
        doubles_mmas = (end, count, dtype) == ("outputs", 17, "float16")
        assert more / fewer < (1.65 if doubles_mmas else 1.55), count


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_padding_mode_keeps_a_layer_off_direct_and_adds_no_copy(dtype):
    for case in OTHERS:
        plain = {plan.candidate: plan for plan in plans_of(case, dtype, "NCHW")}
        choice = plans_of(replace(case, padding_mode="reflect"), dtype, "NCHW")[0]
        assert choice.algorithm != "direct", case.name
        more_bytes = choice.workspace_bytes - plain[choice.candidate].workspace_bytes
        # col2im keeps sums for the padded columns too, in whole sectors of eight.
        columns = 8 * math.ceil(sum(case.padding[-1]) / 8)
        pad_share = columns / case.x_shape[-1] if "col2im" in choice.candidate else 0
        assert 0 <= more_bytes <= pad_share * choice.workspace_bytes, case.name


@pytest.mark.parametrize("kind", ["dense", "pointwise"])
@pytest.mark.parametrize(("dtype", "arch"), [("float16", "sm_90"), ("bfloat16", "sm_86")])
def test_16_bit_nchw_has_tensor_cores_with_and_without_a_pass_over_the_input(dtype, arch, kind):
    def ways(case):
        plans = plans_of(case, dtype, "NCHW", arch)
        return {copies_input(plan) for plan in plans if plan.algorithm in TENSOR_CORE_FAMILIES}

    # Under a dilation of 36 no patch fits shared memory, and only the transposing plan is left.
    # A filter as large as the image is a matrix already, and so is the input. Only wgmma, which
    # needs the channels last, would copy that.
    expected = {"dilated/4": {True}} | ({} if arch == "sm_90" else {"vgg16/9": {False}})
    lacking = {case.name: ways(case) for case in of_kinds(kind) if len(ways(case)) < 2}
    assert lacking == (expected if kind == "dense" else {})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_deep_layers_of_one_sample_keep_the_sms_busy(dtype, layout):
    deep = [
        case.with_batch(1)
        for case in of_kinds("dense")
        if case.w_shape[1] >= 512 and case.w_shape[0] >= 256
    ]
    assert len(deep) > 10

    def share_of(plan):
        return math.prod(plan.main_launch.grid) / plan.target.sm_count

    for case in deep:
        plans = plans_of(case, dtype, layout)
        # A split patch needs neither a repack nor a reduction, and may win on fewer SMs.
        if "wgmma_patch_split" in plans[0].candidate:
            plans = [plan for plan in plans if not runs(plan, wgmma_patch.SPEC)]
        others = [plan for plan in plans if plan.algorithm != "wgmma"]
        assert share_of(others[0]) >= 0.7, case.name
        # wgmma splits GEMM K four ways at most, but on two thirds of the SMs it may beat mma.sync.
        assert share_of(plans[0]) >= 0.65, case.name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_16_bit_layers_of_one_sample_stay_on_tensor_cores(layout):
    single = [case.with_batch(1) for case in of_kinds("dense", "pointwise")]
    assert strays_among_products(single, TENSOR_CORE_FAMILIES, "float16", layout) == {}


def test_what_may_spread_a_nan_is_listed_only_when_it_is_allowed():
    case = layer("depthwise_large", 64, 96, 32, 96, 31, groups=96)
    full, fast = (plans_of(case, "float16", "NCHW", precision=each) for each in ("full", "fast"))
    assert runs(fast[0], toeplitz.SPEC)
    assert not running(toeplitz.SPEC, full)


def test_plain_tf32_is_listed_only_when_it_is_allowed():
    case = layer("dense", 32, 256, 28, 256, 3)
    full, fast = (plans_of(case, "float32", "NHWC", precision=each) for each in ("full", "fast"))
    assert fast[0].algorithm in TENSOR_CORE_FAMILIES
    assert fast[0].main_launch.kernel not in {plan.main_launch.kernel for plan in full}
