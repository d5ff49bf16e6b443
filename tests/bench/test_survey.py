"""The survey of candidates, over the stand-in driver, and the fit that the project ships."""

import gzip
import json
import statistics
import subprocess
import sys

from bench import RESULTS_DIR, fit, survey
from gpuconv.planner.cost import coefficients_of
from tests.round_figures import ROUND_SM_90


def rehearse(out):
    command = [
        sys.executable,
        "-m",
        "tests.runtime.standin",
        "--gpus",
        "sm_86",
        "-m",
        "bench.survey",
    ]
    last = len(survey.list_jobs("imaging/0", 1000)) - 1
    command += [out, "--cases", "imaging/0", "--shrink", "1000", "--first", str(last)]
    return subprocess.run(
        [*command, "--processes", "1"], capture_output=True, text=True, check=False
    )


def test_it_checks_and_times_each_contender_and_keeps_an_earlier_survey(tmp_path):
    result = rehearse(tmp_path)
    assert result.returncode == 0, result.stderr
    content = (tmp_path / survey.SURVEY_FILE).read_bytes()
    report = json.loads(gzip.decompress(content))
    [row] = report["rows"]
    assert report["rehearsal"]
    assert len(row["candidates"]) > 1
    assert {each["outcome"]["status"] for each in row["candidates"]} == {"ok"}
    assert row["default_plan"] == row["candidates"][0]["name"]

    assert "an earlier survey" in rehearse(tmp_path).stderr
    assert (tmp_path / survey.SURVEY_FILE).read_bytes() == content


def test_the_gradients_and_tf32_come_early():
    jobs = survey.list_jobs("all", None)[:200]
    assert {job.case.operation for job in jobs} >= {"forward", "grad_input", "grad_weight"}
    assert {job.precision for job in jobs} == {"full", "fast"}


def test_the_shipped_coefficients_explain_the_h100_s_timings():
    """This fails if the cost model's formula changes and is not fitted again."""
    jobs = fit.read_jobs(RESULTS_DIR / "h100-survey" / survey.SURVEY_FILE)
    shipped = coefficients_of("sm_90")

    def loss(per):
        return statistics.geometric_mean(job.loss(per) for job in jobs)

    pairs = (zip(job.estimates_us(shipped), job.measured_us, strict=True) for job in jobs)
    assert statistics.median(abs(a / b - 1) for each in pairs for a, b in each) < 0.1
    assert loss(shipped) < 1.04 < loss(ROUND_SM_90)
