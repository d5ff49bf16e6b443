"""The stencil kernel: each of its paths exactly, its main loop, and that it takes every problem."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest

import gpuconv
from bench.disassembly import main_loop_of
from gpuconv.api.calls import describe_call
from gpuconv.families.stencil import stencil
from gpuconv.planner.choose import list_plans
from tests.arrays import DTYPES, integers, lay_out
from tests.candidates import best_of, check_plans, constants_of, plans_for, run_plan, running
from tests.devices import Emulated, device_for
from tests.families.spills import check_without_spills

HUGE = 2**31 - 1


@dataclass(frozen=True)
class Path:
    """A problem, and the constants of the path that at least one of its candidates must take."""

    family: str
    x_shape: tuple
    w_shape: tuple
    constants: dict
    options: dict = field(default_factory=dict)
    dtype: str = "float32"
    view: str = "dense"
    arch: str | None = None


PATHS = {
    "zeros skipped on all sides": Path(
        "depthwise",
        (3, 2, 9, 14),
        (2, 1, 21, 21),
        {"SKIPS_ROWS": "true", "WHOLE_ROW_INPUTS": "14"},
        {"padding": 10},
    ),
    "skewed vectors, and rows left over": Path(
        "depthwise",
        (1, 1, 37, 136),
        (1, 1, 11, 7),
        {"PLANE_PIECE": "4", "PLANE_SKEW": "1", "FROM_REGISTERS": "true"},
        {"padding": (5, 3)},
        dtype="bfloat16",
    ),
    "a filter in chunks of rows": Path(
        "depthwise",
        (1, 1, 9, 120),
        (1, 1, 241, 1),
        {"IS_CHUNKED": "true", "ASYNC_COPIES": "false", "PADDING": "Padding::reflect"},
        {"padding": (120, 0), "padding_mode": "reflect"},
        arch="sm_75",
    ),
    "a filter in chunks of columns": Path(
        "depthwise", (1, 1, 2, 200), (1, 1, 1, 101), {"IS_CHUNKED": "true"}, dtype="float64"
    ),
    "a multiplier, in phases, transposed": Path(
        "depthwise",
        (2, 20, 11, 13),
        (40, 1, 3, 2),
        {"PLANE_CHANNELS_LAST": "true", "PLANE_PIECE": "4", "ROW_STRIDE": "2"},
        {"padding": 2, "stride": (2, 1), "dilation": (3, 2)},
        dtype="float16",
        view="channels_last",
    ),
    "runs longer than a tile": Path(
        "depthwise",
        (1, 8, 9, 10),
        (8, 1, 3, 3),
        {"OUTPUT_PIECE": "8", "TILE_COLUMNS": "4", "FROM_REGISTERS": "false"},
        dtype="float16",
        view="channels_last",
    ),
    "the largest stride and dilation": Path(
        "depthwise",
        (2, 3, 5, 6),
        (3, 1, 2, 2),
        {"Index": "long long"},
        {"stride": (HUGE, 1), "dilation": (1, HUGE), "padding": ((0, 0), (HUGE, 1))},
        view="reversed",
    ),
    "small planes that share a block": Path(
        "grouped",
        (5, 32, 14, 14),
        (32, 16, 3, 3),
        {"STAGGERED_WEIGHTS": "true", "MULTIPLIED_COLUMNS": "7", "FROM_REGISTERS": "false"},
        {"padding": 1, "stride": 2},
    ),
    "tiles that overhang their groups": Path(
        "grouped",
        (1, 6, 6, 9),
        (33, 2, 2, 3),
        {"OUTPUT_CHANNELS_LAST": "true", "COLUMN_DILATION": "1", "FROM_REGISTERS": "false"},
        {"padding": 3, "dilation": 2, "padding_mode": "circular"},
        view="channels_last",
    ),
    "few outputs from chunks of channels": Path(
        "stem",
        (1, 301, 6, 20),
        (3, 301, 1, 3),
        {"IS_CHUNKED": "true", "COLUMN_DILATION": "2"},
        {"dilation": 2},
    ),
}


def stencil_plans(plans):
    plans = running(stencil.SPEC, plans)
    assert plans
    return plans


def check_stencils(device, family, **arguments):
    plans = stencil_plans(plans_for(device, family, **arguments))
    check_without_spills(device, plans, **arguments)
    return plans


def arguments_of(path, dtype, view):
    x = lay_out(integers(path.x_shape, dtype, 1), view)
    groups = path.x_shape[1] // path.w_shape[1]
    return {"x": x, "w": integers(path.w_shape, dtype, 2), "groups": groups, **path.options}


@pytest.mark.parametrize("name", PATHS)
def test_path(name):
    path = PATHS[name]
    arguments = arguments_of(path, path.dtype, path.view)
    plans = check_stencils(device_for(path.arch), path.family, **arguments)
    assert any(path.constants.items() <= constants_of(plan).items() for plan in plans)


def test_paths_in_other_types_and_layouts(is_full, device):
    settings = list(itertools.product(PATHS.values(), DTYPES, ("dense", "channels_last")))
    for path, dtype, view in settings if is_full else settings[1:2]:
        check_stencils(device, path.family, **arguments_of(path, dtype, view))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("arch", "dtype", "taps"),
    [("sm_100", "float32", 13), ("sm_120", "float32", 31), ("sm_100", "float64", 11)],
)
def test_a_tall_tile_keeps_no_windows_between_passes_of_the_filter(arch, dtype, taps):
    """From sm_100 the compiler would keep the windows in registers, and spill."""
    x, w = integers((1, 2, 20 + taps, 23 + taps), dtype), integers((2, 1, taps, taps), dtype, 2)
    plans = check_stencils(device_for(arch), "depthwise", x=x, w=w, groups=2)
    assert any(constants_of(plan)["TILE_ROWS"] == "7" for plan in plans)


def test_epilogue_in_place(device):
    x = lay_out(integers((2, 3, 13, 21), "float32"), "channels_last")
    w = integers((16, 3, 3, 3), "float32")
    out = lay_out(integers((2, 16, 6, 10), "float32", 3), "channels_last")
    epilogue = {"bias": integers((16,), "float32", 4), "residual": out, "activation": "relu"}
    plans = check_stencils(device, "stem", x=x, w=w, stride=2, out=out, **epilogue)
    assert {constants_of(plan)["FROM_REGISTERS"] for plan in plans} == {"true", "false"}


def test_nan_stays_in_its_windows(device):
    path = PATHS["skewed vectors, and rows left over"]
    arguments = arguments_of(path, path.dtype, path.view)
    arguments["x"][0, 0, 20, 67] = np.nan
    for plan in check_stencils(device, path.family, **arguments):
        y = run_plan(device, plan, **arguments)
        assert np.isnan(y.astype(np.float32)).sum() == np.prod(path.w_shape)


def test_a_large_filter_on_a_small_plane_multiplies_no_zeros():
    device, size = Emulated("sm_90"), 16
    x, w = integers((2, 1, size, size), "float32", 1), integers((1, 1, 31, 31), "float32", 2)
    plans = stencil_plans(plans_for(device, "depthwise", x=x, w=w, padding=15))
    plan = next(plan for plan in plans if "1x16x1" in plan.candidate)
    check_plans(device, [plan], x=x, w=w, padding=15)
    # One warp has all the outputs, a row to a lane, and each output meets each input once.
    assert device.launches[-1].counters.executed("fma") == size**3


@pytest.mark.parametrize(
    ("family", "x_shape", "w_shape"),
    [
        ("depthwise", (8, 1, 500, 500), (1, 1, 51, 51)),
        ("grouped", (32, 96, 64, 64), (96, 16, 3, 3)),
    ],
)
def test_main_loop_is_mostly_products(family, x_shape, w_shape):
    options = {"padding": "same", "groups": x_shape[1] // w_shape[1], "arch": "sm_90"}
    plans = stencil_plans(
        list_plans(*describe_call(x_shape, w_shape, "float32", **options), family)
    )
    loop = main_loop_of(best_of(plans).main_launch.kernel)
    assert loop["FFMA"] >= 0.85 * loop.total()


@pytest.mark.parametrize(
    ("family", "groups", "inputs", "outputs"),
    [("depthwise", 16, 1, 1), ("depthwise", 2, 1, 70), ("grouped", 2, 32, 8), ("stem", 1, 999, 5)],
)
def test_every_problem_fits_the_smallest_shared_memory(family, groups, inputs, outputs):
    steps = [(1, 1), (4, 1), (3, 4), (4, 9), (HUGE, 1), (1, HUGE)]
    filters = [(1, 1), (3, 72), (1000, 1), (300, 300)]
    for (stride, dilation), taps, layout in itertools.product(steps, filters, ("NCHW", "NHWC")):
        channels = groups * inputs
        plan = gpuconv.plan_conv2d(
            (2, channels, 90, 90) if layout == "NCHW" else (2, 90, 90, channels),
            (groups * outputs, inputs, *taps),
            "float64",
            stride=stride,
            dilation=dilation,
            padding="same_upper",
            groups=groups,
            layout=layout,
            algorithm=family,
            arch="sm_75",
        )
        assert plan.main_launch.shared_bytes <= plan.target.limits.shared_bytes_per_block
