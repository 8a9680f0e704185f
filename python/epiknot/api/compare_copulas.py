"""Copulas and margins ranked by AIC on the same rows."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import pandas as pd

from epiknot.additive.selection.candidates import rank_copulas
from epiknot.additive.selection.problem import Candidate, SelectionSpec, get_margin, read_selection_data
from epiknot.additive.source import SourceData
from epiknot.api.copula_selection import SelectionFit
from epiknot.api.model_comparison import ModelComparison
from epiknot.distributions.copulas import COPULAS, get_copula
from epiknot.distributions.families import get_family
from epiknot.errors import OptionError
from epiknot.summary import Summary, describe_omitted_rows
from epiknot.validation import as_list


def compare_copulas(
    formula: str,
    data: Any,
    copulas: str | Sequence[str] | None = None,
    *,
    selection: str,
    family: str | Sequence[str] = "normal",
    link: str = "probit",
    sigma: str = "~ 1",
    nu: str = "~ 1",
    theta: str = "~ 1",
    neighbours: Any = None,
    weights: Any = None,
    sampling_weights: Any = None,
    df: float | None = None,
    outcome_link: str | None = None,
    executor: Executor | None = None,
) -> CopulaComparison:
    """Fit every pair of a copula and a margin to the same rows, and rank them by AIC.

    It returns a :class:`CopulaComparison`, which lists a fit that fails with its reason.

    Parameters
    ----------
    formula, data, selection, link, sigma, nu, theta, neighbours, weights, sampling_weights, df, outcome_link
        As in :func:`copula_selection`.
    copulas
        By default every copula in every rotation.
    family
        One margin for the outcome, or several.
    executor
        Where to run the fits; by default here, on every thread.
    """
    requested = [get_copula(name) for name in (COPULAS if copulas is None else as_list("copulas", copulas))]
    if df is not None and all(copula.form != "student_t" for copula in requested):
        raise OptionError("df= is for the student_t copula, which is not among these. Leave it out.")
    requested = [
        get_copula(copula.name, df) if copula.form == "student_t" else copula for copula in requested
    ]
    margins = [get_margin(name, link, outcome_link) for name in as_list("family", family)]
    candidates = list(dict.fromkeys(Candidate(margin, copula) for margin in margins for copula in requested))
    spec = SelectionSpec.from_arguments(locals())
    source = SourceData(data, spec.get_column_names())
    selection_data = read_selection_data(spec, source.frame, margins[0] if len(margins) == 1 else None)
    ranking = rank_copulas(selection_data, candidates, source, executor)
    return CopulaComparison(tuple(map(SelectionFit, ranking.states)), ranking.table)


@dataclass(frozen=True, eq=False, repr=False)
class CopulaComparison(ModelComparison[SelectionFit]):
    """Fits ranked by AIC, as :func:`epiknot.compare_copulas` returns them.

    Index by a copula for its best fit, or by a copula and a family.

    Attributes
    ----------
    fits, best
        The fits that succeeded, in order of AIC, and the first of them.
    omitted
        How many rows were left out of every fit for each reason.
    """

    def __getitem__(self, key: str | tuple[str, str]) -> SelectionFit:
        copula, family = key if isinstance(key, tuple) else (key, None)
        for fit in self.fits:
            if fit.copula == get_copula(copula).name and (
                family is None or fit.family == get_family(family).name
            ):
                return fit
        table = self._table[self._table["copula"] == get_copula(copula).name]
        reasons = table["note"][table["family"] == get_family(family).name] if family else table["note"]
        reason = next(iter(reasons), "See tidy() for those that it has.")
        raise OptionError(f"The comparison has no fit of {key!r}. {reason}")

    def _get_labels(self) -> list[str]:
        table = self._table
        return list(
            table["copula"] + ", " + table["family"] if table["family"].nunique() > 1 else table["copula"]
        )

    def summary(self) -> Summary:
        """The ranking, and why any fit failed or is in doubt."""
        labels = self._get_labels()
        by_note = pd.Series(labels).groupby(self._table["note"], sort=False).agg("; ".join)
        notes = [f"{names}: {note}" for note, names in by_note.items() if note]
        fields = {part: self.best.formulas[part] for part in ("selection", "mu")}
        fields |= {"Rows": f"{len(self.best.state.rows['selection']):,}", "Best": labels[0]}
        tables = {"Fits": self._table.drop(columns="note")}
        return Summary(
            "Selection models compared by AIC", fields, tables, notes + describe_omitted_rows(self.omitted)
        )
