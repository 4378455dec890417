"""Runs a kernel on the CPU: one environment in each SIMD lane, on all of XLA's threads."""

from collections.abc import Sequence

import jax

from jaxrl.kernels import native
from jaxrl.kernels.errors import NoKernelError
from jaxrl.kernels.simulator.cache import Kernel, cached_kernel
from jaxrl.kernels.simulator.emit import emit, table
from jaxrl.kernels.simulator.program import Plan, Program

# Waking a thread takes about as long as this many vector operations.
_OPERATIONS_PER_THREAD = 60_000


def prepare(program: Program) -> Kernel:
    """Compiles the kernel or loads it from the cache, and registers it with XLA."""
    # A call into the C library for each lane would make the kernel slower than XLA.
    if not native.has_fma():
        raise NoKernelError("this processor has no fused multiply-add")
    kernel = cached_kernel(program, repr((native.processor(), native.lanes())), _compile)
    native.register(f"jaxrl_{kernel.name}", kernel.code)
    return kernel


def launch(
    kernel: Kernel, arguments: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[jax.Array]:
    """Calls the kernel on `[env, number]` arrays of 32-bit words, which it transposes itself."""
    return jax.ffi.ffi_call(f"jaxrl_{kernel.name}", results)(*arguments)


def _compile(plan: Plan) -> bytes:
    width = native.lanes()
    blocks_per_thread = 1 + _OPERATIONS_PER_THREAD // (plan.schedule.operations() + 1)
    parts = [
        native.handler(plan.schedule.num_slots * 4 * width, blocks_per_thread),
        native.source("simulator/cpu.ll"),
        f"@lanes = private constant i64 {width}",
        table("inputs", (n for slots in plan.input_slots for n in (len(slots), *slots))),
        table("outputs", (n for slots in plan.output_slots for n in (len(slots), *slots))),
        _mover("read_block", width, width, _transpose(width, "%row", "%slot")),
        _mover("write_block", width, width, _transpose(width, "%slot", "%row")),
        _mover("read_number", width, 1, _move_number(width, "%row", "%cell")),
        _mover("write_number", width, 1, _move_number(width, "%cell", "%row")),
        emit(plan.schedule, width, inline=False),
    ]
    return native.object_code("\n".join(parts))


def _mover(name: str, width: int, numbers: int, body: list[str]) -> str:
    """IR for a copy function. Its `body` can use the addresses `%row{lane}`, `%slot{number}`."""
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
    """IR for a transpose: each round swaps the blocks' off-diagonal quarters, and halves them."""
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
