"""Evaluation on whole episodes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.compilation import compiled
from jaxrl._platform.keys import key_for
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.goals import read_goals
from jaxrl.core.observations import MISFIT
from jaxrl.core.protocols import Environment
from jaxrl.core.signals import SUCCESS, declared_signals, signals_in
from jaxrl.core.spec import check_compatible
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.goal_rules import check_takes_goals
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.envs.registry import EnvLike, make_env
from jaxrl.envs.vector import Episodes, VectorEnv, is_valid
from jaxrl.kernels.merging.merge import merged
from jaxrl.ops import replicas
from jaxrl.ops.branching import any_in_any_seed
from jaxrl.ops.trees import merge_leading_axes, select, take, zero_unless
from jaxrl.training.footprint import check_episodes_fit
from jaxrl.training.host.evaluate import play_on_host
from jaxrl.training.population import Population, over_seeds
from jaxrl.training.scores import EvalResult, penalize_dropped, refuse_misfits, warn_of_dropped

# Far from the indices that `split` uses, so that training never sees these initial states.
_EVALUATION_STREAM = 2**31 - 1


class Play(NamedTuple):
    """Episodes that are played side by side, each until it ends."""

    episodes: Episodes
    carry: PyTree
    time: jax.Array
    playing: jax.Array
    params: PyTree
    key: Key


def evaluate(
    agent: Agent[Any],
    state: AgentState,
    env: EnvLike,
    key: Key,
    episodes: int = 32,
    *,
    explore: bool = False,
) -> jax.Array:
    """Plays `episodes` whole episodes side by side, and returns their `[episode]` returns.

    It changes no statistic, and on a pure-JAX environment it works under `jit` and `vmap`. Actions
    are deterministic, or with `explore` drawn as in training. The return of several agents is their
    mean. An episode that gives infinity or NaN ends there, with the lower of its return so far and
    the worst whole episode's, or with NaN if none is whole. Outside `jit` and `vmap`, a warning
    counts such episodes. A randomised `env` stays randomised.
    """
    built = make_env(env)
    check_compatible(state.spec, built.spec, "the agent's networks")
    check_episodes_fit(agent, state, built, episodes)
    if not isinstance(built, HostEnv):
        result = play(agent, state, built, key, episodes, explore)
        if result.misfits is not None:
            jax.debug.callback(functools.partial(refuse_misfits, built), result.misfits)
    elif any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, key))):
        raise InputError("Python steps this environment, so evaluate it outside jit and vmap")
    else:
        result = take(play_on_host([(agent, state, key)], built, episodes, explore), 0)
    warn_of_dropped(result)
    return jnp.asarray(result.returns)


def evaluate_population(
    population: Population,
    states: AgentState,
    env: AnyEnv,
    episodes: int,
    *,
    explore: bool,
    eval_seed: int,
    copies: int,
    env_statistics: Sequence[Statistics],
) -> EvalResult:
    """The `[seed, episode]` results of stacked states, in any environment.

    A Python environment opens at most so many `copies`, whose wrappers get the `env_statistics`.
    """
    if isinstance(env, HostEnv):
        players = host_players(population, states, eval_seed)
        return play_on_host(players, env.for_evaluation(copies, env_statistics), episodes, explore)
    play_all = functools.partial(
        play_population, env=env, episodes=episodes, explore=explore, eval_seed=eval_seed
    )
    result: EvalResult = compiled(merged(play_all), population, states)(population, states)
    return result


def play_population(
    population: Population,
    states: AgentState,
    *,
    env: Environment,
    episodes: int,
    explore: bool = False,
    eval_seed: int = 0,
) -> EvalResult:
    """`evaluate_population` as a pure function, for a pure-JAX environment."""

    def play_one(member: Population, state: AgentState) -> EvalResult:
        key = evaluation_key(member.seed, eval_seed)
        return play(member.agent, state, env, key, episodes, explore, member.env_params)

    result: EvalResult = over_seeds(play_one, population, states, may_copy=True)
    return result


def host_players(
    population: Population, states: AgentState, eval_seed: int = 0
) -> list[tuple[Agent[Any], AgentState, Key]]:
    """Each member's agent, state and key, for `play_on_host`."""
    stacked = jax.device_get((population, states))
    members = (take(stacked, index) for index in range(len(population)))
    return [
        (member.agent, state, evaluation_key(int(member.seed), eval_seed))
        for member, state in members
    ]


def evaluation_key(seed: int | jax.Array, eval_seed: int | jax.Array) -> Key:
    """The key of a seed's evaluations, which fixes their initial states."""
    return jax.random.fold_in(jax.random.key(seed), np.uint32(_EVALUATION_STREAM) + eval_seed)


def play(
    agent: Agent[Any],
    state: AgentState,
    env: Environment,
    key: Key,
    episodes: int,
    explore: bool,
    env_params: PyTree = None,
    goals: jax.Array | None = None,
) -> EvalResult:
    """Plays side by side. Replicas divide the episodes, and each gets all the results."""
    episodes = read_value("episodes", episodes, int, SIZE)
    envs = VectorEnv(env, -(-episodes // replicas.count()))
    key = replicas.own(key)
    if goals is not None:
        rows = jnp.arange(envs.num_envs) + replicas.index() * envs.num_envs
        goals = goals[jnp.minimum(rows, episodes - 1)]
    start = jax.jit(functools.partial(start_play, envs=envs))
    # Also asked for its output shapes; `jit` keeps that from tracing it twice.
    step = jax.jit(functools.partial(_step, envs=envs, explore=explore))

    def advance(carried: tuple[Play, EvalResult]) -> tuple[Play, EvalResult]:
        now, result = carried
        following, so_far = step(agent, state, now)
        sums = jax.tree.map(jnp.add, result.reward_sums, so_far.reward_sums)
        return following, select(now.playing, so_far._replace(reward_sums=sums), result)

    first = start(agent, key, env_params, goals)
    nothing = jax.tree.map(jnp.zeros_like, step.eval_shape(agent, state, first)[1])
    _, of_replica = jax.lax.while_loop(
        lambda carried: any_in_any_seed(carried[0].playing), advance, (first, nothing)
    )
    return penalize_dropped(take(merge_leading_axes(replicas.stacked(of_replica)), slice(episodes)))


def start_play(
    agent: Agent[Any],
    key: Key,
    env_params: PyTree = None,
    goals: jax.Array | None = None,
    *,
    envs: VectorEnv,
) -> Play:
    """The first observations of an evaluation with this key."""
    params = envs.repeated(env_params)
    reset_key, play_key = jax.random.split(key)
    return Play(
        episodes=envs.reset(reset_key, params, goals),
        carry=agent.init_carry(envs.num_envs, envs.env.spec),
        time=jnp.zeros((), jnp.int32),
        playing=jnp.ones(envs.num_envs, bool),
        params=params,
        key=play_key,
    )


def play_step(
    agent: Agent[Any], state: AgentState, now: Play, envs: VectorEnv, explore: bool
) -> tuple[Play, PyTree, TimeStep]:
    """One step of all episodes, with its actions and its outcome."""
    act_key, step_key = jax.random.split(jax.random.fold_in(now.key, now.time))
    act_key = key_for(agent, act_key)
    action, _, carry = agent.act(state, now.episodes.obs, now.carry, act_key, explore=explore)
    episodes, outcome = envs.advance(now.episodes, action, step_key, now.params)
    is_whole = is_valid(now.episodes.obs, action, outcome)
    playing = now.playing & is_whole & ~jnp.logical_or(outcome.terminated, outcome.truncated)
    after = now._replace(episodes=episodes, carry=carry, time=now.time + 1, playing=playing)
    return after, action, outcome


def _step(
    agent: Agent[Any], state: AgentState, now: Play, *, envs: VectorEnv, explore: bool
) -> tuple[Play, EvalResult]:
    after, action, outcome = play_step(agent, state, now, envs, explore)
    episodes = after.episodes
    is_whole = is_valid(now.episodes.obs, action, outcome)
    so_far = EvalResult.of(
        envs.env.spec,
        select(is_whole, episodes.total_reward, now.episodes.total_reward),
        episodes.length,
        outcome.info.get(SUCCESS),
        dropped=~is_whole,
    )
    terms = zero_unless(is_whole, signals_in(outcome.info, declared_signals(envs.env)))
    return after, so_far._replace(misfits=outcome.info.get(MISFIT), reward_sums=terms)


def success_rates(
    agent: Agent[Any],
    state: AgentState,
    env: EnvLike,
    key: Key,
    goals: Any,
    episodes: int = 1,
    *,
    explore: bool = False,
) -> jax.Array:
    """Plays `episodes` episodes for each of `[goal, size]` goals, and returns `[goal]` rates.

    It needs a pure-JAX environment with `set_goal`, and is otherwise like `evaluate`. Where initial
    states do not vary, deterministic actions give rates of 0 and 1 only.
    """
    result = _play_goals(agent, state, env, key, goals, episodes, explore)
    warn_of_dropped(result)
    return jnp.mean(result.success, axis=-1)


def rate_seeds(
    agent: Agent[Any], env: AnyEnv, goals: Any, episodes: int, *, explore: bool
) -> Callable[[AgentState, Sequence[int], int], np.ndarray]:
    """`success_rates`, compiled once, from stacked states, their seeds and an `eval_seed`."""

    @jax.jit
    def play_all(states: AgentState, seeds: jax.Array, eval_seed: int) -> Any:
        def one(state: AgentState, seed: jax.Array) -> EvalResult:
            key = evaluation_key(seed, eval_seed)
            return _play_goals(agent, state, env, key, goals, episodes, explore)

        return over_seeds(one, states, seeds)

    def rate(states: AgentState, seeds: Sequence[int], eval_seed: int) -> np.ndarray:
        result = play_all(states, np.array(seeds, np.uint32), np.uint32(eval_seed))
        warn_of_dropped(result)
        rates: np.ndarray = np.array(result.success, np.float32).mean(axis=-1)
        return rates

    return rate


def _play_goals(
    agent: Agent[Any],
    state: AgentState,
    env: EnvLike,
    key: Key,
    goals: Any,
    episodes: int,
    explore: bool,
) -> EvalResult:
    """The `[goal, episode]` results."""
    episodes = read_value("episodes", episodes, int, SIZE)
    built = check_takes_goals(make_env(env), "success_rates")
    check_compatible(state.spec, built.spec, "the agent's networks")
    if not isinstance(goals, jax.core.Tracer):
        goals = read_goals(goals, built.spec, "success_rates")
    check_episodes_fit(agent, state, built, len(goals) * episodes)
    each = jnp.repeat(goals, episodes, axis=0)
    result = play(agent, state, built, key, len(each), explore, goals=each)
    if result.success is None:
        raise InputError(f"success_rates needs an environment that reports {SUCCESS} in its info")
    by_goal: EvalResult = jax.tree.map(lambda x: x.reshape(-1, episodes), result)
    return by_goal
