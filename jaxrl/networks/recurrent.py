"""Recurrent cells, run a step at a time while acting and over sequences while learning."""

import math
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.types import Key, PyTree
from jaxrl.networks.calls import apply_network, init_network, name_of
from jaxrl.networks.mlp import orthogonal
from jaxrl.ops.trees import merge_leading_axes, select, take, type_change

Cell = Literal["gru", "lstm"]
_LONGEST_MEMORY = 100


class Sequences(NamedTuple):
    """The layout of a batch whose rows are `[time, sequence]`, flattened.

    Attributes:
        length: The number of steps in each sequence.
        is_first: `[batch]` flags, true where an episode starts.
    """

    length: int
    is_first: jax.Array


class GRU(nn.GRUCell):
    """The gated recurrent unit (Cho et al. 2014), whose gate biases `init_cell` sets."""


class LSTM(nn.OptimizedLSTMCell):
    """The LSTM (Hochreiter and Schmidhuber 1997), whose gate biases `init_cell` sets."""


def make_cell(name: str, size: int) -> nn.Module:
    """Builds a `gru` or `lstm` cell with orthogonal recurrent kernels."""
    kind = GRU if name == "gru" else LSTM
    return kind(size, recurrent_kernel_init=orthogonal(1.0), parent=None)


def initial_carry(cell: nn.Module, rows: int, features: int) -> PyTree:
    """The hidden state of `rows` new episodes, which is the same for all."""
    if not hasattr(cell, "initialize_carry"):
        raise InputError(
            f"the recurrent cell {name_of(cell)} needs initialize_carry(key, input_shape), "
            "as Flax's cells have"
        )
    # Through `apply`, so that a stack of cells can reach the cells that its `setup` creates.
    one = cell.apply({}, jax.random.key(0), (1, features), method="initialize_carry")
    if any(leaf.shape[:1] != (1,) for leaf in jax.tree.leaves(one)):
        raise InputError(
            f"each array of the carry of {name_of(cell)} must start with the batch axis"
        )
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, rows, axis=0), one)


def init_cell(cell: nn.Module, key: Key, x: jax.Array) -> PyTree:
    """The parameters of a cell on `[batch, features]` inputs."""
    carry = initial_carry(cell, *x.shape)
    params = init_network(cell, key, carry, x, role="recurrent cell")
    result = jax.eval_shape(lambda: apply_network(cell, params, carry, x))
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not (is_pair and getattr(result[1], "shape", ())[:-1] == (len(x),)):
        raise InputError("a recurrent cell must return its carry and an array [batch, size]")
    if change := type_change("carry", carry, result[0]):
        raise InputError(f"the recurrent cell {change}")
    return _with_time_constants(cell, params) if isinstance(cell, GRU | LSTM) else params


def run_cell(
    cell: nn.Module, params: PyTree, carry: PyTree, x: jax.Array, sequences: Sequences | None
) -> tuple[PyTree, jax.Array]:
    """The last carry, and the `[batch, size]` outputs of `[batch, features]` inputs.

    Args:
        cell: Maps a carry and an input to the next carry and an output.
        params: The cell's parameters.
        carry: The `[batch, ...]` hidden state that each row had while acting.
        x: The inputs.
        sequences: If None, each row takes one step from its `carry`. Otherwise only the rows that
            start a sequence or an episode do, and the others continue from the previous step.
    """

    def step(carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        carry, output = apply_network(cell, params, carry, x)
        return carry, output.astype(jnp.float32)

    if sequences is None:
        return step(carry, x)

    def replay(carry: PyTree, row: tuple[PyTree, ...]) -> tuple[PyTree, jax.Array]:
        stored, x, is_first = row
        return step(select(is_first, stored, carry), x)

    rows = jax.tree.map(
        lambda leaf: leaf.reshape(sequences.length, -1, *leaf.shape[1:]),
        (carry, x, sequences.is_first),
    )
    last, outputs = jax.lax.scan(replay, take(rows[0], 0), rows)
    return last, merge_leading_axes(outputs)


def _with_time_constants(cell: GRU | LSTM, params: PyTree) -> PyTree:
    """Sets gate biases for time constants of 2 to 100 (Tallec and Ollivier 2018, arXiv:1804.11188).

    With biases of 0, the state halves at every step, and no gradient reaches back over 30 steps.
    """
    keep = jnp.linspace(0, math.log(_LONGEST_MEMORY - 1), cell.features, dtype=jnp.float32)
    biases = {"iz": keep} if isinstance(cell, GRU) else {"hf": keep, "hi": -keep}
    return {**params, **{gate: params[gate] | {"bias": bias} for gate, bias in biases.items()}}
