"""The programs of a run whose environments are stepped in Python."""

import contextlib
import functools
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
from jaxrl.ops.trees import take
from jaxrl.training.evaluation import evaluate_seeds
from jaxrl.training.host_collection import Draft, HostCollector, HostCollectorState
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
        collector, shapes, agent = loop.collector, self.shapes, self._agent
        assert isinstance(collector, HostCollector)

        def by_seed(batch: PyTree, axis: int) -> PyTree:
            def separate(leaf: jax.Array) -> jax.Array:
                shape = (*leaf.shape[:axis], *self._axes, *leaf.shape[axis + 1 :])
                return jnp.moveaxis(leaf.reshape(shape), axis, 0)

            return jax.tree.map(separate, batch)

        def begin(agent: Agent[Any], rest: RunState, agents: AgentState) -> Any:
            def one(state: RunState) -> tuple[RunState, Draft]:
                fresh = HostCollectorState(
                    state.collector.steps, jnp.zeros_like(state.collector.running_return)
                )
                memory = loop.memory.cut_episodes(state.memory)
                draft = collector.blank(agent, state.agent)
                return state.replace(collector=fresh, memory=memory), draft

            return over_seeds(one, rest.replace(agent=agents))

        def act(held: list[Any], drafts: list[Any], obs: PyTree, is_fresh: jax.Array) -> Any:
            agent, states = jax.tree.unflatten(held_structure, held)

            def one(state: RunState, *rest: Any) -> Any:
                key, _ = loop.keys(state)
                return collector.act(agent, state.agent, state.collector, key, *rest)

            whole = jax.tree.unflatten(draft_structure, drafts)
            after, actions = over_seeds(one, states, whole, *by_seed((obs, is_fresh), 0))
            return jax.tree.leaves(after), jax.lax.collapse(actions, 0, 2)

        def learn(agent: Agent[Any], carried: Any, drafts: list[Any], *answers: Any) -> Any:
            def one(state: RunState, tally: Tally, *rest: Any) -> Any:
                collected = collector.finish(agent, state.collector, *rest)
                return loop.learn(agent, state, tally, collected)

            whole = jax.tree.unflatten(draft_structure, drafts)
            return over_seeds(one, *carried, whole, by_seed(answers[0], 1), by_seed(answers[1], 2))

        traced_begin = jax.jit(begin, donate_argnums=1).trace(agent, *split(shapes))
        # Flat lists, since taking pytrees apart would be most of the cost of a call to `act`.
        held, held_structure = jax.tree.flatten(_for_acting(agent, shapes))
        drafts, draft_structure = jax.tree.flatten(traced_begin.out_info[1])
        obs = jax.eval_shape(lambda: zeros(loop.env.spec.observation_space, self._count))
        next_obs = jax.eval_shape(
            lambda: zeros(loop.env.spec.observation_space, self._update_every, self._count)
        )
        figures = np.zeros((len(Figures._fields), self._update_every, self._count), np.float32)
        return {
            "learn": jax.jit(learn, donate_argnums=1).trace(
                agent, (shapes, self.empty_tally), drafts, next_obs, figures
            ),
            "act": jax.jit(act, donate_argnums=1).trace(
                held, drafts, obs, np.zeros(self._count, bool)
            ),
            "begin": traced_begin,
            "copy": jax.jit(functools.partial(jax.tree.map, jnp.copy)).trace(shapes.agent),
            "inspect": jax.jit(
                lambda *stacked: over_seeds(functools.partial(inspect, loop), *stacked)
            ).trace(shapes.agent, shapes, self.empty_tally),
        }

    def open(self, states: RunState, stack: contextlib.ExitStack) -> RunState:
        """Starts fresh episodes, from seeds that depend on the run's and on its steps so far."""
        steps = int(take(jax.device_get(states.collector.steps), 0))
        seeds = [
            int(word >> 1)
            for seed in self._seeds.tolist()
            for word in np.random.SeedSequence([seed, steps]).generate_state(self._axes[1])
        ]
        self._episodes = HostEpisodes(stack.enter_context(self._env.open(self._count)), seeds)
        states, drafts = self._compiled["begin"](self._agent, *split(states))
        self._drafts = jax.tree.leaves(drafts)
        return states

    def chunk(
        self, states: RunState, tally: Tally, iterations: int, droppable: Droppable
    ) -> tuple[RunState, Report]:
        """An iteration in which an environment fails, or a signal comes, is dropped whole."""
        before, info = states.agent, InfoLog(*self._axes)
        own = {name: tally[name] for name in self.empty_tally}
        carried = states.replace(agent=self._compiled["copy"](before)), jax.device_put(own)
        done, failure = 0, None
        while done < iterations:
            try:
                with droppable():
                    answers = self._gather(carried[0], info)
            except BaseException as error:
                failure = error
                break
            carried = self._compiled["learn"](self._agent, carried, self._drafts, *answers)
            done += 1
        found = report(self._compiled["inspect"](before, *carried), done, failure)
        of_info = info.added_to({name: tally[name] for name in tally.keys() - own.keys()})
        metrics = found.metrics | InfoLog.read(of_info)
        return carried[0], found._replace(tally=found.tally | of_info, metrics=metrics)

    def evaluate(self, agents: AgentState) -> Outcomes:
        return evaluate_seeds(
            self._agent, agents, self._seeds, env=self._eval_env, episodes=self._eval_episodes
        )

    def _gather(self, states: RunState, info: InfoLog) -> tuple[PyTree, np.ndarray]:
        """The `[time, env]` next observations and the `[figure, time, env]` figures."""
        act: Callable[..., Any] = self._compiled["act"]
        held, episodes = jax.tree.leaves(_for_acting(self._agent, states)), self._episodes
        steps, figures = [], []
        for _ in range(self._update_every):
            self._drafts, actions = act(held, self._drafts, episodes.obs, episodes.is_fresh)
            step, numbers = episodes.step(np.asarray(actions))
            steps.append(step)
            figures.append(numbers)
        info.add(steps)
        next_obs = jax.tree.map(lambda *parts: np.array(parts), *(step.obs for step in steps))
        return next_obs, np.array(figures, np.float32).swapaxes(0, 1)


def _for_acting(agent: Agent[Any], states: RunState) -> tuple[Agent[Any], RunState]:
    return agent, states.replace(memory=None)


def _check_size(env: HostEnv, num_seeds: int, num_envs: int) -> None:
    if env.size not in (None, num_seeds * num_envs):
        raise InputError(
            f"{num_seeds} seed(s) x num_envs={num_envs} need {num_seeds * num_envs} copies of the "
            f"environment, but it has {env.size}; for any number, pass a function that builds one, "
            "such as lambda: gymnasium.make(...)"
        )
