"""JAX's default random numbers, bit for bit: Threefry-2x32 with 20 rounds (Salmon et al. 2011)."""

import math
from collections.abc import Sequence

from jaxrl.kernels.simulator.graph import UINT, Array, Node, array_of, key_of

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def seed(number: Node) -> Node:
    """The key of an integer seed, as in `jax.random.key`."""
    word = number.to(UINT)
    return key_of(word.like(0), word)


def fold_in(key: Node, data: Node | int) -> Node:
    """`jax.random.fold_in` on nodes: the encryption of the block (0, data)."""
    first, second = key.args
    words = first, second, first ^ second ^ _KEY_PARITY
    left = first
    right = second + data
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = ((right << bits) | (right >> (32 - bits))) ^ left
        left = left + words[group % 3]
        right = right + (words[(group + 1) % 3] + group)
    return key_of(left, right)


def split(keys: Array, shape: Sequence[int]) -> Array:
    """`jax.random.split` on nodes. The result has the shape `(*keys.shape, *shape)`."""
    new = [fold_in(key, counter) for key in keys.flat for counter in range(math.prod(shape))]
    return array_of(new, (*keys.shape, *shape))


def bits(keys: Array, shape: Sequence[int]) -> Array:
    """`jax.random.bits` on nodes, as 32-bit words."""
    new = split(keys, shape)
    return array_of([key.args[0] ^ key.args[1] for key in new.flat], new.shape)
