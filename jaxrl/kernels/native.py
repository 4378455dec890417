"""Compiles LLVM IR for this processor, and gives it to XLA as an FFI handler."""

import ctypes
import sys
import threading
from importlib import resources
from typing import Any

import jax
import llvmlite.binding as llvm

from jaxrl.kernels.graph import NoKernelError

# XLA's handlers are never unregistered, so their code must stay.
_ENGINES: dict[str, Any] = {}
_REGISTERING = threading.Lock()
_MAILBOX = "jaxrl_mailbox"


def lanes() -> int:
    """How many floats a vector register holds."""
    features = llvm.get_host_cpu_features()
    return 16 if features.get("avx512f") else 8 if features.get("avx") else 4


def target() -> str:
    """All that object code depends on, of this machine."""
    processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return repr((llvm.get_process_triple(), *processor, lanes()))


def source(name: str) -> str:
    """The IR in a file of this package."""
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def handler(scratch_bytes: int, blocks_per_thread: int) -> str:
    """The IR that a kernel starts with. `handler.ll` says what must follow."""
    yield_thread = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    parts = [
        source("handler.ll").replace("yield_thread", yield_thread),
        f"@scratch_bytes = private constant i64 {scratch_bytes}",
        f"@blocks_per_thread = private constant i64 {blocks_per_thread}",
    ]
    return "\n".join(parts)


def object_code(ir: str) -> bytes:
    """Compiles LLVM IR for this processor."""
    # A context of its own, which frees the constants with the module.
    module = llvm.parse_assembly(ir, llvm.create_context())
    code: bytes = _machine().emit_object(module)
    return code


def load(code: bytes) -> Any:
    """An engine that holds the object code, whose functions live as long as it does."""
    # The small code model needs all sections close together, which llvmlite's allocator ensures.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def register(name: str, code: bytes) -> None:
    """Makes the code's handler the target `name` of `jax.ffi.ffi_call`, unless it is already."""
    with _REGISTERING:
        if name in _ENGINES:
            return
        if not _ENGINES:
            _ENGINES[_MAILBOX] = _load_mailbox()
        engine = load(code)
        function = ctypes.CFUNCTYPE(ctypes.c_void_p)(engine.get_function_address("handler"))
        # Until the backend has started, JAX would only queue the handler, and raise later.
        jax.local_devices(backend="cpu")
        try:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function))
        except jax.errors.JaxRuntimeError as error:
            raise NoKernelError(f"XLA refuses the kernel's FFI handler: {error}") from error
        _ENGINES[name] = engine


def _load_mailbox() -> Any:
    """That of `handler.ll`. It has a line of the cache to itself, and outlives Python's objects."""
    # It stays full among several devices, since a waiting helper would keep a thread from them.
    content = int(len(jax.local_devices(backend="cpu")) > 1)
    ir = f"@mailbox = global {{ i64, [15 x i64] }} {{ i64 {content}, [15 x i64] undef }}, align 128"
    engine = load(object_code(ir))
    llvm.add_symbol(_MAILBOX, engine.get_global_value_address("mailbox"))
    return engine


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=1,
        reloc="pic",
        codemodel="small",
        jit=True,
    )
