"""FlashSAC against numbers worked by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats

import jaxrl
from jaxrl.agents.parts.exploration import held_noise, initial_held_noise
from jaxrl.agents.parts.normalizer import ReturnScale
from jaxrl.networks.flags import TRAINING
from jaxrl.networks.modes import COLLECTIONS, in_mode, weights
from jaxrl.networks.residual import project
from tests.agents.test_sac import SPEC, Constant
from tests.probes import KEY, UNIT, flat, small

THREE_ATOMS = {"critic_atoms": 3, "value_min": -5, "value_max": 5}


def batch_of(obs, next_obs, reward=1.0):
    ones = jnp.ones(len(obs))
    return jaxrl.Batch(obs, jnp.zeros((len(obs), 2)), reward * ones, 0.5 * ones, next_obs)


def test_the_projection_by_hand():
    kernel = np.float32([[3, 0], [4, 2]])
    projected = project(
        {
            "up_0": kernel,
            "Dense_0": {"kernel": kernel, "bias": np.float32([7, 7])},
            "BatchNorm_0": {"scale": np.float32([1, 1]), "bias": np.float32([0, 4])},
            "RMSNorm_0": {"scale": np.float32([6, 0, 0, 8])},
        }
    )
    for unit in (projected["up_0"], projected["Dense_0"]["kernel"]):
        np.testing.assert_allclose(unit, [[0.6, 0], [0.8, 1]], rtol=1e-6)
    np.testing.assert_array_equal(projected["Dense_0"]["bias"], 7)
    # The length of scale and shift together goes from sqrt(18) to sqrt(2).
    np.testing.assert_allclose(flat(projected["BatchNorm_0"]), [0, 4 / 3, 1 / 3, 1 / 3], rtol=1e-6)
    np.testing.assert_allclose(projected["RMSNorm_0"]["scale"], [1.2, 0, 0, 1.6], rtol=1e-6)


def test_the_losses_by_hand():
    # The tanh of this gives a log standard deviation of -4, which barely feels the squashing.
    networks = {"actor": Constant((0.0, 0.0, 0.0, 0.0)), "critic": Constant((0.0, 0.0, 0.0))}
    rates = {"learning_rate": 1e-3, "critic_learning_rate": 1.0, "temperature": 0.1, "tau": 0.5}
    agent = jaxrl.FlashSAC(**networks, **rates, **THREE_ATOMS, optimizer=optax.sgd)
    # The second has the lower mean.
    next_probs = np.array([[0.1, 0.1, 0.8], [0.2, 0.5, 0.3]], np.float32)
    state = agent.init(KEY, SPEC).replace(
        critic_target=tuple({"value": jnp.log(x)} for x in next_probs),
        return_scale=ReturnScale.create().replace(largest=jnp.float32(10)),
    )
    obs = jnp.zeros((50_000, 1))
    after, metrics = jax.jit(agent.update)(state, batch_of(obs, obs, reward=8.0), KEY)

    entropy = 2 * scipy.stats.norm(0, np.exp(-4)).entropy()
    assert metrics["entropy"] == pytest.approx(entropy, abs=0.02)
    # The critics' uniform distributions have a mean of 0.
    assert metrics["actor_loss"] == pytest.approx(-0.1 * entropy, abs=2e-3)
    wanted = 2 * scipy.stats.norm(0, 0.15).entropy()
    rise = after.log_temperature.params - np.log(0.1)
    assert rise == pytest.approx(1e-3 * 0.1 * (wanted - entropy), rel=0.01)

    # Rewards are divided by 10 / 5. The atoms -5, 0 and 5 then move to these, or to the bound.
    assert metrics["reward_scale"] == 2
    low, middle, _ = 4 + 0.5 * (np.array([-5, 0, 5]) + 0.1 * entropy)
    top = 0.2 * low / 5 + 0.5 * middle / 5 + 0.3
    assert metrics["critic_loss"] == pytest.approx(2 * np.log(3), rel=1e-4)
    step = np.array([0, 1 - top, top]) - 1 / 3
    for index in range(2):
        np.testing.assert_allclose(after.critic.params[index]["value"], step, atol=2e-3)
        halfway = (np.log(next_probs[index]) + step) / 2
        np.testing.assert_allclose(after.critic_target[index]["value"], halfway, atol=2e-3)


class Centred(nn.Module):
    """Gives its observation after batch norm, times the `slopes`."""

    slopes: tuple

    @nn.compact
    def __call__(self, obs, *action):
        return nn.BatchNorm(momentum=0.5, epsilon=0)(obs) * jnp.array([self.slopes])


def test_both_observations_share_their_batch_statistics_and_the_actor_learns_every_second_time():
    networks = {"actor": Centred((0, 0, 0, 0)), "critic": Centred((0, 0, 1))}
    agent = jaxrl.FlashSAC(**networks, **THREE_ATOMS, temperature=1e-9, learning_rate=1e-9)
    update = jax.jit(agent.update)
    batch = batch_of(jnp.full((4, 1), 1.0), jnp.full((4, 1), 7.0), reward=0.0)
    once, metrics = update(agent.init(KEY, SPEC), batch, KEY)
    twice, _ = update(once, batch, KEY)

    def statistics(params):
        return flat(params[COLLECTIONS]).tolist()

    # Halfway from a mean of 0 and a variance of 1, to 4 and 9.
    assert statistics(once.actor.params) == statistics(once.critic.params[1]) == [2, 5]
    assert statistics(twice.actor.params) == [2, 5]
    assert statistics(twice.critic.params[0]) == [3, 7]
    # s becomes -1 and s' becomes 1, in the target critics too. The discount halves the atoms.
    low, middle, high = scipy.special.softmax([0, 0, 1])
    target = np.array([low / 2, low / 2 + middle + high / 2, high / 2])
    loss = -target @ scipy.special.log_softmax([0, 0, -1])
    assert metrics["critic_loss"] == pytest.approx(2 * loss, rel=1e-4)
    # In the actor's loss, the critics are on running statistics, under which s is 1.
    assert metrics["actor_loss"] == pytest.approx(-5 * (high - low), rel=1e-4)


@pytest.mark.slow
def test_the_networks_are_the_papers_and_stay_projected():
    agent = small("flashsac", hidden=(4, 4), learning_rate=0.1)
    obs = jax.random.normal(KEY, (16, 1))
    start = jax.jit(agent.init, static_argnums=1)(KEY, SPEC)
    state, _ = jax.jit(agent.update)(start, batch_of(obs, obs), KEY)
    for each in (start, state):
        for params in (each.actor.params, *each.critic.params):
            np.testing.assert_allclose(flat(project(params)), flat(params), atol=1e-6)
    params = jax.device_get(weights(state.actor.params))
    assert np.abs(flat(params) - flat(weights(start.actor.params))).max() > 0.01

    def norm(x, index):
        layer = params[f"BatchNorm_{index}"]
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * layer["scale"] + layer["bias"]

    x = norm(np.asarray(obs), 0) @ params["embedding_0"]
    for block in range(2):
        wide = np.maximum(norm(x @ params[f"up_{block}"], 1 + 2 * block), 0)
        assert wide.shape == (16, 16)
        x = x + np.maximum(norm(wide @ params[f"down_{block}"], 2 + 2 * block), 0)
    x = x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * params["RMSNorm_0"]["scale"]
    expected = x @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"]
    apply = jax.jit(lambda params: agent.apply_actor(state, in_mode(TRAINING, params), obs))
    np.testing.assert_allclose(apply(state.actor.params), expected, atol=1e-4)


@pytest.mark.parametrize(("returns", "divisor"), [([-3, 3, 99], 3), ([-20, -18, 99], 4)])
def test_rewards_are_divided_by_the_deviation_or_a_fifth_of_the_largest_return(returns, divisor):
    valid = jnp.array([[True, True, False]])
    steps = jaxrl.Transition(*[None] * 6, valid, running_return=jnp.float32([returns]))
    assert ReturnScale.create().observe(steps).divisor(5) == pytest.approx(divisor)


def test_noise_is_held_for_k_steps_with_a_chance_that_falls_as_k_squared():
    carry = initial_held_noise(SPEC, 20_000)
    step = lambda carry, key: held_noise(carry, key, 4)[::-1]  # noqa: E731
    noise = np.asarray(jax.lax.scan(step, carry, jax.random.split(KEY, 5))[1])
    lengths = (noise == noise[0]).all(axis=2).sum(axis=0)
    chances = 1 / np.arange(1, 5) ** 2
    np.testing.assert_allclose(
        np.bincount(lengths)[1:] / 20_000, chances / chances.sum(), atol=0.01
    )
    assert noise.std() == pytest.approx(1, abs=0.01)


def test_the_learning_rate_decays_to_half():
    agent = jaxrl.FlashSAC(learning_rate_decay="cosine", schedule_steps=100)
    rates = [agent.learning_rate_at(step) for step in (0, 50, 100, 200)]
    np.testing.assert_allclose(rates, [3e-4, 2.25e-4, 1.5e-4, 1.5e-4], rtol=1e-5)


def test_only_the_critics_read_the_privileged_state():
    space = jaxrl.Dict({"state": UNIT, "privileged_state": jaxrl.Box(-1, 1, (5,))})
    state = jax.eval_shape(lambda: small("flashsac").init(KEY, jaxrl.EnvSpec(space, UNIT)))
    assert state.actor.params["embedding_0"].shape[0] == 1
    assert state.critic.params[0]["embedding_0"].shape[0] == 1 + 5 + 1


@pytest.mark.parametrize(
    "settings", [{"normalize_reward": True}, {"layer_norm": True}, {"critic_atoms": None}]
)
def test_settings_that_would_go_unused_are_refused(settings):
    with pytest.raises(jaxrl.InputError, match=next(iter(settings))):
        jaxrl.FlashSAC(**settings)
