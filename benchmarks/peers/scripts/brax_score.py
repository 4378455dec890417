"""Train with Brax's own trainer for a fixed time, then score the deterministic policy.

Usage: brax_score.py SETUP SEED SECONDS. Prints one JSON line.
"""

import functools
import json
import sys
import time
from importlib.metadata import version

from brax import envs
from brax.training import acting
from brax.training.agents.ppo import train as ppo

# name: (environment, trainer, steps between looks at the clock)
SETUPS = {
    "reacher/notebook-ppo": (
        "reacher",
        functools.partial(
            ppo.train,
            reward_scaling=5,
            action_repeat=4,
            unroll_length=50,
            num_minibatches=32,
            num_updates_per_batch=8,
            discounting=0.95,
            learning_rate=3e-4,
            entropy_cost=1e-3,
            num_envs=2048,
            batch_size=256,
        ),
        1_638_400,
    ),
}
LOOKS = 1000


class TimeUpError(Exception):
    """Carries the final score out of the trainer, which has no other way to stop."""


def main(setup, seed, seconds):
    env_name, trainer, steps_per_look = SETUPS[setup]
    start = time.perf_counter()
    progress = {"steps": 0}

    class EvaluateAtDeadline(acting.Evaluator):
        """Spends none of the trainer's time on evaluation, and lets it finish its last epoch."""

        def run_evaluation(self, *args, **kwargs):
            elapsed = time.perf_counter() - start
            if elapsed < seconds:
                return {}
            raise TimeUpError(
                float(super().run_evaluation(*args, **kwargs)["eval/episode_reward"]), elapsed
            )

    acting.Evaluator = EvaluateAtDeadline
    try:
        trainer(
            environment=envs.get_environment(env_name, backend="spring"),
            num_timesteps=steps_per_look * LOOKS,
            num_evals=LOOKS + 1,
            episode_length=1000,
            normalize_observations=True,
            deterministic_eval=True,
            num_eval_envs=128,
            seed=seed,
            progress_fn=lambda steps, _: progress.update(steps=int(steps)),
        )
    except TimeUpError as result:
        score, elapsed = result.args
    versions = {name: version(name) for name in ("brax", "jax")}
    steps = progress["steps"] + steps_per_look
    print(json.dumps({"score": score, "seconds": elapsed, "steps": steps, "versions": versions}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
