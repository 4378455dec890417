"""From an actor's outputs to actions, and from actions to what a critic reads."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.core.spaces import Choices
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key
from jaxrl.networks.heads import MultiCategoricalHead


def straight_through(logits: jax.Array, gumbel: jax.Array, temperature: ArrayLike) -> jax.Array:
    """A one-hot draw from `[..., n]` logits, with a softmax's gradient (Jang et al. 2017)."""
    soft = jax.nn.softmax((logits + gumbel) / temperature)
    hard = jax.nn.one_hot((logits + gumbel).argmax(axis=-1), logits.shape[-1], dtype=soft.dtype)
    return hard + (soft - jax.lax.stop_gradient(soft))


@dataclasses.dataclass(frozen=True)
class Actions:
    """One agent's actions. Outputs, masks and encoded actions are all `[batch, n]`."""

    spec: EnvSpec

    @property
    def are_choices(self) -> bool:
        return isinstance(self.spec.flat_action_space, Choices)

    @property
    def dtype(self) -> str:
        return "int32" if self.are_choices else "float32"

    @property
    def outputs(self) -> int:
        """How many the actor has."""
        return self._head.inputs if self.are_choices else self.spec.flat_action_space.size

    def mode(self, outputs: jax.Array, mask: jax.Array | None) -> jax.Array:
        """The tanh, or the likeliest choice."""
        if not self.are_choices:
            return jnp.tanh(outputs)
        return self._head({}, outputs, mask).mode().reshape(-1, *self.spec.action_shape)

    def drawn(self, outputs: jax.Array, mask: jax.Array | None, key: Key) -> jax.Array:
        """A choice with the probabilities of the softmax, as Gumbel noise gives it."""
        return self._head({}, outputs, mask).sample(key).reshape(-1, *self.spec.action_shape)

    def encoded(self, action: jax.Array) -> jax.Array:
        """Choices become one-hot."""
        if not self.are_choices:
            return action
        options = max(self._head.counts)
        return jax.nn.one_hot(action, options, dtype=jnp.float32).reshape(len(action), -1)

    def relaxed(
        self, outputs: jax.Array, mask: jax.Array | None, key: Key, temperature: ArrayLike
    ) -> jax.Array:
        """An encoded action through which gradients reach the outputs."""
        if not self.are_choices:
            return jnp.tanh(outputs)
        logits = self._head({}, outputs, mask).logits
        gumbel = jax.random.gumbel(key, logits.shape, logits.dtype)
        return straight_through(logits, gumbel, temperature).reshape(len(outputs), -1)

    @property
    def _head(self) -> MultiCategoricalHead:
        assert isinstance(self.spec.flat_action_space, Choices)
        return MultiCategoricalHead(self.spec.flat_action_space.counts)
