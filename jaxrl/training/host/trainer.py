"""The trainer of a run whose environments are stepped in Python."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError, blaming_the_environment
from jaxrl.core.goals import RelabelRequest, RelabelResult
from jaxrl.core.types import PyTree
from jaxrl.envs.host.base import HostEnv, HostStep, keeping_global_generators
from jaxrl.envs.host.episodes import HostEpisodes, StepScalars, draw_seeds, pack_signals
from jaxrl.envs.host.normalizers import Statistics, pooled
from jaxrl.training import distributed
from jaxrl.training.evaluate import host_players
from jaxrl.training.host.calls import HostCalls
from jaxrl.training.host.evaluate import count_copies, play_on_host
from jaxrl.training.host.info import add_infos, read_infos
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.metrics import MetricSums
from jaxrl.training.population import Population
from jaxrl.training.scores import EvalResult
from jaxrl.training.sharding import Layout
from jaxrl.training.trainer import ChunkResult, Droppable, Trainer, split


class HostTrainer(Trainer):
    """Lets the compiled `HostCalls` and the environments take turns.

    Each process steps the copies whose data are on its own devices.
    """

    def __init__(
        self,
        population: Population,
        loop: Loop,
        layout: Layout,
        eval_episodes: int,
        *,
        evaluates_early: bool,
    ) -> None:
        super().__init__(population, loop, layout, eval_episodes)
        self._env = cast(HostEnv, loop.env)
        copies = np.arange(layout.slots * loop.num_envs).reshape(jax.process_count(), -1)
        self._slots, self._places = np.divmod(copies[jax.process_index()], loop.num_envs)
        _check_size(self._env, layout.slots, loop.num_envs)
        self._eval_env = self._env.spare() if evaluates_early else self._env

    def _trace(self) -> dict[str, Any]:
        sums = self.layout.padded(self.empty_sums)
        return HostCalls(self.loop).trace(self.layout, self._population, self._padded, sums)

    def compile(self, *, with_init: bool, meanwhile: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            # The unusable buffers are the small arrays that are packed or unpacked.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            super().compile(with_init=with_init, meanwhile=meanwhile)

    def open(
        self,
        states: RunState,
        steps: int,
        stack: contextlib.ExitStack,
        env_statistics: Sequence[Statistics] = (),
    ) -> RunState:
        """Starts fresh episodes, from seeds that depend on the run's and on its steps so far."""
        seeds = [draw_seeds([x, steps], self.loop.num_envs) for x in self.population.seed.tolist()]
        owners = self._slots.clip(max=len(seeds) - 1)
        self._opened = stack.enter_context(contextlib.ExitStack())
        self._vector = self._opened.enter_context(self._env.open(len(owners)))
        self._statistics = env_statistics
        if env_statistics:
            with blaming_the_environment():
                self._vector.use_statistics([env_statistics[x] for x in owners], frozen=False)
        by_copy = np.array(seeds)[owners, self._places].tolist()
        self._episodes = HostEpisodes(self._vector, by_copy, self._env.signal_names)
        begun: tuple[RunState, PyTree] = self._compiled("begin")(self._population, *split(states))
        states, self._rollouts = begun
        return states

    def close(self) -> None:
        self._opened.close()

    def try_evaluating(self) -> None:
        env = self._eval_env.for_evaluation(self.loop.num_envs, ())
        count = count_copies(env, self._eval_episodes)
        # A simulator may connect only as it is reset.
        with keeping_global_generators(), env.open(count) as vector:
            HostEpisodes(vector, list(range(count)))

    def run_chunk(
        self, states: RunState, sums: MetricSums, iterations: int, droppable: Droppable
    ) -> tuple[RunState, ChunkResult]:
        """An iteration in which an environment fails, or a signal comes, is dropped whole.

        Only where `compute_reward` fails does the replay buffer keep its transitions.
        """
        on_device = self.layout.put({name: sums[name] for name in self.empty_sums})
        packed = self._compiled("enter")(self._population, *split(states), on_device)
        steps: list[HostStep] = []
        done = 0
        failure = None
        while done < iterations:
            try:
                with droppable():
                    answers = self._step_envs(packed, steps)
                relabelled = None
                if "ask" in self.traced:
                    ask = self._compiled("ask")
                    packed, proposals, requests = ask(packed, self._rollouts, *answers)
                    relabelled = proposals, self._relabel(requests)
            except BaseException as error:
                # The other processes are in the middle of this iteration, so nothing is whole.
                if distributed.are_several():
                    raise
                failure = error
                break
            packed = self._compiled("learn")(packed, self._rollouts, *answers, relabelled)
            done += 1
        states, diagnostics = self._compiled("leave")(packed, states.agent)
        result = self._fetch_result(diagnostics, done, failure)
        on_host = {name: sums[name] for name in sums.keys() - on_device.keys()}
        on_host = add_infos(on_host, steps, self._slots, len(self.population))
        # After a failure, the copies may be unable to answer.
        if self._env.normalizers and failure is None:
            self._statistics = self._pool_statistics()
        return states, result._replace(
            sums=result.sums | on_host,
            metrics=result.metrics | read_infos(on_host),
            env_statistics=self._statistics,
        )

    def evaluate(self, agents: AgentState) -> EvalResult:
        players = host_players(self.population, self.layout.fetch(agents))
        env = self._eval_env.for_evaluation(self.loop.num_envs, self._statistics)
        return play_on_host(players, env, self._eval_episodes, False, in_all_processes=True)

    def _pool_statistics(self) -> list[Statistics]:
        """For each member, over its copies in all processes."""
        with blaming_the_environment():
            local = list(zip(self._slots.tolist(), self._vector.statistics(), strict=True))
        copies = [copy for of_process in distributed.gather(local) for copy in of_process]
        return [
            pooled([statistics for slot, statistics in copies if slot == member])
            for member in range(len(self.population))
        ]

    def _relabel(self, requests: RelabelRequest) -> RelabelResult:
        assert self._env.goal_rules
        local = jax.tree.map(self.layout.fetch_own, requests)
        results: RelabelResult = self.layout.put_own(self._env.goal_rules.relabel(local), axis=0)
        return results

    def _step_envs(self, packed: list[jax.Array], log: list[HostStep]) -> tuple[PyTree, Any]:
        """An iteration's `[time, env]` next observations and `[row, time, env]` scalars."""
        act = self._compiled("act")
        layout = self.layout
        steps = []
        scalars = []
        for _ in range(self.loop.steps_per_iteration // self.loop.num_envs):
            seen = layout.put_own((self._episodes.obs, self._episodes.is_fresh), axis=0)
            self._rollouts, actions = act(packed, self._rollouts, *seen)
            step, numbers = self._episodes.step(jax.tree.map(layout.fetch_own, actions))
            steps.append(step)
            scalars.append(numbers)
        # Without the observations, which can be large.
        log.extend(step._replace(obs=None) for step in steps)
        next_obs = jax.tree.map(lambda *parts: np.array(parts), *(step.obs for step in steps))
        rows = StepScalars.pack(scalars)
        if names := self.loop.collector.reads_signals:
            rows = np.concatenate([rows, pack_signals(steps, names)])
        return layout.put_own(next_obs, axis=1), layout.put_own(rows, axis=2)


def _check_size(env: HostEnv, num_seeds: int, num_envs: int) -> None:
    needed = num_seeds * num_envs // jax.process_count()
    if env.size not in (None, needed):
        where = " in each process" if distributed.are_several() else ""
        raise InputError(
            f"{num_seeds} seed(s) x num_envs={num_envs} need {needed} copies of the environment"
            f"{where}, but it has {env.size}; "
            "for any number, pass a function that builds one, such as lambda: gymnasium.make(...)"
        )
