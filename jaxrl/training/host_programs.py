"""The programs of a run whose environments are stepped in Python."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.episodes import HostEpisodes, draw_seeds
from jaxrl.ops.trees import take
from jaxrl.training.evaluation import evaluate_seeds
from jaxrl.training.host_calls import HostCalls
from jaxrl.training.host_info import InfoLog
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.outcomes import Outcomes
from jaxrl.training.programs import Droppable, Programs, Report, report, split
from jaxrl.training.tally import Tally


class HostPrograms(Programs):
    """Lets the compiled `HostCalls` and the environments take turns."""

    def __init__(
        self,
        agent: Agent[Any],
        loop: Loop,
        seeds: range,
        eval_episodes: int,
        *,
        evaluates_early: bool,
    ) -> None:
        assert isinstance(loop.env, HostEnv)
        self._env, self._eval_episodes = loop.env, eval_episodes
        self._axes, self._count = (len(seeds), loop.num_envs), len(seeds) * loop.num_envs
        _check_size(self._env, *self._axes)
        self._eval_env = self._env.spare() if evaluates_early else self._env
        self._update_every = agent.update_every
        super().__init__(agent, loop, seeds)

    def _trace(self, loop: Loop) -> dict[str, Any]:
        return HostCalls(self._agent, loop, self.shapes, self.empty_tally).trace()

    def compile(self, *, with_start: bool, meanwhile: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            # Those are the small arrays, where they are packed or unpacked.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            super().compile(with_start=with_start, meanwhile=meanwhile)

    def open(self, states: RunState, stack: contextlib.ExitStack) -> RunState:
        """Starts fresh episodes, from seeds that depend on the run's and on its steps so far."""
        steps = int(take(jax.device_get(states.collector.steps), 0))
        seeds = [
            x for seed in self._seeds.tolist() for x in draw_seeds([seed, steps], self._axes[1])
        ]
        self._episodes = HostEpisodes(stack.enter_context(self._env.open(self._count)), seeds)
        states, self._drafts = self._compiled["begin"](self._agent, *split(states))
        return states

    def chunk(
        self, states: RunState, tally: Tally, iterations: int, droppable: Droppable
    ) -> tuple[RunState, Report]:
        """An iteration in which an environment fails, or a signal comes, is dropped whole."""
        on_device, info = {name: tally[name] for name in self.empty_tally}, InfoLog(*self._axes)
        packed = self._compiled["enter"](self._agent, *split(states), on_device)
        done, failure = 0, None
        while done < iterations:
            try:
                with droppable():
                    answers = self._gather(packed, info)
            except BaseException as error:
                failure = error
                break
            packed, done = self._compiled["learn"](packed, self._drafts, *answers), done + 1
        states, found = self._compiled["leave"](packed, states.agent)
        result = report(found, done, failure)
        of_info = info.added_to({name: tally[name] for name in tally.keys() - on_device.keys()})
        metrics = result.metrics | InfoLog.read(of_info)
        return states, result._replace(tally=result.tally | of_info, metrics=metrics)

    def evaluate(self, agents: AgentState) -> Outcomes:
        return evaluate_seeds(
            self._agent, agents, self._seeds, env=self._eval_env, episodes=self._eval_episodes
        )

    def _gather(self, packed: list[jax.Array], info: InfoLog) -> tuple[PyTree, np.ndarray]:
        """The `[time, env]` next observations and the `[figure, time, env]` figures."""
        act, episodes = self._compiled["act"], self._episodes
        steps, figures = [], []
        for _ in range(self._update_every):
            self._drafts, actions = act(packed, self._drafts, episodes.obs, episodes.is_fresh)
            step, numbers = episodes.step(np.asarray(actions))
            steps.append(step)
            figures.append(numbers)
        info.add(steps)
        next_obs = jax.tree.map(lambda *parts: np.array(parts), *(step.obs for step in steps))
        return next_obs, np.array(figures, np.float32).swapaxes(0, 1)


def _check_size(env: HostEnv, num_seeds: int, num_envs: int) -> None:
    if env.size not in (None, num_seeds * num_envs):
        raise InputError(
            f"{num_seeds} seed(s) x num_envs={num_envs} need {num_seeds * num_envs} copies of the "
            f"environment, but it has {env.size}; for any number, pass a function that builds one, "
            "such as lambda: gymnasium.make(...)"
        )
