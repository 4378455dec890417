"""Environments that change another."""

import copy
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.reward_terms import reward_terms
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.envs.checked import checked_step, time_limit
from jaxrl.ops.trees import select

ACTION_REPEAT = "action_repeat"


class Wrapper(Environment):
    """Passes everything on to `env`."""

    def __init__(self, env: Environment) -> None:
        self.env, self.spec, self.params = env, env.spec, getattr(env, "params", None)

    def reset(self, key: Key, params: PyTree) -> tuple[PyTree, PyTree]:
        return self.env.reset(key, params)

    def step(
        self, state: PyTree, action: jax.Array, key: Key, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        return self.env.step(state, action, key, params)

    def set_goal(self, state: PyTree, goal: jax.Array, params: PyTree) -> Any:
        inner: Any = self.env
        return inner.set_goal(state, goal, params)

    def unwrap(self, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        """The state and the parameters as `env` gets them."""
        return state, params


AnyWrapper = TypeVar("AnyWrapper", bound=Wrapper)


def unwrapped(env: Environment) -> Environment:
    """The environment inside all wrappers."""
    return unwrapped(env.env) if isinstance(env, Wrapper) else env


def unwrapped_state(env: Environment, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
    """The state and the parameters as the environment inside all wrappers gets them."""
    if not isinstance(env, Wrapper):
        return state, params
    return unwrapped_state(env.env, *env.unwrap(state, params))


def find_wrapper(env: object, kind: type[AnyWrapper]) -> AnyWrapper | None:
    """The outermost wrapper of a kind, around any environment."""
    if isinstance(env, kind):
        return env
    return find_wrapper(env.env, kind) if isinstance(env, Wrapper) else None


def without_wrapper(env: Any, kind: type[Wrapper]) -> Any:
    """Any environment without its wrappers of a kind, which must keep the spec and `params`."""
    if find_wrapper(env, kind) is None:
        return env
    inner = without_wrapper(env.env, kind)
    if isinstance(env, kind):
        return inner
    changed = copy.copy(env)
    changed.env = inner
    return changed


def steps_per_action(env: Environment) -> int:
    """How many steps of the unwrapped environment one action lasts."""
    repeat = env.repeat if isinstance(env, ActionRepeat) else 1
    return repeat * steps_per_action(env.env) if isinstance(env, Wrapper) else 1


class TimeLimit(Wrapper):
    """Replaces the time limit."""

    def __init__(self, env: Environment, max_episode_steps: int) -> None:
        super().__init__(env)
        self.spec = env.spec.with_time_limit(max_episode_steps)


class ActionRepeat(Wrapper):
    """Repeats each action for `repeat` steps, or to the episode's end, and sums the rewards.

    The `info` is that of the last step taken, except that reward terms are summed too.
    """

    def __init__(self, env: Environment, repeat: int) -> None:
        super().__init__(env)
        limit, rest = divmod(time_limit(env), repeat)
        if rest:
            raise InputError(
                f"action_repeat {repeat} does not divide max_episode_steps "
                f"{env.spec.max_episode_steps}; change one of them"
            )
        self.repeat, self.spec = repeat, env.spec.with_time_limit(limit)

    def step(
        self, state: PyTree, action: jax.Array, key: Key, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        def zero_if(has_terminated: jax.Array, reward: jax.Array) -> jax.Array:
            return jnp.where(has_terminated, 0.0, reward)

        def substep(so_far: tuple[PyTree, TimeStep], key: Key) -> tuple[PyTree, None]:
            state, last = so_far
            state, outcome = checked_step(self.env, state, action, key, params)
            fresh = jax.tree.map(zero_if, last.terminated, outcome.reward)
            terms = {name: last.info[name] + x for name, x in reward_terms(outcome.info).items()}
            outcome = outcome._replace(
                reward=jax.tree.map(jnp.add, last.reward, fresh),
                terminated=jax.tree.map(jnp.logical_or, last.terminated, outcome.terminated),
                info={**outcome.info, **terms},
            )
            is_over = jnp.array(jax.tree.leaves(last.terminated)).all() | last.truncated
            return select(is_over, so_far, (state, outcome)), None

        _, example = jax.eval_shape(lambda: checked_step(self.env, state, action, key, params))
        nothing = jax.tree.map(jnp.zeros_like, example)
        result: tuple[PyTree, TimeStep]
        result, _ = jax.lax.scan(substep, (state, nothing), jax.random.split(key, self.repeat))
        return result
