"""Goal versions of Brax's reacher and ant."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxrl.core.settings import Settings, traced
from jaxrl.core.spaces import Box
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key
from jaxrl.core.values import POSITIVE
from jaxrl.envs.adapters import brax
from jaxrl.envs.tasks.goal_task import GoalState, GoalTask, goal_observations

# The field of a task's parameters that holds the physics' parameters. It is not a setting.
MODEL = "model"


class ReacherParams(Settings):
    """The reacher's success criterion."""

    tolerance: float = traced(0.02, "Distance to the goal that counts as success, in m.", POSITIVE)
    model: dict[str, Any] | None = traced(None, "The factors on the fields of Brax's model.")


class AntParams(ReacherParams):
    """The ant's success criterion."""

    tolerance: float = 0.5


class BraxTask(GoalTask):
    """A goal task on a Brax robot, with goals uniform in a disc around the origin."""

    body: ClassVar[str]
    radius: ClassVar[float]
    max_episode_steps: ClassVar[int]
    ends_at_goal: ClassVar[bool] = False
    has_costly_steps = True

    def __init__(self, given: dict[str, Any]) -> None:
        of_task = {name: value for name, value in given.items() if name in self.params.names()}
        self.params = self.params.replace(**of_task)
        of_body = {key: x for key, x in given.items() if key not in of_task}
        self.physics = brax.make(self.body, of_body)
        seen, _ = jax.eval_shape(lambda: self.look(self.physics.reset(jax.random.key(0), None)[0]))
        goals = Box(-self.radius, self.radius, (2,))
        spaces = goal_observations(Box(-math.inf, math.inf, seen.shape), goals)
        self.spec = EnvSpec(spaces, self.physics.spec.action_space, self.max_episode_steps)

    def with_model_fields(self, names: Sequence[str], function: Callable[..., Any] | None) -> Self:
        """A copy with randomised model fields, as from `PhysicsEnv.with_model_fields`."""
        changed = copy.copy(self)
        changed.physics = self.physics.with_model_fields(names, function)
        changed.params = self.params.replace(model=changed.physics.params)
        return changed

    def start(self, key: Key, params: Any) -> GoalState:
        world_key, goal_key = jax.random.split(key)
        area, turn = jax.random.uniform(goal_key, (2,))
        direction = jnp.stack([jnp.cos(2 * math.pi * turn), jnp.sin(2 * math.pi * turn)])
        world, _ = self.physics.reset(world_key, params.model)
        return GoalState(world, self.radius * jnp.sqrt(area) * direction)

    def advance(self, world: Any, action: jax.Array, params: Any) -> tuple[Any, Any]:
        world, outcome = self.physics.step(world, action, jax.random.key(0), params.model)
        return world, outcome.terminated

    def pose(self, state: GoalState) -> dict[str, Any]:
        """The `MjData` fields that determine the poses of all bodies."""
        return self.physics.pose(state.world)


class GoalReacher(BraxTask):
    """Put the arm's tip on the goal, and keep it there."""

    body: ClassVar[str] = "reacher"
    radius: ClassVar[float] = 0.2
    max_episode_steps: ClassVar[int] = 50
    reward_elsewhere: ClassVar[float] = -1.0
    params = ReacherParams()

    def look(self, world: Any) -> tuple[jax.Array, jax.Array]:
        # Brax's observation reveals its own target, which a relabelled goal would contradict.
        angles, speeds = world.obs[:4], world.pipeline_state.qd[:2]
        tip = world.pipeline_state.x.pos[2, :2] + world.obs[8:10]
        return jnp.concatenate([angles, speeds]), tip

    def pose(self, state: GoalState) -> dict[str, Any]:
        """The poses, with Brax's target moved to the goal."""
        physics = state.world.pipeline_state
        places = jnp.asarray(physics.x.pos).at[2, :2].set(state.goal)
        joints = jnp.asarray(physics.q).at[2:].set(state.goal)
        physics = physics.replace(q=joints, x=physics.x.replace(pos=places))
        return self.physics.pose(state.world.replace(pipeline_state=physics))


class GoalAnt(BraxTask):
    """Walk to the goal, and stay there."""

    body: ClassVar[str] = "ant"
    radius: ClassVar[float] = 5.0
    max_episode_steps: ClassVar[int] = 500
    # With -1, the best policy would end the episode by falling over.
    reward_elsewhere: ClassVar[float] = 0.0
    params = AntParams()

    def look(self, world: Any) -> tuple[jax.Array, jax.Array]:
        return world.obs, world.pipeline_state.x.pos[0, :2]


GOAL_TASKS: dict[str, type[BraxTask]] = {"goal_ant": GoalAnt, "goal_reacher": GoalReacher}
