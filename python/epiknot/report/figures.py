"""One figure for each series, as files."""

import io
import re
import threading
import unicodedata
from dataclasses import dataclass
from itertools import islice

from epiknot.api.trend_batch import TrendBatch
from epiknot.api.trend_fit import TrendFit
from epiknot.parallel import map_tasks
from epiknot.plots.style import escape_label
from epiknot.report.content import ReportContent, format_series_name

MAX_DEFAULT_FIGURES = 60
# Matplotlib shares one mathtext parser among threads, and tick labels may use it.
_RENDER_LOCK = threading.Lock()


@dataclass(frozen=True)
class RenderedFigure:
    title: str
    stem: str
    png: bytes
    svg: bytes


def render_figures(content: ReportContent, count: int | None) -> list[RenderedFigure]:
    """Render the first ``count`` series; by default all, or none if there are over ``MAX_DEFAULT_FIGURES``."""
    if count is None:
        count = content.series_count if content.series_count <= MAX_DEFAULT_FIGURES else 0
    if count == 0:
        return []
    fit = content.fit
    series = list(islice(fit.items(), count)) if isinstance(fit, TrendBatch) else [("", fit)]

    def render_series(index: int) -> RenderedFigure:
        key, series_fit = series[index]
        title = format_series_name(key)
        with _RENDER_LOCK:
            png, svg = _render_figure(series_fit, title, content.response)
        return RenderedFigure(title, _build_file_stem(index + 1, title), png, svg)

    return map_tasks(render_series, range(len(series)), "Figures")


def _render_figure(fit: TrendFit, title: str, response: str) -> tuple[bytes, bytes]:
    """Return the PNG and SVG files of one series, without changing ``rcParams``."""
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    from epiknot.report.svg import render_svg

    figure = Figure(figsize=(6.5, 4.6), layout="constrained")
    panel = figure.add_subplot()
    panel.spines[["top", "right"]].set_visible(False)
    fit.plot(ax=panel)
    panel.set_ylabel(escape_label(response), wrap=True)
    panel.set_title(escape_label(title), wrap=True)
    # Under the caller's text.usetex, labels would be compiled as LaTeX.
    for text in figure.findobj(Text):
        text.set_usetex(False)
        text.set_parse_math(True)
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    figure.set_layout_engine(None)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=200, pil_kwargs={"compress_level": 3})
    return png.getvalue(), render_svg(figure)


def _build_file_stem(number: int, title: str) -> str:
    """Return a portable file name stem, made unique by ``number``."""
    letters = unicodedata.normalize("NFKD", title).encode("ascii", "ignore").decode()
    return "-".join([f"{number:02d}", *re.findall(r"[a-z0-9]+", letters.lower()[:60])]) if title else "trend"
