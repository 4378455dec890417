"""Evaluation on whole episodes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.protocols import Environment
from jaxrl.core.types import SUCCESS, Key, PyTree
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.registry import make_env
from jaxrl.envs.vector import Episodes, VectorEnv, any_in_any_seed
from jaxrl.ops.trees import select, take
from jaxrl.training.seeds import over_seeds

# Far from the indices that `split` uses, so that training never sees these starts.
_EVALUATION_STREAM = 2**31 - 1


class Outcomes(NamedTuple):
    """How episodes went, along the axis `[episode]`. `success` is `None` if none is reported."""

    returns: jax.Array
    lengths: jax.Array
    success: jax.Array | None


class _Play(NamedTuple):
    episodes: Episodes
    carry: PyTree
    time: jax.Array
    playing: jax.Array


def evaluate(
    agent: Agent[Any],
    state: AgentState,
    env: Environment | str,
    key: Key,
    episodes: int = 32,
    *,
    sample: bool = False,
) -> jax.Array:
    """Plays `episodes` whole episodes side by side, and returns their `[episode]` returns.

    It is pure, so it works under `jit` and `vmap`, and it changes no statistic. Actions are
    noise-free, or with `sample` drawn as in training.
    """
    return _play(agent, state, make_env(env), key, episodes, sample).returns


def evaluate_seeds(
    agent: Agent[Any],
    states: AgentState,
    seeds: jax.Array,
    *,
    env: Environment,
    episodes: int,
    sample: bool = False,
    eval_seed: int = 0,
) -> Outcomes:
    """The `[seed, episode]` outcomes of stacked states. `seeds` and `eval_seed` fix the starts."""

    def evaluate_one(state: AgentState, seed: jax.Array) -> Outcomes:
        return _play(agent, state, env, evaluation_key(seed, eval_seed), episodes, sample)

    outcomes: Outcomes = over_seeds(evaluate_one, states, seeds)
    return outcomes


def evaluation_key(seed: int | jax.Array, eval_seed: int) -> Key:
    """The key of a seed's evaluations."""
    return jax.random.fold_in(jax.random.key(seed), _EVALUATION_STREAM + eval_seed)


def record_episode(
    agent: Agent[Any], state: AgentState, env: Environment, key: Key, *, sample: bool, limit: int
) -> tuple[list[PyTree], float]:
    """The environment's states in one episode, for at most `limit` steps, and the return."""
    envs = VectorEnv(env, 1)
    step = jax.jit(functools.partial(_step, agent, envs=envs, key=key, sample=sample))
    now = jax.jit(lambda: _start(agent, envs, key))()
    states = [take(jax.device_get(now.episodes.state), 0)]
    while now.playing.item() and len(states) <= limit:
        now, _ = step(state, now)
        states.append(take(jax.device_get(now.episodes.state), 0))
    return states, now.episodes.total_reward.item()


def _play(
    agent: Agent[Any], state: AgentState, env: Environment, key: Key, episodes: int, sample: bool
) -> Outcomes:
    envs = VectorEnv(env, read_value("episodes", episodes, int, SIZE))
    # Also asked for its output shapes; `jit` keeps that from tracing it twice.
    step = jax.jit(functools.partial(_step, envs=envs, key=key, sample=sample))

    def advance(carried: tuple[_Play, Outcomes]) -> tuple[_Play, Outcomes]:
        now, outcomes = carried
        following, so_far = step(agent, state, now)
        return following, select(now.playing, so_far, outcomes)

    start = _start(agent, envs, key)
    nothing = jax.tree.map(jnp.zeros_like, step.eval_shape(agent, state, start)[1])
    outcomes: Outcomes = jax.lax.while_loop(
        lambda carried: any_in_any_seed(carried[0].playing), advance, (start, nothing)
    )[1]
    return outcomes


def _start(agent: Agent[Any], envs: VectorEnv, key: Key) -> _Play:
    return _Play(
        episodes=envs.reset(jax.random.split(key)[0], envs.default_params()),
        carry=agent.init_carry(envs.num_envs, envs.env.spec),
        time=jnp.zeros((), jnp.int32),
        playing=jnp.ones(envs.num_envs, bool),
    )


def _step(
    agent: Agent[Any], state: AgentState, now: _Play, *, envs: VectorEnv, key: Key, sample: bool
) -> tuple[_Play, Outcomes]:
    act_key, step_key = jax.random.split(jax.random.fold_in(jax.random.split(key)[1], now.time))
    action, _, carry = agent.act(state, now.episodes.obs, now.carry, act_key, explore=sample)
    episodes, outcome = envs.step(now.episodes, action, step_key, envs.default_params())
    playing = now.playing & ~jnp.logical_or(outcome.terminated, outcome.truncated)
    so_far = Outcomes(episodes.total_reward, episodes.length, outcome.info.get(SUCCESS))
    return _Play(episodes, carry, now.time + 1, playing), so_far
