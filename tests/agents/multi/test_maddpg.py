import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.multi.actions import straight_through
from jaxrl.agents.multi.maddpg import policy_loss
from jaxrl.training.loop import Loop
from tests.multi_probes import LAST_STEP, PAY, Relay
from tests.probes import KEY, UNIT, fit, flat, gather, small

AGENTS = ("a_0", "a_1", "a_2")
THREE = jaxrl.MultiAgentSpec(dict.fromkeys(AGENTS, UNIT), dict.fromkeys(AGENTS, UNIT), 1)


def batch_of_three(rows=8):
    obs, action, next_obs = np.random.default_rng(0).uniform(-1, 1, (3, rows, 3, 1)).astype("f")
    obs, next_obs = (THREE.stack_obs(THREE.unstack({"a": x})) for x in (obs, next_obs))
    return jaxrl.Batch(obs, {"a": action}, np.ones((rows, 3)), np.full(rows, 0.5), next_obs)


def with_sgd(**settings):
    agent = small("maddpg", optimizer=optax.sgd, max_grad_norm=None, **settings)
    return agent, jax.jit(lambda: agent.init(KEY, THREE))()


def test_the_losses_on_numbers_worked_by_hand():
    acts, q_value = jnp.array([True, True, False]), jnp.array([1.0, 2.0, jnp.nan])
    outputs = jnp.array([[1.0, 3.0], [0.0, 2.0], [9.0, 9.0]])
    assert policy_loss(q_value, outputs, 0.1, acts) == pytest.approx((0.5 - 1 + 0.2 - 2) / 3)


def test_a_straight_through_draw_is_one_hot_with_the_softmaxs_odds_and_gradient():
    logits = jnp.log(jnp.array([0.2, 0.8]))
    draws = straight_through(logits, jax.random.gumbel(KEY, (20_000, 2)), 1.0)
    assert np.unique(draws).tolist() == [0, 1]
    np.testing.assert_allclose(draws.mean(axis=0), [0.2, 0.8], atol=0.01)
    slope = jax.grad(lambda x: straight_through(x, jnp.zeros(2), 1.0)[0])(logits)
    np.testing.assert_allclose(slope, [0.16, -0.16], rtol=1e-5)


def dense(params, x):
    hidden = jax.nn.relu(x @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"])
    return (hidden @ params["Dense_1"]["kernel"] + params["Dense_1"]["bias"])[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("partner_actions", ["policy", "replay"])
def test_an_update_is_the_papers_written_out_for_one_agent(partner_actions):
    agent, state = with_sgd(learning_rate=0.5, partner_actions=partner_actions, logit_penalty=0.1)
    old, batch = state.teams["a"], batch_of_three()
    old = old.replace(actor_target=jax.tree.map(jnp.negative, old.actor_target))
    new = jax.jit(agent.update)(state.replace(teams={"a": old}), batch, KEY)[0].teams["a"]
    obs, next_obs, taken = batch.obs["groups"], batch.next_obs["groups"], batch.action["a"][..., 0]

    def of(params, member):
        return jax.tree.map(lambda leaf: leaf[member], params)

    def policy(actors, obs):
        return jnp.stack([jnp.tanh(dense(of(actors, x), obs["a"][:, x])) for x in range(3)], 1)

    def q(critic, obs, action):
        return dense(critic, jnp.hstack([obs["a"][:, (1, 2, 0), 0], action[:, (1, 2, 0)]]))

    def descended(loss, params):
        return jax.tree.map(lambda x, slope: x - 0.5 * slope, params, jax.grad(loss)(params))

    def ascent(actor):
        logit = dense(actor, obs["a"][:, 1])
        others = policy(old.actor.params, obs) if partner_actions == "policy" else jnp.array(taken)
        return (0.1 * logit**2 - q(critic, obs, others.at[:, 1].set(jnp.tanh(logit)))).mean()

    target = 1 + 0.5 * q(of(old.critic_target, 1), next_obs, policy(old.actor_target, next_obs))
    critic = descended(
        lambda x: ((q(x, obs, taken) - target) ** 2).mean(), of(old.critic.params, 1)
    )
    actor = descended(ascent, of(old.actor.params, 1))
    moved = jax.tree.map(lambda x, y: 0.99 * x + 0.01 * y, of(old.actor_target, 1), actor)
    found = of((new.critic.params, new.actor.params, new.actor_target), 1)
    chex.assert_trees_all_close(found, (critic, actor, moved), atol=1e-5)


def test_only_a_central_critic_sees_the_others():
    agent, state = with_sgd(independent=["a_1"])
    assert sorted(state.teams) == ["a", "a_independent"]
    batch, judge = batch_of_three(), jax.jit(agent.q_values)
    before = judge(state, batch.obs, batch.action)
    for member, changed in [(0, {"a_0", "a_2"}), (1, set(AGENTS))]:
        shift = np.eye(3, dtype="f")[member, :, None]
        moved = batch.obs | {"groups": {"a": batch.obs["groups"]["a"] + shift}}
        for obs, action in [(moved, batch.action), (batch.obs, {"a": batch.action["a"] + shift})]:
            after = judge(state, obs, action)
            assert {name for name in AGENTS if (after[name] != before[name]).any()} == changed


@pytest.mark.parametrize("joint_observations", [False, True])
def test_agents_who_share_weights_are_interchangeable(joint_observations):
    agent, state = with_sgd(share_weights=True, joint_observations=joint_observations)
    assert {len(leaf) for leaf in jax.tree.leaves(state.teams)} == {1}
    obs, carry = batch_of_three().obs, agent.init_carry(8, THREE)

    @jax.jit
    def act(seen):
        return agent.act(state, obs | {"groups": {"a": seen}}, carry, KEY, explore=False)[0]["a"]

    seen = obs["groups"]["a"]
    np.testing.assert_allclose(act(np.roll(seen, 1, 1)), np.roll(act(seen), 1, 1), atol=1e-6)
    heeds_others = (act(seen + np.eye(3, dtype="f")[0, :, None]) != act(seen))[:, 1].any()
    assert heeds_others == joint_observations


def test_each_agent_and_environment_explores_by_itself_and_within_its_mask():
    masked = jaxrl.Dict({"observation": UNIT, "action_mask": jaxrl.Box(0, 1, (5,), np.int8)})
    actions = {"a_0": UNIT, "a_1": UNIT} | dict.fromkeys(
        ("b_0", "b_1"), jaxrl.MultiDiscrete([2, 3])
    )
    spec = jaxrl.MultiAgentSpec({x: UNIT if x < "b" else masked for x in actions}, actions)
    agent, zero = small("maddpg", share_weights=True), np.zeros((4000, 1), "f")
    mask = np.tile([0, 1, 1, 0, 1], (4000, 1))
    obs = {x: zero if x < "b" else {"observation": zero, "action_mask": mask} for x in actions}

    @jax.jit
    def act():
        carry = agent.init_carry(4000, spec)
        return agent.act(agent.init(KEY, spec), spec.stack_obs(obs), carry, KEY)

    action, _, carry = act()
    assert np.unique(action["b"].reshape(-1, 2), axis=0).tolist() == [[1, 0], [1, 2]]
    for pair in (action["a"][..., 0], action["b"][..., 1]):
        assert abs(np.corrcoef(pair.T)[0, 1]) < 0.06
    assert carry["a"].std() == pytest.approx(0.2, abs=0.01)


@pytest.mark.slow
def test_those_who_are_gone_get_no_reward_and_leave_no_hole():
    _, rows, metrics = gather(small("maddpg"), Relay(), num_envs=2, steps=4)
    assert rows.valid.all()
    assert rows.reward[:, 0].tolist() == [[1, -2, 10], [0, -2, 10], [0, -2, 0], [1, -2, 10]]
    assert rows.terminated[:, 0].tolist() == [False, False, True, False]
    assert rows.next_obs["status"][:3, 0].tolist() == [[0, 1, 1], [0, 1, 0], [0, 0, 0]]
    assert (metrics["episode_return/runner_1"], metrics["episode_return"]) == (20, 5)


def test_statistics_are_a_groups_and_leave_out_masks_and_those_who_are_gone():
    space = jaxrl.Dict({"observation": UNIT, "action_mask": jaxrl.Box(0, 1, (2,), np.int8)})
    spec = jaxrl.MultiAgentSpec(*(dict.fromkeys(AGENTS, x) for x in (space, jaxrl.Discrete(2))))
    values, valid = np.array([[1000.0, 1002.0, 0.0]], "f"), np.ones(1, bool)
    parts = {"observation": values[..., None], "action_mask": np.tile(np.int8([1, 0]), (1, 3, 1))}
    obs = {"groups": {"a": parts}, "status": np.array([[1, 1, 0]])}
    row = jaxrl.Transition(obs, None, values / 1000, obs, ~valid, ~valid, valid, (), 2 * values)
    agent = small("maddpg", normalize_obs=True, normalize_reward=True)

    @jax.jit
    def normalize():
        state = agent.observe(agent.init(KEY, spec), jax.tree.map(lambda x: x[None], row))
        return state.normalizer.normalize(row)

    found = normalize()
    np.testing.assert_allclose(found.obs["groups"]["a"]["observation"].ravel(), [-1, 1, 0])
    assert found.obs["groups"]["a"]["action_mask"][0, :2].tolist() == [[1, 0]] * 2
    np.testing.assert_allclose(found.reward, [[0.5, 0.501, 0]], rtol=1e-5)


def test_a_repeated_action_pays_each_agent_until_it_ends():
    _, rows, _ = gather(small("maddpg"), jaxrl.make_env(Relay(), action_repeat=5), 1, steps=1)
    assert (rows.reward.tolist(), rows.terminated.tolist()) == ([[[1, -6, 20]]], [[True]])


def test_an_agent_that_is_cut_bootstraps_and_one_that_is_gone_learns_nothing():
    (agent, state), batch = with_sgd(), batch_of_three()
    update = jax.jit(lambda batch: agent.update(state, batch, KEY)[0].teams["a"])

    def critics(now, following, discount):
        status = np.tile([[now, 1, 1], [following, 1, 1]], (8, 1, 1))
        obs, next_obs = (
            batch.obs | {"status": status[:, 0]},
            batch.next_obs | {"status": status[:, 1]},
        )
        changed = batch._replace(obs=obs, next_obs=next_obs, discount=np.full(8, discount))
        team = update(changed)
        return flat(jax.tree.map(lambda leaf: leaf[0], (team.critic.params, team.actor.params)))

    np.testing.assert_array_equal(critics(1, 2, 0.5), critics(1, 1, 0.5))
    np.testing.assert_array_equal(critics(1, 0, 0.5), critics(1, 1, 0.0))
    assert (critics(1, 0, 0.5) != critics(1, 1, 0.5)).any()
    np.testing.assert_array_equal(critics(0, 0, 0.5), critics(2, 0, 0.9))
    before = state.teams["a"].critic.params, state.teams["a"].actor.params
    np.testing.assert_array_equal(critics(0, 0, 0.5), flat(jax.tree.map(lambda x: x[0], before)))


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_each_critic_learns_its_own_agents_value_to_its_own_end():
    agent = small("maddpg", gamma=0.5, tau=0.1, update_every=1, n_step=2, max_grad_norm=None)
    agent = agent.replace(learning_rate_decay="linear")
    run, _ = fit(agent, Relay(), steps=16_000, num_envs=4)
    rows = jax.tree.map(lambda leaf: leaf[:, 0], run.memory.storage)
    found = jax.jit(agent.q_values)(run.agent, rows.obs, rows.action)
    time = rows.obs["groups"]["judge"][:, 0].argmax(axis=1)
    for name, last in LAST_STEP.items():
        expected = PAY[name] * (2 - 2 * 0.5 ** (last - time))
        np.testing.assert_allclose(found[name][time < last], expected[time < last], atol=0.1)


@pytest.mark.slow
def test_the_program_of_an_update_does_not_grow_with_the_agents():
    def size(count):
        agent = small("maddpg", normalize_obs=True, normalize_reward=True, update_every=2)
        loop = Loop(agent, jaxrl.make_env("Spread-v0", num_agents=count), 2)
        with jax.numpy_rank_promotion("raise"):
            run = jax.eval_shape(loop.init, agent, KEY)
            batch = jax.eval_shape(agent.make_memory(loop.env).sample, run.memory, KEY, 0.9)
            return str(jax.make_jaxpr(agent.update)(run.agent, batch, KEY)).count("] = ")

    assert size(16) == size(3) > 100


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("td3", "Spread-v0", {}, "TD3 is for a single agent, but .* multi-agent.* use mappo"),
        ("pqn", "pettingzoo:tests.multi_probes", {}, "PQN is for a single agent"),
        ("maddpg", "Pendulum-v1", {}, "MADDPG is multi-agent, but .* a single agent"),
        ("i3q", "CartPole-v1", {}, "I3Q is multi-agent"),
        ("i3q", "Spread-v0", {}, "I3Q needs a repeated game of two"),
        ("maddpg+icm", "Spread-v0", {}, r"\+icm is for a single agent"),
        ("maddpg", "Tag-v0", {"independent": "agnet_0"}, "unknown agent 'agnet_0'; did you mean"),
        ("maddpg", "SpeakerListener-v0", {"share_weights": True}, "no two of .* are alike"),
        ("i3q", "MatrixGame-v0", {"eval_agents": "rows"}, "did you mean row"),
        ("td3", "Pendulum-v1", {"eval_agents": "row"}, "eval_agents needs"),
        ("i3q", "MatrixGame-v0", {"player": "constant", "constant_move": 2}, "must be below 2"),
    ],
)
def test_what_cannot_work_is_refused_by_name(algorithm, env, settings, message, tmp_path):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.train(algorithm, env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
