"""What add-ons ask of a goal environment beyond `reset` and `step`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.goals import Question, Verdict, goal_space
from jaxrl.core.protocols import Environment
from jaxrl.core.types import PyTree
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.wrappers import steps_per_action, unwrapped


def check_judges_goals(env: Environment | HostEnv, needed_by: str) -> None:
    """Refuses an environment that cannot say what a step would have paid for another goal."""
    space = goal_space(env.spec, needed_by)
    if isinstance(env, HostEnv):
        rules, method = env.goal_rules, "compute_reward(achieved_goal, desired_goal, info)"
        is_able, repeat = rules is not None, rules.action_repeat if rules else 1
    else:
        method = "compute_reward(achieved, desired, params)"
        is_able, repeat = hasattr(unwrapped(env), "compute_reward"), steps_per_action(env)
    if not is_able:
        raise InputError(f"{needed_by} needs the environment to have a method {method}")
    if repeat > 1:
        raise InputError(f"{needed_by} judges single steps, so it cannot take action_repeat")
    if isinstance(env, HostEnv) and env.goal_rules:
        env.goal_rules.try_out(space)


def check_takes_goals(env: Environment | HostEnv, needed_by: str) -> None:
    """Refuses an environment whose goals cannot be chosen."""
    goal_space(env.spec, needed_by)
    if isinstance(env, HostEnv):
        raise InputError(
            f"{needed_by} needs a pure-JAX environment: Gymnasium has no way to set a goal"
        )
    if not hasattr(unwrapped(env), "set_goal"):
        raise InputError(
            f"{needed_by} needs the environment to have a method set_goal(state, goal, params)"
        )


def judge(env: Environment, question: Question, params: PyTree) -> Verdict:
    """Judges one step. A termination that its own goal does not explain, such as a fall, stays."""
    inner: Any = unwrapped(env)

    def ask(method: str, goal: jax.Array, dtype: Any) -> jax.Array:
        answer = jnp.asarray(getattr(inner, method)(question.achieved, goal, params), dtype)
        if answer.shape != ():
            raise InputError(
                f"{type(inner).__name__}.{method} must give a scalar, not the shape {answer.shape}"
            )
        return answer

    terminated = question.terminated
    if hasattr(inner, "compute_terminated"):
        terminated &= ~ask("compute_terminated", question.original, bool)
        terminated |= ask("compute_terminated", question.desired, bool)
    return Verdict(ask("compute_reward", question.desired, jnp.float32), terminated)
