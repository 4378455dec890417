"""`Agent.choose_episodes`, on an environment that pays its parameter at each of two steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.probes import KEY, UNIT, gather, small
from tests.runs.tools import resume, train


class Paying(jaxrl.Environment):
    """It observes the parameter of its reset, whose loop would otherwise be run ahead."""

    spec = jaxrl.EnvSpec(UNIT, UNIT, 2)
    params = {"pay": 1.0}  # noqa: RUF012
    signal_names = ("cost",)

    def reset(self, key, params):
        seen = jax.lax.fori_loop(0, 2, lambda _, x: x + params["pay"] / 2, 0.0)
        return seen, seen

    def step(self, seen, action, key, params):
        info = {"cost": 3.0, "is_success": params["pay"] < 4}
        return seen, jaxrl.TimeStep(seen, params["pay"], info=info)


class Doubling(jaxrl.AddOn):
    """After a success, the next pay is the last return. The carry adds up the costs."""

    name = "doubling"

    def choose_episodes(self, state, key, count, last):
        if last is None:
            return jaxrl.EpisodeChoice({"pay": jnp.ones(count)}, carry=jnp.zeros(count))
        pay = jnp.where(last.success > 0, last.episode_return, last.choice.params["pay"])
        return jaxrl.EpisodeChoice({"pay": pay}, carry=last.choice.carry + last.signals["cost"])


def test_each_episode_has_the_parameters_chosen_from_the_last():
    state, played, metrics = gather(Doubling.join(small("ddpg")), Paying(), num_envs=16, steps=8)
    assert played.reward[:, 0].tolist() == [1, 1, 2, 2, 4, 4, 4, 4]
    np.testing.assert_array_equal(played.obs[..., 0], played.reward)
    assert state.choice.carry.tolist() == [4 * 6] * 16
    assert metrics["episode_params/pay"] == (1 + 2 + 4 + 4) / 4


def test_a_run_resumes_its_choices_and_evaluates_without_them(tmp_path):
    agent = Doubling.join(small("ddpg", warmup_steps=2))
    settings = {"num_envs": 2, "devices": 2, "log_every": 2, "eval_every": 0}
    whole = train(agent, Paying, steps=12, out=tmp_path / "whole", **settings)
    train(agent, Paying, steps=6, out=tmp_path / "cut", **settings)
    cut = resume(tmp_path / "cut", agent=agent, env=Paying, steps=12)
    for run in whole, cut:
        assert run.metrics["episode_return"][0, 1::2].tolist() == [2, 4, 8]
        assert run.summary["eval_return"] == [2]


def test_make_train_goes_on_with_its_choices():
    agent = Doubling.join(small("ddpg", warmup_steps=1))
    go_on = jax.jit(jaxrl.make_train(agent, Paying(), steps=2))
    _, metrics = go_on(state=go_on(KEY)[0])
    assert metrics["episode_return"][-1] == 4


@pytest.mark.parametrize(
    ("env", "choice", "message"),
    [
        (Paying, lambda n, last: {"pay": jnp.ones(n)}, "must return a jaxrl.EpisodeChoice"),
        (Paying, lambda n, last: jaxrl.EpisodeChoice({"pai": jnp.ones(n)}), "pay"),
        (Paying, lambda n, last: jaxrl.EpisodeChoice({"pay": 1.0}), r"pay as \(2,\)"),
        (Paying, lambda n, last: jaxrl.EpisodeChoice(carry=0), r"axis \[env\]"),
        (Paying, lambda n, last: jaxrl.EpisodeChoice(goal=jnp.ones(n)), "desired_goal"),
        (
            Paying,
            lambda n, last: jaxrl.EpisodeChoice(carry=jnp.zeros(n, int if last is None else float)),
            "after the first episodes",
        ),
        (
            jaxrl.make_env(Paying, randomize={"pay": (1, 2)}),
            lambda n, last: jaxrl.EpisodeChoice({"pay": jnp.ones(n)}),
            "cannot draw it",
        ),
        ("gym:Pendulum-v1", None, "needs a pure-JAX environment"),
        ("PointReach-v0", lambda n, last: jaxrl.EpisodeChoice({"tolerance": jnp.ones(n)}), "her"),
    ],
)
def test_a_choice_that_cannot_be_applied_is_refused(env, choice, message):
    class Chooser(jaxrl.AddOn):
        name = "chooser"

        def choose_episodes(self, state, key, count, last):
            return choice(count, last)

    agent = jaxrl.with_her(small("ddpg")) if message == "her" else small("ddpg")
    with pytest.raises(jaxrl.InputError, match=message):
        train(Chooser.join(agent), env, steps=64, num_envs=2)


def test_an_environment_starts_over_after_parameters_that_give_nan():
    class Fragile(Paying):
        def step(self, seen, action, key, params):
            return super().step(seen, action, key, {"pay": jnp.where(seen > 3, jnp.nan, seen)})

    _, played, _ = gather(Doubling.join(small("ddpg")), Fragile(), num_envs=1, steps=8)
    assert played.reward[:, 0].tolist() == [1, 1, 2, 2, 0, 1, 1, 2]


def test_the_goal_starts_over_after_a_nan_too():
    class Broken(jaxrl.Wrapper):
        def step(self, state, action, key, params):
            state, outcome = self.env.step(state, action, key, params)
            return state, outcome._replace(reward=jnp.nan)

    class Further(jaxrl.AddOn):
        name = "further"

        def choose_episodes(self, state, key, count, last):
            return jaxrl.EpisodeChoice(goal=jnp.full((count, 2), 0.25 if last is None else 0.5))

    env = Broken(jaxrl.make_env("PointReach-v0"))
    state, _, _ = gather(Further.join(small("ddpg")), env, num_envs=1, steps=1)
    assert state.episodes.obs["desired_goal"].tolist() == [[0.25, 0.25]]


def test_a_choice_that_drops_the_goals_of_an_add_on_is_refused():
    class Forgetful(jaxrl.AddOn):
        name = "forgetful"

        def choose_episodes(self, state, key, count, last):
            return jaxrl.EpisodeChoice()

    agent = Forgetful.join(jaxrl.with_goals(small("ddpg")))
    with pytest.raises(jaxrl.InputError, match="drops the agent's goals"):
        jaxrl.make_train(agent, "PointReach-v0", steps=64)
