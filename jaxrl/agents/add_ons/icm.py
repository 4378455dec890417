"""Curiosity: a reward for steps whose outcome a learned model fails to predict."""

from typing import Any, ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxrl._platform.keys import shuffled_indices
from jaxrl.agents.add_ons.base import AddOn
from jaxrl.agents.base import AnyAgent
from jaxrl.agents.parts.learner import Learner
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.spaces import ArraySpace, Box, Choices, MultiDiscrete
from jaxrl.core.spec import EnvSpec, refuse_mixed_actions
from jaxrl.core.types import DESIRED_GOAL, Batch, Key, Metrics, PyTree, Transition
from jaxrl.core.values import NON_NEGATIVE, POSITIVE, SIZE
from jaxrl.networks.default import Network
from jaxrl.networks.inputs import as_vector, inputs_of
from jaxrl.networks.mlp import MLP, Style
from jaxrl.ops import replicas
from jaxrl.ops.statistics import masked_losses, masked_mean
from jaxrl.ops.streams import AgentStream
from jaxrl.ops.trees import merge_leading_axes, take


def intrinsic_reward(error: jax.Array, scale: ArrayLike, most: ArrayLike) -> jax.Array:
    """min(scale * |error|, most) for each row of the forward model's `[batch, features]` error."""
    chex.assert_rank(error, 2)
    return jnp.minimum(scale * jnp.linalg.norm(error, axis=1), most)


def inverse_loss(guess: jax.Array, action: jax.Array, space: ArraySpace) -> jax.Array:
    """For each of `[batch]` rows: the squared error or, for choices, the cross-entropy."""
    if not isinstance(space, Choices):
        chex.assert_equal_shape([guess, action])
        return ((guess - action) ** 2).mean(axis=1)
    logits = jnp.split(guess, np.cumsum(space.counts)[:-1], axis=1)
    choices = action.reshape(len(action), -1).T
    losses = map(optax.softmax_cross_entropy_with_integer_labels, logits, choices)
    return jnp.stack(list(losses)).mean(axis=0)


class Models(nn.Module):
    """An encoder, and a forward and an inverse model on its features."""

    encoder: nn.Module
    actions: ArraySpace
    hidden: tuple[int, ...]
    use_kernel: bool = True

    @nn.compact
    def __call__(self, obs: PyTree, action: jax.Array, next_obs: PyTree) -> tuple[jax.Array, ...]:
        """The forward model's `[batch, features]` error, and the `[batch]` inverse loss."""
        features, following = self.encoder(obs), self.encoder(next_obs)
        vector = as_vector(self.actions, action)
        forward = MLP(self.hidden, features.shape[1], self.use_kernel, name="forward")
        inverse = MLP(self.hidden, vector.shape[1], self.use_kernel, name="inverse")
        predicted = forward(features, vector)
        guess = inverse(features, following)
        error = predicted - jax.lax.stop_gradient(following)
        return error, inverse_loss(guess, action, self.actions)


class _Steps(NamedTuple):
    obs: PyTree
    action: jax.Array
    next_obs: PyTree
    valid: jax.Array


class ICM(AddOn):
    """The intrinsic curiosity module (Pathak et al. 2017, arXiv:1705.05363).

    The agent learns from r + intrinsic_reward(f(phi(s), a) - phi(s')), as the models stand when a
    step is learned from. They descend the mean square of that error plus the inverse model's loss.
    """

    takes_fused_keys = True
    name: ClassVar[str] = "icm"
    rank: ClassVar[int] = 1
    added_network_settings: ClassVar[tuple[str, ...]] = ("icm_features", "icm_hidden")

    icm_scale: float = traced(
        0.01, "Scale of the intrinsic reward, the norm of the forward model's error.", NON_NEGATIVE
    )
    icm_max_reward: float = traced(0.1, "Upper bound of a step's intrinsic reward.", NON_NEGATIVE)
    icm_learning_rate: float = traced(1e-4, "Learning rate of the curiosity models.", POSITIVE)
    icm_features: int = static(6, "Size of the curiosity encoder's features.", SIZE)
    icm_hidden: tuple[int, ...] = static(
        (128, 64), "Hidden layer sizes of each curiosity model.", SIZE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if getattr(self, "n_step", 1) > 1:
            raise InputError("+icm predicts single steps, so it needs n_step=1")

    def init(self, key: Key, spec: EnvSpec) -> Any:
        refuse_mixed_actions("+icm", spec, "leave it out")
        obs = spec.example_obs(2)
        models = self._models(spec)
        action = jnp.zeros((2, *spec.action_shape), models.actions.dtype)
        params = models.init(AgentStream.CURIOSITY.of(key), obs, action, obs)["params"]
        return super().init(key, spec).with_add_on(ICM.name, self.init_learner(params))

    def update(
        self, state: Any, batch: Batch | Transition, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[Any, Metrics]:
        """The models take one step on a batch, or one pass over a rollout."""
        learner = state.add_ons[ICM.name]
        steps = batch.obs, batch.action, batch.next_obs
        if not isinstance(batch, Transition):
            rows = _Steps(*steps, jnp.ones(len(batch.action), bool))
            bonus = self._bonus(state, rows)
            learner, losses = self._fit_models(state, learner, rows)
        else:
            rows = merge_leading_axes(_Steps(*steps, batch.valid))
            bonus, learner, losses = self._pass_over(state, rows, AgentStream.CURIOSITY.of(key))
        curiosity = losses | {"intrinsic_reward": masked_mean(bonus, rows.valid)}
        batch = batch._replace(reward=batch.reward + bonus.reshape(batch.reward.shape))
        state = state.with_add_on(ICM.name, learner)
        state, metrics = super().update(state, batch, key, step=step)
        return state, metrics | curiosity

    def _reward_metrics(self, batch: Batch | Transition) -> Metrics:
        reward = batch.reward.ravel()
        valid = (
            batch.valid.ravel() if isinstance(batch, Transition) else jnp.ones(len(reward), bool)
        )
        return {"extrinsic_reward": masked_mean(reward, valid)}

    def _models(self, spec: EnvSpec) -> Models:
        # A goal is drawn by chance and no action changes it, so there is nothing to be curious of.
        inputs = tuple(x for x in inputs_of(spec, privileged=False) if x[0][:1] != (DESIRED_GOAL,))
        style = Style(use_kernel=self.dense_kernel)
        vision = self.make_architecture().vision
        encoder = Network(inputs, vision, self.icm_hidden, self.icm_features, style)
        space = spec.flat_action_space
        actions = (
            MultiDiscrete(space.counts) if isinstance(space, Choices) else Box(-1, 1, (space.size,))
        )
        return Models(encoder, actions, self.icm_hidden, self.dense_kernel)

    def _predict(self, state: AgentState, params: PyTree, rows: _Steps) -> Any:
        obs, next_obs = state.see(rows.obs), state.see(rows.next_obs)
        return self._models(state.spec).apply({"params": params}, obs, rows.action, next_obs)

    def _bonus(self, state: AgentState, rows: _Steps) -> jax.Array:
        error, _ = self._predict(state, state.add_ons[ICM.name].params, rows)
        return jnp.where(
            rows.valid, intrinsic_reward(error, self.icm_scale, self.icm_max_reward), 0
        )

    def _fit_models(
        self, state: AgentState, learner: Learner, rows: _Steps
    ) -> tuple[Learner, Metrics]:
        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            error, inverse = self._predict(state, params, rows)
            per_row = {"icm_forward_loss": (error**2).mean(axis=1), "icm_inverse_loss": inverse}
            losses = masked_losses(per_row, rows.valid)
            return losses["icm_forward_loss"] + losses["icm_inverse_loss"], losses

        return self.minimize(loss, learner, None, learning_rate=self.icm_learning_rate)

    def _pass_over(
        self, state: AgentState, rows: _Steps, key: Key
    ) -> tuple[jax.Array, Learner, Metrics]:
        """The rewards come first, or each would depend on its step's place in the shuffle."""
        size = replicas.share("batch_size", self.batch_size)
        in_order = jnp.arange(len(rows.valid)).reshape(-1, size)
        bonus = jax.lax.map(lambda indices: self._bonus(state, take(rows, indices)), in_order)
        learner, losses = jax.lax.scan(
            lambda learner, indices: self._fit_models(state, learner, take(rows, indices)),
            state.add_ons[ICM.name],
            shuffled_indices(self.replica_key(key), in_order.size).reshape(in_order.shape),
        )
        return bonus.ravel(), learner, jax.tree.map(jnp.mean, losses)


def with_icm(agent: AnyAgent, **settings: Any) -> AnyAgent:
    """Adds curiosity to any agent. `settings` are the add-on's, or the agent's."""
    return ICM.join(agent, **settings)
