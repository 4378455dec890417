"""Multi-agent PPO with central critics."""

from typing import ClassVar

from jaxrl.agents.ppo import PPO


class MAPPO(PPO):
    """MAPPO, for several agents (Yu et al. 2022, arXiv:2103.01955).

    It is PPO whose critics also read the agent's one-hot identity, and the environment's world
    state or else all agents' observations. Each actor reads its own agent's observation only.
    """

    takes_fused_keys = True
    plays_several: ClassVar[bool] = True
    has_central_critic: ClassVar[bool] = True
