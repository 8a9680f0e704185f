"""Baseline hazards. The log of each is linear in its coefficients."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from epiknot._core.additive import evaluate_splines
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray
from epiknot.joint.data.time_comparison import is_after, merge_ties
from epiknot.validation import validate_int

KINDS = ("spline", "weibull", "piecewise")
MAX_KNOTS = 60
_SPLINE_KNOTS = 8
_PIECEWISE_KNOTS = 6
_EVENTS_PER_PIECE = 5


@dataclass(frozen=True)
class Baseline:
    """``edges`` run from the origin through the knots to the end of follow-up."""

    kind: str
    edges: FloatArray

    @classmethod
    def from_data(cls, kind: str, knots: Any, origin: float, end: float, event_times: FloatArray) -> Baseline:
        """Return a baseline with equally spaced knots for a spline, or knots at event quantiles if piecewise."""
        if kind == "weibull":
            if knots is not None:
                raise OptionError("A Weibull baseline has no knots. Leave out knots=.")
            return cls(kind, np.array([origin, end]))
        if kind == "spline":
            count = _SPLINE_KNOTS if knots is None else validate_int("knots", knots, 0, MAX_KNOTS)
            return cls(kind, np.linspace(origin, end, count + 2))
        if not np.iterable(knots) or isinstance(knots, str):
            count = min(_PIECEWISE_KNOTS, max(len(event_times) // _EVENTS_PER_PIECE - 1, 0))
            count = count if knots is None else validate_int("knots", knots, 0, MAX_KNOTS)
            event_times = merge_ties(event_times)
            inner = np.unique(np.quantile(event_times, np.linspace(0, 1, count + 2)[1:-1], method="lower"))
            return cls(kind, np.concatenate([[origin], inner[inner < event_times.max()], [end]]))
        try:
            edges = np.array([origin, *sorted(map(float, knots)), end])
        except TypeError, ValueError:
            edges = np.full(2, np.nan)
        if not (np.diff(edges) > 0).all() or len(edges) > MAX_KNOTS + 2:
            raise OptionError(
                f"knots={knots!r} must be at most {MAX_KNOTS} distinct times between {origin:g} and {end:g}."
            )
        return cls(kind, edges)

    def get_names(self) -> list[str]:
        """A label for each coefficient. A Weibull's second is reported with 1 added, as its shape."""
        if self.kind == "weibull":
            return ["Intercept", "shape"]
        if self.kind == "spline":
            return [f"spline[{index + 1}]" for index in range(len(self.edges) + 2)]
        return [f"({low:.6g}, {high:.6g}]" for low, high in zip(self.edges, self.edges[1:], strict=False)]

    def get_constant_coefficients(self) -> FloatArray:
        """The coefficients that make the log hazard 1 at all times."""
        return np.array([1.0, 0.0]) if self.kind == "weibull" else np.ones(len(self.get_names()))

    def get_jump_times(self) -> FloatArray:
        """The times at which the hazard jumps."""
        return self.edges[1:-1] if self.kind == "piecewise" else np.empty(0)

    def evaluate_basis(self, time: FloatArray) -> FloatArray:
        """Return a row for each coefficient. Spline and piecewise bases are constant outside the follow-up."""
        if self.kind == "weibull":
            return np.array([np.ones(len(time)), np.log(np.maximum(time, np.finfo(float).tiny))])
        basis = np.zeros((len(self.get_names()), len(time)))
        columns = np.arange(len(time))
        if self.kind == "piecewise":
            piece = np.searchsorted(self.edges[1:-1], time)
            # A time within rounding of a knot belongs to the piece that the knot ends.
            piece -= (piece > 0) & ~is_after(time, self.edges[piece])
            basis[piece, columns] = 1
            return basis
        limits = (float(self.edges[0]), float(self.edges[-1]))
        splines = evaluate_splines(np.clip(time, *limits), limits, len(self.edges) - 1)
        for offset, row in enumerate(splines.values.T):
            basis[splines.starts + offset, columns] = row
        return basis

    def check_events(self, event_times: FloatArray, group: str) -> None:
        """Raise ``DataError`` if an interval without events would make the log baseline diverge."""
        if not len(event_times):
            raise DataError(f"There are no events{group}. Merge that stratum with another, or leave it out.")
        if self.kind != "piecewise" and event_times.min() == self.edges[-1]:
            raise DataError(
                f"Every event{group} is at the end of follow-up, {self.edges[-1]:g}, so the likelihood has no clear "
                "maximum. Give each event its own time."
            )
        if self.kind == "piecewise" and not (counts := self.evaluate_basis(event_times).sum(axis=1)).all():
            raise DataError(
                f"There are no events{group} in {self.get_names()[int(counts.argmin())]}. Give fewer knots=, or use "
                "baseline='spline'."
            )
