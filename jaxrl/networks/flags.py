"""Passes the training or inference mode to submodules, through flags that the user leaves unset.

A container such as `nn.Sequential` passes no flag on, so each call of a submodule goes through a
`Caller`. The rule is the same for Linen and NNX: an unset flag inherits the enclosing mode.
"""

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from jaxrl.ops import replicas

# The names under which modules take their mode, with the value that means training.
FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Mode(NamedTuple):
    """The mode that a network runs in.

    Attributes:
        name: The mode's unique name.
        training: Whether unset flags are set to training.
        forced: The flags that are set to inference even where the user's code sets them.
    """

    name: str
    training: bool
    forced: frozenset[str] = frozenset()


TRAINING = Mode("training", training=True)
INFERENCE = Mode("inference", training=False)
# An action must not depend on the other rows of its batch, so only dropout may stay on.
EXPLORING = Mode("exploring", training=False, forced=frozenset(FLAGS) - {"deterministic"})
DETERMINISTIC = Mode("deterministic", training=False, forced=frozenset(FLAGS))


@dataclasses.dataclass(frozen=True)
class Caller:
    """The context in which a module is called.

    Attributes:
        mode: The mode of the whole network.
        training: Whether the nearest enclosing flag is set to training.
        is_outermost: Whether the call is of the network itself.
        has_flag: Whether an enclosing module has a flag.
        found: Collects the names of the flags in the whole network.
    """

    mode: Mode
    training: bool
    is_outermost: bool = True
    has_flag: bool = False
    found: set[str] = dataclasses.field(default_factory=set)


_caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")


def current_caller() -> Caller:
    """The context of the next module call. Outside `running_in`, its mode is deterministic."""
    return _caller.get(None) or Caller(DETERMINISTIC, training=False)


@contextlib.contextmanager
def running_in(mode: Mode) -> Iterator[set[str]]:
    """Runs modules in this mode, and yields a set that collects the names of their flags."""
    caller = Caller(mode, mode.training)
    with _called_by(caller), nn.intercept_methods(_call_linen):
        yield caller.found


def as_outermost() -> contextlib.AbstractContextManager[None]:
    """A context in which the next module called counts as the network itself, for wrappers."""
    return _called_by(dataclasses.replace(current_caller(), is_outermost=True))


def call_with_flags(
    module: Any,
    method: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    parameters: Mapping[str, inspect.Parameter],
    attributes: Mapping[str, Any],
) -> Any:
    """Calls a method with the module's unset flags filled in, and its forced flags replaced.

    Args:
        module: A copy of the module, whose attributes change for the duration of the call.
        method: The method, bound to `module`.
        args: The positional arguments, as the user's code passed them.
        kwargs: The keyword arguments, as the user's code passed them.
        parameters: The method's parameters, without `self`.
        attributes: The flags among the module's attributes, with `None` for the unset ones.
    """
    caller = current_caller()
    forced = caller.mode.forced
    positional = [name for name, x in parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    by_position = dict(zip(positional, args, strict=False))
    passed = dict.fromkeys(parameters) | by_position | dict(kwargs)
    arguments = {name: passed[name] for name in FLAGS if name in passed}
    stated = {name: x for name, x in [*attributes.items(), *arguments.items()] if x is not None}
    # A traced flag has no concrete value, so it is ignored.
    votes = [
        value == FLAGS[name]
        for name, value in stated.items()
        if name not in forced and isinstance(value, int | np.bool_)
    ]
    training = all(votes) if votes else caller.training

    held = vars(module)
    before = {name: held[name] for name in attributes}
    names = attributes.keys() | arguments.keys()
    new_args = list(args)
    new_kwargs = dict(kwargs)
    for name in names - (stated.keys() - forced):
        value = (training and name not in forced) == FLAGS[name]
        if name in attributes:
            held[name] = value
        # Linen's layers refuse a flag given both as an attribute and as an argument.
        if name in attributes and arguments.get(name) is None:
            continue
        if name in by_position:
            new_args[positional.index(name)] = value
        else:
            new_kwargs[name] = value

    caller.found.update(names)
    has_flag = caller.has_flag or bool(names)
    try:
        with _called_by(Caller(caller.mode, training, False, has_flag, caller.found)):
            return method(*new_args, **new_kwargs)
    finally:
        held.update(before)


def flag_attributes(module: Any) -> dict[str, Any]:
    """A module's flag attributes, except those that are None and also arguments of `__call__`."""
    held = {name: value for name, value in vars(module).items() if name in FLAGS}
    if not (held and callable(module)):
        return held
    arguments = inspect.signature(module.__call__).parameters
    return {name: x for name, x in held.items() if x is not None or name not in arguments}


def pool_over_replicas(batch_norm: Any) -> None:
    """Makes a copy of Flax's BatchNorm pool its batch statistics over all devices."""
    given = batch_norm.axis_name
    axes = () if given is None else given if isinstance(given, tuple) else (given,)
    if replicas.count() > 1 and replicas.REPLICA_AXIS not in axes:
        vars(batch_norm)["axis_name"] = (*axes, replicas.REPLICA_AXIS)


@contextlib.contextmanager
def _called_by(caller: Caller) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def _call_linen(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    # Only a bound module is a temporary copy, whose attributes are safe to change.
    if module.scope is None:
        return method(*args, **kwargs)
    if isinstance(module, nn.BatchNorm):
        pool_over_replicas(module)
    fields = module.__dataclass_fields__
    attributes = {
        name: value if _is_set(value, fields[name].default) else None
        for name, value in flag_attributes(module).items()
        if name in fields
    }
    parameters = inspect.signature(context.orig_method).parameters
    return call_with_flags(module, method, args, kwargs, parameters, attributes)


def _is_set(value: Any, default: Any) -> bool:
    """Whether the user's code has set a Linen attribute.

    Flax does not record whether a value that equals the default was passed. Inside a module that
    has a flag, the value counts as passed, so that the module runs as in plain Flax.
    """
    caller = current_caller()
    if caller.is_outermost and default is dataclasses.MISSING:
        # A required field had to be given some value, so that value is not a choice of mode.
        return False
    return caller.has_flag or value is not default
