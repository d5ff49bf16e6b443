"""1-D and 3-D on every kernel: each path exactly, seeded random geometry, and far offsets."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import gpuconv
from bench.disassembly import main_loop_of
from gpuconv import reference
from gpuconv.api.calls import describe_call
from gpuconv.families.common.views import is_line
from gpuconv.families.depthwise import streaming
from gpuconv.families.direct import direct
from gpuconv.families.igemm import mma, mma_all_taps, mma_bf16x6, mma_float64, pointwise, simt
from gpuconv.families.patch import bundle, gather, patch
from gpuconv.families.stencil import stencil, toeplitz
from gpuconv.harness.views import untouched
from gpuconv.planner.rewrites.merge_axes import with_fewest_axes
from tests.arrays import assert_identical, integers, spread
from tests.candidates import check_every_candidate, check_plans, constants_of, id_of
from tests.devices import Emulated, device_for, modern_device
from tests.families.ranks import KERNELS, Layer, random_layer
from tests.families.spills import assert_no_spills, check_without_spills

FAST = {"precision": "fast"}
CUBE = (3, 3, 3)
UNEVEN = {"stride": (2, 1, 1), "dilation": (3, 2, 1), "padding": ((4, 1), (0, 3), (1, 1))}


def causal(taps, dilation=1):
    return {"padding": (((taps - 1) * dilation, 0),), "dilation": dilation}


VOLUMES = {
    "direct": Layer(direct.SPEC, (2, 4, 5, 4, 3), (6, 2, 2, 3, 2), options=UNEVEN, view="reversed"),
    "simt": Layer(
        simt.SPEC, (2, 3, 4, 5, 6), (20, 3, *CUBE), {"TAP_MASKS": "true"}, dtype="float32"
    ),
    "mma, repacked": Layer(mma.SPEC, (2, 12, 4, 5, 6), (24, 12, *CUBE), {"SPLIT_K": "false"}),
    "mma, split-K and remapped": Layer(
        *(mma.SPEC, (1, 64, 3, 2, 4), (16, 64, *CUBE), {"SPLIT_K": "true"}),
        options={"padding_mode": "reflect"},
        view="channels_last",
        has_epilogue=True,
    ),
    "mma, too many taps for a mask": Layer(
        mma.SPEC, (1, 8, 5, 2, 3), (8, 8, 29, 2, 2), {"TAP_MASKS": "false"}, view="channels_last"
    ),
    "mma, a filter as large as the volume": Layer(
        mma.SPEC, (2, 8, 2, 3, 4), (16, 8, 2, 3, 4), {"ONE_TAP": "true"}, {"padding": 0}
    ),
    "all taps": Layer(mma_all_taps.SPEC, (1, 16, 4, 3, 5), (16, 16, 3, 1, 3)),
    "bf16x6": Layer(mma_bf16x6.SPEC, (1, 5, 4, 5, 6), (16, 5, *CUBE), dtype="float32"),
    "pointwise": Layer(
        pointwise.SPEC, (2, 16, 5, 4, 8), (24, 16, 1, 1, 1), options={"stride": 2, "padding": 1}
    ),
    "an embedding": Layer(
        mma.SPEC, (1, 3, 4, 8, 16), (24, 3, 2, 4, 8), {"AXES": "4"}, {"stride": (2, 4, 8)}
    ),
    "patch": Layer(
        patch.SPEC, (2, 40, 6, 7, 8), (24, 40, *CUBE), options=UNEVEN, has_epilogue=True
    ),
    "bundle, copied": Layer(
        bundle.SPEC,
        (2, 32, 3, 5, 9),
        (32, 4, *CUBE),
        {"CHANNEL_VECTORS": "true"},
        view="channels_last",
    ),
    "gather": Layer(
        *(gather.SPEC, (2, 3, 5, 9, 12), (24, 3, 2, 3, 5)),
        options={"stride": (1, 2, 2), "padding_mode": "circular"},
    ),
    "streaming": Layer(
        streaming.SPEC, (2, 8, 6, 9, 7), (8, 1, *CUBE), {}, UNEVEN, view="channels_last"
    ),
    "stencil, slices that share inputs": Layer(
        *(stencil.SPEC, (2, 2, 11, 9, 12), (2, 1, *CUBE), {"SLICE_STRIDE": "2"}, UNEVEN),
        dtype="float32",
        has_epilogue=True,
    ),
    "stencil, chunks of slices": Layer(
        *(stencil.SPEC, (1, 1, 3, 9, 40), (1, 1, 41, 2, 3), {"IS_CHUNKED": "true"}),
        options={"padding_mode": "symmetric"},
        dtype="float64",
        arch="sm_75",
    ),
    "toeplitz": Layer(toeplitz.SPEC, (2, 2, 11, 6, 16), (2, 1, 3, 5, 5), options=FAST),
}

LINES = {
    "streaming down the batch": Layer(
        streaming.SPEC, (5, 3, 40), (3, 1, 4), options=causal(4), has_epilogue=True
    ),
    "a dilation as rows": Layer(
        streaming.SPEC, (2, 2, 160), (2, 1, 3), {"TAP_ROWS": "3"}, causal(3, 16), has_epilogue=True
    ),
    "stencil, long chunks": Layer(
        *(stencil.SPEC, (1, 1, 1400), (1, 1, 1101)),
        {"HAS_LONG_CHUNKS": "true", "IS_CHUNKED": "true", "SKIPS_COLUMNS": "true"},
        options={"padding": ((700, 150),)},
        dtype="float32",
    ),
    "stencil, transposed, with zeros skipped in phases": Layer(
        *(stencil.SPEC, (1, 4, 400), (4, 1, 130), {"SKIPS_COLUMNS": "true"}, causal(130, 3)),
        view="channels_last",
    ),
    "stencil, decimating": Layer(
        *(stencil.SPEC, (1, 1, 999), (1, 1, 33), {"COLUMN_STRIDE": "8"}),
        options={"stride": 8, "padding_mode": "replicate"},
        dtype="float32",
    ),
    "toeplitz, wrapped": Layer(
        toeplitz.SPEC, (1, 2, 2400), (2, 1, 1030), {"WRAPS": "true"}, causal(1030) | FAST
    ),
    "patch": Layer(patch.SPEC, (2, 24, 300), (24, 24, 5), options={"dilation": 3}),
}

LAYERS = {f"3-D {name}": layer for name, layer in VOLUMES.items()}
LAYERS |= {f"1-D {name}": layer for name, layer in LINES.items()}


@pytest.mark.parametrize("name", LAYERS)
def test_each_path_is_exact_and_keeps_a_nan_in_its_windows(name):
    layer = LAYERS[name]
    device, arguments = device_for(layer.arch) if layer.arch else modern_device(), layer.arguments()
    plan, *_ = layer.plans(device, arguments)
    check_without_spills(device, [plan], **arguments)
    if layer.spec is not toeplitz.SPEC:  # which may spread it
        arguments["x"][(-1, -1, *(size // 2 for size in layer.x_shape[2:]))] = np.nan
        arguments["x"][(0,) * len(layer.x_shape)] = np.inf
        check_plans(device, [plan], **arguments)


@pytest.mark.parametrize("name", ["patch", "streaming", "stencil, slices that share inputs"])
def test_a_volume_of_no_slices_is_all_padding(name, device):
    layer = VOLUMES[name]
    arguments = layer.arguments()
    arguments["x"] = arguments["x"][:, :, :0]
    arguments["padding"] = ((9, layer.x_shape[2] - 4), *UNEVEN["padding"][1:])
    check_plans(device, layer.plans(device, arguments)[:1], **arguments)


@pytest.mark.thorough
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("spec", KERNELS, ids=id_of)
def test_random_geometry(spec, rank, is_full):
    device = modern_device("float64" if spec is mma_float64.SPEC else None)
    # In 1-D only the sliding windows have paths of their own.
    wanted = (
        20 if is_full else 4 if spec in (stencil.SPEC, toeplitz.SPEC) else 2 if rank == 3 else 1
    )
    checked = 0
    for seed in range(10 * wanted):
        layer = random_layer(spec, rank, seed)
        arguments = layer.arguments()
        if checked < wanted and (plans := layer.plans(device, arguments)):
            check_without_spills(device, [plans[seed % len(plans)]], **arguments)
            checked += 1
    assert checked == wanted


@pytest.mark.thorough
def test_a_volume_of_doubles_with_a_residual_lists_only_tiles_that_do_not_spill():
    shapes = (1, 8, 6, 6, 4), (128, 8, 2, 3, 3)
    layer = Layer(mma_float64.SPEC, *shapes, dtype="float64", has_epilogue=True)
    plans = layer.plans(device_for("sm_90"), layer.arguments())
    assert plans
    for plan in plans:
        assert_no_spills(plan)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["mma, too many taps for a mask", "patch", "gather", "streaming", "toeplitz"]
)
def test_slices_that_lie_far_apart(name):
    layer, device = replace(VOLUMES[name], constants={"Index": "long long"}), Emulated("sm_90")
    arguments = layer.arguments()
    arguments["x"] = spread(arguments["x"], 2, -(2**32))
    check_without_spills(device, [layer.plans(device, arguments)[0]], **arguments)


@pytest.mark.parametrize(("sizes", "taps"), [((1040, 2048, 2048), CUBE), ((2**32 + 64,), (31,))])
def test_the_last_corner_of_an_image_past_2_to_the_32(sizes, taps):
    shape, rank = (1, 1, *sizes), len(sizes)
    x = untouched(shape, np.dtype("float16"), None)
    corner = (..., *(slice(-2 * count, None) for count in taps))
    x[corner] = integers(x[corner].shape, "float16", 1)
    w = integers((1, 1, *taps), "float16", 2)
    layer = Layer(stencil.SPEC, shape, w.shape, {"Index": "long long"})
    call = {"x": x, "w": w, "padding": "same", "rank": rank}
    plan, *_ = layer.plans(Emulated("sm_90"), call)

    with gpuconv.emulate("sm_90") as gpu:
        y = gpu.run(plan, {"x": x, "w": w}, lambda launch: range(launch.grid[0])[-1:])
    expected = getattr(reference, f"conv{rank}d")(x[corner], w, padding="same")
    last = (..., *[slice(-2, None)] * rank)
    assert expected[last].any()
    assert_identical(y[last], expected[last])


def test_a_long_causal_filter_skips_its_zeros_and_shares_no_bank():
    layer = Layer(stencil.SPEC, (1, 1, 2560), (1, 1, 2560), {}, causal(2560), "float32")
    device, arguments = Emulated("sm_90"), layer.arguments()
    plan = next(each for each in layer.plans(device, arguments) if "1x20x1" in each.candidate)
    check_plans(device, [plan], **arguments)
    counters = device.launches[-1].counters
    assert 0.5 < counters.executed("fma") * 32 / 2560**2 < 0.7
    assert counters.shared_wavefronts <= 1.02 * counters.ideal_shared_wavefronts
    loop = main_loop_of(plan.main_launch.kernel)
    assert loop["FFMA"] >= 0.9 * loop.total()


@pytest.mark.parametrize("operation", ["forward", "grad_input", "grad_weight"])
def test_a_picture_of_one_column_runs_as_a_line(device, operation):
    x, w = integers((2, 3, 90, 1), "float32", 1), integers((3, 1, 5, 1), "float32", 2)
    arguments = {"x": x, "w": w, "stride": 2, "padding": (3, 0), "groups": 3}
    if operation != "forward":
        arguments |= {"operation": operation, "grad_y": integers((2, 3, 46, 1), "float32", 3)}
        arguments |= {"x": x.shape} if operation == "grad_input" else {"w": w.shape}
    assert is_line(with_fewest_axes(describe_call(**arguments)[0]))
    check_every_candidate(device, "depthwise", **arguments)


def test_flat_filters_run_on_two_axes_where_the_strides_allow(device):
    merged = set()
    filters = [taps for taps in itertools.product((1, 2), repeat=3) if 1 in taps]
    for taps, view, batch in itertools.product(filters, ("dense", "cropped"), (1, 2)):
        stride = (1 + (batch == 1), 1, 1)
        layer = Layer(direct.SPEC, (batch, 2, 5, 4, 3), (3, 2, *taps), {}, {"stride": stride})
        layer = replace(layer, view=view, has_epilogue=True)
        arguments = layer.arguments()
        [plan] = layer.plans(device, arguments)
        check_plans(device, [plan], **arguments)
        if constants_of(plan)["AXES"] == "2":
            merged.add((taps, view, batch))
    assert {((2, 1, 1), "dense", 2), ((1, 1, 2), "dense", 2), ((1, 2, 2), "cropped", 1)} <= merged
    assert not {((1, 2, 2), "dense", 2), ((2, 1, 1), "cropped", 2)} & merged
