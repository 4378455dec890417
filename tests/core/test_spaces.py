import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import Box, Discrete, EnvSpec, InputError
from tests.probes import UNIT


def test_actions_map_to_uneven_bounds():
    spec = EnvSpec(UNIT, Box([2, -10], [4, 0]), 10)
    actions = spec.to_env_action(jnp.array([[0.0, 0.0], [-1.0, 1.0], [7.0, -7.0]]))
    np.testing.assert_array_equal(actions, [[3, -5], [2, 0], [4, -10]])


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
        (lambda: EnvSpec(Discrete(3), UNIT, 5), "observation_space"),
        (lambda: EnvSpec(UNIT, UNIT, 0), "max_episode_steps"),
    ],
)
def test_impossible_spaces_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
