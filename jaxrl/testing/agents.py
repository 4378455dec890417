"""The contract of an agent."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.base import Agent, require_agent
from jaxrl.agents.off_policy import OffPolicyAgent
from jaxrl.agents.state import AgentState
from jaxrl.core.actions import Mixed
from jaxrl.core.multi_agent import GROUPS, MultiAgentSpec
from jaxrl.core.spaces import Choices
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import TD_ERROR, PyTree, Transition
from jaxrl.envs.registry import EnvLike, make_env
from jaxrl.envs.traits import require_jax
from jaxrl.ops.replicas import REPLICA_AXIS
from jaxrl.ops.statistics import RunningMoments
from jaxrl.ops.trees import named_floats, take, type_change
from jaxrl.testing.demands import are_equal, failing_on, require, require_pure
from jaxrl.training.loop import Loop
from jaxrl.training.plan import with_schedule

_ENVS, _ITERATIONS, _ROWS, _KEYS = 4, 16, 16, 32
# Rounding, as an update's optimiser amplifies it.
_TOLERANCE = 1e-3


def check_agent(agent: Agent[Any], env: EnvLike, *, strict_ranks: bool = True) -> None:
    """Trains the agent for a few steps with small batches, and checks what the loop relies on.

    - `init`, `act` and `update` take traced settings as tracers.
    - `act` and `update` are pure, and keep the shapes and dtypes of the carry and the state.
    - Actions lie in [-1, 1] or among the allowed choices, and only exploring ones use the key.
    - An update stays finite, reports scalars, and follows `learning_rate`.
    - It works under `vmap`, and keeps the replicas of a run on several devices equal.
    - Acting and learning both normalise what they observe, unless it plays several agents.

    It cannot tell whether the maths is right.

    Args:
        agent: Such as an instance of your subclass of `jaxrl.Agent`, with any add-ons.
        env: A pure-JAX environment that suits it, or its ID.
        strict_ranks: Fails on arithmetic between arrays of different ranks, as of `[batch, 1]`
            values and `[batch]` targets, which broadcasts silently.

    Raises:
        AssertionError: Names the first fault, and its fix.
    """
    require_agent(agent, "check_agent")
    built = require_jax(make_env(env), "check_agent", "try CartPole-v1")
    agent = _small(agent)
    loop = Loop(agent, built, _ENVS)
    with failing_on(
        jax.errors.ConcretizationTypeError,
        "Python reads a traced value; declare a setting that an if or a shape needs as static",
    ):
        _check_tracing(agent, loop, strict_ranks)
    trial = _Trial(agent, loop)
    trial.check_actions()
    trial.check_update()
    trial.check_replicas()
    trial.check_normalization()


def _small(agent: Agent[Any]) -> Agent[Any]:
    sizes: dict[str, Any] = {"batch_size": _ROWS, "update_every": _ROWS}
    if isinstance(agent, OffPolicyAgent):
        sizes |= {"update_every": 1, "replay_size": 1024, "warmup_steps": 2 * _ROWS}
    if not agent.plays_several:
        sizes["normalize_obs"] = True
    return with_schedule(agent.replace(**sizes), 10**6)


def _check_tracing(agent: Agent[Any], loop: Loop, strict_ranks: bool) -> None:
    """Traces the agent's functions alone, since the loop's errors would say less."""
    spec, key, kind = loop.env.spec, jax.random.key(0), type(agent)
    state = jax.eval_shape(lambda agent: agent.init(key, spec), agent)
    require(isinstance(state, AgentState), "init must return a subclass of jaxrl.AgentState")
    obs, carry = spec.example_obs(_ENVS), agent.init_carry(_ENVS, spec)
    act = functools.partial(kind.act, step=0.0)
    acted = jax.eval_shape(act, agent, state, obs, carry, key)
    require(isinstance(acted, tuple) and len(acted) == 3, "act must return (action, extras, carry)")
    with failing_on(AssertionError, f"act must give each row an action for {spec.action_space}"):
        spec.assert_action(acted[0], _ENVS)
    _require_same_types("act", "carry", jax.eval_shape(lambda: carry), acted[2])

    run = jax.eval_shape(loop.init, agent, key)
    batch = jax.eval_shape(lambda run: loop.memory(agent, run).sample(run.memory, key, 1.0), run)
    update = functools.partial(kind.update, step=0.0)
    with (
        jax.numpy_rank_promotion("raise" if strict_ranks else "allow"),
        failing_on(
            ValueError,
            "update broadcasts arrays of different ranks, as [batch, 1] with [batch]; if that is "
            "meant, add the axis with None, or pass strict_ranks=False",
            saying="rank_promotion",
        ),
    ):
        updated, metrics = jax.eval_shape(update, agent, state, batch, key)
    _require_same_types("update", "state", state, updated)
    for name, value in metrics.items():
        is_allowed = value.shape == () or name == TD_ERROR
        require(is_allowed, f"update's metric {name} must be a scalar, not {value.shape}")
    require_pure("act", act, agent, state, obs, carry, key)
    require_pure("update", update, agent, state, batch, key)


def _require_same_types(method: str, name: str, before: PyTree, after: PyTree) -> None:
    change = type_change(name, before, after)
    require(change is None, f"{method} {change}; give it that type from the start")


class _Trial:
    """An agent that has trained a little, with observations and a batch of its own."""

    def __init__(self, agent: Agent[Any], loop: Loop) -> None:
        key, spec = jax.random.key(0), loop.env.spec
        self._agent, self._spec = agent, spec

        @jax.jit
        def train(agent: Agent[Any]) -> Any:
            run, _ = loop.chunk(agent, start := loop.init(agent, key), _ITERATIONS)
            batch = loop.memory(agent, run).sample(run.memory, key, agent.gamma)
            return start.agent, run.agent, batch, run.collector.episodes.obs

        def act(state: AgentState, obs: PyTree) -> Any:
            carry, keys = agent.init_carry(_ENVS, spec), jax.random.split(key, _KEYS)
            return [
                jax.vmap(functools.partial(agent.act, state, obs, carry, explore=x))(keys)[0]
                for x in (True, False)
            ]

        self._start, self._state, self._batch, self._obs = jax.device_get(train(agent))
        self._act = jax.jit(act)
        self._update = jax.jit(functools.partial(type(agent).update, key=key, step=0.0))
        self._updated, self._metrics = self._update(agent, self._state, self._batch)

    def check_actions(self) -> None:
        """Checks the untrained agent's actions, since a wrong one may have broken training."""
        exploring, calm = jax.device_get(self._act(self._start, self._obs))
        for actions in (exploring, calm):
            for index in range(_KEYS):
                _require_allowed(self._spec, self._obs, take(actions, index))
        first = np.zeros(_KEYS, int)
        require(are_equal(calm, take(calm, first)), "act uses its key when explore is False")
        require(not are_equal(exploring, take(exploring, first)), "act explores without its key")

    def check_update(self) -> None:
        agent, state, updated = self._agent, self._state, self._updated
        for name, leaf in (named_floats(updated.learned()) | self._metrics).items():
            require(np.isfinite(leaf), f"training makes {name} infinite or NaN")
        require(not are_equal(state.learned(), updated.learned()), "update learns nothing")
        rate = agent.learning_rate(0.0) if callable(agent.learning_rate) else agent.learning_rate
        faster = agent.replace(learning_rate=10 * rate, critic_learning_rate=None)
        # Two updates, since an actor may learn in every second one only.
        twice = [
            self._update(each, self._update(each, state, self._batch)[0], self._batch)[0]
            for each in (agent, faster)
        ]
        require(
            not are_equal(*twice),
            "update ignores learning_rate; take its steps with self.minimize(loss, learner, step)",
        )

    def check_replicas(self) -> None:
        axis = 1 if isinstance(self._batch, Transition) else 0
        halves = jax.tree.map(lambda leaf: np.stack(np.split(leaf, 2, axis)), self._batch)
        update = jax.vmap(self._update, (None, None, 0), axis_name=REPLICA_AXIS)
        learned = jax.jit(update)(self._agent, self._state, halves)[0].learned()
        require(
            are_equal(take(learned, 0), take(learned, 1)),
            "the parameters would differ between devices; take the steps with "
            "self.minimize(loss, learner, step), which averages the gradients",
        )

    def check_normalization(self) -> None:
        """Data and statistics that move by the same offset must change nothing."""
        normalizer, batch = self._state.normalizer, self._batch

        def moved(tree: PyTree) -> PyTree:
            def move(moments: RunningMoments | None, part: Any) -> Any:
                if moments is None:
                    return part
                offset = 4 * np.asarray(normalizer.mean_and_std(moments)[1])
                is_moments = isinstance(part, RunningMoments)
                return part.replace(mean=part.mean + offset) if is_moments else part + offset

            return normalizer.map_obs(move, tree)

        state = self._state.replace(normalizer=normalizer.replace(obs=moved(normalizer.obs)))
        actions = self._act(self._state, self._obs), self._act(state, moved(self._obs))
        require(
            are_equal(*actions, tolerance=_TOLERANCE),
            "act ignores normalize_obs; pass observations through state.see",
        )
        batch = batch._replace(obs=moved(batch.obs), next_obs=moved(batch.next_obs))
        updated, metrics = self._update(self._agent, state, batch)
        results = (updated.replace(normalizer=normalizer), metrics), (self._updated, self._metrics)
        require(
            are_equal(*results, tolerance=_TOLERANCE),
            "update ignores normalize_obs; pass a batch through self.prepare, or a rollout "
            "through state.normalizer.normalize",
        )


def _require_allowed(spec: EnvSpec, obs: PyTree, action: PyTree) -> None:
    if isinstance(spec, MultiAgentSpec):
        seen, actions = spec.unstack(obs[GROUPS]), spec.unstack(action)
        for name in spec.agents:
            _require_allowed(spec.agent_spec(name), seen[name], actions[name])
        return
    space = spec.flat_action_space
    in_bounds = "act must stay in [-1, 1], which the loop maps to the bounds"
    if not isinstance(space, Choices | Mixed):
        require(np.abs(action) <= 1, in_bounds)
        return
    if isinstance(space, Mixed):
        indices, continuous = np.split(np.asarray(action), [len(space.counts)], axis=1)
        require(np.abs(continuous) <= 1, in_bounds)
        require(indices % 1 == 0, f"act must start with whole numbers for {space}")
        action = indices.astype(np.int32)
    choices, counts = action.reshape(_ENVS, -1), np.array(space.counts)
    is_index = jnp.issubdtype(action.dtype, jnp.integer) & (choices >= 0) & (choices < counts)
    require(is_index, f"act must give integers from 0 to n - 1 for {space}")
    if (mask := spec.action_mask(obs)) is not None:
        allowed = np.take_along_axis(np.asarray(mask), choices + counts.cumsum() - counts, axis=1)
        require(allowed[np.any(mask, axis=1)], "act ignores state.spec.action_mask(obs)")
