"""The algorithms by name."""

from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.agents.ddpg import DDPG
from jaxrl.agents.dqn import DQN
from jaxrl.agents.ppo import PPO
from jaxrl.agents.sac import SAC
from jaxrl.agents.td3 import TD3

ALGORITHMS: dict[str, type[Agent[Any]]] = {
    "ddpg": DDPG,
    "dqn": DQN,
    "ppo": PPO,
    "sac": SAC,
    "td3": TD3,
}


def algorithm_name(agent: Agent[Any]) -> str:
    """The agent's name on the command line, or else its class's name."""
    names = {agent_class: name for name, agent_class in ALGORITHMS.items()}
    return names.get(type(agent), type(agent).__name__)
