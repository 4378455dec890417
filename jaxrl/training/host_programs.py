"""The programs of a run whose environments are stepped in Python."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import zeros
from jaxrl.core.types import PyTree
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.episodes import Figures, HostEpisodes
from jaxrl.ops.packing import Packing
from jaxrl.ops.trees import take
from jaxrl.training.evaluation import evaluate_seeds
from jaxrl.training.host_collection import Draft, HostCollector
from jaxrl.training.host_info import InfoLog
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.outcomes import Outcomes
from jaxrl.training.programs import Droppable, Programs, Report, inspect, report, split
from jaxrl.training.seeds import over_seeds
from jaxrl.training.tally import Tally


class HostPrograms(Programs):
    """Two compiled calls take turns with the environments: `act` each step, `learn` each iteration.

    All seeds share one batch of environments, in which each has `num_envs` copies in a row.
    """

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
        collector, agent = loop.collector, self._agent
        assert isinstance(collector, HostCollector)
        # Within a chunk, the agent, the states and the tally travel packed; the drafts always do.
        run = Packing((agent, self.shapes, self.empty_tally))

        def begin(agent: Agent[Any], rest: RunState, agents: AgentState) -> Any:
            def one(state: RunState) -> tuple[RunState, Draft]:
                memory, fresh = loop.memory.cut_episodes(state.memory), state.collector.restarted()
                draft = collector.blank(agent, state.agent)
                return state.replace(collector=fresh, memory=memory), draft

            return over_seeds(one, rest.replace(agent=agents))

        def enter(agent: Agent[Any], rest: RunState, agents: AgentState, tally: Tally) -> Any:
            copies = jax.tree.map(jnp.copy, agents)
            return run.pack((agent, rest.replace(agent=copies), tally))

        def act(packed: Any, drafts: Any, obs: PyTree, is_fresh: jax.Array) -> Any:
            agent, states, _ = run.unpack(packed)

            def one(state: RunState, *rest: Any) -> Any:
                key, _ = loop.keys(state)
                return collector.act(agent, state.agent, state.collector, key, *rest)

            seen = self._by_seed((obs, is_fresh), 0)
            after, actions = over_seeds(one, states, draft.unpack(drafts), *seen)
            return draft.pack(after), jax.lax.collapse(actions, 0, 2)

        def learn(packed: Any, drafts: Any, next_obs: PyTree, figures: jax.Array) -> Any:
            agent, *carried = run.unpack(packed)

            def one(state: RunState, tally: Tally, *rest: Any) -> Any:
                collected = collector.finish(agent, state.collector, *rest)
                return loop.learn(agent, state, tally, collected)

            answers = self._by_seed(next_obs, 1), self._by_seed(figures, 2)
            return run.pack((agent, *over_seeds(one, *carried, draft.unpack(drafts), *answers)))

        def leave(packed: Any, before: AgentState) -> Any:
            _, states, tally = run.unpack(packed)
            return states, over_seeds(functools.partial(inspect, loop), before, states, tally)

        start = agent, *split(self.shapes)
        draft = Packing(jax.eval_shape(begin, *start)[1])

        def open_(*start: Any) -> Any:
            states, drafts = begin(*start)
            return states, draft.pack(drafts)

        opening = jax.jit(open_, donate_argnums=1).trace(*start)
        entering = jax.jit(enter, donate_argnums=1).trace(*start, self.empty_tally)
        packed, drafts, space = entering.out_info, opening.out_info[1], self._env.spec
        obs, next_obs = (
            jax.eval_shape(functools.partial(zeros, space.observation_space, *time, self._count))
            for time in ((), (self._update_every,))
        )
        figures = np.zeros((len(Figures._fields), self._update_every, self._count), np.float32)
        is_fresh = np.zeros(self._count, bool)
        return {
            "learn": jax.jit(learn, donate_argnums=0).trace(packed, drafts, next_obs, figures),
            "act": jax.jit(act, donate_argnums=1).trace(packed, drafts, obs, is_fresh),
            "leave": jax.jit(leave, donate_argnums=0).trace(packed, self.shapes.agent),
            "enter": entering,
            "open": opening,
        }

    def compile(self, *, with_start: bool, meanwhile: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            # Those are the small arrays, where they are packed or unpacked.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            super().compile(with_start=with_start, meanwhile=meanwhile)

    def open(self, states: RunState, stack: contextlib.ExitStack) -> RunState:
        """Starts fresh episodes, from seeds that depend on the run's and on its steps so far."""
        steps = int(take(jax.device_get(states.collector.steps), 0))
        seeds = [
            int(word >> 1)
            for seed in self._seeds.tolist()
            for word in np.random.SeedSequence([seed, steps]).generate_state(self._axes[1])
        ]
        self._episodes = HostEpisodes(stack.enter_context(self._env.open(self._count)), seeds)
        states, self._drafts = self._compiled["open"](self._agent, *split(states))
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

    def _by_seed(self, batch: PyTree, axis: int) -> PyTree:
        """Splits the axis of all copies, and brings the seeds to the front."""

        def separate(leaf: jax.Array) -> jax.Array:
            shape = (*leaf.shape[:axis], *self._axes, *leaf.shape[axis + 1 :])
            return jnp.moveaxis(leaf.reshape(shape), axis, 0)

        return jax.tree.map(separate, batch)


def _check_size(env: HostEnv, num_seeds: int, num_envs: int) -> None:
    if env.size not in (None, num_seeds * num_envs):
        raise InputError(
            f"{num_seeds} seed(s) x num_envs={num_envs} need {num_seeds * num_envs} copies of the "
            f"environment, but it has {env.size}; for any number, pass a function that builds one, "
            "such as lambda: gymnasium.make(...)"
        )
