"""float32 through three TF32 products: the proof in docs/numerics.md, put to the test."""

import numpy as np
import pytest

from gpuconv.accuracy import exact_and_bound
from gpuconv.emulator.accumulation import Truncation, truncating
from gpuconv.forms import mma_3xtf32
from tests.arrays import integers, lay_out, normals
from tests.candidates import check_plans, plans_for, run_plan
from tests.devices import device_for, modern_device
from tests.kernels.wide_forms import (
    awkward_layer,
    check_exact_and_lean,
    ragged_layer,
    whole_depth_plans,
)

U = 2.0**-24
STEP_ROUNDINGS = 32
LINES = 32

# A GPU ignores these, and rounds in its own way.
MODELS = {
    "assumed": Truncation(),
    "Ampere": Truncation(products=4, fraction_bits=24, keeps_subnormals=True),
    "Hopper": Truncation(products=8, fraction_bits=25, keeps_subnormals=True),
}


@pytest.fixture
def device():
    return modern_device()


@pytest.fixture(params=MODELS)
def model(request):
    with truncating(MODELS[request.param]):
        yield request.param


def matrix_product(inputs, weights):
    """The call that multiplies each row of `inputs` by each row of `weights`."""
    x, w = (lay_out(np.asarray(rows, np.float32)[:, :, None, None]) for rows in (inputs, weights))
    return {"x": x, "w": w}


def run_within_bound(device, inputs, weights):
    """The result, and its worst error in units of u times the sum of the terms' magnitudes."""
    arguments = matrix_product(inputs, weights)
    y = run_plan(device, whole_depth_plans(device, arguments)[-1], **arguments)
    exact, bound = exact_and_bound(**arguments)
    assert (np.abs(y - exact) <= bound).all()
    magnitudes, _ = exact_and_bound(*map(np.abs, arguments.values()))
    return y[:, :, 0, 0], np.max(np.abs(y - exact) / (U * np.maximum(magnitudes, 1e-300)))


@pytest.mark.parametrize(
    ("view", "tiles"), [("channels_last", mma_3xtf32.TILES), ("dense", mma_3xtf32.IN_PLACE_TILES)]
)
@pytest.mark.thorough
def test_every_tile_with_and_without_starting_over(device, view, tiles):
    arguments = ragged_layer("float32", view)
    chosen = whole_depth_plans(device, arguments, in_place=view == "dense")
    assert [len(plan.launches) for plan in chosen] == [1] * len(tiles)
    check_exact_and_lean(device, chosen, arguments)

    # The last tile of pixels stays finite.
    arguments["x"][0, [0, 5, 11], [0, 3, 6], [0, 5, 9]] = np.inf, -np.inf, np.nan
    check_exact_and_lean(device, chosen, arguments)


def test_operands_without_vectors():
    device, arguments = device_for("sm_80"), awkward_layer("float32")
    arguments["x"][1, 9, 0, 1] = np.inf
    for in_place in (True, False):
        check_exact_and_lean(device, whole_depth_plans(device, arguments, in_place)[-1:], arguments)


def test_each_part_of_a_split_depth_starts_over_alone(device):
    x, w = integers((1, 256, 4, 4), "float32", 1), integers((24, 256, 3, 3), "float32", 2)
    x[0, 100, 0, 0] = np.inf
    arguments = {"x": x, "w": w, "padding": 1}
    splits = [p for p in plans_for(device, "mma", **arguments) if "split" in p.candidate]
    check_plans(device, splits[:1], **arguments)


def test_the_split_of_every_significand():
    value = np.arange(2**23, 2**24, dtype=np.float64)
    high = (value * (2**13 + 1)).astype(np.float32) - value * 2**13
    low = value - high

    def as_tf32(part):
        return (part.astype(np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32)

    assert (as_tf32(high) == high).all()
    assert (np.abs(low) <= 2**-11 * (1 + 2**-13) * value).all()
    assert (np.abs(low - as_tf32(low)) <= 3.001 * U * value).all()


def test_the_worst_step(device, model):
    # A first term that loses its low parts' product and last bits, then seven that are cut off.
    generator = np.random.default_rng(0)
    inputs, weights = np.zeros((2, LINES, mma_3xtf32.LEAST_DEPTH))
    for rows in (inputs, weights):
        rows[:, 0] = 1 + 2**-11 - generator.integers(0, 8, LINES) * 2**-23
    inputs[:, 1:8], weights[:, 1:8] = 2**-23, 1 - 2**-11
    _, error = run_within_bound(device, inputs, weights)
    assert error < STEP_ROUNDINGS
    if model == "assumed" and hasattr(device, "launches"):
        assert error > 20, "these values no longer come near the worst case"


@pytest.mark.parametrize("depth", [mma_3xtf32.LEAST_DEPTH, 1024])
def test_truncation_never_acts_on_the_running_sum(device, model, depth):
    # Added to the first, each later term would be cut off whole: an error of 2 u for each.
    inputs, weights = np.full((1, depth), 2.0**-23), np.full((1, depth), 1 - 2**-11)
    inputs[0, 0] = weights[0, 0] = 1
    _, error = run_within_bound(device, inputs, weights)
    assert error < STEP_ROUNDINGS + depth / 8


def test_long_sums_err_no_more_than_those_of_plain_fma(device, model):
    inputs, weights = (np.abs(normals((LINES, 1024), "float32", seed)) for seed in (1, 2))
    arguments = matrix_product(inputs, weights)
    exact, _ = exact_and_bound(**arguments)
    plain = run_plan(device, plans_for(device, "direct", **arguments)[0], **arguments)
    _, error = run_within_bound(device, inputs, weights)
    assert error < np.max(np.abs(plain - exact) / (U * exact))


@pytest.mark.parametrize(
    ("input_exponent", "weight_exponent"),
    [(-140, 60), (60, -140), (-110, 0), (-70, -70), (-145, 0), (100, -90), (45, 45), (125, -140)],
)
def test_the_whole_range_of_exponents(device, model, input_exponent, weight_exponent):
    inputs, weights = (
        np.ldexp(normals((LINES, 64), "float64", seed), exponent)
        for seed, exponent in enumerate((input_exponent, weight_exponent))
    )
    run_within_bound(device, inputs, weights)


def test_subnormals_and_the_largest_value_come_through(device, model):
    limits = np.finfo(np.float32)
    for values in (limits.smallest_subnormal * np.arange(1, 65), np.full(64, limits.max)):
        y, _ = run_within_bound(device, values[None], np.eye(64))
        np.testing.assert_array_equal(y[0], values)


def test_a_non_finite_weight_spoils_its_own_channel_alone(device, model):
    arguments = matrix_product(integers((8, 64), "float32", 1), integers((8, 64), "float32", 2))
    arguments["w"][[1, 2, 3], [0, 30, 63], 0, 0] = np.inf, -np.inf, np.nan
    check_plans(device, whole_depth_plans(device, arguments)[-1:], **arguments)


@pytest.mark.parametrize(
    ("arch", "depth", "reason"), [("sm_75", 64, "float16 only"), ("sm_90", 63, "at least 64 terms")]
)
def test_refusals(arch, depth, reason):
    arguments = matrix_product(np.ones((1, depth)), np.ones((1, depth)))
    with pytest.raises(ValueError, match=reason):
        plans_for(device_for(arch), "mma", **arguments)
