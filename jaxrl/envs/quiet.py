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
    """Brax and MJX use what NumPy and MJX itself have deprecated. A user's own code still warns."""
    with warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):
            warnings.filterwarnings("ignore", category=category, module=r"(brax|mujoco)\.")
        yield


def log_mujoco_warnings() -> None:
    """Without a handler, MuJoCo writes its warnings to a file in the working directory."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is not None and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(logging.getLogger("mujoco").warning)
