"""Hashes any Python object by its content, with the same result in every process.

A pickle will not do: it names importable code without its body, fails on lambdas and locks, and
differs with the order of sets and with which equal values are one object.
"""

import collections
import dis
import functools
import hashlib
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_PLAIN = (type(None), bool, int, float, complex, str)
# Objects of these modules and classes are a process's resources, counters or temporary state.
_TRANSIENT = (
    "_io.", "_thread.", "asyncio.", "concurrent.", "logging.", "multiprocessing.", "numpy.random.",
    "queue.", "random.", "socket.", "subprocess.", "tempfile.", "threading.", "weakref.",
    "flax.ids.", "flax.nnx.tracers.", "mujoco._structs.MjData.",
)  # fmt: skip
# Attributes in which Gymnasium's wrappers time episodes.
_CLOCKS = ("episode_start_time", "episode_start_times", "time_queue")
_LIBRARIES = (
    Path(__file__).parents[1],
    *map(Path, [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]),
)
_CYCLE = b"cycle"


class _Node(NamedTuple):
    """A value's own content as a label, and the values that it contains."""

    label: bytes | str
    parts: Iterable[Any] = ()
    is_ordered: bool = True


def digest(value: Any) -> str:
    """A hash of all attributes, arrays, closures and code that a value holds, at any depth.

    The user's code counts with its bytecode and the globals that it reads. The code of installed
    libraries counts by name, and random generators, locks, files and the like by their type.
    """
    # Each value is kept alive beside its hash, so that its `id` is not reused.
    known: dict[int, tuple[Any, bytes]] = {}
    # A graph of objects can be deeper than Python's stack.
    stack: list[tuple[Any, _Node, Iterator[Any], list[bytes]]] = []

    def enter(each: Any) -> None:
        known[id(each)] = each, _CYCLE
        node = _describe(each)
        stack.append((each, node, iter(node.parts), []))

    enter(value)
    while stack:
        current, node, parts, hashes = stack[-1]
        for part in parts:
            if id(part) not in known:
                enter(part)
                break
            hashes.append(known[id(part)][1])
        else:
            label = node.label if isinstance(node.label, bytes) else ascii(node.label).encode()
            ordered = hashes if node.is_ordered else sorted(hashes)
            result = hashlib.sha256(hashlib.sha256(label).digest() + b"".join(ordered)).digest()
            known[id(current)] = current, result
            stack.pop()
            if stack:
                stack[-1][-1].append(result)
    return result.hex()[:16]


def _describe(value: Any) -> _Node:
    kind = type(value)
    if kind in _PLAIN:
        return _Node(repr(value))
    if kind in (bytes, bytearray):
        return _Node(bytes(value))
    if kind in (tuple, list):
        return _Node(kind.__name__, value)
    if kind in (dict, set, frozenset):
        return _Node(kind.__name__, value.items() if kind is dict else value, is_ordered=False)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _describe_array(value)
    if isinstance(value, type):
        return _describe_class(value)
    if isinstance(value, types.ModuleType):
        return _Node(value.__name__)
    if isinstance(value, types.CodeType):
        return _Node(value.co_code, [value.co_names, value.co_consts])
    if isinstance(value, types.FunctionType):
        return _describe_function(value)
    if isinstance(value, types.MethodType):
        return _Node("method", [value.__func__, value.__self__])
    if isinstance(value, property):
        return _Node("property", [value.fget, value.fset])
    if isinstance(value, functools.cached_property):
        return _Node("property", [value.func])
    if isinstance(value, staticmethod | classmethod):
        return _Node(kind.__name__, [value.__func__])
    return _describe_instance(value)


def _describe_array(array: Any) -> _Node:
    if isinstance(array, jax.core.Tracer) or (isinstance(array, jax.Array) and array.is_deleted()):
        return _Node("no values")
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    content = array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
    return _Node(f"{array.dtype}{array.shape}", [content])


def _describe_class(kind: type) -> _Node:
    # A class from `exec` or a metaclass names a library's module, which does not have it.
    is_listed = hasattr(sys.modules.get(kind.__module__), kind.__qualname__.partition(".")[0])
    if is_listed and _is_library(kind.__module__):
        return _Node(f"{kind.__module__}.{kind.__qualname__}", kind.__bases__)
    # Python adds entries such as `__slotnames__` as a class is used.
    entries = {
        name: entry
        for name, entry in vars(kind).items()
        if not name.startswith("__") or isinstance(entry, types.FunctionType)
    }
    return _Node(kind.__name__, [kind.__bases__, entries])


def _describe_function(function: types.FunctionType) -> _Node:
    code = function.__code__
    module = function.__globals__.get("__name__", "")
    given = [list(_closed_over(function)), function.__defaults__, function.__kwdefaults__]
    if _is_library(module):
        is_nested = "<locals>" in code.co_qualname
        return _Node(f"{module}.{code.co_qualname}", given if is_nested else ())
    return _Node("function", [code, given, _read_by(code, function.__globals__)])


def _closed_over(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            yield None


def _read_by(code: types.CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
    """The globals that code reads, and the attributes that it reads from the user's modules."""
    instructions = list(_instructions(code))
    names = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    attributes = {x.argval for x in instructions if x.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    found = {name: namespace[name] for name in sorted(names & namespace.keys())}
    seen = set()
    pending = list(found.items())
    for path, module in pending:
        is_module = isinstance(module, types.ModuleType)
        if is_module and module not in seen and not _is_library(module.__name__):
            seen.add(module)
            used = sorted(attributes & vars(module).keys())
            pending += [(f"{path}.{name}", vars(module)[name]) for name in used]
    return dict(pending)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _describe_instance(value: Any) -> _Node:
    kind = type(value)
    if f"{kind.__module__}.{kind.__qualname__}.".startswith(_TRANSIENT):
        return _Node("transient", [kind])
    attributes = {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if name not in _CLOCKS
        and not isinstance(getattr(kind, name, None), functools.cached_property)
    }
    # What `jax.jit` and its like add to a function is mostly caches.
    is_decorator = _is_library(kind.__module__) and not isinstance(value, functools.partial)
    if is_decorator and "__wrapped__" in attributes:
        return _Node("decorated", [kind, attributes["__wrapped__"]])
    return _Node("instance", [kind, attributes, _native_state(value)])


def _native_state(value: Any) -> Any:
    """What an object holds outside its `__dict__`: items, slots, or the state of a class in C."""
    if isinstance(value, dict | types.MappingProxyType):
        return dict(value)
    if isinstance(value, set | frozenset):
        return set(value)
    if isinstance(value, tuple | list | collections.deque):
        return list(value)
    try:
        if hasattr(type(value), "__array__"):
            array = np.asarray(value)
            return array.tolist() if array.dtype.hasobject else array
        if hasattr(value, "__dict__") and not isinstance(value, (*_PLAIN, functools.partial)):
            state = object.__getstate__(value)
            return state[1] if isinstance(state, tuple) else None
        reduced = value.__reduce_ex__(4)
    except Exception:  # Any error may say that an object has no state to give.
        return None
    return reduced if isinstance(reduced, str) else reduced[1:3]


@functools.cache
def _is_library(module: str) -> bool:
    """Whether a module is Python's, jaxrl's or installed, and so is not being edited."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or module == "__main__":
        return module.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    return any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)
