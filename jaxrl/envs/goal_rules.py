"""What add-ons ask of a goal environment beyond `reset` and `step`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.goals import RelabelRequest, RelabelResult, goal_space
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import zeros
from jaxrl.core.types import DESIRED_GOAL, PyTree
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.randomization import ranges_of
from jaxrl.envs.traits import require_jax
from jaxrl.envs.wrappers import Wrapper, steps_per_action, unwrapped
from jaxrl.ops.tracing import used_inputs
from jaxrl.ops.trees import named_leaves

Relabel = Callable[[RelabelRequest, PyTree], RelabelResult]


def relabeller(env: Environment | HostEnv, needed_by: str) -> Relabel:
    """A function from an `[n, batch]` request and `[batch]` parameters to their result.

    It refuses an environment that cannot say what a step would have paid for another goal.
    """
    space = goal_space(env.spec, needed_by)
    relabel: Relabel
    if isinstance(env, HostEnv):
        if env.goal_rules is None:
            raise _lacks(needed_by, "compute_reward(achieved_goal, desired_goal, info)")
        env.goal_rules.try_out(space)
        repeat = env.goal_rules.action_repeat
        relabel = functools.partial(_relabel_in_python, env.goal_rules.relabel)
    else:
        if not hasattr(env, "compute_reward"):
            raise _lacks(needed_by, "compute_reward(achieved, desired, params)")
        _refuse_drawn_rewards(env, space, needed_by)
        repeat = steps_per_action(env)
        relabel = jax.vmap(jax.vmap(functools.partial(_relabel_step, env)), (0, None))
    if repeat > 1:
        raise InputError(f"{needed_by} relabels single steps, so it cannot take action_repeat")
    return relabel


def check_takes_goals(env: Environment | HostEnv, needed_by: str) -> Environment:
    """The environment, unless its goals cannot be chosen."""
    goal_space(env.spec, needed_by)
    env = require_jax(env, needed_by, "Gymnasium has no way to set a goal")
    if not _defines_set_goal(_goal_layers(env)[-1]):
        raise _lacks(needed_by, "set_goal(state, goal, params)")
    return env


def takes_goals(env: Environment) -> bool:
    """Whether an environment has a `set_goal` that all its wrappers pass on."""
    *wrappers, source = _goal_layers(env)
    passed_on = (type(x).reset is Wrapper.reset or _defines_set_goal(x) for x in wrappers)
    return env.spec.has_part(DESIRED_GOAL) and _defines_set_goal(source) and all(passed_on)


def _goal_layers(env: Environment) -> list[Environment]:
    """The wrappers, outermost first, and last the layer that puts goals into the observation."""
    layers = [env]
    while isinstance(env, Wrapper) and env.env.spec.has_part(DESIRED_GOAL):
        env = env.env
        layers.append(env)
    return layers


def _defines_set_goal(env: Environment) -> bool:
    return hasattr(env, "set_goal") and getattr(type(env), "set_goal", None) is not Wrapper.set_goal


def _refuse_drawn_rewards(env: Environment, space: Any, needed_by: str) -> None:
    """The replay buffer does not keep the parameters that an episode has drawn."""
    ranges = ranges_of(env)
    if not ranges:
        return
    request = RelabelRequest(*[zeros(space)] * 3, *jnp.zeros(2, bool))
    _, used = used_inputs(functools.partial(_relabel_step, env), request, env.params)
    if drawn := [path for path in ranges if named_leaves(used).get(path)]:
        raise InputError(
            f"{needed_by} computes rewards anew, so {drawn[0]}, on which they depend, cannot be "
            "randomised"
        )


def _lacks(needed_by: str, method: str) -> InputError:
    return InputError(f"{needed_by} needs the environment to have a method {method}")


def _relabel_in_python(
    relabel: Callable[[RelabelRequest], RelabelResult], request: RelabelRequest, params: None
) -> RelabelResult:
    """A run asks for a whole iteration's results at once instead, between its programs."""
    shape = request.is_needed.shape
    like = RelabelResult(jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape, bool))
    result: RelabelResult = jax.pure_callback(
        lambda request: relabel(jax.device_get(request)), like, request, vmap_method="broadcast_all"
    )
    return result


def _relabel_step(env: Environment, request: RelabelRequest, params: PyTree) -> RelabelResult:
    """A termination that the original goal does not explain, such as a fall, stays."""

    def ask(method: str, goal: jax.Array, dtype: Any) -> jax.Array:
        answer = jnp.asarray(getattr(env, method)(request.achieved, goal, params), dtype)
        if answer.shape != ():
            name = f"{type(unwrapped(env)).__name__}.{method}"
            raise InputError(f"{name} must give a scalar, not the shape {answer.shape}")
        return answer

    terminated = request.terminated
    if hasattr(env, "compute_terminated"):
        terminated &= ~ask("compute_terminated", request.original, bool)
        terminated |= ask("compute_terminated", request.desired, bool)
    return RelabelResult(ask("compute_reward", request.desired, jnp.float32), terminated)
