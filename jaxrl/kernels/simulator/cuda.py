"""Runs a kernel on an NVIDIA GPU: one environment in each thread, through XLA's PTX custom call."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
from jax import lax

from jaxrl.kernels.simulator.cache import Kernel, cached_kernel
from jaxrl.kernels.simulator.emit import emit
from jaxrl.kernels.simulator.program import Plan, Program
from jaxrl.kernels.simulator.schedule import UNUSED_SLOT

# One warp, so that few environments still spread over many multiprocessors.
BLOCK = 32
# The driver compiles PTX of this architecture for any later GPU.
_ARCHITECTURE = "sm_70"
# The driver reserves a thread's stack for every thread that the GPU could hold: 16 kB each come
# to 4 GB on an H100, out of what XLA leaves free. More slots go into rows of the output.
_MAX_STACK_SLOTS = 4096
# A kernel's first line says how many such rows it needs.
_HEADER = b"// Rows for slots: "
# LLVM takes minutes for a function of many more operations.
_MAX_INLINED = 50_000


def prepare(program: Program) -> Kernel:
    """Compiles the kernel, or loads it from the cache."""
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
    for_slots = int(kernel.code.partition(b"\n")[0].removeprefix(_HEADER))
    packed = rows.reshape(blocks, BLOCK, -1).swapaxes(1, 2)
    packed = _call(kernel.code, packed, ends[-1] + for_slots)[:, : ends[-1]]
    parts = jnp.split(packed.swapaxes(1, 2).reshape(-1, ends[-1])[:envs], ends[:-1], axis=1)
    return [
        lax.bitcast_convert_type(part, result.dtype)
        for part, result in zip(parts, results, strict=True)
    ]


def thread_function(plan: Plan) -> str:
    """IR for `@thread(in, out, block, thread)`, which any target can compile."""
    lines = ["define void @thread(ptr %in, ptr %out, i64 %block, i64 %thread) alwaysinline {"]
    for_slots = _rows_for_slots(plan)
    first_for_slots = sum(map(len, plan.output_slots))
    # A warp's slots are adjacent words, as they would be on its stack.
    pitch = BLOCK if for_slots else 1
    # LLVM would spend minutes on which of these copies overlap.
    volatile = "volatile " if for_slots else ""

    def address(buffer: str, rows: int, row: int) -> str:
        place = f"i64 %block, i32 {row}, i64 %thread"
        return f"getelementptr [{rows} x [{BLOCK} x i32]], ptr %{buffer}, {place}"

    if for_slots:
        lines.append(f"%slots = {address('out', first_for_slots + for_slots, first_for_slots)}")
    else:
        lines.append(f"%slots = alloca [{plan.schedule.num_slots} x i32]")

    def copy(buffer: str, arrays: list[list[int]], further_rows: int) -> None:
        slots = [slot for array in arrays for slot in array]
        for row, slot in enumerate(slots):
            if slot != UNUSED_SLOT:
                word = f"%{buffer}.word{row}"
                cell = f"%{buffer}.slot{row}"
                source, target = (word, cell) if buffer == "in" else (cell, word)
                lines.append(f"{word} = {address(buffer, len(slots) + further_rows, row)}")
                lines.append(f"{cell} = getelementptr i32, ptr %slots, i32 {slot * pitch}")
                lines.append(f"%{buffer}.value{row} = load {volatile}i32, ptr {source}")
                lines.append(f"store {volatile}i32 %{buffer}.value{row}, ptr {target}")

    copy("in", plan.input_slots, 0)
    lines.append("call void @program(ptr %slots) alwaysinline")
    copy("out", plan.output_slots, for_slots)
    length = sum(len(stage) for stage in plan.schedule.stages if isinstance(stage, list))
    program = emit(plan.schedule, 1, inline=length <= _MAX_INLINED, pitch=pitch)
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
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    text: str = machine.emit_assembly(module)
    return text


def _rows_for_slots(plan: Plan) -> int:
    count = plan.schedule.num_slots
    return count if count > _MAX_STACK_SLOTS else 0


def _compile(plan: Plan) -> bytes:
    return _HEADER + f"{_rows_for_slots(plan)}\n{ptx(plan)}".encode()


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
