"""Measures the best FLOP/s that JAX reaches in a large float32 matmul."""

import jax
import jax.numpy as jnp
from common import seconds_for, write_result

SIDE = 1024

multiply, matrix = jax.jit(jnp.matmul), jnp.ones((SIDE, SIDE))
times = [seconds_for(lambda: multiply(matrix, matrix).block_until_ready()) for _ in range(60)]
write_result(["jax"], flops=2 * SIDE**3 / min(times))
