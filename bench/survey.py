"""Time nearly every candidate of many layers, for bench.fit: python -m bench.survey OUT

The benchmark leaves the GPU idle while it compiles, computes references and tunes cuDNN. Here each
core prepares a job of its own, the processes take turns on the GPU, and there are no peers.
"""

import argparse
import contextlib
import functools
import gzip
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from bench import RESULTS_DIR
from gpuconv.api.calls import describe_call
from gpuconv.cases import Case, select
from gpuconv.core.plan import OUTPUT, Plan
from gpuconv.core.problem import Problem
from gpuconv.core.target import Target
from gpuconv.errors import SetupError
from gpuconv.harness.benchmark import host_time, scores
from gpuconv.harness.benchmark.contest import candidate_of
from gpuconv.harness.benchmark.folder import as_json, prepare_folder
from gpuconv.harness.benchmark.jobs import Job, schedule
from gpuconv.harness.benchmark.results import Outcome, Report, Row, Status
from gpuconv.harness.benchmark.station import Call, Station
from gpuconv.harness.excerpts import Picks
from gpuconv.harness.operands import guarded_like, needs_integers, random_operands
from gpuconv.harness.sampling import expect
from gpuconv.harness.testbed import Testbed
from gpuconv.planner.choose import default_plan, list_plans
from gpuconv.runtime.compiler import available_cores, compile_kernel
from gpuconv.runtime.files import locked, replace_file
from gpuconv.runtime.timing import Timing, time_call

SURVEY_FILE = "survey.json.gz"
OUTCLASSED_FACTOR = 2  # times the default's estimate
BUDGET_US = 1_500  # for the samples of one candidate
PICKS_PER_AXIS = 4
# The catalogue is mostly forward layers at full precision, so every so many jobs also run as these.
VARIATION_PERIOD = 6


def list_jobs(cases: str, max_flops: int | None) -> list[Job]:
    chosen = [case for case in select(cases) if case.kind in scores.CLASSES]
    chosen = [case.shrunk(max_flops) if max_flops else case for case in chosen]
    jobs = schedule(chosen, ("float16", "float32", "float64"), ("NHWC", "NCHW"), "full")
    return [each for at, job in enumerate(jobs) for each in (job, *_variations(job, at))]


def _variations(job: Job, position: int) -> Iterator[Job]:
    if job.case.operation != "forward":
        return
    turn = position % VARIATION_PERIOD
    if operation := {0: "grad_input", 3: "grad_weight"}.get(turn):
        yield replace(job, case=replace(job.case, operation=operation))
    elif turn == 2 and (job.dtype == "float32" or job.case.kind == "depthwise_large"):
        yield replace(job, precision="fast")


def contenders(problem: Problem, target: Target) -> list[Plan]:
    """The default comes first."""
    default = default_plan(problem, target)
    plans = {plan.candidate: plan for plan in (default, *list_plans(problem, target))}
    limit_us = OUTCLASSED_FACTOR * default.estimated_us
    return [plan for plan in plans.values() if plan.estimated_us <= limit_us]


@functools.cache
def _station() -> Station:
    return Station(peer_names=(), energy_seconds=0)


def _few_picks(case: Case) -> Picks:
    """Fewer than the benchmark's, since the GPU waits while they are read."""
    shape, channel_axis = case.shapes[OUTPUT], int(case.operation != "grad_weight")
    picks = [np.linspace(0, size - 1, PICKS_PER_AXIS).astype(np.int64) for size in shape]
    channels = shape[channel_axis]
    width = channels // case.groups
    picks[channel_axis] = np.array([0, width - 1, channels - width, channels - 1])
    return tuple(map(np.unique, picks))


def survey(job: Job, lock_file: Path) -> Row:
    row = Row.of(job)
    try:
        _time_candidates(job, row, lock_file)
    except Exception as error:  # the other jobs still count
        row.default = Outcome.of_error(error)
    return row


def _time_candidates(job: Job, row: Row, lock_file: Path) -> None:
    from gpuconv.runtime.capture import recorded  # imports CuPy

    def timer(call: Call) -> Timing:
        with recorded(call) as replay:
            return time_call(replay, capture=False, budget_us=BUDGET_US)

    station = _station()
    with locked(lock_file):
        operands = random_operands(job.case, job.dtype, job.layout)
        problem, _ = describe_call(**operands, **job.options)
        out = guarded_like(problem.result.permute(problem.caller_axes))
        station.cupy.cuda.runtime.deviceSynchronize()
    exactly = needs_integers(job.case.operation)
    expected = expect(**operands, **job.options, exactly=exactly, picks=_few_picks(job.case))
    plans = contenders(problem, replace(station.device.target, disabled=frozenset()))
    for kernel in {launch.kernel for plan in plans for launch in plan.launches}:
        compile_kernel(kernel)

    testbed = Testbed({**operands, OUTPUT: out}, expected)
    row.candidates = list(map(candidate_of, plans))
    with locked(lock_file):
        for plan, candidate in zip(plans, row.candidates, strict=True):
            found = testbed.check_and_time(plan, timer)
            if isinstance(found, str):
                candidate.outcome = Outcome(Status.WRONG, note=found)
            else:
                times = found.median_us, found.spread_us, found.samples
                candidate.outcome = Outcome(Status.OK, *times)
        station.release_memory()
    row.default_plan, row.default = row.candidates[0].name, row.candidates[0].outcome


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.survey", description=__doc__)
    parser.add_argument("out", type=Path, help="a folder")
    parser.add_argument("--cases", default="all", help="a selection, such as resnet50")
    parser.add_argument("--first", type=int, default=0, help="the job to go on from")
    parser.add_argument("--seconds", type=float, default=300, help="stop then")
    parser.add_argument("--processes", type=int, default=available_cores())
    parser.add_argument("--shrink", type=int, metavar="FLOPS", help="cut each layer down")
    options = parser.parse_args(arguments)
    deadline_s = time.monotonic() + options.seconds
    try:
        jobs = list_jobs(options.cases, options.shrink)[options.first :]
        station = _station()
        prepare_folder(options.out, station.rehearsal, RESULTS_DIR)
        if (options.out / SURVEY_FILE).exists():
            raise ValueError(f"{options.out} holds an earlier survey. Name another folder")
    except (SetupError, ValueError, OSError) as error:
        parser.error(str(error))
    settings = {"cases": options.cases, "first": options.first, "precision": "full"}
    started = datetime.now(UTC).isoformat(timespec="seconds")
    report = Report(station.describe(), settings, started, len(jobs))
    report.figures += host_time.measure_empty_graph(station)

    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, spawning.Pool(options.processes) as pool:
        rows = pool.imap_unordered(partial(survey, lock_file=Path(scratch, "gpu.lock")), jobs)
        with contextlib.suppress(multiprocessing.TimeoutError), _saving(report, options.out):
            while len(report.rows) < len(jobs) and (left_s := deadline_s - time.monotonic()) > 0:
                report.rows.append(rows.next(left_s))
    faults = [
        f"{row.title}, {name}: {outcome.note}"
        for row in report.rows
        for name, outcome in row.our_faults.items()
    ]
    count = sum(len(row.candidates) for row in report.rows)
    print(f"{count} candidates of {len(report.rows)} jobs; {len(faults)} faults", *faults, sep="\n")
    return 1 if faults else 0


@contextlib.contextmanager
def _saving(report: Report, folder: Path) -> Iterator[None]:
    try:
        yield
    finally:
        replace_file(folder / SURVEY_FILE, gzip.compress(json.dumps(as_json(report)).encode(), 6))


if __name__ == "__main__":
    sys.exit(main())
