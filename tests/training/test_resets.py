"""Resets in blocks, and the reset cache: how much is drawn, and that no start is used twice."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.runs.storage import checkpoint
from jaxrl.training.collect import Collector
from jaxrl.training.loop import Loop
from jaxrl.training.trainer import Trainer
from tests.probes import KEY, UNIT, placed, small
from tests.runs.tools import StopHereError, assert_same_run, resume, stop_at, train


class Lottery(jaxrl.Environment):
    """Observes its two drawn numbers, `params`, its goal and its time. It ends at random."""

    params = 0.0

    def __init__(self, chance, *, settles=True, drawn=None):
        self.spec = jaxrl.EnvSpec(jaxrl.Box(-np.inf, np.inf, (5,)), UNIT, 1000)
        self.chance, self.settles, self.drawn = chance, settles, drawn

    def reset(self, key, params):
        ticket = jax.random.uniform(key, (2,))
        if self.settles:
            ticket = jax.lax.fori_loop(0, 2, lambda _, x: 2 * x, ticket)
        if self.drawn is not None:
            jax.debug.callback(self.drawn.append, ticket)
        obs = jnp.r_[ticket, params, 0.0, 0.0]
        return {"obs": obs, "key": key, "fresh": True}, obs

    def set_goal(self, state, goal, params):
        obs = state["obs"].at[3].set(goal)
        return state | {"obs": obs}, obs

    def step(self, state, action, key, params):
        obs = state["obs"].at[4].add(1)
        ends = jax.random.bernoulli(key, self.chance)
        return state | {"obs": obs, "fresh": False}, jaxrl.TimeStep(obs, action[0], ends)


@pytest.mark.parametrize("chance", [0.0, 0.02, 0.5, 1.0])
def test_blocks_give_each_ended_copy_the_start_goal_and_parameters_of_its_row(chance):
    envs, rows = jaxrl.VectorEnv(Lottery(chance), 203), jnp.arange(203.0)

    @jax.jit
    @jax.vmap
    def run(key):
        before = envs.reset(jax.random.fold_in(key, 1))
        after, step, _ = envs.step(before, jnp.zeros((203, 1)), key, rows, -rows, reset_key=key)
        return after.obs, step, envs.reset(key, rows, -rows).obs

    obs, step, fresh = run(jax.random.split(KEY))
    assert step.terminated.mean() == pytest.approx(chance, abs=0.06)
    np.testing.assert_array_equal(obs, np.where(step.terminated[..., None], fresh, step.next_obs))


def test_a_step_of_many_copies_has_a_gradient():
    envs = jaxrl.VectorEnv(Lottery(0.5, settles=False), 200)

    def total(params):
        after, step, _ = envs.step(envs.reset(KEY), jnp.zeros((200, 1)), KEY, params)
        return after.obs.sum(), step.terminated

    gradient, ended = jax.jit(jax.grad(total, has_aux=True))(jnp.zeros(200))
    np.testing.assert_array_equal(gradient, ended)


@pytest.mark.parametrize(("settles", "most_per_end"), [(True, 2.5), (False, 15)])
def test_resets_are_in_proportion_to_the_episodes_that_end(settles, most_per_end):
    """Resetting all whenever one ends would take a hundred for each."""
    drawn = []
    env = Lottery(0.01, settles=settles, drawn=drawn)
    agent, collector = small("ppo", update_every=200), Collector(env, 256)

    @jax.jit
    def run():
        state = agent.init(KEY, env.spec)
        return collector.collect(agent, state, collector.init(agent, state, KEY), KEY)[1]

    ends = int(run().terminated.sum())
    jax.effects_barrier()
    assert 400 < ends <= len(drawn) - 256 < most_per_end * ends


def starts(rollout):
    """`[time, env]` tickets of the episodes that begin, and zeros elsewhere."""
    return np.where(rollout.obs[..., 4:] == 0, rollout.obs[..., :2], 0)


@pytest.mark.slow
@pytest.mark.parametrize("num_envs", [12, 160])
def test_spares_are_used_once_and_whatever_the_devices_or_seeds_beside(num_envs):
    agent = small("ppo", update_every=40, batch_size=40 * num_envs, epochs=1)

    def collect(seeds, devices):
        trainer = Trainer(*placed(agent, Loop(agent, Lottery(0.3), num_envs), seeds, devices), 1)
        trainer.compile(with_init=True, meanwhile=lambda: None)
        states, _ = trainer.run_chunk(trainer.init(), trainer.empty_sums, 2, contextlib.nullcontext)
        assert states.collector.cached_starts is not None
        return starts(jax.device_get(states.memory))

    found = collect(2, 1)
    tickets = found[found.any(axis=-1)]
    assert len(np.unique(tickets, axis=0)) == len(tickets) > 20 * num_envs
    np.testing.assert_array_equal(collect(1, 2)[0], found[0])


@pytest.mark.slow
def test_spares_of_another_key_or_other_parameters_are_not_used():
    agent = small("ppo", update_every=3, batch_size=36)
    run = jax.jit(jaxrl.make_train(agent, Lottery(1.0), steps=36, num_envs=12))
    state, _ = run(KEY)
    assert state.collector.cached_starts.ready.min() == 1
    same, other = run(KEY, state)[0].memory, run(jax.random.key(1), state)[0].memory
    assert (starts(same)[1:] != starts(other)[1:]).all()
    heavier = jaxrl.make_env(Lottery(1.0), params=1.0)
    later, _ = jax.jit(jaxrl.make_train(agent, heavier, steps=36, num_envs=12))(KEY, state)
    np.testing.assert_array_equal(later.memory.obs[:, :, 2], 1)


@pytest.mark.slow
def test_a_resume_is_exact_though_checkpoints_hold_no_spares(tmp_path):
    agent, env = small("ppo", update_every=4, batch_size=48), Lottery(0.3)
    settings = {"steps": 480, "num_envs": 12, "log_every": 48, "eval_every": 0}
    whole = train(agent, env, out=tmp_path / "whole", **settings).path
    with pytest.raises(StopHereError):
        train(agent, env, out=tmp_path / "cut", callback=stop_at(240), **settings)
    stored = checkpoint.Checkpoint(tmp_path / "cut" / "checkpoints" / "240")
    assert not stored.has("state.collector.cached_starts")
    resume(tmp_path / "cut", env=env)
    assert_same_run(tmp_path / "cut", whole)


@pytest.mark.slow
def test_a_checkpoint_from_before_spares_goes_on(tmp_path, monkeypatch):
    agent, env = small("ppo", update_every=4, batch_size=48), Lottery(0.3)
    with monkeypatch.context() as patch:
        patch.setattr("jaxrl.training.collect.initial_cache", lambda *_: None)
        train(agent, env, out=tmp_path, steps=96, num_envs=12, eval_every=0)
    assert checkpoint.Checkpoint(tmp_path / "checkpoints" / "96").predates(
        "state.collector.restarts"
    )
    assert resume(tmp_path, env=env, steps=192).summary["steps"] == 192
