"""A task's symmetry between left and right, as signed permutations of its arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace, Box, Discrete, Space, array_spaces, map_space
from jaxrl.core.types import PyTree

MIRROR = "mirror"
# Maps one observation and one action to their mirror images.
MirrorFunction = Callable[[PyTree, Any], tuple[PyTree, Any]]
_ACTION = "the action"


@dataclasses.dataclass(frozen=True)
class Reflection:
    """Element i of the flattened image is `signs[i]` times element `sources[i]` of the original."""

    sources: tuple[int, ...]
    signs: tuple[int, ...]

    def __call__(self, values: Any) -> Any:
        """The images of arrays with any leading axes."""
        rows = self.swap(values).reshape(-1, len(self.signs))
        signs = np.array([self.signs]).astype(rows.dtype)
        return (rows * signs).reshape(values.shape)

    def swap(self, values: Any) -> Any:
        """The images of what has no sign, such as variances."""
        rows = values.reshape(-1, len(self.sources))
        return rows[:, np.array(self.sources, np.int32)].reshape(values.shape)

    def repeated(self, count: int) -> Self:
        """The reflection of so many arrays that follow each other."""
        size = len(self.sources)
        sources = (place * size + source for place in range(count) for source in self.sources)
        return type(self)(tuple(sources), self.signs * count)


@dataclasses.dataclass(frozen=True)
class Mirror:
    """The reflection of each array of an observation, and that of an action or of its choices."""

    parts: tuple[Reflection, ...]
    action: Reflection

    @classmethod
    def of(cls, function: MirrorFunction, observations: Space, actions: Space) -> Self:
        """Reads a function's reflections from the images of numbered elements, and checks them."""
        if not isinstance(actions, Box | Discrete):
            raise InputError(f"a {MIRROR} needs actions in a Box or a Discrete, not in {actions}")
        spaces = array_spaces(observations)
        names = [".".join(map(str, ("the observation", *path))) for path in spaces]
        parts = dict(zip(names, spaces.values(), strict=True))
        layout: Any = jax.tree.structure(map_space(lambda _: 0, observations))

        def images(arrays: list[Any], action: Any) -> list[np.ndarray]:
            with jax.core.eval_context():
                result = function(*jax.tree.map(jnp.asarray, (layout.unflatten(arrays), action)))
            if not (isinstance(result, tuple) and len(result) == 2):
                raise InputError(f"{MIRROR}(obs, action) must return the images of both")
            seen = map_space(lambda _, part: np.asarray(part), observations, result[0])
            return [*jax.tree.leaves(seen), np.asarray(result[1])]

        if isinstance(actions, Box):
            *of_parts, of_action = _read_reflections(
                parts | {_ACTION: actions}, lambda arrays: images(arrays[:-1], arrays[-1])
            )
            return cls(tuple(of_parts), of_action)
        of_parts = _read_reflections(parts, lambda arrays: images(arrays, actions.start)[:-1])
        blank = [np.zeros(space.shape, space.dtype) for space in spaces.values()]
        choices = actions.start + np.arange(actions.n)
        sources = np.array([images(blank, choice)[-1] for choice in choices], int) - actions.start
        return cls(tuple(of_parts), _involution(_ACTION, sources, np.ones(actions.n, int)))

    def obs(self, obs: PyTree) -> PyTree:
        """The images of observations with any leading axes."""
        images = jax.tree.unflatten(jax.tree.structure(obs), self.parts)
        return jax.tree.map(lambda part, image: image(part), obs, images)


def _read_reflections(
    spaces: dict[str, ArraySpace], images: Callable[[list[Any]], list[np.ndarray]]
) -> list[Reflection]:
    rng = np.random.default_rng(0)
    numbered = [np.arange(1, x.size + 1, dtype="float32").reshape(x.shape) for x in spaces.values()]
    drawn = [rng.normal(size=x.shape).astype("float32") for x in spaces.values()]
    found = []
    for (name, space), numbers, values, image in zip(
        spaces.items(), images(numbered), drawn, images(drawn), strict=True
    ):
        if numbers.shape != space.shape:
            raise InputError(f"the {MIRROR} gives {name} as {numbers.shape}, not {space.shape}")
        flat = numbers.ravel().astype(int)
        reflection = _involution(name, abs(flat) - 1, np.sign(flat))
        if not np.allclose(reflection(values), image):
            raise _not_a_permutation(name)
        ends = reflection(np.stack([space.low, space.high]).astype(float))
        if not np.allclose(np.sort(ends, axis=0), [space.low, space.high]):
            raise InputError(f"the {MIRROR} takes {name} out of its {space}")
        found.append(reflection)
    return found


def _involution(name: str, sources: np.ndarray, signs: np.ndarray) -> Reflection:
    places = np.arange(len(sources))
    if not np.array_equal(np.sort(sources), places):
        raise _not_a_permutation(name)
    (strays,) = np.nonzero((sources[sources] != places) | (signs[sources] != signs))
    if strays.size:
        raise InputError(
            f"a {MIRROR} must be its own inverse, but applied twice it changes element "
            f"{strays[0]} of {name}"
        )
    return Reflection(tuple(sources.tolist()), tuple(signs.tolist()))


def _not_a_permutation(name: str) -> InputError:
    return InputError(f"a {MIRROR} may only reorder the elements of {name}, and change their signs")
