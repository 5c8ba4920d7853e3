"""Print lines, tables and progress bars. Control characters are escaped, so that no input can drive the terminal."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

# C0 and C1 controls, line separators and bidirectional overrides.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MAX_PADDED_WIDTH = 32


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _write_line(stream: TextIO, text: str, style: str) -> None:
    text = escape_control_characters(text)
    if style and stream.isatty():
        from rich.console import Console

        Console(file=stream).out(text, style=style, highlight=False)
    else:
        print(text, file=stream, flush=True)


def print_line(text: str = "", style: str = "") -> None:
    """Print a line of a command's result to standard output."""
    _write_line(sys.stdout, text, style)


def print_notice(text: str, style: str = "") -> None:
    """Print a line to standard error, which keeps it out of piped results."""
    _write_line(sys.stderr, text, style)


def print_json(summary: Mapping[str, Any], stream: TextIO | None = None) -> None:
    print(json.dumps(summary, indent=2), file=stream)


def print_rows(rows: Sequence[Sequence[str]]) -> None:
    """Print an indented, aligned table. A cell wider than _MAX_PADDED_WIDTH misaligns only its own row."""
    from rich.cells import cell_len

    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [min(max(map(cell_len, column)), _MAX_PADDED_WIDTH) for column in zip(*rows, strict=True)]
    for row in rows:
        padded_cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print_line("  " + "  ".join(padded_cells).rstrip())


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def format_list(items: Sequence[str], max_item_count: int = 8) -> str:
    omitted_count = len(items) - max_item_count
    return ", ".join(items[:max_item_count]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


@contextmanager
def show_progress(label: str, is_enabled: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the completed fraction. The bar is indeterminate until its first call."""
    if not (is_enabled and sys.stderr.isatty()):
        yield lambda fraction: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task_id = bar.add_task(label, total=None)
        yield lambda fraction: bar.update(task_id, completed=fraction, total=1)
