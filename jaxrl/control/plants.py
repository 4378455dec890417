"""Re-exports the plants, which are defined with the environments."""

from jaxrl.envs.tasks.plants.built_in import make_plant
from jaxrl.envs.tasks.plants.plant import Plant, Reward

__all__ = ["Plant", "Reward", "make_plant"]
