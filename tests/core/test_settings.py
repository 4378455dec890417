import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxrl
from jaxrl.core.settings import Settings, static, traced


def test_numbers_are_leaves_and_sizes_are_structure():
    structure = jax.tree.structure
    assert structure(jaxrl.TD3(gamma=0.5, tau=1)) == structure(jaxrl.TD3())
    assert structure(jaxrl.TD3(hidden=[8])) != structure(jaxrl.TD3())


def test_unflattening_checks_nothing():
    assert jax.tree.map(lambda _: "anything", jaxrl.TD3()).gamma == "anything"


def test_a_traced_setting_may_be_a_tracer():
    rates = jnp.array([0.1, 0.2])
    assert (
        jax.vmap(lambda rate: jaxrl.PPO(learning_rate=rate))(rates).learning_rate == rates
    ).all()


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        jaxrl.TD3().gamma = 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "did you mean gamma"),
        ({"gamma": 1.1}, "gamma must be between 0 and 1"),
        ({"gamma": jnp.float32(2)}, "gamma must be between 0 and 1"),
        ({"tau": 0}, "tau must be above 0"),
        ({"hidden": (64, 0)}, "hidden must be between 1"),
        ({"noise": "uo"}, "gaussian, ou"),
        ({"actor": "mlp"}, "actor must be a Module"),
        ({"optimizer": optax.adam(1e-3)}, "function of the learning rate"),
    ],
)
def test_bad_settings_are_refused_on_construction_and_replacement(settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.DDPG(**settings)
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.DDPG().replace(**settings)


def test_a_new_default_stays_traced_whichever_base_declared_it():
    class First(Settings):
        size: int = static(1, "A size.")

    class Second(Settings):
        rate: float = traced(0.1, "A rate.")

    class Both(First, Second):
        rate: float = 0.2

    assert jax.tree.leaves(Both()) == [0.2]
    assert Both.descriptions()["rate"] == "A rate."


def test_a_new_default_needs_no_annotation_and_keeps_its_checks():
    class Patient(jaxrl.SAC):
        gamma = 0.999
        critic_reduction = "mean"

    assert (Patient().gamma, Patient(gamma="0.5").gamma) == (0.999, 0.5)
    assert Patient.names() == jaxrl.SAC.names()
    with pytest.raises(jaxrl.InputError, match="critic_reduction"):
        Patient(critic_reduction="maen")


def test_a_users_setting_takes_its_range_as_a_pair():
    class Own(jaxrl.TD3):
        share: float = jaxrl.traced(0.5, "A share.", (0, 1))

    assert Own(share="1").share == 1.0
    with pytest.raises(jaxrl.InputError, match="share must be between 0 and 1, not 2"):
        Own(share=2)
