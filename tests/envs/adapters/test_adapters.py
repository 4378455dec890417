"""One task behind every adapter: episode ends, actions and evaluation must come out the same."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnasium.vector import AutoresetMode

import jaxrl
from tests.host_probes import TAGGED, in_processes, tagged, vector
from tests.probes import flat, small
from tests.runs.tools import train

LOW, HIGH = jnp.array([2.0, -10.0]), jnp.array([4.0, 0.0])


def start(key):
    return jnp.zeros(4).at[1].set(jax.random.uniform(key))


def advance(obs, action):
    obs = obs.at[0].add(1).at[2:].set(action)
    return obs, (obs[0] == 3) & (obs[1] > 0.5), {"time": obs[0], "is_success": obs[0] == 3}


def on_gymnax():
    from gymnax.environments import environment, spaces

    @struct.dataclass
    class State(environment.EnvState):
        obs: jax.Array

    class Task(environment.Environment):
        def reset_env(self, key, params):
            return start(key), State(0, start(key))

        def step_env(self, key, state, action, params):
            obs, ends, info = advance(state.obs, action)
            return obs, State(state.time + 1, obs), 1.0, ends, info

        def observation_space(self, params):
            return spaces.Box(-np.inf, np.inf, (4,))

        def action_space(self, params):
            return spaces.Box(LOW, HIGH, (2,))

    return Task(), environment.EnvParams(max_steps_in_episode=3)


def on_playground(**config):
    from ml_collections import ConfigDict
    from mujoco_playground import MjxEnv, State

    class Task(MjxEnv):
        xml_path = mj_model = mjx_model = None
        action_size = 2

        def reset(self, key):
            zero = jnp.zeros(())
            return State(None, start(key), zero, zero, {"time": zero, "is_success": zero}, {})

        def step(self, state, action):
            obs, ends, info = advance(state.obs, (HIGH + LOW + action * (HIGH - LOW)) / 2)
            state.metrics.update(jax.tree.map(jnp.float32, info))
            return state.replace(obs=obs, reward=jnp.ones(()), done=jnp.float32(ends))

    return Task(ConfigDict({"ctrl_dt": 0.1, "sim_dt": 0.1, "episode_length": 3} | config))


ADAPTERS = {
    "id": lambda: (TAGGED, {}),
    "workers": lambda: (lambda: tagged(), {"env.workers": 2}),
    "next-step": lambda: (vector(AutoresetMode.NEXT_STEP), {}),
    "same-step": lambda: (lambda: vector(AutoresetMode.SAME_STEP), {}),
    "disabled": lambda: (vector(AutoresetMode.DISABLED), {}),
    "async": lambda: (lambda: gymnasium.wrappers.vector.ClipReward(in_processes(), 0, 5), {}),
    "gymnax": lambda: (on_gymnax(), {}),
    "playground": lambda: (on_playground(), {}),
}


@pytest.mark.slow(in_ci="id|workers|step|disabled")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_ends_actions_and_evaluation(adapter, tmp_path):
    env, settings = ADAPTERS[adapter]()
    # Gymnasium keeps the mode in metadata that all these share.
    vector(AutoresetMode.DISABLED if adapter == "next-step" else AutoresetMode.NEXT_STEP)
    usual = {"num_envs": 2, "steps": 192, "log_every": 48, "eval_every": 0, "eval_episodes": 5}
    run = train(small("ddpg", warmup_steps=160), env, out=tmp_path / "run", **usual | settings)
    count = run.save_replay(tmp_path / "replay.npz")
    rows = dict(np.load(tmp_path / "replay.npz"))
    (time, tag, *_), (next_time, next_tag, *taken) = rows["obs"].T, rows["next_obs"].T

    assert count == (144 if adapter in ("next-step", "async") else 192)
    assert set(zip(time, next_time, strict=True)) == {(0, 1), (1, 2), (2, 3)}
    np.testing.assert_array_equal(next_tag, tag)
    np.testing.assert_array_equal(rows["terminated"], (next_time == 3) & (tag > 0.5))
    np.testing.assert_array_equal(rows["truncated"], next_time == 3)
    assert len(set(tag)) == count // 3

    np.testing.assert_array_less(np.abs(np.min(taken, axis=1) - LOW), (HIGH - LOW) / 10)
    np.testing.assert_array_less(np.abs(np.max(taken, axis=1) - HIGH), (HIGH - LOW) / 10)
    sent = jaxrl.EnvSpec(jaxrl.Discrete(1), jaxrl.Box(LOW, HIGH)).from_env_action(np.array(taken).T)
    np.testing.assert_allclose(
        run.agent_state.spec.from_env_action(rows["action"]), sent, atol=1e-5
    )

    expected = {"episode_return": 3, "episode_length": 3, "dropped_transitions": 0}
    expected |= {"success_rate": 1, "info/time": 2, "final_info/time": 3}
    for name, value in expected.items():
        np.testing.assert_allclose(run.metrics[name], value, err_msg=name)
    assert run.metrics["episodes"].sum() == count // 3
    scores = [run.summary[f"eval_{x}"] for x in ("return_min", "return_max", "success_rate")]
    assert scores == [[3], [3], [1]]


@pytest.mark.slow(in_ci="next-step")
@pytest.mark.parametrize("adapter", ["id", "next-step"])
def test_evaluations_change_nothing_and_seeds_repeat_and_differ(adapter):
    def trained(eval_every):
        env, _ = ADAPTERS[adapter]()
        run = train(small("ppo"), env, steps=64, num_seeds=2, eval_every=eval_every)
        return run, env

    (never, _), (often, env) = trained(0), trained(16)
    np.testing.assert_array_equal(flat(often.agent_state), flat(never.agent_state))
    assert not np.isnan(often.metrics["eval_return"]).any()
    mean_tags = often.agent_state.normalizer.obs.mean[:, 1]
    assert mean_tags[0] != mean_tags[1]
    if adapter == "next-step":
        assert [each.unwrapped.steps for each in env.envs] == [48, 48]


def test_playgrounds_action_repeat_is_the_default():
    assert jaxrl.make_env(on_playground(action_repeat=3)).spec.max_episode_steps == 1
    assert (
        jaxrl.make_env(on_playground(action_repeat=3), action_repeat=1).spec.max_episode_steps == 3
    )


@pytest.mark.slow
def test_a_privileged_state_reaches_the_critic_alone():
    inner = on_playground()

    def with_secret(state):
        return state.replace(obs={"state": state.obs[:1], "privileged_state": state.obs})

    class Task(type(inner)):
        def reset(self, key):
            return with_secret(inner.reset(key))

        def step(self, state, action):
            return with_secret(inner.step(state.replace(obs=state.obs["privileged_state"]), action))

    run = train(small("ppo"), Task(vars(inner)["_config"]), steps=32)
    policy, seen = run.policy(), {"state": np.ones((2, 1))}
    obs = seen | {"privileged_state": np.array([[0.0] * 4, [1.0] * 4])}
    np.testing.assert_array_equal(policy(obs), [policy(seen)[0]] * 2)
    assert np.ptp(run.agent.values(policy.state, obs)) > 0
