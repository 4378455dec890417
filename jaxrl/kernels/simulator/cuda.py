"""Runs a kernel on an NVIDIA GPU: one environment in each thread, through XLA's PTX custom call."""

import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from jax import lax

from jaxrl.kernels.errors import NoKernelError
from jaxrl.kernels.simulator.cache import Kernel, cached_kernel
from jaxrl.kernels.simulator.emit import emit
from jaxrl.kernels.simulator.program import Plan, Program
from jaxrl.kernels.simulator.schedule import UNUSED_SLOT

# One warp, so that few environments still spread over many multiprocessors.
BLOCK = 32
# The driver compiles PTX of this architecture for any later GPU.
_ARCHITECTURE = "sm_70"
# The driver reserves a thread's stack for every thread that the GPU could hold: 16 kB each come
# to 4 GB on an H100, out of what XLA leaves free.
_MAX_SLOTS = 4096
# LLVM takes minutes for a function of many more operations.
_MAX_INLINED = 50_000


def prepare(program: Program) -> Kernel:
    """Compiles the kernel, or loads it from the cache."""
    if jax.default_backend() == "gpu" and not _can_launch():
        raise NoKernelError(f"JAX {jax.__version__} cannot launch PTX on this GPU")
    return cached_kernel(program, _ARCHITECTURE, _compile)


def launch(
    kernel: Kernel, arguments: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[jax.Array]:
    """Calls the kernel on `[env, number]` arrays of 32-bit words.

    The kernel has one input and one output, each `[block, number, thread]`, so that a warp reads
    adjacent words and the code does not depend on the number of environments.
    """
    envs = results[0].shape[0]
    blocks = -(-envs // BLOCK)
    words = [lax.bitcast_convert_type(array, jnp.uint32) for array in arguments]
    rows = jnp.concatenate(words, axis=1) if words else jnp.zeros((envs, 1), jnp.uint32)
    rows = jnp.pad(rows, [(0, blocks * BLOCK - envs), (0, 0)], mode="edge")
    ends = list(itertools.accumulate(result.shape[1] for result in results))
    packed = _call(kernel.code, rows.reshape(blocks, BLOCK, -1).swapaxes(1, 2), ends[-1])
    parts = jnp.split(packed.swapaxes(1, 2).reshape(-1, ends[-1])[:envs], ends[:-1], axis=1)
    return [
        lax.bitcast_convert_type(part, result.dtype)
        for part, result in zip(parts, results, strict=True)
    ]


def thread_function(plan: Plan) -> str:
    """IR for `@thread(in, out, block, thread)`, which any target can compile."""
    lines = [
        "define void @thread(ptr %in, ptr %out, i64 %block, i64 %thread) alwaysinline {",
        f"%slots = alloca [{plan.schedule.num_slots} x i32]",
    ]

    def copy(buffer: str, arrays: list[list[int]]) -> None:
        slots = [slot for array in arrays for slot in array]
        block = f"[{len(slots)} x [{BLOCK} x i32]]"
        for row, slot in enumerate(slots):
            if slot != UNUSED_SLOT:
                word = f"%{buffer}.word{row}"
                cell = f"%{buffer}.slot{row}"
                source, target = (word, cell) if buffer == "in" else (cell, word)
                place = f"i64 %block, i32 {row}, i64 %thread"
                lines.append(f"{word} = getelementptr {block}, ptr %{buffer}, {place}")
                lines.append(f"{cell} = getelementptr i32, ptr %slots, i32 {slot}")
                lines.append(f"%{buffer}.value{row} = load i32, ptr {source}")
                lines.append(f"store i32 %{buffer}.value{row}, ptr {target}")

    copy("in", plan.input_slots)
    lines.append("call void @program(ptr %slots) alwaysinline")
    copy("out", plan.output_slots)
    length = sum(len(stage) for stage in plan.schedule.stages if isinstance(stage, list))
    program = emit(plan.schedule, 1, inline=length <= _MAX_INLINED)
    return "\n".join([*lines, "ret void", "}", program])


def ptx(plan: Plan) -> str:
    """The plan's PTX. Slots become registers if segments are inlined and no matmul indexes them."""
    entry = """
        define ptx_kernel void @kernel(
            ptr addrspace(1) noalias %in, ptr addrspace(1) noalias %out
        ) {
          %block.32 = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
          %thread.32 = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
          %block = zext i32 %block.32 to i64
          %thread = zext i32 %thread.32 to i64
          %in.flat = addrspacecast ptr addrspace(1) %in to ptr
          %out.flat = addrspacecast ptr addrspace(1) %out to ptr
          call void @thread(ptr %in.flat, ptr %out.flat, i64 %block, i64 %thread)
          ret void
        }
    """
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    machine = target.create_target_machine(_ARCHITECTURE, "+ptx70", opt=1)
    module = llvm.parse_assembly(entry + thread_function(plan), llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.get_function("thread").linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    text: str = machine.emit_assembly(module)
    return text


def _compile(plan: Plan) -> bytes:
    if plan.schedule.num_slots > _MAX_SLOTS:
        raise NoKernelError(
            f"it is too large for a GPU's thread, with {plan.schedule.num_slots:,} live values"
        )
    return ptx(plan).encode()


def _call(code: bytes, packed: jax.Array, rows: int) -> jax.Array:
    blocks = len(packed)
    text = code.decode().replace("\\", "\\\\").replace('"', '\\"')
    text = text.replace("\n", "\\n").replace("\t", " ")
    config = (
        f'{{name = "kernel", kernel_type = "ptx", kernel_data = "{text}", '
        f"grid_x = {blocks}, grid_y = 1, grid_z = 1, block_x = {BLOCK}, block_y = 1, block_z = 1, "
        "shared_mem_bytes = 0, output_indices = [1]}"
    )
    result = jax.ShapeDtypeStruct((blocks, rows, BLOCK), jnp.uint32)
    call = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx", result, custom_call_api_version=1, legacy_backend_config=config
    )
    return call(packed)


@functools.cache
def _can_launch() -> bool:
    """Whether XLA's PTX custom call works. It is internal to XLA, so a tiny kernel tests it."""

    def attempt() -> bool:
        numbers = np.arange(3 * (BLOCK + 1), dtype=np.float32).reshape(-1, 3)
        plan = Program(jax.make_jaxpr(lambda row: row[::-1] * 2 + 1)(numbers[0])).plan()
        kernel = Kernel("trial", plan.interface, _compile(plan))
        like = jax.ShapeDtypeStruct(numbers.shape, numbers.dtype)
        try:
            (result,) = jax.jit(lambda rows: launch(kernel, [rows], [like]))(numbers)
            return np.array_equal(result, numbers[:, ::-1] * 2 + 1)
        except jax.errors.JaxRuntimeError:
            return False

    # A separate thread is outside any trace that JAX has open.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()
