"""Keeps MuJoCo from printing, and from leaving files. Workers import this, so it has no JAX."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator

# Brax says so of every model that it loads.
UNMAINTAINED = "Brax System.* not actively being maintained"


@contextlib.contextmanager
def quiet_mujoco() -> Iterator[None]:
    """MJX prints about optional packages, and Brax warns: nothing that a user can act on."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield
    log_mujoco_warnings()


@contextlib.contextmanager
def without_simulators_notices() -> Iterator[None]:
    """Brax, Playground and MJX use what NumPy and MuJoCo have deprecated. Other warnings pass."""

    def is_news(record: logging.LogRecord) -> bool:
        return "is deprecated" not in record.getMessage()

    logger = logging.getLogger("mujoco")
    logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", UNMAINTAINED)
            for category in (DeprecationWarning, FutureWarning):
                warnings.filterwarnings("ignore", category=category, module=r"(brax|mujoco)\.")
            yield
    finally:
        logger.removeFilter(is_news)


def log_mujoco_warnings() -> None:
    """Without a handler, MuJoCo writes its warnings to a file in the working directory."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is not None and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(logging.getLogger("mujoco").warning)
