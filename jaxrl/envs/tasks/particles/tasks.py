"""Spread, tag and speaker-listener. Names, spaces and rewards are those of `mpe2`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.keys import fused
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.settings import Settings, static, traced
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import COUNT, FRACTION, Range
from jaxrl.envs.tasks.base import BuiltIn
from jaxrl.envs.tasks.canvas import BODY, GOAL, INK
from jaxrl.envs.tasks.particles.physics import DT, Body, Physics, World, distances, to_others

_STEPS = 25
# Rest, left, right, down, up.
_DIRECTIONS = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)], np.float32)
_BLUE = "#3f72c9"
_CATCH_REWARD = 10.0
_COLOURS = (BODY, GOAL, _BLUE)


class ParticleParams(Settings):
    """The settings that all particle environments take."""

    continuous_actions: bool = static(
        False, "Use continuous actions in [0, 1] instead of discrete ones."
    )


class _Particles(BuiltIn):
    dt = DT
    _physics: Physics

    def render(self, state: Any, params: Any) -> np.ndarray:
        return self._physics.draw(state).pixels()

    def _describe(self, choices: dict[str, int]) -> None:
        """Sets the spec, from each agent's number of actions and a reset's observation shapes."""
        _, obs = jax.eval_shape(lambda: self.reset(jax.random.key(0), self.params))
        self.spec = MultiAgentSpec(
            {agent: Box(-math.inf, math.inf, obs[agent].shape) for agent in choices},
            {
                agent: Box(0, 1, (count,)) if self.params.continuous_actions else Discrete(count)
                for agent, count in choices.items()
            },
            _STEPS,
        )

    def _strengths(self, action: jax.Array, choices: int) -> jax.Array:
        if self.params.continuous_actions:
            return jnp.clip(action, 0, 1)
        return jax.nn.one_hot(action, choices, dtype=jnp.float32)

    def _move(self, world: World, actions: list[Any]) -> World:
        strengths = self._strengths(jnp.array(actions), len(_DIRECTIONS))
        return self._physics.advance(world, (strengths[..., None] * _DIRECTIONS[None]).sum(axis=1))


def _surroundings(world: World) -> jax.Array:
    """A row per mover: its velocity, position, and offsets to the landmarks and other movers."""
    here = world.positions[:, None]
    ways = world.landmarks[None] - here, to_others(world.positions) - here
    return jax.lax.collapse(jnp.concatenate([world.velocities[:, None], here, *ways], axis=1), 1)


class SpreadParams(ParticleParams):
    """The size of the team, and its rewards."""

    num_agents: int = static(3, "Number of agents, and of landmarks.", COUNT)
    local_ratio: float = traced(
        0.5, "Weight of the local collision penalty; the team reward gets the rest.", FRACTION
    )


class Spread(_Particles):
    """Cover all landmarks without colliding."""

    params = SpreadParams()

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        count = self.params.num_agents
        self._agents = [f"agent_{index}" for index in range(count)]
        self._physics = Physics([Body(0.15, _BLUE)] * count, [Body(0.05, INK, False)] * count)
        self._describe(dict.fromkeys(self._agents, len(_DIRECTIONS)))

    def reset(self, key: Key, params: SpreadParams) -> tuple[World, PyTree]:
        world = self._physics.scatter(key)
        return world, self._observe(world)

    def step(
        self, state: World, action: PyTree, key: Key, params: SpreadParams
    ) -> tuple[World, TimeStep]:
        world = self._move(state, [action[agent] for agent in self._agents])
        uncovered = distances(world.landmarks, world.positions).min(axis=1).sum()
        collisions = self._physics.contacts(world).sum(axis=1, dtype=jnp.float32)
        rewards = -(1 - params.local_ratio) * uncovered - params.local_ratio * collisions
        info = {"distance": uncovered / len(self._agents), "collisions": collisions.sum() / 2}
        reward = dict(zip(self._agents, rewards, strict=True))
        return world, TimeStep(self._observe(world), reward, info=info)

    def _observe(self, world: World) -> PyTree:
        # The zeros are the other agents' messages, which are always empty in this task.
        rows = jnp.pad(_surroundings(world), ((0, 0), (0, 2 * (len(self._agents) - 1))))
        return dict(zip(self._agents, rows, strict=True))


class TagParams(ParticleParams):
    """The numbers of predators, prey and obstacles."""

    num_adversaries: int = static(3, "Number of predators.", COUNT)
    num_good: int = static(1, "Number of prey.", COUNT)
    num_obstacles: int = static(2, "Number of obstacles.", Range(0, 1000, "between 0 and 1000"))


class Tag(_Particles):
    """Slow predators, the adversaries, chase quick prey."""

    params = TagParams()

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        predators, prey = self.params.num_adversaries, self.params.num_good
        self._agents = [f"adversary_{index}" for index in range(predators)]
        self._agents += [f"agent_{index}" for index in range(prey)]
        movers = [Body(0.075, BODY, gain=3.0, top_speed=1.0)] * predators
        movers += [Body(0.05, GOAL, gain=4.0, top_speed=1.3)] * prey
        self._physics = Physics(movers, [Body(0.2, INK, reach=0.9)] * self.params.num_obstacles)
        self._describe(dict.fromkeys(self._agents, len(_DIRECTIONS)))

    def reset(self, key: Key, params: TagParams) -> tuple[World, PyTree]:
        world = self._physics.scatter(key)
        return world, self._observe(world)

    def step(
        self, state: World, action: PyTree, key: Key, params: TagParams
    ) -> tuple[World, TimeStep]:
        world = self._move(state, [action[agent] for agent in self._agents])
        first_prey = params.num_adversaries
        caught = self._physics.contacts(world)[first_prey:, :first_prey].sum(1, dtype=jnp.float32)
        out = jnp.abs(world.positions[first_prey:])
        fine = jnp.where(out < 1, 10 * (out - 0.9).clip(0), jnp.exp(2 * out - 2).clip(max=10))
        of_prey = -_CATCH_REWARD * caught - fine.sum(axis=1)
        rewards = [*[_CATCH_REWARD * caught.sum()] * first_prey, *of_prey]
        reward = dict(zip(self._agents, rewards, strict=True))
        return world, TimeStep(self._observe(world), reward, info={"catches": caught.sum()})

    def _observe(self, world: World) -> PyTree:
        predators, prey = jnp.split(_surroundings(world), [self.params.num_adversaries])
        flights = world.velocities[len(predators) :]
        predators = jnp.hstack([predators, jnp.tile(flights.reshape(1, -1), (len(predators), 1))])
        prey = jnp.hstack([prey, jax.lax.collapse(to_others(flights), 1)])
        return dict(zip(self._agents, [*predators, *prey], strict=True))


class Conversation(NamedTuple):
    """The listener's world, the index of its goal, and the speaker's last message."""

    world: World
    goal: jax.Array
    message: jax.Array


class SpeakerListener(_Particles):
    """A speaker sees which landmark is the goal, and a listener must get there."""

    params = ParticleParams()

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        landmarks = [Body(0.04, colour, False) for colour in _COLOURS]
        self._physics = Physics([Body(0.075, INK, False)], landmarks)
        self._describe({"speaker_0": len(_COLOURS), "listener_0": len(_DIRECTIONS)})

    def reset(self, key: Key, params: ParticleParams) -> tuple[Conversation, PyTree]:
        world_key, goal_key = jax.random.split(fused(key))
        goal = jax.random.randint(goal_key, (), 0, len(_COLOURS))
        silence = jnp.zeros(len(_COLOURS), jnp.float32)
        state = Conversation(self._physics.scatter(world_key), goal, silence)
        return state, self._observe(state)

    def step(
        self, state: Conversation, action: PyTree, key: Key, params: ParticleParams
    ) -> tuple[Conversation, TimeStep]:
        world = self._move(state.world, [action["listener_0"]])
        state = Conversation(world, state.goal, self._strengths(action["speaker_0"], len(_COLOURS)))
        (apart,) = distances(world.positions, world.landmarks)
        info = {SUCCESS: apart.argmin() == state.goal, "distance": apart[state.goal]}
        return state, TimeStep(self._observe(state), -(apart[state.goal] ** 2), info=info)

    def render(self, state: Conversation, params: ParticleParams) -> np.ndarray:
        """Draws the world, and marks the listener with a dot in its goal's colour."""
        canvas = self._physics.draw(state.world)
        canvas.disc(tuple(state.world.positions[0]), 0.05, _COLOURS[state.goal])
        return canvas.pixels()

    def _observe(self, state: Conversation) -> PyTree:
        world, colour = state.world, jnp.where(jnp.arange(len(_COLOURS)) == state.goal, 0.65, 0.15)
        seen = world.velocities[0], (world.landmarks - world.positions).ravel(), state.message
        return {"speaker_0": colour, "listener_0": jnp.concatenate(seen)}
