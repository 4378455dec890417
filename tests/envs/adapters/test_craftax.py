"""Craftax's real environments. A world takes long to compile, so CI plays a stand-in's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from craftax.craftax_classic.envs.craftax_state import EnvParams
from craftax.craftax_env import make_craftax_env_from_name
from craftax.environment_base import spaces
from craftax.environment_base.environment_bases import EnvironmentAutoReset

import jaxrl
from jaxrl.envs.checked import checked_reset, checked_step
from tests.probes import KEY


class Cliff(EnvironmentAutoReset):
    """Observes the time. Action 1 is fatal, and the time limit sets the same `done`."""

    default_params = EnvParams(max_timesteps=2)

    def reset_env(self, key, params):
        return jnp.zeros(1), 0

    def step_env(self, key, time, action, params):
        time += 1
        done = (action == 1) | (time >= params.max_timesteps)
        return jnp.full(1, time), time, params.spawn_cow_chance, done, {"discount": 1 - done}

    def observation_space(self, params):
        return spaces.Box(0, 2, (1,))

    def action_space(self, params):
        return spaces.Discrete(2)


def test_a_death_terminates_and_the_time_limit_truncates():
    envs = jaxrl.VectorEnv(jaxrl.make_env(Cliff(), spawn_cow_chance=0.5), 2)
    step = jax.jit(envs.step)
    episodes, *_ = step(envs.reset(KEY), jnp.array([0, 0]), KEY)
    _, last, report = step(episodes, jnp.array([0, 1]), KEY)
    assert last.terminated.tolist() == [False, True]
    assert last.truncated[0]
    assert last.next_obs.tolist() == [[2], [2]]
    assert report["episode_return"].tolist() == [1, 1]


def test_an_id_has_the_spaces_the_limit_and_the_settings_of_its_game():
    env = jaxrl.make_env("craftax:Craftax-Classic-Symbolic-v1", spawn_cow_chance="0.5")
    assert env.spec == jaxrl.EnvSpec(jaxrl.Box(0, 1, (1345,)), jaxrl.Discrete(17), 10_000)
    assert env.params["spawn_cow_chance"] == 0.5
    theirs = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=True)
    assert jaxrl.make_env((theirs, EnvParams(max_timesteps=7))).spec.max_episode_steps == 7


@pytest.mark.slow(in_ci="Symbolic")
@pytest.mark.parametrize("name", ["Craftax-Classic-Symbolic-v1", "Craftax-Classic-Pixels-v1"])
def test_the_game_steps_past_its_own_limit_and_draws(name, capsys):
    env = jaxrl.make_env((make_craftax_env_from_name(name, False), EnvParams(max_timesteps=1)))
    capsys.readouterr()
    state, _ = checked_reset(env, KEY, env.params)
    state, outcome = checked_step(env, state, jnp.int32(0), KEY, env.params)
    assert (state.timestep, outcome.terminated) == (1, False)
    picture = env.render(jax.device_get(state), env.params)
    assert (picture.shape, picture.dtype) == ((144, 144, 3), np.uint8)
    assert picture.max() > 200
    assert not capsys.readouterr().out
