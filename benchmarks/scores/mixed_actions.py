"""Trains PPO on a task with a gear and a throttle, and plays its ONNX files beside a controller."""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
import onnxruntime

import jaxrl
from benchmarks.gearbox import Gearbox
from benchmarks.kept_runs import FIRST_SEED, describe_scores
from benchmarks.peers.workers import hardware
from jaxrl.export import write_controller

EPISODES = 100
STEPS = 500_000


def mean_return(act):
    """Plays whole episodes side by side. `act` maps a batch of observations to actions."""
    env = Gearbox()
    keys = jax.random.split(jax.random.key(0), EPISODES)
    step = jax.jit(jax.vmap(env.step, (0, 0, 0, None)))
    state, obs = jax.vmap(env.reset, (0, None))(keys, None)
    total = 0.0
    for _ in range(env.spec.max_episode_steps):
        state, outcome = step(state, act(obs), keys, None)
        obs = outcome.obs
        total += float(outcome.reward.mean())
    return total


def through_onnx(policy):
    """The policy as onnxruntime plays its exported file."""
    with tempfile.TemporaryDirectory() as folder:
        write_controller(policy, Path(folder) / "policy.onnx")
        session = onnxruntime.InferenceSession(Path(folder) / "policy.onnx")

    def act(obs):
        gear, throttle = session.run(["action.gear", "action.throttle"], {"obs": np.asarray(obs)})
        return {"gear": gear, "throttle": throttle}

    return act


def controller_return():
    return mean_return(jax.jit(jax.vmap(Gearbox().control)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first of three")
    first = parser.parse_args().seed
    run = jaxrl.train("ppo", Gearbox(), steps=STEPS, seed=first, num_seeds=3, eval_every=0)
    reference = controller_return()
    returns = [mean_return(through_onnx(run.policy(seed))) for seed in range(first, first + 3)]
    print(f"The controller: {reference:.1f}")
    print(f"PPO through ONNX: {describe_scores(returns, '.1f')}")
    print(f"Its share: {describe_scores([x / reference for x in returns], '.0%')}")
    print(f"\nHardware: {hardware()}")
