"""Shuffles a rollout into minibatches."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._platform.keys import shuffled_indices
from jaxrl.core.errors import InputError
from jaxrl.core.types import Key, PyTree
from jaxrl.networks.modes import any_has_modes
from jaxrl.ops import replicas
from jaxrl.ops.streams import AgentStream
from jaxrl.ops.trees import take


@dataclasses.dataclass(frozen=True)
class Minibatches:
    """Shuffles a `[time, env]` rollout into minibatches, several times over.

    Attributes:
        batch_size: The rows of a minibatch, over all devices.
        epochs: The passes over the rollout.
        sequence_length: How many consecutive steps of an environment stay together.
    """

    batch_size: int
    epochs: int = 1
    sequence_length: int = 1

    def count(self, rows: int) -> int:
        """The minibatches in one epoch over so many rows. They must tile the rows."""
        if rows % self.batch_size:
            raise InputError(
                f"batch_size {self.batch_size} does not divide the rollout's {rows} steps "
                "(num_envs x update_every); change one of the three"
            )
        return rows // self.batch_size

    def indices(self, key: Key, time: int, num_envs: int) -> jax.Array:
        """The `[minibatch, batch]` indices of all epochs, into this device's `[time * env]` rows.

        A minibatch is `[step, sequence]`, flattened.
        """
        length = self.sequence_length
        count = self.epochs * self.count(time * num_envs * replicas.count())
        size = replicas.share("batch_size", self.batch_size)
        keys = jax.random.split(key, self.epochs)
        order = jax.vmap(shuffled_indices, (0, None))(keys, time * num_envs // length)
        if length == 1:
            return order.reshape(count, size)
        part, env = jnp.divmod(order.reshape(count, 1, size // length), num_envs)
        steps = part * length + jnp.arange(length)[None, :, None]
        return (steps * num_envs + env).reshape(count, size)


def dropout_keys(params: PyTree, key: Key, count: int) -> Key | None:
    """Dropout keys per minibatch, or `None` for networks without modes."""
    if not any_has_modes(params):
        return None
    return jax.random.split(AgentStream.MINIBATCH_DROPOUT.of(key), count)


def take_minibatch(rows: PyTree, index: jax.Array, params: PyTree) -> Any:
    """The rows at `index` of a named tuple with `obs` and `valid`.

    For networks with batch statistics, an invalid row repeats the valid observation before it.
    """
    minibatch = take(rows, index)
    if not any_has_modes(params):
        return minibatch
    valid = minibatch.valid
    shown = jax.lax.cummax(jnp.where(valid, jnp.arange(len(valid)), valid.argmax()))
    return minibatch._replace(obs=take(minibatch.obs, shown))
