import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.tasks.goal_task import GoalState
from tests.probes import KEY, gather, small


def walk(env, start, goal, actions):
    def step(state, action):
        return env.step(state, action, KEY, env.params)

    return jax.lax.scan(step, GoalState(np.asarray(start), np.asarray(goal)), np.asarray(actions))[
        1
    ]


def test_bits_flip_one_at_a_time_until_they_match():
    env = jaxrl.make_env("BitFlip-v0", bits=3)
    assert (env.spec.action_space, env.spec.max_episode_steps) == (jaxrl.Discrete(3), 3)
    steps = walk(env, np.int8([1, 0, 0]), np.int8([0, 0, 1]), [0, 2])
    assert steps.obs["achieved_goal"].tolist() == [[0, 0, 0], [0, 0, 1]]
    assert (steps.reward.tolist(), steps.terminated.tolist()) == ([-1, 0], [False, True])


def test_no_string_of_bits_starts_at_its_goal():
    env = jaxrl.make_env("BitFlip-v0", bits=2)
    state, _ = jax.vmap(env.reset, (0, None))(jax.random.split(KEY, 300), env.params)
    assert len(np.unique(np.concatenate(state, axis=1), axis=0)) == 12
    assert (state.world != state.goal).any(axis=1).all()


def test_the_point_moves_a_tenth_stays_in_its_square_and_goes_on_at_the_goal():
    actions = np.float32([[1, 0], [1, 0], [1, 1]])
    steps = walk(jaxrl.make_env("PointReach-v0"), np.float32([0.85, 0]), [1, 0.04], actions)
    np.testing.assert_allclose(steps.obs["achieved_goal"], [[0.95, 0], [1, 0], [1, 0.1]], atol=1e-6)
    assert steps.reward.tolist() == [-1, 0, -1]
    assert steps.info["is_success"].tolist() == [False, True, False]
    assert not steps.terminated.any()


@pytest.mark.parametrize(
    ("wall", "legs", "arrives"),
    [
        (False, [(1, 0)], True),
        (True, [(1, 0)], False),
        (True, [(1, -1)], False),
        (True, [(0, 1), (1, 0), (0, -1)], True),
    ],
)
def test_the_way_out_of_the_maze_is_at_the_top(wall, legs, arrives):
    env, actions = jaxrl.make_env("PointUMaze-v0", wall=wall), np.repeat(legs, 40, axis=0)
    steps = walk(env, np.zeros(2, np.float32), [4.0, 0.0], actions.astype(np.float32))
    assert steps.terminated.any() == arrives
    np.testing.assert_array_equal(steps.reward, steps.terminated)
    assert arrives or np.abs(steps.obs["achieved_goal"]).max() < 1.76


@pytest.mark.parametrize(("lanes", "arrives"), [(8, True), (7, False)])
def test_the_winding_maze_can_be_crossed_in_time_lane_by_lane(lanes, arrives):
    env = jaxrl.make_env("PointWindingMaze-v0")
    legs = [[((-1) ** i, 0)] * 48 + [(0, 2.5 / 0.4 / 7)] * 7 for i in range(lanes)]
    actions = np.concatenate([*legs, [(0, 1)] * 7 * (8 - lanes) + [(1, 0)]], dtype=np.float32)
    steps = walk(env, np.full(2, -9, np.float32), [-9.5, 8.5], actions)
    assert steps.terminated.any() == arrives
    assert len(actions) < env.spec.max_episode_steps
    upwards = walk(env, np.full(2, -9, np.float32), [9.0, 9.0], np.tile(np.float32([0, 1]), (9, 1)))
    assert upwards.obs["achieved_goal"][:, 1].max() < -7.5


def test_a_random_walk_reaches_under_a_twentieth_of_the_winding_mazes_goals():
    env = jaxrl.make_env("PointWindingMaze-v0")
    steps = gather(small("ppo"), env, 1000, 500)[1]
    is_reached = np.asarray(steps.terminated).any(axis=0)
    assert 0 < is_reached.mean() < 0.05


@pytest.mark.parametrize("env_id", ["BitFlip-v0", "PointReach-v0", "PointUMaze-v0"])
def test_the_picture_shows_the_goal(env_id):
    env = jaxrl.make_env(env_id)
    first, other = (jax.device_get(env.reset(key, env.params)[0]) for key in jax.random.split(KEY))
    pictures = [env.render(first._replace(goal=x.goal), env.params) for x in (first, other)]
    assert (pictures[0] != pictures[1]).any()


@pytest.mark.slow
def test_the_reachers_achieved_goal_is_its_tip():
    env = jaxrl.make_env("brax:goal_reacher", backend="spring")
    obs = jax.device_get(gather(small("td3"), env, 16, 5)[1].next_obs)
    first, second = np.moveaxis(
        obs["observation"][..., :2] + 1j * obs["observation"][..., 2:4], -1, 0
    )
    tip = 0.1 * first + 0.11 * first * second
    np.testing.assert_allclose(obs["achieved_goal"], np.stack([tip.real, tip.imag], -1), atol=5e-3)
    assert np.linalg.norm(obs["desired_goal"], axis=-1).max() <= 0.2


@pytest.mark.slow
def test_the_ant_fits_the_loop_with_every_add_on():
    agent = jaxrl.with_goalgan(jaxrl.with_her(small("td3")))
    train = jaxrl.make_train(agent, jaxrl.make_env("brax:goal_ant", backend="spring"), steps=64)
    state, metrics = jax.eval_shape(train, KEY)
    assert state.collector.episodes.obs["achieved_goal"].shape == (1, 2)
    assert {"success_rate", "good_goals"} <= metrics.keys()
