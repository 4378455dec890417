"""Initial states that are drawn ahead of their episodes, for a reset that runs a loop.

Such a reset, like CheetahRun's 200 steps of physics, takes as long for one environment as for a
full block. So whenever an episode ends without a spare, a full block of spares is drawn.

An initial state follows from the run's key, the environment's place and the episode's number, and
not from when it was drawn. Spares are thus a cache: checkpoints leave them out.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxrl._platform.keys import fused
from jaxrl.core.types import Key, PyTree
from jaxrl.envs.vector import Episodes, Starts, VectorEnv, block_size, most_urgent
from jaxrl.kernels.simulator.program import Program
from jaxrl.ops.branching import any_in_any_seed
from jaxrl.ops.packing import Packing
from jaxrl.ops.trees import is_key, put_rows, take

# So few environments fill no more than the lanes of one vector.
_FEW_ENVS = 8
# Far from the high word of the step count, which training folds into the same key.
_STREAM = 2**31 - 2


class Spares(struct.PyTreeNode):
    """Every leaf starts with the axis `[env]`. Zeros stand for no spares.

    Attributes:
        keys: The data of each environment's key.
        params: The parameters that they were drawn with, with keys as their data.
        ready: How many there are, for the episodes that come next.
        starts: Packed, `[env, depth, ...]`. An episode's slot is its number modulo the depth.
    """

    keys: jax.Array
    params: PyTree
    ready: jax.Array
    starts: list[jax.Array]


class Stock:
    """Keeps the `Spares` of these environments."""

    def __init__(self, envs: VectorEnv, params: PyTree) -> None:
        self._envs = envs
        # An accelerator's block is large, and fills only if each environment may lack several.
        self._depth = 2 if jax.default_backend() == "cpu" else 4
        self._size = min(block_size(envs.num_envs), self._depth * envs.num_envs)
        keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), envs.num_envs))
        self._reset, starts = jax.make_jaxpr(envs.draw_starts, return_shape=True)(keys, params)
        self._like = jax.eval_shape(functools.partial(take, index=0), starts)
        self._packing = Packing(jax.eval_shape(_as_data, self._like))

    def has_costly_reset(self) -> bool:
        """Says whether the reset runs a loop."""
        return _has_loop(self._reset.jaxpr)

    def empty(self, params: PyTree) -> Spares:
        """No spares."""
        count = self._envs.num_envs
        packed = jax.eval_shape(lambda start: self._packing.pack(_as_data(start)), self._like)
        return Spares(
            keys=jnp.zeros((count, 2), jnp.uint32),
            params=jax.tree.map(jnp.zeros_like, _as_data(params)),
            ready=jnp.zeros(count, jnp.int32),
            starts=[jnp.zeros((count, self._depth, *x.shape), x.dtype) for x in packed],
        )

    def restart(
        self,
        spares: Spares,
        numbers: jax.Array,
        episodes: Episodes,
        ended: jax.Array,
        params: PyTree,
        goals: jax.Array | None,
    ) -> tuple[Spares, Episodes]:
        """Starts episodes where `ended`. `numbers` are those of each environment's next one."""
        spares = jax.lax.while_loop(
            lambda spares: any_in_any_seed(ended & (spares.ready == 0)),
            lambda spares: self._refill(spares, numbers, ended, params),
            spares,
        )

        def starts(rows: jax.Array) -> Starts:
            packed = take(spares.starts, (rows, numbers[rows] % self._depth))
            unpacked: Starts = _with_keys(jax.vmap(self._packing.unpack)(packed), self._like)
            return unpacked

        episodes = self._envs.restart(episodes, ended, starts, params, goals)
        return spares.replace(ready=spares.ready - ended), episodes

    def _refill(
        self, spares: Spares, numbers: jax.Array, ended: jax.Array, params: PyTree
    ) -> Spares:
        """Draws a block: first those that are needed now, and then those that will be soonest."""
        ahead = jnp.arange(self._depth)[None]
        urgency = self._depth - ahead + (ended[:, None] & (ahead == 0))
        urgency = jnp.where(ahead >= spares.ready[:, None], urgency, 0)
        chosen, is_missing = most_urgent(urgency.ravel(), self._size)
        rows, ahead = jnp.divmod(chosen, self._depth)
        number = numbers[rows] + ahead
        keys = jax.vmap(jax.random.fold_in)(_as_key(spares.keys[rows]), number)
        starts = self._envs.draw_starts(keys, take(params, rows))
        packed = jax.vmap(self._packing.pack)(_as_data(starts))
        return spares.replace(
            ready=spares.ready.at[rows].add(is_missing.astype(jnp.int32)),
            starts=put_rows(spares.starts, (rows, number % self._depth), packed, is_missing),
        )


def initial_spares(envs: VectorEnv, params: PyTree, num_envs: int) -> Spares | None:
    """`None` if a run with so many environments, over all its devices, gains nothing by them."""
    if num_envs <= _FEW_ENVS:
        return None
    stock = Stock(envs, params)
    return stock.empty(params) if stock.has_costly_reset() else None


def for_run(spares: Spares, envs: VectorEnv, run_key: Key, params: PyTree) -> Spares:
    """Keeps only those that were drawn from this key and with these parameters."""
    words = jax.random.bits(jax.random.fold_in(fused(run_key), _STREAM), (2,), jnp.uint32)
    key = _as_key(words)
    keys = jax.random.key_data(envs.keys(key, jnp.arange(envs.num_envs)))
    now = spares.replace(keys=keys, params=_as_data(params))
    ready = spares.ready
    pairs = (jax.tree.leaves((each.keys, each.params)) for each in (spares, now))
    for old, new in zip(*pairs, strict=True):
        ready = jnp.where((old == new).all(axis=range(1, old.ndim)), ready, 0)
    return now.replace(ready=ready)


def _has_loop(jaxpr: Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        inner += [x.jaxpr.jaxpr for x in equation.params.values() if isinstance(x, Program)]
        if equation.primitive.name in ("while", "scan") or any(map(_has_loop, inner)):
            return True
    return False


def _as_key(data: jax.Array) -> Key:
    return fused(jax.random.wrap_key_data(data, impl="threefry2x32"))


def _as_data(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def _with_keys(data: PyTree, like: PyTree) -> PyTree:
    def wrap(leaf: jax.Array, kind: Any) -> jax.Array:
        return jax.random.wrap_key_data(leaf, dtype=kind.dtype) if is_key(kind) else leaf

    return jax.tree.map(wrap, data, like)
