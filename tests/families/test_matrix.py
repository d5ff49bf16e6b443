"""Each tile builds without spills and is exact, and none escapes the tests."""

import itertools
from collections import defaultdict
from dataclasses import replace

import pytest

from gpuconv.cases import select
from gpuconv.core.options import LAYOUTS
from gpuconv.core.target import DEFAULT_ARCH, typical_target
from gpuconv.families.igemm import mma_bf16x6
from gpuconv.harness.validation.cover import kernel_id_of, tile_of
from gpuconv.harness.validation.scenario import REAL_DTYPES, Scenario
from gpuconv.harness.validation.trials import HostTrial
from gpuconv.planner.registry import FAMILIES
from tests.candidates import best_of, running
from tests.devices import device_for
from tests.families.matrix import Setting, default_matrix, every_tile_once, full_matrix
from tests.families.spills import assert_no_spills, check_without_spills
from tests.homes import survey

QUICK_FLOPS = 3e7


def pytest_generate_tests(metafunc):
    is_full = metafunc.config.getoption("--full-matrix")
    if "dtype_name" in metafunc.fixturenames:
        settings = (
            itertools.product(REAL_DTYPES, LAYOUTS) if is_full else [("float16-fast", "NCHW")]
        )
        metafunc.parametrize(("dtype_name", "layout"), list(settings))
    # Drawing the matrix takes many seconds, so it is left undone where no test will use it.
    marks = metafunc.config.option.markexpr
    if "check" in metafunc.fixturenames and marks in ("", "thorough"):
        checks = full_matrix() if is_full else default_matrix()
        metafunc.parametrize("check", checks, ids=str)


@pytest.mark.thorough
def test_is_exact_and_does_not_spill(check):
    [plan] = [plan for plan in check.setting.plans() if plan.candidate == check.candidate]
    check_without_spills(device_for(check.setting.arch), [plan], **check.setting.arguments())


@pytest.mark.thorough
@pytest.mark.parametrize("padding_mode", ["reflect", "replicate"])
def test_remapping_64_bit_coordinates_leaves_only_tiles_that_do_not_spill(padding_mode):
    """Six bfloat16 products have the fewest registers to spare."""
    layer = "groups-of-8", "NCHW", "float32", "sm_90", "half vectors"
    setting = Setting(*layer, padding_mode=padding_mode, index_bits=64)
    plans = [plan for plan in running(mma_bf16x6.SPEC, setting.plans()) if plan.algorithm == "mma"]
    assert plans
    for plan in plans:
        assert_no_spills(plan)


@pytest.mark.thorough
def test_a_remapped_64_bit_patch_with_a_residual_lists_only_tiles_that_do_not_spill():
    layer = "dense", "NHWC", "float32-fast", "sm_89", "half vectors"
    setting = Setting(*layer, "bias, residual, relu6", "replicate", index_bits=64)
    plans = [plan for plan in setting.plans() if plan.algorithm == "patch"]
    assert plans
    for plan in plans:
        assert_no_spills(plan)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("layout", "dtype", "arch", "alignment", "index_bits", "family"),
    [
        ("NCHW", "float32-fast", "sm_80", "half vectors", 64, "stem_embedding_simt"),
        ("NCHW", "float32", "sm_86", "vectors", 64, "stem_embedding_simt"),
        ("NHWC", "float32", "sm_100", "vectors", 32, "mma_bf16x6_in_place"),
        ("NCHW", "float32", "sm_120", "half vectors", 64, "stem_embedding_mma_bf16x6"),
        ("NHWC", "bfloat16-fast", "sm_120", "half vectors", 64, "direct"),
    ],
)
def test_a_patch_embedding_lists_only_tiles_that_do_not_spill(
    layout, dtype, arch, alignment, index_bits, family
):
    """Its element copies each keep a window, so it comes closest to the limit."""
    setting = Setting("embedding", layout, dtype, arch, alignment, index_bits=index_bits)
    plans = [plan for plan in setting.plans() if plan.candidate.startswith(family)]
    assert plans
    for plan in plans:
        assert_no_spills(plan)


@pytest.mark.thorough
def test_the_classes_reach_every_family_kernel_and_tile():
    """If not, gpuconv/cases/classes.py lacks a layer of the kind that the new one is made for."""
    plans = [plan for plans in survey(typical_target(DEFAULT_ARCH)).values() for plan in plans]
    assert {plan.algorithm for plan in plans} == set(FAMILIES)
    assert set(map(kernel_id_of, plans)) <= {check.kernel_id for check in every_tile_once()}
    assert set(map(tile_of, plans)) <= {check.tile for check in every_tile_once()}


@pytest.mark.thorough
def test_the_tiles_that_the_catalogue_picks_and_no_class_lists(is_full, dtype_name, layout):
    """Some families fit a tile to the layer. A smaller layer on a smaller GPU gets the same one."""
    target, tested = typical_target(DEFAULT_ARCH), {check.tile for check in every_tile_once()}
    layers = defaultdict(list)
    for case in sorted(select("all[:211]"), key=lambda case: case.flops):
        scenario = Scenario(case, dtype_name, layout, "integers")
        layers[tile_of(best_of(scenario.plans(target)))].append(scenario)
    for tile in sorted(layers.keys() - tested):
        found = (
            (smaller, plan)
            for smaller in smaller_than(layers[tile][0])
            for plan in smaller.plans(target)
            if tile_of(plan) == tile
        )
        scenario, plan = next(found)
        # Splits of the large tiles, which run whole above, take the emulator minutes in all.
        if is_full or "reduce" not in kernel_id_of(plan) or scenario.case.flops <= QUICK_FLOPS:
            assert HostTrial(scenario, on_gpu=False).run(plan).fault is None, (plan, scenario)


def smaller_than(scenario):
    """From the least upwards."""
    case = scenario.case
    for flops in (2e6, 2e7, 2e8, 2e9):
        for small in dict.fromkeys(each.shrunk(flops) for each in (case.with_batch(1), case)):
            for sm_count in (1, 2, 4, 12, 40, None):
                yield replace(scenario, case=replace(small, sm_count=sm_count))
    # The widest tiles are chosen only where the output channels fill them.
    small = case.with_batch(1).shrunk(2e8)
    wide = replace(small, w_shape=(case.w_shape[0], *small.w_shape[1:]))
    yield from (replace(scenario, case=replace(wide, sm_count=count)) for count in (2, 4, 8, 12))
