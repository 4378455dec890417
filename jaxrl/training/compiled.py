"""The three programs of a run with several seeds: start, chunk and evaluation."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.base import Agent, AgentState
from jaxrl.ops.trees import host_zeros, named_leaves
from jaxrl.training.evaluation import Outcomes, evaluate_seeds
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.seeds import over_seeds
from jaxrl.training.tally import Tally, read


class Report(NamedTuple):
    """What the host learns from a chunk, in `[seed]` arrays.

    Attributes:
        tally: All that has happened since the tally was last emptied.
        metrics: Its values.
        is_finite: By path, whether each array of the agent's state has stayed so.
        idle_iterations: How many more will pass without an update.
    """

    tally: Tally
    metrics: dict[str, np.ndarray]
    is_finite: dict[str, np.ndarray]
    idle_iterations: np.ndarray


class Programs:
    """Tracing happens on construction, so that bad input shows before `compile` spends any time.

    Every leaf of a state or a result starts with the axis `[seed]`.

    Attributes:
        shapes: Those of the states.
        empty_tally: The tally to start each logged row with.
    """

    def __init__(self, agent: Agent[Any], loop: Loop, seeds: range, eval_episodes: int) -> None:
        def start(agent: Agent[Any], seeds: jax.Array) -> Any:
            return over_seeds(lambda seed: loop.init(agent, jax.random.key(seed)), seeds)

        def chunk(
            agent: Agent[Any], rest: RunState, agents: AgentState, tally: Tally, iterations: Any
        ) -> Any:
            def advance(state: RunState, tally: Tally) -> Any:
                after, tally = loop.advance(agent, state, tally, iterations)
                is_finite = _stayed_finite(state.agent, after.agent)
                return after, (tally, read(tally), is_finite, loop.idle_iterations(after))

            return over_seeds(advance, rest.replace(agent=agents), tally)

        score = functools.partial(evaluate_seeds, env=loop.envs.env, episodes=eval_episodes)
        self._agent, self._seeds = agent, np.array(seeds, np.uint32)
        traced_start = jax.jit(start).trace(agent, self._seeds)
        self.shapes: RunState = traced_start.out_info
        tally = jax.eval_shape(
            lambda agent, states: over_seeds(functools.partial(loop.empty_tally, agent), states),
            agent,
            self.shapes,
        )
        self.empty_tally: Tally = host_zeros(tally)
        self.traced = {
            # The length is traced, so one program serves every chunk. Donation lets XLA write
            # into the replay in place.
            "chunk": jax.jit(chunk, donate_argnums=1).trace(
                agent, *_split(self.shapes), tally, np.int32(0)
            ),
            "evaluate": jax.jit(score).trace(agent, self.shapes.agent, self._seeds),
            "start": traced_start,
        }
        self._compiled: dict[str, jax.stages.Compiled] = {}

    def compile(self, *, with_start: bool, meanwhile: Callable[[], None]) -> None:
        """Compiles the programs side by side; XLA leaves the interpreter free `meanwhile`."""
        pool = ThreadPoolExecutor()
        jobs = {
            name: pool.submit(traced.lower().compile)
            for name, traced in self.traced.items()
            if with_start or name != "start"
        }
        # Not `with`, which would keep Ctrl-C waiting for the compiler.
        pool.shutdown(wait=False)
        meanwhile()
        self._compiled = {name: job.result() for name, job in jobs.items()}

    def start(self) -> RunState:
        """The states before the first step."""
        states: RunState = self._compiled["start"](self._agent, self._seeds)
        return states

    def chunk(self, states: RunState, tally: Tally, iterations: int) -> tuple[RunState, Report]:
        """Advances all seeds. It uses up `states`, except for their agents."""
        run = self._compiled["chunk"]
        states, report = run(self._agent, *_split(states), tally, np.int32(iterations))
        return states, Report(*jax.device_get(report))

    def evaluate(self, agents: AgentState) -> Outcomes:
        """`[seed, episode]` noise-free outcomes. Ctrl-C ends the wait for them."""
        pool = ThreadPoolExecutor(1)
        run = self._compiled["evaluate"]
        job = pool.submit(lambda: jax.device_get(run(self._agent, agents, self._seeds)))
        pool.shutdown(wait=False)
        outcomes: Outcomes = job.result()
        return outcomes


def _stayed_finite(before: AgentState, after: AgentState) -> dict[str, jax.Array]:
    """Optimisers count: an infinite moment freezes Adam's parameters. Some start at infinity."""
    old = named_leaves(before)
    return {
        name: (jnp.isfinite(leaf) | ~jnp.isfinite(old[name])).all()
        for name, leaf in named_leaves(after).items()
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    }


def _split(states: RunState) -> tuple[RunState, AgentState]:
    """Keeps the agents from being donated, so that a seed that diverges can go back to them."""
    return states.replace(agent=None), states.agent
