"""What users change: one loss, an add-on, a memory. They see plain JAX throughout."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.registry import ALGORITHMS, algorithm_name
from jaxrl.networks.mlp import MLP
from jaxrl.training.loop import Loop
from tests.agents.add_ons import test_her
from tests.probes import KEY, ON_POLICY, Q_LEARNERS, SINGLE, counter, flat, gather, small, task_for
from tests.runs.tools import saved_arrays


def as_subclass(agent, **methods):
    return type("Mine", (type(agent),), methods)(**agent.as_dict())


def example(agent, algorithm):
    """A fresh state, and the input of an update."""
    env = jaxrl.make_env(task_for(algorithm))
    state = jax.jit(lambda: agent.init(KEY, env.spec))()
    _, steps, _ = gather(agent, env, 2, 8, state=state)
    memory = agent.make_memory(env)
    return state, jax.jit(lambda: memory.sample(memory.add(memory.init(steps), steps), KEY, 0.9))()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "part"),
    [
        (name, part)
        for name in SINGLE
        for part in ("actor", "critic")
        if part == "critic" or name not in Q_LEARNERS
    ],
)
def test_a_subclass_with_one_method_changes_one_loss(algorithm, part):
    once = {"td3": {"policy_delay": 1}, "ppo": {"epochs": 1}, "pqn": {"epochs": 1}}.get(
        algorithm, {}
    )
    if algorithm == "flashsac":
        # Its own networks are projected after the step.
        once = {"actor": MLP((8,), 2), "critic": MLP((8,), 101)}
    agent = small(algorithm, optimizer=optax.sgd, learning_rate=0.1, max_grad_norm=None, **once)
    method = getattr(type(agent), f"{part}_loss")

    def doubled(self, *arguments):
        loss, metrics = method(self, *arguments)
        return 2 * loss, metrics | {"mine": loss.mean()}

    state, batch = example(agent, algorithm)
    steps = [
        flat(getattr(jax.jit(each.update)(state, batch, KEY)[0], part).params)
        - flat(getattr(state, part).params)
        for each in (agent, as_subclass(agent, **{f"{part}_loss": doubled}))
    ]
    assert np.abs(steps[0]).max() > 1e-4
    np.testing.assert_allclose(steps[1], 2 * steps[0], rtol=1e-3, atol=1e-6)


def test_a_loss_with_a_stray_axis_is_refused():
    agent = as_subclass(small("td3"), actor_loss=lambda *_: (jnp.zeros((16, 16)), {}))
    with pytest.raises(jaxrl.InputError, match=r"scalar or \[batch\], not of the shape"):
        jaxrl.make_train(agent, "Pendulum-v1", steps=100)


def test_a_scalar_loss_hands_back_the_errors_of_its_rows():
    agent = jaxrl.TD3()

    def loss(weight):
        errors = weight - jnp.arange(2.0)
        return jnp.mean(errors**2), {"td_error": errors}

    _, metrics = agent.minimize(loss, agent.init_learner(jnp.ones(())), None)
    assert metrics["td_error"].tolist() == [1, 0]


class Bonus(jaxrl.AddOn):
    name = "bonus"
    bonus: float = jaxrl.traced(1.0, "Is added to every reward.")

    def init(self, key, spec):
        return super().init(key, spec).with_add_on(self.name, jnp.zeros(()))

    def update(self, state, batch, key, *, step=None):
        state = state.with_add_on(self.name, state.add_ons[self.name] + 1)
        return super().update(
            state, batch._replace(reward=batch.reward + self.bonus), key, step=step
        )


@pytest.mark.slow
def test_a_users_add_on_joins_beside_ours_trains_and_opens_again(tmp_path):
    agent = jaxrl.with_per(Bonus.join(small("ddpg", gamma=0, learning_rate=0.01), bonus=4))
    assert algorithm_name(agent) == "ddpg+per+bonus"
    jaxrl.train(agent, counter(), steps=632, out=tmp_path, progress=False)
    run = jaxrl.load(tmp_path, agent=agent)
    assert run.agent_state.add_ons["bonus"].tolist() == [600]
    assert run.metrics["q_value"][0, -1] == pytest.approx(5, abs=0.1)


def test_an_add_on_needs_a_name():
    with pytest.raises(jaxrl.InputError, match="Nameless needs a name"):
        type("Nameless", (jaxrl.AddOn,), {}).join(jaxrl.TD3())


def test_her_clips_the_target_of_a_users_agent():
    class Optimist(jaxrl.OffPolicyAgent):
        def init(self, key, spec):
            return jaxrl.AgentState(spec, self.init_normalizer(spec))

        def act(self, state, obs, carry, key, **_):
            return obs["observation"], (), carry

        def update(self, state, batch, key, *, step=None):
            return state, {"target": self.clip_target(state, jnp.float32(-99))}

    agent = jaxrl.with_her(Optimist(gamma=0.9))
    _, metrics = agent.update(agent.init(KEY, test_her.SPEC), test_her.batch_of([-1, 0]), KEY)
    assert metrics["target"] == pytest.approx(-10)


@dataclasses.dataclass(frozen=True)
class Newest(jaxrl.Memory):
    """Gives the last step, keeps the errors that come back, and counts its additions."""

    def init(self, example):
        return jax.tree.map(jnp.zeros_like, (example, example.reward, 0))

    def add(self, state, transitions):
        return transitions, state[1], state[2] + 1

    def sample(self, state, key, gamma):
        jax.random.poisson(key, 1.0)
        rows = jax.tree.map(lambda leaf: leaf[-1], state[0])
        return jaxrl.Batch(rows.obs, rows.action, rows.reward, 0 * rows.reward, rows.next_obs)

    def write_back(self, state, batch, td_error):
        return state[0], state[1] + td_error[None], state[2]


@pytest.mark.slow
def test_an_agent_names_its_memory_and_its_errors_go_back_there_on_any_device(tmp_path):
    def update(self, state, batch, key, *, step=None):
        return state, {"td_error": batch.next_obs[:, 0]}

    agent = as_subclass(
        small("ddpg", warmup_steps=0), make_memory=lambda *_: Newest(), update=update
    )
    sizes = {"steps": 8, "num_envs": 2, "devices": 2, "eval_episodes": 2}
    jaxrl.train(agent, counter(), out=tmp_path, progress=False, **sizes)
    saved = saved_arrays(tmp_path)
    assert saved["state.memory.1"].tolist() == [[[1 + 2 + 3 + 1] * 2]]
    assert saved["state.memory.2"].tolist() == [4]


class Lottery(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return self.param("w", lambda key: 1.0 * jax.random.poisson(key, 3.0)) * obs[:, :1]


def drawing_poisson(agent):
    """`jax.random.poisson` takes standard keys only."""

    def wrap(name, place):
        def method(self, *arguments, **options):
            jax.random.poisson(arguments[place], 1.0)
            return getattr(type(agent), name)(self, *arguments, **options)

        return method

    places = {"init": 0, "act": 3, "update": 2, "actor_loss": 3, "draw_goals": 1}
    return as_subclass(agent, **{name: wrap(name, place) for name, place in places.items()})


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("algorithm", ["td3", "sac"])
def test_users_code_gets_standard_keys(algorithm, devices, monkeypatch):
    class CompilingError(Exception):
        pass

    def stop(*_, **__):
        raise CompilingError

    monkeypatch.setattr("jaxrl.training.trainer.Trainer.compile", stop)
    agent = drawing_poisson(jaxrl.with_goals(small(algorithm)))
    with pytest.raises(CompilingError):
        jaxrl.train(agent, "PointReach-v0", steps=64, num_envs=2, devices=devices, progress=False)


def test_users_modules_get_standard_keys():
    agent = small("td3", actor=Lottery())
    state = jax.eval_shape(Loop(agent, jaxrl.make_env("Pendulum-v1"), 1).init, agent, KEY)
    assert state.agent.actor.params["w"].shape == ()


def test_the_devices_of_a_users_agent_draw_noise_of_their_own():
    def draw(_):
        return jax.random.normal(as_subclass(jaxrl.TD3()).replica_key(KEY), (2,))

    assert len(np.unique(jax.vmap(draw, axis_name=jaxrl.REPLICA_AXIS)(jnp.arange(4)))) == 8


@pytest.mark.slow(in_ci="dqn|ppo|^sac")
@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name != "ddpg"])
def test_meta_gradients_agree_with_finite_differences(algorithm):
    """Through three updates, so that the target networks depend on the rewards too.

    ReLU networks have weights without gradient, where Adam's square root is not differentiable.
    """
    settings = {"adam_epsilon": 0.1, "activation": "relu" if algorithm == "dqn" else "tanh"}
    if algorithm == "flashsac":
        # With a kink at each of 101 atoms, finite differences are too rough.
        settings["critic_atoms"] = 2
    if algorithm not in ON_POLICY:
        settings["tau"] = 0.5
    agent = small(algorithm, **settings | ({"target_every": 1} if algorithm == "dqn" else {}))
    state, batch = example(agent, algorithm)

    def learned(point):
        reward_scale, gamma, log_rate = point
        changed = agent.replace(gamma=gamma, learning_rate=jnp.exp(log_rate))
        data = batch._replace(reward=reward_scale * (batch.reward - 2))
        if algorithm not in ON_POLICY:
            data = data._replace(discount=gamma * batch.discount)

        def update(state, key):
            return changed.update(state, data, key)

        after, _ = jax.lax.scan(update, state, jax.random.split(KEY, 3))
        pairs = zip(*map(jax.tree.leaves, (after.learned(), state.learned())), strict=True)
        return sum(jnp.sum((new - old) ** 2) for new, old in pairs if new.dtype == jnp.float32)

    point, steps = jnp.array([0.1, 0.8, np.log(0.01)]), jnp.diag(jnp.array([1e-3, 1e-2, 1e-2]))
    function = jax.jit(jax.value_and_grad(learned))
    differences = [(function(point + x)[0] - function(point - x)[0]) / (2 * x.sum()) for x in steps]
    assert np.all(np.abs(differences) > 0)
    np.testing.assert_allclose(function(point)[1], differences, rtol=0.03)


def test_the_learning_rates_gradient_is_finite_where_a_weight_has_none():
    agent = small("ddpg")
    state, batch = example(agent, "ddpg")
    batch = batch._replace(obs=batch.obs.at[:, 0].set(0))

    def loss(rate):
        after, _ = agent.replace(learning_rate=rate).update(state, batch, KEY)
        return sum(leaf.sum() for leaf in jax.tree.leaves(after.actor.params))

    assert np.isfinite(jax.jit(jax.grad(loss))(1e-3))
