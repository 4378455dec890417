import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import DDPG, DQN
from jaxrl.control import (
    Mixing,
    Plant,
    Switching,
    assess,
    falsify,
    linear,
    lqr,
    simulate,
)
from jaxrl.control.pipeline.experts import paper_experts
from jaxrl.core.errors import InputError
from tests.export.policies import random_policy

INTEGRATOR = Plant(lambda s, u: s + u, (-1, 1), (-4, 4), horizon=2, sensor_error=0.25)


@pytest.mark.parametrize(
    ("plant", "controller", "safe_rate", "energy"),
    [
        ("vanderpol", linear([-2, -4]), 0.98, 63),
        ("poly3d-reduced", *paper_experts("poly3d-reduced"), 0.886, 16.6),
        ("cartpole", linear([0.1, 0.2, 3, 0.5]), 1, 1.9),
    ],
)
def test_known_controllers_get_their_known_figures(plant, controller, safe_rate, energy):
    figures = assess(plant, controller)
    assert figures.safe_rate["clean"] == pytest.approx(safe_rate, abs=0.02)
    assert figures.energy["clean"] == pytest.approx(energy, rel=0.06)


def test_only_what_the_controller_sees_is_perturbed_and_the_attack_takes_the_whole_error():
    figures = assess(INTEGRATOR, linear([-1]))
    # The next state is minus the error.
    clean, noise, attack = (np.abs(x.states[:, 1:]) for x in figures.trajectories.values())
    assert clean.max() == 0
    assert (noise.mean(), noise.max()) == pytest.approx((0.125, 0.25), abs=0.01)
    np.testing.assert_allclose(attack, 0.25, atol=1e-6)
    assert figures.energy["clean"] == pytest.approx(0.5, abs=0.04)
    assert figures.lipschitz == 0.25


def test_the_attack_follows_the_slope():
    plant = Plant(lambda s, u: s, ([-1, -1], [1, 1]), (-9, 9), horizon=1, sensor_error=0.5)
    runs = assess(plant, linear([1, -2]), episodes=50).trajectories
    np.testing.assert_allclose(abs(runs["attack"].inputs - runs["clean"].inputs), 1.5, atol=1e-5)


def test_lqr_solves_the_scalar_riccati_equation():
    assert lqr(INTEGRATOR, 1, 1)([1]) == pytest.approx(-(5**0.5 - 1) / 2)
    with pytest.raises(InputError, match="equilibrium at the origin"):
        lqr(Plant(lambda s, u: s + u + 0.1, (-1, 1), (-1, 1)))


def test_the_search_finds_a_hole_that_sampling_misses_and_invents_none():
    def holed(state):
        return 0.5 + 0.501 / (1 + 20 * jnp.sum((state - 0.3) ** 2))

    plant = Plant(lambda s, u: s * 0 + u[0], ([-1] * 4, [1] * 4), (-2, 2), horizon=1)
    found = falsify(plant, holed, rounds=200)
    assert len(found) > 10
    np.testing.assert_allclose(found, 0.3, atol=0.011)
    assert not simulate(plant, holed, found, seed=None).is_safe.any()
    assert falsify(INTEGRATOR, linear([-1])).shape == (0, 1)


def test_mixing_weighs_the_clipped_advice_and_clips_again():
    mixing = Mixing(INTEGRATOR, [linear([100]), linear([1])])
    policy = random_policy(
        DDPG(hidden=(4,)), mixing.spec.observation_space, mixing.spec.action_space
    )
    expected = np.clip(policy([0.5]) @ [4, 0.5], -4, 4)
    assert mixing.controller(policy)([0.5]) == pytest.approx(expected, abs=1e-5)
    state, _ = mixing.reset(key := jax.random.key(0), mixing.params)
    for weights, input_ in [([-0.5, 2], -1), ([2, 2], 4)]:
        at = state._replace(state=jnp.float32([0.5]))
        assert mixing.step(at, jnp.float32(weights), key, mixing.params)[1].obs == 0.5 + input_


def test_switching_takes_the_best_expert_or_the_softmax_of_all():
    switching = Switching(INTEGRATOR, [linear([2]), linear([-6])])
    spec = switching.spec
    policy = random_policy(DQN(hidden=(4,)), spec.observation_space, spec.action_space)
    values = np.exp(policy.agent.q_values(policy.state, jnp.float32([[0.5]]))[0])
    assert switching.controller(policy)([0.5]) == [1, -3][values.argmax()]
    soft = switching.controller(policy, soft=True)([0.5])
    assert soft == pytest.approx(values @ [1, -3] / values.sum(), abs=1e-5)


def test_plants_and_controllers_are_traced_at_the_highest_precision():
    seen = []

    def dynamics(state, input_):
        seen.append(jax.config.jax_default_matmul_precision)
        return 0.5 * state + input_

    plant = Plant(dynamics, (-1, 1), (-1, 1), horizon=2)
    seen.clear()
    simulate(plant, lqr(plant), [0.5])
    assert set(seen) == {"highest"}
