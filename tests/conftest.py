import contextlib
import gc
import os
import re
import signal
import tempfile
from pathlib import Path
from unittest import mock

import jax
import psutil
import pytest
from hypothesis import HealthCheck, settings

from jaxrl.runs.output import RunOutput
from tests.compiler import QUICKLY
from tests.sharing import as_for_users, sharing

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Three processes of tests run at once.
_MOST_BYTES = 3 * 2**30

# XLA reads these when it starts.
FLAGS = [f"--{name}={value}" for name, value in QUICKLY.items()]
os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])

jax.config.update("jax_num_cpu_devices", 4)

# A shell starts a background job with Ctrl-C ignored, which the runs here would respect.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tracing makes millions of short-lived objects, each batch of which would set off a collection.
gc.set_threshold(100_000, 20, 20)
# Python maps and unmaps a block of its stack whenever a call crosses that block's end, as tracing
# does all the time. A large frame gets a larger block, whose rest holds all the frames below it.
pytest.Function.runtest.__code__ = pytest.Function.runtest.__code__.replace(co_stacksize=2**16)


@pytest.fixture(autouse=True, scope="session")
def _compile_quickly_and_once(tmp_path_factory):
    """Here and in child processes.

    Most tests take so few steps that nearly all their time would be XLA's optimiser's, and many
    resume or rerun what another has compiled.
    """
    own = tmp_path_factory.getbasetemp()
    for_all_workers = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    wanted = {
        "jax_disable_most_optimizations": True,
        # Pytest's deep stack would be written into every operation.
        "jax_traceback_in_locations_limit": 0,
        "jax_include_full_tracebacks_in_locations": False,
        "jax_compilation_cache_dir": str(for_all_workers / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in wanted.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        yield


@pytest.fixture(autouse=True, scope="session")
def _outside_the_checkout(tmp_path_factory):
    """For fixtures of a wider scope. Child processes still find the tests' modules."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def _in_an_empty_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each takes memory, and maps, of which Linux allows 65,530. Until then, they save time."""
    yield
    maps = Path("/proc/self/maps")
    is_large = psutil.Process().memory_info().rss > _MOST_BYTES
    if is_large or not maps.exists() or maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _share_robots_and_programs(_free_compiled_programs):
    with sharing():
        yield


@pytest.fixture(autouse=True)
def _share_nothing_if_patched(request):
    """A patch may change what is built or traced."""
    with as_for_users() if "monkeypatch" in request.fixturenames else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True, scope="module")
def _draw_curves_only_where_they_are_checked(request):
    """Drawing `curve.png` takes a tenth of a short run."""
    if request.node.get_closest_marker("curves"):
        yield
        return
    with mock.patch.object(RunOutput, "draw_curve", lambda self, _: self.folder.curve.touch()):
        yield


@pytest.fixture
def own_families():
    """Forgets the families of environments that a test registers."""
    with mock.patch.dict("jaxrl.envs.families._FAMILIES"):
        yield


@pytest.fixture
def full_compiler():
    """For tests that take many steps, or that look at the optimised program."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    in_ci = {}
    for item in items:
        slow = item.get_closest_marker("slow")
        if item.get_closest_marker("exhaustive") and not slow:
            item.add_marker(pytest.mark.slow)
        if slow and "in_ci" in slow.kwargs:
            is_chosen = re.search(slow.kwargs["in_ci"], item.callspec.id)
            in_ci.setdefault(item.function, []).append(is_chosen)
            if not is_chosen:
                item.add_marker(pytest.mark.exhaustive)
    for function, cases in in_ci.items():
        if len(cases) > 1 and not any(cases):
            raise pytest.UsageError(f"in_ci leaves out every case of {function.__name__}")
