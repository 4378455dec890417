"""Evaluating within `make_train`, and continuing from its state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.ops.trees import named_leaves
from tests.probes import DISTINCT, KEY, UNIT, Probe, counter, flat, small


class Level(jaxrl.Environment):
    """Each of its five steps pays the level that it had at the reset, as a simulator's would."""

    spec = jaxrl.EnvSpec(UNIT, UNIT, 5)

    def __init__(self):
        self.params = {"level": 1.0, "count": 1}

    def reset(self, key, params):
        return params["level"], jnp.zeros(1)

    def step(self, level, action, key, params):
        return level, jaxrl.TimeStep(jnp.zeros(1), level)


def stage(**settings):
    """Seven steps, which end within an episode."""
    agent = small("ddpg", hidden=(2,), warmup_steps=0, batch_size=2, replay_size=16)
    return jaxrl.make_train(agent, jaxrl.make_env(Level(), **settings), steps=7, log_every=7)


def test_a_stage_trains_on_its_own_traced_parameters_from_its_first_step():
    def curriculum(levels):
        first, _ = stage(level=1)(KEY)
        return jax.vmap(lambda level: stage(level=level)(state=first))(levels)

    states, metrics = jax.jit(curriculum)(jnp.array([1.0, 10.0]))
    stored = states.memory.storage
    assert stored.reward[:, :14, 0].tolist() == [[1] * 14, [1] * 7 + [10] * 7]
    # Only a change ends the episode under way.
    ends = [np.flatnonzero(flags).tolist() for flags in stored.truncated[..., 0]]
    assert ends == [[4, 9], [4, 6, 11]]
    assert metrics["episode_return"][:, 0].tolist() == [5, 50]


def test_a_stage_may_bring_in_randomisation_and_move_its_range():
    def curriculum(high):
        state = jax.tree.map(jnp.zeros_like, jax.eval_shape(stage(), KEY)[0])
        state, _ = stage(randomize={"level": (2, high)})(KEY, state)
        return stage(randomize={"level": (8, 9)})(state=state)[0].memory.storage.reward[:14, 0]

    rewards = jax.jit(curriculum)(3.0)
    assert np.floor(rewards).tolist() == [2] * 7 + [8] * 7


@pytest.mark.parametrize(
    ("task", "name"),
    [("Pendulum-v1", "gravity"), ("gymnax:Pendulum-v1", "g")],
)
def test_the_parameter_of_an_id_may_be_a_tracer(task, name):
    def value(given):
        params = jaxrl.make_env(task, **{name: given}).params
        return named_leaves(params)[name]

    assert jax.jit(value)(3.0) == 3


def test_a_traced_setting_of_an_id_that_is_no_parameter_is_refused():
    with pytest.raises(jaxrl.InputError, match="bits is fixed before compiling"):
        jax.eval_shape(lambda bits: jaxrl.make_env("BitFlip-v0", bits=bits).params, 4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("count", 1.5, "count must be a whole number, not a traced float"),
        ("level", np.ones(2), r"level takes 1 number\(s\), not 2"),
        ("randomize.level", 1.0, "randomize.level takes a range"),
        ("max_episode_steps", 3, "max_episode_steps is fixed before compiling"),
    ],
)
def test_a_tracer_that_does_not_fit_is_refused_by_name(name, value, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jax.eval_shape(lambda value: jaxrl.make_env(Level(), **{name: value}).params, value)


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


@pytest.mark.slow
def test_evaluation_episodes_that_blow_up_are_counted():
    env = Probe(lambda time: jnp.where(time == 2, jnp.nan, 0.0), lambda time, action: 1.0, limit=4)
    train = jaxrl.make_train(small("ppo"), env, steps=32, log_every=16, eval_every=32)
    _, metrics = jax.jit(train)(KEY)
    assert metrics["eval_dropped_episodes"].tolist() == [0, 32]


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
