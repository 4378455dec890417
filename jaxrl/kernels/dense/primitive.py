"""The JAX primitive that runs a computation in the CPU's kernel, and elsewhere as plain JAX."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxrl._platform.precision import Precision
from jaxrl._platform.transposes import Arrays, jvp_through
from jaxrl.kernels.dense import matmuls
from jaxrl.kernels.dense.plans import Batch
from jaxrl.kernels.errors import NoKernelError


class Computation(NamedTuple):
    """One computation, written in two ways.

    Attributes:
        plain: `plain(*arrays, **static)`, in JAX. Derivatives and other platforms go through it.
        plan: `plan(arrays, batch, **static)`, in the kernel, with the leading axes `batch`.
    """

    plain: Callable[..., Arrays]
    plan: Callable[..., Arrays]

    def run(self, precision: Precision, *arrays: jax.Array, **static: Any) -> Arrays:
        """Binds the primitive."""
        params = {"computation": self, "precision": precision, "static": tuple(static.items())}
        results: Arrays = _matmuls_p.bind(*arrays, batch=(), **params)
        return results


def can_take(arrays: Sequence[jax.Array | jax.ShapeDtypeStruct], precision: Precision) -> bool:
    """Whether the kernel may run here, on arrays of these types."""
    if not _has_kernel(precision):
        return False
    # A kernel is opaque to XLA's partitioner.
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return False
    if not all(isinstance(size, int) for array in arrays for size in array.shape):
        return False
    return all(array.dtype == jnp.float32 for array in arrays)


def runs_on(precision: Precision, use_kernel: bool) -> str:
    """What runs the default networks' dense layers: "kernel", or "XLA" and any kernel failure."""
    if not (use_kernel and _has_kernel(precision)):
        return "XLA"
    return f"XLA: {refusal()}" if refusal() else "kernel"


def build_ahead(precision: Precision, use_kernel: bool) -> None:
    """Starts to build the kernel. That takes another process, so tracing can go on meanwhile."""
    if use_kernel and _has_kernel(precision):
        matmuls.building(matmuls.strip())


@functools.cache
def refusal() -> str | None:
    """Builds the kernel and returns None. If that fails, it warns and returns the reason."""
    try:
        matmuls.prepare(matmuls.strip())
    except NoKernelError as error:
        warnings.warn(f"XLA runs the dense layers, without a kernel: {error}", stacklevel=1)
        return str(error)
    return None


def _has_kernel(precision: Precision) -> bool:
    return jax.default_backend() == "cpu" and precision != "bfloat16"


# Every operand and result has the leading axes `batch`.
_matmuls_p = core.Primitive("matmuls")
_matmuls_p.multiple_results = True


def _as_plain(
    *arrays: jax.Array, batch: Batch, computation: Computation, precision: Precision, static: Any
) -> Any:
    function = functools.partial(computation.plain, **dict(static))
    for _ in batch:
        function = jax.vmap(function)
    with jax.default_matmul_precision(precision):
        return function(*arrays)


def on_cpu(*arrays: jax.Array, **params: Any) -> Any:
    """What the primitive `matmuls` runs on a CPU."""
    if not math.prod(params["batch"]) or refusal():
        return _as_plain(*arrays, **params)
    return params["computation"].plan(arrays, params["batch"], **dict(params["static"]))


@functools.lru_cache(maxsize=256)
def _result_types(*types: Any, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(_as_plain, **params))(*types).out_avals


def _lower_for_cpu(context: Any, *arrays: Any, **params: Any) -> Any:
    # An exported program must run without jaxrl.
    is_exported = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(_as_plain if is_exported else on_cpu)(context, *arrays, **params)


def _batched(axis: Any, arrays: Arrays, dims: Sequence[Any], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        results = _matmuls_p.bind(*arrays, **params)
        return results, [None] * len(results)
    # If the batch shares its weights, XLA runs it as one large matmul.
    if dims[-1] is None or axis.explicit_mesh_axis:
        results = jax.vmap(functools.partial(_as_plain, **params), tuple(dims))(*arrays)
        return results, [0] * len(results)
    pairs = zip(arrays, dims, strict=True)
    arrays = [batching.bdim_at_front(array, dim, axis.size) for array, dim in pairs]
    results = _matmuls_p.bind(*arrays, **params | {"batch": (axis.size, *params["batch"])})
    return results, [0] * len(results)


def _jvp(arrays: Arrays, tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_through(functools.partial(_as_plain, **params), arrays, tangents)


_matmuls_p.def_impl(_as_plain)
_matmuls_p.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[_matmuls_p] = _batched
ad.primitive_jvps[_matmuls_p] = _jvp
mlir.register_lowering(_matmuls_p, mlir.lower_fun(_as_plain))
mlir.register_lowering(_matmuls_p, _lower_for_cpu, "cpu")
