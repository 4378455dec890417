"""Random numbers that are cheap inside a compiled loop.

On a CPU, JAX lowers every draw and every split of a key to a small `while` loop of some forty
kernels. An iteration has a dozen of them, which take more time, to run and to compile, than its
networks do. `fused` keys give the same bits from straight-line code, which XLA makes one kernel.
This can go once JAX unrolls Threefry on a CPU.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from jaxrl.core.types import Key

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_STANDARD = "threefry2x32"


def _threefry(key: jax.Array, counter: jax.Array) -> Sequence[jax.Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011), of the blocks (0, counter)."""
    words = (lax.index_in_dim(key, index, keepdims=False) for index in (0, 1))
    results: Sequence[jax.Array] = _threefry_p.bind(
        *(lax.broadcast(word, counter.shape) for word in words), counter
    )
    return results


def _lower_threefry(context: Any, first: Any, second: Any, counter: Any) -> list[Any]:
    """Writes the rounds directly: tracing them for every shape took a third of all lowering."""

    @functools.cache
    def constant(number: int) -> Any:
        scalar = mlir.ir_constant(np.uint32(number))
        return hlo.broadcast_in_dim(counter.type, scalar, mlir.dense_int_array([]))

    words = first, second, hlo.xor(hlo.xor(first, second), constant(_KEY_PARITY))
    left, right = first, hlo.add(counter, second)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = hlo.add(left, right)
            high = hlo.shift_left(right, constant(bits))
            low = hlo.shift_right_logical(right, constant(32 - bits))
            right = hlo.xor(hlo.or_(high, low), left)
        left = hlo.add(left, words[group % 3])
        right = hlo.add(right, hlo.add(words[(group + 1) % 3], constant(group)))
    return [left, right]


def _batched_threefry(axis: Any, operands: Sequence[Any], dims: Sequence[Any]) -> Any:
    pairs = zip(operands, dims, strict=True)
    batched = [batching.bdim_at_front(x, dim, axis.size) for x, dim in pairs]
    return _threefry_p.bind(*batched), (0, 0)


# Its operands are the key's two words and the counters, all of one shape.
_threefry_p = Primitive("unrolled_threefry")
_threefry_p.multiple_results = True
_threefry_p.def_impl(jax.disable_jit(False)(jax.jit(_threefry_p.bind)))
_threefry_p.def_abstract_eval(lambda first, second, counter: (counter, counter))
batching.fancy_primitive_batchers[_threefry_p] = _batched_threefry
mlir.register_lowering(_threefry_p, _lower_threefry)


def _counters(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _computed_once(*parts: jax.Array, axis: int) -> jax.Array:
    """Concatenates the parts, so that XLA does not copy Threefry's rounds into every consumer.

    XLA does not copy a concatenation, and the barrier keeps it from being simplified away.
    """
    joined = jnp.concatenate(parts, axis)
    # On an accelerator, the rounds cost less than the launch of their own kernel.
    return lax.optimization_barrier(joined) if jax.default_backend() == "cpu" else joined


def _fold_in(key: jax.Array, data: ArrayLike) -> jax.Array:
    left, right = _threefry(key, jnp.asarray(data, jnp.uint32))
    return _computed_once(left[..., None], right[..., None], axis=-1)


def _bits(key: jax.Array, width: int, counters: jax.Array) -> jax.Array:
    left, right = _threefry(key, counters)
    if width == 64:
        return jnp.bitwise_or(left.astype(jnp.uint64) << 32, right.astype(jnp.uint64))
    bits = _computed_once((left ^ right).ravel(), key[:1], axis=0)[:-1]
    return jnp.asarray(bits.reshape(counters.shape), f"uint{width}")


_FUSED = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl=_STANDARD)),
    split=lambda key, shape: _fold_in(key, _counters(shape)),
    random_bits=lambda key, width, shape: _bits(key, width, _counters(shape)),
    fold_in=_fold_in,
    name="fused_threefry",
    tag="fused",
)


def _with_part(keys: jax.Array, part: ArrayLike) -> jax.Array:
    return jnp.concatenate([keys, jnp.full((*keys.shape[:-1], 1), part, jnp.uint32)], axis=-1)


def _part_of_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    return _bits(key, width, _counters(shape) + key[2] * math.prod(shape))


# A fused key whose third word is the part's index, which all derived keys inherit.
_PART = jax.extend.random.define_prng_impl(
    key_shape=(3,),
    seed=lambda seed: _with_part(jax.random.key_data(jax.random.key(seed, impl=_STANDARD)), 0),
    split=lambda key, shape: _with_part(_fold_in(key, _counters(shape)), key[2]),
    random_bits=_part_of_bits,
    fold_in=lambda key, data: _with_part(_fold_in(key, data), key[2]),
    name="part_of_threefry",
    tag="part",
)


def part_of_draws(key: Key, part: ArrayLike) -> Key:
    """A key whose draws of `[n, ...]` are the `part`-th n rows of the longer draws of `key`.

    Other generators than Threefry get independent draws instead.
    """
    key = fused(key)
    if jax.random.key_impl(key) not in (_FUSED, _PART):
        return jax.random.fold_in(key, part)
    data = _with_part(jax.random.key_data(key)[:2], part)
    part_key: Key = jax.random.wrap_key_data(data, impl=_PART)
    return part_key


def fused(key: Key) -> Key:
    """A key that draws the same bits by straight-line code. Other generators pass unchanged."""
    is_standard = jax.random.key_impl(key) == _STANDARD
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_FUSED) if is_standard else key


def standard(key: Key) -> Key:
    """Undoes `fused` and `part_of_draws`, for users' code: `poisson` takes standard keys only."""
    is_ours, data = jax.random.key_impl(key) in (_FUSED, _PART), jax.random.key_data(key)
    return jax.random.wrap_key_data(data[..., :2], impl=_STANDARD) if is_ours else key


def takes_fused_keys(kind: type) -> bool:
    """Whether a class itself sets `takes_fused_keys`. A subclass may draw otherwise."""
    return bool(vars(kind).get("takes_fused_keys"))


def key_for(receiver: object, key: Key) -> Key:
    """The key to pass to `receiver`: a standard key, unless its class takes fused ones."""
    if takes_fused_keys(type(receiver)):
        return key
    if jax.random.key_impl(key) == _PART:
        # Otherwise all replicas would draw the same noise.
        key = jax.random.fold_in(key, jax.random.key_data(key)[2])
    return standard(key)


def shuffled_indices(key: Key, size: int) -> jax.Array:
    """A random permutation of 0..size-1.

    It sorts single words, with random bits above the index. That is several times quicker on a
    CPU than `jax.random.permutation`, which sorts pairs, twice. Ties keep their order, so a size
    that leaves few random bits falls back to `jax.random.permutation`.
    """
    index_bits = (size - 1).bit_length()
    if index_bits > 16:
        return jax.random.permutation(key, size)
    words = (jax.random.bits(key, (size,), jnp.uint32) << index_bits) | _counters((size,))
    return jnp.asarray(jnp.sort(words, stable=False) & (2**index_bits - 1), jnp.int32)
