"""Random programs of nested loops and branches, on integers, where any slip of a slot shows."""

import jax
import numpy as np
import pytest
from jax import lax

import jaxrl
from jaxrl.kernels.simulator import schedule

pytestmark = pytest.mark.filterwarnings("error:XLA runs")


def random_block(rng, depth):
    """A function from a list of numbers to three, which may be any that it has seen."""
    kinds = ["mix", "mix", "scan", "while", "cond"] if depth else ["mix"]
    statements = [random_statement(rng, rng.choice(kinds), depth) for _ in range(rng.integers(4))]
    picks = rng.integers(1, 7, 3)

    def block(values):
        for statement in statements:
            values = [*values, *statement(values)]
        return [values[-pick % len(values)] for pick in picks]

    return block


def random_statement(rng, kind, depth):
    picks = rng.integers(0, 100, 4)
    length = int(rng.integers(1, 4))
    first, second = (random_block(rng, depth - 1) if kind != "mix" else None for _ in range(2))

    def statement(values):
        *three, other = (values[pick % len(values)] for pick in picks)
        if kind == "mix":
            return [three[0] * 31 + (three[1] ^ other >> 3), np.int32(length) + 0 * other]
        if kind == "scan":
            return lax.scan(lambda x, _: (first([*values, *x]), None), three, length=length)[0]
        if kind == "cond":
            return lax.cond(other % 3 == 0, first, second, [*values, *three])
        return lax.while_loop(
            lambda carry: carry[0] > 0,
            lambda carry: (carry[0] - 1, first([*values, *carry[1]])),
            (other % 4, three),
        )[1]

    return statement


@pytest.mark.parametrize("segment_length", [1, 5, 400])
def test_random_programs_give_what_jax_gives(segment_length, monkeypatch):
    monkeypatch.setattr(schedule, "_SEGMENT_LENGTH", segment_length)
    rng = np.random.default_rng(segment_length)
    blocks = [random_block(rng, depth=3) for _ in range(12)]
    rows = list(rng.integers(-(2**31), 2**31, (3, 21), np.int32))

    def run(values):
        return [block(values) for block in blocks]

    ours = jax.jit(jax.vmap(jaxrl.fuse(run)))(rows)
    np.testing.assert_array_equal(ours, jax.jit(lambda rows: lax.map(run, rows))(rows))
