"""One input channel a group: depthwise layers, and the filtering of single-channel images."""

from collections.abc import Iterator

from gpuconv.forms import stencil, streaming, toeplitz
from gpuconv.lowering.candidate import Candidate
from gpuconv.lowering.views.lines import with_dilation_as_rows
from gpuconv.lowering.workspace import Workspace
from gpuconv.problem import Problem
from gpuconv.target import Target

TAKES_CODES = True


def refusal(problem: Problem, target: Target) -> str | None:
    if problem.group_inputs != 1:
        return f"it takes one input channel a group, not {problem.group_inputs}"
    return None


def candidates(problem: Problem, target: Target, workspace: Workspace) -> Iterator[Candidate]:
    problem = with_dilation_as_rows(problem)
    for form in (streaming, stencil, toeplitz):
        yield from form.candidates("depthwise", problem, target, workspace)
