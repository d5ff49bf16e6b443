"""The program that compute-sanitizer watches: checks that passed validation, as many as fit.

The validator itself would spend the stage's time on choosing its checks again. The arguments are
its report, and the reading of `time.monotonic` at which to stop.
"""

import itertools
import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterable

from gpuconv.cases import select
from gpuconv.target import Target
from gpuconv.validation.messages import Device, Start
from gpuconv.validation.report import Report, Result
from gpuconv.validation.scenario import Scenario
from gpuconv.validation.trials import prepare
from gpuconv.validation.worker import open_device


def main(report_path: str, deadline: float) -> int:
    checks = families_in_turn(Report.load(report_path).results)
    device = open_device(Start(arch=None))
    if not isinstance(device, Device):
        sys.exit(device.message)
    faults = []
    for check in itertools.takewhile(lambda _: time.monotonic() < deadline, checks):
        print(check.reproduce, flush=True)  # the sanitizer's findings follow
        faults.append(_fault_of(check, device.target))
        if faults[-1]:
            print(f"WRONG: {faults[-1]}")
    wrong = len(list(filter(None, faults)))
    print(f"{len(faults)} of {len(checks)} checks had time to run, and {wrong} of them were wrong")
    return 0 if faults and not wrong else 1


def families_in_turn(results: Iterable[Result]) -> list[Result]:
    """A passed check for each sequence of kernels, in an order that makes any start a sample."""
    families: dict[str, dict[tuple[str, ...], Result]] = defaultdict(dict)
    for result in results:
        if result.status == "passed" and result.kernels:
            families[result.algorithm].setdefault(tuple(result.kernels), result)
    shuffler = random.Random(0)  # a report has all the hazards first
    queues = (shuffler.sample(list(each.values()), len(each)) for each in families.values())
    return [result for turn in itertools.zip_longest(*queues) for result in turn if result]


def _fault_of(check: Result, target: Target) -> str | None:
    (case,) = select(check.case)
    scenario = Scenario(case, check.dtype, check.layout, check.values)
    plans = {plan.candidate: plan for plan in scenario.plans(target, check.algorithm)}
    return prepare(scenario, on_gpu=True).run(plans[check.candidate]).fault


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], float(sys.argv[2])))
