"""Fit the cost model's coefficients to benchmark results: python -m bench.fit FILE..."""

import argparse
import gzip
import json
import math
import statistics
import sys
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from gpuconv.core.target import Target, typical_target
from gpuconv.core.work import Work
from gpuconv.planner.cost import COEFFICIENTS_FILE, Coefficients, coefficients_of, estimate_us
from gpuconv.runtime.files import replace_file

HELD_OUT_ONE_IN = 4  # layers
# In the logarithm of a time: a larger error counts for less, since the model cannot explain all.
TYPICAL_ERROR = 0.07
# How hard the starting values pull, beside one timing. Coefficients that no timing tells of stay,
# and a kernel's own factor takes only what the shared ones cannot explain.
PULL, KERNEL_PULL = 0.03, 0.3
# An error that all of a job's candidates share changes no choice, so only this much of it counts.
COMMON_SHARE = 0.3
STEP = 1e-3  # in the logarithm of a coefficient, for the derivatives

SHARED = Coefficients._fields[:-1]


@dataclass(frozen=True)
class Job:
    """The timed candidates of one row of a benchmark."""

    layer: str
    target: Target
    overhead_us: float  # in every timing: that of an empty graph
    launches: list[list[Work]]
    measured_us: list[float]

    def estimates_us(self, per: Coefficients) -> list[float]:
        totals = (sum(estimate_us(it, self.target, per) for it in each) for each in self.launches)
        return [self.overhead_us + total for total in totals]

    def loss(self, per: Coefficients) -> float:
        """The time of the first choice, over that of the fastest."""
        return self.measured_us[int(np.argmin(self.estimates_us(per)))] / min(self.measured_us)

    @property
    def is_held_out(self) -> bool:
        return zlib.crc32(self.layer.encode()) % HELD_OUT_ONE_IN == 0


def read_jobs(path: Path) -> list[Job]:
    try:
        content = path.read_bytes()
        report = json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)
        if report["rehearsal"]:
            raise ValueError("it is of a rehearsal, whose times mean nothing")
        card = {it: report["machine"][it] for it in ("sm_count", "clock_mhz", "dram_gb_per_s")}
        target = replace(typical_target(report["machine"]["arch"]), **card)
        overhead_us = report["figures"].get("empty_graph_us", {}).get("value") or 0
        jobs = []
        for row in report["rows"]:
            if timed := [each for each in row["candidates"] if each["outcome"]["median_us"]]:
                launches = [
                    [Work.from_json(it["features"]) for it in each["launches"]] for each in timed
                ]
                times_us = [each["outcome"]["median_us"] for each in timed]
                jobs.append(Job(row["case"], target, overhead_us, launches, times_us))
    except (KeyError, TypeError, ValueError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} cannot be fitted to: {why}") from error
    return jobs


def fit(jobs: Sequence[Job], start: Coefficients) -> Coefficients:
    """Least squares in logarithms, so that a small layer counts as much as a large one."""
    timings = _Timings(jobs)
    sources = sorted(set(timings.sources.tolist()))
    first = np.log([*start[:-1], *(start.kernels.get(source, 1) for source in sources)])
    pulls = np.array([PULL] * len(SHARED) + [KERNEL_PULL] * len(sources))

    def coefficients(logarithms: Any) -> Coefficients:
        values = np.exp(logarithms).tolist()
        kernels = dict(zip(sources, values[len(SHARED) :], strict=True))
        shared = dict(zip(SHARED, values, strict=False))
        return Coefficients(**shared, kernels={**start.kernels, **kernels})

    def errors(logarithms: Any) -> Any:
        estimates_us = timings.totals_us(timings.launches_us(coefficients(logarithms)))
        weighted = timings.weighted(np.log(estimates_us / timings.measured_us))
        return np.concatenate([weighted, pulls * (logarithms - first)])

    def derivatives(logarithms: Any) -> Any:
        steps, now_us = STEP * np.eye(len(first)), timings.launches_us(coefficients(logarithms))
        moved_us = [
            timings.launches_us(coefficients(logarithms + it)) for it in steps[: len(SHARED)]
        ]
        # A launch has one kernel, so one pass moves all their factors.
        all_us = timings.launches_us(coefficients(logarithms + steps[len(SHARED) :].sum(axis=0)))
        moved_us += [np.where(timings.sources == source, all_us, now_us) for source in sources]
        changes = (np.log(timings.totals_us(it) / timings.totals_us(now_us)) for it in moved_us)
        return np.vstack(
            [np.column_stack([*map(timings.weighted, changes)]) / STEP, np.diag(pulls)]
        )

    # The rate of a math unit shows only while that unit is the busiest, so these start too slow.
    guess = first + [0.5 * name.endswith("_cycle") for name in (*SHARED, *sources)]
    robustly = {"loss": "soft_l1", "f_scale": TYPICAL_ERROR, "ftol": 1e-4}
    return coefficients(least_squares(errors, guess, derivatives, **robustly).x)


class _Timings:
    """The candidates of all jobs in one row, and their launches in another."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        plans = [(job, launches) for job in jobs for launches in job.launches]
        self._launches = [(work, job.target) for job, launches in plans for work in launches]
        self._plan_of = np.repeat(range(len(plans)), [len(launches) for _, launches in plans])
        self._job_of = np.repeat(range(len(jobs)), [len(job.launches) for job in jobs])
        self._overheads_us = np.array([job.overhead_us for job, _ in plans])
        self.sources = np.array([work.source for work, _ in self._launches])
        self.measured_us = np.concatenate([job.measured_us for job in jobs])
        # The slower a candidate, the less it matters by how much.
        self._weights = np.array([min(job.measured_us) for job, _ in plans]) / self.measured_us

    def launches_us(self, per: Coefficients) -> Any:
        return np.array([estimate_us(work, target, per) for work, target in self._launches])

    def totals_us(self, launches_us: Any) -> Any:
        return self._overheads_us + np.bincount(self._plan_of, launches_us)

    def weighted(self, errors: Any) -> Any:
        squares = self._weights**2
        common = np.bincount(self._job_of, squares * errors) / np.bincount(self._job_of, squares)
        return self._weights * (errors - (1 - COMMON_SHARE) * common[self._job_of])


def describe(jobs: Sequence[Job], per: Coefficients) -> str:
    losses = [job.loss(per) for job in jobs]
    pairs = (zip(job.estimates_us(per), job.measured_us, strict=True) for job in jobs)
    error = statistics.median(abs(math.log(a / b)) for each in pairs for a, b in each)
    return (
        f"the first choice loses {statistics.geometric_mean(losses) - 1:.1%} to the fastest, and "
        f"{max(losses) - 1:.0%} at worst; the median estimate is off by {math.expm1(error):.0%}"
    )


def write(arch: str, per: Coefficients, paths: Iterable[Path]) -> None:
    by_arch = json.loads(COEFFICIENTS_FILE.read_bytes())
    rounded = json.loads(
        json.dumps(per._asdict()), parse_float=lambda it: float(f"{float(it):.3g}")
    )
    runs = ", ".join(path.resolve().parent.name for path in paths)
    by_arch[arch] = {"source": f"Fitted to {runs}.", "coefficients": rounded}
    replace_file(COEFFICIENTS_FILE, (json.dumps(by_arch, indent=1) + "\n").encode())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.fit", description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, help="benchmarks and surveys of one GPU kind"
    )
    parser.add_argument("--write", action="store_true", help="ship a fit to all the layers")
    options = parser.parse_args(arguments)
    try:
        jobs = [job for path in options.files for job in read_jobs(path)]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    held_out = [job for job in jobs if job.is_held_out]
    if not 0 < len(held_out) < len(jobs):
        parser.error("too few layers were timed to hold some out")
    arch, *others = sorted({job.target.arch for job in jobs})
    if others:
        parser.error(f"the files are of {arch} and {', '.join(others)}; fit one at a time")

    shipped = coefficients_of(arch)
    fitted = fit([job for job in jobs if not job.is_held_out], shipped)
    print(f"{arch}: {len(jobs)} jobs, of which {len(held_out)} are held out. On those:")
    print(f"  as shipped, {describe(held_out, shipped)}\n  as fitted, {describe(held_out, fitted)}")
    if options.write:
        write(arch, fitted := fit(jobs, shipped), options.files)
    for name, before, after in zip(SHARED, shipped, fitted, strict=False):
        print(f"  {name:<18}{before:8.3g} -> {after:.3g}")
    for source, factor in fitted.kernels.items():
        print(f"  {source:<18}{shipped.kernels.get(source, 1):8.3g} -> {factor:.3g}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
