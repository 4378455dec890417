"""The compiled programs of a run with several seeds."""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.core.errors import RunError
from jaxrl.core.types import Transition
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.ops.trees import host_zeros, take
from jaxrl.training.compilation import Compilations
from jaxrl.training.layout import WHOLE, Layout
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.members import Members
from jaxrl.training.outcomes import Outcomes
from jaxrl.training.report import Report
from jaxrl.training.seeds import over_seeds
from jaxrl.training.tally import Tally

# Opens a context for work that a signal may cut short by raising.
Droppable = Callable[[], contextlib.AbstractContextManager[None]]


class Programs(abc.ABC):
    """Tracing happens on construction, so that bad input shows before `compile` spends any time.

    Every leaf of a state or a result starts with the axis `[seed]`. States lie on the devices as
    `layout` has them; all else is on the host.

    Attributes:
        shapes: Those of the states, as a checkpoint holds them.
        lies: How the states lie on the devices.
        empty_tally: The tally to start each logged row with.
    """

    def __init__(self, members: Members, loop: Loop, layout: Layout) -> None:
        self.loop = loop
        self.layout = layout
        self.take_on(members)
        self.shapes: RunState = jax.eval_shape(self._start, members)
        self.lies = layout.of_states(self.shapes)
        self._padded = layout.padded(self.shapes)
        self._compiled = Compilations()
        start = layout.jit(self._start, (layout.by_member,), self.lies).trace(self._members)
        self.empty_tally = self._trace_tally()
        self.traced = self._trace() | {"start": start}

    def take_on(self, members: Members) -> None:
        """Lets the same programs serve other members, as many and with the same structure."""
        self.members, self._members = members, self.layout.put(members)

    def compile(self, *, with_start: bool, meanwhile: Callable[[], None]) -> None:
        """Compiles what it has not yet, side by side; XLA frees the interpreter `meanwhile`."""
        wanted = {name: x for name, x in self.traced.items() if with_start or name != "start"}
        self._compiled.add(wanted, meanwhile)

    def finish_compiling(self) -> None:
        """Waits for the evaluation, which `compile` does not."""
        self._compiled.finish()

    def start(self) -> RunState:
        """The states before the first step."""
        states: RunState = self._compiled["start"](self._members)
        return states

    def absorb(self, states: RunState, transitions: Transition) -> RunState:
        """Gives every member these `[time, env]` transitions. It uses up `states`."""

        def absorb(members: Members, states: RunState, transitions: Transition) -> Any:
            return over_seeds(
                lambda one, state: self.loop.absorb(one.agent, state, transitions), members, states
            )

        layout = self.layout
        lie = layout.along(1) if layout.data_parallel else WHOLE
        run = layout.jit(absorb, (layout.by_member, self.lies, lie), self.lies, donate=1)
        filled: RunState = run(self._members, states, layout.put_as_is(transitions, lie))
        return filled

    def open(
        self,
        states: RunState,
        steps: int,
        stack: contextlib.ExitStack,
        env_statistics: Sequence[Statistics] = (),
    ) -> RunState:
        """Starts what lives outside the states after `steps`, until `stack` ends. Uses them up."""
        return states

    def close(self) -> None:  # noqa: B027 - A compiled environment opens nothing.
        """Ends what `open` has started, once the last chunk has run."""

    def try_evaluating(self) -> None:  # noqa: B027
        """Raises `EnvError` if an evaluation cannot start beside training."""

    @abc.abstractmethod
    def chunk(
        self, states: RunState, tally: Tally, iterations: int, droppable: Droppable
    ) -> tuple[RunState, Report]:
        """Advances all seeds. It uses up `states`, except for their agents."""

    @abc.abstractmethod
    def evaluate(self, agents: AgentState) -> Outcomes:
        """`[seed, episode]` noise-free outcomes. Ctrl-C ends the wait for them."""

    @abc.abstractmethod
    def _trace(self) -> dict[str, Any]:
        """The other programs by name."""

    def _start(self, members: Members) -> Any:
        def start(one: Members) -> RunState:
            return self.loop.init(one.agent, jax.random.key(one.seed), one.env_params)

        return over_seeds(start, members, may_copy=True)

    def _trace_tally(self) -> Tally:
        loop, layout = self.loop, self.layout

        def empty(one: Members, state: RunState) -> Tally:
            return loop.empty_tally(one.agent, state)

        for_all, own = functools.partial(over_seeds, empty, may_copy=True), layout.by_member
        shapes = layout.jit(for_all, (own, self.lies), own).eval_shape(self._members, self._padded)
        tally: Tally = take(host_zeros(shapes), slice(layout.members))
        return tally

    def _report(self, found: Any, iterations: int, failure: BaseException | None = None) -> Report:
        """Fetches what `findings` has found."""
        tally, metrics, is_finite, idle_iterations, has_drifted = self.layout.fetch(found)
        if np.any(has_drifted):
            raise RunError(
                "the replicas have come apart; an agent's own update must average its gradients "
                "with jax.lax.pmean(gradients, jaxrl.REPLICA_AXIS), or train on one device"
            )
        return Report(tally, metrics, is_finite, idle_iterations, iterations, failure)


def split(states: RunState) -> tuple[RunState, AgentState]:
    """Keeps the agents from being donated, so that a seed that diverges can go back to them."""
    return states.replace(agent=None), states.agent
