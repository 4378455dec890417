"""What every agent must do. A new single agent joins by itself, an option through `VARIANTS`."""

import re

import chex
import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.registry import ADD_ONS, ALGORITHMS, make_agent
from jaxrl.training.loop import Loop
from tests.probes import DISTINCT, KEY, SINGLE, flat, small, task_for

ALL_ON = {"normalize_obs": True, "normalize_reward": True, "max_grad_norm": 1.0}
VARIANTS = {name: (name, task_for(name), {}) for name in SINGLE if name != "ddpg"} | {
    "ddpg-ou": ("ddpg", "Pendulum-v1", {"noise": "ou", **ALL_ON}),
    "ppo-beta": ("ppo", "Pendulum-v1", {"head": "beta", "value_clip_range": 0.2, **ALL_ON}),
    "ppo-categorical": ("ppo", "CartPole-v1", {}),
}
CONSTRAINED = {"curriculum": "mass:1/2", "promote_return": -100, "schedule_steps": 1000}
OTHERS = {
    "maddpg": ("maddpg", "Spread-v0", {}),
    "mappo": ("mappo", "SpeakerListener-v0", {}),
    "i3q": ("i3q", "MatrixGame-v0", {"opponent": "tit_for_tat"}),
    "add-ons": ("td3+per+her+icm+goals", "PointReach-v0", {"icm_hidden": 8}),
    "goalgan": ("ddpg+goalgan", "PointUMaze-v0", {}),
    "ppo-add-ons": ("ppo+icm+goals", "PointReach-v0", {"icm_hidden": 8}),
    "lagrange": ("sac+lagrange+curriculum", "py:tests.matrix.envs:Effort", CONSTRAINED),
    "ppo-lagrange": ("ppo+lagrange", "py:tests.matrix.envs:Effort", {"schedule_steps": 1000}),
    "dqn-add-ons": ("dqn+her+icm", "BitFlip-v0", {"icm_hidden": 8}),
}
EVERY = VARIANTS | OTHERS
# CI leaves out those whose algorithm and add-ons other cases have.
IN_CI = "^(?!ppo-beta|ppo-add-ons|ppo-lagrange|dqn-add-ons)"


def small_with_add_ons(algorithm, settings):
    base = algorithm.partition("+")[0]
    usual = make_agent(base).as_dict()
    sizes = {name: value for name, value in small(base).as_dict().items() if value != usual[name]}
    return make_agent(algorithm).replace(**sizes | settings)


class Case:
    def __init__(self, algorithm, env_id, settings):
        self.agent, self.env = small_with_add_ons(algorithm, settings), jaxrl.make_env(env_id)
        self.loop = Loop(self.agent, self.env, num_envs=4)
        self.init = jax.jit(self.loop.init)
        self.chunk = jax.jit(self.loop.chunk)
        self.update = jax.jit(type(self.agent).update)
        self.run, _ = self.chunk(self.agent, self.init(self.agent, KEY), 10)
        self.state = self.run.agent
        self.batch = self.loop.memory(self.agent, self.run).sample(self.run.memory, KEY, 0.99)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in DISTINCT else pytest.mark.exhaustive)
        for name in VARIANTS
    ],
)
def case(request):
    return Case(*EVERY[request.param])


def test_every_algorithm_and_add_on_has_a_case_in_ci():
    names = [EVERY[variant][0] for variant in EVERY if re.search(IN_CI, variant)]
    covered = {part for name in names for part in name.split("+")}
    assert covered == {*ALGORITHMS, *ADD_ONS}


@pytest.mark.slow(in_ci=IN_CI)
@pytest.mark.parametrize("variant", EVERY)
def test_the_public_checks_pass(variant):
    algorithm, env_id, settings = EVERY[variant]
    agent = make_agent(algorithm).replace(hidden=(16,), critic_hidden=(16,), **settings)
    assert jaxrl.testing.check_agent(agent, env_id) is None


@pytest.mark.slow(in_ci="^(flashsac|ppo-categorical|add-ons)")
@pytest.mark.parametrize("case", EVERY, indirect=True, scope="module")
def test_scan_and_vmap_give_what_single_calls_give(case):
    keys = jax.random.split(KEY, (2, 3))

    def scanned(keys):
        step = lambda state, key: case.agent.update(state, case.batch, key)  # noqa: E731
        return jax.lax.scan(step, case.state, keys)[0]

    state = case.state
    for key in keys[1]:
        state, _ = case.update(case.agent, state, case.batch, key)
    assert not np.allclose(flat(state.learned()), flat(case.state.learned()), rtol=1e-3, atol=1e-5)
    second = jax.tree.map(lambda leaf: leaf[1], jax.jit(jax.vmap(scanned))(keys))
    chex.assert_trees_all_close(second, state, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_one_trace_serves_every_chunk_and_every_traced_setting(case):
    @jax.jit
    @chex.assert_max_traces(1)
    def chunk(agent, state, iterations):
        return case.loop.chunk(agent, state, iterations)[0]

    chex.clear_trace_counter()
    state = chunk(case.agent, chunk(case.agent, case.init(case.agent, KEY), 4), 6)
    usual = chunk(case.agent, state, 2)
    for change in ({"learning_rate": 0.1}, {"gamma": 0.5}):
        assert (
            flat(chunk(case.agent.replace(**change), state, 2).agent) != flat(usual.agent)
        ).any()


@pytest.mark.slow
def test_the_cut_into_chunks_changes_nothing(case):
    state = case.init(case.agent, KEY)
    for iterations in (1, 6, 3):
        state, _ = case.chunk(case.agent, state, iterations)
    np.testing.assert_array_equal(flat(state.agent), flat(case.state))


@pytest.mark.slow
def test_seeds_differ_in_parameters_starts_and_noise(case):
    first, second = (case.init(case.agent, jax.random.key(seed)) for seed in (1, 2))
    assert (flat(first.agent) != flat(second.agent)).any()
    assert (first.collector.episodes.obs != second.collector.episodes.obs).all()
    twin = first.replace(key=second.key)
    ends = [case.chunk(case.agent, run, 1)[0].collector.episodes.obs for run in (first, twin)]
    assert (ends[0] != ends[1]).any()


@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_broadcasts_by_rank_or_is_weakly_typed_and_a_stray_axis_is_refused(variant):
    algorithm, env_id, settings = VARIANTS[variant]
    agent = small(algorithm, **settings)
    loop = Loop(agent, jaxrl.make_env(env_id), num_envs=4)
    with jax.numpy_rank_promotion("raise"):
        run, _ = jax.eval_shape(lambda: loop.chunk(agent, loop.init(agent, KEY), 1))
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(run.agent))

    def update(run):
        batch = loop.memory(agent, run).sample(run.memory, KEY, 0.99)
        return agent.update(run.agent, batch._replace(reward=batch.reward[..., None]), KEY)

    with pytest.raises(AssertionError, match="shape"):
        jax.eval_shape(update, run)


@pytest.mark.slow(in_ci="td3")
@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
def test_the_users_optimizer_gets_the_scheduled_rates(algorithm):
    def adds_its_rate(rate):
        return optax.stateless(lambda updates, _: jax.tree.map(lambda u: 0 * u + rate, updates))

    settings = {"optimizer": adds_its_rate, "learning_rate": 1e-3, "critic_learning_rate": 3e-3}
    case = Case(algorithm, "Pendulum-v1", settings)
    agent = case.agent.replace(learning_rate_decay="linear", schedule_steps=100)

    def moved(step):
        state = case.state
        for _ in range(2):
            state, _ = case.update(agent, state, case.batch, KEY, step=step)
        parts = zip((state.actor, state.critic), (case.state.actor, case.state.critic), strict=True)
        return np.array([(flat(new.params) - flat(old.params)).mean() for new, old in parts])

    full = moved(0.0)
    assert full[1] > 2.9 * full[0] > 0
    np.testing.assert_allclose(moved(75.0), full / 4, rtol=1e-3)
    assert not moved(200.0).any()
    with pytest.raises(jaxrl.InputError, match="step="):
        agent.update(case.state, case.batch, KEY)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [name for name in SINGLE if name != "ddpg"])
def test_moving_data_and_statistics_alike_moves_actions_by_rounding_only(algorithm):
    """Tighter than `check_agent`, which must allow for any agent's rounding."""
    case = Case(algorithm, task_for(algorithm), {"normalize_obs": True})
    moments, obs = case.state.normalizer.obs, case.run.collector.episodes.obs
    normalizer = case.state.normalizer.replace(obs=moments.replace(mean=moments.mean + 8))
    carry = case.agent.init_carry(4, case.env.spec)
    moved = case.agent.act(case.state.replace(normalizer=normalizer), obs + 8, carry, KEY)[0]
    np.testing.assert_allclose(moved, case.agent.act(case.state, obs, carry, KEY)[0], atol=1e-4)
