"""NNX modules in the form of Linen's, which is all that the agents know."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from jaxrl.core.errors import InputError
from jaxrl.core.types import Key, PyTree
from jaxrl.networks.modes import COLLECTIONS, FLAGS
from jaxrl.ops import replicas
from jaxrl.ops.tracing import used_inputs

_STATISTICS = "batch_stats"
# By collection and name.
Arrays = dict[tuple[str, str], jax.Array]


class _Source:
    """What the user gave, and a copy of its module that all calls start from.

    Linen does not look inside. Two are equal, and so share their programs, while they are of the
    same object with the same weights.
    """

    def __init__(self, given: Callable[..., Any], module: nnx.Module) -> None:
        self.given = given
        self.module = _with_arrays(module, {})
        self.has_weights = given is module
        self._weights = jax.tree.leaves(nnx.state(module)) if self.has_weights else []

    def __hash__(self) -> int:
        return id(self.given)

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, _Source) and self.given is other.given):
            return False
        return all(map(operator.is_, self._weights, other._weights))


class FromNNX(nn.Module):
    """Holds an NNX module's arrays by their paths, such as `layers/0/kernel`.

    Attributes:
        source: Gives the module.
        is_twin: Shuffles the rows of given kernels, so that two critics do not stay equal.
    """

    source: _Source
    is_twin: bool = False

    @property
    def given_name(self) -> str:
        """That of the user's class or function."""
        return getattr(self.source.given, "__name__", type(self.source.given).__name__)

    @nn.compact
    def __call__(self, *inputs: PyTree, train: bool = False) -> Any:
        if self.is_initializing():
            for place, array in self._initial_arrays().items():
                self.put_variable(*place, array)
        arrays: Arrays = {place: self.get_variable(*place) for place in _arrays(self.source.module)}

        def run(draw: Callable[[], Key]) -> tuple[Any, Arrays]:
            module = _with_arrays(self.source.module, arrays)
            arguments = _set_mode(module, draw, training=train)
            return module(*inputs, **arguments), _arrays(module)

        key = jax.random.key(0)
        if self.is_initializing() and used_inputs(lambda key: run(lambda: key)[0], key)[0]:
            raise InputError(
                f"{self.given_name} draws random numbers while acting; give its __call__ an "
                "argument `train`, and do so only where that is true"
            )
        if not train:
            return run(lambda: key)[0]
        output, moved = run(lambda: self.make_rng("dropout"))
        for collection, name in arrays:
            if collection == _STATISTICS:
                self.put_variable(collection, name, moved[collection, name])
        return output

    @nn.nowrap
    def initialize_carry(self, key: Key, input_shape: tuple[int, ...]) -> PyTree:
        """That of a recurrent cell."""
        cell = self.source.module
        if not hasattr(cell, "initialize_carry"):
            raise InputError(
                f"the cell {self.given_name} needs initialize_carry(input_shape, rngs)"
            )
        return cell.initialize_carry(input_shape, nnx.Rngs(key))

    @nn.nowrap
    def to_nnx(self, params: PyTree) -> Any:
        """The NNX module with these parameters and statistics, in inference mode."""
        if COLLECTIONS not in params:
            raise InputError(f"to_nnx takes one network's parameters, such as one of {[*params]}")
        held = {"params": params, **params[COLLECTIONS]}
        arrays = {(x, name): jnp.asarray(held[x][name]) for x, name in _arrays(self.source.module)}
        module = _with_arrays(self.source.module, arrays)
        _set_mode(module, lambda: jax.random.key(0), training=False)
        return module

    def _initial_arrays(self) -> Arrays:
        source = self.source
        module = source.module
        if not source.has_weights:
            module = source.given(rngs=nnx.Rngs(self.make_rng("params")))
        # Copies, since a run donates its state.
        arrays = {place: jnp.array(array) for place, array in _arrays(module).items()}
        if self.is_twin and source.has_weights:
            for place, array in arrays.items():
                if place[0] == "params" and array.ndim > 1:
                    arrays[place] = jax.random.permutation(self.make_rng("params"), array, axis=-2)
        return arrays


def from_nnx(role: str, given: Callable[..., Any]) -> FromNNX:
    """From an NNX module, or a function of `rngs` that builds one."""
    expected = f"{role} must be a Flax module, or a function of `rngs` that builds an NNX module"
    try:
        module = given if isinstance(given, nnx.Module) else given(rngs=nnx.Rngs(0))
    except TypeError as error:
        raise InputError(f"{expected}: {error}") from None
    if not isinstance(module, nnx.Module):
        raise InputError(f"{expected}, not one that gives a {type(module).__name__}")
    return FromNNX(_Source(given, module), parent=None)


def _place(path: tuple[Any, ...], leaf: Any) -> tuple[str, str] | None:
    """Where a variable or a plain array is held. Keys, and plain arrays of integers, are not."""
    name = "/".join(map(str, path))
    if not isinstance(leaf, nnx.Variable):
        return ("constants", name) if jnp.issubdtype(leaf.dtype, jnp.floating) else None
    if isinstance(leaf, nnx.RngState) or leaf.get_value() is None:
        return None
    return "params" if isinstance(leaf, nnx.Param) else _STATISTICS, name


def _arrays(module: nnx.Module) -> Arrays:
    return {
        place: leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        for path, leaf in nnx.to_flat_state(nnx.state(module))
        if (place := _place(path, leaf))
    }


def _with_arrays(module: nnx.Module, arrays: Arrays) -> Any:
    """A copy with variables of its own, which the current trace may change."""

    def replace(path: tuple[Any, ...], leaf: Any) -> Any:
        place = _place(path, leaf)
        if place not in arrays:
            return leaf
        return leaf.replace(arrays[place]) if isinstance(leaf, nnx.Variable) else arrays[place]

    structure, state = nnx.split(module)
    return nnx.merge(structure, nnx.map_state(replace, state), copy=True)


def _set_mode(module: Any, draw: Callable[[], Key], *, training: bool) -> dict[str, Any]:
    """Sets all flags and random keys, and returns those that `__call__` takes as arguments."""
    flags: dict[str, Any] = {name: value == training for name, value in FLAGS.items()}
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Module):
            for name in flags.keys() & vars(node).keys():
                setattr(node, name, flags[name])
        if isinstance(node, nnx.BatchNorm) and training and replicas.count() > 1:
            node.axis_name = replicas.REPLICA_AXIS
        if isinstance(node, nnx.RngKey):
            node.set_value(jax.random.split(draw(), node.shape))
    parameters = inspect.signature(module.__call__).parameters
    arguments = {name: value for name, value in flags.items() if name in parameters}
    return arguments | ({"rngs": nnx.Rngs(draw())} if "rngs" in parameters else {})
