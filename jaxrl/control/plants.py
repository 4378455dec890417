"""The plants under this package's name. They live among the environments, which they are."""

from jaxrl.envs.plants.built_in import make_plant
from jaxrl.envs.plants.plant import Plant, Reward

__all__ = ["Plant", "Reward", "make_plant"]
