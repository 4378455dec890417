"""Writes a schedule as LLVM IR: the function `@program(ptr %slots)`, for some number of lanes."""

import struct
from collections.abc import Iterable

import numpy as np

from jaxrl.kernels.simulator.graph import BOOL, FLOAT, INT, UINT, Node
from jaxrl.kernels.simulator.schedule import (
    UNUSED_SLOT,
    Assign,
    Enter,
    LastOnly,
    Leave,
    Matmul,
    Schedule,
    Segment,
)

_SCALARS = {FLOAT: "float", INT: "i32", UINT: "i32", BOOL: "i1"}

# LLVM's instruction for floats, for signed integers, and for unsigned integers and booleans.
_BINARY = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}
_COLUMNS = {FLOAT: 0, INT: 1, UINT: 2, BOOL: 2}
_INTRINSICS = {"abs": "fabs", "floor": "floor", "fma": "fma", "rint": "rint", "sqrt": "sqrt"}
_CASTS = {(INT, FLOAT): "sitofp", (UINT, FLOAT): "uitofp", (BOOL, FLOAT): "uitofp"}

# The tile of a matmul's result that stays in registers. With its operands, it fills 16 of them.
_TILE_ROWS = 3
_TILE_COLUMNS = 4


def emit(schedule: Schedule, lanes: int, *, inline: bool, pitch: int = 1) -> str:
    """The schedule's IR. A slot is a vector of `lanes` 32-bit words; true has all bits set.

    With `inline`, segments are marked for inlining, so that their slots can become registers. A
    slot starts at every `pitch`-th vector.
    """
    return _Emitter(schedule, lanes, inline, pitch).module()


def table(name: str, numbers: Iterable[int]) -> str:
    """IR for a constant array of 32-bit integers."""
    entries = [f"i32 {number}" for number in numbers]
    return f"@{name} = private constant [{len(entries)} x i32] [{', '.join(entries)}]"


def _last_only(stage: LastOnly, number: int) -> list[str]:
    if not stage.is_start:
        return [f"br label %joined{number}", f"joined{number}:"]
    return [
        f"%is_last{number} = icmp eq i32 %next{number}, {stage.loop.count}",
        f"br i1 %is_last{number}, label %last{number}, label %joined{number}",
        f"last{number}:",
    ]


class _Emitter:
    def __init__(self, schedule: Schedule, lanes: int, inline: bool, pitch: int) -> None:
        self._schedule = schedule
        self._pitch = pitch
        self._lanes = lanes
        self._attribute = "alwaysinline" if inline else "noinline nounwind"
        # With volatile accesses on a CPU, LLVM keeps the schedule's order, and compiles 25% sooner.
        self._volatile = "volatile " if lanes > 1 else ""
        self._types = {dtype: self._vector(scalar) for dtype, scalar in _SCALARS.items()}
        self._definitions: list[str] = []
        self._tables: dict[int, str] = {}
        # The lines of the function being written, and the nodes that it has in registers.
        self._lines: list[str] = []
        self._names: dict[Node, str] = {}

    def module(self) -> str:
        main = ["define internal void @program(ptr %slots) {"]
        starts = []
        for number, stage in enumerate(self._schedule.stages):
            if isinstance(stage, Enter):
                starts.append(number)
                main += self._enter(stage, number)
            elif isinstance(stage, Leave):
                start = starts.pop()
                main += [f"br label %again{start}", f"again{start}:"]
                main += [f"br label %test{start}, !llvm.loop !0", f"done{start}:"]
            elif isinstance(stage, LastOnly):
                main += _last_only(stage, starts[-1])
            elif isinstance(stage, Matmul):
                main.append(self._matmul_call(stage, number))
            else:
                self._segment(stage, number)
                main.append(f"call void @segment{number}(ptr %slots)")
        main += ["ret void", "}"]
        if any(isinstance(stage, Matmul) for stage in self._schedule.stages):
            self._definitions += self._matmul()
        no_unrolling = ["!0 = distinct !{!0, !1}", '!1 = !{!"llvm.loop.unroll.disable"}']
        return "\n".join([*self._definitions, *main, *no_unrolling, ""])

    def _vector(self, scalar: str) -> str:
        return scalar if self._lanes == 1 else f"<{self._lanes} x {scalar}>"

    def _splat(self, scalar: str, text: str) -> str:
        return text if self._lanes == 1 else f"splat ({scalar} {text})"

    def _enter(self, stage: Enter, number: int) -> list[str]:
        lines = [f"br label %before{number}", f"before{number}:"]
        lines += [f"br label %test{number}", f"test{number}:"]
        if stage.loop.running:
            words = self._types[INT]
            slot = self._pitch * self._schedule.slot(stage.loop.running)
            lines += [
                f"%at{number} = getelementptr {words}, ptr %slots, i32 {slot}",
                f"%words{number} = load {words}, ptr %at{number}",
                f"%flags{number} = icmp slt {words} %words{number}, zeroinitializer",
                f"%bits{number} = bitcast {self._types[BOOL]} %flags{number} to i{self._lanes}",
                f"%more{number} = icmp ne i{self._lanes} %bits{number}, 0",
            ]
        else:
            lines += [
                f"%count{number} = phi i32 [0, %before{number}], [%next{number}, %again{number}]",
                f"%next{number} = add i32 %count{number}, 1",
                f"%more{number} = icmp ult i32 %count{number}, {stage.loop.count}",
            ]
        branch = f"br i1 %more{number}, label %body{number}, label %done{number}"
        return [*lines, branch, f"body{number}:"]

    def _segment(self, segment: Segment, number: int) -> None:
        self._lines = [f"define internal void @segment{number}(ptr %slots) {self._attribute} {{"]
        self._names = {}
        for step in segment:
            if isinstance(step, Assign):
                self._store(step.carry, self._name(step.value))
                continue
            self._names[step] = self._compute(step)
            if step in self._schedule.slots:
                self._store(step, self._names[step])
        self._definitions.append("\n".join([*self._lines, "ret void", "}"]))

    def _add(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _address(self, node: Node) -> str:
        slot = self._pitch * self._schedule.slot(node)
        return self._add(f"getelementptr {self._types[INT]}, ptr %slots, i32 {slot}")

    def _store(self, node: Node, name: str) -> None:
        stored = self._types[INT if node.dtype == BOOL else node.dtype]
        if node.dtype == BOOL:
            name = self._add(f"sext {self._types[BOOL]} {name} to {stored}")
        self._lines.append(f"store {self._volatile}{stored} {name}, ptr {self._address(node)}")

    def _name(self, node: Node) -> str:
        """A node's register or constant literal. A value from an earlier stage is loaded first."""
        if node not in self._names:
            self._names[node] = self._load(node) if node.value is None else self._constant(node)
        return self._names[node]

    def _load(self, node: Node) -> str:
        stored = self._types[INT if node.dtype == BOOL else node.dtype]
        name = self._add(f"load {self._volatile}{stored}, ptr {self._address(node)}")
        if node.dtype == BOOL:
            return self._add(f"icmp slt {stored} {name}, zeroinitializer")
        return name

    def _constant(self, node: Node) -> str:
        # LLVM spells a float as the bits of the equal double.
        is_float = node.dtype == FLOAT
        text = "0x" + struct.pack(">d", node.value).hex() if is_float else str(node.value).lower()
        return self._splat(_SCALARS[node.dtype], text)

    def _compute(self, node: Node) -> str:
        names = [self._name(arg) for arg in node.args]
        source = node.args[0].dtype
        first = f"{self._types[source]} {names[0]}"
        result = self._types[node.dtype]
        match node.op:
            case op if op in _BINARY:
                return self._add(f"{_BINARY[op][_COLUMNS[source]]} {first}, {names[1]}")
            case op if op in _INTRINSICS:
                operands = ", ".join(f"{result} {name}" for name in names)
                return self._add(f"call {result} @llvm.{_INTRINSICS[op]}({operands})")
            case "where":
                return self._add(f"select {first}, {result} {names[1]}, {result} {names[2]}")
            case "neg" if source == FLOAT:
                return self._add(f"fneg {first}")
            case "neg":
                return self._add(f"sub {result} zeroinitializer, {names[0]}")
            case "convert" if source == FLOAT:
                cast = "fptosi" if node.dtype == INT else "fptoui"
                return self._add(f"call {result} @llvm.{cast}.sat({first})")
            case "convert":
                return self._add(f"{_CASTS.get((source, node.dtype), 'zext')} {first} to {result}")
            case "bitcast":
                return self._add(f"bitcast {first} to {result}")
            case "lookup":
                return self._lookup(node, first)
            case "mul_high":
                wide = self._vector("i64")
                left, right = (self._add(f"zext {result} {name} to {wide}") for name in names)
                product = self._add(f"mul {wide} {left}, {right}")
                high = self._add(f"lshr {wide} {product}, {self._splat('i64', '32')}")
                return self._add(f"trunc {wide} {high} to {result}")
        assert node.op == "copy"
        return names[0]

    def _lookup(self, node: Node, index: str) -> str:
        if id(node.detail) not in self._tables:
            name = self._tables[id(node.detail)] = f"table{len(self._tables)}"
            words = node.detail.astype(INT) if node.dtype == BOOL else node.detail.view(INT)
            self._definitions.append(table(name, words.tolist()))
        words = self._types[INT]
        at = self._add(f"getelementptr i32, ptr @{self._tables[id(node.detail)]}, {index}")
        if self._lanes == 1:
            loaded = self._add(f"load i32, ptr {at}")
        else:
            operands = f"{self._vector('ptr')} align 4 {at}, {self._types[BOOL]} splat (i1 true)"
            loaded = self._add(f"call {words} @llvm.masked.gather({operands}, {words} poison)")
        cast = "trunc" if node.dtype == BOOL else "bitcast"
        return self._add(f"{cast} {words} {loaded} to {self._types[node.dtype]}")

    def _matmul_call(self, stage: Matmul, number: int) -> str:
        """IR for a matmul call. Operands stay in their slots, and tables hold their offsets."""
        rows, depth, columns = stage.call.detail
        operands = np.array([self._schedule.slot(node) for node in stage.call.args])
        left = operands[: rows * depth].reshape(rows, depth)
        right = operands[rows * depth :].reshape(depth, columns).T
        left = np.pad(left, [(0, -rows % _TILE_ROWS), (0, 0)], "edge")
        right = np.pad(right, [(0, -columns % _TILE_COLUMNS), (0, 0)], "edge")
        result = np.full((len(left), len(right)), UNUSED_SLOT)
        for element in stage.elements:
            result[element.detail] = self._schedule.slot(element)

        # For each used tile: where its operands' byte offsets start, and its results' byte offsets.
        tiles = []
        slot_bytes = 4 * self._lanes * self._pitch
        for row in range(0, len(left), _TILE_ROWS):
            for column in range(0, len(right), _TILE_COLUMNS):
                tile = result[row : row + _TILE_ROWS, column : column + _TILE_COLUMNS]
                if (tile != UNUSED_SLOT).any():
                    starts = row * depth, (len(left) + column) * depth
                    tiles.append([*starts, *(tile.ravel() * slot_bytes)])
        panels = [
            left.reshape(-1, _TILE_ROWS, depth).swapaxes(1, 2).ravel(),
            right.reshape(-1, _TILE_COLUMNS, depth).swapaxes(1, 2).ravel(),
        ]
        self._definitions.append(table(f"tiles{number}", np.ravel(tiles)))
        self._definitions.append(table(f"panels{number}", np.concatenate(panels) * slot_bytes))
        arguments = f"ptr @tiles{number}, i32 {len(tiles)}, ptr @panels{number}, i32 {depth}"
        return f"call void @matmul(ptr %slots, {arguments})"

    def _matmul(self) -> list[str]:
        floats = self._types[FLOAT]
        cells = list(np.ndindex(_TILE_ROWS, _TILE_COLUMNS))
        self._lines = []

        def entry(base: str, place: int) -> str:
            return self._add(
                f"load i32, ptr {self._add(f'getelementptr i32, ptr {base}, i32 {place}')}"
            )

        def address(base: str, place: int) -> str:
            return self._add(f"getelementptr i8, ptr %slots, i32 {entry(base, place)}")

        self._lines += [
            "define internal void @matmul("
            "ptr %slots, ptr %tiles, i32 %count, ptr %panels, i32 %depth) noinline {",
            "start:",
            "br label %each_tile",
            "each_tile:",
            "%done = phi i32 [0, %start], [%next_done, %store]",
            "%tile = phi ptr [%tiles, %start], [%next_tile, %store]",
        ]
        left_start = self._add(f"getelementptr i32, ptr %panels, i32 {entry('%tile', 0)}")
        right_start = self._add(f"getelementptr i32, ptr %panels, i32 {entry('%tile', 1)}")
        self._lines += [
            "br label %sum",
            "sum:",
            "%k = phi i32 [0, %each_tile], [%next_k, %sum]",
            f"%left = phi ptr [{left_start}, %each_tile], [%next_left, %sum]",
            f"%right = phi ptr [{right_start}, %each_tile], [%next_right, %sum]",
        ]
        for i, j in cells:
            self._lines.append(
                f"%old{i}{j} = phi {floats} [zeroinitializer, %each_tile], [%new{i}{j}, %sum]"
            )
        left = [self._add(f"load {floats}, ptr {address('%left', i)}") for i in range(_TILE_ROWS)]
        for j in range(_TILE_COLUMNS):
            right = self._add(f"load {floats}, ptr {address('%right', j)}")
            for i in range(_TILE_ROWS):
                operands = f"{floats} {left[i]}, {floats} {right}, {floats} %old{i}{j}"
                self._lines.append(f"%new{i}{j} = call {floats} @llvm.fmuladd({operands})")
        self._lines += [
            f"%next_left = getelementptr i32, ptr %left, i32 {_TILE_ROWS}",
            f"%next_right = getelementptr i32, ptr %right, i32 {_TILE_COLUMNS}",
            "%next_k = add i32 %k, 1",
            "%more_k = icmp ult i32 %next_k, %depth",
            "br i1 %more_k, label %sum, label %store, !llvm.loop !0",
            "store:",
        ]
        for place, (i, j) in enumerate(cells, start=2):
            self._lines.append(f"store {floats} %new{i}{j}, ptr {address('%tile', place)}")
        return [
            *self._lines,
            f"%next_tile = getelementptr i32, ptr %tile, i32 {2 + len(cells)}",
            "%next_done = add i32 %done, 1",
            "%more_tiles = icmp ult i32 %next_done, %count",
            "br i1 %more_tiles, label %each_tile, label %end, !llvm.loop !0",
            "end:",
            "ret void",
            "}",
        ]
