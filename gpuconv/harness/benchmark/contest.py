"""One job: every plan of ours and every peer, each checked and then timed on the same operands."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpuconv.api.calls import describe_call
from gpuconv.core.plan import OUTPUT, Kernel, Plan
from gpuconv.core.problem import Problem
from gpuconv.core.target import GATED_FAMILY
from gpuconv.harness.benchmark.jobs import Job
from gpuconv.harness.benchmark.peers import PEERS
from gpuconv.harness.benchmark.results import OWN_FLOAT16, Candidate, Outcome, Row, Status
from gpuconv.harness.benchmark.station import Station
from gpuconv.harness.operands import guarded_like, needs_integers, random_operands
from gpuconv.harness.sampling import Expected, expect
from gpuconv.harness.supervisor import Steps
from gpuconv.harness.testbed import Testbed
from gpuconv.planner.choose import default_plan, list_plans
from gpuconv.runtime.compiler import compile_all

# A peer that errs by more than this share of a typical output has computed something else.
NEAR_SHARE = 0.05

# A candidate whose estimate is this many times the default's is neither compiled nor timed.
OUTCLASSED_FACTOR = 10

OUTCLASSED = Outcome(
    note=f"its estimate is over {OUTCLASSED_FACTOR} times the default plan's, or past --candidates"
)
CRASHED = Outcome(Status.FAILED, note="the process crashed or hung here")
HOPELESS = Outcome(Status.FAILED, note="not tried, since it has done nothing but crash or hang")


def hold_contest(job: Job, station: Station, steps: Steps) -> Row:
    return _Contest(job, station, steps).run()


def judge_peer(expected: Expected, y: Any) -> Outcome:
    """OK, INEXACT or WRONG. Winograd and FFT err in proportion to the whole result."""
    fault = expected.mismatch(y)
    if fault is None:
        return Outcome(Status.OK)
    slack = NEAR_SHARE * float(np.sqrt(np.mean(np.abs(expected.values) ** 2)))
    is_far = replace(expected, bound=expected.bound + slack).mismatch(y)
    return Outcome(Status.WRONG if is_far else Status.INEXACT, note=fault)


class _Contest:
    def __init__(self, job: Job, station: Station, steps: Steps) -> None:
        self.job, self.station, self.steps = job, station, steps
        peers = [it for it in station.peer_names if job.suits_peers and PEERS[it].applies_to(job)]
        self.row = Row.of(job)
        self.row.peers = dict.fromkeys([OWN_FLOAT16] if job.case.scheme else peers, Outcome())
        self.plans: dict[str, Plan] = {}

    def run(self) -> Row:
        row = self.row
        self._step("preparing", self._prepare, partial(setattr, row, "default"))
        if row.default.status is not Status.NOT_RUN:
            return row

        # What the speed-up needs comes first, in case another candidate takes the process down.
        default, *others = row.candidates
        self._enter(default)
        for name in row.peers:
            self._step(
                name, partial(self._measure_peer, name), partial(row.peers.__setitem__, name)
            )
        for candidate in others:
            if candidate.name in self.plans:
                self._enter(candidate)
            else:
                candidate.outcome = OUTCLASSED

        timed = [candidate for candidate in row.candidates if candidate.outcome.median_us]
        winner = min(timed, key=lambda each: each.outcome.median_us or 0, default=None)
        row.tuned_plan = winner.name if winner else None
        if winner is default:
            row.tuned = row.default
        elif winner:  # timed anew, because the least of many noisy times is biased
            self._plan_step(self.plans[winner.name], partial(setattr, row, "tuned"))
        return row

    def _enter(self, candidate: Candidate) -> None:
        def keep(outcome: Outcome) -> None:
            candidate.outcome = outcome
            if candidate.name == self.row.default_plan:
                self.row.default = outcome

        self._plan_step(self.plans[candidate.name], keep)

    def _plan_step(self, plan: Plan, keep: Callable[[Outcome], None]) -> None:
        if excuse := self.steps.strikes.excuse(plan):
            keep(Outcome(Status.FAILED, note=f"not tried, since {excuse}"))
        else:
            kernel = plan.main_launch.kernel if plan.launches else None
            self._step(plan.candidate, partial(self._measure_plan, plan), keep, kernel)

    def _step(
        self,
        name: str,
        measure: Callable[[], Outcome],
        keep: Callable[[Outcome], None],
        kernel: Kernel | None = None,
    ) -> None:
        if name in self.steps.hopeless:
            keep(HOPELESS)
            return
        keep(CRASHED)
        self.steps.begin(name, self.row, kernel)
        try:
            keep(measure())
            return
        except Exception as error:
            keep(Outcome.of_error(error))
        self.steps.begin(name, self.row, kernel)  # with the cause: the next line may be the last
        self.station.release_memory()

    def _prepare(self) -> Outcome:
        job = self.job
        self.station.release_memory()
        if job.replica:
            self.operands = job.replica.on_gpu()
            problem, self.testbed = job.replica.problem, job.replica.testbed(self.operands)
        else:
            self.operands = random_operands(job.case, job.dtype, job.layout)
            problem, self.testbed = _set_up(job, self.operands)
        target = replace(self.station.device.target, disabled=frozenset())

        # Where wgmma is off, its candidates are still timed: each is checked first.
        default = self._default_plan(problem, job.algorithm)
        listed = list_plans(problem, target, job.algorithm)
        plans = {plan.candidate: plan for plan in (default, *listed)}
        limit_us = OUTCLASSED_FACTOR * default.estimated_us
        best = sorted(
            plans.values(), key=lambda it: (it.candidate != default.candidate, it.estimated_us)
        )
        best = best[: self.station.most_candidates]
        self.plans = {plan.candidate: plan for plan in best if plan.estimated_us <= limit_us}
        self.row.default_plan = default.candidate
        self.row.candidates = list(map(candidate_of, plans.values()))
        compile_all(launch.kernel for plan in self.plans.values() for launch in plan.launches)
        return Outcome()

    def _default_plan(self, problem: Problem, algorithm: str | None = None) -> Plan:
        device = self.station.device
        plan = default_plan(problem, device.target, algorithm)
        is_gated = plan.algorithm == GATED_FAMILY != algorithm
        return default_plan(problem, device.checked_target()) if is_gated else plan

    def _measure_plan(self, plan: Plan) -> Outcome:
        outcome = self._check_and_time(plan, self.testbed)
        if plan.candidate == self.row.default_plan:
            self.row.gpu = self.station.sensors.read()
        return outcome

    def _measure_float16(self) -> Outcome:
        job = self.job.in_float16()
        problem, testbed = _set_up(job, random_operands(job.case, job.dtype, job.layout))
        plan = self._default_plan(problem)
        self.row.float16_plan = plan.candidate
        return self._check_and_time(plan, testbed)

    def _check_and_time(self, plan: Plan, testbed: Testbed) -> Outcome:
        from gpuconv.runtime.capture import recorded  # imports CuPy

        outcome = testbed.check_and_time(plan, partial(self.station.time, recorded=recorded))
        return Outcome(Status.WRONG, note=outcome) if isinstance(outcome, str) else outcome

    def _measure_peer(self, name: str) -> Outcome:
        if name == OWN_FLOAT16:
            return self._measure_float16()
        if name in self.station.missing:
            return self.station.missing[name]
        peer = self.station.peers[name]
        self.station.release_memory()  # cuDNN picks among the algorithms whose scratch fits
        factors = (self.operands[name] for name in self.job.case.shapes if name != OUTPUT)
        addends = {it: self.operands[it] for it in ("bias", "residual") if it in self.operands}
        call = peer.prepare(self.job, *factors, **addends)
        verdict = judge_peer(self.testbed.expected, peer.as_array(call()))
        if verdict.status is Status.WRONG:
            return verdict
        outcome = self.station.time_peer(call, peer)
        return replace(outcome, status=verdict.status, note=verdict.note or outcome.note)


def _set_up(job: Job, operands: Mapping[str, Any]) -> tuple[Problem, Testbed]:
    problem, _ = describe_call(**operands, **job.options)
    expected = expect(**operands, **job.options, exactly=needs_integers(job.case.operation))
    out = guarded_like(problem.result.permute(problem.caller_axes))
    return problem, Testbed({**operands, OUTPUT: out}, expected)


def candidate_of(plan: Plan) -> Candidate:
    launches = [
        {
            "name": launch.name,
            "grid": launch.grid,
            "block": launch.block,
            "shared_bytes": launch.shared_bytes,
            "estimated_us": launch.estimated_us,
            "features": launch.work and launch.work.as_json(),
        }
        for launch in plan.launches
    ]
    return Candidate(plan.candidate, plan.algorithm, plan.estimated_us, launches)
