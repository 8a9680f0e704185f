"""SVG output with selectable text and stable ids.

Matplotlib offers both only through ``rcParams``, which all threads share. This module overrides the two private
methods that implement them, and is the only one that depends on Matplotlib's internals.
"""

import hashlib
import io
from typing import Any

from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.figure import Figure

_POINTS_PER_INCH = 72


class _TextRenderer(RendererSVG):
    def _draw_text_as_path(self, *arguments: Any, **keywords: Any) -> None:
        self._draw_text_as_text(*arguments, **keywords)  # type: ignore[attr-defined]

    def _make_id(self, prefix: str, content: Any) -> str:
        return prefix + hashlib.sha256(str(content).encode()).hexdigest()[:10]


def render_svg(figure: Figure) -> bytes:
    """Return the SVG file of a figure that has no raster images. The figure's ``dpi`` becomes 72."""
    figure.set_dpi(_POINTS_PER_INCH)
    width, height = figure.get_size_inches() * _POINTS_PER_INCH
    output = io.StringIO()
    renderer = _TextRenderer(width, height, output, metadata={"Date": None})
    figure.draw(renderer)
    renderer.finalize()
    return output.getvalue().encode()
