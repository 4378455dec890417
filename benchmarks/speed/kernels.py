"""Times kernels against `env.kernel=false`: the physics alone, PPO, and the start-up."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import mujoco
import mujoco.rollout
import numpy as np

from benchmarks import robots
from benchmarks.peers.workers import hardware, with_cache_in
from benchmarks.speed.stopwatch import LOG, timed_rows, train_command
from jaxrl._platform.machine import usable_cores
from jaxrl.cli.startup import speed_up_process
from jaxrl.envs.adapters.brax_family import physics_of

# As in PPO's presets.
ENVS = 128
ITERATION = 32 * ENVS
STEPS = 20
ROUNDS = 5
TRAINED = ["brax:ant", "playground:CheetahRun"]
PATHS = {"kernel": True, "XLA": False}


def rollout(env, actions):
    def step(states, actions):
        return jax.vmap(lambda s, a: env.step(s, a, None, None)[0])(states, actions), None

    return jax.jit(lambda states: jax.lax.scan(step, states, actions)[0])


def rollout_in_c(env, states, actions):
    """MuJoCo's own library on the same model, states and cores, without observations or rewards."""
    is_brax = hasattr(env, "brax_env")
    model = env.brax_env.sys.mj_model if is_brax else env.playground_env.mj_model
    data = states.pipeline_state if is_brax else states.data
    seconds = (env.brax_env if is_brax else env.playground_env).dt
    controls = np.repeat(actions.swapaxes(0, 1), round(float(seconds) / model.opt.timestep), axis=1)
    start = np.column_stack([data.time, data.qpos, data.qvel, data.act]).astype(float)
    workers = [mujoco.MjData(model) for _ in range(usable_cores())]
    return lambda _: mujoco.rollout.rollout(model, workers, start, controls, persistent_pool=True)


def physics_row(task):
    """Times random actions from warmed-up states, alternating between the simulators."""
    envs = {name: physics_of(robots.make(task, kernel=kernel)) for name, kernel in PATHS.items()}
    fused = envs["kernel"]
    shape = STEPS, ENVS, *fused.spec.action_space.shape
    actions = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    runs = {name: rollout(env, actions) for name, env in envs.items()}
    keys = jax.random.split(jax.random.key(0), ENVS)
    states = runs["kernel"](jax.jit(jax.vmap(lambda key: fused.reset(key, None)[0]))(keys))
    assert fused.runs_on() == "kernel", fused.path()
    if getattr(fused, "backend", "mjx") == "mjx":
        runs["C"] = rollout_in_c(fused, states, actions)

    speeds = {name: [] for name in runs}
    for run in runs.values():
        jax.block_until_ready(run(states))
    for _ in range(ROUNDS):
        for name, run in runs.items():
            speeds[name].append(steps_per_second(run, states))
    ours, xla, *in_c = map(statistics.median, speeds.values())
    beside = f"{in_c[0]:,.0f} | {ours / in_c[0]:.1f}" if in_c else " | "
    return f"| {task} | {ours:,.0f} | {xla:,.0f} | {ours / xla:.1f} | {beside} |"


def steps_per_second(run, states, seconds=0.15):
    began = time.perf_counter()
    calls = 0
    while time.perf_counter() < began + seconds:
        jax.block_until_ready(run(states))
        calls += 1
    return calls * STEPS * ENVS / (time.perf_counter() - began)


def report_physics(tasks):
    print("| Task | Kernel, steps/s | XLA | Ratio | MuJoCo in C | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    speed_up_process()
    # A process each, or compiled programs pile up.
    with multiprocessing.get_context("spawn").Pool(1, speed_up_process, maxtasksperchild=1) as pool:
        for row in pool.imap(physics_row, tasks):
            print(row, flush=True)


def seconds_to_first_row(env_id, kernel, cache):
    command = train_command("ppo", env_id, steps=2 * ITERATION, log_every=1, **kernel)
    with timed_rows(command, cache=cache) as rows:
        # To the end, so that the cache is written.
        return next(row for row in list(rows) if row["steps"])["clock"]


def speed_and_megabytes(env_id, kernel, cache):
    """Long enough for every environment to reach its time limit, and start again, three times."""
    command = train_command("ppo", env_id, steps=100 * ITERATION, eval_every=0, **kernel)
    with tempfile.TemporaryDirectory() as scratch:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=scratch, env=with_cache_in(cache), **quiet) as process:
            _, _, usage = os.wait4(process.pid, 0)
        summary = json.loads(Path(scratch, LOG.parent, "summary.json").read_text())
    return summary["steps_per_second"], usage.ru_maxrss / 1024


def training_figures(env_id, kernel):
    setting = {"env.kernel": kernel}
    with tempfile.TemporaryDirectory() as cache:
        cold, second = (seconds_to_first_row(env_id, setting, cache) for _ in range(2))
        return *speed_and_megabytes(env_id, setting, cache), cold, second


def report_training(repeats):
    names = "PPO, steps/s", "Peak MB", "First step, cold, s", "First step, second run, s"
    print("| Task | Figure | Kernel | XLA | Ratio |\n|---|---|--:|--:|--:|")
    for env_id in TRAINED:
        figures = [[training_figures(env_id, x) for x in PATHS.values()] for _ in range(repeats)]
        for name, ours, xla in zip(names, *np.median(figures, axis=0), strict=True):
            print(
                f"| {env_id} | {name} | {ours:,.1f} | {xla:,.1f} | {ours / xla:.2f} |", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="such as ant/spring or CheetahRun; by default all")
    parser.add_argument("--only", choices=["physics", "training"])
    parser.add_argument("--repeats", type=int, default=1, help="repetitions of each training run")
    arguments = parser.parse_args()
    if arguments.only != "physics":
        report_training(arguments.repeats)
    if arguments.only != "training":
        report_physics(arguments.tasks or robots.all_tasks())
    print(f"Hardware: {hardware()}")
