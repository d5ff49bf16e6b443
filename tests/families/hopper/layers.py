"""Layers and plans for the tests of `wgmma`."""

from dataclasses import replace
from unittest import mock

from bench.disassembly import Resources
from gpuconv.api.calls import describe_call
from gpuconv.core.target import REGISTERS_PER_SM
from gpuconv.families.hopper import wgmma, wgmma_patch
from gpuconv.planner.choose import list_plans
from tests.arrays import integers, lay_out
from tests.candidates import running


def layer(dtype, x_shape, w_shape, view="channels_last", **options):
    return {
        "x": lay_out(integers(x_shape, dtype, 1), view),
        "w": lay_out(integers(w_shape, dtype, 2), "channels_last"),
        "groups": x_shape[1] // w_shape[1],
        "rank": len(x_shape) - 2,
        "layout": {3: "NCW", 4: "NCHW", 5: "NCDHW"}[len(x_shape)],
        "precision": "fast" if dtype == "float32" else "full",
        **options,
    }


def unspilled(tile):
    """With setmaxnreg, ptxas reports the registers that each thread starts with."""
    registers = REGISTERS_PER_SM // tile.threads // 8 * 8 if tile.consumers > 1 else mock.ANY
    return Resources(registers, 0, 0, 0)


def as_asked(plans):
    """Without those for other views of the layer, whose names have a suffix."""
    return [plan for plan in plans if plan.candidate == plan.main_launch.name]


def output_run(plan):
    """It is the last field of the kernel's last argument, which is of 32-bit indices."""
    return int.from_bytes(plan.main_launch.arguments[-1][-4:], "little")


def plan_with(tile, device, sm_count=2, **arguments):
    (plan,) = plans_with(tile, device, sm_count, **arguments)
    return plan


def plans_with(tile, device, sm_count=2, **arguments):
    """On few SMs, so that each block takes several tiles. A split takes only one."""
    sm_count = device.target.sm_count if tile.splits > 1 else sm_count
    problem, _ = describe_call(**arguments)
    with mock.patch.object(wgmma, "TILES", [tile]):
        plans = list_plans(problem, replace(device.target, sm_count=sm_count), "wgmma")
    return as_asked(running(wgmma.SPEC, plans))


def patch_layer(x_shape, w_shape, view="dense", w_view="dense", dtype="float16", **options):
    arguments = layer(dtype, x_shape, w_shape, view, **options)
    return arguments | {"w": lay_out(arguments["w"], w_view)}


def patch_plans_with(tiles, device, sm_count=2, **arguments):
    """The input is read where it lies, though a copy might be estimated to be faster."""
    problem, _ = describe_call(**arguments)
    with (
        mock.patch.object(wgmma_patch, "TILES", tiles),
        mock.patch.object(wgmma_patch, "_may_copy_input", return_value=False),
    ):
        plans = list_plans(problem, replace(device.target, sm_count=sm_count), "wgmma")
    return as_asked(running(wgmma_patch.SPEC, plans))
