"""The environments of `py:module:Name` IDs, and which settings go to their constructors."""

import contextlib
import copy
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any

from jaxrl._platform.quiet import UNMAINTAINED, log_mujoco_warnings
from jaxrl.core.errors import InputError
from jaxrl.core.values import read_like, read_value
from jaxrl.envs.adapters import playground, playground_family
from jaxrl.envs.host.creators import Arguments, build_first
from jaxrl.envs.param_settings import is_randomization
from jaxrl.envs.physics.model_fields import may_be_field
from jaxrl.envs.randomization import param_paths
from jaxrl.envs.user_code import import_object, is_pythons

# The arguments of a class in Playground's style.
_CONFIG, _OVERRIDES = "config", "config_overrides"


class Creator:
    """The class, function or object that an ID names.

    Attributes:
        settings: The names of the creator's arguments, and of a Playground class's config entries.
    """

    def __init__(self, env_id: str) -> None:
        self._id = env_id
        self._creator = import_object(env_id)
        self._is_object = not isinstance(self._creator, type) and hasattr(self._creator, "step")
        if not self._is_object:
            self._refuse_others()
        self._arguments = Arguments([], False) if self._is_object else Arguments.of(self._creator)
        parameters = {} if self._is_object else inspect.signature(self._creator).parameters
        self._defaults = {name: parameters[name].default for name in self._arguments.named}
        self._config, self._passes_config = _default_config(self._creator, self._defaults)
        self.settings = list(self._defaults)
        if self._config is not None:
            self.settings = [name for name in self.settings if name not in (_CONFIG, _OVERRIDES)]
            self.settings += playground_family.config_entries(self._config)

    def split(
        self, given: dict[str, Any], common: Collection[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Splits settings into the creator's arguments and jaxrl's, which include `common`."""
        params = param_paths(getattr(self._creator, "params", None))

        def is_argument(name: str) -> bool:
            if name in self.settings:
                return True
            if not self._arguments.takes_more or name in (*common, *params):
                return False
            return not (is_randomization(name) or may_be_field(name))

        arguments = {name: value for name, value in given.items() if is_argument(name)}
        # Warp's buffer is sized by the adapter.
        kept = arguments.keys() - {playground.NACONMAX}
        return arguments, {name: value for name, value in given.items() if name not in kept}

    def build(self, given: dict[str, Any], is_host: Callable[[Any], bool]) -> Any:
        """Builds the environment or, for a host environment, returns a factory of copies."""
        if self._is_object:
            return self._creator
        entries = {} if self._config is None else playground_family.config_entries(self._config)
        arguments = {name: self._read(name, x) for name, x in given.items() if name not in entries}
        if self._config is not None:
            overrides = playground_family.read_overrides(self._config, given)
            if self._passes_config:
                # A copy, since all instances would share the default.
                arguments[_CONFIG] = copy.deepcopy(self._config)
                arguments[_CONFIG].update_from_flattened_dict(overrides)
            else:
                arguments[_OVERRIDES] = overrides
        for name, default in self._defaults.items():
            if default is inspect.Parameter.empty and name not in arguments:
                raise InputError(f"{self._id} needs its argument {name}; set env.{name}")
        build = functools.partial(self._creator, **arguments)
        log_mujoco_warnings()
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.filterwarnings("ignore", UNMAINTAINED)
            first = build_first(self._id, build, given)
        if not is_host(first):
            return first
        first.close()
        return build

    def _refuse_others(self) -> None:
        """Refuses what cannot build an environment, since a config could name any callable."""
        creator = self._creator
        lacks_step = isinstance(creator, type) and not hasattr(creator, "step")
        if not callable(creator) or lacks_step or is_pythons(getattr(creator, "func", creator)):
            raise InputError(f"{self._id} is no environment, nor a function that builds one")

    def _read(self, name: str, value: Any) -> Any:
        """Parses a setting as the type of the argument's default."""
        default = self._defaults.get(name)
        if isinstance(default, tuple | list) and isinstance(value, str | int | float | list):
            return read_like(name, value, default)
        is_text_for_integer = isinstance(default, int) and isinstance(value, str)
        is_number = isinstance(value, str | int | float)
        if (isinstance(default, bool | float) and is_number) or is_text_for_integer:
            return value if type(value) is type(default) else read_value(name, value, type(default))
        return value


def _default_config(creator: Any, defaults: dict[str, Any]) -> tuple[Any, bool]:
    """The `ConfigDict` of a class in Playground's style, if any, and whether it is passed in."""
    if isinstance(creator, type) and not defaults:
        # A class without named arguments passes them all on to a parent.
        for parent in creator.__mro__[1:]:
            parameters = inspect.signature(vars(parent).get("__init__", lambda: None)).parameters
            if Arguments.of(creator).takes_more and _CONFIG in parameters:
                return _default_config(parent, {key: x.default for key, x in parameters.items()})
    config = defaults.get(_CONFIG)
    if hasattr(config, "update_from_flattened_dict"):
        return config, True
    make = getattr(inspect.getmodule(creator), "default_config", None)
    if config is None and _OVERRIDES in defaults and callable(make):
        return make(), False
    return None, False
