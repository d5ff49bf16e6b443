"""A default plan chooses among few kernels, and loses little by it. See bench/variants.py."""

import itertools
import statistics

import pytest

from bench.cliffs.layers import KINDS, draw_layers
from bench.cliffs.ratios import problem_of
from bench.planning import planning_ms
from bench.variants import training
from gpuconv.api.calls import describe_call
from gpuconv.core.target import typical_target
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.hopper import wgmma
from gpuconv.planner.choose import default_plan, list_plans
from gpuconv.planner.registry import FAMILIES
from gpuconv.planner.rewrites import Rewritten
from tests.candidates import running

H100 = typical_target("sm_90")
OPERATIONS = ("forward", "grad_input", "grad_weight")
PLANES = (32, 256, 56, 56)


def unusual_problems(count):
    layers = itertools.islice(draw_layers(5, list(KINDS)), count)
    return [problem_of(layer, operation) for layer in layers for operation in OPERATIONS]


def loss(problem, target):
    best = default_plan(problem, target, shortlists=False)
    return default_plan(problem, target).estimated_us / best.estimated_us


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "layout", "most_kernels"),
    [("float16", "NHWC", 60), ("float16", "NCHW", 80), ("float32", "NCHW", 50)],
)
def test_training_at_many_sizes_needs_few_kernels(dtype, layout, most_kernels):
    run = training(H100, dtype, layout)
    assert sum(run.new_kernels) <= most_kernels
    assert run.cost <= 1.03


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_unusual_layers_lose_little(arch):
    losses = [loss(problem, typical_target(arch)) for problem in unusual_problems(100)]
    assert statistics.geometric_mean(losses) <= 1.03
    assert max(losses) <= 1.5


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((8, 512, 7, 7), (4096, 512, 7, 7), {}),
        (
            (256, 128, 56, 56),
            (512, 128, 3, 3),
            {
                "padding": 1,
                "padding_mode": "symmetric",
                "grad_y": (256, 512, 56, 56),
                "operation": "grad_input",
            },
        ),
    ],
    ids=["few pixels", "borders"],
)
def test_wgmma_supersedes_no_family_where_it_is_slow(x, w, options):
    assert loss(*describe_call(x, w, "float16", arch="sm_90", **options)) <= 1.2


def test_a_repack_that_cannot_pay_is_left_to_the_tuner():
    """TMA cannot read planes of 54 x 54 in place."""
    spec, (problem, _) = wgmma.SPEC, describe_call((32, 256, 54, 54), (64, 256, 1, 1), "float16")
    short = Rewritten(problem, H100.shortlisting, Workspace()).candidates(FAMILIES["wgmma"])
    assert spec.source not in {step.work.source for each in short for step in each.steps}
    assert default_plan(problem, H100, "wgmma").algorithm == "wgmma"
    left_out_us = min(plan.estimated_us for plan in running(spec, list_plans(problem, H100)))
    assert left_out_us > default_plan(problem, H100).estimated_us


def test_an_outdone_kernel_is_listed_where_its_family_has_no_other():
    problem, _ = describe_call(PLANES, (64, 256, 1, 1), "float32", precision="fast")
    assert wgmma.SPEC.is_outdone(problem)
    assert FAMILIES["wgmma"].candidates(problem, H100.shortlisting, Workspace())


def test_planning_is_timed_for_each_size():
    times_ms = planning_ms(H100, "float16", "NHWC", sizes=2)
    assert len(times_ms) == 2
    assert min(times_ms) > 0


def test_the_tuner_lists_the_default_plan_and_more():
    for problem in unusual_problems(10):
        plans = list_plans(problem, H100)
        assert default_plan(problem, H100) in plans
        assert len({plan.candidate for plan in plans}) == len(plans)
        assert default_plan(problem, H100, shortlists=False).candidate in {
            plan.candidate for plan in plans
        }
