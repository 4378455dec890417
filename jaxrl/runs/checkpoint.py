"""Run states in orbax, as a flat mapping from each leaf's path to its array."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree


def save(path: Path, state: PyTree) -> None:
    """Writes every leaf of `state`. The folder appears only once it is whole."""
    import orbax.checkpoint as ocp

    arrays = {
        name: jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for name, leaf in _named_leaves(state).items()
        # orbax refuses empty arrays, and they hold nothing.
        if leaf.size
    }
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path.absolute(), jax.device_get(arrays))


def restore(path: Path, like: PyTree) -> PyTree:
    """Reads the leaves that `like` describes and no others, so a policy opens without the replay.

    The arrays go through the host, which frees a checkpoint from the devices that wrote it.
    """
    import orbax.checkpoint as ocp

    wanted = _named_leaves(like)
    with ocp.PyTreeCheckpointer() as checkpointer:
        try:
            names = {name: 0 for name, leaf in wanted.items() if leaf.size}
            as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
            request = ocp.args.PyTreeRestore(names, restore_args=as_numpy, partial_restore=True)
            stored = checkpointer.restore(path.absolute(), args=request)
        except Exception as error:  # orbax and tensorstore raise plain `Exception`s too.
            cause = str(error).partition("\n")[0][:200]
            raise InputError(f"the checkpoint {path} cannot be read: {cause}") from error

    def check(name: str, expected: Any) -> jax.Array:
        found = stored.get(name) if expected.size else np.zeros(expected.shape, expected.dtype)
        if not isinstance(found, np.ndarray) or found.shape != expected.shape:
            raise InputError(
                f"the checkpoint {path} has no {name} of shape {expected.shape}; "
                "pass the networks and optimiser that the run was trained with"
            )
        array: jax.Array = jax.device_put(found)
        return array

    leaves = [check(name, expected) for name, expected in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _named_leaves(tree: PyTree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _is_key(leaf: jax.Array) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))
