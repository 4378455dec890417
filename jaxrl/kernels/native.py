"""Compiles LLVM IR for this processor, and registers it with XLA as an FFI handler."""

import ctypes
import sys
import threading
from importlib import resources
from typing import Any

import jax
import llvmlite.binding as llvm

from jaxrl.kernels import builder
from jaxrl.kernels.builder import Processor
from jaxrl.kernels.errors import BuildError, NoKernelError

# XLA never unregisters a handler, so the engines that hold their code must stay alive.
_ENGINES: dict[str, Any] = {}
_REGISTERING = threading.Lock()


def processor() -> Processor:
    """The target triple, CPU name and CPU features of this machine."""
    triple = llvm.get_process_triple()
    # LLVM's loader cannot link all COFF objects, so llvmlite's JIT uses ELF on Windows too.
    if "windows" in triple and not triple.endswith("-elf"):
        triple += "-elf"
    return Processor(triple, llvm.get_host_cpu_name(), _features().flatten())


def lanes() -> int:
    """How many floats a vector register holds."""
    features = _features()
    return 16 if features.get("avx512f") else 8 if features.get("avx") else 4


def has_fma() -> bool:
    """Whether the processor has fused multiply-add, as all but old x86 processors do."""
    return not processor().triple.startswith("x86_64") or bool(_features().get("fma"))


def source(name: str) -> str:
    """The IR in a file of this package."""
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def handler(scratch_bytes: int, blocks_per_thread: int) -> str:
    """The IR that a kernel starts with. `handler.ll` says what must follow."""
    parts = [
        source("handler.ll"),
        f"@scratch_bytes = private constant i64 {scratch_bytes}",
        f"@blocks_per_thread = private constant i64 {blocks_per_thread}",
    ]
    if processor().triple.startswith("x86_64-pc-windows"):
        parts.append(source("windows.ll"))
    return "\n".join(parts)


def object_code(ir: str) -> bytes:
    """Compiles LLVM IR for this processor, and makes sure that it links.

    Raises:
        BuildError: With LLVM's message.
    """
    try:
        return builder.build(ir, processor())
    except (OSError, RuntimeError) as error:
        raise BuildError(f"LLVM cannot build it: {error}") from error


def register(name: str, code: bytes) -> None:
    """Registers the code's handler, once, as the target `name` of `jax.ffi.ffi_call`."""
    with _REGISTERING:
        if name in _ENGINES:
            return
        engine = _load(code)
        function = ctypes.CFUNCTYPE(ctypes.c_void_p)(engine.get_function_address("handler"))
        try:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function))
        except jax.errors.JaxRuntimeError as error:
            raise NoKernelError(f"XLA refuses the kernel's FFI handler: {error}") from error
        _ENGINES[name] = engine


def _features() -> Any:
    """The CPU's features. Empty on systems where LLVM cannot list them, so that none is used."""
    try:
        return llvm.get_host_cpu_features()
    except RuntimeError:
        return llvm.FeatureMap()


def _load(code: bytes) -> Any:
    """Links the code, and fills in the addresses that `handler.ll` needs."""
    try:
        llvm.check_jit_execution()
        engine = builder.link(code, processor())
    except (OSError, RuntimeError) as error:
        raise NoKernelError(f"it cannot be loaded: {error}") from error
    yield_thread = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    addresses = {
        "malloc.at": llvm.address_of_symbol("malloc"),
        "free.at": llvm.address_of_symbol("free"),
        "yield.at": llvm.address_of_symbol(yield_thread),
    }
    # All kernels share the first kernel's mailbox.
    first = next(iter(_ENGINES.values()), engine)
    addresses["mailbox.at"] = first.get_global_value_address("mailbox")
    for name, address in addresses.items():
        if not address:
            raise NoKernelError(f"the C library has nothing for {name}")
        ctypes.c_void_p.from_address(engine.get_global_value_address(name)).value = address
    # This also starts the backend. Before that, JAX only queues a handler, and raises errors later.
    has_several_devices = len(jax.local_devices(backend="cpu")) > 1
    # With several devices the mailbox stays full, or a waiting helper would hold their thread.
    mailbox = engine.get_global_value_address("mailbox")
    ctypes.c_int64.from_address(mailbox).value = has_several_devices
    return engine
