"""The device that the kernels' tests get on a GPU, which must not let a wrong kernel pass."""

from dataclasses import replace

import numpy as np
import pytest

from tests.arrays import assert_identical, integers, lay_out, poisoned
from tests.candidates import check_plans, expected_of, plans_for, run_plan
from tests.devices import Real


def split_gradient(device):
    """A call, and its plan of two launches with scratch between them."""
    x, grad_y = integers((2, 2, 9, 9), "float32", 1), integers((2, 4, 7, 7), "float32", 2)
    call = {"operation": "grad_weight", "x": x, "w": (4, 2, 3, 3), "grad_y": grad_y}
    [plan] = plans_for(device, "direct", **call)
    return call, plan


def test_a_result_comes_back_in_its_view(machine):
    device = Real()
    call, _ = split_gradient(device)
    out = lay_out(poisoned(call["w"], "float32"), "reversed")
    assert device.call(**call, out=out, algorithm="direct") is out
    assert_identical(out, expected_of(**call))


def test_scratch_keeps_nothing_of_the_run_before(machine):
    device = Real()
    call, plan = split_gradient(device)
    check_plans(device, [plan], **call)
    assert np.isnan(run_plan(device, replace(plan, launches=plan.launches[1:]), **call)).all()


def test_a_write_beside_the_result_fails(machine):
    device = Real()
    call, plan = split_gradient(device)
    with pytest.raises(AssertionError, match="outside the result"):
        run_plan(device, plan, **call, out=poisoned(call["w"], "float32")[:-1])
