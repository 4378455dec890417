"""The environments of `py:module:Name` IDs, and which settings go to their constructors."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Collection
from typing import Any

from jaxrl.core.errors import InputError
from jaxrl.core.values import read_value
from jaxrl.envs import playground
from jaxrl.envs.host.creators import Arguments, build_first
from jaxrl.envs.model_fields import may_be_field
from jaxrl.envs.own_code import import_object, is_pythons
from jaxrl.envs.quiet import UNMAINTAINED, log_mujoco_warnings
from jaxrl.envs.randomization import is_randomization, param_paths

# The arguments of a class in Playground's style.
_CONFIG, _OVERRIDES = "config", "config_overrides"


class Creator:
    """The class, function or object that an ID names.

    Attributes:
        settings: Its arguments, and the entries of a Playground class's default config.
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
        config = self._defaults.get(_CONFIG)
        has_config = _OVERRIDES in self._defaults and hasattr(config, "to_dict")
        self._config = config if has_config else None
        self.settings = list(self._defaults)
        if has_config:
            self.settings = [name for name in self.settings if name not in (_CONFIG, _OVERRIDES)]
            self.settings += playground.config_entries(config)

    def split(
        self, given: dict[str, Any], common: Collection[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings for the creator, and those for jaxrl, which the `common` ones are."""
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
        """The environment; or for one that Python steps, a function that builds copies of it."""
        if self._is_object:
            return self._creator
        entries = {} if self._config is None else playground.config_entries(self._config)
        arguments = {name: self._read(name, x) for name, x in given.items() if name not in entries}
        if self._config is not None:
            # `MjxEnv` writes the overrides into the default, which all instances would share.
            arguments[_CONFIG] = copy.deepcopy(self._config)
            arguments[_OVERRIDES] = playground.read_overrides(self._config, given)
        for name, default in self._defaults.items():
            if default is inspect.Parameter.empty and name not in arguments:
                raise InputError(f"{self._id} needs its argument {name}; set env.{name}")
        build = functools.partial(self._creator, **arguments)
        log_mujoco_warnings()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", UNMAINTAINED)
            first = build_first(self._id, build, given)
        if not is_host(first):
            return first
        first.close()
        return build

    def _refuse_others(self) -> None:
        """A run's config names what is called, so that is checked as far as it can be."""
        creator = self._creator
        lacks_step = isinstance(creator, type) and not hasattr(creator, "step")
        if not callable(creator) or lacks_step or is_pythons(getattr(creator, "func", creator)):
            raise InputError(f"{self._id} is no environment, nor a function that builds one")

    def _read(self, name: str, value: Any) -> Any:
        """Reads text as the type of the argument's default."""
        default = self._defaults.get(name)
        if isinstance(default, tuple | list) and isinstance(value, str | int | float | list):
            kinds = {type(item) for item in default}
            kind = kinds.pop() if kinds in ({int}, {str}) else float
            return type(default)(read_value(name, value, tuple[kind, ...]))  # type: ignore[valid-type]
        if isinstance(default, bool) or (
            isinstance(default, int | float) and isinstance(value, str)
        ):
            return read_value(name, value, type(default))
        return value
