"""One training run of the pipeline, with periodic validation on the plant."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.control.controllers import Controller
from jaxrl.control.simulation import draw_episodes, play_episode
from jaxrl.core.errors import RunError
from jaxrl.core.protocols import Environment
from jaxrl.core.types import Key
from jaxrl.envs.tasks.plants.plant import Plant
from jaxrl.runs.policy import Policy
from jaxrl.training.loop import Loop

# Far from the seeds that users give `assess`, so that validation and test states differ.
VALIDATION_SEED = 2**31 - 1
# Tolerance in safe rate: under 1 in 1,000 is not worth an early policy with up to twice the energy.
_AS_SAFE = 0.0009


class Candidate(NamedTuple):
    """An intermediate policy, with its validation metrics."""

    policy: Policy
    safe_rate: float
    energy: float


@dataclasses.dataclass(frozen=True)
class Stage:
    """An agent that trains on a plant, or on a combination of experts for it.

    Attributes:
        agent: The agent, with its schedule set.
        plant: The plant for training, with this stage's reward and horizon.
        judged_plant: The plant for validation, with the full horizon.
        steps: Training steps, summed over all environments.
        num_envs: Number of parallel environments.
        candidates: Number of validations during training.
        validation_episodes: Number of episodes per validation.
    """

    agent: Agent[Any]
    plant: Plant
    judged_plant: Plant
    steps: int
    num_envs: int
    candidates: int
    validation_episodes: int

    def trainer(
        self, env: Environment, as_controller: Callable[[Policy], Controller]
    ) -> Callable[[Key], Iterator[Candidate]]:
        """A function that trains afresh from a key. All its calls share one compilation."""
        loop = Loop(self.agent, env, self.num_envs)
        iterations = math.ceil(self.steps / loop.steps_per_iteration)
        start, chunk = jax.jit(loop.init), jax.jit(loop.chunk)

        @jax.jit
        def judge(state: AgentState, key: Key) -> tuple[jax.Array, jax.Array]:
            episodes = draw_episodes(self.judged_plant, key, self.validation_episodes)
            controller = as_controller(Policy(self.agent, state))
            paths = jax.vmap(
                functools.partial(play_episode, self.judged_plant, controller, sensor=None)
            )(*episodes)
            is_safe, energy = paths.margin >= 0, jnp.abs(paths.inputs).sum(axis=(1, 2))
            return is_safe.mean(), jnp.where(is_safe, energy, 0).sum() / is_safe.sum().clip(1)

        def train(key: Key) -> Iterator[Candidate]:
            state, count = start(self.agent, key), min(self.candidates, iterations)
            for index in range(count):
                due = iterations * (index + 1) // count - iterations * index // count
                state, _ = chunk(self.agent, state, due)
                figures = judge(state.agent, jax.random.key(VALIDATION_SEED))
                yield Candidate(Policy(self.agent, state.agent), *map(float, figures))

        return train


def safest(candidates: Iterator[Candidate], what: str) -> Policy:
    """The policy with the least energy among the candidates about as safe as the safest."""
    judged = list(candidates)
    highest = max(each.safe_rate for each in judged)
    if not highest:
        raise RunError(f"{what} found no policy that is ever safe; check the plant and the experts")
    equals = (each for each in judged if each.safe_rate > highest - _AS_SAFE)
    return min(equals, key=lambda each: each.energy).policy
