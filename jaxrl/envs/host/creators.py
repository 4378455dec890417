"""Gets copies of a user's environment: from an ID's creator, a function, or an object."""

import contextlib
import copy
import gc
import inspect
from collections.abc import Callable, Sequence
from types import FrameType, MethodType
from typing import Any, NamedTuple

from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from jaxrl.core.errors import InputError, blaming_the_environment, refuse_unknown


class Arguments(NamedTuple):
    """The arguments that a creator names, and whether it takes others too."""

    named: list[str]
    takes_more: bool

    @classmethod
    def of(cls, creator: Callable[..., Any]) -> "Arguments":
        """Reads the arguments from a creator's signature."""
        parameters = inspect.signature(creator).parameters.values()
        named = [x.name for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
        return cls(named, len(named) < len(parameters))

    def split(
        self, env_id: str, given: dict[str, Any], options: Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings that are among our `options`, and those for the creator."""
        if not self.takes_more:
            refuse_unknown(f"{env_id} setting", given, [*options, *self.named])
        ours = {key: value for key, value in given.items() if key in options}
        return ours, {key: value for key, value in given.items() if key not in ours}


def build_first(env_id: str, build: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """A failure counts as bad input if the user's `arguments` may have caused it."""
    with blaming_the_environment():
        try:
            return build()
        except (TypeError, ValueError, AssertionError, LookupError) as error:
            if not arguments or isinstance(error, InputError):
                raise
            raise InputError(f"{env_id} cannot be built with {arguments}: {error}") from error


def first_copy(make: Callable[[], Any], is_host: Callable[[Any], bool]) -> tuple[Any, bool]:
    """What `make` gives, and whether that is a host environment which it gives every time.

    `lambda: env` builds nothing, and its object must not be closed. A function that does build may
    start a simulator that exists only once, so a copy that nothing else holds is closed before
    the next is built.
    """
    with blaming_the_environment():
        first = make()
        if not is_host(first) or isinstance(make, type):
            return first, False
        if _is_held_elsewhere(first):
            # If a second cannot be built, the first was no object that is handed out.
            with contextlib.suppress(Exception):
                second = make()
                if _layers(second)[-1] is _layers(first)[-1]:
                    return first, True
                second.close()
            return first, False
        first.close()
        second = make()
        return second, _layers(second)[-1] is _layers(first)[-1]


def _is_held_elsewhere(env: Any) -> bool:
    """Whether anything but its wrappers refers to an environment, and could hand it out again."""
    layers = _layers(env)
    holders = [holder for layer in layers for holder in gc.get_referrers(layer)]
    expected = [layers, *layers, *(getattr(layer, "__dict__", None) for layer in layers)]
    own_ids = set(map(id, expected))
    return any(
        id(holder) not in own_ids and not isinstance(holder, FrameType | MethodType)
        for holder in holders
    )


def _layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the environment itself."""
    inner = getattr(env, "unwrapped", env)
    layers = [env]
    while layers[-1] is not inner:
        layers.append(getattr(layers[-1], "env", inner))
    return layers


def copy_whole(env: Any) -> Any:
    """`copy.deepcopy` of a single or vector environment, with the changes made to it.

    An `EzPickle`, such as a MuJoCo task, is only built anew from its arguments.
    """
    core = env.unwrapped
    if isinstance(core, AsyncVectorEnv):
        # Processes cannot be copied, so their environments are built anew, in the same wrappers.
        stand_in = SyncVectorEnv(core.env_fns, autoreset_mode=core.autoreset_mode)
        return copy.deepcopy(env, {id(core): stand_in})
    singles = getattr(core, "envs", []) if isinstance(core, VectorEnv) else [core]
    copies: dict[int, Any] = {}
    twin = copy.deepcopy(env, copies)
    for inner in (single.unwrapped for single in singles):
        if not isinstance(inner, EzPickle):
            continue
        for name, value in vars(inner).items():
            # A native handle, such as Box2D's world, stays as the constructor has made it.
            with contextlib.suppress(Exception):
                attempt = dict(copies)
                vars(copies[id(inner)])[name] = copy.deepcopy(value, attempt)
                copies = attempt
    return twin
