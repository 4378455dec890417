"""The compiled programs of a run: the loop, mapped over a population and sharded over devices."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.compilation import Compilation, compile_in_threads, in_thread
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import EnvError, RunError
from jaxrl.core.observations import MISFIT
from jaxrl.core.types import Transition
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.envs.traits import explain_misfit
from jaxrl.ops import replicas
from jaxrl.ops.trees import host_zeros, named_floats, take
from jaxrl.training import distributed
from jaxrl.training.evaluate import play_population
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.metrics import MetricSums, read
from jaxrl.training.population import Population, over_seeds
from jaxrl.training.scores import EvalResult
from jaxrl.training.sharding import REPLICATED, Layout

# Opens a context for work that a signal may cut short by raising.
Droppable = Callable[[], contextlib.AbstractContextManager[None]]
# Accelerators may round differently from each other.
_DRIFT = 1e-3


class ChunkResult(NamedTuple):
    """What Python learns from a chunk. The arrays start with the axis `[seed]`.

    Attributes:
        sums: All that has happened since the sums were last emptied.
        metrics: Their values.
        is_finite: Whether the agent's state has stayed so.
        idle_iterations: How many more will pass without an update.
        iterations: How many the chunk has run.
        failure: What ended it early. The states are whole all the same.
        env_statistics: For each seed, those of a Python environment's normalising wrappers.
    """

    sums: MetricSums
    metrics: dict[str, np.ndarray]
    is_finite: np.ndarray
    idle_iterations: np.ndarray
    iterations: int
    failure: BaseException | None
    env_statistics: Sequence[Statistics] = ()


class Trainer:
    """`init`, `run_chunk` and `evaluate` on a pure-JAX environment, each as one program.

    The constructor traces them, so that bad input shows before `compile` spends any time. Every
    leaf of a state or a result starts with the axis `[seed]`. States are on the devices, sharded by
    `layout`; all else is on the host.

    Attributes:
        shapes: The shapes of the states, as a checkpoint holds them.
        specs: The states' `PartitionSpec`s.
        empty_sums: The metrics to start each logged row with.
        traced: The programs by name.
        eval_batch: How many evaluations one call plays side by side.
        eval_env: Where they play. Default: the loop's environment.
    """

    def __init__(
        self,
        population: Population,
        loop: Loop,
        layout: Layout,
        eval_episodes: int,
        eval_batch: int = 1,
        eval_env: AnyEnv | None = None,
    ) -> None:
        self.eval_env = eval_env or loop.env
        self.eval_batch = eval_batch
        self.loop = loop
        self.layout = layout
        self._eval_episodes = eval_episodes
        self.set_population(population)
        self.shapes: RunState = jax.eval_shape(self._init, population)
        if loop.has_replay and layout.slots <= len(layout.devices):
            self.loop = loop.for_one_seed()
        self.specs = layout.state_specs(self.shapes)
        self._padded = layout.padded(self.shapes)
        self._compilations: dict[str, Compilation] = {}
        init = layout.jit(self._init, (layout.by_member,), self.specs).trace(self._population)
        self.empty_sums = self._trace_sums()
        self.traced = self._trace() | {"init": init}

    def set_population(self, population: Population) -> None:
        """Lets the same programs serve another population, of the same size and structure."""
        self.population = population
        self._population = self.layout.put(population)

    def compile(self, *, with_init: bool, meanwhile: Callable[[], None]) -> None:
        """Returns once training can begin. XLA frees the interpreter for `meanwhile`."""
        # An earlier run may have left a compilation that failed.
        begun = {name for name, x in self._compilations.items() if not (x.done() and x.exception())}
        missing = {
            name: program
            for name, program in self.traced.items()
            if name not in begun and (with_init or name != "init")
        }
        # With a simulator, it takes nearly as long to compile as the chunk.
        deferred = () if distributed.are_several() else ("evaluate",)
        self._compilations |= compile_in_threads(missing, run_once=("init",), deferred=deferred)
        meanwhile()
        for name in missing.keys() - deferred:
            self._compiled(name)

    def finish_compiling(self) -> None:
        """Waits for the evaluation, which `compile` does not."""
        wait(self._compilations.values())

    def init(self) -> RunState:
        """The states before the first step."""
        states: RunState = self._compiled("init")(self._population)
        return states

    def run_chunk(
        self, states: RunState, sums: MetricSums, iterations: int, droppable: Droppable
    ) -> tuple[RunState, ChunkResult]:
        """Advances all seeds. It donates `states`, except for their agents."""
        states, diagnostics = self._compiled("chunk")(
            self._population, *split(states), self.layout.put(sums), np.int32(iterations)
        )
        result = self._fetch_result(diagnostics, iterations)
        return states, self._failing_on_misfit(result) if MISFIT in sums else result

    def evaluate(self, agents: AgentState) -> EvalResult:
        """`[seed, episode]` results of the deterministic policies. Ctrl-C ends the wait."""
        return self.evaluate_together([agents])[0]

    def evaluate_together(self, versions: Sequence[AgentState]) -> list[EvalResult]:
        """Evaluates up to `eval_batch` snapshots of the agents in one batched call."""
        padded = [*versions, *[versions[-1]] * (self.eval_batch - len(versions))]
        run = self._compiled("evaluate")
        results = in_thread(lambda: self.layout.fetch(run(self._population, padded))).result()
        return [take(results, (slice(None), index)) for index in range(len(versions))]

    def absorb(self, states: RunState, transitions: Transition) -> RunState:
        """Gives every member these `[time, env]` transitions. It donates `states`."""

        def absorb(population: Population, states: RunState, transitions: Transition) -> Any:
            def absorb_one(member: Population, state: RunState) -> RunState:
                return self.loop.absorb(member.agent, state, transitions)

            return over_seeds(absorb_one, population, states)

        layout = self.layout
        spec = layout.along(1) if layout.data_parallel else REPLICATED
        run = layout.jit(absorb, (layout.by_member, self.specs, spec), self.specs, donate=1)
        filled: RunState = run(self._population, states, layout.put_as_is(transitions, spec))
        return filled

    def open(
        self,
        states: RunState,
        steps: int,
        stack: contextlib.ExitStack,
        env_statistics: Sequence[Statistics] = (),
    ) -> RunState:
        """Starts what lives outside the states after `steps`, until `stack` ends. Donates them."""
        return states

    def close(self) -> None:
        """Ends what `open` has started, once the last chunk has run."""

    def try_evaluating(self) -> None:
        """Raises `EnvError` if an evaluation cannot start beside training."""

    def _compiled(self, name: str) -> Callable[..., Any]:
        return self._compilations[name].result()

    def _init(self, population: Population) -> Any:
        def init(member: Population) -> RunState:
            return self.loop.init(member.agent, jax.random.key(member.seed), member.env_params)

        return over_seeds(init, population, may_copy=True)

    def _trace(self) -> dict[str, Any]:
        """The programs other than `init`."""
        loop = self.loop
        layout = self.layout
        by_member = layout.by_member

        def chunk(
            population: Population,
            rest: RunState,
            agents: AgentState,
            sums: MetricSums,
            iterations: jax.Array,
        ) -> Any:
            def advance(member: Population, state: RunState, sums: MetricSums) -> Any:
                after, sums = loop.advance(member.agent, state, sums, iterations)
                return after, diagnose(loop, member, state.agent, after, sums)

            states = rest.replace(agent=agents)
            return over_seeds(advance, population, states, sums, may_copy=not loop.has_replay)

        # The length is traced, so one program serves every chunk. Donation lets XLA write into
        # the replay buffer in place.
        takes = by_member, *split(self.specs), by_member, REPLICATED
        run_chunk = layout.jit(chunk, takes, (self.specs, by_member), donate=1)
        env: Any = self.eval_env
        episodes = self._eval_episodes

        def play(population: Population, versions: list[AgentState]) -> EvalResult:
            one = functools.partial(play_population, population, env=env, episodes=episodes)
            if len(versions) == 1:
                return cast(EvalResult, take(one(versions[0]), (slice(None), None)))
            return jax.vmap(one, out_axes=1)(jax.tree.map(lambda *x: jnp.stack(x), *versions))

        evaluate = layout.jit(play, (by_member, by_member), by_member)
        sums = layout.padded(self.empty_sums)
        return {
            "chunk": run_chunk.trace(self._population, *split(self._padded), sums, np.int32(0)),
            "evaluate": evaluate.trace(self._population, [self._padded.agent] * self.eval_batch),
        }

    def _trace_sums(self) -> MetricSums:
        def empty(member: Population, state: RunState) -> MetricSums:
            return self.loop.empty_sums(member.agent, state)

        layout = self.layout
        for_all = functools.partial(over_seeds, empty, may_copy=True)
        sharded = layout.jit(for_all, (layout.by_member, self.specs), layout.by_member)
        shapes = sharded.eval_shape(self._population, self._padded)
        sums: MetricSums = take(host_zeros(shapes), slice(layout.members))
        return sums

    def _fetch_result(
        self, diagnostics: Any, iterations: int, failure: BaseException | None = None
    ) -> ChunkResult:
        sums, metrics, is_finite, idle_iterations, has_drifted = self.layout.fetch(diagnostics)
        if np.any(has_drifted):
            raise RunError(
                "the parameters differ between devices; an agent's own update must take its steps "
                "with self.minimize, or average its gradients with "
                "jax.lax.pmean(gradients, jaxrl.REPLICA_AXIS)"
            )
        return ChunkResult(sums, metrics, is_finite, idle_iterations, iterations, failure)

    def _failing_on_misfit(self, result: ChunkResult) -> ChunkResult:
        """A compiled step cannot raise, so it leaves the value in the metrics."""
        metrics = dict(result.metrics)
        values = metrics.pop(MISFIT)[result.sums[MISFIT].any]
        failure = None
        if values.size:
            failure = EnvError(explain_misfit(self.loop.env, values[0]))
        sums = result.sums | {MISFIT: self.empty_sums[MISFIT]}
        return result._replace(sums=sums, metrics=metrics, failure=failure)


def split(states: RunState) -> tuple[RunState, AgentState]:
    """Keeps the agents from being donated, so that a seed that diverges can go back to them."""
    return states.replace(agent=None), states.agent


def diagnose(
    loop: Loop, member: Population, before: AgentState, after: RunState, sums: MetricSums
) -> tuple[Any, ...]:
    """One seed's arrays of a `ChunkResult`, and whether its replicas differ."""
    is_finite = _stayed_finite(before, after.agent)
    idle_iterations = loop.idle_iterations(member.agent, after)
    return sums, read(sums), is_finite, idle_iterations, _has_drifted(after.agent)


def _has_drifted(agent: AgentState) -> jax.Array | None:
    """Nothing else would tell: a checkpoint takes the first replica for all."""
    if replicas.count() == 1:
        return None
    leaves = jax.tree.leaves(agent.learned())
    sizes = replicas.stacked(jnp.array([jnp.abs(x.astype(jnp.float32)).sum() for x in leaves]))
    return jnp.any(jnp.ptp(sizes, axis=0) > _DRIFT * sizes.max(axis=0))


def _stayed_finite(before: AgentState, after: AgentState) -> jax.Array:
    """Optimisers count: an infinite moment freezes Adam's parameters. Some start at infinity."""
    # Array by array, this would be a third of all the kernels to compile. A match has no arrays.
    old, new = (
        jnp.concatenate([jnp.zeros(0), *(leaf.ravel() for leaf in named_floats(state).values())])
        for state in (before, after)
    )
    return (jnp.isfinite(new) | ~jnp.isfinite(old)).all()
