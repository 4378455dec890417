"""On a GPU, carries the small arrays of each loop in one vector.

XLA launches a kernel for each array that a loop carries or stacks. It launches one for a
concatenation, with all the arithmetic that leads up to it, and none for a slice.

A loop's counter is in the vector too, so XLA cannot tell that a slice follows the counter. If it
could, it would turn the slice into a copy that no CUDA graph can hold.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxrl.kernels.merging.loops import cond_as_while, scan_as_while
from jaxrl.kernels.merging.steps import Flat, Step, Value, bind, with_bodies
from jaxrl.kernels.merging.words import Words

# A GPU moves a megabyte in the time of a launch.
_LARGEST = 2**18
# Unpacking a scan's stacked results doubles their memory.
_MOST_STACKED = 2**24
_REWRITES: dict[str, Callable[[Any], Any]] = {
    "scan": functools.partial(scan_as_while, most_stacked=_MOST_STACKED),
    "cond": cond_as_while,
}
_MATMULS = {"conv_general_dilated", "dot_general"}
_RESHAPES = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}


@dataclasses.dataclass(frozen=True)
class _Packed:
    """An array in a vector. An inner loop takes the vector, since a slice would be a kernel."""

    unpack: Callable[[], Any]


def evaluate(program: Any, *operands: Any) -> Sequence[Any]:
    """Traces a closed jaxpr again, with its loops packed."""
    return _Packer(program).evaluate(program, *operands)


class _Packer:
    def __init__(self, program: Any) -> None:
        self._flat = functools.cache(functools.partial(Flat, rewrites=_REWRITES))
        self._weight_shapes = self._find_weights(program)

    def evaluate(self, program: Any, *operands: Any) -> list[Any]:
        return [_array(result) for result in self._run(program, operands)]

    def _run(self, program: Any, operands: Sequence[Any]) -> list[Any]:
        flat = self._flat(program)
        known = dict(zip(flat.inputs, operands, strict=True))
        for step in flat.steps:
            given = [known.get(value, value.given) for value in step.operands]
            if _is_packable(step):
                results = self._while(step.equation.params, given)
            else:
                params = with_bodies(step.equation, self.evaluate) if step.name == "cond" else None
                results = bind(step.equation, [_array(operand) for operand in given], params)
            known.update(zip(step.results, results, strict=True))
        return [known.get(value, value.given) for value in flat.outputs]

    def _while(self, params: dict[str, Any], operands: Sequence[Any]) -> Sequence[Any]:
        cond, body = params["cond_jaxpr"], params["body_jaxpr"]
        first_of_body = params["cond_nconsts"]
        first_carried = first_of_body + params["body_nconsts"]
        types = body.out_avals
        words = Words(types, [self._is_wanted(aval) for aval in types])

        consts = operands[first_of_body:first_carried]
        # A matmul can add a bias only if that is an array of its own. A loop repays the launch.
        if self._flat(cond).steps:
            pairs = zip(consts, body.in_avals, strict=False)
            consts = [_array(x) if self._may_be_bias(aval) else x for x, aval in pairs]

        def pack(carry: Sequence[Any]) -> list[Any]:
            return words.pack([_array(operand) for operand in carry])

        def parts(packed: list[Any]) -> list[_Packed]:
            return [_Packed(functools.partial(words.part, packed, i)) for i in range(len(types))]

        def goes_on(packed: list[Any]) -> Any:
            return self.evaluate(cond, *operands[:first_of_body], *parts(packed))[0]

        def advance(packed: list[Any]) -> list[Any]:
            return pack(self._run(body, [*consts, *parts(packed)]))

        return parts(lax.while_loop(goes_on, advance, pack(operands[first_carried:])))

    def _is_wanted(self, aval: Any) -> bool:
        return aval.size <= _LARGEST and _squeezed(aval) not in self._weight_shapes

    def _may_be_bias(self, aval: Any) -> bool:
        return _squeezed(aval) in {(*shape[:-2], shape[-1]) for shape in self._weight_shapes}

    def _find_weights(self, program: Any) -> set[tuple[int, ...]]:
        """The shapes of the matrices that enter a loop and are multiplied as they are.

        XLA fuses no slice into a matmul. A shape stands for the optimiser's moments and the target
        network's copy too, which one kernel then updates in place.
        """
        flat = self._flat(program)
        multiplied: set[Value] = set()
        shapes = set()
        for step in reversed(flat.steps):
            if step.name in _MATMULS or (step.name in _RESHAPES and step.results[0] in multiplied):
                multiplied.update(step.operands)
            elif _is_packable(step):
                shapes |= self._find_weights(step.equation.params["body_jaxpr"])
        found = {_squeezed(value.aval) for value in flat.inputs if value in multiplied}
        return shapes | {shape for shape in found if len(shape) > 1}


def _array(operand: Any) -> Any:
    return operand.unpack() if isinstance(operand, _Packed) else operand


def _is_packable(step: Step) -> bool:
    # Under `vmap`, each row may have a condition of its own.
    return step.name == "while" and not step.equation.params["cond_jaxpr"].out_avals[0].shape


def _squeezed(aval: Any) -> tuple[int, ...]:
    return tuple(size for size in aval.shape if size != 1)
