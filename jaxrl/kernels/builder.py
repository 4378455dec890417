"""Compiles and links LLVM IR, in a process of its own.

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
    """All that object code depends on, as LLVM names it."""

    triple: str
    name: str
    features: str


def build(ir: str, processor: Processor) -> bytes:
    """The object code of the IR, which is known to link.

    Raises:
        RuntimeError: With LLVM's message.
    """
    built = subprocess.run(
        [sys.executable, "-P", "-S", __file__],
        input=json.dumps([processor, ir]).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
        # Ctrl-C is for the run to answer.
        start_new_session=True,
    )
    if built.returncode:
        lines = built.stderr.decode(errors="replace").strip().splitlines()
        raise RuntimeError(lines[-1] if lines else f"its process ended with {built.returncode}")
    return built.stdout


def link(code: bytes, processor: Processor) -> Any:
    """An engine that holds the object code, whose functions live as long as it does."""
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
    """The symbols that an ELF object needs from elsewhere. A Mach-O object lists none here."""
    sections = {x.name(): x.data() for x in llvm.ObjectFileRef.from_data(code).sections()}
    symbols = struct.iter_unpack("<I2xH16x", sections.get(b".symtab", b""))
    starts = [start for start, section in symbols if start and not section]
    return [sections[b".strtab"][start:].partition(b"\0")[0].decode() for start in starts]


def _main() -> None:
    fields, ir = json.load(sys.stdin)
    processor = Processor(*fields)
    code = _machine(processor).emit_object(llvm.parse_assembly(ir))
    # The loader passes over a symbol that it cannot find, and the call would crash.
    if undefined := _undefined_symbols(code):
        sys.exit(f"it needs {', '.join(undefined)}")
    link(code, processor)
    sys.stdout.buffer.write(code)


if __name__ == "__main__":
    _main()
