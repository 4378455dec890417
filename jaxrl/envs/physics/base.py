"""The base class of Brax and Playground environments, whose state holds a step's whole outcome."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl._platform.precision import at_full_precision
from jaxrl._platform.quiet import without_simulators_notices
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import Box, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import read_value
from jaxrl.envs.physics.model_fields import ModelFields
from jaxrl.envs.physics.task_reads import task_reads
from jaxrl.kernels.simulator.fuse import fuse_or_report
from jaxrl.ops.streams import ResetStream
from jaxrl.ops.tracing import used_inputs
from jaxrl.ops.trees import host_zeros

# The setting that chooses between a kernel and XLA.
KERNEL = "kernel"
# Keys of a state's `info`, as Brax's training wrappers fill them.
_STEPS = "steps"
_TRUNCATION = "truncation"
# The key that jaxrl adds to `info`, for the episode's randomised model fields.
_FIELDS = "model_fields"
_NO_JIT = "if it keeps a jitted step in an attribute, call the plain one"
_INITIAL = ("init_q", "key_", "qpos0")


class PhysicsEnv(Environment):
    """Adapts `reset(key)` and `step(state, action)`, with actions in [-1, 1].

    As under Brax's training wrappers, `info["steps"]` counts the episode's steps, and a `done` with
    `info["truncation"]` is no termination. With `kernel`, each of the two functions is fused whole,
    so that neither library needs a patch, and observations and rewards cost nothing extra.

    The model is a constant of the kernels. After `with_model_fields`, the fields that `params`
    change are kernel inputs instead: `reset` computes them, and the state keeps them.
    """

    has_costly_steps = True

    def __init__(self, env: Any, max_episode_steps: int | None, kernel: bool | str) -> None:
        self._env = env
        self.kernel: bool = read_value(KERNEL, kernel, bool)
        self.fields: ModelFields | None = None
        self._trace()
        observations = jax.tree.map(
            lambda part: Box(-math.inf, math.inf, part.shape, part.dtype), self._first.obs
        )
        self.spec = EnvSpec(observations, Box(-1, 1, (env.action_size,)), max_episode_steps)

    @property
    def dt(self) -> float:
        """The duration of a step in seconds."""
        return float(self._env.unwrapped.dt)

    @property
    def task_object(self) -> Any:
        """Brax's or Playground's own environment, without its wrappers."""
        return self._env.unwrapped

    def model(self) -> tuple[Any, Any, str]:
        """The `brax.System` or `mjx.Model`, its `MjModel`, and the backend's name in Brax."""
        raise NotImplementedError

    def pose(self, state: Any) -> dict[str, Any]:
        """The `MjData` fields that determine the poses of all bodies."""
        raise NotImplementedError

    def registered_randomizer(self) -> Callable[..., Any] | None:
        """The `randomization_fn` that the task's library registers for it, if any."""
        return None

    def with_model_fields(self, names: Sequence[str], function: Callable[..., Any] | None) -> Self:
        """A copy whose `params` gain the factors `names`, and a flag that enables `function`."""
        if self.fields:
            names = [*self.fields.paths, *names]
            function = function or self.fields.function
        changed = copy.copy(self)
        # The model's arrays must be concrete, also where a factor is a tracer.
        with jax.core.eval_context():
            changed.fields = ModelFields(*self.model(), names, function)
            changed.params = changed.fields.params
            changed._trace()  # noqa: SLF001
        return changed

    def refuse_unused(self, name: str, ranges: Mapping[str, tuple[float, float]]) -> None:
        """Refuses a factor that scales only unused rows, given the `ranges` of all factors."""
        assert self.fields is not None
        reason = self.fields.why_unused(name, ranges)
        if reason is None:
            return
        paths = self.fields.paths[name]
        if not any(task_reads(path, *call) for call in self._calls() for path in paths):
            raise InputError(f"{name} would have no effect, since {reason}")

    def reset(self, key: Key, params: PyTree) -> tuple[Any, PyTree]:
        fields = self._draw(key, params)
        state = _widened(_with_count(self._reset(self._own_key(key), fields)), self._stepped)
        return _with_fields(state, self._kept(fields)), state.obs

    def step(self, state: Any, action: jax.Array, key: Key, params: PyTree) -> tuple[Any, TimeStep]:
        info = dict(state.info)
        fields = info.pop(_FIELDS, {})
        state = state.replace(info=info)
        after = _widened(self._step(state, action, fields), state)
        is_done = after.done > 0
        truncated = is_done & (after.info.get(_TRUNCATION, 0) > 0)
        terminated = is_done & ~truncated
        outcome = TimeStep(after.obs, after.reward, terminated, truncated, self._info(after))
        return _with_fields(after, fields), outcome

    def lower(self) -> None:
        """Lowers the reset and the step without running them, to learn whether kernels build."""
        self._reset.lower(self._own_key(jax.random.key(0)), self._field_types)
        action = zeros(self.spec.action_space)
        self._step.lower(self._stepped, action, self._kept(self._field_types))

    def runs_on(self) -> str:
        """Whether a kernel or XLA runs the physics, with any fallback's reason. Needs lowering."""
        if not self.kernel:
            return "XLA"
        if len(self._refusals) == 1:
            ((part, reason),) = self._refusals.items()
            return f"kernel, but XLA for {part}: {reason}"
        return f"XLA: {self._refusals['steps']}" if self._refusals else "kernel"

    def _trace(self) -> None:
        self._refusals: dict[str, str] = {}
        self._unread: dict[str, Any] = {}
        vars(self).pop("_stepped", None)
        key = jax.random.key(0)
        self._field_types = jax.eval_shape(self._draw, key, self.params)
        reset = at_full_precision(self._plain_reset)
        step = at_full_precision(self._counted_step)
        if self.fields:
            # The check below and the kernels then share a trace.
            reset, step = jax.jit(reset), jax.jit(step)
        self._unfused = self._for_lanes(reset) or reset, self._for_lanes(step) or step

        def step_with_unread(state: Any, action: jax.Array, fields: dict[str, jax.Array]) -> Any:
            return step(state, action, self._unread | fields)

        # Tracing the physics takes seconds; under `jit`, all callers share one trace.
        self._reset = jax.jit(self._wrapped("resets", reset, self._example_of_reset))
        self._step = jax.jit(self._wrapped("steps", step_with_unread, self._example_of_step))
        self._first = jax.eval_shape(self._reset, self._own_key(key), self._field_types)
        self._has_own_count = _STEPS in self._first.info
        if self.fields:
            by_reset, by_step = (used_inputs(*call)[-1] for call in self._calls())
            self._refuse_unread(self.fields, by_reset, by_step)
            # Each kernel input costs time at every step, so constant zeros replace unread fields.
            unread = [path for path in self.fields.rarely_read if not by_step[path]]
            self._unread = host_zeros({path: self._field_types[path] for path in unread})

    def _kept(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {path: x for path, x in fields.items() if path not in self._unread}

    def _calls(self) -> list[tuple[Any, ...]]:
        """The unfused reset and step, each with example arguments that end with the fields."""
        reset, step = self._unfused
        return [
            (reset, self._own_key(jax.random.key(0)), self._field_types),
            (step, self._stepped, zeros(self.spec.action_space), self._field_types),
        ]

    def _refuse_unread(
        self, fields: ModelFields, by_reset: dict[str, bool], by_step: dict[str, bool]
    ) -> None:
        """Refuses fields that the physics never reads, since randomising them has no effect."""
        types = self._field_types
        backend = self.model()[2]
        # Brax's own backends keep masses in the state. MJX keeps only the initial position there.
        kept = _INITIAL if backend == "mjx" else ""
        read = {x for x in types if by_step[x] or (by_reset[x] and x.startswith(kept))}
        cause = f"this environment's {backend} physics never reads"
        for name, paths in fields.paths.items():
            if read.isdisjoint(paths):
                raise InputError(f"{name} would have no effect, since {cause} it; {_NO_JIT}")
        if not read:
            raise InputError(f"randomization_fn changes {list(types)}, which {cause}; {_NO_JIT}")

    def _draw(self, key: Key, params: PyTree) -> dict[str, jax.Array]:
        if self.fields is None:
            return {}
        return self.fields.draw(ResetStream.MODEL.of(key), params)

    def _env_with(self, fields: dict[str, jax.Array]) -> Any:
        if self.fields is None:
            return self._env
        return with_model(self._env, self.model()[0], self.fields.model_with(fields))

    def _info(self, state: Any) -> dict[str, Any]:
        return dict(state.metrics)

    def _wrapped(
        self, part: str, function: Callable[..., Any], examples: Callable[[Key], Any]
    ) -> Callable[..., Any]:
        def report(reason: str) -> None:
            is_news = reason not in self._refusals.values()
            self._refusals[part] = reason
            if is_news:
                warnings.warn(f"XLA runs the physics, without a kernel: {reason}", stacklevel=1)

        if not self.kernel:
            return function
        return fuse_or_report(function, report, examples, self._for_lanes(function))

    def _for_lanes(self, function: Callable[..., Any]) -> Callable[..., Any] | None:
        """A form of the reset or the step that suits a kernel better, if there is one."""
        return None

    def _example_of_reset(self, key: Key) -> tuple[Any, ...]:
        return self._own_key(key), self._draw(key, self.params)

    def _example_of_step(self, key: Key) -> tuple[Any, ...]:
        key, fields = self._example_of_reset(key)
        action = jax.random.uniform(key, self.spec.action_shape, minval=-1)
        return _with_count(self._reset(key, fields)), action, self._kept(fields)

    def _own_key(self, key: Key) -> Key:
        return key

    @functools.cached_property
    def _stepped(self) -> Any:
        """The state's types after a step, which may turn a metric that starts as 0 into a float."""

        def first_step(state: Any, fields: dict[str, jax.Array]) -> Any:
            state = _with_count(state)
            return self._step(_widened(state, state), zeros(self.spec.action_space), fields)

        return jax.eval_shape(first_step, self._first, self._field_types)

    @without_simulators_notices()
    def _plain_reset(self, key: Key, fields: dict[str, jax.Array]) -> Any:
        return self._env_with(fields).reset(key)

    @without_simulators_notices()
    def _counted_step(self, state: Any, action: jax.Array, fields: dict[str, jax.Array]) -> Any:
        steps = state.info[_STEPS]
        # In 64-bit mode, MJX's controls are float64.
        after = self._env_with(fields).step(state, action.astype(float))
        if self._has_own_count and after.info.get(_STEPS, steps) is not steps:
            return after
        return after.replace(info={**after.info, _STEPS: steps + 1})


def with_model(env: Any, old: Any, new: Any) -> Any:
    """A shallow copy of an environment and its wrappers, whose attributes hold another model."""
    changed = copy.copy(env)
    for name, value in vars(env).items():
        if value is old:
            vars(changed)[name] = new
        elif isinstance(value, MethodType) and value.__self__ is env:
            vars(changed)[name] = MethodType(value.__func__, changed)
    if env is not env.unwrapped:
        changed.env = with_model(env.env, old, new)
    return changed


def _with_fields(state: Any, fields: dict[str, jax.Array]) -> Any:
    return state.replace(info={**state.info, _FIELDS: fields}) if fields else state


def _with_count(state: Any) -> Any:
    return state.replace(info={_STEPS: jnp.zeros((), jnp.float32), **state.info})


def _widened(state: Any, like: Any) -> Any:
    """`state` in dtypes that also hold the values of `like`, and without weak types."""

    def widen(leaf: Any, other: Any) -> Any:
        leaf = jnp.asarray(leaf)
        if leaf.dtype == other.dtype and not leaf.weak_type:
            return leaf
        return leaf.astype(jnp.promote_types(leaf.dtype, other.dtype))

    # A changed tree structure is left for the training loop's step check to report.
    if len({jax.tree.structure(state), jax.tree.structure(like)}) > 1:
        return state
    return jax.tree.map(widen, state, like)
