"""Whether a mirror is a symmetry of the steps that an environment takes."""

import jax
import numpy as np

from jaxrl.core.mirror import MIRROR, Mirror
from jaxrl.core.spaces import Discrete, array_spaces
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree, Transition
from jaxrl.testing.demands import require

# An error may grow by half, and by this share of the variance, since no real robot is exact.
_GROWTH, _SLACK = 1.5, 0.02
_ROWS_PER_INPUT = 10


def check_mirror(spec: EnvSpec, mirror: Mirror, rows: Transition) -> None:
    """Compares `[row, ...]` steps with their mirror images.

    A state cannot be mirrored, so no image can be stepped. But under a true mirror, a linear model
    of a step fits the steps and their images together as well as it fits the steps alone.
    """
    action = np.asarray(rows.action)
    reward = np.asarray(rows.reward)
    if isinstance(spec.action_space, Discrete):
        action = np.eye(spec.action_space.n)[action]
    inputs, changes = _table(rows.obs, rows.next_obs, action, reward)
    # With fewer rows, any steps would fit exactly.
    if len(inputs) < _ROWS_PER_INPUT * inputs.shape[1]:
        return
    images = _table(mirror.obs(rows.obs), mirror.obs(rows.next_obs), mirror.action(action), reward)
    all_inputs, all_changes = map(np.concatenate, zip((inputs, changes), images, strict=True))
    allowed = _GROWTH * _errors(inputs, changes) + _SLACK * all_changes.var(axis=0) + 1e-10
    excess = _errors(all_inputs, all_changes) / allowed
    names = [
        f"element {index} of {'.'.join(map(str, ('the observation', *path)))}"
        for path, space in array_spaces(spec.observation_space).items()
        for index in range(space.size)
    ]
    require(
        excess <= 1,
        f"the {MIRROR} is no symmetry of step: {[*names, 'the reward'][excess.argmax()]} behaves "
        "otherwise in the images; check its place and sign, and those of what drives it",
    )


def _table(
    obs: PyTree, next_obs: PyTree, action: np.ndarray, reward: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    def columns(*trees: PyTree) -> np.ndarray:
        leaves = jax.tree.leaves(trees)
        return np.hstack([np.asarray(x, float).reshape(len(reward), -1) for x in leaves])

    inputs = columns(obs, action, np.ones_like(reward))
    return inputs, columns(columns(next_obs) - columns(obs), reward)


def _errors(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    weights, *_ = np.linalg.lstsq(inputs, targets, rcond=1e-6)
    errors: np.ndarray = np.square(inputs @ weights - targets).mean(axis=0)
    return errors
