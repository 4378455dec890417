"""DDPG and TD3 against numbers worked by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.parts.driving import saturation
from jaxrl.agents.parts.exploration import ActionNoise, add_noise
from jaxrl.core.counters import Clock
from jaxrl.runs.config.presets import preset
from tests.probes import KEY, UNIT, counter, flat, gather, small

SPEC = jaxrl.EnvSpec(UNIT, UNIT, 10)
BATCH = jaxrl.Batch(
    obs=jnp.array([[1.0]]),
    action=jnp.array([[0.5]]),
    reward=jnp.array([1.0]),
    discount=jnp.array([0.5]),
    next_obs=jnp.array([[2.0]]),
)


class Actor(nn.Module):
    """mu(s) = tanh(w * s), from w = 0."""

    @nn.compact
    def __call__(self, obs):
        return self.param("w", nn.initializers.zeros, ()) * obs


class Critic(nn.Module):
    """Q(s, a) = v * (s + a), from v = 2."""

    @nn.compact
    def __call__(self, obs, action):
        return self.param("v", lambda _: jnp.float32(2)) * (obs + action)[:, 0]


def linear(agent_class, **settings):
    parts = {"actor": Actor(), "critic": Critic(), "optimizer": optax.sgd}
    agent = agent_class(**parts, learning_rate=0.1, tau=0.5, **settings)
    return agent, agent.init(KEY, SPEC)


def test_smoothing_clips_the_noise_and_then_the_action():
    def targets(**settings):
        """The target is 1 + 0.5 * 2 * (2 + a'), and the noise is nearly always clipped."""
        agent, state = linear(jaxrl.TD3, target_noise=1e6, **settings)
        _, metrics = agent.update(state, BATCH, KEY)
        return np.sqrt(metrics["critic_loss"] / 2)

    # Q = 3, so each critic's error is the smoothed action.
    assert targets(target_noise_clip=0.25) == pytest.approx(0.25)
    assert targets(target_noise_clip=7) == pytest.approx(1)


def test_the_target_may_take_the_critics_mean():
    agent, state = linear(jaxrl.TD3, target_noise=0, critic_reduction="mean")
    state = state.replace(critic_target=({"v": jnp.float32(2)}, {"v": jnp.float32(6)}))
    # The target is 1 + 0.5 * 4 * 2, and both critics give 3.
    assert agent.update(state, BATCH, KEY)[1]["critic_loss"] == pytest.approx(2 * (5 - 3) ** 2)


@pytest.mark.parametrize("noise_steps", [None, 4])
def test_each_environment_has_its_own_sigma_and_may_hold_its_noise(noise_steps):
    noise = {"noise_scale": 0.2, "min_noise_scale": 0.05, "noise_steps": noise_steps}
    agent, state = linear(jaxrl.TD3, **noise, random_warmup=False)
    _, rows, _ = gather(agent, counter(ends_on=None, limit=9000), 4, 9000, state=state)
    actions = np.asarray(rows.action[..., 0])
    np.testing.assert_allclose(actions.std(axis=0), [0.2, 0.15, 0.1, 0.05], rtol=0.04)
    # A draw lasts sum(1 / k) / sum(1 / k^2) = 1.463 steps on average.
    repeats = (actions[1:] == actions[:-1]).mean()
    assert repeats == pytest.approx(1 - 1 / 1.463 if noise_steps else 0, abs=0.01)


def test_ou_noise_is_not_held():
    with pytest.raises(jaxrl.InputError, match="with noise=ou"):
        jaxrl.DDPG(noise="ou", noise_steps=4)


def test_saturation_costs_nothing_within_one_and_pulls_the_actor_back():
    assert saturation(jnp.array([[0.5, -1.0], [3.0, -2.0]])).tolist() == [0, (4 + 1) / 2]

    def moved(penalty):
        agent, state = linear(jaxrl.DDPG, saturation_penalty=penalty)
        state = state.replace(actor=state.actor.replace(params={"w": jnp.float32(3)}))
        return agent.update(state, BATCH, KEY)[0].actor.params["w"]

    # z = 3, so the penalty's slope is 5 * 2 * (3 - 1).
    assert moved(5.0) - moved(None) == pytest.approx(-0.1 * 20, rel=1e-5)


def cosine_actions(steps, num_envs, **settings):
    """`[step, env, 2]` actions of an actor at rest, under the driving schedule."""
    schedule = {name: x for name, x in preset("td3", "Driving-v0").items() if "cosine" in name}
    quiet = {"actor": Actor(), "noise_scale": 0, "warmup_steps": 10_000}
    agent = small("td3", **schedule | quiet | settings)
    pair = jaxrl.Box(-1, 1, (2,))
    state = jax.jit(lambda: agent.init(KEY, jaxrl.EnvSpec(pair, pair)))()

    def act(step):
        return agent.act(state, jnp.zeros((num_envs, 2)), (), KEY, step=step)[0]

    return jax.jit(jax.vmap(act))(np.float32(steps))


@pytest.mark.parametrize("end", [10_000, 30_000])
def test_the_cosine_schedule_is_navtd3s(end):
    t = np.array([0, 25, 51, 333, 9999, 10_000, 13_000, 19_500, 30_000])
    m = np.maximum(0.1, 1 - t / 2e4)
    pedal = np.maximum(0.4, m) * (0.4 + np.cos(0.98 * np.pi * t / 50) / 1.3)
    steer = 1.2 * m * np.cos(0.49 * np.pi * t / 50)
    settings = {} if end == 10_000 else {"cosine_steps": end, "cosine_decay_steps": 2e4}
    expected = (np.stack([pedal, steer], 1) * (t < end)[:, None]).clip(-1, 1)
    np.testing.assert_allclose(cosine_actions(t, 1, **settings)[:, 0], expected, atol=3e-3)


def test_environments_count_their_own_steps_and_share_out_the_phases():
    wave = {"cosine_amplitude": 1, "cosine_period": 8, "cosine_offset": 0, "cosine_floor": 1}
    actions = cosine_actions([0, 8], 4, **wave)[..., 0]
    np.testing.assert_allclose(actions, [[1, 0, -1, 0], [0, -1, 0, 1]], atol=1e-6)


@pytest.mark.parametrize(
    "setting", [{"cosine_period": (5, 6)}, {"critic_unsigned_actions": (1,)}], ids=min
)
def test_settings_for_dimensions_that_actions_lack_are_refused(setting):
    with pytest.raises(jaxrl.InputError, match=f"{min(setting)}.* 1 dimension"):
        jax.eval_shape(lambda: small("td3", **setting).init(KEY, SPEC))


def test_the_action_enters_every_layer_and_the_last_one_unsigned():
    agent = small("td3", hidden=(1, 1), critic_action_layers="all", critic_unsigned_actions=1)
    state = jax.eval_shape(lambda: agent.init(KEY, jaxrl.EnvSpec(UNIT, jaxrl.Box(-1, 1, (2,)))))
    ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), state)
    # Each layer adds 1 + 0.5 - 0.25 to the observation 2, and the last 1 + 0.5 + 0.25.
    value = jax.jit(agent.q_values)(ones, jnp.array([[2.0]]), jnp.array([[0.5, -0.25]]))
    assert value.tolist() == [[6.25]] * 2


def test_one_ddpg_update():
    agent, state = linear(jaxrl.DDPG)
    state, metrics = agent.update(state.replace(critic_target=({"v": 1.0},)), BATCH, KEY)
    # y = 1 + 0.5 * 1 * (2 + 0) = 2 and Q = 3, so dv = 2 * 1 * 1.5 and v = 1.7. Then dw = -1.7.
    assert metrics == pytest.approx({"critic_loss": 1, "q_value": 3, "actor_loss": -1.7})
    learned = [state.critic.params, state.actor.params, state.critic_target, state.actor_target]
    np.testing.assert_allclose(flat(learned), [1.7, 0.17, 1.35, 0.085], rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "v", "w"),
    [
        ({"critic_weight_decay": 0.5}, 2 - 0.1 * (3 + 0.5 * 2), 0.16),
        ({"critic_max_grad_norm": 1}, 1.9, 0.19),
        ({"max_grad_norm": 1}, 1.9, 0.1),
    ],
)
def test_weight_decay_and_clipping(settings, v, w):
    agent, state = linear(jaxrl.DDPG, **settings)
    state, _ = agent.update(state.replace(critic_target=({"v": 1.0},)), BATCH, KEY)
    np.testing.assert_allclose(flat([state.critic.params, state.actor.params]), [v, w], rtol=1e-6)


def test_two_td3_updates():
    agent, start = linear(jaxrl.TD3, target_noise=0)
    start = start.replace(
        critic=start.critic.replace(params=({"v": jnp.float32(2)}, {"v": jnp.float32(0)})),
        critic_target=({"v": jnp.float32(3)}, {"v": jnp.float32(1)}),
    )
    state, metrics = agent.update(start, BATCH, KEY)
    # The smaller target gives y = 2; Q = (3, 0), so the loss is 1 + 4 and dv = (3, -6).
    assert metrics["critic_loss"] == 5
    np.testing.assert_allclose(flat(state.critic.params), [1.7, 0.6], rtol=1e-6)
    assert flat([state.actor.params, state.actor_target, state.critic_target]).tolist() == [
        0,
        0,
        3,
        1,
    ]

    state, _ = agent.update(state, BATCH, KEY)
    # Q = (2.55, 0.9), so v = (1.535, 0.93). The actor follows the first critic, not the smaller.
    moved = flat([state.actor.params, state.actor_target, state.critic_target])
    np.testing.assert_allclose(moved, [0.1535, 0.07675, 2.2675, 0.965], rtol=1e-6)


def test_target_noise_is_drawn_for_each_row():
    agent, state = linear(jaxrl.TD3, target_noise=0.1)
    batch = jax.tree.map(lambda leaf: jnp.repeat(leaf, 20_000, axis=0), BATCH)
    state, metrics = agent.update(state, batch, KEY)
    # y = 3 + noise and Q = 3: each loss is the noise's variance, and each gradient its mean.
    assert metrics["critic_loss"] == pytest.approx(2 * 0.1**2, rel=0.05)
    np.testing.assert_allclose(flat(state.critic.params), 2, atol=1e-3)


def test_twin_critics_differ_and_targets_start_as_copies():
    state = small("td3").init(KEY, SPEC)
    assert (flat(state.critic.params[0]) != flat(state.critic.params[1])).all()
    np.testing.assert_array_equal(flat(state.critic_target), flat(state.critic.params))
    np.testing.assert_array_equal(flat(state.actor_target), flat(state.actor.params))


@pytest.mark.parametrize(
    ("settings", "updates", "step", "deviation"),
    [
        ({}, 0, None, 0.1),
        ({"noise": "ou"}, 0, None, 0.2),
        ({"noise_decay": 5e-5}, 10_000, None, 0.05),
        ({"noise_decay": 5e-5}, 2**32 + 1, None, 0.01),
        ({"warmup_steps": 10}, 0, 9, 3**-0.5),
        ({"warmup_steps": 10}, 0, 10, 0.1),
        ({"warmup_steps": 10, "random_warmup": False}, 0, 0, 0.1),
    ],
)
def test_exploration_has_its_deviation_and_is_independent(settings, updates, step, deviation):
    agent, spec = (
        jaxrl.DDPG(actor=Actor(), **settings),
        jaxrl.EnvSpec(*[jaxrl.Box(-1, 1, (2,))] * 2, 9),
    )
    state = agent.init(KEY, spec).replace(updates=Clock.at(updates))
    action, _, _ = agent.act(
        state, jnp.ones((9999, 2)), agent.init_carry(9999, spec), KEY, step=step
    )
    np.testing.assert_allclose(action.std(axis=0), deviation, rtol=0.03)
    assert abs(np.corrcoef(action.T)[0, 1]) < 0.04


def test_ou_noise_lasts_through_an_episode_and_no_longer():
    agent = jaxrl.DDPG(actor=Actor(), noise="ou", noise_scale=0.1, warmup_steps=0)
    _, rows, _ = gather(agent, counter(), num_envs=5000, steps=4)
    noise = np.asarray(rows.action[..., 0])
    expected = 0.1 * np.sqrt([1, 1 + 0.85**2, 1 + 0.85**2 + 0.85**4, 1])
    np.testing.assert_allclose(noise.std(axis=1), expected, rtol=0.04)
    assert abs(np.corrcoef(noise[2], noise[3])[0, 1]) < 0.05


def test_ou_noise_has_the_stationary_deviation_of_its_recurrence():
    settings = ActionNoise(noise="ou", ou_theta=0.15, noise_scale=0.2)

    def step(noise, key):
        _, noise = add_noise(settings, jnp.zeros_like(noise), noise, key, Clock.at(0))
        return noise, None

    noise, _ = jax.lax.scan(step, jnp.zeros(20_000), jax.random.split(KEY, 60))
    assert noise.mean() == pytest.approx(0, abs=0.01)
    assert noise.std() == pytest.approx(0.2 / np.sqrt(1 - 0.85**2), rel=0.02)
