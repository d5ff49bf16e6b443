import fcntl
import json
import math
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from typer.testing import CliRunner

from bench.folder import RESULTS_DIR
from bench.gpu_check import runner, sanitized, stages
from bench.gpu_check.__main__ import check, main
from bench.gpu_check.runner import Stage
from gpuconv.cli import app
from gpuconv.errors import SetupError
from gpuconv.families import FAMILIES
from gpuconv.validation.report import Report
from gpuconv.validation.runner import Runner
from tests import REPOSITORY
from tests.bench.commands import python
from tests.tuning.scene import with_direct_launch

REPORT = REPOSITORY / "tests/validation/report_format_1.json"
FILES = {"summary.txt", "log.txt", "tests.xml", "validation.json", "validation-huge.json"}
FILES |= {"benchmark.json", "benchmark.md", "benchmark.png"}


def shell(name, script, *files, share=1):
    return Stage(name, share, lambda _: ["sh", "-c", script], files)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_the_run_goes_on_past_a_stage_that_fails_in_any_way(tmp_path, out):
    report, absent = tmp_path / "report.json", tmp_path / "absent.json"
    (out / absent.name).write_text("from an earlier run")
    all_stages = [
        shell("fails", f"echo half > {report}; echo the cause; exit 3", report),
        shell("crashes", "kill -SEGV $$"),
        Stage("missing", 1, lambda _: [str(tmp_path / "compute-sanitizer")]),
        shell("silent", "true", absent),
        shell("passes", f"grep half {out / report.name} && grep crashes {out / 'summary.txt'}"),
    ]
    assert not check(all_stages, 600, out, rehearse=False)
    summary = (out / "summary.txt").read_text()
    for words in ("status 3", "the cause", "SIGSEGV", "could not be started", "no absent.json"):
        assert words in summary
    assert summary.endswith("FAILED: fails, crashes, missing, silent\n")
    assert {path.name for path in out.iterdir()} == {"summary.txt", "log.txt", "report.json"}


def test_a_hang_ends_with_all_its_processes(tmp_path, out):
    lock = tmp_path / "lock"
    deaf = f"trap '' INT TERM; flock {lock} sh -c 'echo locked; sleep 900' & sleep 900"
    hang, after = runner.run_stages([shell("a", deaf), shell("b", "true", share=299)], 600, out)
    assert (hang.failure, hang.output) == ("stopped at its deadline", "locked\n")
    assert after.failure is None
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # would wait for a process that had survived


def test_a_stage_at_its_deadline_may_still_write_its_report(tmp_path, out):
    report = tmp_path / "report"
    script = (
        "import signal, pathlib\n"
        f"signal.signal(signal.SIGINT, lambda *_: pathlib.Path('{report}').write_text('half'))\n"
        "signal.pause()"
    )
    stage = Stage("a", 1, lambda _: [sys.executable, "-S", "-c", script], (report,))
    (verdict,) = runner.run_stages([stage], 4, out)
    assert verdict.failure == "stopped at its deadline"
    assert (out / "report").read_text() == "half"


def test_unused_time_passes_on(out):
    stage = Stage("a", 1, lambda seconds: ["echo", str(seconds)])
    first, second = (float(it.output) for it in runner.run_stages([stage, stage], 2000, out))
    assert first < 1000 < 1500 < second < 2000


def test_a_flood_of_output_is_cut_to_its_end(out, monkeypatch):
    monkeypatch.setattr(runner, "LOG_BYTES_PER_STAGE", 100)
    assert check([shell("a", "seq 99999"), shell("b", "echo after")], 600, out, rehearse=False)
    log = (out / "log.txt").read_text()
    assert len(log) < 300
    assert log.index("== a") < log.index("left out") < log.index("99998") < log.index("\nafter")


def test_the_real_stages_fit_their_time_and_name_what_exists(tmp_path):
    real = stages.list_stages(tmp_path, rehearse=False)
    names = [stage.name for stage in real]
    assert " ".join(names) == "probe gated validation tests huge benchmark memcheck racecheck"
    assert sum(stage.share for stage in real) == stages.SECONDS < 8 * 60 - runner.GRACE_SECONDS
    assert real[-1].command(1)[0].endswith("compute-sanitizer")
    assert "standin" not in str([stage.command(1) for stage in real])
    assert all((REPOSITORY / path).exists() for path in stages.GPU_TESTS)


@pytest.mark.parametrize("name", ["gated", "validation", "huge"])
def test_the_validator_takes_each_real_command(tmp_path, monkeypatch, name):
    monkeypatch.setattr(Runner, "choose_device", mock.Mock(side_effect=SetupError("so far")))
    (stage,) = (each for each in stages.list_stages(tmp_path, False) if each.name == name)
    outcome = CliRunner().invoke(app, stage.command(1)[3:])
    assert (outcome.exit_code, outcome.output) == (1, "error: so far\n")


def test_the_sanitizer_gets_each_passed_sequence_of_kernels_once_and_the_families_in_turn():
    passed, skipped = Report.load(REPORT).results
    results = [replace(passed, algorithm="mma", kernels=[name]) for name in "aabc"]
    results += [passed, replace(passed, kernels=[]), replace(skipped, kernels=["d"])]
    checks = sanitized.families_in_turn(results)
    assert [check.algorithm for check in checks] == ["mma", "direct", "mma", "mma"]
    assert sorted(check.kernels[0] for check in checks) == ["a", "b", "c", "direct_float32"]


def test_the_sanitized_program_fails_if_a_check_is_wrong_or_none_had_time(standin):
    with mock.patch.object(standin.cupy.cuda, "set_allocator"):  # later tests want the pool
        launches = len(standin.state.launches)
        assert sanitized.main(REPORT, deadline=0) == 1
        assert sanitized.main(REPORT, deadline=math.inf) == 0
        assert [each.name for each in standin.state.launches[launches:]] == ["direct_float32"]
        with with_direct_launch(block=(1, 1, 1)):
            assert sanitized.main(REPORT, deadline=math.inf) == 1


@pytest.mark.parametrize(
    ("arch", "has_passed", "is_left_out"),
    [("sm_90", True, False), ("sm_90", False, True), ("sm_90", None, True), ("sm_80", None, False)],
)
def test_a_gated_family_goes_first_and_is_left_out_unless_it_passed(
    tmp_path, monkeypatch, arch, has_passed, is_left_out
):
    monkeypatch.setitem(FAMILIES, "new", SimpleNamespace(NEEDS_VALIDATION=True, ARCHS=["sm_90"]))
    (tmp_path / "arch.txt").write_text(arch)
    if has_passed is not None:
        report = Report.load(REPORT)
        report.results = [replace(report.results[0], status="passed" if has_passed else "hang")]
        report.planned, report.error = 1, None
        (tmp_path / "validation-gated.json").write_text(report.to_json())
    commands = {each.name: each.command(1) for each in stages.list_stages(tmp_path, False)}

    def families_of(stage):
        return commands[stage][commands[stage].index("--algorithm") + 1].split(",")

    assert "new" in families_of("gated") if arch == "sm_90" else not commands["gated"]
    assert ("--without=new" in commands["tests"]) == is_left_out
    for stage in ("validation", "huge"):
        assert ("new" not in families_of(stage)) == is_left_out
        assert "direct" in families_of(stage)


def test_a_stage_may_have_nothing_to_do(tmp_path, out):
    assert check([Stage("idle", 1, lambda _: [], (tmp_path / "never.json",))], 600, out, False)
    assert "nothing to do" in (out / "summary.txt").read_text()


def test_without_a_gpu_it_stops_at_once(out):
    ran = python("-m", "bench.gpu_check", "--out", out, CUDA_VISIBLE_DEVICES="")
    assert ran.returncode == 1
    assert "cannot run on a GPU" in ran.stdout
    assert "== tests" not in (out / "log.txt").read_text()


def test_a_rehearsal_is_kept_out_of_the_results(capsys):
    with pytest.raises(SystemExit):
        main(["--rehearse", "--out", str(RESULTS_DIR / "mine")])
    assert "is for runs on real GPUs" in capsys.readouterr().err


def test_the_results_of_an_earlier_run_are_never_replaced(out, capsys):
    (out / "benchmark.json").write_text("rare")
    with pytest.raises(SystemExit):
        main(["--out", str(out)])
    assert "holds the results of an earlier run" in capsys.readouterr().err
    assert [path.read_text() for path in out.iterdir()] == ["rare"]


@pytest.mark.thorough
def test_a_rehearsal_without_pytorch_loses_the_speedup_and_nothing_else(tmp_path, out):
    (tmp_path / "torch.py").write_text("raise ImportError('not here')")
    arguments = ["--rehearse", "--out", out, "--seconds", 3000]
    ran = python("-m", "bench.gpu_check", *arguments, PYTHONPATH=str(tmp_path))
    assert ran.returncode == 1
    assert "FAILED: benchmark\n" in ran.stdout, ran.stdout
    assert "cudnn: missing" in ran.stdout
    assert {path.name for path in out.iterdir()} == FILES

    saved = json.loads((out / "benchmark.json").read_text())
    assert saved["rehearsal"] is True
    assert saved["speedup"] == {"image": None, "all": None}
    lost = [name for name, figure in saved["figures"].items() if figure["value"] is None]
    assert lost == ["matmul_float64_tflop_per_s"]
    (row,) = saved["rows"]
    assert row["peers"]["ndimage"]["median_us"]
    assert all(each["estimated_us"] for each in row["candidates"])
    by_estimate = sorted(row["candidates"], key=lambda each: each["estimated_us"])
    outcomes, timed = [each["outcome"] for each in by_estimate], stages.BENCHMARK_CANDIDATES
    assert all(outcome["median_us"] for outcome in outcomes[:timed])
    assert {outcome["status"] for outcome in outcomes[timed:]} == {"not run"}
