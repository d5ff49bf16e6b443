"""What the default run adds on a GPU that has wgmma: each of its tiles, also at full size."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from gpuconv.cases import select
from gpuconv.core.plan import Plan
from gpuconv.core.target import GATED_FAMILY, Target
from gpuconv.harness.validation.cover import cover, kernel_id_of, tile_of
from gpuconv.harness.validation.scenario import VALUES, Scenario, every_scenario, with_plans
from gpuconv.harness.validation.short_run import (
    CONVOLUTION_CASES,
    Check,
    is_real_conv2d,
    kernel_count,
    tile_features,
)
from gpuconv.runtime import gate

# A race in a pipeline may show only when every SM is busy and each block takes many tiles. These
# are 3x3 on 64 channels, 1x1 with a short GEMM K, 3x3 with a stride, with a long one, and on few
# pixels. Then come a strided input gradient, a transposed convolution, a volume and a signal,
# and the weight gradients of two pointwise and two 3x3 layers.
FULL_SIZE_CASES = (
    "resnet50/2+resnet50/3+resnet50/12+resnet50/16+resnet50/22"
    "+input-gradients/resnet50-12+decoders/1+volumes/4+signals/4"
    "+weight-gradients/resnet50-15+weight-gradients/resnet50-2+weight-gradients/resnet50-16"
    "+weight-gradients/resnet50-3"
)


@functools.cache
def wgmma_run(target: Target) -> Mapping[Scenario, list[Plan]]:
    """Each small and each full-size case that the family takes, and every tile that they list."""
    chosen: dict[Scenario, list[Plan]] = defaultdict(list)
    small, full_size = (_checks(each, target) for each in (CONVOLUTION_CASES, FULL_SIZE_CASES))
    for scenario, plan in cover(small, _small_features, kernel_count):
        for values in VALUES:
            chosen[replace(scenario, values=values)].append(plan)
    for scenario, plan in cover(full_size, _full_size_features):
        chosen[scenario].append(plan)
    for scenario, plan in cover(_checks(gate.CASES, target), _first_use_features):
        chosen[scenario].append(plan)
    return dict(chosen)


def _checks(cases: str, target: Target) -> list[Check]:
    scenarios = (each.on_gpu(target) for each in every_scenario(select(cases)) if each.is_exact)
    offered = with_plans(scenarios, target, GATED_FAMILY)
    checks = [(each, plan) for each, plans in offered for plan in plans if plan.launches]
    return sorted(checks, key=lambda check: check[1].estimated_us)


def _small_features(check: Check) -> Iterator[Hashable]:
    scenario, plan = check
    if is_real_conv2d(scenario):
        yield from tile_features(check)
    else:
        case = scenario.case
        yield from (case.name, (case.function, scenario.layout), (case.rank, scenario.dtype))
        yield from (kernel_id_of(plan), tile_of(plan))


def _first_use_features(check: Check) -> Iterator[Hashable]:
    scenario, plan = check
    yield scenario.case.name, kernel_id_of(plan)


def _full_size_features(check: Check) -> Iterator[Hashable]:
    scenario, plan = check
    yield from (scenario.case.name, scenario.dtype, scenario.layout, tile_of(plan))
