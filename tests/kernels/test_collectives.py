"""On several CPU devices, no collective can run beside a loop or a branch that holds another."""

import functools
import itertools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl
from jaxrl.kernels.merging import collectives
from jaxrl.kernels.merging.merge import merged
from jaxrl.training.loop import Loop
from jaxrl.training.trainer import Trainer
from tests.probes import placed, small
from tests.training.test_replicas import ROWS, on_four

AXIS = jaxrl.REPLICA_AXIS
NUMBERS = np.linspace(-1, 1, 800, dtype=np.float32)
only_where_needed = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12), reason="XLA keeps the order"
)


@pytest.fixture(autouse=True)
def _as_with_an_agent():
    jaxrl.TD3()


def races(hlo):
    """The pairs of such instructions in an optimised program, neither of which reads the other."""
    computations = {}
    for line in hlo.splitlines():
        if header := re.match(r"(?:ENTRY )?%([\w.-]+) \(", line):
            instructions = computations[header[1]] = {}
        elif found := re.match(r"\s+(?:ROOT )?%([\w.-]+) = (?:\(.*?\)|\S+) ([\w-]+)\((.*)", line):
            instructions[found[1]] = (
                found[2].startswith("all-"),
                re.findall(r"%([\w.-]+)", found[3]),
            )

    # A program lists each computation before its callers, and each operand before its readers.
    pairs = []
    exchanging = set()
    for computation, instructions in computations.items():
        after = {}
        own = {}
        for name, (is_collective, named) in instructions.items():
            after[name] = set().union(*(after[x] | {x} & own.keys() for x in named if x in after))
            if is_collective or exchanging.intersection(named):
                own[name] = is_collective
        if own:
            exchanging.add(computation)
        for first, second in itertools.combinations(own, 2):
            if first not in after[second] and not (own[first] and own[second]):
                pairs.append((first, second))
    assert exchanging
    return pairs


def exchange(rows):
    """Sorting takes long enough for XLA to run the loop's body on several threads."""
    busy = sum(jnp.sort(rows * factor) for factor in range(1, 12))
    return lax.pmean(jnp.tanh(busy), AXIS) + rows / 2


def side_by_side(rows):
    def iterate(carried, index):
        looped, scanned, branched, alone = carried
        looped = lax.fori_loop(0, index % 3, lambda _, x: exchange(x), looped)
        scanned, _ = lax.scan(lambda x, _: (exchange(x), None), scanned, length=5, unroll=2)
        branched = lax.cond(index % 2 == 0, exchange, jnp.sin, branched)
        return (looped, scanned, branched, exchange(alone)), lax.all_gather(alone[:1], AXIS)

    return lax.scan(iterate, (rows, -rows, rows / 2, rows / 3), jnp.arange(20))


@only_where_needed
def test_jax_alone_leaves_races(monkeypatch):
    monkeypatch.setattr(collectives, "REPLICA_AXIS", "another")
    assert races(on_four(side_by_side, ROWS, ROWS).lower(NUMBERS).compile().as_text())


@only_where_needed
@pytest.mark.parametrize(
    ("function", "check_vma"), [(side_by_side, True), (merged(side_by_side), False)]
)
def test_collectives_wait_for_each_other_and_give_what_one_device_gives(function, check_vma):
    ordered = on_four(function, ROWS, ROWS, check_vma).lower(NUMBERS).compile()
    assert not races(ordered.as_text())
    expected = jax.vmap(side_by_side, axis_name=AXIS)(NUMBERS.reshape(4, -1))
    expected = jax.tree.map(np.concatenate, expected)
    chex.assert_trees_all_close(ordered(NUMBERS), expected, atol=1e-4)


def test_each_row_may_leave_a_loop_at_its_own_time():
    def repeat(count, row):
        return lax.fori_loop(0, count, lambda _, x: lax.psum(x, AXIS), row)

    for_rows = functools.partial(jax.vmap(repeat), jnp.arange(3))
    assert on_four(for_rows, ROWS, ROWS, False)(np.ones(12)).tolist() == [1, 4, 16] * 4


@only_where_needed
@pytest.mark.slow
def test_a_data_parallel_chunk_has_no_race():
    agent = small("td3", normalize_obs=True, normalize_reward=True)
    loop = Loop(agent, jaxrl.make_env("Pendulum-v1"), 4)
    trainer = Trainer(*placed(agent, loop, 1, 4), eval_episodes=1)
    assert not races(trainer.traced["chunk"].lower().compile().as_text())
