"""The three programs of a run with several seeds: start, chunk and evaluation."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.core.types import Metrics
from jaxrl.training.evaluation import evaluate_seeds
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.seeds import over_seeds


class Programs:
    """Tracing happens on construction, so that bad input shows before `compile` spends any time.

    Every leaf of a state or a result starts with the axis `[seed]`.
    """

    def __init__(self, agent: Agent[Any], loop: Loop, seeds: range, eval_episodes: int) -> None:
        def start(agent: Agent[Any], seeds: jax.Array) -> Any:
            return over_seeds(lambda seed: loop.init(agent, jax.random.key(seed)), seeds)

        def chunk(agent: Agent[Any], states: RunState, iterations: jax.Array) -> Any:
            return over_seeds(lambda state: loop.chunk(agent, state, iterations), states)

        score = functools.partial(evaluate_seeds, env=loop.envs.env, episodes=eval_episodes)
        self._agent, self._seeds = agent, np.array(seeds, np.uint32)
        traced_start = jax.jit(start).trace(agent, self._seeds)
        states = traced_start.out_info
        self.traced = {
            # The length is traced, so one program serves every chunk. Donation lets XLA write
            # into the replay in place.
            "chunk": jax.jit(chunk, donate_argnums=1).trace(agent, states, np.int32(0)),
            "evaluate": jax.jit(score).trace(agent, states.agent, self._seeds),
            "start": traced_start,
        }
        self._compiled: dict[str, jax.stages.Compiled] = {}

    def compile(self) -> None:
        """Compiles the programs side by side; XLA releases the interpreter lock."""
        with ThreadPoolExecutor() as pool:
            jobs = {
                name: pool.submit(traced.lower().compile) for name, traced in self.traced.items()
            }
        self._compiled = {name: job.result() for name, job in jobs.items()}

    def start(self) -> RunState:
        """The states before the first step."""
        states: RunState = self._compiled["start"](self._agent, self._seeds)
        return states

    def chunk(self, states: RunState, iterations: int) -> tuple[RunState, Metrics]:
        """Advances all seeds, and uses up `states`."""
        states, metrics = self._compiled["chunk"](self._agent, states, np.int32(iterations))
        return states, metrics

    def evaluate(self, states: RunState) -> np.ndarray:
        """`[seed, episode]` noise-free returns."""
        return np.array(self._compiled["evaluate"](self._agent, states.agent, self._seeds))
