"""Tries a GPU's kernel on the card before its first use, against the CPU's kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.compilation import compiler_options
from jaxrl.kernels.errors import NoKernelError
from jaxrl.kernels.simulator.program import Program
from jaxrl.kernels.simulator.rules import is_key
from jaxrl.ops.tracing import has_primitive

# A full block, and one that is not.
ROWS = 48
# The two kernels round differently, and contacts magnify that. A fault is far larger.
_RELATIVE_ERROR = 0.02
_ABSOLUTE_ERROR = 1e-3
# Some roundings of the inputs show how much more each result may differ.
_NUDGE = 1e-6
_ERRORS_PER_NUDGE = 10

# Runs a platform's kernel on operands of `ROWS` rows.
Launch = Callable[..., Sequence[jax.Array]]


def card() -> Any:
    """The GPU of this process that kernels are tried on. A program may be lowered without one."""
    return jax.local_devices()[0] if jax.default_backend() == "gpu" else None


def find_fault(program: Program, on_gpu: Launch, on_cpu: Launch) -> str | None:
    """Why the GPU's kernel must not be used, or `None`. Call it outside any trace.

    A kernel is only loaded if nothing can be compared: without a CPU's kernel, or if made-up
    operands could keep a `while` loop from ending.
    """
    try:
        operands, wanted, nudged = _expectations(program, on_cpu)
    except NoKernelError:
        operands, wanted, nudged = _made_up(program), [], []

    def run(is_compared: jax.Array, *operands: Any) -> Any:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(on_gpu, *operands))
        return jax.lax.cond(is_compared, lambda: on_gpu(*operands), lambda: zeros)

    try:
        given = jax.device_put((np.bool_(bool(wanted)), *operands), card())
        # As in training, it is part of a CUDA graph.
        trial = jax.jit(run).lower(*given).compile(compiler_options(card().platform))
        found = _on_host(trial(*given))
    except jax.errors.JaxRuntimeError as error:
        return f"it fails on this GPU: {str(error).splitlines()[0]}"
    for index, arrays in enumerate(zip(found, wanted, nudged, strict=False)):
        if not _agree(*arrays):
            return f"on this GPU, its result {index} differs from the CPU's"
    return None


def _expectations(program: Program, on_cpu: Launch) -> tuple[list[Any], list[Any], list[Any]]:
    """Operands, the CPU's results, and its results for slightly other operands."""
    if program.examples is None and has_primitive(program.jaxpr.jaxpr, {"while"}):
        raise NoKernelError("no operands are known to be safe")
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise NoKernelError("JAX_PLATFORMS leaves out the CPU") from error
    with jax.default_device(cpu):
        operands = _made_up(program) if program.examples is None else _examples(program)
        run = jax.jit(on_cpu)
        return operands, _on_host(run(*operands)), _on_host(run(*map(_nudged, operands)))


def _examples(program: Program) -> list[Any]:
    assert program.examples
    given = jax.jit(jax.vmap(program.examples))(jax.random.split(jax.random.key(0), ROWS))
    leaves = jax.tree.leaves(given)
    if [x.shape[1:] for x in leaves] != [aval.shape for aval in program.jaxpr.in_avals]:
        raise NoKernelError("a wrapper has added to the state")
    pairs = zip(leaves, program.jaxpr.in_avals, strict=True)
    return [x if is_key(x) else np.asarray(x, aval.dtype) for x, aval in pairs]


def _made_up(program: Program) -> list[Any]:
    """Floats in (0, 1), which suit most functions, and integers that suit any index."""
    generator = np.random.default_rng(0)

    def draw(aval: Any) -> Any:
        shape = ROWS, *aval.shape
        if is_key(aval):
            words = generator.integers(2**32, size=(*shape, 2), dtype=np.uint32)
            return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")
        numbers = generator.uniform(0.1, 0.9, shape)
        return (numbers if aval.dtype == np.float32 else numbers.round()).astype(aval.dtype)

    return [draw(aval) for aval in program.jaxpr.in_avals]


def _nudged(array: Any) -> Any:
    if array.dtype != np.float32:
        return array
    signs = np.random.default_rng(array.size).choice([-1, 1], array.shape)
    return (array * (1 + _NUDGE * signs)).astype(np.float32)


def _on_host(arrays: Sequence[jax.Array]) -> list[np.ndarray]:
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in arrays]


def _agree(found: np.ndarray, wanted: np.ndarray, nudged: np.ndarray) -> bool:
    """Whether most rows agree. In some, rounding may have made or broken a contact."""
    found, wanted, nudged = (x.reshape(ROWS, -1) for x in (found, wanted, nudged))
    if wanted.dtype != np.float32:
        is_settled = (wanted == nudged).all()
        return not is_settled or bool((found == wanted).all(axis=1).mean() > 0.5)

    def error(other: np.ndarray) -> np.ndarray:
        is_same = (other == wanted) | (np.isnan(other) & np.isnan(wanted))
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(np.abs(other - wanted), nan=np.inf)
        largest: np.ndarray = np.where(is_same, 0, gaps).max(axis=1, initial=0)
        return largest

    size = np.abs(np.where(np.isfinite(wanted), wanted, 0)).max(axis=1, initial=0)
    noise = _ERRORS_PER_NUDGE * np.median(error(nudged).astype(float))
    return bool((error(found) <= _ABSOLUTE_ERROR + _RELATIVE_ERROR * size + noise).mean() > 0.5)
