"""The text formats as a verifier reads them. It shares no code with jaxrl, and forgives nothing."""

import numpy as np

FUNCTIONS = {
    "ReLU": lambda x: max(x, 0.0),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Affine": lambda x: x,
}


def evaluate_file(path, state, hidden=None, last=None):
    """ReachNN's file needs the activations, and POLAR's has them."""
    *items, after_the_end = path.read_bytes().decode("ascii").split("\n")
    assert after_the_end == ""
    lines = iter(items)
    inputs, outputs, depth = int(next(lines)), int(next(lines)), int(next(lines))
    widths = [int(next(lines)) for _ in range(depth)] + [outputs]
    names = [hidden] * depth + [last] if last else [next(lines) for _ in widths]
    values = [float(x) for x in state]
    assert len(values) == inputs
    for width, name in zip(widths, names, strict=True):
        sums = (
            sum(x * float(next(lines)) for x in values) + float(next(lines)) for _ in range(width)
        )
        values = [FUNCTIONS[name](each) for each in sums]
    offset, scale = map(float, lines)
    return (np.array(values) - offset) * scale
