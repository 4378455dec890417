"""Layer normalisation, precision and distributional critics, as settings of the agents."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents.registry import ALGORITHMS
from jaxrl.ops.trees import named_leaves
from tests.probes import KEY, UNIT, small, task_for

ATOMS = {"critic_atoms": 21, "value_min": -1.0, "value_max": 4.0}


def shapes_of(agent, algorithm):
    spec = jaxrl.make_env(task_for(algorithm)).spec
    return jax.eval_shape(lambda: agent.init(KEY, spec))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_layer_norm_reaches_the_networks_that_it_is_set_for(algorithm):
    def normalised(**settings):
        names = named_leaves(shapes_of(small(algorithm, **settings), algorithm).learned())
        return {"actor" if "actor" in name else "critic" for name in names if "LayerNorm" in name}

    assert normalised(critic_layer_norm=True) == {"critic"}
    actors = set() if algorithm in ("dqn", "i3q") else {"actor"}
    assert normalised(layer_norm=True, critic_layer_norm=False) == actors
    assert normalised(layer_norm=True) == actors | {"critic"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "mark"), [("bfloat16", r"bf16>, tensor<\w+bf16>"), ("float32", "HIGHEST")]
)
def test_every_product_of_a_run_on_a_gpu_has_the_precision(precision, mark):
    agent = small("td3", matmul_precision=precision, cnn=["4/3/1"])
    env = jaxrl.make_env("Driving-v0")
    traced = jax.jit(jaxrl.make_train(agent, env, steps=64)).trace(KEY)
    text = traced.lower(lowering_platforms=("cuda",)).as_text(debug_info=False)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert any("convolution" in line for line in products)
    assert all(re.search(mark, line) for line in products)
    assert "bfloat16" not in str(jax.tree.leaves(traced.out_info))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ddpg", {}),
        ("td3", {"layer_norm": True, "matmul_precision": "bfloat16"}),
        ("sac", {"temperature": 1e-6, "tune_temperature": False}),
    ],
)
@pytest.mark.usefixtures("full_compiler")
def test_a_distributional_critic_learns_the_discounted_sum(algorithm, settings):
    agent = small(algorithm, learning_rate=1e-2, tau=0.2, **ATOMS, **settings)
    obs, ones = jnp.zeros((16, 1)), jnp.ones(16)

    def update(state, key):
        action = jax.random.uniform(key, (16, 1), minval=-1, maxval=1)
        return agent.update(state, jaxrl.Batch(obs, action, ones, 0.6 * ones, obs), key)

    start = agent.init(KEY, jaxrl.EnvSpec(UNIT, UNIT, 10))
    state, _ = jax.lax.scan(update, start, jax.random.split(KEY, 600))
    np.testing.assert_allclose(agent.q_values(state, obs, obs), 1 / (1 - 0.6), atol=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic_atoms": 51}, "needs value_min and value_max"),
        (ATOMS | {"critic_atoms": 1}, "2 or more"),
        (ATOMS | {"value_max": -1}, "must be below"),
        ({"matmul_precision": "bfloat"}, "did you mean bfloat16"),
    ],
)
def test_bad_options_are_refused(settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.TD3(**settings)
