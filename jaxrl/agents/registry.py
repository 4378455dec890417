"""The algorithms by name, such as `td3`, `td3+her` or `py:module:Name`."""

import inspect
from typing import Any

from jaxrl.agents.add_ons.base import AddOn, parts_of
from jaxrl.agents.add_ons.goal_gan import GoalGAN
from jaxrl.agents.add_ons.goal_sources import Goals
from jaxrl.agents.add_ons.her import HER
from jaxrl.agents.add_ons.icm import ICM
from jaxrl.agents.add_ons.lagrange import Lagrange
from jaxrl.agents.add_ons.levels import Levels
from jaxrl.agents.add_ons.per import PER
from jaxrl.agents.base import Agent
from jaxrl.agents.ddpg import DDPG
from jaxrl.agents.dqn import DQN
from jaxrl.agents.flashsac import FlashSAC
from jaxrl.agents.multi.i3q import I3Q
from jaxrl.agents.multi.maddpg import MADDPG
from jaxrl.agents.multi.mappo import MAPPO
from jaxrl.agents.ppo import PPO
from jaxrl.agents.pqn import PQN
from jaxrl.agents.sac import SAC
from jaxrl.agents.td3 import TD3
from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.envs import user_code

ALGORITHMS: dict[str, type[Agent[Any]]] = {
    "ddpg": DDPG,
    "dqn": DQN,
    "flashsac": FlashSAC,
    "i3q": I3Q,
    "maddpg": MADDPG,
    "mappo": MAPPO,
    "ppo": PPO,
    "pqn": PQN,
    "sac": SAC,
    "td3": TD3,
}
ADD_ONS: dict[str, type[AddOn]] = {
    add_on.name: add_on for add_on in (PER, HER, ICM, Goals, GoalGAN, Levels, Lagrange)
}


def make_agent(algorithm: str) -> Agent[Any]:
    """The agent of a name, with its default settings."""
    name, *add_ons = _split(algorithm)
    if not user_code.is_own(name):
        refuse_unknown("algorithm", [name], ALGORITHMS)
    refuse_unknown("add-on", add_ons, ADD_ONS)
    agent = _own_agent(name) if user_code.is_own(name) else ALGORITHMS[name]()
    for add_on in add_ons:
        agent = ADD_ONS[add_on].join(agent)
    return agent


def is_known(algorithm: str) -> bool:
    """Whether a name has only a built-in algorithm and built-in add-ons."""
    name, *add_ons = _split(algorithm)
    return name in ALGORITHMS and ADD_ONS.keys() >= set(add_ons)


def algorithm_name(agent: Agent[Any]) -> str:
    """The agent's name on the command line, with its class's name for a class of the user's."""
    names = {agent_class: name for name, agent_class in ALGORITHMS.items()}
    base, add_ons = parts_of(agent)
    return "+".join([names.get(base, base.__name__), *(add_on.name for add_on in add_ons)])


def stored_name(algorithm: str) -> str:
    """The one spelling of a name that a run's config has."""
    if user_code.is_own(algorithm):
        return "+".join(_split(algorithm))
    return algorithm_name(make_agent(algorithm))


def built_in_kin(agent: Agent[Any]) -> str | None:
    """The name of the algorithm of ours that an agent is or inherits from, with our add-ons."""
    base, add_ons = parts_of(agent)
    names = {agent_class: name for name, agent_class in ALGORITHMS.items()}
    kin = next((names[parent] for parent in base.__mro__ if parent in names), None)
    return kin and "+".join([kin, *(each.name for each in add_ons if each.name in ADD_ONS)])


def _own_agent(own_id: str) -> Agent[Any]:
    """From a class, an agent, or a function without arguments."""
    found = user_code.import_object(own_id)
    is_class = isinstance(found, type) and issubclass(found, Agent)
    if is_class and inspect.isabstract(found):
        raise InputError(f"{own_id} lacks {' and '.join(sorted(found.__abstractmethods__))}")
    is_function = inspect.isfunction(found) and not user_code.is_pythons(found)
    if is_function:
        parameters = inspect.signature(found).parameters.values()
        is_function = all(x.default is not x.empty or x.kind is x.VAR_KEYWORD for x in parameters)
    agent = found() if is_class or is_function else found
    if not isinstance(agent, Agent):
        raise InputError(
            f"{own_id} is no jaxrl.Agent, nor a function without arguments that builds one"
        )
    return agent


def _split(algorithm: str) -> list[str]:
    parts = [part.strip() for part in algorithm.split("+")]
    return [part if user_code.is_own(part) else part.lower() for part in parts]


def run_title(algorithm: str, env_id: str | None) -> str:
    """A run's title, such as "TD3 on Pendulum-v1"."""
    agent = type(make_agent(algorithm)).__name__ if is_known(algorithm) else algorithm
    return f"{agent} on {env_id or 'a custom environment'}"
