"""What the pages on wrappers, families, agents' parts and populations show and claim."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.docs.pages import blocks, run_blocks, run_python
from tests.probes import KEY, gather, small

pytestmark = pytest.mark.usefixtures("own_families")
DELAY, FAMILY = blocks("docs/wrappers.md", "python")


def test_the_examples_are_short():
    (redq,) = blocks("docs/parts.md", "python")
    assert len(FAMILY.splitlines()) <= 40
    assert len(redq.splitlines()) <= 30


@pytest.mark.slow
def test_a_delay_keeps_the_kernel_the_video_the_draws_and_the_nominal_evaluation():
    names = run_blocks([DELAY])
    run, robot, delay = names["run"], names["robot"], names["Delay"]
    assert (run.summary["physics"], run.summary["eval_model"]) == ("kernel", "nominal")
    assert Path("delayed.gif").read_bytes().startswith(b"GIF")
    nominal = delay(jaxrl.make_env(robot, randomize=False), 2)
    np.testing.assert_array_equal(run.evaluate(4), run.evaluate(4, env=nominal))

    envs = jaxrl.VectorEnv(delay(robot, 2), 4)
    episodes = envs.reset(KEY)
    assert len(set(episodes.state[0].values["body_density"].tolist())) == 4
    step = jax.jit(envs.step)
    pushed = idle = episodes
    are_same = []
    for _ in range(3):
        pushed, *_ = step(pushed, jnp.ones((4, 1)), KEY)
        idle, *_ = step(idle, jnp.zeros((4, 1)), KEY)
        are_same.append(np.array_equal(pushed.obs, idle.obs))
    assert are_same == [True, True, False]


@pytest.mark.slow
def test_the_family_trains_opens_and_plays_legal_moves():
    names = run_blocks(["import jaxrl", FAMILY])
    opened = jaxrl.load("runs/2048")
    assert opened.config["env"] == "pgx:2048"
    np.testing.assert_array_equal(opened.evaluate(2), names["game"].evaluate(2))
    _, played, _ = gather(small("ppo"), jaxrl.make_env(sys.modules["pgx"].make("2048")), 4, 32)
    # An illegal move costs 1 and ends the game.
    assert played.reward.min() == 0
    assert played.reward.max() >= 4
    for name in names["PgxFamily"]().names():
        jax.eval_shape(jaxrl.VectorEnv(f"pgx:{name}", 2).reset, KEY)


@pytest.mark.slow
def test_redq_trains_on_the_minimum_of_two_random_critics():
    names = run_python("docs/parts.md")
    assert np.isfinite(names["run"].metrics["critic_loss"][0, -1])
    agent = names["agent"].replace(tune_temperature=False, temperature=1e-9)
    state = agent.init(KEY, jaxrl.make_env("Pendulum-v1").spec)
    # Critic i has the value i everywhere.
    targets = jax.tree.map(jnp.zeros_like, state.critic_target)
    for index, params in enumerate(targets):
        params["Dense_2"]["bias"] += index
    state = state.replace(critic_target=targets)
    obs = jnp.zeros((1, 3))
    batch = jaxrl.Batch(obs, jnp.zeros((1, 1)), jnp.zeros(1), jnp.ones(1), obs)
    found = jax.jit(jax.vmap(lambda key: agent.td_target(state, batch, key)))(
        jax.random.split(KEY, 4000)
    )
    # The lower of two distinct numbers from 0 to 9 has the mean 8 / 3.
    assert found.mean() == pytest.approx(8 / 3, abs=0.15)
    assert found.max() == pytest.approx(8)


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_the_population_drops_its_low_rates_and_learns():
    names = run_python("docs/population.md")
    assert names["rates"].min() > 100 * names["first_rates"].min()
    assert names["scores"].mean() > 300
