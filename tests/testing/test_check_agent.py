import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.testing import check_agent


class Lamps(jaxrl.Environment):
    """Action 0 is never allowed."""

    spec = jaxrl.EnvSpec(
        {"observation": jaxrl.Box(0, 9, (2,)), "action_mask": jaxrl.MultiBinary(3)},
        jaxrl.Discrete(3),
        10,
    )

    def reset(self, key, params):
        return (), {"observation": 9 * jax.random.uniform(key, (2,)), "action_mask": [0, 1, 1]}

    def step(self, state, action, key, params):
        return (), jaxrl.TimeStep(self.reset(key, params)[1], action)


class BanditState(jaxrl.AgentState):
    values: jaxrl.Learner


class Bandit(jaxrl.OffPolicyAgent):
    """Learns each action's reward, with public names only. It makes the mistake `fault`."""

    fault: str = jaxrl.static("", "What it does wrong.")
    noise: float = jaxrl.traced(1.0, "Sigma of the noise on the values.")

    def init(self, key, spec):
        values = self.init_learner(jax.random.normal(key, (2, 3)))
        return (
            {} if self.fault == "state" else BanditState(spec, self.init_normalizer(spec), values)
        )

    def act(self, state, obs, carry, key, *, step=None, explore=True):
        seen = obs if self.fault == "raw act" else state.see(obs)
        values = seen["observation"] @ state.values.params
        if (explore and self.fault != "calm") or self.fault == "noisy":
            noise = 1.0 if self.fault == "if" and self.noise else self.noise
            values += noise * jax.random.normal(key, values.shape)
        if self.fault != "mask":
            values = jnp.where(state.spec.action_mask(obs), values, -jnp.inf)
        action = values.argmax(axis=1) + 3 * (self.fault == "range")
        if self.fault == "pair":
            return action, carry
        return action[:, None] if self.fault == "column" else action, (), carry

    def update(self, state, batch, key, *, step=None):
        batch = batch if self.fault == "raw update" else self.prepare(state, batch)
        scale = {"impure": np.random.default_rng().random(), "nan": jnp.nan, "idle": 0}

        def loss(params):
            values = batch.obs["observation"] @ params
            taken = jnp.take_along_axis(values, batch.action[:, None], axis=1)
            errors = ((taken if self.fault == "rank" else taken[:, 0]) - batch.reward) ** 2
            reported = errors if self.fault == "metric" else errors.mean()
            return scale.get(self.fault, 1) * errors.mean(), {"loss": reported}

        values, metrics = self.minimize(loss, state.values, step)
        if self.fault in ("own step", "fixed rate"):
            rate = self.learning_rate if self.fault == "own step" else 0.01
            slope, _ = jax.grad(loss, has_aux=True)(state.values.params)
            values = state.values.replace(params=state.values.params - rate * slope)
        if self.fault == "dtype":
            values = values.replace(params=values.params.astype(jnp.bfloat16))
        return state.replace(values=values), metrics


@pytest.mark.slow
def test_a_sound_agent_passes():
    assert check_agent(Bandit(), Lamps()) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("state", "subclass of jaxrl.AgentState"),
        ("pair", r"must return \(action, extras, carry\)"),
        ("column", r"an action for Discrete\(3\)"),
        ("if", "reads a traced value"),
        ("rank", "different ranks"),
        ("dtype", r"turns state.values.params from float32\[2, 3\] into bfloat16"),
        ("metric", "loss must be a scalar"),
        ("impure", "update is not pure"),
        ("nan", "infinite or NaN"),
        ("range", "integers from 0 to n - 1"),
        ("mask", "ignores state.spec.action_mask"),
        ("noisy", "uses its key when explore is False"),
        ("calm", "explores without its key"),
        ("idle", "learns nothing"),
        ("fixed rate", "ignores learning_rate"),
        ("own step", "would differ between devices"),
        ("raw act", "act ignores normalize_obs"),
        ("raw update", "update ignores normalize_obs"),
    ],
)
def test_a_fault_is_named(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_agent(Bandit(fault=fault), Lamps())


@pytest.mark.slow
def test_broadcasting_may_be_allowed():
    assert check_agent(Bandit(fault="rank"), Lamps(), strict_ranks=False) is None


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [(Bandit, Lamps(), "needs an agent"), (Bandit(), "gym:CartPole-v1", "pure-JAX")],
)
def test_bad_input(agent, env, message):
    with pytest.raises(jaxrl.InputError, match=message):
        check_agent(agent, env)
