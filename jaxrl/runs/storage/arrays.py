"""A folder of named arrays, through orbax."""

import contextlib
import errno
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

# Chunks are compressed in parallel, and need less memory than whole arrays.
_PIECE_BYTES = 2**24
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


def write_store(path: Path, arrays: dict[str, Any], *, together: bool = False) -> None:
    """Writes arrays, none of them empty, into a new folder. A failure raises `OSError`.

    With `together`, all processes must call it, and each writes its own shards of JAX arrays.
    """
    import orbax.checkpoint as ocp

    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),
    )
    saver = _checkpointer(together, type_handler_registry=registry)
    in_pieces = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_PIECE_BYTES))
    try:
        with _failing_quietly(), saver, _plain(path) as place:
            saver.save(place, args=ocp.args.PyTreeSave(arrays, save_args=in_pieces))
        # orbax can finish a save that it cannot read, and older checkpoints are deleted next.
        read_store(path, [min(arrays, key=lambda name: arrays[name].size)])
    except (ValueError, RuntimeError) as error:
        # tensorstore has the system's error as text only.
        for code in _WRITE_ERRORS:
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from error
        raise OSError(str(error).partition("\n")[0][:200]) from error


def read_store(path: Path, names: list[str]) -> dict[str, Any]:
    """Reads the arrays with these `names`, as NumPy arrays."""
    import orbax.checkpoint as ocp

    as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
    request = ocp.args.PyTreeRestore(
        dict.fromkeys(names, 0), restore_args=as_numpy, partial_restore=True
    )
    with _checkpointer(together=False) as reader, _plain(path) as place:
        return dict(reader.restore(place, args=request))


def is_plain(path: Path) -> bool:
    """Whether the path has no character that orbax takes for a pattern or a separator."""
    return not set("[]*?\\") & set(path.as_posix())


def _checkpointer(together: bool, **handling: Any) -> Any:
    """A checkpointer for all processes (orbax's default) if `together`, or else for this one."""
    import orbax.checkpoint as ocp

    process = jax.process_index()
    alone = {} if together else {"primary_host": process, "active_processes": {process}}
    team = {"multiprocessing_options": ocp.options.MultiprocessingOptions(**alone)}
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**handling, **team), **team)


@contextlib.contextmanager
def _failing_quietly() -> Iterator[None]:
    """Silences orbax's traceback per array on a full disk, which would bury the actual error."""
    usual_hook, log = sys.unraisablehook, logging.getLogger("absl")

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual_hook(unraisable)

    def is_news(record: logging.LogRecord) -> bool:
        return not ("orbax" in record.pathname and record.levelno == logging.ERROR)

    sys.unraisablehook = hook
    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)
    # After a failure the hook stays, since the other writes go on failing in their threads.
    sys.unraisablehook = usual_hook


@contextlib.contextmanager
def _plain(path: Path) -> Iterator[Path]:
    """The path itself, or a route to it through a symlink if orbax would misread it."""
    if is_plain(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        link.symlink_to(path.parent, target_is_directory=True)
        yield link / path.name
