"""Compiles a run's programs in threads, with the options that suit the platform, and only once."""

import functools
import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import jax

from jaxrl._platform.kept import Kept

Compilation = Future[Callable[..., Any]]
Result = TypeVar("Result")

_LEVEL = "xla_backend_optimization_level"
# LLVM's higher levels take a sixth of the compile time. They gain 2% in speed, but 6% on JAX 0.12.
_CPU_LEVEL = 3 if jax.__version_info__ >= (0, 12) else 1
# XLA defaults to 256-bit vectors, with which Adam's step takes twice as long on AVX-512 CPUs.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
_GRAPH_COMMANDS = "xla_gpu_enable_command_buffer"
# Unlike the flag, the option cannot add to XLA's defaults. So this lists those of all versions.
_IN_GRAPHS = (
    "FUSION", "CUBLAS", "CUBLASLT", "CUDNN", "CUSTOM_CALL", "DYNAMIC_SLICE_FUSION",
    "COLLECTIVES_KERNEL", "WHILE", "CONDITIONAL",
)  # fmt: skip
# A program's size is that of its text, which has its constants, and at least its machine code's.
_LEAST_SIZE = 2**21
_PROGRAMS: Kept[jax.stages.Compiled] = Kept("compiled programs", 32 * _LEAST_SIZE)


def compile_in_threads(
    traced: Mapping[str, Any], *, run_once: Collection[str], deferred: Collection[str]
) -> dict[str, Compilation]:
    """Starts to compile traced programs, and returns at once.

    Args:
        traced: The programs by name, from a `jit` with `keep_unused`.
        run_once: Names of the programs that are not worth optimising.
        deferred: Names of the programs that wait until another has left them a core.
    """
    jobs: dict[str, Compilation] = {}
    for name in sorted(traced, key=lambda name: (name in deferred, name in run_once)):
        after = list(jobs.values()) if name in deferred else []
        options = compiler_options(jax.default_backend(), runs_once=name in run_once)
        lowered = traced[name].lower()
        jobs[name] = in_thread(_compile, lowered, options, _identify(lowered, options), after)
    return jobs


def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """`function` for arguments of these types. It is always traced, but compiled only once."""
    if jax.config.values["jax_disable_jit"]:
        return function
    # JAX would keep a trace of the function itself.
    traced = jax.jit(lambda *given: function(*given), keep_unused=True).trace(*arguments)
    lowered = traced.lower()
    options = compiler_options(jax.default_backend())
    return _compile(lowered, options, _identify(lowered, options), ())


def in_thread(function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Starts a call in a thread of its own, which is outside any trace that JAX has open."""
    pool = ThreadPoolExecutor(1)
    job = pool.submit(function, *arguments)
    # Not `with`, which would keep Ctrl-C waiting for the call.
    pool.shutdown(wait=False)
    return job


def compiler_options(platform: str, *, runs_once: bool = False) -> dict[str, Any]:
    """XLA's compiler options for a platform, except any set in `XLA_FLAGS` or unknown to XLA."""
    flags = os.environ.get("XLA_FLAGS", "")
    if platform == "cpu":
        is_plain = runs_once or jax.config.values["jax_disable_most_optimizations"]
        options: dict[str, Any] = {_LEVEL: 0 if is_plain else _CPU_LEVEL, **_WIDE_VECTORS}
        return {name: x for name, x in options.items() if name not in flags}
    if platform == "gpu" and not runs_once:
        commands = ",".join(name for name in _IN_GRAPHS if _knows(_GRAPH_COMMANDS, name))
        options = {_GRAPH_COMMANDS: commands, "xla_gpu_graph_min_graph_size": 1}
        return {name: x for name, x in options.items() if name not in flags and _knows(name, x)}
    return {}


@functools.cache
def _knows(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x).lower(0.0).compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


class _Identity(NamedTuple):
    key: bytes
    size: int


def _identify(lowered: jax.stages.Lowered, options: dict[str, Any]) -> _Identity | None:
    """A hash of all that a program is compiled from, with this thread's settings, if it has one."""
    settings = jax.config.values
    text = lowered.as_text()
    # The text does not show what a callback does, or the constants that JAX passes as arguments.
    if "_python_" in text or settings.get("jax_use_simplified_jaxpr_constants"):
        return None
    # Processes may tune their matmuls together, and would wait for one that compiles nothing.
    if jax.process_count() > 1:
        return None
    types = jax.tree.leaves((lowered.args_info, lowered.out_info))
    described = [(x.shape, x.dtype, getattr(x, "donated", None)) for x in types]
    key = hashlib.sha256((repr((options, described, settings)) + text).encode()).digest()
    return _Identity(key, max(len(text), _LEAST_SIZE))


def _compile(
    lowered: jax.stages.Lowered,
    options: dict[str, Any],
    identity: _Identity | None,
    after: Collection[Compilation],
) -> Callable[..., Any]:
    if identity and (earlier := _PROGRAMS.get(identity.key)):
        return _with_trees_of(lowered, earlier)
    wait(after, return_when=FIRST_COMPLETED)
    program = lowered.compile(options)
    if identity:
        _PROGRAMS.put(identity.key, program, identity.size)
    return program


def _with_trees_of(lowered: jax.stages.Lowered, program: jax.stages.Compiled) -> Callable[..., Any]:
    """A pytree's static parts, such as a module that was defined again, may differ all the same."""
    takes, gives = lowered.in_tree, lowered.out_tree
    if (takes, gives) == (program.in_tree, program.out_tree):
        return program

    def call(*arguments: Any) -> Any:
        given, _ = jax.tree.unflatten(program.in_tree, jax.tree.leaves(arguments))
        return jax.tree.unflatten(gives, jax.tree.leaves(program(*given)))

    return call
