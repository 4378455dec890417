"""JaxMARL's environments: their ends, masks, world states and pictures."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.adapters import jaxmarl
from jaxrl.testing import check_env
from tests.probes import KEY, gather, small

STOP = 4
OTHER_MAPS = (*"13456789", "25", "27", "smacv2_10", "smacv2_20")


def test_a_time_limit_truncates_and_keeps_the_final_observation():
    env = jaxrl.make_env("jaxmarl:MPE_simple_spread_v3", num_agents=2, max_steps="3")
    _, rollout, metrics = gather(small("ppo"), env, 1, 5)
    assert rollout.truncated[:, 0].tolist() == [False, False, False, True, False]
    assert not rollout.terminated.any()
    assert metrics["episode_length"] == 4
    velocity, position = np.split(rollout.next_obs["groups"]["agent"][2:4, 0, :, :4], 2, axis=2)
    np.testing.assert_allclose(position[1], position[0] + 0.1 * velocity[0], atol=1e-6)


@pytest.mark.slow
def test_a_battle_has_masks_a_world_state_deaths_and_a_winner():
    env = jaxrl.make_env("jaxmarl:3m")
    assert env.spec.team_reward
    state, obs = jax.jit(env.reset)(KEY, None)
    assert obs["world_state"].shape == env.spec.state_space.shape == (72,)
    assert obs["ally_0"]["action_mask"].tolist() == [True] * 5 + [False] * 3
    step = jax.jit(env.step)

    def outcome(health, time=0):
        health = jnp.array(health, jnp.float32)
        battle = state.state.replace(unit_health=health, unit_alive=health > 0)
        battle = battle.replace(step=jnp.full_like(battle.step, time))
        return step(state.replace(state=battle), dict.fromkeys(env.spec.agents, STOP), KEY, None)[1]

    fallen = outcome([0, 9, 9, 9, 9, 9])
    assert list(map(bool, fallen.terminated.values())) == [True, False, False]
    late = outcome([9] * 6, time=100)
    assert late.truncated
    assert not any([*late.terminated.values(), late.info["is_success"]])
    won = outcome([0, 9, 9, 0, 0, 0], time=100)
    assert all([*won.terminated.values(), won.info["is_success"], not won.truncated])
    assert won.reward["ally_0"] == 1
    assert np.ptp(env.render(jax.device_get(state), None))


@pytest.mark.slow(in_ci="^(switch_riddle|MPE_simple_speaker_listener_v4)$")
@pytest.mark.parametrize("name", [x for x in jaxmarl.names() if not x.startswith(OTHER_MAPS)])
def test_a_task_keeps_the_contract_and_is_drawn(name):
    env = jaxrl.make_env(f"jaxmarl:{name}")
    undrawn = "coin_game", "hanabi", "switch_riddle", "MPE_simple_push_v3"
    assert hasattr(env, "render") == (name not in undrawn)
    check_env(env)


def test_an_object_is_adapted_and_bad_names_are_refused():
    library = sys.modules["jaxmarl"]
    assert jaxrl.make_env(library.make("MPE_simple_tag_v3")).spec.groups.keys() == {
        "adversary",
        "agent",
    }
    for env_id, settings, message in [
        ("jaxmarl:2s3", {}, "2s3z"),
        ("jaxmarl:SMAX", {"scenario": "2z"}, "unknown scenario"),
        ("jaxmarl:overcooked", {"layout": "cramped"}, "cramped_room"),
        ("jaxmarl:2s3z", {"max_step": 5}, "max_steps"),
    ]:
        with pytest.raises(jaxrl.InputError, match=message):
            jaxrl.make_env(env_id, **settings)


@pytest.mark.slow
def test_the_import_prints_nothing_and_leaves_a_notebooks_streams():
    code = (
        "import io, sys; from jaxrl.envs.adapters import jaxmarl\n"
        "streams = sys.stdout, sys.stderr = io.StringIO(), io.StringIO()\n"
        "jaxmarl.names()\n"
        "assert (sys.stdout, sys.stderr) == streams and not sys.stdout.getvalue()"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b""
