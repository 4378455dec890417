"""Playground's environments on MJX's Warp implementation.

Warp keeps all worlds' contacts in one buffer, and has other workspace without an `[env]` axis.
The workspace does not outlive a step, so the state omits it, and can be reset, sharded and saved by
rows like any other state. Each call allocates a new workspace, sized for its number of worlds.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.errors import missing_extra
from jaxrl.core.observations import MISFIT
from jaxrl.core.types import PyTree
from jaxrl.envs.adapters.playground import NACONMAX, PlaygroundEnv
from jaxrl.envs.physics.base import with_model
from jaxrl.ops.trees import merge_leading_axes, take

# A key of a state's `info`: the required size if the contact buffer has overflowed, -1 if another
# buffer has overflowed, or 0.
_OVERFLOW = "overflow"
# `make_data` leaves these fields uninitialised, and such memory must not reach a checkpoint.
_UNINITIALISED = re.compile(r"^island_|^map_|islandid$|^nidof$|jtdaj")


def prepare_warp() -> None:
    """Checks that Warp has the version that MJX pins, and silences its logs below warnings."""
    needs = "\n".join(importlib.metadata.requires("mujoco-mjx") or ())
    pinned = re.search(r"warp-lang==([\w.]+)", needs)
    found = importlib.metadata.version("warp-lang")
    if pinned and found != pinned[1]:
        raise missing_extra(f"impl=warp, with Warp {pinned[1]} in place of {found},", "warp")
    warp = importlib.import_module("warp")
    warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)


class WarpEnv(PlaygroundEnv):
    """Adapts an `MjxEnv` whose model uses the Warp implementation.

    Args:
        env: The environment.
        naconmax: The contact capacity shared by all worlds of a call. Default: Warp's estimate
            for one world of the model, times the number of worlds.
    """

    def __init__(self, env: Any, naconmax: int | None) -> None:
        from mujoco import mjx

        prepare_warp()
        self._naconmax = naconmax
        self._per_world = mjx.make_data(env.mj_model, impl="warp")._impl.naconmax  # noqa: SLF001
        quiet = env.mjx_model.tree_replace({"opt._impl.warn_overflow": False})
        super().__init__(with_model(env, env.mjx_model, quiet), kernel=False)

    def runs_on(self) -> str:
        return "Warp"

    def explain_misfit(self, value: float) -> str:
        """The error message for a step in which a buffer has overflowed."""
        if value > 0:
            return (
                f"Warp's contact buffer has overflowed, so contacts were lost; it is for all "
                f"worlds together, so set env.{NACONMAX} well above {value:.0f}"
            )
        return "Warp's buffer of constraints has overflowed, so some were lost; raise env.njmax"

    def _info(self, state: Any) -> dict[str, Any]:
        overflow = state.info[_OVERFLOW]
        return super()._info(state) | {MISFIT: jnp.where(overflow != 0, overflow, -jnp.inf)}

    def _plain_reset(self, key: jax.Array, fields: dict[str, jax.Array]) -> Any:
        reset = super()._plain_reset

        def reset_all(keys: jax.Array, fields: PyTree) -> Any:
            with self._sized_for(len(keys)):
                states = jax.vmap(reset)(keys, fields)
            states = _stored(states, jnp.zeros(len(keys), jnp.float32))
            by_world = states.data._impl  # noqa: SLF001
            zeros = {x: jnp.zeros_like(by_world[x]) for x in by_world if _UNINITIALISED.search(x)}
            return states.replace(data=states.data.replace(_impl=by_world | zeros))

        return _over_all_worlds(reset_all)(key, fields)

    def _counted_step(self, state: Any, action: jax.Array, fields: dict[str, jax.Array]) -> Any:
        step = super()._counted_step

        def step_all(states: Any, actions: jax.Array, fields: PyTree) -> Any:
            info = dict(states.info)
            overflow = info.pop(_OVERFLOW)
            with self._sized_for(len(actions)) as blank:
                workspace = blank._impl.replace(**states.data._impl)  # noqa: SLF001
                whole = states.replace(data=states.data.replace(_impl=workspace), info=info)
                return _stored(jax.vmap(step)(whole, actions, fields), overflow)

        return _over_all_worlds(step_all)(state, action, fields)

    @contextlib.contextmanager
    def _sized_for(self, worlds: int) -> Iterator[Any]:
        """Yields blank `Data` for `worlds`, and sizes the environment's `make_data` to match."""
        from mujoco import mjx

        config = self._config
        naconmax = self._naconmax or self._per_world * worlds
        if NACONMAX not in config:
            buffers = jax.eval_shape(self._env.reset, jax.random.PRNGKey(0)).data._impl  # noqa: SLF001
            sizes = {NACONMAX: naconmax, "njmax": buffers.njmax}
            yield mjx.make_data(self._env.mj_model, impl="warp", **sizes)
            return
        before = config[NACONMAX]
        config[NACONMAX] = naconmax
        try:
            njmax = config.get("njmax")
            yield mjx.make_data(self._env.mj_model, impl="warp", naconmax=naconmax, njmax=njmax)
        finally:
            config[NACONMAX] = before


def _stored(states: Any, earlier: jax.Array) -> Any:
    """The `[world]` states without the shared workspace, and with any overflow so far in `info`."""
    from mujoco.mjx.warp.types import DATA_NON_VMAP

    data = states.data._impl  # noqa: SLF001
    contacts = jnp.maximum(data.nacon, data.ncollision).max()
    overflow = jnp.where(data.overflow != 0, -1.0, earlier)
    overflow = jnp.where(contacts > data.naconmax, contacts, overflow)
    names = (field.name for field in dataclasses.fields(data))
    by_world = {name: getattr(data, name) for name in names if name not in DATA_NON_VMAP}
    info = {**states.info, _OVERFLOW: overflow.astype(jnp.float32)}
    return states.replace(data=states.data.replace(_impl=by_world), info=info)


def _over_all_worlds(of_batch: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Wraps `of_batch` as a function of one world, whose nested `vmap`s merge into one call."""
    merging = jax.custom_batching.custom_vmap(of_batch)

    @merging.def_vmap
    def merge(size: int, is_batched: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        def spread(has_axis: bool, leaf: jax.Array) -> jax.Array:
            return leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))

        merged = merge_leading_axes(jax.tree.map(spread, tuple(is_batched), arguments))
        results = jax.tree.map(
            lambda leaf: leaf.reshape(size, len(leaf) // size, *leaf.shape[1:]), merging(*merged)
        )
        return results, jax.tree.map(lambda _: True, results)

    @functools.wraps(of_batch)
    def of_one(*arguments: PyTree) -> PyTree:
        return take(merging(*take(jax.tree.map(jnp.asarray, arguments), None)), 0)

    return of_one
