"""Evaluation on whole episodes of a Python environment."""

import contextlib
import functools
import itertools
import random
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import blaming_the_environment
from jaxrl.core.signals import SUCCESS
from jaxrl.core.types import Key, PyTree
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.host.base import HostEnv, HostVector, keeping_global_generators
from jaxrl.envs.host.episodes import HostEpisodes, draw_seeds
from jaxrl.envs.host.normalizers import OBSERVATIONS
from jaxrl.training import distributed
from jaxrl.training.host.collect import safe_env_action
from jaxrl.training.scores import EvalResult, penalize_dropped

_MOST_COPIES = 8
# A deterministic policy can walk into a wall for ever.
_STEPS_WITHOUT_A_LIMIT = 10_000

_Player = Callable[[PyTree], PyTree]


class _Episode(NamedTuple):
    """Plain numbers, which processes can exchange. A dropped episode's sums lack its last step."""

    total_reward: float | list[float]
    length: float
    success: float
    reward_sums: dict[str, float]
    dropped: bool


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
            seeds = _start_seeds(key, first, share)
            finished: list[_Episode] = []
            for turn, start in enumerate(range(0, share, count)):
                chosen = seeds[start : start + count]
                padded = np.resize(chosen, count).tolist()
                under_way = _start_episodes(vector, padded, env.signal_names)
                player = _make_player(agent, state, jax.random.fold_in(key, turn), count, explore)
                finished += _play_round(player, under_way, np.arange(count) < len(chosen))
            by_player.append(finished)
    by_process = distributed.gather(by_player) if in_all_processes else [by_player]
    played = [
        [_Episode(*episode) for of_process in by_process for episode in of_process[player]]
        for player in range(len(players))
    ]

    def table(read: Callable[[_Episode], Any], dtype: Any) -> np.ndarray:
        return np.array([list(map(read, of_player[:episodes])) for of_player in played], dtype)

    success = table(lambda episode: episode.success, float)
    terms = {name for of_player in played for each in of_player for name in each.reward_sums}
    reward_sums = {
        name: table(lambda episode, name=name: episode.reward_sums.get(name, 0.0), float)  # type: ignore[misc]
        for name in sorted(terms)
    }
    result = EvalResult.of(
        env.spec,
        table(lambda episode: episode.total_reward, np.float32),
        table(lambda episode: episode.length, np.int32),
        None if np.isnan(success).all() else np.nan_to_num(success),
        table(lambda episode: episode.dropped, bool),
    )
    return penalize_dropped(result._replace(reward_sums=reward_sums))


def count_copies(env: HostEnv, episodes: int) -> int:
    """How many an evaluation of so many episodes opens."""
    return env.size or min(episodes, env.eval_copies, _MOST_COPIES)


def steps_on_host(
    agent: Agent[Any], state: AgentState, env: HostEnv, key: Key, *, explore: bool
) -> list[tuple[Any, ...]]:
    """For each step of an episode, the fields of an `Episode`."""
    count = env.size or 1
    player = _make_player(agent, state, jax.random.fold_in(key, 0), count, explore)
    limit = env.spec.max_episode_steps or _STEPS_WITHOUT_A_LIMIT
    steps: list[tuple[Any, ...]] = []
    with _open_to_play(env, count) as vector:
        _freeze_statistics(vector, env, 0, count)
        under_way = _start_episodes(vector, _start_seeds(key, 0, count))
        while not under_way.ended[0] and len(steps) < limit:
            obs = under_way.obs
            action = player(obs)
            step, _ = under_way.step(action, restarts=count > 1)
            moves = obs, action, step.score, step.obs, step.terminated, step.truncated, step.info
            steps.append(jax.tree.map(lambda rows: np.array(rows[0]), moves))
    return steps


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
            _, scalars = under_way.step(player(under_way.obs), restarts=count > 1)
            total = float(scalars.total_reward[0].mean())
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


def _start_episodes(
    vector: HostVector, seeds: list[int], signal_names: Sequence[str] = ()
) -> HostEpisodes:
    """The seeds also fix the episodes of an environment that draws from the global generators."""
    np.random.seed(seeds[0])
    random.seed(seeds[0])
    return HostEpisodes(vector, seeds, signal_names)


def _play_round(player: _Player, under_way: HostEpisodes, playing: np.ndarray) -> list[_Episode]:
    """The first episode of each copy that is `playing`."""
    spec = under_way.spec
    results = {}
    has_limit = spec.max_episode_steps is not None
    before: tuple[Any, Any] = np.zeros((len(playing), *spec.reward_shape)), {}
    for time in itertools.count(1):
        step, scalars = under_way.step(player(under_way.obs), playing)
        after = scalars.total_reward, step.reward_sums
        is_cut = not has_limit and time == _STEPS_WITHOUT_A_LIMIT
        for row in np.flatnonzero(playing & (under_way.ended | is_cut)).tolist():
            is_broken = bool(under_way.is_broken[row])
            total_reward, reward_sums = before if is_broken else after
            results[row] = _Episode(
                total_reward=total_reward[row].tolist(),
                length=float(scalars.length[row]),
                success=float(step.info[SUCCESS][row]) if SUCCESS in step.info else np.nan,
                reward_sums={name: float(x[row]) for name, x in reward_sums.items()},
                dropped=is_broken,
            )
        before = after
        playing = playing & ~under_way.ended
        if is_cut or not playing.any():
            break
    if playing.any():
        warnings.warn(
            f"an evaluation episode was cut after {_STEPS_WITHOUT_A_LIMIT:,} steps; give the "
            "environment a time limit, as with env.max_episode_steps",
            stacklevel=2,
        )
    return [results[row] for row in sorted(results)]
