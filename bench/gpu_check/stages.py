"""The stages of the check, in order. Their shares are seconds, if the whole has its default."""

import importlib.util
import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path

from bench.folder import JSON_FILE, PLOT_FILE, TABLE_FILE
from bench.gpu_check.gated import Gated
from bench.gpu_check.runner import Stage

SECONDS = 470.0
PROBE = "probe"
GATED_TIMEOUT_SECONDS = 8  # so that a hang is found, and revokes its family, inside the stage

# What validation cannot show: CuPy's side of a call, and how the hardware rounds. All of
# tests/kernels would take minutes. Of the other folders, only tests called "real" use the GPU.
GPU_TESTS = ["tests/runtime", "tests/tuning", "tests/validation", "tests/with_extras/on_gpu"]
GPU_TESTS += ["tests/core/test_api.py"]
GPU_TESTS += [f"tests/kernels/test_{name}.py" for name in ("numbers", "mma_3xtf32", "mma_double")]
GPU_TEST_NAMES = "(test_numbers or test_mma_ or test_api or real) and not sm_75"
MOST_TEST_PROCESSES = 16  # each takes a CUDA context

REHEARSAL_TEST = (
    "tests/kernels/test_numbers.py::test_real_values_meet_the_bound[direct:direct-float16]"
)
REHEARSAL_CHECK = ["--dtype", "float16", "--layout", "NHWC", "--values", "integers", "--best"]
WITHOUT_QUALIFYING = "--shrink"  # all that this does to the default run

SANITIZER = "compute-sanitizer"
SANITIZER_FOLDER = "/usr/local/cuda/bin"  # where the toolkit has it, often off the PATH
SANITIZER_OVERHEAD_SECONDS = 3  # for its last check, and its summary

BENCHMARK_STEP_SECONDS = 40
BENCHMARK_CANDIDATES = 12  # so that 16 cores compile a job's kernels all at once
BENCHMARK_OVERHEAD_SECONDS = 8  # to start Python, to end the GPU's process, and to draw the plot


def list_stages(scratch: Path, rehearse: bool) -> list[Stage]:
    """A rehearsal has the same commands, over the stand-in driver and narrowed to very little."""
    stand_in = ["-m", "tests.runtime.standin", "--gpus", "sm_90"] if rehearse else []
    python_m = [sys.executable, *stand_in, "-m"]
    tests_file, validation_file = scratch / "tests.xml", scratch / "validation.json"
    huge_file = scratch / "validation-huge.json"
    gated = Gated(scratch / "arch.txt", scratch / "validation-gated.json")

    def validate(families: list[str], report: Path, *options: str) -> list[str]:
        command = [*python_m, "gpuconv", "validate", "--require-gpu"]
        return [*command, "--algorithm", ",".join(families), "--json", os.fspath(report), *options]

    def qualify(_: float) -> list[str]:
        """The run that enables those families for the benchmark, and for the user."""
        if not (families := gated.on_this_gpu()):
            return []
        command = validate(families, gated.report_file)
        if rehearse:
            return [*command, "--cases", "classes/deep", *REHEARSAL_CHECK]
        return [*command, "--timeout", str(GATED_TIMEOUT_SECONDS)]

    def validation(_: float) -> list[str]:
        if rehearse:
            options = ["--cases", "hazards/sliced-output", *REHEARSAL_CHECK]
            return validate(["direct"], validation_file, *options)
        return validate(gated.safe_families(), validation_file, "--every-tile", WITHOUT_QUALIFYING)

    def tests(_: float) -> list[str]:
        command = [*python_m, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        names = " and not ".join([f"({GPU_TEST_NAMES})", *gated.unproven()])
        command += [f"--junitxml={tests_file}", "-k", names, "-m", ""]
        command += [f"--without={family}" for family in gated.unproven()]
        if rehearse:  # in one process, since the workers of xdist would not have the stand-in
            return [*command, REHEARSAL_TEST]
        if importlib.util.find_spec("xdist"):
            command += ["-n", "logical", f"--maxprocesses={MOST_TEST_PROCESSES}"]
            command += ["--dist", "worksteal"]
        return [*command, *GPU_TESTS]

    def huge(_: float) -> list[str]:
        if rehearse:
            options = ["--cases", "huge/input", "--shrink", *REHEARSAL_CHECK]
            return validate(["direct"], huge_file, *options)
        options = ["--cases", "huge+op-huge+q-huge", "--dtype", "float16,uint8"]
        options += ["--values", "integers", "--best"]
        return validate(gated.safe_families(), huge_file, *options)

    def benchmark(seconds: float) -> list[str]:
        command = [*python_m, "bench", "--out", os.fspath(scratch)]
        command += ["--seconds", f"{max(seconds - BENCHMARK_OVERHEAD_SECONDS, 1):.0f}"]
        command += ["--candidates", str(BENCHMARK_CANDIDATES)]
        if rehearse:
            return [*command, "--cases", "imaging/0", "--dtypes", "float64", "--shrink", "1e4"]
        return [*command, "--step-seconds", str(BENCHMARK_STEP_SECONDS)]

    def sanitized(tool: list[str], seconds: float) -> list[str]:
        deadline = time.monotonic() + seconds - SANITIZER_OVERHEAD_SECONDS
        command = [*python_m, "bench.gpu_check.sanitized", str(validation_file), f"{deadline:.1f}"]
        if rehearse:  # the sanitizer itself needs a real driver
            return command
        program = shutil.which(SANITIZER) or shutil.which(SANITIZER, path=SANITIZER_FOLDER)
        # By default it waits only 10 seconds for the first call to CUDA.
        options = ["--launch-timeout", "120", "--error-exitcode", "9", "--print-limit", "20"]
        return [program or SANITIZER, *tool, *options, *command]

    # CuPy asks for attributes that a driver may lack, and those refusals are no errors of ours.
    memcheck = ["--tool", "memcheck", "--report-api-errors", "no"]
    benchmark_files = tuple(scratch / name for name in (JSON_FILE, TABLE_FILE, PLOT_FILE))
    # The last three take all the time that they get, so the first of them gets what others leave.
    return [
        Stage(PROBE, 30, lambda _: [*python_m, "bench.gpu_check.probe", str(gated.arch_file)]),
        Stage("gated", 65, qualify),
        Stage("validation", 80, validation, (validation_file,)),
        Stage("tests", 70, tests, (tests_file,)),
        Stage("huge", 35, huge, (huge_file,)),
        Stage("benchmark", 125, benchmark, benchmark_files),
        Stage("memcheck", 30, partial(sanitized, memcheck)),
        Stage("racecheck", 35, partial(sanitized, ["--tool", "racecheck"])),
    ]
