"""The compiled programs of a run with several seeds."""

import abc
import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.base import Agent, AgentState
from jaxrl.ops.trees import host_zeros, named_leaves
from jaxrl.training.evaluation import evaluate_seeds
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.outcomes import Outcomes
from jaxrl.training.seeds import over_seeds
from jaxrl.training.tally import Tally, read

# Opens a context for work that a signal may cut short by raising.
Droppable = Callable[[], contextlib.AbstractContextManager[None]]


class Report(NamedTuple):
    """What the host learns from a chunk. The arrays start with the axis `[seed]`.

    Attributes:
        tally: All that has happened since the tally was last emptied.
        metrics: Its values.
        is_finite: By path, whether each array of the agent's state has stayed so.
        idle_iterations: How many more will pass without an update.
        iterations: How many the chunk has run.
        failure: What ended it early. The states are whole all the same.
    """

    tally: Tally
    metrics: dict[str, np.ndarray]
    is_finite: dict[str, np.ndarray]
    idle_iterations: np.ndarray
    iterations: int
    failure: BaseException | None


class Programs(abc.ABC):
    """Tracing happens on construction, so that bad input shows before `compile` spends any time.

    Every leaf of a state or a result starts with the axis `[seed]`.

    Attributes:
        shapes: Those of the states.
        empty_tally: The tally to start each logged row with.
    """

    def __init__(self, agent: Agent[Any], loop: Loop, seeds: range) -> None:
        def start(agent: Agent[Any], seeds: jax.Array) -> Any:
            return over_seeds(lambda seed: loop.init(agent, jax.random.key(seed)), seeds)

        # Or else each traced setting would be sent to the device with every call.
        self._agent, self._seeds = jax.device_put(agent), np.array(seeds, np.uint32)
        traced_start = jax.jit(start).trace(self._agent, self._seeds)
        self.shapes: RunState = traced_start.out_info
        tally = jax.eval_shape(
            lambda agent, states: over_seeds(functools.partial(loop.empty_tally, agent), states),
            self._agent,
            self.shapes,
        )
        self.empty_tally: Tally = host_zeros(tally)
        self.traced = self._trace(loop) | {"start": traced_start}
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

    def open(self, states: RunState, stack: contextlib.ExitStack) -> RunState:
        """Starts what lives outside the states, until `stack` ends. It uses them up."""
        return states

    @abc.abstractmethod
    def chunk(
        self, states: RunState, tally: Tally, iterations: int, droppable: Droppable
    ) -> tuple[RunState, Report]:
        """Advances all seeds. It uses up `states`, except for their agents."""

    @abc.abstractmethod
    def evaluate(self, agents: AgentState) -> Outcomes:
        """`[seed, episode]` noise-free outcomes. Ctrl-C ends the wait for them."""

    @abc.abstractmethod
    def _trace(self, loop: Loop) -> dict[str, Any]:
        """The other programs by name."""


class CompiledPrograms(Programs):
    """For a pure-JAX environment: a chunk is one program, and so is an evaluation."""

    def __init__(self, agent: Agent[Any], loop: Loop, seeds: range, eval_episodes: int) -> None:
        self._eval_episodes = eval_episodes
        super().__init__(agent, loop, seeds)

    def _trace(self, loop: Loop) -> dict[str, Any]:
        def chunk(
            agent: Agent[Any], rest: RunState, agents: AgentState, tally: Tally, iterations: Any
        ) -> Any:
            def advance(state: RunState, tally: Tally) -> Any:
                after, tally = loop.advance(agent, state, tally, iterations)
                return after, inspect(loop, state.agent, after, tally)

            return over_seeds(advance, rest.replace(agent=agents), tally)

        score = functools.partial(evaluate_seeds, env=loop.env, episodes=self._eval_episodes)
        return {
            # The length is traced, so one program serves every chunk. Donation lets XLA write
            # into the replay in place.
            "chunk": jax.jit(chunk, donate_argnums=1).trace(
                self._agent, *split(self.shapes), self.empty_tally, np.int32(0)
            ),
            "evaluate": jax.jit(score).trace(self._agent, self.shapes.agent, self._seeds),
        }

    def chunk(
        self, states: RunState, tally: Tally, iterations: int, droppable: Droppable
    ) -> tuple[RunState, Report]:
        run = self._compiled["chunk"]
        states, found = run(self._agent, *split(states), tally, np.int32(iterations))
        return states, report(found, iterations)

    def evaluate(self, agents: AgentState) -> Outcomes:
        pool = ThreadPoolExecutor(1)
        run = self._compiled["evaluate"]
        job = pool.submit(lambda: jax.device_get(run(self._agent, agents, self._seeds)))
        pool.shutdown(wait=False)
        outcomes: Outcomes = job.result()
        return outcomes


def inspect(loop: Loop, before: AgentState, after: RunState, tally: Tally) -> tuple[Any, ...]:
    """One seed's arrays of a `Report`."""
    return tally, read(tally), _stayed_finite(before, after.agent), loop.idle_iterations(after)


def report(found: Any, iterations: int, failure: BaseException | None = None) -> Report:
    """Fetches what `inspect` has found."""
    tally, metrics, is_finite, idle_iterations = jax.device_get(found)
    return Report(tally, metrics, is_finite, idle_iterations, iterations, failure)


def split(states: RunState) -> tuple[RunState, AgentState]:
    """Keeps the agents from being donated, so that a seed that diverges can go back to them."""
    return states.replace(agent=None), states.agent


def _stayed_finite(before: AgentState, after: AgentState) -> dict[str, jax.Array]:
    """Optimisers count: an infinite moment freezes Adam's parameters. Some start at infinity."""
    old = named_leaves(before)
    return {
        name: (jnp.isfinite(leaf) | ~jnp.isfinite(old[name])).all()
        for name, leaf in named_leaves(after).items()
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    }
