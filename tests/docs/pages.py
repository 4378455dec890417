"""The README and the manual, and the code in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def command_lines(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line for line in lines if line.startswith("jaxrl ")]


def as_arguments(lines):
    return [shlex.split(line, comments=True)[1:] for line in lines]


def commands(page):
    """The arguments of each `jaxrl` command."""
    return as_arguments(command_lines(page))


def run_blocks(program):
    """One after another. Returns the names that they define."""
    exec("\n".join(program), names := {"__name__": __name__})
    return names


def run_python(page):
    return run_blocks(blocks(page, "python"))
