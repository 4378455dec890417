"""Calls a module in each of the ways that an agent does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrl
from jaxrl.networks.modes import COLLECTIONS, for_acting
from tests.probes import KEY, UNIT, flat, gather

ROWS = jnp.float32([[1], [1], [7], [7]])
ONES = jnp.ones((64, 1))
HALF = {"momentum": 0.5, "epsilon": 0}
# The running mean and variance: at the start, and halfway from there to those of the rows.
FROZEN = [0, 1]
MOVED = [2, 5]


def one_step(module, loss, key=None):
    """The network, its parameters after a step on `loss(call)`, and the metrics."""
    agent = jaxrl.TD3(actor=module, optimizer=lambda rate: optax.sgd(0.0))
    network = agent.make_network(jaxrl.EnvSpec(UNIT, UNIT), 1)
    learner = agent.init_learner(jaxrl.init_network(network, KEY, ROWS))

    def objective(params):
        return loss(lambda x: jaxrl.call_network(network, params, x))

    learner, metrics = agent.minimize(objective, learner, None, key=key)
    return network, learner.params, metrics


def spread(call, rows=ROWS):
    return call(rows).sum(), {"spread": jnp.abs(call(rows)).mean()}


def outputs_by_mode(module, rows):
    """The outputs in each mode, and the statistics after the step that all but training follow."""

    def loss(call):
        output = call(rows)
        return output.sum(), {"output": output}

    network, params, metrics = one_step(module, loss, KEY)
    marked = {
        "target": jaxrl.TD3().in_inference_mode(params, KEY),
        "exploring": for_acting(params, KEY, explore=True),
        "deterministic": for_acting(params, KEY, explore=False),
    }
    outputs = {name: jaxrl.call_network(network, x, rows) for name, x in marked.items()}
    return outputs | {"training": metrics["output"]}, params[COLLECTIONS]


def assert_normalizes(module, on_batch):
    """A module's one BatchNorm takes the batch's statistics in the modes `on_batch` only."""
    outputs, collections = outputs_by_mode(module, ROWS)
    mean, variance = MOVED if "training" in on_batch else FROZEN
    np.testing.assert_array_equal(flat(collections), [mean, variance])
    for mode, output in outputs.items():
        expected = (ROWS - 4) / 3 if mode in on_batch else (ROWS - mean) / np.sqrt(variance)
        np.testing.assert_allclose(output, expected, rtol=1e-6, err_msg=mode)


def modes_with_dropout(module):
    """The modes in which a module's outputs for equal rows differ."""
    outputs, _ = outputs_by_mode(module, ONES)
    return {mode for mode, output in outputs.items() if np.ptp(output) > 0}


class ReportsRatio(jaxrl.PPO):
    """Takes one gradient step on each rollout."""

    update_every: int = 8
    batch_size: int = 16
    epochs: int = 1
    hidden: tuple[int, ...] = (4,)
    learning_rate: float = 0.1

    def actor_loss(self, policy, batch):
        loss, metrics = super().actor_loss(policy, batch)
        return loss, metrics | {
            "log_ratio": jnp.abs(policy.log_prob(batch.sample) - batch.log_prob)
        }

    def critic_loss(self, value, batch):
        loss, metrics = super().critic_loss(value, batch)
        return loss, metrics | {"value_change": jnp.abs(value - batch.value)}


def first_update(agent):
    """The state before PPO's first update, the state after it, and its metrics."""
    env = jaxrl.make_env("Pendulum-v1")

    @jax.jit
    def run():
        state = agent.init(KEY, env.spec)
        return state, *agent.update(state, gather(agent, env, 2, 8, state=state)[1], KEY)

    return run()
