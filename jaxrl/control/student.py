"""An agent that imitates recorded actions."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl.agents.base import Agent, Rate
from jaxrl.agents.parts.learner import Learner
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.spaces import Choices, Discrete, array_spaces
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, Metrics, PyTree
from jaxrl.core.values import FRACTION, NON_NEGATIVE, SIZE, read_amplitudes
from jaxrl.networks.calls import call_network, init_network
from jaxrl.networks.heads import CategoricalHead, MultiCategoricalHead
from jaxrl.networks.inputs import inputs_of, without_privileged
from jaxrl.ops.distributions import Categorical


class Lesson(NamedTuple):
    """`[batch, ...]` observations, and the teacher's actions in [-1, 1] or 0..n-1."""

    obs: PyTree
    action: jax.Array


class StudentState(AgentState):
    """The state of a student."""

    actor: Learner


class Student(Agent[StudentState]):
    """Direct and robust distillation (Wang et al. 2021, arXiv:2103.05046).

    The loss is the squared error of a tanh output for continuous actions, and the cross-entropy for
    discrete ones. In a fraction of the batches, s first becomes s + perturbation * sign(dloss/ds).
    """

    learning_rate: Rate = 1e-3
    batch_size: int = 100
    hidden: tuple[int, ...] = (25,)

    samples: int = static(150_000, "Observations to record from the teacher's episodes.", SIZE)
    epochs: int = static(100, "Training passes over the recorded observations.", SIZE)
    weight_decay: float = traced(0.0, "L2 penalty on all parameters.", NON_NEGATIVE)
    perturbed_share: float = traced(0.0, "Fraction of batches with FGSM perturbations.", FRACTION)
    perturbation: tuple[float, ...] = static(
        (), "FGSM step size: one number, or one per float of an observation.", NON_NEGATIVE
    )

    def init(self, key: Key, spec: EnvSpec) -> StudentState:
        """Initialises the network."""
        obs = without_privileged(spec.example_obs(2))
        params = init_network(self._actor(spec), key, obs, size=_outputs(spec), role="actor")
        actor = self.init_learner(params)
        return StudentState(spec=spec, normalizer=self.init_normalizer(spec), actor=actor)

    def act(
        self,
        state: StudentState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """Acts deterministically: a student never explores."""
        answer = self._answer(state, state.actor.params, obs)
        return answer.mode() if isinstance(answer, Categorical) else answer, (), carry

    def update(
        self, state: StudentState, batch: Lesson, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[StudentState, Metrics]:
        """One gradient step on a batch, which is perturbed with probability `perturbed_share`."""
        obs = batch.obs
        if self.perturbation:
            is_perturbed = jax.random.uniform(key) < self.perturbed_share
            obs = jax.lax.cond(is_perturbed, lambda: self.perturb(state, batch), lambda: obs)

        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            value = self.loss(state, params, obs, batch.action)
            return value, {"loss": value}

        optimizer = dataclasses.replace(self.make_optimizer(step), weight_decay=self.weight_decay)
        actor, metrics = optimizer.minimize(loss, state.actor, jax.random.fold_in(key, 1))
        return state.replace(actor=actor), metrics

    def loss(
        self, state: StudentState, params: PyTree, obs: PyTree, action: jax.Array
    ) -> jax.Array:
        """The imitation loss, averaged over a batch."""
        answer = self._answer(state, params, obs)
        if isinstance(answer, Categorical):
            return -answer.log_prob(action).mean()
        return jnp.mean((answer - action) ** 2)

    def perturb(self, state: StudentState, batch: Lesson) -> PyTree:
        """FGSM: moves each float of the observations in the direction that raises the loss."""
        gradients = jax.grad(self.loss, 2, allow_int=True)(state, state.actor.params, *batch)
        parts, structure = jax.tree.flatten(batch.obs)
        moved = zip(parts, jax.tree.leaves(gradients), self.amplitudes(state.spec), strict=True)
        return jax.tree.unflatten(
            structure,
            [
                part
                if size is None
                else part + (size[None] * jnp.sign(gradient)).astype(part.dtype)
                for part, gradient, size in moved
            ],
        )

    def amplitudes(self, spec: EnvSpec) -> list[np.ndarray | None]:
        """The FGSM step sizes for each array of an observation, or None where it is unperturbed."""
        parts = array_spaces(spec.observation_space)
        seen = {path for path, _ in inputs_of(spec, privileged=False)}
        sizes = [x.size * (path in seen and x.dtype.kind == "f") for path, x in parts.items()]
        if not any(sizes):
            raise InputError("the observations hold no floats to perturb; leave perturbation out")
        flat = read_amplitudes("perturbation", self.perturbation, sum(sizes))
        pieces = zip(np.split(flat, np.cumsum(sizes)[:-1]), parts.values(), strict=True)
        return [piece.reshape(part.shape) if piece.size else None for piece, part in pieces]

    def _answer(self, state: StudentState, params: PyTree, obs: PyTree) -> jax.Array | Categorical:
        space, obs = state.spec.flat_action_space, state.see(obs)
        outputs = call_network(self._actor(state.spec), params, without_privileged(obs))
        if not isinstance(space, Choices):
            return jnp.tanh(outputs)
        is_single = isinstance(space, Discrete)
        head = CategoricalHead(space.counts[0]) if is_single else MultiCategoricalHead(space.counts)
        return head({}, outputs, state.spec.action_mask(obs))

    def _actor(self, spec: EnvSpec) -> nn.Module:
        return self.make_network(spec, _outputs(spec))


def _outputs(spec: EnvSpec) -> int:
    space = spec.flat_action_space
    return sum(space.counts) if isinstance(space, Choices) else space.size
