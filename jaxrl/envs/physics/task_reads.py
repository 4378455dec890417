"""Whether a task's own code reads a field of its model, as a reward may read a target's size."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var, jaxprs_in_params
from jax.extend.source_info_util import summarize

from jaxrl.core.types import PyTree


def task_reads(path: str, function: Callable[..., Any], *arguments: PyTree) -> bool:
    """Whether code outside the simulators reads the entry `path` of the last argument, a dict."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    *_, fields = jax.tree.unflatten(jax.tree.structure(arguments), jaxpr.invars)
    return _is_read(jaxpr, {fields[path]})


def _is_read(jaxpr: Jaxpr, field: set[Var]) -> bool:
    for equation in jaxpr.eqns:
        takes = [isinstance(each, Var) and each in field for each in equation.invars]
        if not any(takes):
            continue
        file = Path(summarize(equation.source_info).partition(".py:")[0])
        # Brax's package also contains tasks, and a task may cast rays itself.
        is_task = _lies_in(file, "brax", "envs") or _lies_in(file, "mujoco", "mjx/_src/ray")
        if not is_task and (_lies_in(file, "brax") or _lies_in(file, "mujoco")):
            continue
        inner = list(jaxprs_in_params(equation.params))
        for body in inner:
            # The operands of calls, loops and branches end with those of their bodies.
            pairs = zip(reversed(body.invars), reversed(takes), strict=False)
            if _is_read(body, {each for each, is_field in pairs if is_field}):
                return True
        if inner:
            continue
        if not _lies_in(file, "jaxrl"):
            return True
        # An adapter only adds or merges axes.
        field = field | set(equation.outvars)
    return False


def _lies_in(file: Path, package: str, part: str = "") -> bool:
    spec: Any = find_spec(package)
    return file.is_relative_to(Path(spec.origin).parent / part)
