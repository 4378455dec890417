"""The suite for a GPU or TPU.

Its parts: agreement with the CPU, a save and a resume, throughput, the physics' kernel against XLA,
and Brax's hopper and ant, beside Brax's own trainers. It runs on JAX's default device, and needs
nothing but jaxrl. `--small` tries it out on a CPU, where there is no agreement to check.
"""

import argparse
import contextlib
import functools
import math
import shutil
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxrl
from benchmarks.kept_runs import FIRST_SEED
from benchmarks.peers import brax_trainers
from benchmarks.peers.brax_trainers import EnoughError
from jaxrl._platform.compilation import compiler_options
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.runs.config.presets import ACCELERATOR
from jaxrl.runs.progress import this_machine

ALGORITHMS = {"td3": jaxrl.TD3, "sac": jaxrl.SAC, "ppo": jaxrl.PPO}
TOLERANCE = 1e-3
# task: (the steps, or the preset's; the score at which to stop)
GOALS = {"brax:hopper": (1_000_000, math.inf), "brax:ant": (None, 5000)}
PHYSICS = {"brax:ant": ({"backend": "spring"}, 4096), "playground:CheetahRun": ({}, 2048)}
PARTS = ["resume", "throughput", "physics", "learning", "peers"]
LONGEST_TRAINING = 40
SMALL = {"num_envs": 4, "batch_size": 8, "update_every": 4, "hidden": (8,), "critic_hidden": (8,)}

train = functools.partial(jaxrl.train, seed=FIRST_SEED, progress=False)
show = functools.partial(print, flush=True)


def find_accelerator():
    """JAX's default device, or None if that is a CPU, which would agree with itself."""
    device = jax.devices()[0]
    return None if device.platform == "cpu" else device


def disagreement(algorithm, device):
    """The largest difference from the CPU's losses over a few updates; relative if above 1."""
    agent = ALGORITHMS[algorithm](matmul_precision="float32", update_every=16, batch_size=64)
    agent = agent if algorithm == "ppo" else agent.replace(warmup_steps=0, replay_size=1000)

    def losses(device):
        with jax.default_device(device):
            run = jaxrl.make_train(agent, "Pendulum-v1", steps=256, num_envs=4)
            _, metrics = jax.jit(run)(jax.random.key(0))
        return np.array([metrics["actor_loss"], metrics["critic_loss"]])

    here, on_cpu = losses(device), losses(jax.devices("cpu")[0])
    return float((np.abs(here - on_cpu) / np.maximum(np.abs(on_cpu), 1)).max())


def drift_of_a_resume(algorithm):
    """The largest difference in any weight, between a whole run and one resumed from its middle."""
    agent = ALGORITHMS[algorithm](update_every=16, batch_size=64, hidden=(16,))
    agent = agent if algorithm == "ppo" else agent.replace(warmup_steps=0, replay_size=1000)
    sizes = {"steps": 512, "num_envs": 4, "checkpoint_every": 256, "eval_every": 0}
    with tempfile.TemporaryDirectory() as scratch:
        whole = train(agent, "Pendulum-v1", out=Path(scratch, "run"), **sizes)
        shutil.rmtree(whole.path / "checkpoints" / "512")
        (whole.path / "summary.json").unlink()
        resumed = jaxrl.resume(whole.path, progress=False)
    weights = (jax.tree.leaves(run.agent_state.actor.params) for run in (whole, resumed))
    return float(np.max([np.abs(a - b).max() for a, b in zip(*weights, strict=True)]))


def physics_speed(task, num_envs, *, kernel, steps):
    """Steps/s of the physics alone, under constant actions, and what has run it."""
    env = physics_of(jaxrl.make_env(task, kernel=kernel, **PHYSICS[task][0]))
    action = np.full(env.spec.action_shape, 0.3, np.float32)
    step = jax.vmap(lambda state: env.step(state, action, None, None)[0])
    keys = jax.random.split(jax.random.key(0), num_envs)
    states = jax.jit(jax.vmap(lambda key: env.reset(key, None)[0]))(keys)
    rollout = jax.jit(lambda states: jax.lax.fori_loop(0, steps, lambda _, x: step(x), states))
    run = rollout.lower(states).compile(compiler_options(jax.default_backend()))
    states = jax.block_until_ready(run(states))
    began = time.perf_counter()
    jax.block_until_ready(run(states))
    return num_envs * steps / (time.perf_counter() - began), env.runs_on()


def throughput(num_envs, num_seeds, iterations):
    """Steps/s of PPO on CartPole, with 4 epochs of 4 minibatches on rollouts of 32 steps."""
    agent = jaxrl.PPO(update_every=32, epochs=4, batch_size=8 * num_envs)
    sizes = {"steps": 32 * num_envs * iterations, "num_envs": num_envs, "num_seeds": num_seeds}
    return train(agent, "CartPole-v1", eval_every=0, **sizes).summary["steps_per_second"]


def learn(algorithm, task, *, small):
    """The last row with a score, of a run with the accelerator's preset."""
    steps, goal = GOALS[task]
    settings = {"preset": f"{task},{ACCELERATOR}"} | ({"steps": steps} if steps else {})
    if small:
        settings |= SMALL | {"steps": 64, "eval_episodes": 2, "env.max_episode_steps": 5}
        settings |= {} if algorithm == "ppo" else {"warmup_steps": 16, "replay_size": 64}
    rows = []

    def note(row):
        if row.get("eval_return") is not None:
            rows.append(row)
            if row["eval_return"] >= goal or row["seconds"] > LONGEST_TRAINING:
                raise EnoughError

    with contextlib.suppress(EnoughError):
        train(algorithm, task, callback=note, **settings)
    return rows[-1]


def report_throughput(*, small):
    show("\n| Environments | Seeds | Steps/s |\n|--:|--:|--:|")
    full = [(64, 1), (1024, 1), (16_384, 1), (64, 16), (64, 256)]
    for sizes in [(4, 2)] if small else full:
        show(f"| {sizes[0]} | {sizes[1]} | {throughput(*sizes, 2 if small else 200):,.0f} |")


def report_physics(*, small):
    show("\n| Task | Environments | Physics | Steps/s | XLA | Ratio |\n|---|--:|---|--:|--:|--:|")
    for task, (_, full) in PHYSICS.items():
        num_envs, steps = (8, 2) if small else (full, 200)
        ours, path = physics_speed(task, num_envs, kernel=True, steps=steps)
        xla, _ = physics_speed(task, num_envs, kernel=False, steps=steps)
        show(f"| {task} | {num_envs:,} | {path} | {ours:,.0f} | {xla:,.0f} | {ours / xla:.1f} |")


def report_learning(asked):
    def show_row(task, name, row):
        show(
            f"| {task} | {name} | {row['steps']:,} | {row['eval_return']:,.0f} "
            f"| {row['seconds']:.1f} | {row['steps_per_second']:,.0f} |"
        )

    show("\n| Task | Algorithm | Steps | Score | Seconds | Steps/s |\n|---|---|--:|--:|--:|--:|")
    for task in asked.tasks:
        for name in asked.algorithms if "learning" in asked.parts else ():
            show_row(task, name, learn(name, task, small=asked.small))
        if "peers" in asked.parts:
            name, row = brax_trainers.learn(task, *GOALS[task], LONGEST_TRAINING, small=asked.small)
            show_row(task, name, row)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--tasks", nargs="*", choices=GOALS, default=list(GOALS))
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    asked, began = parser.parse_args(arguments), time.perf_counter()

    device = find_accelerator()
    if device is None and not asked.small:
        raise SystemExit("JAX finds no GPU or TPU; --small tries the suite out on a CPU")

    show(f"{this_machine(1)}\n")
    differences = {}
    if device is None:
        show("Agreement was not checked: JAX finds no GPU or TPU to compare with the CPU.")
    for name in asked.algorithms:
        if device is not None:
            differences[name, "this device and the CPU"] = disagreement(name, device)
        if "resume" in asked.parts:
            differences[name, "a whole run and a resumed one"] = drift_of_a_resume(name)
    show("\n| Algorithm | Between | Difference |\n|---|---|--:|")
    for (name, between), difference in differences.items():
        show(f"| {name} | {between} | {difference:.1e} |")

    if "throughput" in asked.parts:
        report_throughput(small=asked.small)
    if "physics" in asked.parts:
        report_physics(small=asked.small)
    report_learning(asked)
    show(f"\nThe suite took {time.perf_counter() - began:.0f} s.")
    for (_, between), difference in differences.items():
        if not difference <= TOLERANCE:
            raise SystemExit(f"{between} differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
