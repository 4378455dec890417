import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.counters import Clock
from jaxrl.training.loop import Loop
from jaxrl.training.plan import default_eval_every
from tests.probes import DISTINCT, KEY, Probe, counter, fit, flat, small


@pytest.mark.slow(in_ci="8")
@pytest.mark.parametrize("num_envs", [1, 8])
def test_updates_follow_their_cadence_after_the_warmup(num_envs):
    agent = small("td3", warmup_steps=400, update_every=5, updates_per_step=3)
    state, metrics = fit(agent, counter(), steps=1200, num_envs=num_envs)
    assert int(state.agent.updates) == metrics["updates"].sum() == 3 * 800 // (5 * num_envs)
    assert int(state.collector.steps) == metrics["steps"][-1] == 1200
    np.testing.assert_array_equal(np.isnan(metrics["critic_loss"]), metrics["updates"] == 0)
    assert (metrics["episode_return"] == 3).all()
    assert (metrics["episode_length"] == 3).all()


@pytest.mark.slow
def test_the_policy_delay_does_not_depend_on_how_updates_are_grouped():
    agent = small("td3", warmup_steps=0, update_every=2, updates_per_step=7, policy_delay=501)
    state, _ = fit(agent, counter(), steps=2858)
    assert int(state.agent.updates) == 10_003
    assert state.agent.actor.optimizer_state[0].count == 19


@pytest.mark.slow
def test_n_step_returns_reach_the_agent():
    agent = small("ddpg", n_step=3, gamma=0.9, tau=1e-9, learning_rate=1e-2, update_every=3)
    state, _ = fit(agent, counter(), steps=3000)
    # With targets that never move, only whole-episode windows can teach the first state's value.
    value = agent.q_values(state.agent, jnp.zeros((1, 1)), jnp.zeros((1, 1)))
    assert value.item() == pytest.approx(2.71, abs=0.1)


@pytest.mark.slow
def test_steps_round_up_to_whole_rollouts():
    state, metrics = fit(small("ppo"), counter(), steps=100, num_envs=2)
    assert int(state.collector.steps) == metrics["steps"][-1] == 128


def test_a_run_that_ends_in_its_warmup_warns():
    with pytest.warns(UserWarning, match="warmup_steps=32"):
        jaxrl.make_train(small("td3"), counter(), steps=32)


@pytest.mark.slow
@pytest.mark.parametrize("start", [2**31 - 100, 2**32 - 100])
def test_counters_pass_32_bits_and_restart_no_schedule(start):
    agent = small("td3", learning_rate_decay="linear", schedule_steps=1e6, noise_scale=0)
    loop = Loop(agent, Probe(lambda time: 1.0, lambda time, action: 1.0), 1)
    state = loop.init(agent, KEY)
    state = state.replace(collector=state.collector.replace(steps=Clock.at(start)))
    end, metrics = jax.jit(loop.chunk)(agent, state, 1000)
    assert int(end.collector.steps) == start + 1000
    assert metrics["updates"] == 1000 - agent.warmup_steps  # The replay starts empty.
    np.testing.assert_array_equal(flat(end.agent.critic.params), flat(state.agent.critic.params))
    assert len(np.unique(end.memory.storage.action[:1000])) == 1


@pytest.mark.slow(in_ci="ppo")
@pytest.mark.parametrize("algorithm", DISTINCT)
def test_vmapped_seeds_match_single_runs_and_a_seed_repeats(algorithm):
    train = jaxrl.make_train(small(algorithm), "Pendulum-v1", steps=128, num_envs=2)
    keys = jax.random.split(jax.random.PRNGKey(0), 2)
    together, _ = jax.jit(jax.vmap(train))(keys)
    alone, again = (jax.jit(train)(keys[1])[0] for _ in range(2))
    chex.assert_trees_all_equal(alone, again)
    second = jax.tree.map(lambda leaf: leaf[1], together.agent)
    chex.assert_trees_all_close(second, alone.agent, rtol=1e-3, atol=1e-4)


@pytest.mark.slow(in_ci="td3")
@pytest.mark.parametrize("algorithm", DISTINCT)
def test_a_learning_rate_can_be_swept_under_vmap(algorithm):
    def losses(rate):
        train = jaxrl.make_train(small(algorithm, learning_rate=rate), counter(), steps=192)
        return train(KEY)[1]["critic_loss"]

    slow, fast = jax.jit(jax.vmap(losses))(jnp.array([1e-6, 1e-2]))
    assert fast[-1] < slow[-1] / 2
    np.testing.assert_allclose(fast, jax.jit(lambda: losses(1e-2))(), rtol=1e-2, atol=1e-4)


def test_evaluation_counts_whole_episodes_of_any_length():
    class Lottery(Probe):
        def reset(self, key, params):
            return jax.random.randint(key, (), 0, 10), jnp.zeros(1)

    agent = small("ppo")
    ten_steps = counter(ends_on=10)
    state = agent.init(KEY, ten_steps.spec)
    assert jaxrl.evaluate(agent, state, ten_steps, KEY, 3).tolist() == [10, 10, 10]
    assert jaxrl.evaluate(agent, state, counter(ends_on=None, limit=7), KEY, 1).tolist() == [7]
    uneven = Lottery(ten_steps.observe, ten_steps.reward, ends_on=10)
    assert set(jaxrl.evaluate(agent, state, uneven, KEY, 200).tolist()) == set(range(1, 11))


@pytest.mark.parametrize(
    ("algorithm", "is_costly", "steps", "expected"),
    [
        ("ppo", False, 1000, 100),
        ("ppo", True, 1000, 50 * 32 * 100),
        ("td3", True, 1000, 50 * 32 * 100 // 41),
        ("ppo", True, 10**8, 10**7),
    ],
)
def test_a_costly_environment_is_evaluated_less_in_a_short_run(
    algorithm, is_costly, steps, expected
):
    env = counter()
    env.has_costly_steps = is_costly
    assert default_eval_every(Loop(small(algorithm), env, 1), steps, episodes=32) == expected
