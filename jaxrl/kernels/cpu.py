"""Runs a kernel on the CPU: one environment in each SIMD lane, on all of XLA's threads."""

import ctypes
import sys
import threading
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jax
import llvmlite.binding as llvm

from jaxrl.kernels.cache import Kernel, cached_kernel
from jaxrl.kernels.emit import emit, table
from jaxrl.kernels.graph import NoKernelError
from jaxrl.kernels.program import Plan, Program

# Waking a thread takes about as long as this many vector operations.
_OPERATIONS_PER_THREAD = 60_000

# XLA's handlers are never unregistered, so their code must stay.
_ENGINES: dict[str, Any] = {}
_REGISTERING = threading.Lock()


def lanes() -> int:
    """How many floats a vector register holds."""
    features = llvm.get_host_cpu_features()
    return 16 if features.get("avx512f") else 8 if features.get("avx") else 4


def prepare(program: Program) -> Kernel:
    """Compiles or reads the kernel, and registers it with XLA."""
    processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = repr((llvm.get_process_triple(), *processor, lanes()))
    kernel = cached_kernel(program, target, _compile)
    with _REGISTERING:
        if kernel.name not in _ENGINES:
            _ENGINES[kernel.name] = _register(kernel)
    return kernel


def launch(
    kernel: Kernel, arguments: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[jax.Array]:
    """All arrays are `[env, number]`, of 32 bits. The kernel transposes them itself."""
    return jax.ffi.ffi_call(f"jaxrl_{kernel.name}", results)(*arguments)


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


def _compile(plan: Plan) -> bytes:
    width = lanes()
    runtime = resources.files(__package__).joinpath("cpu.ll").read_text(encoding="utf-8")
    yield_thread = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    blocks_per_thread = 1 + _OPERATIONS_PER_THREAD // (plan.operations + 1)
    parts = [
        runtime.replace("yield_thread", yield_thread),
        f"@lanes = private constant i64 {width}",
        f"@scratch_bytes = private constant i64 {plan.schedule.num_slots * 4 * width}",
        f"@blocks_per_thread = private constant i64 {blocks_per_thread}",
        table("inputs", (n for slots in plan.input_slots for n in (len(slots), *slots))),
        table("outputs", (n for slots in plan.output_slots for n in (len(slots), *slots))),
        _mover("read_block", width, width, _transpose(width, "%row", "%slot")),
        _mover("write_block", width, width, _transpose(width, "%slot", "%row")),
        _mover("read_number", width, 1, _move_number(width, "%row", "%cell")),
        _mover("write_number", width, 1, _move_number(width, "%cell", "%row")),
        emit(plan.schedule, width, inline=False),
    ]
    return object_code("\n".join(parts))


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


def _register(kernel: Kernel) -> Any:
    engine = load(kernel.code)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p)(engine.get_function_address("handler"))
    # Until the backend has started, JAX would only queue the handler, and raise later.
    jax.local_devices(backend="cpu")
    try:
        jax.ffi.register_ffi_target(f"jaxrl_{kernel.name}", jax.ffi.pycapsule(handler))
    except jax.errors.JaxRuntimeError as error:
        raise NoKernelError(f"XLA refuses the kernel's FFI handler: {error}") from error
    return engine


def _mover(name: str, width: int, numbers: int, body: list[str]) -> str:
    """A function whose body has the addresses `%row{lane}` in a buffer, and `%slot{number}`."""
    parameters = "ptr %corner, i64 %size, i64 %last, ptr %slots, ptr %places"
    lines = [f"define internal void @{name}({parameters}) {{"]
    for lane in range(width):
        lines += [
            f"%env{lane} = call i64 @llvm.umin(i64 {lane}, i64 %last)",
            f"%offset{lane} = mul i64 %env{lane}, %size",
            f"%row{lane} = getelementptr i32, ptr %corner, i64 %offset{lane}",
        ]
    for number in range(numbers):
        lines += [
            f"%place.at{number} = getelementptr i32, ptr %places, i32 {number}",
            f"%place{number} = load i32, ptr %place.at{number}",
            f"%slot{number} = getelementptr <{width} x i32>, ptr %slots, i32 %place{number}",
        ]
    return "\n".join([*lines, *body, "ret void", "}"])


def _move_number(width: int, source: str, target: str) -> list[str]:
    lines = []
    for lane in range(width):
        lines += [
            f"%cell{lane} = getelementptr i32, ptr %slot0, i32 {lane}",
            f"%word{lane} = load i32, ptr {source}{lane}",
            f"store i32 %word{lane}, ptr {target}{lane}",
        ]
    return lines


def _transpose(width: int, source: str, target: str) -> list[str]:
    """Each round swaps the off-diagonal quarters of blocks half as large as the last round's."""
    vector = f"<{width} x float>"
    names = [f"%loaded{i}" for i in range(width)]
    lines = [f"{names[i]} = load {vector}, ptr {source}{i}, align 4" for i in range(width)]
    half = width // 2
    while half:
        for i in range(width):
            picks = [(j & ~half | i & half) + (width if j & half else 0) for j in range(width)]
            mask = f"<{width} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
            pair = f"{vector} {names[i & ~half]}, {vector} {names[i | half]}"
            lines.append(f"%round{half}.{i} = shufflevector {pair}, {mask}")
        names = [f"%round{half}.{i}" for i in range(width)]
        half //= 2
    return lines + [f"store {vector} {names[i]}, ptr {target}{i}, align 4" for i in range(width)]
