"""Scores of episodes that blow up, and of agents that were picked for their scores."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.training.scores import EvalResult, penalize_dropped
from tests.probes import KEY, UNIT, small
from tests.runs.tools import train

AGENT = small("ppo")
FAULTS = {"pay": 1.0, "chance": 0.5}


class Fragile(jaxrl.Environment):
    """Pays `pay` on each of 4 steps, times a luck of 1 to 2. By `chance`, step 2 observes NaN."""

    spec = jaxrl.EnvSpec(UNIT, UNIT, 4)

    def __init__(self, **params):
        self.params = FAULTS | params

    def reset(self, key, params):
        luck, fate = jax.random.uniform(key, (2,))
        return (0, 1 + luck, fate < params["chance"]), jnp.zeros(1)

    def step(self, state, action, key, params):
        time, luck, is_doomed = state
        obs = jnp.where(is_doomed & (time == 1), jnp.nan, jnp.zeros(1))
        reward = params["pay"] * luck
        info = {"is_success": True, "reward_pay": reward}
        return (time + 1, luck, is_doomed), jaxrl.TimeStep(obs, reward, info=info)


@pytest.fixture(scope="module")
def sweep():
    settings = {"steps": 16, "eval_every": 0, "eval_episodes": 16, "devices": 1, "progress": False}
    return jaxrl.sweep(AGENT, Fragile(), grid={"env.pay": [1.0, -1.0]}, **settings)


def test_dropped_episodes_on_numbers_worked_by_hand():
    dropped = np.array([[False, False, True, True], [True] * 4])
    by_agent = {"a": np.array([[3.0, 5, 9, 1]] * 2), "b": np.array([[7.0, -1, 0, 0]] * 2)}
    returns = (by_agent["a"] + by_agent["b"]) / 2
    result = penalize_dropped(EvalResult(returns, None, np.ones((2, 4)), by_agent, dropped))
    np.testing.assert_array_equal(result.agent_returns["a"], [[3, 5, 3, 1], [np.nan] * 4])
    np.testing.assert_array_equal(result.returns, [[5, 2, 1, 0], [np.nan] * 4])
    assert result.success.tolist() == [[1, 1, 0, 0], [0] * 4]


@pytest.mark.slow
def test_an_episode_that_blows_up_is_no_better_than_the_worst_and_is_reported(sweep):
    run = sweep.run(trial=1)
    whole = run.evaluate(env=Fragile(pay=-1.0, chance=0.0))[0]
    with pytest.warns(UserWarning, match=r"\d+ evaluation episode\(s\) gave infinity or NaN"):
        returns = run.evaluate()[0]
    is_changed = returns != whole
    assert set(returns[is_changed]) == {whole[~is_changed].min()}
    count = is_changed.sum()
    assert run.summary["eval_return"] == pytest.approx([returns.mean()])
    assert run.summary["eval_sum/reward_pay"] == pytest.approx([returns.mean()])
    assert run.summary["eval_success_rate"] == [1 - count / 16]
    assert run.summary["eval_dropped_episodes"] == [count]
    # With positive rewards, it keeps the one step that it has earned.
    earned = np.where(is_changed, -whole / 4, -whole)
    assert [x["score"] for x in sweep.ranking] == pytest.approx([earned.mean(), returns.mean()])
    assert repr(sweep).count(f"{count} non-finite episode(s)") == 2


@pytest.mark.slow
def test_agents_that_were_picked_for_their_scores_are_scored_afresh(tmp_path, capsys, sweep):
    run = train(AGENT, steps=16, out=tmp_path, **{"env.max_episode_steps": 4})
    fresh = run.score(eval_seed=1)["eval_return"]
    assert main(["eval", str(tmp_path), "--best", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_return"] == fresh
    assert fresh != pytest.approx(run.summary["best_eval_return"])
    assert sweep.run().score()["mean_return"] != pytest.approx(sweep.ranking[0]["score"])


@pytest.mark.slow
def test_a_goal_that_blows_up_is_not_reached():
    class Reaching(Fragile):
        goals = dict.fromkeys(("observation", "achieved_goal", "desired_goal"), UNIT)
        spec = jaxrl.EnvSpec(jaxrl.Dict(goals), UNIT, 4)

        def reset(self, key, params):
            state, obs = super().reset(key, params)
            return state, dict.fromkeys(self.goals, obs)

        def step(self, state, action, key, params):
            state, outcome = super().step(state, action, key, params)
            return state, outcome._replace(obs=dict.fromkeys(self.goals, outcome.obs))

        def set_goal(self, state, goal, params):
            return (*state[:2], goal[0] > 0), dict.fromkeys(self.goals, goal)

    state = jax.jit(lambda: AGENT.init(KEY, Reaching.spec))()
    with pytest.warns(UserWarning, match="2 evaluation episode"):
        rates = jaxrl.success_rates(AGENT, state, Reaching(), KEY, [[-1.0], [1.0]], 2)
    assert rates.tolist() == [1, 0]
