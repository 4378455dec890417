"""A program as a graph of scalar operations, simplified as it is built.

Constants fold, zeros and ones vanish, and equal operations are one node. An array is a NumPy array
of nodes, so slicing, reshaping and constant indexing leave nothing in the graph.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl.kernels.errors import NoKernelError

FLOAT = "float32"
INT = "int32"
UINT = "uint32"
BOOL = "bool"
DTYPES = (FLOAT, INT, UINT, BOOL)
# A random key is one node of two words, so that an array of keys needs no extra axis.
KEY = "key<fry>"

# Beyond this, LLVM takes longer than XLA, and the code overflows a core's caches.
MAX_NODES = 600_000

# A NumPy array of nodes.
Array = np.ndarray[Any, np.dtype[Any]]


@dataclasses.dataclass(eq=False)
class Scope:
    """The whole program, or the body of a loop.

    Attributes:
        depth: How many loops enclose its nodes.
        count: The number of iterations of a fixed-count loop.
        running: In a while loop, the carry that marks the environments that are still iterating.
        initial: The value of each carry before the first iteration.
        following: The value of each carry after an iteration.
    """

    depth: int = 0
    count: int | None = None
    running: Node | None = None
    initial: dict[Node, Node] = dataclasses.field(default_factory=dict)
    following: dict[Node, Node] = dataclasses.field(default_factory=dict)


class Node:
    """One scalar. Python's operators build new nodes, except `==`, which compares identity.

    Attributes:
        value: A constant's value, or None for any other node.
        scope: The outermost loop that can compute it.
        detail: A matmul's shape, the index of one of its elements, or a lookup's table.
    """

    __slots__ = ("args", "detail", "dtype", "graph", "index", "op", "scope", "value")

    def __init__(
        self, graph: Graph, op: str, dtype: str, args: tuple[Node, ...], scope: Scope
    ) -> None:
        self.graph = graph
        self.op = op
        self.dtype = dtype
        self.args = args
        self.scope = scope
        self.value: Any = None
        self.detail: Any = None
        self.index = graph.size
        graph.size += 1
        if graph.size > MAX_NODES:
            raise too_large()

    @property
    def is_zero(self) -> bool:
        """Whether the node is the constant 0."""
        return bool(self.value == 0)

    def like(self, other: Operand) -> Node:
        """`other` as a node: a plain number becomes a constant of this node's dtype."""
        return other if isinstance(other, Node) else self.graph.constant(other, self.dtype)

    def to(self, dtype: str) -> Node:
        """Casts to `dtype`. From float to integer it truncates and saturates, and NaN gives 0."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return not_equal(self, 0)
        if {dtype, self.dtype} == {INT, UINT}:
            return self.view(dtype)
        return self.graph.apply("convert", dtype, self)

    def view(self, dtype: str) -> Node:
        """Reinterprets the bits as `dtype`."""
        return self if dtype == self.dtype else self.graph.apply("bitcast", dtype, self)

    def __add__(self, other: Operand) -> Node:
        return _commutative("add", self, self.like(other), identity=0)

    def __sub__(self, other: Operand) -> Node:
        other = self.like(other)
        if other.is_zero:
            return self
        return self.graph.apply("sub", self.dtype, self, other)

    def __rsub__(self, other: Operand) -> Node:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Node:
        # Even NaN times a constant zero is zero: most of a model's matrices are such zeros.
        return _commutative("mul", self, self.like(other), identity=1, absorbing=0)

    def __truediv__(self, other: Operand) -> Node:
        other = self.like(other)
        if other.value is not None and self.value is None and 1e-37 < abs(other.value) < 1e37:
            return self * float(1 / other.value)
        return self.graph.apply("div", self.dtype, self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return self.like(other) / self

    def __neg__(self) -> Node:
        return self.args[0] if self.op == "neg" else self.graph.apply("neg", self.dtype, self)

    def __abs__(self) -> Node:
        if self.dtype == FLOAT:
            return self.graph.apply("abs", FLOAT, self)
        return where(self < 0, -self, self)

    def __and__(self, other: Operand) -> Node:
        identity = True if self.dtype == BOOL else None
        return _commutative("and", self, self.like(other), identity, absorbing=0)

    def __or__(self, other: Operand) -> Node:
        absorbing = True if self.dtype == BOOL else None
        return _commutative("or", self, self.like(other), 0, absorbing)

    def __xor__(self, other: Operand) -> Node:
        return _commutative("xor", self, self.like(other), identity=0)

    def __invert__(self) -> Node:
        return self ^ self.graph.constant(~np.zeros((), self.dtype), self.dtype)

    def __lshift__(self, bits: Operand) -> Node:
        """Shifts left by fewer than 32 bits."""
        return self.graph.apply("shift_left", self.dtype, self, self.like(bits))

    def __rshift__(self, bits: Operand) -> Node:
        """Shifts right by fewer than 32 bits. A signed integer keeps its sign."""
        return self.graph.apply("shift_right", self.dtype, self, self.like(bits))

    def __lt__(self, other: Operand) -> Node:
        return self.graph.apply("lt", BOOL, self, self.like(other))

    def __le__(self, other: Operand) -> Node:
        return self.graph.apply("le", BOOL, self, self.like(other))

    def __gt__(self, other: Operand) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Node:
        return self.like(other) <= self

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Node | float | np.generic


def too_large() -> NoKernelError:
    """The error for a program that is too large to gain from a kernel."""
    return NoKernelError(f"it is too large to benefit, with over {MAX_NODES:,} scalar operations")


def equal(left: Node, right: Operand) -> Node:
    """`left == right`, which is false for NaN."""
    return left.graph.apply("eq", BOOL, left, left.like(right))


def not_equal(left: Node, right: Operand) -> Node:
    """`left != right`, which is true for NaN."""
    return left.graph.apply("ne", BOOL, left, left.like(right))


def is_nan(x: Node) -> Node:
    """Whether `x` is NaN. It may have any dtype."""
    return not_equal(x, x) if x.dtype == FLOAT else x.graph.constant(False, BOOL)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    """Selects by `condition`. A plain number takes the other choice's dtype; two are floats."""
    if not isinstance(if_true, Node):
        dtype = if_false.dtype if isinstance(if_false, Node) else FLOAT
        if_true = condition.graph.constant(if_true, dtype)
    if_false = if_true.like(if_false)
    if condition.value is not None:
        return if_true if condition.value else if_false
    if if_true is if_false:
        return if_true
    if if_true.dtype == KEY:
        words = zip(if_true.args, if_false.args, strict=True)
        return key_of(*(where(condition, *choices) for choices in words))
    return condition.graph.apply("where", if_true.dtype, condition, if_true, if_false)


def fma(left: Node, right: Operand, addend: Operand) -> Node:
    """`left * right + addend`, rounded once."""
    return left.graph.apply("fma", FLOAT, left, left.like(right), left.like(addend))


def key_of(*words: Node) -> Node:
    """The random key of two uint32 words, which are its `args`."""
    return Node(words[0].graph, "key", KEY, words, words[0].scope)


def array_of(nodes: Sequence[Node], shape: Sequence[int]) -> Array:
    """An array of `shape` that holds the nodes in row-major order."""
    return np.fromiter(nodes, object, len(nodes)).reshape(shape)


def each(function: Callable[..., Node], *operands: Any) -> Array:
    """Applies a function of nodes to arrays of them, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands))


def _commutative(op: str, left: Node, right: Node, identity: Any, absorbing: Any = None) -> Node:
    if left.value is None and (right.value is not None or left.index > right.index):
        left, right = right, left
    if left.value is not None and right.value is None:
        if left.value == identity:
            return right
        if left.value == absorbing:
            return left
    return left.graph.apply(op, left.dtype, left, right)


def _converted(value: Any, dtype: str) -> Any:
    if value.dtype != FLOAT:
        return value.astype(dtype)
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(np.float64(value)), limits.min, limits.max).astype(dtype)


def _quotient(left: Any, right: Any) -> Any:
    return left / right if left.dtype == FLOAT else (left - np.fmod(left, right)) // right


# Constant folding for each operation. `emit.py` has the same operations on vectors.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _quotient,
    "fma": lambda left, right, addend: np.float64(left) * right + addend,
    "mul_high": lambda left, right: int(left) * int(right) >> 32,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "rint": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
}


class Graph:
    """Creates the nodes of one program, and tracks which loop is being built."""

    def __init__(self) -> None:
        self.size = 0
        self.root = Scope()
        # For `masks.py`: maps the `id` of a float mask to its booleans and the mask itself.
        self.masks: dict[int, tuple[Array, Array]] = {}
        self._constants: dict[tuple[str, bytes], Node] = {}
        self._operations: dict[tuple[Any, ...], Node] = {}
        self._open = self.root
        # The innermost branch. Nodes hoisted out of it would run even when no environment takes it.
        self._branch = self.root
        # The environments for which the open scope's results count.
        self._active = self.constant(True, BOOL)

    def constant(self, value: Any, dtype: str) -> Node:
        """The constant node of a value. There is one for each dtype and bit pattern."""
        number = np.dtype(dtype).type(value)
        identity = dtype, number.tobytes()
        if identity not in self._constants:
            node = Node(self, "constant", dtype, (), self.root)
            # Python's numbers compare many times faster than NumPy's.
            node.value = number.item()
            self._constants[identity] = node
        return self._constants[identity]

    def constants(self, values: Any, dtype: str) -> Array:
        """An array of constant nodes."""
        values = np.asarray(values, dtype)
        return array_of([self.constant(value, dtype) for value in values.flat], values.shape)

    def input(self, dtype: str) -> Node:
        """A new node for one scalar input of the kernel."""
        return Node(self, "input", dtype, (), self.root)

    def apply(self, op: str, dtype: str, *args: Node) -> Node:
        """The node of an operation: a folded constant, an existing equal node, or a new one."""
        identity = op, dtype, args
        node = self._operations.get(identity)
        if node is not None:
            return node
        scope = self._branch
        is_constant = op != "copy"
        for arg in args:
            if arg.value is None:
                is_constant = False
                if arg.scope.depth > scope.depth:
                    scope = arg.scope
        node = self._folded(op, dtype, args) if is_constant else Node(self, op, dtype, args, scope)
        self._operations[identity] = node
        return node

    def in_memory(self, node: Node) -> Node:
        """The node, or a copy of it if it is a constant, since constants have no slot."""
        return node if node.value is None else self.apply("copy", node.dtype, node)

    def lookup(self, table: np.ndarray[Any, Any], index: Node) -> Node:
        """`table[index]`, for a flat array of numbers and an index that is in range."""
        node = Node(self, "lookup", table.dtype.name, (index,), self._open)
        node.detail = table
        return node

    def matmul(self, left: Array, right: Array) -> Array:
        """`[m, k] @ [k, n]` as a call of a loop, where straight-line code would be too long."""
        operands = tuple(self.in_memory(node) for node in (*left.flat, *right.flat))
        call = Node(self, "matmul", FLOAT, operands, self._open)
        call.detail = *left.shape, right.shape[1]
        result = np.empty((left.shape[0], right.shape[1]), object)
        for place in np.ndindex(result.shape):
            element = Node(self, "element", FLOAT, (call,), self._open)
            element.detail = place
            result[place] = element
        return result

    def repeat(
        self, count: int, body: Callable[[list[Node]], list[Node]], initial: list[Node]
    ) -> list[Node]:
        """Applies `body` to `initial`, `count` times and at least once."""
        return self._loop(Scope(self._open.depth + 1, count), body, initial)

    def repeat_while(
        self,
        running: Node,
        body: Callable[[list[Node]], tuple[Node, list[Node]]],
        initial: list[Node],
    ) -> list[Node]:
        """Applies `body`, which also returns whether to continue, until every environment is done.

        A finished environment keeps its values, so that no result depends on other environments.
        """
        loop = Scope(self._open.depth + 1)
        outer_active = self._active

        def masked_body(carries: list[Node]) -> list[Node]:
            running, *old = carries
            loop.running = running
            self._active = running
            goes_on, new = body(old)
            self._active = outer_active
            kept = [where(running, *choices) for choices in zip(new, old, strict=True)]
            return [running & goes_on, *kept]

        return self._loop(loop, masked_body, [running & outer_active, *initial])[1:]

    def branch(
        self, taken: Node, body: Callable[[], list[Node]], otherwise: list[Node]
    ) -> list[Node]:
        """`body()` where `taken`, else `otherwise`. It is skipped if no environment takes it."""
        outer_branch = self._branch

        def once(carries: list[Node]) -> tuple[Node, list[Node]]:
            self._branch = self._open
            # What both ways share stays as it is, and so a constant zero stays constant.
            choices = zip(body(), otherwise, carries, strict=True)
            results = [carry if new is old else new for new, old, carry in choices]
            return self.constant(False, BOOL), results

        results = self.repeat_while(taken, once, otherwise)
        self._branch = outer_branch
        return results

    def _loop(
        self, loop: Scope, body: Callable[[list[Node]], list[Node]], initial: list[Node]
    ) -> list[Node]:
        outer = self._open
        known = len(self._operations)
        carries = [Node(self, "carry", node.dtype, (), loop) for node in initial]
        self._open = loop
        following = body(carries)
        for carry, first, node in zip(carries, initial, following, strict=True):
            loop.initial[carry] = first
            # Carries are overwritten in turn, so a carry that is assigned to another is copied.
            is_moved = node.op == "carry" and node is not carry
            loop.following[carry] = self.apply("copy", node.dtype, node) if is_moved else node
        self._open = outer
        # Forget the body's operations, whose values may not exist outside the loop.
        while len(self._operations) > known:
            self._operations.popitem()

        def result(carry: Node, last: Node) -> Node:
            if last is carry:
                return loop.initial[carry]
            # The value is loop-invariant, and the loop runs at least once.
            if loop.count and last.scope is not loop:
                return last
            return Node(self, "result", carry.dtype, (carry,), outer)

        return [result(carry, last) for carry, last in zip(carries, following, strict=True)]

    def _folded(self, op: str, dtype: str, args: tuple[Node, ...]) -> Node:
        values = [np.dtype(arg.dtype).type(arg.value) for arg in args]
        if op == "convert":
            return self.constant(_converted(values[0], dtype), dtype)
        if op == "bitcast":
            return self.constant(values[0].view(dtype), dtype)
        return self.constant(_FOLDS[op](*values), dtype)
