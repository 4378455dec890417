"""Times `jaxrl.train` by its own log, so that the cost of logging counts."""

import resource
import sys

import numpy as np
from common import read_job, write_result

import jaxrl
from jaxrl.cli.cpu_devices import provide_cpu_devices
from jaxrl.cli.startup import speed_up_process

job = read_job()
# As the command does.
speed_up_process()
provide_cpu_devices(job["env"], job)
agent_class = {"td3": jaxrl.TD3, "sac": jaxrl.SAC, "ppo": jaxrl.PPO}[job.pop("algorithm")]
env, timed_steps, warmup_steps = job.pop("env"), job.pop("steps"), job.get("warmup_steps", 0)
del job["library"]
if env.startswith("brax:"):
    job["env.backend"] = "spring"
run = jaxrl.train(
    agent_class(normalize_obs=False),
    env,
    steps=warmup_steps + timed_steps,
    log_every=timed_steps // 50,
    eval_every=0,
    eval_episodes=1,
    progress=False,
    **job,
)
# The evaluation compiles beside the first rows, and runs before the last.
steps, seconds = run.metrics["steps"][0], run.metrics["seconds"][0]
first = np.argmax(steps > warmup_steps + timed_steps // 5)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
write_result(
    ["jax", "flax", "optax"],
    speed=len(run.seeds) * (steps[-2] - steps[first]) / (seconds[-2] - seconds[first]),
    compile_seconds=run.summary["compile_seconds"],
    peak_bytes=peak if sys.platform == "darwin" else peak * 1024,
    device=run.summary["device"],
)
