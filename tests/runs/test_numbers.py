"""Scales, sums and scores stay right at the start of a run, late in it, and beside a NaN."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.ops.statistics import RunningMoments
from jaxrl.training.metrics import Mean, UpdateMean
from tests.probes import KEY, UNIT, Probe, fit, flat, gather, small


def paying(scale):
    return Probe(
        lambda time: time / 8, lambda time, action: scale * (1 + time + action[0]), limit=8
    )


@pytest.mark.slow
@pytest.mark.parametrize("has_returns", [True, False])
@pytest.mark.parametrize("after_zeros", [False, True])
def test_ppos_first_rewards_are_scaled_in_ones_own_loop(has_returns, after_zeros):
    agent = small("ppo", normalize_reward=True)
    _, rollout, _ = gather(agent, paying(1.0), 1, 16)
    state = agent.init(KEY, paying(1.0).spec)
    if after_zeros:
        state = agent.observe(state, rollout._replace(running_return=0 * rollout.reward))

    def critic_loss(scale):
        returns = scale * rollout.running_return if has_returns else None
        scaled = rollout._replace(reward=scale * rollout.reward, running_return=returns)
        return update(state, scaled, KEY)[1]["critic_loss"].item()

    update = jax.jit(agent.update)
    assert critic_loss(100.0) == pytest.approx(critic_loss(0.01), rel=1e-3)
    assert critic_loss(100.0) < 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        jaxrl.with_icm(small("ppo", normalize_reward=True), icm_hidden=4),
        small("ddpg", normalize_reward=True, warmup_steps=0, update_every=16),
    ],
    ids=["ppo+icm", "ddpg"],
)
def test_the_first_update_does_not_depend_on_the_unit_of_rewards(agent):
    losses = [fit(agent, paying(scale), 16)[1]["critic_loss"].item() for scale in (0.01, 100.0)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("kind", [Mean, UpdateMean])
def test_a_logged_mean_of_millions_of_values_is_right(kind, full_compiler):
    def add(_, mean):
        return mean.merge(kind.of(0.1, True))

    mean = jax.lax.fori_loop(0, 4_000_000, add, kind.of(0.1, True))
    assert mean.value() == pytest.approx(0.1, rel=1e-6)


def test_running_moments_follow_their_data_after_millions_of_rows(full_compiler):
    """4M rows of 99 and 101, and then as many of 100 and 104, one at a time."""
    rows = 4_000_000

    def add(row, moments):
        value = jnp.where(row < rows, 99 + 2 * (row % 2), 100 + 4 * (row % 2))
        return moments.update(value[None], jnp.ones(1, bool))

    moments = jax.lax.fori_loop(0, 2 * rows, add, RunningMoments.create(()))
    assert moments.mean == pytest.approx(101, abs=1e-4)
    assert moments.variance == pytest.approx(np.var([99, 101, 100, 104]), rel=1e-4)


def test_a_small_variance_is_not_rounded_away_by_the_initial_one():
    moments = RunningMoments.create(()).update(jnp.array([0, 2e-5]), jnp.ones(2, bool))
    assert moments.variance == pytest.approx(1e-10, rel=1e-4, abs=0)


class Glitch(jaxrl.Environment):
    """Pays -1 on each of 10 steps, but a share of them observe NaN."""

    spec = jaxrl.EnvSpec(UNIT, UNIT, 10)

    def __init__(self, chance):
        self.params = {"chance": chance}

    def reset(self, key, params):
        return 0, jnp.zeros(1)

    def step(self, state, action, key, params):
        obs = jnp.where(jax.random.uniform(key, (1,)) < params["chance"], jnp.nan, 0)
        return state, jaxrl.TimeStep(obs, -1.0)


@pytest.mark.slow
def test_a_sweep_without_a_score_has_no_winner(tmp_path):
    settings = {"steps": 16, "eval_episodes": 2, "progress": False, "out": tmp_path}
    sweep = jaxrl.sweep(small("ppo"), Glitch(1.0), grid={"gamma": [0.5, 0.9]}, **settings)
    with pytest.raises(jaxrl.InputError, match="no trial has a score"):
        _ = sweep.best_config
    assert not (tmp_path / "best.json").exists()
    assert np.isfinite(flat(sweep.run(trial=1).agent_state)).all()


IN_64_BITS = """
import jax
jax.config.update("jax_enable_x64", True)
import jaxrl
from tests.probes import small
from tests.runs.tools import train

limit = {"env.max_episode_steps": 5}
print(train(small("ppo"), "gym:CartPole-v1", steps=16, **limit).summary["eval_length"])
curriculum = jaxrl.with_goalgan(small("ppo"), goals_every=16, gan_steps=1)
for agent, env in (curriculum, "PointUMaze-v0"), (small("ppo"), "playground:CartpoleBalance"):
    _, metrics = jax.eval_shape(jaxrl.make_train(agent, env, steps=16), jax.random.key(0))
    print(metrics["episode_return"].dtype)
"""


@pytest.mark.slow
def test_64_bit_mode_works_with_gymnasium_playground_and_the_curriculum():
    done = subprocess.run([sys.executable, "-c", IN_64_BITS], capture_output=True, text=True)
    assert done.stdout.split() == ["[5.0]", "float32", "float32"], done.stderr
