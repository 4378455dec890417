"""Environments in which a signal meets awkward code. Other processes import this by its name."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def ctrl_c_under_a_bare_except():
    try:  # noqa: SIM105
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        pass


def ctrl_c_in_an_import():
    """As a native module reports it."""
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException as error:
        raise ImportError("initialization failed") from error


def wait_in_native_code(library):
    """Locks a mutex twice, which no signal ends."""
    mutex = ctypes.create_string_buffer(256)
    library.pthread_mutex_init(mutex, None)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


def ctrl_c_in_native_code():
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    wait_in_native_code(ctypes.CDLL(None))


def interrupted(how):
    """Takes far longer to build than a Ctrl-C may take to be heard."""
    globals()[how]()
    threading.Event().wait(20)
    sys.exit("Ctrl-C was lost")


class Chatty(CartPoleEnv):
    def reset(self, **options):
        print("reset", flush=True)
        return super().reset(**options)


class Stuck(CartPoleEnv):
    """Starts two programs, writes down all three IDs, and hangs with the interpreter's lock."""

    def __init__(self, note):
        super().__init__()
        self.note = Path(note)

    def step(self, action):
        children = [subprocess.Popen(["sleep", "300"], start_new_session=x) for x in (False, True)]
        pids = [os.getpid(), *(child.pid for child in children)]
        self.note.write_text(" ".join(map(str, pids)) + "\n")
        wait_in_native_code(ctypes.PyDLL(None))


gymnasium.register("Interrupted-v0", f"{__name__}:interrupted")
gymnasium.register("Chatty-v0", f"{__name__}:Chatty", max_episode_steps=5)
