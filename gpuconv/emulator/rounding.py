"""Exactly rounded floating-point arithmetic, built from float64 operations.

Rounding twice, first to float64 and then to a narrower format, goes wrong on ties. It is right if
the first rounding is to odd: truncate, and set the last bit if anything was lost.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from gpuconv.emulator.lanes import Array

_INT32_MIN = -(2**31)
_SPLITTER = 2.0**27 + 1
_BITS_AFTER_26 = 2**27 - 1  # of a float64 significand
# Within these magnitudes no step of the float64 fma overflows or loses bits to underflow.
_SAFE_MAGNITUDES = (2.0**-400, 2.0**400)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product and its exact error, from factors split into halves of 26 bits."""
    a_scaled, b_scaled = a * _SPLITTER, b * _SPLITTER
    a_high, b_high = a_scaled - (a_scaled - a), b_scaled - (b_scaled - b)
    a_low, b_low = a - a_high, b - b_high
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def sum_to_odd(a: Array, b: Array) -> Array:
    """a + b in float64, rounded to odd."""
    total, error = _two_sum(a, b)
    inexact = np.abs(error) > 0  # false for NaN, the error of an infinite sum
    overshot = inexact & (np.signbit(error) != np.signbit(total))
    rounded: Array = ((total.view(np.int64) - overshot) | inexact).view(np.float64)
    return rounded


def round_to(exact: Array, dtype: np.dtype[Any], mode: str) -> Array:
    """Round float64 values, exact or rounded to odd, in PTX's mode rn, rz, rm or rp."""
    nearest = exact.astype(dtype)
    if mode == "rn":
        return nearest
    if mode == "rz":
        wrong_side, towards = np.abs(nearest) > np.abs(exact), 0.0
    elif mode == "rm":
        wrong_side, towards = nearest > exact, -np.inf
    else:
        wrong_side, towards = nearest < exact, np.inf
    return np.where(wrong_side, np.nextafter(nearest, dtype.type(towards)), nearest)


def round_to_bfloat16(value: Array, mode: str) -> Array:
    """The bits of float32 values rounded in mode rn or rz."""
    bits: Array = value.view(np.uint32)
    if mode == "rn":
        bits = bits + (0x7FFF + (bits >> 16 & 1))
    return np.where(np.isnan(value), 0x7FFF, bits >> 16).astype(np.uint16)


def round_to_tf32(value: Array, mode: str) -> Array:
    """The bits of float32 values rounded in mode rn, rna or rz to 10 bits of fraction."""
    bits: Array = value.view(np.uint32)
    # For rna ptxas emits code that only cuts a NaN short, which can leave an infinity.
    nan = bits if mode == "rna" else 0x7FFFFFFF
    if mode != "rz":
        bits = bits + (0x1000 if mode == "rna" else 0xFFF + (bits >> 13 & 1))
    return np.where(np.isnan(value), nan, bits) & np.uint32(0xFFFFE000)


def flush_subnormals(value: Array) -> Array:
    return np.where(np.abs(value) < np.finfo(value.dtype).tiny, value * 0, value)


def saturate(value: Array) -> Array:
    """Clamp to [0, 1], with NaN going to 0."""
    return np.where(value > 0, np.minimum(value, 1), 0)


def fma_float32(a: Array, b: Array, c: Array, mode: str = "rn") -> Array:
    product = np.multiply(a, b, dtype=np.float64)  # exact
    if mode == "rn" and (rounded := _round_unless_tied(product + c)) is not None:
        return rounded
    addend = c.astype(np.float64)
    # Negating twice gives an exact cancellation the sign that rounding down asks for.
    total = -sum_to_odd(-product, -addend) if mode == "rm" else sum_to_odd(product, addend)
    return round_to(total, np.dtype(np.float32), mode)


def _round_unless_tied(total: Array) -> Array | None:
    """`total` as float32, or None if some value may lie midway between two. Spoils `total`."""
    try:
        with np.errstate(under="raise"):  # subnormal results have their ties at other bits
            rounded = total.astype(np.float32)
    except FloatingPointError:
        return None
    # At a tie the 29 bits to be dropped are 100...0. Testing the high words as well is faster
    # than skipping them, and at worst a false alarm.
    words = total.reshape(-1).view(np.int32)
    words <<= 3
    return None if words[words.argmin()] == _INT32_MIN else rounded


def fma_float64(a: Array, b: Array, c: Array) -> Array:
    """Exact product and sum, with their two errors added to odd (Boldo and Melquiond's method)."""
    if (exact := _product_of_short_factors(a, b)) is not None:
        return exact + c
    product, product_error = _two_product(a, b)
    total, sum_error = _two_sum(product, c)
    correction = sum_to_odd(product_error, sum_error)
    result = np.where(np.abs(correction) > 0, total + correction, total)

    def is_extreme(value: Array) -> Array:
        magnitude, (least, most) = np.abs(value), _SAFE_MAGNITUDES
        extreme: Array = (magnitude > most) | ((magnitude < least) & (magnitude > 0))
        return extreme

    extreme = is_extreme(a) | is_extreme(b) | is_extreme(c)
    if extreme.any():
        extreme &= np.isfinite(a) & np.isfinite(b) & ~np.isnan(c)
        operands = (np.broadcast_to(value, result.shape)[extreme].tolist() for value in (a, b, c))
        result[extreme] = list(map(_fma_by_fractions, *operands))
    return result


def _product_of_short_factors(a: Array, b: Array) -> Array | None:
    """a * b if that is sure to be exact, as it is for small integers."""
    if any(np.count_nonzero(factor.view(np.int64) & _BITS_AFTER_26) for factor in (a, b)):
        return None
    try:
        with np.errstate(over="raise", under="raise"):
            product: Array = a * b
    except FloatingPointError:
        return None
    return product


def _fma_by_fractions(a: float, b: float, c: float) -> float:
    if math.isinf(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
