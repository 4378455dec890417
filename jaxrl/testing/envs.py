"""The contract of an environment."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.goals import RelabelRequest, RelabelResult
from jaxrl.core.multi_agent import GONE, GROUPS, STATUS, MultiAgentSpec
from jaxrl.core.observations import MISFIT, describe_misfit
from jaxrl.core.protocols import Environment
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import array_spaces
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, PyTree, Transition
from jaxrl.envs.checked import changed_by_cast, checked_reset, checked_step, example_action
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.goal_rules import relabeller, takes_goals
from jaxrl.envs.host.base import HostEnv, keeping_global_generators
from jaxrl.envs.registry import EnvLike, make_env
from jaxrl.envs.traits import explain_misfit
from jaxrl.networks.inputs import dotted, part_at
from jaxrl.ops.trees import named_floats, take
from jaxrl.testing.demands import are_equal, failing_on, require, require_pure
from jaxrl.testing.random_play import play_compiled, play_on_host
from jaxrl.testing.symmetry import check_mirror
from jaxrl.training.collect import SUCCESS_RATE

_MAX_STEPS = 1000
_ROUNDING = 1e-5


def check_env(env: EnvLike) -> None:
    """Plays random actions for a time limit, or up to 1,000 steps, and checks what comes back.

    - The shapes are the spec's, all numbers are finite, and observations lie within their bounds.
    - `reset` and `step` are pure or, if Python steps the environment, repeat under a seed.
    - The time limit is not reported as a termination.
    - `compute_reward`, `compute_terminated`, `set_goal` and `render` agree with the rest.
    - The images of the steps under a `mirror` follow the same law as the steps.

    Args:
        env: Anything that `make_env` takes.

    Raises:
        AssertionError: Names the first fault, and its fix.
    """
    built = make_env(env)
    steps = min(built.spec.max_episode_steps or _MAX_STEPS, _MAX_STEPS)
    with failing_on(InputError), keeping_global_generators():
        played = (_check_host if isinstance(built, HostEnv) else _check_compiled)(built, steps)
        rows = take(played, played.valid)
        _require_within_bounds(built.spec, rows.obs)
        _check_time_limit(built.spec, played)
        _check_relabelling(built, rows)
        if built.spec.mirror:
            check_mirror(built.spec, built.spec.mirror, rows)


def _check_host(env: Any, steps: int) -> Transition:
    played = play_on_host(env, steps)
    for name, leaf in named_floats(played).items():
        require(np.isfinite(leaf), f"the environment gives infinity or NaN as {name}")
    require(
        are_equal(played, play_on_host(env, steps)),
        "the same seed and actions give other episodes; call super().reset(seed=seed), and draw "
        "from self.np_random",
    )
    return played


def _check_compiled(env: Environment, steps: int) -> Transition:
    key = jax.random.key(0)
    spec = env.spec
    reset, step = (functools.partial(each, env) for each in (checked_reset, checked_step))
    require_pure("reset", reset, key, env.params)
    start, _ = jax.eval_shape(reset, key, env.params)
    require_pure("step", step, start, example_action(spec), key, env.params)

    for values, is_changed in jax.jit(
        lambda: changed_by_cast(env, env.reset(key, env.params)[1])
    )():
        require(~is_changed, describe_misfit(values.ravel()[is_changed.argmax()], spec))
    played, sums = play_compiled(env, steps)
    if MISFIT in sums:
        require(not sums[MISFIT].any, explain_misfit(env, sums[MISFIT].value()))
    require(played.valid, "the environment gives infinity or NaN, as an observation or a reward")
    if takes_goals(env):
        require(
            SUCCESS_RATE in sums, f"an environment with set_goal must report {SUCCESS} in its info"
        )
        goal = played.next_obs[ACHIEVED_GOAL][-1, -1]
        _, obs = jax.jit(reset)(key, env.params, goal)
        require(obs[DESIRED_GOAL] == goal, f"set_goal must observe its goal as {DESIRED_GOAL}")
    if hasattr(env, "render"):
        state, _ = jax.device_get(jax.jit(reset)(key, env.params))
        # An adapter may say that this task of its family cannot be drawn.
        with contextlib.suppress(InputError):
            picture = np.asarray(env.render(state, env.params))
            require(
                picture.dtype == np.uint8 and picture.shape[2:] == (3,),
                "render must return a [height, width, 3] uint8 image",
            )
    return played


def _require_within_bounds(spec: EnvSpec, obs: PyTree, whose: str = "") -> None:
    """Checks observations that are acted on. The last one may show what has ended the episode."""
    if isinstance(spec, MultiAgentSpec):
        for place, (agent, seen) in enumerate(spec.unstack(obs[GROUPS]).items()):
            present = take(seen, obs[STATUS][:, place] != GONE)
            _require_within_bounds(spec.agent_spec(agent), present, f" of {agent}")
        return
    for path, space in array_spaces(spec.observation_space).items():
        part = np.asarray(part_at(obs, path), float)
        is_inside = np.isclose(part, part.clip(space.low, space.high), _ROUNDING, _ROUNDING)
        require(
            is_inside,
            f"the observation{whose} has {part[~is_inside][:1].round(4).tolist()}"
            f"{f' in {dotted(path)}' if path else ''}, outside its {space}",
        )


def _check_time_limit(spec: EnvSpec, played: Transition) -> None:
    lasts = ~(played.terminated | played.truncated)[:-1].any(axis=0)
    if len(played.valid) == spec.max_episode_steps and lasts.any():
        require(
            not played.terminated[-1, lasts].all(),
            f"episodes terminate at their time limit of {spec.max_episode_steps} steps, so agents "
            "would not bootstrap there; leave the limit to max_episode_steps, or "
            "raise that if the task does end there",
        )


def _check_relabelling(env: AnyEnv, rows: Transition) -> None:
    try:
        relabel = jax.jit(relabeller(env, "check_env"))
    except InputError:
        return

    def relabelled(goals: np.ndarray) -> RelabelResult:
        flags = np.zeros_like(rows.valid)
        request = RelabelRequest(rows.next_obs[ACHIEVED_GOAL], goals, goals, flags, ~flags)
        params = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (len(flags), *jnp.shape(leaf))),
            getattr(env, "params", None),
        )
        result: RelabelResult = take(relabel(take(request, None), params), 0)
        return result

    as_played = relabelled(rows.obs[DESIRED_GOAL])
    reached = relabelled(rows.next_obs[ACHIEVED_GOAL])
    require(
        np.isclose(as_played.reward, rows.reward, _ROUNDING, _ROUNDING),
        "compute_reward must give the reward of step, for the achieved goal and the desired one",
    )
    require(
        rows.terminated | ~as_played.terminated,
        "compute_terminated ends an episode that step does not",
    )
    require(
        np.mean(reached.reward) > np.mean(as_played.reward),
        "compute_reward is no higher at the goal than elsewhere, so +her would learn nothing",
    )
