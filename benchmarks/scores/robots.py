import numpy as np, jax, jaxrl
def cube_distances(run, episodes=256):
    """How far the cube ends from its goal."""
    envs = jaxrl.VectorEnv(run.make_env(), episodes)
    policy = run.policy()
    key = jax.random.key(1)
    now = jax.jit(envs.reset)(key)
    advance = jax.jit(envs.advance)
    for _ in range(envs.spec.max_episode_steps):
        now, _ = advance(now, policy(now.obs), key)
    return np.linalg.norm(now.obs[:, 49:52], axis=1)
