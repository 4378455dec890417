import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import linalg

from jaxrl._platform.lapack import prevent_hangs

# Each device's thread waits in a decomposition, and there is no other.
CROWDED = """
import jax, jax.numpy as jnp, jaxrl
jax.config.update("jax_num_cpu_devices", 4)

class Heavy(jaxrl.Environment):
    spec = jaxrl.EnvSpec(jaxrl.Box(-9, 9, (1,)), jaxrl.Discrete(2), 5)

    def reset(self, key, params):
        matrix = jnp.eye(48) * (1 + jax.random.uniform(key))
        return (), jnp.linalg.cholesky(matrix).mean()[None]

    def step(self, state, action, key, params):
        return (), jaxrl.TimeStep(self.reset(key, params)[1], 1.0)

agent = jaxrl.DQN(hidden=(4,), update_every=50, replay_size=3200, warmup_steps=0)
run = jaxrl.train(agent, Heavy(), steps=6400, num_envs=64, num_seeds=4, devices=4, progress=False)
print(run.summary["eval_return"])
"""
FUNCTIONS = {
    "cholesky": jnp.linalg.cholesky,
    "eig": linalg.eig,
    "eigh": linalg.eigh,
    "lu": linalg.lu,
    "qr": linalg.qr,
    "svd": linalg.svd,
    "solve": lambda x: jnp.linalg.solve(x, x[..., :3] + 1),
    "gradient": jax.grad(lambda x: jnp.linalg.slogdet(x)[1].sum()),
}


@pytest.mark.slow
def test_decompositions_on_as_many_devices_as_threads_do_not_hang(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "4")
    printed = subprocess.check_output([sys.executable, "-c", CROWDED], text=True, timeout=180)
    assert printed == "[5.0, 5.0, 5.0, 5.0]\n"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_large_batch_gives_what_each_matrix_gives_alone(name):
    prevent_hangs()
    roots = np.random.default_rng(0).normal(size=(5, 7, 12, 12)).astype(np.float32)
    matrices, function = roots @ roots.mT + np.eye(12, dtype=np.float32), jax.jit(FUNCTIONS[name])
    together = jax.device_get(jax.tree.leaves(function(matrices)))
    for index in np.ndindex(5, 7):
        for part, alone in zip(together, jax.tree.leaves(function(matrices[index])), strict=True):
            np.testing.assert_allclose(part[index], alone, rtol=1e-5, atol=1e-6)
