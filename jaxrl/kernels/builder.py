"""Compiles and links LLVM IR in a subprocess.

LLVM aborts its process when it cannot compile or link something. So `build` runs this file as a
script, which imports llvmlite only, and starts in under a tenth of a second.
"""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm


class Processor(NamedTuple):
    """The compilation target, as LLVM names it: all that object code depends on."""

    triple: str
    name: str
    features: str


def build(ir: str, processor: Processor) -> bytes:
    """Compiles the IR to object code, and checks that it links.

    Raises:
        RuntimeError: With LLVM's message.
    """
    built = subprocess.run(
        [sys.executable, "-P", "-S", __file__],
        input=json.dumps([processor, ir]).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
        # Ctrl-C must reach only the parent process, which handles it.
        start_new_session=True,
    )
    if built.returncode:
        lines = built.stderr.decode(errors="replace").strip().splitlines()
        raise RuntimeError(lines[-1] if lines else f"its process ended with {built.returncode}")
    return built.stdout


def link(code: bytes, processor: Processor) -> Any:
    """Loads object code into a JIT engine. Its functions live as long as the engine."""
    # The small code model needs all sections close together, which llvmlite's allocator ensures.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(processor), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name,
        features=processor.features,
        opt=1,
        reloc="pic",
        codemodel="small",
        jit=True,
    )


def _undefined_symbols(code: bytes) -> list[str]:
    """The undefined symbols of an ELF object. For a Mach-O object, the list is empty."""
    sections = {x.name(): x.data() for x in llvm.ObjectFileRef.from_data(code).sections()}
    symbols = struct.iter_unpack("<I2xH16x", sections.get(b".symtab", b""))
    starts = [start for start, section in symbols if start and not section]
    return [sections[b".strtab"][start:].partition(b"\0")[0].decode() for start in starts]


def _main() -> None:
    fields, ir = json.load(sys.stdin)
    processor = Processor(*fields)
    code = _machine(processor).emit_object(llvm.parse_assembly(ir))
    # The loader ignores a symbol that it cannot resolve, and the call would crash.
    if undefined := _undefined_symbols(code):
        sys.exit(f"it needs {', '.join(undefined)}")
    link(code, processor)
    sys.stdout.buffer.write(code)


if __name__ == "__main__":
    _main()
