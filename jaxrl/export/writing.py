"""Writes a policy as ONNX, or in ReachNN's or POLAR's text format."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._platform.files import check_file, saving
from jaxrl.core.errors import InputError, missing_extra, refuse_unknown
from jaxrl.export.dense import DenseController
from jaxrl.export.layers import as_dense
from jaxrl.export.reachnn import for_reachnn

_FORMATS = ("onnx", "reachnn", "polar")


def write_controller(source: Any, path: str | Path, *, format: str | None = None) -> None:
    """Exports the deterministic policy, from an observation to the environment's action.

    Args:
        source: A run, a `Policy` or a `DenseController`.
        path: The file, which is replaced atomically.
        format: "onnx", "reachnn" or "polar". It may be left out for a path that ends in `.onnx`.

    Raises:
        InputError: If the format cannot express the policy exactly.
    """
    path = check_file(path)
    format = read_format(format, path)
    content = _as_onnx(source) if format == "onnx" else _as_text(as_dense(source), format)
    with saving(path) as file:
        file.write(content)


def read_format(name: str | None, path: Path) -> str:
    """The format's name in lower case, checked against the path."""
    is_onnx = path.suffix.lower() == ".onnx"
    if name is None and not is_onnx:
        raise InputError(f"name the format of {path}: {', '.join(_FORMATS)}")
    refuse_unknown("format", [name := str(name or "onnx").lower()], _FORMATS)
    if is_onnx and name != "onnx":
        raise InputError(f"{name} is a text format, so {path} needs another suffix")
    return name


def suffix(format_: str) -> str:
    """The suffix of a format's default file name."""
    return ".onnx" if format_ == "onnx" else f".{format_}.txt"


def _as_onnx(source: Any) -> bytes:
    try:
        from jaxrl.export.onnx.model import as_model
    except ModuleNotFoundError as error:
        if error.name != "onnx":
            raise
        raise missing_extra("ONNX export", "onnx") from error
    content: bytes = as_model(source).SerializeToString()
    return content


def _as_text(controller: DenseController, format_: str) -> bytes:
    if format_ == "reachnn":
        controller = for_reachnn(controller)
    inputs, *hidden, outputs = controller.shape
    layers = zip(controller.kernels, controller.biases, strict=True)
    numbers = np.concatenate([np.vstack(layer).T.ravel() for layer in layers])
    lines = [inputs, outputs, len(hidden), *hidden, *controller.activations * (format_ == "polar")]
    lines += [f"{number:.17g}" for number in (*numbers, controller.offset, controller.scale)]
    return "".join(f"{line}\n" for line in lines).encode()
