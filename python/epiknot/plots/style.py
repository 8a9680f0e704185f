"""What every figure shares. Each ``plot()`` returns its matplotlib figure."""

import math
from typing import TYPE_CHECKING, Any

from epiknot.errors import OptionError
from epiknot.printable import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def create_panels(
    count: int = 1,
    *,
    ax: Axes | None = None,
    columns: int | None = None,
    size: tuple[float, float] | None = None,
) -> tuple[Figure, list[Axes]]:
    """A new figure of ``count`` panels, each of ``size`` inches, or the caller's ``ax`` and its figure."""
    if ax is not None:
        if not hasattr(ax, "plot") or not hasattr(ax, "figure"):
            raise OptionError(f"ax={ax!r} must be one Matplotlib Axes.")
        figure: Any = ax.figure
        return figure.figure, [ax]
    import matplotlib.pyplot as plt

    columns = columns or (count if count <= 3 else math.ceil(math.sqrt(count)))
    rows = math.ceil(count / columns)
    width, height = size or ((7.0, 4.5) if count == 1 else (4.6, 3.4))
    figure, grid = plt.subplots(
        rows, columns, figsize=(width * columns, height * rows), layout="constrained", squeeze=False
    )
    for spare in grid.flat[count:]:
        spare.remove()
    for panel in grid.flat[:count]:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, list(grid.flat[:count])


def escape_label(label: Any) -> str:
    """A user's label, valid in SVG, and neither parsed as mathematics nor hidden from a legend."""
    text = escape_unprintable(str(label)).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text
