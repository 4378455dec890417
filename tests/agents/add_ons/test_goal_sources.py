import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl.agents.add_ons.curriculum import Archive, Round
from jaxrl.agents.add_ons.goal_gan import discriminator_loss, generator_loss, inverse_density
from tests.probes import KEY, flat, gather, small

MAZE = jaxrl.make_env("PointUMaze-v0", max_episode_steps=1)
SIZES = {"gan_generator_hidden": (32,), "gan_discriminator_hidden": (32, 32)}


def goals_played(agent):
    return np.asarray(gather(agent, MAZE, 50, 10)[1].obs["desired_goal"]).reshape(-1, 2)


def test_every_episode_draws_one_of_the_given_goals():
    played = goals_played(jaxrl.with_goals(small("td3"), [[1, 2], [-3, 4]]))
    goals, counts = np.unique(played, axis=0, return_counts=True)
    assert goals.tolist() == [[-3, 4], [1, 2]]
    assert counts.min() > 200


@pytest.mark.slow
@pytest.mark.parametrize("with_source", [jaxrl.with_goals, jaxrl.with_goalgan])
def test_without_a_list_and_in_a_curriculums_first_round_goals_are_uniform(with_source):
    played = goals_played(with_source(small("td3")))
    assert len(np.unique(played, axis=0)) == 500
    assert stats.kstest(played.ravel(), stats.uniform(-5, 10).cdf).statistic < 0.06


def test_the_gans_losses():
    good, bad, fake = jnp.array([[0.5, 0.5], [0.5, -1.0], [0.0, 1.0]])
    assert discriminator_loss(good, bad, fake, 0.5) == 0.25 + 0.5 * 2.25 / 2 + 2.5
    assert generator_loss(fake) == 0.5


def test_a_crowd_of_good_goals_weighs_as_much_as_a_lone_one():
    goals, is_good = jnp.array([[0.0], [0.1], [0.2], [5]]), jnp.array([1, 1, 0, 1], bool)
    assert inverse_density(goals, is_good, 0.5).tolist() == [0.5, 0.5, 0, 1]


def test_the_archive_keeps_its_goals_apart_and_drops_the_oldest():
    archive = Archive(jnp.zeros((3, 1)), jnp.int32(0))
    assert archive.draw(KEY, jnp.ones((2, 1))).tolist() == [[1], [1]]
    goals, is_wanted = jnp.array([[0.25], [0.5], [1], [9]]), jnp.array([1, 1, 1, 0], bool)
    archive = archive.extended(goals, is_wanted, 0.5)
    assert set(archive.draw(KEY, jnp.zeros((50, 1))).ravel().tolist()) == {0.25, 1}
    archive = archive.extended(jnp.array([[2.0], [3.0]]), jnp.ones(2, bool), 0.5)
    assert archive.goals.tolist() == [[3], [1], [2]]
    newest = archive.draw(KEY, jnp.zeros((4000, 1))) == 3
    assert newest.mean() == pytest.approx((1 / 3) ** 0.5, abs=0.03)


def last_steps(goals, success, achieved=None):
    """The last steps of `[time, goal]` episodes."""
    goals, yes = np.broadcast_to(goals, (*success.shape, 2)), np.ones(success.shape, bool)
    achieved = goals if achieved is None else np.broadcast_to(achieved, goals.shape)
    obs = {"observation": achieved, "achieved_goal": achieved, "desired_goal": goals}
    return jaxrl.Transition(obs, goals, 1.0 * success, obs, success, ~success, yes, success=success)


@pytest.fixture(scope="module")
def curriculum():
    """A round is ten episodes for each of 64 goals."""
    settings = {"new_goals": 60, "old_goals": 4, "goals_every": 640, "goal_noise": 0, **SIZES}
    agent = jaxrl.with_goalgan(small("td3"), gan_steps=600, gan_learning_rate=1e-3, **settings)
    return agent, agent.init(KEY, MAZE.spec), jax.jit(agent.observe)


def after_a_round(curriculum, successes_at, is_archived=lambda x, y: x < 0):
    """In the second round, on a grid of goals."""
    agent, state, observe = curriculum
    goals = np.stack(np.meshgrid(*[np.arange(-3.5, 4, dtype=np.float32)] * 2), -1).reshape(-1, 2)
    own = state.add_ons["goalgan"].replace(goals=goals, round=Round(jnp.int32(1), jnp.int32(0)))
    own = own.replace(archive=own.archive.extended(goals, is_archived(*goals.T), 0.5))
    success = np.arange(10)[:, None] < successes_at(*goals.T)
    state = observe(state.with_add_on("goalgan", own), last_steps(goals, success))
    return state.add_ons["goalgan"], np.asarray(agent.current_goals(state))


@pytest.mark.slow
def test_the_generator_first_learns_where_the_agent_has_been(curriculum):
    agent, state, observe = curriculum
    visited = np.random.default_rng(0).normal((3, -2), 0.3, (10, 64, 2)).astype(np.float32)
    state = observe(state, last_steps(np.zeros(2, np.float32), np.zeros((10, 64), bool), visited))
    distances = np.linalg.norm(agent.current_goals(state) - np.array([[3, -2]]), axis=1)
    assert np.median(distances) < 1


@pytest.mark.slow
def test_the_next_goals_lie_where_success_was_middling(curriculum):
    """Easy on the left, middling at the top right, and never reached at the bottom right."""
    own, goals = after_a_round(curriculum, lambda x, y: np.where(x < 0, 10, 4 * (y > 0)))
    assert own.good_share == 0.25
    assert (goals[:60] > 0).all(axis=1).mean() > 0.8
    assert own.archive.count == 48
    assert not ((goals[60:, 0] > 0) & (goals[60:, 1] < 0)).any()
    assert (own.round.number, own.round.steps, own.tries.sum()) == (2, 0, 0)


@pytest.mark.slow
def test_a_goal_that_is_reached_for_the_first_time_is_good_too(curriculum):
    own, goals = after_a_round(curriculum, lambda x, y: 10 * (x < 2))
    assert own.good_share == 0.25
    assert (abs(goals[:60, 0] - 1) < 1.5).mean() > 0.8


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_the_generator_follows_a_growing_ring_all_around():
    sizes = dict.fromkeys(SIZES, (64, 64))
    agent = jaxrl.with_goalgan(small("td3"), goals_every=3000, **sizes)
    state, observe = agent.init(KEY, MAZE.spec), jax.jit(agent.observe)
    visited = np.random.default_rng(0).normal(0, 0.5, (10, 300, 2)).astype(np.float32)
    state = observe(state, last_steps(np.zeros(2, np.float32), np.zeros((10, 300), bool), visited))
    for radius in np.arange(0.7, 4.1, 0.2):
        goals = np.asarray(agent.current_goals(state))
        beyond = np.linalg.norm(goals, axis=1) - radius
        successes = np.select([beyond < -0.5, beyond < 0.5], [10, 5])
        state = observe(state, last_steps(goals, np.arange(10)[:, None] < successes))
    on_ring = goals[:200][abs(beyond[:200]) < 0.5]
    sectors, _ = np.histogram(np.arctan2(*on_ring.T), 8, (-np.pi, np.pi))
    # A quarter of uniform goals would lie on it.
    assert len(on_ring) > 90
    assert sectors.min() > 0


@pytest.mark.slow
def test_without_a_good_goal_the_gan_is_left_alone(curriculum):
    own, _ = after_a_round(curriculum, lambda x, y: np.where(x < 0, 7, 1))
    assert own.good_share == 0
    before = curriculum[1].add_ons["goalgan"]
    np.testing.assert_array_equal(flat(own.generator), flat(before.generator))


@pytest.mark.slow
def test_only_ended_episodes_for_this_rounds_goals_count(curriculum):
    _, state, observe = curriculum
    own = state.add_ons["goalgan"].replace(round=Round(jnp.int32(1), jnp.int32(0)))
    goals = np.array([own.goals[0], own.goals[0], own.goals[0], own.goals[1], [4.5, 4.5]], "f")
    steps = last_steps(goals, np.array([[1, 0, 0, 0, 1]], bool))
    steps.truncated[0, 2] = False
    own = observe(state.with_add_on("goalgan", own), steps).add_ons["goalgan"]
    assert own.tries.tolist() == [2, 1] + [0] * 62
    assert own.successes.tolist() == [1] + [0] * 63
