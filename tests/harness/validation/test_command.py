"""`gpuconv validate` with sound kernels: what it selects, reports and refuses."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

from gpuconv.cases import select
from gpuconv.cli import app
from gpuconv.core.dtypes import COMPLEXES, FLOATS, QUANTIZED_DTYPES
from gpuconv.core.options import LAYOUTS, PADDING_MODES
from gpuconv.core.ranks import FUNCTION_NAMES, NAMES
from gpuconv.harness.supervisor import Supervisor
from gpuconv.harness.validation.cover import kernel_id_of, tile_of
from gpuconv.harness.validation.junit import to_junit
from gpuconv.harness.validation.messages import Verdict
from gpuconv.harness.validation.report import Report
from gpuconv.harness.validation.request import Request
from gpuconv.harness.validation.scenario import VALUES, Scenario
from gpuconv.harness.validation.trials import prepare
from gpuconv.planner.registry import EVERY_FAMILY
from tests.harness.validation.devices import EMULATOR, GPU
from tests.homes import SOURCES, tiles_on_offer

FUNCTIONS = {name.format(rank) for name in FUNCTION_NAMES.values() for rank in NAMES}
FUNCTIONS |= {"conv2d_integer", "conv2d_quantized", "ndimage", "signal"}

# Users have files like this one. Never edit it: add one for each new version.
FORMAT_1 = Path(__file__).with_name("report_format_1.json")


@pytest.fixture
def validate(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(arguments):
        files = ["--json", str(tmp_path / "a/report.json"), "--junit", str(tmp_path / "report.xml")]
        outcome = CliRunner().invoke(app, ["validate", *arguments.split(), *files])
        suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")
        return outcome, Report.load(tmp_path / "a/report.json"), suite

    return run


def checks_of(request, device=EMULATOR):
    return [(job.scenario, plan.candidate) for job in request.jobs(device) for plan in job.plans]


def test_without_a_gpu_it_runs_on_the_emulator_and_says_so(validate):
    outcome, report, suite = validate(
        "--cases resnet50/2+modes/4 --dtype float16 --candidate direct*"
    )
    assert outcome.exit_code == 0, outcome.output
    assert "No GPU: " in outcome.output
    assert "4 passed: shrunk, every output checked" in outcome.output
    assert "candidates: 1 direct, 0 simt, 0 mma" in outcome.output
    assert "padding modes: reflect, zeros" in outcome.output
    assert "PASSED: 8 passed of 8 checks on the emulator (sm_90)" in outcome.output
    assert (report.passed, report.device["kind"]) == (True, "emulator")
    assert {(each.case, each.shrunk) for each in report.results} == {
        ("resnet50/2", True),
        ("modes/4", False),
    }
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["8", "0", "0"]


def test_operations_and_ranks_are_filtered_and_reported(validate):
    outcome, report, _ = validate(
        "--cases op-hazards --operation grad_weight,transpose --rank 3 --dtype complex64 "
        "--layout NHWC --algorithm direct --best"
    )
    assert outcome.exit_code == 0, outcome.output
    assert "functions: conv3d_grad_weight, conv_transpose3d" in outcome.output
    assert {each.function for each in report.results} == {"conv3d_grad_weight", "conv_transpose3d"}


def test_requiring_a_gpu_fails_without_one(validate):
    outcome, report, suite = validate("--require-gpu")
    assert (outcome.exit_code, report.passed, suite.get("errors")) == (1, False, "1")
    assert "--require-gpu was given, but there is none" in outcome.output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--cases resnet", "The sets are resnet50"),
        ("--cases resnet50[:0]", "selects no case"),
        ("--shard 0/4", "i from 1 to n"),
        ("--shard 2", "i from 1 to n"),
        ("--cases huge --shard 5/5", "has only 4 cases"),
        ("--dtype float16,int4", "--dtype must be one of"),
        ("--operation backward", "--operation must be one of"),
        ("--rank 4", "--rank must be one of"),
        ("--cases resnet50 --rank 3", "leave no case of 'resnet50'"),
        ("--algorithm fft", "--algorithm must be one of"),
        ("--shard 1/9 --values reals", "leave nothing of the default selection"),
        ("--cases classes/dense --arch sm_75 --dtype float64 --algorithm mma", "direct_float64, "),
        ("--arch sm_60", "sm_75 or a later"),
        ("--arch sm_90 --require-gpu", "cannot go with"),
        ("--timeout 0", "--timeout must be above 0"),
    ],
)
def test_nothing_to_check_and_bad_options_do_not_pass(validate, arguments, complaint):
    outcome, report, suite = validate(arguments)
    assert (outcome.exit_code, report.passed, suite.get("errors")) == (2, False, "1")
    assert complaint in outcome.output


def test_a_report_that_cannot_be_written_stops_the_run_at_once(tmp_path):
    outcome = CliRunner().invoke(app, ["validate", "--json", str(tmp_path)])
    assert outcome.exit_code == 2
    assert f"cannot be written to {tmp_path}" in outcome.output


@pytest.mark.parametrize(
    ("every_tile", "most_kernels"),
    [(False, 250), pytest.param(True, 800, marks=pytest.mark.thorough)],
)
def test_the_default_reaches_every_family_and_mode_with_few_kernels(every_tile, most_kernels):
    jobs = Request(every_tile=every_tile).jobs(EMULATOR)
    checks = [(job.scenario, plan) for job in jobs for plan in job.plans if plan.launches]
    for values in VALUES:
        plans = [plan for scenario, plan in checks if scenario.values == values]
        assert {plan.algorithm for plan in plans} == set(EVERY_FAMILY)
        if every_tile:
            assert set(map(tile_of, plans)) >= tiles_on_offer(EMULATOR.target.arch)
    assert {scenario.case.padding_mode for scenario, _ in checks} == set(PADDING_MODES)
    assert {scenario.dtype for scenario, _ in checks} == {
        *FLOATS,
        *COMPLEXES,
        *QUANTIZED_DTYPES,
        *map(np.dtype, ("int16", "uint16", "int64")),
    }
    assert {scenario.case.function for scenario, _ in checks} == FUNCTIONS
    kernels = {launch.kernel for _, plan in checks for launch in plan.launches}
    assert {kernel.source for kernel in kernels} == SOURCES
    assert len(kernels) <= most_kernels  # docs/validation.md has the numbers


def test_a_plan_is_checked_at_fast_only_if_the_run_lacks_it_at_full():
    def direct_checks(*dtypes):
        request = Request("classes/dense", dtypes=dtypes, algorithms=["direct"])
        return {scenario.dtype_name for scenario, _ in checks_of(request)}

    assert direct_checks("float32", "float32-fast") == {"float32"}
    assert direct_checks("float32-fast") == {"float32-fast"}


def test_best_leaves_one_candidate_of_each_kernel():
    every, best = (Request("classes/deep", best=best).jobs(EMULATOR) for best in (False, True))
    for all_of, job in zip(every, best, strict=True):
        assert sorted(map(kernel_id_of, job.plans)) == sorted(set(map(kernel_id_of, all_of.plans)))
        assert min(all_of.plans, key=lambda plan: plan.estimated_us) in job.plans


def test_shards_share_out_the_checks():
    shards = [checks_of(Request(shard=f"{index}/3")) for index in (1, 2, 3)]
    assert [check for shard in shards for check in shard] == checks_of(Request())


def test_named_cases_run_in_every_dtype_and_layout_and_at_full_size_on_a_gpu():
    scenarios = {scenario for scenario, _ in checks_of(Request("resnet50/2"), GPU)}
    assert {(each.dtype, each.layout, each.values) for each in scenarios} == set(
        itertools.product(FLOATS + COMPLEXES, LAYOUTS, VALUES)
    )
    assert "float32-fast" in {each.dtype_name for each in scenarios}
    assert not any(each.is_shrunk for each in scenarios)
    assert all(each.is_shrunk for each, _ in checks_of(Request("resnet50/2", shrink=True), GPU))


def test_a_report_of_format_1_still_opens(tmp_path):
    report = Report.load(FORMAT_1)
    assert [each.status for each in report.results] == ["passed", "not_run"]
    assert report.passed
    saved_again = json.loads(report.to_json())
    assert [result.pop("failed_kernel") for result in saved_again["results"]] == [None, None]
    assert saved_again == json.loads(FORMAT_1.read_text())

    other = tmp_path / "other.json"
    for text, complaint in (('{"format_version": 2}', "needs a later"), ("{}", "lacks"), ("[", "")):
        other.write_text(text)
        with pytest.raises(ValueError, match=f"cannot be read as a validation .*{complaint}"):
            Report.load(other)


def test_a_run_that_skipped_every_kernel_has_not_passed():
    report = Report.load(FORMAT_1)
    ran, skipped = report.results
    empty = replace(ran, kernels=[])
    for results, passes in (([skipped], False), ([empty, skipped], False), ([empty], True)):
        report.results, report.planned = results, len(results)
        assert (report.passed, "<error" not in to_junit(report)) == (passes, passes)


def test_operands_that_kept_their_poison_do_not_make_nan_right(monkeypatch):
    monkeypatch.setattr(Scenario, "draw", lambda *_: np.nan)
    scenario = Scenario(*select("classes/stem"), "float32", "NCHW", "reals")
    with pytest.raises(RuntimeError, match="the reference gives NaN"):
        prepare(scenario, on_gpu=False)


def test_a_device_too_full_for_a_small_case_fails_the_run(validate, monkeypatch):
    answers = [None, Verdict("passed"), Verdict("not_run", "too little memory")]
    monkeypatch.setattr(Supervisor, "run", mock.Mock(side_effect=answers))
    outcome, report, _ = validate(
        "--cases hazards/sliced-output --dtype float32 --values integers --algorithm direct "
        "--arch sm_90 --jobs 1"
    )
    assert (outcome.exit_code, report.counts["passed"], report.passed) == (1, 1, False)
    assert "which is small, cannot run: too little memory" in outcome.output
