"""Signals add up over repeats and whole episodes, and reach the agents that read them."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.probes import KEY, UNIT, fit, small
from tests.runs.tools import resume, train


def info_of(time):
    return {
        "reward": {"time": time},
        "reward_alive": 0.5,
        "height": time,
        "cost": {"heat": 2 * time},
    }


class Compiled(jaxrl.Environment):
    spec = jaxrl.EnvSpec(UNIT, UNIT, 100)
    signal_names = ("cost/heat",)

    def reset(self, key, params):
        return 0, 0.0

    def step(self, time, action, key, params):
        return time + 1, jaxrl.TimeStep(0.0, 1.0, time == 4, info=info_of(time + 1))


class InPython(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    signal_names = ("cost/heat",)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), 1.0, self.time == 5, False, info_of(self.time)


@pytest.mark.parametrize("repeat", [1, 2])
@pytest.mark.parametrize("env", [Compiled, InPython])
def test_in_training_and_in_evaluation(env, repeat, tmp_path):
    agent = small("ppo", update_every=4, batch_size=8)
    settings = {"env.action_repeat": repeat, "num_envs": 2, "log_every": 8, "eval_every": 0}
    train(agent, env, steps=24, out=tmp_path, **settings)
    run = resume(tmp_path, env=env, steps=48)
    for name, wanted in {"reward/time": 15, "reward_alive": 2.5, "cost/heat": 30}.items():
        has_ended = run.metrics["episodes"] > 0
        assert run.metrics[f"episode_sum/{name}"][has_ended].tolist() == [wanted] * has_ended.sum()
        assert run.summary[f"eval_sum/{name}"] == run.score()[f"eval_sum/{name}"] == [wanted]
    assert has_ended.sum() >= 3
    assert "episode_sum/height" not in run.metrics


def test_an_episode_that_a_checkpoint_has_no_sums_for_does_not_count(tmp_path):
    class Silent(Compiled):
        def step(self, *arguments):
            state, outcome = super().step(*arguments)
            return state, outcome._replace(info={})

    agent = small("ppo", update_every=4, batch_size=8)
    train(agent, Silent, steps=8, num_envs=2, log_every=8, eval_every=0, out=tmp_path)
    metrics = resume(tmp_path, env=Compiled, steps=24).metrics
    assert metrics["episodes"].tolist() == [[0, 2, 2]]
    np.testing.assert_array_equal(metrics["episode_sum/reward/time"], [[np.nan, np.nan, 15]])


class Reader(jaxrl.AddOn):
    name = "reader"
    reads_signals = ("cost/heat", "reward/time")

    def update(self, state, batch, key, *, step=None):
        state, metrics = super().update(state, batch, key, step=step)
        heat, time = batch.signals["cost/heat"], batch.signals["reward/time"]
        return state, metrics | {"hottest": heat.max(), "misfit": jnp.abs(heat - 2 * time).max()}


def vector():
    return gymnasium.vector.SyncVectorEnv([InPython] * 2)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "hottest"),
    [
        ("ppo", Compiled, {"env.action_repeat": 2}, 6 + 8),
        ("ppo", InPython, {"env.action_repeat": 2}, 6 + 8),
        ("ddpg", vector, {"n_step": 2, "gamma": 0.5}, 8 + 10 / 2),
        ("ddpg+per", Compiled, {"n_step": 2, "gamma": 0.5}, 8 + 10 / 2),
    ],
)
def test_an_update_gets_the_signals_that_it_reads(algorithm, env, settings, hottest, tmp_path):
    agent = small(algorithm.removesuffix("+per"), batch_size=32 if algorithm == "ppo" else 256)
    agent = Reader.join(jaxrl.with_per(agent) if "+" in algorithm else agent)
    train(agent, env, steps=64, num_envs=2, eval_every=0, out=tmp_path, **settings)
    metrics = resume(tmp_path, agent=agent, env=env, steps=96).metrics
    assert (metrics["hottest"][0, -1], metrics["misfit"][0, -1]) == (hottest, 0)


def test_an_agent_that_reads_none_stores_none():
    state, _ = fit(small("ddpg"), Compiled(), steps=64)
    assert type(state.memory.storage) is jaxrl.Transition
    assert state.memory.storage.signals == {}


def test_signals_survive_jax_and_replace_and_leave_the_fields_alone():
    x = jnp.ones(2)
    batch = jaxrl.Batch(x, x, x, x, x).with_signals({"cost": 3 * x})
    batch = jax.jit(lambda batch: jax.tree.map(jnp.negative, batch._replace(reward=2 * x)))(batch)
    _, _, reward, _, _ = batch
    assert (reward.tolist(), batch.signals["cost"].tolist()) == ([-2, -2], [-3, -3])
    assert isinstance(batch, jaxrl.Batch)
    assert batch.with_signals({"other": x}).signals.keys() == {"other"}


def test_a_repeat_counts_flags_and_keeps_a_signal_that_its_last_step_leaves_out():
    class Sparse(InPython):
        signal_names = ("cost/heat", "is_near")

        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, (info if self.time == 1 else {}) | {"is_near": np.True_}

    with jaxrl.make_env(Sparse, action_repeat=3).open(1) as copies:
        copies.reset([0])
        info = copies.step(np.zeros((1, 1)), None).info
    assert {name: x.item() for name, x in info.items()} == {
        "cost/heat": 2,
        "reward/time": 1,
        "reward_alive": 0.5,
        "is_near": 3,
    }


def test_a_vector_wrapper_declares_signals():
    class Declaring(gymnasium.vector.VectorWrapper):
        signal_names = ("height",)

    env = gymnasium.vector.VectorWrapper(Declaring(vector()))
    assert jaxrl.make_env(env).signal_names == ("height",)


@pytest.mark.parametrize(
    ("reads", "declared", "message"),
    [
        (("height",), (), "add it to the environment's signal_names"),
        (("speed",), ("speed",), "signal in the environment's info 'speed'"),
        ("height", ("height",), "reads_signals must be a tuple"),
        ((), "height", "signal_names must be a tuple"),
    ],
)
def test_a_signal_that_is_not_there_is_refused(reads, declared, message):
    agent = type("Agent", (jaxrl.DDPG,), {"reads_signals": reads})(warmup_steps=1)
    env = Compiled()
    env.signal_names = declared
    with pytest.raises(jaxrl.InputError, match=message):
        jax.eval_shape(jaxrl.make_train(agent, env, steps=8), KEY)
