"""Every rule beside JAX, on random shapes and values."""

import zlib

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.kernels.simulator.graph import Graph
from jaxrl.kernels.simulator.rules import RULES, evaluate, flatten, is_key
from tests.kernels.simulator.cases import CASES

pytestmark = pytest.mark.filterwarnings("error:XLA runs")

# They leave a loop or a matmul in the graph even for constants.
DO_NOT_FOLD = {"cond", "dot_general", "rem", "scan", "while"}


def draw(name, seed):
    cases = CASES[name](np.random.default_rng([zlib.crc32(name.encode()), seed]))
    functions, arguments = zip(*cases, strict=True)

    def all_of_them(arguments):
        return [function(*own) for function, own in zip(functions, arguments, strict=True)]

    return all_of_them, arguments


def primitives(jaxpr):
    own = {eqn.primitive.name for eqn in jaxpr.eqns}
    return own.union(*map(primitives, jax.extend.core.subjaxprs(jaxpr)))


def as_numbers(leaf):
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def assert_agree(ours, theirs):
    assert ours.dtype == theirs.dtype
    if ours.dtype != np.float32:
        np.testing.assert_array_equal(ours, theirs, strict=True)
    else:
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)


def test_every_rule_has_cases():
    # The test of `shard_map` needs the first two. The idioms have the rest, on some JAX.
    others = {"pvary", "reshard", "empty2", "fmuladd", "log2", "one_minus_square", "polynomial"}
    assert CASES.keys() == RULES.keys() - others


@pytest.mark.parametrize(
    "seed",
    [0, *(pytest.param(x, marks=[pytest.mark.slow, pytest.mark.exhaustive]) for x in range(1, 10))],
)
@pytest.mark.parametrize("name", CASES)
def test_a_rule_gives_what_jax_gives(name, seed):
    function, arguments = draw(name, seed)
    third = jax.tree.map(lambda x: x[3], arguments)
    jaxpr = jax.make_jaxpr(function)(third)
    assert name in primitives(jaxpr.jaxpr)

    def both(arguments):
        # One by one, since under `vmap` XLA would run every branch for every environment.
        return jax.vmap(jaxrl.fuse(function))(arguments), jax.lax.map(function, arguments)

    ours, theirs = (list(map(as_numbers, jax.tree.leaves(x))) for x in jax.jit(both)(arguments))
    for leaf, expected in zip(ours, theirs, strict=True):
        assert_agree(leaf, expected)

    if name not in DO_NOT_FOLD and not any(map(is_key, jaxpr.in_avals)):
        for env in range(3, 9):
            graph = Graph()
            constants = [graph.constants(x[env], x.dtype.name) for x in jax.tree.leaves(arguments)]
            with np.errstate(all="ignore"):
                folded = evaluate(graph, jaxpr, *constants)
            for nodes, expected in zip(folded, theirs, strict=True):
                numbers = np.array([node.value for node in flatten([nodes])], expected.dtype)
                assert_agree(numbers, expected[env].ravel())
