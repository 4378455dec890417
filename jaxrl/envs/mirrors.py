"""The setting `mirror`, and the mirrors of the tasks that jaxrl knows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.mirror import MIRROR, MirrorFunction, Reflection
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PRIVILEGED, PyTree
from jaxrl.core.values import read_value
from jaxrl.envs import user_code
from jaxrl.envs.wrappers import Wrapper, unwrapped


class Mirrored(Wrapper):
    """Gives an environment's spec a mirror, or takes it away."""

    def __init__(self, env: Any, mirror: Any) -> None:
        super().__init__(env)
        self.spec = mirrored_spec(env, mirror)


def mirrored_spec(env: Any, given: Any) -> EnvSpec:
    """The spec under `mirror=given`: a function, its `py:` ID, true, or false."""
    spec: EnvSpec = env.spec
    if user_code.is_own(given):
        given = user_code.import_object(given)
    if callable(given):
        return spec.with_mirror(given)
    try:
        is_wanted = read_value(MIRROR, given, bool)
    except InputError:
        raise InputError(
            f"{MIRROR} must be true, false, a function or py:module:function, not {given!r}"
        ) from None
    if not is_wanted:
        return spec.with_mirror(None)
    if spec.mirror:
        return spec
    inner = unwrapped(env)
    known = KNOWN.get(getattr(inner, "task", None) or type(inner).__name__)
    if known is None or inner.spec.observation_space != spec.observation_space:
        raise InputError(
            f"{MIRROR}=true is for {', '.join(KNOWN)}; for this environment, give a function "
            "from an observation and an action to their mirror images"
        )
    return spec.with_mirror(known)


def _joined(*parts: Reflection) -> Reflection:
    sources: list[int] = []
    for part in parts:
        sources += [len(sources) + source for source in part.sources]
    return Reflection(tuple(sources), sum((part.signs for part in parts), ()))


def _signs(*signs: int) -> Reflection:
    return Reflection(tuple(range(len(signs))), signs)


def _pair(*signs: int) -> Reflection:
    """Two limbs, one after the other, that change places."""
    return Reflection(tuple(np.roll(np.arange(2 * len(signs)), len(signs)).tolist()), 2 * signs)


def _robot(joints: Reflection, state: Sequence[Reflection], *more: Reflection) -> MirrorFunction:
    """Playground's privileged state starts with the actor's."""
    parts = {"state": _joined(*state), PRIVILEGED: _joined(*state, *more)}

    def mirror(obs: PyTree, action: Any) -> tuple[PyTree, Any]:
        return {name: part(obs[name]) for name, part in parts.items()}, joints(action)

    return mirror


# The mirror is the plane of x and z. A command is a velocity along x and y, and a rate of turn.
_VECTOR = _signs(1, -1, 1)
_ROTATION = _signs(-1, 1, -1)
_COMMAND = _signs(1, -1, -1)
_SCALAR = _signs(1)
_SENSED = _VECTOR, _ROTATION, _VECTOR
_EXACT = _ROTATION, _VECTOR, _VECTOR, _VECTOR, _ROTATION
_FEET = _pair(1)
_FEET_VELOCITIES = _pair(1, -1, 1)

_GO1_JOINTS = _pair(-1, 1, 1).repeated(2)
_GO1 = _robot(
    _GO1_JOINTS,
    [*_SENSED, _GO1_JOINTS.repeated(3), _COMMAND],
    *(*_EXACT, _GO1_JOINTS.repeated(3)),
    *(_FEET.repeated(2), _FEET_VELOCITIES.repeated(2), _FEET.repeated(2), _VECTOR, _SCALAR),
)
# The legs, the waist and the arms. Roll and yaw change their signs.
_G1_JOINTS = _joined(_pair(1, -1, -1, 1, 1, -1), _signs(-1, -1, 1), _pair(1, -1, -1, 1, -1, 1, -1))
_G1 = _robot(
    _G1_JOINTS,
    [*_SENSED, _COMMAND, _G1_JOINTS.repeated(3), _FEET.repeated(2)],
    *(*_EXACT, _G1_JOINTS.repeated(2), _SCALAR, _G1_JOINTS),
    *(_FEET, _FEET_VELOCITIES, _FEET),
)

KNOWN: dict[str, MirrorFunction] = {
    "CartPole": lambda obs, action: (-obs, 1 - action),
    "Pendulum": lambda obs, action: (_signs(1, -1, -1)(obs), -action),
    "G1JoystickFlatTerrain": _G1,
    "G1JoystickRoughTerrain": _G1,
    "Go1JoystickFlatTerrain": _GO1,
    "Go1JoystickRoughTerrain": _GO1,
}
