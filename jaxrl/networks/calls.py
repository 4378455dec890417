"""Initialises and calls Flax modules, the user's included."""

import math
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._platform.keys import key_for
from jaxrl.core.errors import InputError
from jaxrl.core.types import Key, PyTree
from jaxrl.networks import modes
from jaxrl.networks.flags import TRAINING
from jaxrl.networks.modes import COLLECTIONS, Marked
from jaxrl.ops.trees import named_leaves, type_change


def as_linen(role: str, given: Any) -> Any:
    """Wraps an NNX module, or a function that builds one, for Linen. Other values pass through."""
    if isinstance(given, nn.Module) or not callable(given):
        return given
    if isinstance(given, type) and issubclass(given, nn.Module):
        raise InputError(f"{role} must be a Module, not its class: pass {given.__name__}()")
    # Importing NNX would slow down the start of every run.
    from jaxrl.networks.from_nnx import from_nnx

    return from_nnx(role, given)


def name_of(given: Any) -> str:
    """The name of a function or of an object's class, as the user wrote it."""
    return getattr(given, "given_name", getattr(given, "__name__", type(given).__name__))


def as_twin(module: nn.Module) -> nn.Module:
    """The module for a further critic, which must not start from the same given NNX weights."""
    return module.clone(is_twin=True) if hasattr(module, "is_twin") else module


def init_network(
    module: nn.Module, key: Key, *inputs: PyTree, size: int | None = None, role: str = "network"
) -> PyTree:
    """A module's parameters, for `call_network` and `Agent.init_learner`.

    With BatchNorm, dropout or a `train` argument, the parameters have the further entry
    `flax_collections`, which holds the statistics. Optimisers do not see it.

    Args:
        module: A network from `Agent.make_network`, or any Linen module.
        key: The key for parameter initialisation.
        *inputs: Example `[batch, ...]` inputs.
        size: If given, the output must be `[batch, size]`, or `[batch]` for a size of 1.
        role: The module's name in error messages.
    """
    name = f"the {role} {name_of(module)}"
    variables, has_modes = modes.init(module, key_for(module, key), *inputs)
    collections = dict(variables)
    if "params" not in collections:
        raise InputError(f"{name} has no parameters to train")
    params = jax.tree.map(_as_array, collections.pop("params"))
    if has_modes or collections:
        params = {**params, COLLECTIONS: _carried(name, module, params, collections, inputs)}
    try:
        output = jax.eval_shape(lambda *given: apply_network(module, *given), params, *inputs)
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        is_random = isinstance(error, flax.errors.InvalidRngError)
        raise InputError(
            f"{name} {'draws random numbers' if is_random else 'changes its variables'} while "
            "acting; give its __call__ an argument `train`, and do so only where that is true"
        ) from None
    shape = getattr(output, "shape", None)
    batch = len(jax.tree.leaves(inputs)[0])
    if size is not None and shape != (batch, size) and (shape, size) != ((batch,), 1):
        given = f"a {type(output).__name__}" if shape is None else f"{list(shape)} for {batch} rows"
        raise InputError(f"{name} must return an array [batch, {size}], not {given}")
    return params


def call_network(module: nn.Module, params: PyTree, *inputs: PyTree) -> jax.Array:
    """A module's output as `[batch, size]` in float32, whatever its compute dtype.

    It runs in training mode on the `params` that `Agent.minimize` hands to a loss, in inference
    mode on those from `Agent.in_inference_mode`, and deterministically on any others.
    """
    output: jax.Array = apply_network(module, params, *inputs)
    if not hasattr(output, "shape"):
        raise InputError(f"{name_of(module)} must return an array, not a {type(output).__name__}")
    return output.reshape(len(output), math.prod(output.shape[1:])).astype("float32")


def apply_network(module: nn.Module, params: PyTree, *inputs: PyTree) -> Any:
    """Applies a module as `call_network` does, but returns its output unchanged."""
    if not modes.has_modes(params):
        return module.apply({"params": params}, *inputs)
    held = params[COLLECTIONS]
    if not isinstance(held, Marked):
        return modes.apply(module, params, *inputs)[0]
    try:
        output, moved = modes.apply(module, params, *inputs)
    except flax.errors.InvalidRngError:
        raise InputError("a network with dropout needs minimize(..., key=key)") from None
    return held.report(output, moved)


def _as_array(value: Any) -> jax.Array:
    """The value as an array that is not weakly typed, as a Python number would be."""
    return jnp.asarray(value, jnp.result_type(value))


def _carried(
    name: str, module: nn.Module, params: PyTree, collections: PyTree, inputs: PyTree
) -> PyTree:
    """The collections as arrays that keep their types in training, so that loops can carry them."""
    for path, value in named_leaves(collections).items():
        if isinstance(value, str) or jnp.issubdtype(jnp.result_type(value), jax.dtypes.extended):
            raise InputError(f"{name} has the variable {path}, which must hold numbers")

    def train(params: PyTree, collections: PyTree, inputs: PyTree) -> PyTree:
        marked = Marked(collections, TRAINING, jax.random.key(0))
        return modes.apply(module, {**params, COLLECTIONS: marked}, *inputs)[1]

    def settle(value: jax.Array, after: jax.ShapeDtypeStruct) -> jax.Array:
        """Gives a weakly typed value the shape and dtype that it has after a training call."""
        return jnp.full(after.shape, value, after.dtype) if value.weak_type else value

    before = jax.tree.map(jnp.asarray, collections)
    after = jax.eval_shape(train, params, before, inputs)
    if named_leaves(before).keys() == named_leaves(after).keys():
        before = jax.tree.map(settle, before, after)
    if change := type_change("variables", before, after):
        raise InputError(f"{name} {change} at every call, as `sow` does; remove that")
    return before
