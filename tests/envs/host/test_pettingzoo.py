import numpy as np
import pytest
from mpe2 import simple_spread_v4
from pettingzoo.test.example_envs import generated_agents_parallel_v0

import jaxrl
from jaxrl.envs.host.episodes import HostEpisodes
from tests.multi_probes import PAY, RETURNS, ParallelRelay, Relay
from tests.probes import small
from tests.runs.tools import saved_arrays, train

ACTIONS = {"runner_0": np.array([3]), "runner_1": np.array([3]), "judge": np.full((1, 2), 3.0)}


def play(env, steps=3):
    with env.open(1) as vector:
        episodes = HostEpisodes(vector, [0])
        return [episodes.step(ACTIONS) for _ in range(steps)], episodes


@pytest.mark.parametrize("workers", [0, 1])
def test_agents_leave_one_by_one_and_the_episode_ends_with_the_last(workers):
    env = jaxrl.make_env("pettingzoo:tests.multi_probes", workers=workers)
    assert env.spec == Relay.spec.with_time_limit(None)
    results, episodes = play(env)
    steps, figures = zip(*results, strict=True)
    assert [x.obs["status"][0].tolist() for x in steps] == [[0, 1, 1], [0, 1, 0], [0, 0, 0]]
    assert [x.reward[0].tolist() for x in figures] == [[1, -2, 10], [0, -2, 10], [0, -2, 0]]
    assert [(x.terminated[0], x.truncated[0]) for x in steps] == [(0, 0), (0, 0), (1, 0)]
    assert figures[-1].total_reward[0].tolist() == list(RETURNS.values())
    assert steps[1].info["judge/time"] == 2
    assert episodes.obs["status"].tolist() == [[1, 1, 1]]


def test_an_agent_that_is_cut_keeps_its_last_observation_for_one_step():
    results, _ = play(jaxrl.make_env(ParallelRelay(cut=("runner_0", "judge"))))
    steps = [step for step, _ in results]
    assert [x.obs["status"][0].tolist() for x in steps] == [[2, 1, 1], [0, 1, 0], [0, 2, 0]]
    assert [x.obs["groups"]["runner"][0, 0].sum() for x in steps] == [1, 0, 0]
    assert (steps[-1].terminated[0], steps[-1].truncated[0]) == (False, True)


def test_an_agent_that_is_cut_within_a_repeated_action_keeps_its_last_observation():
    ((step, _),), _ = play(jaxrl.make_env(ParallelRelay(cut=("runner_0",)), action_repeat=2), 1)
    assert step.obs["status"][0].tolist() == [2, 1, 0]
    assert step.obs["groups"]["runner"][0, 0].tolist() == [0, 1, 0, 0]


@pytest.mark.slow
def test_an_n_step_window_ends_where_an_agent_is_cut(tmp_path):
    agent = small("maddpg", n_step=3, update_every=1, warmup_steps=3)
    with pytest.warns(UserWarning, match="nothing will be learned"):
        train(agent, ParallelRelay(cut=("runner_0",)), steps=3, out=tmp_path)
    truncated = saved_arrays(tmp_path)["state.memory.storage.truncated"]
    assert truncated[0, :3, 0].tolist() == [True, False, False]


def test_a_world_state_is_read_only_where_state_is_a_method():
    def state_space(name):
        return jaxrl.make_env(f"pettingzoo:{name}", world_state=True).spec.state_space

    assert state_space("mpe2.simple_spread_v4").shape == (54,)
    assert state_space("classic/rps-v2") is None


def test_the_time_limit_and_repeats_apply():
    env = jaxrl.make_env(ParallelRelay, max_episode_steps=2, action_repeat=2)
    ((step, _),), _ = play(env, steps=1)
    assert step.score[0].tolist() == [PAY["runner_0"], 2 * PAY["judge"], 2 * PAY["runner_1"]]
    assert step.truncated[0]
    assert env.spec.max_episode_steps == 1


def test_a_function_that_gives_one_object_again_is_that_object():
    env = ParallelRelay()
    assert jaxrl.make_env(lambda: env).size == 1


def test_mpe2_has_the_spec_of_the_built_in():
    theirs = jaxrl.make_env("pettingzoo:mpe2.simple_spread_v4", N=4, continuous_actions=True)
    assert theirs.spec == jaxrl.make_env("Spread-v0", num_agents=4, continuous_actions=True).spec


def test_a_longer_time_limit_reaches_an_environment_that_has_its_own():
    by_id = jaxrl.make_env("pettingzoo:mpe2.simple_spread_v4", max_episode_steps=40)
    built = jaxrl.make_env(simple_spread_v4.parallel_env, max_episode_steps=40)
    assert (by_id.spec.max_episode_steps, built.spec.max_episode_steps) == (40, 25)


@pytest.mark.parametrize("name", ["mpe2.simple_push_v3", "classic/rps-v2"])
def test_an_environment_is_built_to_be_drawn(name):
    with jaxrl.make_env(f"pettingzoo:{name}").open(1, to_render=True) as vector:
        vector.reset([0])
        assert vector.render().std() > 0


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (simple_spread_v4.env, {}, "is turn-based"),
        ("pettingzoo:pettingzoo.classic.tictactoe_v3", {}, "tictactoe_v3 is turn-based"),
        ("pettingzoo:classic/tictactoe-v3", {}, "tictactoe-v3 is turn-based"),
        ("pettingzoo:classic/rps-v1", {}, "did you mean classic/rps-v2"),
        (generated_agents_parallel_v0.parallel_env, {}, "as possible_agents"),
        ("pettingzoo:json", {}, r"json has no parallel_env\(\)"),
        ("pettingzoo:mpe2.simple_spread_v0", {}, "cannot import mpe2.simple_spread_v0"),
        ("pettingzoo:mpe2.simple_spread_v4", {"max_cycle": 3}, "did you mean max_cycles"),
        ("pettingzoo:mpe2.simple_spread_v4", {"local_ratio": 3}, "cannot be built with"),
    ],
)
def test_what_cannot_work_is_refused_by_name(env, settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_env(env, **settings)
