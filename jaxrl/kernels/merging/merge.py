"""`merged`, and the JAX primitive behind it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxrl._platform.transposes import jvp_through
from jaxrl.kernels.merging import packed_loops, regions
from jaxrl.kernels.merging.steps import Evaluate
from jaxrl.ops.tracing import debugging_mode, expanded, trace_closed

# XLA does not document what a region may hold, so later versions must be tested first.
_KNOWS_REGIONS = jax.__version_info__ < (0, 13)


def merged(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of pytrees of arrays, which XLA runs in fewer kernels on a CPU or an NVIDIA GPU.

    The program is rewritten as it is lowered, after every `vmap`, when its sizes are final. Results
    differ by rounding at most. A function with effects, such as `jax.debug.print`, stays as it is,
    and so does one that is differentiated, exported, partitioned by XLA, or on several CPU devices.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if debugging_mode():
            return function(*arguments)
        program, operands, structure = trace_closed(function, arguments, {})
        # A collective's effect only names its axis.
        if all(type(effect).__name__ == "NamedAxisEffect" for effect in program.effects):
            results = _merged_p.bind(*operands, program=program)
        else:
            results = _plain(*operands, program=program)
        return jax.tree.unflatten(structure, results)

    return call


_merged_p = core.Primitive("merged")
_merged_p.multiple_results = True


def _plain(*operands: Any, program: Any) -> Any:
    return core.jaxpr_as_fun(program)(*operands)


def _run_eagerly(*operands: Any, program: Any) -> Any:
    if debugging_mode():
        return _plain(*operands, program=program)
    return jax.jit(functools.partial(_merged_p.bind, program=program))(*operands)


def _batched(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, program: Any) -> Any:
    """Results that are equal in all rows stay unbatched, as they would without the primitive."""
    is_batched = [False] * len(program.out_avals)
    note_batched = jax.custom_batching.custom_vmap(lambda results: results)

    @note_batched.def_vmap
    def _(size: int, in_batched: Any, results: Any) -> Any:
        (is_batched[:],) = in_batched
        return results, in_batched[0]

    def of_rows(*operands: Any) -> Any:
        results = jax.vmap(
            lambda *row: note_batched(_plain(*row, program=program)),
            tuple(dims),
            axis_size=axis.size,
            axis_name=axis.name,
            spmd_axis_name=None if axis.explicit_mesh_axis else axis.spmd_name,
        )(*operands)
        return [x if flag else x[0] for x, flag in zip(results, is_batched, strict=True)]

    results = merged(of_rows)(*operands)
    return results, [0 if flag else None for flag in is_batched]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, program: Any) -> Any:
    return jvp_through(functools.partial(_plain, program=program), primals, tangents)


def _let_checkify_in() -> None:
    """It would pass over the primitive and report no error. JAX has no public way to add a rule."""
    with contextlib.suppress(ImportError):
        from jax._src.checkify import checkify_jaxpr, error_checks

        def check(*given: Any, program: Any) -> Any:
            first = len(given) - len(program.in_avals)
            # From JAX 0.12 on, a context comes first.
            *context, error, enabled = given[:first]
            run: Any = checkify_jaxpr
            return run(*context, program, enabled, error, *given[first:])

        error_checks[_merged_p] = check


def _lower(evaluate: Evaluate | None, context: Any, *operands: Any, program: Any) -> Any:
    program = expanded(program)
    function = core.jaxpr_as_fun(program)
    if evaluate and not context.module_context.lowering_parameters.for_export:
        function = functools.partial(evaluate, _without_dead_code(program))
    return mlir.lower_fun(function)(context, *operands)


def _lower_for_cpu(context: Any, *operands: Any, program: Any) -> Any:
    # XLA's partitioner takes the tuple of a region apart, also under `shard_map`.
    is_alone = getattr(context.module_context.axis_context, "num_devices", None) == 1
    is_safe = _KNOWS_REGIONS and is_alone
    return _lower(regions.evaluate if is_safe else None, context, *operands, program=program)


def _lower_for_gpu(context: Any, *operands: Any, program: Any) -> Any:
    is_whole = _is_whole(context.module_context.axis_context)
    # Under `check_vma`, a vector could not hold some arrays that vary over devices and some not.
    is_checked = any(aval.manual_axis_type.varying for aval in program.out_avals)
    is_safe = is_whole and not is_checked
    return _lower(packed_loops.evaluate if is_safe else None, context, *operands, program=program)


def _is_whole(axes: Any) -> bool:
    """Whether each device has its own arrays. Packing would gather those that XLA partitions."""
    if hasattr(axes, "manual_axes"):
        return set(axes.manual_axes) == set(axes.mesh.axis_names)
    return bool(axes.num_devices == 1)


def _without_dead_code(program: Any) -> Any:
    """XLA finds none in a region's results or in a packed vector."""
    jaxpr, _ = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), True)
    return core.ClosedJaxpr(jaxpr, program.consts)


_merged_p.def_impl(_run_eagerly)
_merged_p.def_effectful_abstract_eval(lambda *_, program: (program.out_avals, program.effects))
batching.fancy_primitive_batchers[_merged_p] = _batched
ad.primitive_jvps[_merged_p] = _jvp
_let_checkify_in()
mlir.register_lowering(_merged_p, functools.partial(_lower, None))
mlir.register_lowering(_merged_p, _lower_for_cpu, "cpu")
mlir.register_lowering(_merged_p, _lower_for_gpu, "cuda")
