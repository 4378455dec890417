"""NNX modules in the form of Linen's, which is all that the agents know."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from jaxrl.core.errors import InputError
from jaxrl.core.types import Key, PyTree
from jaxrl.networks.modes import COLLECTIONS, mode_arguments
from jaxrl.ops import replicas

_STATISTICS = "batch_stats"


class _Source:
    """A copy of a module, or a function of `rngs` that builds one. Linen does not look inside."""

    def __init__(self, given: Callable[..., Any]) -> None:
        self.name: str = getattr(given, "__name__", type(given).__name__)
        self.has_weights = isinstance(given, nnx.Module)
        self._given = _copy(given) if self.has_weights else given

    def build(self, key: Key) -> Any:
        return _copy(self._given) if self.has_weights else self._given(rngs=nnx.Rngs(key))


class FromNNX(nn.Module):
    """Holds an NNX module's variables by their paths, such as `layers/0/kernel`.

    Attributes:
        source: Gives the module.
        is_twin: Shuffles the rows of given kernels, so that two critics do not stay equal.
    """

    source: _Source
    is_twin: bool = False

    @property
    def given_name(self) -> str:
        """That of the user's class or function."""
        return self.source.name

    @nn.compact
    def __call__(self, *inputs: PyTree, train: bool = False) -> Any:
        is_new = self.is_initializing()
        module = self.source.build(self.make_rng("params") if is_new else jax.random.key(0))
        variables = _variables(module)
        for (collection, name), variable in variables.items():
            if is_new:
                self.put_variable(collection, name, self._initial(variable))
            variable.set_value(self.get_variable(collection, name))
        if train:
            self._start_training(module)
        else:
            module.eval()
        output = module(*inputs, **mode_arguments(module.__call__, training=train))
        for (collection, name), variable in variables.items():
            if train and collection == _STATISTICS:
                self.put_variable(collection, name, variable.get_value())
        return output

    @nn.nowrap
    def initialize_carry(self, key: Key, input_shape: tuple[int, ...]) -> PyTree:
        """That of a recurrent cell."""
        return self.source.build(key).initialize_carry(input_shape, nnx.Rngs(key))

    @nn.nowrap
    def to_nnx(self, params: PyTree) -> Any:
        """The NNX module with these parameters and statistics, in inference mode."""
        module = self.source.build(jax.random.key(0))
        values = {"params": params, **params[COLLECTIONS]}
        for (collection, name), variable in _variables(module).items():
            variable.set_value(jnp.asarray(values[collection][name]))
        module.eval()
        return module

    def _initial(self, variable: Any) -> jax.Array:
        # A copy, since a run donates its state.
        value = jnp.array(variable.get_value())
        is_kernel = isinstance(variable, nnx.Param) and value.ndim > 1
        if not (self.is_twin and self.source.has_weights and is_kernel):
            return value
        return jax.random.permutation(self.make_rng("params"), value, axis=-2)

    def _start_training(self, module: Any) -> None:
        module.train()
        for _, node in nnx.iter_graph(module):
            if isinstance(node, nnx.BatchNorm) and replicas.count() > 1:
                node.axis_name = replicas.REPLICA_AXIS
            if isinstance(node, nnx.RngKey):
                node.set_value(self.make_rng("dropout"))


def from_nnx(role: str, given: Callable[..., Any]) -> FromNNX:
    """From an NNX module, or a function of `rngs` that builds one."""
    source = _Source(given)
    expected = f"{role} must be a Flax module, or a function of `rngs` that builds an NNX module"
    try:
        module = source.build(jax.random.key(0))
    except TypeError as error:
        raise InputError(f"{expected}: {error}") from None
    if not isinstance(module, nnx.Module):
        raise InputError(f"{expected}, but {source.name} gives a {type(module).__name__}")
    return FromNNX(source, parent=None)


def _variables(module: Any) -> dict[tuple[str, str], Any]:
    """By collection and name. Random keys are drawn anew at every call."""
    found = {}
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
            collection = "params" if isinstance(node, nnx.Param) else _STATISTICS
            if node.get_value() is not None:
                found[collection, "/".join(map(str, path))] = node
    return found


def _copy(module: Any) -> Any:
    """With variables of its own, which the current trace may change."""
    return nnx.merge(*nnx.split(module), copy=True)
