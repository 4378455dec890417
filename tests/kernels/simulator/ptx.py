"""Executes PTX in NumPy, with all threads side by side, as NVIDIA's manual of it says.

It knows only what LLVM writes for our kernels, and raises on any other instruction.
"""

import functools
import operator
import re

import jax
import numpy as np

from jaxrl.kernels.simulator.cuda import BLOCK

_TYPES = {"pred": np.bool_, "f32": np.float32} | {
    f"{letter}{bits}": np.dtype(f"{kind}int{bits}").type
    for letter, kind in {"b": "u", "u": "u", "s": ""}.items()
    for bits in (16, 32, 64)
}
_ROUNDINGS = {"rmi": np.floor, "rpi": np.ceil, "rni": np.rint, "rzi": np.trunc}
_TESTS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_PLAIN = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "min": np.fmin, "max": np.fmax, "sqrt": np.sqrt, "rcp": np.reciprocal, "rem": np.fmod,
    "mov": np.asarray, "cvta": np.asarray,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
    "div": lambda a, b: a / b if a.dtype == np.float32 else (a - np.fmod(a, b)) // b,
}  # fmt: skip
# What memory holds before the kernel writes it.
_GARBAGE = 0x7FC0DEAD


def _compare(test, a, b):
    if a.dtype != np.float32:
        return _TESTS[test](a, b)
    has_nan = np.isnan(a) | np.isnan(b)
    if test in ("nan", "num"):
        return has_nan == (test == "nan")
    return np.where(has_nan, test.endswith("u"), _TESTS[test[:2]](a, b))


def _convert(rounding, target, a):
    if a.dtype == np.float32 and rounding in _ROUNDINGS:
        a = _ROUNDINGS[rounding](a)
    if a.dtype == np.float32 and target != np.float32:
        a = np.nan_to_num(a.astype(float)).clip(np.iinfo(target).min, np.iinfo(target).max)
    return a.astype(target)


def _product(part, a, b, c=0):
    bits = 8 * a.itemsize
    whole = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
    return (whole if part == "wide" else (whole >> bits).astype(a.dtype)) + c


def _shift(is_left, a, count):
    # NumPy, like PTX, shifts all bits out for a large count.
    count = np.minimum(count, 8 * a.itemsize).astype(a.dtype)
    return a << count if is_left else a >> count


def _funnel(low, high, count):
    return (((high.astype(np.uint64) << 32 | low) << (count & 31)) >> 32).astype(np.uint32)


@functools.cache
def _meaning(opcode):
    """An arithmetic instruction's function, and the types of its operands."""
    name, *modifiers = opcode.split(".")
    kind = modifiers[-1]
    same = [kind] * 3
    if name == "setp":
        return functools.partial(_compare, modifiers[0]), same
    if name == "selp":
        return (lambda a, b, flag: np.where(flag, a, b)), [kind, kind, "pred"]
    if name == "cvt":
        return functools.partial(_convert, modifiers[0], _TYPES[modifiers[-2]]), same
    if modifiers[0] in ("wide", "hi"):
        added = f"{kind[0]}{2 * int(kind[1:])}" if modifiers[0] == "wide" else kind
        return functools.partial(_product, modifiers[0]), [kind, kind, added]
    if name in ("shl", "shr"):
        return functools.partial(_shift, name == "shl"), [kind, "u32"]
    if opcode == "shf.l.wrap.b32":
        return _funnel, same
    if "NaN" in modifiers:
        return {"min": np.minimum, "max": np.maximum}[name], same
    return _PLAIN[name], same


@functools.lru_cache(maxsize=4)
def _parse(text):
    """Each function's parameters, instructions and labels."""
    functions = {}
    pattern = r"\.(?:func|entry) (\w+)\s*\(([^)]*)\)\s*\{(.*?)\n\}"
    for name, parameters, body in re.findall(pattern, re.sub("//.*", "", text), re.DOTALL):
        instructions, labels = [], {}
        for line in re.findall(r"\$\w+:|[^;{}\s][^;]*;", body):
            if line.endswith(":"):
                labels[line[:-1]] = len(instructions)
            elif not line.startswith("."):
                guard, opcode, rest = re.match(r"(?s)(?:@(\S+)\s+)?([\w.]+)(.*);", line).groups()
                instructions.append((guard, opcode, re.findall(r"[^\s,()]+", rest)))
        functions[name] = re.findall(r"\w+_param_\d+", parameters), instructions, labels
    return functions


class _Grid:
    """The memory of one launch, in 32-bit words, and its threads."""

    def __init__(self, text, given, rows):
        self._functions = _parse(text)
        blocks = len(given)
        self._threads = np.arange(blocks * BLOCK, dtype=np.uint32)
        self._constants = {"%ctaid.x": self._threads // BLOCK, "%tid.x": self._threads % BLOCK}
        parts = {"in": given.ravel(), "out": np.full(blocks * rows * BLOCK, _GARBAGE, np.uint32)}
        for name, size, listed in re.findall(r"\.global .* (\w+)\[(\d+)\](?: = \{(.*)\})?;", text):
            table = np.array(re.findall(r"\d+", listed), np.uint8)
            parts[name] = np.pad(table, (0, int(size) - len(table))).view(np.uint32)
        stacks = {name: int(x) for name, x in re.findall(r"\.local .*\s(\w+)\[(\d+)\];", text)}
        for name, size in stacks.items():
            parts[name] = np.full(len(self._threads) * size // 4, _GARBAGE, np.uint32)
        starts = np.cumsum([0, *map(len, parts.values())]).tolist()
        for name, start in zip(parts, starts, strict=False):
            self._constants[name] = 4 * start + stacks.get(name, 0) * self._threads.astype(
                np.uint64
            )
        self._memory = np.concatenate(list(parts.values()))
        self.result = self._memory[starts[1] : starts[2]].reshape(blocks, rows, BLOCK)

    def launch(self):
        with np.errstate(all="ignore"):
            self._call("kernel", [self._constants[x] for x in ("in", "out")], self._threads >= 0)

    def _call(self, name, arguments, active):
        parameters, instructions, labels = self._functions[name]
        registers = self._constants | dict(zip(parameters, arguments, strict=True))
        end = len(instructions)
        joins = set(labels.values())
        # The threads that are furthest behind go first, so that branches join again.
        places = np.where(active, 0, end)
        while (place := int(places.min())) < end:
            active = places == place
            is_whole = bool(active.all())
            while True:
                guard, opcode, operands = instructions[place]
                place += 1
                if opcode.startswith(("bra", "ret")):
                    jumps = registers[guard.lstrip("!")] != ("!" in guard) if guard else True
                    target = labels[operands[0]] if operands else end
                    place = np.where(jumps, target, place)
                    break
                assert guard is None
                self._execute(opcode, operands, registers, active, is_whole)
                if place in joins:
                    break
            places = np.where(active, place, places)

    def _execute(self, opcode, operands, registers, active, is_whole):
        def read(operand, kind):
            if operand not in registers:
                is_bits = operand.startswith("0f")
                number = int(operand[2:], 16) if is_bits else int(operand)
                bits = 8 * np.dtype(_TYPES[kind]).itemsize
                words = np.full(len(active), number % 2**bits, f"uint{bits}")
                return words != 0 if kind == "pred" else words.view(_TYPES[kind])
            return registers[operand].view(_TYPES[kind])

        def word_at(place):
            base, _, offset = place[1:-1].partition("+")
            return (read(base, "s64") + int(offset or 0)) // 4

        name, *modifiers = opcode.split(".")
        target, *sources = operands
        if name == "call":
            return self._call(target, [registers[x] for x in sources], active)
        if name == "st" and "param" in modifiers:
            return registers.update({target[1:-1]: read(sources[0], modifiers[-1])})
        if name == "st":
            assert modifiers[-1] == "b32"
            self._memory[word_at(target)[active]] = read(sources[0], "b32")[active]
            return None
        if name == "ld" and "param" in modifiers:
            value = registers[sources[0][1:-1]]
        elif name == "ld":
            value = self._memory[np.where(active, word_at(sources[0]), 0)]
            value = value.view({"b32": np.uint32, "s32": np.int32}[modifiers[-1]])
            value = value.astype(np.int64) if target.startswith("%rd") else value
        else:
            function, kinds = _meaning(opcode)
            value = function(*map(read, sources, kinds))
        if not is_whole and target in registers:
            value = np.where(active, value, registers[target].view(value.dtype))
        registers[target] = value
        return None


def call(code, packed, rows):
    """In place of `cuda._call`."""

    def run(packed):
        grid = _Grid(code.decode(), np.asarray(packed), rows)
        grid.launch()
        return grid.result

    like = jax.ShapeDtypeStruct((len(packed), rows, BLOCK), np.uint32)
    return jax.pure_callback(run, like, packed)
