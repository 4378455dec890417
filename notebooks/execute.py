"""Runs notebooks, and stores their outputs: `python -m notebooks.execute [FILE...]`."""

import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ALL = sorted(Path(__file__).parent.glob("*.ipynb"))
ROBOT = [Path(__file__).with_name(name) for name in ("arm.xml", "arm.py", "drive_arm.py")]


def execute(path, sizes=None):
    """Runs it in a new folder. `sizes` replace values of its cell with the tag `parameters`."""
    notebook = nbformat.read(path, as_version=4)
    (cell,) = tagged(notebook, "parameters")
    for name, value in (sizes or {}).items():
        cell.source += f"\n{name}\n{name} = {value!r}"  # The first line fails on an unknown name.
    with tempfile.TemporaryDirectory() as folder:
        for file in ROBOT:
            shutil.copy(file, folder)
        resources = {"metadata": {"path": folder}}
        return NotebookClient(notebook, resources=resources, record_timing=False).execute()


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def main(paths):
    for path in paths:
        notebook = execute(path)
        # Brax's viewer takes megabytes, and shows nothing in a preview.
        for cell in tagged(notebook, "unstored"):
            cell.outputs = []
        nbformat.write(notebook, path)


if __name__ == "__main__":
    main(sys.argv[1:] or ALL)
