"""The stored format's version, and all that opens what an earlier release has stored."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace, array_spaces
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree
from jaxrl.envs.adapters.brax_family import has_spring
from jaxrl.envs.randomization import Fixed
from jaxrl.ops.trees import named_leaves, replace_leaves
from jaxrl.training.collect import CollectorState

FORMAT_VERSION = 1
# The paths of arrays that an earlier release did not store. A missing one is read as zeros.
ADDED_LATER = re.compile(
    r".*\.((mean|variance|total)_remainder|info\.steps|log_rate_factor"
    r"|info\.model_fields\..*|collector\.(restarts|reward_sums\..*))"
)
# The first release kept the observations of a Box of 64-bit integers in 32 bits.
WIDENED = (("int32", "float32"), ("uint32", "float32"))


def check_version(folder: object, version: object) -> None:
    """Refuses a run, a sweep or a benchmark of a format that this release does not know."""
    if version != FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}; upgrade jaxrl to open it")


def with_backend(stored: dict[str, Any]) -> dict[str, Any]:
    """The stored config with its Brax backend named. The first release left out `generalized`."""
    family, _, name = str(stored.get("env")).partition(":")
    if family == "brax" and "env.backend" not in stored and has_spring(name):
        return stored | {"env.backend": "generalized"}
    return stored


def was_cut_to_32_bits(stored: EnvSpec, spec: EnvSpec) -> bool:
    """Whether the specs differ only in Boxes whose integers the first release cut to 32 bits."""
    old = array_spaces(stored.observation_space)
    new = array_spaces(spec.observation_space)
    if old.keys() != new.keys() or stored.action_space != spec.action_space:
        return False

    def is_alike(before: ArraySpace, now: ArraySpace) -> bool:
        was_cut = (before.dtype.name, now.dtype.name) in WIDENED and before.shape == now.shape
        return before == now or (was_cut and np.abs([now.low, now.high]).max() >= 2**31)

    is_same_limit = stored.max_episode_steps == spec.max_episode_steps
    return is_same_limit and all(is_alike(old[path], new[path]) for path in old)


def complete_episodes(
    collector: CollectorState, env: Any, is_missing: Callable[[str], bool]
) -> CollectorState:
    """Fills in what the episodes under way lack, where zeros would be wrong.

    An episode's reward terms are then unknown, and its model's derived constants nominal.
    `is_missing` takes a path in the checkpoint.
    """
    reward_sums = {
        name: x + np.nan if is_missing(f"state.collector.reward_sums.{name}") else x
        for name, x in collector.reward_sums.items()
    }
    missing = [
        path
        for path in named_leaves(collector.episodes)
        if ".model_fields." in path and is_missing(f"state.collector.episodes.{path}")
    ]

    def constants(params: PyTree) -> dict[str, jax.Array]:
        state, _ = Fixed(env).reset(jax.random.key(0), params)
        leaves = named_leaves({"state": state})
        return {path: leaves[path] for path in missing}

    if missing:
        found = jax.device_get(jax.jit(jax.vmap(jax.vmap(constants)))(collector.params))
        collector = collector.replace(episodes=replace_leaves(collector.episodes, found))
    return collector.replace(reward_sums=reward_sums)
