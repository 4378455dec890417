"""On several CPU devices, makes each collective wait for the one before it.

Before JAX 0.12, XLA starts a collective as soon as the loop or branch before it has started, even
if that holds collectives too. The devices then pair up the wrong arrays, and crash or get wrong
sums. XLA does wait for data, so a flag passes through every collective. The flag is always false,
which XLA cannot tell.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jaxrl.kernels.merging.loops import Rewritten, scan_as_while
from jaxrl.kernels.merging.steps import Flat, bind
from jaxrl.ops.replicas import REPLICA_AXIS
from jaxrl.ops.tracing import expanded, has_primitive

_MENDED_IN = (0, 12)
_COLLECTIVES = {
    "all_gather", "all_gather_invariant", "all_to_all", "pmax", "pmin", "ppermute", "psum",
    "psum_invariant", "reduce_scatter",
}  # fmt: skip


@functools.cache
def keep_in_order() -> None:
    """Makes JAX order the collectives of each `shard_map` over `REPLICA_AXIS` on a CPU.

    That holds for the whole process, so for users' own loops too.
    """
    if jax.__version_info__ < _MENDED_IN:
        # Private APIs, but the affected versions of JAX will not change any more.
        from jax._src.shard_map import shard_map_p

        mlir.register_lowering(shard_map_p, _lower, platform="cpu")


def _lower(context: Any, *operands: Any, jaxpr: Any, **params: Any) -> Any:
    from jax._src.config import _check_vma
    from jax._src.shard_map import _as_manual_mesh, _extend_axis_env, _shard_map_lowering

    mesh = params["mesh"]
    axes = params.get("newly_manual_axes") or params.get("manual_axes", frozenset())
    if REPLICA_AXIS in axes and has_primitive(jaxpr, _COLLECTIVES):
        program = core.ClosedJaxpr(jaxpr, ())

        # The `jit` keeps constants inside, since a `shard_map` can have none.
        @jax.jit
        def in_order(*operands: Any) -> list[Any]:
            return _run(program, operands, lax.axis_index(tuple(sorted(axes))) < 0)[0]

        with (
            _extend_axis_env(mesh, axes),
            jax.sharding.use_abstract_mesh(_as_manual_mesh(mesh, axes)),
            _check_vma(params["check_vma"]),
        ):
            jaxpr = jax.make_jaxpr(in_order)(*program.in_avals).jaxpr
    return _shard_map_lowering(context, *operands, jaxpr=jaxpr, **params)


def _run(program: Any, operands: Sequence[Any], flag: Any) -> tuple[list[Any], Any]:
    flat = Flat(program, {"scan": _scan_as_while, "merged": _unmerged})
    known = dict(zip(flat.inputs, operands, strict=True))
    for step in flat.steps:
        given = [known.get(value, value.given) for value in step.operands]
        if step.name in _COLLECTIVES:
            results, flag = _collective(step.equation, given, flag)
        elif step.name == "while" and _holds_collective(step.equation):
            results, flag = _while(step.equation, given, flag)
        elif step.name == "cond" and _holds_collective(step.equation):
            results, flag = _cond(step.equation, given, flag)
        else:
            results = bind(step.equation, given)
        known.update(zip(step.results, results, strict=True))
    return [known.get(value, value.given) for value in flat.outputs], flag


def _collective(equation: Any, operands: Sequence[Any], flag: Any) -> tuple[Sequence[Any], Any]:
    results = bind(equation, [jnp.where(flag, jnp.zeros_like(x), x) for x in operands])
    for result in results:
        flag &= result.ravel()[:1].any()
    return results, flag


def _while(equation: Any, operands: Sequence[Any], flag: Any) -> tuple[Sequence[Any], Any]:
    cond, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    # Under `vmap`, each row may have a condition of its own, and then all that is carried has rows.
    flags = jnp.broadcast_to(flag, cond.out_avals[0].shape)

    def goes_on(operands: list[Any], flags: jax.Array) -> list[Any]:
        return _run(cond, operands, flags.any())[0]

    def advance(operands: list[Any], flags: jax.Array) -> tuple[list[Any], jax.Array]:
        results, flag = _run(body, operands, flags.any())
        return results, jnp.broadcast_to(flag, flags.shape)

    flagged = {
        "cond_jaxpr": jax.make_jaxpr(goes_on)(list(cond.in_avals), flags),
        "body_jaxpr": jax.make_jaxpr(advance)(list(body.in_avals), flags),
    }
    *results, flags = bind(equation, [*operands, flags], equation.params | flagged)
    return results, flags.any()


def _cond(equation: Any, operands: Sequence[Any], flag: Any) -> tuple[Sequence[Any], Any]:
    def flagged(branch: Any) -> Any:
        return jax.make_jaxpr(lambda *given: _run(branch, *given))(list(branch.in_avals), flag)

    branches = tuple(map(flagged, equation.params["branches"]))
    *results, flag = bind(equation, [*operands, flag], equation.params | {"branches": branches})
    return results, flag


def _scan_as_while(equation: Any) -> Rewritten | None:
    rolled = equation.replace(params=equation.params | {"unroll": 1})
    return scan_as_while(rolled) if _holds_collective(equation) else None


def _unmerged(equation: Any) -> Rewritten:
    function: Rewritten = core.jaxpr_as_fun(expanded(equation.params["program"]))
    return function


def _holds_collective(equation: Any) -> bool:
    return any(has_primitive(x, _COLLECTIVES) for x in core.jaxprs_in_params(equation.params))
