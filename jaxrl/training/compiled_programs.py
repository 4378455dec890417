"""The programs of a run on a pure-JAX environment."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.core.errors import EnvError
from jaxrl.core.observations import MISFIT, describe_misfit
from jaxrl.training.evaluation import evaluate_seeds
from jaxrl.training.layout import WHOLE, Layout
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.members import Members
from jaxrl.training.outcomes import Outcomes
from jaxrl.training.programs import Droppable, Programs, split
from jaxrl.training.report import Report, findings
from jaxrl.training.seeds import over_seeds
from jaxrl.training.tally import Tally


class CompiledPrograms(Programs):
    """For a pure-JAX environment: a chunk is one program, and so is an evaluation."""

    def __init__(self, members: Members, loop: Loop, layout: Layout, eval_episodes: int) -> None:
        self._eval_episodes = eval_episodes
        super().__init__(members, loop, layout)

    def _trace(self) -> dict[str, Any]:
        loop, layout, own = self.loop, self.layout, self.layout.by_member

        def chunk(
            members: Members, rest: RunState, agents: AgentState, tally: Tally, iterations: Any
        ) -> Any:
            def advance(member: Members, state: RunState, tally: Tally) -> Any:
                after, tally = loop.advance(member.agent, state, tally, iterations)
                return after, findings(loop, state.agent, after, tally)

            states = rest.replace(agent=agents)
            return over_seeds(advance, members, states, tally, may_copy=not loop.has_replay)

        score = functools.partial(evaluate_seeds, env=loop.env, episodes=self._eval_episodes)
        takes = own, *split(self.lies), own, WHOLE
        return {
            # The length is traced, so one program serves every chunk. Donation lets XLA write
            # into the replay in place.
            "chunk": layout.jit(chunk, takes, (self.lies, own), donate=1).trace(
                self._members, *split(self._padded), layout.padded(self.empty_tally), np.int32(0)
            ),
            "evaluate": layout.jit(score, (own, own), own).trace(self._members, self._padded.agent),
        }

    def chunk(
        self, states: RunState, tally: Tally, iterations: int, droppable: Droppable
    ) -> tuple[RunState, Report]:
        run, tally = self._compiled["chunk"], self.layout.put(tally)
        states, found = run(self._members, *split(states), tally, np.int32(iterations))
        report = self._report(found, iterations)
        return states, self._failing_on_misfit(report) if MISFIT in tally else report

    def _failing_on_misfit(self, report: Report) -> Report:
        """A compiled step cannot raise, so it leaves the value in the metrics."""
        metrics = dict(report.metrics)
        values = metrics.pop(MISFIT)[report.tally[MISFIT].any]
        failure = None
        if values.size:
            failure = EnvError(describe_misfit(values[0], self.loop.env.spec))
        tally = report.tally | {MISFIT: self.empty_tally[MISFIT]}
        return report._replace(tally=tally, metrics=metrics, failure=failure)

    def evaluate(self, agents: AgentState) -> Outcomes:
        pool = ThreadPoolExecutor(1)
        run = self._compiled["evaluate"]
        job = pool.submit(lambda: self.layout.fetch(run(self._members, agents)))
        pool.shutdown(wait=False)
        outcomes: Outcomes = job.result()
        return outcomes
