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
TYPICAL_ERROR = 0.1
# How hard the starting values pull, beside one timing. Coefficients that no timing tells of stay,
# and a kernel's own factor takes only what the shared ones cannot explain.
PULL, KERNEL_PULL = 0.03, 0.3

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
    sources = sorted({work.source for job in jobs for each in job.launches for work in each})
    first = np.log([*start[:-1], *(start.kernels.get(source, 1) for source in sources)])
    pulls = np.array([PULL] * len(SHARED) + [KERNEL_PULL] * len(sources))
    measured = np.log([time_us for job in jobs for time_us in job.measured_us])

    def coefficients(logarithms: Any) -> Coefficients:
        values = np.exp(logarithms).tolist()
        kernels = dict(zip(sources, values[len(SHARED) :], strict=True))
        shared = dict(zip(SHARED, values, strict=False))
        return Coefficients(**shared, kernels={**start.kernels, **kernels})

    def errors(logarithms: Any) -> Any:
        per = coefficients(logarithms)
        estimated = np.log([time_us for job in jobs for time_us in job.estimates_us(per)])
        return np.concatenate([estimated - measured, pulls * (logarithms - first)])

    # The rate of a math unit shows only while that unit is the busiest, so these start too slow.
    guess = first + [0.5 * name.endswith("_cycle") for name in (*SHARED, *sources)]
    solution = least_squares(errors, guess, loss="soft_l1", f_scale=TYPICAL_ERROR, ftol=1e-4)
    return coefficients(solution.x)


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
