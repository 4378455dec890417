import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import Box, Discrete, EnvSpec, InputError
from tests.probes import UNIT


def test_actions_map_to_uneven_bounds():
    spec = EnvSpec(UNIT, Box([2, -10], [4, 0]), 10)
    actions = spec.to_env_action(jnp.array([[0.0, 0.0], [-1.0, 1.0], [7.0, -7.0]]))
    np.testing.assert_array_equal(actions, [[3, -5], [2, 0], [4, -10]])


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (gymnasium.spaces.Discrete(3, start=-1), 0, -1),
        (gymnasium.spaces.MultiBinary((1, 2)), [1, 0], [[1, 0]]),
        (gymnasium.spaces.Box(0, 4, ()), [0.5], 3),
        (
            gymnasium.spaces.Box(0, 3, (2, 2), np.int64),
            [-0.75, -0.25, 0.25, 0.75],
            [[0, 1], [2, 3]],
        ),
    ],
)
def test_actions_of_any_shape_and_dtype_map_there_and_back(space, action, expected):
    spec = EnvSpec(UNIT, space)
    assert spec.to_env_action(jnp.array(action)).tolist() == expected
    assert spec.to_env_action(jnp.array([action])).tolist() == [expected]
    assert spec.from_env_action(np.array([expected])).tolist() == [action]


def test_bounds_beyond_32_bits_saturate():
    assert Box(0, np.iinfo(np.int64).max, (), np.int64).high == 2**31 - 1
    assert Box(0, np.finfo(float).max, (), float).high == np.inf


def test_equal_boxes_hash_alike():
    assert {Box(-1, 1, (2,)), Box([-1, -1], [1, 1])} == {Box(-1.0, np.ones(2))}
    assert Box(-1, 1, (2,)) != Box(-1, 2, (2,))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box(1, 0), "must not exceed"),
        (lambda: Box([0, 0], 1, (3,)), "fit its shape"),
        (lambda: Discrete(0), "between 1"),
        (lambda: EnvSpec(UNIT, Box(-np.inf, np.inf, (1,)), 5), "bounded"),
        (lambda: EnvSpec(3, UNIT, 5), "observation_space"),
        (lambda: EnvSpec(UNIT, {"arm": (UNIT, Box(0, np.inf, (1,)))}), "bounded"),
        (lambda: EnvSpec({"x": UNIT, "action_mask": UNIT}, UNIT), "needs discrete actions"),
        (lambda: EnvSpec({"x": UNIT, "action_mask": UNIT}, Discrete(3)), "needs 3 flags"),
        (lambda: EnvSpec({"privileged_state": UNIT}, UNIT), "no part that the actor may observe"),
        (lambda: EnvSpec(UNIT, UNIT, 0), "max_episode_steps"),
    ],
)
def test_impossible_spaces_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
