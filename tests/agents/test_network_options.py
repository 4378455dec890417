"""The agents' settings for their networks and learning rates."""

import re
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.registry import ALGORITHMS
from jaxrl.networks.mlp import Activation
from jaxrl.ops.trees import named_leaves
from tests.agents.test_sac import Constant
from tests.export.policies import random_policy, run_model
from tests.probes import KEY, UNIT, small, task_for
from tests.runs.tools import resume, train

ATOMS = {"critic_atoms": 21, "value_min": -1.0, "value_max": 4.0}


def shapes_of(agent, algorithm):
    spec = jaxrl.make_env(task_for(algorithm)).spec
    return jax.eval_shape(lambda: agent.init(KEY, spec))


@pytest.mark.parametrize("algorithm", sorted(ALGORITHMS.keys() - {"flashsac"}))
def test_layer_norm_reaches_the_networks_that_it_is_set_for(algorithm):
    def normalised(**settings):
        names = named_leaves(shapes_of(small(algorithm, **settings), algorithm).learned())
        return {"actor" if "actor" in name else "critic" for name in names if "LayerNorm" in name}

    assert normalised(layer_norm=False, critic_layer_norm=True) == {"critic"}
    actors = set() if algorithm in ("dqn", "i3q", "pqn") else {"actor"}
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
        ({"activation": jax.nn.softmax}, "activation"),
        ({"learning_rate": "none"}, "learning_rate must be a finite number"),
    ],
)
def test_bad_options_are_refused(settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.TD3(**settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", get_args(Activation))
def test_every_activation_applies_and_is_exported(name, tmp_path):
    function = getattr(jax.nn, name)
    agent = jaxrl.DDPG(hidden=(8,), activation=function)
    policy = random_policy(agent, jaxrl.Box(-9, 9, (1,)), UNIT)
    first, last = policy.state.actor.params.values()
    obs = np.linspace(-9, 9, 31, dtype=np.float32)[:, None]
    hidden = jax.jit(function)(obs @ first["kernel"] + first["bias"])
    expected = np.tanh(np.asarray(hidden) @ last["kernel"] + last["bias"])
    np.testing.assert_allclose(policy(obs), expected, atol=1e-5)
    jaxrl.export.write_controller(policy, tmp_path / "policy.onnx")
    np.testing.assert_allclose(run_model(tmp_path / "policy.onnx", obs), expected, atol=1e-5)


@pytest.mark.parametrize("algorithm", ["ddpg", "td3", "sac"])
def test_all_critics_regress_on_the_lowest_target(algorithm):
    settings = {"temperature": 1e-9} if algorithm == "sac" else {}
    agent = small(algorithm, num_critics=3, critic=Constant((0.0,)), **settings)
    targets = tuple({"value": jnp.float32([x])} for x in (7, 5, 2))
    obs, ones = jnp.zeros((4, 1)), jnp.ones(4)

    def loss():
        state = agent.init(KEY, jaxrl.EnvSpec(UNIT, UNIT)).replace(critic_target=targets)
        return agent.update(state, jaxrl.Batch(obs, obs, ones, ones, obs), KEY)[1]["critic_loss"]

    assert jax.jit(loss)() == pytest.approx(3 * (1 + 2) ** 2)


def test_a_trunk_is_shared_and_leaves_the_privileged_state_to_the_critic():
    space = jaxrl.Dict({"state": jaxrl.Box(-1, 1, (3,)), "privileged_state": UNIT})
    agent = small("ppo", trunk_hidden=(8, 6), hidden=())
    state = jax.eval_shape(lambda: agent.init(KEY, jaxrl.EnvSpec(space, jaxrl.Discrete(2))))
    kernels = {x: y.shape for x, y in named_leaves(state.learned()).items() if "kernel" in x}
    assert kernels == {
        "actor.params.encoder.Dense_0.kernel": (3, 8),
        "actor.params.encoder.Dense_1.kernel": (8, 6),
        "actor.params.network.Dense_0.kernel": (6, 2),
        "critic.params.Dense_0.kernel": (6 + 1, 1),
    }


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_a_schedule_counts_environment_steps(optimizer):
    agent = jaxrl.TD3(learning_rate=optax.linear_schedule(1.0, 0.2, 100), optimizer=optimizer)
    learner = agent.init_learner(jnp.zeros(()))

    @jax.jit
    def moved(agent, step):
        return agent.minimize(lambda x: (-x, {}), learner, step, is_critic=True)[0].params

    np.testing.assert_allclose([moved(agent, x) for x in (0.0, 50.0, 999.0)], [1, 0.6, 0.2])
    with pytest.raises(jaxrl.InputError, match="step="):
        moved(agent, None)


@pytest.mark.slow
def test_a_run_on_a_schedule_never_goes_on_without_it(tmp_path):
    agent = small("ddpg", learning_rate=optax.piecewise_constant_schedule(1e-3, {48: 0.0}))
    before = train(agent, steps=64, out=tmp_path).agent_state.actor.params
    assert np.isfinite(jaxrl.load(tmp_path).evaluate()).all()
    with pytest.raises(jaxrl.InputError, match="your own schedule"):
        resume(tmp_path, steps=96)
    assert jaxrl.load(tmp_path).config["steps"] == 64
    with pytest.warns(UserWarning, match="learning_rate was"):
        jaxrl.load(tmp_path, agent=agent.replace(learning_rate=optax.constant_schedule(1e-3)))
    after = resume(tmp_path, agent=agent, steps=96).agent_state.actor.params
    np.testing.assert_equal(*jax.device_get((after, before)))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda progress_remaining: 3e-4 * progress_remaining, "would be 1.88 at step 6,250"),
        (lambda step: 3e-4 * (1 - step / 1000), "would be -"),
        (lambda step: 3e-4 if step < 9 else 0, "a schedule such as"),
        (optax.linear_schedule, "a schedule such as"),
        (optax.adam, "a schedule such as"),
    ],
)
def test_what_is_no_schedule_of_the_steps_is_refused(schedule, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_train(jaxrl.TD3(learning_rate=schedule), "Pendulum-v1", steps=100_000)
