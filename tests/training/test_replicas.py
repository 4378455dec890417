"""Data parallelism, on simulated CPU devices."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxrl
from jaxrl._platform.keys import standard
from jaxrl.agents.registry import ALGORITHMS
from jaxrl.kernels.dense.convolution import apply_convolution
from jaxrl.ops import replicas
from jaxrl.ops.statistics import RunningMoments, masked_losses, standardize
from jaxrl.training.loop import Loop
from jaxrl.training.trainer import Trainer
from tests.probes import KEY, ON_POLICY, flat, gather, placed, small, task_for

ROWS, REPLICATED = PartitionSpec(jaxrl.REPLICA_AXIS), PartitionSpec()


def on_four(function, takes, gives=REPLICATED, check_vma=True):
    mesh = Mesh(np.array(jax.devices()), (jaxrl.REPLICA_AXIS,))
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=takes, out_specs=gives, check_vma=check_vma)
    )


def mean_product(weight, rows):
    loss = (weight * rows).mean()
    return loss, {"loss": loss}


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_are_averaged_once(check_vma):
    def gradient(weight, rows):
        gradient, metrics = replicas.grad(lambda x: mean_product(x, rows), weight)
        return metrics["loss"], gradient

    assert on_four(gradient, (REPLICATED, ROWS), check_vma=check_vma)(2.0, jnp.arange(8.0)) == (
        7,
        3.5,
    )


def test_a_convolution_passes_gradients_to_rows_that_vary_through_a_kernel_that_does_not():
    def gradients(images, kernel):
        layer = kernel, kernel[0, 0, 0]
        return jax.grad(lambda x: apply_convolution(x, layer, 1, None, relu=False).sum())(images)

    found = on_four(gradients, (ROWS, REPLICATED), ROWS)(
        np.ones((4, 3, 3, 1)), np.ones((2, 2, 1, 1))
    )
    assert found[..., 0].tolist() == [[[1, 2, 1], [2, 4, 2], [1, 2, 1]]] * 4


def test_a_named_vmap_counts_as_replicas_too():
    def gradient(rows):
        return replicas.grad(lambda x: mean_product(x, rows), jnp.float32(2))[0]

    gradients = jax.vmap(gradient, axis_name=jaxrl.REPLICA_AXIS)(jnp.arange(8.0).reshape(4, 2))
    assert gradients.tolist() == [3.5] * 4


def test_statistics_weigh_replicas_by_their_valid_rows():
    values = jnp.array([1000, 1002, jnp.nan, 1004, jnp.nan, jnp.nan, 1006, 1008])

    def summarise(values):
        valid = jnp.isfinite(values)
        loss = replicas.mean(masked_losses(values, valid))
        return RunningMoments.create(()).update(values, valid), loss, standardize(values, valid)

    moments, loss, scores = on_four(summarise, ROWS, (REPLICATED, REPLICATED, ROWS))(values)
    assert (int(moments.count), moments.mean, moments.variance) == (5, 1004, 8)
    assert loss == pytest.approx(1004)
    np.testing.assert_allclose(scores, (values - 1004) / 8**0.5, rtol=1e-6)


def test_replicas_draw_their_rows_of_the_joined_draw():
    def draw(key, rows):
        return jax.random.normal(jax.random.fold_in(jax.random.split(key)[1], 7), (rows, 3))

    parts = on_four(lambda key: draw(replicas.own(key), 2), REPLICATED, ROWS)(KEY)
    np.testing.assert_array_equal(parts, draw(KEY, 8))
    whole = on_four(lambda key: standard(replicas.own(key)), REPLICATED, check_vma=False)(KEY)
    assert whole == KEY


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_replicas_share_no_noise_where_draws_are_not_by_row(impl):
    def draw(key):
        return jax.random.beta(replicas.own(key), 2.0, 2.0, (2,))

    draws = on_four(draw, REPLICATED, ROWS, check_vma=False)(jax.random.key(0, impl=impl))
    assert len(np.unique(draws)) == 8


def critics(state):
    if hasattr(state, "players"):
        return [player.network.params for player in state.players.values()]
    parts = getattr(state, "teams", getattr(state, "groups", {"": state})).values()
    return [part.critic.params for part in parts]


@pytest.mark.slow(in_ci="ppo|td3")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_four_devices_take_the_steps_of_one_with_the_joined_batch(algorithm):
    """With SGD, since Adam would hide a factor, and with clipping, which must come afterwards."""
    settings = {"optimizer": optax.sgd, "learning_rate": 0.1, "max_grad_norm": 0.5}
    settings |= {"normalize_obs": algorithm != "i3q", "normalize_reward": algorithm != "flashsac"}
    agent = small(algorithm, batch_size=32, **settings)
    env = jaxrl.make_env(task_for(algorithm))
    state = jax.jit(lambda: agent.init(KEY, env.spec))()
    rollout = gather(agent, env, num_envs=8, steps=4, state=state)[1]
    rollout = jax.device_get(rollout._replace(valid=rollout.valid.at[1:, :3].set(False)))

    def learn(state, rollout):
        state = agent.observe(state, rollout)
        rows = jax.tree.map(lambda leaf: leaf[0], rollout)
        batch = jaxrl.Batch(rows.obs, rows.action, rows.reward, 0.9 * rows.valid, rows.next_obs)

        def update(state, key):
            return agent.update(state, rollout if algorithm in ON_POLICY else batch, key)

        return jax.lax.scan(update, state, jax.random.split(KEY))

    joined = jax.jit(learn)(state, rollout)
    apart = on_four(learn, (REPLICATED, PartitionSpec(None, jaxrl.REPLICA_AXIS)))(state, rollout)
    chex.assert_trees_all_close(apart, joined, rtol=1e-4, atol=1e-5)
    assert np.abs(flat(critics(joined[0])) - flat(critics(state))).max() > 1e-3


def advance(agent, env, devices, iterations):
    trainer = Trainer(*placed(agent, Loop(agent, env, 4), 1, devices), eval_episodes=5)
    trainer.compile(with_init=True, meanwhile=lambda: None)
    empty = trainer.empty_sums
    states, report = trainer.run_chunk(trainer.init(), empty, iterations, contextlib.nullcontext)
    return states, report.metrics, trainer.evaluate(states.agent)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "td3"])
def test_until_they_sample_replicas_collect_log_and_score_as_one_device_does(algorithm):
    """PPO's one minibatch is its whole rollout, so it even learns alike."""
    agent = small(algorithm, update_every=8, batch_size=32, normalize_obs=True)
    env = jaxrl.make_env("Pendulum-v1", max_episode_steps=3)
    iterations = 2 if algorithm in ON_POLICY else 1
    found, expected = (advance(agent, env, devices, iterations) for devices in (4, 1))
    without_keys = [(x.replace(key=None), *rest) for x, *rest in (found, expected)]
    chex.assert_trees_all_close(*jax.device_get(without_keys), rtol=1e-3, atol=1e-4)
    assert found[1]["episodes"] > 0
    rewards = getattr(found[0].memory, "storage", found[0].memory).reward
    assert [shard.data.shape[2] for shard in rewards.addressable_shards] == [1] * 4
