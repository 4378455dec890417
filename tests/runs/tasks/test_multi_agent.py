"""Whole runs with several agents."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import jaxrl
from jaxrl.cli.stored import evaluate
from tests.multi_probes import RETURNS, ParallelRelay
from tests.probes import small
from tests.runs.tools import StopHereError, assert_same_run, resume, stop_at, train

SHORT = {"steps": 128, "num_envs": 2, "log_every": 64, "eval_every": 64}


def tag(**settings):
    agent = small("maddpg", update_every=2, independent=["adversary_1"])
    world = {"env.continuous_actions": True, "env.max_episode_steps": 10}
    return train(agent, "Tag-v0", num_seeds=2, **SHORT | world | settings)


def game(player, opponent, **settings):
    agent = small("i3q", player=player, opponent=opponent, constant_move=1)
    return train(agent, "PrisonersDilemma-v0", **SHORT | {"env.max_episode_steps": 4} | settings)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tag(out=tmp_path_factory.mktemp("whole"))


@pytest.mark.slow
def test_a_resume_is_exact(whole, tmp_path):
    with pytest.raises(StopHereError):
        tag(out=tmp_path, callback=stop_at(64))
    resume(tmp_path)
    assert_same_run(tmp_path, whole.path)


@pytest.mark.slow
def test_returns_are_logged_plotted_and_filmed_per_agent(whole):
    agents = whole.agent_state.spec.agents
    for kind in ("episode_return", "eval_return"):
        each = [whole.metrics[f"{kind}/{agent}"] for agent in agents]
        np.testing.assert_allclose(np.mean(each, axis=0), whole.metrics[kind], atol=1e-4)
    panel = whole.plot().axes[-1]
    assert [text.get_text() for text in panel.get_legend().get_texts()] == list(agents)
    assert panel.lines[-1].get_ydata()[-1] == pytest.approx(
        np.mean(whole.summary["eval_return/agent_0"])
    )
    assert whole.render().content.startswith(b"GIF")
    with pytest.raises(jaxrl.InputError, match="a single agent's"):
        whole.save_replay(whole.path / "replay.npz")


@pytest.mark.slow
def test_a_stored_policy_takes_dicts_of_those_who_are_left(whole):
    policy = jaxrl.load(whole.path).policy(1)
    obs = {"adversary_2": np.ones(16), "agent_0": np.ones(14)}
    action = policy(obs)
    assert {name: x.shape for name, x in action.items()} == dict.fromkeys(obs, (5,))
    batch = policy({"agent_0": np.ones((3, 14))})["agent_0"]
    np.testing.assert_allclose(batch, [action["agent_0"]] * 3, atol=1e-6)
    for bad, message in [(np.ones(14), "dicts by agent"), ({"agent_1": 0}, "unknown agent")]:
        with pytest.raises(jaxrl.InputError, match=message):
            policy(bad)


@pytest.mark.slow
def test_one_member_of_a_group_can_come_from_another_run(whole):
    obs = {name: np.ones(x.shape) for name, x in whole.agent_state.spec.observation_spaces.items()}
    other = whole.best()
    other.agent_state = other.agent_state.replace(
        teams={
            name: x.replace(actor=x.actor.replace(params=x.actor_target))
            for name, x in other.agent_state.teams.items()
        }
    )
    own, theirs, mixed = (
        x.policy()(obs) for x in (whole, other, whole.against(other, "adversary_2"))
    )
    assert (own["adversary_2"] != theirs["adversary_2"]).any()
    for name in obs:
        np.testing.assert_allclose(
            mixed[name], (theirs if name == "adversary_2" else own)[name], 1e-6
        )


@pytest.mark.exhaustive
@pytest.mark.slow
def test_two_runs_play_each_other(whole, tmp_path):
    first = game("constant", "constant", out=tmp_path / "first")
    second = game("tit_for_tat", "alternating", out=tmp_path / "second", eval_agents="column")
    assert second.summary["eval_return"] == second.score()["eval_return"] == [-4]
    assert second.summary["eval_return/row"] == [-7]
    assert first.score()["eval_return/row"] == [-8]
    flags = [str(first.path), "--against", str(second.path), "--agents", "column", "--json"]
    score = json.loads(CliRunner().invoke(evaluate, flags).output)
    assert (score["eval_return/row"], score["eval_return/column"]) == ([-4], [-10])
    with pytest.raises(jaxrl.InputError, match="the other run's networks play row, column"):
        whole.against(first, "agent")


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_pettingzoo_environment_trains_resumes_and_is_played(tmp_path):
    agent, settings = small("maddpg", update_every=3, normalize_reward=True), {"env.masks": True}
    train(agent, "pettingzoo:tests.multi_probes", out=tmp_path, num_seeds=2, **SHORT | settings)
    run = resume(tmp_path, steps=192)
    for name, expected in RETURNS.items():
        assert run.summary[f"eval_return/{name}"] == [expected] * 2
        assert (run.metrics[f"episode_return/{name}"][:, 1:] == expected).all()
    assert np.isfinite(run.metrics["critic_loss/judge"][:, -1]).all()

    env, policy = ParallelRelay(masks=True), run.policy()
    obs, infos = env.reset()
    while env.agents:
        masks = {name: info.get("action_mask") for name, info in infos.items()}
        obs, *_, infos = env.step(policy({x: obs[x] for x in env.agents}, action_mask=masks))
    assert env.time == 3


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_the_speaker_and_the_listener_agree_on_a_code():
    run = jaxrl.train("maddpg", "SpeakerListener-v0", eval_episodes=200, progress=False)
    assert run.summary["eval_success_rate"][0] > 0.6
