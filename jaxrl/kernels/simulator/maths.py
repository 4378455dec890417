"""Elementary functions of a node, within 4 ulp, from operations that every target has.

A call into a maths library would take one lane at a time, and PTX has no such library.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxrl.kernels.simulator.graph import FLOAT, INT, UINT, Node, Operand, equal, fma, is_nan, where

_SIGN_BIT = 0x8000_0000
_SMALLEST_NORMAL = 2.0**-126
# Adding this rounds a float to an integer, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**23
# The first 224 binary places of 2/π, after a word of zeros.
_TWO_OVER_PI = (
    0,
    0xA2F9836E,
    0x4E441529,
    0xFC2757D1,
    0xF534DDC0,
    0xDB629599,
    0x3C439041,
    0xFE5163AB,
)


def maximum(left: Node, right: Operand) -> Node:
    """The larger operand, or NaN if either is NaN."""
    left, right = _constant_first(left, right)
    # A tie goes to the constant, so that `maximum(-0.0, 0)` is XLA's +0.
    return where(is_nan(left), left, where(left >= right, left, right))


def minimum(left: Node, right: Operand) -> Node:
    """The smaller operand, or NaN if either is NaN."""
    left, right = _constant_first(left, right)
    return where(is_nan(left), left, where(left < right, left, right))


def clip(x: Node, low: Operand, high: Operand) -> Node:
    """Clips `x` to [low, high]. NaN propagates."""
    return minimum(maximum(x, low), high)


def sign(x: Node) -> Node:
    """The sign of `x` as ±1. Zero and NaN are returned unchanged."""
    positive = where(x > 0, x.like(1), x)
    return positive if x.dtype == UINT else where(x < 0, x.like(-1), positive)


def is_finite(x: Node) -> Node:
    """Whether `x` is neither infinite nor NaN."""
    return abs(x) < math.inf


def sqrt(x: Node) -> Node:
    """The correctly rounded square root."""
    return x.graph.apply("sqrt", FLOAT, x)


def floor(x: Node) -> Node:
    """Rounds down."""
    return x.graph.apply("floor", FLOAT, x)


def round_to_even(x: Node) -> Node:
    """Rounds to the nearest integer, with ties to even."""
    return x.graph.apply("rint", FLOAT, x)


def round_away(x: Node) -> Node:
    """Rounds to the nearest integer, with ties away from zero."""
    whole = floor(abs(x))
    return _with_sign_of(where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def next_after(x: Node, target: Node) -> Node:
    """The neighbouring float in the direction of `target`."""
    is_outward = (x < target) ^ (x < 0)
    moved = (x.view(INT) + where(is_outward, x.view(INT).like(1), -1)).view(FLOAT)
    moved = where(equal(x, 0), _negated_like(x.like(2.0**-149), target), moved)
    return where(is_nan(x) | is_nan(target), math.nan, where(equal(x, target), target, moved))


def divide(left: Node, right: Node) -> Node:
    """The quotient. Integers round towards zero, and as in XLA, dividing by zero sets all bits."""
    if left.dtype == FLOAT:
        return left / right
    # The two divisions that would trap.
    is_zero = equal(right, 0)
    traps = is_zero | equal(left, -(2**31)) & equal(right, -1) if left.dtype == INT else is_zero
    quotient = left.graph.apply("div", left.dtype, left, where(traps, 1, right))
    return where(is_zero, ~left.like(0), quotient)


def remainder(left: Node, right: Node) -> Node:
    """The exact remainder, with the sign of `left`."""
    if left.dtype != FLOAT:
        return left - divide(left, right) * right
    divisor = abs(right)

    def subtract(carries: list[Node]) -> tuple[Node, list[Node]]:
        (rest,) = carries
        multiple = divisor
        for _ in range(2):  # Or the quotient could overflow.
            multiple = where(abs(rest) > multiple * 2.0**100, multiple * 2.0**100, multiple)
        rest = fma(-round_to_even(left.graph.apply("div", FLOAT, rest, multiple)), multiple, rest)
        return abs(rest) >= divisor, [rest]

    is_defined = is_finite(left) & (divisor >= _SMALLEST_NORMAL)
    (rest,) = left.graph.repeat_while(is_defined & (abs(left) >= divisor), subtract, [abs(left)])
    rest = where(rest < 0, rest + divisor, rest)
    return where(is_defined, _with_sign_of(rest, left), math.nan)


def integer_power(x: Node, exponent: int) -> Node:
    """`x ** exponent`, by repeated squaring."""
    if exponent < 0:
        return 1 / integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else x.like(1)
    half = integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def polynomial(x: Node, coefficients: Sequence[Operand]) -> Node:
    """Evaluates a polynomial by Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient) if x.dtype == FLOAT else total * x + coefficient
    return total


def exp(x: Node) -> Node:
    """eˣ, computed as 2ⁿ eʳ with |r| ≤ ln 2 / 2."""
    return _exp_of_sum(x, x.like(0))


def expm1(x: Node) -> Node:
    """eˣ - 1, which is precise near zero."""
    twos, rest = _split_exponential(clip(x, -20, 20), x.like(0))
    scale = _power_of_two(twos)
    return where(x > 20, exp(x), fma(scale, rest, scale - 1))


def log(x: Node) -> Node:
    """The natural logarithm."""
    high, low = _log_in_two_parts(x)
    return high + low


def log1p(x: Node) -> Node:
    """log(1 + x), which is precise near zero."""
    rounded = x + 1
    high, low = _log_in_two_parts(rounded)
    lost = (x - (rounded - 1)) / rounded
    return where(is_finite(high), high + (low + lost), high)


def power(base: Node, exponent: Node) -> Node:
    """`base ** exponent`, with the special cases of C's `pow`."""
    exponent = exponent.to(FLOAT)
    if exponent.value in (-1, 0, 1, 2, 3):
        return integer_power(base, int(exponent.value))
    high, low = _log_in_two_parts(abs(base))
    product = fma(high, exponent, 0)
    error = fma(low, exponent, fma(high, exponent, -product))
    size = _exp_of_sum(product, where(abs(product) < 200, error, 0))
    size = where(equal(abs(base), 1) & ~is_nan(exponent), 1, size)
    is_whole = equal(floor(exponent), exponent)
    is_odd = is_whole & (floor(exponent * 0.5) < exponent * 0.5)
    result = where(is_odd, _with_sign_of(size, base), size)
    result = where((base < 0) & is_finite(base) & ~is_whole, math.nan, result)
    return where(equal(exponent, 0) | equal(base, 1), 1, result)


def logistic(x: Node) -> Node:
    """1 / (1 + e⁻ˣ)."""
    return 1 / (1 + exp(-x))


def tanh(x: Node) -> Node:
    """(e²ˣ - 1) / (e²ˣ + 1)."""
    excess = expm1(2 * minimum(abs(x), 10))
    return _with_sign_of(excess / (excess + 2), x)


def cosh(x: Node) -> Node:
    """The hyperbolic cosine, from the square of e^(x/2), so that it does not overflow early."""
    root = exp(abs(x) * 0.5)
    half = root * (root * 0.5)
    return half + 0.25 / half


def sin(x: Node) -> Node:
    """The sine of any finite angle."""
    quadrant, angle = _reduced_angle(abs(x))
    return _negated_like(_sine_in_quadrant(quadrant, angle), x)


def cos(x: Node) -> Node:
    """The cosine of any finite angle."""
    quadrant, angle = _reduced_angle(abs(x))
    return _sine_in_quadrant(quadrant + 1, angle)


def tan(x: Node) -> Node:
    """The tangent of any finite angle."""
    return sin(x) / cos(x)


def atan2(y: Node, x: Node) -> Node:
    """The angle of the point (x, y), in [-π, π]."""
    is_steep = abs(y) > abs(x)
    small = where(is_steep, abs(x), abs(y))
    large = where(is_steep, abs(y), abs(x))
    # 0/0 and ∞/∞ have angles too.
    ratio = where(equal(small, large), where(large > 0, 1, 0), small / large)
    square = ratio * ratio
    angle = fma(ratio * square, polynomial(square, _atan_coefficients()), ratio)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(x.view(INT) < 0, math.pi - angle, angle)
    return _negated_like(angle, y)


def asin(x: Node) -> Node:
    """The arcsine, in [-π/2, π/2]."""
    return atan2(x, sqrt(fma(-x, x, 1)))


def acos(x: Node) -> Node:
    """The arccosine, in [0, π]."""
    return atan2(sqrt(fma(-x, x, 1)), x)


def erf(x: Node) -> Node:
    """The error function: a polynomial for |x| < 1, and 1 - exp(another polynomial) beyond."""
    central, tail = _erf_coefficients()
    far = 1 - exp(polynomial(minimum(abs(x), 4) - 2.5, tail))
    return where(abs(x) < 1, fma(x, polynomial(x * x, central), x), _with_sign_of(far, x))


def erf_inv(x: Node) -> Node:
    """The inverse error function, by two polynomials in w = -log(1 - x²), after Giles (2010)."""
    w = -log(fma(-x, x, 1))
    central, tail = _erf_inv_coefficients()
    ratio = where(w < 5, polynomial(w - 2.5, central), polynomial(sqrt(w) - 3, tail))
    return x * where(equal(abs(x), 1), math.inf, ratio)


def _constant_first(left: Node, right: Operand) -> tuple[Node, Node]:
    """Puts a constant operand first: only the first is tested for NaN, and that test then folds."""
    right = left.like(right)
    return (left, right) if right.value is None else (right, left)


def _with_sign_of(x: Node, other: Node) -> Node:
    return _negated_like(abs(x), other)


def _negated_like(x: Node, other: Node) -> Node:
    return (x.view(UINT) ^ (other.view(UINT) & _SIGN_BIT)).view(FLOAT)


def _high_and_low(value: float) -> tuple[float, float]:
    high = float(np.float32(value))
    return high, value - high


def _power_of_two(exponent: Node) -> Node:
    return ((exponent + 127) << 23).view(FLOAT)


def _split_exponential(high: Node, low: Node) -> tuple[Node, Node]:
    """The integer n and the float q with exp(high + low) = 2ⁿ (1 + q)."""
    shifted = fma(high, 1 / math.log(2), _ROUNDER)
    twos = shifted - _ROUNDER
    log2_high, log2_low = _high_and_low(math.log(2))
    rest = fma(twos, -log2_high, high) + fma(twos, -log2_low, low)
    series = polynomial(rest, [1 / math.factorial(n) for n in range(2, 9)])
    return shifted.view(INT) - high.like(_ROUNDER).view(INT), fma(rest * rest, series, rest)


def _exp_of_sum(high: Node, low: Node) -> Node:
    twos, rest = _split_exponential(clip(high, -104, 89), low)
    # 2ⁿ is applied in two factors, since it may itself be out of range.
    half = twos >> 1
    return (rest + 1) * _power_of_two(half) * _power_of_two(twos - half)


def _log_in_two_parts(x: Node) -> tuple[Node, Node]:
    """The logarithm as a sum `high + low` with about 30 correct bits, which `power` needs.

    With x = 2ⁿ m and m near 1, log x = n log 2 + 2 atanh(s), where s = (m - 1) / (m + 1).
    """
    is_subnormal = x < _SMALLEST_NORMAL
    bits = where(is_subnormal, x * 2.0**23, x).view(INT)
    exponent = (bits - x.like(math.sqrt(0.5)).view(INT)) >> 23
    mantissa = (bits - (exponent << 23)).view(FLOAT)
    twos = exponent.to(FLOAT) - where(is_subnormal, 23, 0)

    above = mantissa + 1
    s = (mantissa - 1) / above
    s_error = (fma(-s, above, mantissa - 1) - s * (mantissa - (above - 1))) / above
    square = s * s
    series = polynomial(square, [2 / n for n in range(3, 15, 2)])
    tail = fma(s * square, series, 2 * s_error * (square + 1))

    # log 2 cut to few bits, so that its multiples are exact.
    log2_high = 0.693145751953125
    whole = twos * log2_high
    rough = whole + 2 * s
    rest = (2 * s - (rough - whole)) + fma(twos, math.log(2) - log2_high, tail)
    high = rough + rest
    low = rest - (high - rough)

    is_ordinary = (x > 0) & (x < math.inf)
    special = where(equal(x, 0), -math.inf, where(x < 0, math.nan, x))
    return where(is_ordinary, high, special), where(is_ordinary, low, 0)


def _reduced_angle(x: Node) -> tuple[Node, Node]:
    """The integer q and the angle r within ±π/4 with x = q π/2 + r, modulo 2π, for x ≥ 0.

    Payne and Hanek (1983): only 96 bits of 2/π matter for a given exponent, and their product with
    the mantissa is exact in integers. Subtracting multiples of π/2 would fail for large angles.
    """
    bits = x.view(UINT)
    mantissa = (bits & 0x7FFFFF) | 0x800000
    first_bit = (bits >> 23) - 120
    first_word = first_bit >> 5
    shift = first_bit & 31
    words = []
    for offset in range(4):
        word = bits.like(_TWO_OVER_PI[offset])
        for place in range(1, 5):
            word = where(equal(first_word, place), _TWO_OVER_PI[offset + place], word)
        words.append(word)
    top, middle, bottom = (
        (words[i] << shift) | (words[i + 1] >> 1 >> (shift ^ 31)) for i in range(3)
    )

    # x / (π/2) modulo 4, with 62 binary places, the last 32 of them as a signed number.
    carried = x.graph.apply("mul_high", UINT, mantissa, bottom)
    low = mantissa * middle + carried
    high = mantissa * top + x.graph.apply("mul_high", UINT, mantissa, middle)
    high = high + (low < carried).to(UINT) + (low >> 31)

    quadrant = (high + 2**29) >> 30
    fraction = (high - (quadrant << 30)).view(INT)
    coarse = (fraction + 32) & -64
    fine = fma(low.view(INT).to(FLOAT), 2.0**-32, (fraction - coarse).to(FLOAT))
    unit_high, unit_low = _high_and_low(math.pi / 2 * 2.0**-30)
    angle = fma(coarse.to(FLOAT), unit_high, fma(coarse.to(FLOAT), unit_low, fine * unit_high))

    is_small = x < math.pi / 4
    return where(is_small, 0, quadrant), where(is_small, x, where(is_finite(x), angle, math.nan))


def _sine_in_quadrant(quadrant: Node, angle: Node) -> Node:
    square = angle * angle
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(11)]
    sine = fma(angle * square, polynomial(square, terms[3::2]), angle)
    cosine = polynomial(square, terms[0::2])
    return _negated_like(where(equal(quadrant & 1, 0), sine, cosine), quadrant << 30)


def _fitted(
    function: Callable[[Any], Any], low: float, high: float, degree: int
) -> tuple[float, ...]:
    """The coefficients of the Chebyshev interpolant, which is close to the best polynomial."""
    interpolant = Chebyshev.interpolate(function, degree, domain=(low, high))
    return tuple(interpolant.convert(kind=Polynomial).coef)


@functools.cache
def _atan_coefficients() -> tuple[float, ...]:
    """The coefficients of (atan t - t) / t³ as a polynomial in t²."""
    return _fitted(lambda square: (np.arctan(square**0.5) / square**0.5 - 1) / square, 0, 1, 7)


@functools.cache
def _erf_coefficients() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The coefficients of erf(x) / x - 1 in x², and of log erfc(x) in x - 2.5."""
    from scipy import special

    central = _fitted(lambda square: special.erf(square**0.5) / square**0.5 - 1, 0, 1, 6)
    tail = _fitted(lambda offset: np.log(special.erfc(offset + 2.5)), -1.5, 1.5, 9)
    return central, tail


@functools.cache
def _erf_inv_coefficients() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The coefficients of erfinv(x) / x: in w - 2.5 up to w = 5, and in √w - 3 beyond."""
    from scipy.special import erfinv

    def ratio(w: Any) -> Any:
        x = np.sqrt(-np.expm1(-w))
        return erfinv(x) / x

    central = _fitted(lambda offset: ratio(offset + 2.5), -2.5, 2.5, 9)
    tail = _fitted(lambda offset: ratio((offset + 3) ** 2), math.sqrt(5) - 3, 1, 9)
    return central, tail
