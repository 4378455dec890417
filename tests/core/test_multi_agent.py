import chex
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.core.spaces import map_space
from jaxrl.core.spec import check_compatible
from jaxrl.runs.config.stored import decode_spec, encode_spec
from tests.multi_probes import Relay

UNIT, PAIR = jaxrl.Box(-1, 1, (1,)), jaxrl.Discrete(2)
SPACES = [UNIT, jaxrl.Discrete(3, start=2), jaxrl.Dict({"a": UNIT, "b": jaxrl.MultiBinary(2)})]
NAMES = st.from_regex(r"a([-_][01]){0,2}|b|1", fullmatch=True)


@given(st.dictionaries(NAMES, st.sampled_from(SPACES), min_size=1, max_size=6))
def test_any_agents_are_stacked_stored_and_found_again(spaces):
    spec = jaxrl.MultiAgentSpec(spaces, dict.fromkeys(spaces, PAIR), 5)
    obs = {
        agent: map_space(lambda x, place=place: np.full((2, *x.shape), place, x.dtype), space)
        for place, (agent, space) in enumerate(spaces.items())
    }
    stacked = spec.stack_obs(obs)
    spec.assert_obs(stacked, 2)
    chex.assert_trees_all_equal(spec.unstack(stacked["groups"]), obs)
    stored = decode_spec(encode_spec(spec))
    assert (stored, hash(stored), stored.agents) == (spec, hash(spec), tuple(spaces))


def test_agents_are_alike_by_their_spaces_and_their_names():
    spaces = {"red_0": UNIT, "blue_0": UNIT, "red_10": UNIT, "blue_1": PAIR, "7": UNIT}
    spec = jaxrl.MultiAgentSpec(spaces, dict.fromkeys(spaces, PAIR))
    places = {name: group.places for name, group in spec.groups.items()}
    assert places == {"red": (0, 2), "blue-0": (1,), "blue-1": (3,), "agent": (4,)}
    assert spec.select_agents(("red", "blue_1")) == {"red_0", "red_10", "blue_1"}
    assert spec.select_agents(("blue",)) == {"blue_0", "blue_1"}
    assert spec.select_agents(("all",)) == set(spaces)
    with pytest.raises(jaxrl.InputError, match="unknown agent 'red_1'; did you mean red_10"):
        spec.select_agents(("red_1",))


def test_an_agent_without_an_observation_is_gone():
    obs = Relay.spec.stack_obs({"runner_1": np.ones((1, 4), np.float32)})
    assert obs["status"].tolist() == [[0, 0, 1]]
    assert obs["groups"]["runner"].sum(axis=2).tolist() == [[0, 4]]


def test_actions_reach_each_agents_own_space():
    action = {"runner": np.array([[0, 2]]), "judge": np.array([[[-1.0, 0.5]]])}
    found = {name: x.tolist() for name, x in Relay.spec.to_env_action(action).items()}
    assert found == {"runner_0": [1], "judge": [[2, 3.5]], "runner_1": [3]}


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        ({"a": UNIT}, {"b": PAIR}, "must name the same agents"),
        ({}, {}, "must name the same agents"),
        (UNIT, PAIR, "dicts of spaces"),
        ({"a": UNIT}, {"a": jaxrl.Box(0, np.inf, (1,))}, "agent a: .* must be bounded"),
    ],
)
def test_a_bad_spec_is_refused(observations, actions, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.MultiAgentSpec(observations, actions)


def test_networks_fit_only_the_same_agents_and_spaces():
    one, other = (jaxrl.MultiAgentSpec({"a": UNIT}, {"a": actions}) for actions in (UNIT, PAIR))
    with pytest.raises(jaxrl.InputError, match="for a, they act in Box"):
        check_compatible(one, other, "they")
    with pytest.raises(jaxrl.InputError, match="they play a, not a single agent"):
        check_compatible(one, one.agent_spec("a"), "they")
