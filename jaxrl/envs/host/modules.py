"""Imports the module that an environment's ID names."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from jaxrl.core.errors import InputError
from jaxrl.envs.host.base import blaming_the_environment


def import_module(module: str, example: str) -> ModuleType:
    """`example` is an ID that shows how to name one."""
    if not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"{module!r} is not a module name; write {example}")
    # The `jaxrl` command, unlike `python`, does not look in the working directory by itself.
    top, here = module.partition(".")[0], Path.cwd()
    if ((here / f"{top}.py").exists() or (here / top).is_dir()) and str(here) not in sys.path:
        sys.path.append(str(here))
    with blaming_the_environment():
        try:
            return importlib.import_module(module)
        except ImportError as error:
            raise InputError(f"cannot import {module}: {error}") from error
