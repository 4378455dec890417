"""`+per` on every agent with a replay buffer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.registry import ALGORITHMS
from jaxrl.memory.prioritized import PrioritizedBatch
from tests.agents.test_dqn import SPEC, Table
from tests.probes import KEY, fit, flat, gather, small, task_for
from tests.training.test_replicas import critics

WITH_REPLAY = [name for name, kind in ALGORITHMS.items() if issubclass(kind, jaxrl.OffPolicyAgent)]


@pytest.mark.parametrize(("step", "beta"), [(None, 0.4), (0, 0.4), (50, 0.7), (500, 1)])
def test_the_weights_scale_each_rows_step_with_beta_annealed_to_one(step, beta):
    dqn = jaxrl.DQN(critic=Table(), optimizer=optax.sgd, learning_rate=1, schedule_steps=100)
    agent, obs = jaxrl.with_per(dqn), jnp.zeros((2, 1))
    weight = jnp.array([1, 0.25])
    batch = PrioritizedBatch(obs, jnp.arange(2), jnp.array([2.0, 7]), jnp.zeros(2), obs, weight, ())
    state, metrics = agent.update(agent.init(KEY, SPEC), batch, KEY, step=step)
    assert metrics["td_error"].tolist() == [1 - 2, 3 - 7]
    np.testing.assert_allclose(state.critic.params["values"], [2, 3 + 4 * 0.25**beta, 2], rtol=1e-6)


@pytest.mark.slow(in_ci="^(?!flashsac)")
@pytest.mark.parametrize("algorithm", WITH_REPLAY)
def test_a_row_without_weight_teaches_no_critic_and_every_row_reports_its_error(algorithm):
    agent = jaxrl.with_per(small(algorithm, optimizer=optax.sgd, max_grad_norm=None, batch_size=4))
    env = jaxrl.make_env(task_for(algorithm))
    memory = agent.make_memory(env)
    _, steps, _ = gather(agent, env, 2, 2)

    @jax.jit
    def update(reward_shift):
        batch = memory.sample(memory.add(memory.init(steps), steps), KEY, 0.9)
        reward = (batch.reward.T + reward_shift).T
        batch = batch._replace(reward=reward, weight=jnp.array([1.0, 1, 1, 0]))
        state = agent.init(KEY, env.spec)
        if algorithm == "flashsac":
            # Its scale would otherwise follow the shifted reward.
            state = state.replace(return_scale=state.return_scale.widened(jnp.float32(200)))
        state, metrics = agent.update(state, batch, KEY)
        return critics(state), metrics["td_error"].reshape(-1, 4)

    (usual, errors), first, last = (update(100 * jnp.eye(5, 4)[row]) for row in (4, 0, 3))
    assert (flat(first[0]) != flat(usual)).any()
    np.testing.assert_array_equal(flat(last[0]), flat(usual))
    assert (last[1] != errors).any(axis=0).tolist() == [False, False, False, True]


class Needle(jaxrl.Environment):
    """Episodes of one step, of which one in fifty pays."""

    spec = jaxrl.EnvSpec(jaxrl.Box(0, 1, (1,)), jaxrl.Discrete(2), 1)

    def reset(self, key, params):
        return (), jnp.zeros(1)

    def step(self, state, action, key, params):
        return (), jaxrl.TimeStep(jnp.zeros(1), 1.0 * jax.random.bernoulli(key, 0.02), True)


@pytest.mark.slow
def test_a_run_writes_the_errors_back_and_the_weights_remove_the_bias():
    def train(**settings):
        agent = small("dqn", replay_size=2048, batch_size=64, learning_rate=3e-3, epsilon_end=1)
        state, metrics = fit(jaxrl.with_per(agent, per_alpha=1, **settings), Needle(), 8192, 8)
        assert "td_error" not in metrics
        return state.memory, metrics["q_value"][-20:].mean()

    memory, value = train(per_beta=1)
    priorities, pays = jax.device_get((memory.priorities.levels[0], memory.storage.reward > 0))
    assert np.median(priorities[pays]) == pytest.approx(1 - pays.mean(), abs=0.03)
    assert np.median(priorities[~pays]) < 0.06
    assert value == pytest.approx(pays.mean(), abs=0.01)
    assert train(per_beta=0, schedule_steps=1e12)[1] > 0.07


def test_an_agent_that_reports_no_errors_is_refused():
    class Mute(jaxrl.DQN):
        def critic_loss(self, *arguments):
            return super().critic_loss(*arguments)[0], {}

    class Averaging(jaxrl.DQN):
        def critic_loss(self, *arguments):
            loss, metrics = super().critic_loss(*arguments)
            return loss.mean(), metrics

    with pytest.raises(jaxrl.InputError, match="report it as td_error"):
        jaxrl.make_train(jaxrl.with_per(Mute()), "CartPole-v1", steps=1000)
    with pytest.raises(jaxrl.InputError, match="a loss for each row"):
        jaxrl.make_train(jaxrl.with_per(Averaging()), "CartPole-v1", steps=1000)
    with pytest.raises(jaxrl.InputError, match="PPO has none"):
        jaxrl.with_per(jaxrl.PPO())
