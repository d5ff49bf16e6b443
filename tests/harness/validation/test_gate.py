"""The records that the validator keeps of wgmma, and what the planner makes of them."""

import json
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import gpuconv
from gpuconv.api.calls import describe_call
from gpuconv.cases import select
from gpuconv.cli import info
from gpuconv.core.target import Winner, typical_target
from gpuconv.families.hopper import wgmma, wgmma_bf16x6, wgmma_patch, wgmma_wgrad
from gpuconv.families.hopper.tiles import TILES
from gpuconv.harness.validation import gatekeeper, wgmma_run
from gpuconv.harness.validation.cover import tile_of
from gpuconv.harness.validation.messages import Device, Verdict
from gpuconv.harness.validation.request import Request
from gpuconv.harness.validation.runner import Runner
from gpuconv.planner.choose import choose_plan, list_plans
from gpuconv.planner.registry import FAMILIES
from gpuconv.planner.tuning_key import tuning_key
from gpuconv.runtime import gate, validation_store
from gpuconv.runtime.validation_store import FILE
from tests.candidates import constants_of, running

H100 = typical_target("sm_90")
COMMAND = "gpuconv validate --require-gpu --algorithm wgmma"
LAYER = (32, 28, 28, 128), (128, 128, 3, 3), "float16"

# Users have files like this one. Never edit it: add one for each new version.
VERSION_1 = Path(__file__).with_name("records_version_1.json")


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty one."""
    path = tmp_path / "validation.json"
    monkeypatch.setenv(FILE.setting, str(path))
    return path


def stored_verdict(target=H100):
    """What a new process would find: True, False, or None if it must check."""
    with mock.patch.dict(gate._verdicts, clear=True):
        return gate.known_verdict(target)


def validate(statuses=None, finishes=True, blames_kernel=True, **options):
    """What a run on a GPU says, if its checks pass but for those that `statuses` numbers."""
    options = {"cases": gate.CASES, "dtypes": gate.DTYPES.split(","), "layouts": ["NHWC"]} | options
    asked = Request(algorithms=["wgmma"], best=True, **{"values": ["integers"]} | options)
    runner, said, results = Runner(asked), [], []
    runner.device = Device(H100, is_gpu=True)
    checks = [(job.scenario, plan) for job in asked.jobs(runner.device) for plan in job.plans]
    for at, (scenario, plan) in enumerate(checks):
        status = (statuses or {}).get(at, "passed")
        is_blamed = blames_kernel and status in ("fault", "hang", "error")
        verdict = Verdict(status, failed_kernel=plan.main_launch.name if is_blamed else None)
        results.append(runner._result(scenario, plan, verdict, seconds=0))
        gatekeeper.note(results[-1], H100, said.append)
    if finishes:
        gatekeeper.conclude(results, H100, 0, said.append)
    return "\n".join(said)


def test_plans_for_an_architecture_and_for_the_emulator_are_those_of_a_card_that_passed(store):
    validate({0: "wrong"})
    assert gpuconv.plan_conv2d(*LAYER, layout="NHWC", arch="sm_90").algorithm == "wgmma"
    with gpuconv.emulate("sm_90"):
        assert gpuconv.plan_conv2d(*LAYER, layout="NHWC").algorithm == "wgmma"


def test_where_it_is_off_only_its_name_gets_it_and_no_tuning_record():
    problem, _ = describe_call(*LAYER, layout="NHWC")
    off = replace(H100, disabled=frozenset({"wgmma"}))
    forced = choose_plan(problem, off, "wgmma")
    winner = Winner(tuning_key(problem), forced.candidate, forced.digest)
    tuned = replace(off, winners=frozenset({winner}))
    assert "wgmma" not in {plan.algorithm for plan in list_plans(problem, tuned)}
    assert choose_plan(problem, tuned).algorithm != forced.algorithm == "wgmma"


def test_the_first_use_check_runs_each_case_once_and_every_kernel_of_the_family():
    options = {"dtypes": gate.DTYPES.split(","), "layouts": ["NHWC"], "values": ["integers"]}
    jobs = Request(gate.CASES, algorithms=["wgmma"], best=True, **options).jobs(Device(H100, True))
    assert [job.scenario.case.name for job in jobs] == [case.name for case in select(gate.CASES)]
    sources = {plan.main_launch.kernel.source for job in jobs for plan in job.plans}
    assert sources == {spec.source for spec in FAMILIES["wgmma"].specs}
    wgrads = " ".join(p.candidate for job in jobs for p in job.plans if "wgrad" in p.candidate)
    assert all(kind in wgrads for kind in ("split", "partials"))


def test_a_pass_holds_for_that_model_and_build(store, monkeypatch):
    assert "wgmma on H100 SXM, sm_90, 132 SMs: enabled" in validate()
    assert (stored_verdict(), stored_verdict(replace(H100, sm_count=16))) == (True, None)
    assert "enabled" in validate(cases="classes/dense")  # and it stays
    monkeypatch.setattr(validation_store, "build_digest", lambda: "another")
    assert stored_verdict() is None


@pytest.mark.parametrize(
    "how",
    [
        {"cases": "classes/dense"},
        {"cases": "first-use[:2]"},
        {"values": ["reals"]},
        {"dtypes": ["float16"]},
        {"dtypes": ["float32"]},
        {"statuses": {2: "not_run"}},
        {"statuses": {0: "fault"}, "blames_kernel": False},
        {"finishes": False},
    ],
    ids=str,
)
def test_less_than_the_first_use_check_settles_nothing(store, how):
    validate(**how)
    assert stored_verdict() is None


@pytest.mark.parametrize("sm_count", [132, 114, 16])
def test_the_first_use_check_has_every_variant_of_wgmma(sm_count):
    checks = wgmma_run._checks(gate.CASES, replace(H100, sm_count=sm_count))
    best = {}
    for scenario, plan in checks:
        if (scenario.dtype_name, scenario.layout) == ("float16", "NHWC"):
            best.setdefault((scenario.case.name, plan.main_launch.kernel.source), plan)
    variants = [constants_of(plan) for plan in running(wgmma.SPEC, best.values())]
    names = ["PING_PONG", "THREADS", "PLANAR", "SPLITS"]
    names += ["IM2COL", "TRANSPOSED_FILTER", "TMA_STORES"]
    assert [name for name in names if len({each[name] for each in variants}) < 2] == []
    variants = [constants_of(plan) for plan in running(wgmma_patch.SPEC, best.values())]
    names = ["PING_PONG", "VECTOR_LOADS", "TAPS_FASTEST", "PIXEL_COLUMNS", "SPLITS"]
    assert [name for name in names if len({each[name] for each in variants}) < 2] == []


@pytest.mark.thorough
def test_the_command_for_wgmma_reaches_every_tile_and_full_size():
    jobs = Request(algorithms=["wgmma"]).jobs(Device(H100, is_gpu=True))
    plans = [plan for job in jobs for plan in job.plans]
    sides = [f"{tile.name}x{tile_k}" for tile in TILES for tile_k in (32, 64)]
    whole_panels = (tile for tile in TILES if tile.splits == 1 and tile.pixels % 64 == 0)
    sides += [f"planar_{tile.name}x64" for tile in whole_panels]
    tiles = set(map(tile_of, plans))
    assert {it for it in tiles if "wgmma.cu" in it} == {f"wgmma.cu:{each}" for each in sides}
    assert tiles >= {f"wgmma_patch.cu:patch_{tile.name}x64" for tile in wgmma_patch.TILES}
    assert any(job.scenario.case.flops > 1e9 for job in jobs)


@pytest.mark.thorough
def test_that_command_reaches_every_tile_of_the_weight_gradient_and_of_float32():
    plans = [plan for plans in wgmma_run.wgmma_run(H100).values() for plan in plans]
    tiles = {tile_of(plan).replace("_partials", "").replace("_in_place", "") for plan in plans}
    assert tiles >= {f"wgmma_wgrad.cu:wgrad_{each.name}x64" for each in wgmma_wgrad.TILES}
    shapes = wgmma_bf16x6.SHAPES + wgmma_bf16x6.PIXEL_SHAPES
    assert tiles >= {f"wgmma_bf16x6.cu:bf16x6_{it.columns}x{it.rows}x16" for it in shapes}


@pytest.mark.thorough
def test_that_command_has_every_function_that_wgmma_takes_and_the_first_use_check():
    cases = [scenario.case for scenario in wgmma_run.wgmma_run(H100)]
    operations = ("forward", "transpose", "grad_input", "grad_weight")
    assert {(case.operation, case.rank) for case in cases} >= {
        (operation, rank) for operation in operations for rank in (1, 2, 3)
    }
    wanted = select(f"{wgmma_run.FULL_SIZE_CASES}+{gate.CASES}")
    assert {case.name for case in wanted} <= {case.name for case in cases}


@pytest.mark.parametrize("status", ["wrong", "fault", "hang", "error"])
def test_a_failure_revokes_at_once_and_stands_until_that_check_passes(store, status):
    validate()
    validate({0: status}, finishes=False, cases="classes/dense")
    assert stored_verdict() is False
    state, failed_check, command = validate().splitlines()
    assert f"a check failed ({status})" in state
    assert ("--cases classes/dense" in failed_check, command.strip()) == (True, COMMAND)
    assert validate(cases="classes/dense").endswith(COMMAND)
    assert stored_verdict() is False
    validate()
    assert stored_verdict() is True


def test_a_file_of_version_1_keeps_its_meaning_and_its_records(store, monkeypatch):
    store.write_bytes(VERSION_1.read_bytes())
    with mock.patch.object(validation_store, "build_digest", return_value="0123456789abcdef"):
        assert (stored_verdict(), stored_verdict(replace(H100, name="H200"))) == (True, False)
    validate()
    after = json.loads(store.read_text())
    assert after["records"].pop()["build"] == validation_store.build_digest()
    assert after == json.loads(VERSION_1.read_text())


@pytest.mark.parametrize(("old", "new"), [("true", '"false"'), ("null", '{"check": "a"}')])
def test_a_record_that_cannot_be_read_enables_nothing(store, monkeypatch, old, new):
    monkeypatch.setattr(validation_store, "build_digest", lambda: "0123456789abcdef")
    store.write_text(VERSION_1.read_text().replace(old, new))
    assert stored_verdict() is None


def test_a_damaged_file_enables_nothing_and_is_set_aside(store):
    store.write_text(damaged := VERSION_1.read_text()[:-9])
    assert f"the store is not in use: {store} is damaged" in info.report()
    with pytest.warns(RuntimeWarning, match="are ignored|It is now"):
        validate()
    assert stored_verdict() is True
    assert [path.read_text() for path in store.parent.glob("*.damaged-*")] == [damaged]


def test_a_newer_file_is_left_alone(store):
    store.write_text(content := '{"version": 2}')
    with pytest.warns(RuntimeWarning, match="format version 2"):
        assert "that was not recorded" in validate()
    assert store.read_text() == content


def test_a_revocation_that_cannot_be_written_says_so(store):
    validate()
    with mock.patch.object(os, "fsync", side_effect=OSError(30, "Read-only file system")):
        said = validate({0: "hang"})
    assert "stays AS IT WAS" in said
    assert f"{store} cannot be written (Read-only file system)" in said


def test_the_digest_follows_the_kernels_the_compiler_and_the_lowering(tmp_path, monkeypatch):
    digest = validation_store.build_digest.__wrapped__
    digests = {digest()}
    monkeypatch.setattr(validation_store, "source_digest", lambda: "another")
    digests.add(digest())
    monkeypatch.setattr(validation_store.nvrtc, "version", lambda: (99, 0))
    digests.add(digest())
    assert all(any(validation_store._PACKAGE_DIR.glob(p)) for p in validation_store._DECISIVE_CODE)
    monkeypatch.setattr(validation_store, "_PACKAGE_DIR", tmp_path)
    (tmp_path / "families").mkdir()
    for text in ("one", "two"):
        (tmp_path / "families/family.py").write_text(text)
        digests.add(digest())
    assert len(digests) == 5


def test_info_tells_of_each_model_that_has_wgmma(standin, tmp_path):
    with mock.patch.dict(os.environ, {FILE.setting: str(tmp_path / "store")}):
        subject = "wgmma on Stand-in sm_90, sm_90, 12 SMs"
        assert f"{subject}: to be checked on first use" in info.report()
        target = gpuconv.runtime.device(standin.hopper().id).target
        validation_store.revoke(target, "a check", "hang", "its command")
        lines = [line.strip() for line in info.report().splitlines()]
    (first,) = (at for at, line in enumerate(lines) if line.startswith("wgmma on"))
    assert lines[first].startswith(f"{subject}: off, since a check failed (hang)")
    assert lines[first + 1 : first + 3] == ["its command", f"{COMMAND} --gpu 4"]
