"""Compiles a run's programs in threads, in the order in which it needs them."""

import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax

from jaxrl.training import processes

# It runs once, so optimising it takes longer than it saves.
_ONCE = "start"
# Training begins without it. With a simulator, it takes nearly as long to compile as the chunk.
_LATER = "evaluate"
_LEVEL = "xla_backend_optimization_level"


class Compilations:
    """Programs by name. Asking for one waits until it is compiled."""

    def __init__(self) -> None:
        self._jobs: dict[str, Future[jax.stages.Compiled]] = {}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._jobs[name].result()

    def add(self, traced: Mapping[str, Any], meanwhile: Callable[[], None]) -> None:
        """Compiles those that it lacks, and returns once training can begin."""
        names = sorted(traced.keys() - self._jobs.keys(), key=lambda x: (x == _LATER, x == _ONCE))
        if not names:
            return
        pool, first = ThreadPoolExecutor(), list[Future[jax.stages.Compiled]]()
        for name in names:
            lowered, is_later = traced[name].lower(), name == _LATER and not processes.are_several()
            after = tuple(first) if is_later else ()
            self._jobs[name] = pool.submit(_compile, name, lowered, after)
            first += [] if is_later else [self._jobs[name]]
        # Not `with`, which would keep Ctrl-C waiting for the compiler.
        pool.shutdown(wait=False)
        meanwhile()
        for job in first:
            job.result()

    def finish(self) -> None:
        """Waits for those that training began without."""
        wait(self._jobs.values())


def _options(name: str) -> dict[str, Any] | None:
    """On a CPU, LLVM's higher levels take a sixth of the compilation, and gain 2% in speed."""
    is_set = _LEVEL in os.environ.get("XLA_FLAGS", "")
    if is_set or jax.default_backend() != "cpu":
        return None
    is_plain = name == _ONCE or jax.config.values["jax_disable_most_optimizations"]
    return {_LEVEL: 0 if is_plain else 1}


def _compile(
    name: str, lowered: jax.stages.Lowered, after: Collection[Future[Any]]
) -> jax.stages.Compiled:
    wait(after)
    return lowered.compile(_options(name))
