import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import jaxrl
from jaxrl.ops.distributions import SquashedGaussian
from tests.probes import KEY, UNIT, Probe, fit, flat, small

SPEC = jaxrl.EnvSpec(UNIT, jaxrl.Box(-1, 1, (2,)))


class Constant(nn.Module):
    value: tuple

    @nn.compact
    def __call__(self, obs, *action):
        return jnp.tile(self.param("value", lambda key: jnp.array(self.value)), (len(obs), 1))


def test_the_squashed_density_is_the_change_of_variables_and_stays_finite():
    action, log_prob = SquashedGaussian(
        jnp.full((50, 2), 0.3), jnp.full((50, 2), -0.5)
    ).sample_and_log_prob(KEY)
    action = np.asarray(action, float)
    density = scipy.stats.norm(0.3, np.exp(-0.5)).pdf(np.arctanh(action)) / (1 - action**2)
    np.testing.assert_allclose(log_prob, np.log(density).sum(axis=1), atol=1e-4)
    assert np.isfinite(
        SquashedGaussian(jnp.full((1, 1), 50.0), jnp.zeros((1, 1))).sample_and_log_prob(KEY)[1]
    )


@pytest.mark.parametrize("tunes", [True, False])
def test_one_update_by_hand(tunes):
    networks = {"actor": Constant((0.0, 0.0, -5.0, -5.0)), "critic": Constant((0.0,))}
    sizes = {"learning_rate": 0.01, "critic_learning_rate": 0.5, "temperature": 0.5, "tau": 0.1}
    agent = jaxrl.SAC(**networks, **sizes, optimizer=optax.sgd, tune_temperature=tunes)
    targets = {"value": jnp.array([7.0])}, {"value": jnp.array([4.0])}
    state, rows = agent.init(KEY, SPEC).replace(critic_target=targets), jnp.ones((50_000, 1))
    batch = jaxrl.Batch(rows, jnp.zeros((50_000, 2)), rows[:, 0], 0.5 * rows[:, 0], rows)
    after, metrics = jax.jit(agent.update)(state, batch, KEY)

    # So narrow a policy does not feel the tanh.
    entropy = 2 * scipy.stats.norm(0, np.exp(-5)).entropy()
    target = 1 + 0.5 * (4 + 0.5 * entropy)
    assert metrics["entropy"] == pytest.approx(entropy, abs=0.02)
    assert after.critic.params[1]["value"][0] == pytest.approx(target, abs=0.01)
    assert after.critic_target[0]["value"][0] == pytest.approx(6.3 + 0.1 * target, abs=0.01)
    np.testing.assert_allclose(after.actor.params["value"][2:], -5 + 0.01 * 0.5, atol=1e-5)
    rise = after.log_temperature.params - np.log(0.5)
    assert rise == pytest.approx(tunes * 0.01 * (-2 - entropy), abs=1e-3)


def constant_agent(**settings):
    networks = {"actor": Constant((0.0, 0.0, -5.0, -5.0)), "critic": Constant((0.0,))}
    return jaxrl.SAC(**networks, optimizer=optax.sgd, learning_rate=0.5, **settings)


ROWS = jnp.ones((50_000, 1))
BATCH = jaxrl.Batch(ROWS, jnp.zeros((50_000, 2)), ROWS[:, 0], 0.5 * ROWS[:, 0], ROWS)


@pytest.mark.parametrize(("reduction", "value"), [("min", 4), ("mean", 5.5)])
def test_the_target_takes_the_critics_minimum_or_their_mean(reduction, value):
    agent = constant_agent(critic_reduction=reduction, temperature=1e-9)
    targets = {"value": jnp.array([7.0])}, {"value": jnp.array([4.0])}
    state = agent.init(KEY, SPEC).replace(critic_target=targets)
    after, _ = jax.jit(agent.update)(state, BATCH, KEY)
    assert after.critic.params[0]["value"][0] == pytest.approx(1 + 0.5 * value, abs=1e-3)


def test_a_delayed_actor_and_its_temperature_step_on_every_third_update():
    agent = constant_agent(policy_delay=3, temperature=0.01)
    state, update, moved, entropies = agent.init(KEY, SPEC), jax.jit(agent.update), [], []
    for _ in range(6):
        before, (state, metrics) = state, update(state, BATCH, KEY)
        parts = ("actor", "log_temperature", "critic_target")
        moved.append([(flat(vars(state)[x]) != flat(vars(before)[x])).any() for x in parts])
        entropies.append(float(metrics["entropy"]))
    assert moved == 2 * [[False, False, True], [False, False, True], [True, True, True]]
    assert entropies[2] == entropies[3] == entropies[4] == pytest.approx(-7.16, abs=0.02)
    with pytest.raises(jaxrl.InputError, match="policy_delay needs a state"):
        jax.eval_shape(agent.update, constant_agent().init(KEY, SPEC), BATCH, KEY)


def test_the_target_entropy_moves_to_its_final_value():
    agent = constant_agent(target_entropy=1, final_target_entropy=-3, schedule_steps=100)
    state, update = agent.init(KEY, SPEC), jax.jit(agent.update)
    for step, wanted in (0, 1), (25, 0), (200, -3):
        after, metrics = update(state, BATCH, KEY, step=float(step))
        assert after.log_temperature.params == pytest.approx(0.5 * (wanted - metrics["entropy"]))


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_the_temperature_steers_the_entropy_to_its_target():
    env = Probe(lambda time: 1.0, lambda time, action: -4 * action[0] ** 2, 1)
    agent = small("sac", learning_rate=1e-2, target_entropy=-0.5)
    _, metrics = fit(agent, env, 4000)
    assert metrics["entropy"][-10:].mean() == pytest.approx(-0.5, abs=0.1)
    # The best policy is normal with a variance of temperature / 8.
    variance = np.exp(-1) / (2 * np.pi * np.e)
    assert metrics["temperature"][-10:].mean() == pytest.approx(8 * variance, rel=0.3)
