"""What a real robot adds to a simulated one: late actions, and late and noisy observations."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import ArraySpace, Box
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import Range
from jaxrl.envs.checked import checked_reset, checked_step, example_action, with_goal
from jaxrl.envs.history import History, map_sensed
from jaxrl.envs.wrappers import Wrapper, find_wrapper
from jaxrl.ops.streams import ResetStream
from jaxrl.ops.trees import named_leaves, replace_leaves, take

ACTION_DELAY, OBS_DELAY, OBS_NOISE = "action_delay", "obs_delay", "obs_noise"
DELAYS = ACTION_DELAY, OBS_DELAY
PERFECT = {ACTION_DELAY: 0, OBS_DELAY: 0, OBS_NOISE: 0.0}
DELAY = Range(0, 1000, "between 0 and 1000")


@jax.tree_util.register_pytree_with_keys_class
class MoreParams:
    """An environment's `params` with further ones. The paths and the attributes stay as they are.

    Attributes:
        leaves: The environment's own by their paths, and then the further ones.
    """

    def __init__(self, leaves: dict[str, Any], layout: Any) -> None:
        self.leaves = leaves
        self._layout = layout

    @classmethod
    def of(cls, params: PyTree, further: Mapping[str, Any]) -> Self:
        return cls(named_leaves(params) | dict(further), jax.tree.structure(params))

    def inner(self) -> PyTree:
        return self._layout.unflatten([*self.leaves.values()][: self._layout.num_leaves])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.leaves[name] if name in self.leaves else getattr(self.inner(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.leaves[key] if key in self.leaves else self.inner()[key]

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children = [(jax.tree_util.DictKey(path), leaf) for path, leaf in self.leaves.items()]
        return children, (tuple(self.leaves), self._layout)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        paths, layout = static
        return cls(dict(zip(paths, children, strict=True)), layout)


def own_params(params: PyTree) -> PyTree:
    """The parameters without delays and noise, as the task has declared them."""
    return params.inner() if isinstance(params, MoreParams) else params


class Delayed(NamedTuple):
    """The state of an `Imperfect` environment: the inner one's, and what is under way.

    Attributes:
        age: The episode's steps so far.
        earlier: For each delay, the `[step, ...]` last actions or observations, newest first.
    """

    inner: PyTree
    age: jax.Array
    earlier: dict[str, PyTree]


class Imperfect(Wrapper):
    """Delays actions and observations by whole steps, and adds Gaussian noise to observations.

    Until a delay has passed, the episode's first action or observation stands in. Privileged
    parts, goals and action masks are neither late nor noisy.

    Attributes:
        longest: For each of the settings in use, the most that it may be.
    """

    def __init__(self, env: Environment, longest: Mapping[str, Any]) -> None:
        super().__init__(env)
        self.longest = dict(sorted(longest.items()))
        self.params = MoreParams.of(env.params, {name: PERFECT[name] for name in self.longest})
        if OBS_NOISE in longest:
            self._require_floats()

    def reset(self, key: Key, params: MoreParams) -> tuple[Delayed, PyTree]:
        state, obs = checked_reset(self.env, key, params.inner())
        return self._begin(state, self._noisy(obs, key, params))

    def step(
        self, state: Delayed, action: jax.Array, key: Key, params: MoreParams
    ) -> tuple[Delayed, TimeStep]:
        earlier = dict(state.earlier)

        def late(name: str, newest: PyTree, age: jax.Array) -> PyTree:
            queue = jax.tree.map(_pushed, newest, earlier[name])
            earlier[name] = take(queue, slice(-1))
            return take(queue, jnp.minimum(params[name], age))

        if ACTION_DELAY in earlier:
            action = late(ACTION_DELAY, action, state.age)
        inner, outcome = checked_step(self.env, state.inner, action, key, params.inner())
        obs = self._noisy(outcome.obs, key, params)
        if OBS_DELAY in earlier:
            obs = self._with_sensed(obs, late(OBS_DELAY, obs, state.age + 1))
        return Delayed(inner, state.age + 1, earlier), outcome._replace(obs=obs)

    def set_goal(self, state: Delayed, goal: jax.Array, params: MoreParams) -> Any:
        inner, obs = with_goal(self.env, (state.inner, None), params.inner(), goal)
        return self._begin(inner, obs)

    def unwrap(self, state: Delayed, params: MoreParams) -> tuple[PyTree, PyTree]:
        return state.inner, params.inner()

    def _begin(self, state: PyTree, obs: PyTree) -> tuple[Delayed, PyTree]:
        def repeated(name: str, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jnp.repeat(x[None], self.longest[name], axis=0), tree)

        first = {ACTION_DELAY: example_action(self.spec), OBS_DELAY: obs}
        earlier = {name: repeated(name, first[name]) for name in DELAYS if name in self.longest}
        return Delayed(state, jnp.zeros((), jnp.int32), earlier), obs

    def _with_sensed(self, obs: PyTree, sensed: PyTree) -> PyTree:
        return map_sensed(lambda _, __, part: part, self.spec, obs, sensed)

    def _noisy(self, obs: PyTree, key: Key, params: MoreParams) -> PyTree:
        if OBS_NOISE not in self.longest:
            return obs
        keys = iter(jax.random.split(ResetStream.NOISE.of(key), len(jax.tree.leaves(obs))))

        def noisy(space: ArraySpace, part: jax.Array) -> jax.Array:
            if not _takes_noise(space):
                return part
            noise = params[OBS_NOISE] * jax.random.normal(next(keys), part.shape)
            # A last observation may lie beyond the bounds, and the noise must not pull it back.
            low, high = jnp.minimum(part, space.low), jnp.maximum(part, space.high)
            return jnp.clip(part + noise, low, high).astype(part.dtype)

        return map_sensed(noisy, self.spec, obs)

    def _require_floats(self) -> None:
        _, obs = jax.eval_shape(
            lambda key, params: checked_reset(self.env, key, params),
            *(jax.random.key(0), self.env.params),
        )
        spaces: list[ArraySpace] = []
        map_sensed(lambda space, _: spaces.append(space), self.spec, obs)
        if not any(map(_takes_noise, spaces)):
            raise InputError(f"{OBS_NOISE} needs floats in the observation, and it has none")


def _takes_noise(space: ArraySpace) -> bool:
    return isinstance(space, Box) and jnp.issubdtype(space.dtype, jnp.floating)


def _pushed(newest: jax.Array, earlier: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.asarray(newest, earlier.dtype)[None], earlier])


def with_imperfections(env: Any, longest: Mapping[str, Any]) -> Any:
    """The environment with these settings as parameters, and room for delays of these lengths."""
    changed: Wrapper
    if isinstance(env, Imperfect):
        names = env.longest.keys() | longest.keys()
        both = {x: max(env.longest.get(x, 0), longest.get(x, 0)) for x in names}
        changed = Imperfect(env.env, both)
    # A stacked observation keeps the noise that it came with.
    elif find_wrapper(env, Imperfect) or find_wrapper(env, History):
        changed = copy.copy(env)
        changed.env = with_imperfections(env.env, longest)
        changed.params = changed.env.params
    else:
        return Imperfect(env, longest)
    changed.params = replace_leaves(changed.params, named_leaves(env.params))
    return changed
