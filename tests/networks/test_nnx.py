"""NNX networks: their modes, their starting weights, and their arrays in the state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrl
from jaxrl.networks.modes import COLLECTIONS, any_has_modes
from jaxrl.ops.trees import named_leaves, take
from tests.export.policies import run_model
from tests.networks.tools import (
    HALF,
    MOVED,
    ROWS,
    ReportsRatio,
    assert_normalizes,
    first_update,
    modes_with_dropout,
    one_step,
    outputs_by_mode,
    spread,
)
from tests.probes import KEY, UNIT, flat, small
from tests.runs.tools import StopHereError, assert_same_run, resume, stop_at, train

RNGS = nnx.Rngs(0)


def norm(**settings):
    return nnx.BatchNorm(1, rngs=RNGS, **HALF, **settings)


class Calls(nnx.Module):
    """Runs `code(part, x)`, and takes no mode."""

    def __init__(self, part, code=lambda part, x: part(x)):
        self.part = part
        self.code = code

    def __call__(self, x):
        return self.code(self.part, x)


class Block(nnx.Module):
    def __init__(self):
        self.norm = norm()

    def __call__(self, x, train=True):
        return self.norm(x, use_running_average=not train)

    def encode(self, x, train=True):
        return self.norm(x)


class ByAttribute(nnx.Module):
    def __init__(self, training=False):
        self.training = training
        self.norm = norm()

    def __call__(self, x):
        return self.norm(x, use_running_average=not self.training)


class Compiled(nnx.Module):
    def __init__(self):
        self.block = Block()

    @nnx.jit
    def __call__(self, x):
        return self.block(x)


class Listed(nnx.Module, pytree=False):
    def __init__(self):
        self.blocks = [Block()]

    def __call__(self, x):
        return self.blocks[0](x)


def evaluated(module):
    module.eval()
    return module


UNSET = {
    "layer": Calls(norm()),
    "function": lambda rngs: Calls(nnx.BatchNorm(1, rngs=rngs, **HALF)),
    "argument": Block(),
    "in a block": nnx.Sequential(Calls(Block())),
    "attribute": nnx.Sequential(ByAttribute()),
    "another method": Calls(Block(), lambda part, x: part.encode(x)),
    "remat": Calls(Block(), nnx.remat(lambda part, x: part(x))),
    "jit": Compiled(),
    "no pytree": Listed(),
}
FROZEN = {
    "layer": Calls(norm(use_running_average=True)),
    "eval": Calls(evaluated(Calls(norm()))),
    "argument": Calls(Block(), lambda part, x: part(x, False)),
    "unset inside": Calls(Block(), lambda part, x: part.encode(x, train=False)),
}


@pytest.mark.parametrize("name", UNSET)
def test_batch_norm_trains_on_the_batch_and_acts_on_its_running_statistics(name):
    assert_normalizes(UNSET[name], {"training"})


@pytest.mark.parametrize("name", FROZEN)
def test_a_part_that_is_written_for_inference_stays_so(name):
    assert_normalizes(FROZEN[name], set())


def test_a_part_that_is_called_for_training_stays_so_except_in_acting():
    module = Calls(Block(), lambda part, x: part(x, train=True))
    assert_normalizes(module, {"training", "target"})


class Mixed(nnx.Module):
    def __init__(self):
        self.live = Block()
        self.frozen = Block()
        self.layer = norm(use_running_average=True)
        self.count = nnx.BatchStat(0)

    def __call__(self, x, train):
        if train:
            self.count.set_value(self.count.get_value() + 1)
        return self.live(x, train) + self.frozen(x * x, False) + self.layer(-x)


def test_a_module_that_sets_all_its_flags_runs_as_in_plain_flax():
    module = Mixed()
    outputs, collections = outputs_by_mode(module, ROWS)
    assert (type(module.live), module.count.get_value()) == (Block, 0)
    expected = module(ROWS, True), module(ROWS, False)
    chex.assert_trees_all_close((outputs["training"], outputs["target"]), expected, atol=1e-6)
    np.testing.assert_allclose(flat(collections), flat(nnx.state(module, nnx.BatchStat)))
    assert collections["batch_stats"]["count"].dtype == jnp.int32


def test_batch_statistics_are_those_of_all_devices_together():
    def step(rows):
        return one_step(UNSET["in a block"], lambda call: spread(call, rows), KEY)[1]

    params = jax.vmap(step, axis_name=jaxrl.REPLICA_AXIS)(ROWS.reshape(2, 2, 1))
    np.testing.assert_allclose(flat(take(params[COLLECTIONS], 1)), MOVED)


class ByHand(nnx.Module):
    def __init__(self, rngs, always=False):
        self.unused = nnx.Param(jnp.ones(1))
        self.training = False
        self.always = always

    def __call__(self, x, rngs):
        is_noisy = self.training or self.always
        return 2.0 * jax.random.bernoulli(rngs(), shape=x.shape) if is_noisy else jnp.ones_like(x)


def dropping(code=lambda part, x: part(x), **settings):
    dropout = nnx.Dropout(0.5, rngs=RNGS, **settings)
    return nnx.Sequential(nnx.Linear(1, 1, rngs=RNGS), Calls(dropout, code))


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (dropping(), {"training"}),
        (ByHand, {"training"}),
        (dropping(deterministic=True), set()),
        (
            dropping(lambda part, x: part(x, deterministic=False)),
            {"training", "target", "exploring"},
        ),
    ],
    ids=["unset", "by hand", "off", "on"],
)
def test_dropout_is_as_written_except_in_deterministic_actions(module, expected):
    assert modes_with_dropout(module) == expected


def test_dropout_draws_anew_with_each_key():
    def kept(call):
        output = call(jnp.ones((64, 1)))
        return output.sum(), {"kept": output[:, 0]}

    first, second = (one_step(dropping(), kept, key)[2]["kept"] for key in jax.random.split(KEY))
    assert (first != second).any()


def test_a_module_without_flags_or_statistics_costs_no_modes():
    _, params, _ = one_step(nnx.Linear(1, 1, rngs=RNGS), spread)
    assert not any_has_modes(params)


class Actor(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.last = nnx.Linear(3, 1, rngs=rngs)

    def __call__(self, obs):
        return self.last(self.dropout(self.norm(obs), deterministic=False))


@pytest.mark.slow
def test_statistics_are_saved_resumed_and_exported(tmp_path):
    agent = small("ddpg", actor=Actor(nnx.Rngs(0)))
    settings = {"steps": 96, "log_every": 16, "checkpoint_every": 32, "eval_every": 0}
    train(agent, out=tmp_path / "whole", **settings)
    with pytest.raises(StopHereError):
        train(agent, out=tmp_path / "cut", callback=stop_at(64), **settings)
    resume(tmp_path / "cut", agent=agent)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")

    policy = jaxrl.load(tmp_path / "whole", agent=agent).policy()
    module = agent.actor.to_nnx(policy.state.actor.params)
    assert module.norm.mean[...].all()
    obs = np.float32([[1, 0, 2], [0, 1, -1]])
    expected = 2 * np.tanh(module.last(module.norm(obs)))
    np.testing.assert_allclose([policy(row) for row in obs], expected, atol=1e-5)
    jaxrl.export.write_controller(policy, tmp_path / "policy.onnx")
    np.testing.assert_allclose(run_model(tmp_path / "policy.onnx", obs), expected, atol=1e-5)


class Critic(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(8 + 1, 1, rngs=rngs)

    def __call__(self, obs, action):
        return self.layer(jnp.concatenate([obs, action], axis=1))


def test_an_nnx_module_keeps_its_weights_and_a_function_draws_new_ones_and_twins_differ():
    def kernels(critic, seed):
        spec = jaxrl.EnvSpec(jaxrl.Box(-1, 1, (8,)), UNIT)
        params = small("td3", critic=critic).init(jax.random.key(seed), spec).critic.params
        return [each["layer/kernel"] for each in params]

    module = Critic(nnx.Rngs(0))
    first, twin = kernels(module, 1)
    np.testing.assert_array_equal(first, module.layer.kernel[...])
    assert (first != twin).any()
    assert len({kernel[0, 0].item() for seed in (0, 1) for kernel in kernels(Critic, seed)}) == 4


class Fourier(nnx.Module):
    def __init__(self, rngs):
        self.frequency = jnp.asarray(np.random.default_rng().normal(size=(1, 1)))
        self.scale = nnx.Param(jnp.ones((1, 1)))

    def __call__(self, x):
        return self.scale[...] * jnp.sin(x @ self.frequency)


def test_an_nnx_modules_plain_arrays_are_part_of_the_state():
    _, params, _ = one_step(Fourier, spread)
    expected = np.sin(ROWS * named_leaves(params)["flax_collections.constants.frequency"])
    reopened = jaxrl.TD3(actor=Fourier).actor
    np.testing.assert_allclose(jaxrl.call_network(reopened, params, ROWS), expected, atol=1e-6)


def test_agents_on_one_nnx_module_share_their_programs_until_its_weights_change():
    module = Critic(nnx.Rngs(0))
    first, second = (jaxrl.TD3(critic=module) for _ in range(2))
    module.layer.bias[...] += 1
    assert first == second != jaxrl.TD3(critic=module)


@pytest.mark.slow
def test_ppos_ratio_is_1_on_the_first_minibatch():
    agent = ReportsRatio(actor=Actor)
    _, state, metrics = first_update(agent)
    assert metrics["log_ratio"] == pytest.approx(0, abs=1e-5)
    assert agent.actor.to_nnx(state.actor.params["network"]).norm.mean[...].all()
    with pytest.raises(jaxrl.InputError, match="one network's parameters"):
        agent.actor.to_nnx(state.actor.params)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (ByHand(None, always=True), "draws random numbers while acting"),
        (nnx.Linear, "a function of `rngs`"),
    ],
)
def test_modules_that_would_learn_wrongly_are_refused(module, message):
    with pytest.raises(jaxrl.InputError, match=message):
        small("td3", actor=module).init(KEY, jaxrl.EnvSpec(UNIT, UNIT))
