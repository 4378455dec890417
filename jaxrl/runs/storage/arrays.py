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

# Pieces are compressed side by side, and need less memory than whole arrays.
_PIECE_BYTES = 2**24
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


def write_store(path: Path, arrays: dict[str, Any], *, together: bool = False) -> None:
    """Writes arrays, none of them empty, into a new folder. A failure raises `OSError`.

    With `together`, all processes must call it, and each writes its own parts of JAX's arrays.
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
        # orbax can return from a save that it cannot read, and older checkpoints go after this.
        read_store(path, [min(arrays, key=lambda name: arrays[name].size)])
    except (ValueError, RuntimeError) as error:
        # tensorstore has the system's error as text only.
        for code in _WRITE_ERRORS:
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from error
        raise OSError(str(error).partition("\n")[0][:200]) from error


def read_store(path: Path, names: list[str]) -> dict[str, Any]:
    """Reads some of the arrays."""
    import orbax.checkpoint as ocp

    as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
    request = ocp.args.PyTreeRestore(
        dict.fromkeys(names, 0), restore_args=as_numpy, partial_restore=True
    )
    with _checkpointer(together=False) as reader, _plain(path) as place:
        return dict(reader.restore(place, args=request))


def is_plain(path: Path) -> bool:
    """Says whether it has no sign that orbax takes for a pattern or a separator."""
    return not set("[]*?\\") & set(path.as_posix())


def _checkpointer(together: bool, **handling: Any) -> Any:
    """By default, orbax would wait for all processes."""
    import orbax.checkpoint as ocp

    own = jax.process_index()
    alone = {} if together else {"primary_host": own, "active_processes": {own}}
    team = {"multiprocessing_options": ocp.options.MultiprocessingOptions(**alone)}
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**handling, **team), **team)


@contextlib.contextmanager
def _failing_quietly() -> Iterator[None]:
    """On a full disk, orbax prints a traceback per array, which bury the error that it raises."""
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
    """Another way to `path`, if it is not plain."""
    if is_plain(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        link.symlink_to(path.parent, target_is_directory=True)
        yield link / path.name
