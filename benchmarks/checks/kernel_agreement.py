"""Checks that a kernel simulates what XLA does, on every robot, and that its PTX assembles.

For each task, PPO trains briefly on the kernel, and its policy plays on both paths. From states of
those episodes, the kernel and XLA take one step in float32, and XLA takes it in float64.
"""

import argparse
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from benchmarks import robots
from jaxrl.cli.startup import speed_up_process
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.physics.sparse.step import UNKEPT
from jaxrl.kernels.simulator import cuda

MAX_ERROR_RATIO = 3
# Chaos makes the two paths' episodes independent, so chance alone often exceeds one standard error.
MAX_STANDARD_ERRORS = 3
EPISODES = 32
SAMPLED_STEPS = 32
# A few units in the last place, below which errors do not compare.
ERROR_FLOOR = 2e-7
PERCENTILES = [50, 90]
# A kernel does not place the contacts that are apart. Those that touch show in the forces.
NOT_COMPARED = tuple(f".data._impl.{name}" for name in (*UNKEPT, "contact"))
QUICK_COMPILATION = "--xla_cpu_opt_preset=FAST_COMPILE --xla_cpu_parallel_codegen_split_count=1"


class Episodes(NamedTuple):
    returns: np.ndarray
    # Of `[episode]` states, actions and flags of the episodes that still run.
    samples: list


class Simulator:
    """A task's `reset` and `step` for `EPISODES` environments, each compiled once."""

    def __init__(self, task, *, kernel):
        self.env = physics_of(robots.make(task, kernel=kernel))
        self._reset = jax.vmap(lambda key: self.env.reset(key, None)[0])
        self.reset = jax.jit(self._reset)
        self.step = jax.jit(
            jax.vmap(lambda state, action: self.env.step(state, action, None, None))
        )

    def as_own(self, state):
        """With this simulator's dtypes, and its static data."""
        like = jax.eval_shape(self._reset, keys())
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True)
        return jax.tree.structure(like).unflatten(jnp.asarray(x, own.dtype) for x, own in pairs)

    def play(self, policy, steps):
        state = self.reset(keys())
        # Playground's humanoid has one initial state. Without noise, it would play one episode.
        are_alike = all((part == part[0]).all() for part in jax.tree.leaves(state.obs))
        rng = np.random.default_rng(0)
        returns = np.zeros(EPISODES)
        running = np.ones(EPISODES, bool)
        history = []
        while running.any() and len(history) < steps:
            action = policy(jax.device_get(state.obs))
            if are_alike:
                action = np.clip(action + rng.normal(0, 0.1, action.shape), -1, 1).astype("float32")
            history.append((state, action, running))
            state, outcome = self.step(state, action)
            returns += np.where(running, outcome.reward, 0)
            running = running & ~np.asarray(outcome.terminated)
        times = np.unique(np.linspace(0, len(history) - 1, SAMPLED_STEPS).astype(int))
        return Episodes(returns, [history[time] for time in times])


def keys():
    return jax.random.split(jax.random.key(0), EPISODES)


def next_states(simulator, samples):
    """By the path of each leaf, `[sample, number]` in float64."""
    parts = {}
    for state, action, running in samples:
        after, _ = simulator.step(simulator.as_own(state), action)
        for path, leaf in jax.tree.leaves_with_path(after):
            if leaf.size:
                rows = np.asarray(leaf, float).reshape(EPISODES, -1)[running]
                parts.setdefault(jax.tree_util.keystr(path), []).append(rows)
    return {path: np.concatenate(rows) for path, rows in parts.items()}


def error_ratio(task, fused, plain, samples):
    """The kernel's error over XLA's, for the leaf and the percentile where that is worst."""
    ours = next_states(fused, samples)
    xla = next_states(plain, samples)
    with jax.enable_x64(True):
        exact = next_states(Simulator(task, kernel=False), samples)

    def ratio(path):
        # Leap's state has a time of minus infinity, which is right where it is equal.
        scale = np.linalg.norm(np.where(np.isinf(exact[path]), 0, exact[path]), axis=1).mean()
        with np.errstate(invalid="ignore"):
            gaps = [np.where(x[path] == exact[path], 0, x[path] - exact[path]) for x in (ours, xla)]
        errors = (np.linalg.norm(gap, axis=1) for gap in gaps)
        kernel_error, xla_error = (np.percentile(each, PERCENTILES) for each in errors)
        return np.max(kernel_error / np.maximum(xla_error, ERROR_FLOOR * scale + 1e-12))

    ratios = {path: ratio(path) for path in exact if not path.startswith(NOT_COMPARED)}
    worst = max(ratios, key=lambda path: np.nan_to_num(ratios[path], nan=np.inf))
    return ratios[worst], worst


def assemble(ptx):
    """Raises if `ptxas` refuses it. Optimising and linking would take minutes on a humanoid."""
    (folder,) = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernel.ptx").write_text(ptx)
        command = [Path(folder, "bin", "ptxas"), "-O0", "-c", "-arch=sm_90", "kernel.ptx"]
        subprocess.run(command, cwd=scratch, check=True)


def assemble_task(simulator):
    """Returns the most slots that one of its two kernels needs."""
    state = jax.eval_shape(simulator.reset, keys())
    action = jnp.zeros((EPISODES, *simulator.env.spec.action_space.shape))
    traced = simulator.reset.trace(keys()), simulator.step.trace(state, action)
    plans = [program.plan() for each in traced for program in programs_in(each.jaxpr.jaxpr)]
    assert len(plans) == len(traced)
    for plan in plans:
        assemble(cuda.ptx(plan))
    return max(plan.schedule.num_slots for plan in plans)


def programs_in(jaxpr):
    yield from (eqn.params["program"] for eqn in jaxpr.eqns if eqn.primitive.name == "fused")
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from programs_in(inner)


def compare_returns(ours, xla):
    """The difference of the means, in standard errors of such a difference."""
    error = np.hypot(*(np.std(x, ddof=1) / np.sqrt(len(x)) for x in (ours, xla)))
    return abs(ours.mean() - xla.mean()) / max(error, 1e-5 * abs(xla.mean()), 1e-12)


def train(env, steps):
    settings = {"eval_every": 0, "eval_episodes": 1}
    return jaxrl.train("ppo", env, steps=steps, progress=False, **settings).policy()


def check(task, steps=204_800):
    """Returns a row of the table, and whether the task passes."""
    fused = Simulator(task, kernel=True)
    plain = Simulator(task, kernel=False)
    policy = train(fused.env, steps)
    limit = fused.env.spec.max_episode_steps
    ours = fused.play(policy, limit)
    xla = plain.play(policy, limit)
    distance = compare_returns(ours.returns, xla.returns)
    ratio, leaf = error_ratio(task, fused, plain, xla.samples)
    slots = assemble_task(fused)
    passes = ratio <= MAX_ERROR_RATIO and distance <= MAX_STANDARD_ERRORS
    passes = passes and fused.env.runs_on() == "kernel"
    returns = (
        f"{x.returns.mean():.1f} ± {x.returns.std(ddof=1) / EPISODES**0.5:.1f}" for x in (ours, xla)
    )
    cells = task, f"{ratio:.2f}", f"`{leaf}`", *returns, f"{distance:.2f}", f"{slots:,}"
    return f"| {' | '.join(cells)} |{'' if passes else ' FAILED'}", passes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="such as ant/spring or CheetahRun; by default all")
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    print("| Task | Error ratio | Worst leaf | Return, kernel | XLA | Standard errors | Slots |")
    print("|---|--:|---|--:|--:|--:|--:|")
    failures = 0
    # For the workers, nearly all of whose time is XLA's compilation.
    speed_up_process()
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION)
    context = multiprocessing.get_context("spawn")
    with context.Pool(arguments.processes, speed_up_process, maxtasksperchild=1) as pool:
        for row, passes in pool.imap_unordered(check, arguments.tasks or robots.all_tasks()):
            print(row, flush=True)
            failures += not passes
    sys.exit(bool(failures))
