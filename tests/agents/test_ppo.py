"""PPO against numbers worked by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import brentq

import jaxrl
from tests.probes import KEY, UNIT, Probe, fit, flat, gather, is_finite, small


class Scale(nn.Module):
    """Gives w * obs + b, from w = 1 and b = 0."""

    @nn.compact
    def __call__(self, obs):
        return self.param("w", nn.initializers.ones, ()) * obs + self.param(
            "b", nn.initializers.zeros, ()
        )


def column(*values):
    return jnp.array(values)[:, None]


def update_by_hand(rollout, step=None, **settings):
    agent = jaxrl.PPO(
        actor=Scale(),
        critic=Scale(),
        optimizer=optax.sgd,
        max_grad_norm=None,
        normalize_obs=False,
        batch_size=len(rollout.obs),
        gamma=0.9,
        **{"learning_rate": 0.01, "epochs": 1} | settings,
    )
    return agent.update(agent.init(KEY, jaxrl.EnvSpec(UNIT, UNIT, 9)), rollout, KEY, step=step)


def three_steps():
    """V is 0 but 10 at step 2's truncated final observation; step 3 terminates."""
    sample = column(0.0, 0.0, 1.0)
    return jaxrl.Transition(
        obs=jnp.zeros((3, 1, 1)),
        action=sample[..., None],
        reward=column(1.0, 1.0, 100.0),
        next_obs=column(0.0, 10.0, 55.0)[..., None],
        terminated=column(False, False, True),
        truncated=column(False, True, False),
        valid=column(True, True, True),
        extras={"sample": sample[..., None], "log_prob": jax.scipy.stats.norm.logpdf(sample)},
    )


@pytest.mark.slow
def test_one_update_across_a_truncation():
    state, metrics = update_by_hand(three_steps(), gae_lambda=1, value_coef=0.5, entropy_coef=0.25)
    # The advantages are 10, 10 and 100, and standardised -1/√2, -1/√2 and √2.
    assert metrics["critic_loss"] == pytest.approx((10**2 + 10**2 + 100**2) / 3)
    assert state.critic.params["b"] == pytest.approx(0.01 * 0.5 * 2 * 40)
    assert state.actor.params["network"]["b"] == pytest.approx(0.01 * np.sqrt(2) / 3, rel=1e-5)
    # d log p / d log sigma = z² - 1 is -1, -1 and 0; the entropy's slope is 1.
    expected = 0.01 * (np.sqrt(2) / 3 + 0.25)
    assert state.actor.params["head"]["log_std"][0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("cuts", [[], [(0, 0)], [(1, 0), (3, 1), (4, 1)], [(0, 1), (2, 1), (1, 0)]])
def test_every_step_bootstraps_from_its_own_next_observation(cuts):
    # With one minibatch and lambda 0, the critic's loss is the mean squared TD error.
    agent = small("ppo", gae_lambda=0, gamma=0.5, epochs=1, batch_size=10, normalize_obs=False)
    state = agent.init(KEY, jaxrl.EnvSpec(UNIT, UNIT, 9))
    seen, truncated = np.random.default_rng(0).normal(size=(6, 2, 1)), np.zeros((5, 2), bool)
    obs, next_obs, zero = seen[:-1], seen[1:].copy(), jnp.zeros((5, 2))
    for cut in cuts:
        truncated[cut], next_obs[cut] = True, 3 + sum(cut)
    extras = {"sample": zero[..., None], "log_prob": zero}
    flags = {"terminated": zero > 0, "truncated": truncated, "valid": zero == 0}
    rollout = jaxrl.Transition(obs, zero[..., None], zero, next_obs, **flags, extras=extras)
    _, metrics = jax.jit(agent.update)(state, rollout, KEY)
    value, next_value = (agent.values(state, x.reshape(10, 1)) for x in (obs, next_obs))
    expected = float(np.mean((0.5 * next_value - value) ** 2))
    assert metrics["critic_loss"] == pytest.approx(expected, rel=1e-4)


def test_lambda_weighs_later_errors():
    _, metrics = update_by_hand(three_steps(), gae_lambda=0.5)
    assert metrics["critic_loss"] == pytest.approx((5.5**2 + 10**2 + 100**2) / 3)


def test_a_hole_neither_counts_nor_joins_episodes():
    rollout = three_steps()._replace(
        valid=column(True, False, True), truncated=jnp.zeros((3, 1), bool)
    )
    _, metrics = update_by_hand(rollout, gae_lambda=1)
    assert metrics["critic_loss"] == pytest.approx((1**2 + 100**2) / 2)


@pytest.mark.slow(in_ci="gaussian")
@pytest.mark.parametrize("head", ["gaussian", "tanh_gaussian", "beta"])
def test_the_ratio_is_one_on_the_first_minibatch_while_statistics_move(head):
    # One minibatch per update, and observations that drift, so that the statistics never settle.
    agent = small("ppo", head=head, epochs=1, batch_size=64, learning_rate=0.1, clip_range=1e-3)
    env = Probe(lambda time: 0.05 * time, lambda time, action: action[0], limit=999)
    state, metrics = fit(agent, env, steps=640, num_envs=4)
    assert state.agent.normalizer.obs.mean[0] == pytest.approx(0.05 * 79.5)
    assert not metrics["clip_fraction"].any()
    np.testing.assert_allclose(metrics["kl"], 0, atol=1e-6)


@pytest.mark.slow
def test_equal_advantages_leave_the_actor_as_it_is():
    agent, env = small("ppo", epochs=1), Probe(lambda time: 0.0, lambda time, action: 0.3, 1)
    state = agent.init(KEY, env.spec)
    learned, _ = agent.update(state, gather(agent, env, 1, 16, state=state)[1], KEY)
    assert is_finite(learned)
    np.testing.assert_allclose(flat(learned.actor.params), flat(state.actor.params), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "env", "message"),
    [
        ({"batch_size": 1}, "Pendulum-v1", "2 or more"),
        ({"batch_size": 5}, "Pendulum-v1", "does not divide"),
        ({"head": "beta"}, "CartPole-v1", "beta head"),
        ({"head": "categorical"}, "Pendulum-v1", "categorical head"),
    ],
)
def test_what_cannot_work_is_refused(settings, env, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_train(small("ppo", **settings), env, steps=100)


def with_kl(kl):
    """`three_steps`, as if they had been drawn by a policy this far from the first one."""
    rollout = three_steps()
    log_ratio = brentq(lambda x: np.exp(x) - 1 - x - kl, 0, 9) if kl else 0
    extras = rollout.extras | {"log_prob": rollout.extras["log_prob"] - log_ratio}
    return rollout._replace(extras=extras)


@pytest.mark.parametrize(("kl", "is_taken"), [(0.014, True), (0.016, False)])
def test_target_kl_stops_before_the_step_that_finds_it_exceeded(kl, is_taken):
    state, metrics = update_by_hand(with_kl(kl), gae_lambda=1, target_kl=0.01)
    assert metrics["kl"] == pytest.approx(kl, rel=1e-3)
    assert metrics["epochs_fraction"] == is_taken
    assert state.critic.params["b"] == pytest.approx(0.01 * 2 * 40 * is_taken)


def test_target_kl_stops_each_seed_by_itself():
    def critic(target_kl, epochs=20):
        state, metrics = update_by_hand(three_steps(), epochs=epochs, target_kl=target_kl)
        return state.critic.params["b"], metrics.get("epochs_fraction")

    (early, late), (share, whole) = jax.jit(jax.vmap(critic))(jnp.array([1e-3, 9.0]))
    assert 0 < share < whole == 1
    wanted = [critic(None, round(20 * share.item()))[0], critic(None)[0]]
    np.testing.assert_allclose([early, late], wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("kl", "first", "wanted"),
    [
        (0.021, 3e-3, 2e-3),
        (0.019, 3e-3, 3e-3),
        (0.006, 3e-3, 3e-3),
        (0.004, 2e-3, 3e-3),
        (0.004, 9e-3, 1e-2),
        (0.021, 1.2e-5, 1e-5),
    ],
)
def test_the_adaptive_rate_changes_before_the_step(kl, first, wanted):
    settings = {"gae_lambda": 1, "adaptive_kl": 0.01, "learning_rate": first}
    state, metrics = update_by_hand(with_kl(kl), **settings)
    assert metrics["learning_rate"] == pytest.approx(wanted)
    assert state.critic.params["b"] == pytest.approx(wanted * 2 * 40, rel=1e-5)
    assert first * np.exp(state.log_rate_factor) == pytest.approx(wanted, rel=1e-5)


def test_the_adaptive_rate_carries_over_from_step_to_step():
    _, metrics = update_by_hand(with_kl(0.5), adaptive_kl=0.01, learning_rate=9e-4, epochs=2)
    assert metrics["learning_rate"] == pytest.approx((6e-4 + 4e-4) / 2)


def test_the_clip_and_the_entropy_weight_follow_their_schedules():
    schedules = {
        "clip_range_decay": "linear",
        "entropy_coef_decay": "cosine",
        "schedule_steps": 300,
    }
    rollout = with_kl(0.02)
    annealed, metrics = update_by_hand(rollout, 200, clip_range=0.3, entropy_coef=1, **schedules)
    fixed, _ = update_by_hand(rollout, clip_range=0.1, entropy_coef=0.25)
    assert metrics["clip_fraction"] == 1
    np.testing.assert_allclose(flat(annealed.actor.params), flat(fixed.actor.params), atol=1e-7)
    with pytest.raises(jaxrl.InputError, match="clip_range_decay needs schedule_steps"):
        update_by_hand(rollout, **schedules)
