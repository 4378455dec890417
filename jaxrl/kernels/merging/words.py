"""Several arrays as one vector of 32-bit words."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.ops.trees import is_key


class Words:
    """Packs those arrays of these `types` that are `wanted` and have 32 bits, flags, or keys.

    Attributes:
        packed_types: The types that `pack` gives: the other arrays', and last the vector's.
    """

    def __init__(self, types: Sequence[Any], wanted: Sequence[bool]) -> None:
        self._types = types
        chosen = [i for i, x in enumerate(types) if wanted[i] and x.size and _has_words(x)]
        # One array would gain nothing.
        chosen = chosen if chosen[1:] else []
        self._shapes = {i: jax.eval_shape(_as_words, types[i]).shape for i in chosen}
        sizes = [jax.ShapeDtypeStruct(shape, jnp.uint32).size for shape in self._shapes.values()]
        ends = [0, *itertools.accumulate(sizes)]
        self._spans = dict(zip(chosen, itertools.pairwise(ends), strict=True))
        self._others = [index for index in range(len(types)) if index not in self._spans]
        vector = [jax.ShapeDtypeStruct(ends[-1:], jnp.uint32)] if chosen else []
        self.packed_types = [*(types[index] for index in self._others), *vector]

    def pack(self, arrays: Sequence[Any]) -> list[Any]:
        """The arrays that stay as they are, and last the vector, if there is one."""
        words = [_as_words(jnp.asarray(arrays[index])).ravel() for index in self._spans]
        vector = [lax.concatenate(words, 0)] if words else []
        return [*(arrays[index] for index in self._others), *vector]

    def part(self, packed: Sequence[Any], index: int) -> Any:
        """One of the arrays, from what `pack` gave, or from stacks of that."""
        if index not in self._spans:
            return packed[self._others.index(index)]
        words = lax.slice_in_dim(packed[-1], *self._spans[index], axis=-1)
        words = lax.reshape(words, (*words.shape[:-1], *self._shapes[index]))
        like = self._types[index]
        if is_key(like):
            return jax.random.wrap_key_data(words, dtype=like.dtype)
        return words != 0 if like.dtype == bool else lax.bitcast_convert_type(words, like.dtype)


def _has_words(like: Any) -> bool:
    return is_key(like) or like.dtype.name in ("bool", "float32", "int32", "uint32")


@jax.jit
def _as_words(array: jax.Array) -> jax.Array:
    if is_key(array):
        return jax.random.key_data(array)
    if array.dtype == bool:
        return array.astype(jnp.uint32)
    return lax.bitcast_convert_type(array, jnp.uint32)
