"""Evaluating within `make_train`, and continuing from its state."""

import chex
import jax
import numpy as np
import pytest

import jaxrl
from tests.probes import DISTINCT, KEY, counter, flat, small


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", DISTINCT)
def test_two_halves_make_the_whole_and_evaluations_change_nothing(algorithm):
    agent = small(algorithm, learning_rate_decay="linear", schedule_steps=256)
    whole, _ = jax.jit(jaxrl.make_train(agent, "Pendulum-v1", steps=256, num_envs=2))(KEY)
    half = jax.jit(jaxrl.make_train(agent, "Pendulum-v1", steps=128, num_envs=2, eval_every=64))
    first, _ = half(KEY)
    second, metrics = half(state=first)
    assert metrics["steps"][-1] == 256
    chex.assert_trees_all_close(second.agent, whole.agent, rtol=1e-4, atol=1e-6)
    with_keys = [flat(half(key, first)[0].agent) for key in (KEY, jax.random.key(1))]
    np.testing.assert_array_equal(with_keys[0], flat(second.agent))
    assert (with_keys[1] != with_keys[0]).any()


@pytest.mark.slow
def test_evaluations_come_when_they_are_due_and_at_the_end_for_every_seed():
    train = jaxrl.make_train(small("td3"), counter(), steps=100, log_every=25, eval_every=40)
    states, metrics = jax.jit(jax.vmap(train))(jax.random.split(KEY))
    assert metrics["steps"].tolist() == [[25, 40, 50, 75, 80, 100]] * 2
    np.testing.assert_array_equal(metrics["eval_return"], [[np.nan, 3, np.nan, np.nan, 3, 3]] * 2)
    assert jax.jit(jax.vmap(train))(states)[1]["steps"][:, -1].tolist() == [200, 200]


def test_a_state_that_it_cannot_continue_from_is_refused():
    def train(num_envs=1, **settings):
        return jaxrl.make_train(small("td3", **settings), counter(), steps=64, num_envs=num_envs)

    state, _ = jax.eval_shape(train(), KEY)
    with pytest.raises(jaxrl.InputError, match="not of this agent, environment and num_envs"):
        jax.eval_shape(train(num_envs=2), state)
    with pytest.raises(jaxrl.InputError, match="schedule_steps to the steps of all calls"):
        jax.eval_shape(train(learning_rate_decay="linear"), state)
    with pytest.raises(jaxrl.InputError, match="schedule_steps to the steps of all calls"):
        jaxrl.make_train(jaxrl.with_per(small("td3")), counter(), steps=64)(state)
    with pytest.raises(jaxrl.InputError, match="a key, or a state"):
        train()()
