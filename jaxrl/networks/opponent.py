"""Networks for repeated games, from `[batch, round, move]` histories to values and any logits."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.networks.mlp import Style, dense_layers


class OpponentModel(nn.Module):
    """An LSTM opponent model: gives `[batch, moves]` values, and the opponent's move logits."""

    lstm_size: int
    hidden: tuple[int, ...]
    moves: int
    style: Style

    @nn.compact
    def __call__(self, history: jax.Array) -> tuple[jax.Array, jax.Array]:
        history = history.astype(jnp.float32)
        # Under `shard_map`, a scan's carry must start out varying as its inputs do.
        blank = jnp.zeros_like(history, shape=(len(history), self.lstm_size))
        # Unrolled, since on a CPU the loop's overhead exceeds the cost of a few rounds.
        lstm = nn.RNN(nn.OptimizedLSTMCell(self.lstm_size), unroll=4)
        memory: Any = lstm(history, initial_carry=(blank, blank))
        logits = nn.Dense(history.shape[2], name="prediction")(memory[:, -1])
        belief = jax.lax.stop_gradient(logits)
        return dense_layers([belief], self.hidden, self.moves, self.style, None), logits


class ActionValues(nn.Module):
    """Learned action values that ignore the history, with no opponent prediction."""

    moves: int

    @nn.compact
    def __call__(self, history: jax.Array) -> tuple[jax.Array, None]:
        values = self.param("values", nn.initializers.zeros, (self.moves,), jnp.float32)
        return jnp.broadcast_to(values, (len(history), self.moves)), None
