"""The examples of released manuals, which must run for good.

`python -m tests.docs.releases NAME` keeps today's as `released/NAME.toml`.
"""

import itertools
import sys
import tomllib
from pathlib import Path

from tests.docs.pages import PAGES, blocks, command_lines

FOLDER = Path(__file__).with_name("released")
HEADER = "# The examples of a released manual. Written by releases.py; never edit it."


def released(kind):
    """The `python` blocks, `toml` blocks or `commands`, by "RELEASE:PAGE"."""
    return {
        f"{path.stem}:{page}": examples[kind]
        for path in sorted(FOLDER.glob("*.toml"))
        for page, examples in tomllib.loads(path.read_text("utf-8")).items()
        if kind in examples
    }


def is_within(program, other):
    """Says whether the other has all its blocks, in their order."""
    rest = iter(other)
    return all(block in rest for block in program)


def with_released_programs(today, old):
    """Adds the programs that none has yet. Each stays whole, since its blocks share their names."""
    programs = dict(today)
    for page, program in old.items():
        if not any(is_within(program, other) for other in programs.values()):
            programs[page] = program
    return programs


def with_released_commands(today, old):
    """Adds the commands that no page has yet, and those that write what they read."""
    pages = dict(today)
    for page, commands in old.items():
        known, kept = list(itertools.chain(*pages.values())), []
        for arguments in reversed(commands):
            written = {path for flag, path in itertools.pairwise(arguments) if flag == "--out"}
            if arguments not in known or written.intersection(itertools.chain(*kept)):
                kept.insert(0, arguments)
        if kept:
            pages[page] = kept
    return pages


def as_toml():
    lines = [HEADER]
    for page in PAGES:
        texts = {x: [f"'''\n{text}'''" for text in blocks(page, x)] for x in ("python", "toml")}
        texts["commands"] = [f"'''{line}'''" for line in command_lines(page)]
        if any(texts.values()):
            lines += ["", f'["{page}"]']
        for kind in filter(texts.get, texts):
            lines += [f"{kind} = [", *(f"{text}," for text in texts[kind]), "]"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with (FOLDER / f"{sys.argv[1]}.toml").open("x", encoding="utf-8") as file:
        file.write(as_toml())
