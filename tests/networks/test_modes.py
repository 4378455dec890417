"""Linen networks with BatchNorm or dropout, however they take their mode."""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.networks.modes import COLLECTIONS, grad, weights, with_acting_outputs
from jaxrl.ops.trees import named_leaves, take
from tests.agents.test_recurrent import Ragged
from tests.networks.tools import (
    HALF,
    MOVED,
    ONES,
    ROWS,
    ReportsRatio,
    assert_normalizes,
    first_update,
    modes_with_dropout,
    one_step,
    outputs_by_mode,
    spread,
)
from tests.probes import KEY, UNIT, fit, flat, gather, small, task_for


class ByArgument(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        return nn.BatchNorm(not training, **HALF)(x)


class ByAttribute(nn.Module):
    deterministic: bool = True

    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(**HALF)(x, self.deterministic)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return Subclass(use_running_average=not train, **HALF)(x)


class Subclass(nn.BatchNorm):
    pass


class SetUp(nn.Module):
    training: bool = False

    def setup(self):
        self.norm = nn.BatchNorm(not self.training, **HALF)

    def __call__(self, x):
        return self.norm(x)


class Encoder(nn.Module):
    def __call__(self, x):
        return self.encode(x)

    @nn.compact
    def encode(self, x, train=False):
        return nn.Sequential([nn.BatchNorm(**HALF)])(x)


class Calls(nn.Module):
    """Runs `code(x)`, and takes no mode."""

    code: Any

    @nn.compact
    def __call__(self, x):
        return self.code(x)


class Passes(nn.Module):
    """Runs `code(x, train)`."""

    code: Any

    @nn.compact
    def __call__(self, x, train):
        return self.code(x, train)


UNSET = {
    "argument": ByArgument(),
    "attribute": ByAttribute(),
    "layer": nn.Sequential([nn.BatchNorm(**HALF)]),
    "in a block": nn.Sequential([Block()]),
    "in a block's setup": nn.Sequential([SetUp()]),
    "another method": Encoder(),
    "not passed on": Passes(lambda x, train: Block()(x)),
    "passed on": Passes(lambda x, train: SetUp(train)(x)),
    "remat": nn.remat(Block)(),
    "jit": nn.jit(Block)(),
}
FROZEN = {
    "layer": nn.Sequential([nn.BatchNorm(True, **HALF)]),
    "argument": Calls(lambda x: Block()(x, train=False)),
    "attribute": Passes(lambda x, train: SetUp(training=False)(x)),
    "handed on": Calls(lambda x: Passes(lambda x, train: SetUp(train)(x))(x, False)),
    "unset inside": Calls(lambda x: Passes(lambda x, train: Encoder()(x))(x, False)),
    "another method": Calls(lambda x: Encoder().encode(x, train=False)),
}
ON_THE_BATCH = {
    "layer": nn.BatchNorm(use_running_average=False, **HALF),
    "argument": Calls(lambda x: Block()(x, True)),
    "in a frozen part": Calls(lambda x: Passes(lambda x, train: Block()(x, True))(x, False)),
}


@pytest.mark.parametrize("name", UNSET)
def test_batch_norm_trains_on_the_batch_and_acts_on_its_running_statistics(name):
    assert_normalizes(UNSET[name], {"training"})


@pytest.mark.parametrize("name", FROZEN)
def test_a_part_that_is_written_for_inference_stays_so(name):
    assert_normalizes(FROZEN[name], set())


@pytest.mark.parametrize("name", ON_THE_BATCH)
def test_a_part_that_is_written_for_training_stays_so_except_in_acting(name):
    assert_normalizes(ON_THE_BATCH[name], {"training", "target"})


def test_a_module_that_sets_all_its_flags_runs_as_in_plain_flax():
    def code(x, train):
        live = ByAttribute(deterministic=not train)(x)
        return live + SetUp(False)(x * x) + Block()(x + live, train) + Block()(-x, True)

    module = Passes(code)
    outputs, collections = outputs_by_mode(module, ROWS)
    variables = module.init(KEY, ROWS, False)
    trained, moved = module.apply(variables, ROWS, True, mutable=["batch_stats"])
    target, _ = module.apply(variables | moved, ROWS, False, mutable=["batch_stats"])
    found = outputs["training"], outputs["target"], collections
    chex.assert_trees_all_close(found, (trained, target, moved), atol=1e-6)


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: lambda x: jax.lax.map(f, x)])
def test_calls_under_a_transform_are_averaged(transform):
    batches = jnp.stack([ROWS, 3 * ROWS])
    _, params, _ = one_step(ByArgument(), lambda call: (transform(call)(batches).sum(), {}))
    np.testing.assert_allclose(flat(params[COLLECTIONS]), [(4 + 12) / 4, 0.5 + (9 + 81) / 4])


def test_batch_statistics_are_those_of_all_devices_together():
    def step(rows):
        return one_step(UNSET["in a block"], lambda call: spread(call, rows))[1:]

    params, metrics = jax.jit(jax.pmap(step, jaxrl.REPLICA_AXIS))(ROWS.reshape(2, 2, 1))
    np.testing.assert_allclose(metrics["spread"], 1)
    for device in range(2):
        np.testing.assert_allclose(flat(take(params[COLLECTIONS], device)), MOVED)


def test_dropout_draws_anew_in_training_and_needs_a_key():
    def kept(call):
        output = call(ONES)
        return output.sum(), {"kept": output[:, 0]}

    module = nn.Sequential([nn.Dense(1), jnp.ones_like, nn.Dropout(0.5)])
    _, params, first = one_step(module, kept, KEY)
    _, _, second = one_step(module, kept, jax.random.key(1))
    assert set(first["kept"].tolist()) == {0, 2}
    assert (first["kept"] != second["kept"]).any()
    # So a checkpoint has only the weights.
    assert named_leaves(params).keys() == named_leaves(weights(params)).keys()
    with pytest.raises(jaxrl.InputError, match="key="):
        one_step(module, kept)


class Drops(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5)(x)


ALL_BUT_DETERMINISTIC = {"training", "target", "exploring"}


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Dropout(0.5), {"training"}),
        (nn.jit(Drops)(), {"training"}),
        (nn.Dropout(0.5, deterministic=True), set()),
        (nn.Dropout(0.5, deterministic=False), ALL_BUT_DETERMINISTIC),
        (Calls(lambda x: nn.Dropout(0.5)(x, False)), ALL_BUT_DETERMINISTIC),
    ],
    ids=["unset", "jit", "off", "on", "on by argument"],
)
def test_dropout_is_as_written_except_in_deterministic_actions(layer, expected):
    module = nn.Sequential([nn.Dense(1), layer])
    assert modes_with_dropout(module) == expected
    # Once more, since `nn.jit` keeps its traces.
    assert modes_with_dropout(module) == expected


class Counts(nn.Module):
    start: Any = 0

    @nn.compact
    def __call__(self, x, train):
        count = self.variable("batch_stats", "count", lambda: self.start)
        has_trained = self.variable("batch_stats", "has_trained", lambda: False)
        mean = self.variable("batch_stats", "mean", lambda: 0)
        if train:
            count.value += 1
            has_trained.value = True
            mean.value = (mean.value + x.mean(axis=0)) / 2
        return self.param("scale", lambda key: 1.0) * x - mean.value


@pytest.mark.parametrize("start", [0, 2**24, 0.5])
def test_variables_that_start_as_python_numbers_move_as_in_plain_flax(start):
    module = Counts(start)
    _, params, _ = one_step(module, spread)
    _, moved = module.apply(module.init(KEY, ROWS, False), ROWS, True, mutable=["batch_stats"])
    expected = jax.tree.map(jnp.asarray, moved)
    chex.assert_trees_all_equal(params[COLLECTIONS], expected, strict=True)


@pytest.mark.slow
def test_a_counter_is_carried_through_training_and_into_the_target():
    agent = small("ddpg", actor=nn.Sequential([nn.Dense(1), Counts()]))
    state = fit(agent, "Pendulum-v1", 40)[0].agent
    for params in (state.actor.params, state.actor_target):
        count = params[COLLECTIONS]["batch_stats"]["layers_1"]["count"]
        assert (count.item(), count.dtype) == (state.updates.as_float(), jnp.int32)
        assert count > 1


class Noisy(nn.Module):
    outputs: int = 1

    @nn.compact
    def __call__(self, *inputs, train):
        rows = [x.reshape(len(x), -1) for x in jax.tree.leaves(inputs)]
        x = nn.BatchNorm(not train, momentum=0.5)(jnp.concatenate(rows, axis=1))
        return nn.Dense(self.outputs)(nn.Dropout(0.1, deterministic=not train)(nn.Dense(8)(x)))


NOISY = {
    "ddpg": {"actor": Noisy(), "critic": Noisy()},
    "dqn": {"critic": Noisy(2)},
    "flashsac": {"actor": Noisy(2), "critic": Noisy(101)},
    "maddpg": {"actor": Noisy(5), "critic": Noisy(), "share_weights": True},
    "ppo": {"trunk": Noisy(4), "actor": Noisy(), "critic": Noisy()},
    "pqn": {"critic": Noisy(2)},
    "sac": {"actor": Noisy(2), "critic": Noisy()},
    "td3": {"actor": Noisy(), "critic": Noisy()},
}


@pytest.mark.slow(in_ci="maddpg|td3")
@pytest.mark.parametrize("algorithm", NOISY)
def test_every_networks_statistics_move_in_training_and_reach_no_optimiser(algorithm):
    settings = NOISY[algorithm] | ({"target_every": 1} if algorithm == "dqn" else {})
    state = fit(small(algorithm, **settings), task_for(algorithm), 48)[0].agent
    means = {name: x for name, x in named_leaves(state).items() if name.endswith("Norm_0.mean")}
    assert means
    assert all(mean.any() for mean in means.values())
    assert not any("optimizer_state" in name for name in means)


class Watched(nn.Module):
    """Notes whether its explicit dropout is on, in each call that `calls` is traced with."""

    outputs: int
    calls: Any

    @nn.compact
    def __call__(self, *inputs, train):
        x = Noisy(self.outputs)(*inputs, train=train)
        dropped = nn.Dropout(0.5, deterministic=False)(x)
        self.calls(dropped is not x)
        return dropped


# PPO has no targets, and must act on the policy that its ratio compares with.
@pytest.mark.parametrize("algorithm", [name for name in NOISY if name != "ppo"])
def test_every_agent_keeps_explicit_dropout_in_all_but_deterministic_actions(algorithm):
    calls = []
    settings = {
        name: Watched(x.outputs, calls.append) if isinstance(x, Noisy) else x
        for name, x in NOISY[algorithm].items()
    }
    agent = small(algorithm, **settings)
    env = jaxrl.make_env(task_for(algorithm))
    state = jax.eval_shape(lambda: agent.init(KEY, env.spec))
    obs = env.spec.example_obs(1)
    carry = agent.init_carry(1, env.spec)

    def dropout_in(function):
        calls.clear()
        jax.eval_shape(function, state)
        return set(calls)

    def explore_and_update(state):
        memory = agent.make_memory(env)
        _, rollout, _ = gather(agent, env, 1, 16, state=state)
        batch = memory.sample(memory.add(memory.init(rollout), rollout), KEY, 0.9)
        return agent.update(state, batch, KEY)

    assert dropout_in(explore_and_update) == {True}
    assert dropout_in(lambda state: agent.act(state, obs, carry, KEY, explore=False)) == {False}


def test_each_critic_and_each_target_draws_a_mask_of_its_own():
    critic = nn.Sequential([lambda obs, action: obs, nn.Dense(1), nn.Dropout(0.5, (), False)])
    agent = small("sac", critic=critic)
    state = agent.init(KEY, jaxrl.EnvSpec(UNIT, UNIT))
    fixed = agent.in_inference_mode(state, KEY)
    values = agent.apply_critics(state, fixed.critic.params + fixed.critic_target, ONES, ONES)
    assert len(np.unique(values == 0, axis=0)) == 4


class NoisyCell(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        x = nn.Dropout(0.5, deterministic=False)(nn.BatchNorm()(x))
        carry = jnp.tanh(nn.Dense(4)(jnp.concatenate([carry, x], axis=1)))
        return carry, carry

    def initialize_carry(self, key, input_shape):
        return jnp.zeros((input_shape[0], 4))


@pytest.mark.slow
def test_ppos_ratio_is_1_on_the_first_minibatch_and_its_statistics_move():
    agent = ReportsRatio(**NOISY["ppo"], recurrent=NoisyCell(), value_clip_range=1)
    before, after, metrics = first_update(agent)
    assert metrics["log_ratio"] == pytest.approx(0, abs=1e-5)
    assert metrics["value_change"] == pytest.approx(0, abs=1e-5)
    for part in ("encoder", "cell", "network"):
        old, new = (flat(x.actor.params[part][COLLECTIONS]) for x in (before, after))
        assert (old != new).all()


def test_ppos_policy_has_the_outputs_of_acting_and_the_gradients_of_training():
    module = nn.Sequential([nn.Dense(1), nn.BatchNorm(), nn.Dropout(0.5, deterministic=False)])
    params = jaxrl.init_network(module, KEY, ROWS)

    def gradients_and_output(mark):
        def loss(params):
            output = jaxrl.call_network(module, mark(params), ROWS)
            return (output * ROWS).sum(), {"output": output}

        gradients, metrics, _ = grad(loss, params, KEY)
        return gradients, metrics["output"]

    gradients, output = gradients_and_output(with_acting_outputs)
    np.testing.assert_array_equal(output, jaxrl.call_network(module, params, ROWS))
    chex.assert_trees_all_equal(gradients, gradients_and_output(lambda params: params)[0])
    assert flat(gradients).any()


def test_invalid_steps_stay_out_of_batch_statistics():
    agent = small("ppo", critic=nn.BatchNorm(momentum=0), normalize_obs=False)
    state, metrics = fit(agent, Ragged(), 64, num_envs=4)
    assert metrics["dropped_transitions"].sum() > 0
    np.testing.assert_array_equal(flat(state.agent.critic.params[COLLECTIONS]), [1, 0])


class Odd(nn.Module):
    habit: str

    @nn.compact
    def __call__(self, x):
        if self.habit == "draws":
            x += jax.random.normal(self.make_rng("noise"))
        if self.habit == "sows":
            self.sow("losses", "size", x.sum())
        if self.habit == "counts":
            self.variable("totals", "calls", lambda: 0).value += 1
        if self.habit == "keeps a key":
            self.variable("noise", "key", jax.random.key, 0)
        return nn.Dense(1)(x)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Odd("draws"), "draws random numbers while acting"),
        (Odd("counts"), "changes its variables while acting"),
        (Odd("keeps a key"), "noise.key, which must hold numbers"),
        (Odd("sows"), "sow"),
        (ByArgument, r"pass ByArgument\(\)"),
    ],
)
def test_modules_that_would_learn_wrongly_are_refused(module, message):
    with pytest.raises(jaxrl.InputError, match=message):
        small("td3", actor=module).init(KEY, jaxrl.EnvSpec(UNIT, UNIT))
