"""Initialises and calls Flax modules, the user's included."""

import math

import flax.errors
import flax.linen as nn
import jax

from jaxrl._platform.keys import key_for
from jaxrl.core.errors import InputError
from jaxrl.core.types import Key, PyTree


def init_network(role: str, module: nn.Module, key: Key, *inputs: PyTree, size: int) -> PyTree:
    """Returns the module's parameters, after checking that the agents can train it.

    Args:
        role: What messages call the module.
        module: Maps `inputs` to `[batch, size]`; `[batch]` will do for a size of 1.
        key: Draws the parameters.
        *inputs: `[batch, ...]` examples.
        size: The number of outputs per row.
    """
    name = f"the {role} {type(module).__name__}"
    variables = module.init(key_for(module, key), *inputs)
    if others := sorted(set(variables) - {"params"}):
        raise InputError(
            f"{name} has the mutable collection {others[0]!r}, which agents do not update; "
            "use stateless layers, such as LayerNorm for BatchNorm"
        )
    if not variables:
        raise InputError(f"{name} has no parameters to train")
    try:
        output = jax.eval_shape(module.apply, variables, *inputs)
    except flax.errors.InvalidRngError:
        raise InputError(
            f"{name} draws random numbers, as dropout does; agents need a deterministic module"
        ) from None
    shape, batch = getattr(output, "shape", None), len(jax.tree.leaves(inputs)[0])
    if shape != (batch, size) and (shape, size) != ((batch,), 1):
        given = f"a {type(output).__name__}" if shape is None else f"{list(shape)} for {batch} rows"
        raise InputError(f"{name} must return an array [batch, {size}], not {given}")
    return variables["params"]


def call(module: nn.Module, params: PyTree, *inputs: PyTree) -> jax.Array:
    """Returns the module's output as `[batch, size]` in float32, whatever it computes in."""
    output: jax.Array = module.apply({"params": params}, *inputs)  # type: ignore[assignment]
    return output.reshape(len(output), math.prod(output.shape[1:])).astype("float32")
