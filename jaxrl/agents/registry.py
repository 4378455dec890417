"""The algorithms by name, such as `td3` or `td3+her`."""

from typing import Any

from jaxrl.agents.add_ons.base import AddOn, parts_of
from jaxrl.agents.add_ons.goal_gan import GoalGAN
from jaxrl.agents.add_ons.goal_sources import Goals
from jaxrl.agents.add_ons.her import HER
from jaxrl.agents.add_ons.icm import ICM
from jaxrl.agents.add_ons.per import PER
from jaxrl.agents.base import Agent
from jaxrl.agents.ddpg import DDPG
from jaxrl.agents.dqn import DQN
from jaxrl.agents.multi.i3q import I3Q
from jaxrl.agents.multi.maddpg import MADDPG
from jaxrl.agents.ppo import PPO
from jaxrl.agents.sac import SAC
from jaxrl.agents.td3 import TD3
from jaxrl.core.errors import refuse_unknown

ALGORITHMS: dict[str, type[Agent[Any]]] = {
    "ddpg": DDPG,
    "dqn": DQN,
    "i3q": I3Q,
    "maddpg": MADDPG,
    "ppo": PPO,
    "sac": SAC,
    "td3": TD3,
}
ADD_ONS: dict[str, type[AddOn]] = {
    add_on.name: add_on for add_on in (PER, HER, ICM, Goals, GoalGAN)
}


def make_agent(algorithm: str) -> Agent[Any]:
    """The agent of a name, with its default settings."""
    name, *add_ons = _split(algorithm)
    refuse_unknown("algorithm", [name], ALGORITHMS)
    refuse_unknown("add-on", add_ons, ADD_ONS)
    agent = ALGORITHMS[name]()
    for add_on in add_ons:
        agent = ADD_ONS[add_on].join(agent)
    return agent


def is_known(algorithm: str) -> bool:
    """Says whether a name has only parts of ours."""
    name, *add_ons = _split(algorithm)
    return name in ALGORITHMS and ADD_ONS.keys() >= set(add_ons)


def algorithm_name(agent: Agent[Any]) -> str:
    """The agent's name on the command line, with its class's name for a class of the user's."""
    names = {agent_class: name for name, agent_class in ALGORITHMS.items()}
    base, add_ons = parts_of(agent)
    return "+".join([names.get(base, base.__name__), *(add_on.name for add_on in add_ons)])


def _split(algorithm: str) -> list[str]:
    return [part.strip() for part in algorithm.lower().split("+")]
