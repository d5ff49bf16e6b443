"""Floating-point instructions against exact rational arithmetic."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.harness import compile_cuda, evaluate, launch

MODES = ["rn", "rz", "rm", "rp"]
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
# Bits of precision, least normal exponent, greatest exponent.
FORMATS = {
    "f16": (11, -14, 15),
    "bf16": (8, -126, 127),
    "tf32": (11, -126, 127),
    "f32": (24, -126, 127),
    "f64": (53, -1022, 1023),
}
SPECIALS = [0.0, -0.0, 1.0, -2.5, math.inf, -math.inf, math.nan]


def rounded(exact, ptx_type, mode):
    precision, least, greatest = FORMATS[ptx_type]
    magnitude, sign = abs(Fraction(exact)), -1 if exact < 0 else 1
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    exponent -= magnitude < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, least) - precision + 1)
    truncates = mode in ("rz", "rm" if sign > 0 else "rp")
    to_whole = {"rn": round, "rna": lambda n: math.floor(n + Fraction(1, 2))}
    result = unit * to_whole.get(mode, math.floor if truncates else math.ceil)(magnitude / unit)
    largest = (2 - Fraction(2) ** (1 - precision)) * 2**greatest
    if result > largest:
        result = largest if truncates else math.inf
    return sign * float(result)


def random_floats(dtype, seed, exponents=(-3, 3), bits=None, size=256):
    """With few `bits`, sums and products often land on ties."""
    generator = np.random.default_rng(seed)
    bits = bits or np.finfo(dtype).nmant + 1
    fractions = generator.integers(-(2**bits) + 1, 2**bits, size) / 2**bits
    return np.ldexp(fractions, generator.integers(*exponents, size)).astype(dtype)


def assert_same(result, expected):
    """Equal, with NaN equal to NaN and the two zeros different."""
    assert [repr(float(value)) for value in result] == [repr(float(value)) for value in expected]


def check_exact(opcode, function, ptx_type, mode, *sources):
    cases = zip(*(source.tolist() for source in sources), strict=True)
    expected = [rounded(function(*map(Fraction, case)), ptx_type, mode) for case in cases]
    result = evaluate(opcode, DTYPES.get(ptx_type, np.float32), *sources)
    assert result.astype(np.float64).tolist() == expected


def every_mix(values, count, dtype):
    return np.array(list(itertools.product(values, repeat=count)), dtype).T


def fma(a, b, c):
    return a * b + c


@pytest.mark.parametrize(("t", "mode"), [*(("f32", mode) for mode in MODES), ("f64", "rn")])
@pytest.mark.parametrize("reach", [0.02, 0.3, 1.0])
def test_arithmetic_is_exactly_rounded(t, mode, reach):
    precision, least, greatest = FORMATS[t]
    exponents = (int((least - precision) * reach), int(greatest * reach))
    a, b, c = (random_floats(DTYPES[t], seed, exponents) for seed in range(3))
    for name in ("add", "sub", "mul"):
        check_exact(f"{name}.{mode}.{t}", getattr(operator, name), t, mode, a, b)
    check_exact(f"fma.{mode}.{t}", fma, t, mode, a, b, c)
    divisor = np.where(b == 0, 1, b)
    check_exact(f"div.rn.{t}", operator.truediv, t, "rn", a, divisor)
    check_exact(f"rcp.rn.{t}", lambda b: 1 / b, t, "rn", divisor)


@pytest.mark.parametrize("t", ["f32", "f64"])
def test_fma_breaks_near_ties_and_keeps_cancelled_bits(t):
    dtype, precision = DTYPES[t], FORMATS[t][0]
    a, b = (random_floats(dtype, seed, bits=precision // 2 + 1) for seed in (0, 1))
    check_exact(f"fma.rn.{t}", fma, t, "rn", a, b, random_floats(dtype, 2, (-125, -120)))
    a, b = (random_floats(dtype, seed) for seed in (3, 4))
    check_exact(f"fma.rn.{t}", fma, t, "rn", a, b, -a * b)


@pytest.mark.parametrize(
    "case",
    [
        (1 + 2**-12, 1 + 2**-12, 2**-80),
        (2**-75 * (1 + 2**-23), 2**-75 * (1 - 2**-23), 2**-127 + 2**-149),  # subnormal
    ],
)
def test_fma_where_float64_alone_is_wrong(case):
    assert np.float32(fma(*case)) != rounded(fma(*map(Fraction, case)), "f32", "rn")
    check_exact("fma.rn.f32", fma, "f32", "rn", *np.array(case, np.float32)[:, None])


@pytest.mark.parametrize(
    "case",
    [
        (2 - 2**-26, 2 - 2**-26, -4),  # a bit too many in each factor
        (2.0**512, 2.0**512, -(2.0**1023)),
        (2.0**-537, 2.0**-538, 2.0**-1074),
    ],
)
def test_fma_where_the_product_of_short_factors_is_inexact(case):
    assert fma(*case) != rounded(fma(*map(Fraction, case)), "f64", "rn")
    check_exact("fma.rn.f64", fma, "f64", "rn", *np.array(case)[:, None])


@pytest.mark.parametrize("lanes", [64, 4096])
def test_neighbouring_fma_keep_their_order(lanes):
    code = """.reg .f32 r<4>;
        fma.rn.f32 r0, a, b, c; fma.rn.f32 r1, a, a, c; fma.rn.f32 r2, b, b, c;
        fma.rn.f32 r3, c, c, a; fma.rn.f32 c, a, c, b;
        fma.rn.f32 d, r0, r1, c; fma.rn.f32 d, r2, r3, d;"""
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, lanes)).astype(np.float32)
    expected = (a * b + c) * (a * a + c) + (a * c + b) + (b * b + c) * (c * c + a)
    np.testing.assert_array_equal(evaluate(code, np.float32, a, b, c), expected)


@pytest.mark.parametrize("t", ["f32", "f64"])
def test_fma_on_special_values(t):
    a, b, c = every_mix(SPECIALS, 3, DTYPES[t])
    expected = map(fma, a.tolist(), b.tolist(), c.tolist())
    assert_same(evaluate(f"fma.rn.{t}", DTYPES[t], a, b, c), expected)
    # The product is not rounded, so it cannot overflow.
    huge = np.full(2, np.finfo(DTYPES[t]).max)
    addends = np.array([-math.inf, -huge[0]], huge.dtype)
    assert_same(
        evaluate(f"fma.rn.{t}", huge.dtype, huge, huge * 0 + 2, addends), [-math.inf, huge[0]]
    )


def test_cancellation_is_negative_zero_only_when_rounding_down():
    one = np.ones(1, np.float32)
    results = [evaluate(f"sub.{mode}.f32", np.float32, one, one.copy())[0] for mode in MODES]
    assert_same(results, [0.0, 0.0, -0.0, 0.0])


def test_flush_to_zero_and_saturation():
    a, b = np.float32([2**-130, -(2**-100), 3]), np.float32([2**30, 2**-30, 2])
    assert_same(evaluate("mul.f32", np.float32, a, b), [2**-100, -(2**-130), 6])
    assert_same(evaluate("mul.ftz.f32", np.float32, a, b), [0.0, -0.0, 6])
    assert_same(evaluate("cvt.ftz.f64.f32", np.float64, a), [0.0, -(2**-100), 3])
    assert evaluate("set.gt.ftz.f32.f32 d, a, 0f00000000;", np.float32, a).tolist() == [0, 0, 1]
    powers = np.float32([-130, -math.inf, 3])
    assert_same(evaluate("ex2.approx.f32", np.float32, powers), [2**-130, 0, 8])
    assert_same(evaluate("ex2.approx.ftz.f32", np.float32, powers), [0, 0, 8])
    clamped = evaluate("cvt.sat.f32.f32", np.float32, np.float32([0.5, *SPECIALS]))
    assert_same(clamped, [0.5, 0, 0, 1, 0, 1, 0, 0])


@pytest.mark.parametrize("choose", [min, max])
def test_extrema(choose):
    a, b = every_mix(SPECIALS, 2, np.float32)
    numbers = [[v for v in pair if not math.isnan(v)] for pair in zip(a, b, strict=True)]
    expected = [
        choose(n, key=lambda v: (v, math.copysign(1, v)), default=math.nan) for n in numbers
    ]
    assert_same(evaluate(f"{choose.__name__}.f32", np.float32, a, b), expected)
    with_nan = np.where(np.isnan(a) | np.isnan(b), math.nan, expected)
    assert_same(evaluate(f"{choose.__name__}.NaN.f32", np.float32, a, b), with_nan)


def test_extremum_of_three():
    a, b, c = every_mix([1, 2, 3], 3, np.float32)
    assert_same(evaluate("max.f32", np.float32, a, b, c, capability=100), map(max, a, b, c))


@pytest.mark.parametrize(
    ("opcode", "function"),
    [
        ("sqrt.rn", math.sqrt),
        ("rsqrt.approx", lambda a: a**-0.5),
        ("ex2.approx", math.exp2),
        ("lg2.approx", math.log2),
        ("tanh.approx", math.tanh),
    ],
)
def test_functions(opcode, function):
    a = np.abs(random_floats(np.float32, 0))
    expected = np.float32([function(value) for value in a.tolist()])
    assert_same(evaluate(f"{opcode}.f32", np.float32, a), expected)


def test_approximate_division_loses_a_huge_divisor():
    a, b = np.float32([6, 2**127, math.inf]), np.float32([4, 2**127, 2**127])
    assert_same(evaluate("div.approx.f32", np.float32, a, b), [1.5, 0, math.nan])
    assert_same(evaluate("div.full.f32", np.float32, a, b), [1.5, 1, math.inf])


def test_signs():
    a, b = every_mix(SPECIALS[:-1], 2, np.float64)
    assert_same(evaluate("copysign.f64", np.float64, a, b), map(math.copysign, b, a))
    assert_same(evaluate("neg.f64", np.float64, a), map(operator.neg, a.tolist()))
    assert_same(evaluate("abs.f64", np.float64, a), map(abs, a.tolist()))


@pytest.mark.parametrize("relation", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("suffix", ["", "u"])
def test_comparisons_with_nan(relation, suffix):
    a, b = every_mix(SPECIALS, 2, np.float32)
    code = f"setp.{relation}{suffix}.f32 p, a, b; selp.u32 d, 1, 0, p;"
    expected = np.where(np.isnan(a) | np.isnan(b), suffix == "u", getattr(operator, relation)(a, b))
    np.testing.assert_array_equal(evaluate(code, np.uint32, a, b), expected)


@pytest.mark.parametrize(
    ("to", "source", "mode"),
    [
        *itertools.product(["f16"], ["f32", "f64"], MODES),
        *itertools.product(["f32"], ["f64"], MODES),
        *itertools.product(["bf16"], ["f32"], ["rn", "rz"]),
        *itertools.product(["tf32"], ["f32"], ["rn", "rna", "rz"]),
    ],
)
def test_narrowing(to, source, mode):
    precision, least, greatest = FORMATS[to]
    exponents = (least - precision - 2, min(greatest + 4, FORMATS[source][2] + 2))
    for bits in (precision + 1, None):
        values = random_floats(DTYPES[source], 0, exponents, bits)
        values[0] = np.finfo(values.dtype).max
        check_exact(f"cvt.{mode}.{to}.{source}", lambda a: a, to, mode, values)
    specials = np.array([*SPECIALS, 0], DTYPES[source])
    specials[-1:].view(np.uint8).fill(255)  # a NaN whose bits would carry
    result = evaluate(f"cvt.{mode}.{to}.{source}", DTYPES.get(to, np.float32), specials)
    assert_same(result, specials)


def test_rounding_away_to_tf32_cuts_a_nan_short():
    nans = np.uint32([0x7F800001, 0xFF801FFF, 0x7F802001])
    assert_same(evaluate("cvt.rna.tf32.f32", np.float32, nans), [math.inf, -math.inf, math.nan])


@pytest.mark.parametrize("t", ["f16", "bf16"])
def test_pairs_and_widening(t):
    a, b = every_mix(SPECIALS, 2, np.float32)
    low, high = evaluate(f"cvt.rn.{t}x2.f32", np.uint32, a, b).view(DTYPES[t]).reshape(-1, 2).T
    assert_same(evaluate(f"cvt.f32.{t}", np.float32, high), a)
    assert_same(evaluate(f"cvt.f32.{t}", np.float32, low), b)
    clamped = evaluate(f"cvt.rn.relu.{t}.f32", DTYPES[t], np.float32(SPECIALS))
    assert_same(clamped, [0, 0, 1, 0, math.inf, 0, math.nan])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("t", ["f32", "f64"])
@pytest.mark.parametrize("integer", ["s32", "u32", "s64", "u64"])
def test_between_integers_and_floats(mode, t, integer):
    dtype = np.dtype(f"{'i' if integer[0] == 's' else 'u'}{int(integer[1:]) // 8}")
    limits = np.iinfo(dtype)
    integers = np.random.default_rng(0).integers(limits.min, limits.max, 64, dtype)
    near_tie = limits.max // 2 + 1 + (limits.max + 1 >> 25) + 1
    integers[:4] = limits.min, limits.max, near_tie, 0
    check_exact(f"cvt.{mode}.{t}.{integer}", lambda a: a, t, mode, integers)

    to_whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode]
    values = [0.5, 1.5, 2.5, -0.5, -1.5, -2.25, 2.0**31, 2.0**32, 2.0**63, 1e30, -1e30]
    expected = [min(max(to_whole(value), limits.min), limits.max) for value in values]
    from_nan = 0 if (t, dtype.itemsize) == ("f32", 4) else limits.min or 2 ** (limits.bits - 1)
    floats = np.array([*values, math.nan], DTYPES[t])
    assert evaluate(f"cvt.{mode}i.{integer}.{t}", dtype, floats).tolist() == [*expected, from_nan]
    wholes = evaluate(f"cvt.{mode}i.{t}.{t}", floats.dtype, floats[:6])
    assert wholes.tolist() == [to_whole(value) for value in values[:6]]


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize(("c_type", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_cudas_exp_and_erf_meet_their_documented_error(arch, c_type, dtype):
    body = "y[t] = exp(x[t]); y[256 + t] = erf(x[t]);"
    x = np.concatenate([np.linspace(-6, 6, 200), np.linspace(-110, 80, 53), SPECIALS[-3:]])
    x, y = x.astype(dtype), np.zeros((2, 256), dtype)
    launch(compile_cuda(body, f"{c_type}* x, {c_type}* y", arch), [x, y], threads=256)
    expected = np.array([[function(v) for v in x.tolist()] for function in (math.exp, math.erf)])
    limits = np.finfo(dtype)  # two units in the last place
    np.testing.assert_allclose(y, expected, 2 * limits.eps, 2 * limits.smallest_subnormal)
