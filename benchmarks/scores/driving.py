"""Trains the driving preset on fresh seeds, with and without its schedule and its penalty.

Every policy is evaluated on the same 200 layouts. Runs are kept in --out.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from benchmarks.kept_runs import FIRST_SEED, train_or_resume
from benchmarks.peers.workers import hardware
from jaxrl.envs.tasks.driving.world import Boxes
from jaxrl.runs.storage.checkpoint import MEMORY, read_newest
from jaxrl.runs.storage.folder import RunFolder

ENV = jaxrl.make_env("Driving-v0")
LAYOUTS, SEEDS, LAYOUT_SEED = 200, 3, 2**30
IMAGES = ("depth", "map")
VARIANTS = {
    "preset": [],
    "no-schedule": ["cosine_amplitude=none"],
    "uniform-warm-up": ["cosine_amplitude=none", "random_warmup=true"],
    "no-penalty": ["saturation_penalty=none"],
}


def straight(speed, state):
    now, _, cos, sin, *_ = state.obs["odometry"]
    pedal = jnp.where(15 * now < speed, 0.7, -0.45)
    return jnp.stack([pedal, jnp.clip(3 * jnp.arctan2(sin, cos), -1, 1)])


def as_it_is(state):
    return state.obs


def blanked(names, state):
    return state.obs | {name: jnp.zeros_like(state.obs[name]) for name in names}


def without_boxes(state):
    """Unlike zeros, these are images of a kind that the policy has seen."""
    far = Boxes(*(corner + 1e4 for corner in state.boxes))
    _, empty = ENV.start(state.car, state.goal, far, ENV.params)
    return state.obs | {name: empty[name] for name in IMAGES}


SIGHTS = {
    "as they are": as_it_is,
    "all zeros": functools.partial(blanked, IMAGES),
    "depth zeros": functools.partial(blanked, ["depth"]),
    "map zeros": functools.partial(blanked, ["map"]),
    "of an empty field": without_boxes,
}


def play(driver):
    """Means over the layouts: each outcome, the steps, and the fraction of actions beyond ±0.9."""

    def episode(key):
        def step(carried):
            state, sums, _ = carried
            action = driver(state)
            state, outcome = ENV.step(state, action, key, ENV.params)
            fresh = {**outcome.info, "steps": 1, "saturated": jnp.mean(jnp.abs(action) > 0.9)}
            is_over = outcome.terminated | (state.steps >= ENV.spec.max_episode_steps)
            return state, jax.tree.map(jnp.add, sums, fresh), is_over

        sums = dict.fromkeys(("is_success", "collision", "stall", "steps", "saturated"), 0.0)
        start = ENV.reset(key, ENV.params)[0], sums, False
        return jax.lax.while_loop(lambda carried: ~carried[2], step, start)[1]

    sums = jax.vmap(episode)(jax.random.split(jax.random.key(LAYOUT_SEED), LAYOUTS))
    means = jax.tree.map(jnp.mean, sums)
    return means | {"saturated": means["saturated"] / means["steps"]}


@functools.partial(jax.jit, static_argnums=2)
def play_trained(agent, agent_state, sight):
    def driver(state):
        obs = jax.tree.map(lambda part: part[None], sight(state))
        return agent.act(agent_state, obs, (), jax.random.key(0), explore=False)[0][0]

    return play(driver)


def figures(runs, sight=as_it_is):
    each = [play_trained(run.agent, run.policy().state, sight) for run in runs]
    return jax.tree.map(lambda *values: np.array(values), *each)


def bytes_per_distinct_byte(run):
    """The replay buffer's size, divided by that of the distinct frames in it."""

    def size(checkpoint):
        arrays = checkpoint.read(name for name in checkpoint.shapes if name.startswith(MEMORY))
        return sum(array.nbytes for array in arrays.values())

    with tempfile.TemporaryDirectory() as folder:
        rows = run.save_replay(path := Path(folder) / "replay.npz")
        with np.load(path) as file:
            stacks = [
                np.hstack([file[f"{x}.{name}"].reshape(4 * rows, -1) for name in IMAGES])
                for x in ("obs", "next_obs")
            ]
    distinct = {frame.tobytes() for frames in stacks for frame in frames}
    return read_newest(RunFolder(run.path), size) / sum(map(len, distinct)), rows


def train(variant, out):
    settings = [word for setting in VARIANTS[variant] for word in ("--set", setting)]
    return [
        train_or_resume(
            out / f"{variant}-{seed}", "td3", "--env", "Driving-v0", "--seed", str(seed), *settings
        )
        for seed in range(FIRST_SEED, FIRST_SEED + SEEDS)
    ]


def listed(values, form=".1%"):
    return ", ".join(f"{value:{form}}" for value in values)


def report_variant(variant, runs):
    own = figures(runs)
    on_the_way = [np.nanmean(run.metrics["eval_success_rate"]) for run in runs]
    print(
        f"| {variant} | {listed(own['is_success'])} | {listed(on_the_way, '.0%')} "
        f"| {own['collision'].mean():.1%} | {own['stall'].mean():.1%} "
        f"| {own['steps'].mean():.1f} | {own['saturated'].mean():.1%} |"
    )


def report_preset(runs):
    print("\n| Policy | Success rate |\n|---|---|")
    for name, sight in SIGHTS.items():
        print(f"| The preset, images {name} | {listed(figures(runs, sight)['is_success'])} |")
    steer = jax.jit(lambda speed: play(functools.partial(straight, speed))["is_success"])
    print(f"| Straight at the goal, at 2, 5 and 10 m/s | {listed(map(steer, (2, 5, 10)))} |")
    seconds = [run.summary["compile_seconds"] + run.summary["wall_seconds"] for run in runs]
    print(f"\nSeconds per seed, with compilation: {listed(seconds, '.0f')}")
    for ratio, rows in map(bytes_per_distinct_byte, runs):
        print(f"Replay buffer of {rows:,} transitions: {ratio:.3f} times its distinct frames")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--out", type=Path, default=Path("runs/driving"))
    arguments = parser.parse_args()
    trained = {variant: train(variant, arguments.out) for variant in arguments.variants}
    print("| Variant | Success rate | In training | Collision | Stall | Steps | Saturated |")
    print("|---|---|---|--:|--:|--:|--:|")
    for variant, runs in trained.items():
        report_variant(variant, runs)
    if "preset" in trained:
        report_preset(trained["preset"])
    print(f"\nHardware: {hardware()}")
