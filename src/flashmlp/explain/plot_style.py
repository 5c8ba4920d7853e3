"""Matplotlib styling that the plots share, and the escaping of labels."""

import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

BLUE, ORANGE, GRAY = "#2a6fb0", "#d9701e", "#8a9099"
FIGURE_WIDTH, FIGURE_HEIGHT = 4.4, 3.2  # Inches.
_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "WenQuanYi Zen Hei")
_RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # The browser renders the text, with its own font fallback.
    "svg.hashsalt": "flashmlp",
    "savefig.dpi": 130,
}


def format_label(name: object, max_width: int = 24) -> str:
    """Return `name` on one line, elided in the middle to `max_width` narrow characters, with mathtext escaped."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    widths = [1 + (unicodedata.east_asian_width(character) in "WF") for character in text]
    if sum(widths) > max_width:
        prefix_length = sum(width <= max_width * 0.6 for width in accumulate(widths))
        suffix_length = sum(width < max_width * 0.4 for width in accumulate(reversed(widths)))
        text = f"{text[:prefix_length]}…{text[len(text) - suffix_length :]}"
    return re.sub("^_", " _", text).replace("$", r"\$")  # A legend omits a label that starts with _.


@cache
def _get_font_families() -> list[str]:
    installed_fonts = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *sorted(installed_fonts.intersection(_CJK_FONTS)), "sans-serif"]


def prepare_axes(ax: Axes | None, title: str, x_label: str = "", y_label: str = "") -> Axes:
    """Label and return `ax`, or new pyplot axes if it is None."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6, 4.4), layout="constrained")[1]
    families = _get_font_families()
    ax.set_title(title, loc="left", family=families)
    ax.set_xlabel(x_label, family=families)
    ax.set_ylabel(y_label, family=families)
    ax.tick_params(labelfontfamily=families)
    ax.locator_params(nbins=5)
    return ax


def set_row_labels(ax: Axes, names: Sequence[object], max_width: int = 24) -> None:
    """Label y = 0, 1, 2 and so on, from the top down."""
    labels = [format_label(name, max_width) for name in names]
    ax.set_yticks(range(len(labels)), labels, size=9 if len(labels) < 16 else 7.5)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def add_legend(ax: Axes, **legend_options: Any) -> None:
    ax.legend(prop={"family": _get_font_families(), "size": 8}, **legend_options)


def set_log_scale(ax: Axes, axis_name: str) -> None:
    ax.set(**{f"{axis_name}scale": "log"})
    axis, (low, high) = getattr(ax, f"{axis_name}axis"), getattr(ax, f"get_{axis_name}lim")()
    formatter = FuncFormatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "125" else "")
    axis.set_major_locator(LogLocator(numticks=5))
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(formatter if high < 100 * low else NullFormatter())


def render_svg(plot_function: Callable[..., Axes], *arguments: Any, height: float = FIGURE_HEIGHT) -> str:
    """Return a plot as an <svg> element. The caller's rcParams and pyplot's state are neither used nor changed."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_RC_PARAMS)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, buffer = Figure((FIGURE_WIDTH, height), layout="constrained"), io.StringIO()
        plot_function(*arguments, ax=figure.subplots())
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = buffer.getvalue()
    return document[document.index("<svg") :]
