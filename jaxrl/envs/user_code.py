"""Imports and inspects foreign code: an extra's, or the user's that `py:module:Name` names."""

import contextlib
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

from jaxrl.core.errors import EnvError, InputError, missing_extra, unknown_name

PREFIX = "py:"
_EXAMPLE = "py:my_module:MyClass"


def is_own(name: object) -> TypeGuard[str]:
    """Whether `name` is a string with the prefix of `py:module:Name`."""
    return isinstance(name, str) and name.startswith(PREFIX)


def import_module(module: str, example: str) -> ModuleType:
    """Imports a user's module. `example` is a valid ID, for the error message."""
    if not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"{module!r} is not a module name; write {example}")
    # The `jaxrl` command, unlike `python`, does not look in the working directory by itself.
    _look_in(Path.cwd(), module.partition(".")[0])
    try:
        # MJX and Warp print as they start, and standard output may be for JSON.
        with contextlib.redirect_stdout(sys.stderr):
            return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"cannot import {module}: {error}") from error
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise EnvError(f"importing {module} failed: {type(error).__name__}: {error}") from error


def import_extra(module: str, needed_by: str, extra: str) -> Any:
    """Imports a module that one of jaxrl's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(needed_by, extra) from error


def import_object(own_id: str) -> Any:
    """The object that `py:module:Name` names."""
    module_name, _, name = own_id.removeprefix(PREFIX).partition(":")
    if not name.isidentifier() or module_name.endswith(".py"):
        raise InputError(f"{own_id} must name a module and something in it, as in {_EXAMPLE}")
    module = import_module(module_name, _EXAMPLE)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value)]
        raise unknown_name(f"class or function of {module_name}:", name, defined)
    return getattr(module, name)


def is_pythons(found: object) -> bool:
    """Whether an object is from the standard library, which a run's config must not call."""
    return str(getattr(found, "__module__", "")).partition(".")[0] in sys.stdlib_module_names


def folders_of(values: Iterable[object]) -> tuple[str, ...]:
    """The folders from which the modules of the `py:` IDs among `values` were imported."""
    folders = []
    for package in _packages(values):
        module = sys.modules.get(package)
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
        folders += [str(Path(place).absolute().parent) for place in places if place]
    return tuple(dict.fromkeys(folders))


def make_importable(values: Iterable[object], folders: Sequence[str]) -> None:
    """Lets Python find the modules of `py:` IDs in a run's `folders`, before the working directory.

    A module already on Python's path takes precedence. Warns if two modules share a name.
    """
    for package in _packages(values):
        stored = [Path(folder).resolve() for folder in folders if _is_in(Path(folder), package)]
        if not stored:
            continue
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            _look_in(stored[0], package)
        import_module(package, _EXAMPLE)
        used = [Path(folder).resolve() for folder in folders_of([f"{PREFIX}{package}"])]
        here = [Path.cwd().resolve()] if _is_in(Path.cwd(), package) else []
        if used and (others := [folder for folder in (*stored, *here) if folder not in used]):
            warnings.warn(f"{package} is from {used[0]}, not the one in {others[0]}", stacklevel=2)


def _packages(values: Iterable[object]) -> list[str]:
    modules = [value.split(":")[1] for value in values if is_own(value)]
    packages = (module.partition(".")[0] for module in modules)
    return [package for package in packages if package.isidentifier()]


def _is_in(folder: Path, package: str) -> bool:
    return (folder / f"{package}.py").exists() or (folder / package).is_dir()


def _look_in(folder: Path, package: str) -> None:
    if _is_in(folder, package) and str(folder) not in sys.path:
        sys.path.append(str(folder))


def wrappers_of(*envs: Any) -> list[Any]:
    """The wrappers of other libraries' environments, each from the outermost to the innermost."""
    wrappers = []
    for env in envs:
        while env is not env.unwrapped:
            wrappers.append(env)
            env = env.env
    return wrappers


def inherits_from(env: object, module: str) -> bool:
    """Whether an object's class has a base from a module, which need not be installed."""
    return any(base.__module__ == module for base in type(env).__mro__)
