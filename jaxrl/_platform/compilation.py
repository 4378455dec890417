"""Compiles a run's programs in threads, with the options that suit the platform."""

import functools
import os
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax

Compilation = Future[jax.stages.Compiled]

_LEVEL = "xla_backend_optimization_level"
# LLVM's higher levels take a sixth of the compile time. They gain 2% in speed, but 6% on JAX 0.12.
_CPU_LEVEL = 3 if jax.__version_info__ >= (0, 12) else 1
# XLA defaults to 256-bit vectors, with which Adam's step takes twice as long on AVX-512 CPUs.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
# Unlike the flag, the option cannot add WHILE and CONDITIONAL to XLA's defaults, so it lists all.
_CUDA_GRAPHS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL"
    ),
    "xla_gpu_graph_min_graph_size": 1,
}


def compile_in_threads(
    traced: Mapping[str, Any], *, run_once: Collection[str], deferred: Collection[str]
) -> dict[str, Compilation]:
    """Starts to compile traced programs, and returns at once.

    Args:
        traced: The programs by name.
        run_once: Names of the programs that are not worth optimising.
        deferred: Names of the programs that compile after the others, to leave them the cores.
    """
    pool = ThreadPoolExecutor()
    jobs: dict[str, Compilation] = {}
    for name in sorted(traced, key=lambda name: (name in deferred, name in run_once)):
        after = list(jobs.values()) if name in deferred else []
        options = compiler_options(jax.default_backend(), runs_once=name in run_once)
        jobs[name] = pool.submit(_compile, traced[name].lower(), options, after)
    # Not `with`, which would keep Ctrl-C waiting for the compiler.
    pool.shutdown(wait=False)
    return jobs


def compiler_options(platform: str, *, runs_once: bool = False) -> dict[str, Any]:
    """XLA's compiler options for a platform, except any set in `XLA_FLAGS` or unknown to XLA."""
    flags = os.environ.get("XLA_FLAGS", "")
    if platform == "cpu":
        is_plain = runs_once or jax.config.values["jax_disable_most_optimizations"]
        options = {_LEVEL: 0 if is_plain else _CPU_LEVEL, **_WIDE_VECTORS}
        return {name: x for name, x in options.items() if name not in flags}
    if platform == "gpu" and not runs_once:
        return {
            name: x for name, x in _CUDA_GRAPHS.items() if name not in flags and _knows(name, x)
        }
    return {}


@functools.cache
def _knows(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x).lower(0.0).compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _compile(
    lowered: jax.stages.Lowered, options: dict[str, Any], after: Collection[Compilation]
) -> jax.stages.Compiled:
    wait(after)
    return lowered.compile(options)
