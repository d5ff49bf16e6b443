"""A filter for each sample: one launch, no scratch, and each sample's own result."""

import numpy as np
import pytest

from bench.disassembly import main_loop_of, resources_of
from gpuconv.api.calls import describe_call
from gpuconv.families.depthwise import polyphase, streaming
from gpuconv.families.direct import direct
from gpuconv.families.hopper import wgmma_bf16x6
from gpuconv.families.igemm import mma, mma_all_taps, mma_bf16x6, mma_float64, pointwise, simt
from gpuconv.families.patch import bundle, gather, patch
from gpuconv.families.stencil import stencil, toeplitz
from gpuconv.harness.accuracy import distance, exact_and_bound
from gpuconv.harness.validation.cover import kernel_id_of
from gpuconv.planner.choose import default_plan, list_plans
from gpuconv.planner.rewrites import per_sample
from gpuconv.runtime.compiler import KERNELS_DIR
from tests.arrays import VIEWS, assert_identical, integers, lay_out, normals, poisoned, spread
from tests.candidates import best_of, expected_of, kernel_id, plans_for, run_plan
from tests.devices import Emulated, device_for, modern_device
from tests.families.spills import check_without_spills

thorough = pytest.mark.thorough

DIRECT = kernel_id("direct", direct.SPEC)
SIMT = kernel_id("simt", simt.SPEC)
MMA_ALL_TAPS = kernel_id("mma", mma_all_taps.SPEC)
POINTWISE = kernel_id("pointwise", pointwise.SPEC)
STREAMING = kernel_id("depthwise", streaming.SPEC)
DEPTHWISE_STENCIL = kernel_id("depthwise", stencil.SPEC)
MMA = kernel_id("mma", mma.SPEC)
MMA_BF16X6 = kernel_id("mma", mma_bf16x6.SPEC)
WGMMA_BF16X6 = kernel_id("wgmma", wgmma_bf16x6.SPEC)
MMA_FLOAT64 = kernel_id("mma", mma_float64.SPEC)
PATCH = kernel_id("patch", patch.SPEC)
TOEPLITZ = kernel_id("depthwise", toeplitz.SPEC)
POLYPHASE = kernel_id("depthwise", polyphase.SPEC)
BUNDLE = kernel_id("grouped", bundle.SPEC)
GATHER = kernel_id("stem", gather.SPEC)
GROUPED_STENCIL = kernel_id("grouped", stencil.SPEC)

SAMPLES = 3
DENSE, ONE_TAP = ((40, 6, 8), (24, 40, 3, 3)), ((72, 6, 8), (24, 72, 1, 1))
SMALL, DEPTHWISE = ((4, 5, 6), (6, 2, 3, 2)), ((4, 9, 16), (4, 1, 5, 5))

# A kernel, one sample's shapes, the dtype, and the order of x and of each filter in memory.
HOMES = [
    (DIRECT, SMALL, "float32", "dense", "dense"),
    (DIRECT, SMALL, "complex64", "channels_last", "dense"),
    (SIMT, DENSE, "float32", "channels_last", "dense"),
    (SIMT, DENSE, "float16", "dense", "channels_last"),
    (MMA_ALL_TAPS, DENSE, "float16", "dense", "dense"),
    (POINTWISE, ONE_TAP, "bfloat16", "dense", "dense"),
    (STREAMING, DEPTHWISE, "float32", "channels_last", "dense"),
    (DEPTHWISE_STENCIL, DEPTHWISE, "float64", "dense", "dense"),
]
OTHER_HOMES = [
    (MMA, ONE_TAP, "float16", "channels_last", "dense"),
    (MMA_ALL_TAPS, DENSE, "bfloat16", "channels_last", "dense"),
    (MMA_BF16X6, DENSE, "float32", "dense", "dense"),
    (WGMMA_BF16X6, DENSE, "float32", "dense", "dense"),
    (MMA_FLOAT64, DENSE, "float64", "dense", "dense"),
    (PATCH, DENSE, "float16", "dense", "channels_last"),
    (TOEPLITZ, DEPTHWISE, "float16", "dense", "dense"),
    (POLYPHASE, ((4, 18, 32), (4, 1, 5, 5), 4), "float32", "dense", "dense"),
    (BUNDLE, ((16, 6, 8), (16, 4, 3, 3)), "float16", "dense", "dense"),
    (GATHER, ((3, 8, 8), (16, 3, 3, 3)), "float16", "dense", "dense"),
]
every_home = pytest.mark.parametrize(
    "home",
    [*HOMES, *(pytest.param(home, marks=thorough) for home in OTHER_HOMES)],
    ids=lambda home: "-".join((home[0], *home[2:])),
)


def arguments_of(shapes, dtype, x_view="dense", w_view="dense", draw=integers, samples=SAMPLES):
    """The bias rules out a view as groups. A stride may follow the two shapes."""
    x_shape, w_shape, stride = (*shapes, 1)[:3]
    sizes = [-(-size // stride) for size in x_shape[1:]]
    filters = lay_out(draw((samples * w_shape[0], *w_shape[1:]), dtype, 2), w_view)
    return {
        "x": lay_out(draw((samples, *x_shape), dtype, 1), x_view),
        "w": filters.reshape(samples, *w_shape),
        "bias": draw(w_shape[:1], dtype, 3),
        "residual": lay_out(draw((samples, w_shape[0], *sizes), dtype, 4), x_view),
        "stride": stride,
        "padding": "same_upper",
        "groups": x_shape[0] // w_shape[1],
        "operation": "per_sample",
        "rank": len(x_shape) - 1,
    }


def device_of(kernel, dtype):
    return device_for("sm_90") if kernel == WGMMA_BF16X6 else modern_device(dtype)


def best_plan(device, kernel, arguments):
    precision = "fast" if kernel == TOEPLITZ else "full"
    plans = plans_for(device, **{"precision": precision} | arguments)
    assert all((len(plan.launches), plan.workspace_bytes) == (1, 0) for plan in plans)
    return best_of(plan for plan in plans if kernel_id_of(plan) == kernel)


def check_kernel(device, kernel, arguments):
    plan = best_plan(device, kernel, arguments)
    check_without_spills(device, [plan], **arguments)
    return plan.main_launch


def moves_between_samples(launch):
    return "PER_SAMPLE = true" in launch.kernel.config


@every_home
def test_each_kernel_finds_its_sample_and_keeps_a_nan_in_it(home):
    kernel, *layer = home
    device, arguments = device_of(kernel, layer[1]), arguments_of(*layer)
    assert moves_between_samples(check_kernel(device, kernel, arguments))

    clean = expected_of(**arguments)
    arguments["x"][1] = arguments["w"][1] = np.nan
    y = run_plan(device, best_plan(device, kernel, arguments), **arguments)
    assert np.isnan(y[1]).all()
    assert_identical(y[::2], clean[::2])


@every_home
def test_rounding_is_within_the_bound(home):
    kernel, *layer = home
    device, arguments = device_of(kernel, layer[1]), arguments_of(*layer, draw=normals)
    y = run_plan(device, best_plan(device, kernel, arguments), **arguments)
    exact, bound = exact_and_bound(**arguments)
    assert (distance(y, exact) <= bound).all()


@every_home
def test_samples_may_be_reversed_broadcast_or_apart(home):
    kernel, *layer = home
    device, arguments = device_of(kernel, layer[1]), arguments_of(*layer)
    x, residual = arguments["x"], arguments["residual"]
    arguments |= {
        "x": np.broadcast_to(x[1:2], x.shape),
        "w": arguments["w"][::-1],
        "out": lay_out(np.concatenate([residual, residual]), layer[2])[::2],
    }
    check_kernel(device, kernel, arguments)


def test_the_blocks_past_the_last_sample_do_nothing(device, monkeypatch):
    monkeypatch.setattr(per_sample, "MAX_GRID", (2**31 - 1, 3, 3))
    kernel, *layer = HOMES[2]
    assert check_kernel(device, kernel, arguments_of(*layer, samples=5)).grid[1:] == (3, 2)
    too_many = plans_for(device, **arguments_of(*layer, samples=10))
    assert [plan.algorithm for plan in too_many] == ["direct"]


@thorough
def test_more_samples_than_an_axis_of_the_grid_holds(device):
    arguments = arguments_of(((1, 1, 2), (2, 1, 1, 2)), "float32", samples=2**16 + 5)
    check_kernel(device, DIRECT, arguments)
    _, across, layers = best_plan(device, SIMT, arguments).main_launch.grid
    assert across < 2**16 < 2**16 + 5 <= across * layers


@thorough
@pytest.mark.parametrize("name", ["x", "w", "residual"])
@pytest.mark.parametrize("home", [HOMES[0], HOMES[2]], ids=lambda home: home[0])
def test_samples_past_32_bit_offsets(home, name):
    kernel, *layer = home
    arguments = arguments_of(*layer)
    arguments[name] = spread(arguments[name], 0, -(2**31) - 2**16)
    check_kernel(Emulated("sm_90"), kernel, arguments | {"out": arguments["residual"]})


@pytest.mark.parametrize("name", ["x", "w", "residual"])
def test_vectors_are_only_as_long_as_every_sample_allows(name):
    kernel, shapes, dtype, *_ = HOMES[5]
    arguments = arguments_of(shapes, dtype)
    values = arguments[name]
    arguments[name] = poisoned((SAMPLES, values[0].size + 2), dtype)[:, :-2].reshape(values.shape)
    arguments[name][...] = values
    assert arguments[name].strides[0] % 16 == 4
    check_kernel(modern_device(), SIMT if name == "w" else kernel, arguments)


@pytest.mark.parametrize("view", [view for view in VIEWS if view != "offset_one_byte"])
def test_simt_reads_a_filter_with_any_strides(device, view):
    kernel, *layer = HOMES[2]
    arguments = arguments_of(*layer)
    check_kernel(device, kernel, arguments | {"w": lay_out(arguments["w"], view)})


def test_only_elements_on_odd_bytes_are_copied():
    device, arguments = Emulated("sm_90"), arguments_of(SMALL, "float32")
    arguments["w"] = lay_out(arguments["w"], "offset_one_byte")
    assert_identical(device.call(**arguments, algorithm="direct"), expected_of(**arguments))
    assert [launch.name for launch in device.launches] == ["repack_8_bit", "direct_float32"]


@pytest.mark.parametrize(
    ("kernel", "shapes", "bias"),
    [(DEPTHWISE_STENCIL, ((1, 6, 8), (1, 1, 3, 3)), True), (GROUPED_STENCIL, SMALL, False)],
)
def test_dense_samples_run_as_groups(device, kernel, shapes, bias):
    arguments = arguments_of(shapes, "float32", samples=9)
    arguments |= {"padding_mode": "reflect", "activation": "relu"}
    if not bias:
        del arguments["bias"]
    launch = check_kernel(device, kernel, arguments)
    assert not moves_between_samples(launch)
    assert launch.grid[0] < 9, "a block takes several small samples"


@pytest.mark.parametrize("samples", [1, 4])
def test_one_filter_for_all_is_a_plain_convolution(device, samples):
    kernel, *layer = HOMES[2]
    arguments = arguments_of(*layer, samples=samples)
    arguments["w"] = np.broadcast_to(arguments["w"][:1], arguments["w"].shape)
    assert not moves_between_samples(check_kernel(device, kernel, arguments))


@pytest.mark.parametrize(("samples", "inputs"), [(0, 4), (3, 0)])
def test_no_samples_and_empty_sums(device, samples, inputs):
    arguments = arguments_of(((4, 5, 6), (6, 4, 3, 2)), "float32", samples=samples)
    arguments |= {"x": arguments["x"][:, :inputs], "w": arguments["w"][:, :, :inputs]}
    assert_identical(device.call(**arguments), expected_of(**arguments))


@thorough
@pytest.mark.parametrize(
    ("kernel", "shapes", "dtype", "options"),
    [
        (DEPTHWISE_STENCIL, ((2, 90), (2, 1, 17)), "complex64", {"padding_mode": "circular"}),
        (SIMT, ((6, 3, 4, 5), (8, 3, 2, 3, 2)), "complex128", {"dilation": 2}),
        (MMA_ALL_TAPS, ((12, 40), (20, 12, 5)), "float32", {"precision": "fast"}),
        (MMA_ALL_TAPS, ((80, 5, 7), (80, 40, 3, 3)), "float16", {"padding_mode": "reflect"}),
    ],
)
def test_other_ranks_types_and_padding(kernel, shapes, dtype, options):
    arguments = arguments_of(shapes, dtype) | options
    check_kernel(modern_device(), kernel, arguments)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("size", "w_shape", "groups", "algorithms"),
    [
        (56, (64, 64, 3, 3), 1, {"mma", "wgmma"}),
        (28, (128, 128, 1, 1), 1, {"mma", "pointwise", "wgmma"}),
        (256, (3, 1, 21, 21), 3, {"depthwise"}),
        (31, (256, 1, 5, 5), 256, {"depthwise"}),
        (22, (1, 256, 6, 6), 1, {"stem"}),
    ],
)
def test_common_calls_reach_tiled_kernels(layout, size, w_shape, groups, algorithms):
    channels = groups * w_shape[1]
    x_shape = (32, channels, size, size) if layout == "NCHW" else (32, size, size, channels)
    options = {"groups": groups, "layout": layout, "operation": "per_sample", "arch": "sm_90"}
    plan = default_plan(*describe_call(x_shape, (32, *w_shape), "float16", **options))
    assert plan.algorithm in algorithms
    assert (len(plan.launches), plan.workspace_bytes) == (1, 0)


@pytest.mark.parametrize("algorithm", ["direct", "simt", "depthwise"])
def test_the_estimate_counts_every_sample(algorithm):
    options = {"groups": 32, "layout": "NHWC", "arch": "sm_90"}
    shared, own = (
        default_plan(
            *describe_call((256, 56, 56, 32), w_shape, "float32", operation=operation, **options),
            algorithm,
        )
        for operation, w_shape in (("forward", (32, 1, 3, 3)), ("per_sample", (256, 32, 1, 3, 3)))
    )
    assert own.estimated_us == pytest.approx(shared.estimated_us, rel=0.2)


@thorough
def test_the_widest_tile_pays_little_for_its_moved_pointers():
    options = {"padding": 1, "residual": (16, 64, 32, 32), "arch": "sm_80"}
    shared, own = (
        plan.main_launch.kernel
        for operation, w_shape in (("forward", (64, 3, 3, 3)), ("per_sample", (16, 64, 3, 3, 3)))
        for plan in list_plans(
            *describe_call(
                (16, 3, 32, 32), w_shape, "float32", bias=(64,), operation=operation, **options
            )
        )
        if plan.candidate == "simt_128x128x8_float32"
    )
    assert resources_of(own).spill_bytes == 0
    assert main_loop_of(own).total() < 1.01 * main_loop_of(shared).total()


def test_a_family_that_would_need_a_copy_says_so():
    call = describe_call((2, 16, 8, 8), (2, 16, 16, 3, 3), "float16", operation="per_sample")
    with pytest.raises(ValueError, match=r"algorithm='patch'.* in one launch, without a copy"):
        list_plans(*call, "patch")


def test_every_kernel_that_moves_between_samples_has_a_home():
    moving = {p.stem for p in KERNELS_DIR.rglob("*.cu") if "samples.move_to" in p.read_text()}
    assert moving == {kernel.partition(":")[2] for kernel, *_ in HOMES + OTHER_HOMES}
