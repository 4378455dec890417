"""Environments that change another."""

import copy
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.protocols import Environment
from jaxrl.core.signals import declared_signals, signals_in
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.envs.checked import checked_reset, checked_step, time_limit
from jaxrl.ops.trees import select, type_change

ACTION_REPEAT = "action_repeat"


class Wrapper(Environment):
    """Base of an environment that changes another. It passes on all that it does not override.

    So it keeps the inner environment's kernel, videos, randomisation and nominal evaluation.
    Reach the inner environment through `self.env` at every call, since jaxrl may put another
    there, as one without randomisation.

    Args:
        env: A pure-JAX environment, such as one from `make_env`.

    Attributes:
        env: The inner environment.
        spec: The inner environment's, unless the subclass sets another.
        params: The inner environment's.
    """

    def __init__(self, env: Environment) -> None:
        if not (isinstance(getattr(env, "spec", None), EnvSpec) and hasattr(env, "step")):
            raise InputError(
                f"{type(self).__name__} wraps a pure-JAX environment, as jaxrl.make_env gives for "
                f"one of Brax, Playground or gymnax, and not a {type(env).__name__}"
            )
        self.env = env
        self.params = getattr(env, "params", None)
        if not hasattr(type(self), "spec"):
            self.spec = env.spec

    def reset(self, key: Key, params: PyTree) -> tuple[PyTree, PyTree]:
        return self.env.reset(key, params)

    def step(
        self, state: PyTree, action: jax.Array, key: Key, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        return self.env.step(state, action, key, params)

    def set_goal(self, state: PyTree, goal: jax.Array, params: PyTree) -> Any:
        if type(self).reset is not Wrapper.reset:
            raise InputError(
                f"{type(self).__name__} overrides reset, so to be given goals it needs a "
                "set_goal(state, goal, params) that returns what its reset does"
            )
        inner: Any = self.env
        return inner.set_goal(state, goal, params)

    def unwrap(self, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        """The state and the parameters as `env` gets them. Override it if you add to the state."""
        return state, params

    def __getattr__(self, name: str) -> Any:
        # A copy has no `env` at first. A property that has failed raises its own error again.
        if name.startswith("_") or name == "env" or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        found = getattr(self.env, name)
        if name == "render":
            return lambda state, params: found(*self.unwrap(state, params))
        return found

    @functools.cached_property
    def _hides_inner_state(self) -> bool:
        """Whether its state differs from the inner environment's, and `unwrap` does not say how."""
        if type(self).reset is Wrapper.reset or type(self).unwrap is not Wrapper.unwrap:
            return False
        outer, inner = (
            jax.eval_shape(functools.partial(checked_reset, env), jax.random.key(0), self.params)[0]
            for env in (self, self.env)
        )
        return type_change("state", inner, outer) is not None


def check_wrappers(env: Environment) -> None:
    """Refuses a wrapper that adds to the state without `unwrap`, before a run needs its video."""
    while isinstance(env, Wrapper):
        if env._hides_inner_state:  # noqa: SLF001
            raise InputError(
                f"{type(env).__name__} adds to the state, so it needs a method "
                "unwrap(state, params) that returns the inner environment's state and params"
            )
        env = env.env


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

    The `info` is the last step's, except that its signals are summed too.
    """

    def __init__(self, env: Environment, repeat: int) -> None:
        super().__init__(env)
        limit, rest = divmod(time_limit(env), repeat)
        if rest:
            raise InputError(
                f"action_repeat {repeat} does not divide max_episode_steps "
                f"{env.spec.max_episode_steps}; change one of them"
            )
        self.repeat = repeat
        self.spec = env.spec.with_time_limit(limit)

    def step(
        self, state: PyTree, action: jax.Array, key: Key, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        def zero_if(has_terminated: jax.Array, reward: jax.Array) -> jax.Array:
            is_shared = isinstance(self.spec, MultiAgentSpec) and self.spec.team_reward
            return reward if is_shared else jnp.where(has_terminated, 0.0, reward)

        def substep(so_far: tuple[PyTree, TimeStep], key: Key) -> tuple[PyTree, None]:
            state, last = so_far
            state, outcome = checked_step(self.env, state, action, key, params)
            fresh = jax.tree.map(zero_if, last.terminated, outcome.reward)
            signals = signals_in(outcome.info, declared_signals(self.env))
            sums = {name: last.info[name] + value for name, value in signals.items()}
            outcome = outcome._replace(
                reward=jax.tree.map(jnp.add, last.reward, fresh),
                terminated=jax.tree.map(jnp.logical_or, last.terminated, outcome.terminated),
                info={**outcome.info, **sums},
            )
            is_over = jnp.array(jax.tree.leaves(last.terminated)).all() | last.truncated
            return select(is_over, so_far, (state, outcome)), None

        _, example = jax.eval_shape(lambda: checked_step(self.env, state, action, key, params))
        nothing = jax.tree.map(jnp.zeros_like, example)
        result: tuple[PyTree, TimeStep]
        result, _ = jax.lax.scan(substep, (state, nothing), jax.random.split(key, self.repeat))
        return result
