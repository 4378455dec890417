"""The mapping between flat actions and trees, on values worked by hand."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import Box, Discrete, EnvSpec, InputError, MultiBinary, MultiDiscrete
from jaxrl.core.actions import Mixed
from jaxrl.core.spec import check_compatible
from jaxrl.runs.config.stored import decode_spec, encode_spec
from tests.probes import UNIT

NESTED = {
    "wheel": Box([2, -10], [4, 0]),
    "arm": (Discrete(3, start=1), Box(0, 8, ())),
    "lights": MultiBinary(2),
}


def masked_spec(mask_shape, actions):
    return EnvSpec({"x": UNIT, "action_mask": MultiBinary(mask_shape)}, actions)


@pytest.mark.parametrize(
    ("actions", "flat"),
    [
        ({"a": Box(0, 5, (2, 2)), "b": (Box(0, 3, (), np.int32),)}, Box(-1, 1, (5,))),
        ({"a": Discrete(3, start=1)}, Discrete(3)),
        ((Discrete(3), {"b": MultiBinary(2)}), MultiDiscrete([3, 2, 2])),
        (NESTED, Mixed([3, 2, 2], 3)),
        (Box(0, 5, (2, 2)), Box(0, 5, (2, 2))),
    ],
)
def test_the_flat_space_joins_the_parts(actions, flat):
    assert EnvSpec(UNIT, actions).flat_action_space == flat


def test_a_flat_action_holds_the_choices_and_then_the_continuous_parts():
    spec = EnvSpec(UNIT, NESTED)
    flat = np.array([[2, 0, 1, 0.5, 0, 0], [0, 1, 0, -1, 1, -0.5]], np.float32)
    action = spec.to_env_action(jnp.asarray(flat))
    gear, height = action["arm"]
    assert (gear.tolist(), gear.dtype) == ([3, 1], np.int32)
    assert height.tolist() == [6, 0]
    assert (action["lights"].tolist(), action["lights"].dtype) == ([[0, 1], [1, 0]], np.int8)
    assert action["wheel"].tolist() == [[3, -5], [4, -7.5]]
    np.testing.assert_array_equal(spec.from_env_action(action), flat)
    assert spec.to_env_action(jnp.asarray(flat[0]))["arm"][1].shape == ()


def test_a_joint_mask_makes_one_choice_of_all_discrete_elements():
    spec = masked_spec((2, 3, 4), MultiDiscrete([2, 3, 4], start=[0, 0, 10]))
    assert spec.flat_action_space == Discrete(24)
    action = spec.to_env_action(jnp.array([0, 6, 23]))
    assert action.tolist() == [[0, 0, 10], [0, 1, 12], [1, 2, 13]]
    assert spec.from_env_action(np.asarray(action)).tolist() == [0, 6, 23]


def test_a_joint_mask_spans_the_discrete_parts_of_a_tree():
    spec = masked_spec((3, 2, 2), NESTED)
    assert spec.flat_action_space == Mixed([12], 3)
    action = spec.to_env_action(jnp.array([6.0, 0, 0, 0]))
    assert (action["arm"][0], action["lights"].tolist()) == (2, [1, 0])


def test_a_mask_that_could_be_either_has_a_flag_for_each_alternative():
    assert masked_spec((2, 2), MultiDiscrete([2, 2])).flat_action_space == MultiDiscrete([2, 2])


def test_a_mask_of_neither_form_is_refused():
    with pytest.raises(InputError, match=r"needs 7 flags, or the shape \(3, 4\) for a joint mask"):
        masked_spec((4, 3), MultiDiscrete([3, 4]))


def test_a_stored_spec_keeps_its_tree_and_another_tree_is_refused():
    spec = EnvSpec(UNIT, NESTED)
    assert decode_spec(encode_spec(spec)) == spec
    with pytest.raises(InputError, match="act in"):
        check_compatible(EnvSpec(UNIT, {"a": UNIT}), EnvSpec(UNIT, {"b": UNIT}), "the networks")
