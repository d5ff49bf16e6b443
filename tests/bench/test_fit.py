"""The fitter, on made-up timings of real plans. None of them reaches the shipped coefficients."""

import functools
import json
import shutil
import statistics
from dataclasses import replace

import numpy as np
import pytest

from bench import fit
from gpuconv.cases import select
from gpuconv.core.target import typical_target
from gpuconv.harness.benchmark import folder
from gpuconv.harness.benchmark.contest import candidate_of
from gpuconv.harness.benchmark.results import Figure
from gpuconv.harness.validation.scenario import Scenario
from gpuconv.planner.cost import COEFFICIENTS_FILE, coefficients_of, estimate_us
from tests.harness.benchmark.reports import report, row, timed
from tests.harness.benchmark.test_reports import FORMAT_1
from tests.round_figures import ROUND_SM_90

H100, SHIPPED, OVERHEAD_US = typical_target("sm_90"), coefficients_of("sm_90"), 1.5
CHANGED = {
    "launch_us": 3.1,
    "mma_cycle": 0.9,
    "wgmma_cycle": 1.7,
    "fma_cycle": 1.5,
    "l2_byte": 0.05,
    "round_trip": 900,
    "dram": 1.5,
}
TRUTH = ROUND_SM_90._replace(**CHANGED, kernels={"patch.cu": 1.4, "wgmma_patch.cu": 1.3})
LAYERS = "resnet50+vgg16[:4]+mobilenetv2[:10]+imaging[:4]+weight-gradients[:6]"


@functools.cache
def made_up_rows(cases=LAYERS, noise=0.03):
    random, rows = np.random.default_rng(0), []
    for at, case in enumerate(select(cases)):
        dtype, layout = ("float16", "float16", "float32")[at % 3], ("NHWC", "NCHW")[at % 2]
        plans = Scenario(case, dtype, layout, "integers").plans(H100)
        candidates = []
        for plan in sorted(plans, key=lambda plan: plan.estimated_us)[:24]:
            true_us = OVERHEAD_US + sum(estimate_us(it.work, H100, TRUTH) for it in plan.launches)
            outcome = timed(true_us * random.lognormal(0, noise))
            candidates.append(replace(candidate_of(plan), outcome=outcome))
        rows.append(row(case=case.name, candidates=candidates))
    return rows


def saved(tmp_path, rows=None, rehearsal=False, **machine):
    run = report(rows or made_up_rows(), [Figure("empty_graph_us", OVERHEAD_US)], rehearsal)
    run.machine = replace(run.machine, **machine)
    (path := tmp_path / f"{run.machine.arch}.json").write_text(json.dumps(folder.as_json(run)))
    return path


def test_the_saved_features_give_the_planner_s_estimates(tmp_path):
    for job, each in zip(fit.read_jobs(saved(tmp_path)), made_up_rows(), strict=True):
        expected = [OVERHEAD_US + candidate.estimated_us for candidate in each.candidates]
        assert job.estimates_us(SHIPPED) == pytest.approx(expected)


def test_it_recovers_known_coefficients_and_chooses_better_on_unseen_layers(tmp_path):
    jobs = fit.read_jobs(saved(tmp_path))
    fitted = fit.fit([job for job in jobs if not job.is_held_out], ROUND_SM_90)
    assert {name: getattr(fitted, name) for name in CHANGED} == pytest.approx(CHANGED, rel=0.1)
    assert fitted.kernels["patch.cu"] == pytest.approx(1.4, rel=0.1)
    assert fitted.kernels["wgmma_patch.cu"] == pytest.approx(1.3, rel=0.1)

    # Without noise, which would decide between near ties whatever the coefficients.
    unseen = fit.read_jobs(saved(tmp_path, made_up_rows("deepbench", noise=0)))

    def loss(per):
        return statistics.geometric_mean(job.loss(per) for job in unseen)

    assert loss(TRUTH) == 1
    assert loss(fitted) < 1.003
    assert loss(ROUND_SM_90) > 1.01


def test_only_write_changes_the_data_and_only_that_architecture(tmp_path, monkeypatch, capsys):
    data = shutil.copy(COEFFICIENTS_FILE, tmp_path / "coefficients.json")
    monkeypatch.setattr(fit, "COEFFICIENTS_FILE", data)
    monkeypatch.setattr(fit, "fit", lambda jobs, start: TRUTH)
    assert fit.main([str(saved(tmp_path))]) == 0
    assert "as fitted, the first choice loses" in capsys.readouterr().out
    assert data.read_bytes() == COEFFICIENTS_FILE.read_bytes()
    fit.main([str(saved(tmp_path)), "--write"])
    before, after = (json.loads(path.read_bytes()) for path in (COEFFICIENTS_FILE, data))
    assert after.pop("sm_90")["coefficients"] == TRUTH._asdict()
    assert after.items() < before.items()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (lambda folder: [saved(folder, rehearsal=True)], "of a rehearsal"),
        (lambda folder: [saved(folder), saved(folder, arch="sm_80")], "one at a time"),
        (lambda folder: [saved(folder, made_up_rows()[:1])], "too few layers"),
        (lambda folder: [folder / "absent.json"], "No such file"),
        (lambda folder: [released_run(folder)], "it lacks 'clock_mhz'"),
    ],
)
def test_what_cannot_be_fitted_to_is_refused(tmp_path, capsys, files, words):
    with pytest.raises(SystemExit):
        fit.main([*map(str, files(tmp_path)), "--write"])
    assert words in capsys.readouterr().err


def released_run(folder):
    (path := folder / "old.json").write_text(
        json.dumps(json.loads(FORMAT_1.read_text()) | {"rehearsal": False})
    )
    return path
