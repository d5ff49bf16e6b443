"""Faults planted in the real kernels. The emulator must name each, whatever the values say."""

import shutil

import pytest

from gpuconv.errors import EmulationError
from gpuconv.families.hopper.tiles import Tile
from gpuconv.harness.validation.cover import kernel_id_of
from gpuconv.runtime import compiler
from tests.candidates import plans_for, run_plan
from tests.devices import Emulated
from tests.families.hopper.layers import layer, patch_layer, patch_plans_with, plan_with
from tests.families.matrix import arguments_of

FAULTS = {
    "no barrier in the main loop": ("pipeline.cuh", "    __syncthreads();\n", "", "race|cp.async"),
    "a loose wait": ("pipeline.cuh", "<STAGES - 2>", "<STAGES - 1>", "cp.async"),
    "no barrier before a slab": ("tile_output.cuh", "__syncthreads();  // the last", "//", "race"),
    "one element out": ("geometry.cuh", "< as_unsigned(input", "<= as_unsigned(input", "bounds"),
}

HOPPER_FAULTS = {
    "no wait for the copies": ("wgmma.cu", "stage.await_copies();", "", "mbarrier that"),
    "no wait for the products": (
        "warpgroup_accumulators.cuh",
        "ptx::wgmma_wait_group<0>();",
        "",
        "wgmma",
    ),
    "no proxy fence": ("tma_output.cuh", "ptx::fence_proxy_async();\n", "", "fence"),
    "no wait for a store": ("tma_output.cuh", "finish();\n      own", "own", "TMA store"),
    "too many bytes": ("stage_ring.cuh", "(), STAGE_BYTES)", "(), STAGE_BYTES + 16)", "deadlock"),
    "too few bytes": ("stage_ring.cuh", "(), STAGE_BYTES)", "(), FILTER_BYTES)", "byte count"),
    "a stage released early": ("wgmma.cu", "ptx::wgmma_wait_group<1>();", "", "wgmma"),
    "a ping-pong never handed over": ("wgmma.cu", "+ 1 - order", "+ 5 - order", "deadlock"),
}

BF16X6_FAULTS = {
    "no proxy fence": ("wgmma_bf16x6.cu", "ptx::fence_proxy_async();", "", "fence"),
    "two buffers of parts": (
        "wgmma_bf16x6.cu",
        "buffer_bytes == SHARED_BYTES",
        "buffer_bytes == SHARED_BYTES - BUFFER_BYTES",
        "write after read by a wgmma",
    ),
}

CLUSTER_FAULTS = {
    "sums left in a ring in use": ("split_output.cuh", "ptx::bar_sync<", "// <", "wgmma"),
    "sums that are never released": (
        "split_output.cuh",
        "leave(acc);\n    ptx::barrier_cluster_arrive",
        "leave(acc);\n    ptx::barrier_cluster_arrive_relaxed",
        "race",
    ),
    "an exit while others read": (
        "split_output.cuh",
        "add_up(sums);\n      ptx::barrier_cluster_arrive",
        "add_up(sums);\n      ptx::barrier_cluster_arrive_relaxed",
        "may have exited",
    ),
}

# Each with the filter's order under which its file runs.
PATCH_FAULTS = {
    "no proxy fence": ("dense", "cell_loader.cuh", "ptx::fence_proxy_async();", "", "fence"),
    "no wait for cp.async": ("dense", "cell_loader.cuh", "group<0>", "group<1>", "cp.async"),
    "no barrier after the first patch": (
        "dense",
        "wgmma_patch.cu",
        "ptx::bar_sync<CONSUMER_THREADS>(FIRST_PATCH_BARRIER);",
        "",
        "race",
    ),
    "weights replaced early": ("dense", "filter_by_steps.cuh", "<GROUPS - 1>", "<GROUPS>", "wgmma"),
    "a patch released early": (
        "channels_last",
        "filter_by_taps.cuh",
        "ptx::wgmma_wait_group<1>();",
        "ptx::wgmma_wait_group<2>();",
        "wgmma",
    ),
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    kernels = shutil.copytree(compiler.KERNELS_DIR, tmp_path / "kernels")

    def edit(name, old, new):
        (header,) = kernels.rglob(name)
        assert header.read_text().count(old) == 1
        header.write_text(header.read_text().replace(old, new))

    monkeypatch.setattr(compiler, "KERNELS_DIR", kernels)
    # Binaries in memory are found by their Kernel, which does not know that the source changed.
    monkeypatch.setattr(compiler, "_compile_kernel", compiler._compile_kernel.__wrapped__)
    return edit


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("algorithm", "dtype"), [("simt", "float32"), ("mma", "float16")])
def test_the_emulator_catches(plant, algorithm, dtype, fault):
    *edit, complaint = FAULTS[fault]
    plant(*edit)
    device = Emulated("sm_80")
    arguments = arguments_of(dtype, "NHWC", "odd", "none")
    arguments["x"] = arguments["x"][..., :32].copy()
    arguments["w"] = arguments["w"][:, :32]
    plans = plans_for(device, algorithm, **arguments)
    plan = [each for each in plans if kernel_id_of(each) == f"{algorithm}:{algorithm}"][-1]
    with pytest.raises(EmulationError, match=complaint) as caught:
        run_plan(device, plan, **arguments)
    assert plan.main_launch.name in str(caught.value)
    assert ".cuh:" in str(caught.value)


@pytest.mark.parametrize("fault", HOPPER_FAULTS)
def test_the_emulator_catches_in_wgmma(plant, fault):
    *edit, complaint = HOPPER_FAULTS[fault]
    plant(*edit)
    device, arguments = Emulated("sm_90"), layer("float16", (6, 64, 9, 11), (128, 64, 3, 3))
    plan = plan_with(Tile(64, 128, ping_pong=True), device, **arguments)
    with pytest.raises(EmulationError, match=complaint) as caught:
        run_plan(device, plan, **arguments)
    assert plan.main_launch.name in str(caught.value)


@pytest.mark.parametrize("fault", BF16X6_FAULTS)
def test_the_emulator_catches_in_float32_on_wgmma(plant, fault):
    *edit, complaint = BF16X6_FAULTS[fault]
    plant(*edit)
    device = Emulated("sm_90")
    arguments = layer("float32", (1, 16, 9, 11), (64, 16, 3, 3), precision="full")
    with pytest.raises(EmulationError, match=complaint):
        run_plan(device, plans_for(device, "wgmma", **arguments)[1], **arguments)


@pytest.mark.parametrize("fault", CLUSTER_FAULTS)
def test_the_emulator_catches_in_a_cluster(plant, fault):
    tile, (*edit, complaint) = Tile(64, 128, ping_pong=False, splits=4), CLUSTER_FAULTS[fault]
    plant(*edit)
    device, arguments = Emulated("sm_90"), layer("float16", (1, 64, 9, 11), (128, 64, 3, 3))
    with pytest.raises(EmulationError, match=complaint):
        run_plan(device, plan_with(tile, device, **arguments), **arguments)


@pytest.mark.parametrize("fault", PATCH_FAULTS)
def test_the_emulator_catches_in_wgmma_patch(plant, fault):
    w_view, *edit, complaint = PATCH_FAULTS[fault]
    plant(*edit)
    arguments = patch_layer((2, 192, 8, 8), (64, 192, 3, 3), "channels_last", w_view)
    device = Emulated("sm_90")
    (plan,) = patch_plans_with([Tile(64, 64, ping_pong=True)], device, sm_count=1, **arguments)
    with pytest.raises(EmulationError, match=complaint) as caught:
        run_plan(device, plan, **arguments)
    assert plan.main_launch.name in str(caught.value)
