"""The algorithms by name."""

from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.agents.ddpg import DDPG
from jaxrl.agents.ppo import PPO
from jaxrl.agents.td3 import TD3

ALGORITHMS: dict[str, type[Agent[Any]]] = {"ddpg": DDPG, "ppo": PPO, "td3": TD3}
