"""`fuse`, and the JAX primitive behind it."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxrl._platform.compilation import in_thread
from jaxrl._platform.transposes import jvp_through
from jaxrl.kernels.errors import NoKernelError
from jaxrl.kernels.simulator import cpu, cuda, proof
from jaxrl.kernels.simulator.cache import Kernel
from jaxrl.kernels.simulator.program import Program
from jaxrl.kernels.simulator.rules import is_key
from jaxrl.ops.tracing import debugging_mode, expanded, trace_closed

_LAUNCHERS: dict[str, Any] = {"cpu": cpu, "cuda": cuda}
# The most scalars of unbatched input. Each environment gets a copy, which must not dwarf its state.
_MAX_SHARED = 20_000


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function of one environment's small arrays into one kernel.

    Under any number of `vmap`s, the kernel runs one environment in each SIMD lane of a CPU or each
    thread of an NVIDIA GPU. It also works under `jit`, `scan` and `shard_map`. Each call traces
    `function` again, as `vmap` does, so call it under `jit`.

    Arrays that `function` closes over are folded into the code if they are constant, and become
    inputs if they are traced. Integers, booleans and random bits are exact. Floats are rounded in
    another order than XLA's, and multiplying by a constant zero gives zero even for NaN. Gradients
    are those of `function`, and XLA computes them.

    If no kernel can be built, it warns with the reason, and XLA runs `function`.

    Args:
        function: Takes and returns pytrees of arrays.

    Returns:
        A function with the same arguments and results.
    """
    name = getattr(function, "__name__", "the function")

    def warn(reason: str) -> None:
        warnings.warn(f"XLA runs {name}, without a kernel: {reason}", stacklevel=1)

    return fuse_or_report(function, warn)


def fuse_or_report(
    function: Callable[..., Any],
    report: Callable[[str], None],
    examples: Callable[[jax.Array], Any] | None = None,
    for_lanes: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Like `fuse`, but a fallback to XLA calls `report(reason)`, while tracing or lowering.

    `examples` maps a key to the function's arguments, on which a GPU's kernel is then tried.
    `for_lanes` gives the same results in a way that suits a kernel, and is compiled in its place.
    XLA and gradients keep `function`.
    """

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        if mode := debugging_mode():
            report(f"{mode} is on")
            return function(*args, **kwargs)
        jaxpr, operands, structure = trace_closed(for_lanes or function, args, kwargs)
        arguments: Any = jax.tree.structure((args, kwargs))
        # The examples and `of_leaves` lack any traced values that the function closes over.
        is_closed = len(operands) == arguments.num_leaves

        def of_leaves(*leaves: Any) -> list[Any]:
            args, kwargs = arguments.unflatten(leaves)
            return jax.tree.leaves(function(*args, **kwargs))

        plain = of_leaves if for_lanes and is_closed else core.jaxpr_as_fun(jaxpr)
        try:
            program = Program(expanded(jaxpr), examples if is_closed else None, plain)
        except NoKernelError as refusal:
            report(str(refusal))
            results = plain(*operands)
        else:
            results = _fused_p.bind(*operands, program=program, batch=(), report=report)
        return jax.tree.unflatten(structure, results)

    return fused


# Applies `program` to each environment. Every operand and result has the leading axes `batch`.
_fused_p = core.Primitive("fused")
_fused_p.multiple_results = True


def _run_eagerly(*operands: Any, **params: Any) -> Any:
    if debugging_mode():
        return _plain(*operands, **params)
    return jax.jit(functools.partial(_fused_p.bind, **params))(*operands)


def _result_types(*_: Any, program: Program, batch: tuple[int, ...], **__: Any) -> list[Any]:
    types = list(program.jaxpr.out_avals)
    for size in reversed(batch):
        types = [core.unmapped_aval(size, 0, aval) for aval in types]
    return types


def _plain(*operands: Any, program: Program, batch: tuple[int, ...], **_: Any) -> Any:
    function = program.plain
    for size in reversed(batch):
        function = jax.vmap(function, axis_size=size)
    return function(*operands)


def _batched(axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        results = _fused_p.bind(*operands, **params)
        return results, [None] * len(results)
    if reason := _why_not_batched(axis, operands, dims, params["batch"]):
        params["report"](reason)
        results = jax.vmap(functools.partial(_plain, **params), tuple(dims))(*operands)
        return results, [0] * len(results)
    pairs = zip(operands, dims, strict=True)
    operands = [batching.bdim_at_front(operand, dim, axis.size) for operand, dim in pairs]
    results = _fused_p.bind(*operands, **params | {"batch": (axis.size, *params["batch"])})
    return results, [0] * len(results)


def _why_not_batched(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], batch: tuple[int, ...]
) -> str | None:
    # A kernel is opaque to XLA's partitioner.
    if axis.explicit_mesh_axis:
        return "its batch is sharded; call it under shard_map"
    pairs = zip(operands, dims, strict=True)
    shared = sum(math.prod(jnp.shape(x)[len(batch) :]) for x, dim in pairs if dim is None)
    if shared > _MAX_SHARED:
        return f"every environment would need a copy of {shared:,} traced scalars"
    return None


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_through(functools.partial(_plain, **params), primals, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def of_linear(given: dict[int, Any]) -> Any:
        return _plain(*(given.get(i, operand) for i, operand in enumerate(operands)), **params)

    (pulled,) = jax.linear_transpose(of_linear, linear)([*map(ad.instantiate_zeros, cotangents)])
    return [pulled.get(i) for i in range(len(operands))]


# A run lowers the same `Program` in each of its jitted functions, and hashing it is slow.
@functools.lru_cache(maxsize=16)
def _prepared(program: Program, platform: str) -> Kernel:
    kernel: Kernel = _LAUNCHERS[platform].prepare(program)
    return kernel


@functools.lru_cache(maxsize=16)
def _fault_on_card(program: Program) -> str | None:
    if proof.card() is None:
        return None
    launches = (
        functools.partial(_launch, platform, program=program, batch=(proof.ROWS,))
        for platform in ("cuda", "cpu")
    )
    return in_thread(proof.find_fault, program, *launches).result()


def _on_other_platforms(*operands: Any, **params: Any) -> Any:
    params["report"]("kernels run on CPUs and NVIDIA GPUs only")
    return _plain(*operands, **params)


def _on_platform(platform: str, *operands: Any, **params: Any) -> Any:
    program = params["program"]
    try:
        _prepared(program, platform)
        reason = _fault_on_card(program) if platform == "cuda" else None
    except NoKernelError as refusal:
        reason = str(refusal)
    if reason:
        params["report"](reason)
        return _plain(*operands, **params)
    return _launch(platform, *operands, program=program, batch=params["batch"])


def _launch(platform: str, *operands: Any, program: Program, batch: tuple[int, ...]) -> Any:
    kernel = _prepared(program, platform)
    interface = kernel.interface
    types = _result_types(program=program, batch=batch)
    envs = math.prod(batch)
    written = {}
    if envs and interface.writes:
        arguments = [_as_words(operands[i], envs) for i in interface.reads]
        wanted = [_type_as_words(types[i], envs) for i in interface.writes]
        words = _LAUNCHERS[platform].launch(kernel, arguments, wanted)
        written = dict(zip(interface.writes, words, strict=True))

    def result(index: int, aval: Any) -> Any:
        if index in written:
            return _from_words(written[index], aval)
        forward = interface.forwards[index]
        return jnp.zeros(aval.shape, aval.dtype) if forward is None else operands[forward]

    return [result(index, aval) for index, aval in enumerate(types)]


def _as_words(array: jax.Array, envs: int) -> jax.Array:
    """The array as `[env, number]` 32-bit words. True has all bits set."""
    if is_key(array):
        array = jax.random.key_data(array)
    elif array.dtype == bool:
        array = -array.astype(jnp.int32)
    return jax.lax.reshape(array, (envs, array.size // envs))


def _type_as_words(aval: Any, envs: int) -> jax.ShapeDtypeStruct:
    if is_key(aval):
        return jax.ShapeDtypeStruct((envs, 2 * aval.size // envs), jnp.uint32)
    dtype = jnp.int32 if aval.dtype == bool else aval.dtype
    return jax.ShapeDtypeStruct((envs, aval.size // envs), dtype)


def _from_words(words: jax.Array, aval: Any) -> Any:
    if is_key(aval):
        return jax.random.wrap_key_data(words.reshape(*aval.shape, 2), impl="threefry2x32")
    return jax.lax.reshape(words != 0 if aval.dtype == bool else words, aval.shape)


_fused_p.def_impl(_run_eagerly)
_fused_p.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[_fused_p] = _batched
ad.primitive_jvps[_fused_p] = _jvp
ad.primitive_transposes[_fused_p] = _transpose
mlir.register_lowering(_fused_p, mlir.lower_fun(_on_other_platforms))
for _platform in _LAUNCHERS:
    _rule = mlir.lower_fun(functools.partial(_on_platform, _platform))
    mlir.register_lowering(_fused_p, _rule, _platform)
