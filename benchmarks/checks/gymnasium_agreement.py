"""Compares the `mjx:` tasks with Gymnasium's, under a policy that PPO has trained on each.

The policy plays Gymnasium's task, and the kernel repeats 1,000 of those steps. An error is relative
to 1 + |Gymnasium's number|, and an observation's is that of its worst entry. Then the same policy
plays whole episodes of both. Runs are kept in --out.
"""

import argparse
from pathlib import Path

import gymnasium
import jax
import numpy as np

import jaxrl
from benchmarks.kept_runs import FIRST_SEED, train_or_resume
from benchmarks.peers.workers import hardware
from jaxrl.envs.tasks.mujoco.tasks import TASKS

STATES, EPISODES = 1000, 256
STEPS = "1M"


def record(name, act, count, **arguments):
    """Steps of Gymnasium's task: what came before each, the action, and the outcome."""
    env = gymnasium.make(name, **arguments)
    obs, _ = env.reset(seed=0)
    data, rows = env.unwrapped.data, []
    for _ in range(count):
        before = {x: getattr(data, x).copy() for x in ("qpos", "qvel", "xpos", "xipos")}
        action = act(obs)
        obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((before, action, obs, reward, terminated))
        if terminated or truncated:
            obs, _ = env.reset()
    return jax.tree.map(lambda *leaves: np.array(leaves), *rows)


def errors(env, recorded):
    """Each step's error of the observation and of the reward, and whether the end flags differ."""
    before, actions, obs, reward, terminated = recorded
    robot, key = env.task_object, jax.random.key(0)
    # As in the task's own steps, float32 holds the distance from a nearby origin.
    origin = np.zeros_like(before["qpos"])
    origin[:, : robot.task.travels_in] = before["qpos"][:, : robot.task.travels_in]
    near = {x: before[x].copy() for x in ("xpos", "xipos")}
    if robot.task.travels_in == 2:
        for places in near.values():
            places[..., :2] -= origin[:, None, :2]
    near |= {"qpos": before["qpos"] - origin, "qvel": before["qvel"]}

    def step(near, origin, action):
        state, _ = env.reset(key, env.params)
        position = robot.task.position(robot.moment(argparse.Namespace(**near)))
        state = state.replace(qpos=near["qpos"], qvel=near["qvel"], origin=origin)
        return env.step(state.replace(position=position), action, key, env.params)[1]

    outcome = jax.jit(jax.vmap(step))(near, origin, actions)
    of_obs = (abs(outcome.obs - obs) / (1 + abs(obs))).max(axis=1)
    return (
        of_obs,
        abs(outcome.reward - reward) / (1 + abs(reward)),
        outcome.terminated != terminated,
    )


def measure(name, episodes, out):
    flags = f"--env mjx:{name} --seed {FIRST_SEED} --steps {STEPS} --set eval_every=0"
    run = train_or_resume(out / name, "ppo", *flags.split())
    recorded = record(name, run.policy(), 10 * STATES)
    recorded = jax.tree.map(lambda leaf: leaf[::10], recorded)
    of_obs, of_reward, flags = errors(jaxrl.make_env(f"mjx:{name}"), recorded)
    here = run.score(EPISODES, eval_seed=1)["eval_return"][0]
    there = run.score(episodes, env=f"gym:{name}")["eval_return"][0]
    quantiles = [f"{x:.0e}" for of in (of_obs, of_reward) for x in np.quantile(of, [0.5, 0.99])]
    cells = name, *quantiles, str(flags.sum()), f"{here:,.1f}", f"{there:,.1f}"
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="ID")
    parser.add_argument("--episodes", type=int, default=32, help="in Gymnasium")
    parser.add_argument("--out", type=Path, default=Path("runs/gymnasium_agreement"))
    arguments = parser.parse_args()
    print(
        "| Task | Observation, median | 99% | Reward, median | 99% | Flags | Return | Gymnasium |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for task in arguments.tasks:
        print(measure(task, arguments.episodes, arguments.out), flush=True)
    print(f"\nHardware: {hardware()}")
