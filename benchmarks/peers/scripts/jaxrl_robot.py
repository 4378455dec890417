"""Trains PPO's preset on one of Playground's robots, and scores it on the nominal model."""

import json
import time

from common import read_job


def cube_distances(run, episodes):
    """How far PandaPickCube's cube ends from its goal, in metres."""
    import jax
    import numpy as np

    import jaxrl

    envs = jaxrl.VectorEnv(run.make_env(), episodes)
    policy = run.policy()
    key = jax.random.key(1)
    now = jax.jit(envs.reset)(key)
    advance = jax.jit(envs.advance)
    for _ in range(envs.spec.max_episode_steps):
        now, _ = advance(now, policy(now.obs), key)
    # These numbers are the goal's position less the cube's.
    return np.linalg.norm(now.obs[:, 49:52], axis=1)


def train(job):
    began = time.perf_counter()
    from jaxrl.cli.startup import speed_up_process

    speed_up_process()
    import jaxrl
    from benchmarks.robots import menagerie

    with menagerie():
        task = f"playground:{job['task']}"
        run = jaxrl.train("ppo", task, seed=job["seed"], progress=False, **job["settings"])
        result = {"steps": run.summary["steps"], "seconds": round(time.perf_counter() - began)}
        result["return"] = float(run.score(job["episodes"], eval_seed=1)["eval_return"][0])
        if job["task"] == "PandaPickCube":
            result["within 5 cm"] = float((cube_distances(run, job["episodes"]) < 0.05).mean())
    return result


if __name__ == "__main__":
    print(json.dumps(train(read_job())))
