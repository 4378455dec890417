"""Hands a mode to the parts of a module, through the flags that the user's code leaves unset.

A container such as `nn.Sequential` passes no flag on, so each call of a part goes through a
`Caller`. Linen and NNX share its one rule: an unset flag takes the mode of the code around it.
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
    """How a network runs.

    Attributes:
        name: Tells the modes apart.
        training: Whether unset flags say training.
        forced: The flags that say inference even where the user's code sets them.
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
    """The code around a call of a module.

    Attributes:
        mode: The network's.
        training: Whether the nearest flag around the call says training.
        is_outermost: Whether the call is of the network itself.
        has_flag: Whether a module around the call has a flag.
        found: Collects the names of the flags in the whole network.
    """

    mode: Mode
    training: bool
    is_outermost: bool = True
    has_flag: bool = False
    found: set[str] = dataclasses.field(default_factory=set)


_caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")


def current_caller() -> Caller:
    """The caller of the module that runs next. Outside `running_in`, that is deterministic."""
    return _caller.get(None) or Caller(DETERMINISTIC, training=False)


@contextlib.contextmanager
def running_in(mode: Mode) -> Iterator[set[str]]:
    """Runs modules in this mode, and yields a set that collects the names of their flags."""
    caller = Caller(mode, mode.training)
    with _called_by(caller), nn.intercept_methods(_call_linen):
        yield caller.found


def as_outermost() -> contextlib.AbstractContextManager[None]:
    """For a wrapper: the module that it calls counts as the network itself."""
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
        module: A copy, whose attributes change for the length of the call.
        method: Bound to the module.
        args: As the user's code passed them.
        kwargs: As the user's code passed them.
        parameters: The method's, without `self`.
        attributes: The flags among the module's attributes, with `None` for the unset ones.
    """
    caller = current_caller()
    forced = caller.mode.forced
    positional = [name for name, x in parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    by_position = dict(zip(positional, args, strict=False))
    passed = dict.fromkeys(parameters) | by_position | dict(kwargs)
    arguments = {name: passed[name] for name in FLAGS if name in passed}
    stated = {name: x for name, x in [*attributes.items(), *arguments.items()] if x is not None}
    # A flag that a transform has traced tells nothing here.
    votes = [
        value == FLAGS[name]
        for name, value in stated.items()
        if name not in forced and isinstance(value, int | np.bool_)
    ]
    training = all(votes) if votes else caller.training

    own = vars(module)
    before = {name: own[name] for name in attributes}
    names = attributes.keys() | arguments.keys()
    new_args = list(args)
    new_kwargs = dict(kwargs)
    for name in names - (stated.keys() - forced):
        value = (training and name not in forced) == FLAGS[name]
        if name in attributes:
            own[name] = value
        # Linen's layers refuse a flag that comes both ways.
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
        own.update(before)


def flag_attributes(module: Any) -> dict[str, Any]:
    """A module's flag attributes, but for any `None` that leaves the flag to an argument."""
    held = {name: value for name, value in vars(module).items() if name in FLAGS}
    if not (held and callable(module)):
        return held
    arguments = inspect.signature(module.__call__).parameters
    return {name: x for name, x in held.items() if x is not None or name not in arguments}


def pool_over_replicas(batch_norm: Any) -> None:
    """Makes a copy of Flax's BatchNorm take its statistics over all devices too."""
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
    # Only a bound module is a copy that lasts for this call.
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
    has the mode to pass on, it counts as passed, so that module runs as in plain Flax.
    """
    caller = current_caller()
    if caller.is_outermost and default is dataclasses.MISSING:
        # The network could not have been built without some value.
        return False
    return caller.has_flag or value is not default
