"""Collects transitions from a pure-JAX environment, and sums up their episodes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxrl._platform.keys import key_for
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.counters import Clock
from jaxrl.core.errors import InputError
from jaxrl.core.observations import MISFIT
from jaxrl.core.protocols import Environment
from jaxrl.core.signals import SUCCESS, declared_signals, signals_in
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import LEVEL, EpisodeChoice, EpisodeResult, Key, PyTree, Transition
from jaxrl.envs.checked import checked_step, example_action, time_limit
from jaxrl.envs.reset_cache import CachedStarts, ResetCache, for_run, initial_cache
from jaxrl.envs.vector import VectorEnv
from jaxrl.ops import replicas
from jaxrl.ops.trees import select, take, type_change, zero_unless
from jaxrl.training.choices import choose_episodes, chosen_params
from jaxrl.training.metrics import Count, Extreme, Mean, MetricSums, maximum
from jaxrl.training.scores import split_returns

SUCCESS_RATE = "success_rate"
# The prefix of the metric that sums a signal.
EPISODE_SUM = "episode_sum/"


class CollectorState(struct.PyTreeNode):
    """The step count, and `[env]` arrays. A Python environment has only the first two.

    With `cached_starts`, `restarts` counts each environment's episodes after its first.
    `reward_sums` has each signal's sum over the episode so far, or NaN where it is unknown.
    `params` are the environment's own, of which the episodes' `choice` may replace some.
    """

    steps: Clock
    running_return: jax.Array
    params: PyTree = None
    episodes: PyTree = None
    carry: PyTree = None
    restarts: Any = None
    cached_starts: CachedStarts | None = None
    reward_sums: dict[str, jax.Array] = struct.field(default_factory=dict)
    choice: EpisodeChoice = struct.field(default_factory=EpisodeChoice)


# The collector's next state, the `[time, env]` transitions, and their metrics.
Collected = tuple[CollectorState, Transition, MetricSums]


class Collector:
    """Steps `num_envs` copies of a pure-JAX environment, or a replica's share of them."""

    def __init__(self, env: Environment, num_envs: int) -> None:
        self._env = env
        self._num_envs = num_envs
        # It is also asked for its output shapes; `jit` keeps that from tracing it twice.
        self.collect = jax.jit(self._collect)

    def init(
        self, agent: Agent[Any], agent_state: AgentState, key: Key, env_params: PyTree = None
    ) -> CollectorState:
        """Starts the first episodes, by default with the environment's own parameters."""
        envs = self._make_envs()
        params = envs.repeated(env_params)
        choice, goals = choose_episodes(agent, agent_state, envs, replicas.own(key), None)
        state = CollectorState(
            steps=Clock.at(0),
            running_return=jnp.zeros((envs.num_envs, *envs.spec.reward_shape), jnp.float32),
            params=params,
            episodes=envs.reset(key, chosen_params(params, choice), goals),
            choice=choice,
            carry=agent.init_carry(envs.num_envs, envs.spec),
        )
        state = state.replace(reward_sums=_zero_signals(envs, state))
        # A start cannot be drawn before its parameters are chosen.
        cached_starts = None if choice.params else initial_cache(envs, params, self._num_envs)
        if cached_starts is None:
            return state
        return state.replace(
            restarts=jnp.zeros(envs.num_envs, jnp.int32), cached_starts=cached_starts
        )

    def prepare(self, state: CollectorState, run_key: Key) -> CollectorState:
        """Call it before collecting from a state that may have been changed or restored."""
        if state.cached_starts is None:
            return state
        return state.replace(
            cached_starts=for_run(state.cached_starts, self._make_envs(), run_key, state.params)
        )

    def shapes(
        self, agent: Agent[Any], agent_state: AgentState, state: CollectorState, key: Key
    ) -> Collected:
        """The shapes of what an iteration collects."""
        shapes: Collected = self.collect.eval_shape(agent, agent_state, state, key)
        return shapes

    def _make_envs(self) -> VectorEnv:
        return VectorEnv(self._env, replicas.share("num_envs", self._num_envs))

    def _short_limits(self, agent: Agent[Any], envs: VectorEnv) -> jax.Array | None:
        """The `[env]` time limits under `short_episodes`. They differ, so that phases mix."""
        if agent.short_episodes is None:
            return None
        places = np.arange(self._num_envs)
        limits = np.ceil(agent.short_episodes * (0.5 + places / self._num_envs))
        limits = np.where(places % 4, limits, np.inf).clip(max=time_limit(self._env))
        return jnp.asarray(limits, jnp.int32).reshape(-1, envs.num_envs)[replicas.index()]

    def _collect(
        self, agent: Agent[Any], agent_state: AgentState, state: CollectorState, key: Key
    ) -> Collected:
        """Steps every environment `agent.update_every` times."""
        envs = self._make_envs()
        fresh_carry = agent.init_carry(envs.num_envs, envs.spec)
        limits = self._short_limits(agent, envs)

        def step(state: CollectorState, keys: Key) -> tuple[CollectorState, Any]:
            act_key, step_key, reset_key = keys
            action, extras, carry = agent.act(
                agent_state,
                state.episodes.obs,
                state.carry,
                key_for(agent, act_key),
                step=state.steps.as_float(),
                explore=True,
            )
            params = chosen_params(state.params, state.choice)
            episodes, ended, transition, report = envs.transit(
                state.episodes, action, step_key, params, agent.reads_signals
            )
            if limits is not None:
                is_cut = transition.valid & (episodes.length >= limits)
                transition = transition._replace(truncated=transition.truncated | is_cut)
                ended |= is_cut
            signals = signals_in(report["info"], declared_signals(envs.env))
            report["reward_sums"] = jax.tree.map(jnp.add, state.reward_sums, signals)
            report["chosen"] = _logged(state.choice)

            last = zero_unless(transition.valid, _result(report, state.choice))
            choice, goals = choose_episodes(agent, agent_state, envs, reset_key, last)
            if change := type_change("choice", state.choice, choice):
                raise InputError(f"after the first episodes, choose_episodes {change}")
            if agent.chooses_episodes:
                # An episode that has given NaN has no result, and its parameters may be the cause.
                first = choose_episodes(agent, agent_state, envs, reset_key, None)
                choice, goals = select(transition.valid, (choice, goals), first)
            state = state.replace(episodes=episodes, choice=select(ended, choice, state.choice))
            state = _restart(envs, state, ended, reset_key, goals)

            running_return = agent.gamma * state.running_return + transition.reward
            success = _success(report["info"]) if agent.chooses_goals else None
            extras, running_return, success = zero_unless(
                transition.valid, (extras, running_return, success)
            )
            transition = transition._replace(
                extras=extras, running_return=running_return, success=success
            )
            state = state.replace(
                steps=state.steps.add(self._num_envs),
                carry=select(ended, fresh_carry, carry),
                running_return=zero_unless(~ended, running_return),
                reward_sums=zero_unless(~ended, report["reward_sums"]),
            )
            return state, (transition, report)

        keys = jax.vmap(step_keys, (None, 0))(key, jnp.arange(agent.update_every))
        state, (transitions, report) = jax.lax.scan(step, state, keys)
        finished = transitions.terminated | transitions.truncated
        if limits is not None:
            # Short episodes would bias the statistics, even those that end before their cut.
            finished &= (limits >= time_limit(self._env))[None]
        info = report["info"]
        misfits = info.pop(MISFIT, None)
        means = info_metrics(info, transitions.valid, finished)
        for name, totals in report["reward_sums"].items():
            means[EPISODE_SUM + name] = totals, finished & ~jnp.isnan(totals)
        for name, values in report["chosen"].items():
            means[name] = values.reshape(*finished.shape, -1).mean(-1), finished
        totals = report["episode_return"], report["episode_length"]
        sums = episode_sums(envs.spec, finished, *totals, ~transitions.valid, means)
        if misfits is not None:
            sums[MISFIT] = maximum(misfits, ~jnp.isneginf(misfits))
        return state, transitions, sums


def _zero_signals(envs: VectorEnv, state: CollectorState) -> dict[str, jax.Array]:
    """Zeros for each signal that a step reports."""

    def signals(state: PyTree, params: PyTree) -> dict[str, jax.Array]:
        state, params = take((state, params), 0)
        _, outcome = checked_step(envs.env, state, example_action(envs.spec), key, params)
        return signals_in(outcome.info, declared_signals(envs.env))

    key = jax.random.key(0)
    names = jax.eval_shape(signals, state.episodes.state, state.params)
    return dict.fromkeys(names, jnp.zeros(envs.num_envs, jnp.float32))


def _logged(choice: EpisodeChoice) -> dict[str, jax.Array]:
    logged = {f"episode_params/{name}": value for name, value in choice.params.items()}
    if isinstance(choice.carry, dict) and LEVEL in choice.carry:
        logged[f"episode_{LEVEL}"] = choice.carry[LEVEL]
    return logged


def _result(report: dict[str, Any], choice: EpisodeChoice) -> EpisodeResult:
    totals = report["episode_return"], report["episode_length"]
    return EpisodeResult(*totals, report["info"].get(SUCCESS), report["reward_sums"], choice)


def _restart(
    envs: VectorEnv, state: CollectorState, ended: jax.Array, key: Key, goals: jax.Array | None
) -> CollectorState:
    """Starts new episodes: from `key`, or else from the reset cache."""
    params = chosen_params(state.params, state.choice)
    if state.cached_starts is None:
        starts = envs.starts_from(key, params)
        return state.replace(episodes=envs.restart(state.episodes, ended, starts, params, goals))
    cached_starts, episodes = ResetCache(envs, params).restart(
        state.cached_starts, state.restarts, state.episodes, ended, params, goals
    )
    return state.replace(
        episodes=episodes, restarts=state.restarts + ended, cached_starts=cached_starts
    )


def step_keys(key: Key, time: ArrayLike) -> Key:
    """The keys for acting, stepping and resetting, at a step of the iteration that has `key`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.multiply(time, 3) + jnp.arange(3))


def episode_sums(
    spec: EnvSpec,
    finished: jax.Array,
    returns: jax.Array,
    lengths: jax.Array,
    dropped: jax.Array,
    further_means: Mapping[str, tuple[Any, Any]],
) -> MetricSums:
    """From `[time, env]` arrays, of which `returns` and `lengths` count where an episode ended."""
    returns, by_agent = split_returns(spec, returns)
    means = {f"episode_return/{agent}": (x, finished) for agent, x in by_agent.items()}
    means |= {"episode_return": (returns, finished), "episode_length": (lengths, finished)}
    # Counts and extremes come from the same few kernels as the means.
    means |= {**further_means, "dropped_transitions": (returns, dropped)}
    sums: MetricSums = Mean.of_each(means)
    episodes = sums["episode_return"].count
    lowest, highest = Extreme.of_both(returns, finished, episodes > 0)
    return sums | {
        "episodes": Count(episodes),
        "episode_return_min": lowest,
        "episode_return_max": highest,
        "dropped_transitions": Count(sums["dropped_transitions"].count),
    }


def info_metrics(info: dict[str, Any], valid: Any, finished: Any) -> dict[str, tuple[Any, Any]]:
    """For each metric that comes of `info`: its values, and where they count towards its mean."""
    metrics = {SUCCESS_RATE: (info[SUCCESS], finished)} if SUCCESS in info else {}
    for name in info.keys() - {SUCCESS}:
        metrics[f"info/{name}"] = info[name], valid
        metrics[f"final_info/{name}"] = info[name], finished
    return dict(sorted(metrics.items()))


def _success(info: dict[str, Any]) -> jax.Array:
    if SUCCESS not in info:
        raise InputError(f"to be given goals, an environment must report {SUCCESS} in its info")
    return jnp.greater(info[SUCCESS], 0)
