import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.multi.i3q import prediction_loss
from tests.probes import KEY, fit, flat, gather, small

PENNIES = jaxrl.make_env("MatchingPennies-v0")


def moves(agent, env=PENNIES, num_envs=1, steps=6, **options):
    rows = gather(agent, env, num_envs, steps, **options)[1]
    return rows, *(rows.action[name][..., 0] for name in ("row", "column"))


def test_the_prediction_loss_is_the_cross_entropy():
    logits = jnp.log(jnp.array([[0.25, 0.75], [0.5, 0.5]]))
    found = prediction_loss(logits, jnp.array([1, 0]), jnp.ones(2, bool)).mean()
    assert found == pytest.approx(-(np.log(0.75) + np.log(0.5)) / 2)


@pytest.mark.slow
def test_the_fixed_players_and_the_history_from_before_the_round():
    game = jaxrl.make_env("MatrixGame-v0", payoffs=np.eye(3))
    rows, row, column = moves(small("i3q", player="tit_for_tat", opponent="alternating"), game)
    assert (row[:, 0].tolist(), column[:, 0].tolist()) == ([0, 0, 1, 2, 0, 1], [0, 1, 2, 0, 1, 2])
    seen = rows.obs["groups"]["row"]["opponent_moves"][:3, 0, 0]
    assert (seen @ jnp.arange(1, 4)).tolist() == [[0, 0], [0, 1], [1, 2]]
    assert (moves(small("i3q", opponent="constant", constant_move=1))[2] == 1).all()


@pytest.mark.parametrize(
    ("settings", "share"),
    [({"epsilon": 0.2}, 0.9), ({"exploration": "boltzmann", "temperature": 0.5}, 0.881)],
)
def test_exploration_takes_the_better_move_at_its_rate_by_the_target(settings, share):
    agent = small("i3q", player="stateless", opponent="constant", **settings)
    state = agent.init(KEY, PENNIES.spec)
    slow = state.players["row"].replace(target={"params": {"values": jnp.array([0.0, 1.0])}})
    _, row, _ = moves(agent, num_envs=4000, state=state.replace(players={"row": slow}))
    assert row.mean() == pytest.approx(share, abs=0.01)


def test_a_player_learns_as_a_critic():
    settings = {"critic_learning_rate": 0.5, "max_grad_norm": 4, "critic_max_grad_norm": 1}
    agent = jaxrl.I3Q(player="stateless", opponent="constant", optimizer=optax.sgd, **settings)
    spec = PENNIES.spec
    obs, action = spec.example_obs(1), spec.stack(dict.fromkeys(spec.agents, jnp.ones(1, int)))
    obs |= {"status": jnp.ones_like(obs["status"])}
    batch = jaxrl.Batch(obs, action, jnp.full((1, 2), 10.0), jnp.zeros(1), obs)
    after, _ = agent.update(agent.init(KEY, spec), batch, KEY)
    assert flat(after.players["row"].network.params).tolist() == [0, 0.5 * 1]


@pytest.mark.slow
def test_rewards_teach_the_q_network_and_never_the_model():
    agent = small("i3q", optimizer=optax.sgd)
    state = jax.jit(lambda: agent.init(KEY, PENNIES.spec))()
    rows = jax.tree.map(lambda leaf: leaf[:, 0], moves(agent, state=state)[0])

    @jax.jit
    def learn(reward):
        batch = jaxrl.Batch(rows.obs, rows.action, reward, jnp.zeros(6), rows.next_obs)
        return agent.update(state, batch, KEY)[0].players["row"].network.params["params"]

    first, second = learn(rows.reward), learn(-rows.reward)
    differing = {name for name in first if (flat(first[name]) != flat(second[name])).any()}
    assert differing == {"Dense_0", "Dense_1"} < first.keys()


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_the_model_beats_an_alternating_opponent_and_the_values_are_the_payoffs():
    agent = jaxrl.I3Q(opponent="alternating", learning_rate_decay="linear")
    state = fit(agent, PENNIES, steps=4000)[0].agent
    rows, _, column = moves(agent, steps=8, state=state)
    obs = jax.tree.map(lambda leaf: leaf[2:, 0], rows.obs)
    coming = np.eye(2)[column[2:, 0]]
    np.testing.assert_allclose(agent.predict(state, obs)["row"], coming, atol=0.01)
    np.testing.assert_allclose(agent.q_values(state, obs)["row"], 2 * coming - 1, atol=0.05)
