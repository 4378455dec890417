"""Evaluation on whole episodes of a Python environment."""

import contextlib
import functools
import itertools
import math
import random
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import SUCCESS, Key, PyTree
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.host.base import (
    HostEnv,
    HostVector,
    blaming_the_environment,
    keeping_global_generators,
)
from jaxrl.envs.host.episodes import HostEpisodes, draw_seeds
from jaxrl.envs.host.normalizers import OBSERVATIONS
from jaxrl.training import distributed
from jaxrl.training.host.collect import safe_env_action
from jaxrl.training.scores import ATTEMPTS, EvalResult

_MOST_COPIES = 8
# The attempts that were dropped, the length and the success.
_ROWS_BEFORE_RETURNS = 3
# A deterministic policy can walk into a wall for ever.
_STEPS_WITHOUT_A_LIMIT = 10_000

_Player = Callable[[PyTree], PyTree]


def play_on_host(
    players: Sequence[tuple[Agent[Any], AgentState, Key]],
    env: HostEnv,
    episodes: int,
    explore: bool,
    *,
    in_all_processes: bool = False,
) -> EvalResult:
    """`[player, episode]` results. Each copy plays one a round, so short ones are not favoured."""
    episodes = read_value("episodes", episodes, int, SIZE)
    share = -(-episodes // jax.process_count()) if in_all_processes else episodes
    first = share * jax.process_index() if in_all_processes else 0
    count = count_copies(env, share)
    by_player = []
    with _open_to_play(env, count) as vector:
        for index, (agent, state, key) in enumerate(players):
            _freeze_statistics(vector, env, index, count)
            make_player = functools.partial(
                _make_player, agent, state, count=count, explore=explore
            )
            by_player.append(_play_episodes(make_player, key, vector, count, first, share))
    results = np.stack(by_player, axis=1)
    if in_all_processes:
        results = np.concatenate(distributed.gather(results.tolist()), axis=-1)
    dropped, lengths, success, *returns = results[..., :episodes]
    totals = np.stack(returns, axis=-1).reshape(*lengths.shape, *env.spec.reward_shape)
    return EvalResult.of(
        env.spec,
        totals.astype(np.float32),
        lengths.astype(np.int32),
        None if np.isnan(success).all() else np.nan_to_num(success),
        dropped.astype(np.int32),
    )


def count_copies(env: HostEnv, episodes: int) -> int:
    """How many an evaluation of so many episodes opens."""
    return env.size or min(episodes, env.eval_copies, _MOST_COPIES)


def film_on_host(
    agent: Agent[Any],
    state: AgentState,
    env: HostEnv,
    key: Key,
    *,
    explore: bool,
    limit: int,
    stride: int,
) -> Generator[tuple[np.ndarray, int, float], None, None]:
    """Every `stride`-th picture of an episode and its last, with the steps and return so far."""
    count = env.size or 1
    player = _make_player(agent, state, jax.random.fold_in(key, 0), count, explore)
    with _open_to_play(env, count, to_render=True) as vector:
        _freeze_statistics(vector, env, 0, count)
        under_way = _start_episodes(vector, _start_seeds(key, 0, count))
        total = 0.0
        is_last = False
        for time in itertools.count():
            if is_last or time % stride == 0:
                with blaming_the_environment():
                    picture = vector.render()
                yield picture, time, total
            if is_last:
                return
            _, figures = under_way.step(player(under_way.obs), restarts=count > 1)
            total = float(figures.total_reward[0].mean())
            is_last = under_way.ended[0] or time + 1 == limit


@contextlib.contextmanager
def _open_to_play(env: HostEnv, count: int, *, to_render: bool = False) -> Iterator[HostVector]:
    """Leaves no trace in what training uses: the global generators, and the user's own object."""
    with keeping_global_generators(), env.open(count, to_render=to_render) as vector:
        before = vector.statistics() if env.is_borrowed and env.normalizers else None
        try:
            yield vector
        finally:
            if before:
                with blaming_the_environment():
                    vector.use_statistics(before, frozen=False)


def _freeze_statistics(vector: HostVector, env: HostEnv, player: int, count: int) -> None:
    if env.eval_statistics:
        with blaming_the_environment():
            vector.use_statistics([env.eval_statistics[player]] * count, frozen=True)
    elif OBSERVATIONS in env.normalizers and not env.is_borrowed:
        warnings.warn(
            "NormalizeObservation starts from empty statistics, since those of training are not "
            "known here",
            stacklevel=2,
        )


def _make_player(
    agent: Agent[Any], state: AgentState, key: Key, count: int, explore: bool
) -> _Player:
    """Maps the observations of `count` copies to their actions, and keeps their carry."""
    held, structure = jax.tree.flatten(jax.device_put((agent, state, key)))
    carried = agent.init_carry(count, state.spec), np.int32(0)

    def act(obs: PyTree) -> PyTree:
        nonlocal carried
        actions, carried = _act(structure, explore, held, carried, obs)
        return jax.tree.map(np.asarray, actions)

    return act


@functools.partial(jax.jit, static_argnums=(0, 1))
def _act(structure: Any, explore: bool, held: list[Any], carried: Any, obs: PyTree) -> Any:
    (agent, state, key), (carry, time) = jax.tree.unflatten(structure, held), carried
    action, _, carry = agent.act(state, obs, carry, jax.random.fold_in(key, time), explore=explore)
    return safe_env_action(state.spec, action), (carry, time + 1)


def _start_seeds(key: Key, first: int, count: int) -> list[int]:
    return draw_seeds(np.asarray(jax.random.key_data(key)).tolist(), first + count)[first:]


def _start_episodes(vector: HostVector, seeds: list[int]) -> HostEpisodes:
    """The seeds also fix the episodes of an environment that draws from the global generators."""
    np.random.seed(seeds[0])
    random.seed(seeds[0])
    return HostEpisodes(vector, seeds)


def _play_episodes(
    make_player: Callable[[Key], _Player],
    key: Key,
    vector: HostVector,
    count: int,
    first: int,
    episodes: int,
) -> np.ndarray:
    """Rows of the dropped attempts, and of what `_play_round` gives, with a column per episode."""
    rows = _ROWS_BEFORE_RETURNS + math.prod(vector.spec.reward_shape)
    results = np.zeros((rows, episodes))
    for attempt in range(ATTEMPTS):
        pending = np.flatnonzero(results[0] == attempt)
        if not pending.size:
            break
        seeds = np.array(_start_seeds(key, first, episodes))
        for turn, start in enumerate(range(0, len(pending), count)):
            chosen = pending[start : start + count]
            under_way = _start_episodes(vector, seeds[np.resize(chosen, count)].tolist())
            player = make_player(jax.random.fold_in(key, turn))
            played = _play_round(player, under_way, np.arange(count) < len(chosen), vector.spec)
            results[1:, chosen] = played[:, : len(chosen)]
            results[0, chosen] += np.isnan(results[-1, chosen])
        key = jax.random.split(key)[1]
    return results


def _play_round(
    player: _Player, under_way: HostEpisodes, playing: np.ndarray, spec: EnvSpec
) -> np.ndarray:
    """Rows of the length, the success and each agent's return in each copy's first episode."""
    results = np.array(np.nan)
    has_limit = spec.max_episode_steps is not None
    for _ in itertools.count() if has_limit else range(_STEPS_WITHOUT_A_LIMIT):
        step, figures = under_way.step(player(under_way.obs), playing)
        returns = np.where(under_way.is_broken, np.nan, np.atleast_2d(figures.total_reward.T))
        now = np.broadcast_arrays(figures.length, step.info.get(SUCCESS, np.nan), *returns)
        results, playing = np.where(playing, now, results), playing & ~under_way.ended
        if not playing.any():
            return results
    warnings.warn(
        f"an evaluation episode was cut after {_STEPS_WITHOUT_A_LIMIT:,} steps; give the "
        "environment a time limit, as with env.max_episode_steps",
        stacklevel=2,
    )
    return results
