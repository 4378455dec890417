"""Recurrent PPO: where its hidden state goes, and where it must not."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from benchmarks.memory_tasks import Cue
from jaxrl.ops.trees import named_leaves
from tests.probes import KEY, UNIT, Probe, fit, gather, small
from tests.runs.tools import StopHereError, assert_same_run, resume, saved_arrays, stop_at, train


class Sum(nn.Module):
    """A cell that adds up its inputs, from 100."""

    @nn.compact
    def __call__(self, carry, x):
        carry = carry + x * self.param("w", nn.initializers.ones, ())
        return carry, carry

    def initialize_carry(self, key, input_shape):
        return jnp.full(input_shape, 100.0)


class Scaled(nn.Module):
    factor: float = 1.0

    @nn.compact
    def __call__(self, x):
        return self.factor * x * self.param("w", nn.initializers.ones, ())


def summing(**settings):
    """Its value is the sum, and its mean action a thousandth of that."""
    networks = {"recurrent": Sum(), "actor": Scaled(1e-3), "critic": Scaled()}
    return small("ppo", **networks, normalize_obs=False, **settings)


class Ragged(jaxrl.Environment):
    """Observes 1. Each step may terminate, be cut, or give NaN."""

    spec = jaxrl.EnvSpec(jaxrl.Box(-np.inf, np.inf, (1,)), UNIT, 5)

    def reset(self, key, params):
        return (), jnp.ones(1)

    def step(self, state, action, key, params):
        fate = jax.random.randint(key, (), 0, 8)
        return (), jaxrl.TimeStep(jnp.where(fate == 0, jnp.nan, jnp.ones(1)), action[0], fate == 1)


class HostRagged(gymnasium.Env):
    """As `Ragged`, but it may also start on NaN, and go on as if it had not."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([np.nan if self.np_random.integers(4) == 0 else 1]), {}

    def step(self, action):
        fate = self.np_random.integers(8)
        return np.float32([np.nan if fate == 0 else 1]), 0.0, fate == 1, fate == 2, {}


def assert_each_carry_is_of_its_own_episode(carry, terminated, truncated, valid):
    assert min(terminated.sum(), truncated.sum(), (~valid).sum()) > 0
    ended = terminated | truncated | ~valid
    assert (ended.any(axis=1) & ~ended.all(axis=1)).any()
    steps = np.zeros(valid.shape[1])
    for time in range(len(valid)):
        np.testing.assert_array_equal(carry[time, :, 0], np.where(valid[time], 100 + steps, 0))
        steps = np.where(ended[time], 0, steps + 1)


def test_no_hidden_state_crosses_an_end_or_a_nan_and_none_is_lost_to_another_environments_reset():
    _, rollout, _ = jax.device_get(gather(summing(), Ragged(), 4, 32))
    for carry in rollout.extras["carry"].values():
        flags = rollout.terminated, rollout.truncated, rollout.valid
        assert_each_carry_is_of_its_own_episode(carry, *flags)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(NaN|dropped|finite)")
def test_the_same_holds_in_python_environments(tmp_path):
    agent = summing(update_every=32, epochs=1)
    train(agent, HostRagged, steps=128, num_envs=4, eval_every=0, out=tmp_path)
    arrays = {name: x[0] for name, x in saved_arrays(tmp_path).items()}
    names = "extras.carry.actor", "terminated", "truncated", "valid"
    assert_each_carry_is_of_its_own_episode(*(arrays[f"state.memory.{x}"] for x in names))


def test_the_value_at_a_time_limit_uses_the_ended_episodes_state():
    agent = summing(gamma=0.5, gae_lambda=0)
    env = Probe(lambda time: time + 1.0, lambda time, action: 0.0, limit=2)
    _, rollout, _ = gather(agent, env, 1, 4)
    rows = jax.jit(agent.estimate_advantages)(agent.init(KEY, env.spec), rollout)
    # It observes 1, 2 and at last 3. From a fresh state, that last one would be worth 103.
    np.testing.assert_array_equal(rows.value, [101, 103] * 2)
    np.testing.assert_array_equal(rows.target, [103 / 2, 106 / 2] * 2)


@pytest.mark.slow
def test_the_gradient_reaches_back_to_the_start_of_a_sequence_or_episode_and_no_further():
    def gradient(**settings):
        sizes = {"update_every": 4, "batch_size": 8, "epochs": 1, "max_grad_norm": None}
        agent = summing(gamma=0, optimizer=optax.sgd, learning_rate=1e-3, **sizes, **settings)
        env = Probe(lambda time: 1.0, lambda time, action: 100.0 + time, 3)
        state, _ = fit(agent, env, 8, num_envs=2)
        return (1 - state.agent.critic.params["cell"]["w"]) / 1e-3

    # Every value is 1 too high, and its slope counts the steps that the gradient passes.
    assert gradient() == pytest.approx(2 * np.mean([1, 2, 3, 1]), rel=1e-3)
    assert gradient(sequence_length=2) == pytest.approx(2 * np.mean([1, 2, 1, 1]), rel=1e-3)


def nnx_cell(rngs):
    """The quick tests also run on the newest JAX, which NNX may not support yet."""
    from flax import nnx

    return nnx.GRUCell(6, 8, rngs=rngs)


@pytest.mark.slow(in_ci="lstm|nnx")
@pytest.mark.parametrize(
    "settings",
    [
        {"recurrent": "lstm"},
        {"recurrent": "gru", "sequence_length": 4},
        {"recurrent": nnx_cell, "trunk_hidden": 6},
    ],
    ids=["lstm", "gru", "nnx"],
)
def test_the_ratio_is_one_on_the_first_minibatch(settings):
    sizes = {"epochs": 1, "batch_size": 64, "recurrent_size": 8}
    agent = small("ppo", learning_rate=0.1, clip_range=1e-4, **sizes, **settings)
    _, metrics = fit(agent, Ragged(), steps=640, num_envs=4)
    assert metrics["dropped_transitions"].sum() > 0
    assert not metrics["clip_fraction"].any()


class Glimpse(jaxrl.Environment):
    """Has an image, a mask and a privileged part."""

    parts = {  # noqa: RUF012
        "eye": jaxrl.Box(0, 255, (6, 6), np.uint8),
        "action_mask": jaxrl.MultiBinary(3),
        "privileged_state": jaxrl.Box(-1, 1, (5,)),
    }
    spec = jaxrl.EnvSpec(jaxrl.Dict(parts), jaxrl.Discrete(3), 5)

    def reset(self, key, params):
        mask = jnp.arange(3) != jax.random.randint(key, (), 0, 3)
        eye = jax.random.bits(key, (6, 6), jnp.uint8)
        return (), {"eye": eye, "action_mask": mask, "privileged_state": jnp.ones(5)}

    def step(self, state, action, key, params):
        return (), jaxrl.TimeStep(self.reset(key, params)[1], action == 0)


@pytest.mark.slow(in_ci="shared")
@pytest.mark.parametrize("share_cnn", [True, False], ids=["shared", "separate"])
def test_the_contract_holds_with_images_masks_and_a_privileged_critic(share_cnn):
    sizes = {"cnn": ["2/3/3"], "cnn_features": 7, "recurrent_size": 4}
    agent = small("ppo", recurrent="gru", share_cnn=share_cnn, sequence_length=4, **sizes)
    jaxrl.testing.check_agent(agent, Glimpse())
    shapes = named_leaves(jax.eval_shape(lambda: agent.init(KEY, Glimpse.spec)))
    assert shapes["actor.params.cell.ir.kernel"].shape == (7, 4)
    assert shapes["critic.params.cell.ir.kernel"].shape == (7 + 5, 4)


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_a_cue_is_learned_and_kept_by_the_policy_until_reset():
    sizes = {"update_every": 8, "batch_size": 64, "recurrent_size": 8, "learning_rate": 1e-2}
    agent = small("ppo", recurrent="gru", **sizes)
    state = fit(agent, Cue(3), 12_800, num_envs=16)[0].agent
    policy = jaxrl.Policy(agent, state)

    def answers(cues, done=None):
        policy(np.float32([[cue, 0] for cue in cues]))
        policy(np.zeros((2, 2)))
        if done:
            policy.reset(done)
            policy(np.float32([[1, 0], [0, 0]]))
        policy(np.zeros((2, 2)))
        return policy(np.float32([[0, 1]] * 2)).tolist()

    assert answers([-1, 1]) == [0, 1]
    policy.reset()
    assert answers([1, -1]) == [1, 0]
    policy.reset()
    assert answers([-1, -1], done=[True, False]) == [1, 0]
    with pytest.raises(jaxrl.InputError, match="a memory"):
        jax.jit(policy)(jnp.zeros(2))


@pytest.mark.slow(in_ci="devices")
@pytest.mark.parametrize("layout", [{"num_seeds": 2}, {"devices": 2}], ids=["seeds", "devices"])
def test_a_resume_in_the_middle_of_episodes_is_exact(layout, tmp_path):
    agent = small("ppo", recurrent="lstm", recurrent_size=4, update_every=8)
    settings = {"steps": 128, "num_envs": 2, "log_every": 32, "checkpoint_every": 32} | layout
    train(agent, out=tmp_path / "whole", **settings)
    with pytest.raises(StopHereError):
        train(agent, out=tmp_path / "cut", callback=stop_at(64), **settings)
    assert saved_arrays(tmp_path / "cut")["state.collector.carry.actor.0"].all()
    resume(tmp_path / "cut")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


class Stack(nn.Module):
    def setup(self):
        self.cells = [nn.GRUCell(3), nn.GRUCell(2)]

    def __call__(self, carry, x):
        first, x = self.cells[0](carry[0], x)
        second, x = self.cells[1](carry[1], x)
        return (first, second), x

    def initialize_carry(self, key, input_shape):
        return tuple(cell.initialize_carry(key, input_shape) for cell in self.cells)


@pytest.mark.slow
def test_a_stack_of_cells_traces_with_the_default_sizes_on_two_devices():
    agent, spec = jaxrl.PPO(recurrent=Stack()), Ragged.spec
    assert [x.shape for x in agent.init_carry(5, spec)["actor"]] == [(5, 3), (5, 2)]

    def update(key):
        state, (_, rollout, _) = agent.init(key, spec), gather(agent, Ragged(), 2, 2048)
        return agent.update(state, rollout, key)[1]["kl"]

    on_two = jax.vmap(update, axis_name=jaxrl.REPLICA_AXIS)
    assert jax.eval_shape(on_two, jax.random.split(KEY)).shape == (2,)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recurrent": "rnn"}, "gru"),
        ({"recurrent": "gru", "update_every": 24}, "set a sequence_length"),
        ({"recurrent": Scaled()}, "needs initialize_carry"),
        ({"trunk": Scaled(), "trunk_hidden": 4}, "only one"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        fit(small("ppo", **settings), "CartPole-v1", 96, num_envs=2)
