"""Networks with BatchNorm or dropout, in Linen and NNX, however they take their mode."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrl
from jaxrl.networks.modes import COLLECTIONS, weights
from jaxrl.ops.trees import named_leaves, take
from tests.agents.test_recurrent import Ragged
from tests.export.policies import run_model
from tests.probes import KEY, UNIT, fit, flat, small, task_for
from tests.runs.tools import StopHereError, assert_same_run, resume, stop_at, train

ROWS = jnp.float32([[1], [1], [7], [7]])
HALF = {"momentum": 0.5, "epsilon": 0}


class ByArgument(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        return nn.BatchNorm(not training, **HALF)(x)


class ByAttribute(nn.Module):
    deterministic: bool = True

    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(**HALF)(x, self.deterministic)


class Nested(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.BatchNorm(1, rngs=rngs, **HALF)])

    def __call__(self, x):
        return self.layers[0](x)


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


NORMS = {
    "in a block": nn.Sequential([Block()]),
    "in a block's setup": nn.Sequential([SetUp()]),
    "remat": nn.remat(Block)(),
    "argument": ByArgument(),
    "attribute": ByAttribute(),
    "unset": nn.Sequential([nn.BatchNorm(**HALF)]),
    "always training": nn.BatchNorm(use_running_average=False, **HALF),
    "nnx": Nested(nnx.Rngs(0)),
    "nnx class": Nested,
}


def one_step(module, loss, key=None):
    """The network, its parameters after a step on `loss(call)`, and the metrics."""
    agent = jaxrl.TD3(actor=module, optimizer=lambda rate: optax.sgd(0.0))
    network = agent.make_network(jaxrl.EnvSpec(UNIT, UNIT), 1)
    learner = agent.init_learner(jaxrl.init_network(network, KEY, ROWS))

    def objective(params):
        return loss(lambda x: jaxrl.call_network(network, params, x))

    learner, metrics = agent.minimize(objective, learner, None, key=key)
    return network, learner.params, metrics


def spread(call, rows=ROWS):
    return call(rows).sum(), {"spread": jnp.abs(call(rows)).mean()}


@pytest.mark.parametrize("name", NORMS)
def test_batch_norm_trains_on_the_batch_and_acts_on_its_running_statistics(name):
    network, params, metrics = one_step(NORMS[name], spread)
    assert metrics["spread"] == pytest.approx(1)
    # Halfway from a mean of 0 and a variance of 1, to 4 and 9. Two calls count as one.
    np.testing.assert_allclose(flat(params[COLLECTIONS]), [2, 5])
    acted = jaxrl.call_network(network, params, ROWS[:1])
    np.testing.assert_allclose(acted, [[(1 - 2) / np.sqrt(5)]], rtol=1e-6)


def test_a_layer_that_is_written_for_inference_stays_so():
    _, params, _ = one_step(nn.Sequential([nn.BatchNorm(True)]), spread)
    np.testing.assert_array_equal(flat(params[COLLECTIONS]), [0, 1])


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: lambda x: jax.lax.map(f, x)])
def test_calls_under_a_transform_are_averaged(transform):
    batches = jnp.stack([ROWS, 3 * ROWS])
    _, params, _ = one_step(ByArgument(), lambda call: (transform(call)(batches).sum(), {}))
    np.testing.assert_allclose(flat(params[COLLECTIONS]), [(4 + 12) / 4, 0.5 + (9 + 81) / 4])


@pytest.mark.parametrize("name", ["in a block", "nnx"])
def test_batch_statistics_are_those_of_all_devices_together(name):
    def step(rows):
        return one_step(NORMS[name], lambda call: spread(call, rows))[1:]

    params, metrics = jax.jit(jax.pmap(step, jaxrl.REPLICA_AXIS))(ROWS.reshape(2, 2, 1))
    np.testing.assert_allclose(metrics["spread"], 1)
    for device in range(2):
        np.testing.assert_allclose(flat(take(params[COLLECTIONS], device)), [2, 5])


class ByHand(nnx.Module):
    def __init__(self, rngs, always=False):
        self.unused = nnx.Param(jnp.ones(1))
        self.training = False
        self.always = always

    def __call__(self, x, rngs):
        is_noisy = self.training or self.always
        return 2.0 * jax.random.bernoulli(rngs(), shape=x.shape) if is_noisy else jnp.ones_like(x)


@pytest.mark.parametrize(
    "module",
    [
        nn.Sequential([nn.Dense(1), jnp.ones_like, nn.Dropout(0.5)]),
        lambda rngs: nnx.Sequential(
            nnx.Linear(1, 1, rngs=rngs), jnp.ones_like, nnx.Dropout(0.5, rngs=rngs)
        ),
        ByHand,
    ],
    ids=["linen", "nnx", "by hand"],
)
def test_dropout_draws_anew_in_training_and_not_at_all_in_acting(module):
    def kept(call):
        output = call(jnp.ones((64, 1)))
        return output.sum(), {"kept": output[:, 0]}

    network, params, first = one_step(module, kept, KEY)
    _, _, second = one_step(module, kept, jax.random.key(1))
    assert set(first["kept"].tolist()) == {0, 2}
    assert (first["kept"] != second["kept"]).any()
    np.testing.assert_array_equal(jaxrl.call_network(network, params, ROWS), 1)
    # So a checkpoint has only the weights.
    assert named_leaves(params).keys() == named_leaves(weights(params)).keys()
    with pytest.raises(jaxrl.InputError, match="key="):
        one_step(module, kept)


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


@pytest.mark.slow(in_ci="^(?!maddpg|td3)")
@pytest.mark.parametrize("algorithm", NOISY)
def test_every_agent_hands_its_networks_a_key_and_keeps_statistics_from_its_optimiser(algorithm):
    run = jaxrl.make_train(small(algorithm, **NOISY[algorithm]), task_for(algorithm), steps=64)
    names = [x for x in named_leaves(jax.eval_shape(run, KEY)[0].agent) if "batch_stats" in x]
    assert names
    assert not any("optimizer_state" in name for name in names)


@pytest.mark.slow(in_ci="maddpg|td3")
@pytest.mark.parametrize("algorithm", NOISY)
def test_every_networks_statistics_move_in_training(algorithm):
    state = fit(small(algorithm, **NOISY[algorithm]), task_for(algorithm), 48)[0].agent
    means = [x for name, x in named_leaves(state).items() if name.endswith("BatchNorm_0.mean")]
    assert all(mean.any() for mean in means)
    assert means


def test_invalid_steps_stay_out_of_batch_statistics():
    agent = small("ppo", critic=nn.BatchNorm(momentum=0), normalize_obs=False)
    state, metrics = fit(agent, Ragged(), 64, num_envs=4)
    assert metrics["dropped_transitions"].sum() > 0
    np.testing.assert_array_equal(flat(state.agent.critic.params[COLLECTIONS]), [1, 0])


class Actor(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.last = nnx.Linear(3, 1, rngs=rngs)

    def __call__(self, obs):
        return self.last(self.dropout(self.norm(obs)))


@pytest.mark.slow
def test_statistics_are_saved_and_exported_and_never_move_in_evaluation(tmp_path):
    agent = small("ddpg", actor=Actor(nnx.Rngs(0)), critic=Noisy())
    settings = {"steps": 96, "log_every": 16, "checkpoint_every": 16}
    run = train(agent, out=tmp_path / "whole", eval_every=16, **settings)
    with pytest.raises(StopHereError):
        train(agent, out=tmp_path / "cut", eval_every=16, callback=stop_at(64), **settings)
    resume(tmp_path / "cut", agent=agent)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    unevaluated = train(agent, eval_every=0, **settings)
    np.testing.assert_array_equal(flat(unevaluated.agent_state), flat(run.agent_state))

    policy = jaxrl.load(tmp_path / "whole", agent=agent).policy()
    module = agent.actor.to_nnx(policy.state.actor.params)
    assert module.norm.mean[...].all()
    obs = np.float32([[1, 0, 2], [0, 1, -1]])
    expected = 2 * np.tanh(module(obs))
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


class Odd(nn.Module):
    habit: str

    @nn.compact
    def __call__(self, x):
        if self.habit == "draws":
            x += jax.random.normal(self.make_rng("noise"))
        if self.habit == "sows":
            self.sow("losses", "size", x.sum())
        if self.habit in ("counts", "sums"):
            start = 0 if self.habit == "counts" else 0.0
            self.variable("totals", "calls", jnp.array, start).value += 1
        return nn.Dense(1)(x)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Odd("draws"), "draws random numbers while acting"),
        (ByHand(None, always=True), "draws random numbers while acting"),
        (Odd("sums"), "changes its variables while acting"),
        (Odd("counts"), "totals.calls, which must hold floats"),
        (Odd("sows"), "sow"),
        (ByArgument, r"pass ByArgument\(\)"),
        (nnx.Linear, "a function of `rngs`"),
    ],
)
def test_modules_that_would_learn_wrongly_are_refused(module, message):
    with pytest.raises(jaxrl.InputError, match=message):
        small("td3", actor=module).init(KEY, jaxrl.EnvSpec(UNIT, UNIT))
