"""`+lagrange`, on a task whose best policy under a limit is known."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents.parts.multiplier import Multiplier
from jaxrl.agents.registry import make_agent
from tests.probes import KEY, Probe, fit, gather, small


class Throttle(Probe):
    """Pays the action a, at a cost of 1 + a, for 10 steps. A limit L allows a = L / 10 - 1."""

    signal_names = ("cost",)

    def __init__(self, unit=1.0):
        super().__init__(lambda time: 0.0, lambda time, action: action[0], limit=10)
        self.unit = unit

    def step(self, time, action, key, params):
        time, outcome = super().step(time, action, key, params)
        return time, outcome._replace(info={"cost": self.unit * (1 + action[0])})


def steps_costing(cost, ends_every=10, terminates=False):
    ends = jnp.tile((jnp.arange(20)[:, None] + 1) % ends_every == 0, (1, 5))
    zeros, never = jnp.zeros(ends.shape), jnp.zeros_like(ends)
    flags = (ends, never) if terminates else (never, ends)
    steps = jaxrl.Transition(zeros, zeros, zeros, zeros, *flags, ~never)
    return steps.with_signals({"cost": zeros + cost})


def test_the_multiplier_matches_a_hand_calculation():
    # Episodes cost 30 under a limit of 10, for a tenth of the run: (30 - 10) / 20 = 1.
    over = Multiplier.create().observe(steps_costing(3), 10, 1000, 10)
    assert over.value(10, 2, 0, 0) == pytest.approx(2)
    assert over.value(10, 0, 5, 0) == pytest.approx(0.5)
    assert over.value(10, 0, 0, 1) == 0
    under = over.observe(steps_costing(0), 10, 1000, 10)
    assert under.integral == 0
    assert under.value(10, 2, 5, 1) == 0
    rising = under.observe(steps_costing(1), 10, 5000, 10)
    # The recent cost is 10, and the lasting one a fifth of that.
    assert rising.value(10, 0, 0, 1) == pytest.approx((10 - 2) / 10)


def test_episodes_that_terminate_early_cost_less():
    steps = steps_costing(3, ends_every=4, terminates=True)
    np.testing.assert_allclose(Multiplier.create().observe(steps, 10, 1000, 10).costs, 12, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "unit"), [("ppo", 1000), ("sac", 0.01)])
def test_the_cost_ends_at_its_limit_in_any_unit(algorithm, unit):
    sizes = {"ppo": {"batch_size": 64, "update_every": 10}, "sac": {"batch_size": 64}}[algorithm]
    agent = small(algorithm, gamma=0.5, learning_rate=3e-3, learning_rate_decay="linear", **sizes)
    agent = jaxrl.with_lagrange(agent, cost_limit=7 * unit)
    env = Throttle(unit)
    state = fit(agent, env, steps=160_000, num_envs=32)[0].agent
    _, played, _ = gather(agent.replace(schedule_steps=160_000), env, 200, 10, state=state)
    assert played.reward.mean() == pytest.approx(-0.3, abs=0.05)


@pytest.mark.slow
def test_a_limit_that_is_never_met_leaves_ppo_as_it_is():
    plain = small("ppo")
    agents = plain, jaxrl.with_lagrange(plain, cost_limit=1000, lagrange_d=0)
    ours, theirs = (fit(agent, Throttle(), steps=128, num_envs=2)[0].agent for agent in agents)
    obs = jnp.ones((1, 1))
    np.testing.assert_allclose(*(plain.act(x, obs, (), KEY)[0] for x in (ours, theirs)), 1e-5)


@pytest.mark.parametrize(
    ("algorithm", "settings", "env", "message"),
    [
        ("td3", {}, Throttle(), "joins ppo or sac, not TD3"),
        ("ppo", {}, "Pendulum-v1", "cost"),
        ("ppo", {"cost_limit": -1}, Throttle(), "cost_limit must be"),
        ("ppo", {"recurrent": "gru"}, Throttle(), "set trunk_hidden"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, settings, env, message):
    with pytest.raises(jaxrl.InputError, match=message):
        fit(make_agent(f"{algorithm}+lagrange").replace(**settings), env, steps=4096)
