"""The gate, with `simt` posing as a family that needs validation."""

import json
import os
import shlex
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import gpuconv
from gpuconv import gate, info
from gpuconv.calls import describe_call
from gpuconv.cases import select
from gpuconv.families import FAMILIES, simt
from gpuconv.forms.hopper.tiles import TILES
from gpuconv.planner import choose_plan, list_plans, tuning_key
from gpuconv.runtime import validation_store
from gpuconv.runtime.validation_store import FILE, validated_for
from gpuconv.target import Winner, typical_target
from gpuconv.validation import qualifying_run
from gpuconv.validation.cover import tile_of
from gpuconv.validation.gatekeeper import Gatekeeper
from gpuconv.validation.messages import Device, Verdict
from gpuconv.validation.request import Request
from gpuconv.validation.runner import Runner
from tests.runtime.machine import operands

H100 = typical_target("sm_90")
COMMAND = "gpuconv validate --require-gpu --algorithm simt"

# Users have files like this one. Never edit it: add one for each new version.
VERSION_1 = Path(__file__).with_name("records_version_1.json")


def simt_gated():
    return mock.patch.multiple(simt, NEEDS_VALIDATION=True, ARCHS=("sm_80", "sm_90"), create=True)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty one. Few cases qualify."""
    path = tmp_path / "validation.json"
    monkeypatch.setenv(FILE.setting, str(path))
    monkeypatch.setattr(qualifying_run, "DEFAULT_CASES", "classes/dense")
    monkeypatch.setattr(qualifying_run, "FULL_SIZE_CASES", "resnet50/2")
    with simt_gated():
        yield path


def validate(statuses=None, is_gpu=True, finishes=True, **options):
    """What a run says of the gate, if its checks pass but for those that `statuses` numbers."""
    device, said = Device(replace(H100, validated=validated_for(H100)), is_gpu), []
    asked = Request(algorithms=["simt"], **options)
    runner, keeper = Runner(asked), Gatekeeper(device, said.append)
    runner.device = device
    jobs = asked.jobs(replace(device, is_gpu=True))
    checks = [(job.scenario, plan) for job in jobs for plan in job.plans]
    for at, (scenario, plan) in enumerate(checks):
        verdict = Verdict((statuses or {}).get(at, "passed"))
        keeper.note(runner._result(scenario, plan, verdict, seconds=0))
    if finishes:
        keeper.conclude()
    return "\n".join(said)


def test_the_planner_waits_for_validation_unless_it_is_forced(store):
    problem, _ = describe_call((32, 64, 56, 56), (64, 64, 3, 3), "float32")
    forced = choose_plan(problem, H100, "simt")
    tuned = replace(H100, winners=frozenset({Winner(tuning_key(problem), forced.candidate)}))
    assert "simt" not in {plan.algorithm for plan in list_plans(problem, tuned)}
    assert choose_plan(problem, tuned).algorithm != "simt"
    for target in (replace(tuned, validated=frozenset({"simt"})), gate.as_validated(tuned)):
        assert choose_plan(problem, target).candidate == forced.candidate


def test_a_whole_run_enables_it_for_that_model_and_build(store, monkeypatch):
    assert "simt on H100 SXM, sm_90, 132 SMs: enabled" in validate()
    assert validated_for(H100) == {"simt"}
    assert not validated_for(replace(H100, sm_count=16))
    assert "enabled" in validate(cases="classes/stem", dtypes=["float32"])  # and it stays
    monkeypatch.setattr(validation_store, "build_digest", lambda: "another")
    assert not validated_for(H100)


@pytest.mark.parametrize(
    "how",
    [
        {"cases": "classes/dense", "dtypes": ["float32"]},
        {"cases": "resnet50/2", "shrink": True, "dtypes": ["float32"]},
        {"layouts": ["NHWC"]},
        {"values": ["integers"]},
        {"candidate": "*float32"},
        {"statuses": {3: "not_run"}},
        {"finishes": False},
    ],
    ids=str,
)
def test_less_than_a_whole_run_does_not(store, how):
    said = validate(**how)
    assert not validated_for(H100)
    assert said.endswith(COMMAND) == how.get("finishes", True)


@pytest.mark.thorough
def test_the_command_for_wgmma_reaches_every_tile_and_full_size():
    jobs = Request(algorithms=["wgmma"]).jobs(Device(H100, is_gpu=True))
    plans = [plan for job in jobs for plan in job.plans]
    sides = [f"{tile.pixels}x{tile.channels}x{depth}" for tile in TILES for depth in (32, 64)]
    assert set(map(tile_of, plans)) == {f"wgmma.cu:{each}" for each in sides}
    assert any(job.scenario.case.flops > 1e9 for job in jobs)


@pytest.mark.thorough
def test_wgmma_qualifies_on_every_function_that_it_takes_and_at_full_size():
    cases = [scenario.case for scenario in qualifying_run.qualifying_run(H100, "wgmma")]
    operations = ("forward", "transpose", "grad_input")
    assert {(case.operation, case.rank) for case in cases} >= {
        (operation, rank) for operation in operations for rank in (1, 2, 3)
    }
    assert set(select(qualifying_run.FULL_SIZE_CASES)) <= set(cases)


def test_the_emulator_neither_enables_nor_revokes(store):
    assert validate(is_gpu=False) == ""
    assert not store.exists()
    validate()
    validate({0: "wrong"}, is_gpu=False)
    assert validated_for(H100) == {"simt"}


@pytest.mark.parametrize("status", ["wrong", "fault", "hang", "error"])
def test_a_failure_revokes_at_once_and_stands_until_that_check_passes(store, status):
    elsewhere = {"cases": "classes/stem", "dtypes": ["float32"]}
    validate()
    said = validate({1: status}, finishes=False, **elsewhere)
    assert not validated_for(H100)
    assert f"a check failed ({status})" in said
    assert validate().endswith(said)
    assert "--cases classes/stem" in said.splitlines()[1]
    assert "until it has been validated" in validate(**elsewhere)
    assert not validated_for(H100)
    validate()
    assert validated_for(H100) == {"simt"}


def test_a_file_of_version_1_is_read_and_kept(store, monkeypatch):
    store.write_bytes(VERSION_1.read_bytes())
    with mock.patch.object(validation_store, "build_digest", return_value="0123456789abcdef"):
        assert validated_for(H100) == {"wgmma"}
        assert not validated_for(replace(H100, name="H200"))
    validate()
    after = json.loads(store.read_text())
    assert after["records"].pop()["family"] == "simt"
    assert after == json.loads(VERSION_1.read_text())


@pytest.mark.parametrize(("old", "new"), [("true", '"false"'), ("null", '{"check": "a"}')])
def test_a_record_that_cannot_be_read_enables_nothing(store, monkeypatch, old, new):
    monkeypatch.setattr(validation_store, "build_digest", lambda: "0123456789abcdef")
    store.write_text(VERSION_1.read_text().replace(old, new))
    assert not validated_for(H100)


def test_a_damaged_file_enables_nothing_and_is_set_aside(store):
    store.write_text(damaged := VERSION_1.read_text()[:-9])
    assert f"the store is not in use: {store} is damaged" in info.report()
    with pytest.warns(RuntimeWarning, match="are ignored|It is now"):
        validate()
    assert validated_for(H100) == {"simt"}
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
    assert "STAYS ENABLED" in said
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


def test_a_gpu_takes_its_record_and_info_tells_of_each_model(standin, tmp_path):
    environment = {FILE.setting: str(tmp_path / "store"), "CUDA_VISIBLE_DEVICES": "9,8,7,6,5"}
    few = {name: FAMILIES[name] for name in ("direct", "simt")}
    with (
        simt_gated(),
        mock.patch.dict(os.environ, environment),
        mock.patch.dict(FAMILIES, few, clear=True),
    ):
        on_gpu = standin.upload(*operands())
        with standin.fresh_devices():
            trials = gpuconv.tune(*on_gpu, store=False).trials
            assert {trial.plan.algorithm for trial in trials} == {"direct"}
            validation_store.credit(trials[0].plan.target, "simt", (), is_qualified=True)
        with standin.fresh_devices():
            assert "simt" in {plan.algorithm for plan in list_plans(*describe_call(*on_gpu))}
            lines = [line.strip() for line in info.report().splitlines()]
    first = lines.index("simt on Stand-in sm_80, sm_80, 12 SMs: enabled")
    assert lines[first + 1].endswith("sm_75, 12 SMs: not for this architecture")
    assert "sm_90, 12 SMs: off" in lines[first + 2]
    assert shlex.split(lines[first + 3]) == ["CUDA_VISIBLE_DEVICES=5", *COMMAND.split()]
