"""Estimates a run's memory from its traced programs, and refuses one that will not fit."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from jaxrl._platform.keys import fused, key_for
from jaxrl._platform.machine import free_memory
from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.traits import traits
from jaxrl.envs.vector import VectorEnv
from jaxrl.envs.wrappers import steps_per_action
from jaxrl.ops import replicas
from jaxrl.ops.trees import take
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.sharding import Layout

# The snapshot, and its encoding on the way to the disk.
_COPIES_IN_A_SAVE = 2
# While an agent learns: its gradients, and its last, last logged and best states.
_COPIES_OF_AN_AGENT = 4
# The rest is for XLA, and for the arrays that the estimates leave out.
_SHARE_FOR_A_WAVE = 0.7
# So many episodes are not weighed, which would trace a simulator once more in every run.
_FEW_EPISODES = 1000
_FEW_EPISODES_OF_ALL_SEEDS = 10_000
# The least that Python takes for an episode's seed and results, and for the rows that a seed logs.
_BYTES_OF_A_HOST_EPISODE = 64
_BYTES_OF_A_LOG = 20_000
# The least that a process takes once it has imported NumPy and Gymnasium.
_BYTES_OF_A_WORKER = 20_000_000
_BYTES_OF_A_KEY = 8
# The settings that size an update, as far as an agent has them.
_UPDATE_SIZES = ("batch_size", "n_step", "epochs", "update_every", "gan_batch_size", "hidden")

# XLA stores the operands and results of these. It may fuse any other array away, so those do not
# count: the estimate errs low, since a run that would fit must not be refused.
_UNFUSED = ("dot_general", "matmuls", "conv_general_dilated", "sort", "scan")
# Only the results of these primitives count.
_LOOKUPS = ("gather",)

# Gives what checkpoints will hold of a state.
SavedPart = Callable[[RunState], PyTree]


class TooLargeError(InputError):
    """A run will not fit in memory. A sweep replaces the remedy by its own."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)
        self.cause = cause


class _Need(NamedTuple):
    """The bytes that each member takes at some moment, and how to lower them."""

    what: str
    remedy: str
    on_device: int = 0
    on_host: int = 0


def check_fits(
    agent: Agent[Any],
    loop: Loop,
    layout: Layout | None = None,
    saved_part: SavedPart = lambda state: None,
    eval_episodes: int = 0,
) -> None:
    """Refuses a run that exceeds the memory of the layout's devices, at any point of its work."""
    seeds, devices = _seeds_and_devices(layout)
    with_replicas = bool(layout and layout.data_parallel)
    if isinstance(loop.env, HostEnv):
        _check_host_sizes(loop, seeds)
    # The state comes first, since it is the likelier fault and the quickest to weigh.
    state = check_state_fits(agent, loop, layout, saved_part)
    # The replay buffer's rows are indexed in 32 bits.
    read_value("replay_size", agent.as_dict().get("replay_size", 1), int, SIZE)
    work = _needs_of_work(agent, loop, state, eval_episodes, seeds, with_replicas=with_replicas)
    for need in work:
        _require(need._replace(on_device=need.on_device + tree_bytes(state)), seeds, devices)


def check_state_fits(
    agent: Agent[Any], loop: Loop, layout: Layout | None, saved_part: SavedPart
) -> RunState:
    """The part of `check_fits` that is about holding and saving the state. Returns its shapes."""
    state = _state_shapes(agent, loop)
    for need in _needs_of_state(agent, loop, state, saved_part):
        _require(need, *_seeds_and_devices(layout))
    return state


def check_episodes_fit(
    agent: Agent[Any], state: PyTree, env: AnyEnv, episodes: int, *, seeds: int | None = None
) -> None:
    """Refuses to play more episodes than fit. With `seeds`, the states are stacked."""
    episodes = read_value("episodes", episodes, int, SIZE)
    if _are_few(episodes, seeds or 1):
        return
    if seeds:
        state = jax.eval_shape(lambda states: take(states, 0), state)
    _require(_need_of_episodes(agent, state, env, episodes, "lower episodes"), seeds or 1, 1)


def check_bytes_fit(what: str, needed: int, remedy: str) -> None:
    """Refuses other work that takes so many bytes on one device."""
    _require(_Need(what, remedy, needed), 1, 1)


def members_that_fit(
    agent: Agent[Any], loop: Loop, devices: int, saved_part: SavedPart, eval_episodes: int
) -> int:
    """How many can train at once on so many devices, with room to work in. At least 1."""
    state = _state_shapes(agent, loop)
    held, saving = _needs_of_state(agent, loop, state, saved_part)
    work = _needs_of_work(agent, loop, state, eval_episodes, 1, with_replicas=False)
    on_device = held.on_device + _COPIES_OF_AN_AGENT * tree_bytes(state.agent)
    on_device += max(need.on_device for need in work)
    on_host = max(need.on_host for need in (held, saving, *work))
    pairs = _against_free(on_device, on_host, devices)
    # However many machines train a wave, one reads its checkpoint whole.
    pairs.append((tree_bytes(saved_part(state)), free_memory()))
    count = min(int(_SHARE_FOR_A_WAVE * free / each) for each, free in pairs if each)
    return max(count // devices * devices or count, 1)


def _seeds_and_devices(layout: Layout | None) -> tuple[int, int]:
    return (layout.slots, len(layout.devices)) if layout else (1, 1)


def _check_host_sizes(loop: Loop, seeds: int) -> None:
    if loop.steps_per_iteration > SIZE.high:
        raise TooLargeError(
            f"an iteration of {loop.steps_per_iteration:,} steps cannot be counted in 32 bits",
            "lower num_envs or update_every",
        )
    asked = read_value("workers", traits(loop.env).settings.get("workers", 0), int)
    workers = min(asked * jax.process_count(), seeds * loop.num_envs)
    need = _Need(f"{workers:,} workers", "lower env.workers", on_host=_BYTES_OF_A_WORKER * workers)
    _require(need, 1, 1)


def _state_shapes(agent: Agent[Any], loop: Loop) -> RunState:
    state: RunState = jax.eval_shape(loop.init, agent, jax.eval_shape(jax.random.key, 0))
    return state


def _needs_of_state(
    agent: Agent[Any], loop: Loop, state: RunState, saved_part: SavedPart
) -> tuple[_Need, _Need]:
    """For holding it, and for saving it."""
    held = tree_bytes(state)
    in_python = _BYTES_OF_A_LOG + traits(loop.env).host_bytes * loop.num_envs
    if tree_bytes(state.memory) < (held + in_python) / 2:
        what, remedy = "the run", "lower hidden, num_envs or num_seeds"
    elif loop.has_replay:
        what, remedy = "the replay buffer", "lower replay_size or num_seeds"
    else:
        what, remedy = "the rollout", "lower update_every, num_envs or num_seeds"
    saving = _Need(
        f"a checkpoint of {what}",
        f"set checkpoint_replay=false, or {remedy}",
        on_device=held,
        on_host=in_python + _COPIES_IN_A_SAVE * tree_bytes(saved_part(state)),
    )
    return _Need(what, remedy, held, in_python), saving


def _needs_of_work(
    agent: Agent[Any],
    loop: Loop,
    state: RunState,
    eval_episodes: int,
    seeds: int,
    *,
    with_replicas: bool,
) -> list[_Need]:
    """Beside the state: for acting, for an update and for an evaluation."""
    acting = _bytes_of_acting(agent, state.agent, loop.env.spec, loop.num_envs)
    updating = _bytes_of_updating(agent, loop, state, with_replicas=with_replicas)
    sizes = ", ".join(name for name in _UPDATE_SIZES if name in agent.names())
    needs = [
        _Need("a step of all environments", "lower num_envs, hidden or num_seeds", acting),
        _Need("an update", f"lower {sizes} or num_seeds", updating),
    ]
    if not _are_few(eval_episodes, seeds):
        remedy = "lower eval_episodes or num_seeds"
        needs.append(_need_of_episodes(agent, state.agent, loop.env, eval_episodes, remedy))
    if not isinstance(loop.env, HostEnv):
        # The keys of all repeats are drawn at once.
        keys = steps_per_action(loop.env) * max(loop.num_envs, eval_episodes)
        remedy = "lower env.action_repeat"
        needs.append(_Need("the repeats of an action", remedy, _BYTES_OF_A_KEY * keys))
    return needs


def _are_few(episodes: int, seeds: int) -> bool:
    return episodes <= _FEW_EPISODES and episodes * seeds <= _FEW_EPISODES_OF_ALL_SEEDS


def _need_of_episodes(
    agent: Agent[Any], state: PyTree, env: AnyEnv, episodes: int, remedy: str
) -> _Need:
    what = f"an evaluation of {episodes:,} episodes"
    if not traits(env).steps_on_devices:
        return _Need(what, remedy, on_host=_BYTES_OF_A_HOST_EPISODE * episodes)
    envs = VectorEnv(env, episodes)
    started = jax.eval_shape(lambda: envs.reset(jax.random.key(0)))
    acting = _bytes_of_acting(agent, state, env.spec, episodes)
    return _Need(what, remedy, tree_bytes(started) + acting)


def _bytes_of_acting(agent: Agent[Any], state: PyTree, spec: EnvSpec, rows: int) -> int:
    def act(agent: Agent[Any], state: PyTree) -> Any:
        carry = agent.init_carry(rows, spec)
        key = key_for(agent, fused(jax.random.key(0)))
        return agent.act(state, spec.example_obs(rows), carry, key, explore=False)

    return peak_bytes(jax.make_jaxpr(act)(agent, state).jaxpr)


def _bytes_of_updating(
    agent: Agent[Any], loop: Loop, state: RunState, *, with_replicas: bool
) -> int:
    def update(agent: Agent[Any], state: RunState) -> Any:
        shapes = loop.collector.shapes(agent, state.agent, state.collector, loop.keys(state)[0])
        collected = jax.tree.map(jnp.zeros_like, shapes)
        return loop.learn(agent, state, loop.empty_sums(agent, state), collected)

    # An agent's own update may name the axis. One replica has the sizes of all together.
    axes = [(replicas.REPLICA_AXIS, 1)] if with_replicas else []
    return peak_bytes(jax.make_jaxpr(update, axis_env=axes)(agent, state).jaxpr)


def _require(need: _Need, seeds: int, devices: int) -> None:
    for each, free in _against_free(need.on_device, need.on_host, devices):
        if seeds * each > free:
            raise TooLargeError(
                f"{need.what} will not fit in memory: {seeds * each / 1e9:,.1f} GB needed for "
                f"{seeds} seed(s), {free / 1e9:,.1f} GB free",
                need.remedy,
            )


def _against_free(on_device: int, on_host: int, devices: int) -> list[tuple[int, int]]:
    """Pairs them with the free bytes. Other devices and machines are taken to be like this one."""
    in_memory = free_memory() * jax.process_count()
    stats = jax.local_devices()[0].memory_stats()
    if not (stats and "bytes_limit" in stats):
        return [(on_device + on_host, in_memory)]
    on_devices = devices * int(stats["bytes_limit"] - stats["bytes_in_use"])
    return [(on_device, on_devices), (on_host, in_memory)]


def tree_bytes(tree: PyTree) -> int:
    """The bytes of all arrays in a tree, which may be shapes only."""
    return sum(_bytes(leaf) for leaf in jax.tree.leaves(tree))


def peak_bytes(jaxpr: Jaxpr) -> int:
    """The most bytes that are stored and still needed at any one equation."""
    stored: set[Var] = set()
    last_use: dict[Var, int] = {}
    for index, equation in enumerate(jaxpr.eqns):
        operands = [var for var in equation.invars if isinstance(var, Var)]
        last_use |= dict.fromkeys([*operands, *equation.outvars], index)
        if equation.primitive.name in _UNFUSED:
            stored.update(operands, equation.outvars)
        elif equation.primitive.name in _LOOKUPS:
            stored.update(equation.outvars)

    peak = 0
    live: dict[Var, int] = {}
    for index, equation in enumerate(jaxpr.eqns):
        inner = max(map(peak_bytes, jaxprs_in_params(equation.params)), default=0)
        results = {var: _bytes(var.aval) for var in equation.outvars if var in stored}
        peak = max(peak, sum(live.values()) + max(inner, sum(results.values())))
        live = {var: size for var, size in (live | results).items() if last_use[var] > index}
    return peak


def _bytes(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)
