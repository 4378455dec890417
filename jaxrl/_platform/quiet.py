"""Keeps MuJoCo from printing and from leaving files. Workers import this, so it avoids JAX."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator

# Brax gives this warning for every model that it loads.
UNMAINTAINED = "Brax System.* not actively being maintained"


@contextlib.contextmanager
def quiet_mujoco() -> Iterator[None]:
    """Hides MJX's notes on optional packages and Brax's warnings, which no user can act on."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield
    log_mujoco_warnings()


@contextlib.contextmanager
def without_simulators_notices() -> Iterator[None]:
    """Hides the deprecation notices that Brax, Playground and MJX cause. Other warnings pass."""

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
    """Sends MuJoCo's warnings to `logging`, instead of a file in the working directory."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is not None and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(logging.getLogger("mujoco").warning)
