import jax
import pytest

from jaxrl.kernels.simulator import cpu
from tests.kernels.simulator.test_fuse import forget


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Counts them, with nothing cached in memory or on disk."""
    plans = []
    compile_plan = cpu._compile  # noqa: SLF001
    monkeypatch.setattr(cpu, "_compile", lambda plan: plans.append(plan) or compile_plan(plan))
    shared = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    forget()
    yield plans
    jax.config.update("jax_compilation_cache_dir", shared)
    forget()
