"""The maths functions against float64, in units of float32's last place."""

import jax
import numpy as np
import pytest
import scipy.special
from jax import lax

import jaxrl

pytestmark = pytest.mark.filterwarnings("error:XLA runs")

COUNT = 100_000
SMALLEST = np.finfo(np.float32).tiny
LARGEST = np.finfo(np.float32).max


def floats(seed, limit=LARGEST):
    """Normal floats within ±limit: of every magnitude, of ordinary ones, and next to ±1."""
    rng = np.random.default_rng(seed)
    bits = rng.integers(SMALLEST.view(np.int32), np.float32(limit).view(np.int32), COUNT, np.int32)
    ordinary = [rng.uniform(0, min(top, limit), COUNT) for top in (1, 4, 100)]
    near_one = np.minimum(1 + rng.normal(size=COUNT) * 10 ** rng.uniform(-7, -1, COUNT), limit)
    sizes = np.concatenate([bits.view(np.float32), *ordinary, near_one], dtype=np.float32)
    return rng.permutation(sizes * rng.choice(np.float32([-1, 1]), len(sizes)))


def angles():
    """Also the floats that come closest to multiples of π/2."""
    multiples = np.arange(1, COUNT) * (np.pi / 2)
    return [np.concatenate([floats(0), multiples, [16367173 * 2.0**72]], dtype=np.float32)]


def powers():
    """Exponents that take the result over the whole range."""
    base = abs(floats(0))
    base = base[base != 1]
    wanted = np.random.default_rng(1).uniform(-88, 89, len(base))
    return [np.tile(base, 2), np.float32([*wanted / np.log(base), *floats(2, 8)[: len(base)]])]


FUNCTIONS = {
    "acos": (np.arccos, lambda: [floats(0, 1)]),
    "asin": (np.arcsin, lambda: [floats(0, 1)]),
    "atan": (np.arctan, lambda: [floats(0)]),
    "atan2": (np.arctan2, lambda: [floats(0), floats(1)]),
    "cos": (np.cos, angles),
    "cosh": (np.cosh, lambda: [floats(0)]),
    "erf": (scipy.special.erf, lambda: [floats(0)]),
    "erf_inv": (scipy.special.erfinv, lambda: [floats(0, 1)]),
    "exp": (np.exp, lambda: [floats(0)]),
    "expm1": (np.expm1, lambda: [floats(0)]),
    "log": (np.log, lambda: [floats(0)]),
    "log1p": (np.log1p, lambda: [floats(0)]),
    "logistic": (scipy.special.expit, lambda: [floats(0)]),
    "pow": (np.power, powers),
    # The remainders of a smaller divisor have subnormal bits, which XLA's threads flush.
    "rem": (np.fmod, lambda: [floats(0), floats(1) + np.copysign(2**-100, floats(1))]),
    "rsqrt": (lambda x: x**-0.5, lambda: [floats(0)]),
    "sin": (np.sin, angles),
    "sqrt": (np.sqrt, lambda: [floats(0)]),
    "tan": (np.tan, angles),
    "tanh": (np.tanh, lambda: [floats(0)]),
}


def worst_error(name):
    reference, draw = FUNCTIONS[name]
    arguments = draw()
    ours = np.asarray(jax.jit(jax.vmap(jaxrl.fuse(getattr(lax, name))))(*arguments))
    with np.errstate(all="ignore"):
        exact = reference(*map(np.float64, arguments))
        rounded = exact.astype(np.float32)
        errors = abs(ours - exact) / np.spacing(abs(rounded))
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(ours[~is_finite], rounded[~is_finite])
    # XLA's threads flush what is smaller to zero.
    is_tiny = abs(exact) < 2 * SMALLEST
    assert (abs(ours[is_tiny]) < 4 * SMALLEST).all()
    return errors[is_finite & ~is_tiny].max()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_4_ulp(name):
    assert worst_error(name) <= (0 if name == "rem" else 4)


def test_functions_of_two_numbers_have_the_special_cases_of_c():
    special = np.float32([np.nan, np.inf, 0, 1, 0.5, 2, 3, 2.5, 2**25])
    x, y = (each.ravel() for each in np.meshgrid(*[np.concatenate([special, -special])] * 2))
    fused = jaxrl.fuse(lambda x, y: (lax.pow(x, y), lax.atan2(x, y), lax.rem(x, y)))
    with np.errstate(all="ignore"):
        expected = np.power(x, y), np.arctan2(x, y), np.fmod(x, y)
    for ours, theirs in zip(jax.vmap(fused)(x, y), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)
        is_number = ~np.isnan(theirs)
        np.testing.assert_array_equal(np.signbit(ours)[is_number], np.signbit(theirs)[is_number])
