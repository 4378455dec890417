"""The family `brax:`, of Brax's own environments and the goal tasks built on them."""

from typing import Any

from jaxrl.core.protocols import Environment
from jaxrl.envs.adapters import brax
from jaxrl.envs.physics.base import PhysicsEnv
from jaxrl.envs.tasks.brax_goals import GOAL_TASKS, MODEL, BraxTask
from jaxrl.envs.user_code import inherits_from
from jaxrl.envs.wrappers import unwrapped


def names() -> list[str]:
    """The names of jaxrl's goal tasks, and those in Brax's registry."""
    return sorted([*GOAL_TASKS, *brax.names()])


def settings(name: str) -> list[str]:
    """The names of a task's settings. A goal task's settings precede those of its robot."""
    if name not in GOAL_TASKS:
        return brax.settings(name)
    of_task = [setting for setting in GOAL_TASKS[name].params.names() if setting != MODEL]
    return [*of_task, *brax.settings(GOAL_TASKS[name].body)]


def make(name: str, given: dict[str, Any]) -> Environment:
    """Builds a Brax task or a goal task from settings that may be unparsed strings."""
    return GOAL_TASKS[name](given) if name in GOAL_TASKS else brax.make(name, given)


def registry_entry(name: str) -> tuple[Any, str]:
    """The class that a task's robot is built from. It has no defaults apart from that."""
    return brax.classes()[GOAL_TASKS[name].body if name in GOAL_TASKS else name], ""


def adapt(env: Any, kernel: bool | str = True) -> brax.BraxEnv | None:
    """Adapts a `brax.envs.Env`."""
    return brax.BraxEnv(env, kernel) if inherits_from(env, "brax.envs.base") else None


def has_spring(name: str) -> bool:
    """Whether the task is known to run on the spring backend."""
    return brax.has_spring(GOAL_TASKS[name].body if name in GOAL_TASKS else name)


def physics_of(env: Any) -> PhysicsEnv | None:
    """The Brax or Playground environment inside wrappers or a goal task, or None."""
    inner = unwrapped(env)
    inner = inner.physics if isinstance(inner, BraxTask) else inner
    return inner if isinstance(inner, PhysicsEnv) else None


def backend_of(env: Any) -> str | None:
    """The Brax backend of an environment, or None if it does not run on Brax's physics."""
    physics = physics_of(env)
    return physics.backend if isinstance(physics, brax.BraxEnv) else None
