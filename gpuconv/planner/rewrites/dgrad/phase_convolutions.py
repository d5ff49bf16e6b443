"""A gradient's parts on a family's forward kernels, with each operand copied at most once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpuconv.core.problem import Problem
from gpuconv.core.target import Target
from gpuconv.core.tensor import VECTOR_BYTES, Tensor
from gpuconv.families.common.phases import Part
from gpuconv.families.common.spec import Candidate, Step, total_us
from gpuconv.families.common.workspace import Workspace
from gpuconv.families.layout.repack import Repacked, copies_filter, to_channels_last
from gpuconv.planner.family import Family
from gpuconv.planner.registry import FALLBACKS
from gpuconv.planner.rewrites.dgrad.filters import copy_filters, over_view, repeat_biases

MOST_OF_A_KIND = 3  # candidates that share a kernel file and their copies
SAME_TILE_RATIO = 1.1  # what a part may lose by taking the first part's tile, and often its kernel


@dataclass(frozen=True)
class _Prepared:
    """The parts as forward problems over one layout of the operands."""

    family: Family
    target: Target
    workspace: Workspace
    copies: tuple[Step, ...]
    forwards: list[Problem]

    @cached_property
    def firsts(self) -> list[Candidate]:
        return self._listed(self.family, self.forwards[0])

    def is_copied_again(self, operand: Tensor) -> bool:
        copies = (step for first in self.firsts for step in _copies(first))
        return any(step.copied == operand.pointer for step in copies)

    def estimate_us(self, first: Candidate) -> float:
        """Of all parts, if the others copy as the first does and take as long for each term."""
        first_terms, *other_terms = (each.y.size * each.gemm_k for each in self.forwards)
        copying_us = total_us(_copies(first))
        others_us = (first.estimated_us - copying_us) * sum(other_terms) / (first_terms or 1)
        return total_us((*self.copies, *first.steps)) + len(other_terms) * copying_us + others_us

    def completed(self, first: Candidate) -> Candidate | None:
        if not all(self._others):
            return None
        chosen = [first, *(_most_alike(first, listed) for listed in self._others)]
        return in_sequence(first.name, [Candidate("", self.copies, self.workspace), *chosen])

    @cached_property
    def _others(self) -> list[list[Candidate]]:
        def willing(forward: Problem) -> list[Candidate]:
            fallbacks = (each for each in FALLBACKS if each.keeps_sums or not forward.keeps_sums)
            families = (self.family, *fallbacks)
            return next(filter(None, (self._listed(each, forward) for each in families)), [])

        return list(map(willing, self.forwards[1:]))

    def _listed(self, family: Family, forward: Problem) -> list[Candidate]:
        if family.refusal(forward, self.target):
            return []
        listed = family.candidates(forward, self.target, self.workspace)
        stays = forward.kept_filter or forward.filter_levels  # a repack knows no levels
        return [each for each in listed if not (stays and copies_filter(each.steps))]


def candidates(
    family: Family, problem: Problem, parts: Sequence[Part], target: Target, workspace: Workspace
) -> Iterator[Candidate]:
    """Each candidate is named as the family names its first part."""
    ranked = [
        (prepared.estimate_us(first), kind, prepared, first)
        for kind, prepared in enumerate(_preparations(family, problem, parts, target, workspace))
        for first in prepared.firsts
    ]
    names: set[str] = set()
    kinds: list[tuple[int, str]] = []
    for _, kind, prepared, first in sorted(ranked, key=lambda entry: entry[:2]):
        if first.name in names:
            continue
        names.add(first.name)
        kinds.append((kind, first.steps[len(_copies(first))].work.source))
        is_listed = len(parts) == 1 or kinds.count(kinds[-1]) <= MOST_OF_A_KIND
        if is_listed and (candidate := prepared.completed(first)):
            yield candidate
            if target.shortlists and len(parts) > 1:
                return  # another layout would list every part anew


def in_sequence(name: str, parts: Sequence[Candidate]) -> Candidate:
    """The parts run one after another, and so share what scratch they need."""
    steps = tuple(step for part in parts for step in part.steps)
    workspace = max((part.workspace for part in parts), key=lambda each: each.size_bytes)
    return Candidate(name, steps, workspace)


def _preparations(
    family: Family, problem: Problem, parts: Sequence[Part], target: Target, workspace: Workspace
) -> Iterator[_Prepared]:
    """The likeliest layout, and then those that the family's own copies ask for."""
    workspace, kept = workspace.fork(), problem.kept_filter
    parts, bias_copies = repeat_biases(parts, problem, target, workspace)

    def viewed(y: Repacked, scratch: Workspace) -> _Prepared:
        padded = problem
        if y.tensor is not problem.y:  # where it has been padded, so are the filter's runs
            w = replace(problem.w, shape=(y.tensor.shape[1], *problem.w.shape[1:]))
            padded = replace(problem, w=w, y=y.tensor)
        forwards = [over_view(part, padded) for part in parts]
        return _Prepared(family, target, scratch, (*y.steps, *bias_copies), forwards)

    def copied(y: Repacked, scratch: Workspace, channels_fastest: bool = True) -> _Prepared:
        channels = y.tensor.shape[1] // problem.groups if channels_fastest else None
        weights = [part.weights(problem) for part in parts]
        filters, copies = copy_filters(weights, len(problem.axes), target, scratch, channels)
        forwards = [part.forward(problem, y.tensor, filters[at]) for at, part in enumerate(parts)]
        return _Prepared(family, target, scratch, (*y.steps, *bias_copies, *copies), forwards)

    grad_y = Repacked(problem.y)
    in_place = viewed(grad_y, workspace)
    has_levels = any(forward.filter_levels for forward in in_place.forwards)
    # A single part copies what it needs itself, and depthwise kernels need no copy.
    if 1 in (len(parts), problem.group_outputs) and not has_levels:
        yield in_place
        return
    if not kept and any(
        all(map(spec.transposes_filter, in_place.forwards)) for spec in family.specs
    ):
        yield in_place
        if in_place.is_copied_again(in_place.forwards[0].x):
            scratch = workspace.fork()
            yield viewed(to_channels_last(problem.y, target, scratch), scratch)
    usual = in_place if kept else copied(grad_y, workspace.fork())
    yield usual
    first = usual.forwards[0]
    if usual.is_copied_again(first.x):
        scratch, vector = workspace.fork(), VECTOR_BYTES // problem.dtype.itemsize
        multiple = 1 if kept and not kept.zeros else vector
        in_vectors = to_channels_last(problem.y, target, scratch, problem.groups, multiple)
        yield viewed(in_vectors, scratch) if kept else copied(in_vectors, scratch)
    if usual.is_copied_again(first.w) and not problem.y.is_channels_last:
        yield copied(grad_y, workspace.fork(), channels_fastest=False)


def _most_alike(first: Candidate, listed: Sequence[Candidate]) -> Candidate:
    def weighed_us(each: Candidate) -> float:
        return total_us(each.steps) * (1 if each.name == first.name else SAME_TILE_RATIO)

    return min(listed, key=weighed_us)


def _copies(candidate: Candidate) -> tuple[Step, ...]:
    count = next(at for at, step in enumerate(candidate.steps) if not step.copied)
    return candidate.steps[:count]
