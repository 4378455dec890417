"""Trains Rejax in one compiled call, and logs deterministic scores from within it."""

import jax
import jax.numpy as jnp
import rejax
from common import EVAL_EPISODES, log_score, read_job
from rejax.evaluate import evaluate


def noise_free(actor, obs):
    """Rejax's own evaluation samples its policies."""
    if not hasattr(actor, "_action_dist"):
        return actor(obs)
    mode = actor._action_dist(obs).mode()  # noqa: SLF001 - There is no public way.
    if hasattr(actor, "action_scale"):
        return actor.action_loc + actor.action_scale * jnp.tanh(mode)
    return jnp.clip(mode, *actor.action_range) if hasattr(actor, "action_range") else mode


def score(algorithm, state, key):
    def act(obs, _):
        if algorithm.normalize_observations:
            obs = algorithm.normalize_obs(state.obs_rms_state, obs)
        return algorithm.actor.apply(state.actor_ts.params, obs[None], method=noise_free).squeeze()

    env, params = algorithm.env, algorithm.env_params
    _, returns = evaluate(act, key, env, params, EVAL_EPISODES, params.max_steps_in_episode)
    jax.debug.callback(log_score, returns.mean())
    return ()


job = read_job()
_, name, seed = map(job.pop, ("library", "algorithm", "seed"))
job["env"] = job["env"].removeprefix("gymnax:").replace(":", "/")
algorithm = getattr(rejax, name).create(skip_initial_evaluation=True, **job)
train = jax.jit(algorithm.replace(eval_callback=score).train)
jax.block_until_ready(train(jax.random.PRNGKey(seed)))
