"""An observed value is kept, or an error names it."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.core.observations import cast_exactly
from jaxrl.envs.host.episodes import HostEpisodes
from jaxrl.runs.policy import Policy
from tests.host_probes import vector
from tests.probes import KEY, UNIT, gather, small
from tests.runs.tools import train

NO_BOUND = spaces.Box(-np.inf, np.inf, (1,), np.int64)
# A space, a value that it holds, and one that it would change.
MISFITS = {
    "wraps": (NO_BOUND, [0], [3 * 10**9]),
    "fraction": (spaces.Box(0, 9, (1,), np.int32), [1.0], [0.5]),
    "byte": (spaces.Box(0, 255, (1,), np.uint8), [255], [300]),
    "choice": (spaces.Discrete(3), 2, 3),
    "choices": (spaces.MultiDiscrete([2, 2], start=[5, 5]), [5, 6], [5, 4]),
}


def in_python(space, first, result):
    class Shows(gymnasium.Env):
        observation_space = space
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return first, {}

        def step(self, action):
            return result

    return Shows


def compiled(space, first, later, terminated=False, info=None):
    class Shows(jaxrl.Environment):
        spec = jaxrl.EnvSpec(space, jaxrl.Discrete(2), 2)

        def reset(self, key, params):
            return 0, jnp.asarray(first)

        def step(self, state, action, key, params):
            return state, jaxrl.TimeStep(jnp.asarray(later), 1.0, terminated, info=info or {})

    return Shows()


def first_step(env):
    built = jaxrl.make_env(env)
    with built.open(built.size or 1) as copies:
        episodes = HostEpisodes(copies, [0] * (built.size or 1))
        return episodes.step(np.zeros(built.size or 1, int))[0]


@given(
    st.integers(-(2**40), 2**40) | st.floats(-300, 300), st.sampled_from(["int8", "uint8", "int32"])
)
def test_a_cast_keeps_the_value_or_names_it(value, dtype):
    limits = np.iinfo(dtype)
    space = jaxrl.Box(limits.min, limits.max, (), dtype)
    if value == int(value) and limits.min <= value <= limits.max:
        assert cast_exactly(space, value) == value
    else:
        with pytest.raises(ValueError, match=f"{value:.12g}".replace("+", r"\+")):
            cast_exactly(space, value)


@pytest.mark.parametrize("kind", MISFITS)
def test_a_python_environment_is_stopped_by_a_value_that_would_change(kind):
    space, good, bad = MISFITS[kind]
    named = f"observation {np.ravel(bad)[-1]} is not in"
    with pytest.raises(jaxrl.EnvError, match=named):
        first_step(in_python(space, good, (np.array(bad), 1.0, False, True, {})))
    with pytest.raises(jaxrl.InputError, match=named):
        jaxrl.make_env(in_python(space, np.array(bad), None))


@pytest.mark.parametrize("kind", MISFITS)
def test_a_policy_refuses_such_a_value(kind):
    space, _, bad = MISFITS[kind]
    agent = small("ppo")
    state = jax.eval_shape(lambda: agent.init(KEY, jaxrl.EnvSpec(space, UNIT)))
    with pytest.raises(jaxrl.InputError, match=f"observation {np.ravel(bad)[-1]} is not in"):
        Policy(agent, state)(bad)


@pytest.mark.parametrize("kind", ["fraction", "byte", "choice"])
@pytest.mark.parametrize("method", ["reset", "step"])
def test_check_env_names_such_a_value_of_a_compiled_environment(kind, method):
    space, good, bad = MISFITS[kind]
    env = compiled(space, bad, good) if method == "reset" else compiled(space, good, bad)
    with pytest.raises(AssertionError, match=f"observation {np.ravel(bad)[-1]} is not in"):
        jaxrl.testing.check_env(env)


@pytest.mark.slow
def test_training_on_a_compiled_environment_is_stopped_by_such_a_value():
    with pytest.raises(jaxrl.EnvError, match=r"observation 0\.5 is not in Box"):
        train(small("ppo"), compiled(*MISFITS["fraction"]), steps=32)
    run = train(small("ppo"), compiled(spaces.Discrete(3), 2, 2), steps=16)
    with pytest.raises(jaxrl.EnvError, match="observation 3 is not in Discrete"):
        run.score(env=compiled(*MISFITS["choice"]))
    whole_run = jaxrl.make_train(small("ppo"), compiled(*MISFITS["choice"]), steps=16)
    with pytest.raises(jax.errors.JaxRuntimeError, match="observation 3 is not in Discrete"):
        jax.block_until_ready(jax.jit(whole_run)(KEY))


def test_the_observation_of_a_termination_may_be_out_of_range():
    assert first_step(in_python(spaces.Discrete(3), 0, (3, 1.0, True, False, {}))).obs == [3]
    _, transitions, _ = gather(small("ppo"), compiled(spaces.Discrete(3), 0, 3, True), 1, 2)
    assert transitions.valid.all()


def test_wide_integer_bounds_are_kept_and_so_are_their_values():
    space = spaces.Box(0, 10**10, (1,), np.int64)
    env = in_python(space, [0], (np.array([3 * 10**9]), 1.0, False, False, {}))
    assert jaxrl.make_env(env).spec.observation_space.high == 1e10
    assert first_step(env).obs == 3e9


@pytest.mark.parametrize(
    "space",
    [spaces.Box(0, 10**10, (1,), np.int64), NO_BOUND, spaces.Discrete(2, start=2**40)],
    ids=str,
)
def test_actions_beyond_32_bits_are_refused(space):
    with pytest.raises(jaxrl.InputError, match="32 bits"):
        jaxrl.EnvSpec(UNIT, space)


def test_a_plain_number_serves_a_box_of_one():
    space = spaces.Box(0, 9, (1,))
    assert first_step(in_python(space, 0, (2, 1.0, False, False, {}))).obs.tolist() == [[2]]
    agent = small("ppo")
    env = compiled(space, 0, 2)
    assert gather(agent, env, 1, 1)[1].next_obs.tolist() == [[[2]]]
    policy = Policy(agent, agent.init(KEY, env.spec))
    assert policy(2) == policy([2])


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (([0], 1.0, True, {}), "expected 5, got 4"),
        (([0], np.ones(2), True, False, {}), "as its reward; give a single number"),
        (([0], None, True, False, {}), "None as its reward"),
        (([0], 1.0, np.ones(2, bool), False, {}), "as its terminated"),
        (([0], 1.0, True, False, None), "None as its info; give a dict"),
    ],
)
def test_a_slip_in_what_step_returns_is_named(result, message, limit):
    env = jaxrl.make_env(in_python(spaces.Box(0, 9, (1,)), [0], result), max_episode_steps=limit)
    with pytest.raises(jaxrl.EnvError, match=message):
        first_step(env)


def test_the_older_mark_of_a_time_limit_is_no_termination():
    obs = np.float32([0])
    result = obs, 1.0, True, False, {"TimeLimit.truncated": True}
    single = in_python(spaces.Box(0, 9, (1,)), obs, result)
    for env in (single, vector("NextStep", single, 1), vector("SameStep", single, 1)):
        step = first_step(env)
        assert (step.terminated.item(), step.truncated.item()) == (False, True)


def test_success_in_an_array_counts():
    info = {"is_success": np.array([True])}
    space = spaces.Box(0, 9, (1,))
    _, _, metrics = gather(small("ppo"), compiled(space, [0.0], [0.0], info=info), 1, 2)
    assert metrics["success_rate"] == 1
    single = in_python(space, np.float32([0]), (np.float32([0]), 1.0, True, False, info))
    assert first_step(vector("SameStep", single)).info["is_success"].tolist() == [1, 1]
