"""JaxMARL's environments, without their auto-reset, which loses final observations."""

import contextlib
import functools
import importlib
import inspect
import io
import math
import sys
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.core.multi_agent import WORLD_STATE, MultiAgentSpec
from jaxrl.core.protocols import Environment
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import Box, Choices, MultiBinary, MultiDiscrete, Space, as_space, zeros
from jaxrl.core.types import ACTION_MASK, OBSERVATION, Key, PyTree, TimeStep
from jaxrl.core.values import read_like
from jaxrl.envs.adapters.jaxmarl_pictures import renderer_of
from jaxrl.envs.user_code import import_extra, inherits_from
from jaxrl.ops.trees import cast_like, replace_leaves

_AGAINST_HEURISTICS = "HeuristicEnemySMAX"
# JaxMARL's IDs that hide episode ends, need a policy as an argument, or have no dicts by agent.
_UNFIT = ("ant_", "halfcheetah_", "hopper_", "humanoid_", "walker2d_", "Learned", "storm", "JaxRob")
# For games that always end by themselves.
_LONGEST_GAME = 1000


class JaxMarlEnv(Environment):
    """Adapts a `MultiAgentEnv`. Some declare wrong observation spaces, so a reset gives those."""

    preset_family = "jaxmarl"

    def __init__(self, env: Any) -> None:
        if inherits_from(env, "jaxmarl.environments.mabrax.mabrax_env"):
            raise InputError("JaxMARL's MABrax hides episode ends inside Brax's training wrappers")
        self.jaxmarl_env = env
        self._is_battle = hasattr(env, "num_allies")
        self._is_clocked = hasattr(env, "max_steps")
        actions = {agent: _action_space(env.action_space(agent)) for agent in env.agents}
        self._has_masks = all(isinstance(space, Choices) for space in actions.values())
        obs = jax.eval_shape(lambda key: self._observe(*env.reset(key)), jax.random.key(0))
        spaces = jax.tree.map(_space_of, obs)
        state_space = spaces.pop(WORLD_STATE, None)
        # Some tasks compare their clock with the limit before they advance it.
        limit = int(env.max_steps) + 1 if self._is_clocked else _LONGEST_GAME
        self.spec = MultiAgentSpec(
            {agent: spaces[agent] for agent in env.agents},
            actions,
            limit,
            state_space=state_space,
            team_reward=self._is_battle and len(env.agents) == env.num_allies,
        )
        if draw := renderer_of(env):
            self.render = draw

    def reset(self, key: Key, params: PyTree) -> tuple[Any, PyTree]:
        env = self.jaxmarl_env
        obs, state = env.reset(key)
        # Some tasks change a field's type in a step.
        stepped = jax.eval_shape(env.step_env, key, state, zeros(self.spec.action_space))[1]
        return cast_like(state, stepped), self._observe(obs, state)

    def step(self, state: Any, action: PyTree, key: Key, params: PyTree) -> tuple[Any, TimeStep]:
        env = self.jaxmarl_env
        obs, after, reward, done, info = env.step_env(key, state, action)
        ended = done
        if self._is_battle:
            alive = getattr(after, "state", after).unit_alive
            allies, enemies = alive[: env.num_allies].any(), alive[env.num_allies :].any()
            ended = done | {"__all__": ~(allies & enemies)}
            info = {SUCCESS: allies & ~enemies}
        elif self._is_clocked:
            # An end that would not also occur at step 0 is caused by the time limit.
            rewound = replace_leaves(state, {"step": jnp.zeros_like(state.step)})
            early = env.step_env(key, rewound, action)[3]
            ended = {name: done[name] & early[name] for name in done}
        outcome = TimeStep(
            obs=self._observe(obs, after),
            reward={agent: jnp.reshape(reward[agent], ()) for agent in env.agents},
            terminated={x: jnp.reshape(ended[x] | ended["__all__"], ()) for x in env.agents},
            truncated=jnp.reshape(done["__all__"] & ~ended["__all__"], ()),
            info=info,
        )
        return cast_like(after, state), outcome

    def _observe(self, obs: dict[str, Any], state: Any) -> dict[str, Any]:
        env = self.jaxmarl_env
        names = [*env.agents, *obs.keys() & {WORLD_STATE}]
        seen = {
            name: jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), obs[name]) for name in names
        }
        if self._has_masks:
            with contextlib.suppress(NotImplementedError):
                masks = getattr(env, "get_legal_moves", env.get_avail_actions)(state)
                seen |= {x: {OBSERVATION: seen[x], ACTION_MASK: masks[x] != 0} for x in env.agents}
        return seen


def names() -> list[str]:
    """The names in JaxMARL's registry, and SMAX's scenarios, which play against its heuristics."""
    return [*(x for x in _module().registered_envs if not x.startswith(_UNFIT)), *_scenarios()]


def settings(name: str) -> list[str]:
    """The names of the constructor's arguments."""
    return list(_defaults(name))


def make(name: str, given: dict[str, Any]) -> JaxMarlEnv:
    """Builds an environment from settings that may be unparsed strings."""
    defaults = _defaults(name)
    given = {key: read_like(key, value, defaults[key]) for key, value in given.items()}
    if name in _scenarios():
        name, given = _AGAINST_HEURISTICS, {"scenario": name} | given
    layouts = _module("environments").overcooked_layouts if name == "overcooked" else None
    for key, by_name in ("scenario", _scenarios()), ("layout", layouts):
        if by_name and isinstance(given.get(key), str):
            refuse_unknown(key, [given[key]], by_name)
            given[key] = by_name[given[key]]
    try:
        env = _module().make(name, **given)
    except (AssertionError, KeyError, ValueError) as error:
        raise InputError(f"jaxmarl:{name} cannot be built: {error}") from error
    return JaxMarlEnv(env)


def adapt(env: Any) -> JaxMarlEnv | None:
    """Adapts a `MultiAgentEnv`."""
    return JaxMarlEnv(env) if inherits_from(env, "jaxmarl.environments.multi_agent_env") else None


@functools.cache
def _defaults(name: str) -> dict[str, Any]:
    """The plain arguments of a task's class. Those of SMAX pass through its wrapper."""
    kinds = [type(_module().make(_AGAINST_HEURISTICS if name in _scenarios() else name))]
    if "SMAX" in kinds[0].__name__:
        kinds.append(_module("environments").SMAX)
    if "kwargs" in inspect.signature(kinds[0]).parameters:
        kinds.insert(0, kinds[0].__bases__[0])
    defaults = {
        x.name: x.default for kind in kinds for x in inspect.signature(kind).parameters.values()
    }
    plain = {key: x for key, x in defaults.items() if isinstance(x, bool | int | float | str)}
    return plain | dict.fromkeys(defaults.keys() & {"scenario", "layout"})


def _action_space(space: Any) -> Space:
    if hasattr(space, "num_categories"):
        return MultiDiscrete(space.num_categories)
    return as_space(space)


def _space_of(part: jax.ShapeDtypeStruct) -> Box | MultiBinary:
    return MultiBinary(part.shape) if part.dtype == bool else Box(-math.inf, math.inf, part.shape)


def _scenarios() -> dict[str, Any]:
    return dict(_module("environments.smax.smax_env").MAP_NAME_TO_SCENARIO)


def _module(name: str = "") -> Any:
    # The import prints, and sets `sys.stdout` to the terminal's, which would silence a notebook.
    with (
        mock.patch.multiple(sys, stdout=io.StringIO(), __stdout__=io.StringIO(), stderr=sys.stderr),
        jax.core.eval_context(),
    ):
        package = import_extra("jaxmarl", "JaxMARL", "jaxmarl")
    return importlib.import_module(f"jaxmarl.{name}") if name else package
