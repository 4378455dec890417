"""Initial states that are drawn ahead of their episodes, for a reset that runs a loop.

Such a reset, like CheetahRun's 200 steps of physics, takes as long for one environment as for a
full block. So an episode that ends without a cached start has a full block of them drawn.

An initial state follows from the run's key, the environment's place and the episode's number, and
not from when it was drawn. So checkpoints can leave the cache out.
"""

import functools

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._platform.keys import fused
from jaxrl.core.types import Key, PyTree
from jaxrl.envs.vector import Episodes, Starts, VectorEnv, block_size, most_urgent
from jaxrl.ops.branching import any_in_any_seed
from jaxrl.ops.packing import Packing, with_key_data
from jaxrl.ops.streams import RunStream
from jaxrl.ops.tracing import has_primitive
from jaxrl.ops.trees import put_rows, take

# So few environments fill no more than the lanes of one vector.
_FEW_ENVS = 8


class CachedStarts(struct.PyTreeNode):
    """Every leaf starts with the axis `[env]`. All zeros are an empty cache.

    Attributes:
        keys: The data of each environment's key.
        params: The parameters that the starts were drawn with, with keys as their data.
        ready: How many starts are cached, for the episodes that come next.
        starts: Packed, `[env, depth, ...]`. An episode's slot is its number modulo the depth.
    """

    keys: jax.Array
    params: PyTree
    ready: jax.Array
    starts: list[jax.Array]


class ResetCache:
    """Fills the `CachedStarts` of a batch of environments, and starts episodes from them."""

    def __init__(self, envs: VectorEnv, params: PyTree) -> None:
        self._envs = envs
        # An accelerator's block is large, and fills only if each environment may lack several.
        self._depth = 2 if jax.default_backend() == "cpu" else 4
        self._size = min(block_size(envs.num_envs), self._depth * envs.num_envs)
        keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), envs.num_envs))
        self._reset, starts = jax.make_jaxpr(envs.draw_starts, return_shape=True)(keys, params)
        self._like = jax.eval_shape(functools.partial(take, index=0), starts)
        self._packing = Packing(self._like)

    def has_costly_reset(self) -> bool:
        """Whether the reset runs a loop."""
        return has_primitive(self._reset.jaxpr, {"while", "scan"})

    def empty(self, params: PyTree) -> CachedStarts:
        """An empty cache."""
        count = self._envs.num_envs
        packed = jax.eval_shape(self._packing.pack, self._like)
        return CachedStarts(
            keys=jnp.zeros((count, 2), jnp.uint32),
            params=jax.tree.map(jnp.zeros_like, with_key_data(params)),
            ready=jnp.zeros(count, jnp.int32),
            starts=[jnp.zeros((count, self._depth, *x.shape), x.dtype) for x in packed],
        )

    def restart(
        self,
        cached: CachedStarts,
        numbers: jax.Array,
        episodes: Episodes,
        ended: jax.Array,
        params: PyTree,
        goals: jax.Array | None,
    ) -> tuple[CachedStarts, Episodes]:
        """Starts episodes where `ended`. `numbers` has each environment's next episode number."""
        cached = jax.lax.while_loop(
            lambda cached: any_in_any_seed(ended & (cached.ready == 0)),
            lambda cached: self._refill(cached, numbers, ended, params),
            cached,
        )

        def starts(rows: jax.Array) -> Starts:
            packed = take(cached.starts, (rows, numbers[rows] % self._depth))
            unpacked: Starts = jax.vmap(self._packing.unpack)(packed)
            return unpacked

        episodes = self._envs.restart(episodes, ended, starts, params, goals)
        return cached.replace(ready=cached.ready - ended), episodes

    def _refill(
        self, cached: CachedStarts, numbers: jax.Array, ended: jax.Array, params: PyTree
    ) -> CachedStarts:
        """Draws a block: first the starts that are needed now, then those needed soonest."""
        ahead = jnp.arange(self._depth)[None]
        urgency = self._depth - ahead + (ended[:, None] & (ahead == 0))
        urgency = jnp.where(ahead >= cached.ready[:, None], urgency, 0)
        chosen, is_missing = most_urgent(urgency.ravel(), self._size)
        rows, ahead = jnp.divmod(chosen, self._depth)
        number = numbers[rows] + ahead
        keys = jax.vmap(jax.random.fold_in)(_as_key(cached.keys[rows]), number)
        starts = self._envs.draw_starts(keys, take(params, rows))
        packed = jax.vmap(self._packing.pack)(starts)
        return cached.replace(
            ready=cached.ready.at[rows].add(is_missing.astype(jnp.int32)),
            starts=put_rows(cached.starts, (rows, number % self._depth), packed, is_missing),
        )


def initial_cache(envs: VectorEnv, params: PyTree, num_envs: int) -> CachedStarts | None:
    """An empty cache, or `None` if a run of `num_envs`, over all devices, gains nothing by one."""
    if num_envs <= _FEW_ENVS:
        return None
    cache = ResetCache(envs, params)
    return cache.empty(params) if cache.has_costly_reset() else None


def for_run(cached: CachedStarts, envs: VectorEnv, run_key: Key, params: PyTree) -> CachedStarts:
    """Keeps only the starts that were drawn from this key and with these parameters."""
    words = jax.random.bits(RunStream.RESET_CACHE.of(fused(run_key)), (2,), jnp.uint32)
    key = _as_key(words)
    keys = jax.random.key_data(envs.keys(key, jnp.arange(envs.num_envs)))
    now = cached.replace(keys=keys, params=with_key_data(params))
    ready = cached.ready
    pairs = (jax.tree.leaves((each.keys, each.params)) for each in (cached, now))
    for old, new in zip(*pairs, strict=True):
        ready = jnp.where((old == new).all(axis=range(1, old.ndim)), ready, 0)
    return now.replace(ready=ready)


def _as_key(data: jax.Array) -> Key:
    return fused(jax.random.wrap_key_data(data, impl="threefry2x32"))
