"""The programs of a run whose environments are stepped in Python."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.goals import Question, Verdict
from jaxrl.core.types import PyTree
from jaxrl.envs.host.base import HostEnv, blaming_the_environment, keeping_global_generators
from jaxrl.envs.host.episodes import Figures, HostEpisodes, draw_seeds
from jaxrl.envs.host.normalizers import Statistics, pooled
from jaxrl.training import processes
from jaxrl.training.evaluation import evaluate_seeds
from jaxrl.training.host.calls import HostCalls
from jaxrl.training.host.evaluation import count_copies
from jaxrl.training.host.info import InfoLog
from jaxrl.training.layout import Layout
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.members import Members
from jaxrl.training.outcomes import Outcomes
from jaxrl.training.programs import Droppable, Programs, split
from jaxrl.training.report import Report
from jaxrl.training.tally import Tally


class HostPrograms(Programs):
    """Lets the compiled `HostCalls` and the environments take turns.

    Each process steps the copies whose data lie on its own devices.
    """

    def __init__(
        self,
        members: Members,
        loop: Loop,
        layout: Layout,
        eval_episodes: int,
        *,
        evaluates_early: bool,
    ) -> None:
        assert isinstance(loop.env, HostEnv)
        self._env, self._eval_episodes = loop.env, eval_episodes
        self._update_every = members.shared.agent.update_every
        super().__init__(members, loop, layout)
        copies = np.arange(layout.slots * loop.num_envs).reshape(jax.process_count(), -1)
        self._slots, self._places = np.divmod(copies[jax.process_index()], loop.num_envs)
        _check_size(self._env, layout.slots, loop.num_envs)
        self._eval_env = self._env.spare() if evaluates_early else self._env

    def _trace(self) -> dict[str, Any]:
        tally = self.layout.padded(self.empty_tally)
        return HostCalls(self.loop).trace(self.layout, self._members, self._padded, tally)

    def compile(self, *, with_start: bool, meanwhile: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            # Those are the small arrays, where they are packed or unpacked.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            super().compile(with_start=with_start, meanwhile=meanwhile)

    def open(
        self,
        states: RunState,
        steps: int,
        stack: contextlib.ExitStack,
        env_statistics: Sequence[Statistics] = (),
    ) -> RunState:
        """Starts fresh episodes, from seeds that depend on the run's and on its steps so far."""
        seeds = [draw_seeds([x, steps], self.loop.num_envs) for x in self.members.seed.tolist()]
        owners = self._slots.clip(max=len(seeds) - 1)
        self._opened = stack.enter_context(contextlib.ExitStack())
        self._vector = self._opened.enter_context(self._env.open(len(owners)))
        self._statistics = env_statistics
        if env_statistics:
            with blaming_the_environment():
                self._vector.use_statistics([env_statistics[x] for x in owners], frozen=False)
        self._episodes = HostEpisodes(self._vector, np.array(seeds)[owners, self._places].tolist())
        begun: tuple[RunState, PyTree] = self._compiled["begin"](self._members, *split(states))
        states, self._drafts = begun
        return states

    def close(self) -> None:
        self._opened.close()

    def try_evaluating(self) -> None:
        env = self._eval_env.for_evaluation(self.loop.num_envs, ())
        count = count_copies(env, self._eval_episodes)
        # A simulator may connect only as it is reset.
        with keeping_global_generators(), env.open(count) as vector:
            HostEpisodes(vector, list(range(count)))

    def chunk(
        self, states: RunState, tally: Tally, iterations: int, droppable: Droppable
    ) -> tuple[RunState, Report]:
        """An iteration in which an environment fails, or a signal comes, is dropped whole.

        Only where `compute_reward` fails does the replay keep its transitions.
        """
        on_device = self.layout.put({name: tally[name] for name in self.empty_tally})
        packed = self._compiled["enter"](self._members, *split(states), on_device)
        info, done, failure = InfoLog(self._slots, len(self.members)), 0, None
        while done < iterations:
            try:
                with droppable():
                    answers = self._gather(packed, info)
                judged = None
                if self.loop.relabeller:
                    packed, blocks, questions = self._compiled["ask"](
                        packed, self._drafts, *answers
                    )
                    judged = blocks, self._judge(questions)
            except BaseException as error:
                # The other processes are in the middle of this iteration, so nothing is whole.
                if processes.are_several():
                    raise
                failure = error
                break
            packed = self._compiled["learn"](packed, self._drafts, *answers, judged)
            done += 1
        states, found = self._compiled["leave"](packed, states.agent)
        result = self._report(found, done, failure)
        of_info = info.added_to({name: tally[name] for name in tally.keys() - on_device.keys()})
        metrics = result.metrics | InfoLog.read(of_info)
        # After a failure, the copies may be unable to answer.
        if self._env.normalizers and failure is None:
            self._statistics = self._pool_statistics()
        return states, result._replace(
            tally=result.tally | of_info, metrics=metrics, env_statistics=self._statistics
        )

    def evaluate(self, agents: AgentState) -> Outcomes:
        return evaluate_seeds(
            self.members,
            self.layout.fetch(agents),
            env=self._eval_env.for_evaluation(self.loop.num_envs, self._statistics),
            episodes=self._eval_episodes,
            in_all_processes=True,
        )

    def _pool_statistics(self) -> list[Statistics]:
        """For each member, over its copies in all processes."""
        with blaming_the_environment():
            own = list(zip(self._slots.tolist(), self._vector.statistics(), strict=True))
        copies = [copy for of_process in processes.gather(own) for copy in of_process]
        return [
            pooled([statistics for slot, statistics in copies if slot == member])
            for member in range(len(self.members))
        ]

    def _judge(self, questions: Question) -> Verdict:
        assert self._env.goal_rules
        own = jax.tree.map(self.layout.fetch_own, questions)
        verdicts: Verdict = self.layout.put_own(self._env.goal_rules.judge(own), axis=0)
        return verdicts

    def _gather(self, packed: list[jax.Array], info: InfoLog) -> tuple[PyTree, Any]:
        """The `[time, env]` next observations and the `[figure, time, env]` figures."""
        act, episodes, layout = self._compiled["act"], self._episodes, self.layout
        steps, figures = [], []
        for _ in range(self._update_every):
            seen = layout.put_own((episodes.obs, episodes.is_fresh), axis=0)
            self._drafts, actions = act(packed, self._drafts, *seen)
            step, numbers = episodes.step(jax.tree.map(layout.fetch_own, actions))
            steps.append(step)
            figures.append(numbers)
        info.add(steps)
        next_obs = jax.tree.map(lambda *parts: np.array(parts), *(step.obs for step in steps))
        return layout.put_own(next_obs, axis=1), layout.put_own(Figures.pack(figures), axis=2)


def _check_size(env: HostEnv, num_seeds: int, num_envs: int) -> None:
    needed = num_seeds * num_envs // jax.process_count()
    if env.size not in (None, needed):
        raise InputError(
            f"{num_seeds} seed(s) x num_envs={num_envs} need {needed} copies of the environment"
            f"{' in each process' * processes.are_several()}, but it has {env.size}; "
            "for any number, pass a function that builds one, such as lambda: gymnasium.make(...)"
        )
