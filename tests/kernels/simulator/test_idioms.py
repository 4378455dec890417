"""Whole expressions beside XLA, on every pair of some ordinary and special numbers."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.kernels.simulator import idioms

pytestmark = pytest.mark.filterwarnings("error:XLA runs")

NUMBERS = [0, -0.0, 1, -1, 0.5, -0.5, 3, 100, -100, 1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan]
PAIRS = np.float32(list(itertools.product(NUMBERS, NUMBERS))).T
EVERY = idioms.MASKS | idioms.ALGEBRA | idioms.FUNCTIONS


def side_by_side(functions, wrap=lambda function: function, **options):
    """Each function's results on all pairs. Each has its own operands, so none shares a part."""

    def apply(operands):
        return {name: function(*operands[name]) for name, function in functions.items()}

    operands = dict.fromkeys(functions, tuple(PAIRS))
    return jax.jit(jax.vmap(wrap(apply)), compiler_options=options)(operands)


@functools.cache
def results():
    """The kernel's and XLA's."""
    exact = side_by_side(idioms.MASKS | idioms.FUNCTIONS)
    as_written = side_by_side(idioms.ALGEBRA, xla_disable_hlo_passes="algsimp")
    return side_by_side(EVERY, jaxrl.fuse), exact | as_written


@pytest.mark.parametrize("name", EVERY)
def test_an_idiom_gives_what_xla_gives(name):
    ours, theirs = (each[name] for each in results())
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6, strict=True)


def test_a_false_mask_gives_zero():
    masked = jax.vmap(jaxrl.fuse(lambda x: jnp.log(x) * (x > 0)))
    np.testing.assert_allclose(masked(np.float32([0, -1, 2])), [0, 0, np.log(2)], rtol=1e-6)
