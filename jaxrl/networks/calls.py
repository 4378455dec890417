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
from jaxrl.networks.modes import COLLECTIONS, Training
from jaxrl.ops.trees import named_floats, named_leaves, type_change


def as_linen(role: str, given: Any) -> Any:
    """Wraps an NNX module, or a function that builds one. Anything else stays as it is."""
    if isinstance(given, nn.Module) or not callable(given):
        return given
    if isinstance(given, type) and issubclass(given, nn.Module):
        raise InputError(f"{role} must be a Module, not its class: pass {given.__name__}()")
    # Importing NNX would slow down the start of every run.
    from jaxrl.networks.from_nnx import from_nnx

    return from_nnx(role, given)


def name_of(given: Any) -> str:
    """That of a function or an object's class, as the user wrote it."""
    return getattr(given, "given_name", getattr(given, "__name__", type(given).__name__))


def as_twin(module: nn.Module) -> nn.Module:
    """For a further critic, which must not start with the weights that an NNX module brings."""
    return module.clone(is_twin=True) if hasattr(module, "is_twin") else module


def init_network(
    module: nn.Module, key: Key, *inputs: PyTree, size: int | None = None, role: str = "network"
) -> PyTree:
    """A module's parameters, for `call_network` and `Agent.init_learner`.

    Those of a module with BatchNorm, dropout or a `train` argument have the further entry
    `flax_collections`, which holds its statistics. Optimisers do not see it.

    Args:
        module: From `Agent.make_network`, or any Linen module.
        key: Draws the parameters.
        *inputs: `[batch, ...]` examples.
        size: If given, the output must be `[batch, size]`, or `[batch]` for a size of 1.
        role: What error messages call the module.
    """
    name = f"the {role} {name_of(module)}"
    variables, has_modes = modes.init(module, key_for(module, key), *inputs)
    collections = dict(variables)
    if "params" not in collections:
        raise InputError(f"{name} has no parameters to train")
    params = collections.pop("params")
    if has_modes or collections:
        params = {**params, COLLECTIONS: collections}
        _check_collections(name, module, params, inputs)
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
    """A module's output as `[batch, size]` in float32, whatever it computes in.

    It runs in training mode on the `params` that `Agent.minimize` hands to a loss, and in
    inference mode on any others, such as a target network's.
    """
    output: jax.Array = apply_network(module, params, *inputs)
    if not hasattr(output, "shape"):
        raise InputError(f"{name_of(module)} must return an array, not a {type(output).__name__}")
    return output.reshape(len(output), math.prod(output.shape[1:])).astype("float32")


def apply_network(module: nn.Module, params: PyTree, *inputs: PyTree) -> Any:
    """`call_network`, for an output of any form."""
    if not modes.has_modes(params):
        return module.apply({"params": params}, *inputs)
    held = params[COLLECTIONS]
    weights = modes.weights(params)
    if not isinstance(held, Training):
        return modes.infer(module, {"params": weights, **held}, *inputs)
    try:
        output, moved = modes.train(
            module, {"params": weights, **held.collections}, held.key, *inputs
        )
    except flax.errors.InvalidRngError:
        raise InputError("a network with dropout needs minimize(..., key=key)") from None
    return held.report(output, moved)


def _check_collections(name: str, module: nn.Module, params: PyTree, inputs: PyTree) -> None:
    """Statistics are averaged, over devices and into target networks, and carried by loops."""
    collections = params[COLLECTIONS]
    if others := named_leaves(collections).keys() - named_floats(collections).keys():
        raise InputError(f"{name} has the variable {min(others)}, which must hold floats")

    def moved(params: PyTree, inputs: PyTree) -> PyTree:
        variables = {"params": modes.weights(params), **params[COLLECTIONS]}
        return modes.train(module, variables, jax.random.key(0), *inputs)[1]

    before = jax.tree.map(jnp.asarray, collections)
    if change := type_change("variables", before, jax.eval_shape(moved, params, inputs)):
        raise InputError(f"{name} {change} at every call, as `sow` does; remove that")
