import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.training.loop import Loop
from tests.probes import (
    KEY,
    SINGLE,
    UNIT,
    Probe,
    actions_for,
    counter,
    fit,
    gather,
    is_finite,
    small,
)


@pytest.mark.parametrize("env", [counter(), counter(ends_on=None, limit=3)], ids=["ends", "cut"])
def test_no_reset_becomes_data_and_episodes_count_right(env):
    _, rows, means = gather(small("td3"), env, num_envs=2, steps=10)
    pairs = np.stack([rows.obs, rows.next_obs], -1).reshape(-1, 2)
    assert set(map(tuple, pairs.tolist())) == {(0, 1), (1, 2), (2, 3)}
    ends = rows.next_obs[..., 0] == 3
    np.testing.assert_array_equal(rows.terminated, ends & (env.ends_on is not None))
    np.testing.assert_array_equal(rows.truncated, ends & (env.ends_on is None))
    assert (means["episodes"], means["episode_return"], means["episode_length"]) == (6, 3, 3)


@pytest.mark.slow
def test_every_episode_has_a_start_of_its_own():
    agent = small("ddpg", update_every=2, warmup_steps=0)
    env = jaxrl.make_env("Pendulum-v1", max_episode_steps=1)
    state, _ = fit(agent, env, steps=104, num_envs=4)
    assert len(np.unique(state.memory.storage.obs[:25].reshape(100, 3), axis=0)) == 100


def test_a_zero_action_reaches_the_middle_of_the_bounds():
    actions = jaxrl.Box([2, -10], [4, 0])
    env = Probe(
        lambda time: 0.0, lambda time, action: 100 * action[0] + action[1], 1, actions=actions
    )
    agent = small("td3")
    state = jax.tree.map(jnp.zeros_like, agent.init(KEY, env.spec))
    assert jaxrl.evaluate(agent, state, env, KEY, 1).tolist() == [295]


class Glitch(jaxrl.Environment):
    """Where `params` is set, the 40th step gives NaN; a reset is the only way out."""

    params = False

    def __init__(self, actions):
        self.spec = jaxrl.EnvSpec(UNIT, actions, 1000)

    def reset(self, key, params):
        return 0.0, jnp.zeros(1)

    def step(self, time, action, key, params):
        time = jnp.where(params & (time == 39), jnp.nan, time + 1)
        return time, jaxrl.TimeStep(time[None] / 100, time * action.sum())


@pytest.mark.slow(in_ci="td3|^dqn|pqn")
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [*((name, {}) for name in SINGLE if name != "ddpg"), ("ppo", {"head": "beta"})],
)
def test_one_nan_is_dropped_counted_and_reset(algorithm, settings):
    agent = small(
        algorithm, normalize_obs=True, normalize_reward=algorithm != "flashsac", **settings
    )
    loop = Loop(agent, Glitch(actions_for(algorithm)), 8)
    state = jax.jit(loop.init)(agent, KEY)
    state = state.replace(collector=state.collector.replace(params=jnp.arange(8) == 3))
    state, metrics = jax.jit(loop.chunk)(agent, state, 64 // agent.update_every)
    assert metrics["dropped_transitions"] == 1
    assert metrics["episodes"] == 0
    assert is_finite((state.agent, state.memory, state.collector, metrics["critic_loss"]))
    assert int(state.agent.normalizer.obs.count) == 8 * 64 - 1
    assert state.collector.episodes.length.tolist() == [64, 64, 64, 24, 64, 64, 64, 64]


def test_short_episodes_are_truncated_at_their_own_limits_and_stay_out_of_the_statistics():
    agent = small("td3", short_episodes=4)
    _, rows, means = gather(agent, counter(ends_on=None, limit=12), num_envs=8, steps=12)
    assert rows.next_obs.max(axis=0)[:, 0].tolist() == [12, 3, 3, 4, 12, 5, 5, 6]
    assert rows.truncated.sum(axis=0).tolist() == [1, 4, 4, 3, 1, 2, 2, 2]
    assert not rows.terminated.any()
    assert (means["episodes"], means["episode_return"]) == (2, 12)


def test_short_episodes_are_refused_in_python():
    with pytest.raises(jaxrl.InputError, match="short_episodes needs a pure-JAX"):
        Loop(small("ppo", short_episodes=4), jaxrl.make_env("gym:CartPole-v1"), 1)
