"""The result of a pattern-mixture sensitivity analysis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from epiknot import formulas
from epiknot.api.imputed import Imputed
from epiknot.api.joint_fit import JointFit
from epiknot.api.pooled import Pooled, pool
from epiknot.api.tipping_point import TippingPoint
from epiknot.errors import ConvergenceWarning, OptionError, warn
from epiknot.frames import FloatArray
from epiknot.joint import prediction
from epiknot.joint.coefficients import bound_variances
from epiknot.joint.data.survival import evaluate_numbers
from epiknot.joint.dropout.delta_imputation import Delta, Imputer, evaluate_delta
from epiknot.joint.dropout.patterns import build_pattern_table
from epiknot.joint.dropout.refits import Refitter, Scenario, describe_scenario_nonconvergence, refit
from epiknot.joint.dropout.state import StudyState
from epiknot.joint.dropout.tipping_point import find_tipping_point
from epiknot.joint.interruptible import sort_indices
from epiknot.joint.state import JointState
from epiknot.summary import Result, Summary
from epiknot.validation import validate_choice, validate_probability

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

OBSERVED = "observed"
_PLOTS = ("forest", "patterns", "imputations")


@dataclass(frozen=True, repr=False, eq=False)
class SensitivityStudy(Result):
    """The result of :func:`pattern_mixture`.

    Attributes
    ----------
    fit, imputation_model
        The fit to the observed data, and the fit with terms for each pattern.
    pooled
        For each scenario, its pooled fits.
    m, seed
        The number of imputations, and the seed that repeats them as ``rng=``.
    patterns
        The table of dropout patterns.
    omitted
        The blank visits that were not imputed, by reason.
    """

    state: StudyState
    fit: JointFit
    imputation_model: JointFit

    @property
    def m(self) -> int:
        """The number of imputations."""
        return len(self.state.imputer.parameters)

    @property
    def seed(self) -> int:
        """The seed of the imputations."""
        return self.state.imputer.seed

    @property
    def omitted(self) -> dict[str, int]:
        """The counts of blank visits that were not imputed."""
        return dict(self.state.imputer.dropout.skipped)

    @property
    def patterns(self) -> pd.DataFrame:
        """The table of dropout patterns."""
        return build_pattern_table(
            self.fit.state.posterior.cohort, self.state.imputer.dropout, self.state.labels
        )

    @property
    def pooled(self) -> dict[Any, Pooled]:
        """The pooled fits of each scenario."""
        return dict(self._pooled)

    @cached_property
    def _pooled(self) -> dict[Any, Pooled]:
        return {name: _pool_scenario(scenario) for name, scenario in self.state.scenarios.items()}

    def __getstate__(self) -> dict[str, Any]:
        # These two have all of the caller's columns. After unpickling they are rebuilt from the fit's own.
        return {name: value for name, value in self.__dict__.items() if name not in ("imputed", "missed")}

    @cached_property
    def imputed(self) -> dict[Any, Imputed]:
        """For each scenario, its completed data sets."""
        return {
            name: _build_imputed(self.state.imputer, values, self.imputation_model)
            for name, values in self.state.imputed_values.items()
        }

    @cached_property
    def missed(self) -> pd.DataFrame:
        """The imputed visits as a delta function sees them, in the order of ``imputed[name].values``."""
        rows = self.fit.state.posterior.cohort.visits.rows[self.state.imputer.dropout.missed]
        return self.state.imputer.rows.iloc[np.argsort(rows)]

    @property
    def converged(self) -> bool:
        """Whether both fits, and the pooled draws of every scenario, met the fit's ESS and R-hat targets."""
        has_unconverged_scenario = any(
            describe_scenario_nonconvergence("", scenario) for scenario in self.state.scenarios.values()
        )
        return self.fit.converged and self.imputation_model.converged and not has_unconverged_scenario

    def tidy(self, level: float = 0.95) -> pd.DataFrame:
        """The observed-data fit and then each scenario, with intervals at ``level``.

        ``fmi`` is the fraction of missing information, and ``mc_error`` the error from having only m imputations.
        """
        tables = [
            self.fit.tidy(level),
            *(
                _build_pooled_table(self._pooled[name], scenario, level)
                for name, scenario in self.state.scenarios.items()
            ),
        ]
        return prediction.concat_scenarios([OBSERVED, *self.state.scenarios], tables)

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each parameter and a column for each scenario, with "estimate (lower, upper)" at ``level``."""
        long_table = self.tidy(level)
        observed_table = self.fit.tidy(level)
        magnitudes = np.log10(np.fmax(observed_table["se"].to_numpy(), 1e-12))
        digits = (1 - np.floor(magnitudes)).clip(0, 12).astype(int)
        wide = observed_table[["part", "term"]].copy()
        for name, rows in long_table.groupby("scenario", sort=False):
            limits = rows[["estimate", "lower", "upper"]].to_numpy()
            wide[name] = [
                f"{e:.{d}f} ({lo:.{d}f}, {hi:.{d}f})" for (e, lo, hi), d in zip(limits, digits, strict=True)
            ]
        return wide

    def _get_fit_states(self) -> dict[Any, Sequence[JointState]]:
        return {OBSERVED: [self.fit.state]} | {
            name: scenario.fits for name, scenario in self.state.scenarios.items()
        }

    def predict(self, visits: Any = None, subjects: Any = None, **options: Any) -> pd.DataFrame:
        """Pooled predictions, with a ``scenario`` column.

        ``visits``, ``subjects`` and the ``options`` are those of :meth:`JointFit.predict`.
        """
        return prediction.predict_scenarios(
            self._get_fit_states(), visits, subjects, prediction.parse_options(options)
        )

    def tipping_point(
        self,
        term: str,
        *,
        between: tuple[float, float],
        part: str | None = None,
        shape: Delta = 1.0,
        level: float = 0.95,
        tolerance: float | None = None,
        executor: Executor | None = None,
    ) -> TippingPoint:
        """Find the delta at which a term's interval first includes zero, with this study's random numbers.

        Parameters
        ----------
        term, part
            A row of :meth:`tidy`, but not a variance. The part is needed only where two parts share the term.
        between
            The range of deltas, on one side of 0, such as ``(0, -3)``. The search starts at the end nearer 0.
        shape
            A function of the missed visits that delta multiplies, such as ``lambda v: v.last_seen >= 60``.
        level
            Of the interval.
        executor
            A ``concurrent.futures.Executor`` for the refits.
        tolerance
            The precision of the answer; by default, a hundredth of the range.
        """
        names = self.fit.tidy()[["part", "term"]]
        level = validate_probability("level", level)
        names = names[names["part"] != "variance"]
        rows = names[(names["term"] == str(term)) & ((names["part"] == str(part)) | (part is None))]
        if len(rows) != 1:
            hint = (
                f"Add part=, one of {list(rows['part'])}"
                if len(rows)
                else f"Use one of {names.to_numpy().tolist()}"
            )
            raise OptionError(f"term={term!r} does not name one coefficient. {hint}.")
        imputer = self.state.imputer
        weights = evaluate_delta("shape", shape, imputer.rows, allow_bool=True)
        refitter = Refitter.from_fit(imputer.fit, imputer.dropout.missed)
        if not weights.any():
            raise OptionError(
                "shape= is 0 for every missed visit, so delta would change nothing. Check it on study.missed."
            )

        def evaluate(delta: float) -> pd.Series:
            values = impute_storable_values(imputer, delta * weights)
            (scenario,) = refit(imputer.fit, refitter, [values], self.seed, executor)
            if message := describe_scenario_nonconvergence(f"delta = {delta:.3g}", scenario):
                warn(message, ConvergenceWarning)
            table = _build_pooled_table(_pool_scenario(scenario), scenario, level)
            return table.loc[rows.index[0], ["estimate", "se", "lower", "upper"]]

        result = find_tipping_point(evaluate, between, tolerance)
        return TippingPoint(rows["part"].iloc[0], term, result.delta, result.between, level, result.path)

    def summary(self, level: float = 0.95) -> Summary:
        """Each scenario's estimates with intervals at ``level``, the patterns, and the Monte Carlo error."""
        long_table = self.tidy(level)
        long_table = long_table[long_table["scenario"] != OBSERVED].assign(
            relative_mc_error=lambda rows: rows["mc_error"] / rows["se"]
        )
        maxima = long_table.groupby("scenario", sort=False)[["fmi", "relative_mc_error"]].max().reset_index()
        fields = {"Imputations": self.m, "Imputed visits": f"{len(self.missed):,}", "Seed": self.seed}
        fields["Pooling"] = (
            "Rubin's rules, with the draws' skew" if self.fit.method == "bayes" else "Rubin's rules"
        )
        tables = {
            f"Estimates with {100 * level:g}% intervals": self.table(level),
            "Patterns": self.patterns,
            "Missing information": maxima.set_axis(
                ["scenario", "largest fmi", "largest mc_error / se"], axis=1
            ),
        }
        notes = list(self.state.notes) + [
            f"Not imputed: {count:,} where {reason}." for reason, count in self.omitted.items()
        ]
        for name, fit in (("The fit", self.fit), ("The imputation model", self.imputation_model)):
            if not fit.converged:
                notes.append(f"{name} {fit.shortfall()}")
        return Summary(
            f"Sensitivity to dropout of {self.fit.state.model.spec.response}", fields, tables, notes
        )

    def plot(
        self,
        kind: str = "forest",
        *,
        level: float = 0.95,
        parts: Any = ("hazard", "association"),
        ax: Axes | Sequence[Axes] | None = None,
    ) -> Figure:
        """A figure of one ``kind``: a ``"forest"`` of these ``parts`` at ``level``, or the mean marker.

        That is drawn by dropout ``"patterns"``, or with the ``"imputations"`` beside it. ``ax`` takes one Axes for
        each panel.
        """
        from epiknot.plots import dropout as plots

        match validate_choice("kind", kind, _PLOTS):
            case "forest":
                return plots.plot_forest(
                    self.tidy(level), [parts] if isinstance(parts, str) else list(parts), ax
                )
            case "patterns":
                return plots.plot_patterns(self.state, ax)
            case _:
                return plots.plot_imputations(self.state, ax)

    def plot_predictions(self, visits: Any, subjects: Any, **options: Any) -> Figure:
        """Each person's marker and risk, with a curve for each scenario.

        ``visits``, ``subjects`` and the ``options`` are those of :meth:`JointFit.plot_predictions`.
        """
        from epiknot.plots.joint import plot_predictions

        return plot_predictions(self._get_fit_states(), visits, subjects, prediction.parse_options(options))


def _pool_scenario(scenario: Scenario) -> Pooled:
    return pool(map(JointFit, scenario.fits))


def _build_pooled_table(pooled: Pooled, scenario: Scenario, level: float) -> pd.DataFrame:
    table = pooled.tidy(level)
    if scenario.ess is None or scenario.rhat is None:
        return bound_variances(table, level)
    return table.assign(ess=scenario.ess[: len(table)], rhat=scenario.rhat[: len(table)])


def _build_imputed(imputer: Imputer, values: FloatArray, model: JointFit | None = None) -> Imputed:
    """Return the visits completed with ``values``, whose columns are in the order of the imputer's rows."""
    request, response = imputer.fit.request, imputer.fit.model.spec.response
    rows = imputer.fit.posterior.cohort.visits.rows[imputer.dropout.missed]
    order = sort_indices(rows)
    data = request.visits if request.source.visits is None else request.source.visits
    if (name := formulas.as_column(response)) is None:
        # A transformed marker is imputed on the model's scale, in a new column.
        name = response
        data = request.read_table("visits").assign(**{name: evaluate_numbers(name, request.visits)})
    return Imputed(
        data,
        name,
        rows[order],
        values[:, order],
        lower=imputer.floor,
        upper=imputer.ceiling,
        seed=imputer.seed,
        omitted=imputer.dropout.skipped,
        model=model,
    )


def impute_storable_values(imputer: Imputer, rates: FloatArray) -> FloatArray:
    """Return ``imputer.impute(rates)`` rounded to the marker's dtype, as the completed data sets hold it."""
    order = sort_indices(imputer.fit.posterior.cohort.visits.rows[imputer.dropout.missed])
    return _build_imputed(imputer, imputer.impute(rates)).values[:, sort_indices(order)]
