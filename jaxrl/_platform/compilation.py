"""Compiles a run's programs in threads, with the options that suit the platform."""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax

Compilation = Future[jax.stages.Compiled]

_LEVEL = "xla_backend_optimization_level"


def compile_in_threads(
    traced: Mapping[str, Any], *, run_once: Collection[str], deferred: Collection[str]
) -> dict[str, Compilation]:
    """Starts to compile traced programs, and returns at once.

    Args:
        traced: The programs by name.
        run_once: Those that are not worth optimising.
        deferred: Those that leave the cores to the others, and compile after them.
    """
    pool = ThreadPoolExecutor()
    jobs: dict[str, Compilation] = {}
    for name in sorted(traced, key=lambda name: (name in deferred, name in run_once)):
        after = list(jobs.values()) if name in deferred else []
        options = _options(runs_once=name in run_once)
        jobs[name] = pool.submit(_compile, traced[name].lower(), options, after)
    # Not `with`, which would keep Ctrl-C waiting for the compiler.
    pool.shutdown(wait=False)
    return jobs


def _options(*, runs_once: bool) -> dict[str, Any] | None:
    """On a CPU, LLVM's higher levels take a sixth of the compilation, and gain 2% in speed."""
    is_set = _LEVEL in os.environ.get("XLA_FLAGS", "")
    if is_set or jax.default_backend() != "cpu":
        return None
    is_plain = runs_once or jax.config.values["jax_disable_most_optimizations"]
    return {_LEVEL: 0 if is_plain else 1}


def _compile(
    lowered: jax.stages.Lowered, options: dict[str, Any] | None, after: Collection[Compilation]
) -> jax.stages.Compiled:
    wait(after)
    return lowered.compile(options)
