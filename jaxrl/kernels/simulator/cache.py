"""Keeps compiled kernels on disk, beside the programs in JAX's compilation cache."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import llvmlite

from jaxrl.kernels.errors import BuildError, NoKernelError
from jaxrl.kernels.simulator.program import Interface, Plan, Program

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_IN_MEMORY: dict[str, bytes] = {}


class Kernel(NamedTuple):
    """A program's object code or PTX, named by a hash of the program, target and compiler."""

    name: str
    interface: Interface
    code: bytes


def cached_kernel(program: Program, target: str, compile_plan: Callable[[Plan], bytes]) -> Kernel:
    """Loads a kernel, or builds and caches it. A refusal is cached too, since it takes as long."""
    versions = _compiler_digest(), llvmlite.__version__, jax.__version__
    name = hashlib.sha256(repr((program.digest(), target, versions)).encode()).hexdigest()
    path = _path(name)
    entry = _IN_MEMORY.get(name) or (_read(path) if path else None)
    if entry is None:
        entry = _build(program, compile_plan)
        if path:
            _write(path, entry)
    _IN_MEMORY[name] = entry
    line, _, code = entry.partition(b"\n")
    header = json.loads(line)
    if "refusal" in header:
        raise NoKernelError(header["refusal"])
    return Kernel(name, Interface(**header), code)


def _build(program: Program, compile_plan: Callable[[Plan], bytes]) -> bytes:
    try:
        plan = program.plan()
        code = compile_plan(plan)
    except BuildError:
        raise
    except NoKernelError as refusal:
        return json.dumps({"refusal": str(refusal)}).encode()
    return json.dumps(dataclasses.asdict(plan.interface)).encode() + b"\n" + code


@functools.cache
def _compiler_digest() -> str:
    """A hash of all source in `kernels/`, so that a changed compiler invalidates the cache."""
    files = sorted(Path(__file__).parents[1].rglob("*"))
    source = b"".join(file.read_bytes() for file in files if file.suffix in (".py", ".ll"))
    return hashlib.sha256(source).hexdigest()


def _path(name: str) -> Path | None:
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_on = folder and jax.config.values["jax_enable_compilation_cache"]
    return Path(folder, "kernels", name) if is_on and "://" not in str(folder) else None


def _checksum(path: Path, entry: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + entry).digest()


def _read(path: Path) -> bytes | None:
    """The cache entry at `path`, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    entry = stored[_CHECKSUM_BYTES:]
    return entry if stored[:_CHECKSUM_BYTES] == _checksum(path, entry) else None


def _write(path: Path, entry: bytes) -> None:
    """Writes a cache entry atomically. A failure costs only time, and is ignored."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(path, entry) + entry)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
