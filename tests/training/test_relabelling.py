"""HER with the rewards and the flags of an environment, compiled or on the host."""

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.goals import RelabelRequest
from jaxrl.envs.tasks.goal_task import GoalState, GoalTask
from jaxrl.training.host.trainer import HostTrainer
from jaxrl.training.loop import Loop
from jaxrl.training.trainer import Trainer
from tests.host_probes import Line, LineThatSaysItEnds, vector
from tests.probes import KEY, gather, placed, small
from tests.training.test_compiled import ROWS, as_users_compile, buffer_sized_work
from tests.training.test_host_collection import run


class CompiledLine(GoalTask):
    reward_elsewhere, ends_at_goal = -1.0, True
    spec = jaxrl.EnvSpec(Line.observation_space, Line.action_space, 9)

    def __init__(self, falls=False):
        self.falls = falls

    def start(self, key, params):
        return GoalState(jnp.zeros(1), jnp.full(1, 3.0))

    def advance(self, world, action, params):
        return world + 1, self.falls & (world[0] == 1)

    def look(self, world):
        return world, world

    def is_reached(self, achieved, desired, params):
        return (achieved == desired).all()


# (achieved, goal): (reward, terminated), for the three steps of an episode that reaches its goal.
ARRIVES = {
    (step, goal): ((step == goal) - 1, step == goal) for step in (1, 2, 3) for goal in (1, 2, 3)
}
FALLS = {(1, 1): (0, True), (1, 2): (-1, False), (2, 1): (-1, True), (2, 2): (0, True)}


@pytest.mark.slow
@pytest.mark.parametrize(("falls", "expected"), [(False, ARRIVES), (True, FALLS)])
def test_a_relabelled_success_is_terminal_a_miss_is_not_and_a_fall_stays(falls, expected):
    agent = jaxrl.with_her(small("td3", batch_size=300), her_strategy="episode", her_ratio=1e9)
    env = CompiledLine(falls)
    collector, steps, _ = gather(agent, env, 1, 12)
    memory = agent.make_memory(env).with_env_params(collector.params)
    batch = jax.jit(lambda: memory.sample(memory.add(memory.init(steps), steps), KEY, 0.9))()
    columns = *(batch.next_obs[x][:, 0] for x in ("achieved_goal", "desired_goal")), batch.reward
    rows = np.unique(np.stack([*columns, batch.discount == 0], axis=1), axis=0).tolist()
    assert rows == [[*pair, *verdict] for pair, verdict in expected.items()]


def verdicts(env, pairs, last):
    """Asked so often that the methods are tried on a batch."""
    achieved, desired = np.float32(list(pairs) * 30).T[..., None]
    is_last = achieved[:, 0] == last
    question = RelabelRequest(achieved, desired, 0 * desired + 3, is_last, is_last | True)
    verdict = env.goal_rules.relabel(question)
    return list(zip(*(part[-len(pairs) :].tolist() for part in verdict), strict=True))


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (LineThatSaysItEnds, {}),
        (Line, {"success_terminates": True}),
        (lambda: vector("NextStep", LineThatSaysItEnds), {}),
    ],
)
def test_a_host_environment_judges_alike(make, settings):
    env = jaxrl.make_env(make, **settings)
    assert verdicts(env, ARRIVES, last=3) == list(ARRIVES.values())
    assert verdicts(env, FALLS, last=2) == list(FALLS.values())


def test_a_goal_is_found_to_end_episodes_once_one_has_and_until_one_has_not():
    env = jaxrl.make_env(Line)
    assert verdicts(env, ARRIVES, last=3) == list(ARRIVES.values())
    assert verdicts(env, FALLS, last=2) == list(FALLS.values())
    assert verdicts(env, [(3, 3), (1, 1)], last=9) == [(0, False)] * 2


def test_relabelled_rewards_pass_through_the_reward_wrappers():
    wrappers = gymnasium.wrappers
    env = jaxrl.make_env(
        lambda: wrappers.ClipReward(wrappers.TransformReward(Line(), lambda r: 10 * r + 3), -5, 5)
    )
    assert [reward for reward, _ in verdicts(env, [(1, 1), (1, 2)], last=3)] == [3, -5]
    with pytest.raises(jaxrl.InputError, match="cannot take NormalizeReward"):
        jaxrl.train("td3+her", lambda: wrappers.NormalizeReward(Line()))


@pytest.mark.slow
@pytest.mark.parametrize("prioritized", [False, True])
def test_learning_on_the_host_is_that_of_the_compiled_twin_with_one_call_per_block(prioritized):
    """With priorities, a block of one update, since the host draws a block before its updates."""
    updates = 1 if prioritized else 5
    sizes = {"updates_per_step": updates, "batch_size": 80 // updates}
    agent = jaxrl.with_her(small("td3", update_every=2, n_step=2, **sizes))
    agent = jaxrl.with_per(agent) if prioritized else agent
    made = []

    def make():
        made.append(LineThatSaysItEnds())
        return made[-1]

    loops = Loop(agent, jaxrl.make_env(make), 3), Loop(agent, CompiledLine(), 3)
    on_host = run(HostTrainer(*placed(agent, loops[0], 2), 2, evaluates_early=False), (3, 9))
    compiled = run(Trainer(*placed(agent, loops[1], 2), eval_episodes=2), (12,))
    networks = (jax.tree.leaves(each[1]) for each in (on_host, compiled))
    chex.assert_trees_all_close(*networks, rtol=1e-3, atol=1e-5)
    assert on_host[2]["success_rate"].tolist() == [1, 1]
    batches = [size for env in made for size in env.calls if size > 100]
    assert len(batches) == on_host[2]["updates"][0] / updates == 7


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (None, "a method compute_reward"),
        (lambda self, achieved, desired, info: info["hand"], "an empty info.*hand"),
    ],
)
def test_a_reward_that_cannot_be_asked_for_is_refused_at_the_start(method, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.train("td3+her", type("Mute", (Line,), {"compute_reward": method}))


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_relabelling_never_copies_the_replay():
    agent = jaxrl.with_her(small("ddpg", replay_size=2 * ROWS, update_every=2))
    loop = Loop(agent, jaxrl.make_env("PointReach-v0"), 2)
    traced = Trainer(*placed(agent, loop, 2), eval_episodes=2).traced["chunk"]
    assert buffer_sized_work(as_users_compile(traced)) == []


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_nor_does_asking_the_host():
    agent = jaxrl.with_her(small("ddpg", replay_size=2 * ROWS, update_every=2))
    loop = Loop(agent, jaxrl.make_env(LineThatSaysItEnds), 2)
    traced = HostTrainer(*placed(agent, loop, 1), 2, evaluates_early=False).traced
    for name in ("ask", "learn"):
        assert buffer_sized_work(as_users_compile(traced[name])) == []
