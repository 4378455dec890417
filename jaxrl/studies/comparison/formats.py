"""Tables as text, Markdown, LaTeX, HTML and CSV. In each, a user's names stay text."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrl.analysis.html import as_block, as_table, escaped
from jaxrl.core.text import aligned, printable

_IN_LATEX = {
    **{letter: "\\" + letter for letter in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these would be read as arguments of the line break before it.
    "[": "{[}",
    "*": "{*}",
}


class Table(NamedTuple):
    """A titled table. The first of the `rows` is the header; the first column names the rows."""

    title: str
    rows: list[list[str]]


def as_text(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """The tables and notes as aligned text, for a terminal."""
    blocks = ["\n".join([table.title, *aligned(table.rows)]) for table in tables]
    return "\n\n".join([*blocks, "\n".join(map(printable, notes))]).strip()


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """The tables and notes as GitHub-flavoured Markdown."""
    blocks = []
    for table in tables:
        header, *rows = (f"| {' | '.join(map(_in_markdown, row))} |" for row in table.rows)
        rule = "|---|" + "--:|" * (len(table.rows[0]) - 1)
        blocks += [f"{table.title}:", "\n".join([header, rule, *rows])]
    blocks.append("\n".join(f"- {_in_markdown(note)}" for note in notes))
    return "\n\n".join(blocks).strip() + "\n"


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """The tables as LaTeX floats, which need the package booktabs. The notes are comments."""
    blocks = ["\n".join(f"% {printable(note)}" for note in notes)]
    for table in tables:
        header, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in table.rows)
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{_in_latex(table.title)}.}}"]
        lines.append(rf"\begin{{tabular}}{{l{'r' * (len(table.rows[0]) - 1)}}}")
        lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        blocks.append("\n".join([*lines, r"\end{tabular}", r"\end{table}"]))
    return "\n\n".join(blocks).strip() + "\n"


def as_html(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """The tables and notes as HTML, for a notebook."""
    parts = [f"<p>{escaped(x.title)}</p>{as_table(x.rows[0], x.rows[1:])}" for x in tables]
    return as_block("".join([*parts, *(f"<p>{escaped(note)}</p>" for note in notes)]))


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """The rows as CSV with a header. A non-finite number is left empty."""
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([*map(list, rows[:1]), *(map(_in_csv, row.values()) for row in rows)])
    return file.getvalue()


def _in_markdown(text: str) -> str:
    # An underscore within a word is no markup.
    special = r"[\\`*\[\]<>|&$~@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)"
    return re.sub(special, lambda found: "\\" + found[0], printable(text))


def _in_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_IN_LATEX)))


def _in_csv(value: Any) -> Any:
    if not isinstance(value, str):
        return value if math.isfinite(value) else ""
    # A spreadsheet would run it as a formula.
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
