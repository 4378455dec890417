"""HTML for notebooks: basic elements, and a run's page."""

import base64
import html
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.core.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
_COLUMNS = {
    "seeds": "seed",
    "eval_return": "return",
    "eval_success_rate": "success rate",
    "eval_dropped_episodes": "non-finite episodes",
    "best_steps": "best at step",
}
_MAX_OPEN_ROWS = 10


def as_block(content: str) -> str:
    """Wraps HTML in a `div` whose classes keep MathJax from reading dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def as_picture(description: str, figure: "Figure") -> str:
    """An `img` element with the figure embedded as a PNG."""
    from jaxrl.analysis.plots.figure import as_png

    return f'<img alt="{description}" width="640" src="{data_url("image/png", as_png(figure))}">'


def data_url(media_type: str, content: bytes) -> str:
    """A base64 `data:` URL of the content."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def as_table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    """An HTML table, with all cells escaped."""

    def row(cells: Iterable[Any], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escaped(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def escaped(value: Any) -> str:
    """The value as printable, HTML-escaped text."""
    return html.escape(printable(value))


def run_page(
    title: str, path: Path | None, summary: dict[str, Any], config: dict[str, Any], curve: "Figure"
) -> str:
    """HTML with the curve, each seed's scores and the settings. All text is escaped."""
    facts = [f"{summary['steps']:,} steps" + ("" if summary["finished"] else " so far")]
    facts.append(f"{summary['steps_per_second']:,.0f} steps/s on {summary.get('device')}")
    facts += [f"seed {d['seed']} diverged at step {d['steps']:,}" for d in summary["divergences"]]
    facts += [f"in {path}"] if path else []
    columns = [name for name in _COLUMNS if name in summary]
    scores = zip(*(map(_figure, summary[name]) for name in columns), strict=True)
    is_open = " open" if len(summary["seeds"]) <= _MAX_OPEN_ROWS else ""
    return as_block(
        f"<p><b>{escaped(title)}</b>: {escaped(', '.join(facts))}</p>"
        f"{as_picture('learning curve', curve)}"
        f"<details{is_open}><summary>Scores</summary>"
        f"{as_table([_COLUMNS[name] for name in columns], scores)}</details>"
        f"<details><summary>Settings</summary>{as_table(['setting', 'value'], config.items())}"
        "</details>"
    )


def _figure(number: float) -> str:
    if isinstance(number, int):
        return f"{number:,}"
    return f"{number:,.2f}" if math.isfinite(number) else ""
