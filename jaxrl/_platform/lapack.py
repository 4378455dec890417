"""Keeps batched linear algebra from deadlocking on a CPU, in the affected versions of JAX.

Their LAPACK kernels split a large batch among XLA's threads, and wait for it in one of those.
Once as many kernels wait as there are threads, none is left to work. Several devices that reset
Brax's generalized physics get there at once, and so can two decompositions on two cores.
"""

import functools
import math
from typing import Any

import jax
from jax.interpreters import mlir

_MENDED_IN = (0, 11, 2)
# A kernel does not split a batch if it estimates fewer operations than this.
_SMALL_BATCH = 200_000
# By primitive, an upper bound on that estimate for one matrix, in cubes of its longest side.
_COSTS = dict.fromkeys(
    ["cholesky", "geqp3", "geqrf", "lu", "triangular_solve", "tridiagonal_solve"], 8
) | dict.fromkeys(
    ["eig", "eigh", "hessenberg", "householder_product", "schur", "svd", "tridiagonal"], 256
)


@functools.cache
def prevent_hangs() -> None:
    """Makes JAX lower a large batch for a CPU as a loop over small batches.

    That holds for the whole process. Each matrix gets the same kernel, so no result changes.
    """
    if jax.__version_info__ >= _MENDED_IN:
        return
    # A private API, but the affected versions of JAX will not change any more.
    from jax._src.interpreters.mlir import _platform_specific_lowerings

    for primitive, entry in list(_platform_specific_lowerings["cpu"].items()):
        if primitive.name in _COSTS:
            rule = functools.partial(_lower_in_pieces, primitive, entry.rule)
            mlir.register_lowering(primitive, rule, platform="cpu")


def _lower_in_pieces(primitive: Any, whole: Any, context: Any, *values: Any, **params: Any) -> Any:
    operands = context.avals_in
    # A loop cannot go along an axis that is explicitly sharded, or of a symbolic length.
    if any(any(x.sharding.spec) or not all(isinstance(n, int) for n in x.shape) for x in operands):
        return whole(context, *values, **params)
    batch = max((x.shape for x in operands), key=len)[:-2]
    side = max(n for x in operands for n in (1, *x.shape[len(batch) :]))
    piece = max(_SMALL_BATCH // (_COSTS[primitive.name] * side**3), 1)
    if math.prod(batch) <= piece:
        return whole(context, *values, **params)

    def in_pieces(*arrays: jax.Array) -> Any:
        rows = [jax.lax.collapse(x, 0, len(batch)) for x in arrays]
        results = jax.lax.map(lambda row: primitive.bind(*row, **params), rows, batch_size=piece)
        return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), results)

    return mlir.lower_fun(in_pieces, multiple_results=primitive.multiple_results)(context, *values)
