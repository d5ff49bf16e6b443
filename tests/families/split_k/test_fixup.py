"""Split-K that its own kernel reduces."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import gpuconv
from gpuconv.api.calls import describe_call
from gpuconv.core.target import typical_target
from gpuconv.emulator import buffers
from gpuconv.errors import EmulationError
from gpuconv.families.split_k import fixup
from gpuconv.planner.choose import default_plan, list_plans
from tests.arrays import assert_identical, integers, lay_out
from tests.candidates import arrays_of, check_plans, expected_of, plans_for, ranked, run_plan
from tests.devices import Emulated, device_for, modern_device
from tests.families.spills import check_without_spills
from tests.families.test_planted_faults import plant  # noqa: F401

NHWC = (0, 2, 3, 1)


def fixup_plan(device, algorithm, source=None, **arguments):
    plans = [it for it in plans_for(device, algorithm, **arguments) if it.main_launch.has_fixup]
    return ranked(it for it in plans if source in (None, it.main_launch.kernel.source))[0]


def layer(dtype, layout="NHWC", taps=3, channels=136, outputs=37, groups=1):
    """GEMM K is no multiple of a tile's, and the tiles have tails."""
    x = integers((1, channels * groups, 5, 7), dtype, 1)
    return {
        "x": lay_out(x.transpose(NHWC if layout == "NHWC" else range(4))),
        "w": integers((outputs * groups, channels, taps, taps), dtype, 2),
        "padding": taps // 2,
        "groups": groups,
        "layout": layout,
    }


@pytest.mark.parametrize(
    ("algorithm", "source", "arch", "arguments"),
    [
        ("mma", "mma.cu", None, layer("float16", channels=328, groups=2)),
        ("mma", "mma.cu", "sm_75", layer("float16", "NCHW")),
        ("mma", "mma_all_taps.cu", "sm_90", layer("bfloat16", channels=328)),
        ("mma", "mma_bf16x6.cu", "sm_90", layer("float32", "NCHW")),
        ("mma", "mma_float64.cu", "sm_80", layer("float64")),
        ("pointwise", "pointwise.cu", None, layer("float16", "NCHW", taps=1, channels=2056)),
        ("simt", "simt.cu", None, layer("float32", groups=2)),
        ("simt", "simt.cu", None, layer("complex128", "NCHW", channels=40)),
    ],
    ids=lambda each: each["x"].dtype.name if isinstance(each, dict) else None,
)
def test_every_gemm_is_exact_and_does_not_spill(algorithm, source, arch, arguments):
    device = device_for(arch)
    plan = fixup_plan(device, algorithm, source, **arguments)
    check_without_spills(device, [plan], **arguments)
    assert plan.launches[-1] is plan.main_launch
    assert plan.main_launch.grid[1] > 1


@pytest.mark.parametrize(("layout", "view"), [("NHWC", "dense"), ("NCHW", "offset_one_element")])
def test_the_epilogue_comes_once_after_all_splits(device, layout, view):
    shape = (1, 5, 7, 24) if layout == "NHWC" else (1, 24, 5, 7)
    out = lay_out(integers(shape, "float32", 3), view)
    epilogue = {"bias": integers([24], "float32", 4), "residual": out, "activation": "relu"}
    arguments = {**layer("float32", layout, outputs=24), **epilogue, "out": out}
    check_without_spills(device, [fixup_plan(device, "simt", **arguments)], **arguments)


@pytest.mark.parametrize(("algorithm", "dtype"), [("mma", "float16"), ("simt", "float32")])
@pytest.mark.parametrize("operation", ["grad_input", "grad_weight"])
def test_both_gradients(operation, algorithm, dtype):
    device = device_for("sm_89")  # with no dependent launch, so that a fixup is among the best
    if operation == "grad_input":
        x, w, grad_y = (1, 24, 8, 8), integers((656, 24, 3, 3), dtype, 1), (1, 656, 4, 4)
    else:
        x, w, grad_y = integers((4, 24, 32, 32), dtype, 1), (40, 24, 3, 3), (4, 40, 16, 16)
    arguments = {"x": x, "w": w, "grad_y": integers(grad_y, dtype, 2), "stride": 2, "padding": 1}
    arguments["operation"] = operation
    if operation == "grad_weight":  # in any other order it stores single weights, which never pays
        arguments["out"] = expected_of(**arguments)
        arguments |= {it: lay_out(arguments[it], "channels_last") for it in ("x", "grad_y", "out")}
    check_without_spills(device, [fixup_plan(device, algorithm, **arguments)], **arguments)


def test_bf16x6_keeps_an_infinity_that_one_split_met():
    device, arguments = modern_device(), layer("float32")
    arguments["x"][0, 4, 6, -1] = np.inf
    arguments["w"][arguments["w"] == 0] = 1
    check_plans(device, [fixup_plan(device, "mma", **arguments)], **arguments)


def test_the_bits_are_the_same_whichever_split_comes_last():
    arguments, generator = layer("float32", outputs=8, channels=40), np.random.default_rng(0)
    for name in "xw":
        arguments[name][...] = generator.normal(size=arguments[name].shape)
    with gpuconv.emulate() as gpu:
        plan = fixup_plan(gpu, "simt", **arguments)
        first = gpu.run(plan, arrays_of(arguments))
        for _ in range(3):
            shuffled = lambda launch: generator.permutation(math.prod(launch.grid))  # noqa: E731
            assert_identical(gpu.run(plan, arrays_of(arguments), shuffled), first)
    assert plan.main_launch.grid[1] > 2, "two splits commute"
    np.testing.assert_allclose(first, expected_of(**arguments), atol=1e-4)


@pytest.mark.parametrize("left_over", [0, 1, 0xFF, int.from_bytes(b"\1another", "little")])
def test_the_scratch_may_hold_anything_such_as_the_counts_of_a_launch_that_was_cut_short(
    monkeypatch, left_over
):
    def allocate(size_bytes, poisoned):
        memory = poisoning(size_bytes, poisoned)
        memory[: size_bytes // 8 * 8].view(np.uint64)[...] = left_over
        return memory

    poisoning = buffers._allocate
    monkeypatch.setattr(buffers, "_allocate", allocate)
    device, arguments = Emulated("sm_90"), layer("float32", outputs=8, channels=40)
    check_plans(device, [fixup_plan(device, "simt", **arguments)], **arguments)


def test_a_launch_may_run_again_with_the_same_tag_and_scratch():
    device, arguments = Emulated("sm_90"), layer("float32", outputs=8, channels=40)
    out = integers((1, 5, 7, 8), "float32", 3)
    arguments |= {"residual": out, "out": out}
    plan, expected = fixup_plan(device, "simt", **arguments), expected_of(**arguments)
    expected = expected_of(**arguments | {"residual": expected})
    twice = replace(plan, launches=(*plan.launches, plan.main_launch))
    assert_identical(run_plan(device, twice, **arguments), expected)


def test_the_work_counts_the_bytes_that_move():
    device, arguments = Emulated("sm_90"), layer("float16", channels=328, outputs=64)
    plan = fixup_plan(device, "mma", "mma.cu", **arguments)
    run_plan(device, plan, **arguments)
    launch, stores = plan.main_launch, device.launches[-1].counters.global_stores
    pixels, channels, _ = map(int, launch.name.split("_")[-2].split("x"))
    counts = fixup.Fixup(launch.block[0], 4 * pixels * channels).counts(launch.grid[1])
    slices_bytes = stores.bytes_used - math.prod(plan.output_shape) * 2
    assert 2 * slices_bytes == math.prod(launch.grid) * counts.l2_bytes
    assert stores.efficiency == 1


FAULTS = {
    "no barrier before the release": ("fixup.cuh", "team.sync();  // so", "//", "no release"),
    "no release": ("ptx_ordering.cuh", "atom.acq_rel.", "atom.acquire.", "no release"),
    "no acquire": ("ptx_ordering.cuh", "atom.acq_rel.", "atom.release.", "no acquire"),
    "a narrow scope": ("ptx_ordering.cuh", "acq_rel.gpu", "acq_rel.cta", "unknown form"),
    "no barrier after the acquire": ("fixup.cuh", "team.sync();  // and", "//", "race"),
    "a split that is not the last": ("fixup.cuh", "(splits - 1)", "(splits - 2)", "undo|acquire"),
    "a store for the swap": (
        "fixup.cuh",
        "atom_relaxed_gpu_cas(counter(), found, tag)",
        "st_relaxed_gpu(counter(), tag)",
        "undo another",
    ),
    "a counter taken for zero": ("fixup.cuh", "~COUNT_MASK) != tag", "0) != 0", "never written"),
    "a counter in a slice": ("fixup.cuh", "COUNTER_BYTES = 128", "COUNTER_BYTES = 0", "a counter"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_emulator_catches(plant, fault):  # noqa: F811
    *edit, complaint = FAULTS[fault]
    plant(*edit)
    device, arguments = Emulated("sm_80"), layer("float32", outputs=8, channels=40)
    with pytest.raises(EmulationError, match=complaint):
        run_plan(device, fixup_plan(device, "simt", **arguments), **arguments)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
def test_a_deep_layer_of_one_image_takes_one_launch(arch):
    problem, _ = describe_call((1, 512, 28, 28), (256, 512, 1, 1), "float32")
    (launch,) = default_plan(problem, typical_target(arch)).launches
    assert launch.has_fixup


def test_a_counter_holds_the_splits_of_any_layer():
    for channels, dtype in itertools.product((2**12, 2**16), ("float16", "float32")):
        problem, target = describe_call((1, channels, 3, 3), (8, channels, 3, 3), dtype)
        launches = [plan.main_launch for plan in list_plans(problem, target)]
        splits = [launch.grid[1] for launch in launches if launch.has_fixup]
        assert 1 < min(splits) <= max(splits) <= fixup.MOST_SPLITS
