"""Shortens the command's start-up with process-wide settings.

JAX is configured by environment variables, so that the user's values win and JAX stays unimported.
"""

import contextlib
import gc
import os
from pathlib import Path

from jaxrl.cli import cache

_CACHE = "JAX_COMPILATION_CACHE_DIR"
_FOR_JAX = {
    # Building a simulator compiles hundreds of small programs, which JAX would not keep.
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    # Python's stack would be written into every operation.
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    "JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS": "false",
}


def speed_up_process() -> None:
    """Tunes the garbage collector, and JAX's cache and tracebacks. Call it before importing JAX."""
    # Importing and tracing create millions of objects, which keep triggering the garbage collector.
    gc.set_threshold(100_000, 20, 20)
    for name, value in _FOR_JAX.items():
        os.environ.setdefault(name, value)
    if _CACHE not in os.environ:
        # Without a home to write in, every run compiles.
        with contextlib.suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxrl")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ[_CACHE] = str(folder)
                cache.trim(folder)
    if os.environ.get(_CACHE):
        # A folder of the user's own may be read-only, or in a bucket.
        with contextlib.suppress(OSError):
            cache.delete_broken(Path(os.environ[_CACHE]))
