"""What a new run takes over at step 0: another run's networks, and a file of transitions."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._platform.files import read_json
from jaxrl.agents.base import Agent
from jaxrl.agents.registry import make_agent, stored_name
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.spec import check_compatible
from jaxrl.core.values import read_value
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.memory.replay import ReplayState
from jaxrl.ops.trees import named_leaves, replace_leaves, take
from jaxrl.runs.config.settings import Config, GivenNetworks
from jaxrl.runs.config.stored import encode_config, encode_value, has_objects
from jaxrl.runs.policy import check_normalizers
from jaxrl.runs.progress import Progress
from jaxrl.runs.run import Run, networks_of
from jaxrl.runs.storage.checkpoint import AGENT, Checkpoint, read_newest
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.held import HeldCheckpoint
from jaxrl.runs.storage.replay_file import read_replay_file
from jaxrl.training.loop import RunState
from jaxrl.training.trainer import Trainer


def with_given_networks(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with only the networks of an `init_from` that is a run or a state."""
    given = settings.get("init_from")
    name = type(given).__name__
    state = given.agent if isinstance(given, RunState) else given
    if isinstance(given, Run):
        return settings | {"init_from": networks_of(given)}
    if isinstance(state, AgentState):
        return settings | {"init_from": GivenNetworks(name, None, jax.device_get(state.learned()))}
    return settings


def inherited_settings(algorithm: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that `init_from` implies: those of its networks, and acting with them."""
    source = read_value("init_from", settings.get("init_from"), str | GivenNetworks | None)
    if source is None:
        return {}
    agent = make_agent(algorithm)
    stored = _stored_config(source, stored_name(algorithm), agent)
    if stored is None:
        return {"random_warmup": False} if "random_warmup" in agent.names() else {}
    names = *agent.network_settings, "env.history"
    inherited = {name: stored[name] for name in names if not has_objects(stored.get(name, {}))}
    return inherited | ({"random_warmup": False} if "random_warmup" in stored else {})


def plan_warm_start(
    config: Config, trainer: Trainer, first_seed: int
) -> tuple[Callable[[RunState], RunState], list[Statistics]]:
    """Reads and checks `init_from` and `replay_from`.

    Returns a function that puts both into fresh run states, which it donates, and the statistics
    that the environment's wrappers start with.
    """
    settings = config.run
    networks: dict[str, np.ndarray] = {}
    env_statistics: list[Statistics] = []
    transitions = None
    if settings.init_from:
        places = np.asarray(trainer.population.seed) - first_seed
        networks, env_statistics = _read_networks(settings.init_from, config, trainer, places)
    if settings.replay_from:
        memory = trainer.shapes.memory
        if not isinstance(memory, ReplayState):
            raise InputError(f"{type(config.agent).__name__} has no replay buffer for replay_from")
        if memory.storage.signals:
            raise InputError("the agent reads signals, which the file of replay_from lacks")
        length, num_envs = memory.storage.valid.shape[1:]
        path = Path(settings.replay_from)
        transitions = read_replay_file(path, trainer.loop.env.spec, length, num_envs)

    def apply(states: RunState) -> RunState:
        states = states.replace(agent=replace_leaves(states.agent, trainer.layout.put(networks)))
        return states if transitions is None else trainer.absorb(states, transitions)

    return apply, env_statistics


def _name(source: str | GivenNetworks) -> str:
    return f"the {source.given_name} given" if isinstance(source, GivenNetworks) else source


def _stored_config(
    source: str | GivenNetworks, algorithm: str, agent: Agent[Any]
) -> dict[str, Any] | None:
    """The source's config. A state has none."""
    if isinstance(source, str):
        folder = RunFolder(source)
        folder.read_manifest()
        stored = read_json(folder.config)
    elif source.stored is None:
        return None
    else:
        stored = source.stored
    if (found := stored.get("algorithm")) != algorithm:
        raise InputError(
            f"init_from needs a run of {algorithm}, but {_name(source)} is one of {found}"
        )
    # A setting that is newer than the source has its default there.
    return {field.name: encode_value(field.default) for field in dataclasses.fields(agent)} | stored


def _read_networks(
    source: str | GivenNetworks, config: Config, trainer: Trainer, places: np.ndarray
) -> tuple[dict[str, np.ndarray], list[Statistics]]:
    """Arrays by path in the agent's state, and the statistics of the environment's wrappers.

    The source's seeds are dealt out in turn to the `places`.
    """
    stored = _stored_config(source, config.algorithm, config.agent)
    current = encode_config(config)
    owner = f"the networks in {_name(source)}"
    for name in config.agent.network_settings:
        if stored and stored.get(name) != current[name]:
            raise InputError(f"{owner} need {name}={stored.get(name)}, not {current[name]}")
    learned = named_leaves(trainer.shapes.agent.learned())

    def read(checkpoint: Checkpoint) -> tuple[dict[str, np.ndarray], list[Statistics]]:
        wanted = {
            name: leaf
            for name, leaf in learned.items()
            if not checkpoint.predates(f"{AGENT}.{name}")
        }
        for name, leaf in wanted.items():
            found = checkpoint.shapes.get(f"{AGENT}.{name}")
            if found is None or found[1:] != leaf.shape[1:]:
                raise InputError(
                    f"{owner} have no {name} of shape {leaf.shape[1:]}; "
                    "use the modules that they were trained with"
                )
        arrays = checkpoint.read(f"{AGENT}.{name}" for name in wanted)
        turns = places % len(checkpoint.progress.best_steps)
        networks = {
            name: arrays[f"{AGENT}.{name}"][turns].astype(leaf.dtype)
            for name, leaf in wanted.items()
        }
        statistics = checkpoint.progress.env_statistics
        check_normalizers(statistics, trainer.loop.env, owner)
        return networks, [statistics[turn] for turn in turns] if statistics else []

    if isinstance(source, str):
        check_compatible(RunFolder(source).read_spec(), trainer.loop.env.spec, owner)
        return read_newest(RunFolder(source), read)
    if source.state is None:
        raise InputError("the run has no checkpoint, and began from networks in memory; train anew")
    check_compatible(source.state.spec, trainer.loop.env.spec, owner)
    return read(_as_checkpoint(source, learned, owner))


def _as_checkpoint(source: GivenNetworks, wanted: dict[str, Any], owner: str) -> Checkpoint:
    """The networks with the axis `[seed]`, which the state of one agent lacks."""
    arrays = named_leaves(source.state)
    # Without its normaliser, say, a policy would act on other inputs than it has learned on.
    if unused := arrays.keys() - wanted.keys():
        raise InputError(
            f"{owner} have {min(unused)}, which this agent lacks; "
            "use the settings that they were trained with"
        )
    if any(np.ndim(array) < wanted[name].ndim for name, array in arrays.items()):
        arrays = take(arrays, None)
    progress = Progress.at_start(min(map(len, arrays.values()), default=1))
    progress.env_statistics = list(source.env_statistics)
    return HeldCheckpoint({AGENT: arrays}, progress)
