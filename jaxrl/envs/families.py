"""The families of environments, by the prefixes of their IDs."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from jaxrl.core.errors import unknown_name
from jaxrl.core.protocols import Environment
from jaxrl.envs import user_code
from jaxrl.envs.adapters import (
    atari,
    brax,
    brax_family,
    gym,
    gymnax,
    pettingzoo,
    playground,
    playground_family,
)
from jaxrl.envs.history import HostHistory
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.parallel import ParallelEnvs
from jaxrl.envs.tasks.base import BuiltIn
from jaxrl.envs.tasks.bit_flip import BitFlip
from jaxrl.envs.tasks.classic import CartPole, MountainCarContinuous, Pendulum
from jaxrl.envs.tasks.driving.task import Driving
from jaxrl.envs.tasks.matrix_games import (
    Coordination,
    MatchingPennies,
    MatrixGame,
    PrisonersDilemma,
)
from jaxrl.envs.tasks.particles.tasks import SpeakerListener, Spread, Tag
from jaxrl.envs.tasks.plants.built_in import PLANTS, make_plant
from jaxrl.envs.tasks.plants.plant import Reward
from jaxrl.envs.tasks.points import PointReach, PointUMaze, PointWindingMaze
from jaxrl.envs.wrappers import unwrapped

AnyEnv = Environment | HostEnv

BUILT_INS: dict[str, type[BuiltIn]] = {
    "BitFlip-v0": BitFlip,
    "CartPole-v1": CartPole,
    "Driving-v0": Driving,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
    "PointReach-v0": PointReach,
    "PointUMaze-v0": PointUMaze,
    "PointWindingMaze-v0": PointWindingMaze,
    "SpeakerListener-v0": SpeakerListener,
    "Spread-v0": Spread,
    "Tag-v0": Tag,
    "Coordination-v0": Coordination,
    "MatchingPennies-v0": MatchingPennies,
    "MatrixGame-v0": MatrixGame,
    "PrisonersDilemma-v0": PrisonersDilemma,
}
# By the class that adapts an environment, the family whose presets suit it.
_PREFIXES = {
    brax.BraxEnv: "brax",
    playground.PlaygroundEnv: "playground",
    gymnax.GymnaxEnv: "gymnax",
    ParallelEnvs: "pettingzoo",
}


class Family(NamedTuple):
    """The environments behind one prefix. The functions take a name without it."""

    names: Callable[[], list[str]]
    settings: Callable[[str], list[str]]
    make: Callable[[str, dict[str, Any]], AnyEnv]
    is_compiled: bool = True


FAMILIES = {
    "": Family(
        lambda: list(BUILT_INS),
        lambda name: BUILT_INS[name].params.names(),
        lambda name, settings: BUILT_INS[name](**settings),
    ),
    "plant": Family(
        lambda: list(PLANTS),
        lambda name: Reward.names(),
        lambda name, settings: make_plant(name).with_reward(**settings),
    ),
    "brax": Family(brax_family.names, brax_family.settings, brax_family.make),
    "playground": Family(
        playground_family.names, playground_family.settings, playground_family.make
    ),
    "gymnax": Family(gymnax.names, gymnax.settings, gymnax.make),
    "gym": Family(gym.names, gym.settings, gym.make, is_compiled=False),
    "atari": Family(atari.names, atari.settings, atari.make, is_compiled=False),
    "pettingzoo": Family(pettingzoo.names, pettingzoo.settings, pettingzoo.make, is_compiled=False),
}


def full_id(env_id: str) -> str:
    """A bare name that is no built-in's is Gymnasium's."""
    return env_id if env_id in BUILT_INS or ":" in env_id else f"gym:{env_id}"


def is_compiled(env_id: str) -> bool:
    """Says whether an ID would be of a pure-JAX environment, without importing its family."""
    if user_code.is_own(env_id):
        # Only its code could tell, and that may start JAX.
        return True
    family = FAMILIES.get("" if env_id in BUILT_INS else full_id(env_id).partition(":")[0])
    return family is not None and family.is_compiled


def env_ids(prefix: str) -> list[str]:
    """Every ID of a family."""
    return [f"{prefix}:{name}" if prefix else name for name in FAMILIES[prefix].names()]


def family_of(env: AnyEnv) -> str:
    """The prefix of the IDs that are of the same library, or "" if there are none."""
    inner = env.env if isinstance(env, HostHistory) else unwrapped(cast(Environment, env))
    return next((prefix for kind, prefix in _PREFIXES.items() if isinstance(inner, kind)), "")


def find_family(env_id: str) -> tuple[Family, str]:
    """The family of an ID, and the name within it."""
    prefix, _, name = ("", "", env_id) if env_id in BUILT_INS else full_id(env_id).partition(":")
    if prefix not in FAMILIES or env_id.startswith(":"):
        raise unknown_name("prefix", f"{prefix}:", (f"{x}:" for x in (*FAMILIES, "py") if x))
    family = FAMILIES[prefix]
    # A module that the ID names registers its environments only once it is imported.
    is_open = prefix == "pettingzoo" or (
        prefix == "gym" and (":" in name or gym.is_registered(name))
    )
    if not is_open and name not in family.names():
        bare = [*BUILT_INS, *gym.names(), *env_ids("brax")]
        raise unknown_name("environment", env_id, env_ids(prefix) if ":" in env_id else bare)
    return family, name
