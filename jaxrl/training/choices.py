"""Applies what an agent chooses for its training episodes: parameters and goals."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._platform.keys import key_for
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.core.types import EpisodeChoice, EpisodeResult, Key, PyTree
from jaxrl.envs.goal_rules import check_takes_goals
from jaxrl.envs.randomization import param_paths, ranges_of
from jaxrl.envs.vector import VectorEnv
from jaxrl.ops.streams import ResetStream
from jaxrl.ops.trees import named_leaves, replace_leaves


def choose_episodes(
    agent: Agent[Any], state: AgentState, envs: VectorEnv, key: Key, last: EpisodeResult | None
) -> tuple[EpisodeChoice, jax.Array | None]:
    """The agent's choice without its goals, with checked shapes and dtypes; and the goals."""
    name = f"{type(agent).__name__}.choose_episodes"
    key = key_for(agent, ResetStream.CHOICE.of(key))
    choice = agent.choose_episodes(state, key, envs.num_envs, last)
    if not isinstance(choice, EpisodeChoice):
        raise InputError(f"{name} must return a jaxrl.EpisodeChoice")
    if choice.goal is not None:
        check_takes_goals(envs.env, name)
    elif agent.chooses_goals and agent.chooses_episodes:
        raise InputError(f"{name} drops the agent's goals; start from super().choose_episodes(...)")
    carry = jax.tree.map(jnp.asarray, choice.carry)
    if any(leaf.shape[:1] != (envs.num_envs,) for leaf in jax.tree.leaves(carry)):
        raise InputError(f"the carry of {name} must start with the axis [env]")
    params = {each: _as_param(name, envs, each, value) for each, value in choice.params.items()}
    return EpisodeChoice(params, None, carry), choice.goal


def chosen_params(params: PyTree, choice: EpisodeChoice) -> PyTree:
    """The environments' `[env]` parameters, with the chosen ones in their places."""
    if not choice.params:
        return params
    paths = param_paths(params)
    return replace_leaves(params, {paths[name]: value for name, value in choice.params.items()})


def _as_param(chooser: str, envs: VectorEnv, name: str, value: Any) -> jax.Array:
    paths = param_paths(envs.env.params)
    refuse_unknown(f"parameter for {chooser}", [name], paths)
    if paths[name] in ranges_of(envs.env):
        raise InputError(f"{chooser} sets {name}, so env.randomize.{name} cannot draw it")
    like = named_leaves(envs.repeated())[paths[name]]
    if jnp.shape(value) not in (like.shape, like.shape[:1]):
        raise InputError(f"{chooser} must give {name} as {like.shape}, not {jnp.shape(value)}")
    value = jnp.asarray(value)
    if jnp.issubdtype(value.dtype, jnp.floating) and not jnp.issubdtype(like.dtype, jnp.floating):
        value = jnp.round(value)
    # One number for an environment fills a parameter that is an array.
    value = jnp.expand_dims(value, range(value.ndim, like.ndim))
    return jnp.broadcast_to(value, like.shape).astype(like.dtype)
