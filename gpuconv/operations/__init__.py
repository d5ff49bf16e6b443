"""How each operation runs on a family, which by itself knows only the forward convolution."""

from collections.abc import Iterator
from typing import Protocol

from gpuconv.families import Family
from gpuconv.lowering.candidate import Candidate
from gpuconv.lowering.views.merging import with_fewest_axes
from gpuconv.lowering.workspace import Workspace
from gpuconv.operations import input_gradient, per_sample, weight_gradient
from gpuconv.problem import Operation, Problem
from gpuconv.target import Target


class Lowering(Protocol):
    """As a Family, but on behalf of the one that it is given."""

    def refusal(self, family: Family, problem: Problem, target: Target) -> str | None: ...

    def candidates(
        self, family: Family, problem: Problem, target: Target, workspace: Workspace
    ) -> Iterator[Candidate]: ...


LOWERINGS: dict[Operation, Lowering] = {
    "per_sample": per_sample,
    "grad_input": input_gradient,
    "grad_weight": weight_gradient,
}


def refusal(family: Family, problem: Problem, target: Target) -> str | None:
    if problem.quantization and not getattr(family, "TAKES_CODES", False):
        return "it has no kernels for int8 and uint8"
    problem = with_fewest_axes(problem)
    if problem.operation == "forward":
        return family.refusal(problem, target)
    return LOWERINGS[problem.operation].refusal(family, problem, target)


def candidates(
    family: Family, problem: Problem, target: Target, workspace: Workspace
) -> Iterator[Candidate]:
    problem = with_fewest_axes(problem)
    if problem.operation == "forward":
        return family.candidates(problem, target, workspace)
    return LOWERINGS[problem.operation].candidates(family, problem, target, workspace)
