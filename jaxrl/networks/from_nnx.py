"""Wraps NNX modules as Linen modules, the only kind that the agents use."""

import functools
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
from jaxrl.networks import flags
from jaxrl.networks.flags import FLAGS, Mode
from jaxrl.networks.modes import COLLECTIONS
from jaxrl.ops.tracing import used_inputs

_STATISTICS = "batch_stats"
# Keyed by collection and name.
Arrays = dict[tuple[str, str], jax.Array]


class _Source:
    """The user's module or factory function, and a copy of the module that all calls start from.

    It is opaque to Linen. Two sources are equal, and so share compiled programs, if they wrap the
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
    """A Linen module that holds an NNX module's arrays by their paths, such as `layers/0/kernel`.

    Attributes:
        source: The wrapped NNX module.
        is_twin: Whether to shuffle the rows of given kernels, so that two critics differ.
    """

    source: _Source
    is_twin: bool = False

    @property
    def given_name(self) -> str:
        """The name of the user's class or function."""
        return getattr(self.source.given, "__name__", type(self.source.given).__name__)

    @nn.compact
    def __call__(self, *inputs: PyTree) -> Any:
        if self.is_initializing():
            for place, array in self._initial_arrays().items():
                self.put_variable(*place, array)
        arrays: Arrays = {place: self.get_variable(*place) for place in _arrays(self.source.module)}

        caller = flags.current_caller()

        def run(draw: Callable[[], Key]) -> tuple[Any, Arrays]:
            module = _with_arrays(self.source.module, arrays)
            _reseed(module, draw)
            takes_rngs = "rngs" in inspect.signature(module.__call__).parameters
            arguments = {"rngs": nnx.Rngs(draw())} if takes_rngs else {}
            _intercept(module, caller)
            with flags.as_outermost():
                return module(*inputs, **arguments), _arrays(module)

        key = jax.random.key(0)
        if self.is_initializing() and used_inputs(lambda key: run(lambda: key)[0], key)[0]:
            raise InputError(
                f"{self.given_name} draws random numbers while acting; give its __call__ an "
                "argument `train`, and do so only where that is true"
            )
        if caller.mode == flags.DETERMINISTIC:
            return run(lambda: key)[0]
        output, moved = run(lambda: self.make_rng("dropout"))
        for collection, name in arrays:
            if collection == _STATISTICS:
                self.put_variable(collection, name, moved[collection, name])
        return output

    @nn.nowrap
    def initialize_carry(self, key: Key, input_shape: tuple[int, ...]) -> PyTree:
        """The initial carry of a recurrent cell."""
        cell = self.source.module
        if not hasattr(cell, "initialize_carry"):
            raise InputError(
                f"the cell {self.given_name} needs initialize_carry(input_shape, rngs)"
            )
        return cell.initialize_carry(input_shape, nnx.Rngs(key))

    @nn.nowrap
    def to_nnx(self, params: PyTree) -> Any:
        """The NNX module with these parameters and statistics, and attributes for inference."""
        held = {"params": params, **params.get(COLLECTIONS, {})}
        places = _arrays(self.source.module)
        if any(name not in held.get(collection, ()) for collection, name in places):
            raise InputError(f"to_nnx takes one network's parameters, such as one of {[*params]}")
        arrays = {(x, name): jnp.asarray(held[x][name]) for x, name in places}
        module = _with_arrays(self.source.module, arrays)
        _reseed(module, lambda: jax.random.key(0))
        for part in _parts(module):
            for name in FLAGS.keys() & vars(part).keys():
                setattr(part, name, not FLAGS[name])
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
    """Wraps an NNX module, or a function of `rngs` that builds one."""
    expected = f"{role} must be a Flax module, or a function of `rngs` that builds an NNX module"
    try:
        module = given if isinstance(given, nnx.Module) else given(rngs=nnx.Rngs(0))
    except TypeError as error:
        raise InputError(f"{expected}: {error}") from None
    if not isinstance(module, nnx.Module):
        raise InputError(f"{expected}, not one that gives a {type(module).__name__}")
    return FromNNX(_Source(given, module), parent=None)


def _place(path: tuple[Any, ...], leaf: Any) -> tuple[str, str] | None:
    """A leaf's Linen collection and name; None for RNG state, empty variables, non-float arrays."""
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
    """A copy of the module with `arrays` in new variables, which the current trace may mutate."""

    def replace(path: tuple[Any, ...], leaf: Any) -> Any:
        place = _place(path, leaf)
        if place not in arrays:
            return leaf
        return leaf.replace(arrays[place]) if isinstance(leaf, nnx.Variable) else arrays[place]

    structure, state = nnx.split(module)
    return nnx.merge(structure, nnx.map_state(replace, state), copy=True)


def _parts(module: nnx.Module) -> list[Any]:
    """A module and all its submodules."""
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]


def _reseed(module: nnx.Module, draw: Callable[[], Key]) -> None:
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.RngKey):
            node.set_value(jax.random.split(draw(), node.shape))


def _intercept(module: nnx.Module, caller: flags.Caller) -> None:
    """Routes a copy's calls through `call_with_flags`, by subclassing, since NNX has no hook."""
    for part in _parts(module):
        if isinstance(part, nnx.BatchNorm):
            flags.pool_over_replicas(part)
        kind: type = type(part)
        methods = _methods(kind).values()
        names = [name for method in methods for name in inspect.signature(method).parameters]
        found = FLAGS.keys() & {*names, *vars(part)}
        caller.found.update(found)
        # The outermost module also marks where the network begins.
        if found or part is module:
            object.__setattr__(part, "__class__", _intercepted_class(kind, caller.mode))


@functools.cache
def _methods(kind: type) -> dict[str, Callable[..., Any]]:
    """A class's `__call__`, and the other methods that the user has written."""
    members = {name: inspect.getattr_static(kind, name) for name in dir(kind)}
    functions = {name: x for name, x in members.items() if _is_method(x)}
    return {
        name: function
        for name, function in functions.items()
        if name == "__call__" or not (name.startswith("__") or _is_from_flax(function))
    }


def _is_method(member: Any) -> bool:
    """Whether a class's member binds `self`, as functions and those under `nnx.jit` do."""
    return callable(member) and hasattr(member, "__get__") and not isinstance(member, staticmethod)


def _is_from_flax(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith("flax.")


@functools.cache
def _intercepted_class(kind: Any, mode: Mode) -> type:
    """An intercepting subclass per mode, since `nnx.jit` caches its programs by class."""

    def intercept(function: Any) -> Callable[..., Any]:
        @functools.wraps(function)
        def intercepted(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
            attributes = {
                name: value if _is_set(kind, name, value) else None
                for name, value in flags.flag_attributes(self).items()
            }
            parameters = dict(list(inspect.signature(function).parameters.items())[1:])
            method = function.__get__(self, type(self))
            return flags.call_with_flags(self, method, args, kwargs, parameters, attributes)

        return intercepted

    methods = {name: intercept(function) for name, function in _methods(kind).items()}
    is_pytree = kind._pytree__is_pytree  # noqa: SLF001
    return type(kind.__name__, (kind,), methods, pytree=is_pytree)


def _is_set(kind: Any, name: str, value: Any) -> bool:
    """Whether the user's code has set a flag attribute to inference, against its default.

    NNX's layers start in training mode, so a training value does not count as set.
    """
    parameter = inspect.signature(kind.__init__).parameters.get(name)
    if value is None or value == FLAGS[name]:
        return False
    if parameter is not None and parameter.default is not parameter.empty:
        return value is not parameter.default
    if flags.current_caller().is_outermost:
        return False
    # Without a parameter, `self.training = False` is a starting value, and True is from `eval()`.
    return parameter is not None or bool(value)
