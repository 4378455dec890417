"""Evaluation on whole episodes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.observations import MISFIT
from jaxrl.core.protocols import Environment
from jaxrl.core.spec import check_compatible
from jaxrl.core.types import SUCCESS, Key, PyTree
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.registry import AnyEnv, EnvLike, make_env
from jaxrl.envs.vector import CompiledVector, Episodes, is_sound
from jaxrl.ops import replicas
from jaxrl.ops.branching import any_in_any_seed
from jaxrl.ops.trees import merge_leading_axes, select, take
from jaxrl.training.footprint import check_episodes_fit
from jaxrl.training.host.evaluation import play_on_host
from jaxrl.training.members import Members
from jaxrl.training.outcomes import ATTEMPTS, Outcomes, refuse_misfits
from jaxrl.training.seeds import over_seeds

# Far from the indices that `split` uses, so that training never sees these starts.
_EVALUATION_STREAM = 2**31 - 1
_RETRY_STREAM = 2**30


class _Play(NamedTuple):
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
    are noise-free, or with `explore` drawn as in training. The return of several agents is their
    mean. An episode that gives infinity or NaN is played again from another initial state; if that
    happens five times, its return is NaN.
    """
    built = make_env(env)
    check_compatible(state.spec, built.spec, "the agent's networks")
    check_episodes_fit(agent, state, built, episodes)
    if not isinstance(built, HostEnv):
        outcomes = play(agent, state, built, key, episodes, explore)
        if outcomes.misfits is not None:
            jax.debug.callback(functools.partial(refuse_misfits, built.spec), outcomes.misfits)
        return jnp.asarray(outcomes.returns)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, key))):
        raise InputError("Python steps this environment, so evaluate it outside jit and vmap")
    return jnp.asarray(play_on_host([(agent, state, key)], built, episodes, explore).returns[0])


def evaluate_seeds(
    members: Members,
    states: AgentState,
    *,
    env: AnyEnv,
    episodes: int,
    explore: bool = False,
    eval_seed: int = 0,
    in_all_processes: bool = False,
) -> Outcomes:
    """The `[seed, episode]` outcomes of stacked states. The seeds and `eval_seed` fix the starts.

    With `in_all_processes`, the processes divide the episodes of a host environment among them.
    """
    if isinstance(env, HostEnv):
        stacked = jax.device_get((members, states))
        players = [
            (member.agent, state, evaluation_key(int(member.seed), eval_seed))
            for member, state in (take(stacked, index) for index in range(len(members)))
        ]
        return play_on_host(players, env, episodes, explore, in_all_processes=in_all_processes)

    def evaluate_one(member: Members, state: AgentState) -> Outcomes:
        key = evaluation_key(member.seed, eval_seed)
        return play(member.agent, state, env, key, episodes, explore, member.env_params)

    outcomes: Outcomes = over_seeds(evaluate_one, members, states, may_copy=True)
    return outcomes


def evaluation_key(seed: int | jax.Array, eval_seed: int | jax.Array) -> Key:
    """The key of a seed's evaluations."""
    return jax.random.fold_in(jax.random.key(seed), np.uint32(_EVALUATION_STREAM) + eval_seed)


def record_episode(
    agent: Agent[Any], state: AgentState, env: Environment, key: Key, *, explore: bool, limit: int
) -> tuple[list[PyTree], float]:
    """The environment's states in one episode, for at most `limit` steps, and the return."""
    envs = CompiledVector(env, 1)
    step = jax.jit(functools.partial(_step, agent, envs=envs, explore=explore))
    now = jax.jit(lambda: _start(agent, key, envs=envs))()
    states = [take(jax.device_get(now.episodes.state), 0)]
    while now.playing.item() and len(states) <= limit:
        now, _ = step(state, now)
        states.append(take(jax.device_get(now.episodes.state), 0))
    return states, now.episodes.total_reward.mean().item()


def play(
    agent: Agent[Any],
    state: AgentState,
    env: Environment,
    key: Key,
    episodes: int,
    explore: bool,
    env_params: PyTree = None,
    goals: jax.Array | None = None,
) -> Outcomes:
    """Plays side by side. Replicas divide the episodes, and each gets all the outcomes."""
    episodes = read_value("episodes", episodes, int, SIZE)
    envs = CompiledVector(env, -(-episodes // replicas.count()))
    key = replicas.own(key)
    if goals is not None:
        rows = jnp.arange(envs.num_envs) + replicas.index() * envs.num_envs
        goals = goals[jnp.minimum(rows, episodes - 1)]
    # Also asked for their output shapes; `jit` keeps that from tracing them twice.
    start = jax.jit(functools.partial(_start, envs=envs))
    step = jax.jit(functools.partial(_step, envs=envs, explore=explore))

    def advance(carried: tuple[_Play, Outcomes]) -> tuple[_Play, Outcomes]:
        now, outcomes = carried
        following, so_far = step(agent, state, now)
        so_far = so_far._replace(dropped=outcomes.dropped + so_far.dropped)
        return following, select(now.playing, so_far, outcomes)

    def attempt(carried: tuple[jax.Array, Outcomes]) -> tuple[jax.Array, Outcomes]:
        """Plays the episodes that were dropped every time so far."""
        number, outcomes = carried
        own_key = jax.lax.select(number == 0, key, jax.random.fold_in(key, _RETRY_STREAM + number))
        now = start(agent, own_key, env_params, goals)._replace(playing=outcomes.dropped == number)
        _, outcomes = jax.lax.while_loop(
            lambda carried: any_in_any_seed(carried[0].playing), advance, (now, outcomes)
        )
        return number + 1, outcomes

    def is_unfinished(carried: tuple[jax.Array, Outcomes]) -> jax.Array:
        number, outcomes = carried
        return jnp.logical_and(number < ATTEMPTS, any_in_any_seed(outcomes.dropped == number))

    _, like = step.eval_shape(agent, state, start.eval_shape(agent, key, env_params, goals))
    nothing = jax.tree.map(jnp.zeros_like, like)
    _, own = jax.lax.while_loop(is_unfinished, attempt, (jnp.zeros((), jnp.int32), nothing))
    outcomes: Outcomes = take(merge_leading_axes(replicas.stacked(own)), slice(episodes))
    return outcomes


def _start(
    agent: Agent[Any],
    key: Key,
    env_params: PyTree = None,
    goals: jax.Array | None = None,
    *,
    envs: CompiledVector,
) -> _Play:
    params = envs.repeated(env_params)
    reset_key, play_key = jax.random.split(key)
    return _Play(
        episodes=envs.reset(reset_key, params, goals),
        carry=agent.init_carry(envs.num_envs, envs.env.spec),
        time=jnp.zeros((), jnp.int32),
        playing=jnp.ones(envs.num_envs, bool),
        params=params,
        key=play_key,
    )


def _step(
    agent: Agent[Any], state: AgentState, now: _Play, *, envs: CompiledVector, explore: bool
) -> tuple[_Play, Outcomes]:
    act_key, step_key = jax.random.split(jax.random.fold_in(now.key, now.time))
    action, _, carry = agent.act(state, now.episodes.obs, now.carry, act_key, explore=explore)
    episodes, outcome = envs.step(now.episodes, action, step_key, now.params)
    is_whole = is_sound(now.episodes.obs, action, outcome)
    playing = now.playing & is_whole & ~jnp.logical_or(outcome.terminated, outcome.truncated)
    so_far = Outcomes.of(
        envs.env.spec,
        select(is_whole, episodes.total_reward, jnp.full_like(episodes.total_reward, jnp.nan)),
        episodes.length,
        outcome.info.get(SUCCESS),
        dropped=(~is_whole & jnp.isneginf(outcome.info.get(MISFIT, -jnp.inf))).astype(jnp.int32),
    )._replace(misfits=outcome.info.get(MISFIT))
    return now._replace(episodes=episodes, carry=carry, time=now.time + 1, playing=playing), so_far
