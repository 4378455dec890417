"""Sizes that Python would allocate before a run's memory is estimated."""

import tracemalloc

import pytest

import jaxrl
from jaxrl.training import footprint


@pytest.mark.parametrize(
    ("algorithm", "env", "setting"),
    [
        ("ppo", "Pendulum-v1", "num_envs"),
        ("td3", "Pendulum-v1", "num_critics"),
        ("flashsac", "Pendulum-v1", "noise_steps"),
        ("dqn", "BitFlip-v0", "env.bits"),
        ("maddpg", "Spread-v0", "env.num_agents"),
        ("maddpg", "Tag-v0", "env.num_obstacles"),
    ],
)
def test_a_refusal_allocates_next_to_nothing(algorithm, env, setting, monkeypatch):
    monkeypatch.setattr(footprint, "free_memory", lambda: 8 * 10**9)
    tracemalloc.start()
    try:
        with pytest.raises(jaxrl.InputError, match=setting.removeprefix("env.")):
            jaxrl.train(algorithm, env, **{setting: 10**8})
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()
