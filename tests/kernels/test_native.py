"""Native code on other systems, and where it cannot be built, loaded or given memory."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest

import jaxrl
from jaxrl.kernels import builder, cpu, dense, matmuls, native
from jaxrl.kernels.program import Program
from tests.kernels.test_dense import draw, kernel_calls, plain
from tests.kernels.test_fuse import of_many_rules

AVX2 = ["avx", "avx2", "fma"]
SYSTEMS = {
    "Windows": ("x86_64-pc-windows-msvc", "haswell", AVX2),
    "Windows with AVX-512": ("x86_64-pc-windows-msvc", "znver4", [*AVX2, "avx512f"]),
    "macOS on Arm": ("arm64-apple-darwin24.0.0", "apple-m1", []),
    "Linux on Arm": ("aarch64-unknown-linux-gnu", "neoverse-n1", ["neon", "lse"]),
}


def pretend(monkeypatch, triple, name, features):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: name)
    flags = llvm.FeatureMap(dict.fromkeys(features, True))
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: flags)


@pytest.fixture(scope="module")
def plan():
    """With loops, tables, a matmul, and more live values than a page of the stack holds."""
    function, arguments = of_many_rules()

    def with_spills(given, row):
        squares = row * row
        return (squares / squares.sum()).sum(), function(given)

    given = jax.tree.map(lambda x: x[0], arguments)
    return Program(jax.make_jaxpr(with_spills)(given, np.ones(110, np.float32))).plan()


@pytest.mark.parametrize("system", SYSTEMS)
def test_both_kinds_of_kernel_link(system, plan, monkeypatch):
    pretend(monkeypatch, *SYSTEMS[system])
    objects = [cpu._compile(plan)]  # noqa: SLF001
    monkeypatch.setattr(native, "register", lambda _, code: objects.append(code))
    matmuls.prepare.__wrapped__(2 * native.lanes())
    for code in objects:
        engine = builder.link(code, native.processor())
        assert engine.get_function_address("handler")
        assert engine.get_global_value_address("malloc.at")


def test_what_would_abort_llvm_raises():
    unresolved = """
        declare void @nowhere()
        define void @handler() { call void @nowhere() ret void }
    """
    with pytest.raises(native.BuildError, match="LLVM cannot build it"):
        native.object_code(unresolved)


def refuse_to_execute():
    raise OSError(13, "executable memory is denied")


FAILURES = {
    "no-python": lambda patch: patch.setattr(sys, "executable", "no-python"),
    "LLVM cannot build it": lambda patch: patch.setattr(native, "handler", lambda *_, **__: "?"),
    "it cannot be loaded": lambda patch: patch.setattr(
        llvm, "check_jit_execution", refuse_to_execute
    ),
}


@pytest.mark.parametrize("reason", FAILURES)
def test_xla_runs_what_cannot_be_built_or_loaded(reason, monkeypatch, request, compilations):
    for cached in (matmuls.prepare, dense.refusal):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    x, layers = draw([3, 8, 2], 16)

    def network(x):
        return dense.apply_layers(x, layers, "relu", None)

    with monkeypatch.context() as patch:
        patch.setattr(native, "_ENGINES", {})
        FAILURES[reason](patch)
        with pytest.warns(UserWarning, match=f"XLA runs cumsum, without a kernel: .*{reason}"):
            assert jaxrl.fuse(jnp.cumsum)(np.float32([1, 2])).tolist() == [1, 3]
        with pytest.warns(UserWarning, match=f"XLA runs the dense layers.*{reason}"):
            assert not kernel_calls(network, x)
        np.testing.assert_allclose(jax.jit(network)(x), plain(x, layers, "relu"), atol=1e-5)
        assert reason in dense.runs_on(None, use_kernel=True)


def test_xla_runs_a_simulator_on_a_processor_without_fma(monkeypatch):
    pretend(monkeypatch, "x86_64-unknown-linux-gnu", "ivybridge", ["avx"])
    with pytest.warns(UserWarning, match="no fused multiply-add"):
        assert jaxrl.fuse(jnp.exp)(0.0) == 1


def test_a_failed_build_is_not_cached(monkeypatch, compilations):
    def run():
        return jaxrl.fuse(lambda x: x * 321.5)(2.0)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="ended with -9"):  # noqa: PT031
        killed = subprocess.CompletedProcess([], -9, b"", b"")
        patch.setattr(subprocess, "run", lambda *_, **__: killed)
        assert run() == 643
    assert run() == 643
    assert len(compilations) == 2


def test_a_kernel_without_memory_raises(monkeypatch, compilations):
    handler = native.handler
    monkeypatch.setattr(native, "handler", lambda _, blocks: handler(2**60, blocks))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*no memory"):
        jaxrl.fuse(lambda x: x * 654.5)(2.0).block_until_ready()
