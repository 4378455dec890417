"""Delays and noise, on an environment that shows the time and the action that it got."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.probes import KEY, UNIT, gather, small
from tests.runs.tools import train

LINE = jaxrl.Box(-np.inf, np.inf, (2,))


class Echo(jaxrl.Environment):
    spec = jaxrl.EnvSpec(jaxrl.Dict({"state": LINE, "privileged_state": LINE}), UNIT, 6)
    params = {"gain": 1.0}  # noqa: RUF012

    def reset(self, key, params):
        return 0.0, dict.fromkeys(["state", "privileged_state"], jnp.zeros(2))

    def step(self, time, action, key, params):
        seen = jnp.array([time + 1, params["gain"] * action[0]])
        obs = {"state": seen, "privileged_state": seen}
        return time + 1, jaxrl.TimeStep(obs, action[0])


def play(count=1, steps=6, **settings):
    """The `[time, env]` transitions under the actions 0.1, 0.2 and so on."""
    envs = jaxrl.VectorEnv(jaxrl.make_env(Echo(), **settings), count)

    def step(episodes, time):
        action = jnp.full((count, 1), (time + 1) / 10)
        return envs.step(episodes, action, jax.random.fold_in(KEY, time))[:2]

    return jax.device_get(jax.lax.scan(step, envs.reset(KEY), jnp.arange(steps))[1])


def test_an_action_arrives_late_and_none_crosses_into_the_next_episode():
    played = play(steps=9, action_delay=2)
    np.testing.assert_allclose(10 * played.reward[:, 0], [1, 1, 1, 2, 3, 4, 7, 7, 7], 1e-6)
    np.testing.assert_allclose(10 * played.action[:, 0, 0], range(1, 10), 1e-6)


def test_an_observation_arrives_late_but_not_its_privileged_part():
    seen = play(steps=9, obs_delay=2).next_obs
    assert seen["state"][:, 0, 0].tolist() == [0, 0, 1, 2, 3, 4, 0, 0, 1]
    assert seen["privileged_state"][:, 0, 0].tolist() == [1, 2, 3, 4, 5, 6, 1, 2, 3]


def test_noise_has_its_deviation_and_spares_the_privileged_part():
    played, clean = play(2000, obs_noise=0.5), play(2000)
    noise = (played.obs["state"] - clean.obs["state"]).transpose(0, 2, 1).reshape(12, -1)
    np.testing.assert_allclose(np.cov(noise), np.eye(12) / 4, atol=0.03)
    np.testing.assert_array_equal(played.obs["privileged_state"], clean.obs["privileged_state"])


def test_a_history_keeps_the_noise_that_an_observation_came_with():
    stacks = play(history=2, obs_noise=0.5, obs_delay=1, gain=2).next_obs["state"][:, 0]
    np.testing.assert_array_equal(stacks[1:, :2], stacks[:-1, 2:])
    assert (stacks != stacks.round(1)).all()


@pytest.mark.parametrize("name", ["action_delay", "obs_delay"])
def test_a_delay_is_drawn_for_each_episode_with_both_ends(name):
    played = play(1000, steps=10, randomize={name: (0, 3)})
    shown = played.next_obs["state"][[3, 9], :, 1] * 10
    delays = (np.array([[4], [10]]) - shown).round().clip(max=3)
    np.testing.assert_allclose(np.bincount(delays.astype(int).ravel()), [500] * 4, rtol=0.15)
    assert np.mean(delays[0] == delays[1]) == pytest.approx(0.25, abs=0.05)


def test_no_delay_and_no_noise_change_nothing():
    agent = small("ppo")
    perfect = jaxrl.make_env("Pendulum-v1", action_delay=0, obs_delay=0, obs_noise=0)
    rollouts = (gather(agent, env, 2, 5)[1] for env in (perfect, jaxrl.make_env("Pendulum-v1")))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-6), *rollouts)


def test_each_agent_of_several_sees_late():
    late, now = (jaxrl.make_env("Spread-v0", obs_delay=delay) for delay in (1, 0))
    action = {name: jnp.ones(x.shape, x.dtype) for name, x in now.spec.action_spaces.items()}
    for env, is_late in (late, True), (now, False):
        state, first = env.reset(KEY, env.params)
        obs = env.step(state, action, KEY, env.params)[1].obs
        assert [(obs[x] == first[x]).all() for x in env.spec.agents] == [is_late] * 3


@pytest.mark.slow
def test_a_run_is_scored_without_its_drawn_delays_and_on_a_grid_of_them():
    ranges = {"env.randomize": {"action_delay": (0, 2), "obs_noise": (0, 0.1)}}
    run = train(small("ppo"), steps=64, **ranges)
    assert run.summary["eval_model"] == "nominal"
    grid = run.evaluate_grid({"env.action_delay": [0, 5], "env.obs_delay": [0, 1]})
    returns = np.reshape([np.mean(row["eval_return"]) for row in grid.rows], (2, 2))
    assert returns[0, 0] == pytest.approx(run.evaluate().mean())
    alone = run.evaluate(env=jaxrl.make_env("Pendulum-v1", action_delay=5, obs_delay=1))
    assert returns[1, 1] == pytest.approx(alone.mean())
    assert len(np.unique(returns)) == 4


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {"action_delay": -1}, "action_delay must be between 0 and 1000"),
        ("Pendulum-v1", {"obs_delay": 0.5}, "obs_delay must be .*whole number"),
        ("Pendulum-v1", {"obs_noise": -1}, "obs_noise must be"),
        ("Pendulum-v1", {"randomize.obs_delay": "3,0"}, "ends reversed"),
        ("Pendulum-v1", {"action_dealy": 1}, "action_delay"),
        ("gym:Pendulum-v1", {"action_delay": 1}, "action_delay"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(env, settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_env(env, **settings)
