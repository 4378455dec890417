import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import jaxrl
from jaxrl.control import Plant, Reward, make_plant
from jaxrl.core.errors import InputError


def following(name, state, input_):
    return make_plant(name).advance(jnp.float32(state), jnp.float32([input_]), None)


def test_steps_are_those_worked_by_hand_and_inputs_are_clipped():
    np.testing.assert_allclose(following("vanderpol", [2, 1], 99), [2.05, 1.75], rtol=1e-6)
    spin = -(30 / 1.1) / (0.5 * (4 / 3 - 0.1 / 1.1))
    expected = [0.02, 1 + 0.02 * (30 - 0.05 * spin) / 1.1, 0, 0.02 * spin]
    np.testing.assert_allclose(following("cartpole", [0, 1, 0, 0], 1), expected, rtol=1e-6)


def test_the_3d_step_is_exact_and_the_reduced_one_forgets_x_and_y():
    start = [0.3, -0.2, 0.4]
    flow = solve_ivp(lambda _, s: [s[1] + s[2] ** 2 / 2, s[2], -7], (0, 0.05), start, rtol=1e-10)
    exact = flow.y[:, -1]
    np.testing.assert_allclose(following("poly3d", start, -7), exact, atol=1e-6)
    reduced = exact - [0.3 - 0.05 * 0.2, 0, 0]
    np.testing.assert_allclose(following("poly3d-reduced", start, -7), reduced, atol=1e-6)


@pytest.mark.parametrize(("input_", "reward", "leaves"), [(0.25, 3.25, False), (5, -17, True)])
def test_leaving_ends_the_episode_and_is_what_costs(input_, reward, leaves):
    pay = Reward(staying=5, leaving=-12, state_cost=2, input_cost=1, change_cost=0)
    plant = Plant(lambda s, u: s + u, lambda s: s[0] < 1, (-1, 1), starts=(0.5, 0.5), reward=pay)
    state, _ = plant.reset(key := jax.random.key(0), plant.params)
    _, outcome = plant.step(state, jnp.float32([input_]), key, plant.params)
    assert (float(outcome.reward), bool(outcome.terminated)) == (reward + leaves, leaves)


def test_a_plant_is_an_environment_with_its_reward_as_settings():
    env = jaxrl.make_env("plant:vanderpol", leaving=-3)
    assert (env.params.leaving, env.spec.max_episode_steps) == (-3, 100)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dynamics": lambda s, u: np.sin(s)}, "JAX cannot compile dynamics"),
        ({"dynamics": lambda s, u: u}, r"a state of the shape \(2,\)"),
        ({"safe": lambda s: s[0] < 1}, "give starts"),
        ({"inputs": (-np.inf, 1)}, "inputs needs finite bounds"),
        ({"starts": (-2, 2)}, "within the safe set"),
        ({"disturbance": [1, 2, 3]}, "disturbance"),
    ],
)
def test_a_faulty_plant_is_refused_with_the_cause(changes, cause):
    sound = {"dynamics": lambda s, u: s, "safe": ([-1, -1], [1, 1]), "inputs": (-1, 1)}
    with pytest.raises(InputError, match=cause):
        Plant(**sound | changes)
