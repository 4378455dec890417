"""PPO with several agents, on values known beforehand."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import jaxrl
from jaxrl.agents.multi.folding import Folding
from jaxrl.export import write_controller
from tests.multi_probes import OBSERVATIONS, RETURNS, ParallelRelay, Relay
from tests.probes import KEY, flat, gather, small
from tests.runs.tools import StopHereError, assert_same_run, resume, stop_at, train

SHORT = {"steps": 128, "num_envs": 2, "log_every": 64, "eval_every": 64}
ONE = jaxrl.Box(-10, 10, (1,))


class Squad(jaxrl.Environment):
    """Both share a reward of 1, 2 and 4. One unit falls in step 1, and the other in step 3."""

    spec = jaxrl.MultiAgentSpec(
        dict.fromkeys(("unit_0", "unit_1"), ONE),
        dict.fromkeys(("unit_0", "unit_1"), jaxrl.Discrete(2)),
        5,
        state_space=ONE,
        team_reward=True,
    )

    def reset(self, key, params):
        return 0, self.observe(0)

    def step(self, time, action, key, params):
        ends = {"unit_0": time == 0, "unit_1": time == 2}
        return time + 1, jaxrl.TimeStep(self.observe(time + 1), 2.0**time, ends)

    def observe(self, time):
        return dict.fromkeys((*self.spec.agents, "world_state"), jnp.full(1, 1.0 * time))


class Hidden(Squad):
    """Only the world state shows the next reward."""

    def reset(self, key, params):
        coin = jnp.float32(jax.random.bernoulli(key))
        return coin, self.observe(0) | {"world_state": coin[None]}

    def step(self, coin, action, key, params):
        return coin, jaxrl.TimeStep(self.observe(0), coin, terminated=True)


class WithState(ParallelRelay):
    def state(self):
        return np.array([self.time, 7], np.float32)


def learned_rows(agent, env, value):
    """The rows that each group learns from, in an episode of 3 steps, under a constant critic."""
    _, rollout, _ = gather(agent, env, 1, 3)
    seen = []

    def descend(self, state, rollout, rows, *_):
        seen.append(rows)
        return state, {}

    def values(self, state, obs, carry=()):
        return jnp.full(len(jax.tree.leaves(obs)[0]), value), carry

    def update():
        agent.update(agent.init(KEY, env.spec), rollout, KEY)
        return dict(zip(env.spec.groups, seen, strict=True))

    with mock.patch.multiple(jaxrl.PPO, _descend=descend, _values=values):
        return jax.jit(update)()


def test_each_agents_return_ends_with_it():
    rows = learned_rows(small("ppo", gamma=0.5, gae_lambda=1.0), Relay(), 100.0)
    runners, judge = rows["runner"], rows["judge"]
    assert runners.valid.tolist() == [True, True, False, True, False, False]
    assert runners.target[runners.valid].tolist() == [1, 15, 10]
    assert judge.target.tolist() == [-3.5, -3, -2]


def test_a_fallen_agent_is_credited_to_the_teams_end_with_the_others_value():
    (rows,) = learned_rows(small("mappo", gamma=0.5, gae_lambda=0.5), Squad(), 8.0).values()
    assert rows.valid.tolist() == [True, True, False, True, False, True]
    # The errors are -3, -2 and -4, and each counts a quarter as much one step earlier.
    assert rows.advantage[rows.valid].tolist() == [-3.75, -3.75, -3, -4]


def test_a_fallen_agent_shares_the_reward_of_a_repeated_action():
    env = jaxrl.make_env(Squad(), max_episode_steps=4, action_repeat=2)
    _, outcome = env.step(jnp.int32(0), dict.fromkeys(Squad.spec.agents, 0), KEY, None)
    assert outcome.reward == {"unit_0": 3, "unit_1": 3}


def test_a_central_critics_row_holds_one_environment_and_one_identity():
    spec = Relay.spec
    tags = np.arange(3, dtype=np.float32)[:, None]
    by_agent = {
        name: np.broadcast_to(10 * tags + place, (3, *space.shape))
        for place, (name, space) in enumerate(OBSERVATIONS.items())
    }
    obs = Folding(spec, "runner", is_central=True).obs(spec.stack_obs(by_agent))
    assert obs["observation"][:, 0].tolist() == [0, 2, 10, 12, 20, 22]
    assert obs["privileged_state"]["world"]["judge"][:, 0].tolist() == [1, 1, 11, 11, 21, 21]
    assert obs["privileged_state"]["identity"].tolist() == [[1, 0], [0, 1]] * 3


@pytest.mark.slow
def test_what_an_inactive_agent_does_changes_nothing():
    agent = small("mappo", batch_size=6, recurrent="gru", recurrent_size=4, normalize_reward=True)
    _, rollout, _ = gather(agent, Relay(), 2, 6)
    is_out = rollout.obs["status"][:, :, [0, 2]] == 0
    extras = dict(rollout.extras["runner"])
    extras |= {x: jnp.where(is_out, extras[x] + 1, extras[x]) for x in ("sample", "log_prob")}
    changed = rollout._replace(extras=rollout.extras | {"runner": extras})
    state = jax.jit(agent.init, static_argnums=1)(KEY, Relay.spec)
    update = jax.jit(agent.replace(epochs=1, batch_size=12, update_every=6).update)
    (first, metrics), (second, _) = update(state, rollout, KEY), update(state, changed, KEY)
    np.testing.assert_array_equal(flat(first.learned()), flat(second.learned()))
    assert (flat(first.learned()) != flat(state.learned())).any()
    # The replay of the sequences gives the probabilities that the agents acted with.
    assert max(metrics["kl/runner"], metrics["kl/judge"]) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "loss"), [("ppo", 0.25), ("mappo", 0)])
def test_only_mappos_critic_reads_the_world_state(algorithm, loss):
    agent = small(algorithm, learning_rate=0.01, batch_size=64)
    run = train(agent, Hidden(), steps=4096, num_envs=8, log_every=1024, eval_every=0)
    assert run.metrics["critic_loss/unit"][0, -1] == pytest.approx(loss, abs=0.02)


@pytest.mark.slow
def test_a_recurrent_run_resumes_exactly_plays_a_match_and_exports(tmp_path):
    def start(**settings):
        agent = small("mappo", recurrent="gru", recurrent_size=4, adaptive_kl=0.01)
        return train(agent, Squad(), num_seeds=2, **SHORT | {"env.history": 2} | settings)

    whole = start(out=tmp_path / "whole")
    assert whole.summary["eval_return/unit_0"] == [7, 7]
    with pytest.raises(StopHereError):
        start(out=tmp_path / "cut", callback=stop_at(64))
    resume(tmp_path / "cut", env=Squad())
    assert_same_run(tmp_path / "cut", whole.path)
    assert whole.against(whole.best(), "unit_1").score()["eval_return"] == [7, 7]

    policy = jaxrl.load(whole.path).policy()
    write_controller(policy, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    hidden = np.zeros((50, 8), np.float32)
    for observations in np.random.default_rng(0).normal(0, 3, (3, 2, 50, 2)).astype(np.float32):
        obs = dict(zip(Squad.spec.agents, observations, strict=True))
        *actions, hidden = session.run(None, obs | {"hidden_state": hidden})
        np.testing.assert_array_equal(actions, list(policy(obs | {"world_state": 0}).values()))


@pytest.mark.slow
def test_devices_share_the_environments():
    run = train(small("ppo"), Relay(), devices=2, **SHORT)
    assert {x: run.summary[f"eval_return/{x}"][0] for x in RETURNS} == RETURNS
    assert np.isfinite(run.metrics["actor_loss/runner"][0, -1])


@pytest.mark.slow
def test_mappo_takes_pettingzoos_state_and_masks_also_on_a_resume(tmp_path):
    def make():
        return WithState(masks=True, cut=("runner_1",))

    assert jaxrl.make_env(make).spec.state_space is None
    train(small("mappo"), make, out=tmp_path, **SHORT | {"steps": 96})
    run = resume(tmp_path, env=make, steps=192)
    assert {x: run.summary[f"eval_return/{x}"][0] for x in RETURNS} == RETURNS
    np.testing.assert_allclose(run.agent_state.normalizer.world.obs.mean, [[1, 7]], atol=1e-5)
    assert run.score(env=ParallelRelay(masks=True))["eval_return/judge"] == [RETURNS["judge"]]


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(jaxrl.InputError, match=r"PPO\+ICM is for a single agent"):
        jaxrl.train("ppo+icm", "Spread-v0")
    with pytest.raises(jaxrl.InputError, match="MAPPO is multi-agent"):
        jaxrl.train("mappo", "CartPole-v1")
    state = jax.eval_shape(lambda: jaxrl.PPO().init(KEY, Relay.spec))
    with pytest.raises(jaxrl.InputError, match=r"state\.groups\[name\]"):
        jaxrl.PPO().distribution(state, None)


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_the_preset_learns_to_spread():
    run = jaxrl.train("mappo", "Spread-v0", eval_episodes=200, eval_every=0, progress=False)
    assert run.summary["eval_return"][0] > -12.5
