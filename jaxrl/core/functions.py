"""Checks the functions that users hand in, by tracing them."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree


def traced_shape(name: str, function: Any, *examples: PyTree) -> tuple[int, ...]:
    """The output shape of a user's function, which JAX must be able to trace."""
    if not callable(function):
        raise InputError(f"{name} must be a function, not a {type(function).__name__}")
    try:
        shape: tuple[int, ...] = jax.eval_shape(
            lambda *each: jnp.asarray(function(*each)), *examples
        ).shape
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"JAX cannot compile {name}; use jax.numpy for NumPy and math, and jnp.where for if"
        ) from error
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        sizes = " and ".join(str(each.shape) for each in jax.tree.leaves(examples))
        raise InputError(f"{name} fails on the shapes {sizes}: {error}") from error
    return shape
