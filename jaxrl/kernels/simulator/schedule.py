"""Puts a graph's live nodes in order, cuts them into segments, and gives values slots in memory.

LLVM's compile time is superlinear in a function's length, so each segment is a separate function.
A value that outlives its segment has a slot, which holds one number for each lane.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxrl.kernels.simulator.graph import Node, Scope

_SEGMENT_LENGTH = 400
# The slot for values that are never read.
UNUSED_SLOT = 0


class Assign(NamedTuple):
    """Sets a loop's carry."""

    carry: Node
    value: Node


class Enter(NamedTuple):
    """The start of a loop."""

    loop: Scope


class Leave(NamedTuple):
    """The end of a loop's body."""

    loop: Scope


class LastOnly(NamedTuple):
    """The start, or else the end, of the steps that only a loop's last iteration takes."""

    loop: Scope
    is_start: bool


class Matmul(NamedTuple):
    """A matmul call, and the elements of its result that are used."""

    call: Node
    elements: list[Node]


Step = Node | Assign | Enter | Leave | LastOnly | Matmul
Segment = list[Node | Assign]
Stage = Segment | Enter | Leave | LastOnly | Matmul


@dataclasses.dataclass
class Schedule:
    """A program that is ready to be emitted."""

    stages: list[Stage]
    slots: dict[Node, int]
    num_slots: int

    def slot(self, node: Node) -> int:
        """The index of the slot that holds a node's value."""
        return self.slots.get(_holder(node), UNUSED_SLOT)

    def operations(self) -> int:
        """Estimated operations per environment, counting one iteration of each while loop."""
        counts = [0]
        for stage in self.stages:
            if isinstance(stage, Enter):
                counts.append(0)
            elif isinstance(stage, Leave):
                body = counts.pop()
                counts[-1] += body * (stage.loop.count or 1)
            elif not isinstance(stage, LastOnly):
                counts[-1] += (
                    len(stage) if isinstance(stage, list) else math.prod(stage.call.detail)
                )
        return counts[0]


def schedule(root: Scope, outputs: Sequence[Node]) -> Schedule:
    """Schedules the computation of `outputs`, none of which is a constant."""
    carries = _live_carries(outputs)
    stages = _in_segments(_Order(carries, outputs).steps(root))
    return Schedule(stages, *_allocate(stages, outputs))


def _holder(node: Node) -> Node:
    """The node whose slot holds this value: the carry for a loop's result, or else the node."""
    return node.args[0] if node.op == "result" else node


def _live_carries(outputs: Iterable[Node]) -> dict[Scope, dict[Node, bool]]:
    """The live carries of each loop, each with whether it needs its initial value.

    A carry that is read only after a fixed-count loop does not: the last iteration overwrites it.
    """
    carries: dict[Scope, dict[Node, bool]] = defaultdict(dict)
    seen: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op not in ("carry", "result"):
            pending += node.args
            continue
        carry = _holder(node)
        loop = carry.scope
        pending.append(loop.following[carry])
        if loop.running:
            pending.append(loop.running)
        # Most of a simulator's state is recomputed in each sub-step, and never read.
        if node is carry or not loop.count:
            carries[loop][carry] = True
            pending.append(loop.initial[carry])
        else:
            carries[loop].setdefault(carry, False)
    return carries


class _Order:
    """Orders nodes depth first, so that a value is computed just before its first use."""

    def __init__(self, carries: dict[Scope, dict[Node, bool]], outputs: Sequence[Node]) -> None:
        self._carries = carries
        self._members: dict[Scope, list[Node | Scope]] = defaultdict(list)
        self._elements: dict[Node, list[Node]] = defaultdict(list)
        # How many of a loop's members the next iteration depends on. They come first.
        self._recurring: dict[Scope, int] = {}
        seen: set[Node | Scope] = set()
        # An item paired with a scope has had its inputs visited, and is appended to that scope.
        pending: list[tuple[Node | Scope | None, Scope | None]] = []

        def visit(nodes: Iterable[Node]) -> None:
            pending.extend((node, None) for node in sorted(nodes, key=lambda node: -node.index))

        visit(outputs)
        while pending:
            item, scope = pending.pop()
            if isinstance(item, Node) and item.op == "element" and scope:
                self._elements[item.args[0]].append(item)
            elif scope and item is None:
                self._recurring[scope] = len(self._members[scope])
            elif scope and item:
                self._members[scope].append(item)
            elif isinstance(item, Node) and item.args and item not in seen:
                seen.add(item)
                if item.op != "result":
                    pending.append((item, item.scope))
                    pending += [(arg, None) for arg in reversed(item.args)]
                elif (loop := _holder(item).scope) not in seen:
                    seen.add(loop)
                    pending.append((loop, item.scope))
                    read = [carry for carry, is_read in carries[loop].items() if is_read]
                    visit(loop.following[carry] for carry in carries[loop])
                    pending.append((None, loop))
                    visit(loop.following[carry] for carry in read)
                    visit(loop.initial[carry] for carry in read)

    def steps(self, scope: Scope) -> list[Step]:
        """The steps of a scope in order, including the steps of its nested loops."""
        carries = self._carries.get(scope, {})
        groups = [self._steps_of(member) for member in self._members[scope]]
        # Sensors and most poses are read after the last sub-step, so the others skip them.
        has_tail = not all(carries.values())
        tail = self._recurring[scope] if has_tail else len(groups)
        if has_tail:
            groups.insert(tail, [LastOnly(scope, is_start=True)])
            groups.append([LastOnly(scope, is_start=False)])
        # A carry is set as soon as its next value exists and its old value has been read.
        last_touched: dict[Node, int] = {}
        for position, group in enumerate(groups if carries else ()):
            for step in group:
                for node in (*_writes(step), *filter(carries.__contains__, _reads(step))):
                    last_touched[node] = position
        first: list[Step] = []
        for carry, is_read in carries.items():
            value = scope.following[carry]
            position = max(last_touched.get(carry, -1), last_touched.get(_holder(value), -1))
            if not is_read:
                position = max(position, tail)
            elif position >= tail:
                position = len(groups) - 1
            if value is not carry:
                (groups[position] if position >= 0 else first).append(Assign(carry, value))
        return first + [step for group in groups for step in group]

    def _steps_of(self, member: Node | Scope) -> list[Step]:
        if isinstance(member, Node):
            return [Matmul(member, self._elements[member]) if member.op == "matmul" else member]
        carries = self._carries[member]
        start = [Assign(carry, member.initial[carry]) for carry in carries if carries[carry]]
        return [*start, Enter(member), *self.steps(member), Leave(member)]


def _reads(step: Step) -> Sequence[Node]:
    if isinstance(step, Node):
        return step.args
    if isinstance(step, Assign):
        return [step.value]
    if isinstance(step, Matmul):
        return step.call.args
    return [step.loop.running] if step.loop.running else []


def _writes(step: Step) -> Sequence[Node]:
    if isinstance(step, Node):
        return [step]
    if isinstance(step, Assign):
        return [step.carry]
    return step.elements if isinstance(step, Matmul) else []


def _in_segments(steps: list[Step]) -> list[Stage]:
    stages: list[Stage] = []
    for step in steps:
        if not isinstance(step, Node | Assign):
            stages.append(step)
        elif stages and isinstance(stages[-1], list) and len(stages[-1]) < _SEGMENT_LENGTH:
            stages[-1].append(step)
        else:
            stages.append([step])
    return stages


def _lifetimes(stages: list[Stage], outputs: Sequence[Node]) -> dict[Node, tuple[int, int]]:
    """The first and the last stage of each value that needs a slot. Inputs start at -1."""
    first: dict[Node, int] = {}
    last: dict[Node, int] = {}
    # For each open loop, its first stage and the values that every iteration needs.
    loops: list[tuple[int, list[Node]]] = []

    def touch(node: Node, time: int) -> None:
        start = first.setdefault(node, -1)
        # A value that is used only in its own segment stays in a register.
        if start < time or node.op == "carry":
            last[node] = time
            # A value defined outside a loop must stay live until the loop ends.
            for loop_start, kept in loops:
                if start < loop_start:
                    kept.append(node)
                    break

    for time, stage in enumerate(stages):
        if isinstance(stage, Enter):
            loops.append((time, []))
        for step in stage if isinstance(stage, list) else [stage]:
            for node in _reads(step):
                if node.value is None:
                    touch(_holder(node), time)
            for node in _writes(step):
                first.setdefault(node, time)
                touch(node, time)
        if isinstance(stage, Leave):
            last.update((node, time) for node in loops.pop()[1])
    for node in outputs:
        touch(_holder(node), len(stages))
    return {node: (first[node], end) for node, end in last.items()}


def _allocate(stages: list[Stage], outputs: Sequence[Node]) -> tuple[dict[Node, int], int]:
    """Assigns slots and counts them. The last freed is reused first, since it is still in cache."""
    starting: dict[int, list[Node]] = defaultdict(list)
    ending: dict[int, list[Node]] = defaultdict(list)
    for node, (first, last) in _lifetimes(stages, outputs).items():
        starting[first].append(node)
        ending[last].append(node)
    slots: dict[Node, int] = {}
    free: list[int] = []
    count = UNUSED_SLOT + 1
    for time in range(-1, len(stages)):
        for node in starting[time]:
            if not free:
                free.append(count)
                count += 1
            slots[node] = free.pop()
        free += [slots[node] for node in ending[time]]
    return slots, count
