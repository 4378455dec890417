"""Native code on other systems, and where it cannot be built, loaded or given memory."""

import ctypes
import subprocess
import sys

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest

import jaxrl
from jaxrl.kernels import builder, native
from jaxrl.kernels.dense import layers as dense
from jaxrl.kernels.dense import matmuls, primitive
from jaxrl.kernels.simulator import cpu
from jaxrl.kernels.simulator.program import Program
from tests.kernels.simulator.test_fuse import of_many_rules
from tests.kernels.test_dense import draw, kernel_calls, plain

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


def shares(row):
    """All of its squares are live at once, which with AVX-512 is over a page of the stack."""
    squares = row * row
    return (squares / squares.sum()).sum()


def plan_of(function, argument):
    return Program(jax.make_jaxpr(function)(argument)).plan()


@pytest.fixture(scope="module")
def plans():
    function, arguments = of_many_rules()
    with_loops_and_tables = plan_of(function, jax.tree.map(lambda x: x[0], arguments))
    return [with_loops_and_tables, plan_of(shares, np.ones(110, np.float32))]


@pytest.mark.parametrize("system", SYSTEMS)
def test_every_kind_of_kernel_links(system, plans, monkeypatch):
    pretend(monkeypatch, *SYSTEMS[system])
    objects = [cpu._compile(plan) for plan in plans]  # noqa: SLF001
    objects.append(matmuls.building.__wrapped__(2 * native.lanes()).result())
    for code in objects:
        engine = builder.link(code, native.processor())
        assert engine.get_function_address("handler")
        assert engine.get_global_value_address("malloc.at")


def test_a_large_frame_for_windows_keeps_its_arguments(monkeypatch):
    """Linux can call it, since the function is declared with its convention."""
    pretend(monkeypatch, *SYSTEMS["Windows"])
    ir = """
        define x86_64_sysvcc i64 @add(i64 %a, i64 %b) {
          %sum = call i64 @large(i64 %a, i64 %b)
          ret i64 %sum
        }
        define i64 @large(i64 %a, i64 %b) noinline {
          %frame = alloca [3000 x i64]
          store volatile i64 %a, ptr %frame
          %kept = load volatile i64, ptr %frame
          %sum = add i64 %kept, %b
          ret i64 %sum
        }
    """
    engine = builder.link(native.object_code(native.source("windows.ll") + ir), native.processor())
    add = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(engine.get_function_address("add"))
    assert add(40, 2) == 42


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("call void @nowhere()", "it needs nowhere"),
        ("%x = call i32 @llvm.nvvm.read.ptx.sreg.tid.x() store i32 %x, ptr %out", "Cannot select"),
    ],
)
def test_what_would_crash_the_process_raises(body, cause):
    ir = f"declare void @nowhere() define void @handler(ptr %out) {{ {body} ret void }}"
    with pytest.raises(native.BuildError, match=cause):
        native.object_code(ir)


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
    for cached in (matmuls.building, matmuls.prepare, primitive.refusal):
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
        assert reason in primitive.runs_on(None, use_kernel=True)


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
