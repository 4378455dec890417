"""The particle worlds, step for step beside `mpe2`'s."""

import importlib

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.core.spaces import as_space
from jaxrl.envs.tasks.particles.physics import World
from jaxrl.envs.tasks.particles.tasks import Conversation
from tests.probes import KEY

TWINS = {
    "Spread-v0": "simple_spread_v4",
    "Tag-v0": "simple_tag_v4",
    "SpeakerListener-v0": "simple_speaker_listener_v4",
}


def state_of(theirs):
    world = theirs.unwrapped.world
    movers = [agent.state for agent in world.agents if agent.movable]
    parts = [x.p_pos for x in movers], [x.p_vel for x in movers]
    landmarks = np.reshape([landmark.state.p_pos for landmark in world.landmarks], (-1, 2))
    state = World(*(np.array(part, np.float32) for part in (*parts, landmarks)))
    if len(movers) == len(world.agents):
        return state
    speaker = world.agents[0]
    goal = np.int32(world.landmarks.index(speaker.goal_b))
    return Conversation(state, goal, speaker.state.c.astype(np.float32))


def assert_close(ours, theirs, atol):
    assert ours.keys() == theirs.keys()
    for agent in theirs:
        np.testing.assert_allclose(ours[agent], theirs[agent], atol=atol, rtol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        *((env_id, {}) for env_id in TWINS),
        ("Spread-v0", {"num_agents": 6, "local_ratio": 0.2}),
        ("Tag-v0", {"num_adversaries": 5, "num_good": 3, "num_obstacles": 0}),
    ],
)
def test_whole_episodes_match(env_id, settings, continuous):
    settings = settings | {"continuous_actions": continuous}
    ours = jaxrl.make_env(env_id, **settings)
    renamed = {key.replace("num_agents", "N"): value for key, value in settings.items()}
    theirs = importlib.import_module(f"mpe2.{TWINS[env_id]}").parallel_env(**renamed)
    assert list(ours.spec.agents) == theirs.possible_agents
    for index, agent in enumerate(ours.spec.agents):
        assert ours.spec.agent_spec(agent).observation_space == as_space(
            theirs.observation_space(agent)
        )
        assert ours.spec.agent_spec(agent).action_space == as_space(theirs.action_space(agent))
        theirs.action_space(agent).seed(index)

    step, contacts, farthest = jax.jit(ours.step), 0, 0
    for seed in range(24):
        theirs.reset(seed=seed)
        state, length = state_of(theirs), 0
        while theirs.agents:
            # Held for a while, so that the agents get far, fast, and into each other.
            if length % 8 == 0:
                action = {agent: theirs.action_space(agent).sample() for agent in theirs.agents}
            obs, reward, *_ = theirs.step(action)
            state, outcome = step(state, action, KEY, ours.params)
            outcome = jax.device_get(outcome)
            assert_close(outcome.obs, obs, 2e-3)
            is_shared = not isinstance(outcome.reward, dict)
            assert_close(
                dict.fromkeys(obs, outcome.reward) if is_shared else outcome.reward, reward, 2e-3
            )
            contacts += outcome.info.get("catches", outcome.info.get("collisions", 1))
            farthest, length = (
                max(farthest, np.abs(jax.tree.leaves(state)[0][-1]).max()),
                length + 1,
            )
        assert length == ours.spec.max_episode_steps
    assert contacts > 0
    assert farthest > 1.1


@pytest.mark.parametrize("env_id", TWINS)
def test_starts_fill_their_squares_and_are_drawn(env_id):
    env = jaxrl.make_env(env_id)
    states, _ = jax.jit(jax.vmap(env.reset, (0, None)))(jax.random.split(KEY, 2000), env.params)
    world = getattr(states, "world", states)
    reaches = [np.abs(world.positions).max(), np.abs(world.landmarks).max()]
    np.testing.assert_allclose(reaches, [1, 0.9 if env_id == "Tag-v0" else 1], atol=0.01)
    assert not world.velocities.any()
    first, second = (
        env.render(jax.tree.map(lambda leaf, row=row: np.asarray(leaf)[row], states), env.params)
        for row in (0, 1)
    )
    assert (first.shape, first.dtype) == ((320, 320, 3), np.uint8)
    assert (first != second).any()


def test_agents_at_one_place_stay_finite():
    env = jaxrl.make_env("Spread-v0")
    world = World(*np.zeros((3, 3, 2), np.float32))
    world, outcome = env.step(world, dict.fromkeys(env.spec.agents, 0), KEY, env.params)
    assert not world.velocities.any()
    assert outcome.reward["agent_0"] == -1


def test_the_listener_succeeds_where_the_goal_is_nearest():
    env, rest = jaxrl.make_env("SpeakerListener-v0"), np.zeros((1, 2), np.float32)
    world = World(rest, rest, np.array([[1, 0], [0, 0.5], [-1, 0]], np.float32))
    action = dict.fromkeys(env.spec.agents, 0)
    outcomes = [
        env.step(Conversation(world, x, None), action, KEY, env.params)[1] for x in range(3)
    ]
    assert [bool(outcome.info["is_success"]) for outcome in outcomes] == [False, True, False]
